/* The sync words follow each rank's part of an allocated window, in the same allocation. A rank
 * that has mapped the part locks and fences through these words, with no call and no thread of the
 * target. Other ranks do the same job with calls, and the two methods work together. Any value that
 * is read from the sync words may have been written by a peer. */
#ifndef FAR_WINDOW_SYNC_WORDS_H
#define FAR_WINDOW_SYNC_WORDS_H

#include "group/rma_state.h"

/* The fields of the lock word: 1 + the rank that took the lock directly, or 0; whether that rank
 * holds it exclusively; and whether requests are queued, which bars taking the lock directly. */
#define FAR_SYNC_HOLDER UINT64_C(0xffffffff)
#define FAR_SYNC_EXCLUSIVE (UINT64_C(1) << 32)
#define FAR_SYNC_QUEUED (UINT64_C(1) << 33)

typedef struct far_sync_words {
    _Alignas(64) _Atomic uint64_t lock;

    /* Indexed by step number, modulo the array's length. A fence has at most 32 steps, and no rank
     * is two fences ahead of another. */
    _Alignas(64) _Atomic uint64_t steps[64];
} far_sync_words;

/* The sync words' offset depends on the part's length, which must not exceed this limit. */
#define FAR_SYNC_MAX_PART_BYTES (SIZE_MAX / 2)

static inline uint64_t far_sync_words_offset(uint64_t length)
{
    return far_round_up(length, _Alignof(far_sync_words));
}

/* These three functions act on the sync words of `rank`. If one returns false, the caller must use
 * a call instead. far_sync_signal returns false if the receiver is asleep or not mapped. */
bool far_sync_lock(far_window *window, uint32_t rank, far_lock_mode mode);
bool far_sync_unlock(far_window *window, uint32_t rank);
bool far_sync_signal(far_window *window, uint32_t rank, uint64_t step);

/* Releases the lock if the rank `holder` took it directly, and returns whether it did. */
bool far_sync_release(far_sync_words *sync_words, uint32_t holder);

bool far_sync_is_signalled(const far_sync_words *sync_words, uint64_t step);

/* Asks the sender to send the step as a message, which wakes this rank. Returns false if the step
 * has already been signalled. */
bool far_sync_request_message(far_sync_words *sync_words, uint64_t step);

#endif
