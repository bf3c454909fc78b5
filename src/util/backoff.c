#include "util/spin_policy.h"

#include <farcopy/backend/backoff.h>

#include <sched.h>

/* A reply from a thread that spins on another processor takes less than this. */
#define YIELD_AFTER (5 * FAR_MICROSECOND)

/* The program counts as active for this long after it last spun or was woken. That is longer than
 * the gaps between the waits of one exchange. */
#define PROGRAM_ACTIVE_TIME (100 * FAR_MICROSECOND)

/* A yield that takes this long gave the processor to a thread that computes. Yielding is then
 * suspended, so that such yields take at most one part in LOSS_SHARE of the time. */
#define LONG_YIELD FAR_MILLISECOND
enum { LOSS_SHARE = 20 };

void far_spin_policy_init(far_spin_policy *policy, unsigned processors)
{
    *policy = (far_spin_policy){.few_processors = processors <= 2};
}

/* Pauses or yields once, in a thread of the program that has been waiting for the time `idle`. */
static void pause_program(far_spin_policy *policy, uint64_t idle, uint64_t now)
{
    if (policy->few_processors)
        atomic_store_explicit(&policy->program_active_at, now, memory_order_relaxed);
    if (!policy->few_processors || idle < YIELD_AFTER ||
        now < atomic_load_explicit(&policy->yield_resumes_at, memory_order_relaxed)) {
        far_relax();
        return;
    }
    (void)sched_yield();
    uint64_t lost = far_now() - now;
    if (lost >= LONG_YIELD)
        atomic_store_explicit(&policy->yield_resumes_at,
                              now + LOSS_SHARE * far_min(lost, FAR_SECOND / LOSS_SHARE),
                              memory_order_relaxed);
}

void far_spin_policy_note_wakeup(far_spin_policy *policy)
{
    if (policy->few_processors)
        atomic_store_explicit(&policy->program_active_at, far_now(), memory_order_relaxed);
}

bool far_spin_policy_forbids_spinning(const far_spin_policy *policy)
{
    return policy->few_processors &&
           far_now() < atomic_load_explicit(&policy->program_active_at, memory_order_relaxed) +
                           PROGRAM_ACTIVE_TIME;
}

bool far_backoff_spin(far_backoff *backoff, uint64_t now)
{
    uint64_t waited = far_backoff_waited(backoff, now);
    if (waited >= backoff->spin)
        return false;
    if (backoff->policy)
        pause_program(backoff->policy, waited, now);
    else if (backoff->yields)
        (void)sched_yield();
    else
        far_relax();
    return true;
}

void far_backoff_pause(far_backoff *backoff, uint64_t now)
{
    if (!far_backoff_spin(backoff, now))
        far_nap(far_backoff_delay(now - backoff->since, backoff->longest_nap));
}
