/* The process's table of the allocations that far_memory_allocate has made. */
#ifndef FAR_MEMORY_ALLOCATION_H
#define FAR_MEMORY_ALLOCATION_H

#include "util/intervals.h"

#include <farcopy/backend/shared_memory.h>

typedef struct far_allocation {
    far_allocation_view view;
    far_interval range;
    uint32_t fork_epoch;
    far_refs refs; /* the table's, and one for each region, which keeps it from being freed */
} far_allocation;

/* Finds the allocation that covers a range, and takes a reference to it. Returns null if there is
 * none. */
far_allocation *far_allocation_acquire(uint64_t address, uint64_t length);

#endif
