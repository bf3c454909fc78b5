/* Operations on a window whose connection breaks after the target has answered. */
#include <farcopy/window.h>

#include "harness/gathering.h"
#include "tcp/relay.h"

/* Rank 0 is the caller, and rank 1 the owner behind the relay. */
static struct pair {
    relay *between;
    gathering gathering;
    far_agent *agents[2];
    far_window *windows[2];
    _Atomic uint64_t words[2];

    far_status (*operation)(far_window *window);
    void (*meanwhile)(void); /* between the owner's answer and the break */
    far_status outcome;
    unsigned express;
} * two;

static int gather(void *rank, const void *own, void *all, size_t length)
{
    return gathering_join(&two->gathering, *(unsigned *)rank, 2, own, all, length);
}

static void join(unsigned rank, void *unused)
{
    far_group *group;
    (void)unused;
    check_ok(far_group_create(two->agents[rank], rank, 2, gather, &rank, NULL, &group));
    check_ok(far_window_create(group, (void *)&two->words[rank], 8, &two->windows[rank]));
    check_ok(far_group_release(group));
}

static void leave(void *unused)
{
    (void)unused;
    check_ok(far_window_release(two->windows[0]));
    check_ok(far_window_release(two->windows[1]));
}

static void open_window(void)
{
    two = test_memory(1, sizeof *two);
    const duo *agents = relay_open(&two->between, FAR_MIB, "", "");
    two->agents[0] = agents->caller->agent;
    two->agents[1] = agents->owner->agent;
    test_threads(2, join, NULL);
    test_defer(leave, NULL);
}

static void operate_or_sever(unsigned number, void *unused)
{
    (void)unused;
    if (number == 0) {
        two->outcome = two->operation(two->windows[0]);
        return;
    }
    check_soon(relay_held_bytes(two->between, two->express, TO_CALLER) > 0);
    if (two->meanwhile)
        two->meanwhile();
    relay_sever(two->between, two->express);
}

static far_status lose_reply_to(far_status (*operation)(far_window *window))
{
    two->operation = operation;
    two->express = relay_express(two->between);
    relay_hold(two->between, two->express, TO_CALLER, true);
    test_threads(2, operate_or_sever, NULL);
    return two->outcome;
}

static const uint64_t seven = 7;
static uint64_t found;

static far_status put(far_window *window)
{
    FAR_TRY(far_window_put(window, &seven, 8, 1, 0, NULL));
    return far_window_flush(window, 1);
}

static far_status get(far_window *window)
{
    FAR_TRY(far_window_get(window, &found, 8, 1, 0, NULL));
    return far_window_flush(window, 1);
}

static void a_put_and_a_get_are_done_all_the_same(void)
{
    open_window();
    check_ok(lose_reply_to(put));
    check_ok(lose_reply_to(get));
    check(two->words[1] == seven && found == seven);
}

static void take_word(void)
{
    check(atomic_exchange(&two->words[1], 0) == seven);
}

static void a_put_that_has_landed_does_not_land_again(void)
{
    open_window();
    two->meanwhile = take_word;
    check_ok(lose_reply_to(put));
    check(two->words[1] == 0);
}

static far_status lock(far_window *window)
{
    return far_window_lock(window, 1, FAR_LOCK_EXCLUSIVE);
}

static far_status unlock(far_window *window)
{
    return far_window_unlock(window, 1);
}

static void a_lock_is_taken_and_given_up_once(void)
{
    open_window();
    check_ok(lose_reply_to(lock));
    check_ok(lose_reply_to(unlock));
    check_status(unlock(two->windows[0]), FAR_ERR_INVALID);
    check_ok(lock(two->windows[1]));
}

static far_status accumulate(far_window *window)
{
    FAR_TRY(far_window_accumulate(window, &seven, 1, FAR_UINT64, FAR_SUM, 1, 0));
    return far_window_flush(window, 1);
}

static far_status fetch_and_add(far_window *window)
{
    return far_window_fetch_and_op(window, &seven, &found, FAR_UINT64, FAR_SUM, 1, 0);
}

static void an_atomic_happens_once_and_only_its_result_is_lost(void)
{
    open_window();
    check_ok(lose_reply_to(accumulate));
    check(two->words[1] == seven);
    check_status(lose_reply_to(fetch_and_add), FAR_ERR_UNKNOWN_OUTCOME);
    check(two->words[1] == 2 * seven);
}

static void a_refusal_that_is_lost_is_not_taken_for_success(void)
{
    open_window();
    check_status(lose_reply_to(unlock), FAR_ERR_UNKNOWN_OUTCOME);
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(a_put_and_a_get_are_done_all_the_same),
        TEST(a_put_that_has_landed_does_not_land_again),
        TEST(a_lock_is_taken_and_given_up_once),
        TEST(an_atomic_happens_once_and_only_its_result_is_lost),
        TEST(a_refusal_that_is_lost_is_not_taken_for_success),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
