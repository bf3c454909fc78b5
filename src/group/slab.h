/* The shared memory of windows: their sync words, and the parts of allocated windows. An allocation
 * takes a descriptor, and other ranks have to map it, so small blocks are cut from a common slab.
 *
 * No block is used twice, because a rank that was stopped in the midst of a store may finish it
 * long after the window is gone. A slab is freed once all of its blocks are. */
#ifndef FAR_GROUP_SLAB_H
#define FAR_GROUP_SLAB_H

#include <farcopy/backend/sync.h>

typedef struct far_slab far_slab;

/* An agent's source of blocks. Zero is its initial state. */
typedef struct far_slabs {
    far_mutex lock;
    far_slab *current;
} far_slabs;

typedef struct far_slab_block {
    void *address; /* null if there is no block */
    size_t length;
    far_slab *slab;
} far_slab_block;

/* The block is zeroed, and aligned to a cache line. With `own_pages` it shares no page. */
far_status far_slab_allocate(far_slabs *slabs, size_t length, bool own_pages,
                             far_slab_block *block);

/* No region may lie in the block any more. */
void far_slab_free(const far_slab_block *block);

void far_slabs_close(far_slabs *slabs);

#endif
