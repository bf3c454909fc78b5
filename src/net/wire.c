#include "net/wire.h"

#include <farcopy/backend/network.h>

#include <farcopy/backend/session.h>

_Static_assert(FAR_BATCH_REGIONS <= 256 && FAR_NET_MAX_MOVE < 1 << 24, "a range's last 4 bytes");
_Static_assert(4 + 8 * FAR_BATCH_REGIONS + FAR_NET_RANGE_BYTES * FAR_NET_MAX_SEGMENTS <=
                   FAR_NET_MAX_FIELDS,
               "a full batch fits the fields");
_Static_assert(FAR_MAX_UNCONFIRMED <= FAR_NET_MAX_FIELDS, "an unconfirmed message fits the fields");
_Static_assert(FAR_NET_CONTROL_BYTES + FAR_MAX_CONTROL <= FAR_NET_MAX_FIELDS,
               "and so does a request");

void far_net_write_header(far_writer *writer, const far_net_header *header)
{
    far_write_number(writer, header->kind, 1);
    far_write_number(writer, header->status, 1);
    far_write_number(writer, header->fields, 2);
    far_write_number(writer, header->payload, 4);
    far_write_number(writer, header->number, 8);
}

static void read_header(const uint8_t *bytes, far_net_header *header)
{
    far_reader reader = {.at = bytes, .left = FAR_NET_HEADER_BYTES};
    header->kind = (uint8_t)far_read_number(&reader, 1);
    header->status = (uint8_t)far_read_number(&reader, 1);
    header->fields = (uint32_t)far_read_number(&reader, 2);
    header->payload = (uint32_t)far_read_number(&reader, 4);
    header->number = far_read_number(&reader, 8);
}

static far_status malformed(const char *what, const far_net_header *header)
{
    return FAR_FAIL(FAR_ERR_PROTOCOL,
                    "a malformed %s: kind %u, status %u, %u bytes of fields and %u of payload",
                    what, header->kind, header->status, header->fields, header->payload);
}

static bool is_request(const far_net_header *header)
{
    if (header->status != 0 || header->fields > FAR_NET_MAX_FIELDS)
        return false;
    switch (header->kind) {
    case FAR_NET_READ:
    case FAR_NET_UNCONFIRMED:
        return header->payload == 0;
    case FAR_NET_WRITE:
        return header->payload <= FAR_NET_MAX_MOVE;
    case FAR_NET_NOTIFY:
        return header->fields == 16 && header->payload <= FAR_MAX_NOTIFICATION;
    case FAR_NET_PING:
        return header->fields == 0 && header->payload == 0;
    case FAR_NET_FENCE:
        return header->fields == 8 && header->payload == 0;
    case FAR_NET_BARRIER:
        return header->fields == 16 && header->payload == 0;
    case FAR_NET_CALL:
        return header->fields == 8 && header->payload <= FAR_MAX_CALL;
    case FAR_NET_CONTROL:
        return header->fields >= FAR_NET_CONTROL_BYTES && header->payload == 0;
    default:
        return header->kind != 0 && header->payload <= FAR_NET_MAX_MOVE;
    }
}

far_status far_net_parse_request(const uint8_t *bytes, far_net_header *header)
{
    read_header(bytes, header);
    return is_request(header) ? FAR_OK : malformed("request", header);
}

static bool is_reply(const far_net_header *header)
{
    bool control = header->kind == FAR_NET_CONTROL;
    if (header->status != FAR_OK)
        return (control || header->status != FAR_PENDING) && header->fields <= FAR_NET_MAX_TEXT &&
               header->payload == 0;
    if (control)
        return header->fields <= FAR_MAX_CONTROL && header->payload == 0;
    bool carries = header->kind == FAR_NET_READ || header->kind == FAR_NET_CALL;
    return header->fields == (header->kind == FAR_NET_FENCE ? FAR_NET_HISTORY_BYTES : 0) &&
           header->payload <= (carries ? FAR_NET_MAX_MOVE : 0);
}

far_status far_net_parse_reply(const uint8_t *bytes, far_net_header *header)
{
    read_header(bytes, header);
    return is_reply(header) ? FAR_OK : malformed("reply", header);
}

static size_t ranges_size(size_t keys, size_t ranges)
{
    return 4 + 8 * keys + FAR_NET_RANGE_BYTES * ranges;
}

size_t far_net_ranges_size(const far_batch *batch)
{
    return ranges_size(batch->remote.count, batch->count);
}

void far_net_write_ranges(far_writer *writer, const far_batch *batch)
{
    far_writer out = *writer; /* a copy that the stores cannot alias stays in registers */
    far_write_number(&out, batch->remote.count, 2);
    far_write_number(&out, batch->count, 2);
    for (uint32_t i = 0; i < batch->remote.count; i++)
        far_write_number(&out, far_region_view_of(batch->remote.regions[i])->key, 8);
    for (uint32_t i = 0; i < batch->count; i++) {
        const far_segment *segment = &batch->segments[i];
        far_write_number(&out, segment->remote, 8);
        far_write_number(&out, segment->length | (uint32_t)segment->remote_region << 24, 4);
    }
    *writer = out;
}

far_status far_net_parse_ranges(const far_net_header *header, const uint8_t *fields,
                                far_net_ranges *ranges)
{
    far_reader reader = {.at = fields, .left = header->fields};
    uint32_t keys = (uint32_t)far_read_number(&reader, 2);
    uint32_t count = (uint32_t)far_read_number(&reader, 2);
    if (keys == 0 || keys > FAR_BATCH_REGIONS || count == 0 || count > FAR_NET_MAX_SEGMENTS ||
        ranges_size(keys, count) != header->fields)
        return malformed("table of ranges", header);
    *ranges = (far_net_ranges){reader.at, reader.at + (size_t)8 * keys, keys, count, 0};

    uint64_t bytes = 0;
    for (uint32_t i = 0; i < count; i++) {
        far_net_range range = far_net_range_at(ranges, i);
        if (range.length == 0 || range.region >= keys)
            return malformed("range", header);
        bytes += range.length;
    }
    if (bytes > FAR_NET_MAX_MOVE || (header->kind == FAR_NET_WRITE && bytes != header->payload))
        return malformed("sum of ranges", header);
    ranges->bytes = (uint32_t)bytes;
    return FAR_OK;
}

far_net_request_result far_net_history_result(const far_net_history *history, uint64_t request)
{
    if (request >= history->served)
        return FAR_NET_UNSERVED;
    if (history->served - request > FAR_NET_MAX_REQUESTS)
        return FAR_NET_FORGOTTEN;
    uint64_t place = request % FAR_NET_MAX_REQUESTS;
    return history->refused[place / 64] >> place % 64 & 1 ? FAR_NET_REFUSED : FAR_NET_EXECUTED;
}

void far_net_write_history(far_writer *writer, const far_net_history *history)
{
    far_write_number(writer, history->served, 8);
    for (size_t i = 0; i < FAR_COUNT(history->refused); i++)
        far_write_number(writer, history->refused[i], 8);
}

far_net_history far_net_read_history(const uint8_t *fields)
{
    far_net_history history = {.served = far_net_word(fields, 0)};
    for (size_t i = 0; i < FAR_COUNT(history.refused); i++)
        history.refused[i] = far_net_word(fields, 1 + i);
    return history;
}
