/* `farcopy bench lock`: the library's reader-writer lock beside pthread_rwlock. */
#include "harness/bench.h"

#include "util/thread.h"

#include <farcopy/backend/clock.h>
#include <farcopy/backend/rwlock.h>

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

enum { BATCH = 1024 };

/* Each lock has a cache line to itself, and the counters share another. The two counters are equal
 * whenever no writer holds the lock. */
struct table {
    _Alignas(2 * FAR_CACHE_LINE) far_rwlock ours;
    _Alignas(2 * FAR_CACHE_LINE) pthread_rwlock_t theirs;
    _Alignas(2 * FAR_CACHE_LINE) volatile uint64_t counters[2];
};

struct trial {
    struct table table;
    const struct bench *bench;
    size_t threads;
    bool writes; /* whether each batch takes the write lock once */
    bool (*batch)(struct table *table, bool writes);
    _Atomic size_t arrived;
    _Atomic uint64_t until; /* the time at which to stop, or 0 before the start */
    _Atomic uint64_t batches;
    atomic_bool wrong;
};

static bool our_batch(struct table *table, bool writes)
{
    uint64_t difference = 0;
    for (int i = writes; i < BATCH; i++) {
        far_read_lock(&table->ours);
        difference |= table->counters[0] - table->counters[1];
        far_read_unlock(&table->ours);
    }
    if (writes) {
        far_write_lock(&table->ours);
        table->counters[1] = ++table->counters[0];
        far_write_unlock(&table->ours);
    }
    return !difference;
}

static bool their_batch(struct table *table, bool writes)
{
    uint64_t difference = 0;
    for (int i = writes; i < BATCH; i++) {
        (void)pthread_rwlock_rdlock(&table->theirs);
        difference |= table->counters[0] - table->counters[1];
        (void)pthread_rwlock_unlock(&table->theirs);
    }
    if (writes) {
        (void)pthread_rwlock_wrlock(&table->theirs);
        table->counters[1] = ++table->counters[0];
        (void)pthread_rwlock_unlock(&table->theirs);
    }
    return !difference;
}

static void *work(void *argument)
{
    struct trial *trial = argument;
    trial->arrived++;
    while (!trial->until)
        (void)sched_yield();
    uint64_t batches = 0;
    bool right = true;
    do {
        right &= trial->batch(&trial->table, trial->writes);
        batches++;
    } while (far_now() < trial->until);
    trial->batches += batches;
    if (!right)
        trial->wrong = true;
    return NULL;
}

/* Starts the threads, and pins them to the allowed processors in round-robin order. */
static far_status start_threads(struct trial *trial, pthread_t *threads, size_t *started)
{
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0)
        return far_fail_errno(errno, "sched_getaffinity");
    for (size_t cpu = 0; *started < trial->threads; cpu = (cpu + 1) % CPU_SETSIZE) {
        if (!CPU_ISSET(cpu, &allowed))
            continue;
        cpu_set_t one;
        CPU_ZERO(&one);
        CPU_SET(cpu, &one);
        FAR_TRY(far_thread_start(&threads[*started], "reader", &one, work, trial));
        ++*started;
    }
    return FAR_OK;
}

static far_status run_round(struct trial *trial, struct bench_round *round)
{
    pthread_t *threads = calloc(trial->threads, sizeof *threads);
    if (!threads)
        return FAR_FAIL_MEMORY("the threads");
    trial->arrived = 0;
    trial->until = 0;
    trial->batches = 0;
    trial->table.counters[0] = trial->table.counters[1] = 0;
    size_t started = 0;
    far_status status = start_threads(trial, threads, &started);
    while (trial->arrived < started)
        (void)sched_yield();
    bench_start(round);
    trial->until = far_now() + trial->bench->round_time;
    while (started > 0)
        (void)pthread_join(threads[--started], NULL);
    bench_stop(round);
    free(threads);
    round->operations = trial->batches * BATCH;
    round->wrong = trial->wrong || trial->table.counters[0] != (trial->writes ? trial->batches : 0);
    return status;
}

static far_status run_ours(void *context, struct bench_round *round)
{
    ((struct trial *)context)->batch = our_batch;
    return run_round(context, round);
}

static far_status run_theirs(void *context, struct bench_round *round)
{
    ((struct trial *)context)->batch = their_batch;
    return run_round(context, round);
}

static far_status measure(struct bench *bench, const char *name, size_t threads, bool writes)
{
    struct trial trial = {.table = {.ours = FAR_RWLOCK_INIT, .theirs = PTHREAD_RWLOCK_INITIALIZER},
                          .bench = bench,
                          .threads = threads,
                          .writes = writes};
    const struct bench_method methods[] = {{"farcopy", run_ours, &trial},
                                           {"pthread_rwlock", run_theirs, &trial}};
    struct bench_row row = {.unit = BENCH_MICROSECONDS, .target = writes ? 0 : 1};
    (void)snprintf(row.name, sizeof row.name, "%s", name);
    FAR_TRY(bench_compare(bench, methods, FAR_COUNT(methods), 0, &row));
    bench_add_number(&row, "threads", (double)threads);
    return bench_report(bench, &row);
}

static far_status run(struct bench *bench)
{
    size_t cores = bench_processors();
    bench->cases = 4;
    FAR_TRY(measure(bench, "one reader", 1, false));
    FAR_TRY(measure(bench, "a reader on every core", cores, false));
    FAR_TRY(measure(bench, "every core, 0.1% writes", cores, true));
    return measure(bench, "4 threads a core, 0.1% writes", 4 * cores, true);
}

const struct bench_scenario bench_lock_scenario = {
    .name = "lock",
    .summary = "taking and leaving the reader-writer lock, beside pthread_rwlock",
    .run = run,
};
