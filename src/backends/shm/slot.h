/* A slot is a request's room in the shared queue, as the initiator sees it. */
#ifndef FAR_SHM_SLOT_H
#define FAR_SHM_SLOT_H

#include "backends/shm/link.h"

static inline bool far_shm_is_attached(const far_chunk *chunk)
{
    return chunk->kind == FAR_CHUNK_NOTIFY && chunk->bytes > FAR_SHM_QUEUE_MAX_MESSAGE;
}

static inline uint32_t far_shm_slot_number(const far_shm_link *link, const far_shm_slot *slot)
{
    return (uint32_t)(slot - link->slots);
}

static inline far_shm_request *far_shm_slot_request(const far_shm_link *link,
                                                    const far_shm_slot *slot)
{
    return far_shm_queue_request(link->endpoint.queue, far_shm_slot_number(link, slot));
}

static inline void far_shm_slot_set_posted(far_shm_link *link, far_shm_slot *slot, bool posted)
{
    uint64_t sign = posted ? 1 : UINT64_MAX;
    atomic_fetch_add(&link->posted, (uint32_t)sign);
    if (slot->work)
        atomic_fetch_add_explicit(&link->posted_work, sign * slot->work, memory_order_relaxed);
    atomic_store_explicit(&slot->posted, posted, memory_order_release);
}

/* ---- slot.c ---- */

/* Returns null if the shared queue has no room for the chunk. */
far_shm_slot *far_shm_slot_reserve(far_shm_link *link, far_chunk *chunk);

/* The caller holds the endpoint's lock, so that no chunk is parked just after room has become
 * free. */
void far_shm_slot_free(far_shm_link *link, far_shm_slot *slot);

/* ---- request.c. The callers hold `use`, and have the slot to themselves ---- */

/* Posts the next request of the slot's chunk. Returns FAR_PENDING once the chunk is posted, parked
 * or being copied by a GPU. After an error the slot is free. */
far_status far_shm_slot_post(far_shm_link *link, far_shm_slot *slot);

/* Enqueues a request once its sources are exported. `status` is the result of filling the request.
 * `batch` is null if nothing needs to be exported. */
far_status far_shm_slot_publish(far_shm_link *link, far_shm_slot *slot, const far_batch *batch,
                                far_status status);

/* Copies between this agent's regions and a request's payload, in either direction. */
far_status far_shm_copy_payload(far_shm_endpoint *endpoint, const far_chunk *chunk,
                                const far_batch *batch, uint8_t *payload);

#endif
