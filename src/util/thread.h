/* The library's own threads, and the processors that they may use. */
#ifndef FAR_UTIL_THREAD_H
#define FAR_UTIL_THREAD_H

#include <farcopy/backend/common.h>
#include <farcopy/backend/thread.h>

/* pthread_create, with every signal blocked in the new thread. */
int far_thread_create(pthread_t *thread, void *(*function)(void *), void *argument);

/* The processors that `affinity` names, or if it is null the caller's on its present NUMA node. */
far_status far_cpus_choose(const char *affinity, cpu_set_t *cpus);

/* If `cpus` are those of one core, makes them all that the cpuset allows on the caller's NUMA node,
 * and returns true. */
bool far_cpus_widen_one_core(cpu_set_t *cpus);

#endif
