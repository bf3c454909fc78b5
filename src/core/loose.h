/* Implicit registration: the unregistered local memory of a one-step transfer is covered with
 * hidden regions. A zeroed struct has none. */
#ifndef FAR_CORE_LOOSE_H
#define FAR_CORE_LOOSE_H

#include "core/region.h"

typedef struct far_loose {
    far_region **regions; /* disjoint, and by address */
    size_t count;
    size_t capacity;
} far_loose;

/* Covers the blocks that touch no region. The caller releases the regions, even after a failure. */
far_status far_loose_gather(far_loose *loose, far_agent *agent, const far_block *blocks,
                            size_t count);

/* Covers one range, which lies above all that are covered so far. */
far_status far_loose_cover(far_loose *loose, far_agent *agent, uint64_t address, uint64_t length);
void far_loose_dismiss(far_loose *loose);

far_region *far_loose_find(const far_loose *loose, uint64_t address, uint64_t length);

/* Cached pins are trusted only while the transfer runs, since the caller may free the memory
 * between posts. */
void far_loose_wake(far_loose *loose);
void far_loose_rest(far_loose *loose);

#endif
