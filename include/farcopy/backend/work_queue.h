/* Work that may block for seconds: pinning, unmapping, flushing, or opening a vendor's library.
 *
 * An agent has one pool of threads for such work. The pool starts a thread whenever a task finds
 * none free, so the tasks of one queue never wait for those of another. A queue starts its own
 * tasks in order, and runs at most `width` of them at a time. */
#ifndef FARCOPY_BACKEND_WORK_QUEUE_H
#define FARCOPY_BACKEND_WORK_QUEUE_H

#include <farcopy/backend/sync.h>
#include <farcopy/backend/thread.h>

/* Set the first two fields, and zero the rest. */
typedef struct far_work_queue {
    far_agent *agent;
    unsigned width;

    far_mutex lock;
    far_task *first;
    far_task *last;
    far_task runner;
    bool runner_waits;
    unsigned runners; /* how often `runner` is queued or running */
    far_gate unfinished;
} far_work_queue;

/* Queues a task, from any thread. Returns false if the task was queued already. If the system
 * refuses a further thread, a copy thread runs the task. */
FAR_API bool far_work_queue_add(far_work_queue *queue, far_task *task);

/* Waits until all tasks have run, including those that they add. No other thread may add one from
 * now on. A backend calls this for each of its queues, before its `close` returns. */
FAR_API void far_work_queue_finish(far_work_queue *queue);

#endif
