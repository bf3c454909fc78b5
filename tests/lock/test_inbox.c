/* Work that is left for the holder of a lock. The sums are plain, so ThreadSanitizer checks the
 * ordering too. */
#include "harness/test.h"

#include <farcopy/backend/inbox.h>

enum { THREADS = 16, LOCKERS = 4 };

struct item {
    unsigned thread;
    unsigned number;
    struct item *next;
};

struct shared_inbox {
    far_mutex lock;
    far_inbox inbox;
    unsigned each;
    struct item *items;
    unsigned handled[THREADS];
};

static void work_and_unlock(struct shared_inbox *shared_inbox)
{
    do {
        for (struct item *item = far_inbox_take(&shared_inbox->inbox); item; item = item->next) {
            check(shared_inbox->handled[item->thread]++ == item->number);
            if (item->number % 512 == 0)
                (void)sched_yield();
        }
    } while (!far_unlock_unless_pending(&shared_inbox->lock));
}

/* Some threads block on the lock, so that the holder is also notified while waiters sleep. */
static void leave_items(unsigned thread, void *shared)
{
    struct shared_inbox *shared_inbox = shared;
    for (unsigned number = 0; number < shared_inbox->each; number++) {
        struct item *item = &shared_inbox->items[thread * shared_inbox->each + number];
        *item = (struct item){thread, number, NULL};
        (void)far_inbox_put(&shared_inbox->inbox, item);
        if (thread < LOCKERS)
            far_lock(&shared_inbox->lock);
        if (thread < LOCKERS || far_lock_or_mark_pending(&shared_inbox->lock))
            work_and_unlock(shared_inbox);
    }
}

static void each_item_is_handled_once_and_in_its_threads_order(void)
{
    struct shared_inbox shared_inbox = {.inbox = FAR_INBOX_OF(struct item, next),
                                        .each = test_rounds(30000)};
    shared_inbox.items =
        test_memory((size_t)THREADS * shared_inbox.each, sizeof *shared_inbox.items);
    test_threads(THREADS, leave_items, &shared_inbox);
    for (unsigned thread = 0; thread < THREADS; thread++)
        check(shared_inbox.handled[thread] == shared_inbox.each);
    check(shared_inbox.lock.word == FAR_MUTEX_FREE);
}

static void a_holder_that_is_told_keeps_the_lock_once(void)
{
    far_mutex lock = FAR_MUTEX_INIT;
    check(far_lock_or_mark_pending(&lock));
    check(!far_lock_or_mark_pending(&lock) && !far_lock_or_mark_pending(&lock));
    check(!far_unlock_unless_pending(&lock));
    check(!far_try_lock_briefly(&lock));
    check(far_unlock_unless_pending(&lock));
    check(far_try_lock_briefly(&lock));
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(each_item_is_handled_once_and_in_its_threads_order),
        TEST(a_holder_that_is_told_keeps_the_lock_once),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
