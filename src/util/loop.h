/* Making and ending a loop. The calls that use one are in <farcopy/backend.h>. */
#ifndef FAR_UTIL_LOOP_H
#define FAR_UTIL_LOOP_H

#include "util/thread.h"

far_status far_loop_create(const char *name, const cpu_set_t *cpus, far_loop **loop);

/* Runs the tasks that are due, and joins the thread. Later tasks are forgotten. */
void far_loop_destroy(far_loop *loop);

/* Returns the loop that this thread runs, or null. */
const far_loop *far_loop_current(void);

/* Stops watching, from any thread. The watch may be called once more. */
void far_loop_ignore(far_loop *loop, far_watch *watch);

/* Makes the loop poll for this long before it next sleeps. Only its own thread may call this. */
void far_loop_keep_polling(far_loop *loop, uint64_t duration);

#endif
