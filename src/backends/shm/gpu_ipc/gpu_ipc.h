/* The `cuda` path. The destination's process has a GPU do the copy. The GPU reads the source
 * directly if that process can address it: GPU memory by importing it, and an allocation by pinning
 * a mapping of it. Any other source is *relayed*: its own process copies it into the shared queue,
 * as on `ring`.
 *
 *     state.c    what an agent keeps, and releasing it without waiting for the GPU
 *     share.c    sharing GPU memory, with export.c and import.c for the two sides
 *     pull.c     GPU copies that are in flight
 *     bounce.c   writes from pinned memory
 *     fabric.c   reads from other hosts of an NVLink domain
 *     link.c     the initiator's routes and chunks */
#ifndef FAR_SHM_GPU_IPC_GPU_IPC_H
#define FAR_SHM_GPU_IPC_GPU_IPC_H

#include <farcopy/backend/dlist.h>
#include <farcopy/backend/gpu_move.h>
#include <farcopy/backend/hash_table.h>
#include <farcopy/backend/link.h>
#include <farcopy/backend/sync.h>

struct far_shm_endpoint;
struct far_shm;
struct far_shm_packet;

#define FAR_FABRIC_EXPORTS 16 /* that are under way, or wait to be fetched */

/* A part of the backend. */
typedef struct far_gpu_ipc_agent {
    far_dlist node; /* in the process's list of agents */
    far_gate resources;
    /* Makes the driver calls that may take seconds: unmapping, pinning and loading kernels. */
    far_work_queue slow_calls;
    /* The number of imports that were revoked and are still mapped. */
    _Atomic uint32_t pending_unmaps;
    /* Grows whenever an importer releases an export. Deregistering sleeps on this word. */
    _Atomic uint32_t releases;

    far_mutex lock;
    far_table spans; /* by address */
    far_dlist idle_pulls;
    unsigned idle_count;
    struct far_fabric_export *fabric_exports[FAR_FABRIC_EXPORTS];
} far_gpu_ipc_agent;

/* A span is the whole of the GPU allocations that a region touches. A span is exported whole, and
 * stays exported until it has no region left. */
typedef struct far_gpu_span {
    struct far_gpu_span *next; /* another span at the same address */
    /* `view.span` includes the generation of the span's first region, so it never repeats. */
    far_region_view view;
    size_t regions;
} far_gpu_span;

/* The state of the `cuda` path for one endpoint. It is a member of far_shm_endpoint. */
typedef struct far_gpu_ipc_endpoint {
    /* The peer is an agent of this process, so its regions are entered like this agent's own. */
    bool sibling;
    /* Set only at the initiator. It is called when an export or import is ready or has failed. */
    void (*on_share_change)(struct far_shm_endpoint *endpoint);

    /* The endpoint's lock protects these fields. */
    far_table exported; /* by span */
    far_table imported; /* by span */
    far_table aliases;  /* keyed by allocation; key 0 is the shared queue */
    /* All imports that point at this endpoint, including revoked ones. */
    far_dlist imports;
    far_dlist exports;
    far_dlist export_jobs; /* the exports being prepared */
    /* The peer has failed to release an export in time, and has released none since. */
    bool slow_to_release;
    atomic_bool refusals;
    uint64_t last_serial;
    /* Looks for exported memory that the program has unmapped. */
    far_task remap_scan;

    /* Only the initiator uses these fields, also under the endpoint's lock. One remap check is in
     * flight at a time. */
    uint64_t checks_wanted;
    uint64_t checks_sent;
    _Atomic uint64_t checks_answered;
    _Atomic(struct far_bounce *) bounce;
    atomic_bool bounce_denied;
    unsigned bounce_taken; /* a bit for each part in use */

    /* These fields track the pulls. A pull keeps its endpoint from stopping, so it does not need to
     * hold `use`. */
    far_mutex lock;
    far_dlist pulls; /* the pulls that no thread is advancing */
    /* Advances the pulls on behalf of a loop. The task counts in `pulling` while it is queued. */
    far_task helper;
    _Atomic uint32_t pulling;
    /* The number of pulls that have work for the processor. */
    _Atomic uint32_t staging;
    atomic_bool closing;
} far_gpu_ipc_endpoint;

/* ---- state.c ---- */

void far_gpu_ipc_open(struct far_shm *shm);
void far_gpu_ipc_close(struct far_shm *shm);

/* These two are called for GPU regions. Opening sets the `span` of the region's view. */
far_status far_gpu_ipc_open_region(struct far_shm *shm, far_region *region);
void far_gpu_ipc_close_region(struct far_shm *shm, far_region *region);

void far_gpu_ipc_endpoint_init(far_gpu_ipc_endpoint *cuda);
void far_gpu_ipc_endpoint_attach(struct far_shm_endpoint *endpoint);
void far_gpu_ipc_endpoint_stop(
    struct far_shm_endpoint *endpoint); /* on the loop, once all pulls have ended */

/* Enters a region of the peer, which must be an agent of this process. */
far_status far_gpu_ipc_enter_sibling(const struct far_shm_endpoint *endpoint, uint64_t key,
                                     far_region **region);

/* A reference-counted driver resource: an import, an alias or a bounce buffer. The driver releases
 * such a resource only once the GPU has nothing queued, so dropping the last reference schedules
 * `task` on `slow_calls`. */
typedef struct far_gpu_resource {
    far_refs refs;
    far_task task;
    struct far_shm *shm;
} far_gpu_resource;

void far_gpu_resource_init(far_gpu_resource *resource, struct far_shm *shm,
                           void (*close)(far_task *task));
void far_gpu_resource_drop(far_gpu_resource *resource);
/* Frees the heap object whose first member is the resource. */
void far_gpu_resource_free(far_gpu_resource *resource);

/* A GPU buffer through which an initiator passes its pinned memory to the owner. */
typedef struct far_bounce {
    far_gpu_resource resource;
    far_gpu_span span;
} far_bounce;

/* Takes a reference to an *alias*: a second mapping of an imported allocation, or of the shared
 * queue if `allocation` is 0. An alias is needed because a pin may outlast the first mapping. The
 * caller holds `use`. Returns FAR_PENDING if the allocation is not imported. */
far_status far_gpu_ipc_alias(struct far_shm_endpoint *endpoint, uint64_t allocation,
                             far_gpu_host_range *range, far_gpu_resource **resource);
void far_gpu_ipc_remove_alias(struct far_shm_endpoint *endpoint, uint64_t allocation);

/* ---- share.c, export.c and import.c ---- */

/* Arranges that each source of a batch is imported for each destination's GPU. The initiator calls
 * this under the endpoint's lock, and has entered the sources of a write. Returns FAR_PENDING until
 * then, or FAR_REQUEST_DENIED if an import is refused. Returns FAR_ERR_STALE for a source that is
 * not mapped, which for a read the owner must have found since the post. */
far_status far_gpu_ipc_share_sources(struct far_shm_endpoint *endpoint, const far_chunk *chunk,
                                     const far_batch *batch);

/* Returns whether this process or the peer has refused to share one of these sources. */
bool far_gpu_ipc_is_refused(struct far_shm_endpoint *endpoint, far_chunk_kind kind,
                            const far_side *sources);

/* Takes a reference to the import of a region for the GPU `uuid`, or returns null if that import is
 * not ready. The caller holds the endpoint's lock. */
far_gpu_resource *far_gpu_ipc_hold_import(struct far_shm_endpoint *endpoint,
                                          const far_region_view *region, const uint8_t *uuid,
                                          far_gpu_region *place);

/* Asks the owner to check whether it has mapped other memory in place of any that it has exported.
 * Once `checks_answered` has reached `*check`, the imports of such memory have been revoked. The
 * caller holds the endpoint's lock. */
far_status far_gpu_ipc_request_check(struct far_shm_endpoint *endpoint, uint64_t *check);
bool far_gpu_ipc_import_is_revoked(const far_gpu_resource *resource);

/* Handles a message on the loop. Returns FAR_ERR_PROTOCOL if it is not about GPU memory. */
far_status far_gpu_ipc_handle(struct far_shm_endpoint *endpoint, struct far_shm_packet *packet);

/* Asks all importers to unmap a span that has no region left, and waits a bounded time for them to
 * do so. */
void far_gpu_ipc_revoke_exports(struct far_shm *shm, uint64_t span);

#endif
