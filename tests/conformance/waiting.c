/* Nothing waits for ever. Some paths read from a stopped owner, so a transfer that must stall
 * carries a notification, which needs the owner on every path. */
#include "conformance/promise.h"

#define SHORT (100 * FAR_MILLISECOND)

/* What a busy machine may add to a wait; far below the default timeout. */
#define SLACK (5 * FAR_SECOND)

/* Keeps posting, so that the death falls in mid-transfer or between two. */
static void a_killed_owner_is_noticed_within_a_second(void)
{
    pair *two = pair_open((pair_shape){.bytes = BULK});
    plan *moves = pair_bulk_plan(two);
    uint64_t duration = pair_time(moves);
    job *moving = job_start(moves, NULL);
    pair_dawdle(moving, duration / 2);
    process_kill(two->owner->home);
    uint64_t died = far_now();
    while (pair_await(moving, FAR_ERR_PEER_LOST, FAR_OK).status == FAR_OK) {
        check(far_now() - died < FAR_SECOND);
        check_ok(job_post(moving));
    }
    check(far_now() - died < FAR_SECOND);
    if (moves->operation == FAR_READ)
        plan_check_partial(moves, job_results(moving));

    check_ok(job_post(moving));
    check(pair_await(moving, FAR_ERR_PEER_LOST, FAR_OK).status != FAR_OK);
    check_status(far_notify(two->initiator->agent, two->peer, "x", 1), FAR_ERR_PEER_LOST);
    check_ok(far_peer_remove(two->peer));
}

static void a_death_ends_the_wait_for_a_stopped_owner(void)
{
    pair *two = pair_open((pair_shape){0});
    pair_prove(two);
    process_stop(two->owner->home);
    far_transfer_options options = {.notification = "x", .notification_length = 1};
    job *moving = job_start(pair_bulk_plan(two), &options);
    check_status(job_wait(moving, 10 * FAR_MILLISECOND), FAR_PENDING);
    process_kill(two->owner->home);
    check(job_wait(moving, FAR_SECOND) != FAR_PENDING);
    check(pair_await(moving, FAR_ERR_PEER_LOST, FAR_OK).status != FAR_OK);
}

static void an_owner_that_died_before_the_first_transfer_is_lost(void)
{
    pair *two = pair_open((pair_shape){0});
    process_kill(two->owner->home);
    job *moving = job_start(pair_bulk_plan(two), NULL);
    check_status(job_wait(moving, FAR_SECOND), FAR_ERR_PEER_LOST);
    buffer_check(two->local);
}

static void a_killed_initiator_leaves_the_owner_serving(void)
{
    pair *two = pair_open((pair_shape){.bytes = BULK, .reversed = true});
    plan *moves = pair_bulk_plan(two);
    uint64_t duration = pair_time(moves);
    pair_dawdle(job_start(moves, NULL), duration / 2);
    process_kill(two->initiator->home);
    check_soon(node_describe(two->owner).sessions == 0);
    buffer_close(two->remote);
    if (moves->operation == FAR_WRITE)
        plan_check_partial(moves, NULL);

    buffer_open(two->remote, 0);
    two->initiator = pair_node(false, "initiator", NULL);
    two->local = buffer_create(two->initiator, this_setup()->local, BULK);
    buffer_open(two->local, 0);
    pair_meet(two);
    pair_verify(pair_bulk_plan(two));
}

static void outwait(pair *two, far_transfer_options options)
{
    plan *moves = pair_bulk_plan(two);
    options.notification = "x";
    options.notification_length = 1;
    job *moving = job_create(moves, &options);
    process_stop(two->owner->home);
    uint64_t began = far_now();
    check_ok(job_post(moving));
    check(pair_await(moving, FAR_ERR_TIMEOUT, FAR_OK).status != FAR_OK);
    uint64_t took = far_now() - began;
    check_that(took >= SHORT && took < SHORT + SLACK, "it took %" PRIu64 " ns", took);

    process_resume(two->owner->home);
    far_transfer_options patient = {.timeout = PATIENCE};
    plan_verify(moves, &patient);
}

static pair *open_connected(const char *options)
{
    pair *two = pair_open((pair_shape){.options = options});
    plan_verify(pair_bulk_plan(two), &(far_transfer_options){.timeout = PATIENCE});
    buffer_fill(two->local);
    return two;
}

static void the_agents_timeout_ends_a_stalled_transfer(void)
{
    outwait(open_connected("timeout=100ms"), (far_transfer_options){0});
}

static void a_transfers_own_timeout_ends_it(void)
{
    outwait(open_connected("timeout=off"), (far_transfer_options){.timeout = SHORT});
}

static void a_deadline_ends_a_stalled_transfer(void)
{
    outwait(open_connected(NULL), (far_transfer_options){.deadline = SHORT, .timeout = FAR_OFF});
}

static void connecting_to_a_stopped_owner_times_out(void)
{
    outwait(pair_open((pair_shape){0}), (far_transfer_options){.timeout = SHORT});
}

static void waits_return_on_time_and_the_transfer_goes_on(void)
{
    pair *two = open_connected("timeout=20ms");
    plan *moves = pair_bulk_plan(two);
    process_stop(two->owner->home);
    far_transfer_options options = {.timeout = FAR_OFF, .notification = ""};
    job *moving = job_start(moves, &options);
    uint64_t began = far_now();
    check_status(job_wait(moving, 0), FAR_PENDING);
    check_status(job_wait(moving, SHORT), FAR_PENDING);
    check(far_now() - began >= SHORT && far_now() - began < SHORT + SLACK);
    check(job_outcome(moving).state == FAR_STATE_RUNNING);

    check_error(job_post(moving), FAR_ERR_BUSY, "running");
    check_status(far_transfer_configure(moving->transfer, NULL), FAR_ERR_BUSY);
    far_status result;
    check_status(far_transfer_results(moving->transfer, 0, 1, &result), FAR_ERR_BUSY);

    process_resume(two->owner->home);
    check_ok(job_wait(moving, PATIENCE));
    plan_apply(moves);
    buffer_check(plan_destination(moves));
}

static void stopping_and_resuming_either_side_loses_nothing(void)
{
    for (int reversed = 0; reversed <= 1; reversed++) {
        pair *two = pair_open((pair_shape){.bytes = BULK, .reversed = reversed});
        process *other = reversed ? two->initiator->home : two->owner->home;
        plan *moves = pair_bulk_plan(two);
        job *moving = job_start(moves, NULL);
        for (int pause = 0; pause < 10 && job_wait(moving, 0) == FAR_PENDING; pause++) {
            process_stop(other);
            test_sleep(test_between(0, 2 * FAR_MILLISECOND));
            process_resume(other);
        }
        check_ok(job_wait(moving, PATIENCE));
        plan_apply(moves);
        buffer_check(plan_destination(moves));
    }
}

static void a_stopped_owner_delays_no_other_peer(void)
{
    pair *two = pair_open((pair_shape){.bytes = BULK, .options = "threads=1 timeout=off"});
    pair_prove(two);
    pair other = {two->initiator, pair_node(false, "other", NULL), NULL, NULL, NULL};
    other.local = buffer_create(other.initiator, this_setup()->local, FAR_MIB);
    other.remote = buffer_create(other.owner, this_setup()->remote, FAR_MIB);
    buffer_open(other.local, 0);
    buffer_open(other.remote, 0);
    pair_meet(&other);

    process_stop(two->owner->home);
    job *stalled = job_start(pair_bulk_plan(two), NULL);
    pair_verify(pair_bulk_plan(&other));
    pair_prove(&other);
    process_resume(two->owner->home);
    check_ok(job_wait(stalled, PATIENCE));
}

static void an_agent_closes_though_its_peer_is_stopped(void)
{
    pair *two = pair_open((pair_shape){.bytes = BULK, .options = "timeout=off"});
    pair_prove(two);
    process_stop(two->owner->home);
    job *moving = job_start(pair_bulk_plan(two), &(far_transfer_options){.notification = ""});
    uint64_t began = far_now();
    node_destroy(two->initiator);
    check(far_now() - began < SLACK);
    check(pair_await(moving, FAR_ERR_CANCELLED, FAR_ERR_CLOSED).status != FAR_OK);
    buffer_free(two->local); /* the owner resumes to find it gone, and must live */
}

const promise waiting_promises[] = {
    PROMISE(a_killed_owner_is_noticed_within_a_second, EACH_WAY | TWO_PROCESSES),
    PROMISE(a_death_ends_the_wait_for_a_stopped_owner, EACH_WAY | TWO_PROCESSES),
    PROMISE(an_owner_that_died_before_the_first_transfer_is_lost, TWO_PROCESSES),
    PROMISE(a_killed_initiator_leaves_the_owner_serving, EACH_WAY | TWO_PROCESSES),
    PROMISE(the_agents_timeout_ends_a_stalled_transfer, EACH_WAY | TWO_PROCESSES),
    PROMISE(a_transfers_own_timeout_ends_it, TWO_PROCESSES),
    PROMISE(a_deadline_ends_a_stalled_transfer, EACH_WAY | TWO_PROCESSES),
    PROMISE(connecting_to_a_stopped_owner_times_out, TWO_PROCESSES),
    PROMISE(waits_return_on_time_and_the_transfer_goes_on, EACH_WAY | TWO_PROCESSES),
    PROMISE(stopping_and_resuming_either_side_loses_nothing, EACH_WAY | TWO_PROCESSES),
    PROMISE(a_stopped_owner_delays_no_other_peer, EACH_WAY | TWO_PROCESSES),
    PROMISE(an_agent_closes_though_its_peer_is_stopped, EACH_WAY | TWO_PROCESSES),
    {0},
};
