/* The C calls for weights, also under the sanitizers. The Python tests beside this have the rest.
 */
#include "harness/allocator.h"
#include "harness/test.h"

#include <farcopy/weights.h>

#include <stdio.h>
#include <string.h>

enum { SIDE = 512, HALF = SIDE / 2, RANKS = 2, READERS = 3 };

static const uint64_t whole[] = {SIDE, SIDE};

typedef struct trainer {
    uint32_t (*weights)[SIDE];
    far_publisher *ranks[RANKS];
    char address[32];
    const char *paths;
    _Atomic unsigned readers_done;
} trainer;

static far_shard shard_at(void *address, const uint64_t *shape, const uint64_t *offset)
{
    return (far_shard){sizeof(far_shard), "w", "uint32", 4, 2, address, shape, NULL, whole, offset};
}

static far_weights_options options_for(const far_agent_options *agent)
{
    return (far_weights_options){.size = sizeof(far_weights_options), .agent = agent, .token = "t"};
}

static uint32_t item_of(uint64_t version, uint32_t row, uint32_t column)
{
    return (uint32_t)version << 18 | row << 9 | column;
}

static void fill(trainer *self, uint64_t version)
{
    for (uint32_t row = 0; row < SIDE; row++)
        for (uint32_t column = 0; column < SIDE; column++)
            self->weights[row][column] = item_of(version, row, column);
}

static far_status create_rank(trainer *self, uint32_t rank)
{
    far_shard rows = shard_at(self->weights[rank * HALF], (uint64_t[]){HALF, SIDE},
                              (uint64_t[]){rank * HALF, 0});
    far_weights_options options = options_for(NULL);
    options.rank = rank;
    options.ranks = RANKS;
    return far_publisher_create(self->address, &rows, 1, &options, &self->ranks[rank]);
}

static void destroy_trainer(void *argument)
{
    trainer *self = argument;
    for (size_t rank = RANKS; rank-- > 0;)
        if (self->ranks[rank])
            (void)far_publisher_destroy(self->ranks[rank]);
}

static trainer *start_trainer(void)
{
    trainer *self = test_memory(1, sizeof *self);
    self->weights = test_memory(SIDE, sizeof *self->weights);
    (void)snprintf(self->address, sizeof self->address, "127.0.0.1:0");
    test_defer(destroy_trainer, self);
    fill(self, 1);
    for (uint32_t rank = 0, port; rank < RANKS; rank++) {
        check_ok(create_rank(self, rank));
        check_ok(far_publisher_port(self->ranks[rank], &port));
        (void)snprintf(self->address, sizeof self->address, "127.0.0.1:%" PRIu32, port);
        check_ok(far_publisher_publish(self->ranks[rank], 1));
    }
    return self;
}

/* It wants the right half of the columns, transposed. */
static far_status subscribe(const trainer *self, uint32_t (*columns)[SIDE], far_subscriber **made)
{
    far_shard shard = shard_at(columns, (uint64_t[]){SIDE, HALF}, (uint64_t[]){0, HALF});
    shard.strides = (int64_t[]){sizeof **columns, sizeof *columns};
    far_agent_options agent = {.size = sizeof agent, .paths = self->paths, .threads = 1};
    far_weights_options options = options_for(&agent);
    return far_subscriber_create(self->address, &shard, 1, &options, made);
}

static void check_version(uint32_t (*columns)[SIDE], uint64_t version)
{
    for (uint32_t column = 0; column < HALF; column++)
        for (uint32_t row = 0; row < SIDE; row++)
            check_that(columns[column][row] == item_of(version, row, HALF + column),
                       "version %" PRIu64 " has an item of %" PRIu32, version,
                       columns[column][row] >> 18);
}

static void read_versions(trainer *self)
{
    static _Thread_local uint32_t columns[HALF][SIDE];
    far_subscriber *subscriber;
    check_ok(subscribe(self, columns, &subscriber));
    for (unsigned pulls = 0; pulls < test_rounds(12);) {
        uint64_t version = 0;
        uint64_t timeout = test_between(0, 3) ? PATIENCE : test_magnitude(1, 10 * FAR_MILLISECOND);
        far_status status = far_subscriber_pull(subscriber, 0, timeout, &version);
        check_that(status == FAR_OK || status == FAR_ERR_STALE ||
                       (status == FAR_ERR_TIMEOUT && timeout < PATIENCE),
                   "%s", far_last_error());
        if (status == FAR_OK)
            check_version(columns, version);
        pulls += status == FAR_OK;
    }
    check_ok(far_subscriber_destroy(subscriber));
    self->readers_done++;
}

static void train_or_read(unsigned number, void *shared)
{
    trainer *self = shared;
    if (number)
        read_versions(self);
    for (uint64_t version = 2; !number && self->readers_done < READERS; version++) {
        test_sleep(test_magnitude(1, 30 * FAR_MILLISECOND));
        for (size_t rank = 0; rank < RANKS; rank++)
            check_ok(far_publisher_retract(self->ranks[rank], version % 2 ? 0 : PATIENCE));
        fill(self, version);
        for (size_t rank = 0; rank < RANKS; rank++)
            check_ok(far_publisher_publish(self->ranks[rank], version));
    }
}

static void pulls_give_whole_versions_over_tcp(void)
{
    trainer *self = start_trainer();
    self->paths = "tcp";
    test_threads(1 + READERS, train_or_read, self);
}

/* Each round fails one allocation, somewhere between making a subscriber and the end of its pull.
 */
static void a_failed_allocation_gives_an_error_or_the_version(void)
{
    trainer *self = start_trainer();
    uint32_t(*columns)[SIDE] = test_memory(HALF, sizeof *columns);
    uint64_t allocations = 0;
    for (unsigned round = 0; round < test_rounds(30); round++) {
        far_subscriber *subscriber = NULL;
        uint64_t version = 0;
        uint64_t before = allocator_calls();
        memset(columns, 0, HALF * sizeof *columns);
        if (round)
            allocator_fail(test_between(0, allocations), 1);
        far_status status = subscribe(self, columns, &subscriber);
        if (status == FAR_OK)
            status =
                far_subscriber_pull(subscriber, 0, round ? FAR_SECOND / 4 : PATIENCE, &version);
        (void)allocator_relent();
        allocations = round ? allocations : allocator_calls() - before;
        if (!subscriber)
            continue;
        if (status != FAR_OK)
            check_ok(far_subscriber_pull(subscriber, 0, PATIENCE, &version));
        check_version(columns, version);
        check_ok(far_subscriber_destroy(subscriber));
    }
}

static void bad_shards_are_refused(void)
{
    uint32_t item;
    far_subscriber *made;
    far_shard good = shard_at(&item, (uint64_t[]){1, 1}, NULL);
    far_shard bad[] = {good, good, good, good, good, good, good};
    bad[0].name = NULL;
    bad[1].type = NULL;
    bad[2].shape = NULL;
    bad[3].item_bytes = 0;
    bad[4].address = NULL;
    bad[5].size = 1;
    bad[6].shape = (uint64_t[]){2, 1};
    bad[6].strides = (int64_t[]){INT64_MIN, 0};
    for (size_t i = 0; i < FAR_COUNT(bad); i++)
        check_status(far_subscriber_create(NULL, &bad[i], 1, NULL, &made),
                     i == 6 ? FAR_ERR_RANGE : FAR_ERR_INVALID);
    check_ok(far_subscriber_create(NULL, &good, 1, NULL, &made));
    check_error(far_subscriber_pull(made, 0, 0, &(uint64_t){0}), FAR_ERR_INVALID, "directory");
    check_ok(far_subscriber_destroy(made));
}

static void destroy_agent(void *agent)
{
    (void)far_agent_destroy(agent);
}

static void views_become_a_transfer_of_runs(void)
{
    static uint16_t source[3][4][5];
    uint16_t target[3][4][2] = {0};
    far_agent *agent;
    far_region *region;
    check_ok(far_agent_create(NULL, NULL, &agent));
    test_defer(destroy_agent, agent);
    test_random_bytes(source, sizeof source);
    check_ok(far_region_register(agent, source, sizeof source, NULL, &region));

    far_run *runs;
    size_t count;
    far_view to = {.address = (uintptr_t)target};
    far_view from = {(uintptr_t)&source[2][0][1], 0, (int64_t[]){-40, 10, 2}};
    check_ok(far_views_pair(3, (uint64_t[]){3, 4, 2}, 2, &to, &from, &runs, &count));
    test_defer(far_free, runs);
    check(count == 3 && runs[0].length == 4 && runs[3].stride == 10 && runs[3].count == 4);

    far_transfer *transfer;
    check_ok(far_transfer_create_runs(agent, FAR_READ, runs, NULL, runs + 3, 3, NULL, &transfer));
    check_ok(far_transfer_post(transfer));
    check_ok(far_transfer_wait(transfer, PATIENCE));
    check_ok(far_transfer_release(transfer));
    for (size_t i = 0; i < 3 * 4; i++)
        check(memcmp(target[i / 4][i % 4], &source[2 - i / 4][i % 4][1], 4) == 0);

    far_list *list;
    far_block block;
    far_region_info info = FAR_INIT(info);
    check_ok(far_region_describe(region, &info));
    check_ok(far_list_create_runs(agent, NULL, FAR_KIND_MEMORY, runs + 3, 3, &list));
    check_ok(far_list_block(list, 5, &block));
    check(block.address == (uintptr_t)&source[1][1][1] && block.length == 4 &&
          block.file == info.key);
    check_status(far_list_block(list, 12, &block), FAR_ERR_RANGE);
    check_ok(far_list_release(list));

    runs[0].count--;
    check_error(far_transfer_create_runs(agent, FAR_READ, runs, NULL, runs + 3, 3, NULL, &transfer),
                FAR_ERR_MISMATCH, "run 0");
    check_status(far_views_pair(2, (uint64_t[]){UINT64_MAX / 2, 8}, 2, &to, &to, &runs, &count),
                 FAR_ERR_RANGE);
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(pulls_give_whole_versions_over_tcp),
        TEST(a_failed_allocation_gives_an_error_or_the_version),
        TEST(bad_shards_are_refused),
        TEST(views_become_a_transfer_of_runs),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
