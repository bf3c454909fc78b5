/* A group's ranks as they exchange mail in step with each other. The group has one circle, and so
 * has each window, so that fences on different windows need no order.
 *
 * In each step a rank sends one letter and waits for one. ping.h says when it gives up. */
#ifndef FAR_WINDOW_CIRCLE_H
#define FAR_WINDOW_CIRCLE_H

#include "window/loss.h"

typedef struct far_circle {
    far_group *group;
    uint64_t serial; /* 0 for the group's own, and else which of its windows */
    uint64_t id;
    far_mutex lock;        /* held throughout an exchange */
    _Atomic uint64_t sent; /* the steps whose letter has left; all of them once it is broken */
    far_status failure;
    uint32_t culprit; /* the rank that it failed with */
    far_loss loss;    /* what this rank knows of in the present exchange, and passes on */
} far_circle;

static inline uint64_t far_circle_id(uint64_t group_id, uint64_t serial)
{
    return far_hash_number(far_hash_number(group_id) + serial);
}

void far_circle_init(far_circle *circle, far_group *group, uint64_t serial);

/* As far_group_allgather, for exchanges that say nothing of any window's bytes. */
far_status far_circle_gather(far_circle *circle, const void *own, void *all, size_t length);

/* The same, but it fails on every rank if any has a loss. A window's circle is then broken. */
far_status far_circle_synchronize(far_circle *circle, far_loss loss, const void *own, void *all,
                                  size_t length);

/* Makes the others' present and later exchanges fail, for a rank that cannot take part. */
void far_circle_break(far_circle *circle, far_status cause);

far_status far_circle_answer_mail(far_hub *hub, const far_ask *ask);

#endif
