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

/* Returns the region's cache owner, for a request that the caller builds itself and that is widened
 * in the same way. Returns null for unregistered memory. */
far_cache_owner *far_region_owner(far_region *region);

/* This is the `widen` callback of a region's cache owner. Gives FAR_ERR_NOT_FOUND if nothing is
 * wider. */
far_status far_region_pin_around(far_cache_owner *owner, far_registrar *registrar,
                                 far_registration **registration);

#endif
