/* The `cuda` path. The destination's process has a GPU do the copy. The GPU reads the source
 * directly if that process can address it: GPU memory by importing it, and an allocation by pinning
 * a mapping of it. Any other source is *relayed*: its own process copies it into the shared queue,
 * as on `ring`.
 *
 *     cuda_hold   what an agent keeps, and letting go of it without waiting for the GPU
 *     cuda_loan   the loans of GPU memory, with cuda_lend and cuda_borrow for their two sides
 *     cuda_pull   copies that are under way
 *     cuda_bounce writes from pinned memory
 *     cuda_fabric reads from other hosts
 *     cuda_link   the initiator: its routes, and its chunks */
#ifndef FAR_LOCAL_CUDA_H
#define FAR_LOCAL_CUDA_H

#include "base/chain.h"
#include "base/pool.h"
#include "base/sync.h"
#include "base/table.h"
#include "memory/gpu_move.h"

struct far_end;
struct far_local;
struct far_parcel;

#define FAR_FABRIC_EXPORTS 16 /* that are under way, or wait to be fetched */

/* A part of the backend. */
typedef struct far_cuda_agent {
    far_chain node; /* in the process's list of agents */
    far_gate holdings;
    /* The number of imports that were revoked and are still mapped. */
    _Atomic uint32_t unclosed;
    /* Grows whenever an importer releases an export. Deregistering sleeps on this word. */
    _Atomic uint32_t returns;

    far_mutex lock;
    far_table spans;   /* by address */
    far_pool *janitor; /* one thread, started on first use */
    far_chain idle_pulls;
    unsigned idle_count;
    struct far_fabric_export *fabric_exports[FAR_FABRIC_EXPORTS];
} far_cuda_agent;

/* A span is the whole of the GPU allocations that a region touches. A span is exported whole, and
 * stays exported until it has no region left. */
typedef struct far_gpu_span {
    struct far_gpu_span *next; /* another span at the same address */
    /* `view.span` includes the generation of the span's first region, so it never repeats. */
    far_region_view view;
    size_t regions;
} far_gpu_span;

/* The state of the `cuda` path for one endpoint. It is a member of far_shm_endpoint. */
typedef struct far_cuda_end {
    /* The peer is an agent of this process, so its regions are entered like this agent's own. */
    bool sibling;
    /* Set only at the initiator. It is called when an export or import is ready or has failed. */
    void (*settled)(struct far_end *end);

    /* The endpoint's lock protects these fields. */
    far_table lent;     /* by span */
    far_table imported; /* by span */
    far_table aliases;  /* keyed by allocation; key 0 is the shared queue */
    /* All imports that point at this endpoint, including revoked ones. */
    far_chain imports;
    far_chain exports; /* the exports being prepared */
    /* The peer has failed to release an export in time, and has released none since. */
    bool sluggish;
    atomic_bool refusals;
    uint64_t last_serial;
    /* Looks for exported memory that the program has unmapped. */
    far_task patrol;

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
    far_chain pulls; /* the pulls that no thread is advancing */
    /* Advances the pulls on behalf of a loop. The task counts in `pulling` while it is queued. */
    far_task helper;
    _Atomic uint32_t pulling;
    /* The number of pulls that have work for the processor. */
    _Atomic uint32_t staging;
    atomic_bool closing;
} far_cuda_end;

/* ---- state.c ---- */

far_status far_cuda_open(struct far_local *local);
void far_cuda_close(struct far_local *local); /* also after a failed open */

/* These two are called for GPU regions. Opening sets the `span` of the region's view. */
far_status far_cuda_open_region(struct far_local *local, far_region *region);
void far_cuda_close_region(struct far_local *local, far_region *region);

void far_cuda_end_init(far_cuda_end *cuda);
void far_cuda_end_meet(struct far_end *end);
void far_cuda_end_stop(struct far_end *end); /* on the loop, once all pulls have ended */

/* Enters a region of the peer, which must be an agent of this process. */
far_status far_cuda_enter_sibling(const struct far_end *end, uint64_t key, far_region **region);

/* Returns the thread for driver calls that may take seconds (unmapping, pinning and loading
 * kernels), or null if that thread cannot be started. */
far_pool *far_cuda_janitor(struct far_local *local);

/* A reference-counted driver resource: an import, an alias or a bounce buffer. The driver releases
 * such a resource only once the GPU has nothing queued, so dropping the last reference schedules
 * `task` on the unmap thread. */
typedef struct far_holding {
    far_refs refs;
    far_task task;
    struct far_local *local;
} far_holding;

far_status far_holding_begin(far_holding *holding, struct far_local *local,
                             void (*close)(far_task *task));
void far_holding_drop(far_holding *holding);
/* Frees the heap object whose first member is the resource. */
void far_holding_free(far_holding *holding);

/* A GPU buffer through which an initiator passes its pinned memory to the owner. */
typedef struct far_bounce {
    far_holding holding;
    far_gpu_span span;
} far_bounce;

/* Takes a reference to an *alias*: a second mapping of an imported allocation, or of the shared
 * queue if `allocation` is 0. An alias is needed because a pin may outlast the first mapping. The
 * caller holds `use`. Returns FAR_PENDING if the allocation is not imported. */
far_status far_cuda_alias(struct far_end *end, uint64_t allocation, far_gpu_host_range *range,
                          far_holding **holding);
void far_cuda_forget_alias(struct far_end *end, uint64_t allocation);

/* ---- share.c, export.c and import.c ---- */

/* The initiator calls these two under the endpoint's lock, for a write and for a read. They arrange
 * that each source is imported for each destination's GPU. They return FAR_PENDING until then, or
 * FAR_REQUEST_DENIED if an import is refused. They return FAR_ERR_STALE for a source that is not
 * mapped, which for a read the owner must have found since `posted_at`. */
far_status far_cuda_lend(struct far_end *end, const far_region_table *entered,
                         const far_region_table *destinations);
far_status far_cuda_borrow(struct far_end *end, const far_region_table *sources,
                           const far_region_table *destinations, uint64_t posted_at);

/* Returns whether this process or the peer has refused to share one of these sources. */
bool far_cuda_is_refused(struct far_end *end, far_chunk_kind kind, const far_side *sources);

/* Takes a reference to the import of a region for the GPU `uuid`, or returns null if that import is
 * not ready. The caller holds the endpoint's lock. */
far_holding *far_cuda_import(struct far_end *end, const far_region_view *region,
                             const uint8_t *uuid, far_gpu_end *place);

/* Asks the owner to check whether it has mapped other memory in place of any that it has exported.
 * Once `checks_answered` has reached `*check`, the imports of such memory have been revoked. The
 * caller holds the endpoint's lock. */
far_status far_cuda_ask_check(struct far_end *end, uint64_t *check);
bool far_cuda_import_is_forgotten(const far_holding *holding);

/* Handles a message on the loop. Returns FAR_ERR_PROTOCOL if it is not about GPU memory. */
far_status far_cuda_handle(struct far_end *end, const struct far_parcel *parcel);

/* Asks all importers to unmap a span that has no region left, and waits a bounded time for them to
 * do so. */
void far_cuda_call_in(struct far_local *local, uint64_t span);

void far_cuda_end_loans(struct far_end *end);

#endif
