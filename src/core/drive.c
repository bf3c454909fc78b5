/* Pollers: the threads that issue a route's chunks and poll its backend, and for how long they do
 * so. */
#include "core/route.h"

#include "base/clock.h"
#include "core/agent.h"
#include "core/link.h"
#include "core/transfer.h"

/* A backend that must be polled is polled without a pause for this long, and then between naps. */
#define EAGER_POLLING (2 * FAR_MILLISECOND)
#define NAP (50 * FAR_MICROSECOND)

/* Tracks how long a poller has found nothing to do. */
struct patience {
    uint64_t spin;
    uint64_t idle_since;    /* 0 while there is work */
    far_courtesy *courtesy; /* for a thread of the program that waits for a call's answer */
};

static void attend(const far_route *route, bool attending)
{
    if (route->link->backend->attend)
        route->link->backend->attend(route->link->context, attending);
}

static far_poll poll_link(far_route *route)
{
    /* Polls even if this route has nothing in flight, since a poller serves the link for all of its
     * routes. */
    const far_link *link = route->link;
    bool in_flight = atomic_load_explicit(&route->in_flight, memory_order_relaxed);
    far_poll polled = link->backend->poll ? link->backend->poll(link->context) : FAR_POLL_LATER;
    return in_flight ? polled : FAR_POLL_LATER;
}

static far_poll take_turn(far_route *route)
{
    bool issued = far_route_issue(route);
    far_poll polled = poll_link(route);
    return issued ? FAR_POLL_WORKED : polled;
}

/* Returns whether to poll again. After an idle round it pauses before it returns true. */
static bool carry_on(struct patience *patience, far_poll last, uint64_t now)
{
    if (last == FAR_POLL_WORKED) {
        patience->idle_since = 0;
        return true;
    }
    if (!patience->idle_since)
        patience->idle_since = now;
    uint64_t idle = now - patience->idle_since;
    if (last == FAR_POLL_LATER || (last == FAR_POLL_SOON && idle >= patience->spin))
        return false;
    if (idle >= far_max(patience->spin, patience->spin ? EAGER_POLLING : 0))
        far_nap(NAP);
    else if (patience->courtesy)
        far_courtesy_pause(patience->courtesy, idle, now);
    else
        far_relax();
    return true;
}

static void schedule(far_route *route)
{
    far_peer *peer = route->link->peer;
    if (!far_gate_enter(&peer->gate))
        return;
    far_refs_hold(&peer->refs);
    if (!far_task_schedule(peer->agent, &route->task))
        far_peer_drop(peer);
    far_gate_leave(&peer->gate);
}

void far_route_summon(far_route *route)
{
    if (atomic_load(&route->drivers) < route->shape.drivers)
        schedule(route);
}

/* Makes sure that the work which this thread leaves undone has a poller. A poller that still has
 * its slot does the same when it leaves. */
static void hand_over(far_route *route, far_poll last)
{
    if (atomic_load(&route->ready) || (last >= FAR_POLL_NEEDED && atomic_load(&route->in_flight) &&
                                       atomic_load(&route->drivers) == 0))
        far_route_summon(route);
}

/* The last poller to leave polls once more, since another thread may have issued a chunk after its
 * previous poll. */
static void leave_seat(far_route *route)
{
    attend(route, false);
    bool last = atomic_fetch_sub(&route->drivers, 1) == 1;
    hand_over(route, last ? poll_link(route) : FAR_POLL_LATER);
}

void far_route_nudge(far_route *route, bool issuing)
{
    hand_over(route, issuing ? take_turn(route) : poll_link(route));
}

/* A waiting thread becomes a poller even if no slot is free, and a copy thread then gives up its
 * slot. */
void far_route_drive(far_route *route, far_transfer *awaited, uint64_t until)
{
    struct patience patience = {awaited->agent->spin, 0,
                                awaited->calls ? &awaited->agent->courtesy : NULL};
    atomic_fetch_add(&route->drivers, 1);
    attend(route, true);
    for (;;) {
        far_poll last = take_turn(route);
        if (far_transfer_state(awaited) != FAR_STATE_RUNNING ||
            atomic_load(&awaited->run.route) != route)
            break;
        /* Other threads are moving the remaining chunks, which takes no longer than one chunk
         * does. */
        if (last == FAR_POLL_LATER && route->shape.flags & FAR_ROUTE_DIRECT)
            last = FAR_POLL_SOON;
        far_pool_spread(awaited->agent->pool);
        uint64_t now = far_now();
        if (now >= until || !carry_on(&patience, last, now))
            break;
    }
    leave_seat(route);
}

static bool take_free_seat(far_route *route)
{
    unsigned seated = atomic_load(&route->drivers);
    while (seated < route->shape.drivers)
        if (atomic_compare_exchange_weak(&route->drivers, &seated, seated + 1))
            return true;
    return false;
}

void far_route_run(far_task *task)
{
    far_route *route = FAR_CONTAINER(task, far_route, task);
    far_peer *peer = route->link->peer;
    if (far_gate_enter(&peer->gate)) {
        if (take_free_seat(route)) {
            struct patience patience = {.spin = peer->agent->spin};
            attend(route, true);
            while (carry_on(&patience, take_turn(route), far_now()) &&
                   atomic_load(&route->drivers) <= route->shape.drivers &&
                   !far_task_should_yield(peer->agent))
                continue;
            leave_seat(route);
        }
        far_gate_leave(&peer->gate);
    }
    far_peer_drop(peer);
}
