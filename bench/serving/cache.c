#include "serving/cache.h"

#include "harness/bench.h"
#include "harness/gpu.h"

#include <stdlib.h>

static far_status add_region(far_agent *agent, bool pinned, struct cache *cache, size_t number,
                             void *pattern)
{
    void *memory = NULL;
    far_region *region = NULL;
    FAR_TRY((pinned ? gpu_allocate_pinned : gpu_allocate)(cache->region_bytes, &memory));
    bench_pattern_fill(pattern, cache->region_bytes, cache->key + number, 0);
    FAR_TRY(gpu_copy(memory, pattern, cache->region_bytes));
    FAR_TRY(gpu_finish());
    cache->addresses[number] = (uintptr_t)memory;
    return far_region_register(agent, memory, cache->region_bytes, NULL, &region);
}

far_status cache_create(far_agent *agent, bool pinned, uint64_t key, uint64_t region_bytes,
                        struct cache *cache)
{
    *cache = (struct cache){.key = key, .region_bytes = region_bytes};
    void *pattern = malloc(region_bytes);
    if (!pattern)
        return FAR_FAIL_MEMORY("a region's pattern");
    far_status status = FAR_OK;
    for (size_t i = 0; i < CACHE_REGIONS && status == FAR_OK; i++)
        status = add_region(agent, pinned, cache, i, pattern);
    free(pattern);
    return status;
}

far_status cache_list(far_agent *agent, far_peer *peer, const struct cache *cache, uint64_t block,
                      far_list **list)
{
    far_run runs[CACHE_REGIONS];
    for (size_t i = 0; i < CACHE_REGIONS; i++)
        runs[i] = (far_run){cache->addresses[i], block, 0, block, cache->region_bytes / block};
    return far_list_create_runs(agent, peer, FAR_KIND_MEMORY, runs, CACHE_REGIONS, list);
}

far_status cache_read(const struct cache *cache, bool foreign, uint64_t block, uint32_t index,
                      void *bytes)
{
    uint64_t region = index / (cache->region_bytes / block);
    uint64_t offset = index % (cache->region_bytes / block) * block;
    if (foreign) {
        bench_pattern_fill(bytes, block, cache->key + region, offset);
        return FAR_OK;
    }
    FAR_TRY(gpu_copy(bytes, far_pointer(cache->addresses[region] + offset), block));
    return gpu_finish();
}
