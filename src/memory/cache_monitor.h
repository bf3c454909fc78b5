/* Learns through userfaultfd when host memory is unmapped, moved or discarded.
 *
 * The thread that does so is held until the monitor has read the event, and may hold any lock of
 * the program's meanwhile, the allocator's too. So the monitor allocates nothing, and takes no lock
 * but the one that it is given, whose holders must never allocate or free. */
#ifndef FAR_MEMORY_CACHE_MONITOR_H
#define FAR_MEMORY_CACHE_MONITOR_H

#include "base/rwlock.h"

typedef struct far_monitor_client {
    far_rwlock *lock; /* held for writing from before an event is read until it has been acted on */
    void (*changed)(uint64_t start, uint64_t end, bool unmapped); /* under that lock */
    void (*tidy)(void); /* later, on a second thread that may do anything */
} far_monitor_client;

/* The caller keeps these three apart. Ranges are whole pages. Watching starts the threads, and is
 * refused where userfaultfd is denied and for all but private anonymous memory. */
bool far_monitor_watch(const far_monitor_client *client, uint64_t start, uint64_t end);
void far_monitor_unwatch(uint64_t start, uint64_t end);
void far_monitor_stop(void);

/* The kernel frees an address before it reports that, so another thread can map it again and come
 * to look it up first. These two tell whether all that was unmapped before a far_cache_moment has
 * been read. The second asks the kernel, for the present moment. */
bool far_monitor_has_passed(uint64_t moment);
bool far_monitor_catch_up(void);

/* In a forked child, which has neither the threads nor the watches. */
void far_monitor_forget(void);

#endif
