/* Registering memory with a port. All of these calls may block. */
#ifndef FAR_RDMA_REGISTRATION_H
#define FAR_RDMA_REGISTRATION_H

#include "backends/rdma/rdma.h"

#include <farcopy/backend/gpu_mapping.h>

/* Evicts what the cache keeps if the card or the limit on locked memory leaves no room. */
far_status far_rdma_register(far_rdma_domain *domain, const far_rdma_range *range,
                             far_rdma_memory *memory);

/* Ignores memory that is zeroed, and leaves it so. */
void far_rdma_deregister(far_rdma_domain *domain, far_rdma_memory *memory);

static inline bool far_rdma_lacks_room(far_status status)
{
    return status == FAR_ERR_LIMIT || status == FAR_ERR_NO_MEMORY;
}

/* A GPU's window on the bus may be full for a moment or for good. So GPU memory that has failed to
 * register is staged, and is tried again after this pause. */
#define FAR_RDMA_GPU_PAUSE FAR_SECOND

static inline bool far_rdma_is_staged_for_now(const far_region_view *region, far_status failure)
{
    return region->kind == FAR_KIND_GPU &&
           (far_rdma_lacks_room(failure) || failure == FAR_ERR_DEVICE);
}

static inline bool far_rdma_is_remappable(const far_region_view *region)
{
    return region->span & FAR_GPU_SPAN_REMAPPABLE;
}

/* A whole region, registered to the byte and with the region's permissions. */
typedef struct far_rdma_export {
    uint64_t serial;      /* no other export of the agent has it */
    far_rdma_place flush; /* reading a byte here flushes the card's writes to the region */
    size_t count;
    far_rdma_memory pieces[];
} far_rdma_export;

far_status far_rdma_export_create(far_rdma_domain *domain, const far_region_view *region,
                                  far_rdma_export **made);
void far_rdma_export_destroy(far_rdma_domain *domain, far_rdma_export *export); /* ignores null */

/* Begin and end a domain's registrations other than those of regions. */
far_status far_rdma_registrations_open(far_rdma_domain *domain);
void far_rdma_registrations_close(far_rdma_domain *domain);

#endif
