/* Memory that is passed between processes as a descriptor. Its size is sealed, so that no other
 * process can make an access to it raise SIGBUS. */
#ifndef FARCOPY_BACKEND_SHARED_MEMORY_H
#define FARCOPY_BACKEND_SHARED_MEMORY_H

#include <farcopy/backend/common.h>
#include <farcopy/backend/pinning.h>

/* Makes and maps zeroed memory. Close the descriptor with far_descriptor_close. */
FAR_API far_status far_shared_create(const char *name, size_t length, int *descriptor,
                                     void **address);

/* Maps another process's memory, after checking that it is sealed and has `length` bytes. */
FAR_API far_status far_shared_map(int descriptor, size_t length, bool writable, void **address);

/* Ignores null. */
FAR_API void far_shared_unmap(const void *address, size_t length);

/* Memory from far_memory_allocate, which is such memory. */
typedef struct far_allocation_view {
    uint64_t id; /* never 0, and never used twice in a process */
    uint64_t address;
    uint64_t length;
    int descriptor;
    far_cache_owner pins;
} far_allocation_view;

/* Returns the allocation of one of the agent's own regions, which must have one and be entered. */
FAR_API far_allocation_view *far_region_allocation(const far_region *region);

#endif
