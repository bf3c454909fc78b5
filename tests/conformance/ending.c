/* An end is an end: afterwards the local memory is the caller's again. */
#include "conformance/promise.h"

/* Long enough for a straggling chunk to land, if there is one. */
#define GRACE (2 * FAR_MILLISECOND)

static pair *open_watched(void)
{
    pair *two = pair_open((pair_shape){.bytes = BULK});
    two->local->place.watched = true;
    return two;
}

/* Reuses the local memory at once, as a program would. `results` is null if they are unknown. */
static void reuse_after_the_end(const plan *moves, far_status status, const far_status *results)
{
    if (moves->operation == FAR_READ) {
        plan_check_partial(moves, results);
        buffer_fill(moves->local);
        test_sleep(GRACE);
        buffer_check(moves->local);
        return;
    }
    buffer_scribble(moves->local);
    if (status == FAR_ERR_UNKNOWN_OUTCOME) {
        pair_settle(moves->local, moves->peer, moves->remote);
        plan_check_results(moves, results);
    } else {
        plan_check_partial(moves, results);
    }
    test_sleep(GRACE);
    buffer_check(moves->remote);
    buffer_fill(moves->local);
}

static void a_done_transfer_lets_go_of_its_memory(void)
{
    pair *two = open_watched();
    for (unsigned round = test_rounds(3); round > 0; round--) {
        plan *moves = round % 2 ? pair_bulk_plan(two) : pair_plan(two, 3, 1, 2000);
        job *moving = job_start(moves, NULL);
        check_ok(job_wait(moving, PATIENCE));
        reuse_after_the_end(moves, FAR_OK, job_results(moving));
    }
}

static void cancel_at_random_moments(void)
{
    pair *two = open_watched();
    plan *moves = pair_bulk_plan(two);
    uint64_t duration = pair_time(moves);
    job *moving = job_create(moves, NULL);
    for (unsigned round = test_rounds(12); round > 0; round--) {
        check_ok(job_post(moving));
        pair_dawdle(moving, duration);
        if (job_cancel(moving) != FAR_PENDING)
            check(far_transfer_test(moving->transfer) != FAR_PENDING);
        outcome ended = pair_await(moving, FAR_ERR_CANCELLED, FAR_OK);
        reuse_after_the_end(moves, ended.status, job_results(moving));
        check_ok(job_cancel(moving));
        check_status(far_transfer_test(moving->transfer), ended.status);
    }
    pair_verify(moves);
}

static void release_at_random_moments(void)
{
    pair *two = open_watched();
    plan *moves = pair_bulk_plan(two);
    uint64_t duration = pair_time(moves);
    for (unsigned round = test_rounds(12); round > 0; round--) {
        job *moving = job_start(moves, NULL);
        pair_dawdle(moving, duration);
        job_release(moving);
        reuse_after_the_end(moves, FAR_ERR_UNKNOWN_OUTCOME, NULL);
    }
    pair_verify(moves);
}

static void deadlines_at_random_moments(void)
{
    pair *two = open_watched();
    plan *moves = pair_bulk_plan(two);
    uint64_t duration = pair_time(moves);
    for (unsigned round = test_rounds(9); round > 0; round--) {
        job *moving =
            job_start(moves, &(far_transfer_options){.deadline = test_between(1, duration)});
        outcome ended = pair_await(moving, FAR_ERR_TIMEOUT, FAR_OK);
        reuse_after_the_end(moves, ended.status, job_results(moving));
    }
    pair_verify(moves);
}

static void cancelling_one_transfer_spares_the_others(void)
{
    pair *two = pair_open((pair_shape){.bytes = BULK});
    plan *whole = pair_bulk_plan(two);
    plan *doomed = test_memory(1, sizeof *doomed);
    plan *spared = test_memory(1, sizeof *spared);
    *doomed = *spared = *whole;
    doomed->count = spared->count = whole->count / 2;
    spared->local_blocks += doomed->count;
    spared->remote_blocks += doomed->count;
    uint64_t duration = pair_time(whole);
    for (unsigned round = test_rounds(9); round > 0; round--) {
        job *first = job_start(doomed, NULL);
        job *second = job_start(spared, NULL);
        pair_dawdle(first, duration / 2);
        job_release(first);
        check_ok(job_wait(second, PATIENCE));
        check_ok(plan_run(doomed, NULL).status);
        plan_apply(doomed);
        plan_apply(spared);
        buffer_check(plan_destination(whole));
        buffer_fill(plan_source(whole));
    }
}

struct race {
    far_transfer *transfer;
    uint64_t duration;
    far_status seen[4];
};

static void wait_or_cancel(unsigned number, void *shared)
{
    struct race *race = shared;
    if (number % 2) {
        test_sleep(test_between(0, race->duration));
        (void)far_transfer_cancel(race->transfer);
    }
    race->seen[number] = far_transfer_wait(race->transfer, PATIENCE);
}

static void threads_that_wait_and_cancel_see_one_end(void)
{
    pair *two = open_watched();
    plan *moves = pair_bulk_plan(two);
    struct race race = {.duration = pair_time(moves)};
    job *moving = job_create(moves, NULL);
    race.transfer = moving->transfer;
    for (unsigned round = test_rounds(6); round > 0; round--) {
        check_ok(job_post(moving));
        test_threads(FAR_COUNT(race.seen), wait_or_cancel, &race);
        outcome ended = pair_await(moving, FAR_ERR_CANCELLED, FAR_OK);
        for (size_t i = 0; i < FAR_COUNT(race.seen); i++)
            check(race.seen[i] == ended.status);
        reuse_after_the_end(moves, ended.status, job_results(moving));
    }
}

static void removing_the_peer_ends_its_transfers(void)
{
    pair *two = open_watched();
    plan *moves = pair_bulk_plan(two);
    uint64_t duration = pair_time(moves);
    for (unsigned round = test_rounds(6); round > 0; round--) {
        job *moving = job_start(moves, NULL);
        pair_dawdle(moving, duration);
        check_ok(far_peer_remove(two->peer));
        check(far_transfer_test(moving->transfer) != FAR_PENDING);
        outcome ended = pair_await(moving, FAR_ERR_CANCELLED, FAR_ERR_CLOSED);
        pair_meet(two);
        moves->peer = two->peer;
        reuse_after_the_end(moves, ended.status, job_results(moving));
    }
    pair_verify(moves);
}

static void destroying_the_agent_ends_its_transfers(void)
{
    pair *two = open_watched();
    plan *moves = pair_bulk_plan(two);
    uint64_t duration = pair_time(moves);
    job *moving = job_start(moves, NULL);
    pair_dawdle(moving, duration / 2);
    node_destroy(two->initiator);
    check(far_transfer_test(moving->transfer) != FAR_PENDING);
    outcome ended = pair_await(moving, FAR_ERR_CANCELLED, FAR_ERR_CLOSED);
    if (ended.status != FAR_ERR_UNKNOWN_OUTCOME)
        reuse_after_the_end(moves, ended.status, job_results(moving));
    check_status(job_post(moving), FAR_ERR_CLOSED);
}

/* The owner is stopped in mid-write and the write is cancelled. Whatever the owner had in hand
 * must not land on top of the next write, which is posted before it resumes. */
static void a_stopped_write_never_lands_after_a_later_one(void)
{
    pair *two = pair_open((pair_shape){.bytes = BULK});
    buffer *second = buffer_create(two->initiator, this_setup()->local, BULK);
    buffer_open(second, 0);
    plan *earlier = pair_bulk_plan(two);
    earlier->operation = FAR_WRITE;
    plan *later = plan_create(FAR_WRITE, second, two->peer, two->remote, earlier->count);
    for (size_t i = earlier->count; i > 0; i--) {
        far_block block = earlier->remote_blocks[i - 1];
        uint64_t offset = block.address - two->remote->place.address;
        plan_add(later, offset, offset, block.length);
    }
    uint64_t duration = pair_time(earlier);

    for (unsigned round = test_rounds(3); round > 0; round--) {
        job *first = job_start(earlier, NULL);
        test_sleep(test_between(0, duration / 2));
        process_stop(two->owner->home);
        (void)job_cancel(first);
        pair_await(first, FAR_ERR_CANCELLED, FAR_OK);
        job *next = job_start(later, NULL);
        test_sleep(GRACE);
        process_resume(two->owner->home);
        check_ok(job_wait(next, PATIENCE));
        plan_apply(later);
        test_sleep(GRACE);
        buffer_check(two->remote);
    }
}

/* The answer to a read that was cancelled arrives when the owner resumes. */
static void cancel_holds_against_a_stopped_owner(void)
{
    pair *two = open_watched();
    plan *moves = pair_bulk_plan(two);
    uint64_t duration = pair_time(moves);
    for (unsigned round = test_rounds(2); round > 0; round--) {
        job *moving = job_start(moves, NULL);
        test_sleep(test_between(0, duration / 2));
        process_stop(two->owner->home);
        (void)job_cancel(moving);
        outcome ended = pair_await(moving, FAR_ERR_CANCELLED, FAR_OK);
        far_status *results = job_results(moving);
        if (moves->operation == FAR_READ) {
            plan_check_partial(moves, results);
            process_resume(two->owner->home);
            pair_prove(two);
            buffer_fill(two->local);
        } else {
            buffer_scribble(two->local);
            process_resume(two->owner->home);
            reuse_after_the_end(moves, ended.status, results);
        }
    }
    pair_verify(moves);
}

const promise ending_promises[] = {
    PROMISE(a_done_transfer_lets_go_of_its_memory, EACH_WAY),
    PROMISE(cancel_at_random_moments, EACH_WAY),
    PROMISE(release_at_random_moments, EACH_WAY),
    PROMISE(deadlines_at_random_moments, EACH_WAY),
    PROMISE(cancelling_one_transfer_spares_the_others, EACH_WAY),
    PROMISE(threads_that_wait_and_cancel_see_one_end, EACH_WAY),
    PROMISE(removing_the_peer_ends_its_transfers, EACH_WAY | TWO_AGENTS),
    PROMISE(destroying_the_agent_ends_its_transfers, EACH_WAY),
    PROMISE(a_stopped_write_never_lands_after_a_later_one, TWO_PROCESSES),
    PROMISE(cancel_holds_against_a_stopped_owner, EACH_WAY | TWO_PROCESSES),
    {0},
};
