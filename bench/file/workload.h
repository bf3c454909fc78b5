/* One case of `farcopy bench file`: its files, its memory, and the I/Os that every method makes.
 *
 * Files and memory are divided into slots of one block. An *iteration* is the I/Os that are timed
 * together, after their slots are drawn and before their bytes are checked. */
#ifndef BENCH_FILE_WORKLOAD_H
#define BENCH_FILE_WORKLOAD_H

#include "harness/bench.h"
#include "harness/pool.h"

#define WORKLOAD_MAX_FILES 256
#define WORKLOAD_MAX_DEPTH 4096

enum file_memory { FILE_HOST, FILE_GPU };
enum file_engine { FILE_AUTO, FILE_URING, FILE_THREADS, FILE_BATCH, FILE_MT };
enum file_pattern { FILE_RANDOM, FILE_SEQUENTIAL };

/* The values of the flags. */
struct file_case {
    uint64_t operation; /* a far_operation minus one */
    uint64_t files;
    uint64_t memory;
    uint64_t engine;
    uint64_t pattern;
    uint64_t block_size;
    uint64_t blocks; /* in a transfer */
    uint64_t in_flight;
    uint64_t request;
};

/* The caller sets the first four fields and zeroes the rest. Files and memory are reused from one
 * case to the next. */
struct workload {
    const char *directory;
    uint64_t size; /* of all files together */
    bool cached;
    bool named; /* whether the files keep their names, which cuFile requires */

    struct file_case shape;
    bool write;
    size_t depth; /* blocks in flight */
    size_t file_count;
    int descriptors[WORKLOAD_MAX_FILES];
    char *paths[WORKLOAD_MAX_FILES];
    uint64_t file_size;
    bool overwritten;
    struct pool host;
    struct pool gpu;
    struct pool read_back;

    struct bench_shuffle shuffle;
    uint64_t random;
    size_t max_count;
    size_t count;         /* I/Os in an iteration */
    size_t distinct;      /* I/O n uses the slots of I/O n % distinct */
    uint32_t *file_slots; /* numbered through one file after another */
    uint32_t *memory_slots;
};

struct io_location {
    size_t file;
    uint64_t offset;
    uint64_t memory_offset;
};

static inline uint64_t workload_file_slots(const struct workload *work)
{
    return work->file_size / work->shape.block_size;
}

static inline struct io_location workload_locate(const struct workload *work, size_t number)
{
    uint64_t size = work->shape.block_size;
    uint64_t slot = work->file_slots[number % work->distinct];
    uint64_t slots = workload_file_slots(work);
    return (struct io_location){slot / slots, slot % slots * size,
                                work->memory_slots[number % work->distinct] * size};
}

/* A method's `move` makes all I/Os of the iteration, between bench_start and bench_stop. */
struct mover {
    far_status (*move)(struct mover *self, struct bench_round *round);
    struct workload *work;
    struct pool *pool;
    bool write;
};

/* Returns FAR_ERR_INVALID if the case does not fit into the files. */
far_status workload_check(const struct workload *work, const struct file_case *shape);

far_status workload_prepare(struct workload *work, const struct file_case *shape, uint64_t seed);
void workload_destroy(struct workload *work);

/* Sets an iteration to about `count` I/Os. workload_prepare sets it to the maximum. */
void workload_resize(struct workload *work, uint64_t count);

void workload_draw(struct workload *work);

/* Checks every byte that the iteration has moved. A wrong one gives FAR_ERR_MISMATCH. */
far_status workload_verify(struct workload *work, struct pool *pool);

#endif
