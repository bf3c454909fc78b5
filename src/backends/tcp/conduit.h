/* A connection with a buffer each way, and its place on a loop. Its user's lock guards it. */
#ifndef FAR_TCP_CONDUIT_H
#define FAR_TCP_CONDUIT_H

#include "backends/tcp/wire.h"
#include "base/channel.h"

#include <sys/epoll.h>

typedef struct far_tcp_buffer {
    uint8_t *bytes;
    size_t start;
    size_t end;
} far_tcp_buffer;

typedef struct far_tcp_conduit {
    far_channel channel;
    far_tcp_buffer in;
    far_tcp_buffer out;
    size_t capacity; /* of each buffer */
    uint64_t sent;   /* to the channel, over the connection's life */
    uint64_t received;

    /* What this turn has found out. */
    uint64_t turn_ends; /* at this sum of `sent` and `received` */
    bool drained;       /* the socket has nothing more */
    bool clogged;       /* the socket takes nothing more */
    bool polling;       /* for the GPU, which signals nothing */

    far_loop *loop;
    far_watch watch;
    far_task again; /* both start a turn, and may do so in vain */
    uint32_t interest;
    unsigned polls; /* turns in a row that ended polling */

    uint64_t spin;   /* how long the loop may wait awake for bulk input; or 0 */
    uint64_t dry_at; /* when the socket last had nothing more */
    uint64_t received_when_dry;
} far_tcp_conduit;

/* Allocates the buffers if there are none yet, and empties them. */
far_status far_tcp_conduit_prepare(far_tcp_conduit *conduit, bool bulk);

/* From any thread. `watch` and `again` may each still be called. */
void far_tcp_conduit_close(far_tcp_conduit *conduit);

/* On the loop's thread. Closes, and nothing is called again. */
void far_tcp_conduit_destroy(far_tcp_conduit *conduit);

/* A turn moves a bounded number of bytes, so that one connection cannot hog its loop. */
void far_tcp_turn_begin(far_tcp_conduit *conduit);

/* Gives it as many bytes again, for the other direction. */
void far_tcp_turn_extend(far_tcp_conduit *conduit);

static inline bool far_tcp_turn_is_over(const far_tcp_conduit *conduit)
{
    return conduit->sent + conduit->received >= conduit->turn_ends;
}

/* Arranges for the next turn, when there is cause for one. `input_events` is EPOLLIN, or EPOLLRDHUP
 * for the end of the input alone, or 0. */
far_status far_tcp_turn_end(far_tcp_conduit *conduit, uint32_t input_events);

static inline size_t far_tcp_buffered(const far_tcp_buffer *buffer)
{
    return buffer->end - buffer->start;
}

/* Makes the next `length` bytes of input lie together, and points at them. Does not take them. */
far_status far_tcp_conduit_peek(far_tcp_conduit *conduit, size_t length, const uint8_t **bytes);

/* Reads as much as the input buffer, which is empty, will hold. */
far_status far_tcp_conduit_refill(far_tcp_conduit *conduit);

/* Receives straight into `pieces` while the input buffer is empty. What follows them goes to the
 * buffer through pieces[count], which must exist. */
far_status far_tcp_conduit_receive(far_tcp_conduit *conduit, struct iovec *pieces, size_t count,
                                   size_t *moved);

/* Makes room for `length` bytes of output, and gives a writer for the buffer. Commit adds what it
 * has written. */
far_status far_tcp_conduit_reserve(far_tcp_conduit *conduit, size_t length, far_writer *writer);

static inline void far_tcp_conduit_commit(far_tcp_conduit *conduit, const far_writer *writer)
{
    conduit->out.end = writer->used;
}

far_status far_tcp_conduit_flush(far_tcp_conduit *conduit);

/* Sends the output buffer, through pieces[-1], and then straight from `pieces`. `*moved` counts
 * their bytes alone, so it may be 0. */
far_status far_tcp_conduit_send(far_tcp_conduit *conduit, struct iovec *pieces, size_t count,
                                size_t *moved);

/* A place in the output. Retract takes back all that follows it, unless some of that has left. */
static inline uint64_t far_tcp_conduit_mark(const far_tcp_conduit *conduit)
{
    return conduit->sent + far_tcp_buffered(&conduit->out);
}

bool far_tcp_conduit_retract(far_tcp_conduit *conduit, uint64_t mark);

#endif
