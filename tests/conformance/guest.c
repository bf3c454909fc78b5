/* A good guest: it survives a fork, leaks nothing, and sleeps when it has no work. */
#include "conformance/promise.h"

#include "gpu/device.h"
#include "harness/census.h"

#include <unistd.h>

static void check_handles_are_dead(const pair *two, const job *moving)
{
    far_region *region;
    char byte;
    check_status(far_transfer_test(moving->transfer), FAR_ERR_FORKED);
    check_status(far_transfer_cancel(moving->transfer), FAR_ERR_FORKED);
    check_status(far_transfer_release(moving->transfer), FAR_ERR_FORKED);
    check_status(far_region_register(two->initiator->agent, &byte, 1, NULL, &region),
                 FAR_ERR_FORKED);
    check_status(far_region_deregister(two->local->region), FAR_ERR_FORKED);
    check_status(far_notify(two->initiator->agent, two->peer, "x", 1), FAR_ERR_FORKED);
    check_status(far_agent_destroy(two->initiator->agent), FAR_ERR_FORKED);
}

static void fork_during_traffic_leaves_the_parent_intact(void)
{
    pair *two = pair_open((pair_shape){.bytes = BULK});
    plan *moves = pair_bulk_plan(two);
    job *moving = job_create(moves, NULL);
    for (unsigned round = test_rounds(4); round > 0; round--) {
        buffer_fill(plan_source(moves));
        check_ok(job_post(moving));
        pid_t child = test_fork();
        if (child == 0) {
            check_handles_are_dead(two, moving);
            _exit(0);
        }
        test_join(child);
        check_ok(job_wait(moving, PATIENCE));
        plan_apply(moves);
        buffer_check(plan_destination(moves));
    }
}

static far_status leave_a_child(void *unused)
{
    (void)unused;
    if (test_fork() == 0) {
        close(STDOUT_FILENO); /* or whoever reads the test's output waits for this child */
        close(STDERR_FILENO);
        test_sleep(2 * FAR_SECOND);
        _exit(0);
    }
    return FAR_OK;
}

static void a_forked_child_does_not_hide_the_owners_death(void)
{
    pair *two = pair_open((pair_shape){0});
    pair_prove(two);
    check_ok(process_call(two->owner->home, leave_a_child, NULL, 0));
    pair_prove(two);
    process_kill(two->owner->home);
    job *moving = job_start(pair_bulk_plan(two), &(far_transfer_options){.notification = ""});
    check(job_wait(moving, FAR_SECOND) != FAR_PENDING);
    check(pair_await(moving, FAR_ERR_PEER_LOST, FAR_OK).status != FAR_OK);
}

struct holdings {
    unsigned descriptors;
    unsigned mappings;
    unsigned threads;
};

static struct holdings holdings_of(const process *home)
{
    pid_t id = process_id(home);
    return (struct holdings){census_descriptors(id), census_mappings(id), census_threads(id)};
}

/* Some of it goes only once the other side has noticed. On a real GPU one more mapping of pinned
 * memory may come late, and stay. A leak would add one in every round. */
static void check_holds_no_more(const process *home, struct holdings before)
{
    bool has_gpu =
        this_setup()->local->kind == FAR_KIND_GPU || this_setup()->remote->kind == FAR_KIND_GPU;
    before.mappings += has_gpu && !gpu_is_standin();
    for (uint64_t until = far_now() + PATIENCE;; test_sleep(FAR_MILLISECOND)) {
        struct holdings now = holdings_of(home);
        if (now.descriptors <= before.descriptors && now.mappings <= before.mappings &&
            now.threads <= before.threads)
            return;
        check_that(far_now() < until, "descriptors %u to %u, mappings %u to %u, threads %u to %u",
                   before.descriptors, now.descriptors, before.mappings, now.mappings,
                   before.threads, now.threads);
    }
}

static void exercise(pair *two)
{
    for (far_operation operation = FAR_READ; operation <= FAR_WRITE; operation++) {
        plan *moves = plan_create(operation, two->local, two->peer, two->remote, 4096);
        plan_scatter(moves, 256, 64 * FAR_KIB);
        check_ok(plan_run(moves, &(far_transfer_options){.notification = ""}).status);
        moves = plan_create(operation, two->local, two->peer, two->remote, 256);
        plan_scatter(moves, 2 * FAR_KIB, 4 * FAR_KIB); /* a GPU packs these in a buffer */
        check_ok(plan_run(moves, NULL).status);
    }
}

static void live_once(process *home)
{
    const setup *chosen = this_setup();
    pair two = {.initiator = pair_node(true, "initiator", NULL)};
    two.owner = chosen->placement == SAME_AGENT ? two.initiator
                                                : node_start(home, "owner", chosen->options);
    two.local = buffer_create(two.initiator, chosen->local, FAR_MIB);
    two.remote = buffer_create(two.owner, chosen->remote, FAR_MIB);
    buffer_open(two.local, 0);
    buffer_open(two.remote, 0);
    pair_meet(&two);
    exercise(&two);
    if (two.owner != two.initiator)
        node_destroy(two.owner);
    node_destroy(two.initiator);
    buffer_free(two.local);
    buffer_free(two.remote);
}

/* The first life is not counted: a driver or a sanitizer keeps what it starts. */
static void a_destroyed_agent_leaves_nothing_behind(void)
{
    node *first = pair_node(false, "first", NULL);
    node_destroy(first);
    live_once(first->home);
    struct holdings here = holdings_of(NULL);
    struct holdings there = holdings_of(first->home);
    for (int life = 0; life < 3; life++)
        live_once(first->home);
    check_holds_no_more(NULL, here);
    check_holds_no_more(first->home, there);
}

/* Threads that start on demand may stay, so these two cases leave them out. */
static struct holdings holdings_but_threads(const process *home)
{
    struct holdings held = holdings_of(home);
    held.threads = UINT32_MAX;
    return held;
}

static void adding_and_removing_a_peer_leaks_nothing(void)
{
    pair *two = pair_open((pair_shape){0});
    struct holdings here = {0};
    struct holdings there = {0};
    for (int round = 0; round < 10; round++) {
        exercise(two);
        check_ok(far_peer_remove(two->peer));
        check_soon(node_describe(two->owner).sessions == 0);
        if (round == 0) {
            here = holdings_but_threads(NULL);
            there = holdings_but_threads(two->owner->home);
        }
        two->peer = NULL;
        if (round < 9)
            pair_meet(two);
    }
    check_holds_no_more(NULL, here);
    check_holds_no_more(two->owner->home, there);
}

/* Its peer handle is never removed: the death alone must free its mappings and sockets. */
static void a_dead_owner_is_let_go(void)
{
    pair *two = pair_open((pair_shape){0});
    struct holdings here = {0};
    for (int life = 0; life < 3; life++) {
        exercise(two);
        process_kill(two->owner->home);
        if (life == 0)
            check_ok(far_peer_remove(two->peer));
        two->owner = pair_node(false, "owner", NULL);
        two->remote = buffer_create(two->owner, this_setup()->remote, FAR_MIB);
        buffer_open(two->remote, 0);
        if (life == 0)
            here = holdings_but_threads(NULL);
        here.descriptors += life > 0; /* the harness has one of each for every process */
        here.mappings += life > 0;
        check_holds_no_more(NULL, here);
        pair_meet(two);
    }
}

/* A busy machine can only lower these figures. */
static void idle_agents_sleep(void)
{
    const uint64_t span = 300 * FAR_MILLISECOND;
    pair *two = pair_open((pair_shape){0});
    exercise(two);
    pid_t id = process_id(two->owner->home);
    for (uint64_t until = far_now() + PATIENCE;;) {
        uint64_t driver_there = census_driver_time(id);
        uint64_t driver_here = census_driver_time(getpid());
        uint64_t there = census_cpu_time(id);
        uint64_t here = census_cpu_time(getpid());
        test_sleep(span);
        here = census_cpu_time(getpid()) - here;
        there = census_cpu_time(id) - there;
        here -= far_min(here, census_driver_time(getpid()) - driver_here);
        there -= far_min(there, census_driver_time(id) - driver_there);
        uint64_t allowed = TEST_TSAN ? span / 100 : span / 1000; /* its own thread wakes often */
        if (here < allowed && there < allowed)
            return;
        check_that(far_now() < until, "idle for %" PRIu64 " ns, they used %" PRIu64 " and %" PRIu64,
                   span, here, there);
    }
}

const promise guest_promises[] = {
    PROMISE(fork_during_traffic_leaves_the_parent_intact, EACH_WAY),
    PROMISE(a_forked_child_does_not_hide_the_owners_death, TWO_PROCESSES),
    PROMISE(a_destroyed_agent_leaves_nothing_behind, ANY_SETUP),
    PROMISE(adding_and_removing_a_peer_leaks_nothing, TWO_AGENTS),
    PROMISE(a_dead_owner_is_let_go, TWO_PROCESSES),
    PROMISE(idle_agents_sleep, ANY_SETUP),
    {0},
};
