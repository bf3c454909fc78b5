#include "backends/storage/job.h"

#include <stdlib.h>

static far_status enter(const far_batch *batch)
{
    FAR_TRY(far_regions_enter(&batch->local));
    far_status status = far_regions_enter(&batch->remote);
    if (status != FAR_OK)
        far_regions_leave(&batch->local);
    return status;
}

/* Copies a batch into a new job. A batch takes 4 KiB with its tables. The job holds only the used
 * part, so the job of a small chunk comes from the allocator's per-thread cache. */
static far_storage_job *job_from_batch(const far_batch *batch)
{
    size_t regions = batch->local.count + batch->remote.count;
    far_storage_job *job = malloc(sizeof *job + regions * sizeof(far_region *) +
                                  batch->count * (sizeof *job->segments + sizeof *job->pieces));
    if (!job)
        return NULL;
    *job = (far_storage_job){
        .count = batch->count, .segments = (void *)(job + 1), .region_count = regions};
    job->pieces = (void *)(job->segments + batch->count);
    job->regions = (void *)(job->pieces + batch->count);
    job->files = job->regions + batch->local.count;
    for (uint32_t i = 0; i < batch->local.count; i++)
        job->regions[i] = batch->local.regions[i];
    for (uint32_t i = 0; i < batch->remote.count; i++)
        job->files[i] = batch->remote.regions[i];
    for (uint32_t i = 0; i < batch->count; i++) {
        const far_segment *segment = &batch->segments[i];
        uint64_t base = far_region_view_of(batch->local.regions[segment->local_region])->address;
        job->segments[i] = *segment;
        job->pieces[i] =
            (struct far_storage_job_piece){far_pointer(base + segment->local), segment->length};
    }
    return job;
}

far_status far_storage_job_open(far_chunk *chunk, far_storage_job **job)
{
    far_segment segments[FAR_STORAGE_JOB_BLOCKS];
    far_batch batch; /* far_chunk_resolve fills in the other fields. */
    batch.segments = segments;
    batch.capacity = FAR_STORAGE_JOB_BLOCKS;
    (void)far_chunk_resolve(chunk, &(far_cursor){0}, chunk->bytes, &batch);
    far_storage_job *made = job_from_batch(&batch);
    if (!made)
        return FAR_FAIL_MEMORY("a file transfer");
    made->chunk = chunk;
    far_status status = enter(&batch);
    if (status == FAR_OK)
        *job = made;
    else
        free(made);
    return status;
}

void far_storage_job_discard(far_storage_job *job)
{
    for (size_t i = 0; i < job->region_count; i++)
        far_region_leave(job->regions[i]);
    free(job);
}

void far_storage_job_close(far_storage_job *job, far_status status)
{
    far_chunk *chunk = job->chunk;
    bool reroute = job->reroute && status == FAR_OK;
    far_storage_job_discard(job);
    if (reroute)
        far_chunk_reroute(chunk);
    else
        far_chunk_done(chunk, status);
}

/* Cuts short the valid bytes of each segment that overlaps the failed range, and returns the end of
 * the last such segment. A staged read copies only the start of a segment on to the GPU, so the
 * rest of the segment fails too. */
static uint64_t truncate_pieces(far_storage_job *job, uint64_t from, uint64_t to)
{
    uint64_t start = 0;
    for (uint32_t i = 0; i < job->count && start < to; i++) {
        uint64_t end = start + job->segments[i].length;
        if (end > from)
            job->pieces[i].valid_bytes =
                (uint32_t)far_min(job->pieces[i].valid_bytes, far_max(from, start) - start);
        start = end;
    }
    return start;
}

void far_storage_job_fail(far_storage_job *job, uint64_t position, uint64_t length,
                          far_status status)
{
    if (job->on_io_done && job->chunk->kind == FAR_CHUNK_READ)
        length = truncate_pieces(job, position, position + length) - position;
    far_chunk_fail_range(job->chunk, position, length, status);
}
