/* The agent's copy threads, and threads of a backend's own. */
#ifndef FARCOPY_BACKEND_THREAD_H
#define FARCOPY_BACKEND_THREAD_H

#include <farcopy/farcopy.h>

#include <pthread.h>
#include <sched.h>
#include <stdbool.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Work for the copy threads or a loop. Set `run` and zero the rest. It is off its queue when it
 * runs, so it may free itself or be queued again, and then run on several copy threads at once. */
typedef struct far_task {
    void (*run)(struct far_task *task);
    struct far_task *next;
    struct far_task *previous;
    struct far_task *child;
    uint64_t due;
    uint64_t sequence;
    bool queued;
} far_task;

/* Queues a task for the copy threads. Returns false if it was queued already. */
FAR_API bool far_task_schedule(far_agent *agent, far_task *task);

/* Whether other tasks lack a thread, so that a long one should queue itself again and return. Call
 * it between steps: it also moves a copy thread that is stuck behind this one to another core. */
FAR_API bool far_task_should_yield(far_agent *agent);

/* The processors for any thread that works for the agent. */
FAR_API const cpu_set_t *far_agent_cpus(const far_agent *agent);

/* Starts a thread with every signal blocked, on `cpus` whatever the caller is pinned to by now.
 * Null stands for the caller's processors on its NUMA node. `name` has up to 15 characters. */
FAR_API far_status far_thread_start(pthread_t *thread, const char *name, const cpu_set_t *cpus,
                                    void *(*function)(void *), void *argument);

/* Has the thread leave the caller's processor if it may use another. Its affinity ends up as it
 * was, so two calls for one thread must not overlap. */
FAR_API void far_thread_move_away(pthread_t thread);

/* How many threads can run at once on `cpus` within the cgroup's quota. At least 1. */
FAR_API unsigned far_cpus_usable(const cpu_set_t *cpus);

#ifdef __cplusplus
}
#endif

#endif
