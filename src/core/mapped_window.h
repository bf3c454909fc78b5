/* A mapped window is a region of an agent on this host, mapped here for direct loads and stores.
 * This is the only way in which a process writes another's memory, so each access is announced. The
 * accessor increments its count and then checks whether it is revoked, and the owner revokes it and
 * then checks the counts. */
#ifndef FAR_CORE_MAPPED_WINDOW_H
#define FAR_CORE_MAPPED_WINDOW_H

#include "core/worker.h"
#include "util/robust_mutex.h"

#include <farcopy/backend/table.h>

/* Each worker has its own count, so that threads share no cache line. */
typedef struct far_access_count {
    _Alignas(FAR_CACHE_LINE) _Atomic uint32_t count;
} far_access_count;

/* All that a mapped window points to stays mapped until it is closed, whatever becomes of the
 * owner. */
struct far_mapped_window {
    uint8_t *address;
    far_access_count *accesses;     /* FAR_WORKERS of them */
    const _Atomic uint32_t *closed; /* not 0 once the session is over */
    const _Atomic uint32_t *owner_mutex;
    const _Atomic uint64_t *published_key;
    uint64_t key;
    /* Points at the peer's count. The core sets this pointer, and the caller keeps the peer
     * alive. */
    const _Atomic uint32_t *transfer_blocks;
    void (*close)(far_mapped_window *mapped_window);
};

/* Gives FAR_ERR_NO_PATH or FAR_ERR_STALE if no later try can work, and waits for nothing. The
 * agent's own host memory can always be mapped, and in that case the caller keeps the region
 * registered. */
far_status far_mapped_window_open(far_peer *peer, const far_region_view *region,
                                  far_mapped_window **mapped_window);

/* Ignores null. */
void far_mapped_window_close(far_mapped_window *mapped_window);

/* Returns whether the session is over. The region may then be mapped again on a new connection. */
static inline bool far_mapped_window_has_ended(const far_mapped_window *mapped_window)
{
    return atomic_load(mapped_window->closed) != 0;
}

/* Returns whether the session is over and no access is under way. */
bool far_mapped_window_is_drained(const far_mapped_window *mapped_window);

static inline bool far_mapped_window_is_valid(const far_mapped_window *mapped_window)
{
    return !far_mapped_window_has_ended(mapped_window) &&
           atomic_load(mapped_window->published_key) == mapped_window->key &&
           far_robust_mutex_owner_lives(mapped_window->owner_mutex);
}

/* Checks after a read that the bytes came from a mapping that was still valid. */
static inline bool far_mapped_window_is_valid_after_read(const far_mapped_window *mapped_window)
{
    atomic_thread_fence(memory_order_acquire);
    return far_mapped_window_is_valid(mapped_window);
}

/* Checks the key alone after an atomic, whose result stays true if only the session has ended. */
static inline bool far_mapped_window_key_is_valid(const far_mapped_window *mapped_window)
{
    return atomic_load(mapped_window->published_key) == mapped_window->key;
}

static inline void far_mapped_window_leave(far_mapped_window *mapped_window, unsigned worker)
{
    atomic_fetch_sub_explicit(&mapped_window->accesses[worker].count, 1, memory_order_release);
}

static inline bool far_mapped_window_enter(far_mapped_window *mapped_window, unsigned worker)
{
    atomic_fetch_add(&mapped_window->accesses[worker].count, 1);
    /* A write whose outcome is unknown must not land after this access. */
    if (far_mapped_window_is_valid(mapped_window) && !atomic_load(mapped_window->transfer_blocks))
        return true;
    far_mapped_window_leave(mapped_window, worker);
    return false;
}

#endif
