/* The caller's end of a connection. It turns chunks into requests, which the owner answers in
 * order (requests.c), and it outlives its connections (stream.c). */
#ifndef FAR_TCP_STREAM_H
#define FAR_TCP_STREAM_H

#include "backends/tcp/custody.h"
#include "backends/tcp/tcp.h"
#include "base/inbox.h"

enum {
    FAR_TCP_MOST_FENCES = 16,
    FAR_TCP_SURELY_SMALL = 1024,  /* a payload that passes any link, */
    FAR_TCP_SURELY_LARGE = 16384, /* and one that fills even a jumbo frame */
};

typedef enum far_tcp_condition {
    FAR_TCP_UNCONNECTED,
    FAR_TCP_CONNECTED,
    FAR_TCP_BROKEN, /* closed, and its requests are not accounted for yet */
} far_tcp_condition;

typedef struct far_tcp_request {
    far_chunk *chunk;  /* null once it has been let go, or if there never was one */
    far_cursor cursor; /* where a read starts in it */
    uint64_t ticket;   /* that a fence names */
    uint32_t bytes;    /* that the reply is to carry */
    uint8_t kind;
} far_tcp_request;

/* The owner's word that a connection has stopped, and on how far it got. */
typedef struct far_tcp_fence {
    enum {
        FAR_TCP_FENCE_FREE,
        FAR_TCP_FENCE_WANTED,
        FAR_TCP_FENCE_ASKED,
        FAR_TCP_FENCE_ANSWERED
    } step;
    uint64_t ticket;
    far_tcp_tally tally;
} far_tcp_fence;

/* The large parts, which a stream gets when it first connects. */
typedef struct far_tcp_workspace {
    far_tcp_request requests[FAR_TCP_MOST_REQUESTS]; /* a ring */
    far_tcp_payload out;
    far_tcp_payload in;
    far_batch batch;
    far_segment segments[FAR_TCP_MAX_SEGMENTS];
} far_tcp_workspace;

typedef struct far_tcp_stream {
    far_tcp *tcp;
    far_task *alarm; /* deferred on the agent's loop when the stream needs its link */
    bool bulk;

    /* These need no lock, which a turn of bulk data holds for long. */
    far_inbox inbox;          /* of chunks; the lock is told of those that are express */
    _Atomic uint64_t load;    /* of its chunks: their bytes, and one for each */
    _Atomic unsigned awaited; /* replies */
    _Atomic uint64_t heard;   /* grows with input */
    _Atomic far_tcp_condition condition;
    atomic_bool carried_large; /* a chunk that took full-sized packets has been answered */
    atomic_bool sweeping;
    atomic_bool doomed;
    atomic_bool muted; /* a waiting thread polls it, so input does not wake its loop */

    far_mutex lock;
    far_tcp_conduit conduit;
    far_tcp_workspace *work;
    uint64_t ticket;
    far_tcp_chunks waiting;
    far_cursor cursor;       /* in the first of those */
    far_tcp_chunks finished; /* handed back after the turn */
    uint64_t asked;          /* requests on this connection */
    uint64_t answered;
    bool sending;     /* the newest request's payload */
    bool receiving;   /* the oldest's */
    uint64_t mark;    /* where the newest begins in the output */
    bool unconfirmed; /* it has carried such a message */
    bool ping_wanted;
    bool ping_asked;
    bool fences_wanted;
    far_tcp_fence fences[FAR_TCP_MOST_FENCES];
    unsigned fruitless; /* connections in a row that broke before any reply */
    char cause[160];    /* of the last break */
} far_tcp_stream;

/* ---- From any thread ---- */

void far_tcp_stream_submit(far_tcp_stream *stream, far_chunk *chunk);
void far_tcp_stream_sweep(far_tcp_stream *stream);

/* Takes a turn if replies are awaited, and mutes the stream while `attendants` is not 0. Whoever
 * lowers that to 0 then calls unmute. */
far_poll far_tcp_stream_poll(far_tcp_stream *stream, const _Atomic unsigned *attendants);
void far_tcp_stream_unmute(far_tcp_stream *stream);

/* Returns once its loop has let go. It has no chunks. Not from a loop. */
void far_tcp_stream_destroy(far_tcp_stream *stream);

/* ---- On the agent's loop ---- */

/* `stream` is zero. */
void far_tcp_stream_init(far_tcp_stream *stream, far_tcp *tcp, far_task *alarm, bool bulk);

/* Takes the channel, even if it fails. */
far_status far_tcp_stream_connect(far_tcp_stream *stream, far_channel channel, uint64_t ticket);

/* What is left of a connection. */
typedef struct far_tcp_remains {
    uint64_t ticket;         /* 0 if there was none */
    far_tcp_chunks doubtful; /* may still take effect at the owner */
    far_tcp_chunks clear;    /* ready to be handed back */
} far_tcp_remains;

/* Ends its connection if it has one, and takes all its chunks. */
far_tcp_remains far_tcp_stream_reset(far_tcp_stream *stream);

/* These two do nothing if the same is under way. */
void far_tcp_stream_ping(far_tcp_stream *stream);
void far_tcp_stream_fence(far_tcp_stream *stream, uint64_t ticket);
bool far_tcp_stream_take_fence(far_tcp_stream *stream, far_tcp_fence *answer);

/* What the kernel knows of its connection. */
typedef struct far_tcp_pulse {
    uint64_t progress; /* grows with bytes received, and with bytes that the other host confirms */
    bool held_up;      /* by this host, and not by the network or the owner */
    unsigned retransmissions; /* in a row, without an answer */
    unsigned fruitless;
    uint64_t round_trip;
} far_tcp_pulse;

far_tcp_pulse far_tcp_stream_pulse(far_tcp_stream *stream);

/* ---- requests.c; under the lock ---- */

/* Each goes on until the turn is over or it has to wait. An error breaks the connection. */
far_status far_tcp_send_requests(far_tcp_stream *stream);
far_status far_tcp_receive_replies(far_tcp_stream *stream);

/* Acts on each chunk's order. */
far_status far_tcp_obey_orders(far_tcp_stream *stream);

/* Lets go of every chunk, since no reply will come. Those in doubt go to `doubtful`. */
void far_tcp_forget_requests(far_tcp_stream *stream, far_tcp_chunks *doubtful);

static inline uint64_t far_tcp_load_of(const far_chunk *chunk)
{
    return chunk->bytes + 1;
}

#endif
