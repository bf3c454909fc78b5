/* Groups, and what windows and threads cost. */
#include "window/ranks.h"

#include "harness/census.h"
#include "util/crypto.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static uint64_t exchanged(const far_group *group)
{
    far_group_info info = FAR_INIT(info);
    check_ok(far_group_describe(group, &info));
    return info.addresses_exchanged;
}

static far_agent_info describe(far_agent *agent)
{
    far_agent_info info = FAR_INIT(info);
    check_ok(far_agent_describe(agent, &info));
    return info;
}

/* ---- Exchanges ---- */

static void gather_every_length(rank *self)
{
    static const size_t lengths[] = {0, 1, 100, 32768, 70001};
    for (size_t i = 0; i < FAR_COUNT(lengths); i++) {
        size_t length = lengths[i];
        uint8_t *own = malloc(length + 1);
        uint8_t *all = calloc(self->size, length + 1);
        check(own && all);
        for (size_t at = 0; at < length; at++)
            own[at] = (uint8_t)(at % 251 + self->number);
        check_ok(far_group_allgather(self->world, own, all, length));
        for (size_t at = 0; at < length * self->size; at++)
            check(all[at] == (uint8_t)(at % length % 251 + at / length));
        free(own);
        free(all);
    }
}

static void an_allgather_orders_the_ranks(void)
{
    ranks_run(1, default_paths, gather_every_length);
    ranks_run(2, tcp_paths, gather_every_length);
    ranks_run(7, mixed_paths, gather_every_length);
}

static void gather_unequal_lengths(rank *self)
{
    char all[64];
    far_status status = far_group_allgather(self->world, "12345678", all, self->number ? 8 : 4);
    check(status == FAR_ERR_MISMATCH || status == FAR_ERR_PEER_LOST);
    check_error(far_group_allgather(self->world, NULL, NULL, 0), status, "earlier");
    ranks_meet(self);
}

static void lengths_that_differ_fail_everywhere(void)
{
    ranks_run(4, default_paths, gather_unequal_lengths);
}

/* ---- Addresses ---- */

static void make_more_groups(rank *self)
{
    far_group *again = NULL;
    check(exchanged(self->world) == self->size);
    check_ok(far_group_create(self->agent, self->number, self->size, ranks_allgather, self, NULL,
                              &again));
    check(exchanged(again) == 0);
    check_ok(far_group_allgather(again, NULL, NULL, 0));

    /* The ranks of this one's parity, backwards. */
    const uint32_t ranks[] = {4 + self->number % 2, 2 + self->number % 2, self->number % 2};
    uint32_t gathered[3];
    far_group *half = NULL;
    far_group *alone = NULL;
    check_ok(far_group_select(again, ranks, 3, &half));
    check_ok(far_group_release(again));
    check(exchanged(half) == 0);
    check_ok(far_group_allgather(half, &self->number, gathered, sizeof *gathered));
    for (uint32_t i = 0; i < 3; i++) {
        uint32_t world_rank = 0;
        far_peer *peer = NULL;
        far_peer *in_world = NULL;
        check_ok(far_group_member(half, i, &world_rank, &peer));
        check_ok(far_group_member(self->world, world_rank, NULL, &in_world));
        check(world_rank == ranks[i] && gathered[i] == ranks[i] && peer == in_world);
    }

    uint32_t world_rank = 0;
    check_ok(far_group_select(half, (uint32_t[]){2 - self->number / 2}, 1, &alone));
    check_ok(far_group_member(alone, 0, &world_rank, NULL));
    check(world_rank == self->number);
    check(describe(self->agent).peers == self->size - 1);
    check_ok(far_group_release(alone));
    check_ok(far_group_release(half));
}

static void subgroups_and_second_worlds_exchange_no_address(void)
{
    ranks_run(6, mixed_paths, make_more_groups);
}

static void forget_one_peer(rank *self)
{
    far_peer *peer = NULL;
    far_group *again = NULL;
    if (self->number == 0) {
        check_ok(far_group_member(self->world, 2, NULL, &peer));
        check_ok(far_peer_remove(peer));
    }
    check_ok(far_group_create(self->agent, self->number, self->size, ranks_allgather, self, NULL,
                              &again));
    check(exchanged(again) == 1);
    check_ok(far_group_allgather(again, NULL, NULL, 0));
    check_ok(far_group_release(again));
}

static void only_a_lacking_address_is_exchanged(void)
{
    ranks_run(4, default_paths, forget_one_peer);
}

/* ---- Costs ---- */

enum { THREADS = 32, WINDOWS = 1000 };

struct many {
    rank *self;
    far_window **windows;
    size_t count;
    pthread_barrier_t together; /* so that all threads live at once, with one window as with many */
};

static void use_windows(unsigned number, void *shared)
{
    struct many *many = shared;
    uint64_t one = 1;
    for (size_t i = number % many->count; i < many->count; i += THREADS)
        for (uint32_t target = 0; target < many->self->size; target++) {
            check_ok(
                far_window_accumulate(many->windows[i], &one, 1, FAR_UINT64, FAR_SUM, target, 0));
            check_ok(far_window_flush(many->windows[i], target));
        }
    (void)pthread_barrier_wait(&many->together);
}

static void use_with_threads(struct many *many)
{
    /* The ranks take turns, since the workers' numbers are the whole process's. */
    for (uint32_t turn = 0; turn < many->self->size; turn++) {
        if (turn == many->self->number)
            test_threads(THREADS, use_windows, many);
        ranks_meet(many->self);
    }
}

static void open_many_windows(rank *self)
{
    static far_window *windows[3][WINDOWS];
    static uint64_t counters[3][WINDOWS];
    struct many many = {.self = self, .windows = windows[self->number], .count = 1};
    uint64_t *own = counters[self->number];
    memset(own, 0, sizeof counters[0]);
    check(pthread_barrier_init(&many.together, NULL, THREADS) == 0);
    check_ok(far_window_create(self->world, own, sizeof *own, &many.windows[0]));
    use_with_threads(&many);
    far_agent_info with_one = describe(self->agent);
    unsigned descriptors = self->number ? 0 : census_descriptors(getpid());
    ranks_meet(self);

    for (; many.count < WINDOWS; many.count++)
        check_ok(far_window_create(self->world, &own[many.count], sizeof *own,
                                   &many.windows[many.count]));
    use_with_threads(&many);
    far_agent_info with_many = describe(self->agent);
    check(with_one.sessions == self->size - 1 && with_many.sessions == with_one.sessions);
    check(with_one.workers <= THREADS + 1 && with_many.workers == with_one.workers);
    check(with_many.peers == with_one.peers && exchanged(self->world) == self->size);
    check(self->number || census_descriptors(getpid()) <= descriptors);
    ranks_meet(self);

    for (size_t i = 0; i < WINDOWS; i++) {
        check_ok(far_window_free(many.windows[i]));
        check(own[i] == self->size * (i ? 1 : THREADS + 1));
    }
    check(pthread_barrier_destroy(&many.together) == 0);
}

static void many_threads_and_windows_share_connections_and_workers(void)
{
    ranks_run(3, (const char *const[]){"", "paths=tcp", NULL}, open_many_windows);
}

static void weigh_windows(rank *self)
{
    enum { COUNT = 200 };
    static char memory[8][4096];
    far_window *windows[COUNT + 1];
    check_ok(far_window_create(self->world, memory[self->number], 4096, &windows[0]));
    ranks_meet(self);
    size_t before = heap_in_use();
    ranks_meet(self);
    for (size_t i = 1; i <= COUNT; i++)
        check_ok(far_window_create(self->world, memory[self->number], 4096, &windows[i]));
    ranks_meet(self);
    size_t each = (heap_in_use() - before) / COUNT / self->size;
    far_window_info info = FAR_INIT(info);
    check_ok(far_window_describe(windows[1], 0, &info));
    check_that(each <= 4096 && info.footprint <= 4096, "a window takes %zu bytes a rank", each);
    ranks_meet(self);
    for (size_t i = 0; i <= COUNT; i++)
        check_ok(far_window_release(windows[i]));
}

static void a_window_takes_under_4_kib_in_a_group_of_8(void)
{
    if (TEST_ASAN || TEST_TSAN)
        skip_because("the sanitizers have a heap of their own");
    ranks_run(8, default_paths, weigh_windows);
}

/* ---- Bad input ---- */

static int failing_gather(void *context, const void *own, void *all, size_t length)
{
    (void)context, (void)own, (void)all, (void)length;
    return 42;
}

static int echoing_gather(void *context, const void *own, void *all, size_t length)
{
    for (size_t i = 0; i < *(const size_t *)context; i++)
        memcpy((char *)all + i * length, own, length);
    return 0;
}

static void bad_groups_are_refused(void)
{
    far_agent *agent = node_start(NULL, "alone", NULL)->agent;
    far_group *group = NULL;
    far_group *part = NULL;
    size_t one = 1;
    size_t two = 2;
    check_error(far_group_create(agent, 0, 0, echoing_gather, &one, NULL, &group), FAR_ERR_INVALID,
                "ranks");
    check_status(far_group_create(agent, 0, FAR_MAX_RANKS + 1, echoing_gather, &one, NULL, &group),
                 FAR_ERR_LIMIT);
    check_error(far_group_create(agent, 1, 1, echoing_gather, &one, NULL, &group), FAR_ERR_RANGE,
                "rank 1");
    check_error(far_group_create(agent, 0, 1, NULL, NULL, NULL, &group), FAR_ERR_INVALID,
                "allgather");
    check_error(far_group_create(agent, 0, 2, failing_gather, NULL, NULL, &group), FAR_ERR_SYSTEM,
                "42");
    check_error(far_group_create(agent, 0, 2, echoing_gather, &two, NULL, &group), FAR_ERR_MISMATCH,
                "rank 1");
    check(!group);

    check_ok(far_group_create(agent, 0, 1, echoing_gather, &one, NULL, &group));
    check_error(far_group_select(group, (uint32_t[]){1}, 1, &part), FAR_ERR_RANGE, "rank 1");
    check_error(far_group_select(group, (uint32_t[]){0, 0}, 2, &part), FAR_ERR_INVALID,
                "two ranks");
    check_status(far_group_member(group, 1, NULL, NULL), FAR_ERR_RANGE);
    check_status(far_group_allgather(group, NULL, NULL, 1), FAR_ERR_INVALID);
    check_ok(far_group_release(group));
}

/* ---- Launchers ---- */

static void each_launcher_gives_a_rank(void)
{
    /* From the outermost launcher in, so that each overrides the last. */
    static const char *const variables[][2] = {{"SLURM_PROCID", "SLURM_NTASKS"},
                                               {"PMI_RANK", "PMI_SIZE"},
                                               {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
                                               {"RANK", "WORLD_SIZE"},
                                               {"FARCOPY_RANK", "FARCOPY_SIZE"}};
    far_agent *agent = node_start(NULL, "alone", NULL)->agent;
    far_group *group = NULL;
    check_error(far_group_join(agent, NULL, &group), FAR_ERR_NOT_FOUND, "mpirun");
    for (size_t i = 0; i < FAR_COUNT(variables); i++) {
        test_setenv(variables[i][0], "0");
        test_setenv(variables[i][1], "1");
        check_ok(far_group_join(agent, NULL, &group));
        check_ok(far_group_release(group));
        test_setenv(variables[i][0], "first");
        check_error(far_group_join(agent, NULL, &group), FAR_ERR_INVALID, variables[i][0]);
    }
}

static void a_rendezvous_without_the_others_fails_in_time(void)
{
    far_agent *agent = node_start(NULL, "alone", NULL)->agent;
    far_group *group = NULL;
    far_group_options options = {.size = sizeof options, .timeout = 200 * FAR_MILLISECOND};
    test_setenv("FARCOPY_RANK", "0");
    test_setenv("FARCOPY_SIZE", "2");
    check_error(far_group_join(agent, &options, &group), FAR_ERR_NOT_FOUND, "FARCOPY_RENDEZVOUS");
    test_setenv("MASTER_ADDR", "127.0.0.1");
    test_setenv("MASTER_PORT", test_text("%u", free_port() - 1));
    check_error(far_group_join(agent, &options, &group), FAR_ERR_TIMEOUT, "rank 1 has not come");
    test_setenv("FARCOPY_RANK", "1");
    far_status status = far_group_join(agent, &options, &group);
    check(status == FAR_ERR_TIMEOUT || status == FAR_ERR_PEER_LOST);
    options.rendezvous = "127.0.0.1";
    check_error(far_group_join(agent, &options, &group), FAR_ERR_INVALID, "HOST:PORT");
    options.rendezvous = "127.0.0.1:99999";
    check_error(far_group_join(agent, &options, &group), FAR_ERR_INVALID, "99999");
}

static void a_table_of_10000_peers_opens_nothing_and_is_small(void)
{
    enum { PEERS = 10000 };
    if (TEST_ASAN || TEST_TSAN)
        skip_because("the sanitizers have a heap of their own");
    node *self = node_start(NULL, "table", NULL);
    blob address =
        node_metadata(node_start(NULL, "a peer of a usual name", NULL), &(far_region *){0}, 0);
    unsigned descriptors = census_descriptors(getpid());
    size_t before = heap_in_use();
    for (uint64_t i = 1; i <= PEERS; i++) {
        /* The same blob under another incarnation, as docs/wire-format.md lays it out. */
        size_t checked = address.length - FAR_CHECKSUM_BYTES;
        far_peer *peer = NULL;
        memcpy(address.bytes + 20, &i, sizeof i);
        check_ok(far_checksum(address.bytes, checked, address.bytes + checked));
        check_ok(far_peer_add(self->agent, address.bytes, address.length, &peer));
    }
    size_t each = (heap_in_use() - before) / PEERS;
    check_that(each < 1024, "a peer takes %zu bytes", each);
    check(describe(self->agent).peers == PEERS && census_descriptors(getpid()) == descriptors);
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(an_allgather_orders_the_ranks),
        TEST(lengths_that_differ_fail_everywhere),
        TEST(subgroups_and_second_worlds_exchange_no_address),
        TEST(only_a_lacking_address_is_exchanged),
        TEST(many_threads_and_windows_share_connections_and_workers),
        TEST(a_window_takes_under_4_kib_in_a_group_of_8),
        TEST(a_table_of_10000_peers_opens_nothing_and_is_small),
        TEST(bad_groups_are_refused),
        TEST(each_launcher_gives_a_rank),
        TEST(a_rendezvous_without_the_others_fails_in_time),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
