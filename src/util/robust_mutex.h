/* Reads the futex word of a robust mutex from another process, to tell whether its owner is
 * alive. */
#ifndef FAR_UTIL_ROBUST_MUTEX_H
#define FAR_UTIL_ROBUST_MUTEX_H

#include <farcopy/backend/common.h>

#include <linux/futex.h>

static inline bool far_robust_mutex_owner_lives(const _Atomic uint32_t *mutex_word)
{
    uint32_t word = atomic_load_explicit(mutex_word, memory_order_acquire);
    return word & FUTEX_TID_MASK && !(word & FUTEX_OWNER_DIED);
}

#endif
