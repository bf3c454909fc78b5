#include "backends/storage/fdstore.h"

#include <farcopy/backend/dlist.h>
#include <farcopy/backend/fork.h>
#include <farcopy/backend/sync.h>
#include <farcopy/backend/thread.h>

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

/* For headers from before Linux 5.9. */
#ifndef SYS_close_range
#define SYS_close_range 436
#endif
#ifndef CLOSE_RANGE_UNSHARE
#define CLOSE_RANGE_UNSHARE 2U
#endif

typedef struct far_fdstore {
    far_dlist node;
    pthread_t thread;
    int socket;
    size_t count;
    bool full;
} store;

typedef struct message {
    enum { PUT, GET, REMOVE } operation;
    int number; /* the descriptor's number in the store; in a failed reply, minus an errno value */
} message;

/* The lock is held from each request until its reply. A forked child starts with no stores. */
static struct stores {
    far_mutex lock;
    far_dlist list;
    bool denied;
} stores;

static void reset(void)
{
    stores = (struct stores){.lock = FAR_MUTEX_INIT};
    far_dlist_init(&stores.list);
}

__attribute__((constructor)) static void prepare(void)
{
    reset();
    (void)pthread_atfork(NULL, NULL, reset); /* it fails only without memory, at start-up */
}

/* ---- Messages ----
 * A store's thread makes raw system calls. A wrapper of the C library's functions, such as a
 * sanitizer, would mistake the thread's descriptor numbers for those of the process. */

typedef union control_buffer {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(int))];
} control_buffer;

/* `descriptor` is -1 for a message that carries no descriptor. */
static bool send_message(int socket, message sent, int descriptor)
{
    control_buffer control = {.header = {.cmsg_len = CMSG_LEN(sizeof descriptor),
                                         .cmsg_level = SOL_SOCKET,
                                         .cmsg_type = SCM_RIGHTS}};
    memcpy(CMSG_DATA(&control.header), &descriptor, sizeof descriptor);
    struct msghdr header = {.msg_iov = &(struct iovec){&sent, sizeof sent},
                            .msg_iovlen = 1,
                            .msg_control = &control,
                            .msg_controllen = descriptor < 0 ? 0 : sizeof control};
    return TEMP_FAILURE_RETRY(syscall(SYS_sendmsg, socket, &header, MSG_NOSIGNAL)) > 0;
}

/* Returns the descriptor that came with the message, or -1. errno is then EMFILE if a message came
 * without a descriptor, because the kernel drops a descriptor for which the table has no room. */
static int receive_message(int socket, message *received)
{
    control_buffer control = {0};
    struct msghdr header = {.msg_iov = &(struct iovec){received, sizeof *received},
                            .msg_iovlen = 1,
                            .msg_control = &control,
                            .msg_controllen = sizeof control};
    long result = TEMP_FAILURE_RETRY(syscall(SYS_recvmsg, socket, &header, MSG_CMSG_CLOEXEC));
    int descriptor = -1;
    if (result > 0 && header.msg_controllen >= CMSG_LEN(sizeof descriptor))
        memcpy(&descriptor, CMSG_DATA(&control.header), sizeof descriptor);
    else
        errno = result > 0 ? EMFILE : EPIPE;
    return descriptor;
}

/* ---- A store's thread ---- */

/* Closes every descriptor except the socket, which becomes descriptors 0, 1 and 2. A crash report
 * that is written to one of those numbers must not land in a stored file. */
static void clear_table(int socket)
{
    for (int standard = 0; standard <= STDERR_FILENO; standard++)
        (void)syscall(SYS_dup3, socket, standard, 0); /* This fails only if the two are equal. */
    (void)syscall(SYS_close_range, STDERR_FILENO + 1, UINT32_MAX, 0);
}

static void *serve(void *argument)
{
    int socket = (int)(intptr_t)argument;
    if (syscall(SYS_close_range, socket + 1, UINT32_MAX, CLOSE_RANGE_UNSHARE) != 0) {
        (void)send_message(socket, (message){.number = -errno}, -1);
        return NULL;
    }
    clear_table(socket);
    (void)send_message(0, (message){0}, -1);
    for (;;) {
        message request = {0};
        int arrived = receive_message(0, &request);
        if (arrived < 0 && errno == EPIPE)
            return NULL;
        if (request.operation == PUT)
            request.number = arrived < 0 ? -EMFILE : arrived;
        if (request.operation == REMOVE)
            (void)syscall(SYS_close, request.number);
        if (!send_message(0, request, request.operation == GET ? request.number : -1) &&
            !send_message(0, (message){.number = -errno}, -1))
            return NULL;
    }
}

/* ---- The client side, under the lock ---- */

/* Returns the number in the reply. */
static int await_reply(const store *self)
{
    message reply = {.number = -EPIPE};
    (void)receive_message(self->socket, &reply);
    return reply.number;
}

static void stop(store *self)
{
    (void)shutdown(self->socket, SHUT_RDWR);
    (void)pthread_join(self->thread, NULL);
    far_descriptor_close(self->socket);
    far_dlist_remove(&self->node);
    free(self);
}

static store *start(void)
{
    int sockets[2];
    far_fork_block();
    bool paired = socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, sockets) == 0;
    int ours = paired ? FAR_OWN(sockets[0]) : -1;
    int theirs = paired ? FAR_OWN(sockets[1]) : -1;
    far_fork_unblock();
    store *made = ours >= 0 && theirs >= 0 ? calloc(1, sizeof *made) : NULL;
    if (!made || far_thread_start(&made->thread, "far-fdstore", NULL, serve,
                                  far_pointer((uint64_t)theirs)) != FAR_OK) {
        far_descriptor_close(ours);
        far_descriptor_close(theirs);
        free(made);
        return NULL;
    }
    made->socket = ours;
    far_dlist_append(&stores.list, &made->node);
    int error = -await_reply(made);
    far_descriptor_close(theirs);
    if (!error)
        return made;
    stores.denied = error == ENOSYS || error == EPERM;
    stop(made);
    return NULL;
}

static bool put_into(store *self, int descriptor, far_stored_fd *stored)
{
    int number = send_message(self->socket, (message){PUT, 0}, descriptor) ? await_reply(self) : -1;
    self->full = number == -EMFILE;
    if (number >= 0) {
        self->count++;
        *stored = (far_stored_fd){self, number};
    }
    return number >= 0;
}

bool far_fdstore_put(int descriptor, far_stored_fd *stored)
{
    bool done = false;
    bool all_full = true;
    far_lock(&stores.lock);
    FAR_DLIST_EACH (node, &stores.list) {
        store *each = FAR_CONTAINER(node, store, node);
        done = !each->full && put_into(each, descriptor, stored);
        all_full = each->full;
        if (!all_full)
            break;
    }
    store *fresh = all_full && !stores.denied ? start() : NULL;
    if (fresh && !(done = put_into(fresh, descriptor, stored)))
        stop(fresh);
    far_unlock(&stores.lock);
    return done;
}

int far_fdstore_get(far_stored_fd stored)
{
    int socket = stored.store->socket;
    message reply = {0};
    far_lock(&stores.lock);
    int descriptor = send_message(socket, (message){GET, stored.number}, -1)
                         ? receive_message(socket, &reply)
                         : -1;
    int error = reply.number < 0 ? -reply.number : errno;
    far_unlock(&stores.lock);
    errno = error;
    return descriptor;
}

void far_fdstore_remove(far_stored_fd stored)
{
    store *self = stored.store;
    far_lock(&stores.lock);
    if (send_message(self->socket, (message){REMOVE, stored.number}, -1))
        (void)await_reply(self);
    self->full = false;
    if (--self->count == 0)
        stop(self);
    far_unlock(&stores.lock);
}
