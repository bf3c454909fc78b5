/* The address table, whose rows are the peers. The agent has a row for itself, outside the
 * table. */
#ifndef FAR_CORE_PEER_H
#define FAR_CORE_PEER_H

#include "core/outbox.h"
#include "core/region_map.h"

#include <farcopy/backend/dlist.h>
#include <farcopy/backend/intern.h>
#include <farcopy/backend/link.h>
#include <farcopy/backend/thread.h>

struct far_peer {
    far_agent *agent;
    uint32_t fork_epoch;
    far_refs refs; /* the table's, and one for each list, one-step transfer and queued task */

    /* A running transfer is inside this gate, and so is any thread that calls a backend about a
     * link. */
    far_gate gate;
    _Atomic uint64_t bytes_done[2];            /* read from it, and written to it */
    const char *_Atomic last_path;             /* that moved any, or null */
    far_link *_Atomic links[FAR_MAX_BACKENDS]; /* made on first use, and freed with the peer */
    far_mutex linking;                         /* held while one is made, and for nothing else */
    struct far_net_link *network_link;         /* the network layer's, set under `linking` */
    _Atomic uint32_t transfer_blocks;          /* no new transfer begins while this is not 0 */

    /* Has a bit for each backend with a pending fence: the backend was blocking transfers when it
     * lost its connection, or when an earlier row for the same agent was removed. Each bit counts
     * once in `transfer_blocks`, until that backend has connected anew. A bit that is also in
     * `presumed_fences` is cleared too if that backend cannot reach the peer. */
    _Atomic uint32_t pending_fences;
    _Atomic uint32_t presumed_fences;
    _Atomic uint32_t changes; /* grows when a route that was pending may no longer be */
    _Atomic uint32_t paths_logged;
    atomic_bool suspected; /* has seemed lost at least once, but may be alive */

    far_mutex lock;
    far_dlist waiting; /* transfers without a route yet */
    far_task retry_waiting;

    far_outbox *_Atomic outbox; /* made on first use */
    far_task retirement;        /* removes a row that only lingered for its outbox */

    far_region_map regions;
    _Atomic uint64_t metadata_epoch;
    const far_interned *first_addresses; /* as in a blob */
    const far_interned *_Atomic latest_addresses;
    far_intern_pool addresses;

    far_peer *older; /* its neighbours among the rows whose names have the same hash */
    far_peer *newer;
    far_dlist leaving_node;
    far_identity identity;
    uint8_t secret[FAR_SECRET_BYTES];
    char name[];
};

#define FAR_MOST_PENDING_FENCES 1024

typedef struct far_peers {
    far_mutex lock;
    far_table by_incarnation;
    far_table by_name;
    far_table pending_fences; /* of removed rows, by incarnation */

    /* The backends of the entries that were evicted from `pending_fences` to bound its size. Any
     * peer that is added later may be one of the evicted, so it is presumed to have these fences
     * pending. */
    uint32_t evicted_fences;

    /* By incarnation: a row for each removed peer whose outbox is not empty yet. */
    far_table lingering;
    bool closing;

    /* Rows that are out of the table, and whose links are not closed yet. */
    far_dlist leaving;
    _Atomic uint32_t removals; /* grows with each removal; far_peer_add sleeps on it */
} far_peers;

size_t far_peers_count(far_peers *peers);

/* Removes every peer, and closes the agent's own row. */
void far_peers_close(far_agent *agent);

/* Makes a row that is in no table. */
far_status far_peer_create(far_agent *agent, const far_identity *identity, far_peer **peer);
void far_peer_drop(far_peer *peer);

/* Queues a task for the copy threads, with a reference to the peer that the task drops. */
void far_peer_schedule(far_peer *peer, far_task *task);

/* Takes a reference to the row of an incarnation, which may be the agent's own. Returns null if
 * there is none. */
far_peer *far_peer_hold_known(far_agent *agent, uint64_t incarnation);

/* Turns the `peer` argument of a public call, which may be null, into a row of `agent`. */
far_status far_peer_resolve(far_agent *agent, far_peer **peer);

static inline far_status far_peer_explain_closed(const far_peer *peer)
{
    return FAR_FAIL(FAR_ERR_CLOSED, "the peer '%s' was removed, or the agent destroyed",
                    peer->name);
}

static inline far_status far_peer_enter(far_peer *peer)
{
    return far_gate_enter(&peer->gate) ? FAR_OK : far_peer_explain_closed(peer);
}

#endif
