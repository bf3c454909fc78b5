/* The memory behind one message, on its way into or out of a buffered socket. Its regions are
 * entered only for one non-blocking step, or for one GPU copy, so a peer that goes silent cannot
 * hold up deregistering or revoking. */
#ifndef FAR_NET_PAYLOAD_H
#define FAR_NET_PAYLOAD_H

#include "net/buffered_socket.h"

#include <farcopy/backend/outcome.h>
#include <farcopy/backend/session.h>
#include <farcopy/backend/staging.h>

typedef struct far_net_payload {
    far_staging *staging;
    far_session *session; /* null at the end that posted the transfer */
    far_region_table regions;

    size_t bytes;
    size_t moved;    /* bytes sent or received so far */
    bool discarding; /* the remaining input is thrown away */
    bool warm;       /* its pieces have been prefetched */
    uint32_t count;
    uint32_t next;
    struct iovec slots[FAR_NET_MAX_SEGMENTS + 2]; /* the pieces, with a spare at each end */
    uint8_t region_of[FAR_NET_MAX_SEGMENTS];

    /* These are for GPU memory, which passes through the stage in as few parts as the stage's size
     * allows. */
    far_stage *stage;
    bool copying;
    size_t begin; /* the current part's range in the payload */
    size_t end;
} far_net_payload;

/* Empties the payload. Fill `regions` next, with regions of one kind that outlive the payload's
 * use. */
void far_net_payload_begin(far_net_payload *payload, far_session *session);

/* Adds a range, which must have been checked and must not be empty. */
static inline void far_net_payload_add(far_net_payload *payload, unsigned region, uint64_t offset,
                                       size_t length)
{
    uint64_t address = far_region_view_of(payload->regions.regions[region])->address + offset;
    payload->region_of[payload->count] = (uint8_t)region;
    payload->slots[++payload->count] = (struct iovec){far_pointer(address), length};
    payload->bytes += length;
}

/* Points the payload at plain memory instead of regions. With null, received bytes are
 * discarded. */
void far_net_payload_set(far_net_payload *payload, const void *bytes, size_t length);

/* Each moves as much as it can, and gives FAR_OK once the payload is complete. FAR_ERR_PEER_LOST
 * means that the connection failed, and any other error that the memory did. */
far_status far_net_payload_send(far_net_payload *payload, far_net_socket *socket);
far_status far_net_payload_receive(far_net_payload *payload, far_net_socket *socket);

/* Flushes the socket's output. While the GPU has produced nothing of `unfinished`, which may be
 * null, that payload's header stays in the buffer, where it can still be retracted. */
far_status far_net_payload_flush(const far_net_payload *unfinished, far_net_socket *socket);

/* Returns whether a GPU copy of the payload is running. Such a copy cannot be cancelled. */
bool far_net_payload_is_busy(const far_net_payload *payload);

/* Releases the memory of a payload that is not busy. Receiving then discards the rest. */
void far_net_payload_detach(far_net_payload *payload);

/* Detaches a payload that has no session and may be busy. Once the GPU has finished, another thread
 * leaves the regions and hands back `chunk`, unless that is null. Returns false if nothing was left
 * to that thread; the caller then still owns the chunk. */
bool far_net_payload_abandon(far_net_payload *payload, far_chunk *chunk);

#endif
