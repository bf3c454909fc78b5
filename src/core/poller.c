/* Pollers: the threads that issue a route's chunks and poll its backend, and for how long they do
 * so. */
#include "core/route.h"

#include "core/agent.h"
#include "core/link.h"
#include "core/transfer.h"

#include <farcopy/backend/backoff.h>
#include <farcopy/backend/clock.h>

static void set_polling(const far_route *route, bool polling)
{
    if (route->link->backend->set_polling)
        route->link->backend->set_polling(route->link->context, polling);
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

static far_poll issue_and_poll(far_route *route)
{
    bool issued = far_route_issue(route);
    far_poll polled = poll_link(route);
    return issued ? FAR_POLL_WORKED : polled;
}

/* Returns whether to poll again. After an idle round it pauses before it returns true. */
static bool keep_polling(far_backoff *backoff, uint64_t spin, far_poll last, uint64_t now)
{
    if (last == FAR_POLL_LATER ||
        (last == FAR_POLL_SOON && far_backoff_waited(backoff, now) >= spin))
        return false;
    if (last == FAR_POLL_WORKED)
        far_backoff_reset(backoff);
    else
        far_backoff_pause(backoff, now);
    return true;
}

void far_route_wake_poller(far_route *route)
{
    far_peer *peer = route->link->peer;
    if (atomic_load(&route->pollers) >= route->shape.max_pollers || !far_gate_enter(&peer->gate))
        return;
    far_peer_schedule(peer, &route->task);
    far_gate_leave(&peer->gate);
}

/* Makes sure that the work which this thread leaves undone has a poller. A poller that still has
 * its slot does the same when it leaves. */
static void ensure_poller(far_route *route, far_poll last)
{
    if (atomic_load(&route->ready) || (last >= FAR_POLL_NEEDED && atomic_load(&route->in_flight) &&
                                       atomic_load(&route->pollers) == 0))
        far_route_wake_poller(route);
}

/* The last poller to leave polls once more, since another thread may have issued a chunk after its
 * previous poll. */
static void release_poller_slot(far_route *route)
{
    set_polling(route, false);
    bool last = atomic_fetch_sub(&route->pollers, 1) == 1;
    ensure_poller(route, last ? poll_link(route) : FAR_POLL_LATER);
}

void far_route_poll_once(far_route *route, bool issuing)
{
    ensure_poller(route, issuing ? issue_and_poll(route) : poll_link(route));
}

/* A waiting thread becomes a poller even if no slot is free, and a copy thread then gives up its
 * slot. `serving` may be null. */
void far_route_poll_until(far_route *route, far_transfer *awaited, uint64_t until,
                          far_serving *serving)
{
    uint64_t spin = awaited->agent->spin;
    far_backoff backoff = far_backoff_for_polling(spin);
    backoff.policy = awaited->calls ? &awaited->agent->spin_policy : NULL;
    atomic_fetch_add(&route->pollers, 1);
    set_polling(route, true);
    for (;;) {
        far_poll last = issue_and_poll(route);
        if (far_transfer_state(awaited) != FAR_STATE_RUNNING ||
            atomic_load(&awaited->run.route) != route)
            break;
        /* Other threads are moving the remaining chunks, which takes no longer than one chunk
         * does. */
        if (last == FAR_POLL_LATER && route->shape.flags & FAR_ROUTE_DIRECT)
            last = FAR_POLL_SOON;
        far_pool_migrate_late_thread(awaited->agent->pool);
        uint64_t now = far_now();
        if (serving)
            (void)far_serving_turn(serving, far_backoff_waited(&backoff, now));
        if (now >= until || !keep_polling(&backoff, spin, last, now))
            break;
    }
    release_poller_slot(route);
}

static bool take_poller_slot(far_route *route)
{
    unsigned pollers = atomic_load(&route->pollers);
    while (pollers < route->shape.max_pollers)
        if (atomic_compare_exchange_weak(&route->pollers, &pollers, pollers + 1))
            return true;
    return false;
}

void far_route_run(far_task *task)
{
    far_route *route = FAR_CONTAINER(task, far_route, task);
    far_peer *peer = route->link->peer;
    if (far_gate_enter(&peer->gate)) {
        if (take_poller_slot(route)) {
            far_backoff backoff = far_backoff_for_polling(peer->agent->spin);
            set_polling(route, true);
            while (keep_polling(&backoff, peer->agent->spin, issue_and_poll(route), far_now()) &&
                   atomic_load(&route->pollers) <= route->shape.max_pollers &&
                   !far_task_should_yield(peer->agent))
                continue;
            release_poller_slot(route);
        }
        far_gate_leave(&peer->gate);
    }
    far_peer_drop(peer);
}

void far_route_ensure_poller(far_route *route)
{
    if (!atomic_load(&route->pollers))
        far_route_wake_poller(route);
}

uint64_t far_agent_spin(const far_agent *agent)
{
    return far_spin_policy_forbids_spinning(&agent->spin_policy) ? 0 : agent->spin;
}
