#include "storage/job.h"

#include <stdlib.h>
#include <string.h>

static far_status enter(const far_batch *batch)
{
    FAR_TRY(far_regions_enter(&batch->local));
    far_status status = far_regions_enter(&batch->remote);
    if (status != FAR_OK)
        far_regions_leave(&batch->local);
    return status;
}

far_status far_job_open(far_chunk *chunk, far_job **job)
{
    size_t capacity = chunk->blocks;
    far_job *made =
        malloc(sizeof *made + capacity * (sizeof(far_segment) + sizeof(struct far_job_piece)));
    if (!made)
        return FAR_FAIL_MEMORY("a file transfer");
    memset(made, 0, offsetof(far_job, batch.local)); /* the tables are large, and filled below */
    made->chunk = chunk;
    made->batch.segments = (void *)(made + 1);
    made->batch.capacity = (uint32_t)capacity;
    made->batch.local.count = made->batch.remote.count = 0;
    made->pieces = (void *)(made->batch.segments + capacity);

    far_cursor cursor = {0};
    (void)far_chunk_resolve(chunk, &cursor, chunk->bytes, &made->batch);
    far_status status = enter(&made->batch);
    if (status != FAR_OK) {
        free(made);
        return status;
    }
    for (uint32_t i = 0; i < made->batch.count; i++) {
        const far_segment *segment = &made->batch.segments[i];
        uint64_t base = far_region_view_of(far_job_memory_region(made, segment))->address;
        made->pieces[i].memory = far_pointer(base + segment->local);
        made->pieces[i].good = segment->length;
    }
    *job = made;
    return FAR_OK;
}

void far_job_discard(far_job *job)
{
    far_regions_leave(&job->batch.local);
    far_regions_leave(&job->batch.remote);
    free(job);
}

void far_job_close(far_job *job, far_status status)
{
    far_chunk *chunk = job->chunk;
    bool reroute = job->reroute && status == FAR_OK;
    far_job_discard(job);
    if (reroute)
        far_chunk_reroute(chunk);
    else
        far_chunk_done(chunk, status);
}

/* What a detour copies onwards is the start of each segment, so the rest of one fails too. */
static uint64_t cut_pieces(far_job *job, uint64_t from, uint64_t to)
{
    uint64_t start = 0;
    for (uint32_t i = 0; i < job->batch.count && start < to; i++) {
        uint64_t end = start + job->batch.segments[i].length;
        if (end > from)
            job->pieces[i].good =
                (uint32_t)far_min(job->pieces[i].good, far_max(from, start) - start);
        start = end;
    }
    return start;
}

void far_job_fail(far_job *job, uint64_t position, uint64_t length, far_status status)
{
    if (job->detour && job->chunk->kind == FAR_CHUNK_READ)
        length = cut_pieces(job, position, position + length) - position;
    far_chunk_fail_range(job->chunk, position, length, status);
}
