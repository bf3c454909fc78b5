/* Bad input to a transfer names its cause, moves nothing and leaves the agent usable; and what a
 * transfer reports. */
#include "fixture.h"

#include <string.h>

enum { BLOCK = 64, BLOCKS = 100 };

struct ends {
    buffer *local;
    buffer *remote;
    far_agent *agent;
    far_peer *peer;
    far_list *ours;
    far_list *theirs;
};

static struct ends open_ends(void)
{
    struct ends ends = {.local = fixture_buffer("user", (uint64_t)BLOCK * BLOCKS),
                        .remote = fixture_buffer("owner", (uint64_t)BLOCK * BLOCKS)};
    node *user = ends.local->owner;
    ends.agent = user->agent;
    ends.peer = node_meet(user, ends.remote->owner);
    ends.ours = fixture_list(user, NULL, ends.local, 0, BLOCK, BLOCKS);
    ends.theirs = fixture_list(user, ends.peer, ends.remote, 0, BLOCK, BLOCKS);
    return ends;
}

static plan *some_moves(const struct ends *ends)
{
    plan *moves = plan_create(FAR_WRITE, ends->local, ends->peer, ends->remote, 10);
    plan_scatter(moves, 1, 200);
    return moves;
}

static void check_unharmed(const struct ends *ends)
{
    buffer_check(ends->local);
    buffer_check(ends->remote);
    plan_verify(some_moves(ends), NULL);
}

/* The check is vectorized, so the bad index takes every place in arrays of several lengths. */
static void an_index_out_of_bounds_is_named(void)
{
    static const int64_t wrong[] = {BLOCKS,    -1,        INT32_MAX,       INT32_MIN,
                                    INT64_MAX, INT64_MIN, INT64_C(1) << 32};
    struct ends ends = open_ends();
    for (size_t i = 0; i < FAR_COUNT(wrong); i++)
        for (size_t at = 0; at < 70; at++) {
            int64_t wide[80] = {0};
            int32_t narrow[80] = {0};
            wide[at] = wrong[i];
            narrow[at] = (int32_t)wrong[i];
            bool use_wide = narrow[at] != wide[at] || at % 2;
            const void *indices = use_wide ? (const void *)wide : narrow;
            bool local = at % 3;
            far_transfer_options options = {sizeof options,
                                            .flags = use_wide ? FAR_TRANSFER_INDICES_64 : 0};
            far_transfer *transfer = NULL;
            check_error(far_transfer_make(FAR_READ, ends.ours, local ? indices : NULL, ends.theirs,
                                          local ? NULL : indices, at + test_between(1, 10),
                                          &options, &transfer),
                        FAR_ERR_RANGE,
                        test_text("block %zu: the %s index %" PRId64, at,
                                  local ? "local" : "remote", wrong[i]));
            check(!transfer);
        }
    check_unharmed(&ends);
}

static void counts_beyond_the_lists_are_refused(void)
{
    struct ends ends = open_ends();
    far_transfer *transfer;
    check_error(far_transfer_make(FAR_READ, ends.ours, NULL, ends.theirs, NULL, BLOCKS + 1, NULL,
                                  &transfer),
                FAR_ERR_RANGE, "101");
    check_error(far_transfer_make(FAR_READ, ends.ours, NULL, ends.theirs, NULL,
                                  (size_t)FAR_MAX_BLOCKS + 1, NULL, &transfer),
                FAR_ERR_LIMIT, "2147483647");
    check_unharmed(&ends);
}

static void lists_that_do_not_pair_are_refused(void)
{
    struct ends ends = open_ends();
    far_list *shorter = fixture_list(ends.local->owner, ends.peer, ends.remote, 0, BLOCK - 1, 5);
    far_list *foreign = fixture_list(ends.remote->owner, NULL, ends.remote, 0, BLOCK, 5);
    far_transfer *transfer;
    check_error(far_transfer_make(FAR_WRITE, ends.ours, NULL, shorter, NULL, 5, NULL, &transfer),
                FAR_ERR_MISMATCH, "64 local and 63 remote");
    check_error(far_transfer_make(FAR_WRITE, ends.ours, NULL, foreign, NULL, 5, NULL, &transfer),
                FAR_ERR_INVALID, "different agents");
    check_error(
        far_transfer_make(FAR_WRITE, ends.theirs, NULL, ends.ours, NULL, 5, NULL, &transfer),
        FAR_ERR_INVALID, "local list");
    check_error(far_transfer_make(0, ends.ours, NULL, ends.theirs, NULL, 5, NULL, &transfer),
                FAR_ERR_INVALID, "FAR_READ");
    check_unharmed(&ends);
}

static void a_null_address_is_named(void)
{
    struct ends ends = open_ends();
    for (int remote = 0; remote <= 1; remote++) {
        plan *moves = some_moves(&ends);
        (remote ? moves->remote_blocks : moves->local_blocks)[3].address = 0;
        job *moving;
        check_error(job_try_create(moves, NULL, &moving), FAR_ERR_INVALID,
                    remote ? "remote block 3 has a null" : "local block 3 has a null");
    }
    check_unharmed(&ends);
}

static void bad_options_are_refused_and_change_nothing(void)
{
    struct ends ends = open_ends();
    const size_t size = sizeof(far_transfer_options);
    const struct {
        far_transfer_options options;
        far_status status;
        const char *words;
    } wrong[] = {
        {{0}, FAR_ERR_INVALID, "size"},
        {{size, .flags = 1U << 30}, FAR_ERR_INVALID, "flags"},
        {{size, .notification_length = 1}, FAR_ERR_INVALID, "notification"},
        {{size, .notification = "", .notification_length = SIZE_MAX}, FAR_ERR_LIMIT, "67108864"},
        {{size, .stream = &ends}, FAR_ERR_INVALID, "stream"},
        {{size, .paths = "ring,pigeon"}, FAR_ERR_INVALID, "'pigeon'"},
        {{size, .queue = ends.remote->owner->queue}, FAR_ERR_INVALID, "queue"},
    };
    plan *moves = some_moves(&ends);
    job *kept =
        job_create(moves, &(far_transfer_options){.notification = "x", .notification_length = 1});
    for (size_t i = 0; i < FAR_COUNT(wrong); i++) {
        far_transfer *transfer;
        check_error(far_transfer_make(FAR_READ, ends.ours, NULL, ends.theirs, NULL, 1,
                                      &wrong[i].options, &transfer),
                    wrong[i].status, wrong[i].words);
        check_error(far_transfer_configure(kept->transfer, &wrong[i].options), wrong[i].status,
                    wrong[i].words);
    }
    check_ok(job_post(kept));
    check_ok(job_wait(kept, PATIENCE));
    plan_apply(moves);
    note got;
    check_ok(node_receive(ends.remote->owner, 0, &got));
    check(strcmp(got.message, "x") == 0);
    check_unharmed(&ends);
}

#define check_null(call) check_error(call, FAR_ERR_INVALID, "null")

static void null_arguments_are_refused(void)
{
    struct ends ends = open_ends();
    far_agent *agent = ends.agent;
    far_queue *queue = ends.local->owner->queue;
    far_transfer *transfer = job_create(some_moves(&ends), NULL)->transfer;
    far_block block = buffer_block(ends.local, 0, 1);
    far_event event;
    size_t count;
    void *bytes;

    check_null(far_agent_create(NULL, NULL, NULL));
    check_null(far_agent_destroy(NULL));
    check_null(far_agent_describe(agent, NULL));
    check_null(far_agent_path(agent, 0, NULL));
    check_null(far_agent_revoke(agent, NULL));
    check_null(far_agent_metadata(agent, NULL, 0, NULL, &count));
    check_null(far_agent_metadata(agent, NULL, 0, &bytes, NULL));
    check_null(far_agent_queue(agent, NULL));
    check_null(far_memory_allocate(1, NULL));
    check_null(far_region_register(agent, &block, 1, NULL, NULL));
    check_null(far_region_deregister(NULL));
    check_null(far_region_describe(ends.local->region, NULL));
    check_null(far_peer_add(agent, NULL, 10, &ends.peer));
    check_null(far_peer_find(agent, NULL, &ends.peer));
    check_null(far_peer_remove(NULL));
    check_null(far_peer_describe(ends.peer, NULL));
    check_null(far_peer_regions(ends.peer, NULL, 1, &count));
    check_null(far_list_create(agent, NULL, FAR_KIND_HOST, &block, 1, NULL));
    check_null(far_list_release(NULL));
    check_null(far_list_describe(ends.ours, NULL));
    check_null(far_transfer_make(FAR_READ, NULL, NULL, ends.theirs, NULL, 1, NULL, &transfer));
    check_null(far_transfer_make(FAR_READ, ends.ours, NULL, ends.theirs, NULL, 1, NULL, NULL));
    check_null(far_transfer_create(agent, FAR_READ, &block, NULL, NULL, 1, NULL, &transfer));
    check_null(far_transfer_create(agent, FAR_READ, NULL, NULL, &block, 1, NULL, &transfer));
    check_null(far_transfer_configure(NULL, NULL));
    check_null(far_transfer_post(NULL));
    check_null(far_transfer_test(NULL));
    check_null(far_transfer_cancel(NULL));
    check_null(far_transfer_release(NULL));
    check_null(far_transfer_describe(transfer, NULL));
    check_null(far_transfer_results(transfer, 0, 1, NULL));
    check_null(far_notify(agent, ends.peer, NULL, 1));
    check_null(far_queue_create(agent, NULL));
    check_null(far_queue_release(NULL));
    check_null(far_queue_wait(queue, NULL, 1, 0, &count));
    check_null(far_queue_wait(queue, &event, 1, 0, NULL));
    check_null(far_queue_descriptor(queue, NULL));
    check_null(far_option_parse(NULL, "threads", "1"));
    check_null(far_option_describe(NULL, 0, NULL));
    far_free(NULL);
    check_unharmed(&ends);
}

static void a_transfer_that_was_never_posted_has_no_outcome(void)
{
    struct ends ends = open_ends();
    job *made = job_create(some_moves(&ends), NULL);
    far_status result;
    check_error(job_wait(made, FAR_FOREVER), FAR_ERR_INVALID, "posted");
    check_status(far_transfer_results(made->transfer, 0, 1, &result), FAR_ERR_INVALID);
    check_ok(job_cancel(made));
    outcome told = job_outcome(made);
    check(told.state == FAR_STATE_MADE && !*told.path && !*told.message && told.bytes_done == 0);
    check_unharmed(&ends);
}

static void an_ended_transfer_reports_its_figures(void)
{
    struct ends ends = open_ends();
    plan *moves = some_moves(&ends);
    uint64_t before = far_now();
    job *moving = job_start(moves, NULL);
    check_ok(job_wait(moving, FAR_FOREVER));
    uint64_t after = far_now();

    far_transfer_info info = FAR_INIT(info);
    check_ok(far_transfer_describe(moving->transfer, &info));
    check(info.state == FAR_STATE_ENDED && info.status == FAR_OK && info.cause == FAR_OK);
    check(info.blocks == moves->count && info.bytes == moves->bytes &&
          info.bytes_done == info.bytes);
    check(*info.path && *info.reason && !*info.message);
    check(before <= info.posted_at && info.posted_at + info.transfer_time <= after);
    check(info.post_time > 0 && info.post_time <= info.transfer_time);

    far_status results[2];
    check_status(far_transfer_results(moving->transfer, moves->count - 1, 2, results),
                 FAR_ERR_RANGE);
    check_status(far_transfer_results(moving->transfer, SIZE_MAX, 2, results), FAR_ERR_RANGE);

    buffer_close(ends.remote);
    check_ok(job_post(moving));
    check_status(job_wait(moving, PATIENCE), FAR_ERR_STALE);
    far_agent_info totals = node_describe(ends.local->owner);
    check(totals.transfers_done == 1 && totals.transfers_failed == 1);
    check(totals.bytes_done == moves->bytes);
}

static void a_transfer_with_no_allowed_path_says_why(void)
{
    struct ends ends = open_ends();
    outcome ended = plan_run(some_moves(&ends), &(far_transfer_options){.paths = "file"});
    check(ended.status == FAR_ERR_NO_PATH && strstr(ended.message, "host memory"));
    check_unharmed(&ends);
}

static void fail_in_own_words(unsigned number, void *agent)
{
    const char *const names[] = {"north", "south", "east", "west"};
    far_peer *peer;
    for (int round = 0; round < 1000; round++)
        check_error(far_peer_find(agent, names[number], &peer), FAR_ERR_NOT_FOUND, names[number]);
}

static void each_thread_has_its_own_last_error(void)
{
    far_agent *agent = node_start(NULL, "user", NULL)->agent;
    check_status(far_agent_revoke(agent, ""), FAR_ERR_INVALID);
    test_threads(4, fail_in_own_words, agent);
    check(test_error_says("1 to 255 bytes"));
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(an_index_out_of_bounds_is_named),
        TEST(counts_beyond_the_lists_are_refused),
        TEST(lists_that_do_not_pair_are_refused),
        TEST(a_null_address_is_named),
        TEST(bad_options_are_refused_and_change_nothing),
        TEST(null_arguments_are_refused),
        TEST(a_transfer_that_was_never_posted_has_no_outcome),
        TEST(an_ended_transfer_reports_its_figures),
        TEST(a_transfer_with_no_allowed_path_says_why),
        TEST(each_thread_has_its_own_last_error),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
