/* A window holds this rank's exposed memory and describes that of the other ranks. It owns no
 * connection, no worker and no address. */
#ifndef FAR_WINDOW_WINDOW_H
#define FAR_WINDOW_WINDOW_H

#include "core/mapped_window.h"
#include "group/group.h"
#include "window/sync_words.h"

#include <farcopy/backend/rwlock.h>

/* One rank's part of the window. */
typedef struct far_target {
    far_region_view view; /* zero if the rank exposes nothing */
    uint64_t length;      /* less than the view's length if sync words follow */

    /* direct.c explains these fields. The pointers change under the window's `mappings_lock`. */
    far_mapped_window *_Atomic mapping; /* equals `first`, or null once `later` is set */
    far_mapped_window *first;
    far_mapped_window *later;
    atomic_bool unmappable; /* no further mapping will be attempted */

    /* These fields change under the RMA state's lock. */
    _Atomic uint8_t loss; /* the status of this rank's first failed write to the target */
    bool unreported;      /* no collective call has reported the latest loss to the target */
    bool unlock_failed;   /* the unlock that carried the loss to the target failed */

    uint16_t tag;
} far_target;

struct far_window {
    far_group *group; /* holds a reference */
    far_rma_state *rma;
    uint32_t fork_epoch;
    bool dynamic;
    far_collective collective;
    _Atomic size_t requests; /* the number on all pending lists */
    _Atomic uint8_t loss;    /* the status of the first loss at any target */

    far_region *region; /* holds a reference; null if this rank has no part */
    void *allocation;
    far_sync_words *sync_words; /* inside `allocation`, or null */

    /* These fields are protected by the RMA state's lock. */
    far_region **attached; /* references, sorted by address */
    size_t attached_count;
    size_t attached_capacity;
    far_dlist lock_queue; /* lock requests for this rank's part, oldest first */
    far_dlist grants;     /* this rank's tickets that were granted by calls */
    far_dlist abandoned;  /* this rank's tickets that it gave up but could not withdraw */
    far_loss lock_loss;   /* a loss that an unlock has delivered to this rank */
    far_dlist unreported_node;

    _Atomic uint64_t last_ticket;
    far_rwlock mappings_lock;
    far_target targets[];
};

/* ---- window.c ---- */

/* Asks a rank of a dynamic window for the attached region that contains a range. */
far_status far_window_look_up(far_window *window, uint32_t rank, uint64_t address, uint64_t length,
                              far_region_view *view);
far_status far_window_answer_look_up(far_rma_state *rma, const far_rma_call *call);

/* The caller holds the RMA state's lock. */
far_status far_window_find(far_rma_state *rma, uint64_t id, far_window **window);

/* ---- access.c ---- */

far_status far_access_answer(far_rma_state *rma, const far_rma_call *call);

/* ---- direct.c ---- */

far_mapped_window *far_target_enter_slow_path(far_window *window, uint32_t rank, unsigned worker);

/* Enters the mapping of the rank's part, which the caller must not use after leaving it. Returns
 * null if the mapping is missing or closed to access. The operation then goes through the core,
 * which connects or reports why it cannot. */
static inline far_mapped_window *far_target_enter(far_window *window, uint32_t rank,
                                                  unsigned worker)
{
    far_target *target = &window->targets[rank];
    far_mapped_window *mapping = atomic_load_explicit(&target->mapping, memory_order_acquire);
    if (FAR_UNLIKELY(!mapping || !far_mapped_window_enter(mapping, worker)))
        return atomic_load_explicit(&target->unmappable, memory_order_relaxed)
                   ? NULL
                   : far_target_enter_slow_path(window, rank, worker);
    return mapping;
}

bool far_target_is_direct(far_window *window, uint32_t rank);
void far_target_close(far_target *target);

/* ---- pending.c ---- */

/* Returns the shared request that stands for any operation that completed at once. */
far_request *far_request_done(void);

typedef enum far_effect {
    FAR_READS,
    FAR_WRITES,
    FAR_WRITES_A_COPY, /* the caller's memory is no longer needed */
} far_effect;

/* Posts the transfer and takes ownership of it, even on failure. `request` may be null. */
far_status far_pending_start(far_window *window, uint32_t rank, far_transfer *transfer,
                             far_effect effect, far_request **request);

/* Cancels the window's operations, and forgets their failures. */
void far_pending_cancel(far_window *window);

/* ---- lock.c ---- */

far_status far_lock_answer(far_rma_state *rma, const far_rma_call *call);
void far_lock_tickets_free(far_window *window);

#endif
