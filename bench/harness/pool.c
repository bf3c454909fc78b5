#include "harness/pool.h"

#include "harness/bench.h"
#include "harness/gpu.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>

#define STAGING_BYTES (64 * FAR_MIB)

static far_status allocate(enum pool_kind kind, size_t size, void **memory)
{
    switch (kind) {
    case POOL_MAPPED:
        return far_memory_allocate(size, memory);
    case POOL_PINNED:
        return gpu_allocate_pinned(size, memory);
    case POOL_GPU:
        return gpu_allocate(size, memory);
    default:
        *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (*memory == MAP_FAILED)
            return far_fail_errno(errno, "cannot map a pool of %zu bytes", size);
        return FAR_OK;
    }
}

far_status pool_create(struct pool *pool, enum pool_kind kind, size_t size)
{
    void *memory = NULL;
    void *staging = NULL;
    FAR_TRY(allocate(kind, size, &memory));
    far_status status = FAR_OK;
    if (kind == POOL_GPU)
        status = gpu_allocate_pinned(far_min(size, STAGING_BYTES), &staging);
    *pool = (struct pool){kind, memory, size, staging};
    if (status != FAR_OK)
        pool_destroy(pool);
    return status;
}

void pool_destroy(struct pool *pool)
{
    if (!pool->memory)
        return;
    if (pool->staging)
        gpu_free_pinned(pool->staging);
    if (pool->kind == POOL_MAPPED)
        (void)far_memory_free(pool->memory); /* refused only while a region lies inside */
    else if (pool->kind == POOL_PINNED)
        gpu_free_pinned(pool->memory);
    else if (pool->kind == POOL_GPU)
        gpu_free(pool->memory);
    else
        (void)munmap(pool->memory, pool->size);
    *pool = (struct pool){0};
}

static far_status copy_now(void *destination, const void *source, size_t length)
{
    FAR_TRY(gpu_copy(destination, source, length));
    return gpu_finish();
}

far_status pool_fill(struct pool *pool, uint64_t key)
{
    if (pool->kind != POOL_GPU) {
        bench_pattern_fill(pool->memory, pool->size, key, 0);
        return FAR_OK;
    }
    for (uint64_t begin = 0; begin < pool->size; begin += STAGING_BYTES) {
        size_t length = far_min(STAGING_BYTES, pool->size - begin);
        bench_pattern_fill(pool->staging, length, key, begin);
        FAR_TRY(copy_now(pool->memory + begin, pool->staging, length));
    }
    return FAR_OK;
}

/* Checks what lies between `begin` and `end` of the pool, which the host sees at `view`. */
static far_status check_view(char *view, uint64_t begin, uint64_t end, const struct moves *moves,
                             uint64_t key, bool wipe)
{
    enum { LOOKAHEAD = 8 };
    uint64_t size = moves->block_size;
    for (size_t i = 0; i < moves->count; i++) {
        uint64_t ahead = moves->to[far_min(i + LOOKAHEAD, moves->count - 1)] * size;
        if (ahead >= begin && ahead < end)
            __builtin_prefetch(view + (ahead - begin));

        uint64_t block = moves->to[i] * size;
        uint64_t first = far_max(block, begin);
        uint64_t last = far_min(block + size, end);
        if (first >= last)
            continue;
        char *bytes = view + (first - begin);
        uint64_t skipped = first - block;
        size_t right =
            bench_pattern_check(bytes, last - first, key, moves->from[i] * size + skipped);
        if (right < last - first)
            return FAR_FAIL(FAR_ERR_MISMATCH,
                            "byte %" PRIu64 " of block %" PRIu32 ", copied from block %" PRIu32
                            ", is wrong",
                            skipped + right, moves->to[i], moves->from[i]);
        if (wipe)
            memset(bytes, 0, last - first);
    }
    return FAR_OK;
}

far_status pool_check(struct pool *pool, const struct moves *moves, uint64_t key, bool wipe)
{
    if (pool->kind != POOL_GPU)
        return check_view(pool->memory, 0, pool->size, moves, key, wipe);
    for (uint64_t begin = 0; begin < pool->size; begin += STAGING_BYTES) {
        size_t length = far_min(STAGING_BYTES, pool->size - begin);
        FAR_TRY(copy_now(pool->staging, pool->memory + begin, length));
        FAR_TRY(check_view(pool->staging, begin, begin + length, moves, key, wipe));
        if (wipe)
            FAR_TRY(copy_now(pool->memory + begin, pool->staging, length));
    }
    return FAR_OK;
}
