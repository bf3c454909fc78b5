#include "base/courtesy.h"

#include <sched.h>

/* A reply from a thread that spins on another processor takes less than this. */
#define YIELD_AFTER (5 * FAR_MICROSECOND)

/* The program counts as active for this long after it last spun or was woken. That is longer than
 * the gaps between the waits of one exchange. */
#define WANTED_FOR (100 * FAR_MICROSECOND)

/* A yield that takes this long gave the processor to a thread that computes. Yielding is then
 * suspended, so that such yields take at most one part in LOSS_SHARE of the time. */
#define LONG_YIELD FAR_MILLISECOND
enum { LOSS_SHARE = 20 };

void far_courtesy_init(far_courtesy *courtesy, unsigned processors)
{
    *courtesy = (far_courtesy){.needed = processors <= 2};
}

void far_courtesy_pause(far_courtesy *courtesy, uint64_t idle, uint64_t now)
{
    if (courtesy->needed)
        atomic_store_explicit(&courtesy->wanted_at, now, memory_order_relaxed);
    if (!courtesy->needed || idle < YIELD_AFTER ||
        now < atomic_load_explicit(&courtesy->resumes_at, memory_order_relaxed)) {
        far_relax();
        return;
    }
    (void)sched_yield();
    uint64_t lost = far_now() - now;
    if (lost >= LONG_YIELD)
        atomic_store_explicit(&courtesy->resumes_at,
                              now + LOSS_SHARE * far_min(lost, FAR_SECOND / LOSS_SHARE),
                              memory_order_relaxed);
}

void far_courtesy_make_way(far_courtesy *courtesy)
{
    if (courtesy->needed)
        atomic_store_explicit(&courtesy->wanted_at, far_now(), memory_order_relaxed);
}

bool far_courtesy_bars_spinning(const far_courtesy *courtesy)
{
    return courtesy->needed &&
           far_now() <
               atomic_load_explicit(&courtesy->wanted_at, memory_order_relaxed) + WANTED_FOR;
}
