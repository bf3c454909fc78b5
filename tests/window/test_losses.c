/* A write that fails must fail whatever would tell another rank that its bytes have arrived. */
#include "window/ranks.h"

#include <stdlib.h>
#include <sys/mman.h>

enum { RANKS = 5, LENGTH = 1 << 16, ORIGIN = 3, TARGET = 1 };

/* ---- Ranks in threads. The target revokes the origin for as long as the write takes ---- */

enum write { SMALL_PUT, LARGE_PUT, AWAITED_PUT, ACCUMULATE, SWAP, WRITES };

static far_status write_and_wait(far_window *window, enum write write, uint64_t offset)
{
    static const uint64_t words[LENGTH / sizeof(uint64_t)] = {1};
    far_request *request = NULL;
    uint64_t before;
    if (write == SWAP)
        return far_window_swap(window, words, &before, FAR_UINT64, TARGET, offset);
    if (write == ACCUMULATE)
        FAR_TRY(far_window_accumulate(window, words, 1, FAR_UINT64, FAR_SUM, TARGET, offset));
    else
        FAR_TRY(far_window_put(window, words, write == LARGE_PUT ? LENGTH : 8, TARGET, offset,
                               write == AWAITED_PUT ? &request : NULL));
    if (!request)
        return far_window_flush(window, TARGET);
    far_status status = far_request_wait(request, FAR_FOREVER);
    check_ok(far_request_release(request));
    return status;
}

static void lose_a_write(rank *self, far_window *window, enum write write)
{
    ranks_revoke(self, TARGET, ORIGIN);
    if (self->number == ORIGIN)
        check(write_and_wait(window, write, 0) > FAR_PENDING);
    ranks_readmit(self, TARGET, ORIGIN);
}

static far_window *allocate(far_group *group)
{
    void *memory;
    far_window *window = NULL;
    check_ok(far_window_allocate(group, LENGTH, &memory, &window));
    return window;
}

static void check_told(far_status status)
{
    check_that(status > FAR_PENDING && test_error_says("an operation of rank 3"), "it gave %s: %s",
               far_status_name(status), far_last_error());
}

static void fence_after_each_loss(rank *self)
{
    for (enum write write = 0; write < WRITES; write++) {
        far_window *window = allocate(self->world);
        far_window *sound = allocate(self->world);
        check_ok(far_window_fence(window));
        lose_a_write(self, window, write);
        check_ok(far_window_free(sound));
        check_told(far_window_fence(window));
        check(far_window_fence(window) > FAR_PENDING);
        check_ok(far_group_allgather(self->world, NULL, NULL, 0)); /* every rank has been told */
        check(far_window_free(window) > FAR_PENDING);
    }
    far_window *window = allocate(self->world);
    lose_a_write(self, window, SMALL_PUT);
    check_told(far_window_free(window));
}

static void gather_after_a_loss(rank *self)
{
    uint32_t all[RANKS];
    far_group *wider = NULL;
    far_group *without_target = NULL;
    far_window *window = allocate(self->world);
    check_ok(far_group_select(self->world, (uint32_t[]){4, 2, 0, ORIGIN, TARGET}, RANKS, &wider));
    lose_a_write(self, window, SMALL_PUT);
    if (self->number != TARGET) {
        check_ok(far_group_select(self->world, (uint32_t[]){0, 2, 3, 4}, 4, &without_target));
        check_ok(far_group_allgather(without_target, NULL, NULL, 0));
        check_ok(far_group_release(without_target));
    }
    check_told(far_group_allgather(wider, NULL, NULL, 0));
    check_ok(far_group_allgather(wider, NULL, NULL, 0));
    lose_a_write(self, window, SMALL_PUT);
    check_told(far_group_allgather(self->world, &self->number, all, sizeof *all));
    check_ok(far_group_allgather(self->world, &self->number, all, sizeof *all));
    check_told(far_window_free(window));
    check_ok(far_group_release(wider));
}

static void lock_after_a_loss(rank *self)
{
    for (far_lock_mode mode = FAR_LOCK_SHARED; mode <= FAR_LOCK_EXCLUSIVE; mode++) {
        far_window *window = allocate(self->world);
        if (!*(const char *)test_data())
            await_direct(window, TARGET);
        if (self->number == ORIGIN)
            check_ok(far_window_lock(window, TARGET, mode));
        lose_a_write(self, window, SMALL_PUT);
        if (self->number == ORIGIN)
            check(far_window_unlock(window, TARGET) > FAR_PENDING);
        ranks_meet(self);
        check_told(far_window_lock(window, TARGET, mode));
        check_ok(far_window_lock(window, 0, mode));
        check_ok(far_window_unlock(window, 0));
        ranks_meet(self);
        check_ok(far_window_release(window));
    }
}

/* The origin is still shut out when it unlocks, so the target does not hear of that. */
static void lock_after_a_lost_unlock(rank *self)
{
    far_window *window = allocate(self->world);
    if (!*(const char *)test_data())
        await_direct(window, TARGET);
    if (self->number == ORIGIN)
        check_ok(far_window_lock(window, TARGET, FAR_LOCK_EXCLUSIVE));
    ranks_revoke(self, TARGET, ORIGIN);
    if (self->number == ORIGIN) {
        check(write_and_wait(window, SMALL_PUT, 0) > FAR_PENDING);
        check(far_window_unlock(window, TARGET) > FAR_PENDING);
    }
    ranks_meet(self);
    if (self->number != ORIGIN)
        check_told(far_window_lock(window, TARGET, FAR_LOCK_EXCLUSIVE));
    ranks_meet(self);
    check_ok(far_window_release(window));
}

/* The put fails when it asks what is attached, and so never begins. */
static void fence_after_a_failed_look_up(rank *self)
{
    static uint64_t word;
    far_window *window = NULL;
    check_ok(far_window_create_dynamic(self->world, &window));
    check_ok(far_window_attach(window, &word, sizeof word));
    ranks_revoke(self, TARGET, ORIGIN);
    if (self->number == ORIGIN)
        check(write_and_wait(window, SMALL_PUT, (uintptr_t)&word) > FAR_PENDING);
    ranks_readmit(self, TARGET, ORIGIN);
    check_told(far_window_free(window));
}

static void fence_after_harmless_errors(rank *self)
{
    uint64_t word = 0;
    far_window *window = allocate(self->world);
    check_status(far_window_put(window, &word, 8, TARGET, LENGTH, NULL), FAR_ERR_RANGE);
    check_status(far_window_put(window, &word, 8, RANKS, 0, NULL), FAR_ERR_RANGE);
    check_status(far_window_accumulate(window, &word, 1, FAR_UINT64, FAR_SUM, TARGET, 1),
                 FAR_ERR_INVALID);
    ranks_revoke(self, TARGET, ORIGIN);
    if (self->number == ORIGIN)
        check(far_window_get(window, &word, 8, TARGET, 0, NULL) > FAR_PENDING ||
              far_window_flush(window, TARGET) > FAR_PENDING);
    ranks_readmit(self, TARGET, ORIGIN);
    check_ok(far_window_free(window));
}

/* Nothing but the fence itself finds that the operation has failed. */
static void fence_over_a_refused_put(rank *self)
{
    uint64_t word = 1;
    far_window *window = NULL;
    void *constants = mmap(NULL, LENGTH, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    check(constants != MAP_FAILED);
    check_ok(far_window_create(self->world, constants, LENGTH, &window));
    if (self->number == ORIGIN)
        check_ok(far_window_put(window, &word, sizeof word, TARGET, 0, NULL));
    check_error(far_window_fence(window), FAR_ERR_PERMISSION,
                self->number == ORIGIN ? "rank 1" : "an operation of rank 3");
    ranks_meet(self);
    check_ok(far_window_release(window));
    check(munmap(constants, LENGTH) == 0);
}

#define AMONG_THREADS(name, function)                                                              \
    static void name(void)                                                                         \
    {                                                                                              \
        ranks_run(RANKS, (const char *const[]){test_data(), NULL}, function);                      \
    }

AMONG_THREADS(a_lost_write_fails_every_ranks_fence, fence_after_each_loss)
AMONG_THREADS(a_lost_write_fails_the_next_barrier_with_its_target, gather_after_a_loss)
AMONG_THREADS(a_lost_write_fails_the_next_lockers, lock_after_a_loss)
AMONG_THREADS(a_lost_write_and_unlock_fail_the_next_lockers, lock_after_a_lost_unlock)
AMONG_THREADS(a_put_that_cannot_begin_fails_every_ranks_fence, fence_after_a_failed_look_up)
AMONG_THREADS(bad_arguments_and_a_failed_get_fail_no_fence, fence_after_harmless_errors)
AMONG_THREADS(a_refused_put_fails_every_ranks_fence, fence_over_a_refused_put)

/* ---- Ranks in processes. Rank 1 is stopped until rank 0's operation has timed out ---- */

static far_window *own_window;
static uint64_t own_words[LENGTH / sizeof(uint64_t)];

static far_status create_there(void *world)
{
    return far_window_create(*(far_group **)world, own_words, LENGTH, &own_window);
}

static far_status put_there(void *unused)
{
    (void)unused;
    return write_and_wait(own_window, LARGE_PUT, 0);
}

static far_status fence_there(void *unused)
{
    (void)unused;
    return far_window_fence(own_window);
}

static far_status release_there(void *world)
{
    FAR_TRY(far_window_release(own_window));
    return far_group_release(*(far_group **)world);
}

static far_status run_on(member *members, unsigned number, far_status (*function)(void *))
{
    return process_call(members[number].node->home, function, &members[number].world,
                        sizeof(far_group *));
}

static void create(unsigned number, void *members)
{
    check_ok(run_on(members, number, create_there));
}

static void fail_to_fence(unsigned number, void *members)
{
    far_status status = run_on(members, number, fence_there);
    check_that(status == FAR_ERR_TIMEOUT || status == FAR_ERR_UNKNOWN_OUTCOME,
               "the fence of rank %u gave %s", number, far_status_name(status));
}

static void a_put_that_timed_out_fails_every_ranks_fence(void)
{
    member *members = members_start(3, test_text("timeout=1s %s", (const char *)test_data()), 0);
    test_threads(3, create, members);
    process_stop(members[TARGET].node->home);
    check(run_on(members, 0, put_there) > FAR_PENDING);
    process_resume(members[TARGET].node->home);
    test_threads(3, fail_to_fence, members);
    for (unsigned i = 0; i < 3; i++)
        check_ok(run_on(members, i, release_there));
}

#define ON_BOTH(function)                                                                          \
    {"shm/" #function, function, ""},                                                              \
    {                                                                                              \
        "tcp/" #function, function, "paths=tcp"                                                    \
    }

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        ON_BOTH(a_put_that_timed_out_fails_every_ranks_fence),
        ON_BOTH(a_refused_put_fails_every_ranks_fence),
        ON_BOTH(a_lost_write_fails_every_ranks_fence),
        ON_BOTH(a_put_that_cannot_begin_fails_every_ranks_fence),
        ON_BOTH(a_lost_write_fails_the_next_barrier_with_its_target),
        ON_BOTH(a_lost_write_fails_the_next_lockers),
        ON_BOTH(a_lost_write_and_unlock_fail_the_next_lockers),
        ON_BOTH(bad_arguments_and_a_failed_get_fail_no_fence),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
