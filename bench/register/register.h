/* What the parts of `farcopy bench register`, and its peers' program, share. */
#ifndef BENCH_REGISTER_REGISTER_H
#define BENCH_REGISTER_REGISTER_H

#include "harness/bench.h"

#define REGISTER_VIEW_BYTES (64 * FAR_KIB)
#define REGISTER_POOL_BYTES (16 * REGISTER_VIEW_BYTES)

/* A method that repeats one operation, and passes it the number of the repetition. */
struct repetition {
    const struct bench *bench;
    far_status (*once)(void *context, uint64_t number);
    void *context;
};

far_status bench_repeat(void *repetition, struct bench_round *round);

/* A registered buffer, whose views the benchmarks use in rotation. */
struct registered_buffer {
    far_agent *agent;
    uint8_t *bytes;
    far_region *region;
};

far_status registered_buffer_open(const struct bench *bench, struct registered_buffer *buffer);
void registered_buffer_close(struct registered_buffer *buffer);

static inline uint8_t *view_at(uint8_t *pool, uint64_t number)
{
    return pool + number % (REGISTER_POOL_BYTES / REGISTER_VIEW_BYTES) * REGISTER_VIEW_BYTES;
}

/* Registers and deregisters a view. */
far_status registered_buffer_view(void *buffer, uint64_t number);

/* Reports the rows that need a GPU, or says on stderr why they are skipped. */
far_status bench_register_on_gpu(struct bench *bench, struct registered_buffer *buffer);

#endif
