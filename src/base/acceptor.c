#include "base/acceptor.h"

#include "base/clock.h"
#include "base/error.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>

enum { MOST_CALLERS = 128, ACCEPTS_A_TURN = 16 };

#define TIME_LIMIT (5 * FAR_SECOND)
/* When the list is full, a new connection replaces the oldest one if that has had this long. So
 * idle connections cannot lock a peer out, and a burst of real peers just waits in the backlog. */
#define CROWDED_TIME_LIMIT (500 * FAR_MILLISECOND)
#define PAUSE (50 * FAR_MILLISECOND)
#define WARNING_INTERVAL (60 * FAR_SECOND)

struct door {
    far_watch watch;
    far_acceptor *acceptor;
};

struct far_acceptor {
    far_loop *loop;
    far_ports *ports;
    atomic_bool started;
    const far_caller_kind *kind;
    void *context;
    far_chain callers; /* oldest first */
    size_t caller_count;
    far_task timer;
    bool paused;
    uint64_t next_warning;
    size_t door_count;
    struct door doors[FAR_MAX_ADDRESSES];
};

static void end_caller(far_caller *caller)
{
    far_acceptor *acceptor = caller->acceptor;
    far_channel channel = far_caller_take(caller);
    far_channel_close(&channel);
    far_chain_remove(&caller->node);
    acceptor->caller_count--;
    if (acceptor->kind->release)
        acceptor->kind->release(caller);
    free(caller);
}

far_channel far_caller_take(far_caller *caller)
{
    far_channel channel = caller->channel;
    if (channel.descriptor >= 0)
        far_loop_unwatch(caller->acceptor->loop, &caller->watch);
    caller->channel = (far_channel){.descriptor = -1};
    return channel;
}

void far_caller_renew(far_caller *caller)
{
    caller->since = far_now();
    far_chain_remove(&caller->node);
    far_chain_append(&caller->acceptor->callers, &caller->node);
}

static void advance_caller(far_watch *watch, uint32_t events)
{
    (void)events;
    far_caller *caller = FAR_CONTAINER(watch, far_caller, watch);
    far_status status = caller->acceptor->kind->advance(caller);
    if (status == FAR_PENDING) {
        status =
            far_loop_watch(caller->acceptor->loop, watch, caller->sending ? EPOLLOUT : EPOLLIN);
        if (status == FAR_OK)
            return;
    }
    if (status != FAR_OK)
        far_log(FAR_LOG_INFO, "a connection was refused: %s", far_last_error());
    end_caller(caller);
}

/* Closes the oldest connection if it is at least `limit` old, and returns whether it did. */
static bool expel(far_acceptor *acceptor, uint64_t limit)
{
    if (far_chain_empty(&acceptor->callers))
        return false;
    far_caller *oldest = FAR_CONTAINER(acceptor->callers.next, far_caller, node);
    /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): a freed connection has left the list */
    if (far_now() - oldest->since < limit)
        return false;
    far_log(FAR_LOG_INFO, "a connection was dropped: it took too long");
    end_caller(oldest);
    return true;
}

static far_status watch_doors(far_acceptor *acceptor, bool paused)
{
    if (acceptor->ports->reserved)
        FAR_TRY(far_ports_listen(acceptor->ports));
    acceptor->paused = paused;
    for (size_t i = 0; i < acceptor->door_count; i++)
        FAR_TRY(far_loop_watch(acceptor->loop, &acceptor->doors[i].watch, paused ? 0 : EPOLLIN));
    return FAR_OK;
}

static void pause_doors(far_acceptor *acceptor)
{
    (void)watch_doors(acceptor, true); /* changing a watch does not fail */
    far_loop_defer(acceptor->loop, &acceptor->timer, PAUSE);
}

static void run_timer(far_task *task)
{
    far_acceptor *acceptor = FAR_CONTAINER(task, far_acceptor, timer);
    while (expel(acceptor, TIME_LIMIT))
        continue;
    if (acceptor->paused && watch_doors(acceptor, false) != FAR_OK) {
        far_log(FAR_LOG_ERROR, "%s", far_last_error());
        acceptor->paused = true;
        far_loop_defer(acceptor->loop, task, TIME_LIMIT);
    }
    if (acceptor->caller_count > 0)
        far_loop_defer(acceptor->loop, task, CROWDED_TIME_LIMIT);
}

static void admit(far_acceptor *acceptor, int descriptor)
{
    far_caller *caller = calloc(1, acceptor->kind->size);
    if (!caller) {
        far_descriptor_close(descriptor);
        return;
    }
    caller->channel.descriptor = descriptor;
    caller->context = acceptor->context;
    caller->acceptor = acceptor;
    caller->watch = (far_watch){advance_caller, descriptor};
    far_chain_init(&caller->node);
    far_caller_renew(caller);
    acceptor->caller_count++;
    far_loop_defer(acceptor->loop, &acceptor->timer, CROWDED_TIME_LIMIT);
    advance_caller(&caller->watch, 0);
}

static void report_shortage(far_acceptor *acceptor, int error)
{
    if (far_now() >= acceptor->next_warning) {
        acceptor->next_warning = far_now() + WARNING_INTERVAL;
        far_log(FAR_LOG_WARN, "peers have to wait, because %s",
                error == EMFILE ? "this process has run out of descriptors: raise `ulimit -n`"
                                : "this host has run out of descriptors: raise fs.file-max");
    }
    if (acceptor->kind->make_room)
        acceptor->kind->make_room(acceptor->context);
}

static void accept_callers(far_watch *watch, uint32_t events)
{
    (void)events;
    far_acceptor *acceptor = FAR_CONTAINER(watch, struct door, watch)->acceptor;
    for (int i = 0; i < ACCEPTS_A_TURN; i++) {
        bool full = acceptor->caller_count == MOST_CALLERS;
        if (full && i > 0)
            return; /* no further connection is known to be waiting */
        if (full && !expel(acceptor, CROWDED_TIME_LIMIT)) {
            pause_doors(acceptor);
            return;
        }
        int descriptor = far_socket_accept(watch->descriptor);
        if (descriptor < 0) {
            int error = errno;
            if (error == EMFILE || error == ENFILE)
                report_shortage(acceptor, error);
            /* Without free descriptors the socket stays readable, and the loop would spin. */
            if (error != EAGAIN && error != ECONNABORTED)
                pause_doors(acceptor);
            return;
        }
        admit(acceptor, descriptor);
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

static void add_doors(far_acceptor *acceptor)
{
    for (size_t i = acceptor->door_count; i < acceptor->ports->count; i++)
        acceptor->doors[i] =
            (struct door){{accept_callers, acceptor->ports->descriptors[i]}, acceptor};
    acceptor->door_count = acceptor->ports->count;
}

struct extension {
    far_acceptor *acceptor;
    const far_address *addresses;
    size_t count;
};

static void extend_on_loop(void *argument)
{
    const struct extension *extension = argument;
    far_acceptor *acceptor = extension->acceptor;
    for (size_t i = 0; i < extension->count; i++)
        if (far_ports_add(acceptor->ports, &extension->addresses[i]) != FAR_OK)
            far_log(FAR_LOG_WARN, "%s", far_last_error());
    add_doors(acceptor);
    acceptor->ports->reserved = true; /* the new sockets do not listen yet */
    start_on_loop(acceptor);
}

void far_acceptor_extend(far_acceptor *acceptor, const far_address *addresses, size_t count)
{
    far_loop_call(acceptor->loop, extend_on_loop, &(struct extension){acceptor, addresses, count});
}

struct opening {
    far_acceptor *acceptor;
    far_error outcome;
};

static void open_doors(void *argument)
{
    struct opening *opening = argument;
    far_error_keep(&opening->outcome, watch_doors(opening->acceptor, false));
    if (opening->outcome.status != FAR_OK)
        far_acceptor_destroy(opening->acceptor);
}

far_status far_acceptor_create(far_loop *loop, far_ports *ports, const far_caller_kind *kind,
                               void *context, far_acceptor **acceptor)
{
    far_acceptor *made = calloc(1, sizeof *made);
    if (!made)
        return FAR_FAIL_MEMORY("a listening socket");
    made->loop = loop;
    made->ports = ports;
    made->kind = kind;
    made->context = context;
    made->timer.run = run_timer;
    far_chain_init(&made->callers);
    add_doors(made);
    struct opening opening = {.acceptor = made};
    if (!ports->reserved)
        far_loop_call(loop, open_doors, &opening);
    FAR_TRY(far_error_raise(&opening.outcome));
    *acceptor = made;
    return FAR_OK;
}

void far_acceptor_destroy(far_acceptor *acceptor)
{
    for (size_t i = 0; i < acceptor->door_count; i++)
        far_loop_unwatch(acceptor->loop, &acceptor->doors[i].watch);
    FAR_CHAIN_EACH (node, &acceptor->callers)
        end_caller(FAR_CONTAINER(node, far_caller, node));
    far_loop_recall(acceptor->loop, &acceptor->timer);
    free(acceptor);
}
