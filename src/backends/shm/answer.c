/* Taking the owner's answers, and stopping the requests that have none yet. */
#include "backends/shm/gpu_ipc/fabric.h"
#include "backends/shm/gpu_ipc/pull.h"
#include "backends/shm/job.h"
#include "backends/shm/slot.h"

#include <farcopy/backend/outcome.h>

#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

/* While the owner has more bytes than this to pull, a spinning initiator would only take a
 * processor from it. */
#define MAX_SPIN_BYTES (512 * FAR_KIB)

/* Copies the payload of a read to its destination. The segments are resolved again, because the
 * owner could have changed those in the shared queue. */
static far_status scatter(far_shm_link *link, const far_shm_slot *slot)
{
    far_segment segments[256];
    const far_region_view *sources[FAR_BATCH_REGIONS];
    far_batch batch;
    batch.segments = segments;
    batch.capacity = FAR_COUNT(segments);
    uint8_t *payload = far_shm_slot_request(link, slot)->body + slot->payload;
    for (far_cursor at = slot->begin; at.bytes < slot->end.bytes; payload += batch.bytes) {
        far_chunk_resolve(slot->chunk, &at, slot->end.bytes - at.bytes, &batch);
        FAR_TRY(far_shm_copy_payload(&link->endpoint, slot->chunk, &batch, payload));
        FAR_TRY(
            far_sources_check(&link->endpoint, sources, far_sources_of(&batch.remote, sources)));
    }
    return FAR_OK;
}

static far_status read_answer(far_shm_link *link, const far_shm_slot *slot)
{
    const far_shm_request *request = far_shm_slot_request(link, slot);
    uint32_t status = atomic_load_explicit(&request->status, memory_order_relaxed);
    if (status != FAR_OK)
        return far_fail(far_status_of_peer(status), "at '%s': %.*s", link->endpoint.name,
                        FAR_MESSAGE_BYTES, (const char *)request->body);
    const far_chunk *chunk = slot->chunk;
    if (chunk->reply_length)
        memcpy(chunk->reply, request->body + slot->payload + chunk->bytes, chunk->reply_length);
    if (chunk->kind != FAR_CHUNK_READ)
        return FAR_OK;
    return slot->on_gpu ? far_gpu_ipc_relay(link, slot,
                                            far_shm_slot_request(link, slot)->body + slot->payload)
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
        if (number < endpoint->queue_units && link->slots[number].posted) {
            far_shm_request_prefetch(far_shm_queue_request(endpoint->queue, number));
            far_shm_prefetch_to_write(&endpoint->queue->initiator); /* to stop polling */
            far_shm_slot_set_posted(link, slot = &link->slots[number], false);
        } else {
            /* The loop then ends the connection. */
            (void)shutdown(endpoint->watch.descriptor, SHUT_RD);
        }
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
        status = far_shm_slot_post(link, slot);
    far_lock(&endpoint->lock);
    if (!more)
        far_shm_slot_free(link, slot);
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
    status = far_shm_slot_publish(link, slot, NULL, status);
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

static void ring_deferred_doorbell(far_shm_link *link)
{
    far_shm_endpoint *endpoint = &link->endpoint;
    far_read_lock(&endpoint->use);
    if (atomic_exchange(&link->ring_at, 0) && endpoint->up)
        far_shm_ring_doorbell(endpoint, &endpoint->queue->owner);
    far_read_unlock(&endpoint->use);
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
    uint64_t ring_at = atomic_load_explicit(&link->ring_at, memory_order_relaxed);
    if (ring_at && far_now() >= ring_at)
        ring_deferred_doorbell(link);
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
    if (last && atomic_load(&link->ring_at) && atomic_load(&link->posted))
        ring_deferred_doorbell(link);
}

/* ---- Stopping ---- */

/* Returns whether the slot's chunk can be handed back now, and then sets its outcome. A stopped
 * read always can, because it changes nothing at the owner and its payload stays in the shared
 * queue. The caller holds the endpoint's lock. */
static bool try_cancel(far_shm_link *link, far_shm_slot *slot)
{
    far_order order = far_chunk_order(slot->chunk);
    uint32_t posted = FAR_REQUEST_POSTED;
    far_status status = FAR_ERR_CANCELLED;
    if (order == FAR_ORDER_GO)
        return false;
    if (!atomic_compare_exchange_strong(&far_shm_slot_request(link, slot)->state, &posted,
                                        FAR_REQUEST_CANCELLED) &&
        slot->chunk->kind != FAR_CHUNK_READ && !(slot->chunk->flags & FAR_CHUNK_HARMLESS)) {
        if (order != FAR_ORDER_ABANDON)
            return false;
        far_link_block_transfers(link->link);
        slot->blocking = true;
        status = FAR_ERR_UNKNOWN_OUTCOME;
    }
    far_chunk_set_outcome(slot->chunk, far_fail(status, "the transfer was stopped"));
    return true;
}

void far_shm_cancel_pending(void *context)
{
    far_shm_link *link = context;
    far_shm_endpoint *endpoint = &link->endpoint;
    far_chunk_queue stopped = {0};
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
        if (slot->posted && slot->chunk && try_cancel(link, slot)) {
            far_chunk_push(&stopped, slot->chunk);
            slot->chunk = NULL;
        }
    }
    far_unlock(&endpoint->lock);
    far_read_unlock(&endpoint->use);

    /* The core does not issue a parked chunk again if it has been stopped. */
    far_shm_unpark(link);
    far_chunks_hand_back(&stopped);
}

far_chunk *far_shm_abandon_requests(far_shm_link *link, unsigned *blocking)
{
    far_lock(&link->endpoint.lock);
    far_chunk *chunks = link->parked;
    for (uint32_t i = 0; link->slots && i < link->endpoint.queue_units; i++) {
        far_shm_slot *slot = &link->slots[i];
        *blocking += slot->blocking;
        if (slot->chunk) {
            slot->chunk->next = chunks;
            chunks = slot->chunk;
        }
        far_shm_slot_free(link, slot);
    }
    free(link->slots);
    link->slots = NULL;
    link->parked = NULL;
    link->urgent_put = link->bulk_put = 0;
    link->answers_taken = link->posted = 0;
    link->posted_work = 0;
    far_table_clear(&link->requested);
    far_unlock(&link->endpoint.lock);
    return chunks;
}
