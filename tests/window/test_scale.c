/* Many ranks, and many windows. */
#include "window/ranks.h"

#include "util/crypto.h"

#include <string.h>
#include <sys/resource.h>

/* ---- A simulated group. The other members have one real agent's address under new incarnations */

enum { MEMBERS = 65536 };

struct simulation {
    blob address;
    unsigned exchanges;
    size_t gathered; /* bytes over all exchanges */
};

/* The layout of the first exchange is that of src/group/group.c. */
static void fill_identities(uint8_t *all, size_t length, uint32_t address_length)
{
    for (uint32_t number = 1; number < MEMBERS; number++) {
        struct {
            uint64_t incarnation;
            uint64_t worlds;
            uint32_t rank;
            uint32_t address_length;
        } identity = {number, 1, number, address_length};
        check(length == sizeof identity);
        memcpy(all + number * length, &identity, length);
    }
}

static void fill_addresses(uint8_t *all, size_t length, blob address)
{
    size_t checked = address.length - FAR_CHECKSUM_BYTES;
    for (uint64_t number = 1; number < MEMBERS; number++) {
        uint8_t *copy = memcpy(all + number * length, address.bytes, address.length);
        memcpy(copy + 20, &number, sizeof number);
        check_ok(far_checksum(copy, checked, copy + checked));
    }
}

static int simulate_gather(void *context, const void *own, void *all, size_t length)
{
    struct simulation *simulation = context;
    simulation->gathered += MEMBERS * length;
    if (++simulation->exchanges == 1)
        fill_identities(all, length, (uint32_t)simulation->address.length);
    else if (simulation->exchanges == 2)
        memset(all, 0xff, MEMBERS * length);
    else
        fill_addresses(all, length, simulation->address);
    memcpy(all, own, length);
    return 0;
}

static void a_group_of_65536_takes_under_1_kib_a_member(void)
{
    if (TEST_SANITIZED)
        skip_because("the sanitizers have a heap of their own");
    far_agent *agent = node_start(NULL, "rank0", NULL)->agent;
    struct simulation simulation = {
        .address =
            node_metadata(node_start(NULL, "a rank of a usual name", NULL), &(far_region *){0}, 0)};
    far_group *group = NULL;
    size_t before = heap_in_use();
    check_ok(far_group_create(agent, 0, MEMBERS, simulate_gather, &simulation, NULL, &group));
    size_t kept = (heap_in_use() - before) / MEMBERS;
    size_t gathered = simulation.gathered / MEMBERS;
    print_message("a member keeps %zu bytes, and %zu were gathered for it\n", kept, gathered);
    check(kept < 1024 && gathered < simulation.address.length + 128);
    check_ok(far_group_release(group));
}

/* ---- Thousands of windows ---- */

static void restore_limit(void *limit)
{
    check(setrlimit(RLIMIT_NOFILE, limit) == 0);
}

static void limit_descriptors(rlim_t count)
{
    struct rlimit *earlier = test_memory(1, sizeof *earlier);
    check(getrlimit(RLIMIT_NOFILE, earlier) == 0);
    if (earlier->rlim_max < count)
        skip_because("the process may not have %zu descriptors", (size_t)count);
    test_defer(restore_limit, earlier);
    check(setrlimit(RLIMIT_NOFILE, &(struct rlimit){count, earlier->rlim_max}) == 0);
}

static void allocate_thousands(rank *self)
{
    const uint64_t count = test_rounds(2100);
    far_window **windows = test_memory(count, sizeof(far_window *));
    uint64_t **memory = test_memory(count, sizeof *memory);
    for (uint64_t i = 0; i < count; i++) {
        check_ok(
            far_window_allocate(self->world, 8 + i % 3 * 4096, (void **)&memory[i], &windows[i]));
        check_ok(
            far_window_accumulate(windows[i], &i, 1, FAR_UINT64, FAR_SUM, 1 - self->number, 0));
    }
    await_direct(windows[count - 1], 1 - self->number);
    for (uint64_t i = 0; i < count; i++) {
        check_ok(far_window_fence(windows[i]));
        check(*memory[i] == i);
        check_ok(far_window_release(windows[i]));
    }
}

static void thousands_of_windows_fit_in_1024_descriptors(void)
{
    limit_descriptors(1024);
    ranks_run(2, default_paths, allocate_thousands);
}

/* ---- 64 processes ---- */

enum { RANKS = 64 };

struct task {
    far_group *world;
    uint64_t number;
};

struct part {
    uint64_t from_left[4];
    uint64_t from_right;
    uint64_t sum;
    uint64_t guarded;
};

static void use_window(far_window *window, const struct part *own, uint64_t number)
{
    uint32_t sides[] = {(uint32_t)(number + 1) % RANKS, (uint32_t)(number + RANKS - 1) % RANKS};
    uint64_t pair[] = {number, number + 100};
    far_window_layout word = {&(far_run){.length = 8, .count = 1}, 1, 1, 0};
    far_window_layout adjacent = {word.runs, 1, 2, 8};
    far_window_layout apart = {word.runs, 1, 2, 16};
    check_ok(far_window_put_strided(window, pair, &adjacent, sides[0], 0, &apart, NULL));
    far_accumulation add = {sizeof add, FAR_UINT64, FAR_SUM, word, &number, word, NULL, {0}};
    check_ok(far_window_accumulate_ordered(window, &add, 0, offsetof(struct part, sum), NULL));
    check_ok(far_window_fence(window));
    check(own->from_left[0] == sides[1] && own->from_left[2] == sides[1] + 100);
    check(number || own->sum == RANKS * (RANKS - 1) / 2);

    check_ok(far_window_post(window, &sides[0], 1, 0));
    check_ok(far_window_start(window, &sides[1], 1, 0));
    check_ok(far_window_put(window, &number, 8, sides[1], offsetof(struct part, from_right), NULL));
    check_ok(far_window_complete(window));
    check_ok(far_window_wait(window, FAR_FOREVER));
    check(own->from_right == sides[0]);

    uint64_t count = 0;
    check_ok(far_window_lock_deferred(window, 0, FAR_LOCK_EXCLUSIVE));
    check_ok(far_window_get(window, &count, 8, 0, offsetof(struct part, guarded), NULL));
    check_ok(far_window_flush(window, 0));
    count++;
    check_ok(far_window_put(window, &count, 8, 0, offsetof(struct part, guarded), NULL));
    check_ok(far_window_unlock(window, 0));
    check_ok(far_window_fence(window));

    check_ok(far_window_lock_all(window));
    check_ok(far_window_fetch_and_op(window, NULL, &count, FAR_UINT64, FAR_KEEP, 0,
                                     offsetof(struct part, guarded)));
    check_ok(far_window_unlock_all(window));
    check(count == RANKS);
    check_ok(far_window_free(window));
}

static far_status use_windows_there(void *arguments)
{
    const struct task *task = arguments;
    struct part created = {0};
    void *allocated = NULL;
    far_window *window = NULL;
    check_ok(far_window_create(task->world, &created, sizeof created, &window));
    use_window(window, &created, task->number);
    check_ok(far_window_allocate(task->world, sizeof created, &allocated, &window));
    use_window(window, allocated, task->number);
    check_ok(far_group_allgather(task->world, NULL, NULL, 0));
    return far_group_release(task->world);
}

static void drive_member(unsigned number, void *shared)
{
    const member *self = (const member *)shared + number;
    struct task task = {self->world, number};
    check_ok(process_call(self->node->home, use_windows_there, &task, sizeof task));
}

static void sixty_four_processes_use_windows(void)
{
    if (TEST_SANITIZED)
        skip_because("64 processes take too much memory and time under a sanitizer");
    test_threads(RANKS, drive_member, members_start(RANKS, test_data(), 0));
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(a_group_of_65536_takes_under_1_kib_a_member),
        TEST(thousands_of_windows_fit_in_1024_descriptors),
        {"shm/sixty_four_processes_use_windows", sixty_four_processes_use_windows, "threads=1"},
        {"tcp/sixty_four_processes_use_windows", sixty_four_processes_use_windows,
         "threads=1 paths=tcp"},
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
