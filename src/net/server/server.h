/* The owner's end of connections: their life and their fences (server.c), and the requests on them
 * (requests.c). */
#ifndef FAR_NET_SERVER_SERVER_H
#define FAR_NET_SERVER_SERVER_H

#include "net/handshake.h"
#include "net/network.h"

/* What became of a connection's requests. The record outlives the connection, so that an initiator
 * that lost the replies can ask for it, and need not repeat what must happen only once. */
typedef struct far_net_record {
    uint64_t ticket;
    uint64_t incarnation;
    far_net_history history;
} far_net_record;

typedef enum far_net_phase {
    FAR_NET_READING_REQUEST,
    FAR_NET_RECEIVING,
    FAR_NET_SENDING
} far_net_phase;

/* The owner's end of a connection. It serves one request at a time, and reads none while it cannot
 * send. So an initiator that stops reading ties up this struct and two buffers, and nothing
 * else. */
typedef struct far_net_server {
    far_network *network;
    far_hello hello;
    far_refs refs;      /* the loop's, and one for each waiter */
    atomic_bool listed; /* in the network's `callers`; changes under their lock */
    far_dlist node;     /* this and the next four belong to the agent's loop */
    far_task free_task;
    struct far_net_server *twin; /* joins an express connection and its one-way connection */
    uint64_t unconfirmed;        /* how many such messages it has taken */
    bool at_barrier;
    _Atomic uint64_t last_turn_at;
    bool idle; /* being closed as idle; under the lock */

    atomic_bool fenced;   /* set before taking the lock, which a busy loop might keep */
    far_mutex lock;       /* held for a turn, so that a fence falls between turns */
    atomic_bool draining; /* stopped, but a GPU copy still runs */
    bool in_waiter;       /* the current turn is a waiter's */
    bool muted;           /* a waiter's turn has left the input unwatched */
    bool needs_loop;      /* a waiter has found a request that is no call */
    bool ending;
    bool ended;
    far_net_record record;
    far_session *session;
    uint64_t metadata_epoch; /* the one that the session was opened with */

    far_net_phase phase;
    far_net_header request;
    far_status status;
    uint64_t reply_mark;
    uint8_t *message; /* a notification; or a call, followed by room for its reply */
    size_t reply_length;
    uint64_t number;
    uint64_t floor;
    char cause[FAR_NET_MAX_TEXT + 1];
    far_net_socket socket;
    far_net_payload payload;
} far_net_server;

/* Starts accepting on the host's ports. */
far_status far_net_servers_open(far_network *network);

/* Closes the bulk connections that have been idle for `bulk_idle`, and the express connections of
 * initiators that have been idle for `idle`. Returns how many. Runs on the agent's loop. */
size_t far_net_servers_close_idle(far_network *network, uint64_t bulk_idle, uint64_t idle);

/* Closes the ports, and returns once every connection has ended. */
void far_net_servers_close(far_network *network);

/* ---- On the agent's loop ---- */

/* Returns whether an initiator's link has an express connection. */
bool far_net_servers_have_link(const far_network *network, uint64_t incarnation, uint64_t link);

/* Stops another connection of the requester's initiator. Nothing more of it takes effect once that
 * initiator is not draining. */
far_status far_net_server_fence(far_net_server *requester, uint64_t ticket, far_net_record *record);

/* Gives FAR_PENDING until the connection with `ticket` has taken `count` unconfirmed messages, or
 * has ended. */
far_status far_net_server_pass_barrier(far_net_server *server, uint64_t ticket, uint64_t count);

/* Returns whether bytes of a stopped connection of the same initiator may still land. Until they
 * have, that initiator's express connections send nothing, since it takes a fence's reply or a
 * welcome to mean that they have. */
bool far_net_initiator_is_draining(const far_net_server *requester);

/* ---- waiter.c ---- */

bool far_net_serve_as_waiter(void *state, uint64_t incarnation, void **held);
void far_net_stop_serving(void *state, void *held);

/* Makes this the connection that a waiter for its initiator serves, and undoes that. */
void far_net_server_note_call(far_net_server *server);
void far_net_server_unlist(far_net_server *server);

void far_net_server_drop(far_net_server *server);

/* ---- server.c and requests.c; under the server's lock ---- */

/* Logs the cause, and has the loop's next turn close the connection. */
void far_net_server_begin_ending(far_net_server *server, far_status status);

/* Serves requests for one turn. An error ends the connection. */
far_status far_net_server_serve(far_net_server *server);

/* Drops the request that is under way, whose payload must not be busy, and records how it ended. */
void far_net_server_finalize_record(far_net_server *server);

#endif
