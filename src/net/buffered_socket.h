/* A connection with a buffer in each direction, and its registration with a loop. Its user's lock
 * guards it. */
#ifndef FAR_NET_BUFFERED_SOCKET_H
#define FAR_NET_BUFFERED_SOCKET_H

#include "net/channel.h"
#include "net/wire.h"

#include <farcopy/backend/loop.h>

#include <sys/epoll.h>

typedef struct far_net_buffer {
    uint8_t *bytes;
    size_t start;
    size_t end;
} far_net_buffer;

typedef struct far_net_socket {
    far_channel channel;
    far_net_buffer in;
    far_net_buffer out;
    size_t capacity; /* of each buffer */
    uint64_t sent;   /* bytes given to the channel over the connection's life */
    uint64_t received;

    /* The state of the current turn. */
    uint64_t turn_ends; /* the turn ends at this sum of `sent` and `received` */
    bool drained;       /* the socket has no more input */
    bool send_blocked;  /* the socket takes no more output */
    bool polling;       /* waiting for the GPU, which signals nothing */

    far_loop *loop;
    far_watch watch;
    far_task again; /* this and `watch` each start a turn, perhaps spuriously */
    uint32_t interest;
    unsigned polls; /* turns in a row that ended polling */

    uint64_t spin;       /* how long the loop may spin for bulk input, or 0 */
    uint64_t drained_at; /* when the socket last ran out of input */
    uint64_t received_when_drained;
} far_net_socket;

/* Allocates the buffers if there are none yet, and empties them. */
far_status far_net_socket_prepare(far_net_socket *socket, bool bulk);

/* Closes the socket, from any thread. `watch` and `again` may each still be called. */
void far_net_socket_close(far_net_socket *socket);

/* Closes and frees the socket, on its loop's thread. No callback runs afterwards. */
void far_net_socket_destroy(far_net_socket *socket);

/* A turn moves a bounded number of bytes, so that one connection cannot hog its loop. */
void far_net_turn_begin(far_net_socket *socket);

/* Renews the turn's budget of bytes, for the other direction. */
void far_net_turn_extend(far_net_socket *socket);

static inline bool far_net_turn_is_over(const far_net_socket *socket)
{
    return socket->sent + socket->received >= socket->turn_ends;
}

/* Arranges for the next turn to run when there is work for it. `input_events` is EPOLLIN, or
 * EPOLLRDHUP to watch only for the end of the input, or 0. */
far_status far_net_turn_end(far_net_socket *socket, uint32_t input_events);

static inline size_t far_net_buffered(const far_net_buffer *data)
{
    return data->end - data->start;
}

/* Makes the next `length` bytes of input contiguous, and points at them without consuming them. */
far_status far_net_socket_peek(far_net_socket *socket, size_t length, const uint8_t **bytes);

/* Reads as much as the input buffer will hold. The buffer must be empty. */
far_status far_net_socket_refill(far_net_socket *socket);

/* Receives straight into `pieces`; the input buffer must be empty. Input beyond the pieces goes to
 * the buffer through pieces[count], which must exist. */
far_status far_net_socket_receive(far_net_socket *socket, struct iovec *pieces, size_t count,
                                  size_t *moved);

/* Makes room for `length` bytes of output, and gives a writer for the buffer. Committing adds the
 * written bytes to the output. */
far_status far_net_socket_reserve(far_net_socket *socket, size_t length, far_writer *writer);

static inline void far_net_socket_commit(far_net_socket *socket, const far_writer *writer)
{
    socket->out.end = writer->used;
}

far_status far_net_socket_flush(far_net_socket *socket);

/* Sends the output buffer, through pieces[-1], and then sends straight from `pieces`. `*moved`
 * counts only the bytes of `pieces`, so it may be 0. */
far_status far_net_socket_send(far_net_socket *socket, struct iovec *pieces, size_t count,
                               size_t *moved);

/* A mark is a position in the output. Retracting discards all output after the mark, and fails if
 * some of that has been sent. */
static inline uint64_t far_net_socket_mark(const far_net_socket *socket)
{
    return socket->sent + far_net_buffered(&socket->out);
}

bool far_net_socket_retract(far_net_socket *socket, uint64_t mark);

#endif
