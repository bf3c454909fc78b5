/* Work queues, and the back-off. */
#include "harness/node.h"

#include <farcopy/backend/backoff.h>
#include <farcopy/backend/work_queue.h>

enum { JOBS = 24, WIDTH = 3 };

struct job {
    far_task task;
    far_work_queue *queue;
    unsigned place; /* 1 for the job that started first */
    unsigned repeats;
};

static _Atomic unsigned started;
static _Atomic unsigned running;
static _Atomic unsigned most_running;
static atomic_bool released;

static void run_when_released(far_task *task)
{
    unsigned now_running = ++running;
    for (unsigned most = most_running; most < now_running;)
        atomic_compare_exchange_weak(&most_running, &most, now_running);
    FAR_CONTAINER(task, struct job, task)->place = ++started;
    check_soon(released);
    running--;
}

static far_agent *start(void)
{
    started = running = most_running = 0;
    released = false;
    return node_start(NULL, "worker", "threads=1 paths=ring")->agent;
}

static struct job *add_jobs(far_work_queue *queue)
{
    struct job *jobs = test_memory(JOBS, sizeof *jobs);
    for (unsigned i = 0; i < JOBS; i++) {
        jobs[i].task.run = run_when_released;
        check(far_work_queue_add(queue, &jobs[i].task));
    }
    return jobs;
}

static void a_queue_of_width_one_runs_its_tasks_in_order(void)
{
    far_work_queue queue = {.agent = start(), .width = 1};
    struct job *jobs = add_jobs(&queue);
    check(!far_work_queue_add(&queue, &jobs[1].task));
    released = true;
    far_work_queue_finish(&queue);
    check(started == JOBS && most_running == 1);
    for (unsigned i = 0; i < JOBS; i++)
        check(jobs[i].place == i + 1);
}

static void release_all(far_task *task)
{
    (void)task;
    released = true;
}

static void others_go_on(void)
{
    far_agent *agent = start();
    far_work_queue queues[] = {{.agent = agent, .width = WIDTH},
                               {.agent = agent, .width = 1},
                               {.agent = agent, .width = 1}};
    (void)add_jobs(&queues[0]);
    check_soon(running == WIDTH);
    (void)add_jobs(&queues[1]);
    check_soon(running == WIDTH + 1);
    far_task task = {.run = release_all};
    check(test_data() ? far_task_schedule(agent, &task) : far_work_queue_add(&queues[2], &task));
    for (size_t i = 0; i < FAR_COUNT(queues); i++)
        far_work_queue_finish(&queues[i]);
    check(started == 2 * JOBS && most_running == WIDTH + 1);
}

static void run_again(far_task *task)
{
    struct job *job = FAR_CONTAINER(task, struct job, task);
    if (++job->repeats < 1000)
        check(far_work_queue_add(job->queue, task));
}

static void finishing_waits_for_the_tasks_that_tasks_add(void)
{
    far_work_queue queue = {.agent = start(), .width = WIDTH};
    struct job job = {.task.run = run_again, .queue = &queue};
    check(far_work_queue_add(&queue, &job.task));
    far_work_queue_finish(&queue);
    check(job.repeats == 1000);
}

static void spinning_ends_on_time_and_begins_anew_after_work(void)
{
    far_backoff backoff = {.spin = 100};
    check(far_backoff_spin(&backoff, 1000) && far_backoff_spin(&backoff, 1099));
    check(!far_backoff_spin(&backoff, 1100));
    far_backoff_reset(&backoff);
    check(far_backoff_spin(&backoff, 2000) && far_backoff_waited(&backoff, 2050) == 50);
    backoff = far_backoff_for_polling(0);
    check(!far_backoff_spin(&backoff, 1000));
}

static void naps_grow_with_the_wait_up_to_their_limit(void)
{
    check(far_backoff_delay(0, FAR_MILLISECOND) > 0);
    check(far_backoff_delay(4 * FAR_MILLISECOND, FAR_MILLISECOND) == FAR_MILLISECOND / 2);
    far_backoff backoff = {.longest_nap = FAR_MILLISECOND, .since = 1};
    uint64_t before = far_now();
    far_backoff_pause(&backoff, FAR_FOREVER); /* without the limit this would last for decades */
    check(far_now() - before >= FAR_MILLISECOND);
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(a_queue_of_width_one_runs_its_tasks_in_order),
        {"blocked_queues_delay_no_other_queue", others_go_on, NULL},
        {"blocked_queues_delay_no_copy_thread", others_go_on, "copy"},
        TEST(finishing_waits_for_the_tasks_that_tasks_add),
        TEST(spinning_ends_on_time_and_begins_anew_after_work),
        TEST(naps_grow_with_the_wait_up_to_their_limit),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
