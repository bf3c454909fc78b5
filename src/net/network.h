/* An agent's one port, and its connections to and from peers. They carry notifications and calls,
 * the control channel of other backends, and the blocks of the path `tcp`. The core sees all of
 * this as the backend of that name.
 *
 *   link/     the initiator's side: connects rails, sends requests, watches for silence, fails over
 *   server/   the owner's side: authenticates an initiator, and serves each connection in order
 *
 * Everything that is not payload happens on the agent's loop, and so do small transfers, which have
 * an "express" connection of their own on each rail. Bulk data runs on further loops. */
#ifndef FAR_NET_NETWORK_H
#define FAR_NET_NETWORK_H

#include "net/listener.h"
#include "net/payload.h"

#include <farcopy/backend/dlist.h>
#include <farcopy/backend/hash_table.h>
#include <farcopy/backend/sync.h>

#define FAR_NET_SERVICE 'T'
#define FAR_NET_MAX_LOOPS 64

/* Larger notifications travel as bulk data. */
#define FAR_NET_SMALL_BYTES (64 * FAR_KIB)

typedef struct far_network {
    far_agent *agent;
    unsigned index; /* among the agent's backends */
    far_loop *loop; /* the agent's */
    uint64_t spin;
    bool tls;
    unsigned streams; /* for bulk data, on each rail and in each direction */
    far_staging *staging;
    _Atomic unsigned draining; /* ended connections whose GPU copy still runs */
    _Atomic size_t client_count;
    atomic_bool closing; /* control requests are put off until their connections end */
    far_net_listener listener;

    /* By incarnation, the express connection on which each initiator's latest call came. */
    far_mutex callers_lock;
    far_table callers;
    _Atomic uint64_t latest_caller; /* an incarnation, or 0 before the first call */

    /* Only the agent's loop uses these. */
    struct far_acceptor *acceptor;
    far_dlist servers;
    far_dlist links; /* the links whose task has run */
    far_dlist services;
    far_table clients; /* by ticket */
    far_task client_task;
    far_task idle_task;
    size_t unchecked_connections;
    uint64_t tickets;
    struct far_net_record *records; /* a ring, of connections that have ended */
    uint64_t record_count;
    far_loop *bulk_loops[FAR_NET_MAX_LOOPS]; /* started when the first is needed */
    unsigned bulk_loop_count;
    unsigned next_bulk_loop;
} far_network;

/* Returns the loops for bulk data in round-robin order. Runs on the agent's loop. */
far_loop *far_net_bulk_loop(far_network *network);

/* idle.c, on the agent's loop. A check schedules `idle_task`, and so does noting a new connection
 * now and then. */
void far_net_idle_check(far_network *network);
void far_net_idle_note_connection(far_network *network);
void far_net_idle_close(far_task *task);

#endif
