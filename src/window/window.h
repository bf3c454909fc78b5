/* A window holds this rank's exposed memory and describes that of the other ranks. It owns no
 * connection, no worker and no address. */
#ifndef FAR_WINDOW_WINDOW_H
#define FAR_WINDOW_WINDOW_H

#include "core/mapped_window.h"
#include "group/group.h"
#include "window/replies.h"
#include "window/sync_words.h"

#include <farcopy/backend/rwlock.h>

/* A region of one rank, and its mapping in this process. direct.c explains the pointers, which
 * change under the window's `mappings_lock`. */
typedef struct far_mapping {
    far_mapped_window *_Atomic current; /* equals `first`, or null once `later` is set */
    atomic_bool unmappable;             /* no further mapping will be attempted */
    far_region_view view;               /* zero if there is no region */
    far_mapped_window *first;
    far_mapped_window *later;
} far_mapping;

typedef struct far_window_batch far_window_batch;

/* Sends the batches that no flush has come for. While it is armed it is inside the agent's gate. */
typedef struct far_batch_timer {
    far_task task;
    far_mutex lock; /* held while the task runs */
    atomic_bool armed;
} far_batch_timer;

/* What this rank knows of one rank of the window. */
typedef struct far_target {
    _Atomic uint8_t deferred_lock; /* the mode of a lock that is yet to be taken, or 0 */
    atomic_bool ordering;          /* ordered atomics may be waiting or in flight */
    _Atomic uint8_t their_loss;    /* the status of a loss that its completion has delivered */

    /* These fields change under the RMA state's lock. */
    _Atomic uint8_t loss; /* the status of this rank's first failed write to the target */
    bool unreported;      /* no collective call has reported the latest loss to the target */
    bool unlock_failed;   /* the unlock that carried the loss to the target failed */

    uint16_t tag;
    _Atomic uint32_t last_call; /* see far_batch_should_collect */

    far_mapping part;
    far_mapping sync_words;
    far_window_batch *_Atomic batch;       /* made on first use */
    struct far_known_ranges *known_ranges; /* under the window's `mappings_lock`; or null */

    /* Each count changes under the lock of the epoch that sends or takes that signal. */
    _Atomic uint32_t signals_sent[FAR_SIGNALS];
    uint32_t signals_taken[FAR_SIGNALS];
} far_target;

/* The time from a post to its wait, or from a start to its complete. */
typedef struct far_epoch {
    far_mutex lock;
    bool open;
    uint32_t *ranks;
    size_t count;
    size_t capacity;
    size_t arrived;         /* the leading ranks whose signal has been taken */
    uint64_t waiting_since; /* 0 until a signal has been found missing */
    uint64_t checked_at;    /* when a rank was last pinged */
    uint64_t until;         /* when the current call stops waiting, or 0 if it has not waited */
} far_epoch;

struct far_window {
    far_group *group; /* holds a reference */
    far_rma_state *rma;
    uint32_t fork_epoch;
    bool dynamic;
    far_collective collective;
    _Atomic size_t requests; /* the number on all pending lists */
    _Atomic size_t unsent;   /* the number of batches that a flush must attend to */
    _Atomic uint8_t loss;    /* the status of the first loss at any target */

    far_region *region;        /* holds a reference; null if this rank has no part */
    far_slab_block allocation; /* of an allocated window's part */
    far_slab_block sync_block;
    far_region *sync_region;    /* holds a reference */
    far_sync_words *sync_words; /* in `sync_block`; set under the RMA state's lock */

    far_window_batch *_Atomic batches;
    _Atomic uint32_t flushes; /* roughly counts those that had something to wait for */
    far_batch_timer batch_timer;
    far_epoch exposure;
    far_epoch access;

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

/* Returns the region with a reference, which the caller drops when it closes the region. */
far_status far_window_open_region(far_agent *agent, void *address, size_t length,
                                  far_region **region);

/* Finds the window that a call names, and takes the RMA state's lock unless it fails. */
far_status far_window_find_and_lock(far_rma_state *rma, uint64_t id, far_window **window);

/* ---- dynamic.c ---- */

/* As the `rank` of a put, get or atomic, this says that its first two words are a window and an
 * address, in place of a key and an offset. */
enum { FAR_BY_ADDRESS = 1 };

/* Both check that `length` bytes, at least one, are attached at a rank, in one range or in adjacent
 * ones. Looking up always asks the rank, and gives the first of those ranges. Locating gives a view
 * of all the bytes, which has no key if it is remembered or has several. */
far_status far_dynamic_look_up(far_window *window, uint32_t rank, uint64_t address, uint64_t length,
                               far_region_view *view);
far_status far_dynamic_locate(far_window *window, uint32_t rank, uint64_t address, uint64_t length,
                              far_region_view *view);

/* Keeps bytes of this rank attached while a call works on them, and gives a view of them. It enters
 * their region. If they have several, it gives null and keeps the RMA state's lock instead. */
far_status far_dynamic_enter(far_rma_state *rma, uint64_t id, uint64_t address, uint64_t length,
                             far_operation operation, far_region_view *view, far_region **region);

far_status far_dynamic_answer(far_rma_state *rma, const far_rma_call *call);

/* ---- answer.c and epoch.c ---- */

far_status far_access_answer(far_rma_state *rma, const far_rma_call *call);
far_status far_batch_answer(far_rma_state *rma, const far_rma_call *call);
far_status far_epoch_answer(far_rma_state *rma, const far_rma_call *call);

/* ---- direct.c ---- */

far_mapped_window *far_mapping_enter_slow_path(far_window *window, uint32_t rank,
                                               far_mapping *mapping, unsigned worker);

/* Enters one of the rank's mappings, which the caller must not use after leaving it. Returns null
 * if the mapping is missing or closed to access. The operation then goes through the core, which
 * connects or reports why it cannot. */
static inline far_mapped_window *far_mapping_enter(far_window *window, uint32_t rank,
                                                   far_mapping *mapping, unsigned worker)
{
    far_mapped_window *current = atomic_load_explicit(&mapping->current, memory_order_acquire);
    if (FAR_UNLIKELY(!current || !far_mapped_window_enter(current, worker)))
        return atomic_load_explicit(&mapping->unmappable, memory_order_relaxed)
                   ? NULL
                   : far_mapping_enter_slow_path(window, rank, mapping, worker);
    return current;
}

bool far_mapping_is_open(far_window *window, far_mapping *mapping);
void far_mapping_close(far_mapping *mapping);

/* ---- pending.c ---- */

/* The shared request that stands for any operation that completed at once. */
extern far_request far_request_done;

typedef enum far_effect {
    FAR_READS,
    FAR_WRITES,
    FAR_WRITES_A_COPY, /* the caller's memory is no longer needed */
} far_effect;

typedef struct far_pending {
    far_transfer *transfer;
    far_replies *replies; /* delivered once the transfer is done; may be null */
    uint32_t rank;
    unsigned worker; /* of the thread that began the operation */
    far_effect effect;
    bool on_loop; /* the caller must not wait for room on the list */
} far_pending;

/* Posts the transfer, and takes ownership of it and of the replies, even on failure. `request` may
 * be null. */
far_status far_pending_start(far_window *window, const far_pending *operation,
                             far_request **request);

/* Returns the request, with a reference for far_request_release to drop. */
far_request *far_request_hold(far_request *request);

/* Makes `*joined`, which may be null, stand for the new request `later` as well. It takes over the
 * caller's reference. */
void far_request_join(far_request **joined, far_request *later);

/* Returns whether the request's own transfer has ended, and leaves a failure for a flush. */
bool far_request_settle(far_request *request, bool wait);

/* Works like far_window_flush for all ranks. The caller stops `serving` afterwards. */
far_status far_pending_flush_serving(far_window *window, far_serving *serving);

/* Returns how a thread serves while it synchronizes on the window. Where other ranks store
 * directly, they have nothing to ask unless the wait is long. */
static inline far_serving far_window_serving(const far_window *window)
{
    return window->allocation.address ? far_serving_if_late(window->rma->agent)
                                      : (far_serving){.agent = window->rma->agent};
}

static inline bool far_pending_exists(const far_window *window)
{
    /* A batch counts as a request before it stops counting as unsent. */
    return atomic_load_explicit(&window->unsent, memory_order_acquire) ||
           atomic_load_explicit(&window->requests, memory_order_acquire);
}

/* Waits until this thread's operations on the rank need the caller's memory no more, and leaves
 * their failures for a flush. */
void far_pending_settle(far_window *window, uint32_t rank);

/* Cancels the window's operations, and forgets their failures. */
void far_pending_cancel(far_window *window);

/* ---- lock.c ---- */

far_status far_lock_answer(far_rma_state *rma, const far_rma_call *call);

/* Serve a batch that has a lock. Taking gives FAR_ERR_BUSY unless the lock can be granted at once.
 */
far_status far_lock_take_for_batch(far_rma_state *rma, const far_rma_header *header);
void far_lock_release_for_batch(far_rma_state *rma, const far_rma_header *header, far_status loss);

/* The mode of far_window_lock_all: shared, and passing exclusive requests that only wait. Ranks
 * take the parts in different orders, so waiting behind those could close a cycle. */
#define FAR_LOCK_PASSING ((far_lock_mode)3)

/* Does the work of far_window_lock, given valid arguments. */
far_status far_lock_acquire(far_window *window, uint32_t rank, far_lock_mode mode);

static inline bool far_lock_is_deferred(const far_window *window, uint32_t rank)
{
    return atomic_load_explicit(&window->targets[rank].deferred_lock, memory_order_acquire);
}

void far_lock_tickets_free(far_window *window);

#endif
