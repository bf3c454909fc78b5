#include "tcp/raw.h"

#include "net/handshake.h"
#include "net/network.h"

#include <poll.h>

static far_status await(const far_channel *channel, bool sending)
{
    struct pollfd socket = {channel->descriptor, sending ? POLLOUT : POLLIN, 0};
    return poll(&socket, 1, 20000) == 1 ? FAR_OK : far_fail(FAR_ERR_TIMEOUT, "the agent is silent");
}

far_channel raw_connect(uint16_t port)
{
    far_address address = far_address_make((const uint8_t[]){127, 0, 0, 1}, 4, port);
    far_channel channel = {.descriptor = far_socket_connect(&address, NULL, NULL)};
    (void)await(&channel, true);          /* the next call meets any failure */
    far_socket_abort(channel.descriptor); /* so that thousands of them use up no ports */
    return channel;
}

far_status raw_prove(far_channel *channel, const far_identity *owner, bool bulk, uint64_t *ticket)
{
    far_handshake handshake = {
        .service = FAR_NET_SERVICE, .owner = owner, .hello = {77, 1, bulk, "raw"}};
    far_status status;
    while ((status = far_handshake_initiate(&handshake, channel)) == FAR_PENDING)
        FAR_TRY(await(channel, handshake.sending));
    if (ticket)
        *ticket = handshake.ticket;
    return status;
}

far_status raw_send(far_channel *channel, const void *bytes, size_t length)
{
    far_status status;
    for (size_t done = 0;
         (status = far_channel_send_all(channel, bytes, length, &done)) == FAR_PENDING;)
        FAR_TRY(await(channel, true));
    return status;
}

far_status raw_receive(far_channel *channel, void *bytes, size_t length)
{
    far_status status;
    for (size_t done = 0;
         (status = far_channel_receive_all(channel, bytes, length, &done)) == FAR_PENDING;)
        FAR_TRY(await(channel, false));
    return status;
}

ssize_t raw_drain(far_channel *channel)
{
    uint8_t ignored[16384];
    for (size_t total = 0, moved;; total += moved) {
        far_status status =
            far_channel_receive(channel, &(struct iovec){ignored, sizeof ignored}, 1, &moved);
        if (status == FAR_PENDING && await(channel, false) != FAR_OK)
            return -1;
        if (status > FAR_PENDING)
            return (ssize_t)total;
    }
}

void raw_write_move(far_writer *writer, far_net_kind kind, uint64_t key, uint64_t offset,
                    uint32_t length)
{
    far_net_write_header(writer, &(far_net_header){.kind = (uint8_t)kind,
                                                   .fields = 4 + 8 + FAR_NET_RANGE_BYTES,
                                                   .payload = kind == FAR_NET_WRITE ? length : 0});
    far_write_number(writer, 1, 2);
    far_write_number(writer, 1, 2);
    far_write_number(writer, key, 8);
    far_write_number(writer, offset, 8);
    far_write_number(writer, length, 4);
}
