/* A route queues transfers and issues their chunks (route.c). Its pollers are copy threads, when
 * there is work and a poller slot is free, and any thread that waits for one of its transfers
 * (poller.c). */
#ifndef FAR_CORE_ROUTE_H
#define FAR_CORE_ROUTE_H

#include "core/chunk.h"
#include "core/serving.h"

#include <farcopy/backend/inbox.h>
#include <farcopy/backend/thread.h>

/* Bulk transfers are served oldest first, in a queue for reads and one for writes. Each has a
 * second queue, for transfers that are far smaller than those ahead of them. The queues take
 * turns. */
enum { FAR_BULK_QUEUES = 4 };

struct far_route {
    far_link *link;
    far_route_shape shape;
    const char *path;
    far_dlist node; /* in the link */
    bool sampling;

    /* This lock is never held together with a transfer's. A thread that posts does not wait for it:
     * it leaves the transfer, with a hold, in the inbox. */
    far_mutex lock;
    far_inbox inbox;
    far_dlist rails;
    far_rail *ordered_rail; /* that the last ordered chunk took */
    far_rail *piece_rail;   /* that the last piece took, unless it has been down since */
    far_dlist small;        /* transfers with chunks to issue, which each give the queue a hold */
    far_dlist bulk[FAR_BULK_QUEUES];
    unsigned turn;          /* the bulk queue that was served last */
    unsigned urgent_chunks; /* in flight */
    far_dlist unconfirmed;  /* notifications that may be sent again, oldest first */
    far_work_item *spares;
    far_status failure; /* from far_route_fail */
    char *failure_message;

    /* Written under the lock. */
    atomic_bool ready; /* a chunk can probably be issued */
    _Atomic unsigned in_flight;
    _Atomic uint64_t progress; /* grows with each bulk chunk that is done */

    /* A thread that sets `ready` then loads this count, and a poller that leaves then loads
     * `ready`. */
    _Atomic unsigned pollers;
    far_task task;
};

void far_route_free(far_route *route);

/* Starts the transfer's present phase on this route. The caller has a hold. */
void far_route_start(far_route *route, far_transfer *transfer);

/* Issues no more of the transfer's chunks, and ends those that wait for a retry. The caller has a
 * hold. */
void far_route_withdraw(far_route *route, far_transfer *transfer);

void far_route_cancel_pending(far_route *route);

/* Submits the chunk that is next in line. Returns false if there was none. */
bool far_route_issue(far_route *route);

/* Takes back a chunk that has ended, and frees it. */
void far_route_finish(far_work_item *item, far_status status);

/* Takes back a chunk to issue it again. Returns false, and does nothing, if its transfer is
 * stopping or being rerouted. */
bool far_route_retry(far_work_item *item);

/* The route's lock is released only through these two functions. */
void far_route_unlock(far_route *route);

/* Unlocks after a change that may let a chunk go, and makes sure that somebody will issue it. */
void far_route_unlock_and_resume(far_route *route);

/* These are in poller.c. The caller of the last two is inside the peer's gate. */
void far_route_run(far_task *task);
/* Wakes a copy thread unless the route already has its most pollers. */
void far_route_wake_poller(far_route *route);
/* Polls once without taking a poller slot, and first issues a chunk if `issuing` is set. */
void far_route_poll_once(far_route *route, bool issuing);
void far_route_poll_until(far_route *route, far_transfer *awaited, uint64_t until,
                          far_serving *serving);

#endif
