#include "transfer/leader.h"

#include "gpu.h"
#include "net.h"

#include "base/parse.h"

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
        exit(follow(side, -1) == FAR_OK ? EXIT_SUCCESS : EXIT_FAILURE);
    }
    side->link.other = child;
    return net_limit_waits(side->link.control);
}

far_status leader_start(struct leader *leader, struct bench *bench, const char *address)
{
    *leader = (struct leader){
        .bench = bench,
        .side = {.leads = true, .options = bench->options, .link.control = -1},
        .random = bench->seed,
    };
    return address ? net_connect(address, &leader->side.link.control)
                   : fork_follower(&leader->side);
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
    pool_destroy(&leader->twin.pool);
    leader->peer = NULL;
}

far_status leader_stop(struct leader *leader, far_status status)
{
    clear(leader);
    if (status == FAR_OK)
        status = leader_ask(leader, ORDER_QUIT, 0, NULL);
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

far_status leader_ask(struct leader *leader, enum verb verb, uint64_t argument,
                      struct answer *answer)
{
    FAR_TRY(order_send(&leader->side, &(struct order){verb, .arguments = {argument}}));
    FAR_TRY(answer_receive(&leader->side, answer));
    if (answer) {
        free(answer->blob);
        answer->blob = NULL;
    }
    return FAR_OK;
}

far_status leader_peer_cpu_time(struct leader *leader, uint64_t *time)
{
    struct answer answer = {0};
    if (leader->peer)
        FAR_TRY(leader_ask(leader, ORDER_CPU_TIME, 0, &answer));
    *time = answer.values[0];
    return FAR_OK;
}

far_status leader_prepare_twin(struct leader *leader)
{
    const struct plan *plan = &leader->side.plan;
    if (plan_uses_gpu(plan))
        FAR_TRY(gpu_use((unsigned)plan->setup.remote_gpu));
    FAR_TRY(stock_prepare(&leader->twin, memory_kinds[plan->setup.memory].remote, plan,
                          side_receives(&leader->side)));
    return plan_uses_gpu(plan) ? gpu_use((unsigned)plan->setup.local_gpu) : FAR_OK;
}

static far_status prepare_alone(struct leader *leader, const struct plan *plan)
{
    struct side *side = &leader->side;
    struct pool *twin = &leader->twin.pool;
    bool fresh = !twin->memory;
    FAR_TRY(side_prepare(side, plan));
    FAR_TRY(leader_prepare_twin(leader));
    side->other_address = (uintptr_t)twin->memory;
    far_region *region;
    return fresh ? far_region_register(side->agent, twin->memory, twin->size, NULL, &region)
                 : FAR_OK;
}

static far_status prepare_both(struct leader *leader, const struct plan *plan)
{
    struct side *side = &leader->side;
    struct answer answer;
    FAR_TRY(order_send(side, &(struct order){ORDER_PREPARE, .plan = *plan}));
    FAR_TRY(side_prepare(side, plan));
    FAR_TRY(answer_receive(side, &answer));
    side->other_address = answer.values[0];
    far_status status = far_peer_add(side->agent, answer.blob, answer.blob_length, &leader->peer);
    free(answer.blob);
    FAR_TRY(status);

    FAR_TRY(leader_ask(leader, ORDER_PROBE, (uintptr_t)side->own.pool.memory, &answer));
    leader->destination_reads =
        side_receives(side) ? plain_can_read(&side->link, side->other_address) : answer.values[0];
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
    if (!leader->side.link.other)
        return net_connect_again(leader->side.link.control, socket);
    struct answer answer;
    char address[32];
    FAR_TRY(leader_ask(leader, ORDER_LISTEN, 0, &answer));
    (void)snprintf(address, sizeof address, "127.0.0.1:%" PRIu64, answer.values[0]);
    return net_connect(address, socket);
}

far_status leader_open_sockets(struct leader *leader, size_t count)
{
    struct plain_link *link = &leader->side.link;
    while (link->socket_count < count) {
        int *socket = &link->sockets[link->socket_count];
        FAR_TRY(connect_socket(leader, socket));
        link->socket_count++;
        uint64_t greeting = bench_random(&leader->random);
        FAR_TRY(net_write(*socket, &(uint64_t){htole64(greeting)}, sizeof greeting));
        FAR_TRY(leader_ask(leader, ORDER_ACCEPT, greeting, NULL));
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

static far_status deal(struct leader *leader)
{
    if (leader->peer)
        FAR_TRY(order_send(&leader->side, &(struct order){.verb = ORDER_DEAL}));
    side_deal(&leader->side);
    return leader->peer ? answer_receive(&leader->side, NULL) : FAR_OK;
}

far_status mover_judge(struct mover *mover, far_status checked, struct bench_round *round)
{
    if (checked != FAR_ERR_MISMATCH)
        return checked;
    if (!mover->complained)
        bench_remark("%s: %s", mover->name, far_last_error());
    mover->complained = true;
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
    else if (mover->uses_twin)
        checked = side_check(&leader->side, &leader->twin.pool, flags);
    else
        checked = leader_ask(leader, ORDER_CHECK, flags, NULL);
    return mover_judge(mover, checked, round);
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
    uint64_t flags = plan_uses_gpu(plan) ? CHECK_LAST_GROUP : 0;
    do {
        bool first = round->time == 0;
        if (plan->request != REQUEST_REPOST || first)
            FAR_TRY(deal(leader));
        if (plan->request == REQUEST_REPOST && first) {
            /* Post once and wipe the blocks, or the first post alone would leave the right
             * bytes. */
            FAR_TRY(mover->move(mover, &(struct bench_round){.warm_up = true}));
            FAR_TRY(check(mover, CHECK_WIPE, round));
        }
        FAR_TRY(mover->move(mover, round));
        round->bytes += plan->groups * plan_group_bytes(plan);
        round->operations += plan->groups * plan->in_flight;
        if (should_check(mover, round))
            FAR_TRY(check(mover, flags, round));
    } while (round->time < leader->bench->round_time);
    return FAR_OK;
}
