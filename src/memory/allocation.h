/* The process's table of the allocations that far_memory_allocate has made. */
#ifndef FAR_MEMORY_ALLOCATION_H
#define FAR_MEMORY_ALLOCATION_H

#include "util/intervals.h"

#include <farcopy/backend/shared_memory.h>

typedef struct far_allocation {
    far_allocation_view view;
    far_interval range;
    uint32_t fork_epoch;
    _Atomic size_t users;
} far_allocation;

/* Finds the allocation that covers a range, and keeps it from being freed. Returns null if there is
 * none. */
far_allocation *far_allocation_acquire(uint64_t address, uint64_t length);
/* Adds a user to an allocation that already has one. */
void far_allocation_hold(far_allocation *allocation);
void far_allocation_release(far_allocation *allocation);

#endif
