#include "transfer/poster.h"

#include "transfer/rails.h"

#include <farcopy/backend/clock.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Five readings of the clock would add a tenth to a tiny transfer, so when there are many transfers
 * only some are timed. The interval is odd, so that it does not fall in step with anything that the
 * library does in batches. */
enum { STAMP_ALL_UP_TO = 256, STAMP_INTERVAL = 17 };

/* From this size on, asking a transfer for its path takes a negligible share of its time. */
#define ASK_PATH_FROM_BYTES (4 * FAR_MIB)

struct running_transfer {
    far_transfer *transfer;
    uint64_t began; /* 0 if this transfer is not timed */
    uint64_t made;
    uint64_t posted;
};

static const struct {
    const char *name;
    const char *median_key;
    const char *p99_key;
} phase_names[PHASES] = {
    [PHASE_MAKE] = {"make", "make_median_us", "make_p99_us"},
    [PHASE_POST] = {"post", "post_median_us", "post_p99_us"},
    [PHASE_RELEASE] = {"release", "release_median_us", "release_p99_us"},
    [PHASE_TOTAL] = {"total", "total_median_us", "total_p99_us"},
};

static far_status wait_for_transfer(far_transfer *transfer)
{
    far_status status = far_transfer_wait(transfer, FAR_FOREVER);
    if (status == FAR_OK)
        return FAR_OK;
    far_transfer_info info = FAR_INIT(info);
    FAR_TRY(far_transfer_describe(transfer, &info));
    return FAR_FAIL(status, "a transfer failed (%s): %s", far_status_name(status), info.message);
}

static const uint32_t *local_indices(const struct side *side)
{
    return side_receives(side) ? side->destinations.indices : side->sources.indices;
}

static const uint32_t *remote_indices(const struct side *side)
{
    return side_receives(side) ? side->sources.indices : side->destinations.indices;
}

static void fill_block_arrays(struct poster *poster)
{
    const struct side *side = &poster->mover.leader->side;
    uint64_t size = side->plan.block_size;
    for (size_t i = 0; i < plan_iteration_blocks(&side->plan); i++) {
        uint64_t local = (uintptr_t)side->own.pool.memory + local_indices(side)[i] * size;
        uint64_t remote = side->other_address + remote_indices(side)[i] * size;
        poster->local_blocks[i] = (far_block){.address = local, .length = size};
        poster->remote_blocks[i] = (far_block){.address = remote, .length = size};
    }
}

/* Makes a transfer of the iteration's blocks from `first` on. */
static far_status make(struct poster *poster, size_t first, far_transfer **transfer)
{
    const struct leader *leader = poster->mover.leader;
    const struct side *side = &leader->side;
    far_operation operation = (far_operation)side->plan.operation;
    if (side->plan.request == REQUEST_CREATE)
        return far_transfer_create(side->agent, operation, poster->local_blocks + first,
                                   leader->peer, poster->remote_blocks + first, side->plan.blocks,
                                   NULL, transfer);
    return far_transfer_make(operation, leader->local, local_indices(side) + first, leader->remote,
                             remote_indices(side) + first, side->plan.blocks, NULL, transfer);
}

static far_status start_transfer(struct poster *poster, struct running_transfer *running,
                                 size_t first, bool stamped)
{
    running->began = running->made = stamped ? far_now() : 0;
    if (!running->transfer) {
        FAR_TRY(make(poster, first, &running->transfer));
        if (stamped)
            running->made = far_now();
    }
    FAR_TRY(far_transfer_post(running->transfer));
    if (stamped)
        running->posted = far_now();
    return FAR_OK;
}

/* Counts the transfers on each path, since farcopy may switch paths within a case. If no timed
 * transfer is counted, the latest path is reported. */
static far_status note_path(struct poster *poster, far_transfer *transfer, bool timed)
{
    far_transfer_info info = FAR_INIT(info);
    FAR_TRY(far_transfer_describe(transfer, &info));
    struct path_use *use = poster->uses;
    struct path_use *last = &poster->uses[FAR_COUNT(poster->uses) - 1];
    while (use < last && use->transfers && strcmp(use->path, info.path) != 0)
        use++;
    (void)snprintf(use->path, sizeof use->path, "%s", info.path);
    (void)snprintf(use->reason, sizeof use->reason, "%s", info.reason);
    use->fallback = info.fallback;
    use->transfers += timed;
    if (use->transfers > poster->uses[0].transfers) {
        struct path_use overtaken = poster->uses[0];
        poster->uses[0] = *use;
        *use = overtaken;
    }
    return FAR_OK;
}

static void add_time(struct bench_samples *samples, uint64_t from, uint64_t until)
{
    bench_samples_add(samples, (double)(until - from) / (double)FAR_MICROSECOND);
}

static far_status finish_transfer(struct poster *poster, struct running_transfer *running,
                                  bool warm_up)
{
    const struct plan *plan = &poster->mover.leader->side.plan;
    FAR_TRY(wait_for_transfer(running->transfer));
    if (warm_up || plan->blocks * plan->block_size >= ASK_PATH_FROM_BYTES)
        FAR_TRY(note_path(poster, running->transfer, !warm_up));
    uint64_t ended = running->began ? far_now() : 0;
    uint64_t released = ended;
    if (plan->request != REQUEST_REPOST) {
        far_transfer *transfer = running->transfer;
        running->transfer = NULL;
        FAR_TRY(far_transfer_release(transfer));
        released = running->began ? far_now() : 0;
    }
    if (running->began) {
        add_time(&poster->phases[PHASE_MAKE], running->began, running->made);
        add_time(&poster->phases[PHASE_POST], running->made, running->posted);
        add_time(&poster->phases[PHASE_RELEASE], ended, released);
        add_time(&poster->phases[PHASE_TOTAL], running->began, released);
        add_time(&poster->callers, running->began, running->posted);
    }
    return FAR_OK;
}

/* Keeps `in_flight` transfers running: when the oldest completes, the next takes its place. */
static far_status run_transfers(struct poster *poster, bool warm_up)
{
    const struct plan *plan = &poster->mover.leader->side.plan;
    bool stamp_all = plan->batches * plan->in_flight <= STAMP_ALL_UP_TO;
    uint64_t started = 0;
    for (uint64_t batch = 0; batch <= plan->batches; batch++) {
        for (uint64_t i = 0; i < plan->in_flight; i++) {
            if (batch > 0)
                FAR_TRY(finish_transfer(poster, &poster->running[i], warm_up));
            if (batch == plan->batches)
                continue;
            bool stamped = !warm_up && (stamp_all || ++started % STAMP_INTERVAL == 0);
            size_t first = plan_batch_start(plan, batch) + i * plan->blocks;
            FAR_TRY(start_transfer(poster, &poster->running[i], first, stamped));
        }
    }
    return FAR_OK;
}

static far_status move(struct mover *mover, struct bench_round *round)
{
    struct poster *poster = FAR_CONTAINER(mover, struct poster, mover);
    if (poster->local_blocks)
        fill_block_arrays(poster);
    uint64_t before;
    uint64_t after;
    FAR_TRY(leader_peer_cpu_time(mover->leader, &before));
    bench_start(round);
    FAR_TRY(run_transfers(poster, round->warm_up));
    bench_stop(round);
    FAR_TRY(leader_peer_cpu_time(mover->leader, &after));
    round->peer_cpu += after - before;
    return FAR_OK;
}

static void release_running(struct poster *poster)
{
    for (size_t i = 0; poster->running && i < poster->mover.leader->side.plan.in_flight; i++) {
        if (poster->running[i].transfer)
            (void)far_transfer_release(poster->running[i].transfer);
        poster->running[i].transfer = NULL;
    }
}

far_status poster_run(void *context, struct bench_round *round)
{
    struct poster *poster = context;
    release_running(poster); /* each round reposts other blocks */
    return mover_run(&poster->mover, round);
}

/* Where farcopy maps the remote pool, its page faults belong to set-up, as the baseline's do. */
static far_status touch_pools(struct leader *leader)
{
    const struct side *side = &leader->side;
    uint64_t size = side->plan.setup.pool_size;
    far_block local = {.address = (uintptr_t)side->own.pool.memory, .length = size};
    far_block remote = {.address = side->other_address, .length = size};
    far_transfer *transfer;
    FAR_TRY(far_transfer_create(side->agent, (far_operation)side->plan.operation, &local,
                                leader->peer, &remote, 1, NULL, &transfer));
    far_status status = far_transfer_post(transfer);
    if (status == FAR_OK)
        status = wait_for_transfer(transfer);
    (void)far_transfer_release(transfer);
    leader->warm = true;
    return status;
}

static far_status find_path(struct poster *poster)
{
    struct leader *leader = poster->mover.leader;
    if (poster->local_blocks)
        fill_block_arrays(poster);
    FAR_TRY(start_transfer(poster, &poster->running[0], 0, false));
    FAR_TRY(finish_transfer(poster, &poster->running[0], true));
    const char *path = poster->uses[0].path;
    bool maps = strcmp(path, "mapped") == 0 || strcmp(path, "cuda") == 0;
    return maps && !leader->warm ? touch_pools(leader) : FAR_OK;
}

far_status poster_create(struct leader *leader, struct poster **created)
{
    const struct plan *plan = &leader->side.plan;
    struct poster *poster = calloc(1, sizeof *poster);
    if (!poster)
        return FAR_FAIL_MEMORY("the samples");
    poster->mover =
        (struct mover){leader, "farcopy", move, .is_farcopy = true, .uses_mirror = !leader->peer};
    poster->running = calloc(plan->in_flight, sizeof *poster->running);
    bool allocated = poster->running;
    if (plan->request == REQUEST_CREATE) {
        poster->local_blocks = calloc(plan_iteration_blocks(plan), sizeof(far_block));
        poster->remote_blocks = calloc(plan_iteration_blocks(plan), sizeof(far_block));
        allocated = allocated && poster->local_blocks && poster->remote_blocks;
    }
    far_status status = allocated ? find_path(poster)
                                  : far_fail(FAR_ERR_NO_MEMORY, "out of memory for the transfers");
    if (status == FAR_OK)
        *created = poster;
    else
        poster_destroy(poster);
    return status;
}

void poster_destroy(struct poster *poster)
{
    release_running(poster);
    free(poster->running);
    free(poster->local_blocks);
    free(poster->remote_blocks);
    free(poster);
}

static void describe_phases(struct poster *poster, struct bench_row *row)
{
    bool reposts = poster->mover.leader->side.plan.request == REQUEST_REPOST;
    char line[256] = "";
    for (size_t i = 0; i < PHASES; i++) {
        if (reposts && (i == PHASE_MAKE || i == PHASE_RELEASE))
            continue;
        struct bench_samples *samples = &poster->phases[i];
        double median = bench_percentile(samples->values, samples->count, 50);
        double p99 = bench_percentile(samples->values, samples->count, 99);
        bench_add_number(row, phase_names[i].median_key, median);
        bench_add_number(row, phase_names[i].p99_key, p99);
        size_t used = strlen(line);
        int decimals = median < 10 ? 2 : 0;
        (void)snprintf(line + used, sizeof line - used, "  %s %.*f/%.*f", phase_names[i].name,
                       decimals, median, decimals, p99);
    }
    bench_add_number(row, "timed_transfers", (double)poster->phases[PHASE_TOTAL].seen);
    bench_add_note(row, "median/p99 us:%s", line);
}

far_status poster_describe(struct poster *poster, struct bench_row *row)
{
    struct leader *leader = poster->mover.leader;
    const struct plan *plan = &leader->side.plan;
    const struct path_use *uses = poster->uses;
    (void)snprintf(row->path, sizeof row->path, "%s", uses[0].path);
    bench_add_text(row, "reason", uses[0].reason);
    bench_add_text(row, "memory", memory_names[plan->setup.memory]);
    bench_add_text(row, "operation", operation_names[plan->operation - FAR_READ]);
    bench_add_text(row, "request", request_names[plan->request]);
    bench_add_number(row, "block_size", (double)plan->block_size);
    bench_add_number(row, "blocks", (double)plan->blocks);
    bench_add_number(row, "threads", (double)leader_options(leader)->threads);
    bench_add_number(row, "in_flight", (double)plan->in_flight);
    describe_phases(poster, row);
    if (leader->peer && paths_allow(NETWORK_PATHS, uses[0].path))
        rails_describe_gpus(plan, uses[0].path, uses[0].fallback, row);
    if (uses[0].fallback)
        bench_add_note(row, "fallback: %s", uses[0].reason);
    for (size_t i = 1; i < FAR_COUNT(poster->uses) && uses[i].transfers; i++)
        bench_add_note(row, "%" PRIu64 " of the transfers took %s", uses[i].transfers,
                       uses[i].path);
    return leader->peer ? rails_describe(leader->side.agent, leader->peer, row) : FAR_OK;
}
