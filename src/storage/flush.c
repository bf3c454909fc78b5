#include "storage/flush.h"

#include "core/agent.h"
#include "storage/file.h"

enum { THREADS = 8 };

_Static_assert(sizeof(far_task) <= sizeof((far_chunk *)0)->scratch, "a chunk holds its own task");

void far_flusher_init(far_flusher *flusher, far_agent *agent)
{
    *flusher = (far_flusher){.agent = agent};
    far_mutex_init(&flusher->lock);
}

void far_flusher_finish(far_flusher *flusher)
{
    if (flusher->pool)
        far_pool_destroy(flusher->pool);
}

/* A region that is gone may have been written to, and can no longer be flushed: that is an error.
 */
static far_status flush_files(const far_chunk *chunk)
{
    size_t count;
    far_region *const *regions = far_chunk_remote_regions(chunk, &count);
    for (size_t i = 0; i < count; i++) {
        if (far_chunk_order(chunk) != FAR_ORDER_GO)
            return FAR_ERR_CANCELLED;
        FAR_TRY(far_region_enter(regions[i]));
        far_status status = far_file_flush(far_file_of(regions[i]));
        far_region_leave(regions[i]);
        FAR_TRY(status);
    }
    return FAR_OK;
}

static void run_flush(far_task *task)
{
    far_chunk *chunk = FAR_CONTAINER(task, far_chunk, scratch);
    far_chunk_done(chunk, flush_files(chunk));
}

void far_flusher_submit(far_flusher *flusher, far_chunk *chunk)
{
    far_status status = FAR_OK;
    far_lock(&flusher->lock);
    if (!flusher->pool)
        status =
            far_pool_create("far-flush", THREADS, far_agent_cpus(flusher->agent), &flusher->pool);
    far_unlock(&flusher->lock);
    if (status != FAR_OK) {
        far_chunk_done(chunk, status);
        return;
    }
    far_task *task = (void *)chunk->scratch;
    *task = (far_task){.run = run_flush};
    (void)far_pool_schedule(flusher->pool, task);
}
