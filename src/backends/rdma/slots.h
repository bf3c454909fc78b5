/* The owner's staging buffers for one initiator, and the GPU's copies into and out of them. All of
 * this runs on the serving loop, which never waits for the GPU. */
#ifndef FAR_RDMA_SLOTS_H
#define FAR_RDMA_SLOTS_H

#include "backends/rdma/grant.h"

typedef struct far_rdma_slots {
    struct far_rdma_slot *slots[FAR_RDMA_SLOTS];
    struct far_rdma_slot *copying[FAR_RDMA_SLOTS]; /* in the order of their requests */
    size_t copies;
    uint64_t used_at;
    uint64_t returned_at;
} far_rdma_slots;

/* Returns the slot that a key names, or -1. */
int far_rdma_slot_of_key(uint64_t key);

/* Grants a slot, as far_rdma_grant grants a region. */
far_status far_rdma_slots_grant(far_rdma *rdma, far_rdma_slots *slots, far_rdma_grants *grants,
                                far_rdma_message *answer);

/* Whether the caller keeps buffers that it has long ceased to use. */
bool far_rdma_slots_are_abandoned(const far_rdma_slots *slots);

/* Frees the buffers to which the initiator has no key. No copy may be running. */
void far_rdma_slots_trim(far_rdma_slots *slots, const far_rdma_grants *grants);

/* Begins a gather or a scatter. Gives FAR_ERR_PROTOCOL for a malformed request, and keeps any other
 * error for the answer. */
far_status far_rdma_slots_copy(far_rdma *rdma, far_rdma_slots *slots, far_session *session,
                               const far_rdma_message *request);

/* Returns whether the oldest copy has ended. If so, `answer` has its status, and this thread has
 * any error message. */
bool far_rdma_slots_reap(far_rdma_slots *slots, far_rdma_message *answer);

#endif
