/* The routes of the storage backends, which serve only an agent's link to itself. */
#ifndef FAR_STORAGE_ROUTE_H
#define FAR_STORAGE_ROUTE_H

#include <farcopy/backend/common.h>
#include <farcopy/backend/link.h>

/* Makes a route with one rail, whose chunks carry `context` as their rail_context. */
far_status far_storage_route(far_link *link, const char *name, uint64_t chunk_bytes,
                             unsigned queue_depth, void *context, far_route **route);

#endif
