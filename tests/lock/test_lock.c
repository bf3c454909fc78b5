/* The reader-writer lock. The counters are plain, so ThreadSanitizer checks its ordering too. */
#include "harness/test.h"

#include <farcopy/backend/rwlock.h>

enum { THREADS = 32, WRITERS = 8 };

struct shared_state {
    far_rwlock lock;
    uint64_t counters[4];
    unsigned writers;
    unsigned writes; /* by each */
    _Atomic unsigned writers_done;
    _Atomic uint64_t reads;
};

/* Each side now and then gives up its processor while it holds the lock, so that others sleep. */
static void read_until_all_is_written(struct shared_state *shared_state)
{
    uint64_t until = far_now() + 3 * PATIENCE;
    for (uint64_t last = 0, reads = 1; shared_state->writers_done < shared_state->writers;
         reads++) {
        if (reads % 3 || !far_read_try_lock(&shared_state->lock))
            far_read_lock(&shared_state->lock);
        check(shared_state->counters[0] >= last);
        last = shared_state->counters[0];
        if (reads % 1024 == 1) {
            shared_state->reads++;
            (void)sched_yield();
            check_that(far_now() < until, "a writer starves");
        }
        for (size_t i = 1; i < FAR_COUNT(shared_state->counters); i++)
            check(shared_state->counters[i] == last);
        far_read_unlock(&shared_state->lock);
    }
}

static void read_or_write(unsigned number, void *shared)
{
    struct shared_state *shared_state = shared;
    if (number >= shared_state->writers) {
        read_until_all_is_written(shared_state);
        return;
    }
    check_soon(shared_state->writers == THREADS || shared_state->reads >= THREADS);
    for (unsigned write = 0; write < shared_state->writes; write++) {
        if (write % 3 || !far_write_try_lock(&shared_state->lock))
            far_write_lock(&shared_state->lock);
        for (size_t i = 0; i < FAR_COUNT(shared_state->counters); i++) {
            shared_state->counters[i]++;
            if (i == 1 && write % 128 == 0)
                (void)sched_yield();
        }
        far_write_unlock(&shared_state->lock);
        if (write % 64 == 0) /* lets the readers in */
            test_sleep(FAR_MILLISECOND);
    }
    shared_state->writers_done++;
}

static void contend(unsigned writers)
{
    struct shared_state shared_state = {.lock = FAR_RWLOCK_INIT, .writers = writers};
    shared_state.writes = test_rounds(900);
    test_threads(THREADS, read_or_write, &shared_state);
    for (size_t i = 0; i < FAR_COUNT(shared_state.counters); i++)
        check(shared_state.counters[i] == (uint64_t)writers * shared_state.writes);
    check(shared_state.lock.word == 0 && shared_state.lock.turn == shared_state.lock.tickets);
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
    struct shared_state *shared_state = shared;
    if (number != 1)
        check_soon(shared_state->lock.word & FAR_RWLOCK_WAITERS);
    uint64_t before = own_cpu_time();
    if (number == 0) {
        check(!far_read_try_lock(&shared_state->lock));
        check_soon(shared_state->reads == 1);
        test_sleep(held);
        far_read_unlock(&shared_state->lock);
    } else if (number == 1) {
        far_write_lock(&shared_state->lock);
        shared_state->counters[0] = 1;
        far_write_unlock(&shared_state->lock);
    } else {
        shared_state->reads = 1;
        far_read_lock(&shared_state->lock);
        check(shared_state->counters[0] == 1);
        far_read_unlock(&shared_state->lock);
    }
    check(number == 0 || own_cpu_time() - before < held / 10);
}

static void a_waiting_writer_goes_before_later_readers_and_both_sleep(void)
{
    struct shared_state shared_state = {0};
    far_read_lock(&shared_state.lock);
    test_threads(3, queue_behind_a_reader, &shared_state);
}

/* One writer takes the lock again the moment it has left it, so the other always wakes too late. */
static void hog_or_wait(unsigned number, void *shared)
{
    struct shared_state *shared_state = shared;
    if (number == 1)
        check_soon(shared_state->reads);
    for (unsigned turns = 0; !shared_state->writers_done; turns++) {
        far_write_lock(&shared_state->lock);
        shared_state->reads = 1;
        if (number == 1)
            shared_state->writers_done = 1;
        else
            test_sleep(FAR_MILLISECOND);
        check_that(turns < 5000, "a writer starves behind another");
        far_write_unlock(&shared_state->lock);
    }
}

static void no_writer_starves_behind_another(void)
{
    for (unsigned round = 0; round < 10; round++)
        test_threads(2, hog_or_wait, &(struct shared_state){0});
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
