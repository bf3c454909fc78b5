/* Shared and exclusive locks. */
#include "window/ranks.h"

enum { LOCKERS = 2 };

static unsigned turns;

/* Two words that are equal whenever no exclusive lock is held. */
static void change_or_read_a_pair(unsigned number, void *window)
{
    for (unsigned i = 0; i < turns; i++) {
        bool writes = (i + number) % 2;
        uint64_t pair[2];
        check_ok(far_window_lock(window, 0, writes ? FAR_LOCK_EXCLUSIVE : FAR_LOCK_SHARED));
        for (size_t k = 0; k < 2; k++)
            check_ok(
                far_window_fetch_and_op(window, NULL, &pair[k], FAR_UINT64, FAR_KEEP, 0, 8 * k));
        check(pair[0] == pair[1]);
        for (size_t k = 0; writes && k < 2; k++) {
            pair[k]++;
            check_ok(far_window_accumulate(window, &pair[k], 1, FAR_UINT64, FAR_REPLACE, 0, 8 * k));
        }
        check_ok(far_window_unlock(window, 0));
    }
}

static void contend(rank *self)
{
    _Atomic uint64_t pair[2] = {0};
    far_window *window = NULL;
    check_ok(far_window_create(self->world, (void *)pair, sizeof pair, &window));
    test_threads(LOCKERS, change_or_read_a_pair, window);
    check_ok(far_window_free(window));
    check(self->number != 0 || pair[0] == (uint64_t)self->size * turns);
}

static void contend_in_allocated_memory(rank *self)
{
    void *pair = NULL;
    uint64_t total = 0;
    far_window *window = NULL;
    check_ok(far_window_allocate(self->world, 16, &pair, &window));
    test_threads(LOCKERS, change_or_read_a_pair, window);
    check_ok(far_window_fence(window));
    check_ok(far_window_fetch_and_op(window, NULL, &total, FAR_UINT64, FAR_KEEP, 0, 0));
    check_ok(far_window_free(window));
    check(total == (uint64_t)self->size * turns);
}

static void an_exclusive_lock_excludes_ranks_and_threads(void)
{
    turns = test_rounds(90);
    ranks_run(4, mixed_paths, contend);
    ranks_run(4, mixed_paths, contend_in_allocated_memory);
    turns = test_rounds(3000);
    ranks_run(2, default_paths, contend_in_allocated_memory);
}

static void share_and_wait(rank *self)
{
    far_group_options options = {.size = sizeof options, .timeout = 300 * FAR_MILLISECOND};
    far_group *short_timeout = NULL;
    far_window *window = NULL;
    check_ok(far_group_create(self->agent, self->number, self->size, ranks_allgather, self,
                              &options, &short_timeout));
    check_ok(far_window_create(short_timeout, NULL, 0, &window));
    check_ok(far_group_release(short_timeout));
    check_error(far_window_unlock(window, 1), FAR_ERR_INVALID, "holds no lock");
    check_error(far_window_lock(window, 1, 0), FAR_ERR_INVALID, "far_lock_mode");
    check_status(far_window_lock(window, 3, FAR_LOCK_SHARED), FAR_ERR_RANGE);

    if (self->number != 2)
        check_ok(far_window_lock(window, 1, FAR_LOCK_SHARED));
    ranks_meet(self);
    if (self->number == 2) {
        check_error(far_window_lock(window, 1, FAR_LOCK_EXCLUSIVE), FAR_ERR_TIMEOUT, "has held");
        /* The request that timed out has left the queue, or it would block this one. */
        check_ok(far_window_lock(window, 1, FAR_LOCK_SHARED));
    }
    ranks_meet(self);
    check_ok(far_window_unlock(window, 1));
    ranks_meet(self);
    if (self->number == 2) {
        check_ok(far_window_lock(window, 1, FAR_LOCK_EXCLUSIVE));
        check_ok(far_window_unlock(window, 1));
        check_error(far_window_fence(window), FAR_ERR_TIMEOUT, "rank 0");
    }
    ranks_meet(self);
    check_ok(far_window_release(window));
}

static void shared_locks_coexist_and_waits_keep_the_timeout(void)
{
    ranks_run(3, default_paths, share_and_wait);
}

static atomic_bool polled;

static int poll_slowly(void *context)
{
    (void)context;
    polled = true;
    test_sleep(150 * FAR_MILLISECOND);
    return 0;
}

static void wait_with_slow_pings(rank *self)
{
    far_group_options options = {.size = sizeof options,
                                 .timeout = PATIENCE,
                                 .interrupted = self->number ? poll_slowly : NULL};
    far_group *slow = NULL;
    far_window *window = NULL;
    check_ok(far_group_create(self->agent, self->number, self->size, ranks_allgather, self,
                              &options, &slow));
    check_ok(far_window_create(slow, NULL, 0, &window));
    check_ok(far_group_release(slow));
    if (self->number == 0)
        check_ok(far_window_lock(window, 0, FAR_LOCK_EXCLUSIVE));
    else
        polled = false;
    ranks_meet(self);
    if (self->number == 0) {
        check_soon(polled);
    } else {
        check_ok(far_window_lock(window, 0, FAR_LOCK_EXCLUSIVE));
    }
    check_ok(far_window_unlock(window, 0));
    check_ok(far_window_free(window));
}

static void a_waiter_whose_pings_are_slow_gets_the_lock(void)
{
    ranks_run(2, default_paths, wait_with_slow_pings);
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(an_exclusive_lock_excludes_ranks_and_threads),
        TEST(shared_locks_coexist_and_waits_keep_the_timeout),
        TEST(a_waiter_whose_pings_are_slow_gets_the_lock),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
