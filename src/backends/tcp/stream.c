#include "backends/tcp/stream.h"

#include "base/clock.h"

#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>

static void ring_alarm(far_tcp_stream *stream)
{
    far_loop_defer(stream->tcp->loop, stream->alarm, 0);
}

static void kick(far_tcp_stream *stream)
{
    far_loop_defer(stream->conduit.loop, &stream->conduit.again, 0);
}

static bool is_connected(const far_tcp_stream *stream)
{
    return atomic_load(&stream->condition) == FAR_TCP_CONNECTED;
}

/* ---- Turns --------------------------------------------------------------------------------- */

static void empty_inbox(far_tcp_stream *stream)
{
    for (far_chunk *chunk = far_inbox_take(&stream->inbox), *next; chunk; chunk = next) {
        next = chunk->next;
        far_tcp_chunks_push(&stream->waiting, chunk);
    }
}

/* Unlocks for a thread that takes no turn. Work that arrived meanwhile is left to the loop. */
static void unlock(far_tcp_stream *stream)
{
    while (!far_unlock_unless_told(&stream->lock))
        kick(stream);
}

/* Resets the connection, which drops any unsent output. */
static void disconnect(far_tcp_stream *stream)
{
    far_socket_abort(stream->conduit.channel.descriptor);
    far_tcp_conduit_close(&stream->conduit);
    atomic_store(&stream->condition, FAR_TCP_BROKEN);
}

static far_status converse(far_tcp_stream *stream, bool receiving)
{
    far_tcp_conduit *conduit = &stream->conduit;
    far_tcp_turn_begin(conduit);
    far_status status = receiving ? far_tcp_receive_replies(stream) : FAR_OK;
    if (status > FAR_PENDING)
        return status;
    bool more = far_tcp_turn_is_over(conduit);
    bool awaits_gpu = conduit->polling && !conduit->drained;
    far_tcp_turn_extend(conduit);
    status = far_tcp_send_requests(stream);
    if (status > FAR_PENDING)
        return status;
    /* A turn that did not receive must not end the polling of one that did. */
    conduit->polling |= !receiving && conduit->polls > 0;
    if (more)
        kick(stream);
    uint32_t input = atomic_load(&stream->muted) ? EPOLLRDHUP : EPOLLIN;
    return far_tcp_turn_end(conduit, awaits_gpu ? 0 : input);
}

static void turn(far_tcp_stream *stream, bool receiving)
{
    empty_inbox(stream);
    far_status status = FAR_OK;
    if (atomic_load(&stream->sweeping) && atomic_exchange(&stream->sweeping, false))
        status = far_tcp_obey_orders(stream);
    bool connected = is_connected(stream) && !atomic_load(&stream->doomed);
    if (connected && status == FAR_OK)
        status = converse(stream, receiving);
    if (connected && status != FAR_OK) {
        (void)snprintf(stream->cause, sizeof stream->cause, "%s", far_last_error());
        disconnect(stream);
    }
    if (status != FAR_OK || (!connected && stream->waiting.first))
        ring_alarm(stream);
    atomic_store_explicit(&stream->heard, stream->conduit.received, memory_order_relaxed);
    atomic_store_explicit(&stream->awaited, (unsigned)(stream->asked - stream->answered),
                          memory_order_relaxed);
}

/* Called with the lock, which it releases. Returns whether any chunk has ended. Chunks that other
 * threads submit during a turn are sent together in the next turn. */
static bool turn_and_unlock(far_tcp_stream *stream, bool receiving)
{
    far_tcp_chunks finished;
    for (;; stream->finished = finished, receiving = false) {
        turn(stream, receiving);
        finished = stream->finished;
        stream->finished = (far_tcp_chunks){0};
        if (far_unlock_unless_told(&stream->lock))
            break;
    }
    bool any = finished.first;
    far_tcp_hand_back(&finished);
    return any;
}

static void take_turn(far_tcp_stream *stream)
{
    /* The agent's loop is waiting for the lock, and would have to win it from a busy loop. */
    if (atomic_load(&stream->doomed))
        return;
    far_lock(&stream->lock);
    (void)turn_and_unlock(stream, true);
}

static void on_ready(far_watch *watch, uint32_t events)
{
    (void)events;
    take_turn(FAR_CONTAINER(watch, far_tcp_stream, conduit.watch));
}

static void on_again(far_task *task)
{
    take_turn(FAR_CONTAINER(task, far_tcp_stream, conduit.again));
}

void far_tcp_stream_submit(far_tcp_stream *stream, far_chunk *chunk)
{
    far_tcp_chunk_take(chunk);
    atomic_fetch_add(&stream->load, far_tcp_load_of(chunk));
    bool first = far_inbox_put(&stream->inbox, chunk);
    if (stream->bulk && first)
        kick(stream);
    else if (!stream->bulk && far_lock_or_tell(&stream->lock))
        (void)turn_and_unlock(stream, false);
}

void far_tcp_stream_sweep(far_tcp_stream *stream)
{
    if (atomic_load(&stream->load) == 0)
        return;
    atomic_store(&stream->sweeping, true);
    kick(stream);
}

far_poll far_tcp_stream_poll(far_tcp_stream *stream, const _Atomic unsigned *attendants)
{
    if (atomic_load_explicit(&stream->awaited, memory_order_relaxed) == 0)
        return FAR_POLL_LATER;
    if (!far_try_lock(&stream->lock))
        return FAR_POLL_SOON;
    if (atomic_load(attendants) > 0 && !atomic_load(&stream->muted)) {
        /* The last poller lowers the count and then loads `muted`, so one of the two threads sees
         * the other's store. */
        atomic_store(&stream->muted, true);
        if (atomic_load(attendants) == 0)
            atomic_store(&stream->muted, false);
    }
    return turn_and_unlock(stream, true) ? FAR_POLL_WORKED : FAR_POLL_SOON;
}

void far_tcp_stream_unmute(far_tcp_stream *stream)
{
    if (!atomic_load(&stream->muted))
        return;
    far_lock(&stream->lock);
    atomic_store(&stream->muted, false);
    /* With no reply to come, the next request's turn can watch for input again, after it has sent.
     */
    if (stream->asked == stream->answered)
        unlock(stream);
    else
        (void)turn_and_unlock(stream, false);
}

/* ---- Connections --------------------------------------------------------------------------- */

void far_tcp_stream_init(far_tcp_stream *stream, far_tcp *tcp, far_task *alarm, bool bulk)
{
    stream->tcp = tcp;
    stream->alarm = alarm;
    stream->bulk = bulk;
    stream->inbox = FAR_INBOX_OF(far_chunk, next);
    far_mutex_init(&stream->lock);
    stream->conduit.channel.descriptor = -1;
    stream->conduit.loop = bulk ? far_tcp_bulk_loop(tcp) : tcp->loop;
    stream->conduit.spin = bulk ? tcp->spin : 0;
    stream->conduit.watch = (far_watch){on_ready, -1};
    stream->conduit.again.run = on_again;
}

static void destroy(void *argument)
{
    far_tcp_stream *stream = argument;
    /* Without a reset, the kernel goes on sending the unconfirmed messages in its buffer. */
    if (is_connected(stream) && !stream->unconfirmed)
        disconnect(stream);
    far_tcp_conduit_destroy(&stream->conduit);
    free(stream->work);
}

void far_tcp_stream_destroy(far_tcp_stream *stream)
{
    far_loop_call(stream->conduit.loop, destroy, stream);
}

static far_status make_workspace(far_tcp_stream *stream)
{
    if (stream->work)
        return FAR_OK;
    far_tcp_workspace *work = calloc(1, sizeof *work);
    if (!work)
        return FAR_FAIL_MEMORY("a connection");
    work->in.staging = work->out.staging = stream->tcp->staging;
    work->batch.segments = work->segments;
    work->batch.capacity = FAR_TCP_MAX_SEGMENTS;
    stream->work = work;
    return FAR_OK;
}

far_status far_tcp_stream_connect(far_tcp_stream *stream, far_channel channel, uint64_t ticket)
{
    far_tcp_idle_note_connection(stream->tcp);
    far_lock(&stream->lock);
    far_status status = make_workspace(stream);
    if (status == FAR_OK)
        status = far_tcp_conduit_prepare(&stream->conduit, stream->bulk);
    if (status == FAR_OK) {
        stream->conduit.channel = channel;
        stream->ticket = ticket;
        stream->cause[0] = '\0';
        atomic_store(&stream->condition, FAR_TCP_CONNECTED);
        kick(stream);
    } else {
        far_channel_close(&channel);
    }
    unlock(stream);
    return status;
}

far_tcp_remains far_tcp_stream_reset(far_tcp_stream *stream)
{
    far_tcp_remains remains = {0};
    atomic_store(&stream->doomed, true);
    far_lock(&stream->lock);
    /* From here on, a turn that a submit schedules is not skipped. */
    atomic_store(&stream->doomed, false);
    if (is_connected(stream))
        disconnect(stream);
    empty_inbox(stream);
    far_tcp_forget_requests(stream, &remains.doubtful);
    remains.ticket = stream->ticket;
    remains.clear = stream->finished;
    stream->ticket = 0;
    stream->finished = (far_tcp_chunks){0};
    stream->ping_wanted = stream->ping_asked = stream->fences_wanted = false;
    memset(stream->fences, 0, sizeof stream->fences);
    atomic_store(&stream->awaited, 0);
    atomic_store(&stream->condition, FAR_TCP_UNCONNECTED);
    unlock(stream);
    return remains;
}

/* ---- For the link -------------------------------------------------------------------------- */

void far_tcp_stream_ping(far_tcp_stream *stream)
{
    far_lock(&stream->lock);
    stream->ping_wanted = !stream->ping_asked;
    (void)turn_and_unlock(stream, false);
}

void far_tcp_stream_fence(far_tcp_stream *stream, uint64_t ticket)
{
    far_tcp_fence *place = NULL;
    bool known = false;
    far_lock(&stream->lock);
    for (size_t i = 0; i < FAR_TCP_MOST_FENCES; i++) {
        if (stream->fences[i].step == FAR_TCP_FENCE_FREE)
            place = &stream->fences[i];
        else
            known |= stream->fences[i].ticket == ticket;
    }
    if (known || !place) {
        unlock(stream);
        return;
    }
    *place = (far_tcp_fence){.step = FAR_TCP_FENCE_WANTED, .ticket = ticket};
    stream->fences_wanted = true;
    (void)turn_and_unlock(stream, false);
}

bool far_tcp_stream_take_fence(far_tcp_stream *stream, far_tcp_fence *answer)
{
    bool found = false;
    far_lock(&stream->lock);
    for (size_t i = 0; i < FAR_TCP_MOST_FENCES && !found; i++) {
        found = stream->fences[i].step == FAR_TCP_FENCE_ANSWERED;
        if (found) {
            *answer = stream->fences[i];
            stream->fences[i].step = FAR_TCP_FENCE_FREE;
        }
    }
    unlock(stream);
    return found;
}

far_tcp_pulse far_tcp_stream_pulse(far_tcp_stream *stream)
{
    far_tcp_pulse pulse = {.held_up = true};
    if (!far_try_lock(&stream->lock))
        return pulse;
    const far_tcp_conduit *conduit = &stream->conduit;
    int descriptor = conduit->channel.descriptor;
    int unconfirmed = 0;
    int unread = 0;
    struct tcp_info info = {0};
    if (descriptor >= 0) {
        /* A value that the kernel does not report stays 0; bytes received still show progress. */
        (void)ioctl(descriptor, SIOCOUTQ, &unconfirmed);
        (void)ioctl(descriptor, SIOCINQ, &unread);
        (void)getsockopt(descriptor, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
        bool unsent = stream->sending || stream->asked == stream->answered;
        pulse.held_up = unread > 0 || conduit->polls > 0 || (unsent && unconfirmed == 0);
    } else {
        pulse.held_up = false;
    }
    pulse.progress = conduit->received + conduit->sent - (uint64_t)unconfirmed;
    pulse.fruitless = stream->fruitless;
    pulse.retransmissions = info.tcpi_retransmits;
    pulse.round_trip = info.tcpi_rtt * FAR_MICROSECOND;
    unlock(stream);
    return pulse;
}
