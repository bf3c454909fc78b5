/* A timer heap: tasks in the order of their due times, and of their arrival where those are equal.
 * It never allocates, and a zeroed heap is empty. */
#ifndef FAR_BASE_AGENDA_H
#define FAR_BASE_AGENDA_H

#include "base/common.h"

typedef struct far_agenda {
    far_task *first;
    uint64_t turns;
} far_agenda;

/* Both functions update the task's `queued` flag. */
void far_agenda_add(far_agenda *agenda, far_task *task, uint64_t due);
void far_agenda_remove(far_agenda *agenda, far_task *task);

#endif
