/* How a thread waits for something that it has to poll. It spins for a while. Then it sleeps in a
 * way of its own, or naps between polls.
 *
 *     far_backoff backoff = {.spin = FAR_MILLISECOND, .longest_nap = 50 * FAR_MICROSECOND};
 *     while (!has_ended(copy))
 *         far_backoff_pause(&backoff, far_now());
 */
#ifndef FARCOPY_BACKEND_BACKOFF_H
#define FARCOPY_BACKEND_BACKOFF_H

#include <farcopy/backend/clock.h>

/* Set the first three fields, which may change during a wait, and zero the rest. */
typedef struct far_backoff {
    uint64_t spin; /* how long the thread polls without sleeping */
    uint64_t longest_nap;
    bool yields; /* Set if the awaited work needs a processor, and so may need this thread's. */

    uint64_t since;                 /* when the wait began, or 0 */
    struct far_spin_policy *policy; /* the core sets this for a thread of the program */
} far_backoff;

/* Begins the wait anew, after a poll that has found work. */
static inline void far_backoff_reset(far_backoff *backoff)
{
    backoff->since = 0;
}

/* Returns how long the wait has lasted, and begins it if need be. */
static inline uint64_t far_backoff_waited(far_backoff *backoff, uint64_t now)
{
    if (!backoff->since)
        backoff->since = now;
    return now - backoff->since;
}

/* Returns the pause before the next poll, which lengthens a long wait by at most an eighth. */
static inline uint64_t far_backoff_delay(uint64_t waited, uint64_t longest)
{
    return far_min(far_max(waited / 8, 10 * FAR_MICROSECOND), longest);
}

/* Returns the back-off for work that ends only if it is polled, as a GPU's does. `spin` is the
 * agent's option, with 0 for off. */
static inline far_backoff far_backoff_for_polling(uint64_t spin)
{
    return (far_backoff){.spin = spin ? far_max(spin, 2 * FAR_MILLISECOND) : 0,
                         .longest_nap = 50 * FAR_MICROSECOND};
}

/* Pauses or yields once, or returns false if the time for spinning is over. */
FAR_API bool far_backoff_spin(far_backoff *backoff, uint64_t now);

/* Works like far_backoff_spin, and naps once the time for spinning is over. */
FAR_API void far_backoff_pause(far_backoff *backoff, uint64_t now);

/* Returns how long a thread that serves peers may spin at this moment: the option `spin`, or 0
 * while the program needs the few processors that the process has. */
FAR_API uint64_t far_agent_spin(const far_agent *agent);

#endif
