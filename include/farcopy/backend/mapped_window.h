/* A mapped window is a region of an agent on this host, mapped here for direct loads and stores.
 * This is the only way in which a process writes another's memory, so each access is announced. The
 * accessor increments its count and then checks whether it is revoked, and the owner revokes it and
 * then checks the counts. A backend makes one in its `map`. */
#ifndef FARCOPY_BACKEND_MAPPED_WINDOW_H
#define FARCOPY_BACKEND_MAPPED_WINDOW_H

#include <farcopy/backend/common.h>
#include <farcopy/backend/table.h>

#include <linux/futex.h>

#define FAR_ACCESS_COUNTS 64

/* Each of the accessor's threads has its own count, so that they share no cache line. */
typedef struct far_access_count {
    _Alignas(FAR_CACHE_LINE) _Atomic uint32_t count;
} far_access_count;

/* All that a mapped window points to stays mapped until it is closed, whatever becomes of the
 * owner. */
struct far_mapped_window {
    uint8_t *address;
    far_access_count *accesses;            /* FAR_ACCESS_COUNTS of them */
    const _Atomic uint32_t *closed;        /* not 0 once the session is over */
    const _Atomic uint32_t *owner_mutex;   /* the word of a robust mutex that the owner holds */
    const _Atomic uint64_t *published_key; /* equals `key` while the region is registered */
    uint64_t key;
    /* Points at the peer's count. The core sets this pointer, and the caller keeps the peer
     * alive. */
    const _Atomic uint32_t *transfer_blocks;
    void (*close)(far_mapped_window *mapped_window);
};

/* Reads the futex word of a robust mutex, which the kernel marks when its owner dies. */
static inline bool far_robust_mutex_owner_lives(const _Atomic uint32_t *mutex_word)
{
    uint32_t word = atomic_load_explicit(mutex_word, memory_order_acquire);
    return word & FUTEX_TID_MASK && !(word & FUTEX_OWNER_DIED);
}

#endif
