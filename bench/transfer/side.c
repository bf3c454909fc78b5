#include "transfer/side.h"

#include "harness/gpu.h"
#include "harness/net.h"

#include <farcopy/backend/gpu.h>

#include <string.h>

far_status keyed_pool_prepare(struct keyed_pool *keyed_pool, enum pool_kind kind,
                              const struct plan *plan, bool source)
{
    bool fresh = !keyed_pool->pool.memory;
    if (fresh)
        FAR_TRY(pool_create(&keyed_pool->pool, kind, plan->setup.pool_size));
    if (!fresh && (!source || keyed_pool->key == plan->key))
        return FAR_OK;
    keyed_pool->key = source ? plan->key : ~plan->key;
    if (!source && kind == POOL_GPU) /* GPU memory has no pages to fault in */
        return FAR_OK;
    return pool_fill(&keyed_pool->pool, keyed_pool->key);
}

bool side_has_gpu(void)
{
    char detail[256];
    return far_gpu_probe(detail, sizeof detail);
}

bool side_fits(const struct side *side, const struct plan *plan)
{
    return side->agent && memcmp(&side->plan.setup, &plan->setup, sizeof plan->setup) == 0;
}

static far_status start_agent(struct side *side)
{
    far_agent_options options = side->options;
    if (side->plan.setup.threads)
        options.threads = side->plan.setup.threads;
    FAR_TRY(
        far_agent_create(side->leads ? "bench-leader" : "bench-follower", &options, &side->agent));
    far_region *region;
    return far_region_register(side->agent, side->own.pool.memory, side->own.pool.size, NULL,
                               &region);
}

far_status side_prepare(struct side *side, const struct plan *plan)
{
    if (!side_fits(side, plan))
        side_clear(side);
    side->plan = *plan;

    const struct memory_kinds *kinds = &memory_kinds[plan->setup.memory];
    if (plan_uses_gpu(plan))
        FAR_TRY(gpu_use((unsigned)(side->leads ? plan->setup.local_gpu : plan->setup.remote_gpu)));
    FAR_TRY(keyed_pool_prepare(&side->own, side->leads ? kinds->local : kinds->remote, plan,
                               !side_receives(side)));
    if (!side->agent)
        FAR_TRY(start_agent(side));

    uint64_t seed = plan->seed;
    bench_shuffle_destroy(&side->sources);
    bench_shuffle_destroy(&side->destinations);
    FAR_TRY(bench_shuffle_create(&side->sources, plan->slots, bench_random(&seed)));
    return bench_shuffle_create(&side->destinations, plan->slots, bench_random(&seed));
}

void side_clear(struct side *side)
{
    if (side->agent)
        (void)far_agent_destroy(side->agent); /* fails only for a bad handle */
    side->agent = NULL;
    pool_destroy(&side->own.pool);
    pool_destroy(&side->socket_pool.pool);
    bench_shuffle_destroy(&side->sources);
    bench_shuffle_destroy(&side->destinations);
}

void side_close(struct side *side)
{
    side_clear(side);
    while (side->link.socket_count > 0)
        net_close(&side->link.sockets[--side->link.socket_count]);
    net_close(&side->link.control);
    plain_rings_destroy(side->link.rings);
    side->link.rings = NULL;
}

void side_draw(struct side *side)
{
    bench_shuffle_draw(&side->sources, plan_iteration_blocks(&side->plan));
    bench_shuffle_draw(&side->destinations, plan_iteration_blocks(&side->plan));
}

static far_status pool_for_socket(struct side *side, struct pool **pool)
{
    *pool = &side->own.pool;
    if ((*pool)->kind != POOL_GPU)
        return FAR_OK;
    *pool = &side->socket_pool.pool;
    return keyed_pool_prepare(&side->socket_pool, POOL_HOST, &side->plan, !side_receives(side));
}

far_status side_check(struct side *side, struct pool *pool, uint64_t flags)
{
    const struct plan *plan = &side->plan;
    if (flags & CHECK_SOCKET)
        FAR_TRY(pool_for_socket(side, &pool));
    uint64_t first = flags & CHECK_LAST_BATCH ? plan_batch_start(plan, plan->batches - 1) : 0;
    struct moves moves = {side->sources.indices + first, side->destinations.indices + first,
                          plan_iteration_blocks(plan) - first, plan->block_size};
    return pool_check(pool ? pool : &side->own.pool, &moves, plan->key, flags & CHECK_WIPE);
}

far_status side_plain_job(struct side *side, uint64_t method, uint64_t threads,
                          struct plain_job *job)
{
    struct pool *pool = &side->own.pool;
    if (method >= PLAIN_SOCKET)
        FAR_TRY(pool_for_socket(side, &pool));
    bool receives = side_receives(side);
    *job = (struct plain_job){
        .method = (enum plain_method)method,
        .threads = threads,
        .leads = side->leads,
        .receives = receives,
        .plan = &side->plan,
        .from = side->sources.indices,
        .to = side->destinations.indices,
        .source = receives ? far_pointer(side->other_address) : pool->memory,
        .destination = receives ? pool->memory : NULL,
        .link = &side->link,
    };
    return FAR_OK;
}
