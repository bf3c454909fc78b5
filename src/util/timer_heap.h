/* A timer heap: tasks in the order of their due times, and of their arrival where those are equal.
 * It never allocates, and a zeroed heap is empty. */
#ifndef FAR_UTIL_TIMER_HEAP_H
#define FAR_UTIL_TIMER_HEAP_H

#include <farcopy/backend/common.h>
#include <farcopy/backend/thread.h>

typedef struct far_timer_heap {
    far_task *first;
    uint64_t next_sequence;
} far_timer_heap;

/* Both functions update the task's `queued` flag. */
void far_timer_heap_add(far_timer_heap *heap, far_task *task, uint64_t due);
void far_timer_heap_remove(far_timer_heap *heap, far_task *task);

#endif
