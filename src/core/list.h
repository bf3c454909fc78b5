/* Blocks that were resolved to regions, kept as strided runs. A finished list keeps its blocks and
 * its regions for good. */
#ifndef FAR_CORE_LIST_H
#define FAR_CORE_LIST_H

#include "core/implicit_regions.h"

#define FAR_MIXED_LENGTHS UINT64_MAX

typedef struct far_list_run {
    uint64_t offset; /* of its first block, in its region */
    uint64_t length;
    uint64_t stride;
    uint32_t first;       /* the index of its first block */
    uint32_t region : 31; /* into the list's regions */
    uint32_t exact : 1;   /* the caller named that region, so it has no substitute */
} far_list_run;

struct far_list {
    far_peer *peer;
    uint32_t fork_epoch;
    far_refs refs;

    far_kind kind;         /* FAR_KIND_MEMORY only in an empty list */
    bool mapped;           /* every region has an allocation */
    atomic_bool has_stale; /* a transfer has found a deregistered region in it */
    uint32_t flags;        /* those that any of its regions has */
    uint32_t blocks;
    uint64_t gpus;   /* a bit for the ordinal of each GPU of this process that it has memory on */
    uint64_t length; /* of every block, or FAR_MIXED_LENGTHS */
    uint64_t bytes;

    far_list_run *runs;
    size_t run_count;
    size_t run_capacity;
    far_region **regions; /* held */
    size_t region_count;
    size_t region_capacity;

    /* From an index to its run: by division where all runs but the last are equally long, and else
     * from `guide`, which has the run of every 2^guide_shift-th block. */
    uint32_t blocks_per_run;
    unsigned guide_shift;
    uint32_t *guide;
    size_t guide_capacity;
};

/* Blocks as a caller gives them: `count` single ones, or `count` runs. */
typedef struct far_given_blocks {
    const far_block *blocks;
    const far_run *runs;
    size_t count;
} far_given_blocks;

/* Fills a list that is zero or was emptied. `side` begins its errors, such as "local ". On failure
 * it is empty. It takes no reference to `peer`. `implicit` may be null. */
far_status far_list_fill(far_list *list, far_peer *peer, far_kind kind,
                         const far_given_blocks *given, const far_implicit_regions *implicit,
                         const char *side);

/* Fills a list likewise with one block, at `offset` in a region that need not be in the peer's
 * map. */
far_status far_list_fill_within(far_list *list, far_peer *peer, far_region *region, uint64_t offset,
                                uint64_t length);

/* Some blocks of a list, as one side of a transfer uses them. When a block's region is
 * deregistered, its *substitute* is the newest older region that covers the block and is still
 * registered. That region covered the block when the list was made. There is none if it has one of
 * `deny_flags`. */
typedef struct far_selection {
    far_list *list;
    const uint32_t *indices; /* null stands for 0, 1, 2... */
    uint32_t first;
    uint32_t end;
    uint32_t deny_flags;
} far_selection;

/* Returns whether any block in a closed region has a substitute. With `any_region`, blocks in open
 * regions count too. */
bool far_list_has_substitute(const far_selection *blocks, bool any_region);

/* Makes a list of just these blocks, with the substitutes in place of the closed regions. */
far_status far_list_substitute(const far_selection *blocks, far_list **list);

/* Drops the regions, and keeps the arrays for the next use. */
void far_list_empty(far_list *list);
void far_list_free_arrays(far_list *list);
size_t far_list_footprint(const far_list *list);

void far_list_drop(far_list *list);

static inline uint32_t far_index_at(const uint32_t *indices, uint32_t block)
{
    return indices ? indices[block] : block;
}

static inline const far_list_run *far_list_run_of(const far_list *list, uint32_t index)
{
    if (list->blocks_per_run)
        return &list->runs[index / list->blocks_per_run];
    const uint32_t *guide = &list->guide[index >> list->guide_shift];
    uint32_t low = guide[0];
    for (uint32_t high = guide[1]; low < high;) {
        uint32_t middle = high - (high - low) / 2;
        if (list->runs[middle].first <= index)
            low = middle;
        else
            high = middle - 1;
    }
    return &list->runs[low];
}

/* Where one block of a list lies. */
typedef struct far_place {
    const far_list_run *run;
    far_region *region;
    uint64_t offset; /* in that region */
} far_place;

far_place far_list_place(const far_list *list, uint32_t index);

#endif
