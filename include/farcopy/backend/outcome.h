/* A backend learns how a chunk has ended while it holds a lock, and may hand the chunk back only
 * without one. So it sets the chunk's outcome and queues it, and later hands the queue back. */
#ifndef FARCOPY_BACKEND_OUTCOME_H
#define FARCOPY_BACKEND_OUTCOME_H

#include <farcopy/backend/chunk.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The chunks are linked through `next`. A zeroed queue is empty. */
typedef struct far_chunk_queue {
    far_chunk *first;
    far_chunk *last;
} far_chunk_queue;

static inline void far_chunk_push(far_chunk_queue *queue, far_chunk *chunk)
{
    chunk->next = NULL;
    *(queue->first ? &queue->last->next : &queue->first) = chunk;
    queue->last = chunk;
}

static inline far_chunk *far_chunk_pop(far_chunk_queue *queue)
{
    far_chunk *chunk = queue->first;
    if (chunk)
        queue->first = chunk->next;
    return chunk;
}

/* A submitted chunk's outcome is FAR_OK. FAR_PENDING stands for a retry, and an error is kept with
 * this thread's message. Only FAR_ERR_UNKNOWN_OUTCOME replaces an earlier error: that the peer may
 * still act matters more than why the chunk was stopped. */
FAR_API void far_chunk_set_outcome(far_chunk *chunk, far_status outcome);
FAR_API far_status far_chunk_outcome(const far_chunk *chunk);

/* Empties the queue through far_chunk_done and far_chunk_retry. A chunk whose outcome was set must
 * go back this way, or through a fence. */
FAR_API void far_chunks_hand_back(far_chunk_queue *queue);

#ifdef __cplusplus
}
#endif

#endif
