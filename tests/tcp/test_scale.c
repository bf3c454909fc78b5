/* Many peers in few descriptors, and many transfers that wait for a stopped peer. */
#include "harness/census.h"
#include "tcp/duo.h"

#include <sys/resource.h>
#include <unistd.h>

enum { DESCRIPTORS = 128, PEERS = 150, BYTES = 128 * FAR_KIB };

static const char *const small_agent = "paths=tcp threads=1 spin=off";

static far_status limit_descriptors(void *arguments)
{
    struct rlimit limit;
    check(getrlimit(RLIMIT_NOFILE, &limit) == 0);
    limit.rlim_cur = *(rlim_t *)arguments ? *(rlim_t *)arguments : limit.rlim_max;
    check(setrlimit(RLIMIT_NOFILE, &limit) == 0);
    return FAR_OK;
}

/* 0 is as many as the process may have. */
static void set_limit(process *target, rlim_t count)
{
    check_ok(process_call(target, limit_descriptors, &count, sizeof count));
}

static buffer *open_buffer(process *home, const char *name)
{
    buffer *made = buffer_create(node_start(home, name, small_agent), &host_medium, BYTES);
    buffer_open(made, 0);
    return made;
}

static void move_both_ways(buffer *local, far_peer *peer, buffer *remote)
{
    for (unsigned i = 0; i < 2; i++) {
        plan *moves = plan_create(case_operations[i], local, peer, remote, 1);
        plan_add(moves, 0, 0, BYTES);
        buffer_fill(plan_source(moves));
        plan_verify(moves, NULL);
    }
}

/* One agent, in a process with few descriptors, works with each of many in turn, and then again. */
static void meet_a_crowd(bool as_owner)
{
    process *cramped = process_start(NULL);
    set_limit(NULL, 0);
    set_limit(cramped, DESCRIPTORS);
    buffer *one = open_buffer(cramped, "one");
    buffer *crowd[PEERS];
    far_peer *peers[PEERS];
    for (unsigned turn = 0; turn < 2 * PEERS; turn++) {
        unsigned i = turn % PEERS;
        if (turn < PEERS)
            crowd[i] = open_buffer(NULL, test_text("peer %u", i));
        buffer *local = as_owner ? crowd[i] : one;
        buffer *remote = as_owner ? one : crowd[i];
        if (turn < PEERS)
            peers[i] = node_meet(local->owner, remote->owner);
        move_both_ways(local, peers[i], remote);
    }
    check_soon(census_descriptors(process_id(cramped)) <= DESCRIPTORS * 3 / 4);
}

static void an_owner_serves_more_peers_than_it_has_descriptors(void)
{
    meet_a_crowd(true);
}

static void a_caller_reaches_more_peers_than_it_has_descriptors(void)
{
    meet_a_crowd(false);
}

static void an_owner_says_when_descriptors_run_out_and_serves_afterwards(void)
{
    test_log_capture();
    buffer *remote = open_buffer(NULL, "owner");
    buffer *local = open_buffer(process_start(NULL), "caller");
    plan *moves = plan_create(FAR_READ, local, node_meet(local->owner, remote->owner), remote, 1);
    plan_add(moves, 0, 0, BYTES);
    set_limit(NULL, 3);
    job *moving = job_start(moves, NULL);
    check_soon(test_log_count("run out of descriptors") > 0);
    set_limit(NULL, 0);
    check_ok(job_wait(moving, PATIENCE));
    plan_apply(moves);
    buffer_check(local);
    check(test_log_count("run out of descriptors") == 1);
}

static duo *open_and_stop(void)
{
    duo *two = duo_open(process_start(NULL), FAR_MIB, "", "");
    plan_verify(duo_small(two, FAR_WRITE, 4096), NULL);
    process_stop(two->owner->home);
    return two;
}

static void only_the_first_cancelled_write_waits_for_a_stopped_peer(void)
{
    enum { WRITES = 400 }; /* at 200 ms each they would outlast PATIENCE */
    duo *two = open_and_stop();
    job *writes[WRITES];
    plan *moves = duo_small(two, FAR_WRITE, 4096);
    buffer_fill(two->local);
    for (unsigned i = 0; i < WRITES; i++)
        writes[i] = job_start(moves, NULL);
    uint64_t began = far_now();
    unsigned unknown = 0;
    for (unsigned i = 0; i < WRITES; i++) {
        (void)job_cancel(writes[i]);
        far_status status = job_wait(writes[i], 0);
        check(status == FAR_ERR_UNKNOWN_OUTCOME || status == FAR_ERR_CANCELLED);
        unknown += status == FAR_ERR_UNKNOWN_OUTCOME;
        check(far_now() - began < PATIENCE);
    }
    check(unknown > 1);
    process_resume(two->owner->home);
    buffer_fill(two->local);
    plan_verify(moves, NULL);
}

static void a_stopped_peer_that_no_transfer_needs_is_left_alone(void)
{
    duo *two = open_and_stop();
    plan *moves = duo_small(two, FAR_WRITE, 4096);
    job *moving = job_start(moves, NULL);
    (void)job_cancel(moving);
    check_status(job_wait(moving, 0), FAR_ERR_UNKNOWN_OUTCOME);
    uint64_t sleeps;
    check_soon((sleeps = census_sleeps(getpid()), test_sleep(500 * FAR_MILLISECOND),
                census_sleeps(getpid()) - sleeps < 12));
    process_resume(two->owner->home);
    buffer_fill(two->local);
    plan_verify(moves, NULL);
}

static void limits_hold_among_many_waiting_transfers(void)
{
    enum { WAITING = TEST_TSAN ? 10000 : 100000 };
    const far_transfer_options patient = {.size = sizeof patient, .timeout = FAR_FOREVER};
    duo *two = open_and_stop();
    plan *moves = duo_small(two, FAR_READ, 4096);
    far_transfer **waiting = test_memory(WAITING, sizeof(far_transfer *));
    for (unsigned i = 0; i < WAITING; i++) {
        check_ok(far_transfer_create(two->caller->agent, FAR_READ, moves->local_blocks, two->peer,
                                     moves->remote_blocks, 1, &patient, &waiting[i]));
        check_ok(far_transfer_post(waiting[i]));
    }
    /* Looking at them all a hundred times a second takes a third of a core and more. */
    uint64_t used;
    check_soon((used = census_cpu_time(getpid()), test_sleep(FAR_SECOND),
                census_cpu_time(getpid()) - used < FAR_SECOND / 10));

    const far_transfer_options hasty = {.timeout = 30 * FAR_MILLISECOND};
    uint64_t began = far_now();
    for (unsigned i = 0; i < 40; i++)
        check_status(plan_run(moves, &hasty).status, FAR_ERR_TIMEOUT);
    check(far_now() - began < PATIENCE); /* it would not be, at one look a second */

    process_resume(two->owner->home);
    for (unsigned i = 0; i < WAITING; i++) {
        check_ok(far_transfer_wait(waiting[i], PATIENCE));
        check_ok(far_transfer_release(waiting[i]));
    }
    plan_apply(moves);
    buffer_check(two->local);
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(an_owner_serves_more_peers_than_it_has_descriptors),
        TEST(a_caller_reaches_more_peers_than_it_has_descriptors),
        TEST(an_owner_says_when_descriptors_run_out_and_serves_afterwards),
        TEST(only_the_first_cancelled_write_waits_for_a_stopped_peer),
        TEST(a_stopped_peer_that_no_transfer_needs_is_left_alone),
        TEST(limits_hold_among_many_waiting_transfers),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
