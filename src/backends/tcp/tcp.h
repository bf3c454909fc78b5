/* The tcp backend: what its parts share.
 *
 *     server     the owner's end of a connection: admits a caller, and serves it in order
 *     stream     the other end: turns chunks into requests
 *     link       the rails towards one peer: connects, watches for silence, fails over
 *
 * Everything that is not payload happens on the agent's loop, and so do small transfers, which
 * have a connection of their own on each rail. Bulk data runs on further loops. */
#ifndef FAR_TCP_TCP_H
#define FAR_TCP_TCP_H

#include "backends/tcp/payload.h"
#include "base/chain.h"
#include "base/station.h"
#include "base/sync.h"

#define FAR_TCP_SERVICE 'T'
#define FAR_TCP_MAX_LOOPS 64

/* Larger notifications travel as bulk data. */
#define FAR_TCP_SMALL_BYTES (64 * FAR_KIB)

typedef struct far_tcp {
    far_agent *agent;
    far_loop *loop; /* the agent's */
    uint64_t spin;
    bool tls;
    unsigned streams; /* for bulk data, on each rail and in each direction */
    far_staging *staging;
    _Atomic unsigned draining; /* connections that have ended but for a GPU's copy */
    far_station station;

    /* The agent's loop alone. */
    struct far_acceptor *acceptor;
    far_chain servers;
    far_chain links; /* those that have been tended */
    far_task idle_task;
    size_t unchecked_connections;
    uint64_t tickets;
    struct far_tcp_account *accounts; /* a ring, of connections that have ended */
    uint64_t account_count;
    far_loop *bulk_loops[FAR_TCP_MAX_LOOPS]; /* started when the first is needed */
    unsigned bulk_loop_count;
    unsigned next_bulk_loop;
} far_tcp;

/* On the agent's loop: deals out the loops for bulk data in turn. */
far_loop *far_tcp_bulk_loop(far_tcp *tcp);

/* idle.c, on the agent's loop. A check runs `idle_task`, as do new connections now and then. */
void far_tcp_idle_check(far_tcp *tcp);
void far_tcp_idle_note_connection(far_tcp *tcp);
void far_tcp_idle_close(far_task *task);

#endif
