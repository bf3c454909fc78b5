/* The backend for agents on one host. The process that owns the destination does the copy.
 *
 * A connection serves one direction: its *initiator* posts transfers, and its *owner* serves them.
 * Each of the two calls the other its *peer*.
 *
 *     rendezvous   finding an agent's socket
 *     control      the page where an agent shows its keys, and that it is alive
 *     endpoint     one side of a connection: its socket, and what it knows of the peer
 *     share        exporting and importing allocations
 *     queue        the shared memory of a connection: requests, and their FIFOs
 *     job          checking and copying a batch of segments
 *     tuner        choosing the faster of two copy methods, such as `cma` and `ring`
 *     link, dial, routing, pull, mapped_window   the initiator
 *     slot, request, answer                      the initiator's requests
 *     server, serve, waiter                      the owner
 *     gpu_ipc/     every transfer that involves GPU memory: see gpu_ipc.h
 *
 * Locks are taken in this order: an endpoint's `use`, the backend's `lock`, an endpoint's
 * `lock`. */
#ifndef FAR_SHM_SHM_H
#define FAR_SHM_SHM_H

#include "backends/shm/control.h"
#include "backends/shm/gpu_ipc/gpu_ipc.h"
#include "backends/shm/rendezvous.h"

#include <farcopy/backend/hash_table.h>
#include <farcopy/backend/sync.h>

/* Indices into the backend table's `paths`. These values are stored in the shared queue. */
enum far_shm_path { FAR_PATH_MAPPED, FAR_PATH_CMA, FAR_PATH_RING, FAR_PATH_CUDA };

#define FAR_PATH_BIT(path) (UINT32_C(1) << (path))

typedef struct far_shm {
    far_agent *agent;
    far_loop *loop;
    const far_agent_options *settings;
    unsigned index;
    uint32_t allowed;
    far_own_control control;
    far_rendezvous rendezvous;
    far_gpu_ipc_agent cuda;

    /* Only the loop's thread uses these fields. */
    far_acceptor *acceptor;
    far_dlist connections;
    /* Server connections that were closed in the middle of an access through a mapped window. */
    far_dlist closed_connections;

    /* The state of waiter.c. Only the loop changes `served`, so it reads that without the lock. */
    far_mutex served_lock;
    far_dlist served;     /* the server connections that are up */
    unsigned last_served; /* a position in that list, from 1 */
    bool leasing;         /* `lease_check` is scheduled */
    bool lease_renewed;   /* a thread has waited since the last check */
    far_task lease_check;

    far_mutex lock;
    far_dlist endpoints;   /* the endpoints that are up */
    far_table allocations; /* the number of regions in each allocation */
} far_shm;

#endif
