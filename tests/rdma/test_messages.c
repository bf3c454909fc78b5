/* Notifications, small puts and atomics over the card. */
#include "rdma/hosts.h"
#include "window/ranks.h"

#include <stdlib.h>
#include <string.h>

static uint64_t sends(void)
{
    return card_count(CARD_ALL).requests[IBV_WR_SEND];
}

static hosts open_connected(void)
{
    hosts two = hosts_open((hosts_shape){.bytes = 4096});
    hosts_connect_messages(&two);
    return two;
}

static job *start_notification(const hosts *two)
{
    return job_start(plan_create(FAR_WRITE, two->local, two->peer, two->remote, 0),
                     &(far_transfer_options){.notification = "x", .notification_length = 1});
}

static unsigned take_all(const hosts *two)
{
    unsigned count = 0;
    for (note received; node_receive(two->owner, 0, &received) == FAR_OK;)
        count++;
    return count;
}

static void short_notifications_take_the_card_and_long_ones_do_not(void)
{
    hosts two = open_connected();
    uint8_t message[4097];
    test_random_bytes(message, sizeof message);
    for (size_t length = 4095; length <= sizeof message; length++) {
        uint64_t before = sends();
        note received;
        check_ok(node_notify(two.initiator, two.peer, message, length));
        check_ok(node_receive(two.owner, 0, &received));
        check(received.length == length && memcmp(received.message, message, length) == 0);
        check(sends() - before == (length <= 4096 ? 2 : 0));
    }
}

static void more_notifications_than_slots_all_arrive(void)
{
    enum { COUNT = 100 };
    hosts two = open_connected();
    job *jobs[COUNT];
    uint64_t before = sends();
    process_stop(two.owner->home);
    for (int i = 0; i < COUNT; i++)
        jobs[i] = start_notification(&two);
    process_resume(two.owner->home);
    for (int i = 0; i < COUNT; i++)
        check_ok(job_wait(jobs[i], PATIENCE));
    check(take_all(&two) == COUNT && sends() - before == 2 * (uint64_t)COUNT);
    check(card_count(CARD_ALL).not_ready == 0);
}

/* The rail breaks before the notification has left, or after it was served. */
static void a_notification_arrives_once_when_its_rail_breaks(void)
{
    for (int served = 0; served <= 1; served++, test_clean_up()) {
        hosts two = open_connected();
        uint64_t before = node_describe(two.owner).notifications_received;
        card_set(served ? THERE : HERE, "hold=1");
        job *moving = start_notification(&two);
        check_soon(node_describe(two.owner).notifications_received - before == (uint64_t)served);
        check_status(job_wait(moving, 0), FAR_PENDING);
        card_set(HERE, "up=0");
        check_ok(job_wait(moving, PATIENCE));
        check(take_all(&two) == 1);
    }
}

static void a_cancelled_notification_never_arrives_after_a_later_transfer(void)
{
    hosts two = open_connected();
    process_stop(two.owner->home);
    job *doomed = start_notification(&two);
    check_ok(job_cancel(doomed));
    check_status(job_wait(doomed, 0), FAR_ERR_UNKNOWN_OUTCOME);
    job *later = job_start(hosts_tiny(&two, FAR_WRITE), NULL);
    check_status(job_wait(later, 50 * FAR_MILLISECOND), FAR_PENDING);
    process_resume(two.owner->home);
    hosts_await(later);
    check(take_all(&two) <= 1);
    check_ok(job_wait(start_notification(&two), PATIENCE));
    check(take_all(&two) == 1);
}

static void a_revoked_sender_is_told_and_newer_metadata_works_at_once(void)
{
    hosts two = open_connected();
    check_ok(node_revoke(two.owner, "initiator"));
    check_status(node_notify(two.initiator, two.peer, "x", 1), FAR_ERR_REVOKED);
    check(take_all(&two) == 0);

    node_meet(two.initiator, two.owner);
    hosts_connect_messages(&two);
    check_ok(node_revoke(two.owner, "initiator"));
    node_meet(two.initiator, two.owner);
    check_ok(node_notify(two.initiator, two.peer, "x", 1));
    check(take_all(&two) == 1);
}

static void a_notification_that_was_served_does_not_end_as_revoked(void)
{
    hosts two = open_connected();
    card_set(THERE, "hold=1");
    job *moving = start_notification(&two);
    note received;
    check_ok(node_receive(two.owner, PATIENCE, &received));
    check_ok(node_revoke(two.owner, "initiator"));
    check_status(job_wait(moving, PATIENCE), FAR_ERR_UNKNOWN_OUTCOME);
}

static void the_sender_hears_of_a_notification_on_which_the_owner_closes(void)
{
    hosts two = open_connected();
    card_set(CARD_ALL, "latency=10ms");
    job *moving = start_notification(&two);
    note received;
    check_ok(node_receive(two.owner, PATIENCE, &received));
    node_destroy(two.owner);
    check_ok(job_wait(moving, PATIENCE));
}

/* ---- Windows ------------------------------------------------------------------------------- */

static void add_one(far_window *window, uint64_t *count)
{
    uint64_t one = 1;
    uint64_t before;
    check_ok(far_window_fetch_and_op(window, &one, &before, FAR_UINT64, FAR_SUM, 1, 0));
    check(before == (*count)++);
}

/* Returns once a few additions in a row have taken the card. */
static void await_card(far_window *window, uint64_t *count)
{
    uint64_t before = sends();
    check_soon((add_one(window, count), sends() >= before + 8));
}

/* Returns the count of additions. */
static uint64_t use_window(far_window *window)
{
    uint64_t count = 0;
    uint8_t put[1000];
    uint8_t got[sizeof put];
    test_random_bytes(put, sizeof put);
    await_card(window, &count);
    uint64_t before = sends();
    add_one(window, &count);
    check_ok(far_window_put(window, put, sizeof put, 1, 8, NULL));
    check_ok(far_window_flush(window, 1));
    check_ok(far_window_get(window, got, sizeof got, 1, 8, NULL));
    check_ok(far_window_flush(window, 1));
    check(memcmp(put, got, sizeof put) == 0 && sends() - before == 6);
    return count;
}

/* The last addition is done, and its result stays in the owner's card until the rail is gone. */
static void run_rank(rank *self)
{
    static uint64_t memory[2][256];
    const uint64_t *counter = memory[1];
    far_window *window;
    check_ok(far_window_create(self->world, memory[self->number], sizeof *memory, &window));
    uint64_t count = self->number == 0 ? use_window(window) : 0;
    ranks_meet(self);
    uint64_t before = __atomic_load_n(counter, __ATOMIC_SEQ_CST);
    card_set(CARD(0, 1), "hold=1");
    ranks_meet(self);
    if (self->number == 0) {
        add_one(window, &count);
    } else {
        check_soon(__atomic_load_n(counter, __ATOMIC_SEQ_CST) > before);
        card_set(CARD_ALL, "up=0");
    }
    ranks_meet(self);
    check(__atomic_load_n(counter, __ATOMIC_SEQ_CST) == before + 1);
    check_ok(far_window_release(window));
}

static void run_ranks(void (*run)(rank *self))
{
    card_start("hurry=20");
    ranks_run(2,
              (const char *const[]){"paths=rdma rdma_devices=mlx5_0",
                                    "paths=rdma rdma_devices=mlx5_1", NULL},
              run);
}

static void atomics_and_small_accesses_take_the_card_exactly_once(void)
{
    run_ranks(run_rank);
}

/* The addition is done, and the owner revokes its caller while the result is still in the card. */
static void revoke_after_an_addition(rank *self)
{
    static uint64_t counters[2];
    uint64_t count = 0;
    uint64_t one = 1;
    far_window *window;
    check_ok(far_window_create(self->world, &counters[self->number], sizeof count, &window));
    if (self->number == 0)
        await_card(window, &count);
    ranks_meet(self);
    uint64_t before = __atomic_load_n(&counters[1], __ATOMIC_SEQ_CST);
    card_set(CARD(0, 1), "hold=1");
    ranks_meet(self);
    if (self->number == 0) {
        check_status(far_window_fetch_and_op(window, &one, &count, FAR_UINT64, FAR_SUM, 1, 0),
                     FAR_ERR_UNKNOWN_OUTCOME);
    } else {
        check_soon(__atomic_load_n(&counters[1], __ATOMIC_SEQ_CST) > before);
        check_ok(far_agent_revoke(self->agent, "rank0"));
    }
    ranks_meet(self);
    card_set(CARD(0, 1), "hold=0");
    ranks_readmit(self, 1, 0);
    check(__atomic_load_n(&counters[1], __ATOMIC_SEQ_CST) == before + 1);
    (void)far_window_release(window); /* it may report the addition again */
}

static void a_call_that_was_served_does_not_end_as_revoked(void)
{
    run_ranks(revoke_after_an_addition);
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(short_notifications_take_the_card_and_long_ones_do_not),
        TEST(more_notifications_than_slots_all_arrive),
        TEST(a_notification_arrives_once_when_its_rail_breaks),
        TEST(a_cancelled_notification_never_arrives_after_a_later_transfer),
        TEST(a_revoked_sender_is_told_and_newer_metadata_works_at_once),
        TEST(a_notification_that_was_served_does_not_end_as_revoked),
        TEST(the_sender_hears_of_a_notification_on_which_the_owner_closes),
        TEST(atomics_and_small_accesses_take_the_card_exactly_once),
        TEST(a_call_that_was_served_does_not_end_as_revoked),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
