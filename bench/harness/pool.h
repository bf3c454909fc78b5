/* Memory of each kind, filled with a pattern and checked against one. */
#ifndef BENCH_HARNESS_POOL_H
#define BENCH_HARNESS_POOL_H

#include <farcopy/backend/common.h>

enum pool_kind {
    POOL_HOST,   /* private and anonymous, as from malloc */
    POOL_MAPPED, /* from far_memory_allocate */
    POOL_PINNED, /* this kind and the next need gpu_use first */
    POOL_GPU,
};

/* A zeroed struct stands for a pool that does not exist. */
struct pool {
    enum pool_kind kind;
    char *memory;
    size_t size;
    char *staging; /* pinned memory through which the host fills and checks a GPU pool */
};

/* What a transfer did: block from[i] of a source went to block to[i] of a destination. */
struct moves {
    const uint32_t *from;
    const uint32_t *to;
    size_t count;
    uint64_t block_size;
};

far_status pool_create(struct pool *pool, enum pool_kind kind, size_t size);
void pool_destroy(struct pool *pool);

/* Writes the pattern of `key` over the whole pool. */
far_status pool_fill(struct pool *pool, uint64_t key);

/* Checks every byte that `moves` brought to `pool` from a pool that was filled with `key`. A wrong
 * byte gives FAR_ERR_MISMATCH. `wipe` zeroes the blocks afterwards. */
far_status pool_check(struct pool *pool, const struct moves *moves, uint64_t key, bool wipe);

#endif
