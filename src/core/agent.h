/* The agent: the root of every other object. */
#ifndef FAR_CORE_AGENT_H
#define FAR_CORE_AGENT_H

#include "core/backends.h"
#include "core/call.h"
#include "core/metrics.h"
#include "core/peer.h"
#include "core/reassembly.h"
#include "core/serving.h"
#include "core/session.h"
#include "core/worker.h"
#include "memory/staging.h"
#include "util/fork.h"
#include "util/pool.h"
#include "util/spin_policy.h"

struct far_agent {
    far_workers workers; /* first, for its alignment */

    /* Peers hold references, and lists hold peers, so this struct outlives far_agent_destroy. */
    far_refs refs;
    far_gate open; /* closed before the backends are */
    uint32_t fork_epoch;
    far_agent_options options;
    cpu_set_t cpus;
    uint64_t spin; /* the option, with 0 for off */
    far_spin_policy spin_policy;

    far_loop *loop;
    far_pool *pool;
    far_staging *staging;
    far_backends backends;
    struct far_network *network; /* the network layer's, or null */
    far_queue *queue;
    far_mutex queues_lock; /* taken before a queue's */
    far_dlist queues;      /* `queue` and all others; each holds a reference to the agent */
    far_metrics_socket metrics_socket;

    far_peer *self; /* has the agent's identity, addresses and regions */
    far_peers peers;
    far_sessions sessions;
    far_reassemblies reassemblies;
    _Atomic uint64_t outbox_memory; /* bytes in all peers' outboxes */
    far_service *_Atomic service;
    far_serving_lease lease;

    far_mutex closing_regions; /* held throughout far_regions_close */

    /* Under the lock of self's regions. */
    uint64_t generation;        /* of the newest region */
    uint32_t slots_used;        /* no key has a slot this high */
    far_region *last_enclosing; /* the region around the last view, or null */
    uint32_t *free_slots;
    size_t free_slot_count;
    size_t free_slot_capacity;
    far_table file_numbers; /* what descriptors' numbers mean in blocks; see core/file_ids.h */
};

/* Returns from a public call unless `handle`, which has a `fork_epoch`, was made in this
 * process. */
#define FAR_CHECK_HANDLE(handle)                                                                   \
    do {                                                                                           \
        FAR_REQUIRE(handle);                                                                       \
        FAR_TRY(far_fork_check((handle)->fork_epoch));                                             \
    } while (0)

void far_agent_drop(far_agent *agent);

#endif
