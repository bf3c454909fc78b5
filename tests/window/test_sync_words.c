/* Locks and fences in allocated windows, where ranks on one host need no calls for them. */
#include "window/ranks.h"

#include <string.h>

enum { ODD_LENGTH = 1001 };

static far_window *allocate_directly(rank *self, size_t length, void **memory)
{
    far_window *window = NULL;
    check_ok(far_window_allocate(self->world, length, memory, &window));
    for (uint32_t target = 0; target < self->size; target++)
        await_direct(window, target);
    ranks_meet(self);
    return window;
}

static void lock_and_fence_alone(rank *self)
{
    void *memory;
    far_window *window = allocate_directly(self, ODD_LENGTH, &memory);
    uint32_t next = (self->number + 1) % self->size;
    uint64_t before = calls_made(self);
    for (int turn = 0; turn < 100; turn++) {
        check_ok(far_window_lock(window, next, turn % 2 ? FAR_LOCK_SHARED : FAR_LOCK_EXCLUSIVE));
        check_ok(far_window_unlock(window, next));
        check_ok(far_window_fence(window));
    }
    check(calls_made(self) == before);
    check_error(far_window_unlock(window, next), FAR_ERR_INVALID, "holds no lock");
    check_ok(far_window_free(window));
}

/* A rank that has gone to sleep is woken by a call, so these spin for as long as they may. */
static void free_locks_and_fences_make_no_call(void)
{
    ranks_run(2, (const char *const[]){"spin=1s", NULL}, lock_and_fence_alone);
}

static void fill_to_the_edge(rank *self)
{
    uint8_t ones[ODD_LENGTH + 1];
    void *memory;
    far_window *window = allocate_directly(self, ODD_LENGTH, &memory);
    far_window_info info = FAR_INIT(info);
    uint32_t other = 1 - self->number;
    memset(ones, 0xff, sizeof ones);
    check_ok(far_window_describe(window, other, &info));
    check(info.length == ODD_LENGTH);
    check_error(far_window_put(window, ones, sizeof ones, other, 0, NULL), FAR_ERR_RANGE, "1001");
    check_status(far_window_get(window, ones, 8, other, 1024, NULL), FAR_ERR_RANGE);
    check_ok(far_window_put(window, ones, ODD_LENGTH, other, 0, NULL));
    check_ok(far_window_fence(window));
    check(memcmp(memory, ones, ODD_LENGTH) == 0);
    check_ok(far_window_lock(window, other, FAR_LOCK_EXCLUSIVE));
    check_ok(far_window_unlock(window, other));
    check_ok(far_window_free(window));
    check_status(far_window_allocate(self->world, SIZE_MAX - 8, &memory, &window),
                 FAR_ERR_NO_MEMORY);
}

static void the_sync_words_are_no_part_of_the_window(void)
{
    ranks_run(2, default_paths, fill_to_the_edge);
}

/* Rank 1 has no part, and so no sync words. Now and then a rank is late, so that others sleep. */
static void pass_fences_together(rank *self)
{
    void *memory;
    far_window *window = NULL;
    uint64_t one = 1;
    check_ok(far_window_allocate(self->world, self->number == 1 ? 0 : 16, &memory, &window));
    for (uint64_t turn = 0; turn < test_rounds(600); turn++) {
        uint64_t sum;
        if (test_between(0, 30) == 0)
            test_sleep(test_magnitude(FAR_MICROSECOND, FAR_MILLISECOND));
        check_ok(far_window_accumulate(window, &one, 1, FAR_UINT64, FAR_SUM, 0, turn % 2 * 8));
        check_ok(far_window_fence(window));
        check_ok(
            far_window_fetch_and_op(window, NULL, &sum, FAR_UINT64, FAR_KEEP, 0, turn % 2 * 8));
        check(sum == (turn / 2 + 1) * self->size);
    }
    check_ok(far_window_free(window));
}

static void no_rank_leaves_a_fence_before_all_have_come(void)
{
    ranks_run(5, default_paths, pass_fences_together);
    ranks_run(5, (const char *const[]){"", "", "paths=tcp", NULL}, pass_fences_together);
}

static void wait_behind_a_direct_lock(rank *self)
{
    far_group_options options = {.size = sizeof options, .timeout = 300 * FAR_MILLISECOND};
    far_group *short_timeout = NULL;
    far_window *window = NULL;
    void *memory;
    check_ok(far_group_create(self->agent, self->number, self->size, ranks_allgather, self,
                              &options, &short_timeout));
    check_ok(far_window_allocate(short_timeout, 8, &memory, &window));
    check_ok(far_group_release(short_timeout));
    await_direct(window, 0);
    for (far_lock_mode held = FAR_LOCK_SHARED; held <= FAR_LOCK_EXCLUSIVE; held++) {
        ranks_meet(self);
        uint64_t before = calls_made(self);
        if (self->number == 1) {
            check_ok(far_window_lock(window, 0, held));
            check(calls_made(self) == before); /* the earlier queue has left no flag set */
        }
        ranks_meet(self);
        if (self->number == 2) {
            check_error(far_window_lock(window, 0, FAR_LOCK_EXCLUSIVE), FAR_ERR_TIMEOUT, "rank 1");
            check_error(far_window_unlock(window, 0), FAR_ERR_INVALID, "holds no lock");
            check_status(far_window_lock(window, 0, FAR_LOCK_SHARED),
                         held == FAR_LOCK_SHARED ? FAR_OK : FAR_ERR_TIMEOUT);
            if (held == FAR_LOCK_SHARED)
                check_ok(far_window_unlock(window, 0));
        }
        ranks_meet(self);
        if (self->number == 1)
            check_ok(far_window_unlock(window, 0));
    }
    ranks_meet(self);
    check_ok(far_window_release(window));
}

static void a_direct_lock_heads_the_queue(void)
{
    ranks_run(3, default_paths, wait_behind_a_direct_lock);
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(free_locks_and_fences_make_no_call),
        TEST(the_sync_words_are_no_part_of_the_window),
        TEST(no_rank_leaves_a_fence_before_all_have_come),
        TEST(a_direct_lock_heads_the_queue),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
