#include "group/wait.h"

#include <farcopy/backend/backoff.h>

/* A wait that ends within this time, as a few trips over tcp do, does not pay for `progress`. */
#define PROGRESS_AFTER (100 * FAR_MICROSECOND)

bool far_wait_spinning(far_group *group, far_serving *serving, far_condition *condition,
                       void *context, uint64_t until)
{
    far_agent *agent = group->rma->agent;
    far_backoff backoff = {.spin = agent->spin, .policy = &agent->spin_policy};
    while (!condition(context)) {
        uint64_t now = far_now();
        uint64_t waited = far_backoff_waited(&backoff, now);
        if (far_serving_turn(serving, waited) && condition(context))
            break;
        if (waited >= PROGRESS_AFTER || now >= until)
            far_wait_let_progress(group);
        if (now >= until || !far_backoff_spin(&backoff, now)) {
            far_serving_stop(serving);
            return false;
        }
    }
    return true;
}

bool far_wait_sleeping(far_group *group, far_condition *condition, void *context, uint64_t until)
{
    far_rma_state *rma = group->rma;
    for (uint64_t since = far_now();;) {
        uint32_t seen = atomic_load(&rma->arrivals);
        if (condition(context))
            return true;
        uint64_t now = far_now();
        if (now >= until)
            return false;
        far_wait_let_progress(group);
        uint64_t next_progress = group->options.progress
                                     ? now + far_backoff_delay(now - since, FAR_PROGRESS_PERIOD)
                                     : until;
        atomic_fetch_add(&rma->sleepers, 1);
        if (atomic_load(&rma->arrivals) == seen)
            far_futex_wait(&rma->arrivals, seen, far_min(until, next_progress));
        atomic_fetch_sub(&rma->sleepers, 1);
    }
}

/* A sleeper increments `sleepers` before it loads `arrivals`. */
void far_waiters_wake(far_rma_state *rma)
{
    atomic_fetch_add(&rma->arrivals, 1);
    if (atomic_load(&rma->sleepers)) {
        far_spin_policy_note_wakeup(&rma->agent->spin_policy);
        far_futex_wake(&rma->arrivals, INT32_MAX);
    }
}
