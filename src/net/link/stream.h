/* The initiator's end of a connection. A stream turns chunks into requests, which the owner answers
 * in order (requests.c), and outlives its connections (stream.c).
 *
 * An express stream has a second, one-way connection for unconfirmed messages, which must outlive
 * this process. The kernel goes on sending what a dead process has written only while no data
 * arrives for it: a reply resets the connection. */
#ifndef FAR_NET_LINK_STREAM_H
#define FAR_NET_LINK_STREAM_H

#include "net/dial.h"
#include "net/link/command.h"
#include "net/network.h"

#include <farcopy/backend/inbox.h>
#include <farcopy/backend/table.h>

enum {
    FAR_NET_SURELY_SMALL = 1024,  /* a payload that passes any link */
    FAR_NET_SURELY_LARGE = 16384, /* a payload that fills even a jumbo frame */
};

/* Indices into a chunk's scratch. */
enum {
    FAR_NET_HOLDS,   /* one for each unanswered request, and one until the last request is made */
    FAR_NET_REQUEST, /* 1 + the number of its last request that may change the peer, or 0 */
};

typedef enum far_net_stream_state {
    FAR_NET_UNCONNECTED,
    FAR_NET_CONNECTED,
    FAR_NET_BROKEN, /* closed, and its requests are not accounted for yet */
} far_net_stream_state;

typedef struct far_net_request {
    far_chunk *chunk;  /* null once detached, or if the request has no chunk */
    far_cursor cursor; /* where a read starts in the chunk */
    far_net_command *command;
    uint32_t bytes; /* the expected length of the reply's payload */
    uint8_t kind;
} far_net_request;

/* The large parts of a stream, which are allocated when it first connects. */
typedef struct far_net_workspace {
    far_net_request requests[FAR_NET_MAX_REQUESTS]; /* a ring */
    far_net_payload out;
    far_net_payload in;
    far_batch batch;
    far_segment segments[FAR_NET_MAX_SEGMENTS];
} far_net_workspace;

typedef struct far_net_stream {
    far_network *network;
    far_task *link_task; /* deferred on the agent's loop when the link must act */
    bool bulk;

    /* These need no lock, since a turn of bulk data holds the lock for long. */
    far_inbox inbox;          /* submitted chunks; an express stream also tells the lock */
    _Atomic uint64_t load;    /* the bytes of its chunks, plus one for each chunk */
    _Atomic unsigned awaited; /* the number of outstanding replies */
    _Atomic uint64_t heard;   /* bytes received, as of the last turn */
    _Atomic far_net_stream_state state;
    atomic_bool carried_large; /* a chunk that took full-sized packets has been answered */
    atomic_bool cancel_requested;
    atomic_bool reset_requested;
    atomic_bool muted; /* a waiting thread polls, so input does not wake the loop */

    far_mutex lock;
    far_net_socket socket;
    far_net_workspace *work;
    uint64_t ticket;
    far_chunk_queue waiting;
    far_cursor cursor;        /* position in the first waiting chunk */
    far_chunk_queue finished; /* handed back after the turn */
    uint64_t requested;       /* requests sent on this connection */
    uint64_t answered;
    bool sending;   /* the newest request's payload is being sent */
    bool receiving; /* the oldest request's reply is being received */
    uint64_t mark;  /* where the newest request begins in the output */
    far_net_socket one_way;
    uint64_t one_way_ticket;
    far_chunk_queue pieces; /* unconfirmed messages that the kernel does not have yet */
    bool piece_written;     /* the first of them is in the output buffer */
    uint64_t unconfirmed;   /* messages sent on the one-way connection */
    uint64_t barrier;       /* that count when the latest barrier was sent */
    bool one_way_ready;     /* the loop has seen an event on it */
    bool ping_wanted;
    bool ping_sent;
    far_net_command *unsent; /* the first of its commands that are no request yet */
    far_net_command *last_unsent;
    unsigned early_breaks; /* connections in a row that broke before any reply */
    char cause[160];       /* of the last break */
} far_net_stream;

/* ---- From any thread ---- */

void far_net_stream_submit(far_net_stream *stream, far_chunk *chunk);
void far_net_stream_cancel_pending(far_net_stream *stream);

/* Takes a turn if replies are outstanding, and mutes the stream while `pollers` is not 0. The
 * thread that lowers that count to 0 then calls far_net_stream_unmute. */
far_poll far_net_stream_poll(far_net_stream *stream, const _Atomic unsigned *pollers);
void far_net_stream_unmute(far_net_stream *stream);

/* Returns once the stream's loop no longer uses the stream, which must have no chunks. Do not call
 * this from a loop. */
void far_net_stream_destroy(far_net_stream *stream);

/* ---- On the agent's loop ---- */

/* `stream` must be zeroed. */
void far_net_stream_init(far_net_stream *stream, far_network *network, far_task *link_task,
                         bool bulk);

/* On success, takes the channels of a dial's legs. */
far_status far_net_stream_connect(far_net_stream *stream, far_dial_leg *legs);

/* What a stream held when it was reset. */
typedef struct far_net_reset_result {
    uint64_t ticket;          /* 0 if the stream had no connection */
    far_chunk_queue in_doubt; /* may still take effect at the owner */
    far_chunk_queue finished; /* ready to be handed back */
} far_net_reset_result;

/* Ends the stream's connection if it has one, and takes all its chunks. */
far_net_reset_result far_net_stream_reset(far_net_stream *stream);

/* Does nothing if a ping is already under way. */
void far_net_stream_ping(far_net_stream *stream);

/* The stream has the command until it sets `answered`, or is reset. */
void far_net_stream_send_command(far_net_stream *stream, far_net_command *command);

/* What the kernel and the stream know of a connection's progress. */
typedef struct far_net_health {
    uint64_t progress;    /* grows with bytes received, and with sent bytes that are acknowledged */
    bool locally_stalled; /* this host is the cause of the wait, and not the network or the owner */
    unsigned retransmissions; /* consecutive, and unacknowledged */
    unsigned early_breaks;
    uint64_t round_trip;
} far_net_health;

far_net_health far_net_stream_health(far_net_stream *stream);

/* ---- requests.c; under the lock ---- */

/* Each runs until the turn is over or it has to wait. An error breaks the connection. */
far_status far_net_send_requests(far_net_stream *stream);
far_status far_net_send_pieces(far_net_stream *stream);
far_status far_net_receive_replies(far_net_stream *stream);

/* Stops the chunks that the core has ordered to stop. */
far_status far_net_apply_stop_orders(far_net_stream *stream);

/* Releases every chunk, since no reply will come. Chunks that may still take effect go to
 * `in_doubt`. */
void far_net_drop_requests(far_net_stream *stream, far_chunk_queue *in_doubt);

static inline uint64_t far_net_load_of(const far_chunk *chunk)
{
    return chunk->bytes + 1;
}

#endif
