/* One-step transfers whose local memory is in no region. */
#include "harness/plan.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct sides {
    buffer *local;
    buffer *remote;
    far_peer *peer;
} sides;

static sides open_sides(const medium *kind, const char *options)
{
    node *here = node_start(NULL, "here", options);
    node *there = node_start(process_start(NULL), "there", options);
    sides two = {buffer_create(here, kind, 2 * FAR_MIB), buffer_create(there, kind, 2 * FAR_MIB),
                 NULL};
    buffer_open(two.remote, 0);
    two.peer = node_meet(here, there);
    return two;
}

static plan *plan_of(const sides *two, far_operation operation, size_t capacity)
{
    return plan_create(operation, two->local, two->peer, two->remote, capacity);
}

static void every_path_moves_it(void)
{
    static const char *const paths[] = {"mapped", "cma", "ring", "tcp"};
    for (size_t i = 0; i < FAR_COUNT(paths); i++) {
        sides two = open_sides(i ? &host_medium : &mapped_medium,
                               test_text("allow_ptrace=on paths=%s", paths[i]));
        for (unsigned round = 0; round < 8; round++) {
            plan *moves = plan_of(&two, round % 2 ? FAR_READ : FAR_WRITE, test_magnitude(1, 2000));
            plan_scatter(moves, 1, test_magnitude(1, 256 * FAR_KIB));
            check(strcmp(plan_verify(moves, NULL).path, paths[i]) == 0);
        }
        check(node_describe(two.local->owner).regions == 0);
    }
}

static void it_mixes_with_regions_whose_rules_still_hold(void)
{
    sides two = open_sides(&host_medium, NULL);
    buffer_register(two.local, 1000, 1000, FAR_REGION_READ_ONLY);
    for (far_operation operation = FAR_READ; operation <= FAR_WRITE; operation++) {
        plan *moves = plan_of(&two, operation, 5);
        for (uint64_t at = 500; at < 3000; at += 500)
            plan_add(moves, at, 2 * at, 500);
        if (operation == FAR_WRITE)
            plan_verify(moves, NULL);
        else
            check(plan_run(moves, NULL).status == FAR_ERR_PERMISSION);
    }
    plan *across = plan_of(&two, FAR_WRITE, 3);
    plan_add(across, 0, 0, 1000);
    plan_add(across, 2000, 2000, 1000);
    plan_add(across, 1999, 4000, 2);
    job *none;
    check_error(job_try_create(across, NULL, &none), FAR_ERR_RANGE, "block 2");
    across->count = 2;
    check_error(job_try_create(
                    across, &(far_transfer_options){.flags = FAR_TRANSFER_REGISTERED_ONLY}, &none),
                FAR_ERR_RANGE, "block 0");
    buffer_check(two.local);
}

static void bad_memory_is_named_and_gaps_are_not_touched(void)
{
    sides two = open_sides(&host_medium, NULL);
    uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
    uint8_t *pages =
        mmap(NULL, 5 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    check(pages != MAP_FAILED && mprotect(pages + page, page, PROT_NONE) == 0 &&
          mprotect(pages + 4 * page, page, PROT_READ) == 0);
    plan *moves = plan_of(&two, FAR_READ, 2);
    plan_add(moves, 0, 0, 100);
    plan_add(moves, 0, 100, 100);
    moves->local_blocks[0].address = (uintptr_t)pages + page - 100;
    const struct {
        uint64_t address;
        far_status status;
    } cases[] = {
        {(uintptr_t)pages + page, FAR_ERR_PERMISSION},
        {(uintptr_t)pages + 4 * page, FAR_ERR_PERMISSION},
        {4096, FAR_ERR_RANGE},
        {UINT64_MAX - 5, FAR_ERR_RANGE},
        {0, FAR_ERR_INVALID},
    };
    for (size_t i = 0; i < FAR_COUNT(cases); i++) {
        job *none;
        moves->local_blocks[1].address = cases[i].address;
        check_error(job_try_create(moves, NULL, &none), cases[i].status, "block 1");
    }
    moves->local_blocks[1].address = (uintptr_t)pages + 2 * page;
    check_ok(plan_run(moves, NULL).status);
    check(memcmp(pages + 2 * page, two.remote->model + 100, 100) == 0);
    check(munmap(pages, 5 * page) == 0);
}

static void it_is_in_no_metadata_and_no_list(void)
{
    sides two = open_sides(&host_medium, NULL);
    node *here = two.local->owner;
    plan *moves = plan_of(&two, FAR_WRITE, 1);
    plan_add(moves, 0, 0, 1000);
    size_t before = node_metadata(here, NULL, 0).length;
    job *made = job_create(moves, NULL);
    check(node_metadata(here, NULL, 0).length == before && node_describe(here).regions == 0);
    far_list *list;
    size_t count;
    check_status(far_list_create(here->agent, NULL, FAR_KIND_MEMORY, moves->local_blocks, 1, &list),
                 FAR_ERR_RANGE);
    check_ok(far_peer_regions(node_meet(here, here), NULL, 0, &count));
    check(count == 0);

    for (int round = 0; round < 3; round++) {
        buffer_fill(two.local);
        check_ok(job_post(made));
        check_ok(job_wait(made, PATIENCE));
        plan_apply(moves);
        buffer_check(two.remote);
    }
}

static void release_or_destroy(unsigned number, void *made)
{
    far_transfer *const *transfers = ((void **)made)[1];
    if (number)
        check_ok(far_agent_destroy(((void **)made)[0]));
    for (size_t i = 0; !number && i < 50; i++)
        check_ok(far_transfer_release(transfers[i]));
}

static void its_transfers_may_be_released_while_the_agent_ends(void)
{
    static uint8_t bytes[2][64];
    far_block blocks[] = {{(uintptr_t)bytes[0], 64, 0}, {(uintptr_t)bytes[1], 64, 0}};
    for (unsigned round = test_rounds(30); round > 0; round--) {
        far_agent *agent;
        far_region *region;
        far_transfer *transfers[50];
        check_ok(far_agent_create(NULL, NULL, &agent));
        check_ok(far_region_register(agent, bytes[1], 64, NULL, &region));
        for (size_t i = 0; i < FAR_COUNT(transfers); i++)
            check_ok(far_transfer_create(agent, FAR_READ, &blocks[0], NULL, &blocks[1], 1, NULL,
                                         &transfers[i]));
        test_threads(2, release_or_destroy, (void *[]){agent, transfers});
    }
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(every_path_moves_it),
        TEST(it_mixes_with_regions_whose_rules_still_hold),
        TEST(bad_memory_is_named_and_gaps_are_not_touched),
        TEST(it_is_in_no_metadata_and_no_list),
        TEST(its_transfers_may_be_released_while_the_agent_ends),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
