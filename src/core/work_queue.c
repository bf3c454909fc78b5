#include <farcopy/backend/work_queue.h>

#include "core/agent.h"

/* The caller holds the lock, as it does for the next function. */
static far_task *pop(far_work_queue *queue)
{
    far_task *task = queue->first;
    if (task) {
        queue->first = task->next;
        task->queued = false;
    }
    return task;
}

static void run(far_task *runner);

/* The runner is one task, so it can wait for only one thread at a time. Each thread that takes it
 * therefore asks for the next thread. */
static void add_runner(far_work_queue *queue)
{
    if (!queue->first || queue->runner_waits || queue->runners == queue->width)
        return;
    queue->runner_waits = true;
    queue->runners++;
    atomic_fetch_add(&queue->unfinished, 1); /* even once the gate is closed */
    queue->runner.run = run;
    if (!far_pool_start_at_once(queue->agent->backends.work_threads, &queue->runner))
        far_task_schedule(queue->agent, &queue->runner);
}

static void run(far_task *runner)
{
    far_work_queue *queue = FAR_CONTAINER(runner, far_work_queue, runner);
    far_lock(&queue->lock);
    queue->runner_waits = false;
    for (far_task *task; (task = pop(queue));) {
        add_runner(queue);
        far_unlock(&queue->lock);
        task->run(task);
        far_lock(&queue->lock);
    }
    queue->runners--;
    far_unlock(&queue->lock);
    far_gate_leave(&queue->unfinished);
}

bool far_work_queue_add(far_work_queue *queue, far_task *task)
{
    far_lock(&queue->lock);
    bool fresh = !task->queued;
    if (fresh) {
        task->queued = true;
        task->next = NULL;
        *(queue->first ? &queue->last->next : &queue->first) = task;
        queue->last = task;
        add_runner(queue);
    }
    far_unlock(&queue->lock);
    return fresh;
}

void far_work_queue_finish(far_work_queue *queue)
{
    (void)far_gate_close(&queue->unfinished);
    far_gate_drain(&queue->unfinished);
}
