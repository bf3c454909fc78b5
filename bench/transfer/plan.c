#include "transfer/plan.h"

#include <farcopy/backend/parse.h>

#define HOST_TRANSFER_BYTES (64 * FAR_MIB)
#define GPU_TRANSFER_BYTES (256 * FAR_MIB)

/* With tiny blocks these keep the indices from taking more memory than the pools. */
#define DEFAULT_MAX_BLOCKS (UINT64_C(1) << 18)
#define DEFAULT_MAX_SLOTS (UINT64_C(1) << 22)

const struct memory_kinds memory_kinds[MEMORY_COUNT] = {
    [MEMORY_MAPPED] = {POOL_MAPPED, POOL_MAPPED, false},
    [MEMORY_HOST] = {POOL_HOST, POOL_HOST, false},
    [MEMORY_GPU] = {POOL_GPU, POOL_GPU, false},
    [MEMORY_GPU_SELF] = {POOL_GPU, POOL_GPU, true},
    [MEMORY_PINNED_GPU] = {POOL_PINNED, POOL_GPU, false},
    [MEMORY_PINNED_GPU_SELF] = {POOL_PINNED, POOL_GPU, true},
    [MEMORY_MAPPED_GPU] = {POOL_MAPPED, POOL_GPU, false},
    [MEMORY_HOST_GPU] = {POOL_HOST, POOL_GPU, false},
};

const char *const memory_names[] = {
    [MEMORY_MAPPED] = "mapped",
    [MEMORY_HOST] = "host",
    [MEMORY_GPU] = "gpu",
    [MEMORY_GPU_SELF] = "gpu-self",
    [MEMORY_PINNED_GPU] = "pinned-gpu",
    [MEMORY_PINNED_GPU_SELF] = "pinned-gpu-self",
    [MEMORY_MAPPED_GPU] = "mapped-gpu",
    [MEMORY_HOST_GPU] = "host-gpu",
    [MEMORY_COUNT] = NULL,
};

const char *const operation_names[] = {"read", "write", NULL};
const char *const request_names[] = {"make", "create", "repost", NULL};

far_status plan_complete(struct plan *plan)
{
    uint64_t pool_size = plan->setup.pool_size;
    uint64_t room = pool_size / plan->block_size;
    if (!plan->blocks) {
        uint64_t bytes = plan_uses_gpu(plan) ? GPU_TRANSFER_BYTES : HOST_TRANSFER_BYTES;
        uint64_t blocks = far_min(bytes / plan->block_size, DEFAULT_MAX_BLOCKS);
        plan->blocks = far_max(far_min(blocks, room / 2 / plan->in_flight), 1);
    }
    uint64_t batch = plan_batch_blocks(plan);
    if (!plan->slots)
        plan->slots = far_max(DEFAULT_MAX_SLOTS, batch);
    plan->slots = far_min(plan->slots, far_min(room, FAR_MAX_BLOCKS));
    if (batch > plan->slots) {
        char block[32];
        char pool[32];
        far_format_size(plan->block_size, block, sizeof block);
        far_format_size(pool_size, pool, sizeof pool);
        return FAR_FAIL(FAR_ERR_RANGE,
                        "%" PRIu64 " blocks of %s in flight do not fit into a pool of %s: raise "
                        "--pool-size",
                        batch, block, pool);
    }
    if (!plan->batches) {
        /* An iteration has several batches, so that transfers in flight overlap, and because a GPU
         * finishes one batch too quickly to time. */
        uint64_t bytes = plan_uses_gpu(plan) ? pool_size : HOST_TRANSFER_BYTES * plan->in_flight;
        uint64_t batches = far_max(bytes / plan_batch_bytes(plan), 1);
        plan->batches = far_min(far_min(batches, plan->slots / batch), PLAN_MAX_BATCHES);
    }
    return FAR_OK;
}

static bool between(uint64_t value, uint64_t least, uint64_t most)
{
    return value >= least && value <= most;
}

far_status plan_check(const struct plan *plan)
{
    const struct setup *setup = &plan->setup;
    if (setup->memory < MEMORY_COUNT && setup->threads <= PLAN_MAX_THREADS &&
        setup->pool_size <= PLAN_MAX_POOL && between(plan->operation, FAR_READ, FAR_WRITE) &&
        plan->request <= REQUEST_REPOST && between(plan->block_size, 1, setup->pool_size) &&
        between(plan->slots, 1, far_min(setup->pool_size / plan->block_size, FAR_MAX_BLOCKS)) &&
        between(plan->blocks, 1, plan->slots) && between(plan->in_flight, 1, PLAN_MAX_IN_FLIGHT) &&
        between(plan->batches, 1, PLAN_MAX_BATCHES) && plan_iteration_blocks(plan) <= plan->slots)
        return FAR_OK;
    return FAR_FAIL(FAR_ERR_PROTOCOL, "the other side sent a case that makes no sense");
}
