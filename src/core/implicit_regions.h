/* Implicit registration: the unregistered local memory of a one-step transfer is covered with
 * hidden regions. A zeroed struct has none. */
#ifndef FAR_CORE_IMPLICIT_REGIONS_H
#define FAR_CORE_IMPLICIT_REGIONS_H

#include "core/region.h"

typedef struct far_implicit_regions {
    far_region **regions; /* disjoint, and by address */
    size_t count;
    size_t capacity;
} far_implicit_regions;

/* Covers the blocks that touch no region. The caller releases the regions, even after a failure. */
far_status far_implicit_regions_cover_blocks(far_implicit_regions *implicit, far_agent *agent,
                                             const far_block *blocks, size_t count);

/* Covers one range, which lies above all that are covered so far. */
far_status far_implicit_regions_cover_range(far_implicit_regions *implicit, far_agent *agent,
                                            uint64_t address, uint64_t length);
void far_implicit_regions_release(far_implicit_regions *implicit);

far_region *far_implicit_regions_find(const far_implicit_regions *implicit, uint64_t address,
                                      uint64_t length);

/* Cached pins are trusted only while the transfer runs, since the caller may free the memory
 * between posts. */
void far_implicit_regions_begin_run(far_implicit_regions *implicit);
void far_implicit_regions_end_run(far_implicit_regions *implicit);

#endif
