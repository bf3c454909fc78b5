/* A pool of byte strings that never change, each kept once and until the pool is cleared. It suits
 * values that change seldom, and that other threads read without a lock. */
#ifndef FARCOPY_BACKEND_INTERN_H
#define FARCOPY_BACKEND_INTERN_H

#include <farcopy/backend/common.h>

typedef struct far_interned {
    struct far_interned *next;
    size_t length;
    uint8_t bytes[];
} far_interned;

/* Zero is empty. */
typedef far_interned *_Atomic far_intern_pool;

/* From any thread. Gives the pool's copy, or null if there is no memory for it. */
FAR_API const far_interned *far_intern(far_intern_pool *pool, const void *bytes, size_t length);

FAR_API void far_intern_clear(far_intern_pool *pool);

#endif
