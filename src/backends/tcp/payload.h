/* The memory behind one message, on its way into or out of a conduit.
 *
 * Its regions are entered only for one non-blocking step, or for one GPU copy, so a peer that goes
 * silent cannot hold up deregistering or revoking. */
#ifndef FAR_TCP_PAYLOAD_H
#define FAR_TCP_PAYLOAD_H

#include "backends/tcp/conduit.h"
#include "memory/staging.h"

typedef struct far_tcp_payload {
    far_staging *staging;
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

    /* GPU memory alone, which passes through the stage in as few parts as that allows. */
    far_stage *stage;
    bool copying;
    size_t begin; /* the part's place in the payload */
    size_t end;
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

/* Whether a GPU is at work on it, which cannot be recalled. */
bool far_tcp_payload_is_busy(const far_tcp_payload *payload);

/* Lets go of the memory of one that is not busy. Receiving then discards the rest. */
void far_tcp_payload_detach(far_tcp_payload *payload);

/* The same for one that has no session and may be busy. Its regions are left, and `chunk` is handed
 * back unless it is null, by another thread once the GPU has finished. Returns false, with the
 * chunk still the caller's, if that is not needed. */
bool far_tcp_payload_abandon(far_tcp_payload *payload, far_chunk *chunk);

#endif
