/* The word of a robust mutex, as another process reads it to tell whether its holder lives. */
#ifndef FAR_BASE_LIFE_H
#define FAR_BASE_LIFE_H

#include "base/common.h"

#include <linux/futex.h>

static inline bool far_life_goes_on(const _Atomic uint32_t *life)
{
    uint32_t word = atomic_load_explicit(life, memory_order_acquire);
    return word & FUTEX_TID_MASK && !(word & FUTEX_OWNER_DIED);
}

#endif
