/* The part of the stand-in that libibverbs and a provider would be. */
#ifndef TESTS_CARD_LIBRARY_H
#define TESTS_CARD_LIBRARY_H

#include "card/protocol.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <unistd.h>

/* The header hides these functions behind macros. */
#undef ibv_query_port
#undef ibv_reg_mr
#undef ibv_reg_mr_iova

/* A queue that events can name. The open device's `events` guards it. */
typedef struct source {
    LIST_ENTRY(source) link;
    uint32_t handle;
    void *queue;
    unsigned unacknowledged;
} source;

typedef struct open_device {
    struct verbs_context verbs;
    int card;
    card_view view; /* as it was at the opening */
    char *arena;
    pthread_mutex_t commands, events;
    pthread_cond_t acknowledged;
    LIST_HEAD(, source) sources;
} open_device;

typedef struct user_cq {
    struct ibv_cq cq;
    source source;
    cq_page *page;
    pthread_mutex_t lock;
} user_cq;

/* A slot is free once the completion of its request, or of a later one, has been polled. */
typedef struct user_queue {
    pthread_mutex_t lock;
    work_ring *ring;
    _Atomic uint64_t posted, polled;
} user_queue;

typedef struct user_qp {
    struct ibv_qp qp;
    source source;
    qp_page *page;
    struct ibv_qp_init_attr shape;
    user_queue sends, receives;
} user_qp;

/* Posting a message adds to this, and polling a receive reads it. ThreadSanitizer then sees the
 * order that passes through the fabric when both ends are in one process. */
extern _Atomic unsigned messages_posted;

static inline open_device *device_of(struct ibv_context *context)
{
    return (open_device *)verbs_get_ctx(context);
}

/* For a call that makes an object: frees what there is of it, sets errno and gives null. */
static inline void *refuse(void *object, int error)
{
    free(object);
    errno = error;
    return NULL;
}

/* Each gives 0 or an errno, and sets errno too, as libibverbs does. */
int device_call(struct ibv_context *context, command *message, const int *descriptors);
int device_destroy(struct ibv_context *context, uint32_t handle);

/* Counts bytes against RLIMIT_MEMLOCK. Gives 0 or an errno. */
int lock_memory(struct ibv_context *context, uint64_t bytes);
void unlock_memory(uint64_t bytes);

void device_signal(struct ibv_context *context, verb what, uint32_t handle);
void block_for(uint64_t duration);

void source_add(struct ibv_context *context, source *added, uint32_t handle, void *queue);
void source_remove(struct ibv_context *context, source *removed);
void *source_take_event(struct ibv_context *context, uint32_t handle); /* null if it is gone */
void source_acknowledge(struct ibv_context *context, source *named, unsigned count);

/* Drops the completions of a queue pair that is destroyed or reset. */
void cq_forget(struct ibv_cq *cq, const user_qp *owner);

/* The calls that the header makes through struct ibv_context. */
int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *results);
int req_notify_cq(struct ibv_cq *cq, int solicited_only);
int post_send(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **refused);
int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *request, struct ibv_recv_wr **refused);
struct ibv_mw *alloc_mw(struct ibv_pd *pd, enum ibv_mw_type type);
int bind_mw(struct ibv_qp *qp, struct ibv_mw *mw, struct ibv_mw_bind *bind);
int dealloc_mw(struct ibv_mw *mw);

/* ibv_devinfo takes this from rdma-core's private header. */
int ibv_query_gid_type(struct ibv_context *context, uint8_t port, unsigned index, int *type);
const char *ibv_get_sysfs_path(void);
int ibv_read_sysfs_file(const char *folder, const char *file, char *text, size_t size);

#endif
