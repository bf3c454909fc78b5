/* The pool of threads: no task is left waiting, and spreading leaves their affinity alone. */
#include "harness/test.h"
#include "util/pool.h"

enum { THREADS = 3, CALLERS = 4 };

struct test_task {
    far_task task;
    far_pool *pool;
    atomic_uint runs;
    atomic_uint *arrivals; /* if set, it waits for all threads and then looks at its affinity */
};

static cpu_set_t cpus;

static void run_test_task(far_task *task)
{
    struct test_task *self = FAR_CONTAINER(task, struct test_task, task);
    if (self->arrivals) {
        cpu_set_t own;
        ++*self->arrivals;
        check_soon(*self->arrivals == THREADS);
        check(sched_getaffinity(0, sizeof own, &own) == 0 && CPU_EQUAL(&own, &cpus));
    } else {
        far_pool_migrate_late_thread(self->pool);
    }
    self->runs++;
}

static void schedule_tasks(unsigned number, void *test_tasks)
{
    struct test_task *test_task = (struct test_task *)test_tasks + number;
    for (unsigned round = 0, rounds = test_rounds(200); round < rounds; round++) {
        check(far_pool_schedule(test_task->pool, &test_task->task));
        for (uint64_t until = far_now() + PATIENCE; test_task->runs == round;) {
            check(far_now() < until);
            far_pool_migrate_late_thread(test_task->pool);
        }
        test_sleep(test_between(0, 200 * FAR_MICROSECOND));
    }
}

static void every_task_runs_and_the_threads_keep_their_processors(void)
{
    far_pool *pool = NULL;
    struct test_task test_tasks[CALLERS] = {0};
    atomic_uint arrivals = 0;
    check(sched_getaffinity(0, sizeof cpus, &cpus) == 0);
    check_ok(far_pool_create("test", THREADS, &cpus, &pool));
    for (unsigned i = 0; i < CALLERS; i++)
        test_tasks[i] = (struct test_task){{.run = run_test_task}, pool, 0, NULL};
    test_threads(CALLERS, schedule_tasks, test_tasks);

    for (unsigned i = 0; i < THREADS; i++) {
        test_tasks[i].arrivals = &arrivals;
        test_tasks[i].runs = 0;
        check(far_pool_schedule(pool, &test_tasks[i].task));
    }
    far_pool_destroy(pool);
    for (unsigned i = 0; i < THREADS; i++)
        check(test_tasks[i].runs == 1);
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {TEST(every_task_runs_and_the_threads_keep_their_processors)};
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
