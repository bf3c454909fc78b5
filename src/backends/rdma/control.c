#include "backends/rdma/control.h"

#include <farcopy/backend/array.h>
#include <farcopy/backend/loop.h>

#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/socket.h>

enum { HEADER_BYTES = 64, READ_BYTES = 16384, MAX_BACKLOG = 1 << 20 };

static size_t buffered(const far_rdma_buffer *buffer)
{
    return buffer->end - buffer->start;
}

static far_status make_room(far_rdma_buffer *buffer, size_t length)
{
    if (buffer->start && buffer->start >= buffered(buffer)) {
        memmove(buffer->bytes, buffer->bytes + buffer->start, buffered(buffer));
        buffer->end -= buffer->start;
        buffer->start = 0;
    }
    return FAR_RESERVE(buffer->bytes, buffer->capacity, buffer->end + length);
}

static void shut_down(far_rdma_control *control)
{
    control->out.start = control->out.end;
    (void)shutdown(control->channel.descriptor, SHUT_RDWR); /* it may have ended already */
}

void far_rdma_control_open(far_rdma_control *control, far_loop *loop, far_channel channel)
{
    control->channel = channel;
    control->loop = loop;
    control->watch.descriptor = channel.descriptor;
    control->interest = 0;
    far_rdma_control_flush(control);
}

void far_rdma_control_close(far_rdma_control *control)
{
    if (!control->loop)
        return;
    far_loop_unwatch(control->loop, &control->watch);
    far_channel_close(&control->channel);
    free(control->in.bytes);
    free(control->out.bytes);
    control->in = control->out = (far_rdma_buffer){0};
    control->loop = NULL;
}

void far_rdma_control_put(far_rdma_control *control, const void *bytes, size_t length)
{
    if (!control->loop || !length)
        return;
    if (make_room(&control->out, length) != FAR_OK) {
        shut_down(control);
        return;
    }
    memcpy(control->out.bytes + control->out.end, bytes, length);
    control->out.end += length;
}

void far_rdma_control_send(far_rdma_control *control, const far_rdma_message *message)
{
    uint8_t header[HEADER_BYTES];
    far_writer writer = {.buffer = header, .capacity = sizeof header};
    far_write_number(&writer, message->kind, 1);
    far_write_number(&writer, message->status, 3);
    far_write_number(&writer, message->tail_length, 4);
    far_write_number(&writer, message->id, 8);
    for (size_t i = 0; i < FAR_COUNT(message->words); i++)
        far_write_number(&writer, message->words[i], 8);
    far_rdma_control_put(control, header, sizeof header);
    far_rdma_control_put(control, message->tail, message->tail_length);
}

static bool is_backlogged(const far_rdma_control *control)
{
    return control->throttled && buffered(&control->out) > MAX_BACKLOG;
}

void far_rdma_control_flush(far_rdma_control *control)
{
    if (!control->loop)
        return;
    far_rdma_buffer *out = &control->out;
    far_status status = FAR_OK;
    if (buffered(out))
        status = far_channel_send_all(&control->channel, out->bytes, out->end, &out->start);
    if (status == FAR_OK && far_channel_has_backlog(&control->channel))
        status = far_channel_flush(&control->channel);
    if (status > FAR_PENDING)
        shut_down(control);
    uint32_t interest = (is_backlogged(control) || control->paused ? 0 : EPOLLIN) |
                        (status == FAR_PENDING ? EPOLLOUT : 0);
    if (interest != control->interest &&
        far_loop_watch(control->loop, &control->watch, interest) != FAR_OK)
        shut_down(control);
    control->interest = interest;
}

static far_status fill(far_rdma_control *control, size_t length)
{
    far_rdma_buffer *in = &control->in;
    while (buffered(in) < length) {
        /* Under TLS, epoll would not report input that is left unread in OpenSSL's buffers. */
        if (is_backlogged(control) && !control->channel.tls)
            return FAR_PENDING;
        FAR_TRY(make_room(in, far_max(length - buffered(in), READ_BYTES)));
        struct iovec room = {in->bytes + in->end, in->capacity - in->end};
        size_t moved;
        FAR_TRY(far_channel_receive(&control->channel, &room, 1, &moved));
        in->end += moved;
    }
    return FAR_OK;
}

far_status far_rdma_control_receive(far_rdma_control *control, far_rdma_message *message)
{
    FAR_TRY(fill(control, HEADER_BYTES));
    far_reader reader = {.at = control->in.bytes + control->in.start, .left = HEADER_BYTES};
    message->kind = (uint8_t)far_read_number(&reader, 1);
    uint64_t status = far_read_number(&reader, 3);
    message->status = (far_status)status;
    message->tail_length = far_read_number(&reader, 4);
    message->id = far_read_number(&reader, 8);
    for (size_t i = 0; i < FAR_COUNT(message->words); i++)
        message->words[i] = far_read_number(&reader, 8);
    if (message->tail_length > FAR_MAX_NOTIFICATION || status == FAR_PENDING ||
        status > FAR_ERR_FORKED)
        return FAR_FAIL(FAR_ERR_PROTOCOL, "a control message has a bad length or status");
    FAR_TRY(fill(control, HEADER_BYTES + message->tail_length));
    message->tail = control->in.bytes + control->in.start + HEADER_BYTES;
    control->in.start += HEADER_BYTES + message->tail_length;
    return FAR_OK;
}

far_status far_rdma_answer_status(const far_rdma_message *answer)
{
    if (answer->status == FAR_OK)
        return FAR_OK;
    return far_fail(answer->status, "%.*s", (int)far_min(answer->tail_length, FAR_MESSAGE_BYTES),
                    (const char *)answer->tail);
}
