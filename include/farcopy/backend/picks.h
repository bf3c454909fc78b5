/* Picks describe a chunk without segments: whole blocks of one length, as indices into two lists of
 * equally long runs. They take a third of the bytes of segments and nearly no work to make, which
 * matters where a block moves in 3 ns. */
#ifndef FARCOPY_BACKEND_PICKS_H
#define FARCOPY_BACKEND_PICKS_H

#include <farcopy/backend/chunk.h>

#define FAR_PICK_RUNS 256

typedef struct far_pick_run {
    uint64_t offset; /* of its first block, in its region */
    uint64_t stride;
    uint32_t count;  /* 0 if no index points into it */
    uint32_t region; /* an index into a batch's table */
} far_pick_run;

typedef struct far_pick_list {
    uint64_t inverse; /* 2^64 / per_run, rounded up */
    uint32_t per_run;
    uint32_t run_count;
    far_pick_run runs[FAR_PICK_RUNS];
} far_pick_list;

enum { FAR_PICK_LOCAL, FAR_PICK_REMOTE };

typedef struct far_picks {
    uint32_t length;
    far_pick_list lists[2];
} far_picks;

/* Returns index / per_run, exactly for all 32-bit numbers. */
static inline uint32_t far_pick_run_of(uint64_t inverse, uint32_t index)
{
    return (uint32_t)(__extension__(unsigned __int128) inverse * index >> 64);
}

/* Resolves a whole chunk into picks, if its lists are regular enough. Fills `batch` but
 * for its segments. `indices` gets two arrays, which lie in the transfer or in `room`. `picks` and
 * both arrays together are no larger than the chunk's segments would be. */
FAR_API bool far_chunk_pick(const far_chunk *chunk, far_picks *picks, const uint32_t **indices,
                            uint32_t *room, far_batch *batch);

#endif
