#include "core/implicit_regions.h"

#include "core/agent.h"

#include <farcopy/backend/array.h>

#include <stdlib.h>

/* No system has smaller pages. */
#define MIN_PAGE_BYTES UINT64_C(4096)

struct range {
    uint64_t start;
    uint64_t end;
    size_t block;
};

static int by_start(const void *left, const void *right)
{
    const struct range *a = left;
    const struct range *b = right;
    return (a->start > b->start) - (a->start < b->start);
}

/* Finds the blocks that touch no region. Blocks that are invalid in other ways are skipped, and
 * filling the list reports them. */
static size_t find_unregistered(far_agent *agent, const far_block *blocks, size_t count,
                                struct range *ranges)
{
    far_region_map *map = &agent->self->regions;
    size_t found = 0;
    bool sorted = true;
    far_read_lock(&map->lock);
    for (size_t i = 0; i < count; i++) {
        uint64_t address = blocks[i].address;
        uint64_t length = far_max(blocks[i].length, 1);
        if (!address || !far_within(address, length, UINT64_MAX) ||
            far_region_map_touches(map, address, length) ||
            (!blocks[i].length && far_region_map_find(map, address, 0)))
            continue;
        sorted &= !found || ranges[found - 1].start <= address;
        ranges[found++] = (struct range){address, address + length, i};
    }
    far_read_unlock(&map->lock);
    if (!sorted)
        qsort(ranges, found, sizeof *ranges, by_start);
    return found;
}

/* Returns how many ranges can share the first one's region, and sets `*end` to that region's end.
 * In host memory only pages that the blocks touch are known to be mapped, while a GPU allocation is
 * valid as a whole. */
static size_t join_neighbours(const struct range *ranges, size_t count, uint64_t *end)
{
    far_gpu_buffer buffer = far_gpu_buffer_of(ranges->start, 1);
    size_t joined = 1;
    for (*end = ranges->end; joined < count; joined++) {
        uint64_t limit = buffer.id ? buffer.address + buffer.length
                                   : far_round_up(*end, MIN_PAGE_BYTES) + MIN_PAGE_BYTES;
        if (ranges[joined].start >= limit)
            break;
        *end = far_max(*end, ranges[joined].end);
    }
    return joined;
}

far_status far_implicit_regions_cover_range(far_implicit_regions *implicit, far_agent *agent,
                                            uint64_t address, uint64_t length)
{
    FAR_TRY(FAR_RESERVE(implicit->regions, implicit->capacity, implicit->count + 1));
    FAR_TRY(far_region_create_hidden(agent, address, length, &implicit->regions[implicit->count]));
    implicit->count++;
    return FAR_OK;
}

static far_status cover(far_implicit_regions *implicit, far_agent *agent,
                        const struct range *ranges, size_t count)
{
    bool singly = false; /* after a failure, to find the block that is to blame */
    for (size_t i = 0; i < count;) {
        uint64_t end = ranges[i].end;
        size_t joined = singly ? 1 : join_neighbours(ranges + i, count - i, &end);
        far_status status = far_implicit_regions_cover_range(implicit, agent, ranges[i].start,
                                                             end - ranges[i].start);
        if (status != FAR_OK && joined == 1)
            return far_fail(status, "local block %zu is in no region: %s", ranges[i].block,
                            far_last_error());
        singly |= status != FAR_OK;
        i += status == FAR_OK ? joined : 0;
    }
    return FAR_OK;
}

far_status far_implicit_regions_cover_blocks(far_implicit_regions *implicit, far_agent *agent,
                                             const far_block *blocks, size_t count)
{
    struct range *ranges = malloc(count * sizeof *ranges);
    if (!ranges)
        return FAR_FAIL_MEMORY("the unregistered blocks");
    far_status status =
        cover(implicit, agent, ranges, find_unregistered(agent, blocks, count, ranges));
    free(ranges);
    return status;
}

void far_implicit_regions_release(far_implicit_regions *implicit)
{
    while (implicit->count > 0)
        far_region_deregister_and_drop(implicit->regions[--implicit->count]);
}

far_region *far_implicit_regions_find(const far_implicit_regions *implicit, uint64_t address,
                                      uint64_t length)
{
    size_t low = far_regions_upper_bound(implicit->regions, implicit->count, address);
    const far_region_view *view = low ? &implicit->regions[low - 1]->view : NULL;
    return view && far_within(address - view->address, length, view->length)
               ? implicit->regions[low - 1]
               : NULL;
}

void far_implicit_regions_begin_run(far_implicit_regions *implicit)
{
    for (size_t i = 0; i < implicit->count; i++) {
        far_cache_owner *owner = &implicit->regions[i]->pins;
        *owner = (far_cache_owner){.since = far_cache_generation(), .widen = owner->widen};
    }
}

void far_implicit_regions_end_run(far_implicit_regions *implicit)
{
    for (size_t i = 0; i < implicit->count; i++)
        far_cache_disown(&implicit->regions[i]->pins);
}
