/* Work that is left for the holder of a lock. The sums are plain, so ThreadSanitizer checks the
 * ordering too. */
#include "base/inbox.h"
#include "harness/test.h"

enum { THREADS = 16, LOCKERS = 4 };

struct item {
    unsigned thread;
    unsigned number;
    struct item *next;
};

struct office {
    far_mutex lock;
    far_inbox inbox;
    unsigned each;
    struct item *items;
    unsigned handled[THREADS];
};

static void work_and_unlock(struct office *office)
{
    do {
        for (struct item *item = far_inbox_take(&office->inbox); item; item = item->next) {
            check(office->handled[item->thread]++ == item->number);
            if (item->number % 512 == 0)
                (void)sched_yield();
        }
    } while (!far_unlock_unless_told(&office->lock));
}

/* Some threads block on the lock, so that the holder is also notified while waiters sleep. */
static void leave_items(unsigned thread, void *shared)
{
    struct office *office = shared;
    for (unsigned number = 0; number < office->each; number++) {
        struct item *item = &office->items[thread * office->each + number];
        *item = (struct item){thread, number, NULL};
        (void)far_inbox_put(&office->inbox, item);
        if (thread < LOCKERS)
            far_lock(&office->lock);
        if (thread < LOCKERS || far_lock_or_tell(&office->lock))
            work_and_unlock(office);
    }
}

static void each_item_is_handled_once_and_in_its_threads_order(void)
{
    struct office office = {.inbox = FAR_INBOX_OF(struct item, next), .each = test_rounds(30000)};
    office.items = test_memory((size_t)THREADS * office.each, sizeof *office.items);
    test_threads(THREADS, leave_items, &office);
    for (unsigned thread = 0; thread < THREADS; thread++)
        check(office.handled[thread] == office.each);
    check(office.lock.word == FAR_MUTEX_FREE);
}

static void a_holder_that_is_told_keeps_the_lock_once(void)
{
    far_mutex lock = FAR_MUTEX_INIT;
    check(far_lock_or_tell(&lock));
    check(!far_lock_or_tell(&lock) && !far_lock_or_tell(&lock));
    check(!far_unlock_unless_told(&lock));
    check(!far_try_lock_briefly(&lock));
    check(far_unlock_unless_told(&lock));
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
