/* The pipeline through which every path moves GPU memory that it cannot reach itself. An agent has
 * one, with `staging_memory` of pinned host memory.
 *
 *     out of the GPU:  acquire, add..., gather, await the end, send the bytes, release
 *     into the GPU:    acquire, fill the bytes, add..., scatter, await the end, release
 *
 * Gathering and scattering only queue a stage. A thread of the pipeline makes the driver's calls,
 * any of which may wait for the program's kernels, and all stages that are queued by then share one
 * launch. A stage is used by one thread at a time. The regions of a copy must stay entered from the
 * first add until the copy has ended. A copy cannot be recalled. */
#ifndef FAR_MEMORY_STAGING_H
#define FAR_MEMORY_STAGING_H

#include "base/thread.h"
#include "memory/cache.h"

typedef struct far_staging far_staging;

/* One buffer, and the copy that runs on it. */
typedef struct far_stage {
    uint8_t *bytes; /* page-aligned ordinary memory, so it suits O_DIRECT */
    size_t capacity;

    /* The holder may set these. */
    void *context;
    far_loop *loop; /* runs `task` once a copy has ended, unless it is null */
    far_task *task;
    bool driven;  /* its thread may wait for the driver, and makes the calls itself when it can */
    bool foreign; /* as in far_gpu_plan */
} far_stage;

/* Memory and thread come with the first use, so this needs no driver. `cpus` must last. */
far_status far_staging_create(const far_agent_options *settings, const cpu_set_t *cpus,
                              far_staging **pool);

/* Every stage is released by now, or is in the hands of far_stage_then. Null is ignored. */
void far_staging_destroy(far_staging *pool);

/* The most that a stage holds: 4 MiB, or a quarter of `staging_memory`, and at least 512 KiB. */
size_t far_staging_largest(const far_staging *pool);

/* Gives a stage of `most` bytes or, as memory runs low, of as few as `least`. FAR_PENDING says to
 * try again later. */
far_status far_stage_acquire(far_staging *pool, size_t least, size_t most, far_stage **stage);

/* No copy runs on it. Forgets pieces that were added and never started. */
void far_stage_release(far_stage *stage);

/* Whether the holder may keep the stage while it waits for a peer, if no more than `quarters` of
 * the memory are then kept so. Without such a bound silent peers could starve all others. A yes
 * stands until the release. */
bool far_stage_may_linger(far_stage *stage, unsigned quarters);

/* For a network card: the memory around a stage, which lasts as long as the pipeline. */
far_cache_request far_stage_surroundings(const far_stage *stage);

/* Pairs `length` bytes at `offset` in one of this process's GPU regions with those at `position` in
 * the buffer, for the next gather or scatter. Pieces may have any number, size, alignment and GPU.
 * Gives FAR_ERR_BUSY while a copy runs. */
far_status far_stage_add(far_stage *stage, const far_region_view *region, uint64_t offset,
                         size_t position, size_t length);

/* Drops the pieces that were added and never started. */
void far_stage_forget(far_stage *stage);

/* No copy runs on it. An error shows at the end. */
void far_stage_gather(far_stage *stage);  /* GPU to buffer */
void far_stage_scatter(far_stage *stage); /* buffer to GPU */

/* Gives FAR_PENDING while the copy runs, and otherwise how it ended; the stage can then take new
 * pieces. A copy takes about 15 us and 25 us for each MiB, or beside a model a millisecond. */
far_status far_stage_test(far_stage *stage);

/* Whether far_stage_test would give FAR_PENDING. It leaves this thread's message alone. */
bool far_stage_is_running(const far_stage *stage);

/* Like far_stage_test, but spins and then naps until the copy has ended. Not for a loop. */
far_status far_stage_wait(far_stage *stage);

/* In place of testing, for a stage that is not driven: has the pipeline's thread call `ended` after
 * the copy, with its message, even if it has ended already. The stage is then that function's. */
void far_stage_then(far_stage *stage, void (*ended)(far_stage *stage, far_status status));

#endif
