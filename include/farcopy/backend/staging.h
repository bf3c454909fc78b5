/* The pipeline through which every path moves GPU memory that it cannot reach itself. An agent has
 * one, with `staging_memory` of pinned host memory.
 *
 *     out of the GPU:  acquire, add..., gather, await the end, send the bytes, release
 *     into the GPU:    acquire, fill the bytes, add..., scatter, await the end, release
 *
 * Gathering and scattering only queue a stage. A thread of the pipeline makes the driver's calls,
 * any of which may wait for the program's kernels, and all stages that are queued by then share one
 * launch. A stage is used by one thread at a time. The regions of a copy must stay entered from the
 * first add until the copy has ended. A copy cannot be cancelled. */
#ifndef FARCOPY_BACKEND_STAGING_H
#define FARCOPY_BACKEND_STAGING_H

#include <farcopy/backend/loop.h>
#include <farcopy/backend/pinning.h>
#include <farcopy/backend/region.h>

typedef struct far_staging far_staging;

/* A stage is one staging buffer, together with the copy that runs on it. */
typedef struct far_stage {
    uint8_t *bytes; /* page-aligned ordinary memory, so it suits O_DIRECT */
    size_t capacity;

    /* The holder of the stage may set these fields. */
    void *context;
    far_loop *loop; /* If not null, this loop runs `task` once a copy has ended. */
    far_task *task;
    /* Set if the holder's thread may wait for the driver. That thread then makes the driver's calls
     * itself when it can. */
    bool self_driven;
    /* Set if the GPU memory belongs to another process, which may be running a model. Two processes
     * take turns to run kernels, but share the copy engine. */
    bool foreign;
} far_stage;

/* Returns the staging pipeline that all of the agent's backends share. */
FAR_API far_staging *far_agent_staging(const far_agent *agent);

/* Returns the largest size of a stage: 4 MiB, or at most a quarter of `staging_memory`, and at
 * least 512 KiB. */
FAR_API size_t far_staging_largest(const far_staging *pool);

/* Acquires a stage of `most` bytes or, as memory runs low, of as few as `least` bytes. FAR_PENDING
 * means to try again later. */
FAR_API far_status far_stage_acquire(far_staging *pool, size_t least, size_t most,
                                     far_stage **stage);

/* No copy may be running on the stage. Drops the pieces that were added and never started. */
FAR_API void far_stage_release(far_stage *stage);

/* Whether the holder may keep the stage while it waits for a peer, if no more than `quarters` of
 * the memory are then kept so. Without such a bound silent peers could starve all others. A yes
 * stands until the release. */
FAR_API bool far_stage_may_hold_for_peer(far_stage *stage, unsigned quarters);

/* Returns the range of the slab that contains a stage, for registration with a network card. The
 * slab lasts as long as the pipeline. */
FAR_API far_cache_request far_stage_slab_range(const far_stage *stage);

/* Pairs `length` bytes at `offset` in one of this process's GPU regions with the bytes at
 * `position` in the buffer, for the next gather or scatter. Pieces may have any number, size,
 * alignment and GPU. Returns FAR_ERR_BUSY while a copy runs. */
FAR_API far_status far_stage_add(far_stage *stage, const far_region_view *region, uint64_t offset,
                                 size_t position, size_t length);

/* Drops the pieces that were added and never started. */
FAR_API void far_stage_forget(far_stage *stage);

/* These calls start a copy of the added pieces. No copy may be running on the stage. An error is
 * reported when the copy ends. */
FAR_API void far_stage_gather(far_stage *stage);  /* GPU to buffer */
FAR_API void far_stage_scatter(far_stage *stage); /* buffer to GPU */

/* Returns FAR_PENDING while the copy runs, and otherwise the copy's result, after which the stage
 * can take new pieces. A copy takes about 15 us plus 25 us for each MiB, or a millisecond while a
 * model is running. */
FAR_API far_status far_stage_test(far_stage *stage);

/* Returns whether far_stage_test would return FAR_PENDING, without changing this thread's error
 * message. */
FAR_API bool far_stage_is_running(const far_stage *stage);

/* Works like far_stage_test, but spins and then sleeps until the copy has ended. Do not call this
 * on an event loop's thread. */
FAR_API far_status far_stage_wait(far_stage *stage);

/* Replaces testing, for a stage that is not `self_driven`. The pipeline's thread calls `ended`
 * after the copy, with the copy's error message set, even if the copy has already ended. That
 * callback then owns the stage. */
FAR_API void far_stage_on_completion(far_stage *stage,
                                     void (*ended)(far_stage *stage, far_status status));

#endif
