#include "transfer/cases.h"

#include "transfer/baseline.h"
#include "transfer/poster.h"

#include <farcopy/backend/clock.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The targets that farcopy aims for. A contiguous copy on an H100 reaches 1,420 GB/s, so the two
 * GPU ratios stand for 500 and 1,000 GB/s. */
#define HOST_TARGET 0.85
#define LOOPBACK_TARGET 0.90
#define GPU_TARGET_FROM_4K 0.35
#define GPU_TARGET_FROM_32K 0.70
#define PINNED_TARGET 0.85
#define LATENCY_TARGET (1 / 1.5)
#define CALLER_MAX_PERCENT 2.0
#define FOOTPRINT_MAX_BYTES FAR_MIB
#define IDLE_MAX_PERCENT 0.1

static double bandwidth_target(const struct leader *leader, const char *path)
{
    const struct plan *plan = &leader->side.plan;
    uint64_t size = plan->block_size;
    bool tcp = strcmp(path, "tcp") == 0;
    if (!leader->side.link.other)
        return 0;
    if (!plan_uses_gpu(plan))
        return size < 256 || size > 2 * FAR_MIB ? 0 : tcp ? LOOPBACK_TARGET : HOST_TARGET;
    if (tcp || size < 4 * FAR_KIB)
        return 0;
    switch (memory_kinds[plan->setup.memory].local) {
    case POOL_GPU:
        return size < 32 * FAR_KIB ? GPU_TARGET_FROM_4K : GPU_TARGET_FROM_32K;
    case POOL_PINNED:
        return PINNED_TARGET;
    default:
        return 0;
    }
}

static far_status compare(struct poster *poster, struct bench_row *row)
{
    struct leader *leader = poster->mover.leader;
    struct baselines baselines;
    FAR_TRY(baselines_choose(leader, poster->uses[0].path, row->unit == BENCH_MICROSECONDS,
                             &baselines));
    struct bench_method methods[BENCH_MAX_METHODS] = {{"farcopy", poster_run, poster}};
    for (size_t i = 0; i < baselines.count; i++) {
        struct baseline *baseline = &baselines.all[i];
        methods[i + 1] = (struct bench_method){baseline->mover.name, baseline->run, baseline};
    }
    FAR_TRY(bench_compare(leader->bench, methods, baselines.count + 1, 0, row));
    return poster_describe(poster, row);
}

static far_status with_poster(struct leader *leader, struct bench_row *row,
                              far_status (*measure)(struct poster *poster, struct bench_row *row))
{
    struct poster *poster;
    FAR_TRY(poster_create(leader, &poster));
    far_status status = measure(poster, row);
    poster_destroy(poster);
    return status;
}

far_status measure_bandwidth(struct leader *leader, const struct transfer_case *self,
                             struct bench_row *row)
{
    row->unit = BENCH_GB_PER_SECOND;
    FAR_TRY(with_poster(leader, row, compare));
    row->target = self->standard ? bandwidth_target(leader, row->path) : 0;
    return FAR_OK;
}

far_status measure_latency(struct leader *leader, const struct transfer_case *self,
                           struct bench_row *row)
{
    row->unit = BENCH_MICROSECONDS;
    FAR_TRY(with_poster(leader, row, compare));
    if (self->standard && strcmp(row->baseline, "process_vm_readv") == 0)
        row->target = LATENCY_TARGET;
    return FAR_OK;
}

static far_status time_caller(struct poster *poster, struct bench_row *row)
{
    const struct bench *bench = poster->mover.leader->bench;
    size_t rounds = bench_rounds(bench);
    row->verified = true;
    for (size_t i = 0; i <= rounds; i++) {
        struct bench_round round = {.warm_up = i == 0, .last = i == rounds};
        bench_progress(bench, row->name, i, rounds);
        FAR_TRY(poster_run(poster, &round));
        row->verified = row->verified && !round.wrong;
    }
    struct bench_samples *totals = &poster->phases[PHASE_TOTAL];
    row->value = bench_percentile(poster->callers.values, poster->callers.count, 50);
    row->baseline_value = bench_percentile(totals->values, totals->count, 50);
    double percent = 100 * row->value / row->baseline_value;
    bench_add_number(row, "percent", percent);
    bench_add_note(row, "%.2f%% of the transfer's time", percent);
    return poster_describe(poster, row);
}

far_status measure_caller(struct leader *leader, const struct transfer_case *self,
                          struct bench_row *row)
{
    row->unit = BENCH_MICROSECONDS;
    row->target = self->standard ? 100 / CALLER_MAX_PERCENT : 0;
    (void)snprintf(row->baseline, sizeof row->baseline, "the whole transfer");
    return with_poster(leader, row, time_caller);
}

/* ---- The footprint of a list --------------------------------------------------------------- */

enum { LIST_BLOCKS = 8000000, LIST_BLOCK_SIZE = 32, LIST_STRIDE = 64 };

/* Checks that the list still finds its blocks, by copying the last block to the first. */
static far_status copy_through(far_list *list, char *memory, bool *right)
{
    const uint32_t first = 0;
    const uint32_t last = LIST_BLOCKS - 1;
    bench_pattern_fill(memory + (size_t)last * LIST_STRIDE, LIST_BLOCK_SIZE, last, 0);
    far_transfer *transfer;
    FAR_TRY(far_transfer_make(FAR_READ, list, &first, list, &last, 1, NULL, &transfer));
    far_status status = far_transfer_post(transfer);
    if (status == FAR_OK)
        status = far_transfer_wait(transfer, FAR_FOREVER);
    (void)far_transfer_release(transfer);
    *right = bench_pattern_check(memory, LIST_BLOCK_SIZE, last, 0) == LIST_BLOCK_SIZE;
    return status;
}

static far_status measure_list(far_agent *agent, const struct pool *pool, struct bench_row *row)
{
    far_region *region;
    FAR_TRY(far_region_register(agent, pool->memory, pool->size, NULL, &region));
    far_block *blocks = calloc(LIST_BLOCKS, sizeof *blocks);
    if (!blocks)
        return FAR_FAIL_MEMORY("the blocks");
    for (size_t i = 0; i < LIST_BLOCKS; i++) {
        blocks[i].address = (uintptr_t)pool->memory + i * LIST_STRIDE;
        blocks[i].length = LIST_BLOCK_SIZE;
    }
    far_list *list;
    far_status status = far_list_create(agent, NULL, FAR_KIND_HOST, blocks, LIST_BLOCKS, &list);
    free(blocks);
    FAR_TRY(status);

    far_list_info info = FAR_INIT(info);
    status = far_list_describe(list, &info);
    if (status == FAR_OK)
        status = copy_through(list, pool->memory, &row->verified);
    (void)far_list_release(list);
    row->verified = row->verified && info.blocks == LIST_BLOCKS;
    row->value = (double)info.footprint;
    row->baseline_value = (double)(LIST_BLOCKS * sizeof *blocks);
    bench_add_number(row, "runs", (double)info.runs);
    return status;
}

far_status measure_footprint(struct leader *leader, const struct transfer_case *self,
                             struct bench_row *row)
{
    row->unit = BENCH_BYTES;
    (void)snprintf(row->baseline, sizeof row->baseline, "an array of far_block");

    /* This case has its own agent, since --paths may leave the leader's agent with no path for a
     * copy within one process. */
    far_agent_options options = leader->side.options;
    options.paths = "mapped,cma,ring";
    far_agent *agent;
    FAR_TRY(far_agent_create("bench-list", &options, &agent));
    struct pool pool = {0};
    far_status status = pool_create(&pool, POOL_HOST, (size_t)LIST_BLOCKS * LIST_STRIDE);
    if (status == FAR_OK)
        status = measure_list(agent, &pool, row);
    (void)far_agent_destroy(agent);
    pool_destroy(&pool);
    row->target = self->standard ? row->baseline_value / (double)FOOTPRINT_MAX_BYTES : 0;
    return status;
}

/* ---- Idle agents --------------------------------------------------------------------------- */

enum { IDLE_ROUND_TIMES = 50 };

static void sleep_for(uint64_t duration)
{
    struct timespec until = far_timespec(far_now() + duration);
    while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL) != 0)
        continue;
}

static double percent_busy(uint64_t cpu, uint64_t time)
{
    return 100 * (double)cpu / (double)time;
}

static far_status time_idle(struct poster *poster, struct bench_row *row)
{
    struct leader *leader = poster->mover.leader;
    uint64_t round_time = leader->bench->round_time;
    struct bench_round traffic = {.warm_up = true};
    FAR_TRY(poster_run(poster, &traffic));
    row->verified = !traffic.wrong;

    struct bench_round polling = {0};
    bench_start(&polling);
    for (uint64_t until = far_now() + round_time; far_now() < until;)
        far_relax();
    bench_stop(&polling);
    row->baseline_value = percent_busy(polling.cpu, polling.time);

    struct bench_round idle = {0};
    uint64_t before;
    uint64_t after;
    FAR_TRY(leader_peer_cpu_time(leader, &before));
    bench_start(&idle);
    sleep_for(far_min(IDLE_ROUND_TIMES * round_time, 30 * FAR_SECOND));
    bench_stop(&idle);
    FAR_TRY(leader_peer_cpu_time(leader, &after));
    row->value = percent_busy(far_max(idle.cpu, after - before), idle.time);
    return FAR_OK;
}

far_status measure_idle(struct leader *leader, const struct transfer_case *self,
                        struct bench_row *row)
{
    row->unit = BENCH_PERCENT;
    (void)snprintf(row->baseline, sizeof row->baseline, "a thread that polls");
    FAR_TRY(with_poster(leader, row, time_idle));
    row->target = self->standard ? row->baseline_value / IDLE_MAX_PERCENT : 0;
    return FAR_OK;
}
