/* Queues of completions and notifications. A queue's lock is taken after a transfer's. */
#ifndef FAR_CORE_QUEUE_H
#define FAR_CORE_QUEUE_H

#include <farcopy/backend/dlist.h>

/* An event's place in a queue. A transfer has its own, so that ending one allocates nothing. */
typedef struct far_queue_entry {
    far_dlist node;
    far_event event;
} far_queue_entry;

/* Takes a reference, if the queue is one of `agent`'s. */
far_status far_queue_hold(far_queue *queue, const far_agent *agent);
void far_queue_drop(far_queue *queue);

void far_queue_push(far_queue *queue, far_queue_entry *entry);

/* Takes an entry back if it is still queued. */
void far_queue_retract(far_queue *queue, far_queue_entry *entry);

/* Takes room for a notification, whose message the caller fills before it delivers or discards it.
 * Gives FAR_ERR_LIMIT if the queue is full. An empty one has room for any size, since a posted
 * notification that could never fit would hold up all those behind it. */
far_status far_queue_reserve(far_queue *queue, const char *sender, uint64_t incarnation,
                             size_t length, far_notification **notification);
void far_queue_deliver(far_queue *queue, far_notification *notification);
void far_queue_discard(far_queue *queue, far_notification *notification);

/* Queues a copy of a notification, or counts it as refused. */
far_status far_queue_notify(far_queue *queue, const char *sender, uint64_t incarnation,
                            const void *message, size_t length);

/* Tells the waiters of all of the agent's queues that nothing more comes. */
void far_queues_close(far_agent *agent);

void far_queue_add_stats(far_queue *queue, far_agent_info *info);

#endif
