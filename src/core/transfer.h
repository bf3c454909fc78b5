/* A transfer: what it moves (transfer.c), its run from post to end (run.c), and its callers'
 * view of that (wait.c). */
#ifndef FAR_CORE_TRANSFER_H
#define FAR_CORE_TRANSFER_H

#include "core/backends.h"
#include "core/chunk.h"
#include "core/list.h"
#include "core/outbox.h"
#include "core/queue.h"
#include "memory/gpu.h"

#include <farcopy/backend/thread.h>
#include <farcopy/backend/window_op.h>

/* In `state`, beside a far_state: a thread sleeps on that word. */
#define FAR_STATE_SLEEPERS (UINT32_C(1) << 8)

/* A run goes through these in order, and skips those that it does not need. */
typedef enum far_phase {
    FAR_PHASE_STREAM,
    FAR_PHASE_DATA,
    FAR_PHASE_FLUSH,
    FAR_PHASE_NOTIFY,
    FAR_PHASE_END,
} far_phase;

typedef struct far_failure {
    uint32_t first; /* blocks */
    uint32_t end;
    far_status status;
} far_failure;

enum { FAR_MOST_REASONS = 3 };

/* The state of one run, which is zeroed for each post. */
typedef struct far_run_state {
    /* Changed only by the thread that dropped the last hold. */
    far_phase phase;
    unsigned reroutes;
    uint64_t generation;  /* from the answer that gave its route */
    unsigned key_queries; /* how often the peer was asked which regions it still has */
    bool stays_stale;     /* no substitute was found, so a stale chunk fails the run */

    _Atomic far_order order;
    atomic_bool rerouting;
    _Atomic uint32_t hint;    /* for the next query */
    atomic_bool substituting; /* the run is rerouted in order to look for substitutes */
    atomic_bool phase_done;   /* in a phase without data */
    _Atomic uint64_t bytes_done;
    _Atomic uint64_t progress; /* grows with each chunk that is done */
    far_route *_Atomic route;
    atomic_bool awaiting_turn; /* queued behind older transfers, and not served yet */

    /* Under the route's lock. */
    far_slicer slicer;
    far_work_item *retries;
    bool overtakes; /* a piece of posted notifications has taken another way than the one before */

    /* Under the transfer's lock. */
    far_status cause; /* the first thing that went wrong; `message` has its text */
    bool unknown;
    bool all_failed; /* the failures could not all be recorded */
    size_t failure_count;
    uint32_t named_block; /* 1 + the block that `message` names, or 0 */
    uint64_t stopped_at;
    const char *path;
    unsigned path_number; /* 1 + its number among the agent's paths, or 0 */
    const char *reasons[FAR_MOST_REASONS];
    bool fallback;

    uint64_t metadata_epoch; /* the peer's, at the post */
    uint64_t posted_at;
    _Atomic uint64_t post_time;
    uint64_t ended_at;

    /* The watchdog owns the fields below once `watched` is set. */
    bool watched;
    uint64_t seen_progress;
    uint64_t seen_at;
    far_transfer *next_due;
} far_run_state;

struct far_transfer {
    far_agent *agent;
    struct far_worker *worker; /* where it came from, and is watched */
    uint32_t fork_epoch;

    far_operation operation;
    far_peer *peer;
    far_list *local; /* held, unless they are `own` */
    far_list *remote;
    far_list *replaced[2]; /* the first `local` and `remote`, once they have substitutes; or null */
    const uint32_t *local_indices; /* null stands for 0, 1, 2... */
    const uint32_t *remote_indices;
    uint32_t blocks;
    uint64_t length; /* of every block, or FAR_MIXED_LENGTHS */
    uint64_t bytes;

    uint32_t flags;
    far_paths paths;
    bool paths_named;
    bool notifies;
    bool calls;      /* the notification is a call */
    bool repeatable; /* of a call */
    /* The outbox whose piece or receipt request this transfer carries, or null. */
    far_outbox *outbox;
    void *reply;
    size_t reply_length;
    uint64_t timeout;
    uint64_t deadline;
    size_t notification_length;
    far_queue *queue;
    void *stream;

    far_mutex lock;
    _Atomic uint32_t state; /* written under the lock, but for FAR_STATE_SLEEPERS */
    _Atomic far_status status;

    /* There is a hold for each chunk, one while it is queued anywhere, and one for each thread that
     * is acting on it. The thread that drops the last hold begins the next phase or ends the
     * run. */
    far_refs holds;
    far_run_state run;

    far_dlist watch_node; /* under the worker's lock; also links the cache */
    far_dlist wait_node;  /* under the peer's lock */
    far_dlist route_node; /* under the route's lock */
    far_transfer *next_in_inbox;
    far_queue_entry entry;
    far_task stream_task;
    far_gpu_mark *mark;
    far_work_item item; /* for a small transfer on a direct route */

    /* Under the lock of the peer's outbox, while that holds the transfer. */
    far_dlist held_node;
    uint64_t notification_end; /* in the outbox's stream */

    far_window_op window_op; /* what a call means; its kind is 0 for any other call */

    /* These are kept from one use to the next. */
    far_list own[2];
    far_implicit_regions implicit;
    uint32_t *indices;
    size_t index_capacity;
    char *notification;
    size_t notification_capacity;
    far_failure *failures;
    size_t failure_capacity;
    char message[FAR_MESSAGE_BYTES];
    char reason[FAR_MESSAGE_BYTES];
    const char *joined[FAR_MOST_REASONS]; /* the texts that `reason` was made of */
};

static inline far_state far_transfer_state(const far_transfer *transfer)
{
    return (far_state)(atomic_load_explicit(&transfer->state, memory_order_acquire) &
                       ~FAR_STATE_SLEEPERS);
}

static inline bool far_transfer_stopping(const far_transfer *transfer)
{
    return atomic_load(&transfer->run.order) != FAR_ORDER_GO;
}

static inline const far_window_op *far_transfer_window_op(const far_transfer *transfer)
{
    return transfer->calls && transfer->window_op.kind ? &transfer->window_op : NULL;
}

static inline uint64_t far_transfer_gpus(const far_transfer *transfer)
{
    return transfer->local->gpus | transfer->remote->gpus;
}

/* transfer.c */
far_transfer *far_transfer_allocate(void);
void far_transfer_free(far_transfer *transfer);
size_t far_transfer_footprint(const far_transfer *transfer);

/* Releases all that a transfer refers to, and returns it to its worker. It must not be running. */
void far_transfer_recycle(far_transfer *transfer);

far_status far_notification_check(const void *message, size_t length);

/* Makes a transfer without blocks. The caller fills the `length` bytes of its `notification`. */
far_status far_transfer_create_message(far_peer *peer, size_t length, far_transfer **transfer);

/* As far_transfer_create with one block, whose remote side is a range of a region that the caller
 * has checked. The region need not be in the peer's map. */
far_status far_transfer_create_within(far_peer *peer, far_region *region, uint64_t offset,
                                      far_operation operation, const far_block *local,
                                      far_transfer **transfer);

/* run.c. The caller of each has a hold. */
void far_transfer_drop(far_transfer *transfer);

/* Stops the run. This thread's error message becomes the cause, unless the run has one already. */
void far_transfer_stop(far_transfer *transfer, far_status cause);

/* For a phase without chunks: marks it as done, or stops the run. */
void far_transfer_conclude_phase(far_transfer *transfer, far_status status);

/* Takes a stopping run off every queue, and has the backend look at its chunks. */
void far_transfer_halt(far_transfer *transfer);

/* Records the order to stop, without acting on it. The caller holds the transfer's lock, and needs
 * no hold. Returns whether the run was not stopping yet. */
bool far_transfer_order_stop(far_transfer *transfer, far_status cause);

#endif
