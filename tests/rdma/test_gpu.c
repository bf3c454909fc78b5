/* GPU memory that is mapped anew under a card, and GPU memory that is staged. */
#include "gpu/media.h"
#include "rdma/hosts.h"

static far_status run_sleep(void *address)
{
    gpu_sleep(far_pointer(*(uint64_t *)address));
    return FAR_OK;
}

static far_status run_wake(void *address)
{
    gpu_wake(far_pointer(*(uint64_t *)address));
    return FAR_OK;
}

static void put_to_sleep(buffer *self)
{
    check_ok(process_call(self->owner->home, run_sleep, &self->place.address, sizeof(uint64_t)));
}

static void wake_up(buffer *self)
{
    check_ok(process_call(self->owner->home, run_wake, &self->place.address, sizeof(uint64_t)));
    buffer_fill(self);
}

/* Calls `run` for each direction, with the remappable memory at each end. */
static void on_each_side(void (*run)(const hosts *two, buffer *sleeper, far_operation operation))
{
    for (int local = 0; local <= 1; local++, test_clean_up()) {
        hosts two = hosts_open((hosts_shape){.local = local ? &chain_medium : &host_medium,
                                             .remote = local ? &host_medium : &chain_medium});
        for (far_operation operation = FAR_READ; operation <= FAR_WRITE; operation++) {
            plan_verify(hosts_tiny(&two, operation), NULL);
            run(&two, local ? two.local : two.remote, operation);
        }
    }
}

static void remap_and_move(const hosts *two, buffer *sleeper, far_operation operation)
{
    for (int round = 0; round < 3; round++) {
        put_to_sleep(sleeper);
        wake_up(sleeper);
        plan_verify(hosts_tiny(two, operation), NULL);
    }
}

static void a_transfer_right_after_a_wake_up_moves_the_new_bytes(void)
{
    on_each_side(remap_and_move);
}

/* The ends of the wider region keep their pages. */
static void a_region_inside_a_wider_one_is_remapped_by_itself(void)
{
    const uint64_t third = 2 * FAR_MIB;
    hosts two = hosts_open((hosts_shape){.local = &chain_medium, .bytes = 3 * third});
    buffer_register(two.local, third, third, 0);
    for (far_operation operation = FAR_READ; operation <= FAR_WRITE; operation++) {
        plan *moves = plan_create(operation, two.local, two.peer, two.remote, 1);
        plan_add(moves, third + 100, 200, 300);
        plan_verify(moves, NULL);
        gpu_remap(far_pointer(two.local->place.address), third, third);
        buffer_fill(two.local);
        plan_verify(moves, NULL);
    }
}

static void remap_under_a_chunk(const hosts *two, buffer *sleeper, far_operation operation)
{
    card_set(CARD(0, 0), "hold=1");
    job *moving = job_start(hosts_tiny(two, operation), NULL);
    check_soon(hosts_rail(two, 0, 0).bytes_in_flight > 0);
    put_to_sleep(sleeper);
    wake_up(sleeper);
    card_set(CARD(0, 0), "hold=0");
    hosts_await(moving);
}

static void a_chunk_that_reaches_the_old_pages_is_moved_again(void)
{
    on_each_side(remap_under_a_chunk);
}

static void move_while_asleep(const hosts *two, buffer *sleeper, far_operation operation)
{
    put_to_sleep(sleeper);
    check_status(plan_run(hosts_tiny(two, operation), NULL).status, FAR_ERR_STALE);
    wake_up(sleeper);
    buffer_fill(sleeper == two->local ? two->remote : two->local);
    plan_verify(hosts_tiny(two, operation), NULL);
}

static void unmapped_memory_is_stale(void)
{
    on_each_side(move_while_asleep);
}

static void sleep_unused(const hosts *two, buffer *sleeper, far_operation operation)
{
    (void)operation;
    int card = CARD(sleeper == two->remote, 0);
    check(card_count(card).registrations == OF_A_PORT + 1);
    put_to_sleep(sleeper);
    check_soon(card_count(card).registrations == OF_A_PORT);
    wake_up(sleeper);
}

static void the_card_lets_go_of_unmapped_memory(void)
{
    on_each_side(sleep_unused);
}

static void memory_that_cannot_be_remapped_needs_no_word_from_the_owner(void)
{
    hosts two = hosts_open((hosts_shape){.local = &chain_medium, .remote = &gpu_medium});
    hosts_move(&two);
    plan *moves = hosts_bulk(&two, FAR_WRITE);
    process_stop(two.owner->home);
    job *moving = job_start(moves, NULL);
    check_ok(job_wait(moving, PATIENCE));
    process_resume(two.owner->home);
    hosts_await(moving);
}

/* ---- Staging ------------------------------------------------------------------------------- */

/* The first caller's card is held while that caller has all of the owner's buffers. */
static void a_caller_that_loses_its_buffers_loses_nothing_else(void)
{
    for (far_operation operation = FAR_READ; operation <= FAR_WRITE; operation++, test_clean_up()) {
        test_setenv("FARCOPY_RDMA_TIMEOUT", "600s");
        hosts two = hosts_open((hosts_shape){.cards = "hosts=3 dmabuf=0",
                                             .options = "staging_memory=2M rail_sampling=off",
                                             .remote = &gpu_medium,
                                             .bytes = 4 * FAR_MIB});
        buffer *other = hosts_add(2, "other", NULL, 4096);
        hosts second = {other->owner, two.owner, NULL, other,
                        buffer_create(two.owner, &gpu_medium, 4096)};
        buffer_open(second.remote, 0);
        second.peer = node_meet(other->owner, two.owner);
        plan_verify(hosts_tiny(&two, operation), NULL);
        check_soon(card_count(CARD(1, 0)).registrations == OF_A_PORT);

        card_set(CARD(0, 0), "hold=1");
        job *slow =
            job_start(hosts_bulk(&two, operation), &(far_transfer_options){.notification = ""});
        check_soon(card_count(CARD(1, 0)).registrations == OF_A_PORT + 3);
        plan_verify(hosts_tiny(&second, FAR_WRITE), NULL);
        check_status(job_wait(slow, 0), FAR_PENDING);
        card_set(CARD(0, 0), "hold=0");
        hosts_await(slow);
        check(hosts_rail(&two, 0, 0).failures == 0); /* an ended session would take the rail down */
        check(node_describe(two.owner).notifications_received == 1);
        buffer_check(second.remote);
    }
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(a_transfer_right_after_a_wake_up_moves_the_new_bytes),
        TEST(a_region_inside_a_wider_one_is_remapped_by_itself),
        TEST(a_chunk_that_reaches_the_old_pages_is_moved_again),
        TEST(unmapped_memory_is_stale),
        TEST(the_card_lets_go_of_unmapped_memory),
        TEST(memory_that_cannot_be_remapped_needs_no_word_from_the_owner),
        TEST(a_caller_that_loses_its_buffers_loses_nothing_else),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
