/* The calls of the registration cache that backends do not need. */
#ifndef FAR_MEMORY_CACHE_H
#define FAR_MEMORY_CACHE_H

#include <farcopy/backend/pinning.h>

/* Returns the number of the next check for unread unmap events. See far_monitor_has_passed. */
uint64_t far_cache_generation(void);

/* Works like far_cache_find, but returns FAR_ERR_BUSY instead of waiting for another thread's
 * registration. */
far_status far_cache_peek(far_registrar *registrar, const far_cache_request *request,
                          far_registration **registration);

/* Returns whether the owner has an entry or a queued pin. The calls that add entries have all
 * returned by now, so an owner without any can end without the lock. */
static inline bool far_cache_owns_any(const far_cache_owner *owner)
{
    return atomic_load_explicit(&owner->pinning, memory_order_acquire) != 0 ||
           atomic_load_explicit(&owner->entries, memory_order_acquire) != 0;
}

/* Sets the limits on registrations that are kept without an owner. 0 leaves a limit unchanged, and
 * FAR_OFF keeps no such registration. */
void far_cache_configure(uint64_t entries, uint64_t bytes);

#endif
