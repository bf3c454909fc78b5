/* The chunks that the initiator copies by itself: reads, and transfers within one agent. */
#include "backends/shm/link.h"

#include "backends/shm/job.h"
#include "backends/shm/share.h"

/* A batch with its segments. */
struct step {
    far_cursor cursor;
    far_batch batch;
    far_shm_job job;
    far_segment segments[256];
};

static void begin(struct step *step)
{
    step->cursor = (far_cursor){0};
    step->batch.segments = step->segments;
    step->batch.capacity = FAR_COUNT(step->segments);
}

/* Resolves the next batch, enters its local regions and fills in its job, except for the remote
 * side. */
static far_status enter_next(const far_chunk *chunk, struct step *step)
{
    far_batch *batch = &step->batch;
    if (far_chunk_order(chunk) != FAR_ORDER_GO)
        return FAR_FAIL(FAR_ERR_CANCELLED, "the transfer was stopped");
    far_chunk_resolve(chunk, &step->cursor, UINT64_MAX, batch);
    far_shm_job_begin(&step->job, chunk->kind, chunk->flags, batch->segments, batch->count);
    FAR_TRY(far_shm_side_of_regions(&step->job.local, &batch->local));
    return far_regions_enter(&batch->local);
}

static far_status copy_batch(struct step *step)
{
    const far_region_table *remote = &step->batch.remote;
    FAR_TRY(far_shm_side_of_regions(&step->job.remote, remote));
    FAR_TRY(far_regions_enter(remote));
    far_status status = far_shm_job_copy(&step->job);
    far_regions_leave(remote);
    return status;
}

far_status far_shm_copy_within(far_chunk *chunk)
{
    struct step step;
    far_status status = FAR_OK;
    for (begin(&step); status == FAR_OK && step.cursor.bytes < chunk->bytes;) {
        FAR_TRY(enter_next(chunk, &step));
        status = copy_batch(&step);
        far_regions_leave(&step.batch.local);
    }
    return status;
}

far_status far_shm_request_export(far_shm_link *link, const far_region_view *source)
{
    uint64_t address;
    if (far_shm_import_locate(&link->endpoint, source, &address) != FAR_PENDING ||
        far_table_get(&link->requested, source->allocation))
        return FAR_OK;
    far_shm_packet packet = {
        .message = {.type = FAR_MESSAGE_EXPORT_REQUEST,
                    .export_info = {.allocation = source->allocation, .key = source->key}}};
    FAR_TRY(far_table_reserve(&link->requested, 1));
    FAR_TRY(far_shm_endpoint_send(&link->endpoint, &packet));
    return far_table_put(&link->requested, source->allocation, link);
}

/* No import can arrive between the lookup that missed it and this call, since the caller holds
 * `use`. */
far_status far_shm_await_imports(far_shm_link *link, far_chunk *chunk,
                                 const far_region_view *const *sources, uint32_t count)
{
    far_lock(&link->endpoint.lock);
    far_status status = atomic_load(&link->mapped_denied) ? FAR_REQUEST_DENIED : FAR_OK;
    for (uint32_t i = 0; status == FAR_OK && i < count; i++)
        status = far_shm_request_export(link, sources[i]);
    if (status == FAR_OK)
        far_shm_park(link, chunk);
    far_unlock(&link->endpoint.lock);
    return status == FAR_OK ? FAR_PENDING : status;
}

far_status far_shm_pull(far_shm_link *link, far_chunk *chunk)
{
    struct step step;
    const far_region_view *sources[FAR_BATCH_REGIONS];
    for (begin(&step); step.cursor.bytes < chunk->bytes;) {
        FAR_TRY(enter_next(chunk, &step));
        uint32_t count = far_sources_of(&step.batch.remote, sources);
        far_status status = far_shm_job_pull(
            &step.job, &link->endpoint, far_shm_path_of(far_shm_method_of(chunk)), sources, count);
        far_regions_leave(&step.batch.local);
        if (status == FAR_PENDING)
            return far_shm_await_imports(link, chunk, sources, count);
        FAR_TRY(status);
    }
    return FAR_OK;
}
