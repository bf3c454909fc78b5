/* The memory behind one message, on its way into or out of a conduit.
 *
 * Its regions are entered only for one non-blocking step, or for one GPU copy, so a peer that goes
 * silent cannot hold up deregistering or revoking. */
#ifndef FAR_TCP_PAYLOAD_H
#define FAR_TCP_PAYLOAD_H

#include "backends/tcp/conduit.h"
#include "memory/staging.h"

/* The pinned buffers of one agent. */
typedef struct far_tcp_stages {
    far_staging *pool;
    _Atomic size_t held;
} far_tcp_stages;

typedef struct far_tcp_payload {
    far_tcp_stages *stages;
    far_session *session; /* null at the end that posted the transfer */
    far_region_table regions;

    size_t bytes;
    size_t moved;    /* through the conduit */
    bool discarding; /* what is still to come */
    bool warm;       /* its pieces have been prefetched */
    uint32_t count;
    uint32_t next;
    struct iovec slots[FAR_TCP_MAX_SEGMENTS + 2]; /* the pieces, with a spare at each end */
    uint8_t region_of[FAR_TCP_MAX_SEGMENTS];

    /* GPU memory alone. A byte has the same position in the stage as in the payload. */
    far_stage *stage;
    bool copying;
    size_t copied;  /* up to here copies have ended, */
    size_t started; /* and up to here begun */
} far_tcp_payload;

/* Empties it. Fill `regions` next, with regions of one kind that outlive its use. */
void far_tcp_payload_begin(far_tcp_payload *payload, far_session *session);

/* The range has been checked, and is not empty. */
static inline void far_tcp_payload_add(far_tcp_payload *payload, unsigned region, uint64_t offset,
                                       size_t length)
{
    uint64_t address = far_region_view_of(payload->regions.regions[region])->address + offset;
    payload->region_of[payload->count] = (uint8_t)region;
    payload->slots[++payload->count] = (struct iovec){far_pointer(address), length};
    payload->bytes += length;
}

/* Instead of regions: plain memory, or with null nowhere. */
void far_tcp_payload_set(far_tcp_payload *payload, const void *bytes, size_t length);

/* Each goes on as far as it can, and gives FAR_OK once it is through. FAR_ERR_PEER_LOST is the
 * connection's failure, and any other error the memory's. */
far_status far_tcp_payload_send(far_tcp_payload *payload, far_tcp_conduit *conduit);
far_status far_tcp_payload_receive(far_tcp_payload *payload, far_tcp_conduit *conduit);

/* Offers the conduit's output to the socket. While the GPU has produced nothing of `unfinished`,
 * which may be null, its header is held back where it can still be retracted. */
far_status far_tcp_payload_flush(const far_tcp_payload *unfinished, far_tcp_conduit *conduit);

/* Lets go of the memory, waiting for a GPU copy that runs. Receiving then discards the rest. */
void far_tcp_payload_detach(far_tcp_payload *payload);

#endif
