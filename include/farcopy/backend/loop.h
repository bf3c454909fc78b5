/* A loop is one thread around epoll, which also runs tasks at their times. */
#ifndef FARCOPY_BACKEND_LOOP_H
#define FARCOPY_BACKEND_LOOP_H

#include <farcopy/backend/thread.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct far_loop far_loop;

/* Nothing on the agent's own loop may wait for a peer. */
FAR_API far_loop *far_agent_loop(far_agent *agent);

/* Runs a task on the loop after `delay`, or at its earlier time if it was queued already, in which
 * case this returns false. */
FAR_API bool far_loop_defer(far_loop *loop, far_task *task, uint64_t delay);

/* Cancels a deferred task. Returns false if the task was not queued. */
FAR_API bool far_loop_cancel(far_loop *loop, far_task *task);

/* Runs a function on the loop and waits for it. */
FAR_API void far_loop_call(far_loop *loop, void (*function)(void *), void *argument);

typedef struct far_watch {
    void (*ready)(struct far_watch *watch, uint32_t events);
    int descriptor;
} far_watch;

/* Starts watching for epoll `events`, or changes them. */
FAR_API far_status far_loop_watch(far_loop *loop, far_watch *watch, uint32_t events);

/* Stops watching, and the watch is not called again. Only the loop's own thread may call this. */
FAR_API void far_loop_unwatch(far_loop *loop, far_watch *watch);

/* Makes a loop of the backend's own. */
FAR_API far_status far_loop_create(const char *name, const cpu_set_t *cpus, far_loop **loop);

/* Runs the tasks that are due, and joins the thread. Later tasks are forgotten. */
FAR_API void far_loop_destroy(far_loop *loop);

/* Returns the loop that this thread runs, or null. */
FAR_API const far_loop *far_loop_current(void);

/* Stops watching, from any thread. The watch may be called once more. */
FAR_API void far_loop_ignore(far_loop *loop, far_watch *watch);

/* Makes the loop poll for this long before it next sleeps. Only its own thread may call this. */
FAR_API void far_loop_keep_polling(far_loop *loop, uint64_t duration);

#ifdef __cplusplus
}
#endif

#endif
