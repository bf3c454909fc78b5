/* GPU memory as inference engines allocate it: unmapped while they sleep, or with fabric handles.
 */
#include "gpu/buffer_pair.h"

static void verify_all(buffer_pair two)
{
    for (far_operation operation = FAR_READ; operation <= FAR_WRITE; operation++) {
        check(!plan_verify(scattered(two, operation, 3, 100), NULL).fallback);
        check(!plan_verify(scattered(two, operation, 2000, 64 * FAR_KIB), NULL).fallback);
    }
}

/* No time passes between the wake-up and the transfer, in which the owner could notice by itself.
 */
static void a_transfer_after_a_wake_up_moves_the_new_bytes(void)
{
    buffer_pair two = pair_open(start(NULL, "here", NULL), &chain_medium,
                                start_apart("there", NULL), &chain_medium, 3 * FAR_MIB);
    verify_all(two);
    for (int round = 0; round < 8; round++) {
        far_operation operation = round % 2 ? FAR_WRITE : FAR_READ;
        plan *moves = scattered(two, operation, round < 4 ? 3 : 2000, 1000);
        put_to_sleep(plan_source(moves));
        wake(plan_source(moves));
        verify(moves, false);
    }
}

static void check_sleeper(buffer_pair two, buffer *sleeper, bool used)
{
    if (used)
        verify_all(two);
    put_to_sleep(sleeper);
    for (int round = 0; round < 4; round++) {
        plan *moves = scattered(two, round % 2 ? FAR_WRITE : FAR_READ, round < 2 ? 3 : 2000, 1000);
        outcome ended = plan_run(moves, NULL);
        check_status(ended.status, FAR_ERR_STALE);
        check_that(strstr(ended.message, "not mapped"), "it says: %s", ended.message);
    }
    wake(sleeper);
    buffer_fill(sleeper == two.local ? two.remote : two.local);
    verify_all(two);
}

static void check_sleepers(node *here, node *there)
{
    static const medium *const others[] = {&gpu_medium, &host_medium, &pinned_medium};
    for (size_t i = 0; i < FAR_COUNT(others); i++) {
        buffer_pair two = pair_open(here, others[i], there, &chain_medium, 3 * FAR_MIB);
        check_sleeper(two, two.remote, i != 1);
        two = pair_open(here, &chain_medium, there, others[i], 3 * FAR_MIB);
        check_sleeper(two, two.local, i != 1);
    }
}

static void a_transfer_during_the_sleep_fails_and_harms_nobody(void)
{
    node *here = start(NULL, "here", NULL);
    check_sleepers(here, start_apart("there", NULL));
    check_sleepers(here, here);
    check_sleepers(start(NULL, "near", "paths=tcp"), start_apart("far", "paths=tcp"));
}

static void sleeping_gives_the_memory_back(void)
{
    for (far_operation operation = FAR_READ; operation <= FAR_WRITE; operation++) {
        node *importer = start_apart("importer", NULL);
        node *exporter = start_apart("exporter", NULL);
        buffer_pair two = operation == FAR_READ
                              ? pair_open(importer, &gpu_medium, exporter, &chain_medium, LARGE)
                              : pair_open(exporter, &chain_medium, importer, &gpu_medium, LARGE);
        plan *moves = scattered(two, operation, 10, 1000);
        verify(moves, false);
        size_t awake = free_bytes(importer);
        put_to_sleep(plan_source(moves));
        check_soon(free_bytes(importer) > awake + LARGE / 2);
        wake(plan_source(moves));
        verify(moves, false);
        test_clean_up();
    }
}

/* Such a read copies at once, and then waits for the owner to confirm that it has not slept. */
static void a_read_that_waits_for_a_stopped_owner_does_not_hold_up_deregistering(void)
{
    buffer_pair two = pair_open(start(NULL, "here", NULL), &chain_medium,
                                start_apart("there", NULL), &chain_medium, 3 * FAR_MIB);
    plan *moves = scattered(two, FAR_READ, 3, 1000);
    verify(moves, false);
    process_stop(two.remote->owner->home);
    job *moving = job_start(moves, &(far_transfer_options){.timeout = PATIENCE});
    check_status(job_wait(moving, 100 * FAR_MILLISECOND), FAR_PENDING);
    buffer_close(two.local);
    buffer_fill(two.local);
    process_resume(two.remote->owner->home);
    far_status status = job_wait(moving, PATIENCE);
    check_that(status == FAR_OK || status == FAR_ERR_STALE, "it gave %d", status);
    buffer_check(two.local);
}

static void fabric_memory_is_read_in_place(void)
{
    need_fabric();
    buffer_pair two = pair_open(start(NULL, "here", NULL), &fabric_medium,
                                start_apart("there", NULL), &fabric_medium, 21 * FAR_MIB);
    verify_both_directions(two, false);
    check_sleeper(two, two.remote, false);
}

static void fabric_memory_is_relayed_without_an_imex_channel(void)
{
    need_standin("take a process's IMEX channel away");
    node *here = start_apart("here", NULL);
    test_setenv("STANDIN_CUDA_IMEX", "0");
    buffer_pair two =
        pair_open(here, &fabric_medium, start_apart("there", NULL), &fabric_medium, 3 * FAR_MIB);
    verify_direction(two, FAR_READ, false);
    verify_direction(two, FAR_WRITE, true);
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(a_transfer_after_a_wake_up_moves_the_new_bytes),
        TEST(a_transfer_during_the_sleep_fails_and_harms_nobody),
        TEST(sleeping_gives_the_memory_back),
        TEST(a_read_that_waits_for_a_stopped_owner_does_not_hold_up_deregistering),
        TEST(fabric_memory_is_read_in_place),
        TEST(fabric_memory_is_relayed_without_an_imex_channel),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
