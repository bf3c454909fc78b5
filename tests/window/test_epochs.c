/* Post, start, complete and wait; deferred locks; and `progress`. */
#include "window/window.h"

#include "window/ranks.h"

#include <farcopy/backend/loop.h>

static far_window *create(far_group *group, uint64_t **memory)
{
    far_window *window = NULL;
    *memory = test_memory(8, sizeof **memory);
    check_ok(far_window_create(group, *memory, 8 * sizeof **memory, &window));
    return window;
}

/* ---- Epochs ---- */

/* Now and then a rank is late, so that its neighbours sleep. */
static void exchange_with_neighbours(rank *self)
{
    uint64_t *memory;
    far_window *window = create(self->world, &memory);
    uint32_t sides[] = {(self->number + 1) % self->size,
                        (self->number + self->size - 1) % self->size};
    for (uint64_t turn = 1; turn <= test_rounds(300); turn++) {
        if (test_between(0, 30) == 0)
            test_sleep(test_magnitude(FAR_MICROSECOND, FAR_MILLISECOND));
        check(memory[0] == turn - 1 && memory[1] == turn - 1);
        uint32_t flags = turn % 50 ? 0 : FAR_EPOCH_NO_CHECK;
        check_ok(far_window_post(window, sides, 2, flags));
        if (flags)
            ranks_meet(self);
        check_ok(far_window_start(window, sides, 2, flags));
        for (uint64_t side = 0; side < 2; side++)
            check_ok(far_window_put(window, &turn, 8, sides[side], 8 * side, NULL));
        check_ok(far_window_complete(window));
        far_status status = far_window_wait(window, 0);
        check_ok(status == FAR_PENDING ? far_window_wait(window, FAR_FOREVER) : status);
        check(memory[0] == turn && memory[1] == turn);
    }
    check_ok(far_window_free(window));
}

static void an_epoch_brackets_the_neighbours_puts(void)
{
    ranks_run(3, default_paths, exchange_with_neighbours);
    ranks_run(4, mixed_paths, exchange_with_neighbours);
}

static void misuse_epochs(rank *self)
{
    uint64_t *memory;
    far_window *window = create(self->world, &memory);
    check_error(far_window_complete(window), FAR_ERR_INVALID, "started");
    check_error(far_window_wait(window, 0), FAR_ERR_INVALID, "posted");
    check_error(far_window_post(window, (uint32_t[]){0, 0}, 2, 0), FAR_ERR_INVALID, "twice");
    check_status(far_window_start(window, (uint32_t[]){2}, 1, 0), FAR_ERR_RANGE);
    check_status(far_window_start(window, NULL, 1, 0), FAR_ERR_INVALID);
    check_error(far_window_post(window, NULL, 0, 2), FAR_ERR_INVALID, "flags");
    check_ok(far_window_post(window, &self->number, 1, 0));
    check_error(far_window_post(window, NULL, 0, 0), FAR_ERR_INVALID, "still open");
    check_status(far_window_wait(window, FAR_MILLISECOND), FAR_PENDING);
    check_ok(far_window_start(window, &self->number, 1, 0));
    check_ok(far_window_complete(window));
    check_ok(far_window_wait(window, 0));

    check_ok(far_window_lock_all(window));
    check_error(far_window_lock_all(window), FAR_ERR_INVALID, "deferred");
    check_error(far_window_lock(window, 1 - self->number, FAR_LOCK_SHARED), FAR_ERR_INVALID,
                "deferred");
    check_ok(far_window_unlock_all(window));
    check_error(far_window_unlock_all(window), FAR_ERR_INVALID, "holds no lock");
    check_ok(far_window_free(window));
}

static void misuse_is_refused_and_breaks_nothing(void)
{
    ranks_run(2, default_paths, misuse_epochs);
}

static void lose_an_accumulate(rank *self, far_window *window)
{
    uint64_t word = 1;
    far_window_layout layout = {&(far_run){.length = 8, .count = 1}, 1, 1, 0};
    far_accumulation add = {sizeof add, FAR_UINT64, FAR_SUM, layout, &word, layout, NULL, {0}};
    ranks_revoke(self, 0, 1);
    if (self->number == 1) {
        for (int turn = 0; turn < 3; turn++)
            (void)far_window_accumulate_ordered(window, &add, 0, 0, NULL); /* may fail at once */
        check(far_window_flush(window, FAR_ALL_RANKS) > FAR_PENDING);
    }
    ranks_readmit(self, 0, 1);
}

static void complete_after_a_loss(rank *self)
{
    uint64_t *memory;
    uint32_t other = 1 - self->number;
    far_window *window = create(self->world, &memory);
    check_ok((self->number ? far_window_start : far_window_post)(window, &other, 1, 0));
    lose_an_accumulate(self, window);
    far_status status =
        self->number ? far_window_complete(window) : far_window_wait(window, FAR_FOREVER);
    check(status > FAR_PENDING && test_error_says("rank 1"));
    check(far_window_post(window, &other, 1, 0) > FAR_PENDING);
    check(far_window_free(window) > FAR_PENDING);
}

static void a_lost_write_fails_the_targets_wait(void)
{
    ranks_run(2, default_paths, complete_after_a_loss);
    ranks_run(2, tcp_paths, complete_after_a_loss);
}

/* Rank 0 leaves. Rank 1 would start towards ranks 0 and 2, and rank 2 tests for its completion. */
static void wait_for_the_departed(rank *self)
{
    uint64_t *memory;
    far_status status;
    far_window *window = create(self->world, &memory);
    if (self->number == 1)
        check_error(far_window_start(window, (uint32_t[]){2, 0}, 2, 0), FAR_ERR_PEER_LOST,
                    "rank 0");
    if (self->number == 2) {
        check_ok(far_window_post(window, (uint32_t[]){1}, 1, 0));
        check_soon((status = far_window_wait(window, 0)) != FAR_PENDING);
        check_error(status, FAR_ERR_PEER_LOST, "given up");
    }
    if (self->number == 0)
        check_ok(far_window_release(window));
    ranks_meet(self);
    if (self->number != 0)
        check_ok(far_window_release(window));
}

static void a_rank_that_has_gone_hangs_no_epoch(void)
{
    ranks_run(3, default_paths, wait_for_the_departed);
}

/* ---- Deferred locks ---- */

static void lock_put_and_unlock(rank *self)
{
    uint64_t *memory;
    far_window *window = create(self->world, &memory);
    uint32_t other = 1 - self->number;
    uint64_t value = 7;
    uint64_t got = 0;
    memory[1] = 9;
    ranks_meet(self);
    uint64_t before = calls_made(self);
    check_ok(far_window_lock_all(window));
    check_ok(far_window_unlock_all(window));
    check(calls_made(self) == before);
    ranks_meet(self);
    if (self->number == 0) {
        check_ok(far_window_lock_deferred(window, other, FAR_LOCK_EXCLUSIVE));
        check_ok(far_window_put(window, &value, 8, other, 0, NULL));
        check_ok(far_window_get(window, &got, 8, other, 8, NULL));
        check_ok(far_window_unlock(window, other));
        check(got == 9);
        check_soon(calls_made(self) == before + 1);
    }
    check_ok(far_window_free(window));
    check(memory[0] == (self->number ? 7 : 0));
}

static void a_lock_a_put_and_an_unlock_are_one_call(void)
{
    ranks_run(2, tcp_paths, lock_put_and_unlock);
}

/* Writers keep two words equal, in one batch or in steps, and readers compare them. */
static void contend(rank *self)
{
    uint64_t *memory;
    far_window *window = create(self->world, &memory);
    uint64_t rounds = test_rounds(150);
    for (uint64_t round = 0; round < rounds; round++) {
        uint64_t words[3] = {test_random()};
        check_ok(far_window_lock_deferred(window, 0, FAR_LOCK_EXCLUSIVE));
        check_ok(far_window_put(window, words, 8, 0, 0, NULL));
        if (round % 2) {
            check_ok(far_window_get(window, &words[2], 8, 0, 16, NULL));
            check_ok(far_window_flush_local(window, 0));
            words[2]++;
            check_ok(far_window_put(window, &words[2], 8, 0, 16, NULL));
        }
        check_ok(far_window_put(window, words, 8, 0, 8, NULL));
        check_ok(far_window_unlock(window, 0));

        check_ok(far_window_lock_all(window));
        check_ok(far_window_get(window, &words[0], 8, 0, 0, NULL));
        if (round % 3 == 0)
            check_ok(far_window_flush(window, FAR_ALL_RANKS));
        check_ok(far_window_get(window, &words[1], 8, 0, 8, NULL));
        check_ok(far_window_unlock_all(window));
        check(words[0] == words[1]);
    }
    check_ok(far_window_free(window));
    check(self->number || memory[2] == rounds / 2 * self->size);
}

static void deferred_locks_exclude_each_other(void)
{
    ranks_run(3, tcp_paths, contend);
    ranks_run(4, mixed_paths, contend);
}

static void unlock_after_a_loss(rank *self)
{
    uint64_t *memory;
    far_window *window = create(self->world, &memory);
    if (self->number == 1)
        check_ok(far_window_lock_deferred(window, 0, FAR_LOCK_EXCLUSIVE));
    lose_an_accumulate(self, window);
    if (self->number == 1)
        check(far_window_unlock(window, 0) > FAR_PENDING);
    ranks_meet(self);
    uint64_t word = 5;
    if (self->number == 2) {
        check_ok(far_window_lock_deferred(window, 0, FAR_LOCK_SHARED));
        check_ok(far_window_get(window, &word, 8, 0, 0, NULL));
        check(far_window_unlock(window, 0) > FAR_PENDING && test_error_says("rank 1"));
        check(word == 5);
    }
    check(far_window_free(window) > FAR_PENDING);
}

static void a_loss_under_a_deferred_lock_bars_the_lock(void)
{
    ranks_run(3, tcp_paths, unlock_after_a_loss);
}

static bool has_waiter(const far_window *window)
{
    return atomic_load(&window->sync_words->lock) & FAR_SYNC_QUEUED;
}

/* Ranks 0 and 1 hold their own parts, and reach for each other's while 2 and 3 wait for those. */
static void cross_under_lock_all(rank *self)
{
    uint64_t *memory;
    uint64_t word = 1;
    far_window *window = create(self->world, &memory);
    if (self->number < 2)
        check_ok(far_window_lock_all(window));
    ranks_meet(self);
    if (self->number >= 2) {
        check_ok(far_window_lock(window, self->number - 2, FAR_LOCK_EXCLUSIVE));
        check_ok(far_window_unlock(window, self->number - 2));
    } else {
        far_group *pair = NULL;
        check_soon(has_waiter(window));
        check_ok(far_group_select(self->world, (uint32_t[]){0, 1}, 2, &pair));
        check_ok(far_group_allgather(pair, NULL, NULL, 0));
        check_ok(far_group_release(pair));
        check_ok(far_window_put(window, &word, 8, 1 - self->number, 0, NULL));
        check_ok(far_window_flush(window, 1 - self->number));
        check_ok(far_window_unlock_all(window));
    }
    check_ok(far_window_free(window));
    check(memory[0] == (self->number < 2));
}

static void lock_all_passes_exclusive_locks_that_wait(void)
{
    ranks_run(4, default_paths, cross_under_lock_all);
    ranks_run(4, tcp_paths, cross_under_lock_all);
}

static void fail_to_flush(unsigned number, void *window)
{
    (void)number;
    check_status(far_window_flush(window, FAR_ALL_RANKS), FAR_ERR_STALE);
    check_ok(far_window_flush(window, FAR_ALL_RANKS));
}

static void get_under_a_lock_that_fails(rank *self)
{
    uint64_t *memory;
    uint64_t word;
    far_window *window = create(self->world, &memory);
    if (self->number == 1)
        check_ok(far_window_release(window));
    ranks_meet(self);
    if (self->number == 1)
        return;
    check_ok(far_window_lock_all(window));
    check_ok(far_window_get(window, &word, 8, 1, 0, NULL));
    test_threads(1, fail_to_flush, window);
    fail_to_flush(0, window);
    check_ok(far_window_release(window));
}

static void an_unsent_get_fails_its_own_threads_flush_too(void)
{
    ranks_run(2, tcp_paths, get_under_a_lock_that_fails);
}

static void get_detached_under_a_lock(rank *self)
{
    static uint64_t words[2];
    uint64_t got[2];
    far_window *window = NULL;
    check_ok(far_window_create_dynamic(self->world, &window));
    for (int i = 0; self->number == 1 && i < 2; i++)
        check_ok(far_window_attach(window, &words[i], 8));
    for (int turn = 0; turn < 2; turn++) {
        check_ok(far_window_fence(window));
        if (self->number == 0) {
            check_ok(far_window_lock_deferred(window, 1, FAR_LOCK_EXCLUSIVE));
            for (int i = 0; i < 2; i++)
                check_ok(far_window_get(window, &got[i], 8, 1, (uintptr_t)&words[i], NULL));
            check_status(far_window_unlock(window, 1), turn ? FAR_ERR_RANGE : FAR_OK);
        }
        check_ok(far_window_fence(window));
        if (self->number == 1 && !turn)
            check_ok(far_window_detach(window, &words[1]));
    }
    check_ok(far_window_lock(window, 1, FAR_LOCK_SHARED));
    check_ok(far_window_unlock(window, 1));
    check_ok(far_window_free(window));
}

static void a_failed_get_leaves_the_lock_usable(void)
{
    ranks_run(2, tcp_paths, get_detached_under_a_lock);
}

static void add_and_flush_locally(rank *self)
{
    uint64_t *memory;
    uint64_t one = 1;
    far_window *window = create(self->world, &memory);
    far_window_layout word = {&(far_run){.length = 8, .count = 1}, 1, 1, 0};
    far_accumulation add = {sizeof add, FAR_UINT64, FAR_SUM, word, &one, word, NULL, {0}};
    check_ok(far_window_lock_all(window));
    check_ok(far_window_accumulate_ordered(window, &add, 1 - self->number, 0, NULL));
    check_ok(far_window_flush_local(window, FAR_ALL_RANKS));
    check_soon(atomic_load((_Atomic uint64_t *)memory) == 1);
    check_ok(far_window_unlock_all(window));
    check_ok(far_window_free(window));
}

static void a_local_flush_sends_what_a_deferred_lock_holds_back(void)
{
    ranks_run(2, tcp_paths, add_and_flush_locally);
}

/* Rank 0 counts its post as sent, and sends nothing. */
static void lose_a_signal(rank *self)
{
    uint64_t *memory;
    uint32_t other = 1 - self->number;
    far_window *window = create(self->world, &memory);
    if (self->number == 0) {
        check_ok(far_window_post(window, &other, 1, FAR_EPOCH_NO_CHECK));
        window->targets[other].signals_sent[FAR_POSTED]++;
        check_ok(far_window_wait(window, FAR_FOREVER));
    } else {
        check_ok(far_window_start(window, &other, 1, 0));
        check_ok(far_window_complete(window));
    }
    check_ok(far_window_free(window));
}

static void a_signal_that_a_connection_has_lost_is_fetched(void)
{
    ranks_run(2, tcp_paths, lose_a_signal);
}

/* ---- Progress ---- */

static atomic_uint progress_calls;

static void count_progress(void *context)
{
    if (((const rank *)context)->number == 0)
        atomic_fetch_add(&progress_calls, 1);
}

/* Rank 1 acts only once rank 0's `progress` has run for a while, as if it waited for a message. */
static void await_progress(const rank *self)
{
    unsigned before = atomic_load(&progress_calls);
    if (self->number == 1)
        check_soon(atomic_load(&progress_calls) - before > 100);
}

static void wait_with_progress(rank *self)
{
    far_group_options options = {
        .size = sizeof options, .context = self, .progress = count_progress};
    far_group *group = NULL;
    uint64_t *memory;
    uint32_t other = 1 - self->number;
    check_ok(
        far_group_create(self->agent, self->number, 2, ranks_allgather, self, &options, &group));
    await_progress(self);
    far_window *window = create(group, &memory);
    await_progress(self);
    check_ok(far_window_fence(window));
    await_progress(self);
    check_ok((self->number ? far_window_post : far_window_start)(window, &other, 1, 0));
    if (self->number == 1)
        check_ok(far_window_lock(window, 0, FAR_LOCK_EXCLUSIVE));
    ranks_meet(self);
    await_progress(self);
    if (self->number == 0)
        check_ok(far_window_lock(window, 0, FAR_LOCK_EXCLUSIVE));
    check_ok(far_window_unlock(window, 0));
    check_ok(far_window_free(window));
    check_ok(far_group_release(group));
}

static void a_waiting_rank_lets_others_progress(void)
{
    ranks_run(2, default_paths, wait_with_progress);
    ranks_run(2, (const char *const[]){"spin=1s", NULL}, wait_with_progress);
}

/* ---- A waiting rank answers calls itself ---- */

struct stall {
    far_task task;
    atomic_bool begun;
    atomic_bool over;
};

static void stall_loop(far_task *task)
{
    struct stall *stall = FAR_CONTAINER(task, struct stall, task);
    atomic_store(&stall->begun, true);
    check_soon(atomic_load(&stall->over));
}

static struct stall *stall_every_loop(rank *self)
{
    struct stall *stall = test_memory(1, sizeof *stall);
    ranks_meet(self);
    stall->task.run = stall_loop;
    far_loop_defer(far_agent_loop(self->agent), &stall->task, 0);
    check_soon(atomic_load(&stall->begun));
    ranks_meet(self);
    return stall;
}

static void do_nothing(void *unused)
{
    (void)unused;
}

/* Returns once the loop has let go of `stall`. */
static void end_stall(rank *self, struct stall *stall)
{
    atomic_store(&stall->over, true);
    far_loop_call(far_agent_loop(self->agent), do_nothing, NULL);
}

static void fence_without_loops(rank *self)
{
    uint64_t *memory;
    far_window *window = create(self->world, &memory);
    struct stall *stall = stall_every_loop(self);
    for (uint64_t turn = 1; turn <= 10; turn++) {
        check_ok(far_window_put(window, &turn, 8, 1 - self->number, turn % 2 * 8, NULL));
        check_ok(far_window_fence(window));
        check(memory[turn % 2] == turn);
    }
    end_stall(self, stall);
    check_ok(far_window_free(window));
}

static void fences_over_tcp_need_no_other_thread(void)
{
    ranks_run(2, (const char *const[]){"paths=tcp spin=1s", NULL}, fence_without_loops);
}

static void count_up(far_window *window, uint64_t from, uint64_t to)
{
    for (uint64_t one = 1, before; from < to; from++) {
        check_ok(far_window_fetch_and_op(window, &one, &before, FAR_UINT64, FAR_SUM, 1, 0));
        check(before == from);
    }
}

/* Rank 1 answers first with its loop stalled, and then stops serving and relies on that loop. */
static void serve_and_stop(rank *self)
{
    uint64_t *memory;
    far_window *window = create(self->world, &memory);
    _Atomic uint64_t *count = (_Atomic uint64_t *)memory;
    struct stall *stall = stall_every_loop(self);
    if (self->number == 0) {
        end_stall(self, stall);
        count_up(window, 0, 20);
    }
    while (self->number == 1 && atomic_load(count) < 10)
        check(far_agent_serve(self->agent) <= FAR_PENDING);
    end_stall(self, stall);
    ranks_meet(self);
    if (self->number == 0)
        check_ok(far_window_put(window, &(uint64_t){21}, 8, 1, 8, NULL));
    check_ok(far_window_free(window));
    check(self->number == 0 || (memory[0] == 20 && memory[1] == 21));
    check(far_agent_serve(self->agent) <= FAR_PENDING); /* the agent ends under a lease */
}

static void a_polling_program_can_answer_in_place_of_the_agent(void)
{
    ranks_run(2, default_paths, serve_and_stop);
    ranks_run(2, tcp_paths, serve_and_stop);
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(an_epoch_brackets_the_neighbours_puts),
        TEST(misuse_is_refused_and_breaks_nothing),
        TEST(a_lost_write_fails_the_targets_wait),
        TEST(a_rank_that_has_gone_hangs_no_epoch),
        TEST(a_lock_a_put_and_an_unlock_are_one_call),
        TEST(deferred_locks_exclude_each_other),
        TEST(a_loss_under_a_deferred_lock_bars_the_lock),
        TEST(lock_all_passes_exclusive_locks_that_wait),
        TEST(an_unsent_get_fails_its_own_threads_flush_too),
        TEST(a_failed_get_leaves_the_lock_usable),
        TEST(a_local_flush_sends_what_a_deferred_lock_holds_back),
        TEST(a_signal_that_a_connection_has_lost_is_fetched),
        TEST(a_waiting_rank_lets_others_progress),
        TEST(fences_over_tcp_need_no_other_thread),
        TEST(a_polling_program_can_answer_in_place_of_the_agent),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
