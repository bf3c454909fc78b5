/* Locks, and sleeping on a word. */
#ifndef FARCOPY_BACKEND_SYNC_H
#define FARCOPY_BACKEND_SYNC_H

#include <farcopy/backend/common.h>

#include <pthread.h>

/* Sleeps while `*word` is `expected`, until woken or until the time `until`. May return early. */
FAR_API void far_futex_wait(_Atomic uint32_t *word, uint32_t expected, uint64_t until);
FAR_API void far_futex_wake(_Atomic uint32_t *word, int threads);

/* A mutex that spins briefly before it sleeps. A small transfer locks six times, and the C
 * library's mutex would be a sixth of its instructions. It needs no destruction, and once it is
 * unlocked only its address is used, so the next holder may free it. */
typedef struct far_mutex {
    _Atomic uint32_t word;
} far_mutex;

enum { FAR_MUTEX_FREE = 0, FAR_MUTEX_HELD = 1, FAR_MUTEX_SLEEPERS = 2, FAR_MUTEX_PENDING = 4 };

#define FAR_MUTEX_INIT                                                                             \
    {                                                                                              \
        FAR_MUTEX_FREE                                                                             \
    }

FAR_API bool far_try_lock_spinning(far_mutex *mutex);
FAR_API void far_lock_slowly(far_mutex *mutex);

static inline void far_mutex_init(far_mutex *mutex)
{
    atomic_init(&mutex->word, FAR_MUTEX_FREE);
}

static inline bool far_try_lock(far_mutex *mutex)
{
    uint32_t unlocked = FAR_MUTEX_FREE;
    return atomic_compare_exchange_strong_explicit(&mutex->word, &unlocked, FAR_MUTEX_HELD,
                                                   memory_order_acquire, memory_order_relaxed);
}

static inline void far_lock(far_mutex *mutex)
{
    if (FAR_UNLIKELY(!far_try_lock(mutex)))
        far_lock_slowly(mutex);
}

static inline void far_unlock(far_mutex *mutex)
{
    if (FAR_UNLIKELY(atomic_exchange_explicit(&mutex->word, FAR_MUTEX_FREE, memory_order_release) &
                     FAR_MUTEX_SLEEPERS))
        far_futex_wake(&mutex->word, 1);
}

/* Spins for about as long as a short critical section lasts, and never sleeps. */
static inline bool far_try_lock_briefly(far_mutex *mutex)
{
    return far_try_lock(mutex) || far_try_lock_spinning(mutex);
}

/* Takes the lock, or else marks that its holder has pending work and returns false. A mutex that is
 * used in this way must always be unlocked with far_unlock_unless_pending. */
static inline bool far_lock_or_mark_pending(far_mutex *mutex)
{
    for (uint32_t seen = FAR_MUTEX_FREE;;)
        if (atomic_compare_exchange_weak(&mutex->word, &seen,
                                         seen ? seen | FAR_MUTEX_PENDING : FAR_MUTEX_HELD))
            return !seen;
}

/* Unlocks, unless pending work was marked since the last such call. In that case it clears the mark
 * and returns false, with the lock still held. */
static inline bool far_unlock_unless_pending(far_mutex *mutex)
{
    uint32_t seen = FAR_MUTEX_HELD;
    while (!atomic_compare_exchange_weak(&mutex->word, &seen,
                                         seen & FAR_MUTEX_PENDING ? seen ^ FAR_MUTEX_PENDING : 0))
        continue;
    if (FAR_UNLIKELY(seen == (FAR_MUTEX_HELD | FAR_MUTEX_SLEEPERS)))
        far_futex_wake(&mutex->word, 1);
    return !(seen & FAR_MUTEX_PENDING);
}

/* A gate counts the threads that use an object, and can be closed to new ones for good. Zero is
 * open and empty. */
typedef _Atomic uint32_t far_gate;
#define FAR_GATE_CLOSED (UINT32_C(1) << 31)

static inline bool far_gate_enter(far_gate *gate)
{
    uint32_t seen = atomic_load_explicit(gate, memory_order_relaxed);
    while (!(seen & FAR_GATE_CLOSED))
        if (atomic_compare_exchange_weak_explicit(gate, &seen, seen + 1, memory_order_acquire,
                                                  memory_order_relaxed))
            return true;
    return false;
}

/* The release pairs with the acquire in far_gate_drain. The gate may be freed by the time of the
 * wake, which touches no memory. */
static inline void far_gate_leave(far_gate *gate)
{
    if (atomic_fetch_sub_explicit(gate, 1, memory_order_release) == FAR_GATE_CLOSED + 1)
        far_futex_wake(gate, INT32_MAX);
}

/* Returns false if the gate was closed already. */
static inline bool far_gate_close(far_gate *gate)
{
    return !(atomic_fetch_or(gate, FAR_GATE_CLOSED) & FAR_GATE_CLOSED);
}

static inline bool far_gate_closed(const far_gate *gate)
{
    return atomic_load(gate) & FAR_GATE_CLOSED;
}

/* Waits until a closed gate is empty. */
FAR_API void far_gate_drain(far_gate *gate);

#endif
