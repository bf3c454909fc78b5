/* A slicing is what a subscriber wants, cut into *pieces*. Pieces land, are verified and are served
 * to others in order. Each is a list of *parts*, and a part is a box within one shard.
 *
 * Subscribers with equal signatures have the same pieces with the same strides, so one of them can
 * serve another, and their checksums agree. */
#ifndef FAR_WEIGHTS_SLICING_H
#define FAR_WEIGHTS_SLICING_H

#include "weights/shards.h"

#include <farcopy/backend/crypto.h>

typedef struct far_part {
    const far_box *box;
    size_t bounds; /* where its own begin in the slicing's */
} far_part;

typedef struct far_slicing {
    const far_shards *shards;
    uint8_t signature[FAR_PROOF_BYTES];

    far_part *parts;
    size_t part_count;
    size_t part_capacity;
    far_bounds_list bounds;
    size_t *piece_ends; /* one past the last part of each piece */
    size_t piece_count;
    size_t piece_capacity;
} far_slicing;

/* Fills a zeroed struct, which is closed even after a failure. */
far_status far_slicing_open(far_slicing *self, const far_shards *shards);
void far_slicing_close(far_slicing *self);

static inline size_t far_slicing_first_part(const far_slicing *self, size_t piece)
{
    return piece ? self->piece_ends[piece - 1] : 0;
}

/* The part's offset, which its shape follows. */
static inline const uint64_t *far_slicing_bounds(const far_slicing *self, size_t part)
{
    return self->bounds.numbers + self->parts[part].bounds;
}

/* Of a piece in host memory. */
uint64_t far_slicing_checksum(const far_slicing *self, size_t piece);

#endif
