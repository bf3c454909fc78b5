/* The initiator's record of one peer, and the routes to it. */
#ifndef FAR_RDMA_INITIATOR_LINK_H
#define FAR_RDMA_INITIATOR_LINK_H

#include "backends/rdma/rdma.h"

typedef struct far_rdma_rail far_rdma_rail;

/* What a transfer's first try has found, as the hint with which it is routed again. The hint is
 * the generation of that route. */
enum far_rdma_hints {
    FAR_RDMA_STAGE_HERE = 1 << 0,
    FAR_RDMA_STAGE_THERE = 1 << 1,
    FAR_RDMA_UNPINNABLE = 1 << 2, /* host memory that a card cannot reach */
};

/* Rails and routes are only ever added, at the front of their lists, so any thread may walk those.
 */
typedef struct far_rdma_link {
    far_rdma *rdma;
    far_link *core;
    far_control *control; /* null if no rail can exist */
    const char *no_path_reason;
    size_t remote_count;
    far_rdma_address remote_ports[FAR_RDMA_PORTS];
    far_rdma_nearness *nearness; /* of the peer's memory; null unless its ports' locations differ */

    far_rdma_rail *_Atomic rails;
    struct far_rdma_route *_Atomic routes;
    _Atomic unsigned pollers;
    far_gate helpers;                /* entered for each task that another thread runs for a rail */
    atomic_bool has_worked;          /* a chunk has been moved */
    atomic_bool has_news;            /* the next update wakes the transfers that wait for a route */
    _Atomic uint64_t verified_epoch; /* of metadata that has not outlived the present client */
    far_task update;
    far_task retry;

    far_mutex lock; /* for adding a route, and for the next two fields */
    far_dlist inquiries;
    char cause[FAR_MESSAGE_BYTES]; /* of the last failure of a rail */

    /* Only the loop uses these. */
    far_dlist node;
    bool has_client;
    bool closing;
    unsigned rail_count;
} far_rdma_link;

static inline const char *far_rdma_peer_name(const far_rdma_link *link)
{
    return far_link_identity(link->core)->name;
}

/* Has the loop update the routes, after a rail has come up, failed or closed. */
static inline void far_rdma_link_announce(far_rdma_link *link)
{
    atomic_store(&link->has_news, true);
    far_loop_defer(link->rdma->loop, &link->update, 0);
}

/* routes.c. Updating starts the rails that are needed and tells the core which are up. It and
 * failing run on the loop. */
void far_rdma_routes_update(far_task *task);
void far_rdma_routes_retry(far_task *task);
void far_rdma_routes_fail(far_rdma_link *link, const far_error *error);
void far_rdma_routes_free(far_rdma_link *link);

#endif
