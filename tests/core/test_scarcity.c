/* The steady state allocates nothing, and running out of memory or descriptors anywhere is an error
 * that leaks nothing. */
#include "core/agent.h"

#include "fixture.h"

#include "harness/allocator.h"
#include "harness/census.h"
#include "harness/gathering.h"

#include <farcopy/window.h>

#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

static void move_often(far_list *ours, far_list *theirs, const plan *moves, const uint32_t *order,
                       const far_transfer_options *options)
{
    for (unsigned round = 0; round < 60; round++) {
        far_operation operation = round % 2 ? FAR_READ : FAR_WRITE;
        size_t count = round % 3 ? 1 : fixture_describe(ours).blocks;
        far_transfer *transfer;
        check_ok(
            far_transfer_make(operation, ours, order, theirs, order, count, options, &transfer));
        check_ok(fixture_finish(transfer));
        check_ok(far_transfer_create(moves->local->owner->agent, operation, moves->local_blocks,
                                     moves->peer, moves->remote_blocks, moves->count, options,
                                     &transfer));
        check_ok(fixture_finish(transfer));
    }
}

/* Both agents are in this process, so the owner's allocations count too. Pools grow with the most
 * that was ever in flight, which depends on timing: so it waits for one spell without any. */
static void check_steady_state(const medium *kind, const char *path)
{
    enum { BLOCK = 1024, COUNT = 1024 };
    buffer *sides[2];
    for (size_t i = 0; i < FAR_COUNT(sides); i++) {
        node *agent = node_start(NULL, "side", test_text("paths=%s", path));
        sides[i] = buffer_create(agent, kind, (uint64_t)BLOCK * COUNT);
        buffer_open(sides[i], 0);
    }
    node *user = sides[0]->owner;
    far_peer *peer = node_meet(user, sides[1]->owner);
    far_list *ours = fixture_list(user, NULL, sides[0], 0, BLOCK, COUNT);
    far_list *theirs = fixture_list(user, peer, sides[1], 0, BLOCK, COUNT);
    const uint32_t *order = test_permutation(COUNT);
    plan *moves = plan_create(FAR_READ, sides[0], peer, sides[1], 100);
    plan_scatter(moves, 1, 5000);
    far_transfer_options options = {sizeof options, .queue = user->queue};

    for (int spell = 0;; spell++) {
        uint64_t before = allocator_calls();
        move_often(ours, theirs, moves, order, &options);
        uint64_t calls = allocator_calls() - before;
        check(spell > 0 || calls > 0); /* the count works */
        if (calls == 0)
            return;
        check_that(spell < 10, "120 transfers still allocate %" PRIu64 " times", calls);
    }
}

static void mapped_transfers_allocate_nothing(void)
{
    check_steady_state(&mapped_medium, "mapped");
}

static void cma_transfers_allocate_nothing(void)
{
    check_steady_state(&host_medium, "cma");
}

static void ring_transfers_allocate_nothing(void)
{
    check_steady_state(&host_medium, "ring");
}

/* ---- A whole life, in which any step may fail ---- */

enum { BYTES = 1 << 20, PIECE = 4096, PIECES = BYTES / PIECE };

struct life {
    const char *paths;
    far_agent *agents[2];
    void *memory[2];
    far_list *lists[2];
    far_queue *queue;
    void *blob;
};

static far_status open_side(struct life *life, size_t side)
{
    far_agent_options options = {sizeof options, .paths = life->paths, .timeout = 2 * FAR_SECOND,
                                 .log = "off"};
    far_region *region;
    FAR_TRY(far_agent_create(side ? "owner" : "user", &options, &life->agents[side]));
    FAR_TRY(far_memory_allocate(BYTES, &life->memory[side]));
    return far_region_register(life->agents[side], life->memory[side], BYTES, NULL, &region);
}

static far_status live(struct life *life)
{
    far_peer *peers[2] = {NULL, NULL};
    size_t length;
    int descriptor;
    FAR_TRY(open_side(life, 0));
    FAR_TRY(open_side(life, 1));
    FAR_TRY(far_agent_metadata(life->agents[1], NULL, 0, &life->blob, &length));
    FAR_TRY(far_peer_add(life->agents[0], life->blob, length, &peers[1]));
    for (size_t side = 0; side < 2; side++) {
        far_run run = {(uintptr_t)life->memory[side], PIECE, 0, PIECE, PIECES};
        FAR_TRY(far_list_create_runs(life->agents[0], peers[side], FAR_KIND_HOST, &run, 1,
                                     &life->lists[side]));
    }
    FAR_TRY(far_queue_create(life->agents[0], &life->queue));
    FAR_TRY(far_queue_descriptor(life->queue, &descriptor));

    far_transfer_options options = {sizeof options, .notification = "x", .notification_length = 1,
                                    .queue = life->queue};
    for (far_operation operation = FAR_READ; operation <= FAR_WRITE; operation++) {
        far_transfer *transfer;
        test_random_bytes(life->memory[operation == FAR_READ], BYTES);
        FAR_TRY(far_transfer_make(operation, life->lists[0], NULL, life->lists[1], NULL, PIECES,
                                  &options, &transfer));
        FAR_TRY(fixture_finish(transfer));
        check(bytes_differ_at(life->memory[0], life->memory[1], BYTES) == BYTES);
    }
    return far_agent_revoke(life->agents[1], "user");
}

/* Taking down must work with nothing to spare. */
static far_status live_and_die(const char *paths)
{
    struct life life = {.paths = paths};
    far_fail(FAR_OK, "%s", "");
    far_status status = live(&life);
    check_that(status == FAR_OK || *far_last_error(), "'%s' came without a message",
               far_status_name(status));
    far_free(life.blob);
    if (life.queue)
        check_ok(far_queue_release(life.queue));
    for (size_t side = 0; side < 2; side++) {
        if (life.lists[side])
            check_ok(far_list_release(life.lists[side]));
        if (life.agents[side])
            check_ok(far_agent_destroy(life.agents[side]));
        if (life.memory[side])
            check_ok(far_memory_free(life.memory[side]));
    }
    return status;
}

/* ---- The same for posted notifications, some of which outlast their peer's row ---- */

enum { NOTES = 6, QUEUED_NOTES = 2, NOTE_BYTES = 50000 };

struct exchange {
    far_agent *agents[2];
    far_queue *queue;
    void *blob;
    size_t blob_length;
    int accepted;
    bool given_up;
    uint8_t message[NOTE_BYTES];
};

static far_status post_and_remove(struct exchange *exchange)
{
    far_peer *peer;
    FAR_TRY(far_peer_add(exchange->agents[0], exchange->blob, exchange->blob_length, &peer));
    far_status status = FAR_OK;
    for (unsigned i = 0; i < NOTES / 2 && status == FAR_OK; i++) {
        memset(exchange->message, exchange->accepted, NOTE_BYTES);
        status = far_notify_post(exchange->agents[0], peer, exchange->message, NOTE_BYTES);
        exchange->accepted += status == FAR_OK;
    }
    check_ok(far_peer_remove(peer));

    far_peers *peers = &exchange->agents[0]->peers;
    far_lock(&peers->lock);
    exchange->given_up = exchange->accepted > QUEUED_NOTES && !peers->lingering.count;
    far_unlock(&peers->lock);
    return exchange->given_up ? FAR_ERR_NO_MEMORY : status;
}

/* The queue fills up, so some are still in the outbox at each removal. */
static far_status send_notifications(struct exchange *exchange, const char *paths)
{
    far_agent_options options = {sizeof options, .paths = paths, .log = "off"};
    FAR_TRY(far_agent_create("sender", &options, &exchange->agents[0]));
    options.notification_memory = QUEUED_NOTES * NOTE_BYTES + NOTE_BYTES / 2;
    FAR_TRY(far_agent_create("receiver", &options, &exchange->agents[1]));
    FAR_TRY(far_agent_queue(exchange->agents[1], &exchange->queue));
    FAR_TRY(
        far_agent_metadata(exchange->agents[1], NULL, 0, &exchange->blob, &exchange->blob_length));
    FAR_TRY(post_and_remove(exchange));
    return post_and_remove(exchange);
}

/* Unless the removal itself lacks memory, each that was accepted arrives, once and in order. */
static far_status post_and_die(const char *paths)
{
    struct exchange exchange = {0};
    far_status status = send_notifications(&exchange, paths);
    for (int i = 0; i < exchange.accepted && !exchange.given_up; i++) {
        far_event event;
        size_t count;
        check_that(far_queue_wait(exchange.queue, &event, 1, PATIENCE, &count) == FAR_OK,
                   "%d of %d notifications came", i, exchange.accepted);
        memset(exchange.message, i, NOTE_BYTES);
        check(event.notification->length == NOTE_BYTES &&
              memcmp(event.notification->message, exchange.message, NOTE_BYTES) == 0);
        far_free(event.notification);
    }
    far_free(exchange.blob);
    for (size_t side = 0; side < 2; side++)
        if (exchange.agents[side])
            check_ok(far_agent_destroy(exchange.agents[side]));
    if (exchange.queue) {
        check(exchange.given_up || far_queue_wait(exchange.queue, &(far_event){0}, 1, 0,
                                                  &(size_t){0}) == FAR_ERR_CLOSED);
        check_ok(far_queue_release(exchange.queue));
    }
    return status;
}

/* ---- The same for two ranks and their windows ---- */

struct ranks {
    const char *paths;
    gathering gathering;
    far_status statuses[2];
};

struct rank {
    struct ranks *both;
    unsigned number;
    far_agent *agent;
    far_group *group;
    far_window *windows[2];
    uint64_t memory[PIECE];
};

static int gather(void *context, const void *own, void *all, size_t length)
{
    struct rank *self = context;
    return gathering_join(&self->both->gathering, self->number, 2, own, all, length);
}

static far_status use_window(far_window *window, uint32_t other)
{
    static const uint64_t five = 5;
    uint64_t before;
    FAR_TRY(far_window_lock(window, other, FAR_LOCK_EXCLUSIVE));
    FAR_TRY(far_window_put(window, &five, sizeof five, other, 0, NULL));
    FAR_TRY(far_window_unlock(window, other));
    FAR_TRY(far_window_accumulate(window, &five, 1, FAR_UINT64, FAR_SUM, other, 0));
    FAR_TRY(far_window_fence(window));
    FAR_TRY(far_window_swap(window, &five, &before, FAR_UINT64, other, 0));
    check(before == 10);
    return far_window_fence(window);
}

static far_status live_as_a_rank(struct rank *self)
{
    far_agent_options options = {sizeof options, .paths = self->both->paths, .log = "off",
                                 .timeout = 2 * FAR_SECOND};
    void *address;
    FAR_TRY(far_agent_create(NULL, &options, &self->agent));
    FAR_TRY(far_group_create(self->agent, self->number, 2, gather, self,
                             &(far_group_options){sizeof(far_group_options), .timeout = PATIENCE},
                             &self->group));
    FAR_TRY(far_window_allocate(self->group, PIECE, &address, &self->windows[0]));
    FAR_TRY(far_window_create(self->group, self->memory, sizeof self->memory, &self->windows[1]));
    FAR_TRY(use_window(self->windows[0], !self->number));
    return use_window(self->windows[1], !self->number);
}

static void run_rank(unsigned number, void *both)
{
    struct rank self = {.both = both, .number = number};
    uint64_t began = far_now();
    self.both->statuses[number] = live_as_a_rank(&self);
    check_that(self.both->statuses[number] != FAR_ERR_TIMEOUT || far_now() - began < PATIENCE,
               "a rank waited for one that had gone: %s", far_last_error());
    self.both->gathering.abandoned = true;
    for (size_t i = 0; i < FAR_COUNT(self.windows); i++)
        if (self.windows[i])
            check_ok(far_window_release(self.windows[i]));
    if (self.group)
        check_ok(far_group_release(self.group));
    if (self.agent)
        check_ok(far_agent_destroy(self.agent));
}

static far_status live_and_die_as_ranks(const char *paths)
{
    struct ranks both = {.paths = paths};
    test_threads(2, run_rank, &both);
    return both.statuses[both.statuses[0] == FAR_OK];
}

/* ---- Running short ---- */

struct story {
    far_status (*run)(const char *paths);
    const char *paths;
};

static const struct story mapped = {live_and_die, "mapped"};
static const struct story ring = {live_and_die, "ring"};
static const struct story tcp = {live_and_die, "tcp"};
static const struct story posted = {post_and_die, "ring"};
static const struct story posted_on_tcp = {post_and_die, "tcp"};
static const struct story windows = {live_and_die_as_ranks, "mapped,cma,ring"};

static far_status run_story(void)
{
    const struct story *story = test_data();
    return story->run(story->paths);
}

static void any_allocation_may_fail(void)
{
    check_ok(run_story());
    unsigned descriptors = census_descriptors(getpid());
    unsigned mappings = census_mappings(getpid());
    unsigned failures = 0;
    for (uint64_t spared = 0;; spared++) {
        allocator_fail(spared, 1);
        far_status status = run_story();
        bool struck = allocator_relent() > 0;
        check_that(census_descriptors(getpid()) <= descriptors &&
                       census_mappings(getpid()) <= mappings,
                   "something leaks when allocation %" PRIu64 " fails", spared);
        failures += status != FAR_OK;
        if (!struck) {
            check_ok(status);
            break;
        }
    }
    check(failures > 20);
}

static void restore_limit(void *limit)
{
    check(setrlimit(RLIMIT_NOFILE, limit) == 0);
}

static void descriptors_may_run_out_anywhere(void)
{
    check_ok(run_story());
    struct rlimit *usual = test_memory(1, sizeof *usual);
    check(getrlimit(RLIMIT_NOFILE, usual) == 0);
    test_defer(restore_limit, usual);
    unsigned descriptors = census_descriptors(getpid());
    far_status status = FAR_ERR_LIMIT;
    for (rlim_t most = descriptors; status != FAR_OK; most++) {
        check(most < descriptors + 100);
        check(setrlimit(RLIMIT_NOFILE, &(struct rlimit){most, usual->rlim_max}) == 0);
        status = run_story();
        restore_limit(usual);
        check_that(census_descriptors(getpid()) <= descriptors, "a limit of %ju leaks some",
                   (uintmax_t)most);
    }
}

#define ON(function, story)                                                                        \
    {                                                                                              \
#function "/" #story, (function), &(story)                                                 \
    }

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(mapped_transfers_allocate_nothing),
        TEST(cma_transfers_allocate_nothing),
        TEST(ring_transfers_allocate_nothing),
        ON(any_allocation_may_fail, mapped),
        ON(any_allocation_may_fail, ring),
        ON(any_allocation_may_fail, tcp),
        ON(any_allocation_may_fail, posted),
        {"any_allocation_may_fail/posted/tcp", any_allocation_may_fail, &posted_on_tcp},
        ON(any_allocation_may_fail, windows),
        ON(descriptors_may_run_out_anywhere, mapped),
        ON(descriptors_may_run_out_anywhere, ring),
        ON(descriptors_may_run_out_anywhere, tcp),
        ON(descriptors_may_run_out_anywhere, windows),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
