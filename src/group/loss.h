/* A loss is a write that has failed. The target cannot see the failure, so the origin records it,
 * and fails every synchronization that would imply that the bytes have arrived:
 *
 *     a fence        carries the loss to every rank, and the window's later fences fail too
 *     an all-gather  carries the loss, once, to a group that includes the target
 *     an unlock      leaves the loss at the target, which never grants that lock again */
#ifndef FAR_GROUP_LOSS_H
#define FAR_GROUP_LOSS_H

#include "group/rma_state.h"

/* A loss crosses the wire as one word, which is 0 if nothing was lost. */
typedef union far_loss {
    struct {
        uint32_t status;
        uint32_t origin; /* the rank that began the failed operation */
    };
    uint64_t word;
} far_loss;

/* Sets this thread's error from a reported loss. Returns FAR_OK if the loss is empty. */
far_status far_loss_raise(far_loss loss);

/* Records that a write from this rank to `rank` has failed. The thread's error message is kept. */
void far_loss_note(far_window *window, uint32_t rank, far_status status);

/* Each function returns a loss for this rank to report, or an empty one. Later all-gathers skip a
 * loss that either function has returned. */
far_loss far_loss_take_for_fence(far_window *window);
far_loss far_loss_take_for_gather(far_group *group);

/* Returns the first loss of a write to `rank`, whether or not it has been reported. */
far_loss far_loss_towards(const far_window *window, uint32_t rank);

#endif
