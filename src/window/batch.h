/* A batch collects small pieces of operations on one target, and sends them as one call, whose
 * entries the target performs in order. Batches serve four ends:
 *
 *  - The small blocks of a strided operation travel together.
 *  - So do the small operations that one thread begins between two flushes, but for the first.
 *  - Ordered accumulates stay in order, since one batch with atomics is in flight at a time.
 *  - Under a deferred lock, the batch can take the lock and give it up in the same call.
 *
 * A timer sends the entries that no flush comes for, unless they need a deferred lock. */
#ifndef FAR_WINDOW_BATCH_H
#define FAR_WINDOW_BATCH_H

#include "window/piece.h"
#include "window/window.h"

/* An entry in the body of a FAR_RMA_BATCH. If the action writes, its blocks' bytes follow. */
typedef struct far_batch_entry {
    uint64_t key;          /* 0 in a dynamic window, if the target is to find the region */
    far_piece_side target; /* as offsets in the region, or with no key as addresses */
    uint16_t length;
    uint16_t count;
    far_action action;
} far_batch_entry;

_Static_assert(sizeof(far_batch_entry) == 32, "an entry has no padding");

/* Locks the rank's batch, for one operation. If `request` is not null, `*request` is an earlier
 * part of the operation or null, and the calls that are sent until far_batch_end are joined to it.
 */
far_status far_batch_begin(far_window *window, uint32_t rank, far_request **request,
                           far_window_batch **batch);

/* The piece's target is given as offsets in `region`. Its source is copied. */
far_status far_batch_add(far_window_batch *batch, const far_region_view *region, far_piece piece,
                         far_action action);

/* Sends the batch, unless it can wait for more entries, and unlocks it. Returns `status` if that is
 * an error, which is that of the operation so far. */
far_status far_batch_end(far_window_batch *batch, far_status status, bool collects);

/* Notes an operation on the rank, and returns whether it should wait in the batch for more: it is
 * small, and the latest one there was this thread's, with no flush since. Threads that take turns
 * thus keep to calls of their own. */
bool far_batch_should_collect(far_window *window, uint32_t rank, uint64_t bytes);

/* Returns whether an atomic that begins now can bypass the rank's batch. Waits for nothing. */
bool far_batch_is_idle(far_window *window, uint32_t rank);

/* Prepares for an operation that bypasses the batch. It takes a deferred lock and sends the batch.
 * With `ordered` it also waits until the atomics in flight have ended. */
far_status far_batch_bypass(far_window *window, uint32_t rank, bool ordered);

/* The first half of a flush: sends the batches of `rank` or FAR_ALL_RANKS, and reports the failure
 * of entries that could not be sent earlier. Unless it is `local`, a flush of one rank takes a
 * deferred lock even with nothing to send. */
far_status far_batches_send(far_window *window, uint32_t rank, bool local);

/* Ends a deferred lock. Sets `*held` if the lock had to be taken, so that the caller must flush and
 * unlock as usual. Otherwise the operations under the lock have ended. */
far_status far_batch_unlock(far_window *window, uint32_t rank, bool *held);

void far_batches_stop_timer(far_window *window);
void far_batches_free(far_window *window);

#endif
