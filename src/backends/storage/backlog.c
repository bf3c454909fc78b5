#include "backends/storage/backlog.h"

void far_backlog_push(far_backlog *backlog, far_chunk *chunk)
{
    struct far_backlog_fifo *fifo = &backlog->fifos[!!(chunk->flags & FAR_CHUNK_URGENT)];
    chunk->next = NULL;
    *(fifo->first ? &fifo->last->next : &fifo->first) = chunk;
    fifo->last = chunk;
}

far_chunk *far_backlog_pop(far_backlog *backlog)
{
    if (backlog->fifos[!backlog->turn].first)
        backlog->turn = !backlog->turn;
    struct far_backlog_fifo *fifo = &backlog->fifos[backlog->turn];
    far_chunk *chunk = fifo->first;
    if (chunk)
        fifo->first = chunk->next;
    return chunk;
}

far_chunk *far_backlog_take_stopped(far_backlog *backlog)
{
    far_backlog before = *backlog;
    far_chunk *stopped = NULL;
    *backlog = (far_backlog){0};
    for (far_chunk *chunk; (chunk = far_backlog_pop(&before));) {
        if (far_chunk_order(chunk) == FAR_ORDER_GO) {
            far_backlog_push(backlog, chunk);
        } else {
            chunk->next = stopped;
            stopped = chunk;
        }
    }
    return stopped;
}
