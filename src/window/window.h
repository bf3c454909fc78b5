/* A window: one rank's memory, and what it knows of the others'. It owns no connection, no worker
 * and no address. */
#ifndef FAR_WINDOW_WINDOW_H
#define FAR_WINDOW_WINDOW_H

#include "core/aperture.h"
#include "window/board.h"
#include "window/group.h"

/* One rank's part. */
typedef struct far_target {
    far_region_view view; /* zero if it has none */
    uint64_t length;      /* less than the view's if a board follows */
    far_aperture *_Atomic aperture;
    atomic_bool distant; /* it will never have an aperture */
    uint16_t tag;
} far_target;

struct far_window {
    far_group *group; /* held */
    far_hub *hub;
    uint32_t epoch;
    bool dynamic;
    far_circle circle;
    _Atomic size_t requests; /* on any desk */

    far_region *region; /* held; null if this rank has no part */
    void *allocation;
    far_board *board; /* in that */

    /* Under the hub's lock. */
    far_region **attached; /* held, and sorted by address */
    size_t attached_count;
    size_t attached_capacity;
    far_chain lockers; /* in the order of asking */
    far_chain grants;  /* the locks that this rank got by calls */
    far_chain strays;  /* its tickets that it has given up, and could not withdraw */

    _Atomic uint64_t last_ticket;
    far_target targets[];
};

/* ---- window.c ---- */

/* Asks a rank of a dynamic window what is attached around a range. */
far_status far_window_look_up(far_window *window, uint32_t rank, uint64_t address, uint64_t length,
                              far_region_view *view);
far_status far_window_answer_look_up(far_hub *hub, const far_ask *ask);

/* Under the hub's lock. */
far_status far_window_find(far_hub *hub, uint64_t id, far_window **window);

/* ---- access.c ---- */

far_status far_access_answer(far_hub *hub, const far_ask *ask);

/* Null while the rank has none. Until then operations go by call, which also connects. */
far_aperture *far_target_open(far_window *window, uint32_t rank);

/* Enters the rank's aperture. Gives null if that is missing or shut, and a call then says why. */
static inline far_aperture *far_target_enter(far_window *window, uint32_t rank, unsigned worker)
{
    far_target *target = &window->targets[rank];
    far_aperture *aperture = atomic_load_explicit(&target->aperture, memory_order_acquire);
    if (FAR_UNLIKELY(!aperture) && (atomic_load_explicit(&target->distant, memory_order_relaxed) ||
                                    !(aperture = far_target_open(window, rank))))
        return NULL;
    return FAR_UNLIKELY(!far_aperture_enter(aperture, worker)) ? NULL : aperture;
}

/* ---- pending.c ---- */

/* The request of an operation that was complete at once. */
far_request *far_request_done(void);

/* Posts the transfer and takes it over, also if it fails. `copied` says that the caller's memory is
 * no longer needed. `request` may be null. */
far_status far_pending_start(far_window *window, uint32_t rank, far_transfer *transfer, bool copied,
                             far_request **request);

/* Cancels the window's operations, and forgets their failures. */
void far_pending_cancel(far_window *window);

/* ---- lock.c ---- */

far_status far_lock_answer(far_hub *hub, const far_ask *ask);
void far_lockers_free(far_window *window);

#endif
