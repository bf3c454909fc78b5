#include "net/link/stream.h"

#include <farcopy/backend/clock.h>

#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>

static void kick(far_net_stream *stream)
{
    far_loop_defer(stream->socket.loop, &stream->socket.again, 0);
}

static bool is_connected(const far_net_stream *stream)
{
    return atomic_load(&stream->state) == FAR_NET_CONNECTED;
}

/* ---- Turns --------------------------------------------------------------------------------- */

static void empty_inbox(far_net_stream *stream)
{
    for (far_chunk *chunk = far_inbox_take(&stream->inbox), *next; chunk; chunk = next) {
        next = chunk->next;
        far_chunk_push(&stream->waiting, chunk);
    }
}

/* Unlocks for a thread that takes no turn. Work that arrived meanwhile is left to the loop. */
static void unlock(far_net_stream *stream)
{
    while (!far_unlock_unless_pending(&stream->lock))
        kick(stream);
}

/* Resets the connection, which drops any unsent output. Unconfirmed messages do no harm if they
 * arrive late, so the kernel is left to go on sending those. */
static void disconnect(far_net_stream *stream)
{
    far_socket_abort(stream->socket.channel.descriptor);
    far_net_socket_close(&stream->socket);
    if (!stream->bulk && !stream->unconfirmed)
        far_socket_abort(stream->one_way.channel.descriptor);
    far_net_socket_close(&stream->one_way);
    atomic_store(&stream->state, FAR_NET_BROKEN);
}

/* The one-way connection is watched for input only to notice its end. */
static far_status take_one_way_turn(far_net_stream *stream)
{
    const uint8_t *input;
    far_net_turn_begin(&stream->one_way);
    far_status status =
        stream->one_way_ready ? far_net_socket_peek(&stream->one_way, 1, &input) : FAR_PENDING;
    stream->one_way_ready = false;
    if (status == FAR_OK)
        return FAR_FAIL(FAR_ERR_PROTOCOL, "the owner has written to a one-way connection");
    if (status == FAR_PENDING)
        status = far_net_send_pieces(stream);
    return status > FAR_PENDING ? status : far_net_turn_end(&stream->one_way, EPOLLIN);
}

static far_status receive_and_send(far_net_stream *stream, bool receiving)
{
    far_net_socket *socket = &stream->socket;
    far_net_turn_begin(socket);
    far_status status = receiving ? far_net_receive_replies(stream) : FAR_OK;
    if (status > FAR_PENDING)
        return status;
    bool more = far_net_turn_is_over(socket);
    bool awaits_gpu = socket->polling && !socket->drained;
    far_net_turn_extend(socket);
    if (!stream->bulk)
        FAR_TRY(take_one_way_turn(stream));
    status = far_net_send_requests(stream);
    if (status > FAR_PENDING)
        return status;
    /* A turn that did not receive must not end the polling of one that did. */
    socket->polling |= !receiving && socket->polls > 0;
    if (more)
        kick(stream);
    uint32_t input = atomic_load(&stream->muted) ? EPOLLRDHUP : EPOLLIN;
    return far_net_turn_end(socket, awaits_gpu ? 0 : input);
}

static void turn(far_net_stream *stream, bool receiving)
{
    empty_inbox(stream);
    far_status status = FAR_OK;
    if (atomic_load(&stream->cancel_requested) && atomic_exchange(&stream->cancel_requested, false))
        status = far_net_apply_stop_orders(stream);
    bool connected = is_connected(stream) && !atomic_load(&stream->reset_requested);
    if (connected && status == FAR_OK)
        status = receive_and_send(stream, receiving);
    if (connected && status != FAR_OK) {
        (void)snprintf(stream->cause, sizeof stream->cause, "%s", far_last_error());
        disconnect(stream);
    }
    if (status != FAR_OK || (!connected && (stream->waiting.first || stream->pieces.first)))
        far_loop_defer(stream->network->loop, stream->link_task, 0);
    atomic_store_explicit(&stream->heard, stream->socket.received, memory_order_relaxed);
    atomic_store_explicit(&stream->awaited, (unsigned)(stream->requested - stream->answered),
                          memory_order_relaxed);
}

/* Called with the lock, which it releases. Returns whether any chunk has ended. Chunks that other
 * threads submit during a turn are sent together in the next turn. */
static bool turn_and_unlock(far_net_stream *stream, bool receiving)
{
    far_chunk_queue finished;
    for (;; stream->finished = finished, receiving = false) {
        turn(stream, receiving);
        finished = stream->finished;
        stream->finished = (far_chunk_queue){0};
        if (far_unlock_unless_pending(&stream->lock))
            break;
    }
    bool any = finished.first;
    far_chunks_hand_back(&finished);
    return any;
}

static void take_turn(far_net_stream *stream)
{
    /* The agent's loop is waiting for the lock, and would have to win it from a busy loop. */
    if (atomic_load(&stream->reset_requested))
        return;
    far_lock(&stream->lock);
    (void)turn_and_unlock(stream, true);
}

static void on_ready(far_watch *watch, uint32_t events)
{
    (void)events;
    take_turn(FAR_CONTAINER(watch, far_net_stream, socket.watch));
}

static void on_again(far_task *task)
{
    take_turn(FAR_CONTAINER(task, far_net_stream, socket.again));
}

static void on_one_way_again(far_task *task)
{
    far_net_stream *stream = FAR_CONTAINER(task, far_net_stream, one_way.again);
    far_lock(&stream->lock);
    stream->one_way_ready = true;
    (void)turn_and_unlock(stream, true);
}

static void on_one_way_ready(far_watch *watch, uint32_t events)
{
    (void)events;
    on_one_way_again(&FAR_CONTAINER(watch, far_net_socket, watch)->again);
}

void far_net_stream_submit(far_net_stream *stream, far_chunk *chunk)
{
    chunk->scratch[FAR_NET_HOLDS].number = 1;
    chunk->scratch[FAR_NET_REQUEST].number = 0;
    atomic_fetch_add(&stream->load, far_net_load_of(chunk));
    /* Its process may end next, so this message is not left to the thread that has the lock. */
    if (chunk->flags & FAR_CHUNK_UNCONFIRMED) {
        far_lock(&stream->lock);
        far_chunk_push(&stream->pieces, chunk);
        (void)turn_and_unlock(stream, false);
        return;
    }
    bool first = far_inbox_put(&stream->inbox, chunk);
    if (stream->bulk && first)
        kick(stream);
    else if (!stream->bulk && far_lock_or_mark_pending(&stream->lock))
        (void)turn_and_unlock(stream, false);
}

void far_net_stream_cancel_pending(far_net_stream *stream)
{
    if (atomic_load(&stream->load) == 0)
        return;
    atomic_store(&stream->cancel_requested, true);
    kick(stream);
}

far_poll far_net_stream_poll(far_net_stream *stream, const _Atomic unsigned *pollers)
{
    if (atomic_load_explicit(&stream->awaited, memory_order_relaxed) == 0)
        return FAR_POLL_LATER;
    if (!far_try_lock(&stream->lock))
        return FAR_POLL_SOON;
    if (atomic_load(pollers) > 0 && !atomic_load(&stream->muted)) {
        /* The last poller lowers the count and then loads `muted`, so one of the two threads sees
         * the other's store. */
        atomic_store(&stream->muted, true);
        if (atomic_load(pollers) == 0)
            atomic_store(&stream->muted, false);
    }
    return turn_and_unlock(stream, true) ? FAR_POLL_WORKED : FAR_POLL_SOON;
}

void far_net_stream_unmute(far_net_stream *stream)
{
    if (!atomic_load(&stream->muted))
        return;
    far_lock(&stream->lock);
    atomic_store(&stream->muted, false);
    /* With no reply to come, the next request's turn can watch for input again, after it has sent.
     */
    if (stream->requested == stream->answered)
        unlock(stream);
    else
        (void)turn_and_unlock(stream, false);
}

/* ---- Connections --------------------------------------------------------------------------- */

void far_net_stream_init(far_net_stream *stream, far_network *network, far_task *link_task,
                         bool bulk)
{
    stream->network = network;
    stream->link_task = link_task;
    stream->bulk = bulk;
    stream->inbox = FAR_INBOX_OF(far_chunk, next);
    stream->socket.channel.descriptor = -1;
    stream->socket.loop = bulk ? far_net_bulk_loop(network) : network->loop;
    stream->socket.spin = bulk ? network->spin : 0;
    stream->socket.watch = (far_watch){on_ready, -1};
    stream->socket.again.run = on_again;
    stream->one_way = (far_net_socket){.channel.descriptor = -1,
                                       .loop = stream->socket.loop,
                                       .watch = {on_one_way_ready, -1},
                                       .again.run = on_one_way_again};
}

static void destroy(void *argument)
{
    far_net_stream *stream = argument;
    if (is_connected(stream))
        disconnect(stream);
    far_net_socket_destroy(&stream->socket);
    far_net_socket_destroy(&stream->one_way);
    free(stream->work);
}

void far_net_stream_destroy(far_net_stream *stream)
{
    far_loop_call(stream->socket.loop, destroy, stream);
}

static far_status make_workspace(far_net_stream *stream)
{
    if (stream->work)
        return FAR_OK;
    far_net_workspace *work = calloc(1, sizeof *work);
    if (!work)
        return FAR_FAIL_MEMORY("a connection");
    work->in.staging = work->out.staging = stream->network->staging;
    work->batch.segments = work->segments;
    work->batch.capacity = FAR_NET_MAX_SEGMENTS;
    stream->work = work;
    return FAR_OK;
}

static uint64_t take_leg(far_net_stream *stream, far_net_socket *socket, far_dial_leg *leg)
{
    far_net_idle_note_connection(stream->network);
    socket->channel = leg->channel;
    leg->channel = (far_channel){.descriptor = -1};
    return leg->handshake.ticket;
}

far_status far_net_stream_connect(far_net_stream *stream, far_dial_leg *legs)
{
    far_lock(&stream->lock);
    far_status status = make_workspace(stream);
    if (status == FAR_OK)
        status = far_net_socket_prepare(&stream->socket, stream->bulk);
    if (status == FAR_OK && !stream->bulk)
        status = far_net_socket_prepare(&stream->one_way, false);
    if (status == FAR_OK) {
        stream->ticket = take_leg(stream, &stream->socket, &legs[0]);
        if (!stream->bulk)
            stream->one_way_ticket = take_leg(stream, &stream->one_way, &legs[1]);
        stream->unconfirmed = stream->barrier = 0;
        stream->cause[0] = '\0';
        atomic_store(&stream->state, FAR_NET_CONNECTED);
        kick(stream);
    }
    unlock(stream);
    return status;
}

far_net_reset_result far_net_stream_reset(far_net_stream *stream)
{
    far_net_reset_result leftover = {0};
    atomic_store(&stream->reset_requested, true);
    far_lock(&stream->lock);
    /* From here on, a turn that a submit schedules is not skipped. */
    atomic_store(&stream->reset_requested, false);
    if (is_connected(stream))
        disconnect(stream);
    empty_inbox(stream);
    far_net_drop_requests(stream, &leftover.in_doubt);
    leftover.ticket = stream->ticket;
    leftover.finished = stream->finished;
    stream->ticket = 0;
    stream->finished = (far_chunk_queue){0};
    stream->ping_wanted = stream->ping_sent = false;
    stream->unsent = NULL;
    atomic_store(&stream->awaited, 0);
    atomic_store(&stream->state, FAR_NET_UNCONNECTED);
    unlock(stream);
    return leftover;
}

/* ---- For the link -------------------------------------------------------------------------- */

void far_net_stream_ping(far_net_stream *stream)
{
    far_lock(&stream->lock);
    stream->ping_wanted = !stream->ping_sent;
    (void)turn_and_unlock(stream, false);
}

void far_net_stream_send_command(far_net_stream *stream, far_net_command *command)
{
    far_lock(&stream->lock);
    command->next = NULL;
    *(stream->unsent ? &stream->last_unsent->next : &stream->unsent) = command;
    stream->last_unsent = command;
    (void)turn_and_unlock(stream, false);
}

/* Returns how many bytes the peer's kernel has yet to acknowledge. A value that the kernel does not
 * report stays 0; bytes received still show progress. */
static int add_health(far_net_health *health, const far_net_socket *socket)
{
    int descriptor = socket->channel.descriptor;
    int unacknowledged = 0;
    struct tcp_info info = {0};
    if (descriptor >= 0) {
        (void)ioctl(descriptor, SIOCOUTQ, &unacknowledged);
        (void)getsockopt(descriptor, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    }
    health->progress += socket->received + socket->sent - (uint64_t)unacknowledged;
    health->retransmissions = (unsigned)far_max(health->retransmissions, info.tcpi_retransmits);
    health->round_trip = far_max(health->round_trip, info.tcpi_rtt * FAR_MICROSECOND);
    return unacknowledged;
}

far_net_health far_net_stream_health(far_net_stream *stream)
{
    if (!far_try_lock(&stream->lock))
        return (far_net_health){.locally_stalled = true};
    const far_net_socket *socket = &stream->socket;
    far_net_health health = {.early_breaks = stream->early_breaks};
    bool acknowledged = add_health(&health, socket) + add_health(&health, &stream->one_way) == 0;
    if (socket->channel.descriptor >= 0) {
        int unread = 0;
        (void)ioctl(socket->channel.descriptor, SIOCINQ, &unread);
        bool unsent = stream->sending || stream->requested == stream->answered;
        health.locally_stalled = unread > 0 || socket->polls > 0 || (unsent && acknowledged);
    }
    unlock(stream);
    return health;
}
