

#include <farcopy/backend/clock.h>
#include <farcopy/backend/sync.h>

#include <errno.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { SPINS = 100 };

/* Both futex calls preserve errno, as the locks that are built on them must. */
void far_futex_wait(_Atomic uint32_t *word, uint32_t expected, uint64_t until)
{
    int saved_errno = errno;
    struct timespec limit = far_timespec(until);
    (void)syscall(SYS_futex, word, FUTEX_WAIT_BITSET_PRIVATE, expected,
                  until == FAR_FOREVER ? NULL : &limit, NULL, FUTEX_BITSET_MATCH_ANY);
    errno = saved_errno;
}

void far_futex_wake(_Atomic uint32_t *word, int threads)
{
    int saved_errno = errno;
    (void)syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, threads, NULL, NULL, 0);
    errno = saved_errno;
}

bool far_try_lock_spinning(far_mutex *mutex)
{
    for (int turn = 0; turn < SPINS; turn++) {
        far_relax();
        if (atomic_load_explicit(&mutex->word, memory_order_relaxed) == FAR_MUTEX_FREE &&
            far_try_lock(mutex))
            return true;
    }
    return false;
}

/* A thread that has slept cannot know whether others still sleep, so it leaves FAR_MUTEX_SLEEPERS
 * set. */
void far_lock_slowly(far_mutex *mutex)
{
    const uint32_t marks = FAR_MUTEX_HELD | FAR_MUTEX_SLEEPERS;
    if (far_try_lock_spinning(mutex))
        return;
    for (uint32_t seen;
         (seen = atomic_fetch_or_explicit(&mutex->word, marks, memory_order_acquire));)
        far_futex_wait(&mutex->word, seen | marks, FAR_FOREVER);
}

void far_gate_drain(far_gate *gate)
{
    uint32_t seen;
    while ((seen = atomic_load_explicit(gate, memory_order_acquire)) != FAR_GATE_CLOSED)
        far_futex_wait(gate, seen, FAR_FOREVER);
}
