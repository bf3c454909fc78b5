/* A window: one rank's memory, and what it knows of the others'. It owns no connection, no worker
 * and no address. */
#ifndef FAR_WINDOW_WINDOW_H
#define FAR_WINDOW_WINDOW_H

#include "base/rwlock.h"
#include "core/aperture.h"
#include "window/board.h"
#include "window/group.h"

/* One rank's part. */
typedef struct far_target {
    far_region_view view; /* zero if it has none */
    uint64_t length;      /* less than the view's if a board follows */

    /* direct.c explains these. The pointers change under the window's `apertures`. */
    far_aperture *_Atomic aperture; /* the first, until there is a later one */
    far_aperture *first;
    far_aperture *later;
    atomic_bool distant; /* it will get no further aperture */

    /* Changed under the hub's lock. */
    _Atomic uint8_t loss; /* the status of this rank's first write there that failed */
    bool untold;          /* no collective call has told that rank of the latest one */
    bool unlock_failed;   /* this rank could not leave the loss with the lock there */

    uint16_t tag;
} far_target;

struct far_window {
    far_group *group; /* held */
    far_hub *hub;
    uint32_t epoch;
    bool dynamic;
    far_circle circle;
    _Atomic size_t requests; /* on any desk */
    _Atomic uint8_t loss;    /* the first of any target */

    far_region *region; /* held; null if this rank has no part */
    void *allocation;
    far_board *board; /* in that */

    /* Under the hub's lock. */
    far_region **attached; /* held, and sorted by address */
    size_t attached_count;
    size_t attached_capacity;
    far_chain lockers;  /* in the order of asking */
    far_chain grants;   /* the locks that this rank got by calls */
    far_chain strays;   /* its tickets that it has given up, and could not withdraw */
    far_loss lock_loss; /* what an unlock has left here */
    far_chain untold_node;

    _Atomic uint64_t last_ticket;
    far_rwlock apertures;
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

/* ---- direct.c ---- */

far_aperture *far_target_enter_slowly(far_window *window, uint32_t rank, unsigned worker);

/* Enters the rank's aperture, which the caller must not use once it has left. Gives null if that is
 * missing or shut. Operations then go by call, which connects or says why it cannot. */
static inline far_aperture *far_target_enter(far_window *window, uint32_t rank, unsigned worker)
{
    far_target *target = &window->targets[rank];
    far_aperture *aperture = atomic_load_explicit(&target->aperture, memory_order_acquire);
    if (FAR_UNLIKELY(!aperture || !far_aperture_enter(aperture, worker)))
        return atomic_load_explicit(&target->distant, memory_order_relaxed)
                   ? NULL
                   : far_target_enter_slowly(window, rank, worker);
    return aperture;
}

bool far_target_is_direct(far_window *window, uint32_t rank);
void far_target_close(far_target *target);

/* ---- pending.c ---- */

/* The request of an operation that was complete at once. */
far_request *far_request_done(void);

typedef enum far_effect {
    FAR_READS,
    FAR_WRITES,
    FAR_WRITES_A_COPY, /* the caller's memory is no longer needed */
} far_effect;

/* Posts the transfer and takes it over, also if it fails. `request` may be null. */
far_status far_pending_start(far_window *window, uint32_t rank, far_transfer *transfer,
                             far_effect effect, far_request **request);

/* Cancels the window's operations, and forgets their failures. */
void far_pending_cancel(far_window *window);

/* ---- lock.c ---- */

far_status far_lock_answer(far_hub *hub, const far_ask *ask);
void far_lockers_free(far_window *window);

#endif
