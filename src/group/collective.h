/* A collective context: the state with which a group's ranks exchange messages in lockstep. The
 * group has one context and each window has its own, so fences on different windows need no order.
 *
 * In each step a rank sends one message and waits for one. ping.h says when it stops waiting. */
#ifndef FAR_GROUP_COLLECTIVE_H
#define FAR_GROUP_COLLECTIVE_H

#include "group/loss.h"

typedef struct far_collective {
    far_group *group;
    uint64_t serial; /* the window's number in the group, or 0 for the group's own context */
    uint64_t id;
    far_mutex lock;        /* held throughout an exchange */
    _Atomic uint64_t sent; /* the number of steps sent, or FAR_SENT_BROKEN */
    far_status failure;
    uint32_t failed_rank; /* the rank that `failure` is attributed to */
    far_loss loss;        /* the loss that this rank passes on in the current exchange */
    far_serving *serving; /* of the current exchange */
} far_collective;

static inline uint64_t far_collective_id(uint64_t group_id, uint64_t serial)
{
    return far_hash_number(far_hash_number(group_id) + serial);
}

void far_collective_init(far_collective *collective, far_group *group, uint64_t serial);

/* Works like far_group_allgather, but for exchanges that do not imply that any write has
 * arrived. */
far_status far_collective_gather(far_collective *collective, const void *own, void *all,
                                 size_t length);

/* Works like far_collective_gather, but fails on every rank if any rank passes a loss. A window's
 * context then stays broken. The call goes on with the caller's `serving`, and stops it. */
far_status far_collective_synchronize(far_collective *collective, far_serving *serving,
                                      far_loss loss, const void *own, void *all, size_t length);

/* Makes the other ranks' current and later exchanges fail, when this rank cannot take part. */
void far_collective_break(far_collective *collective, far_status cause);

/* Fails if the context is broken. */
far_status far_collective_check(far_collective *collective);

far_status far_collective_answer_message(far_rma_state *rma, const far_rma_call *call);

#endif
