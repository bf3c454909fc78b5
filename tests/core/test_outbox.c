/* Posted notifications arrive once and in order, whatever becomes of their sender meanwhile. */
#include "harness/plan.h"

#include <stdatomic.h>
#include <string.h>

struct ends {
    node *sender;
    node *receiver;
    far_peer *peer;
};

/* Notifications `first` to `first + count`, each of `length` bytes that depend on its number. */
struct series {
    far_agent *agent;
    far_peer *peer;
    far_queue *queue;
    uint32_t first;
    uint32_t count;
    size_t length;
};

static void fill(uint8_t *message, size_t length, uint32_t number)
{
    memset(message, (int)number, length);
    for (uint32_t at = 0; at + sizeof at <= length; at += 1021)
        memcpy(message + at, &(uint32_t){number + at}, sizeof at);
}

/* Stops at the first refusal, and leaves the number of those that were accepted in `count`. */
static far_status post_here(void *argument)
{
    struct series *series = argument;
    uint8_t *message = test_memory(series->length + 1, 1);
    for (uint32_t wanted = series->count, i = series->count = 0; i < wanted; i++) {
        fill(message, series->length, series->first + i);
        FAR_TRY(far_notify_post(series->agent, series->peer, message, series->length));
        series->count++;
    }
    return FAR_OK;
}

static far_status receive_here(void *argument)
{
    const struct series *series = argument;
    uint8_t *message = test_memory(series->length + 1, 1);
    for (uint32_t i = 0; i < series->count; i++) {
        far_event event;
        size_t count;
        far_status status = far_queue_wait(series->queue, &event, 1, PATIENCE, &count);
        check_that(status == FAR_OK, "%u of %u notifications came", i, series->count);
        fill(message, series->length, series->first + i);
        check_that(event.notification->length == series->length &&
                       memcmp(event.notification->message, message, series->length + 1) == 0,
                   "notification %u is not the one that was posted", series->first + i);
        far_free(event.notification);
    }
    return FAR_OK;
}

static far_status try_post(const struct ends *ends, struct series *series)
{
    series->agent = ends->sender->agent;
    series->peer = ends->peer;
    return process_call(ends->sender->home, post_here, series, sizeof *series);
}

static void post(const struct ends *ends, uint32_t first, uint32_t count, size_t length)
{
    check_ok(try_post(ends, &(struct series){.first = first, .count = count, .length = length}));
}

static void receive(const struct ends *ends, uint32_t first, uint32_t count, size_t length)
{
    struct series series = {NULL, NULL, ends->receiver->queue, first, count, length};
    check_ok(process_call(ends->receiver->home, receive_here, &series, sizeof series));
}

static void check_no_more(const struct ends *ends)
{
    note got;
    check_status(node_receive(ends->receiver, 50 * FAR_MILLISECOND, &got), FAR_PENDING);
}

static struct ends meet(process *sender_home, const char *options)
{
    const char *all = test_text("%s %s", (const char *)test_data(), options);
    struct ends ends = {node_start(sender_home, "sender", all),
                        node_start(process_start(NULL), "receiver", all), NULL};
    ends.peer = node_meet(ends.sender, ends.receiver);
    return ends;
}

static struct ends connect_ends(process *sender_home, const char *options)
{
    struct ends ends = meet(sender_home, options);
    check_ok(node_notify(ends.sender, ends.peer, "", 0));
    receive(&ends, 0, 1, 0);
    return ends;
}

static void they_arrive_in_order_from_the_first(void)
{
    struct ends ends = meet(NULL, "");
    post(&ends, 0, 5000, 9);
    post(&ends, 5000, 100, 40001);
    check_ok(far_notify_flush(ends.sender->agent, ends.peer, PATIENCE));
    check(node_describe(ends.receiver).notifications_received == 5100);
    receive(&ends, 0, 5000, 9);
    receive(&ends, 5000, 100, 40001);
    check_no_more(&ends);
    check(node_describe(ends.sender).transfers_done == 0);
}

static void the_longest_arrives_either_way(void)
{
    struct ends ends = meet(NULL, "");
    uint8_t *message = test_memory(FAR_MAX_NOTIFICATION + 1, 1);
    fill(message, FAR_MAX_NOTIFICATION, 7);
    check_ok(far_notify(ends.sender->agent, ends.peer, message, FAR_MAX_NOTIFICATION));
    check_ok(far_notify_post(ends.sender->agent, ends.peer, message, FAR_MAX_NOTIFICATION));
    check_status(far_notify_post(ends.sender->agent, ends.peer, message, FAR_MAX_NOTIFICATION + 1),
                 FAR_ERR_LIMIT);
    receive(&ends, 7, 1, FAR_MAX_NOTIFICATION);
    receive(&ends, 7, 1, FAR_MAX_NOTIFICATION);
}

static void a_pause_longer_than_the_timeout_loses_none(void)
{
    struct ends ends = meet(NULL, "timeout=50ms");
    for (uint32_t round = 0; round < 2; round++) { /* before it has connected, and after */
        process_stop(ends.receiver->home);
        for (uint32_t i = 0; i < 10; i++, test_sleep(40 * FAR_MILLISECOND))
            post(&ends, i * 100, 100, 20);
        process_resume(ends.receiver->home);
        receive(&ends, 0, 1000, 20);
    }
    check_no_more(&ends);
}

static void they_outlive_a_sender_that_is_killed(void)
{
    struct ends ends = connect_ends(process_start(NULL), "");
    process_stop(ends.receiver->home);
    post(&ends, 0, 5000, 16);
    post(&ends, 5000, 2, 100000);
    process_kill(ends.sender->home);
    process_resume(ends.receiver->home);
    receive(&ends, 0, 5000, 16);
    receive(&ends, 5000, 2, 100000);
    check_no_more(&ends);
}

static void they_pass_transfers_that_wait_for_a_stopped_peer(void)
{
    enum { BYTES = 64 * FAR_KIB };
    struct ends ends = meet(process_start(NULL), "");
    buffer *local = buffer_create(ends.sender, &host_medium, BYTES);
    buffer *remote = buffer_create(ends.receiver, &host_medium, BYTES);
    buffer_open(local, 0);
    buffer_open(remote, 0);
    ends.peer = node_meet(ends.sender, ends.receiver);
    plan *moves = plan_create(FAR_WRITE, local, ends.peer, remote, 1);
    plan_add(moves, 0, 0, BYTES);
    plan_verify(moves, NULL);

    process_stop(ends.receiver->home);
    for (unsigned i = 0; i < 300; i++)
        (void)job_start(moves, NULL);
    post(&ends, 0, 2, 200000);
    post(&ends, 0, 1000, 16);
    process_kill(ends.sender->home);
    process_resume(ends.receiver->home);
    receive(&ends, 0, 2, 200000);
    receive(&ends, 0, 1000, 16);
}

static void closing_waits_for_a_peer_that_runs(void)
{
    struct ends ends = connect_ends(NULL, "");
    post(&ends, 0, 20, FAR_MIB);
    node_destroy(ends.sender);
    receive(&ends, 0, 20, FAR_MIB);
}

static void what_waits_is_bounded_and_leaves_room_for_other_peers(void)
{
    struct ends ends = connect_ends(NULL, "notification_memory=4M");
    process_stop(ends.receiver->home);
    struct series series = {.count = 1000, .length = 64 * FAR_KIB};
    check_error(try_post(&ends, &series), FAR_ERR_LIMIT, "notification_memory");
    check_that(series.count >= 30 && series.count <= 32, "%u were accepted", series.count);

    struct ends others = {ends.sender, node_start(NULL, "other", test_data()), NULL};
    others.peer = node_meet(others.sender, others.receiver);
    post(&others, 0, 10, 64 * FAR_KIB);
    receive(&others, 0, 10, 64 * FAR_KIB);

    process_resume(ends.receiver->home);
    receive(&ends, 0, series.count, 64 * FAR_KIB);
    check_ok(far_notify_flush(ends.sender->agent, ends.peer, PATIENCE));
    post(&ends, 0, 1, 64 * FAR_KIB);
    receive(&ends, 0, 1, 64 * FAR_KIB);
    check_no_more(&ends);
}

static void a_full_queue_only_delays_them(void)
{
    const char *options = test_data();
    struct ends ends = {
        node_start(NULL, "sender", options),
        node_start(NULL, "receiver", test_text("%s notification_memory=64k log=error", options)),
        NULL};
    ends.peer = node_meet(ends.sender, ends.receiver);
    post(&ends, 0, 300, 1000);
    post(&ends, 300, 1, 200000); /* larger than the whole queue */
    check_status(far_notify_flush(ends.sender->agent, ends.peer, 100 * FAR_MILLISECOND),
                 FAR_PENDING);
    check(node_describe(ends.receiver).notifications_received <= 66);
    receive(&ends, 0, 300, 1000);
    receive(&ends, 300, 1, 200000);
    check_no_more(&ends);
    check(node_describe(ends.receiver).notifications_dropped == 0);
}

static void closing_waits_for_a_peer_that_has_made_room(void)
{
    const char *options = test_data();
    struct ends ends = {
        node_start(NULL, "sender", options),
        node_start(NULL, "receiver", test_text("%s notification_memory=1M log=error", options)),
        NULL};
    ends.peer = node_meet(ends.sender, ends.receiver);
    post(&ends, 0, 18, 100000);
    check_soon(node_describe(ends.receiver).notifications_received == 10);
    test_sleep(600 * FAR_MILLISECOND); /* the sender asks ever more rarely */
    receive(&ends, 0, 10, 100000);
    node_destroy(ends.sender);
    receive(&ends, 10, 8, 100000);
}

/* On one host all of a notification leaves at once, so only tcp can be stopped halfway. */
static void a_sender_that_stops_halfway_does_not_keep_the_queue(void)
{
    bool posted = test_data();
    struct ends ends = {
        node_start(process_start(NULL), "sender", "paths=tcp"),
        node_start(process_start(NULL), "receiver", "paths=tcp notification_memory=4M log=error"),
        NULL};
    struct ends others = {node_start(NULL, "other", "paths=tcp"), ends.receiver, NULL};
    ends.peer = node_meet(ends.sender, ends.receiver);
    others.peer = node_meet(others.sender, others.receiver);
    post(&ends, 0, 1, 0);
    receive(&ends, 0, 1, 0);
    process_stop(ends.receiver->home);
    post(&ends, 7, 1, FAR_MAX_NOTIFICATION);
    process_stop(ends.sender->home);
    process_resume(ends.receiver->home);
    check_no_more(&ends);

    if (posted)
        post(&others, 0, 1, 0);
    else
        check_soon(node_notify(others.sender, others.peer, "", 0) == FAR_OK);
    receive(&others, 0, 1, 0);
    process_resume(ends.sender->home);
    receive(&ends, 7, 1, FAR_MAX_NOTIFICATION);
    check_no_more(&ends);
}

static void an_agent_s_own_empty_queue_takes_any_size(void)
{
    node *self = node_start(NULL, "self", "notification_memory=64k log=error");
    struct ends ends = {self, self, NULL};
    post(&ends, 0, 1, 200000);
    check_status(far_notify_post(self->agent, NULL, "x", 1), FAR_ERR_LIMIT);
    receive(&ends, 0, 1, 200000);
}

static void they_outlive_the_removal_of_their_peer(void)
{
    struct ends ends = meet(NULL, "");
    blob metadata = node_metadata(ends.receiver, NULL, 0);
    for (uint32_t round = 0; round < 2; round++) { /* before it has connected, and after */
        process_stop(ends.receiver->home);
        for (uint32_t i = 0; i < 3; i++) {
            post(&ends, i * 50, 50, 100000);
            check_ok(far_peer_remove(ends.peer));
            check(node_describe(ends.sender).peers == 0);
            ends.peer = i < 2 ? node_load(ends.sender, metadata) : NULL;
        }
        process_resume(ends.receiver->home);
        receive(&ends, 0, 150, 100000);
        check_no_more(&ends);
        check_soon(node_describe(ends.receiver).sessions == 0);

        ends.peer = node_load(ends.sender, metadata);
        check_ok(node_notify(ends.sender, ends.peer, "", 0));
        receive(&ends, 0, 1, 0);
    }
}

static void a_dead_peer_refuses_them(void)
{
    struct ends ends = connect_ends(NULL, "log=error");
    process_kill(ends.receiver->home);
    check_soon(far_notify_post(ends.sender->agent, ends.peer, "x", 1) == FAR_ERR_PEER_LOST);
    check(test_error_says("receiver"));
}

struct race {
    struct ends ends;
    atomic_bool over;
    far_status statuses[2];
};

static void post_or_flush(unsigned thread, void *shared)
{
    struct race *race = shared;
    far_agent *agent = race->ends.sender->agent;
    if (thread == 0) {
        test_sleep(FAR_MILLISECOND);
        race->statuses[0] = far_notify_post(agent, race->ends.peer, "x", 1);
        race->over = true;
    }
    while (!race->over)
        race->statuses[1] = far_notify_flush(agent, race->ends.peer, FAR_SECOND);
}

static void a_flush_does_not_wait_for_one_that_was_refused(void)
{
    struct ends ends = meet(NULL, "log=error");
    blob metadata = node_metadata(ends.receiver, NULL, 0);
    process_kill(ends.receiver->home);
    unsigned refusals = 0;
    for (uint64_t until = far_now() + PATIENCE; refusals < 5 && far_now() < until;) {
        struct race race = {.ends.sender = node_start(NULL, "sender", test_data())};
        race.ends.peer = node_load(race.ends.sender, metadata);
        test_threads(2, post_or_flush, &race);
        check(race.statuses[0] == FAR_OK || race.statuses[1] == FAR_OK);
        refusals += race.statuses[0] != FAR_OK;
        node_destroy(race.ends.sender);
    }
    check(refusals > 0);
}

static void flush_or_remove(unsigned thread, void *shared)
{
    const struct ends *ends = shared;
    if (thread == 0) {
        check_status(far_notify_flush(ends->sender->agent, ends->peer, PATIENCE), FAR_ERR_CLOSED);
    } else {
        test_sleep(100 * FAR_MILLISECOND);
        check_ok(far_peer_remove(ends->peer));
    }
}

static void removing_a_peer_ends_a_flush(void)
{
    struct ends ends = connect_ends(NULL, "");
    far_transfer *keeper; /* of the peer's handle, in case the flush comes late */
    check_ok(far_transfer_create(ends.sender->agent, FAR_WRITE, NULL, ends.peer, NULL, 0, NULL,
                                 &keeper));
    process_stop(ends.receiver->home);
    post(&ends, 0, 3, 5);
    uint64_t began = far_now();
    test_threads(2, flush_or_remove, &ends);
    check(far_now() - began < PATIENCE);
    check_ok(far_transfer_release(keeper));
    process_resume(ends.receiver->home);
    receive(&ends, 0, 3, 5);
}

static void a_revoked_sender_is_told_until_it_has_new_metadata(void)
{
    struct ends ends = connect_ends(NULL, "log=error");
    check_ok(node_revoke(ends.receiver, "sender"));
    far_status status = far_notify_post(ends.sender->agent, ends.peer, "x", 1);
    if (status == FAR_OK)
        status = far_notify_flush(ends.sender->agent, ends.peer, PATIENCE);
    check_status(status, FAR_ERR_REVOKED);
    check_soon(far_notify_post(ends.sender->agent, ends.peer, "x", 1) == FAR_ERR_REVOKED);
    check_soon(far_notify_flush(ends.sender->agent, ends.peer, PATIENCE) == FAR_OK);

    node_meet(ends.sender, ends.receiver);
    post(&ends, 0, 3, 5);
    receive(&ends, 0, 3, 5);
    check_no_more(&ends);
}

enum { THREADS = 4, EACH = 2000 };

static void post_from_thread(unsigned thread, void *shared)
{
    const struct ends *ends = shared;
    for (uint32_t number = thread * EACH; number < (thread + 1) * EACH; number++)
        check_ok(far_notify_post(ends->sender->agent, ends->peer, &number, sizeof number));
}

static void each_thread_s_arrive_in_its_order(void)
{
    struct ends ends = {node_start(NULL, "sender", test_data()),
                        node_start(NULL, "receiver", test_data()), NULL};
    ends.peer = node_meet(ends.sender, ends.receiver);
    test_threads(THREADS, post_from_thread, &ends);
    uint32_t next[THREADS] = {0};
    for (unsigned i = 0; i < THREADS * EACH; i++) {
        note got;
        uint32_t number;
        check_ok(node_receive(ends.receiver, PATIENCE, &got));
        memcpy(&number, got.message, sizeof number);
        check(number < THREADS * EACH && number % EACH == next[number / EACH]++);
    }
    check_no_more(&ends);
}

#define ON_EACH_PATH(function)                                                                     \
    {#function "/shm", function, ""},                                                              \
    {                                                                                              \
#function "/tcp", function, "paths=tcp"                                                    \
    }

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        ON_EACH_PATH(they_arrive_in_order_from_the_first),
        ON_EACH_PATH(the_longest_arrives_either_way),
        ON_EACH_PATH(a_pause_longer_than_the_timeout_loses_none),
        ON_EACH_PATH(they_outlive_a_sender_that_is_killed),
        {"they_outlive_a_sender_that_is_killed/tls", they_outlive_a_sender_that_is_killed,
         "paths=tcp tls=on"},
        ON_EACH_PATH(they_pass_transfers_that_wait_for_a_stopped_peer),
        ON_EACH_PATH(closing_waits_for_a_peer_that_runs),
        ON_EACH_PATH(what_waits_is_bounded_and_leaves_room_for_other_peers),
        ON_EACH_PATH(a_full_queue_only_delays_them),
        ON_EACH_PATH(closing_waits_for_a_peer_that_has_made_room),
        {"a_sender_that_stops_halfway_does_not_keep_the_queue/posted",
         a_sender_that_stops_halfway_does_not_keep_the_queue, "posted"},
        {"a_sender_that_stops_halfway_does_not_keep_the_queue/confirmed",
         a_sender_that_stops_halfway_does_not_keep_the_queue, NULL},
        TEST(an_agent_s_own_empty_queue_takes_any_size),
        ON_EACH_PATH(they_outlive_the_removal_of_their_peer),
        ON_EACH_PATH(a_dead_peer_refuses_them),
        ON_EACH_PATH(a_flush_does_not_wait_for_one_that_was_refused),
        ON_EACH_PATH(removing_a_peer_ends_a_flush),
        ON_EACH_PATH(a_revoked_sender_is_told_until_it_has_new_metadata),
        ON_EACH_PATH(each_thread_s_arrive_in_its_order),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
