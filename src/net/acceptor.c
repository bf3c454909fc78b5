#include "net/acceptor.h"

#include <farcopy/backend/clock.h>
#include <farcopy/backend/fork.h>

#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>

enum { MAX_INCOMING = 128, ACCEPTS_PER_TURN = 16 };

#define HANDSHAKE_TIMEOUT (5 * FAR_SECOND)
/* When the list is full, a new connection replaces the oldest one if that has had this long. So
 * idle connections cannot lock a peer out, and a burst of real peers just waits in the backlog. */
#define TIMEOUT_WHEN_FULL (500 * FAR_MILLISECOND)
#define ACCEPT_PAUSE (50 * FAR_MILLISECOND)
#define WARNING_INTERVAL (60 * FAR_SECOND)

struct listen_socket {
    far_watch watch;
    far_acceptor *acceptor;
};

struct far_acceptor {
    far_loop *loop;
    far_ports *ports;
    atomic_bool started;
    const far_incoming_ops *ops;
    void *context;
    far_dlist incoming_list; /* oldest first */
    size_t incoming_count;
    far_task timer;
    bool paused;
    uint64_t next_warning;
    size_t socket_count;
    struct listen_socket sockets[FAR_MAX_ADDRESSES];
};

static void close_incoming(far_incoming *incoming)
{
    far_acceptor *acceptor = incoming->acceptor;
    far_channel channel = far_incoming_detach(incoming);
    far_channel_close(&channel);
    far_dlist_remove(&incoming->node);
    acceptor->incoming_count--;
    if (acceptor->ops->release)
        acceptor->ops->release(incoming);
    free(incoming);
}

far_channel far_incoming_detach(far_incoming *incoming)
{
    far_channel channel = incoming->channel;
    if (channel.descriptor >= 0)
        far_loop_unwatch(incoming->acceptor->loop, &incoming->watch);
    incoming->channel = (far_channel){.descriptor = -1};
    return channel;
}

void far_incoming_reset_timeout(far_incoming *incoming)
{
    incoming->started_at = far_now();
    far_dlist_remove(&incoming->node);
    far_dlist_append(&incoming->acceptor->incoming_list, &incoming->node);
}

static void advance_incoming(far_watch *watch, uint32_t events)
{
    (void)events;
    far_incoming *incoming = FAR_CONTAINER(watch, far_incoming, watch);
    far_status status = incoming->acceptor->ops->advance(incoming);
    if (status == FAR_PENDING) {
        status =
            far_loop_watch(incoming->acceptor->loop, watch, incoming->sending ? EPOLLOUT : EPOLLIN);
        if (status == FAR_OK)
            return;
    }
    if (status != FAR_OK)
        far_log(FAR_LOG_INFO, "a connection was refused: %s", far_last_error());
    close_incoming(incoming);
}

/* Closes the oldest connection if it is at least `limit` old, and returns whether it did. */
static bool drop_oldest(far_acceptor *acceptor, uint64_t limit)
{
    if (far_dlist_empty(&acceptor->incoming_list))
        return false;
    far_incoming *oldest = FAR_CONTAINER(acceptor->incoming_list.next, far_incoming, node);
    /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): a freed connection has left the list */
    if (far_now() - oldest->started_at < limit)
        return false;
    far_log(FAR_LOG_INFO, "a connection was dropped: it took too long");
    close_incoming(oldest);
    return true;
}

static far_status watch_sockets(far_acceptor *acceptor, bool paused)
{
    if (acceptor->ports->reserved)
        FAR_TRY(far_ports_listen(acceptor->ports));
    acceptor->paused = paused;
    for (size_t i = 0; i < acceptor->socket_count; i++)
        FAR_TRY(far_loop_watch(acceptor->loop, &acceptor->sockets[i].watch, paused ? 0 : EPOLLIN));
    return FAR_OK;
}

static void pause_accepting(far_acceptor *acceptor)
{
    (void)watch_sockets(acceptor, true); /* changing a watch does not fail */
    far_loop_defer(acceptor->loop, &acceptor->timer, ACCEPT_PAUSE);
}

static void run_timer(far_task *task)
{
    far_acceptor *acceptor = FAR_CONTAINER(task, far_acceptor, timer);
    while (drop_oldest(acceptor, HANDSHAKE_TIMEOUT))
        continue;
    if (acceptor->paused && watch_sockets(acceptor, false) != FAR_OK) {
        far_log(FAR_LOG_ERROR, "%s", far_last_error());
        acceptor->paused = true;
        far_loop_defer(acceptor->loop, task, HANDSHAKE_TIMEOUT);
    }
    if (acceptor->incoming_count > 0)
        far_loop_defer(acceptor->loop, task, TIMEOUT_WHEN_FULL);
}

static void add_incoming(far_acceptor *acceptor, int descriptor)
{
    far_incoming *incoming = calloc(1, acceptor->ops->size);
    if (!incoming) {
        far_descriptor_close(descriptor);
        return;
    }
    incoming->channel.descriptor = descriptor;
    incoming->context = acceptor->context;
    incoming->acceptor = acceptor;
    incoming->watch = (far_watch){advance_incoming, descriptor};
    far_dlist_init(&incoming->node);
    far_incoming_reset_timeout(incoming);
    acceptor->incoming_count++;
    far_loop_defer(acceptor->loop, &acceptor->timer, TIMEOUT_WHEN_FULL);
    advance_incoming(&incoming->watch, 0);
}

static void report_shortage(far_acceptor *acceptor, int error)
{
    if (far_now() >= acceptor->next_warning) {
        acceptor->next_warning = far_now() + WARNING_INTERVAL;
        far_log(FAR_LOG_WARN, "peers have to wait, because %s",
                error == EMFILE ? "this process has run out of descriptors: raise `ulimit -n`"
                                : "this host has run out of descriptors: raise fs.file-max");
    }
    if (acceptor->ops->make_room)
        acceptor->ops->make_room(acceptor->context);
}

static void accept_connections(far_watch *watch, uint32_t events)
{
    (void)events;
    far_acceptor *acceptor = FAR_CONTAINER(watch, struct listen_socket, watch)->acceptor;
    for (int i = 0; i < ACCEPTS_PER_TURN; i++) {
        bool full = acceptor->incoming_count == MAX_INCOMING;
        if (full && i > 0)
            return; /* no further connection is known to be waiting */
        if (full && !drop_oldest(acceptor, TIMEOUT_WHEN_FULL)) {
            pause_accepting(acceptor);
            return;
        }
        int descriptor = far_socket_accept(watch->descriptor);
        if (descriptor < 0) {
            int error = errno;
            if (error == EMFILE || error == ENFILE)
                report_shortage(acceptor, error);
            /* Without free descriptors the socket stays readable, and the loop would spin. */
            if (error != EAGAIN && error != ECONNABORTED)
                pause_accepting(acceptor);
            return;
        }
        add_incoming(acceptor, descriptor);
    }
}

static void start_on_loop(void *argument)
{
    far_acceptor *acceptor = argument;
    acceptor->paused = acceptor->paused || acceptor->ports->reserved;
    run_timer(&acceptor->timer);
    atomic_store(&acceptor->started, true);
}

void far_acceptor_start(far_acceptor *acceptor)
{
    if (!atomic_load(&acceptor->started))
        far_loop_call(acceptor->loop, start_on_loop, acceptor);
}

static void add_sockets(far_acceptor *acceptor)
{
    for (size_t i = acceptor->socket_count; i < acceptor->ports->count; i++)
        acceptor->sockets[i] =
            (struct listen_socket){{accept_connections, acceptor->ports->descriptors[i]}, acceptor};
    acceptor->socket_count = acceptor->ports->count;
}

struct extend_request {
    far_acceptor *acceptor;
    const far_address *addresses;
    size_t count;
};

static void extend_on_loop(void *argument)
{
    const struct extend_request *extend_request = argument;
    far_acceptor *acceptor = extend_request->acceptor;
    for (size_t i = 0; i < extend_request->count; i++)
        if (far_ports_add(acceptor->ports, &extend_request->addresses[i]) != FAR_OK)
            far_log(FAR_LOG_WARN, "%s", far_last_error());
    add_sockets(acceptor);
    acceptor->ports->reserved = true; /* the new sockets do not listen yet */
    start_on_loop(acceptor);
}

void far_acceptor_extend(far_acceptor *acceptor, const far_address *addresses, size_t count)
{
    far_loop_call(acceptor->loop, extend_on_loop,
                  &(struct extend_request){acceptor, addresses, count});
}

struct start_request {
    far_acceptor *acceptor;
    far_error outcome;
};

static void start_accepting(void *argument)
{
    struct start_request *start_request = argument;
    far_error_keep(&start_request->outcome, watch_sockets(start_request->acceptor, false));
    if (start_request->outcome.status != FAR_OK)
        far_acceptor_destroy(start_request->acceptor);
}

far_status far_acceptor_create(far_loop *loop, far_ports *ports, const far_incoming_ops *ops,
                               void *context, far_acceptor **acceptor)
{
    far_acceptor *made = calloc(1, sizeof *made);
    if (!made)
        return FAR_FAIL_MEMORY("a listening socket");
    made->loop = loop;
    made->ports = ports;
    made->ops = ops;
    made->context = context;
    made->timer.run = run_timer;
    far_dlist_init(&made->incoming_list);
    add_sockets(made);
    struct start_request start_request = {.acceptor = made};
    if (!ports->reserved)
        far_loop_call(loop, start_accepting, &start_request);
    FAR_TRY(far_error_raise(&start_request.outcome));
    *acceptor = made;
    return FAR_OK;
}

void far_acceptor_destroy(far_acceptor *acceptor)
{
    for (size_t i = 0; i < acceptor->socket_count; i++)
        far_loop_unwatch(acceptor->loop, &acceptor->sockets[i].watch);
    FAR_DLIST_EACH (node, &acceptor->incoming_list)
        close_incoming(FAR_CONTAINER(node, far_incoming, node));
    far_loop_cancel(acceptor->loop, &acceptor->timer);
    free(acceptor);
}
