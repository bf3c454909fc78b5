/* The chunks that the initiator copies by itself: reads, and transfers within one agent. */
#include "backends/local/link.h"

#include "backends/local/job.h"
#include "backends/local/share.h"

/* A batch with its segments. */
struct stretch {
    far_cursor cursor;
    far_batch batch;
    far_job job;
    far_segment segments[256];
};

static void begin(struct stretch *stretch)
{
    stretch->cursor = (far_cursor){0};
    stretch->batch.segments = stretch->segments;
    stretch->batch.capacity = FAR_COUNT(stretch->segments);
}

/* Resolves the next batch, enters its local regions and fills in its job, except for the remote
 * side. */
static far_status enter_next(const far_chunk *chunk, struct stretch *stretch)
{
    far_batch *batch = &stretch->batch;
    if (far_chunk_order(chunk) != FAR_ORDER_GO)
        return FAR_FAIL(FAR_ERR_CANCELLED, "the transfer was stopped");
    far_chunk_resolve(chunk, &stretch->cursor, UINT64_MAX, batch);
    far_job_begin(&stretch->job, chunk->kind, chunk->flags, batch->segments, batch->count);
    FAR_TRY(far_face_of_regions(&stretch->job.local, &batch->local));
    return far_regions_enter(&batch->local);
}

static far_status copy_batch(struct stretch *stretch)
{
    const far_region_table *remote = &stretch->batch.remote;
    FAR_TRY(far_face_of_regions(&stretch->job.remote, remote));
    FAR_TRY(far_regions_enter(remote));
    far_status status = far_job_copy(&stretch->job);
    far_regions_leave(remote);
    return status;
}

far_status far_local_copy_within(far_chunk *chunk)
{
    struct stretch stretch;
    far_status status = FAR_OK;
    for (begin(&stretch); status == FAR_OK && stretch.cursor.bytes < chunk->bytes;) {
        FAR_TRY(enter_next(chunk, &stretch));
        status = copy_batch(&stretch);
        far_regions_leave(&stretch.batch.local);
    }
    return status;
}

far_status far_local_want(far_local_link *link, const far_region_view *source)
{
    uint64_t address;
    if (far_share_locate(&link->end, source, &address) != FAR_PENDING ||
        far_table_get(&link->wanted, source->allocation))
        return FAR_OK;
    far_parcel want = {.message = {.type = FAR_MESSAGE_WANT,
                                   .loan = {.allocation = source->allocation, .key = source->key}}};
    FAR_TRY(far_table_reserve(&link->wanted, 1));
    FAR_TRY(far_end_send(&link->end, &want));
    return far_table_put(&link->wanted, source->allocation, link);
}

/* No import can arrive between the lookup that missed it and this call, since the caller holds
 * `use`. */
far_status far_local_await_loans(far_local_link *link, far_chunk *chunk,
                                 const far_region_view *const *sources, uint32_t count)
{
    far_lock(&link->end.lock);
    far_status status = atomic_load(&link->mapped_denied) ? FAR_REQUEST_DENIED : FAR_OK;
    for (uint32_t i = 0; status == FAR_OK && i < count; i++)
        status = far_local_want(link, sources[i]);
    if (status == FAR_OK)
        far_local_park(link, chunk);
    far_unlock(&link->end.lock);
    return status == FAR_OK ? FAR_PENDING : status;
}

far_status far_local_pull(far_local_link *link, far_chunk *chunk)
{
    struct stretch stretch;
    const far_region_view *sources[FAR_BATCH_REGIONS];
    for (begin(&stretch); stretch.cursor.bytes < chunk->bytes;) {
        FAR_TRY(enter_next(chunk, &stretch));
        uint32_t count = far_sources_of(&stretch.batch.remote, sources);
        far_status status =
            far_job_pull(&stretch.job, &link->end, far_path_of(far_way_of(chunk)), sources, count);
        far_regions_leave(&stretch.batch.local);
        if (status == FAR_PENDING)
            return far_local_await_loans(link, chunk, sources, count);
        FAR_TRY(status);
    }
    return FAR_OK;
}
