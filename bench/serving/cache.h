/* A KV cache as inference engines lay it out: a region for each layer's keys and for its values. */
#ifndef BENCH_SERVING_CACHE_H
#define BENCH_SERVING_CACHE_H

#include <farcopy/backend/common.h>

#define CACHE_REGIONS 64

/* The struct may be sent to another process, where its addresses are remote ones. Region n starts
 * out with the pattern of `key` + n. */
struct cache {
    uint64_t key;
    uint64_t region_bytes;
    uint64_t addresses[CACHE_REGIONS];
};

/* Allocates, fills and registers a cache in GPU or pinned memory. The cache is never freed. */
far_status cache_create(far_agent *agent, bool pinned, uint64_t key, uint64_t region_bytes,
                        struct cache *cache);

/* Creates a list of all of the cache's blocks, region by region. */
far_status cache_list(far_agent *agent, far_peer *peer, const struct cache *cache, uint64_t block,
                      far_list **list);

/* Reads a block into `bytes`. Another process's (`foreign`) cache is never written, so its bytes
 * are computed from its pattern. */
far_status cache_read(const struct cache *cache, bool foreign, uint64_t block, uint32_t index,
                      void *bytes);

#endif
