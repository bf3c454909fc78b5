/* One case of `farcopy bench file`: its files, its memory, and the I/Os that every method makes.
 *
 * Files and memory are divided into slots of one block. A *stretch* is the I/Os that are timed in
 * one go, between dealing their slots and checking their bytes. */
#ifndef CLI_FILE_WORKLOAD_H
#define CLI_FILE_WORKLOAD_H

#include "bench.h"
#include "pool.h"

#define WORKLOAD_MAX_FILES 256
#define WORKLOAD_MAX_DEPTH 4096

enum file_memory { FILE_HOST, FILE_GPU };
enum file_engine { FILE_AUTO, FILE_URING, FILE_THREADS, FILE_BATCH, FILE_MT };
enum file_pattern { FILE_RANDOM, FILE_SEQUENTIAL };

/* The values of the flags. */
struct file_case {
    uint64_t operation; /* a far_operation less one */
    uint64_t files;
    uint64_t memory;
    uint64_t engine;
    uint64_t pattern;
    uint64_t block_size;
    uint64_t blocks; /* in a transfer */
    uint64_t in_flight;
    uint64_t request;
};

/* Set the first four, and zero the rest. What one case makes is kept for the next. */
struct workload {
    const char *directory;
    uint64_t size; /* of all files together */
    bool cached;
    bool named; /* cuFile refuses a file that has no name */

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

    struct bench_deck deck;
    uint64_t random;
    size_t most;
    size_t count;         /* I/Os in a stretch */
    size_t distinct;      /* I/O n is the same as n modulo this */
    uint32_t *file_slots; /* these count through one file after another */
    uint32_t *memory_slots;
};

struct place {
    size_t file;
    uint64_t offset;
    uint64_t memory_offset;
};

static inline uint64_t workload_file_slots(const struct workload *work)
{
    return work->file_size / work->shape.block_size;
}

static inline struct place workload_place(const struct workload *work, size_t number)
{
    uint64_t size = work->shape.block_size;
    uint64_t slot = work->file_slots[number % work->distinct];
    uint64_t slots = workload_file_slots(work);
    return (struct place){slot / slots, slot % slots * size,
                          work->memory_slots[number % work->distinct] * size};
}

/* Makes all I/Os of the stretch, between bench_start and bench_stop. */
struct mover {
    far_status (*move)(struct mover *self, struct bench_round *round);
    struct workload *work;
    struct pool *pool;
    bool write;
};

/* Gives FAR_ERR_INVALID if the case does not fit into the files. */
far_status workload_check(const struct workload *work, const struct file_case *shape);

far_status workload_prepare(struct workload *work, const struct file_case *shape, uint64_t seed);
void workload_destroy(struct workload *work);

/* Has about `count` I/Os in a stretch. It has the most after workload_prepare. */
void workload_resize(struct workload *work, uint64_t count);

void workload_deal(struct workload *work);

/* Compares every byte that the stretch has moved. A wrong one gives FAR_ERR_MISMATCH. */
far_status workload_verify(struct workload *work, struct pool *pool);

#endif
