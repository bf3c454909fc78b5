/* Every parser of bytes from a socket, each on the same input. */
#include <farcopy/backend/network.h>
#include <farcopy/network.h>

#include "fuzz/fuzz.h"
#include "net/exchange/exchange.h"
#include "net/handshake.h"
#include "net/network.h"
#include "tcp/raw.h"

#include <sys/socket.h>
#include <unistd.h>

static const uint8_t secret[FAR_SECRET_BYTES] = "no input can know this";
static const far_identity owner = {"owner", 7, secret};

/* Runs one side of a handshake against the input, and keeps the start of what that side said. */
static far_status shake(bool calling, const uint8_t *bytes, size_t length, uint8_t *said,
                        size_t room)
{
    int ends[2];
    require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
    require(write(ends[1], bytes, far_min(length, 4096)) >= 0);
    far_channel channel = {.descriptor = ends[0]};
    far_handshake handshake = {.service = FAR_NET_SERVICE, .owner = &owner};
    far_status status =
        (calling ? far_handshake_initiate : far_handshake_respond)(&handshake, &channel);
    require(!room || read(ends[1], said, room) == (ssize_t)room);
    far_channel_close(&channel);
    close(ends[1]);
    return status;
}

void fuzz_prepare(void)
{
    uint8_t bytes[FAR_CHOICE_BYTES + FAR_HELLO_BYTES] = {0};
    for (far_net_kind kind = FAR_NET_READ; kind <= FAR_NET_WRITE; kind++) {
        far_writer writer = {.buffer = bytes, .capacity = sizeof bytes};
        raw_write_move(&writer, kind, 1, 0, 100);
        fuzz_seed(bytes, writer.used);
    }
    far_exchange_write(bytes, (far_exchange_head){FAR_EXCHANGE_SEND, 100});
    fuzz_seed(bytes, FAR_EXCHANGE_HEAD_BYTES);
    require(shake(false, bytes, 0, bytes, FAR_GREETING_BYTES) == FAR_PENDING);
    fuzz_seed(bytes, FAR_GREETING_BYTES);
    require(shake(true, bytes, FAR_GREETING_BYTES, bytes, sizeof bytes) == FAR_PENDING);
    fuzz_seed(bytes, sizeof bytes);
}

static void parse_request(const uint8_t *bytes, size_t length)
{
    far_net_header header;
    far_net_ranges ranges;
    if (far_net_parse_request(bytes, &header) != FAR_OK)
        return;
    require(header.fields <= FAR_NET_MAX_FIELDS && header.payload <= FAR_MAX_NOTIFICATION);
    if (length - FAR_NET_HEADER_BYTES < header.fields ||
        far_net_parse_ranges(&header, bytes + FAR_NET_HEADER_BYTES, &ranges) != FAR_OK)
        return;
    uint64_t sum = 0;
    for (uint32_t i = 0; i < ranges.count; i++) {
        far_net_range range = far_net_range_at(&ranges, i);
        require(range.length > 0 && range.region < ranges.key_count);
        (void)far_net_word(ranges.keys, range.region);
        sum += range.length;
    }
    require(sum == ranges.bytes && sum <= FAR_NET_MAX_MOVE);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length)
{
    require(shake(true, bytes, length, NULL, 0) != FAR_OK);
    require(shake(false, bytes, length, NULL, 0) != FAR_OK);
    if (length < FAR_NET_HEADER_BYTES)
        return 0;
    parse_request(bytes, length);
    far_net_header reply;
    if (far_net_parse_reply(bytes, &reply) == FAR_OK)
        require(reply.payload <= FAR_NET_MAX_MOVE &&
                reply.fields <= (reply.kind == FAR_NET_CONTROL && reply.status == FAR_OK
                                     ? FAR_MAX_CONTROL
                                     : FAR_NET_MAX_TEXT));
    far_exchange_head head;
    if (far_exchange_parse(bytes, &head) == FAR_OK)
        require(head.length <= FAR_MAX_LISTENER_BLOB);
    return 0;
}
