/* The chunks that the owner has to serve: writes, reads on `ring`, notifications and calls. */
#include "backends/shm/link.h"

#include "backends/shm/gpu_ipc/fabric.h"
#include "backends/shm/gpu_ipc/pull.h"
#include "backends/shm/job.h"
#include "backends/shm/share.h"

#include <farcopy/backend/clock.h>
#include <farcopy/backend/shared_memory.h>

#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

/* While the owner has more bytes than this to pull, a spinning initiator would only take a
 * processor from it. */
#define MAX_SPIN_BYTES (512 * FAR_KIB)

/* The initiator polls this long for a GPU's answer. A GPU answers sooner than a sleeping thread
 * wakes, and does not compete with the initiator for a processor. */
#define GPU_ANSWER_TIME FAR_MILLISECOND

#define CYCLE_BYTES FAR_MIB

/* ---- Room in the shared queue ---- */

static bool is_attached(const far_chunk *chunk)
{
    return chunk->kind == FAR_CHUNK_NOTIFY && chunk->bytes > FAR_SHM_QUEUE_MAX_MESSAGE;
}

static uint32_t units_for(const far_chunk *chunk)
{
    if (is_attached(chunk))
        return 1;
    uint64_t regions = far_min(chunk->blocks, FAR_BATCH_REGIONS);
    bool ring = far_shm_path_of(far_shm_method_of(chunk)) == FAR_PATH_RING;
    far_shm_request_header most = {.segments = (uint32_t)chunk->blocks,
                                   .keys = (uint16_t)regions,
                                   .views = ring ? 0 : (uint16_t)regions,
                                   .payload = ring ? (uint32_t)chunk->bytes : 0,
                                   .reply = (uint32_t)chunk->reply_length};
    uint64_t bytes = sizeof(far_shm_request) + far_shm_layout_of(&most).end;
    return (uint32_t)(far_round_up(bytes, FAR_SHM_QUEUE_UNIT) / FAR_SHM_QUEUE_UNIT);
}

/* Returns the mask of those units of the range that lie in the same word of `busy_units` as
 * `unit`. */
static uint64_t bits_of(uint32_t unit, uint32_t limit)
{
    return UINT64_MAX >> (64 - far_min(limit - unit, 64)) << unit % 64;
}

static void free_units(far_shm_link *link, uint32_t first, uint32_t limit)
{
    for (uint32_t unit = first; unit < limit; unit += 64 - unit % 64)
        atomic_fetch_and(&link->busy_units[unit / 64], ~bits_of(unit, limit));
}

/* Claims all units of the range and returns `first`, or claims none and returns a unit just past a
 * busy one. */
static uint32_t claim_units(far_shm_link *link, uint32_t first, uint32_t limit)
{
    for (uint32_t unit = first; unit < limit; unit += 64 - unit % 64) {
        _Atomic uint64_t *word = &link->busy_units[unit / 64];
        uint64_t bits = bits_of(unit, limit);
        uint64_t seen = atomic_load(word);
        while (!(seen & bits) && !atomic_compare_exchange_weak(word, &seen, seen | bits))
            continue;
        if (seen & bits) {
            free_units(link, first, unit);
            return unit - unit % 64 + 64 - (uint32_t)__builtin_clzll(seen & bits);
        }
    }
    return first;
}

static far_shm_slot *reserve_from(far_shm_link *link, far_chunk *chunk, uint32_t first)
{
    uint32_t units = units_for(chunk);
    for (uint32_t next; first + units <= link->endpoint.queue_units; first = next)
        if ((next = claim_units(link, first, first + units)) == first) {
            link->slots[first].chunk = chunk;
            link->slots[first].units = units;
            return &link->slots[first];
        }
    return NULL;
}

static uint32_t number_of(const far_shm_link *link, const far_shm_slot *slot)
{
    return (uint32_t)(slot - link->slots);
}

/* Reserves the lowest free units, which are the likeliest to be in a cache. But a large transfer on
 * `ring` cycles through the arena, since a line that the reader's own cache still has is slow to
 * write. */
static far_shm_slot *reserve(far_shm_link *link, far_chunk *chunk)
{
    if (far_shm_method_of(chunk) != FAR_METHOD_RING || !(chunk->flags & FAR_CHUNK_LARGE))
        return reserve_from(link, chunk, 0);
    uint32_t first = atomic_load_explicit(&link->next_unit, memory_order_relaxed);
    far_shm_slot *slot =
        reserve_from(link, chunk, first < CYCLE_BYTES / FAR_SHM_QUEUE_UNIT ? first : 0);
    if (slot || (slot = reserve_from(link, chunk, 0)))
        atomic_store_explicit(&link->next_unit, number_of(link, slot) + slot->units,
                              memory_order_relaxed);
    return slot;
}

static far_shm_request *request_of(const far_shm_link *link, const far_shm_slot *slot)
{
    return far_shm_queue_request(link->endpoint.queue, number_of(link, slot));
}

/* The caller holds the endpoint's lock, so that no chunk is parked just after room has become
 * free. */
static void free_slot(far_shm_link *link, far_shm_slot *slot)
{
    uint32_t limit = number_of(link, slot) + slot->units;
    link->endpoint.cuda.bounce_taken &= ~(unsigned)slot->bounce;
    *slot = (far_shm_slot){0};
    free_units(link, number_of(link, slot), limit);
}

static void set_posted(far_shm_link *link, far_shm_slot *slot, bool posted)
{
    uint64_t sign = posted ? 1 : UINT64_MAX;
    atomic_fetch_add(&link->posted, (uint32_t)sign);
    if (slot->work)
        atomic_fetch_add_explicit(&link->posted_work, sign * slot->work, memory_order_relaxed);
    atomic_store_explicit(&slot->posted, posted, memory_order_release);
}

/* ---- Posting. The caller holds `use`, and has the slot to itself ---- */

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

/* Copies between this agent's regions and a request's payload, in either direction. */
static far_status copy_payload(far_shm_endpoint *endpoint, const far_chunk *chunk,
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
    far_shm_request *request = request_of(link, slot);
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
        return slot->on_gpu
                   ? far_gpu_ipc_relay(link, slot, request->body + slot->payload)
                   : copy_payload(&link->endpoint, chunk, batch, request->body + slot->payload);
    return FAR_OK;
}

/* Returns FAR_PENDING until the owner has mapped all sources. The caller holds the endpoint's
 * lock. */
static far_status export_host_sources(far_shm_link *link, const far_region_table *sources)
{
    FAR_TRY(far_regions_enter(sources));
    far_status status = atomic_load(&link->mapped_denied) ? FAR_REQUEST_DENIED : FAR_OK;
    for (uint32_t i = 0; status <= FAR_PENDING && i < sources->count; i++) {
        far_status exported = far_shm_export(&link->endpoint, sources->regions[i]);
        status = exported == FAR_OK ? status : exported;
    }
    far_regions_leave(sources);
    return status;
}

/* Exports whatever the owner is to pull, be it host or GPU memory, and returns FAR_PENDING until
 * the owner has imported it. The caller holds the endpoint's lock. */
static far_status export_sources(far_shm_link *link, const far_shm_slot *slot,
                                 const far_batch *batch)
{
    far_shm_method method = far_shm_method_of(slot->chunk);
    if (far_shm_path_of(method) != FAR_PATH_CUDA)
        return method == FAR_METHOD_MAPPED_WRITE ? export_host_sources(link, &batch->local)
                                                 : FAR_OK;
    if (link->endpoint.cuda.sibling)
        return FAR_OK;
    if (!slot->on_gpu)
        return export_host_sources(link, &batch->local);
    FAR_TRY(far_regions_enter(&batch->local));
    far_status status = far_gpu_ipc_export_sources(&link->endpoint, &batch->local, &batch->remote);
    far_regions_leave(&batch->local);
    return status;
}

/* Returns whether export_sources is known to have nothing to do. */
static bool is_exported(const far_shm_link *link, far_shm_method method,
                        const far_region_table *sources)
{
    if (method != FAR_METHOD_MAPPED_WRITE)
        return far_shm_path_of(method) != FAR_PATH_CUDA;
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
    set_posted(link, slot, true);
    far_shm_fifo_put(urgent ? &endpoint->queue->urgent : &endpoint->queue->bulk,
                     urgent ? &link->urgent_put : &link->bulk_put, number_of(link, slot));
    far_shm_watch_liveness(link);
}

/* Enqueues a request once its sources are exported. `status` is the result of filling the request.
 * `batch` is null if nothing needs to be exported. */
static far_status publish(far_shm_link *link, far_shm_slot *slot, const far_batch *batch,
                          far_status status)
{
    far_shm_endpoint *endpoint = &link->endpoint;
    far_chunk *chunk = slot->chunk;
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
            free_slot(link, slot);
        if (status == FAR_PENDING)
            far_shm_park(link, chunk);
        far_unlock(&endpoint->lock);
        FAR_TRY(status);
    }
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
        free_slot(link, slot);
    if (status == FAR_PENDING)
        far_shm_park(link, chunk);
    far_unlock(&link->endpoint.lock);
    FAR_TRY(status);

    uint8_t *body = request_of(link, slot)->body;
    far_shm_request_header sizes = {.segments = batch->count,
                                    .keys = (uint16_t)batch->remote.count};
    far_gpu_ipc_redirect_to_bounce(link, slot, batch,
                                   (void *)(body + far_shm_layout_of(&sizes).views));
    status = far_gpu_ipc_relay(link, slot, NULL);
    return status == FAR_PENDING ? status : publish(link, slot, NULL, status);
}

/* Returns FAR_PENDING once the chunk is posted, parked or being copied by a GPU. After an error the
 * slot is free. */
static far_status post(far_shm_link *link, far_shm_slot *slot)
{
    far_batch batch;
    far_status status = fill(link, slot, &batch);
    if (status == FAR_OK && far_shm_method_of(slot->chunk) == FAR_METHOD_BOUNCED_WRITE)
        return bounce(link, slot, &batch);
    return status == FAR_PENDING ? status : publish(link, slot, &batch, status);
}

/* Posts a notification that is too long for the shared queue, and returns as `post` does. */
static far_status post_attached(far_shm_link *link, far_shm_slot *slot)
{
    const far_chunk *chunk = slot->chunk;
    far_shm_request *request = request_of(link, slot);
    request->header = (far_shm_request_header){
        .kind = FAR_CHUNK_NOTIFY, .number = chunk->number, .floor = chunk->floor};
    atomic_store_explicit(&request->state, FAR_REQUEST_POSTED, memory_order_release);
    slot->end.bytes = chunk->bytes;

    far_shm_packet packet = {.message = {.type = FAR_MESSAGE_REQUEST,
                                         .attachment = {chunk->bytes, number_of(link, slot)}}};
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
        set_posted(link, slot, true);
        far_shm_watch_liveness(link);
    } else {
        free_slot(link, slot);
    }
    far_unlock(&link->endpoint.lock);
    far_shm_packet_close(&packet);
    return status == FAR_OK ? FAR_PENDING : status;
}

far_status far_shm_post_request(far_shm_link *link, far_chunk *chunk)
{
    FAR_TRY(far_shm_endpoint_check(&link->endpoint));
    far_shm_slot *slot = reserve(link, chunk);
    if (!slot) {
        far_lock(&link->endpoint.lock);
        if (!(slot = reserve(link, chunk)))
            far_shm_park(link, chunk);
        far_unlock(&link->endpoint.lock);
    }
    if (!slot)
        return FAR_PENDING;
    return is_attached(chunk) ? post_attached(link, slot) : post(link, slot);
}

/* ---- Answers ---- */

/* Copies the payload of a read to its destination. The segments are resolved again, because the
 * owner could have changed those in the shared queue. */
static far_status scatter(far_shm_link *link, const far_shm_slot *slot)
{
    far_segment segments[256];
    const far_region_view *sources[FAR_BATCH_REGIONS];
    far_batch batch;
    batch.segments = segments;
    batch.capacity = FAR_COUNT(segments);
    uint8_t *payload = request_of(link, slot)->body + slot->payload;
    for (far_cursor at = slot->begin; at.bytes < slot->end.bytes; payload += batch.bytes) {
        far_chunk_resolve(slot->chunk, &at, slot->end.bytes - at.bytes, &batch);
        FAR_TRY(copy_payload(&link->endpoint, slot->chunk, &batch, payload));
        FAR_TRY(
            far_sources_check(&link->endpoint, sources, far_sources_of(&batch.remote, sources)));
    }
    return FAR_OK;
}

static far_status read_answer(far_shm_link *link, const far_shm_slot *slot)
{
    const far_shm_request *request = request_of(link, slot);
    uint32_t status = atomic_load_explicit(&request->status, memory_order_relaxed);
    if (status != FAR_OK)
        return far_fail(far_status_of_peer(status), "at '%s': %.*s", link->endpoint.name,
                        FAR_MESSAGE_BYTES, (const char *)request->body);
    const far_chunk *chunk = slot->chunk;
    if (chunk->reply_length)
        memcpy(chunk->reply, request->body + slot->payload + chunk->bytes, chunk->reply_length);
    if (chunk->kind != FAR_CHUNK_READ)
        return FAR_OK;
    return slot->on_gpu
               ? far_gpu_ipc_relay(link, slot, request_of(link, slot)->body + slot->payload)
               : scatter(link, slot);
}

static bool has_answer(const far_shm_link *link)
{
    return link->endpoint.up &&
           far_shm_fifo_has_more(&link->endpoint.queue->answers, link->answers_taken);
}

static far_shm_slot *take_answer(far_shm_link *link)
{
    far_shm_endpoint *endpoint = &link->endpoint;
    far_shm_slot *slot = NULL;
    far_lock(&endpoint->lock);
    if (has_answer(link)) {
        uint32_t number = far_shm_fifo_peek(&endpoint->queue->answers, link->answers_taken);
        atomic_store_explicit(&link->answers_taken, link->answers_taken + 1, memory_order_relaxed);
        if (number < endpoint->queue_units && link->slots[number].posted)
            set_posted(link, slot = &link->slots[number], false);
        else
            (void)shutdown(endpoint->watch.descriptor,
                           SHUT_RD); /* the loop then ends the connection */
    }
    far_unlock(&endpoint->lock);
    return slot;
}

/* Completes an answered request. The caller holds `use`, and this function releases it. */
static void complete_and_unlock(far_shm_link *link, far_shm_slot *slot, far_status status)
{
    far_shm_endpoint *endpoint = &link->endpoint;
    far_chunk *chunk = slot->chunk;
    bool blocking = slot->blocking;
    bool more = status == FAR_OK && slot->end.bytes < chunk->bytes;
    if (more && far_chunk_order(chunk) != FAR_ORDER_GO) {
        more = false;
        status = FAR_FAIL(FAR_ERR_CANCELLED, "the transfer was stopped");
    }
    if (more)
        status = post(link, slot);
    far_lock(&endpoint->lock);
    if (!more)
        free_slot(link, slot);
    bool parked = link->parked;
    far_unlock(&endpoint->lock);
    far_read_unlock(&endpoint->use);

    if (blocking)
        far_link_unblock_transfers(link->link);
    if (parked)
        far_shm_unpark(link);
    far_shm_hand_back(link, chunk, status);
}

void far_shm_resume(far_shm_link *link, far_shm_slot *slot, far_status status)
{
    far_chunk *chunk = slot->chunk;
    far_read_lock(&link->endpoint.use);
    if (chunk->kind == FAR_CHUNK_READ) {
        complete_and_unlock(link, slot, status);
        return;
    }
    if (status == FAR_OK && far_chunk_order(chunk) != FAR_ORDER_GO)
        status = FAR_FAIL(FAR_ERR_CANCELLED, "the transfer was stopped");
    status = publish(link, slot, NULL, status);
    far_read_unlock(&link->endpoint.use);
    far_shm_hand_back(link, chunk, status);
}

/* Returns false if there was no answer. */
static bool reap_one(far_shm_link *link)
{
    far_read_lock(&link->endpoint.use);
    far_shm_slot *slot = has_answer(link) ? take_answer(link) : NULL;
    bool abandoned = slot && !slot->chunk;
    far_status status = slot && !abandoned ? read_answer(link, slot) : FAR_PENDING;
    if (abandoned || status != FAR_PENDING)
        complete_and_unlock(link, slot, status);
    else
        far_read_unlock(&link->endpoint.use);
    return slot;
}

/* The loop is bounded by the most answers that can have been waiting at its start. A later answer
 * rings the doorbell, or is found by a poller. */
void far_shm_reap(far_shm_link *link)
{
    for (uint32_t most = FAR_SHM_QUEUE_MAX_UNITS; most && reap_one(link);)
        most--;
}

far_poll far_shm_poll(void *context)
{
    far_shm_link *link = context;
    if (link->fabric)
        return far_fabric_poll(link);
    far_poll pulled = far_gpu_ipc_poll(&link->endpoint);
    if (!atomic_load_explicit(&link->posted, memory_order_relaxed))
        return pulled;
    if (reap_one(link))
        return FAR_POLL_WORKED;
    if (pulled != FAR_POLL_LATER)
        return pulled;
    uint64_t poll_until = atomic_load_explicit(&link->poll_until, memory_order_relaxed);
    if (poll_until && far_now() < poll_until)
        return FAR_POLL_NEEDED;
    return atomic_load_explicit(&link->posted_work, memory_order_relaxed) > MAX_SPIN_BYTES
               ? FAR_POLL_LATER
               : FAR_POLL_SOON;
}

/* A new shared queue shows no pollers, even if threads are polling the link. That costs extra
 * doorbells, but loses no wake-up. */
void far_shm_set_polling(void *context, bool polling)
{
    far_shm_link *link = context;
    far_shm_endpoint *endpoint = &link->endpoint;
    far_read_lock(&endpoint->use);
    far_lock(&endpoint->lock);
    link->pollers += polling ? 1 : UINT32_MAX;
    bool last = !link->pollers;
    if (endpoint->up)
        atomic_store(&endpoint->queue->initiator.pollers, link->pollers);
    bool missed = last && has_answer(link);
    far_unlock(&endpoint->lock);
    far_read_unlock(&endpoint->use);
    if (missed)
        far_shm_reap(link);
}

/* ---- Stopping ---- */

/* Returns whether the slot's chunk can be handed back now, and sets the status to hand it back
 * with. A stopped read always can, because it changes nothing at the owner and its payload stays in
 * the shared queue. The caller holds the endpoint's lock. */
static bool try_cancel(far_shm_link *link, far_shm_slot *slot, far_status *status)
{
    far_order order = far_chunk_order(slot->chunk);
    uint32_t posted = FAR_REQUEST_POSTED;
    *status = FAR_ERR_CANCELLED;
    if (order == FAR_ORDER_GO)
        return false;
    if (atomic_compare_exchange_strong(&request_of(link, slot)->state, &posted,
                                       FAR_REQUEST_CANCELLED) ||
        slot->chunk->kind == FAR_CHUNK_READ || slot->chunk->flags & FAR_CHUNK_HARMLESS)
        return true;
    if (order != FAR_ORDER_ABANDON)
        return false;
    far_link_block_transfers(link->link);
    slot->blocking = true;
    *status = FAR_ERR_UNKNOWN_OUTCOME;
    return true;
}

static void collect(far_chunk **chunks, far_chunk *chunk, far_status status)
{
    chunk->scratch[0].number = status;
    chunk->next = *chunks;
    *chunks = chunk;
}

void far_shm_cancel_pending(void *context)
{
    far_shm_link *link = context;
    far_shm_endpoint *endpoint = &link->endpoint;
    far_chunk *chunks = NULL;
    far_status status;
    if (link->fabric) {
        (void)far_fabric_poll(link);
        return;
    }
    far_shm_reap(link);
    far_gpu_ipc_cancel_pending(endpoint);
    far_read_lock(&endpoint->use);
    far_lock(&endpoint->lock);
    for (uint32_t i = 0; endpoint->up && link->posted && i < endpoint->queue_units; i++) {
        far_shm_slot *slot = &link->slots[i];
        if (slot->posted && slot->chunk && try_cancel(link, slot, &status)) {
            collect(&chunks, slot->chunk, status);
            slot->chunk = NULL;
        }
    }
    far_unlock(&endpoint->lock);
    far_read_unlock(&endpoint->use);

    /* The core does not issue a parked chunk again if it has been stopped. */
    far_shm_unpark(link);
    for (far_chunk *next; chunks; chunks = next) {
        next = chunks->next;
        far_chunk_done(chunks,
                       far_fail((far_status)chunks->scratch[0].number, "the transfer was stopped"));
    }
}

far_chunk *far_shm_abandon_requests(far_shm_link *link, unsigned *blocking)
{
    far_lock(&link->endpoint.lock);
    far_chunk *chunks = link->parked;
    for (uint32_t i = 0; link->slots && i < link->endpoint.queue_units; i++) {
        *blocking += link->slots[i].blocking;
        if (link->slots[i].chunk)
            collect(&chunks, link->slots[i].chunk, FAR_ERR_PEER_LOST);
    }
    free(link->slots);
    link->slots = NULL;
    link->parked = NULL;
    free_units(link, 0, FAR_SHM_QUEUE_MAX_UNITS);
    link->urgent_put = link->bulk_put = 0;
    link->answers_taken = link->posted = 0;
    link->posted_work = 0;
    far_table_clear(&link->requested);
    far_unlock(&link->endpoint.lock);
    return chunks;
}
