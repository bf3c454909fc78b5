/* A light reader-writer lock for read-mostly tables. Taking it and leaving it are one atomic
 * instruction each. Writers are preferred, so a reader must not take it twice. Zero is unlocked.
 *
 * Taking it acquires and leaving it releases. Every change of `word` is a read-modify-write, so the
 * relaxed ones in between keep the release sequence whole. Once it is left only its address is
 * used, so the next holder may free it. */
#ifndef FARCOPY_BACKEND_RWLOCK_H
#define FARCOPY_BACKEND_RWLOCK_H

#include <farcopy/backend/sync.h>

typedef struct far_rwlock {
    _Atomic uint32_t word;
    _Atomic uint32_t tickets; /* writers that were passed over queue up, and go in this order */
    _Atomic uint32_t turn;
} far_rwlock;

#define FAR_RWLOCK_INIT                                                                            \
    {                                                                                              \
        0, 0, 0                                                                                    \
    }

#define FAR_RWLOCK_READERS UINT32_C(0x00007fff)
#define FAR_RWLOCK_WAITER UINT32_C(0x00008000) /* one writer that waits */
#define FAR_RWLOCK_WAITERS UINT32_C(0x1fff8000)
#define FAR_RWLOCK_RESERVED UINT32_C(0x20000000) /* for the writer whose turn it is */
#define FAR_RWLOCK_WRITER UINT32_C(0x40000000)
#define FAR_RWLOCK_SLEEPERS UINT32_C(0x80000000) /* until the next writer leaves */
#define FAR_RWLOCK_NO_READING (FAR_RWLOCK_WRITER | FAR_RWLOCK_WAITERS)

FAR_API void far_read_lock_slowly(far_rwlock *lock);
FAR_API void far_write_lock_slowly(far_rwlock *lock);

static inline bool far_read_try_lock(far_rwlock *lock)
{
    uint32_t seen = atomic_load_explicit(&lock->word, memory_order_relaxed);
    while (!(seen & FAR_RWLOCK_NO_READING))
        if (atomic_compare_exchange_weak_explicit(&lock->word, &seen, seen + 1,
                                                  memory_order_acquire, memory_order_relaxed))
            return true;
    return false;
}

/* Adds the reader before it checks for writers, since an atomic addition never has to be
 * retried. */
static inline void far_read_lock(far_rwlock *lock)
{
    if (FAR_UNLIKELY(atomic_fetch_add_explicit(&lock->word, 1, memory_order_acquire) &
                     FAR_RWLOCK_NO_READING))
        far_read_lock_slowly(lock);
}

static inline void far_read_unlock(far_rwlock *lock)
{
    uint32_t seen = atomic_fetch_sub_explicit(&lock->word, 1, memory_order_release);
    if (FAR_UNLIKELY((seen & (FAR_RWLOCK_SLEEPERS | FAR_RWLOCK_WRITER | FAR_RWLOCK_READERS)) ==
                     FAR_RWLOCK_SLEEPERS + 1))
        far_futex_wake(&lock->word, INT32_MAX);
}

static inline bool far_write_try_lock(far_rwlock *lock)
{
    uint32_t unlocked = 0;
    return atomic_compare_exchange_strong_explicit(&lock->word, &unlocked, FAR_RWLOCK_WRITER,
                                                   memory_order_acquire, memory_order_relaxed);
}

static inline void far_write_lock(far_rwlock *lock)
{
    if (FAR_UNLIKELY(!far_write_try_lock(lock)))
        far_write_lock_slowly(lock);
}

static inline void far_write_unlock(far_rwlock *lock)
{
    uint32_t seen = FAR_RWLOCK_WRITER;
    while (!atomic_compare_exchange_weak_explicit(&lock->word, &seen,
                                                  seen & ~(FAR_RWLOCK_WRITER | FAR_RWLOCK_SLEEPERS),
                                                  memory_order_release, memory_order_relaxed))
        continue;
    if (FAR_UNLIKELY(seen & FAR_RWLOCK_SLEEPERS))
        far_futex_wake(&lock->word, INT32_MAX);
}

#endif
