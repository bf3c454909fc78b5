#include "base/rwlock.h"

enum { SPINS = 100 };

/* Spins at first, and then sleeps until the word is no longer `seen`. */
static void pause_on(far_rwlock *lock, uint32_t seen, unsigned attempt)
{
    if (attempt < SPINS) {
        far_relax();
        return;
    }
    uint32_t marked = seen | FAR_RWLOCK_SLEEPERS;
    if (seen == marked ||
        atomic_compare_exchange_strong_explicit(&lock->word, &seen, marked, memory_order_relaxed,
                                                memory_order_relaxed))
        far_futex_wait(&lock->word, marked, FAR_FOREVER);
}

void far_rwlock_wake(far_rwlock *lock)
{
    atomic_fetch_and_explicit(&lock->word, ~FAR_RWLOCK_SLEEPERS, memory_order_relaxed);
    far_futex_wake(&lock->word, INT32_MAX);
}

void far_read_lock_slowly(far_rwlock *lock)
{
    for (unsigned attempt = 0; !far_read_try_lock(lock); attempt++) {
        uint32_t seen = atomic_load_explicit(&lock->word, memory_order_relaxed);
        if (seen & (FAR_RWLOCK_WRITER | FAR_RWLOCK_WAITERS))
            pause_on(lock, seen, attempt);
    }
}

void far_write_lock_slowly(far_rwlock *lock)
{
    atomic_fetch_add_explicit(&lock->word, FAR_RWLOCK_WAITER, memory_order_relaxed);
    for (unsigned attempt = 0;; attempt++) {
        uint32_t seen = atomic_load_explicit(&lock->word, memory_order_relaxed);
        if (seen & (FAR_RWLOCK_WRITER | FAR_RWLOCK_READERS))
            pause_on(lock, seen, attempt);
        else if (atomic_compare_exchange_weak_explicit(&lock->word, &seen,
                                                       seen - FAR_RWLOCK_WAITER + FAR_RWLOCK_WRITER,
                                                       memory_order_acquire, memory_order_relaxed))
            return;
    }
}
