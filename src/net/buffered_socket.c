#include "net/buffered_socket.h"

#include <farcopy/backend/clock.h>
#include <farcopy/backend/loop.h>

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

_Static_assert(EXPRESS_BUFFER >= FAR_NET_HEADER_BYTES + FAR_NET_MAX_FIELDS + READ_AHEAD,
               "a header and its fields fit a buffer");

far_status far_net_socket_prepare(far_net_socket *socket, bool bulk)
{
    socket->capacity = bulk ? BULK_BUFFER : EXPRESS_BUFFER;
    uint8_t *bytes = socket->in.bytes ? socket->in.bytes : malloc(2 * socket->capacity);
    if (!bytes)
        return FAR_FAIL_MEMORY("a connection's buffers");
    socket->in = (far_net_buffer){.bytes = bytes};
    socket->out = (far_net_buffer){.bytes = bytes + socket->capacity};
    socket->sent = 0;
    socket->received = 0;
    socket->received_when_drained = 0;
    return FAR_OK;
}

void far_net_socket_close(far_net_socket *socket)
{
    if (socket->channel.descriptor >= 0)
        far_loop_ignore(socket->loop, &socket->watch);
    far_channel_close(&socket->channel);
    socket->watch.descriptor = -1;
    socket->interest = 0;
}

void far_net_socket_destroy(far_net_socket *socket)
{
    far_loop_unwatch(socket->loop, &socket->watch);
    far_loop_cancel(socket->loop, &socket->again);
    far_channel_close(&socket->channel);
    free(socket->in.bytes);
}

void far_net_turn_extend(far_net_socket *socket)
{
    socket->turn_ends = socket->sent + socket->received + TURN_BYTES;
}

void far_net_turn_begin(far_net_socket *socket)
{
    far_net_turn_extend(socket);
    socket->drained = false;
    socket->send_blocked = false;
    socket->polling = false;
}

static far_status watch_events(far_net_socket *socket, uint32_t events)
{
    events |= EPOLLERR; /* epoll reports it anyway, and it makes a watched socket's mask nonzero */
    if (events == socket->interest)
        return FAR_OK;
    socket->interest = events;
    socket->watch.descriptor = socket->channel.descriptor;
    return far_loop_watch(socket->loop, &socket->watch, events);
}

/* A receiver that outruns its sender would be woken for each packet, which slows a fast stream by a
 * tenth or more. So the loop stays awake if, at the present pace, the next packet is due within
 * `spin`. */
static void linger_if_fast(far_net_socket *socket)
{
    uint64_t bytes = socket->received - socket->received_when_drained;
    if (!bytes || far_loop_current() != socket->loop)
        return;
    uint64_t now = far_now();
    if ((double)(now - socket->drained_at) / (double)bytes * PACKET_BYTES <= (double)socket->spin)
        far_loop_keep_polling(socket->loop, socket->spin);
    socket->drained_at = now;
    socket->received_when_drained = socket->received;
}

far_status far_net_turn_end(far_net_socket *socket, uint32_t input_events)
{
    if (socket->spin && socket->drained && input_events & EPOLLIN)
        linger_if_fast(socket);
    socket->polls = socket->polling ? socket->polls + 1 : 0;
    if (far_net_turn_is_over(socket))
        far_loop_defer(socket->loop, &socket->again, 0);
    else if (socket->polling)
        far_loop_defer(socket->loop, &socket->again,
                       socket->polls < EAGER_POLLS ? 0 : 200 * FAR_MICROSECOND);
    bool wants_room = socket->send_blocked || far_channel_has_backlog(&socket->channel);
    return watch_events(socket, input_events | (wants_room ? EPOLLOUT : 0));
}

static size_t bytes_in(const struct iovec *pieces, size_t count)
{
    size_t bytes = 0;
    for (size_t i = 0; i < count; i++)
        bytes += pieces[i].iov_len;
    return bytes;
}

/* Except under TLS, a short read or write shows that a further system call would block. */
static far_status socket_receive(far_net_socket *socket, struct iovec *pieces, size_t count,
                                 size_t *moved)
{
    *moved = 0;
    if (socket->drained)
        return FAR_PENDING;
    far_status status = far_channel_receive(&socket->channel, pieces, count, moved);
    socket->received += *moved;
    socket->drained = status == FAR_PENDING || (status == FAR_OK && !socket->channel.tls &&
                                                *moved < bytes_in(pieces, count));
    return status;
}

static far_status socket_send(far_net_socket *socket, struct iovec *pieces, size_t count,
                              size_t *moved)
{
    *moved = 0;
    if (socket->send_blocked)
        return FAR_PENDING;
    far_status status = far_channel_send(&socket->channel, pieces, count, moved);
    socket->sent += *moved;
    socket->send_blocked = status == FAR_PENDING || (status == FAR_OK && !socket->channel.tls &&
                                                     *moved < bytes_in(pieces, count));
    return status;
}

static void compact(far_net_buffer *buffer)
{
    memmove(buffer->bytes, buffer->bytes + buffer->start, far_net_buffered(buffer));
    buffer->end -= buffer->start;
    buffer->start = 0;
}

static far_status read_more(far_net_socket *socket, size_t most)
{
    far_net_buffer *in = &socket->in;
    compact(in);
    size_t moved;
    struct iovec room = {in->bytes + in->end, far_min(most, socket->capacity - in->end)};
    FAR_TRY(socket_receive(socket, &room, 1, &moved));
    in->end += moved;
    return FAR_OK;
}

far_status far_net_socket_peek(far_net_socket *socket, size_t length, const uint8_t **bytes)
{
    while (far_net_buffered(&socket->in) < length)
        FAR_TRY(read_more(socket, length - far_net_buffered(&socket->in) + READ_AHEAD));
    *bytes = socket->in.bytes + socket->in.start;
    return FAR_OK;
}

far_status far_net_socket_refill(far_net_socket *socket)
{
    return read_more(socket, socket->capacity);
}

far_status far_net_socket_receive(far_net_socket *socket, struct iovec *pieces, size_t count,
                                  size_t *moved)
{
    if (count >= IOV_MAX)
        return socket_receive(socket, pieces, IOV_MAX, moved);
    size_t wanted = bytes_in(pieces, count);
    pieces[count] = (struct iovec){socket->in.bytes, READ_AHEAD};
    FAR_TRY(socket_receive(socket, pieces, count + 1, moved));
    socket->in.start = 0;
    socket->in.end = *moved > wanted ? *moved - wanted : 0;
    *moved -= socket->in.end;
    return FAR_OK;
}

far_status far_net_socket_flush(far_net_socket *socket)
{
    far_net_buffer *out = &socket->out;
    while (far_net_buffered(out) > 0) {
        size_t moved;
        struct iovec rest = {out->bytes + out->start, far_net_buffered(out)};
        FAR_TRY(socket_send(socket, &rest, 1, &moved));
        out->start += moved;
    }
    compact(out);
    return far_channel_flush(&socket->channel);
}

far_status far_net_socket_reserve(far_net_socket *socket, size_t length, far_writer *writer)
{
    if (socket->capacity - socket->out.end < length)
        FAR_TRY(far_net_socket_flush(socket));
    *writer = (far_writer){socket->out.bytes, socket->capacity, socket->out.end, false};
    return FAR_OK;
}

far_status far_net_socket_send(far_net_socket *socket, struct iovec *pieces, size_t count,
                               size_t *moved)
{
    far_net_buffer *out = &socket->out;
    size_t before = far_net_buffered(out);
    if (before > 0) {
        *--pieces = (struct iovec){out->bytes + out->start, before};
        count++;
    }
    FAR_TRY(socket_send(socket, pieces, far_min(count, IOV_MAX), moved));
    size_t of_buffer = far_min(*moved, before);
    out->start += of_buffer;
    *moved -= of_buffer;
    if (of_buffer == before)
        compact(out);
    return FAR_OK;
}

bool far_net_socket_retract(far_net_socket *socket, uint64_t mark)
{
    if (socket->sent > mark)
        return false;
    socket->out.end = socket->out.start + (mark - socket->sent);
    return true;
}
