/* The rdma backend: what its parts share.
 *
 *   server, grant      the owner's side: authenticates peers, and opens regions to their cards
 *   link, connection   the initiator's record of a peer, and its control connection
 *   rail               two queue pairs between one port of each agent
 *   operation, post    a chunk on its way, and its work requests
 *
 * The cards move all data, so an owner's threads act only when a region is first used. */
#ifndef FAR_RDMA_RDMA_H
#define FAR_RDMA_RDMA_H

#include "backends/rdma/control.h"
#include "backends/rdma/port.h"
#include "base/acceptor.h"
#include "base/clock.h"
#include "base/station.h"
#include "memory/staging.h"

typedef struct far_rdma {
    far_agent *agent;
    unsigned index;
    bool tls;
    far_station station;
    size_t port_count;
    far_rdma_port ports[FAR_RDMA_PORTS];
    far_rdma_place places[FAR_RDMA_PORTS]; /* of the ports */
    bool places_differ;
    far_intern_pool blobs;

    /* The initiator's side. */
    far_loop *loop;
    far_staging *staging; /* the agent's */

    /* The owner's side runs on a loop of its own, since pinning a large region takes long. */
    far_loop *serving_loop;
    far_acceptor *acceptor;
    uint64_t tickets;
    uint64_t slot_refused_at; /* when a peer without a slot was last refused one */
    uint8_t reply[FAR_MAX_CALL];
    far_chain servers;
    far_mutex serving;    /* guards all grants, and each server's connection */
    far_chain remappable; /* grants of GPU memory that may be remapped */
    far_task patrol;
    atomic_bool patrolling;
} far_rdma;

/* What the backend knows of one of the agent's regions. The struct is made on first use. */
typedef struct far_rdma_region {
    far_chain grants;         /* under `serving` */
    _Atomic uint32_t nearest; /* mask of the nearest ports; 0 until that is known */
} far_rdma_region;

/* The caller must have entered the region. Returns null if memory has run out. */
far_rdma_region *far_rdma_region_of(const far_rdma *rdma, far_region *region);

static inline uint64_t far_rdma_end_pack(far_rdma_end end)
{
    return (uint64_t)end.sequence << 32 | end.number;
}

static inline far_rdma_end far_rdma_end_unpack(uint64_t word)
{
    return (far_rdma_end){word & 0xffffff, word >> 32 & 0xffffff};
}

/* grant.c: looks every 100 ms for GPU memory that is registered with a card and that the program
 * has unmapped. */
void far_rdma_patrol(far_task *task);

static inline void far_rdma_begin_patrol(far_rdma *rdma)
{
    if (!atomic_load(&rdma->patrolling) && !atomic_exchange(&rdma->patrolling, true))
        far_loop_defer(rdma->serving_loop, &rdma->patrol, 100 * FAR_MILLISECOND);
}

/* server.c. The last two run on the serving loop, with the backend as their argument. */
far_status far_rdma_serving_start(far_rdma *rdma);
void far_rdma_serving_revoke(void *argument);
void far_rdma_serving_stop(void *argument);

#endif
