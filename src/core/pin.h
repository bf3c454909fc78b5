/* Regions in the registration cache. */
#ifndef FAR_CORE_PIN_H
#define FAR_CORE_PIN_H

#include "memory/cache.h"

/* Gives a registration that covers one of the agent's own memory regions, which the caller has
 * entered. It is writable unless the region is read-only. On a miss it registers the allocation or
 * the widest region around this one, so that all views of them share it. Deregistering takes care
 * of the cache: a backend only calls far_cache_release. */
far_status far_region_pin(far_region *region, far_registrar *registrar,
                          far_registration **registration);

/* The region as the owner in a request of the caller's own making, which is widened likewise.
 * Null for unregistered memory. */
far_cache_owner *far_region_owner(far_region *region);

/* A region's `widen`. Gives FAR_ERR_NOT_FOUND if nothing is wider. */
far_status far_region_pin_around(far_cache_owner *owner, far_registrar *registrar,
                                 far_registration **registration);

#endif
