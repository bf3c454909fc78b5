/* The monitor learns through userfaultfd when host memory is unmapped, moved or discarded.
 *
 * The thread that changes the memory is blocked until the monitor has read the event, and may
 * meanwhile hold any of the program's locks, including the allocator's. The monitor therefore
 * allocates nothing and takes only the client's lock, whose holders must never allocate or free. */
#ifndef FAR_MEMORY_CACHE_MONITOR_H
#define FAR_MEMORY_CACHE_MONITOR_H

#include <farcopy/backend/rwlock.h>

typedef struct far_monitor_client {
    far_rwlock *lock; /* write-locked from before an event is read until it has been handled */
    void (*changed)(uint64_t start, uint64_t end, bool unmapped); /* called under that lock */
    void (*clean_up)(void); /* called later, on a second thread that may allocate and lock */
} far_monitor_client;

/* The caller must serialize these three calls. Ranges are whole pages. The first watch starts the
 * threads. Watching fails where userfaultfd is denied, and for all but private anonymous memory. */
bool far_monitor_watch(const far_monitor_client *client, uint64_t start, uint64_t end);
void far_monitor_unwatch(uint64_t start, uint64_t end);
void far_monitor_stop(void);

/* The kernel frees an address before it reports the unmap, so another thread can map the address
 * again and look it up first. far_monitor_has_passed returns whether the events of all unmaps
 * before a far_cache_generation have been read. far_monitor_catch_up asks the kernel the same about
 * all unmaps up to now. */
bool far_monitor_has_passed(uint64_t generation);
bool far_monitor_catch_up(void);

/* Resets the monitor in a forked child, which has neither the threads nor the watches. */
void far_monitor_forget(void);

#endif
