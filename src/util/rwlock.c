#include <farcopy/backend/rwlock.h>

enum {
    SPINS = 100,
    /* A running writer may pass one that sleeps, which spares a context switch. A writer that has
     * gone to sleep this often queues up instead. */
    SLEEPS = 4,
};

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

void far_read_lock_slowly(far_rwlock *lock)
{
    far_read_unlock(lock);
    for (unsigned attempt = 0; !far_read_try_lock(lock); attempt++) {
        uint32_t seen = atomic_load_explicit(&lock->word, memory_order_relaxed);
        if (seen & FAR_RWLOCK_NO_READING)
            pause_on(lock, seen, attempt);
    }
}

/* For a writer that is counted as waiting. Takes the lock unless one of `obstacles` is set. */
static bool attempt_to_write(far_rwlock *lock, uint32_t obstacles, unsigned attempt)
{
    uint32_t seen = atomic_load_explicit(&lock->word, memory_order_relaxed);
    if (seen & obstacles) {
        pause_on(lock, seen, attempt);
        return false;
    }
    uint32_t taken = (seen & ~FAR_RWLOCK_RESERVED) - FAR_RWLOCK_WAITER + FAR_RWLOCK_WRITER;
    return atomic_compare_exchange_weak_explicit(&lock->word, &seen, taken, memory_order_acquire,
                                                 memory_order_relaxed);
}

void far_write_lock_slowly(far_rwlock *lock)
{
    const uint32_t held = FAR_RWLOCK_WRITER | FAR_RWLOCK_READERS;
    atomic_fetch_add_explicit(&lock->word, FAR_RWLOCK_WAITER, memory_order_relaxed);
    for (unsigned attempt = 0; attempt < SPINS + SLEEPS; attempt++)
        if (attempt_to_write(lock, held | FAR_RWLOCK_RESERVED, attempt))
            return;

    /* The release and acquire on `turn` put our reservation after the end of the previous one. */
    uint32_t ticket = atomic_fetch_add_explicit(&lock->tickets, 1, memory_order_relaxed);
    uint32_t turn;
    while ((turn = atomic_load_explicit(&lock->turn, memory_order_acquire)) != ticket)
        far_futex_wait(&lock->turn, turn, FAR_FOREVER);
    atomic_fetch_or_explicit(&lock->word, FAR_RWLOCK_RESERVED, memory_order_relaxed);
    for (unsigned attempt = 0; !attempt_to_write(lock, held, attempt); attempt++)
        continue;
    atomic_store_explicit(&lock->turn, ticket + 1, memory_order_release);
    far_futex_wake(&lock->turn, INT32_MAX);
}
