/* One case of `farcopy bench transfer`, as both of its sides know it.
 *
 * The *leader* posts the transfers and prints the rows. The *follower* owns the remote memory and
 * runs the leader's commands. A *batch* is the transfers that are in flight together. An
 * *iteration* is the batches that are timed together, after their indices are drawn and before
 * their bytes are checked. */
#ifndef BENCH_TRANSFER_PLAN_H
#define BENCH_TRANSFER_PLAN_H

#include "harness/pool.h"

#define PLAN_MAX_THREADS 256
#define PLAN_MAX_IN_FLIGHT 4096
#define PLAN_MAX_BATCHES 4096
#define PLAN_MAX_POOL (FAR_GIB << 10)

enum memory {
    MEMORY_MAPPED,
    MEMORY_HOST,
    MEMORY_GPU,
    MEMORY_GPU_SELF,
    MEMORY_PINNED_GPU,
    MEMORY_PINNED_GPU_SELF,
    MEMORY_MAPPED_GPU,
    MEMORY_HOST_GPU,
    MEMORY_COUNT,
};

struct memory_kinds {
    enum pool_kind local;
    enum pool_kind remote;
    bool self; /* whether the remote pool is in the leader's process too */
};

enum request { REQUEST_MAKE, REQUEST_CREATE, REQUEST_REPOST };

extern const struct memory_kinds memory_kinds[MEMORY_COUNT];

/* These arrays end with null. An operation's index is its far_operation minus one. */
extern const char *const memory_names[];
extern const char *const operation_names[];
extern const char *const request_names[];

/* A plan holds only 64-bit words, so that it can be sent between hosts word by word. */
struct plan {
    /* A change to these fields needs new agents and pools. */
    struct setup {
        uint64_t memory;
        uint64_t threads; /* 0: the agent's own option */
        uint64_t pool_size;
        uint64_t local_gpu;
        uint64_t remote_gpu;
    } setup;
    uint64_t operation;
    uint64_t request;
    uint64_t block_size;
    uint64_t slots;  /* blocks in each pool that indices are drawn from */
    uint64_t blocks; /* in a transfer */
    uint64_t in_flight;
    uint64_t batches; /* in an iteration */
    uint64_t key;     /* of the source's pattern */
    uint64_t seed;    /* of the indices */
};

static inline bool plan_uses_gpu(const struct plan *plan)
{
    return memory_kinds[plan->setup.memory].remote == POOL_GPU;
}

static inline uint64_t plan_batch_blocks(const struct plan *plan)
{
    return plan->blocks * plan->in_flight;
}

static inline uint64_t plan_batch_bytes(const struct plan *plan)
{
    return plan_batch_blocks(plan) * plan->block_size;
}

/* Returns where a batch's indices begin among the iteration's. Reposted batches all use the same
 * indices. */
static inline uint64_t plan_batch_start(const struct plan *plan, uint64_t batch)
{
    return plan->request == REQUEST_REPOST ? 0 : batch * plan_batch_blocks(plan);
}

static inline uint64_t plan_iteration_blocks(const struct plan *plan)
{
    return plan_batch_start(plan, plan->batches - 1) + plan_batch_blocks(plan);
}

/* Fills in `blocks`, `slots` and `batches` where they are zero. Refuses a batch that does not fit
 * into the pool. */
far_status plan_complete(struct plan *plan);

/* Refuses a plan that plan_complete could not have given. */
far_status plan_check(const struct plan *plan);

#endif
