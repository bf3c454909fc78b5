/* Threads that run tasks in the order in which they were queued. */
#ifndef FAR_UTIL_POOL_H
#define FAR_UTIL_POOL_H

#include "util/thread.h"

#include <farcopy/backend/gpu_mapping.h>

typedef struct far_pool far_pool;

far_status far_pool_create(const char *name, unsigned threads, const cpu_set_t *cpus,
                           far_pool **pool);

/* Runs what is queued, and joins the threads. */
void far_pool_destroy(far_pool *pool);

/* Returns false if the task was queued already. */
bool far_pool_schedule(far_pool *pool, far_task *task);

/* Gives a task that is not queued to a free thread, or else to a new one. Returns false, and does
 * nothing, if no thread can be started. */
bool far_pool_start_at_once(far_pool *pool, far_task *task);

/* Whether more tasks are queued than threads are free. */
bool far_pool_has_backlog(far_pool *pool);

/* Moves a woken thread that is late to start off the caller's processor. A busy thread calls this
 * between its steps. The kernel queues a woken thread behind a busy one if all processors are busy
 * just then, and may leave it there for milliseconds after another processor has gone idle. */
void far_pool_migrate_late_thread(far_pool *pool);

#endif
