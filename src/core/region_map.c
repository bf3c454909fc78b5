#include "core/region_map.h"

static unsigned root_for(far_kind kind)
{
    return kind == FAR_KIND_OBJECT ? 2 : kind == FAR_KIND_FILE;
}

static far_region *region_at(const far_interval *node)
{
    return node ? FAR_CONTAINER(node, far_region, node) : NULL;
}

/* Returns the latest region as a set of one, if it belongs with the root for `kind`. */
static far_interval *latest_for(const far_region_map *map, far_kind kind)
{
    return map->latest && root_for(map->latest->view.kind) == root_for(kind) ? &map->latest->node
                                                                             : NULL;
}

static far_region *search_map(const far_region_map *map, far_kind kind, far_interval_search *search)
{
    far_intervals_search(latest_for(map, kind), search);
    far_intervals_search(map->roots[root_for(kind)], search);
    return region_at(search->found);
}

far_status far_region_map_reserve(far_region_map *map, size_t total)
{
    return far_table_reserve(&map->slots, total - far_min(total, map->slots.count));
}

static __attribute__((noinline)) void index_region(far_region_map *map, far_region *region)
{
    (void)far_table_put(&map->slots, FAR_KEY_SLOT(region->view.key), region); /* has room */
    map->hidden += region->hidden;
    if (!region->hidden)
        far_intervals_insert(&map->roots[root_for(region->view.kind)], &region->node);
}

void far_region_map_insert(far_region_map *map, far_region *region)
{
    far_region *to_index = region;
    region->node.start = region->view.address;
    region->node.end = region->view.address + region->view.length;
    region->node.generation = FAR_KEY_GENERATION(region->view.key);
    if (region->agent && !region->hidden) {
        to_index = map->latest;
        map->latest = region;
        far_intervals_single(&region->node);
    }
    if (to_index)
        index_region(map, to_index);
}

static __attribute__((noinline)) void unindex_region(far_region_map *map, far_region *region)
{
    far_table_remove(&map->slots, FAR_KEY_SLOT(region->view.key));
    map->hidden -= region->hidden;
    if (!region->hidden)
        far_intervals_remove(&map->roots[root_for(region->view.kind)], &region->node);
}

void far_region_map_remove(far_region_map *map, far_region *region)
{
    if (region == map->latest)
        map->latest = NULL;
    else
        unindex_region(map, region);
}

far_region *far_region_map_at(const far_region_map *map, uint64_t slot)
{
    if (map->latest && FAR_KEY_SLOT(map->latest->view.key) == slot)
        return map->latest;
    return far_table_get(&map->slots, slot);
}

far_region *far_region_map_next(const far_region_map *map, size_t *position)
{
    far_region *region = far_table_next(&map->slots, position);
    return region || (*position)++ > map->slots.capacity ? region : map->latest;
}

far_region *far_region_map_find(const far_region_map *map, uint64_t address, uint64_t length)
{
    return far_region_map_find_stored(map, FAR_KIND_MEMORY, 0, address, length);
}

far_region *far_region_map_find_stored(const far_region_map *map, far_kind kind, uint64_t id,
                                       uint64_t offset, uint64_t length)
{
    far_interval_search search = {far_covering(offset, offset + length), .space = id};
    return search_map(map, kind, &search);
}

struct older_search {
    far_interval_search search;
    uint64_t ceiling;
};

static bool is_older_and_open(const far_interval_search *search, const far_interval *node)
{
    return node->generation < FAR_CONTAINER(search, struct older_search, search)->ceiling &&
           !far_gate_closed(&region_at(node)->gate);
}

far_region *far_region_map_find_older(const far_region_map *map, const far_region *region,
                                      uint64_t address, uint64_t length)
{
    struct older_search older = {
        {far_covering(address, address + length), region->node.space, .accepts = is_older_and_open},
        FAR_KEY_GENERATION(region->view.key)};
    return search_map(map, region->view.kind, &older.search);
}

void far_region_map_retire(far_region_map *map, far_region *region)
{
    far_gate_close(&region->gate);
    if (far_region_map_at(map, FAR_KEY_SLOT(region->view.key)) != region)
        return;
    far_region_map_remove(map, region);
    if (far_region_map_find(map, region->view.address, region->view.length)) {
        far_region_drop(region);
        return;
    }
    far_region_map_insert(map, region);
}

/* Each region that becomes the best narrows the query. */
static far_region *widen(far_interval *root, far_region *best)
{
    FAR_INTERVALS_EACH (node, root,
                        far_covering(best->view.address, best->view.address + best->view.length)) {
        const far_region_view *view = &region_at(node)->view;
        if (view->length > best->view.length && view->kind == best->view.kind &&
            !(view->flags & ~best->view.flags & FAR_REGION_READ_ONLY))
            best = region_at(node);
    }
    return best;
}

far_region *far_region_map_widest(const far_region_map *map, far_region *region)
{
    return widen(map->roots[0], widen(latest_for(map, FAR_KIND_MEMORY), region));
}

bool far_region_map_touches(const far_region_map *map, uint64_t address, uint64_t length)
{
    far_interval_search search = {.query = far_overlapping(address, address + length)};
    return search_map(map, FAR_KIND_MEMORY, &search);
}

bool far_region_map_shadowed(const far_region_map *map, const far_region *region)
{
    const far_region_view *view = &region->view;
    far_interval_search search = {far_overlapping(view->address, view->address + view->length),
                                  region->node.space, .generation = FAR_KEY_GENERATION(view->key)};
    return search_map(map, view->kind, &search);
}

size_t far_region_map_count(far_region_map *map)
{
    far_read_lock(&map->lock);
    size_t count = far_region_map_size(map) - map->hidden;
    far_read_unlock(&map->lock);
    return count;
}

void far_region_map_clear(far_region_map *map)
{
    far_region *region;
    for (size_t position = 0; (region = far_region_map_next(map, &position));)
        far_region_drop(region);
    far_table_clear(&map->slots);
    map->roots[0] = map->roots[1] = map->roots[2] = NULL;
    map->latest = NULL;
}
