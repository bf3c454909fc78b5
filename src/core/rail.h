/* Rails, and the choice among them. All but `bytes_done` is under the route's lock. */
#ifndef FAR_CORE_RAIL_H
#define FAR_CORE_RAIL_H

#include "core/chunk.h"
#include "core/sampler.h"

/* How long a rail's urgent chunks take, which the sampler cannot tell from their round trips. One
 * is timed at a time, and only where there is another rail to choose. */
typedef struct far_urgent_timing {
    const far_work_item *item; /* that is being timed, or null */
    uint64_t began_at;
    uint64_t bytes;       /* its own, and those ahead of it */
    uint64_t unconfirmed; /* bytes that have left since the last receipt was asked for */

    /* The last one, if it was slow. */
    uint64_t slow_speed; /* 0 if it was not */
    uint64_t slow_time;
    uint64_t telling_bytes; /* a smaller chunk may be fast where that one was slow */
    uint64_t tried_at;
    uint64_t speed; /* the better of the last two if both were slow; otherwise 0 */
} far_urgent_timing;

struct far_rail {
    far_route *route;
    far_dlist node;
    void *context;
    bool up;
    unsigned bulk_chunks; /* in flight */
    uint64_t bytes_in_flight;
    _Atomic uint64_t bytes_done;
    uint64_t failures;

    /* The scheduler's. */
    far_sampler sampler;
    far_urgent_timing urgent;
    uint64_t latency;
    uint64_t bytes_confirmed; /* bytes confirmed since it came up, or was probed */
    uint64_t bytes_assigned;  /* bytes that it was given; levelled when a rail comes up */
    unsigned passed_over;     /* chunks that went elsewhere while it was idle */
    char name[];
};

/* Account for a chunk that is issued on the rail, and for its return. */
void far_rail_begin(far_rail *rail, far_work_item *item);
void far_rail_end(far_rail *rail, far_work_item *item, far_status status);

/* What a transfer wants to send next. */
typedef struct far_demand {
    bool urgent;        /* exempt from the rail's queue depth */
    uint64_t remaining; /* bytes that are in no chunk yet */
    uint64_t bytes;     /* the most in this chunk; the scheduler may lower it, except for a retry */
    bool retry;
    bool ordered; /* it must follow the others of its kind, so it takes the same rail */
} far_demand;

/* schedule.c. Returns null if the chunk has to wait until another has returned or a rail is up. */
far_rail *far_schedule(far_route *route, far_demand *demand);

#endif
