/* What the parts of `farcopy bench register`, and its peers' program, share. */
#ifndef CLI_BENCH_REGISTER_H
#define CLI_BENCH_REGISTER_H

#include "bench.h"

#define REGISTER_VIEW_BYTES (64 * FAR_KIB)
#define REGISTER_POOL_BYTES (16 * REGISTER_VIEW_BYTES)

/* A method that repeats one operation, and passes it the number of the repetition. */
struct repetition {
    const struct bench *bench;
    far_status (*once)(void *context, uint64_t turn);
    void *context;
};

far_status bench_repeat(void *repetition, struct bench_round *round);

/* A registered buffer, whose views the benchmarks use in rotation. */
struct known_memory {
    far_agent *agent;
    uint8_t *bytes;
    far_region *region;
};

far_status known_memory_open(const struct bench *bench, struct known_memory *known);
void known_memory_close(struct known_memory *known);

static inline uint8_t *view_at(uint8_t *pool, uint64_t turn)
{
    return pool + turn % (REGISTER_POOL_BYTES / REGISTER_VIEW_BYTES) * REGISTER_VIEW_BYTES;
}

/* Registers and deregisters a view. */
far_status known_memory_view(void *known, uint64_t turn);

/* Reports the rows that need a GPU, or says on stderr why they are skipped. */
far_status bench_register_on_gpu(struct bench *bench, struct known_memory *known);

#endif
