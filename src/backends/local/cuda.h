/* The `cuda` path. The destination's process has a GPU do the copy, straight from the source if it
 * can address that: GPU memory by importing it, and an allocation by pinning a mapping of it. Any
 * other source is *relayed*: its own process copies it into the lane, as on `ring`.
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
    far_chain node; /* among the process's agents */
    far_gate holdings;
    _Atomic uint32_t unclosed; /* imports that were forgotten and are still mapped */
    _Atomic uint32_t returns;  /* grows whenever a loan ends; deregistering sleeps on it */

    far_mutex lock;
    far_table spans;   /* by address */
    far_pool *janitor; /* one thread, from its first use on */
    far_chain idle_pulls;
    unsigned idle_count;
    struct far_fabric_export *fabric_exports[FAR_FABRIC_EXPORTS];
} far_cuda_agent;

/* The allocations that a GPU region touches. They are lent whole, and until no region is left. */
typedef struct far_gpu_span {
    struct far_gpu_span *next; /* at the same address */
    far_region_view view;      /* `span` has its first region's generation, so it never repeats */
    size_t regions;
} far_gpu_span;

/* A part of an end. */
typedef struct far_cuda_end {
    bool sibling; /* the other agent is in this process, so its regions are entered like our own */
    void (*settled)(struct far_end *end); /* the initiator's: a loan is whole, or has failed */

    /* Under the end's lock. */
    far_table lent;     /* by span */
    far_table imported; /* by span */
    far_table aliases;  /* by allocation, with 0 for the lane */
    far_chain imports;  /* all that point at this end, forgotten ones too */
    far_chain exports;  /* under way */
    bool sluggish;      /* the other has not returned a loan in time, and none since */
    atomic_bool refusals;
    uint64_t last_serial;
    far_task patrol; /* looks for lent memory that has been unmapped */

    /* The initiator's, also under the lock. One check is under way at a time. */
    uint64_t checks_wanted;
    uint64_t checks_sent;
    _Atomic uint64_t checks_answered;
    _Atomic(struct far_bounce *) bounce;
    atomic_bool bounce_denied;
    unsigned bounce_taken; /* a bit for each part */

    /* A pull keeps its end up, so it needs no `use`. */
    far_mutex lock;
    far_chain pulls; /* those that no thread is advancing */
    far_task helper; /* advances them for a loop; it counts as a pull while it is queued */
    _Atomic uint32_t pulling;
    _Atomic uint32_t staging; /* pulls with work for the processor */
    atomic_bool closing;
} far_cuda_end;

/* ---- cuda_hold.c --------------------------------------------------------------------------- */

far_status far_cuda_open(struct far_local *local);
void far_cuda_close(struct far_local *local); /* after a failed open too */

/* For GPU regions. Open sets the view's `span`. */
far_status far_cuda_open_region(struct far_local *local, far_region *region);
void far_cuda_close_region(struct far_local *local, far_region *region);

void far_cuda_end_init(far_cuda_end *cuda);
void far_cuda_end_meet(struct far_end *end);
void far_cuda_end_stop(struct far_end *end); /* on the loop, after far_cuda_drain */

/* Enters a region of the other agent of a sibling end. */
far_status far_cuda_enter_sibling(const struct far_end *end, uint64_t key, far_region **region);

/* The thread for driver calls that may take seconds. Null if it cannot be started. */
far_pool *far_cuda_janitor(struct far_local *local);

/* Another process's memory, as the driver knows it. The driver lets go of that only once the GPU
 * has nothing queued, so the last reference hands `task` to the janitor. */
typedef struct far_holding {
    far_refs refs;
    far_task task;
    struct far_local *local;
} far_holding;

far_status far_holding_begin(far_holding *holding, struct far_local *local,
                             void (*close)(far_task *task));
void far_holding_drop(far_holding *holding);
void far_holding_free(far_holding *holding); /* it is the first field of what was allocated */

/* GPU memory through which an initiator passes its pinned memory on. */
typedef struct far_bounce {
    far_holding holding;
    far_gpu_span span;
} far_bounce;

/* Under `use`. Holds a second mapping of a borrowed allocation, or with 0 of the lane, since a pin
 * may have to outlast the first. Gives FAR_PENDING if the allocation is not borrowed. */
far_status far_cuda_alias(struct far_end *end, uint64_t allocation, far_gpu_host_range *range,
                          far_holding **holding);
void far_cuda_forget_alias(struct far_end *end, uint64_t allocation);

/* ---- cuda_loan.c, cuda_lend.c and cuda_borrow.c -------------------------------------------- */

/* For the initiator, under the end's lock. They see to it that each source is imported for each
 * destination's GPU, and give FAR_PENDING until then, or FAR_REQUEST_DENIED. They give
 * FAR_ERR_STALE for a source that is not mapped, as the owner has found since `posted_at`. */
far_status far_cuda_lend(struct far_end *end, const far_region_table *entered,
                         const far_region_table *destinations);
far_status far_cuda_borrow(struct far_end *end, const far_region_table *sources,
                           const far_region_table *destinations, uint64_t posted_at);

/* Whether an import of one of these has been refused, here or at the other end. */
bool far_cuda_is_refused(struct far_end *end, far_chunk_kind kind, const far_side *sources);

/* Under the end's lock. Holds the import of a region for the GPU `uuid`, or returns null. */
far_holding *far_cuda_import(struct far_end *end, const far_region_view *region,
                             const uint8_t *uuid, far_gpu_end *place);

/* Under the end's lock. Has the owner look whether it has mapped other memory in place of any that
 * it has lent. Once `checks_answered` has reached `*check`, such imports are forgotten. */
far_status far_cuda_ask_check(struct far_end *end, uint64_t *check);
bool far_cuda_import_is_forgotten(const far_holding *holding);

/* On the loop. Gives FAR_ERR_PROTOCOL for a message that is not about GPU memory. */
far_status far_cuda_handle(struct far_end *end, const struct far_parcel *parcel);

/* Asks all importers to unmap a span that has no region left, and waits for that for a bounded
 * time. */
void far_cuda_call_in(struct far_local *local, uint64_t span);

void far_cuda_end_loans(struct far_end *end);

#endif
