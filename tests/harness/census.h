/* What a process holds and does, as /proc tells it. */
#ifndef FAR_HARNESS_CENSUS_H
#define FAR_HARNESS_CENSUS_H

#include "harness/test.h"

#include <sys/types.h>

unsigned census_descriptors(pid_t id);
unsigned census_threads(pid_t id);

/* Shared mappings, which is what rings, control pages and peers' allocations are. */
unsigned census_mappings(pid_t id);

/* The bytes of this process's heap that are in use. A sanitizer's heap does not count. */
size_t census_heap(void);

/* Entries of a folder; 0 if it is missing. */
unsigned census_entries(const char *folder);

/* Whether every thread is stopped by a signal. */
bool census_is_stopped(pid_t id);

/* Processor time of all threads. */
uint64_t census_cpu_time(pid_t id);

/* The part of that in the CUDA driver's own threads, which wake by themselves. */
uint64_t census_driver_time(pid_t id);

/* How often its threads have gone to sleep. */
uint64_t census_sleeps(pid_t id);

#endif
