/* A KV cache as inference engines lay it out: a region for each layer's keys and for its values. */
#ifndef CLI_SERVING_CACHE_H
#define CLI_SERVING_CACHE_H

#include "base/common.h"

#define CACHE_REGIONS 64

/* It means the same in another process, but for its addresses. Region n begins as the pattern of
 * `key` + n. */
struct cache {
    uint64_t key;
    uint64_t region_bytes;
    uint64_t addresses[CACHE_REGIONS];
};

/* In GPU or pinned memory, filled and registered. It lasts as long as the process. */
far_status cache_create(far_agent *agent, bool pinned, uint64_t key, uint64_t region_bytes,
                        struct cache *cache);

/* All of its blocks, region by region. */
far_status cache_list(far_agent *agent, far_peer *peer, const struct cache *cache, uint64_t block,
                      far_list **list);

/* Gives what a block holds. Another process's cache is never written, and so holds its pattern. */
far_status cache_read(const struct cache *cache, bool foreign, uint64_t block, uint32_t index,
                      void *bytes);

#endif
