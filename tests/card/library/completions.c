/* Completion queues and their channels. */
#include "library.h"

#include <fcntl.h>
#include <sched.h>

typedef struct user_channel {
    struct ibv_comp_channel channel;
    uint32_t handle;
} user_channel;

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
    command message = {.verb = CREATE_CHANNEL};
    int ends[2];
    user_channel *made = malloc(sizeof *made);
    if (!made || pipe2(ends, O_CLOEXEC) != 0)
        return refuse(made, errno);
    int error = device_call(context, &message, (int[]){ends[1], -1});
    close(ends[1]);
    if (error) {
        close(ends[0]);
        return refuse(made, error);
    }
    *made = (user_channel){{.context = context, .fd = ends[0]}, message.handle};
    return &made->channel;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
    int error = device_destroy(channel->context, ((user_channel *)channel)->handle);
    if (error)
        return error;
    close(channel->fd);
    free(channel);
    return 0;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int cqe, void *cq_context,
                             struct ibv_comp_channel *channel, int comp_vector)
{
    command message = {.verb = CREATE_CQ,
                       .handle = channel ? ((user_channel *)channel)->handle : 0,
                       .entries = cqe};
    if (comp_vector < 0 || comp_vector >= context->num_comp_vectors)
        return refuse(NULL, EINVAL);
    user_cq *made = malloc(sizeof *made);
    if (!made || device_call(context, &message, NULL))
        return refuse(made, errno);
    *made = (user_cq){.cq = {context, channel, cq_context, message.handle, .cqe = cqe},
                      .page = (cq_page *)(device_of(context)->arena + message.place),
                      .lock = PTHREAD_MUTEX_INITIALIZER};
    source_add(context, &made->source, message.handle, made);
    return &made->cq;
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
    int error = device_destroy(cq->context, cq->handle);
    if (error)
        return error;
    source_remove(cq->context, &((user_cq *)cq)->source);
    free(cq);
    return 0;
}

/* Gives a polled request's slot back, with those of the unsignalled requests before it. Reading the
 * counts orders what the posting thread wrote before what this thread reads. */
static void retire(const struct completed *entry)
{
    user_qp *owner = entry->owner;
    user_queue *queue = entry->receive ? &owner->receives : &owner->sends;
    (void)atomic_load_explicit(&queue->posted, memory_order_acquire);
    if (entry->receive)
        (void)atomic_load_explicit(&messages_posted, memory_order_acquire);
    atomic_store_explicit(&queue->polled, entry->serial, memory_order_release);
}

/* ibv_poll_cq(3): a queue that has overrun cannot be used. */
int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *results)
{
    user_cq *self = (user_cq *)cq;
    cq_page *page = self->page;
    if (page->overrun)
        return -EOVERFLOW;
    if (page->consumed == page->produced)
        return 0;
    pthread_mutex_lock(&self->lock);
    uint64_t position = page->consumed;
    int count = 0;
    for (; count < room; count++, position++) {
        completion *entry = &page->entries[position % page->depth];
        if (entry->stamp != position + 1)
            break;
        struct completed taken = entry->is;
        atomic_store_explicit(&page->consumed, position + 1, memory_order_release);
        retire(&taken);
        results[count] = taken.wc;
    }
    pthread_mutex_unlock(&self->lock);
    return count;
}

/* providers/mlx5/cq.c, mlx5_cq_clean. The other entries move towards the newest one. */
void cq_forget(struct ibv_cq *cq, const user_qp *owner)
{
    user_cq *self = (user_cq *)cq;
    cq_page *page = self->page;
    pthread_mutex_lock(&self->lock);
    uint64_t kept = page->produced;
    for (uint64_t position = kept; position > page->consumed; position--) {
        completion *entry = &page->entries[(position - 1) % page->depth];
        while (entry->stamp != position)
            sched_yield();
        if (entry->is.owner != owner)
            page->entries[--kept % page->depth].is = entry->is;
    }
    page->consumed = kept;
    pthread_mutex_unlock(&self->lock);
}

int req_notify_cq(struct ibv_cq *cq, int solicited_only)
{
    cq_page *page = ((user_cq *)cq)->page;
    if (solicited_only)
        atomic_compare_exchange_strong(&page->armed, &(int){DISARMED}, ARMED_FOR_SOLICITED);
    else
        page->armed = ARMED;
    return 0;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **cq_context)
{
    uint32_t handle;
    while (read(channel->fd, &handle, sizeof handle) == sizeof handle) {
        struct ibv_cq *named = source_take_event(channel->context, handle);
        if (named) {
            *cq = named;
            *cq_context = named->cq_context;
            return 0;
        }
    }
    return -1;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned nevents)
{
    source_acknowledge(cq->context, &((user_cq *)cq)->source, nevents);
}
