#include "core/loose.h"

#include "base/array.h"
#include "core/agent.h"
#include "memory/gpu.h"

#include <stdlib.h>

/* No system has smaller pages. */
#define LEAST_PAGE UINT64_C(4096)

struct stray {
    uint64_t start;
    uint64_t end;
    size_t block;
};

static int by_start(const void *left, const void *right)
{
    const struct stray *a = left;
    const struct stray *b = right;
    return (a->start > b->start) - (a->start < b->start);
}

/* Finds the blocks that touch no region. Blocks that are invalid in other ways are skipped, and
 * filling the list reports them. */
static size_t find_strays(far_agent *agent, const far_block *blocks, size_t count,
                          struct stray *strays)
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
            (!blocks[i].length && far_region_map_find(map, NULL, address, 0)))
            continue;
        sorted &= !found || strays[found - 1].start <= address;
        strays[found++] = (struct stray){address, address + length, i};
    }
    far_read_unlock(&map->lock);
    if (!sorted)
        qsort(strays, found, sizeof *strays, by_start);
    return found;
}

/* Returns how many ranges can share the first one's region, and sets `*end` to that region's end.
 * In host memory only pages that the blocks touch are known to be mapped, while a GPU allocation is
 * valid as a whole. */
static size_t join_neighbours(const struct stray *strays, size_t count, uint64_t *end)
{
    far_gpu_buffer buffer = far_gpu_buffer_of(strays->start, 1);
    size_t joined = 1;
    for (*end = strays->end; joined < count; joined++) {
        uint64_t limit = buffer.id ? buffer.address + buffer.length
                                   : far_round_up(*end, LEAST_PAGE) + LEAST_PAGE;
        if (strays[joined].start >= limit)
            break;
        *end = far_max(*end, strays[joined].end);
    }
    return joined;
}

far_status far_loose_cover(far_loose *loose, far_agent *agent, uint64_t address, uint64_t length)
{
    FAR_TRY(FAR_RESERVE(loose->regions, loose->capacity, loose->count + 1));
    FAR_TRY(far_region_hide(agent, address, length, &loose->regions[loose->count]));
    loose->count++;
    return FAR_OK;
}

static far_status cover(far_loose *loose, far_agent *agent, const struct stray *strays,
                        size_t count)
{
    bool singly = false; /* after a failure, to find the block that is to blame */
    for (size_t i = 0; i < count;) {
        uint64_t end = strays[i].end;
        size_t joined = singly ? 1 : join_neighbours(strays + i, count - i, &end);
        far_status status = far_loose_cover(loose, agent, strays[i].start, end - strays[i].start);
        if (status != FAR_OK && joined == 1)
            return far_fail(status, "local block %zu is in no region: %s", strays[i].block,
                            far_last_error());
        singly |= status != FAR_OK;
        i += status == FAR_OK ? joined : 0;
    }
    return FAR_OK;
}

far_status far_loose_gather(far_loose *loose, far_agent *agent, const far_block *blocks,
                            size_t count)
{
    struct stray *strays = malloc(count * sizeof *strays);
    if (!strays)
        return FAR_FAIL_MEMORY("the unregistered blocks");
    far_status status = cover(loose, agent, strays, find_strays(agent, blocks, count, strays));
    free(strays);
    return status;
}

void far_loose_dismiss(far_loose *loose)
{
    while (loose->count > 0)
        far_region_dismiss(loose->regions[--loose->count]);
}

far_region *far_loose_find(const far_loose *loose, uint64_t address, uint64_t length)
{
    size_t low = 0;
    for (size_t high = loose->count; low < high;) {
        size_t middle = low + (high - low) / 2;
        if (loose->regions[middle]->view.address <= address)
            low = middle + 1;
        else
            high = middle;
    }
    const far_region_view *view = low ? &loose->regions[low - 1]->view : NULL;
    return view && far_within(address - view->address, length, view->length)
               ? loose->regions[low - 1]
               : NULL;
}

void far_loose_wake(far_loose *loose)
{
    for (size_t i = 0; i < loose->count; i++) {
        far_cache_owner *owner = &loose->regions[i]->pins;
        *owner = (far_cache_owner){.since = far_cache_moment(), .widen = owner->widen};
    }
}

void far_loose_rest(far_loose *loose)
{
    for (size_t i = 0; i < loose->count; i++)
        far_cache_disown(&loose->regions[i]->pins);
}
