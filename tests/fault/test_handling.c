/* What the core does when a backend fails, stalls or cannot stop; and loading backends. */
#include "fault/fault.h"
#include "harness/plan.h"

#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#define BYTES (8 * FAR_MIB)
#define ALL INT64_MAX

static const far_transfer_options notifying = {.notification = "x", .notification_length = 1};

struct rig {
    fault_control *faults;
    node *owner;
    plan *moves; /* of many chunks */
};

static void lift_faults(void *control)
{
    fault_inject(control, FAULT_NONE, 0, 0);
}

static struct rig open_rig(const char *options)
{
    struct rig rig = {.faults = fault_install("local", 0)};
    buffer *local = buffer_create(node_start(NULL, "user", options), &host_medium, BYTES);
    rig.owner = node_start(NULL, "owner", options);
    buffer *remote = buffer_create(rig.owner, &mapped_medium, BYTES);
    buffer_open(local, 0);
    buffer_open(remote, 0);
    rig.moves = plan_create(FAR_READ, local, node_meet(local->owner, rig.owner), remote, 2000);
    plan_scatter(rig.moves, 2000, 8000);
    return rig;
}

/* A failed case must not wait for ever for its stuck chunk. */
static job *start_with_fault(const struct rig *rig, fault_action action, int64_t skip_count,
                             const far_transfer_options *options)
{
    fault_inject(rig->faults, action, skip_count, 1);
    job *moving = job_start(rig->moves, options);
    test_defer(lift_faults, rig->faults);
    check_soon(rig->faults->injected == 1);
    return moving;
}

static uint64_t notifications(const struct rig *rig)
{
    return node_describe(rig->owner).notifications_received;
}

static size_t count_results(job *moving, far_status status)
{
    const far_status *results = job_results(moving);
    size_t count = 0;
    for (size_t i = 0; i < moving->plan->count; i++)
        count += results[i] == status;
    return count;
}

static void a_failed_chunk_fails_the_transfer_with_its_cause(void)
{
    struct rig rig = open_rig(NULL);
    for (int64_t skip_count = 0; skip_count < 4; skip_count++) {
        job *moving = start_with_fault(&rig, FAULT_FAIL, skip_count, &notifying);
        check_error(job_wait(moving, PATIENCE), FAR_ERR_DEVICE, "an injected failure");
        size_t failed = count_results(moving, FAR_ERR_DEVICE);
        check(failed > 0 && failed + count_results(moving, FAR_OK) == rig.moves->count);
        check(job_outcome(moving).bytes_done < rig.moves->bytes && notifications(&rig) == 0);
        plan_check_partial(rig.moves, job_results(moving));
        buffer_fill(rig.moves->local);
    }
    plan_verify(rig.moves, &notifying);
    check(notifications(&rig) == 1);
}

static void a_bad_block_is_named_and_spares_the_rest(void)
{
    struct rig rig = open_rig(NULL);
    fault_inject(rig.faults, FAULT_FAIL_BLOCKS, 2, 3);
    job *moving = job_start(rig.moves, &notifying);
    check_status(job_wait(moving, PATIENCE), FAR_ERR_IO);
    check(count_results(moving, FAR_ERR_IO) == 3 && notifications(&rig) == 0);
    check(count_results(moving, FAR_OK) == rig.moves->count - 3);

    const far_status *results = job_results(moving);
    size_t first = 0;
    while (results[first] == FAR_OK)
        first++;
    check_error(job_wait(moving, 0), FAR_ERR_IO, test_text("block %zu: an injected", first));
    plan_check_partial(rig.moves, results);
}

static void retried_chunks_and_notifications_count_once(void)
{
    struct rig rig = open_rig(NULL);
    for (unsigned round = 1; round <= 2; round++) {
        rig.faults->on_notifications = round == 2;
        fault_inject(rig.faults, FAULT_RETRY, 0, 50);
        buffer_fill(rig.moves->local);
        plan_verify(rig.moves, &notifying);
        check(rig.faults->injected == 50 && notifications(&rig) == round);
    }
}

static void retrying_for_ever_is_no_progress(void)
{
    struct rig rig = open_rig("timeout=50ms");
    fault_inject(rig.faults, FAULT_RETRY, 0, ALL);
    check_status(plan_run(rig.moves, NULL).status, FAR_ERR_TIMEOUT);
    buffer_check(rig.moves->local);
}

static void a_failed_notification_fails_a_transfer_whose_blocks_landed(void)
{
    struct rig rig = open_rig(NULL);
    rig.faults->on_notifications = true;
    job *moving = start_with_fault(&rig, FAULT_FAIL, 0, &notifying);
    check_status(job_wait(moving, PATIENCE), FAR_ERR_DEVICE);
    check(count_results(moving, FAR_OK) == rig.moves->count && notifications(&rig) == 0);
    plan_check_partial(rig.moves, job_results(moving));
}

static void a_rerouted_transfer_starts_afresh_but_not_for_ever(void)
{
    struct rig rig = open_rig(NULL);
    fault_inject(rig.faults, FAULT_REROUTE, 3, 1);
    plan_verify(rig.moves, &notifying);
    check(rig.faults->injected == 1 && notifications(&rig) == 1);
    fault_inject(rig.faults, FAULT_REROUTE, 0, ALL);
    check_status(plan_run(rig.moves, NULL).status, FAR_ERR_NO_PATH);
}

static void slow_progress_outlasts_the_timeout_but_not_the_deadline(void)
{
    const uint64_t limit = 25 * FAULT_SLOW_TIME;
    struct rig rig = open_rig(NULL);
    /* One block over and over: long enough, whatever a chunk holds. */
    plan *moves = plan_create(FAR_READ, rig.moves->local, rig.moves->peer, rig.moves->remote, 64);
    while (moves->count < moves->capacity)
        plan_add(moves, 0, 0, BYTES);
    fault_inject(rig.faults, FAULT_SLOW, 0, ALL);
    job *moving =
        job_start(moves, &(far_transfer_options){.timeout = limit, .deadline = 2 * limit});
    check_error(job_wait(moving, PATIENCE), FAR_ERR_TIMEOUT, "deadline");
    check(job_outcome(moving).bytes_done > 0);
}

static void one_stalled_chunk_times_the_transfer_out(void)
{
    struct rig rig = open_rig(NULL);
    plan_verify(rig.moves, NULL);
    far_transfer_options options = notifying;
    options.timeout = 100 * FAR_MILLISECOND;
    job *moving = start_with_fault(&rig, FAULT_STALL, 0, &options);
    check_error(job_wait(moving, PATIENCE), FAR_ERR_TIMEOUT, "no progress for 100ms");
    check(count_results(moving, FAR_ERR_TIMEOUT) > 0 && notifications(&rig) == 0);
}

static void a_stalled_transfer_lets_others_pass(void)
{
    struct rig rig = open_rig("threads=1");
    plan *small = plan_create(FAR_WRITE, rig.moves->local, rig.moves->peer, rig.moves->remote, 1);
    plan_add(small, 0, 0, 8);
    job *moving = start_with_fault(&rig, FAULT_STALL, 0, NULL);
    check_ok(plan_run(small, &notifying).status);
    check_error(job_post(moving), FAR_ERR_BUSY, "running");
    lift_faults(rig.faults);
    check_ok(job_wait(moving, PATIENCE));
}

struct drain {
    const struct rig *rig;
    job *moving;
    atomic_bool lifted;
};

static void wait_out_the_drain(unsigned number, void *shared)
{
    struct drain *drain = shared;
    if (number == 0) {
        test_sleep(50 * FAR_MILLISECOND);
        drain->lifted = true;
        lift_faults(drain->rig->faults);
        return;
    }
    if (number == 1)
        job_release(drain->moving);
    else
        buffer_close(drain->rig->moves->local);
    check(drain->lifted);
}

static void a_chunk_that_cannot_be_recalled_drains(void)
{
    struct rig rig = open_rig(NULL);
    far_transfer_options options = {.deadline = 500 * FAR_MILLISECOND};
    struct drain drain = {&rig, start_with_fault(&rig, FAULT_STUCK, 0, &options), false};
    check_status(job_cancel(drain.moving), FAR_PENDING);
    check(job_outcome(drain.moving).state == FAR_STATE_DRAINING);
    check_status(job_wait(drain.moving, FAR_MILLISECOND), FAR_PENDING);
    check_status(job_post(drain.moving), FAR_ERR_BUSY);
    test_threads(3, wait_out_the_drain, &drain);
}

static void an_unconfirmed_stop_is_unknown_and_holds_later_transfers_back(void)
{
    struct rig rig = open_rig(NULL);
    rig.moves->operation = FAR_WRITE;
    job *first = start_with_fault(&rig, FAULT_UNCONFIRMED, 0, NULL);
    (void)job_cancel(first);
    check_error(job_wait(first, PATIENCE), FAR_ERR_UNKNOWN_OUTCOME, "did not confirm");
    check(job_outcome(first).cause == FAR_ERR_CANCELLED);

    job *hurried = job_start(rig.moves, &(far_transfer_options){.timeout = 30 * FAR_MILLISECOND});
    job *patient = job_start(rig.moves, NULL);
    check_error(job_wait(hurried, PATIENCE), FAR_ERR_TIMEOUT, "an earlier write");
    check(job_outcome(patient).bytes_done == 0);
    lift_faults(rig.faults);
    check_ok(job_wait(patient, PATIENCE));
    plan_apply(rig.moves);
    buffer_check(rig.moves->remote);
}

static void transfers_wait_for_a_connection_and_can_leave_the_line(void)
{
    struct rig rig = open_rig(NULL);
    rig.faults->routing = FAULT_ROUTE_LATER;
    job *cancelled = job_start(rig.moves, NULL);
    job *patient = job_start(rig.moves, NULL);
    job *hurried = job_start(rig.moves, &(far_transfer_options){.timeout = 20 * FAR_MILLISECOND});
    check_error(job_wait(hurried, PATIENCE), FAR_ERR_TIMEOUT, "connecting");
    check_ok(job_cancel(cancelled));
    check(count_results(cancelled, FAR_ERR_CANCELLED) == rig.moves->count);
    buffer_check(rig.moves->local);

    rig.faults->routing = FAULT_ROUTE;
    check_ok(job_wait(patient, PATIENCE));
    plan_apply(rig.moves);
    buffer_check(rig.moves->local);
}

static void a_fallback_is_reported_logged_once_and_may_be_forbidden(void)
{
    struct rig rig = open_rig(NULL);
    test_log_capture();
    rig.faults->routing = FAULT_ROUTE_FALLBACK;
    outcome ended = plan_run(rig.moves, &(far_transfer_options){.flags = FAR_TRANSFER_NO_FALLBACK});
    check(ended.status == FAR_ERR_NO_PATH && strstr(ended.message, "an injected denial"));
    buffer_check(rig.moves->local);
    for (int round = 0; round < 3; round++) {
        ended = plan_verify(rig.moves, NULL);
        check(ended.fallback && strstr(ended.reason, "an injected denial"));
    }
    check(test_log_count("an injected denial") == 1);

    rig = open_rig("fallback=off");
    rig.faults->routing = FAULT_ROUTE_FALLBACK;
    check_status(plan_run(rig.moves, NULL).status, FAR_ERR_NO_PATH);
}

static void check_not_loaded(const char *folder, far_status status, const char *words)
{
    far_agent_options options = {sizeof options, .backend_dir = folder};
    far_agent *agent;
    check_error(far_agent_create(NULL, &options, &agent), status, words);
}

static void a_library_that_is_no_sound_backend_is_refused(void)
{
    const char *broken = test_text("%s/broken", test_program_directory());
    check_not_loaded(test_text("%s/old_version", broken), FAR_ERR_VERSION, "old_version");
    check_not_loaded(test_text("%s/no_submit", broken), FAR_ERR_INVALID, "lacks a required entry");
    check_not_loaded(test_text("%s/no_entry", broken), FAR_ERR_INVALID, "far_backend_entry");

    char *folder = test_text("%s/junk", test_directory());
    check(mkdir(folder, 0700) == 0);
    node_start(NULL, "content", test_text("backend_dir=%s", folder));
    FILE *junk = fopen(test_text("%s/junk.so", folder), "we");
    check(junk && fclose(junk) == 0);
    check_not_loaded(folder, FAR_ERR_INVALID, "junk.so");
}

/* ---- The order of transfers ---- */

static job *start_read(const struct rig *rig, uint64_t offset, uint64_t length)
{
    const plan *all = rig->moves;
    plan *part = plan_create(FAR_READ, all->local, all->peer, all->remote, 1);
    plan_add(part, offset, offset, length);
    return job_start(part, &(far_transfer_options){.paths = "ring"});
}

/* Each large one is 16 slow chunks, so the last waits for longer than its timeout. */
static void transfers_are_served_oldest_first_and_far_smaller_ones_pass(void)
{
    struct rig rig = open_rig("threads=1 timeout=900ms");
    job *large[5];
    check_ok(job_wait(start_read(&rig, 0, 8), PATIENCE));
    fault_inject(rig.faults, FAULT_SLOW, 0, ALL);
    for (size_t i = 0; i < FAR_COUNT(large); i++)
        large[i] = start_read(&rig, i * FAR_MIB, FAR_MIB);
    job *last = large[FAR_COUNT(large) - 1];

    check_ok(job_wait(start_read(&rig, BYTES - FAR_MIB, 48 * FAR_KIB), PATIENCE));
    check_ok(job_wait(large[0], PATIENCE));
    check(job_outcome(last).bytes_done == 0);
    check_ok(job_wait(last, PATIENCE));
    for (size_t i = 0; i < FAR_COUNT(large); i++)
        check_ok(job_wait(large[i], 0));
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(a_failed_chunk_fails_the_transfer_with_its_cause),
        TEST(a_bad_block_is_named_and_spares_the_rest),
        TEST(retried_chunks_and_notifications_count_once),
        TEST(retrying_for_ever_is_no_progress),
        TEST(a_failed_notification_fails_a_transfer_whose_blocks_landed),
        TEST(a_rerouted_transfer_starts_afresh_but_not_for_ever),
        TEST(slow_progress_outlasts_the_timeout_but_not_the_deadline),
        TEST(one_stalled_chunk_times_the_transfer_out),
        TEST(a_stalled_transfer_lets_others_pass),
        TEST(transfers_are_served_oldest_first_and_far_smaller_ones_pass),
        TEST(a_chunk_that_cannot_be_recalled_drains),
        TEST(an_unconfirmed_stop_is_unknown_and_holds_later_transfers_back),
        TEST(transfers_wait_for_a_connection_and_can_leave_the_line),
        TEST(a_fallback_is_reported_logged_once_and_may_be_forbidden),
        TEST(a_library_that_is_no_sound_backend_is_refused),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
