/* An interval tree, balanced as a treap: ordered by (space, address, generation), and a heap by the
 * hash of the key. Its depth, and so that of the recursion, is logarithmic. */
#include "core/region_map.h"

/* NOLINTBEGIN(misc-no-recursion) */

/* Memory is one space, and each file or object another. */
struct search {
    far_kind storage; /* FAR_KIND_MEMORY for memory */
    uint64_t file;
    uint64_t latest_start;
    uint64_t earliest_end;
    uint64_t generation; /* only newer regions count */
    far_region *found;
    uint64_t ceiling; /* unless it is 0, only open regions of a lower generation count */
};

static int compare(uint64_t a, uint64_t b)
{
    return (a > b) - (a < b);
}

static uint64_t end_of(const far_region *region)
{
    return region->view.address + region->view.length;
}

static uint64_t generation_of(const far_region *region)
{
    return FAR_KEY_GENERATION(region->view.key);
}

static far_kind storage_of(const far_region *region)
{
    return far_kind_is_storage(region->view.kind) ? region->view.kind : FAR_KIND_MEMORY;
}

static int compare_space(const far_region *region, far_kind storage, uint64_t file)
{
    int order = compare(storage_of(region), storage);
    return order ? order : compare(region->file, file);
}

/* Which child of `node` leads to `region`. */
static int side_for(const far_region *node, const far_region *region)
{
    int order = compare_space(node, storage_of(region), region->file);
    order = order ? order : compare(node->view.address, region->view.address);
    order = order ? order : compare(generation_of(node), generation_of(region));
    order = order ? order : compare(node->view.key, region->view.key);
    return order < 0;
}

static bool has_higher_priority(const far_region *a, const far_region *b)
{
    return a->heap_priority > b->heap_priority;
}

static far_region *refresh(far_region *node)
{
    node->furthest = end_of(node);
    node->newest = generation_of(node);
    for (int side = 0; side < 2; side++)
        if (node->children[side]) {
            node->furthest = far_max(node->furthest, node->children[side]->furthest);
            node->newest = far_max(node->newest, node->children[side]->newest);
        }
    return node;
}

static far_region *insert(far_region *node, far_region *region)
{
    if (!node)
        return refresh(region);
    int side = side_for(node, region);
    far_region *child = insert(node->children[side], region);
    node->children[side] = child;
    if (!has_higher_priority(child, node)) {
        node->furthest = far_max(node->furthest, end_of(region));
        node->newest = far_max(node->newest, generation_of(region));
        return node;
    }
    node->children[side] = child->children[!side];
    child->children[!side] = refresh(node);
    return refresh(child);
}

static far_region *join(far_region *left, far_region *right)
{
    if (!left || !right)
        return left ? left : right;
    if (has_higher_priority(left, right)) {
        left->children[1] = join(left->children[1], right);
        return refresh(left);
    }
    right->children[0] = join(left, right->children[0]);
    return refresh(right);
}

static far_region *extract(far_region *node, far_region *region)
{
    if (node == region)
        return join(node->children[0], node->children[1]);
    int side = side_for(node, region);
    node->children[side] = extract(node->children[side], region);
    bool decisive = node->furthest == end_of(region) || node->newest == generation_of(region);
    return decisive ? refresh(node) : node;
}

static uint64_t newest_below(const far_region *node, int side)
{
    return node->children[side] ? node->children[side]->newest : 0;
}

static bool qualifies(const far_region *node, const struct search *search)
{
    return generation_of(node) > search->generation &&
           (!search->ceiling ||
            (generation_of(node) < search->ceiling && !far_gate_closed(&node->gate)));
}

/* The subtree with the newer regions is searched first, since a match there may rule out all of the
 * other subtree. */
static void search_tree(far_region *node, struct search *search)
{
    while (node && node->furthest >= search->earliest_end && node->newest > search->generation) {
        int space = compare_space(node, search->storage, search->file);
        if (space != 0 || node->view.address > search->latest_start) {
            node = node->children[space < 0];
            continue;
        }
        if (end_of(node) >= search->earliest_end && qualifies(node, search)) {
            search->generation = generation_of(node);
            search->found = node;
        }
        int newer = newest_below(node, 1) >= newest_below(node, 0);
        search_tree(node->children[newer], search);
        node = node->children[!newer];
    }
}

static far_region *widen(far_region *node, far_region *best)
{
    while (node && node->furthest >= end_of(best)) {
        bool before = !storage_of(node) && node->view.address <= best->view.address;
        if (before) {
            best = widen(node->children[0], best);
            if (node->view.address <= best->view.address && end_of(node) >= end_of(best) &&
                node->view.length > best->view.length && node->view.kind == best->view.kind &&
                !(node->view.flags & ~best->view.flags & FAR_REGION_READ_ONLY))
                best = node;
        }
        node = node->children[before];
    }
    return best;
}

/* NOLINTEND(misc-no-recursion) */

/* The latest region is a tree of one. */
static far_region *search_map(const far_region_map *map, struct search *search)
{
    if (map->latest)
        search_tree(map->latest, search);
    search_tree(map->root, search);
    return search->found;
}

far_status far_region_map_reserve(far_region_map *map, size_t total)
{
    return far_table_reserve(&map->slots, total - far_min(total, map->slots.count));
}

static __attribute__((noinline)) void index_region(far_region_map *map, far_region *region)
{
    (void)far_table_put(&map->slots, FAR_KEY_SLOT(region->view.key), region); /* has room */
    map->hidden += region->hidden;
    region->heap_priority = (uint32_t)far_hash_number(region->view.key);
    if (!region->hidden)
        map->root = insert(map->root, region);
}

void far_region_map_insert(far_region_map *map, far_region *region)
{
    far_region *to_index = region;
    if (region->agent && !region->hidden) {
        to_index = map->latest;
        map->latest = region;
        region->furthest = end_of(region);
        region->newest = generation_of(region);
    }
    if (to_index)
        index_region(map, to_index);
}

static __attribute__((noinline)) void unindex_region(far_region_map *map, far_region *region)
{
    far_table_remove(&map->slots, FAR_KEY_SLOT(region->view.key));
    map->hidden -= region->hidden;
    if (!region->hidden)
        map->root = extract(map->root, region);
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
    struct search search = {FAR_KIND_MEMORY, 0, address, address + length, 0, NULL, 0};
    return search_map(map, &search);
}

far_region *far_region_map_find_stored(const far_region_map *map, far_kind kind, uint64_t id,
                                       uint64_t offset, uint64_t length)
{
    struct search search = {kind, id, offset, offset + length, 0, NULL, 0};
    return search_map(map, &search);
}

far_region *far_region_map_find_older(const far_region_map *map, const far_region *region,
                                      uint64_t address, uint64_t length)
{
    struct search search = {.storage = storage_of(region),
                            .file = region->file,
                            .latest_start = address,
                            .earliest_end = address + length,
                            .ceiling = generation_of(region)};
    return search_map(map, &search);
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
    region->children[0] = region->children[1] = NULL;
    far_region_map_insert(map, region);
}

far_region *far_region_map_widest(const far_region_map *map, far_region *region)
{
    return widen(map->root, widen(map->latest, region));
}

bool far_region_map_touches(const far_region_map *map, uint64_t address, uint64_t length)
{
    struct search search = {FAR_KIND_MEMORY, 0, address + length - 1, address + 1, 0, NULL, 0};
    return search_map(map, &search);
}

bool far_region_map_shadowed(const far_region_map *map, const far_region *region)
{
    struct search search = {storage_of(region),
                            region->file,
                            end_of(region) - 1,
                            region->view.address + 1,
                            generation_of(region),
                            NULL,
                            0};
    return search_map(map, &search);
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
    map->root = map->latest = NULL;
}
