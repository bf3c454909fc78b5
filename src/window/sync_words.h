/* Each rank has sync words for each window, in shared memory of farcopy's, whoever owns the
 * window's memory. A rank that has mapped them locks, fences and signals through them, with no call
 * and no thread of the target. Other ranks do the same job with calls, and the two methods work
 * together. Any value that is read from the sync words may have been written by a peer. */
#ifndef FAR_WINDOW_SYNC_WORDS_H
#define FAR_WINDOW_SYNC_WORDS_H

#include "group/rma_state.h"

/* The fields of the lock word: 1 + the rank that took the lock directly, or 0; whether that rank
 * holds it exclusively; and whether requests are queued, which bars taking the lock directly. */
#define FAR_SYNC_HOLDER UINT64_C(0xffffffff)
#define FAR_SYNC_EXCLUSIVE (UINT64_C(1) << 32)
#define FAR_SYNC_QUEUED (UINT64_C(1) << 33)

typedef enum far_signal { FAR_POSTED, FAR_COMPLETED, FAR_SIGNALS } far_signal;

typedef struct far_sync_words {
    _Alignas(64) _Atomic uint64_t lock;

    /* Indexed by step number, modulo the array's length. A fence has at most 32 steps, and no rank
     * is two fences ahead of another. */
    _Alignas(64) _Atomic uint64_t steps[64];

    /* For each rank, twice the number of its signals, plus 1 if the owner may be asleep for the
     * next. */
    _Atomic uint32_t counts[][FAR_SIGNALS];
} far_sync_words;

static inline size_t far_sync_words_bytes(uint32_t ranks)
{
    return sizeof(far_sync_words) + ranks * sizeof(uint32_t[FAR_SIGNALS]);
}

/* These four functions act on the sync words of `rank`. If one returns false, the caller must use
 * a call instead. The last two return false if the receiver is asleep or not mapped. */
bool far_sync_lock(far_window *window, uint32_t rank, far_lock_mode mode);
bool far_sync_unlock(far_window *window, uint32_t rank);
bool far_sync_signal(far_window *window, uint32_t rank, uint64_t step);
bool far_sync_send_count(far_window *window, uint32_t rank, far_signal signal, uint32_t count);

/* Releases the lock if the rank `holder` took it directly, and returns whether it did. */
bool far_sync_release(far_sync_words *sync_words, uint32_t holder);

bool far_sync_is_signalled(const far_sync_words *sync_words, uint64_t step);

/* Asks the sender to send the step as a message, which wakes this rank. Returns false if the step
 * has already been signalled. */
bool far_sync_request_message(far_sync_words *sync_words, uint64_t step);

/* These act on the count of the signals that the owner has got from `rank`. A count is never
 * lowered. far_sync_request_call asks the sender to send the next as a call, which wakes the owner.
 */
void far_sync_raise_count(far_sync_words *sync_words, uint32_t rank, far_signal signal,
                          uint32_t count);
bool far_sync_has_count(const far_sync_words *sync_words, uint32_t rank, far_signal signal,
                        uint32_t count);
void far_sync_request_call(far_sync_words *sync_words, uint32_t rank, far_signal signal);

#endif
