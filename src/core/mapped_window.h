/* Opening mapped windows, and announcing each access through one. */
#ifndef FAR_CORE_MAPPED_WINDOW_H
#define FAR_CORE_MAPPED_WINDOW_H

#include "core/worker.h"

#include <farcopy/backend/mapped_window.h>

#include <farcopy/backend/table.h>

_Static_assert(FAR_WORKERS <= FAR_ACCESS_COUNTS, "each worker has its own count");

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
