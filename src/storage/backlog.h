/* Chunks that wait for their turn. Urgent and bulk ones alternate, so that neither starves the
 * other. It is linked through the chunks, and so has no limit. Its owner locks it; zero is empty.
 */
#ifndef FAR_STORAGE_BACKLOG_H
#define FAR_STORAGE_BACKLOG_H

#include "base/common.h"

typedef struct far_backlog {
    struct far_backlog_line {
        far_chunk *first;
        far_chunk *last;
    } lines[2];
    bool turn;
} far_backlog;

static inline bool far_backlog_empty(const far_backlog *backlog)
{
    return !backlog->lines[0].first && !backlog->lines[1].first;
}

void far_backlog_push(far_backlog *backlog, far_chunk *chunk);
far_chunk *far_backlog_pop(far_backlog *backlog); /* null if it is empty */

/* Takes out the chunks that have been ordered to stop, linked through `next`. */
far_chunk *far_backlog_sweep(far_backlog *backlog);

#endif
