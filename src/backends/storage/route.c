#include "backends/storage/route.h"

#include "backends/storage/job.h"

far_status far_storage_route(far_link *link, const char *name, uint64_t chunk_bytes,
                             unsigned queue_depth, void *context, far_route **route)
{
    far_route_shape shape = {
        .flags = FAR_ROUTE_FLUSHES | FAR_ROUTE_DIRECT, /* The I/O queue does the queueing. */
        .chunk_bytes = chunk_bytes,
        .chunk_blocks = FAR_STORAGE_JOB_BLOCKS,
        .small_bytes = far_min(chunk_bytes, FAR_MIB),
        .small_blocks = FAR_STORAGE_JOB_BLOCKS,
        .queue_depth = queue_depth,
        .max_pollers = 1,
    };
    far_rail *rail;
    FAR_TRY(far_route_create(link, &shape, route));
    return far_rail_add(*route, name, context, &rail);
}
