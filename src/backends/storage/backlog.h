/* A queue of chunks that have not been started. Urgent and bulk chunks alternate, so that neither
 * kind starves the other. The queue is linked through the chunks, and so has no size limit. Its
 * owner provides the locking. A zeroed backlog is empty. */
#ifndef FAR_STORAGE_BACKLOG_H
#define FAR_STORAGE_BACKLOG_H

#include <farcopy/backend/outcome.h>

typedef struct far_backlog {
    far_chunk_queue fifos[2];
    bool turn;
} far_backlog;

static inline bool far_backlog_empty(const far_backlog *backlog)
{
    return !backlog->fifos[0].first && !backlog->fifos[1].first;
}

static inline void far_backlog_push(far_backlog *backlog, far_chunk *chunk)
{
    far_chunk_push(&backlog->fifos[!!(chunk->flags & FAR_CHUNK_URGENT)], chunk);
}

/* Returns null if the backlog is empty. */
static inline far_chunk *far_backlog_pop(far_backlog *backlog)
{
    if (backlog->fifos[!backlog->turn].first)
        backlog->turn = !backlog->turn;
    return far_chunk_pop(&backlog->fifos[backlog->turn]);
}

/* Removes the chunks that have been ordered to stop, and returns them. */
static inline far_chunk_queue far_backlog_take_stopped(far_backlog *backlog)
{
    far_backlog before = *backlog;
    far_chunk_queue stopped = {0};
    *backlog = (far_backlog){0};
    for (far_chunk *chunk; (chunk = far_backlog_pop(&before));)
        if (far_chunk_order(chunk) == FAR_ORDER_GO)
            far_backlog_push(backlog, chunk);
        else
            far_chunk_push(&stopped, chunk);
    return stopped;
}

#endif
