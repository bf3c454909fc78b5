/* A loop nest: the copy between two strided views of one shape, as loops around one block. */
#ifndef FAR_WEIGHTS_NEST_H
#define FAR_WEIGHTS_NEST_H

#include <farcopy/backend/common.h>
#include <farcopy/weights.h>

/* No tensor or view has more bytes, so sums and products of its numbers cannot overflow. */
#define FAR_NEST_MOST_BYTES (UINT64_C(1) << 62)

/* One loop, with its strides in the destination and in the source. */
typedef struct far_axis {
    uint64_t count;
    int64_t to;
    int64_t from;
} far_axis;

typedef struct far_nest {
    uint64_t to; /* the addresses of the first block */
    uint64_t from;
    uint64_t length; /* of a block */
    uint32_t depth;
    far_axis axes[FAR_MAX_DIMENSIONS]; /* no count is 0; once simplified, the innermost is first */
} far_nest;

/* Reorders and merges the loops, which makes the block as long as it can be and has the destination
 * written upwards. The same bytes are copied. */
void far_nest_simplify(far_nest *nest);

/* Returns false if the strides let two blocks of the destination overlap or interleave. */
bool far_nest_is_disjoint(const far_nest *simplified);

/* Splits a copy in two, through a dense buffer at `buffer`. That has the order of the source, so
 * `gather` has the longest blocks that the source allows. Both come back simplified. */
void far_nest_split(const far_nest *nest, uint64_t buffer, far_nest *gather, far_nest *scatter);

/* Exchanges the destination and the source. */
void far_nest_reverse(far_nest *nest);

uint64_t far_nest_bytes(const far_nest *nest);

/* Steps through the iterations of a nest's loops from `first` outwards. */
typedef struct far_nest_cursor {
    const far_nest *nest;
    uint32_t first;
    uint64_t to;
    uint64_t from;
    uint64_t indices[FAR_MAX_DIMENSIONS];
} far_nest_cursor;

void far_nest_begin(far_nest_cursor *cursor, const far_nest *nest, uint32_t first);

/* Returns false after the last iteration. */
bool far_nest_next(far_nest_cursor *cursor);

/* The innermost loop, or a loop of one round if there is none. */
static inline far_axis far_nest_inner(const far_nest *nest)
{
    return nest->depth ? nest->axes[0] : (far_axis){.count = 1};
}

/* Lists the runs of the destination and then as many of the source, in one allocation. */
far_status far_nest_runs(const far_nest *simplified, far_run **runs, size_t *count);

/* Makes the copy, within this process's host memory. */
void far_nest_copy(const far_nest *simplified);

/* Adds the bytes of the destination, in host memory, to a checksum. It finds accidental changes,
 * and is the same only for nests of the same loops. */
uint64_t far_nest_checksum(const far_nest *nest, uint64_t checksum);

#endif
