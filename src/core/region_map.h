/* One agent's regions, by the slot of their key and by the ranges that they cover. The caller takes
 * the lock, except where a function says that it does. Zero is an empty map. */
#ifndef FAR_CORE_REGION_MAP_H
#define FAR_CORE_REGION_MAP_H

#include "core/region.h"

#include <farcopy/backend/hash_table.h>
#include <farcopy/backend/rwlock.h>

typedef struct far_region_map {
    far_rwlock lock;
    far_interval *roots[3]; /* of memory, of files and of objects */
    far_table slots;
    size_t hidden; /* regions that are in `slots` alone */

    /* In an agent's own map, the newest region stays here and enters `roots` and `slots` only when
     * the next is inserted. So a short-lived view is never indexed. */
    far_region *latest;
} far_region_map;

/* Makes room for `total` regions in all. */
far_status far_region_map_reserve(far_region_map *map, size_t total);

/* There must be room, and the slot must be free. */
void far_region_map_insert(far_region_map *map, far_region *region);
void far_region_map_remove(far_region_map *map, far_region *region);

far_region *far_region_map_at(const far_region_map *map, uint64_t slot);

/* Hidden regions are among these. Stepping is as with far_table_next. */
static inline size_t far_region_map_size(const far_region_map *map)
{
    return map->slots.count + (map->latest != NULL);
}

far_region *far_region_map_next(const far_region_map *map, size_t *position);

/* The newest region that covers a range, which must not overflow: of memory, or of the file or
 * object that has this id. */
far_region *far_region_map_find(const far_region_map *map, uint64_t address, uint64_t length);
far_region *far_region_map_find_stored(const far_region_map *map, far_kind kind, uint64_t id,
                                       uint64_t offset, uint64_t length);

/* The newest open region that is older than `region`, and covers a range inside it. */
far_region *far_region_map_find_older(const far_region_map *map, const far_region *region,
                                      uint64_t address, uint64_t length);

/* Closes a peer's region that its owner has deregistered. It leaves the map only if another region
 * covers it, so that its addresses stay stale and do not turn out of range. */
void far_region_map_retire(far_region_map *map, far_region *region);

/* Returns the longest region of the same kind that encloses a memory region, and that is writable
 * if that region is. */
far_region *far_region_map_widest(const far_region_map *map, far_region *region);

/* Whether any memory region shares a byte with the range. */
bool far_region_map_touches(const far_region_map *map, uint64_t address, uint64_t length);

/* Whether a newer region overlaps this one. If not, it is the answer for every range inside it. */
bool far_region_map_shadowed(const far_region_map *map, const far_region *region);

/* Counts the regions that are not hidden. This function takes the lock itself. */
size_t far_region_map_count(far_region_map *map);

/* Drops every region and frees the map. */
void far_region_map_clear(far_region_map *map);

#endif
