/* The routes of the storage backends, which serve only an agent's link to itself. */
#ifndef FAR_STORAGE_ROUTE_H
#define FAR_STORAGE_ROUTE_H

#include "base/common.h"

/* Makes a route with one rail, whose chunks carry `context` as their rail_context. */
far_status far_storage_route(far_link *link, const char *name, uint64_t chunk_bytes,
                             unsigned window, void *context, far_route **route);

/* Whether a query is for a file at all. If not, the answer says so where the path was asked for. */
bool far_storage_wanted(const far_query *query, far_answer *answer);

#endif
