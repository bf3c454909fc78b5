/* A piece is the unit into which operations with layouts are divided: equal blocks, with one stride
 * on each side. */
#ifndef FAR_WINDOW_PIECE_H
#define FAR_WINDOW_PIECE_H

#include "group/rma_state.h"
#include "window/atomic.h"

#include <farcopy/backend/copy.h>

/* What an operation does to each block. Its layout is part of the wire format. */
typedef struct far_action {
    uint8_t opcode; /* FAR_RMA_PUT, FAR_RMA_GET or FAR_RMA_REDUCE */
    uint8_t type;
    uint8_t reduction;
    uint8_t fetches; /* 1 if what the target held goes to the origin, as in a get */
} far_action;

/* Returns whether the action has bytes for the target, and so changes it. */
static inline bool far_action_writes(far_action action)
{
    return action.opcode == FAR_RMA_PUT ||
           (action.opcode == FAR_RMA_REDUCE && action.reduction != FAR_KEEP);
}

typedef struct far_piece_side {
    uint64_t address;
    uint64_t stride;
} far_piece_side;

enum { FAR_TARGET, FAR_SOURCE, FAR_RESULT, FAR_SIDES };

typedef struct far_piece {
    uint64_t length;
    uint64_t count;
    far_piece_side sides[FAR_SIDES]; /* a side that the action does not use is ignored */
} far_piece;

static inline void far_piece_skip(far_piece *piece, uint64_t blocks)
{
    piece->count -= blocks;
    for (int side = 0; side < FAR_SIDES; side++)
        piece->sides[side].address += blocks * piece->sides[side].stride;
}

static inline void far_copy_block(void *to, const void *from, size_t length)
{
    if (length < FAR_LARGE_BYTES)
        far_copy_short(to, from, length);
    else
        far_copy_spans(&(far_span){(uintptr_t)to, (uintptr_t)from, length}, 1, FAR_COPY_STREAMED);
}

void far_copy_strided(far_piece_side to, far_piece_side from, uint64_t length, uint64_t count);

/* Performs the action. All sides are addresses in this process. See atomic.h for `owner_lock`. */
void far_piece_apply(const far_piece *piece, far_action action, far_mutex *owner_lock);

/* Returns how many of the blocks, counting from the first, lie within `limit` bytes from 0. */
uint64_t far_blocks_within(far_piece_side side, uint64_t length, uint64_t count, uint64_t limit);

/* ---- Layouts ---- */

typedef struct far_layout_summary {
    uint64_t bytes;
    uint64_t first;        /* the lowest address or offset of a block, with the base added */
    uint64_t span;         /* from there to the end of the highest block */
    uint64_t length_bits;  /* the bits that are set in any block's length */
    uint64_t address_bits; /* the same for their addresses, or more */
} far_layout_summary;

/* Checks a layout of the caller's. `name` is for errors. */
far_status far_layout_summarize(const far_window_layout *layout, uint64_t base, const char *name,
                                far_layout_summary *summary);

/* A position in a layout that has been checked. */
typedef struct far_layout_cursor {
    const far_window_layout *layout; /* null for a side that is not used */
    uint64_t base;                   /* of the current repetition */
    size_t next_run;
    far_run run;   /* what is left of the current run, with `base` added */
    uint64_t used; /* bytes of that run's first block */
} far_layout_cursor;

/* Takes the next piece from the cursors, which must have bytes left. */
void far_piece_take(far_layout_cursor cursors[FAR_SIDES], far_piece *piece);

#endif
