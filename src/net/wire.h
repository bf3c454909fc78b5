/* The requests and replies on a connection, as docs/wire-format.md gives them. The parsers check
 * all that can be checked without an agent, and give FAR_ERR_PROTOCOL. */
#ifndef FAR_NET_WIRE_H
#define FAR_NET_WIRE_H

#include <farcopy/backend/bytes.h>
#include <farcopy/backend/chunk.h>

enum {
    FAR_NET_HEADER_BYTES = 16,
    FAR_NET_MAX_FIELDS = 16384,
    FAR_NET_MAX_SEGMENTS = 1024,
    FAR_NET_MAX_MOVE = 4 << 20, /* bytes that one read or write moves */
    FAR_NET_MAX_TEXT = 255,
    FAR_NET_CONTROL_BYTES = 16, /* the fields before a control's request */
    FAR_NET_GOODBYE = 0,        /* in place of a service: end the client */
    FAR_NET_MAX_REQUESTS = 256, /* the most unanswered requests on a connection */
};

typedef enum far_net_kind {
    FAR_NET_READ = 1,
    FAR_NET_WRITE = 2,
    FAR_NET_NOTIFY = 3,
    FAR_NET_PING = 4,
    FAR_NET_FENCE = 5,
    FAR_NET_CALL = 6,
    FAR_NET_UNCONFIRMED = 7, /* its fields are the message; it is neither counted nor answered */
    FAR_NET_CONTROL = 8,     /* its fields are a service, a client's ticket, and the request */
    FAR_NET_BARRIER = 9,     /* its fields are a ticket and a count of unconfirmed messages */
} far_net_kind;

/* A message is a header, then `fields` bytes that depend on its kind, then `payload` bytes. */
typedef struct far_net_header {
    uint8_t kind;
    uint8_t status; /* of a reply */
    uint32_t fields;
    uint32_t payload;
    uint64_t number; /* a request's metadata epoch; for a reply, how many replies came before it */
} far_net_header;

void far_net_write_header(far_writer *writer, const far_net_header *header);

/* Each reads FAR_NET_HEADER_BYTES. A request of an unknown kind is accepted. */
far_status far_net_parse_request(const uint8_t *bytes, far_net_header *header);
far_status far_net_parse_reply(const uint8_t *bytes, far_net_header *header);

/* The fields of a read or write describe the owner's side of a batch. */
size_t far_net_ranges_size(const far_batch *batch);
void far_net_write_ranges(far_writer *writer, const far_batch *batch);

typedef struct far_net_range {
    uint64_t offset;
    uint32_t length;
    uint8_t region;
} far_net_range;

/* A parsed table of ranges, which points into the fields that it was parsed from. */
typedef struct far_net_ranges {
    const uint8_t *keys;
    const uint8_t *ranges;
    uint32_t key_count;
    uint32_t count;
    uint32_t bytes;
} far_net_ranges;

/* On success no range is empty, each names one of the keys, and `bytes` is their sum. */
far_status far_net_parse_ranges(const far_net_header *header, const uint8_t *fields,
                                far_net_ranges *ranges);

enum { FAR_NET_RANGE_BYTES = 12 };

/* The fields of the other kinds, and the keys, are 64-bit words. */
static inline uint64_t far_net_word(const uint8_t *words, size_t index)
{
    return far_read_number(&(far_reader){.at = words + 8 * index, .left = 8}, 8);
}

static inline far_net_range far_net_range_at(const far_net_ranges *ranges, size_t index)
{
    far_reader reader = {.at = ranges->ranges + FAR_NET_RANGE_BYTES * index,
                         .left = FAR_NET_RANGE_BYTES};
    uint64_t offset = far_read_number(&reader, 8);
    uint64_t rest = far_read_number(&reader, 4);
    return (far_net_range){offset, (uint32_t)(rest & 0xffffff), (uint8_t)(rest >> 24)};
}

/* What became of a connection's requests: the fields of the reply to a fence. */
typedef struct far_net_history {
    uint64_t served; /* requests executed or refused; UINT64_MAX if that is forgotten */
    uint64_t refused[FAR_NET_MAX_REQUESTS / 64]; /* a ring, with a bit for each recent request */
} far_net_history;

enum { FAR_NET_HISTORY_BYTES = 8 + FAR_NET_MAX_REQUESTS / 8 };

typedef enum far_net_request_result {
    FAR_NET_UNSERVED,
    FAR_NET_EXECUTED,
    FAR_NET_REFUSED,
    FAR_NET_FORGOTTEN,
} far_net_request_result;

/* Counts the next request as served. */
static inline void far_net_history_add(far_net_history *history, bool refused)
{
    uint64_t place = history->served++ % FAR_NET_MAX_REQUESTS;
    uint64_t bit = UINT64_C(1) << place % 64;
    uint64_t *word = &history->refused[place / 64];
    *word = refused ? *word | bit : *word & ~bit;
}

far_net_request_result far_net_history_result(const far_net_history *history, uint64_t request);
void far_net_write_history(far_writer *writer, const far_net_history *history);
far_net_history far_net_read_history(const uint8_t *fields); /* reads FAR_NET_HISTORY_BYTES */

#endif
