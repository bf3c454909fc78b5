#include "transfer/leader.h"

#include "harness/gpu.h"
#include "harness/net.h"
#include "transfer/meeting.h"

#include <farcopy/backend/parse.h>

#include <endian.h>
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

static far_status fork_follower(struct side *side)
{
    int ends[2];
    FAR_TRY(plain_rings_create(&side->link.rings));
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
        return far_fail_errno(errno, "cannot make a pair of sockets");
    pid_t parent = getpid();
    pid_t child = fork();
    int error = errno;
    side->link.control = ends[child == 0];
    net_close(&ends[child != 0]);
    if (child < 0)
        return far_fail_errno(error, "cannot start the second process");
    if (child == 0) {
        side->leads = false;
        side->link.other = parent;
        /* The leader reports the cause of a failure. */
        exit(follower_run(side) == FAR_OK ? EXIT_SUCCESS : EXIT_FAILURE);
    }
    side->link.other = child;
    return net_set_timeouts(side->link.control);
}

far_status leader_start(struct leader *leader, struct bench *bench, const char *address)
{
    *leader = (struct leader){
        .bench = bench,
        .side = {.leads = true, .options = bench->options, .link.control = -1},
        .random = bench->seed,
    };
    return address ? meeting_join(address, &leader->side.link) : fork_follower(&leader->side);
}

static void release_lists(struct leader *leader)
{
    if (leader->local)
        (void)far_list_release(leader->local);
    if (leader->remote)
        (void)far_list_release(leader->remote);
    leader->local = leader->remote = NULL;
}

static void clear(struct leader *leader)
{
    release_lists(leader);
    side_clear(&leader->side);
    pool_destroy(&leader->mirror.pool);
    leader->peer = NULL;
}

far_status leader_stop(struct leader *leader, far_status status)
{
    clear(leader);
    if (status == FAR_OK)
        status = leader_call(leader, COMMAND_QUIT, 0, NULL);
    side_close(&leader->side);

    pid_t child = leader->side.link.other;
    if (!child)
        return status;
    if (status == FAR_ERR_TIMEOUT || status == FAR_ERR_UNKNOWN_OUTCOME)
        (void)kill(child, SIGKILL); /* a stopped child would never see the hang-up */
    int ending = 0;
    if ((waitpid(child, &ending, 0) < 0 && errno != ECHILD) || (status == FAR_OK && ending != 0))
        return FAR_FAIL(FAR_ERR_PEER_LOST, "the second process did not end cleanly");
    return status;
}

far_status leader_call(struct leader *leader, enum opcode opcode, uint64_t argument,
                       struct reply *reply)
{
    FAR_TRY(
        control_send_command(&leader->side, &(struct command){opcode, .arguments = {argument}}));
    FAR_TRY(control_receive_reply(&leader->side, reply));
    if (reply) {
        free(reply->blob);
        reply->blob = NULL;
    }
    return FAR_OK;
}

far_status leader_peer_cpu_time(struct leader *leader, uint64_t *time)
{
    struct reply reply = {0};
    if (leader->peer)
        FAR_TRY(leader_call(leader, COMMAND_CPU_TIME, 0, &reply));
    *time = reply.values[0];
    return FAR_OK;
}

far_status leader_prepare_mirror(struct leader *leader)
{
    const struct plan *plan = &leader->side.plan;
    if (plan_uses_gpu(plan))
        FAR_TRY(gpu_use((unsigned)plan->setup.remote_gpu));
    FAR_TRY(keyed_pool_prepare(&leader->mirror, memory_kinds[plan->setup.memory].remote, plan,
                               side_receives(&leader->side)));
    return plan_uses_gpu(plan) ? gpu_use((unsigned)plan->setup.local_gpu) : FAR_OK;
}

static far_status prepare_alone(struct leader *leader, const struct plan *plan)
{
    struct side *side = &leader->side;
    struct pool *mirror = &leader->mirror.pool;
    bool fresh = !mirror->memory;
    FAR_TRY(side_prepare(side, plan));
    FAR_TRY(leader_prepare_mirror(leader));
    side->other_address = (uintptr_t)mirror->memory;
    far_region *region;
    return fresh ? far_region_register(side->agent, mirror->memory, mirror->size, NULL, &region)
                 : FAR_OK;
}

static far_status prepare_both(struct leader *leader, const struct plan *plan)
{
    struct side *side = &leader->side;
    struct reply reply;
    FAR_TRY(control_send_command(side, &(struct command){COMMAND_PREPARE, .plan = *plan}));
    FAR_TRY(side_prepare(side, plan));
    FAR_TRY(control_receive_reply(side, &reply));
    side->other_address = reply.values[0];
    far_status status = far_peer_add(side->agent, reply.blob, reply.blob_length, &leader->peer);
    free(reply.blob);
    FAR_TRY(status);

    FAR_TRY(leader_call(leader, COMMAND_PROBE, (uintptr_t)side->own.pool.memory, &reply));
    leader->destination_reads =
        side_receives(side) ? plain_can_read(&side->link, side->other_address) : reply.values[0];
    return FAR_OK;
}

far_status leader_prepare(struct leader *leader, const struct plan *wanted)
{
    struct side *side = &leader->side;
    struct plan plan = *wanted;
    release_lists(leader);
    if (!side_fits(side, &plan))
        clear(leader);

    /* The pattern changes whenever the pools swap roles, so that no old byte passes for a new
     * one. */
    bool same_source = side->agent && side->plan.operation == plan.operation;
    plan.key = same_source ? side->plan.key : bench_random(&leader->random);
    plan.seed = bench_random(&leader->random);
    leader->warm = leader->warm && same_source;
    FAR_TRY(memory_kinds[plan.setup.memory].self ? prepare_alone(leader, &plan)
                                                 : prepare_both(leader, &plan));

    far_run run = {.address = (uintptr_t)side->own.pool.memory,
                   .length = plan.block_size,
                   .stride = plan.block_size,
                   .count = plan.slots};
    FAR_TRY(far_list_create_runs(side->agent, NULL, FAR_KIND_MEMORY, &run, 1, &leader->local));
    run.address = side->other_address;
    return far_list_create_runs(side->agent, leader->peer, FAR_KIND_MEMORY, &run, 1,
                                &leader->remote);
}

static far_status connect_socket(struct leader *leader, int *socket)
{
    struct reply reply;
    char address[32];
    FAR_TRY(leader_call(leader, COMMAND_LISTEN, 0, &reply));
    (void)snprintf(address, sizeof address, "127.0.0.1:%" PRIu64, reply.values[0]);
    return net_connect(address, socket);
}

far_status leader_open_sockets(struct leader *leader, size_t count)
{
    struct plain_link *link = &leader->side.link;
    while (link->socket_count < count) {
        int *socket = &link->sockets[link->socket_count];
        FAR_TRY(connect_socket(leader, socket));
        link->socket_count++;
        uint64_t token = bench_random(&leader->random);
        FAR_TRY(net_write(*socket, &(uint64_t){htole64(token)}, sizeof token));
        FAR_TRY(leader_call(leader, COMMAND_ACCEPT, token, NULL));
    }
    return FAR_OK;
}

const far_agent_options *leader_options(const struct leader *leader)
{
    far_agent_info info = FAR_INIT(info);
    return far_agent_describe(leader->side.agent, &info) == FAR_OK ? info.options
                                                                   : &leader->side.options;
}

bool paths_allow(const char *paths, const char *path)
{
    const char *item;
    size_t length;
    if (!paths)
        return true;
    while (far_parse_item(&paths, &item, &length))
        if (length == strlen(path) && memcmp(item, path, length) == 0)
            return true;
    return false;
}

/* ---- Iterations ---------------------------------------------------------------------------- */

static far_status draw_indices(struct leader *leader)
{
    if (leader->peer)
        FAR_TRY(control_send_command(&leader->side, &(struct command){.opcode = COMMAND_DRAW}));
    side_draw(&leader->side);
    return leader->peer ? control_receive_reply(&leader->side, NULL) : FAR_OK;
}

far_status mover_record_check(struct mover *mover, far_status checked, struct bench_round *round)
{
    if (checked != FAR_ERR_MISMATCH)
        return checked;
    if (!mover->mismatch_reported)
        bench_remark("%s: %s", mover->name, far_last_error());
    mover->mismatch_reported = true;
    round->wrong = true;
    return FAR_OK;
}

static far_status check(struct mover *mover, uint64_t flags, struct bench_round *round)
{
    struct leader *leader = mover->leader;
    far_status checked;
    flags |= mover->check_flags;
    if (side_receives(&leader->side))
        checked = side_check(&leader->side, NULL, flags);
    else if (mover->uses_mirror)
        checked = side_check(&leader->side, &leader->mirror.pool, flags);
    else
        checked = leader_call(leader, COMMAND_CHECK, flags, NULL);
    return mover_record_check(mover, checked, round);
}

/* Checking takes longer than moving, and hundreds of times longer than moving on a GPU. So every
 * iteration is checked only for farcopy in host memory. Otherwise the check is of the last
 * iteration in a warm-up round or in the last round. */
static bool should_check(const struct mover *mover, const struct bench_round *round)
{
    return (mover->is_farcopy && !plan_uses_gpu(&mover->leader->side.plan)) ||
           ((round->warm_up || round->last) && round->time >= mover->leader->bench->round_time);
}

far_status mover_run(void *context, struct bench_round *round)
{
    struct mover *mover = context;
    struct leader *leader = mover->leader;
    const struct plan *plan = &leader->side.plan;
    uint64_t flags = plan_uses_gpu(plan) ? CHECK_LAST_BATCH : 0;
    do {
        bool first = round->time == 0;
        if (plan->request != REQUEST_REPOST || first)
            FAR_TRY(draw_indices(leader));
        if (plan->request == REQUEST_REPOST && first) {
            /* Post once and wipe the blocks, or the first post alone would leave the right
             * bytes. */
            FAR_TRY(mover->move(mover, &(struct bench_round){.warm_up = true}));
            FAR_TRY(check(mover, CHECK_WIPE, round));
        }
        FAR_TRY(mover->move(mover, round));
        round->bytes += plan->batches * plan_batch_bytes(plan);
        round->operations += plan->batches * plan->in_flight;
        if (should_check(mover, round))
            FAR_TRY(check(mover, flags, round));
    } while (round->time < leader->bench->round_time);
    return FAR_OK;
}
