/* The pool of threads: no task is left waiting, and spreading leaves their affinity alone. */
#include "base/pool.h"
#include "harness/test.h"

enum { THREADS = 3, CALLERS = 4 };

struct errand {
    far_task task;
    far_pool *pool;
    atomic_uint runs;
    atomic_uint *arrivals; /* if set, it waits for all threads and then looks at its affinity */
};

static cpu_set_t cpus;

static void run_errand(far_task *task)
{
    struct errand *self = FAR_CONTAINER(task, struct errand, task);
    if (self->arrivals) {
        cpu_set_t own;
        ++*self->arrivals;
        check_soon(*self->arrivals == THREADS);
        check(sched_getaffinity(0, sizeof own, &own) == 0 && CPU_EQUAL(&own, &cpus));
    } else {
        far_pool_spread(self->pool);
    }
    self->runs++;
}

static void send_errands(unsigned number, void *errands)
{
    struct errand *errand = (struct errand *)errands + number;
    for (unsigned round = 0, rounds = test_rounds(200); round < rounds; round++) {
        check(far_pool_schedule(errand->pool, &errand->task));
        for (uint64_t until = far_now() + PATIENCE; errand->runs == round;) {
            check(far_now() < until);
            far_pool_spread(errand->pool);
        }
        test_sleep(test_between(0, 200 * FAR_MICROSECOND));
    }
}

static void every_task_runs_and_the_threads_keep_their_processors(void)
{
    far_pool *pool = NULL;
    struct errand errands[CALLERS] = {0};
    atomic_uint arrivals = 0;
    check(sched_getaffinity(0, sizeof cpus, &cpus) == 0);
    check_ok(far_pool_create("test", THREADS, &cpus, &pool));
    for (unsigned i = 0; i < CALLERS; i++)
        errands[i] = (struct errand){{.run = run_errand}, pool, 0, NULL};
    test_threads(CALLERS, send_errands, errands);

    for (unsigned i = 0; i < THREADS; i++) {
        errands[i].arrivals = &arrivals;
        errands[i].runs = 0;
        check(far_pool_schedule(pool, &errands[i].task));
    }
    far_pool_destroy(pool);
    for (unsigned i = 0; i < THREADS; i++)
        check(errands[i].runs == 1);
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {TEST(every_task_runs_and_the_threads_keep_their_processors)};
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
