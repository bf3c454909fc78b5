/* A chunk is in doubt when its connection has ended here, but it may still take effect at the peer.
 * It is neither retried nor failed until the peer has fenced that connection. If its transfer
 * cannot wait that long, the chunk ends with an unknown outcome, and no new transfer to the peer
 * begins until the fence. That is how no write lands late. */
#ifndef FAR_CORE_FENCE_H
#define FAR_CORE_FENCE_H

#include <farcopy/backend/dlist.h>
#include <farcopy/backend/link.h>
#include <farcopy/backend/outcome.h>

/* The chunks that wait for one confirmation. Its link's `fence_lock` guards it. */
typedef struct far_fence {
    far_link *link;
    far_dlist node; /* in the link, while the fence is pending */
    far_chunk_queue chunks;
    bool abandoned; /* a chunk has ended without it */
    bool blocking;  /* it holds one of the link's transfer blocks */
} far_fence;

void far_fence_init(far_fence *fence, far_link *link);

/* These two empty their second argument. The caller may hold any lock while adding. */
void far_fence_add(far_fence *fence, far_chunk_queue *chunks);
void far_fence_merge(far_fence *fence, far_fence *other);

/* A fence is pending from when it gets a chunk until it completes. */
bool far_fence_is_pending(const far_fence *fence);

/* Lets new transfers begin, and returns the chunks for the caller to hand back. Unless they have an
 * error, their outcome is a retry. */
far_chunk_queue far_fence_complete(far_fence *fence);

/* The peer seems to be gone: fails the link's chunks in doubt with this thread's message, and lets
 * new transfers find that out too. The fences stay pending, since the peer may only be cut off. */
void far_fences_fail(far_link *link, far_status status);

/* Ends the link's chunks in doubt that are ordered to be abandoned. */
void far_fences_abandon(far_link *link);

bool far_fences_pending(far_link *link);

/* Returns whether a write that has been reported as ended may still land. */
bool far_fences_abandoned(far_link *link);

#endif
