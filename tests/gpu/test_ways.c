/* Which of the GPU's means move the bytes: how many kernels, how wide, or the copy engine. */
#include "gpu/buffer_pair.h"

#include <stdio.h>

typedef struct tally {
    unsigned launches;
    unsigned widest;
} tally;

static far_status take_tally(void *argument)
{
    *(tally *)argument = (tally){gpu_launches(), gpu_widest_launch()};
    return FAR_OK;
}

/* What the process that moves the bytes launches for a transfer that it has run before. */
static tally count(const node *mover, const plan *moves)
{
    tally seen;
    for (int round = 0; round < 2; round++) {
        check_ok(process_call(mover->home, take_tally, &seen, sizeof seen));
        buffer_fill(plan_source(moves));
        check(!plan_verify(moves, NULL).fallback);
    }
    check_ok(process_call(mover->home, take_tally, &seen, sizeof seen));
    return seen;
}

static plan *shuffled(buffer_pair two, far_operation operation, uint64_t block)
{
    size_t blocks = two.local->place.length / block;
    plan *moves = plan_create(operation, two.local, two.peer, two.remote, blocks);
    for (uint64_t i = 0; i < blocks; i++)
        plan_add(moves, i * block, (blocks - 1 - i) * block, block);
    return moves;
}

static void a_link_gets_one_launch_on_few_multiprocessors(void)
{
    need_standin("count launches");
    node *alone = start(NULL, "alone", NULL);
    buffer_pair twos[] = {pair_open(alone, &pinned_medium, alone, &gpu_medium, 12 * FAR_MIB),
                          pair_open(alone, &gpu_medium, start_apart("there", NULL),
                                    &second_gpu_medium, 12 * FAR_MIB)};
    for (int i = 0; i < 3; i++) {
        tally seen = count(alone, shuffled(twos[i / 2], i % 2 ? FAR_WRITE : FAR_READ, FAR_KIB));
        check_that(seen.launches == 1 && seen.widest == 4, "%u launches of up to %u blocks",
                   seen.launches, seen.widest);
    }
    check(count(alone, shuffled(twos[0], FAR_READ, 256 * FAR_KIB)).launches == 0);
}

/* A kernel of the reader's would take the whole GPU from the owner for its turn. */
static void a_reader_of_a_busy_gpu_launches_no_kernel(void)
{
    need_standin("make kernels wait for another process");
    test_setenv("STANDIN_CUDA_TURN", "500000");
    node *reader = start_apart("reader", NULL);
    node *owner = start(NULL, "owner", NULL);
    static const medium *const kinds[] = {&pinned_medium, &host_medium};
    for (size_t i = 0; i < FAR_COUNT(kinds); i++) {
        buffer_pair two = pair_open(reader, kinds[i], owner, &gpu_medium, 3 * FAR_MIB);
        check(count(reader, shuffled(two, FAR_READ, 4 * FAR_KIB)).launches == 0);
        check(count(reader, shuffled(two, FAR_READ, 32 * FAR_KIB)).launches == 0);
    }
}

static void pinned_memory_reaches_another_process_without_the_processor(void)
{
    buffer_pair two = pair_open(start(NULL, "here", NULL), &pinned_medium,
                                start_apart("there", NULL), &gpu_medium, 41 * FAR_MIB);
    outcome ended = verify(scattered(two, FAR_WRITE, 4096, 40 * FAR_KIB), false);
    check_that(!strstr(ended.reason, "relayed"), "it says: %s", ended.reason);
    verify(shuffled(two, FAR_WRITE, FAR_KIB), false);
}

static void staged_chunks_share_launches(void)
{
    need_standin("count launches");
    test_setenv("STANDIN_CUDA_TURN", "100000");
    node *alone = start_apart("alone", "threads=4");
    buffer_pair two = pair_open(alone, &host_medium, alone, &gpu_medium, 4 * FAR_MIB);
    unsigned launches = count(alone, shuffled(two, FAR_READ, 4 * FAR_KIB)).launches;
    check_that(launches < 12, "16 chunks took %u launches", launches);
}

static far_status describe_path(void *argument)
{
    struct {
        far_agent *agent;
        char detail[256];
    } *asked = argument;
    for (size_t i = 0;; i++) {
        far_path_info path = {.size = sizeof path};
        FAR_TRY(far_agent_path(asked->agent, i, &path));
        if (strcmp(path.name, "cuda") == 0) {
            (void)snprintf(asked->detail, sizeof asked->detail, "%s", path.detail);
            return FAR_OK;
        }
    }
}

static void check_driver(const char *says, bool has_kernels)
{
    node *alone = start_apart("alone", NULL);
    buffer_pair twos[] = {pair_open(alone, &pinned_medium, alone, &gpu_medium, 3 * FAR_MIB),
                          pair_open(alone, &host_medium, alone, &gpu_medium, 3 * FAR_MIB),
                          pair_open(alone, &chain_medium, alone, &gpu_medium, 3 * FAR_MIB)};
    for (size_t i = 0; i < FAR_COUNT(twos); i++) {
        verify_both_directions(twos[i], false);
        check((count(alone, shuffled(twos[i], FAR_READ, FAR_KIB)).launches > 0) == has_kernels);
    }
    struct {
        far_agent *agent;
        char detail[256];
    } asked = {alone->agent, ""};
    check_ok(process_call(alone->home, describe_path, &asked, sizeof asked));
    check_that(strstr(asked.detail, says), "it says: %s", asked.detail);
}

static void the_driver_of_release_535_runs_the_kernels(void)
{
    need_standin("be another driver");
    test_setenv("STANDIN_CUDA_DRIVER", "12020");
    check_driver("for CUDA 12.2; the", true);
}

static void without_kernels_the_copy_engine_moves_everything(void)
{
    need_standin("refuse every module");
    test_setenv("STANDIN_CUDA_KERNELS", "0");
    check_driver("did not load", false);
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(a_link_gets_one_launch_on_few_multiprocessors),
        TEST(a_reader_of_a_busy_gpu_launches_no_kernel),
        TEST(pinned_memory_reaches_another_process_without_the_processor),
        TEST(staged_chunks_share_launches),
        TEST(the_driver_of_release_535_runs_the_kernels),
        TEST(without_kernels_the_copy_engine_moves_everything),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
