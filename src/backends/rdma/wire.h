/* What an initiator asks of an owner over the control channel. Numbers are little-endian, and their
 * widths in bytes are given in brackets. A place is an address (8) and a key (8).
 *
 * Every request begins with its kind (1), the initiator's number for the rail (2), and the attempt
 * (8), which grows with each connection of that rail. */
#ifndef FAR_RDMA_WIRE_H
#define FAR_RDMA_WIRE_H

#include "backends/rdma/provider.h"

#include <farcopy/backend/chunk.h>

typedef enum far_rdma_kind {
    /* A region's key (8) -> the owner's ports nearest to the region as bits (4). They
     * are 0 if there is no such region. This request concerns no rail. */
    FAR_RDMA_LOCATE = 1,

    /* The owner's port (1), far_rdma_connect_flags (1), the provider's bytes
     * -> the place of the port's sink, the provider's bytes. */
    FAR_RDMA_CONNECT = 2,

    /* Whether the rail has drained (1) -> for a rail of messages, each slot's last reply with its
     * length (2) before it, cut to FAR_RDMA_KEPT_REPLY. Nothing takes effect after this answer. */
    FAR_RDMA_DISCONNECT = 3,

    FAR_RDMA_PING = 4, /* fails if the owner's port has gone down or changed its address */

    /* Keys of regions (8 each) -> for each a status (1), and with FAR_OK the registration's serial
     * number (8), the place to flush writes by, the number of pieces (2) and the place of each.
     * Last comes the text of the first failure to pin. FAR_ERR_UNSUPPORTED means that the card
     * cannot reach the region. The answer waits until all regions are pinned or one has failed, and
     * the status of those that are not pinned by then is FAR_PENDING. */
    FAR_RDMA_KEYS = 5,

    /* Pairs of a region's key (8) and a serial number (8). Fails unless each registration still has
     * the pages that are mapped at its region. */
    FAR_RDMA_CHECK = 6,

    /* These three begin with a slot (1) and a number (8) that grows with each of its leases. A
     * range is a region's key (8), an offset (8) and a length (4). */
    FAR_RDMA_LEASE = 7,   /* ranges to gather, if any -> the place of a staging buffer */
    FAR_RDMA_SCATTER = 8, /* ranges; ends the lease, or gives FAR_ERR_BUSY if that has expired */
    FAR_RDMA_RELEASE = 9, /* ends the lease, and is answered once no copy runs for it */

    /* Works like FAR_RDMA_KEYS, but pins nothing and waits for nothing. Every status is FAR_OK or
     * FAR_PENDING. The owner withdraws such a key if it needs the room. */
    FAR_RDMA_PREFETCH = 10,
} far_rdma_kind;

enum far_rdma_connect_flags { FAR_RDMA_FOR_MESSAGES = 1 << 0, FAR_RDMA_SMALL_PACKETS = 1 << 1 };

enum {
    FAR_RDMA_HEADER_BYTES = 11,
    FAR_RDMA_PLACE_BYTES = 16,
    FAR_RDMA_KEY_BYTES = 11 + FAR_RDMA_PLACE_BYTES, /* in a reply, without the pieces */
    FAR_RDMA_RANGE_BYTES = 20,
    FAR_RDMA_MOST_PIECES = 512,
    FAR_RDMA_MOST_RAILS = 2 * FAR_RDMA_PORTS * FAR_RDMA_PORTS,

    FAR_RDMA_CHUNK_BYTES = 512 * 1024,
    FAR_RDMA_CHUNK_BLOCKS = FAR_BATCH_REGIONS,
    FAR_RDMA_LEASE_SLOTS = 8,   /* on each rail */
    FAR_RDMA_SINK_BYTES = 4096, /* the largest packet */
};

/* Messages travel over the card. Both kinds begin with a sequence number (8) and a slot (1).
 *
 *     request   the chunk's kind (1), the reply's length (2), number (8), floor (8), the message
 *     reply     a status (1), and the call's reply or the text of the error */
enum {
    FAR_RDMA_MESSAGE_BYTES = 4096,                     /* the most in a message or a reply */
    FAR_RDMA_SLOT_BYTES = FAR_RDMA_MESSAGE_BYTES + 64, /* with room for the header */
    FAR_RDMA_REPLY_HEADER_BYTES = 10,
    FAR_RDMA_KEPT_REPLY = 960,
};

static inline void far_rdma_place_write(far_writer *writer, far_rdma_place place)
{
    far_write_number(writer, place.address, 8);
    far_write_number(writer, place.key, 8);
}

static inline far_rdma_place far_rdma_place_read(far_reader *reader)
{
    uint64_t address = far_read_number(reader, 8);
    return (far_rdma_place){address, far_read_number(reader, 8)};
}

static inline far_rdma_place far_rdma_place_at(far_rdma_place place, uint64_t offset)
{
    return (far_rdma_place){place.address + offset, place.key};
}

/* A region that is too long for one registration has several, each of 2^bits bytes but the last. */
static inline uint64_t far_rdma_piece_count(uint64_t length, unsigned bits)
{
    return ((length - 1) >> bits) + 1;
}

#endif
