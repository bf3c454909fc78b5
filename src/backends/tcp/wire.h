/* The requests and replies of the tcp path, as docs/wire-format.md gives them. The parsers check
 * all that can be checked without an agent, and give FAR_ERR_PROTOCOL. */
#ifndef FAR_TCP_WIRE_H
#define FAR_TCP_WIRE_H

#include "base/bytes.h"

enum {
    FAR_TCP_HEADER_BYTES = 16,
    FAR_TCP_MAX_FIELDS = 16384,
    FAR_TCP_MAX_SEGMENTS = 1024,
    FAR_TCP_MAX_MOVE = 512 * 1024, /* bytes that one read or write moves */
    FAR_TCP_MAX_TEXT = 255,
};

typedef enum far_tcp_kind {
    FAR_TCP_READ = 1,
    FAR_TCP_WRITE = 2,
    FAR_TCP_NOTIFY = 3,
    FAR_TCP_PING = 4,
    FAR_TCP_FENCE = 5,
    FAR_TCP_CALL = 6,
} far_tcp_kind;

/* A message is a header, then `fields` bytes that depend on its kind, then `payload` bytes. */
typedef struct far_tcp_header {
    uint8_t kind;
    uint8_t status; /* of a reply */
    uint32_t fields;
    uint32_t payload;
    uint64_t number; /* a request's epoch; for a reply, how many came before it */
} far_tcp_header;

void far_tcp_write_header(far_writer *writer, const far_tcp_header *header);

/* Each reads FAR_TCP_HEADER_BYTES. A request of a kind that is unknown here passes. */
far_status far_tcp_parse_request(const uint8_t *bytes, far_tcp_header *header);
far_status far_tcp_parse_reply(const uint8_t *bytes, far_tcp_header *header);

/* The fields of a read or write: the owner's side of a batch. */
size_t far_tcp_ranges_size(const far_batch *batch);
void far_tcp_write_ranges(far_writer *writer, const far_batch *batch);

typedef struct far_tcp_range {
    uint64_t offset;
    uint32_t length;
    uint8_t region;
} far_tcp_range;

/* Points into the fields that it was parsed from. */
typedef struct far_tcp_ranges {
    const uint8_t *keys;
    const uint8_t *ranges;
    uint32_t key_count;
    uint32_t count;
    uint32_t bytes;
} far_tcp_ranges;

/* Afterwards no range is empty, each names one of the keys, and `bytes` is their sum. */
far_status far_tcp_parse_ranges(const far_tcp_header *header, const uint8_t *fields,
                                far_tcp_ranges *ranges);

enum { FAR_TCP_RANGE_BYTES = 12 };

/* The fields of the other kinds, and the keys, are 64-bit words. */
static inline uint64_t far_tcp_word(const uint8_t *words, size_t index)
{
    return far_read_number(&(far_reader){.at = words + 8 * index, .left = 8}, 8);
}

static inline far_tcp_range far_tcp_range_at(const far_tcp_ranges *ranges, size_t index)
{
    far_reader reader = {.at = ranges->ranges + FAR_TCP_RANGE_BYTES * index,
                         .left = FAR_TCP_RANGE_BYTES};
    uint64_t offset = far_read_number(&reader, 8);
    uint64_t rest = far_read_number(&reader, 4);
    return (far_tcp_range){offset, (uint32_t)(rest & 0xffffff), (uint8_t)(rest >> 24)};
}

#endif
