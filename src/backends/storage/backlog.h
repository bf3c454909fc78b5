/* A queue of chunks that have not been started. Urgent and bulk chunks alternate, so that neither
 * kind starves the other. The queue is linked through the chunks, and so has no size limit. Its
 * owner provides the locking. A zeroed backlog is empty. */
#ifndef FAR_STORAGE_BACKLOG_H
#define FAR_STORAGE_BACKLOG_H

#include <farcopy/backend/chunk.h>
#include <farcopy/backend/common.h>

typedef struct far_backlog {
    struct far_backlog_fifo {
        far_chunk *first;
        far_chunk *last;
    } fifos[2];
    bool turn;
} far_backlog;

static inline bool far_backlog_empty(const far_backlog *backlog)
{
    return !backlog->fifos[0].first && !backlog->fifos[1].first;
}

void far_backlog_push(far_backlog *backlog, far_chunk *chunk);
far_chunk *far_backlog_pop(far_backlog *backlog); /* Returns null if the backlog is empty. */

/* Removes the chunks that have been ordered to stop, and returns them linked through `next`. */
far_chunk *far_backlog_take_stopped(far_backlog *backlog);

#endif
