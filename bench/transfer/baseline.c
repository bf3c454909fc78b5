#include "transfer/baseline.h"

#include "harness/gpu.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char *const method_names[PLAIN_METHODS] = {
    [PLAIN_MEMCPY] = "memcpy",
    [PLAIN_STREAM] = "streaming stores",
    [PLAIN_VM_READ] = "process_vm_readv",
    [PLAIN_RING] = "shared ring",
    [PLAIN_RING_STREAM] = "shared ring, streaming",
    [PLAIN_SOCKET] = "scatter/gather socket",
    [PLAIN_SOCKET_RENO] = "scatter/gather socket, Reno",
};

static struct pool *local_source(struct leader *leader)
{
    return side_receives(&leader->side) ? &leader->mirror.pool : &leader->side.own.pool;
}

static struct pool *local_destination(struct leader *leader)
{
    return side_receives(&leader->side) ? &leader->side.own.pool : &leader->mirror.pool;
}

static far_status run_own_part(const struct baseline *baseline, struct bench_round *round)
{
    struct leader *leader = baseline->mover.leader;
    struct plain_job job;
    FAR_TRY(side_plain_job(&leader->side, baseline->method, baseline->threads, &job));
    if (baseline->mover.uses_mirror) {
        job.source = local_source(leader)->memory;
        job.destination = local_destination(leader)->memory;
    }
    return plain_run(&job, round);
}

static far_status move_plainly(struct mover *mover, struct bench_round *round)
{
    const struct baseline *baseline = FAR_CONTAINER(mover, struct baseline, mover);
    const struct side *side = &mover->leader->side;
    bool receives = side_receives(side);
    bool pulls = baseline->method == PLAIN_VM_READ;
    if (mover->uses_mirror || (pulls && receives))
        return run_own_part(baseline, round);

    struct command command = {COMMAND_PLAIN, .arguments = {baseline->method, baseline->threads}};
    struct bench_round own = {0};
    struct reply reply;
    FAR_TRY(control_send_command(side, &command));
    if (!pulls)
        FAR_TRY(run_own_part(baseline, &own));
    FAR_TRY(control_receive_reply(side, &reply));
    free(reply.blob);
    /* The time is taken from the side that learns that the last byte has arrived. */
    round->time += receives || baseline->method >= PLAIN_SOCKET ? own.time : reply.values[0];
    round->cpu += own.cpu;
    round->peer_cpu += reply.values[1];
    return FAR_OK;
}

static far_status run_plainly(void *context, struct bench_round *round)
{
    return mover_run(&((struct baseline *)context)->mover, round);
}

/* Measures the GPU's upper bound: as many bytes as a batch has, in one contiguous copy. */
static far_status run_contiguously(void *context, struct bench_round *round)
{
    struct mover *mover = &((struct baseline *)context)->mover;
    struct leader *leader = mover->leader;
    const struct plan *plan = &leader->side.plan;
    struct pool *destination = local_destination(leader);
    uint64_t size = plan_batch_bytes(plan);
    uint64_t places = far_min(destination->size / size, UINT32_MAX);
    uint32_t from = 0;
    uint32_t to = 0;
    do {
        bench_start(round);
        for (uint64_t batch = 0; batch < plan->batches; batch++) {
            from = (uint32_t)(bench_random(&leader->random) % places);
            to = (uint32_t)(bench_random(&leader->random) % places);
            FAR_TRY(gpu_copy(destination->memory + to * size,
                             local_source(leader)->memory + from * size, size));
            FAR_TRY(gpu_finish());
        }
        bench_stop(round);
        round->bytes += plan->batches * size;
        round->operations += plan->batches * plan->in_flight;
    } while (round->time < leader->bench->round_time);
    if (!round->last)
        return FAR_OK;
    struct moves moves = {&from, &to, 1, size};
    return mover_record_check(mover, pool_check(destination, &moves, plan->key, false), round);
}

static void add(struct leader *leader, struct baselines *baselines, enum plain_method method,
                size_t threads)
{
    struct baseline *baseline = &baselines->all[baselines->count++];
    *baseline = (struct baseline){
        .mover = {leader, baseline->name, move_plainly, .uses_mirror = method < PLAIN_VM_READ,
                  .check_flags = method >= PLAIN_SOCKET ? CHECK_SOCKET : 0},
        .run = run_plainly,
        .method = method,
        .threads = threads,
    };
    (void)snprintf(baseline->name, sizeof baseline->name, "%s x%zu", method_names[method], threads);
    if (threads == 1)
        baseline->name[strlen(method_names[method])] = '\0';
}

/* Adds the method twice: on one thread, which is best for little work, and on `threads`. */
static void add_both(struct leader *leader, struct baselines *baselines, enum plain_method method,
                     size_t threads)
{
    bool streams = method == PLAIN_STREAM || method == PLAIN_RING_STREAM;
    if (streams && !plain_can_stream(leader->side.plan.block_size))
        return;
    add(leader, baselines, method, 1);
    if (threads > 1)
        add(leader, baselines, method, threads);
}

/* Rings and sockets take a thread at each end, and on one host both ends share its processors. */
static size_t channels_for(const struct leader *leader, size_t threads)
{
    size_t room = leader->side.link.other ? bench_processors() / 2 : bench_processors();
    return far_max(far_min(far_min(threads, room), PLAIN_MAX_CHANNELS), 1);
}

static void add_same_host(struct leader *leader, struct baselines *baselines, size_t threads,
                          bool bare)
{
    const char *paths = leader_options(leader)->paths;
    bool only_ring = paths_allow(paths, "ring") && !paths_allow(paths, "cma");
    bool only_cma = paths_allow(paths, "cma") && !paths_allow(paths, "ring");
    if (leader->destination_reads && !only_ring)
        add_both(leader, baselines, PLAIN_VM_READ, threads);
    if (baselines->count > 0 && (bare || only_cma))
        return;
    add_both(leader, baselines, PLAIN_RING, channels_for(leader, threads));
    add_both(leader, baselines, PLAIN_RING_STREAM, channels_for(leader, threads));
}

far_status baselines_choose(struct leader *leader, const char *path, bool bare,
                            struct baselines *baselines)
{
    size_t threads = bare ? 1 : leader_options(leader)->threads;
    bool networked = paths_allow(NETWORK_PATHS, path);
    baselines->count = 0;

    if (plan_uses_gpu(&leader->side.plan) && !(networked && leader->peer)) {
        struct baseline *baseline = &baselines->all[baselines->count++];
        *baseline = (struct baseline){.mover = {leader, .name = "contiguous copy"},
                                      .run = run_contiguously};
        return leader_prepare_mirror(leader);
    }
    if (strcmp(path, "mapped") == 0) {
        add_both(leader, baselines, PLAIN_MEMCPY, threads);
        add_both(leader, baselines, PLAIN_STREAM, threads);
        return leader_prepare_mirror(leader);
    }
    if (networked || !leader->side.link.other) {
        add_both(leader, baselines, PLAIN_SOCKET, channels_for(leader, threads));
        if (leader->side.link.other)
            add_both(leader, baselines, PLAIN_SOCKET_RENO, channels_for(leader, threads));
        return leader_open_sockets(leader, channels_for(leader, threads));
    }
    add_same_host(leader, baselines, threads, bare);
    return FAR_OK;
}
