/* A notification arrives at most once, and only after all of its transfer's bytes. The owner never
 * loads the initiator's metadata in these cases. */
#include "conformance/promise.h"

#include <string.h>

static void check_note(const pair *two, uint64_t timeout, const void *message, size_t length)
{
    uint64_t incarnation = node_describe(two->initiator).incarnation;
    note got;
    check_ok(node_receive(two->owner, timeout, &got));
    check(strcmp(got.sender, "initiator") == 0 && got.incarnation == incarnation);
    check(got.length == length && memcmp(got.message, message, length) == 0);
    check(got.message[length] == '\0');
}

static void check_no_note(const pair *two)
{
    note got;
    check_status(node_receive(two->owner, 2 * FAR_MILLISECOND, &got), FAR_PENDING);
}

static void a_notification_follows_its_bytes(void)
{
    pair *two = pair_open((pair_shape){.bytes = BULK});
    for (unsigned round = test_rounds(6); round > 0; round--) {
        plan *moves = round % 2 ? pair_bulk_plan(two) : pair_plan(two, 2, 1, 1000);
        far_transfer_options options = {.notification = &round,
                                        .notification_length = sizeof round};
        job *moving = job_start(moves, &options);
        check_note(two, PATIENCE, &round, sizeof round);

        /* On this word alone the owner uses what was written, or reuses what was read. */
        plan_apply(moves);
        if (moves->operation == FAR_WRITE)
            buffer_check(two->remote);
        buffer_fill(two->remote);
        check_ok(job_wait(moving, PATIENCE));
        buffer_check(two->local);
        check_no_note(two);
    }
}

static void done_means_that_the_notification_is_queued(void)
{
    pair *two = pair_open((pair_shape){0});
    char message[] = "first";
    far_transfer_options options = {.notification = message, .notification_length = 5};
    job *moving = job_create(pair_plan(two, 20, 1, 10000), &options);
    for (int round = 0; round < 20; round++) {
        check_ok(job_post(moving));
        check_ok(job_wait(moving, PATIENCE));
        check_note(two, 0, "first", 5);
    }

    options.size = sizeof options;
    memcpy(message, "other", sizeof message);
    check_ok(far_transfer_configure(moving->transfer, &options));
    memcpy(message, "wrong", sizeof message);
    check_ok(job_post(moving));
    check_ok(job_wait(moving, PATIENCE));
    check_note(two, 0, "other", 5);

    check_ok(far_transfer_configure(moving->transfer, NULL));
    check_ok(job_post(moving));
    check_ok(job_wait(moving, PATIENCE));
    check_no_note(two);
}

static void a_failed_transfer_sends_no_notification(void)
{
    pair *two = pair_open((pair_shape){0});
    job *moving = job_create(pair_bulk_plan(two), &(far_transfer_options){.notification = ""});
    buffer_close(two->remote);
    check_ok(job_post(moving));
    check_status(job_wait(moving, PATIENCE), FAR_ERR_STALE);
    check_ok(node_notify(two->initiator, two->peer, "alone", 5));
    check_note(two, 0, "alone", 5);
    check_no_note(two);
}

static void a_cancelled_transfer_notifies_only_with_every_byte(void)
{
    pair *two = pair_open((pair_shape){.bytes = BULK});
    plan *moves = pair_bulk_plan(two);
    uint64_t duration = pair_time(moves);
    job *moving = job_create(moves, &(far_transfer_options){.notification = ""});
    for (unsigned round = test_rounds(9); round > 0; round--) {
        check_ok(job_post(moving));
        pair_dawdle(moving, 2 * duration);
        (void)job_cancel(moving);
        far_status status = pair_await(moving, FAR_ERR_CANCELLED, FAR_OK).status;
        if (status == FAR_ERR_UNKNOWN_OUTCOME)
            pair_settle(two->local, two->peer, two->remote);

        note got;
        bool notified = node_receive(two->owner, 0, &got) == FAR_OK;
        check(notified == (status == FAR_OK) || status == FAR_ERR_UNKNOWN_OUTCOME);
        if (notified)
            plan_apply(moves);
        plan_check_partial(moves, NULL);
        check_no_note(two);
        buffer_fill(plan_source(moves));
    }
}

static void notifications_of_any_length_arrive_alone(void)
{
    static const size_t lengths[] = {0, 1, 7, 4095, 4096, 65537, FAR_MIB, FAR_MIB + 1};
    pair *two = pair_open((pair_shape){0});
    uint8_t *message = test_memory(FAR_MIB + 1, 1);
    test_random_bytes(message, FAR_MIB + 1);
    for (size_t i = 0; i < FAR_COUNT(lengths); i++) {
        check_ok(node_notify(two->initiator, two->peer, message, lengths[i]));
        check_note(two, 0, message, lengths[i]);

        plan *nothing = plan_create(FAR_WRITE, two->local, two->peer, two->remote, 0);
        far_transfer_options options = {.notification = message, .notification_length = lengths[i]};
        check_ok(plan_run(nothing, &options).status);
        check_note(two, 0, message, lengths[i]);

        check_ok(far_notify_post(two->initiator->agent, two->peer, message, lengths[i]));
        check_note(two, PATIENCE, message, lengths[i]);
    }
    check_status(far_notify(two->initiator->agent, two->peer, message, FAR_MAX_NOTIFICATION + 1),
                 FAR_ERR_LIMIT);
    check_no_note(two);
}

enum { SENDERS = 6, EACH = 50 };

static void send_numbers(unsigned sender, void *shared)
{
    const pair *two = shared;
    for (uint32_t number = sender * EACH; number < (sender + 1) * EACH; number++)
        check_ok(far_notify(two->initiator->agent, two->peer, &number, sizeof number));
}

static void notifications_from_many_threads_arrive_once(void)
{
    pair *two = pair_open((pair_shape){0});
    test_threads(SENDERS, send_numbers, two);
    bool seen[SENDERS * EACH] = {0};
    for (size_t i = 0; i < FAR_COUNT(seen); i++) {
        note got;
        uint32_t number;
        check_ok(node_receive(two->owner, 0, &got));
        memcpy(&number, got.message, sizeof number);
        check(number < FAR_COUNT(seen) && !seen[number]);
        seen[number] = true;
    }
    check_no_note(two);
}

/* A sender that comes back starts its numbers afresh, and they must not be taken for repeats. */
static void notifications_arrive_after_the_peer_is_added_again(void)
{
    pair *two = pair_open((pair_shape){0});
    for (int round = 0; round < 4; round++) {
        check_ok(far_notify(two->initiator->agent, two->peer, &round, sizeof round));
        check_note(two, 0, &round, sizeof round);
        check_ok(far_peer_remove(two->peer));
        pair_meet(two);
    }
}

static void a_full_queue_refuses(void)
{
    pair *two = pair_open((pair_shape){.options = "notification_memory=16k log=error"});
    char message[1000] = "";
    while (far_notify(two->initiator->agent, two->peer, message, sizeof message) == FAR_OK)
        check(++message[0] <= 17);
    check(message[0] >= 8 && test_error_says("notification_memory"));
    char kept = message[0];

    far_transfer_options options = {.notification = message, .notification_length = sizeof message};
    plan *moves = pair_plan(two, 2, 1, 100);
    check_status(plan_run(moves, &options).status, FAR_ERR_LIMIT);
    check(node_describe(two->owner).notifications_dropped == 2);
    for (message[0] = 0; message[0] < kept; message[0]++)
        check_note(two, 0, message, sizeof message);
    check_no_note(two);

    plan_verify(moves, &options);
    check_note(two, 0, message, sizeof message);
}

static void posted_notifications_follow_their_bytes_in_order(void)
{
    pair *two = pair_open((pair_shape){0});
    far_transfer_options options = {.flags = FAR_TRANSFER_POST_NOTIFICATION,
                                    .notification = "second",
                                    .notification_length = 6};
    for (unsigned round = test_rounds(6); round > 0; round--) {
        plan *moves = pair_plan(two, 20, 1, 10000);
        check_ok(far_notify_post(two->initiator->agent, two->peer, "first", 5));
        job *moving = job_start(moves, &options);
        check_note(two, PATIENCE, "first", 5);
        check_note(two, PATIENCE, "second", 6);
        plan_apply(moves);
        if (moves->operation == FAR_WRITE)
            buffer_check(two->remote);
        buffer_fill(two->remote);
        check_ok(job_wait(moving, PATIENCE));
        buffer_check(two->local);
    }
    check_ok(far_notify_post(two->initiator->agent, two->peer, "last", 4));
    check_ok(far_notify_flush(two->initiator->agent, two->peer, PATIENCE));
    check_note(two, 0, "last", 4);
    check_no_note(two);
}

static void posted_notifications_outlive_their_agent(void)
{
    enum { POSTED = 300 };
    pair *two = pair_open((pair_shape){0});
    check_ok(far_notify(two->initiator->agent, two->peer, "", 0));
    check_note(two, 0, "", 0);
    process_stop(two->owner->home);
    for (unsigned number = 0; number < POSTED; number++)
        check_ok(far_notify_post(two->initiator->agent, two->peer, &number, sizeof number));
    check_status(far_notify_flush(two->initiator->agent, two->peer, 0), FAR_PENDING);
    node_destroy(two->initiator);

    process_resume(two->owner->home);
    for (unsigned number = 0; number < POSTED; number++) {
        note got;
        check_ok(node_receive(two->owner, PATIENCE, &got));
        check(got.length == sizeof number && memcmp(got.message, &number, sizeof number) == 0);
    }
    check_no_note(two);
}

const promise notification_promises[] = {
    PROMISE(a_notification_follows_its_bytes, EACH_WAY),
    PROMISE(done_means_that_the_notification_is_queued, EACH_WAY),
    PROMISE(a_failed_transfer_sends_no_notification, EACH_WAY),
    PROMISE(a_cancelled_transfer_notifies_only_with_every_byte, EACH_WAY),
    PROMISE(notifications_of_any_length_arrive_alone, ANY_SETUP),
    PROMISE(notifications_from_many_threads_arrive_once, ANY_SETUP),
    PROMISE(notifications_arrive_after_the_peer_is_added_again, TWO_AGENTS),
    PROMISE(a_full_queue_refuses, ANY_SETUP),
    PROMISE(posted_notifications_follow_their_bytes_in_order, EACH_WAY),
    PROMISE(posted_notifications_outlive_their_agent, TWO_PROCESSES),
    {0},
};
