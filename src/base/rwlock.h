/* A one-word reader-writer lock for read-mostly tables. Writers are preferred, so a reader must not
 * take it twice. Zero is unlocked. */
#ifndef FAR_BASE_RWLOCK_H
#define FAR_BASE_RWLOCK_H

#include "base/sync.h"

typedef struct far_rwlock {
    _Atomic uint32_t word;
} far_rwlock;

#define FAR_RWLOCK_INIT                                                                            \
    {                                                                                              \
        0                                                                                          \
    }

#define FAR_RWLOCK_READERS UINT32_C(0x0000ffff)
#define FAR_RWLOCK_WAITER UINT32_C(0x00010000) /* one writer that waits */
#define FAR_RWLOCK_WAITERS UINT32_C(0x3fff0000)
#define FAR_RWLOCK_WRITER UINT32_C(0x40000000)
#define FAR_RWLOCK_SLEEPERS UINT32_C(0x80000000)

void far_read_lock_slowly(far_rwlock *lock);
void far_write_lock_slowly(far_rwlock *lock);
void far_rwlock_wake(far_rwlock *lock);

static inline bool far_read_try_lock(far_rwlock *lock)
{
    uint32_t seen = atomic_load_explicit(&lock->word, memory_order_relaxed);
    while (!(seen & (FAR_RWLOCK_WRITER | FAR_RWLOCK_WAITERS)))
        if (atomic_compare_exchange_weak_explicit(&lock->word, &seen, seen + 1,
                                                  memory_order_acquire, memory_order_relaxed))
            return true;
    return false;
}

static inline void far_read_lock(far_rwlock *lock)
{
    if (!far_read_try_lock(lock))
        far_read_lock_slowly(lock);
}

static inline void far_read_unlock(far_rwlock *lock)
{
    uint32_t seen = atomic_fetch_sub_explicit(&lock->word, 1, memory_order_release);
    if ((seen & (FAR_RWLOCK_SLEEPERS | FAR_RWLOCK_READERS)) == FAR_RWLOCK_SLEEPERS + 1)
        far_rwlock_wake(lock);
}

static inline bool far_write_try_lock(far_rwlock *lock)
{
    uint32_t unlocked = 0;
    return atomic_compare_exchange_strong_explicit(&lock->word, &unlocked, FAR_RWLOCK_WRITER,
                                                   memory_order_acquire, memory_order_relaxed);
}

static inline void far_write_lock(far_rwlock *lock)
{
    if (!far_write_try_lock(lock))
        far_write_lock_slowly(lock);
}

static inline void far_write_unlock(far_rwlock *lock)
{
    if (atomic_fetch_sub_explicit(&lock->word, FAR_RWLOCK_WRITER, memory_order_release) &
        FAR_RWLOCK_SLEEPERS)
        far_rwlock_wake(lock);
}

#endif
