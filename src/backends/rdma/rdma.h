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
#include "net/acceptor.h"
#include "net/listener.h"

#include <farcopy/backend/clock.h>
#include <farcopy/backend/session.h>
#include <farcopy/backend/staging.h>

typedef struct far_rdma {
    far_agent *agent;
    unsigned index;
    bool tls;
    far_net_listener listener;
    size_t port_count;
    far_rdma_port ports[FAR_RDMA_PORTS];
    far_rdma_location locations[FAR_RDMA_PORTS]; /* of the ports */
    bool locations_differ;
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
    far_dlist servers;
    far_mutex serving;    /* guards all grants, and each server's connection */
    far_dlist remappable; /* grants of GPU memory that may be remapped */
    far_task remap_check;
    atomic_bool remap_check_scheduled;
} far_rdma;

/* What the backend knows of one of the agent's regions. The struct is made on first use. */
typedef struct far_rdma_region {
    far_dlist grants;         /* under `serving` */
    _Atomic uint32_t nearest; /* mask of the nearest ports; 0 until that is known */
} far_rdma_region;

/* The caller must have entered the region. Returns null if memory has run out. */
far_rdma_region *far_rdma_region_of(const far_rdma *rdma, far_region *region);

static inline uint64_t far_rdma_qp_info_pack(far_rdma_qp_info end)
{
    return (uint64_t)end.sequence << 32 | end.number;
}

static inline far_rdma_qp_info far_rdma_qp_info_unpack(uint64_t word)
{
    return (far_rdma_qp_info){word & 0xffffff, word >> 32 & 0xffffff};
}

/* grant.c: looks every 100 ms for GPU memory that is registered with a card and that the program
 * has unmapped. */
void far_rdma_check_remaps(far_task *task);

static inline void far_rdma_schedule_remap_check(far_rdma *rdma)
{
    if (!atomic_load(&rdma->remap_check_scheduled) &&
        !atomic_exchange(&rdma->remap_check_scheduled, true))
        far_loop_defer(rdma->serving_loop, &rdma->remap_check, 100 * FAR_MILLISECOND);
}

/* server.c. The last two run on the serving loop, with the backend as their argument. */
far_status far_rdma_serving_start(far_rdma *rdma);
void far_rdma_serving_revoke(void *argument);
void far_rdma_serving_stop(void *argument);

#endif
