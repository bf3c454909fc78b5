/* A write that fails is a loss. Its target cannot see that, so the origin keeps a record, and has
 * every synchronization fail that would say that the bytes have arrived:
 *
 *     a fence        carries the loss to every rank, and the window's later fences fail too
 *     an all-gather  carries it to a group that includes the target, once
 *     an unlock      leaves it at the target, which never grants that lock again */
#ifndef FAR_WINDOW_LOSS_H
#define FAR_WINDOW_LOSS_H

#include "window/hub.h"

/* It crosses the wire as one word, which is 0 if nothing was lost. */
typedef union far_loss {
    struct {
        uint32_t status;
        uint32_t origin; /* the rank whose operation it was */
    };
    uint64_t word;
} far_loss;

/* Makes a loss that a rank has told of this thread's error. Gives FAR_OK if it is none. */
far_status far_loss_raise(far_loss loss);

/* Records that a write of this rank to `rank` has failed. Leaves the thread's message alone. */
void far_loss_note(far_window *window, uint32_t rank, far_status status);

/* Each gives a loss for this rank to tell of, or none. Once either has given one, all-gathers pass
 * it over. */
far_loss far_loss_take_for_fence(far_window *window);
far_loss far_loss_take_for_gather(far_group *group);

/* The first loss towards that rank, told or not. */
far_loss far_loss_towards(const far_window *window, uint32_t rank);

#endif
