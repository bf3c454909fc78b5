/* Regions: the agent's own, and what metadata has told it of its peers'. */
#ifndef FAR_CORE_REGION_H
#define FAR_CORE_REGION_H

#include "memory/cache.h"
#include "util/intervals.h"

#include <farcopy/backend/region.h>

#define FAR_REGION_FLAGS                                                                           \
    (FAR_REGION_NO_REMOTE_READ | FAR_REGION_NO_REMOTE_WRITE | FAR_REGION_READ_ONLY)

struct far_region {
    far_region_view view; /* first: backends see a region as its view */
    far_interval node; /* in a far_region_map; its `space` is the id of a file or an object, or 0 */

    far_refs refs; /* one for its map, and one for each list */

    far_gate gate; /* a peer's region is closed once it is known to be deregistered */

    /* The rest is for the agent's own regions. */
    uint32_t fork_epoch;
    bool hidden; /* made for one transfer: no address resolves to it, and no metadata lists it */
    far_agent *agent;
    far_cache_owner pins;
    void *owned;      /* its allocation, or its entry in file_ids.c, or null */
    void *contexts[]; /* one for each of the agent's backends */
};

/* Registers a region in storage, whose view is filled in but for the key. If that succeeds,
 * far_storage_release gets `owned` once the region is closed and drained. */
far_status far_region_add(far_agent *agent, const far_region_view *view, uint64_t id, void *owned,
                          far_region **region);

/* Makes a region over unregistered memory, which peers cannot name. The caller gets a reference. */
far_status far_region_create_hidden(far_agent *agent, uint64_t address, uint64_t length,
                                    far_region **region);

/* Deregisters a region and drops the caller's reference, also during or after the agent's end. */
void far_region_deregister_and_drop(far_region *region);

/* Deregisters all of the agent's regions. */
void far_regions_close(far_agent *agent);

far_region_info far_region_summary(const far_region *region);

static inline const char *far_kind_name(far_kind kind)
{
    static const char *const names[] = {"memory", "host memory", "GPU memory",
                                        "a file", "memory",      "an object"};
    return names[kind];
}

static inline const char *far_storage_noun(far_kind kind)
{
    return kind == FAR_KIND_OBJECT ? "object" : "file";
}

/* The flags that forbid `operation` on the remote side of a transfer. */
static inline uint32_t far_region_remote_deny_flags(far_operation operation)
{
    return operation == FAR_READ ? FAR_REGION_NO_REMOTE_READ
                                 : FAR_REGION_NO_REMOTE_WRITE | FAR_REGION_READ_ONLY;
}

/* The flags that forbid `operation` on the local side of a transfer. */
static inline uint32_t far_region_local_deny_flags(far_operation operation)
{
    return operation == FAR_READ ? FAR_REGION_READ_ONLY : 0;
}

/* Returns how many of `regions`, which are sorted by address, start at or before `address`. */
static inline size_t far_regions_upper_bound(far_region *const *regions, size_t count,
                                             uint64_t address)
{
    size_t low = 0;
    for (size_t high = count; low < high;) {
        size_t middle = low + (high - low) / 2;
        if (regions[middle]->view.address <= address)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

#endif
