/* The reader-writer lock. The counters are plain, so ThreadSanitizer checks its ordering too. */
#include "base/rwlock.h"
#include "harness/test.h"

enum { THREADS = 32, WRITERS = 8 };

struct ledger {
    far_rwlock lock;
    uint64_t counters[4];
    unsigned writers;
    unsigned writes; /* by each */
    _Atomic unsigned writers_done;
    _Atomic uint64_t reads;
};

/* Each side now and then gives up its processor while it holds the lock, so that others sleep. */
static void read_until_all_is_written(struct ledger *ledger)
{
    uint64_t until = far_now() + 3 * PATIENCE;
    for (uint64_t last = 0, reads = 1; ledger->writers_done < ledger->writers; reads++) {
        if (reads % 3 || !far_read_try_lock(&ledger->lock))
            far_read_lock(&ledger->lock);
        check(ledger->counters[0] >= last);
        last = ledger->counters[0];
        if (reads % 1024 == 1) {
            ledger->reads++;
            (void)sched_yield();
            check_that(far_now() < until, "a writer starves");
        }
        for (size_t i = 1; i < FAR_COUNT(ledger->counters); i++)
            check(ledger->counters[i] == last);
        far_read_unlock(&ledger->lock);
    }
}

static void read_or_write(unsigned number, void *shared)
{
    struct ledger *ledger = shared;
    if (number >= ledger->writers) {
        read_until_all_is_written(ledger);
        return;
    }
    check_soon(ledger->writers == THREADS || ledger->reads >= THREADS);
    for (unsigned write = 0; write < ledger->writes; write++) {
        if (write % 3 || !far_write_try_lock(&ledger->lock))
            far_write_lock(&ledger->lock);
        for (size_t i = 0; i < FAR_COUNT(ledger->counters); i++) {
            ledger->counters[i]++;
            if (i == 1 && write % 128 == 0)
                (void)sched_yield();
        }
        far_write_unlock(&ledger->lock);
        if (write % 64 == 0) /* lets the readers in */
            test_sleep(FAR_MILLISECOND);
    }
    ledger->writers_done++;
}

static void contend(unsigned writers)
{
    struct ledger ledger = {.lock = FAR_RWLOCK_INIT, .writers = writers};
    ledger.writes = test_rounds(900);
    test_threads(THREADS, read_or_write, &ledger);
    for (size_t i = 0; i < FAR_COUNT(ledger.counters); i++)
        check(ledger.counters[i] == (uint64_t)writers * ledger.writes);
    check(ledger.lock.word == 0 && ledger.lock.turn == ledger.lock.tickets);
}

static void readers_see_whole_writes_among_32_threads(void)
{
    contend(WRITERS);
}

static void no_write_is_lost_among_32_writers(void)
{
    contend(THREADS);
}

static void try_lock_never_waits(void)
{
    static far_rwlock lock = FAR_RWLOCK_INIT;
    check(far_read_try_lock(&lock) && far_read_try_lock(&lock) && !far_write_try_lock(&lock));
    far_read_unlock(&lock);
    check(!far_write_try_lock(&lock));
    far_read_unlock(&lock);
    check(far_write_try_lock(&lock) && !far_write_try_lock(&lock) && !far_read_try_lock(&lock));
    far_write_unlock(&lock);
    check(lock.word == 0);
}

static uint64_t own_cpu_time(void)
{
    struct timespec used;
    check(clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used) == 0);
    return (uint64_t)used.tv_sec * FAR_SECOND + (uint64_t)used.tv_nsec;
}

/* The lock starts out held for reading. */
static void queue_behind_a_reader(unsigned number, void *shared)
{
    const uint64_t held = 200 * FAR_MILLISECOND;
    struct ledger *ledger = shared;
    if (number != 1)
        check_soon(ledger->lock.word & FAR_RWLOCK_WAITERS);
    uint64_t before = own_cpu_time();
    if (number == 0) {
        check(!far_read_try_lock(&ledger->lock));
        check_soon(ledger->reads == 1);
        test_sleep(held);
        far_read_unlock(&ledger->lock);
    } else if (number == 1) {
        far_write_lock(&ledger->lock);
        ledger->counters[0] = 1;
        far_write_unlock(&ledger->lock);
    } else {
        ledger->reads = 1;
        far_read_lock(&ledger->lock);
        check(ledger->counters[0] == 1);
        far_read_unlock(&ledger->lock);
    }
    check(number == 0 || own_cpu_time() - before < held / 10);
}

static void a_waiting_writer_goes_before_later_readers_and_both_sleep(void)
{
    struct ledger ledger = {0};
    far_read_lock(&ledger.lock);
    test_threads(3, queue_behind_a_reader, &ledger);
}

/* One writer takes the lock again the moment it has left it, so the other always wakes too late. */
static void hog_or_wait(unsigned number, void *shared)
{
    struct ledger *ledger = shared;
    if (number == 1)
        check_soon(ledger->reads);
    for (unsigned turns = 0; !ledger->writers_done; turns++) {
        far_write_lock(&ledger->lock);
        ledger->reads = 1;
        if (number == 1)
            ledger->writers_done = 1;
        else
            test_sleep(FAR_MILLISECOND);
        check_that(turns < 5000, "a writer starves behind another");
        far_write_unlock(&ledger->lock);
    }
}

static void no_writer_starves_behind_another(void)
{
    for (unsigned round = 0; round < 10; round++)
        test_threads(2, hog_or_wait, &(struct ledger){0});
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(readers_see_whole_writes_among_32_threads),
        TEST(no_write_is_lost_among_32_writers),
        TEST(try_lock_never_waits),
        TEST(a_waiting_writer_goes_before_later_readers_and_both_sleep),
        TEST(no_writer_starves_behind_another),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
