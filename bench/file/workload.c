#include "file/workload.h"

#include "file/plain.h"
#include "transfer/plan.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define POOL_BYTES (256 * FAR_MIB)
#define FILL_BYTES (16 * FAR_MIB)

enum { FILE_KEY = 1, MEMORY_KEY = 2, ITERATION_BLOCKS = 16384 };

/* A slot's position follows from its number, so each file holds a whole number of blocks. */
static uint64_t file_size_for(const struct workload *work, const struct file_case *shape)
{
    return work->size / shape->files / shape->block_size * shape->block_size;
}

far_status workload_check(const struct workload *work, const struct file_case *shape)
{
    uint64_t slots = file_size_for(work, shape) / shape->block_size * shape->files;
    uint64_t depth = shape->in_flight * shape->blocks;
    if (!work->cached && shape->block_size % (4 * FAR_KIB))
        return FAR_FAIL(FAR_ERR_INVALID, "--block-size: the baseline's O_DIRECT needs a multiple "
                                         "of 4KiB; other sizes work with --cached");
    if (depth > WORKLOAD_MAX_DEPTH)
        return FAR_FAIL(FAR_ERR_INVALID, "--in-flight times --blocks is above %d",
                        WORKLOAD_MAX_DEPTH);
    if (depth > slots || slots > FAR_MAX_BLOCKS)
        return FAR_FAIL(FAR_ERR_INVALID,
                        "--size: the files would hold %" PRIu64 " blocks, for %" PRIu64
                        " in flight",
                        slots, depth);
    return FAR_OK;
}

static void close_files(struct workload *work)
{
    while (work->file_count) {
        (void)close(work->descriptors[--work->file_count]);
        if (work->paths[work->file_count])
            (void)unlink(work->paths[work->file_count]);
        free(work->paths[work->file_count]);
    }
}

/* Unless the file needs a name, it is unlinked at once, so that it vanishes however the process
 * ends. */
static far_status add_file(struct workload *work)
{
    char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "%s/farcopy-bench-XXXXXX", work->directory);
    int descriptor = mkostemp(path, O_CLOEXEC);
    if (descriptor < 0)
        return far_fail_errno(errno, "--directory: cannot make a file in %s", work->directory);
    work->paths[work->file_count] = work->named ? strdup(path) : NULL;
    if (!work->paths[work->file_count])
        (void)unlink(path);
    uint64_t start = work->file_count * work->file_size;
    work->descriptors[work->file_count++] = descriptor;
    if (!work->cached && fcntl(descriptor, F_SETFL, O_DIRECT) != 0)
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "%s has no O_DIRECT: try --directory or --cached",
                        work->directory);

    for (uint64_t offset = 0; offset < work->file_size;) {
        size_t length =
            far_min(far_min(FILL_BYTES, work->read_back.size), work->file_size - offset);
        bench_pattern_fill(work->read_back.memory, length, FILE_KEY, start + offset);
        ssize_t written = pwrite(descriptor, work->read_back.memory, length, (off_t)offset);
        if (written <= 0)
            return far_fail_errno(written ? errno : ENOSPC, "cannot fill %s", path);
        offset += (uint64_t)written;
    }
    return fsync(descriptor) == 0 ? FAR_OK : far_fail_errno(errno, "cannot flush %s", path);
}

static far_status prepare_files(struct workload *work)
{
    uint64_t size = file_size_for(work, &work->shape);
    if (work->file_count != work->shape.files || work->file_size != size ||
        (work->overwritten && !work->write))
        close_files(work);
    work->file_size = size;
    work->overwritten = work->write;
    while (work->file_count < work->shape.files)
        FAR_TRY(add_file(work));
    return FAR_OK;
}

static far_status prepare_pool(struct pool *pool, enum pool_kind kind, uint64_t size)
{
    if (pool->size < size) {
        pool_destroy(pool);
        FAR_TRY(pool_create(pool, kind, size));
    }
    return pool_fill(pool, MEMORY_KEY);
}

/* An iteration fills the queue at least twice if there is room, so that the queue is refilled while
 * it drains. */
void workload_resize(struct workload *work, uint64_t count)
{
    work->count = far_min(far_max(count / work->depth, 2) * work->depth, work->max_count);
    work->distinct = work->shape.request == REQUEST_REPOST ? work->depth : work->count;
}

static far_status prepare_slots(struct workload *work, uint64_t seed)
{
    const struct file_case *shape = &work->shape;
    uint64_t slots = file_size_for(work, shape) / shape->block_size * shape->files;
    uint64_t count = far_min(far_min(POOL_BYTES / shape->block_size, ITERATION_BLOCKS), slots);
    work->max_count = far_max(count / work->depth, 1) * work->depth;
    workload_resize(work, work->max_count);
    work->random = seed;
    free(work->file_slots);
    work->file_slots = calloc(2 * work->count, sizeof *work->file_slots);
    if (!work->file_slots)
        return FAR_FAIL_MEMORY("the slots");
    work->memory_slots = work->file_slots + work->count;
    bench_shuffle_destroy(&work->shuffle);
    return bench_shuffle_create(&work->shuffle, slots, seed);
}

far_status workload_prepare(struct workload *work, const struct file_case *shape, uint64_t seed)
{
    work->shape = *shape;
    work->write = shape->operation + FAR_READ == FAR_WRITE;
    work->depth = shape->in_flight * shape->blocks;
    FAR_TRY(prepare_slots(work, seed));
    uint64_t bytes = work->distinct * shape->block_size;
    FAR_TRY(prepare_pool(&work->host, POOL_HOST, bytes));
    FAR_TRY(prepare_pool(&work->read_back, POOL_HOST, bytes));
    if (shape->memory == FILE_GPU)
        FAR_TRY(prepare_pool(&work->gpu, POOL_GPU, bytes));
    return prepare_files(work);
}

void workload_destroy(struct workload *work)
{
    close_files(work);
    pool_destroy(&work->host);
    pool_destroy(&work->gpu);
    pool_destroy(&work->read_back);
    bench_shuffle_destroy(&work->shuffle);
    free(work->file_slots);
}

/* Each iteration pairs the slots anew, so that bytes left by an earlier one fail the check. */
void workload_draw(struct workload *work)
{
    const uint32_t *drawn = bench_shuffle_draw(&work->shuffle, work->distinct);
    uint64_t turn = bench_random(&work->random) % work->distinct;
    for (size_t i = 0; i < work->distinct; i++) {
        work->file_slots[i] = work->shape.pattern == FILE_RANDOM
                                  ? drawn[i]
                                  : (uint32_t)((drawn[0] + i) % work->shuffle.size);
        work->memory_slots[i] = (uint32_t)((turn + i) % work->distinct);
    }
}

far_status workload_verify(struct workload *work, struct pool *pool)
{
    struct moves moves = {work->file_slots, work->memory_slots, work->distinct,
                          work->shape.block_size};
    if (!work->write)
        return pool_check(pool, &moves, FILE_KEY, false);

    struct mover reader = {plain_move, work, &work->read_back, false};
    FAR_TRY(plain_move(&reader, &(struct bench_round){0}));
    moves.from = work->memory_slots;
    return pool_check(&work->read_back, &moves, MEMORY_KEY, true);
}
