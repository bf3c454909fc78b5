#include "core/queue.h"

#include "core/agent.h"

#include <farcopy/backend/backoff.h>
#include <farcopy/backend/clock.h>

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

struct far_queue {
    far_agent *agent;
    uint32_t fork_epoch;
    far_refs refs;
    far_dlist node; /* in the agent's `queues` */

    far_mutex lock;
    far_dlist entries;
    bool closed;
    _Atomic uint32_t ready; /* there is an entry, or it is closed; mirrored in `descriptor` */
    unsigned sleepers;
    int descriptor; /* -1 until somebody asks */

    uint64_t notification_bytes;
    uint64_t received;
    uint64_t dropped;
    uint64_t refusals; /* times that room was refused, retries included */
};

struct notification {
    far_notification shown; /* first, so that far_free takes it */
    far_queue_entry entry;
    size_t bytes;
    char text[]; /* the message and the sender, each with a zero byte */
};

/* Unlocks after a change to `entries` or `closed`, and tells whoever waits. */
static void publish_and_unlock(far_queue *queue)
{
    bool ready = queue->closed || !far_dlist_empty(&queue->entries);
    bool changed = ready != atomic_load_explicit(&queue->ready, memory_order_relaxed);
    bool wake = changed && ready && queue->sleepers;
    atomic_store_explicit(&queue->ready, ready, memory_order_relaxed);
    if (changed && queue->descriptor >= 0) {
        eventfd_t count; /* only ever 0 or 1, so neither call can fail */
        (void)(ready ? eventfd_write(queue->descriptor, 1)
                     : eventfd_read(queue->descriptor, &count));
    }
    far_unlock(&queue->lock);
    if (wake)
        far_futex_wake(&queue->ready, INT32_MAX);
}

far_status far_queue_create(far_agent *agent, far_queue **queue)
{
    FAR_CHECK_HANDLE(agent);
    FAR_REQUIRE(queue);
    far_queue *made = calloc(1, sizeof *made);
    if (!made)
        return FAR_FAIL_MEMORY("a queue");
    far_refs_hold(&agent->refs);
    made->agent = agent;
    made->fork_epoch = agent->fork_epoch;
    made->refs = 1;
    made->descriptor = -1;
    far_dlist_init(&made->entries);

    far_lock(&agent->queues_lock);
    far_dlist_append(&agent->queues, &made->node);
    far_unlock(&agent->queues_lock);
    *queue = made;
    return FAR_OK;
}

far_status far_agent_queue(far_agent *agent, far_queue **queue)
{
    FAR_CHECK_HANDLE(agent);
    FAR_REQUIRE(queue);
    far_refs_hold(&agent->queue->refs);
    *queue = agent->queue;
    return FAR_OK;
}

far_status far_queue_hold(far_queue *queue, const far_agent *agent)
{
    if (queue->agent != agent)
        return FAR_FAIL(FAR_ERR_INVALID, "the queue belongs to another agent");
    far_refs_hold(&queue->refs);
    return FAR_OK;
}

void far_queue_drop(far_queue *queue)
{
    if (!far_refs_drop(&queue->refs))
        return;
    far_lock(&queue->agent->queues_lock);
    far_dlist_remove(&queue->node);
    far_unlock(&queue->agent->queues_lock);
    /* A transfer holds its queue, so only notifications can be left. */
    FAR_DLIST_EACH (node, &queue->entries)
        free(FAR_CONTAINER(node, far_queue_entry, node)->event.notification);
    far_descriptor_close(queue->descriptor);
    far_agent_drop(queue->agent);
    free(queue);
}

far_status far_queue_release(far_queue *queue)
{
    FAR_CHECK_HANDLE(queue);
    far_queue_drop(queue);
    return FAR_OK;
}

void far_queues_close(far_agent *agent)
{
    far_lock(&agent->queues_lock);
    FAR_DLIST_EACH (node, &agent->queues) {
        far_queue *queue = FAR_CONTAINER(node, far_queue, node);
        far_lock(&queue->lock);
        queue->closed = true;
        publish_and_unlock(queue);
    }
    far_unlock(&agent->queues_lock);
}

void far_queue_push(far_queue *queue, far_queue_entry *entry)
{
    far_lock(&queue->lock);
    far_dlist_append(&queue->entries, &entry->node);
    publish_and_unlock(queue);
}

void far_queue_retract(far_queue *queue, far_queue_entry *entry)
{
    far_lock(&queue->lock);
    far_dlist_remove(&entry->node);
    publish_and_unlock(queue);
}

static far_status take_room(far_queue *queue, const char *sender, size_t bytes, bool any_size)
{
    far_lock(&queue->lock);
    bool fits =
        (any_size && !queue->notification_bytes) ||
        far_within(queue->notification_bytes, bytes, queue->agent->options.notification_memory);
    queue->notification_bytes += fits ? bytes : 0;
    uint64_t refusals = queue->refusals += !fits;
    far_unlock(&queue->lock);
    if (fits)
        return FAR_OK;
    far_fail(FAR_ERR_LIMIT,
             "'%s' has no room for a notification from '%s': with the unread ones it exceeds "
             "notification_memory (FARCOPY_NOTIFICATION_MEMORY)",
             queue->agent->self->name, sender);
    if (!(refusals & (refusals - 1))) /* the first, the second, the fourth... */
        far_log(FAR_LOG_WARN, "%s", far_last_error());
    return FAR_ERR_LIMIT;
}

static void return_room(far_queue *queue, size_t bytes)
{
    far_lock(&queue->lock);
    queue->notification_bytes -= bytes;
    far_unlock(&queue->lock);
}

static far_status reserve(far_queue *queue, const char *sender, uint64_t incarnation, size_t length,
                          bool any_size, far_notification **notification)
{
    size_t sender_size = strlen(sender) + 1;
    size_t bytes = sizeof(struct notification) + length + 1 + sender_size;
    FAR_TRY(take_room(queue, sender, bytes, any_size));
    struct notification *made = malloc(bytes);
    if (!made) {
        return_room(queue, bytes);
        return FAR_FAIL_MEMORY("a notification");
    }
    made->text[length] = '\0';
    memcpy(made->text + length + 1, sender, sender_size);
    made->shown = (far_notification){made->text + length + 1, incarnation, made->text, length};
    made->entry.event = (far_event){.notification = &made->shown};
    made->bytes = bytes;
    *notification = &made->shown;
    return FAR_OK;
}

far_status far_queue_reserve(far_queue *queue, const char *sender, uint64_t incarnation,
                             size_t length, far_notification **notification)
{
    return reserve(queue, sender, incarnation, length, true, notification);
}

void far_queue_deliver(far_queue *queue, far_notification *notification)
{
    far_lock(&queue->lock);
    queue->received++;
    far_dlist_append(&queue->entries,
                     &FAR_CONTAINER(notification, struct notification, shown)->entry.node);
    publish_and_unlock(queue);
}

void far_queue_discard(far_queue *queue, far_notification *notification)
{
    return_room(queue, FAR_CONTAINER(notification, struct notification, shown)->bytes);
    free(notification);
}

far_status far_queue_notify(far_queue *queue, const char *sender, uint64_t incarnation,
                            const void *message, size_t length)
{
    far_notification *copy = NULL;
    far_status status;
    do
        status = reserve(queue, sender, incarnation, length, false, &copy);
    while (status != FAR_OK && far_reassembly_evict(queue->agent));
    if (status != FAR_OK) {
        far_lock(&queue->lock);
        queue->dropped++;
        far_unlock(&queue->lock);
        return status;
    }
    if (length)
        memcpy((void *)copy->message, message, length);
    far_queue_deliver(queue, copy);
    return FAR_OK;
}

void far_queue_add_stats(far_queue *queue, far_agent_info *info)
{
    far_lock(&queue->lock);
    info->notifications_received = queue->received;
    info->notifications_dropped = queue->dropped;
    far_unlock(&queue->lock);
}

static size_t take(far_queue *queue, far_event *events, size_t capacity)
{
    size_t count = 0;
    far_dlist *node;
    while (count < capacity && (node = far_dlist_pop(&queue->entries))) {
        far_queue_entry *entry = FAR_CONTAINER(node, far_queue_entry, node);
        if (entry->event.notification)
            queue->notification_bytes -= FAR_CONTAINER(entry, struct notification, entry)->bytes;
        events[count++] = entry->event;
    }
    return count;
}

static bool is_ready(far_queue *queue)
{
    return atomic_load_explicit(&queue->ready, memory_order_relaxed);
}

/* Returns with the lock, once the queue is ready or the time is up. */
static void await_and_lock(far_queue *queue, uint64_t timeout)
{
    uint64_t now = timeout ? far_now() : 0;
    uint64_t until = far_after(now, timeout);
    far_backoff backoff = {.spin = far_min(timeout, queue->agent->spin)};
    while (!is_ready(queue) && far_backoff_spin(&backoff, now))
        now = far_now();

    far_lock(&queue->lock);
    for (; now < until && !is_ready(queue); now = far_now()) {
        queue->sleepers++;
        far_unlock(&queue->lock);
        far_futex_wait(&queue->ready, false, until);
        far_lock(&queue->lock);
        queue->sleepers--;
    }
}

far_status far_queue_wait(far_queue *queue, far_event *events, size_t capacity, uint64_t timeout,
                          size_t *count)
{
    FAR_CHECK_HANDLE(queue);
    FAR_REQUIRE(events);
    FAR_REQUIRE(count);
    if (capacity == 0)
        return FAR_FAIL(FAR_ERR_INVALID, "far_queue_wait: `capacity` is 0");
    await_and_lock(queue, timeout);
    *count = take(queue, events, capacity);
    bool closed = queue->closed;
    publish_and_unlock(queue);
    if (*count)
        return FAR_OK;
    return closed ? FAR_FAIL(FAR_ERR_CLOSED, "the queue's agent was destroyed") : FAR_PENDING;
}

far_status far_queue_descriptor(far_queue *queue, int *descriptor)
{
    FAR_CHECK_HANDLE(queue);
    FAR_REQUIRE(descriptor);
    far_status status = FAR_OK;
    far_lock(&queue->lock);
    if (queue->descriptor < 0)
        queue->descriptor = FAR_OWN(eventfd(is_ready(queue), EFD_CLOEXEC | EFD_NONBLOCK));
    if (queue->descriptor < 0)
        status = far_fail_errno(errno, "eventfd");
    else
        *descriptor = queue->descriptor;
    far_unlock(&queue->lock);
    return status;
}
