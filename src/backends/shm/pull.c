/* The chunks that the initiator copies by itself: reads, and transfers within one agent. */
#include "backends/shm/link.h"

#include "backends/shm/job.h"
#include "backends/shm/share.h"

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
                                 const far_region_table *sources)
{
    far_lock(&link->endpoint.lock);
    far_status status = atomic_load(&link->mapped_denied) ? FAR_REQUEST_DENIED : FAR_OK;
    for (uint32_t i = 0; status == FAR_OK && i < sources->count; i++)
        status = far_shm_request_export(link, far_region_view_of(sources->regions[i]));
    if (status == FAR_OK)
        far_shm_park(link, chunk);
    far_unlock(&link->endpoint.lock);
    return status == FAR_OK ? FAR_PENDING : status;
}

/* The job has its local side, whose regions the caller has entered. */
static far_status copy_batch(far_shm_link *link, far_shm_method method, far_shm_job *job,
                             const far_region_table *remote)
{
    const far_region_view *sources[FAR_BATCH_REGIONS];
    if (method != FAR_METHOD_SELF)
        return far_shm_job_pull(job, &link->endpoint, far_shm_path_of(method), sources,
                                far_sources_of(remote, sources));
    FAR_TRY(far_shm_side_of_regions(&job->remote, remote));
    FAR_TRY(far_regions_enter(remote));
    far_status status = far_shm_job_copy(job);
    far_regions_leave(remote);
    return status;
}

far_status far_shm_pull(far_shm_link *link, far_chunk *chunk)
{
    far_segment segments[256];
    far_shm_job job;
    far_batch batch;
    batch.segments = segments;
    batch.capacity = FAR_COUNT(segments);
    for (far_cursor cursor = {0}; cursor.bytes < chunk->bytes;) {
        if (far_chunk_order(chunk) != FAR_ORDER_GO)
            return FAR_FAIL(FAR_ERR_CANCELLED, "the transfer was stopped");
        far_chunk_resolve(chunk, &cursor, UINT64_MAX, &batch);
        far_shm_job_begin(&job, chunk->kind, chunk->flags, segments, batch.count);
        FAR_TRY(far_shm_side_of_regions(&job.local, &batch.local));
        FAR_TRY(far_regions_enter(&batch.local));
        far_status status = copy_batch(link, far_shm_method_of(chunk), &job, &batch.remote);
        far_regions_leave(&batch.local);
        if (status == FAR_PENDING)
            return far_shm_await_imports(link, chunk, &batch.remote);
        FAR_TRY(status);
    }
    return FAR_OK;
}
