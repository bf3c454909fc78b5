/* Reads the futex word of a robust mutex from another process, to tell whether its owner is
 * alive. */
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
