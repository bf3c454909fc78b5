/* A plan says, for each piece of a slicing, which runs of which source fill it. It names regions by
 * their indices and holds no keys, so it serves every version. */
#ifndef FAR_WEIGHTS_PLAN_H
#define FAR_WEIGHTS_PLAN_H

#include "weights/catalog.h"
#include "weights/slicing.h"

/* The local region of a run that goes to its piece's staging buffer, at the offset `local`. */
#define FAR_PLAN_STAGED UINT32_MAX

/* `count` pairs of evenly spaced blocks. */
typedef struct far_plan_run {
    uint64_t local;
    uint64_t remote;
    uint64_t length;
    uint64_t count;
    uint64_t local_stride;
    uint64_t remote_stride;
    uint32_t local_region;
    uint32_t remote_region;
    uint32_t source;
    bool to_gpu;
    bool from_gpu;
} far_plan_run;

/* Where the two views share only short blocks, as when one is transposed, the source is read in its
 * own order into a staging buffer. A *scatter* is the copy from there into the shard. */
typedef struct far_plan_scatter {
    const far_box *to;
    const far_box *from;
    size_t bounds;   /* where those of their overlap begin in the plan's */
    uint64_t staged; /* its offset in the buffer */
} far_plan_scatter;

typedef struct far_plan_piece {
    size_t first_run;
    size_t end_run;
    size_t first_scatter;
    size_t end_scatter;
    uint64_t staging_bytes;
} far_plan_piece;

/* Zero is no plan. One points into its slicing and its catalog. */
typedef struct far_plan {
    far_plan_piece *pieces;
    far_plan_run *runs; /* those that can share a transfer are adjacent */
    size_t run_count;
    size_t run_capacity;
    far_plan_scatter *scatters;
    size_t scatter_count;
    size_t scatter_capacity;
    far_bounds_list bounds;
} far_plan;

/* Plans the pieces from `first_piece` on, so that each item is read once. It does without those of
 * the `sources`, which may be null, that have failed. After an error there is no plan. */
far_status far_plan_from_catalog(far_plan *plan, const far_slicing *slicing, size_t first_piece,
                                 const far_catalog *catalog, const far_source *sources);

/* Plans all pieces from source 0, which has the same slicing. `places` has an address and a region,
 * as two numbers, for each of its shards that is not empty. After an error the caller clears the
 * plan. */
far_status far_plan_from_relay(far_plan *plan, const far_slicing *slicing, far_reader *places);

/* How many of these runs, from the first on, make one transfer. */
size_t far_plan_transfer_runs(const far_plan_run *runs, size_t count);

/* Makes the nest of a scatter whose piece has its staging buffer at `buffer`. */
void far_plan_scatter_nest(const far_plan *plan, const far_plan_scatter *scatter, uint64_t buffer,
                           far_nest *nest);

void far_plan_clear(far_plan *plan);

#endif
