/* Posting the chunks that the owner has to serve: writes, reads on `ring`, notifications and calls.
 * The caller of each function holds `use`, and has the slot to itself. */
#include "backends/shm/job.h"
#include "backends/shm/share.h"
#include "backends/shm/slot.h"

#include <farcopy/backend/clock.h>
#include <farcopy/backend/shared_memory.h>

#include <sched.h>
#include <string.h>

/* The initiator polls this long for a GPU's answer. A GPU answers sooner than a sleeping thread
 * wakes, and does not compete with the initiator for a processor. */
#define GPU_ANSWER_TIME FAR_MILLISECOND

/* A thread that is waiting at the owner answers a call within this time, and a nanosecond more for
 * each byte. */
#define PROMPT_ANSWER (4 * FAR_MICROSECOND)

static uint32_t flags_of(const far_chunk *chunk)
{
    return chunk->flags | (far_shm_method_of(chunk) == FAR_METHOD_RELAY ? FAR_HEADER_RELAYED : 0);
}

static void write_tables(far_shm_request *request, const far_shm_request_header *header,
                         const far_batch *batch)
{
    far_shm_layout layout = far_shm_layout_of(header);
    uint64_t *keys = (void *)(request->body + layout.keys);
    far_region_view *views = (void *)(request->body + layout.views);
    for (uint32_t i = 0; i < header->keys; i++)
        keys[i] = far_region_view_of(batch->remote.regions[i])->key;
    for (uint32_t i = 0; i < header->views; i++)
        views[i] = *far_region_view_of(batch->local.regions[i]);
}

far_status far_shm_copy_payload(far_shm_endpoint *endpoint, const far_chunk *chunk,
                                const far_batch *batch, uint8_t *payload)
{
    far_shm_job job;
    far_shm_job_begin(&job, chunk->kind, flags_of(chunk), batch->segments, batch->count);
    far_shm_side_of_buffer(&job.remote, payload, batch->bytes);
    FAR_TRY(far_shm_side_of_regions(&job.local, &batch->local));
    FAR_TRY(far_regions_enter(&batch->local));
    far_status status = far_shm_job_copy_payload(&job, endpoint);
    far_regions_leave(&batch->local);
    return status;
}

/* Writes the next request of the slot's chunk. Returns FAR_PENDING if a GPU has begun to fill the
 * payload. */
static far_status fill(far_shm_link *link, far_shm_slot *slot, far_batch *batch)
{
    const far_chunk *chunk = slot->chunk;
    far_shm_request *request = far_shm_slot_request(link, slot);
    far_shm_method method = far_shm_method_of(chunk);
    bool ring = far_shm_path_of(method) == FAR_PATH_RING;
    slot->begin = slot->end;
    batch->segments = (void *)request->body;
    batch->capacity = (uint32_t)chunk->blocks;
    bool bounced = method == FAR_METHOD_BOUNCED_WRITE;
    bool picks = far_shm_path_of(method) == FAR_PATH_CUDA && !bounced && !slot->begin.bytes &&
                 far_gpu_ipc_write_picks(chunk, request->body, batch);
    if (picks)
        slot->end.bytes = chunk->bytes;
    else if (!far_chunk_resolve(chunk, &slot->end, UINT64_MAX, batch))
        slot->end.bytes = batch->bytes = chunk->bytes; /* a message */

    far_shm_request_header header = {
        .kind = (uint8_t)chunk->kind,
        .path = (uint8_t)far_shm_path_of(method),
        .flags = (uint16_t)(flags_of(chunk) | (picks ? FAR_HEADER_PICKS : 0)),
        .keys = (uint16_t)batch->remote.count,
        .views = ring      ? 0
                 : bounced ? 1
                           : (uint16_t)batch->local.count,
        .segments = batch->count,
        .payload = ring ? (uint32_t)batch->bytes : 0,
        .reply = (uint32_t)chunk->reply_length,
        .processor = (uint32_t)sched_getcpu(),
        .transfer = chunk->transfer,
        .number = chunk->number,
        .floor = chunk->floor};
    request->header = header;
    atomic_store_explicit(&request->state, FAR_REQUEST_POSTED, memory_order_relaxed);
    write_tables(request, &header, batch);
    slot->payload = far_shm_layout_of(&header).payload;
    slot->work = ring ? 0 : batch->bytes;
    slot->on_gpu =
        batch->local.count && far_region_view_of(batch->local.regions[0])->kind == FAR_KIND_GPU;

    if (chunk->message)
        memcpy(request->body + slot->payload, chunk->message, chunk->bytes);
    else if (ring && chunk->kind == FAR_CHUNK_WRITE)
        return slot->on_gpu ? far_gpu_ipc_relay(link, slot, request->body + slot->payload)
                            : far_shm_copy_payload(&link->endpoint, chunk, batch,
                                                   request->body + slot->payload);
    return FAR_OK;
}

/* Returns FAR_PENDING until the owner has mapped all sources, which the caller has entered. */
static far_status export_host_sources(far_shm_link *link, const far_region_table *sources)
{
    far_status status = atomic_load(&link->mapped_denied) ? FAR_REQUEST_DENIED : FAR_OK;
    for (uint32_t i = 0; status <= FAR_PENDING && i < sources->count; i++) {
        far_status exported = far_shm_export(&link->endpoint, sources->regions[i]);
        status = exported == FAR_OK ? status : exported;
    }
    return status;
}

/* Exports whatever the owner is to pull, be it host or GPU memory, and returns FAR_PENDING until
 * the owner has imported it. The caller holds the endpoint's lock. */
static far_status export_sources(far_shm_link *link, const far_shm_slot *slot,
                                 const far_batch *batch)
{
    FAR_TRY(far_regions_enter(&batch->local));
    far_status status = slot->on_gpu
                            ? far_gpu_ipc_share_sources(&link->endpoint, slot->chunk, batch)
                            : export_host_sources(link, &batch->local);
    far_regions_leave(&batch->local);
    return status;
}

/* Returns whether the sources need no export, or are known to have one. */
static bool is_exported(const far_shm_link *link, far_shm_method method,
                        const far_region_table *sources)
{
    if (method != FAR_METHOD_MAPPED_WRITE)
        return far_shm_path_of(method) != FAR_PATH_CUDA || link->endpoint.cuda.sibling;
    for (uint32_t i = 0; i < sources->count; i++)
        if (!far_shm_export_is_acknowledged(&link->endpoint,
                                            far_region_view_of(sources->regions[i])->allocation))
            return false;
    return !atomic_load(&link->mapped_denied);
}

/* Once the request is posted, far_shm_cancel_pending may hand its chunk back at any time. */
static void enqueue(far_shm_link *link, far_shm_slot *slot)
{
    far_shm_endpoint *endpoint = &link->endpoint;
    bool urgent = slot->chunk->flags & FAR_CHUNK_URGENT;
    if ((far_shm_method_of(slot->chunk) == FAR_METHOD_GPU_WRITE || slot->bounce) &&
        endpoint->shm->settings->spin != FAR_OFF)
        atomic_store_explicit(&link->poll_until, far_now() + GPU_ANSWER_TIME, memory_order_relaxed);
    far_shm_slot_set_posted(link, slot, true);
    far_shm_fifo_put(urgent ? &endpoint->queue->urgent : &endpoint->queue->bulk,
                     urgent ? &link->urgent_put : &link->bulk_put, far_shm_slot_number(link, slot));
    far_shm_watch_liveness(link);
}

/* Leaves the doorbell to a poller that gets no prompt answer: see waiter.c. The calls that are
 * ahead of this one need their time too. */
static void defer_doorbell(far_shm_link *link, uint64_t bytes)
{
    uint64_t due = far_now() + PROMPT_ANSWER;
    if (atomic_load_explicit(&link->posted, memory_order_relaxed) > 1)
        due = far_max(due, atomic_load_explicit(&link->ring_at, memory_order_relaxed));
    atomic_store_explicit(&link->ring_at, due + bytes, memory_order_relaxed);
}

far_status far_shm_slot_publish(far_shm_link *link, far_shm_slot *slot, const far_batch *batch,
                                far_status status)
{
    far_shm_endpoint *endpoint = &link->endpoint;
    far_chunk *chunk = slot->chunk;
    bool urgent_call = chunk->kind == FAR_CHUNK_CALL && chunk->flags & FAR_CHUNK_URGENT;
    uint64_t bytes = chunk->bytes + chunk->reply_length;
    if (status == FAR_OK &&
        (!batch || is_exported(link, far_shm_method_of(chunk), &batch->local))) {
        enqueue(link, slot);
    } else {
        far_lock(&endpoint->lock);
        if (status == FAR_OK)
            status = export_sources(link, slot, batch);
        if (status == FAR_OK)
            enqueue(link, slot);
        else
            far_shm_slot_free(link, slot);
        if (status == FAR_PENDING)
            far_shm_park(link, chunk);
        far_unlock(&endpoint->lock);
        FAR_TRY(status);
    }
    if (urgent_call && atomic_load(&endpoint->queue->owner.leased))
        defer_doorbell(link, bytes);
    else
        far_shm_ring_doorbell(endpoint, &endpoint->queue->owner);
    return FAR_PENDING;
}

/* The request is published once this process's GPU has filled its part of the bounce buffer. */
static far_status bounce(far_shm_link *link, far_shm_slot *slot, const far_batch *batch)
{
    far_chunk *chunk = slot->chunk;
    far_gpu_ipc_make_bounce(link, batch);
    far_lock(&link->endpoint.lock);
    far_status status = far_gpu_ipc_reserve_bounce(link, slot, batch);
    if (status != FAR_OK)
        far_shm_slot_free(link, slot);
    if (status == FAR_PENDING)
        far_shm_park(link, chunk);
    far_unlock(&link->endpoint.lock);
    FAR_TRY(status);

    uint8_t *body = far_shm_slot_request(link, slot)->body;
    far_shm_request_header sizes = {.segments = batch->count,
                                    .keys = (uint16_t)batch->remote.count};
    far_gpu_ipc_redirect_to_bounce(link, slot, batch,
                                   (void *)(body + far_shm_layout_of(&sizes).views));
    status = far_gpu_ipc_relay(link, slot, NULL);
    return status == FAR_PENDING ? status : far_shm_slot_publish(link, slot, NULL, status);
}

far_status far_shm_slot_post(far_shm_link *link, far_shm_slot *slot)
{
    far_batch batch;
    far_status status = fill(link, slot, &batch);
    if (status == FAR_OK && far_shm_method_of(slot->chunk) == FAR_METHOD_BOUNCED_WRITE)
        return bounce(link, slot, &batch);
    return status == FAR_PENDING ? status : far_shm_slot_publish(link, slot, &batch, status);
}

/* Posts a notification that is too long for the shared queue, and returns as far_shm_slot_post
 * does. */
static far_status post_attached(far_shm_link *link, far_shm_slot *slot)
{
    const far_chunk *chunk = slot->chunk;
    far_shm_request *request = far_shm_slot_request(link, slot);
    request->header = (far_shm_request_header){
        .kind = FAR_CHUNK_NOTIFY, .number = chunk->number, .floor = chunk->floor};
    atomic_store_explicit(&request->state, FAR_REQUEST_POSTED, memory_order_release);
    slot->end.bytes = chunk->bytes;

    far_shm_packet packet = {
        .message = {.type = FAR_MESSAGE_REQUEST,
                    .attachment = {chunk->bytes, far_shm_slot_number(link, slot)}}};
    void *copy = NULL;
    far_status status = far_shared_create("farcopy-note", chunk->bytes, packet.descriptors, &copy);
    if (status == FAR_OK) {
        packet.descriptor_count = 1;
        far_shared_unmap(memcpy(copy, chunk->message, chunk->bytes), chunk->bytes);
    }
    far_lock(&link->endpoint.lock);
    if (status == FAR_OK)
        status = far_shm_endpoint_send(&link->endpoint, &packet);
    if (status == FAR_OK) {
        far_shm_slot_set_posted(link, slot, true);
        far_shm_watch_liveness(link);
    } else {
        far_shm_slot_free(link, slot);
    }
    far_unlock(&link->endpoint.lock);
    far_shm_packet_close(&packet);
    return status == FAR_OK ? FAR_PENDING : status;
}

far_status far_shm_post_request(far_shm_link *link, far_chunk *chunk)
{
    FAR_TRY(far_shm_endpoint_check(&link->endpoint));
    far_shm_slot *slot = far_shm_slot_reserve(link, chunk);
    if (!slot) {
        far_lock(&link->endpoint.lock);
        if (!(slot = far_shm_slot_reserve(link, chunk)))
            far_shm_park(link, chunk);
        far_unlock(&link->endpoint.lock);
    }
    if (!slot)
        return FAR_PENDING;
    return far_shm_is_attached(chunk) ? post_attached(link, slot) : far_shm_slot_post(link, slot);
}
