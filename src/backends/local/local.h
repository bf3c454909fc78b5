/* The backend for agents on one host. The process that owns the destination does the copy.
 *
 * A connection serves one direction: its *initiator* posts transfers, and its *owner* serves them.
 *
 *     rendezvous   finding an agent's socket
 *     control      the page where an agent shows its keys, and that it is alive
 *     end          one end of a connection: messages, and what it knows of the other process
 *     share        lending and mapping allocations
 *     lane         the shared memory of a connection: requests, and their queues
 *     job          checking and copying a batch of segments
 *     race         timing `cma` against `ring`
 *     link, dial, choose, pull, request, aperture   the initiator
 *     guest, serve                        the owner
 *     cuda_*                              all that has a GPU at one end: see cuda.h
 *
 * Locks, in the order in which they are taken: an end's `use`, the backend's, an end's `lock`. */
#ifndef FAR_LOCAL_LOCAL_H
#define FAR_LOCAL_LOCAL_H

#include "backends/local/control.h"
#include "backends/local/cuda.h"
#include "backends/local/rendezvous.h"
#include "base/acceptor.h"
#include "base/sync.h"
#include "base/table.h"

/* Indices into the table's `paths`. The numbers cross the lane. */
enum far_local_path { FAR_PATH_MAPPED, FAR_PATH_CMA, FAR_PATH_RING, FAR_PATH_CUDA };

#define FAR_PATH_BIT(path) (UINT32_C(1) << (path))

typedef struct far_local {
    far_agent *agent;
    far_loop *loop;
    const far_agent_options *settings;
    unsigned index;
    uint32_t allowed;
    far_own_control control;
    far_rendezvous rendezvous;
    far_cuda_agent cuda;

    /* The loop's thread alone. */
    far_acceptor *acceptor;
    far_chain guests;
    far_chain lingering; /* dismissed in the midst of an access through an aperture */

    far_mutex lock;
    far_chain ends;        /* those that are connected */
    far_table allocations; /* how many regions lie in each */
} far_local;

#endif
