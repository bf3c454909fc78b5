/* The board follows each rank's part of an allocated window, in the same memory. Ranks that have an
 * aperture there lock and fence on it, with no call and no thread of the target. The others' calls
 * do the same job, so the two mix. Whatever is read from it may have been written by a peer. */
#ifndef FAR_WINDOW_BOARD_H
#define FAR_WINDOW_BOARD_H

#include "window/hub.h"

/* In `lock`: 1 + the rank that took it directly, or 0; its mode; and that lockers stand in line, so
 * that nobody may take it directly. */
#define FAR_BOARD_HOLDER UINT64_C(0xffffffff)
#define FAR_BOARD_EXCLUSIVE (UINT64_C(1) << 32)
#define FAR_BOARD_LINE (UINT64_C(1) << 33)

typedef struct far_board {
    _Alignas(64) _Atomic uint64_t lock;

    /* By a step's number. A fence has at most 32, and no rank is two fences ahead of another. */
    _Alignas(64) _Atomic uint64_t steps[64];
} far_board;

/* Where it lies in a part of this length, which is at most FAR_BOARD_MOST_BEFORE. */
#define FAR_BOARD_MOST_BEFORE (SIZE_MAX / 2)

static inline uint64_t far_board_offset(uint64_t length)
{
    return far_round_up(length, _Alignof(far_board));
}

/* These three act on another rank's board, or give false with nothing gained. */
bool far_board_lock(far_window *window, uint32_t rank, far_lock_mode mode);
bool far_board_unlock(far_window *window, uint32_t rank);
bool far_board_signal(far_window *window, uint32_t rank, uint64_t step); /* false: it needs mail */

/* Gives up the lock if that rank took it directly. */
bool far_board_release(far_board *board, uint32_t holder);

bool far_board_is_signalled(const far_board *board, uint64_t step);

/* Has the step sent as mail, which wakes this rank. Gives false if it was signalled already. */
bool far_board_ask_for_mail(far_board *board, uint64_t step);

#endif
