#include "backends/tcp/conduit.h"

#include "base/clock.h"
#include "base/loop.h"

#include <limits.h>
#include <stdlib.h>

enum {
    EXPRESS_BUFFER = 32 * 1024,
    BULK_BUFFER = 128 * 1024,
    TURN_BYTES = 1024 * 1024,
    /* This much input is read beyond what is known to be needed. Reading ahead saves a system call
     * for each header and small payload, but the part of a large payload that comes along is copied
     * twice. */
    READ_AHEAD = 4096 + 256,
    EAGER_POLLS = 64,
    /* The kernel hands a socket at most this much at a time. */
    PACKET_BYTES = 64 * 1024,
};

_Static_assert(EXPRESS_BUFFER >= FAR_TCP_HEADER_BYTES + FAR_TCP_MAX_FIELDS + READ_AHEAD,
               "a header and its fields fit a buffer");

far_status far_tcp_conduit_prepare(far_tcp_conduit *conduit, bool bulk)
{
    conduit->capacity = bulk ? BULK_BUFFER : EXPRESS_BUFFER;
    uint8_t *bytes = conduit->in.bytes ? conduit->in.bytes : malloc(2 * conduit->capacity);
    if (!bytes)
        return FAR_FAIL_MEMORY("a connection's buffers");
    conduit->in = (far_tcp_buffer){.bytes = bytes};
    conduit->out = (far_tcp_buffer){.bytes = bytes + conduit->capacity};
    conduit->sent = 0;
    conduit->received = 0;
    conduit->received_when_dry = 0;
    return FAR_OK;
}

void far_tcp_conduit_close(far_tcp_conduit *conduit)
{
    if (conduit->channel.descriptor >= 0)
        far_loop_ignore(conduit->loop, &conduit->watch);
    far_channel_close(&conduit->channel);
    conduit->watch.descriptor = -1;
    conduit->interest = 0;
}

void far_tcp_conduit_destroy(far_tcp_conduit *conduit)
{
    far_loop_unwatch(conduit->loop, &conduit->watch);
    far_loop_recall(conduit->loop, &conduit->again);
    far_channel_close(&conduit->channel);
    free(conduit->in.bytes);
}

void far_tcp_turn_extend(far_tcp_conduit *conduit)
{
    conduit->turn_ends = conduit->sent + conduit->received + TURN_BYTES;
}

void far_tcp_turn_begin(far_tcp_conduit *conduit)
{
    far_tcp_turn_extend(conduit);
    conduit->drained = false;
    conduit->clogged = false;
    conduit->polling = false;
}

static far_status listen_for(far_tcp_conduit *conduit, uint32_t events)
{
    events |= EPOLLERR; /* epoll reports it anyway, and it makes a watched socket's mask nonzero */
    if (events == conduit->interest)
        return FAR_OK;
    conduit->interest = events;
    conduit->watch.descriptor = conduit->channel.descriptor;
    return far_loop_watch(conduit->loop, &conduit->watch, events);
}

/* A receiver that outruns its sender would be woken for each packet, which slows a fast stream by a
 * tenth or more. So the loop stays awake if, at the present pace, the next packet is due within
 * `spin`. */
static void linger_if_fast(far_tcp_conduit *conduit)
{
    uint64_t bytes = conduit->received - conduit->received_when_dry;
    if (!bytes || far_loop_current() != conduit->loop)
        return;
    uint64_t now = far_now();
    if ((double)(now - conduit->dry_at) / (double)bytes * PACKET_BYTES <= (double)conduit->spin)
        far_loop_linger(conduit->loop, conduit->spin);
    conduit->dry_at = now;
    conduit->received_when_dry = conduit->received;
}

far_status far_tcp_turn_end(far_tcp_conduit *conduit, uint32_t input_events)
{
    if (conduit->spin && conduit->drained && input_events & EPOLLIN)
        linger_if_fast(conduit);
    conduit->polls = conduit->polling ? conduit->polls + 1 : 0;
    if (far_tcp_turn_is_over(conduit))
        far_loop_defer(conduit->loop, &conduit->again, 0);
    else if (conduit->polling)
        far_loop_defer(conduit->loop, &conduit->again,
                       conduit->polls < EAGER_POLLS ? 0 : 200 * FAR_MICROSECOND);
    bool wants_room = conduit->clogged || far_channel_backlog(&conduit->channel);
    return listen_for(conduit, input_events | (wants_room ? EPOLLOUT : 0));
}

static size_t bytes_in(const struct iovec *pieces, size_t count)
{
    size_t bytes = 0;
    for (size_t i = 0; i < count; i++)
        bytes += pieces[i].iov_len;
    return bytes;
}

/* Except under TLS, a short read or write shows that a further system call would block. */
static far_status take(far_tcp_conduit *conduit, struct iovec *pieces, size_t count, size_t *moved)
{
    *moved = 0;
    if (conduit->drained)
        return FAR_PENDING;
    far_status status = far_channel_receive(&conduit->channel, pieces, count, moved);
    conduit->received += *moved;
    conduit->drained = status == FAR_PENDING || (status == FAR_OK && !conduit->channel.tls &&
                                                 *moved < bytes_in(pieces, count));
    return status;
}

static far_status give(far_tcp_conduit *conduit, struct iovec *pieces, size_t count, size_t *moved)
{
    *moved = 0;
    if (conduit->clogged)
        return FAR_PENDING;
    far_status status = far_channel_send(&conduit->channel, pieces, count, moved);
    conduit->sent += *moved;
    conduit->clogged = status == FAR_PENDING || (status == FAR_OK && !conduit->channel.tls &&
                                                 *moved < bytes_in(pieces, count));
    return status;
}

static void compact(far_tcp_buffer *buffer)
{
    memmove(buffer->bytes, buffer->bytes + buffer->start, far_tcp_buffered(buffer));
    buffer->end -= buffer->start;
    buffer->start = 0;
}

static far_status read_more(far_tcp_conduit *conduit, size_t most)
{
    far_tcp_buffer *in = &conduit->in;
    compact(in);
    size_t moved;
    struct iovec room = {in->bytes + in->end, far_min(most, conduit->capacity - in->end)};
    FAR_TRY(take(conduit, &room, 1, &moved));
    in->end += moved;
    return FAR_OK;
}

far_status far_tcp_conduit_peek(far_tcp_conduit *conduit, size_t length, const uint8_t **bytes)
{
    while (far_tcp_buffered(&conduit->in) < length)
        FAR_TRY(read_more(conduit, length - far_tcp_buffered(&conduit->in) + READ_AHEAD));
    *bytes = conduit->in.bytes + conduit->in.start;
    return FAR_OK;
}

far_status far_tcp_conduit_refill(far_tcp_conduit *conduit)
{
    return read_more(conduit, conduit->capacity);
}

far_status far_tcp_conduit_receive(far_tcp_conduit *conduit, struct iovec *pieces, size_t count,
                                   size_t *moved)
{
    if (count >= IOV_MAX)
        return take(conduit, pieces, IOV_MAX, moved);
    size_t wanted = bytes_in(pieces, count);
    pieces[count] = (struct iovec){conduit->in.bytes, READ_AHEAD};
    FAR_TRY(take(conduit, pieces, count + 1, moved));
    conduit->in.start = 0;
    conduit->in.end = *moved > wanted ? *moved - wanted : 0;
    *moved -= conduit->in.end;
    return FAR_OK;
}

far_status far_tcp_conduit_flush(far_tcp_conduit *conduit)
{
    far_tcp_buffer *out = &conduit->out;
    while (far_tcp_buffered(out) > 0) {
        size_t moved;
        struct iovec rest = {out->bytes + out->start, far_tcp_buffered(out)};
        FAR_TRY(give(conduit, &rest, 1, &moved));
        out->start += moved;
    }
    compact(out);
    return far_channel_flush(&conduit->channel);
}

far_status far_tcp_conduit_reserve(far_tcp_conduit *conduit, size_t length, far_writer *writer)
{
    if (conduit->capacity - conduit->out.end < length)
        FAR_TRY(far_tcp_conduit_flush(conduit));
    *writer = (far_writer){conduit->out.bytes, conduit->capacity, conduit->out.end, false};
    return FAR_OK;
}

far_status far_tcp_conduit_send(far_tcp_conduit *conduit, struct iovec *pieces, size_t count,
                                size_t *moved)
{
    far_tcp_buffer *out = &conduit->out;
    size_t before = far_tcp_buffered(out);
    if (before > 0) {
        *--pieces = (struct iovec){out->bytes + out->start, before};
        count++;
    }
    FAR_TRY(give(conduit, pieces, far_min(count, IOV_MAX), moved));
    size_t of_buffer = far_min(*moved, before);
    out->start += of_buffer;
    *moved -= of_buffer;
    if (of_buffer == before)
        compact(out);
    return FAR_OK;
}

bool far_tcp_conduit_retract(far_tcp_conduit *conduit, uint64_t mark)
{
    if (conduit->sent > mark)
        return false;
    conduit->out.end = conduit->out.start + (mark - conduit->sent);
    return true;
}
