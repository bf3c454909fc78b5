/* The backend's private data in a chunk, and the return of chunks to the core. */
#ifndef FAR_NET_CHUNK_PRIVATE_H
#define FAR_NET_CHUNK_PRIVATE_H

#include <farcopy/backend/chunk.h>
#include <farcopy/backend/common.h>

/* A queue of chunks, linked through `next`. A zeroed queue is empty. */
typedef struct far_net_chunks {
    far_chunk *first;
    far_chunk *last;
} far_net_chunks;

static inline void far_net_chunks_push(far_net_chunks *chunks, far_chunk *chunk)
{
    chunk->next = NULL;
    *(chunks->first ? &chunks->last->next : &chunks->first) = chunk;
    chunks->last = chunk;
}

static inline far_chunk *far_net_chunks_pop(far_net_chunks *chunks)
{
    far_chunk *chunk = chunks->first;
    if (chunk)
        chunks->first = chunk->next;
    return chunk;
}

/* Indices into a chunk's scratch. */
enum {
    FAR_NET_HOLDS,   /* one for each unanswered request, and one until the last request is made */
    FAR_NET_OUTCOME, /* the first error; FAR_PENDING to have it retried; or FAR_OK */
    FAR_NET_CAUSE,   /* that error's message */
    FAR_NET_REQUEST, /* 1 + the number of its last request that may change the peer, or 0 */
};

static inline void far_net_chunk_init(far_chunk *chunk)
{
    chunk->scratch[FAR_NET_HOLDS].number = 1;
    chunk->scratch[FAR_NET_OUTCOME].number = FAR_OK;
    chunk->scratch[FAR_NET_CAUSE].pointer = NULL;
    chunk->scratch[FAR_NET_REQUEST].number = 0;
}

static inline far_status far_net_chunk_outcome(const far_chunk *chunk)
{
    return (far_status)chunk->scratch[FAR_NET_OUTCOME].number;
}

/* Sets the chunk's outcome, with this thread's error message. An earlier error is replaced only by
 * FAR_ERR_UNKNOWN_OUTCOME. */
void far_net_chunk_set_outcome(far_chunk *chunk, far_status outcome);

/* Completes or retries each chunk, as its outcome says. The caller holds no lock. */
void far_net_hand_back(far_net_chunks *chunks);

#endif
