/* Pinned host buffers through which a backend moves GPU memory that it cannot reach itself.
 *
 *     out of the GPU:  acquire, add..., gather, test until done, send the bytes, release
 *     into the GPU:    acquire, fill the bytes, add..., scatter, test until done, release
 *
 * A pool is thread-safe. A stage is used by one thread at a time, which needs no CUDA context.
 * The regions of a copy must stay entered from the first add until the copy has ended. */
#ifndef FAR_MEMORY_STAGING_H
#define FAR_MEMORY_STAGING_H

#include "base/common.h"

typedef struct far_staging far_staging;

/* One buffer, and the copy that runs on it. */
typedef struct far_stage {
    uint8_t *bytes; /* page-aligned ordinary memory, so it suits O_DIRECT */
    size_t capacity;
    struct far_stage *next; /* these two are the holder's */
    void *context;
} far_stage;

/* Makes a pool of buffers of `stage_bytes`, or smaller ones where `staging_memory` would not hold
 * four of them. Buffers are made and pinned on first use, so this needs no driver and no memory. */
far_status far_staging_create(const far_agent_options *settings, size_t stage_bytes,
                              far_staging **pool);

/* Every stage is released by now. Null is ignored. */
void far_staging_destroy(far_staging *pool);

size_t far_staging_stage_bytes(const far_staging *pool); /* whole pages */
size_t far_staging_stages(const far_staging *pool);      /* how many can be held at once */

/* Gives FAR_PENDING while all are held: try again after a release. */
far_status far_stage_acquire(far_staging *pool, far_stage **stage);

/* Waits for a copy that still runs, and forgets pieces that were added and never started. */
void far_stage_release(far_stage *stage);

/* Pairs `length` bytes at `offset` in one of this process's GPU regions with those at `position` in
 * the buffer, for the next gather or scatter. Pieces may have any number, size, alignment and GPU.
 * Gives FAR_ERR_BUSY while a copy runs. */
far_status far_stage_add(far_stage *stage, const far_region_view *region, uint64_t offset,
                         size_t position, size_t length);

/* Drops the pieces that were added and never started. */
void far_stage_forget(far_stage *stage);

/* Start copying the pieces, and return at once. After an error nothing runs and none is kept. */
far_status far_stage_gather(far_stage *stage);  /* GPU to buffer */
far_status far_stage_scatter(far_stage *stage); /* buffer to GPU */

/* Gives FAR_PENDING while the copy runs, and otherwise how it ended; the stage can then take new
 * pieces. Nothing signals the end, so poll: a copy takes about 10 us, and 25 us for each MiB. */
far_status far_stage_test(far_stage *stage);

/* The same, but spins and then naps until the copy has ended. A copy cannot be recalled. */
far_status far_stage_wait(far_stage *stage);

#endif
