/* The `gds` path: GPUDirect Storage, as batches or from threads that make blocking calls. */
#include "backends/storage/gds/batch.h"

#include <farcopy/backend/table.h>
#include <farcopy/backend/thread.h>
#include <farcopy/backend/work_queue.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LEAST_CHUNK_BYTES (16 * FAR_MIB)

enum { ROUTE_QUEUE_DEPTH = 32 };

/* The vendor's library is opened on a work queue, for the first transfer that needs it. */
typedef enum phase { UNTRIED, STARTING, READY, FAILED } phase;

typedef struct gds_state {
    far_agent *agent;
    const far_agent_options *settings;
    bool batched;
    far_link *link; /* the agent's link to itself */
    far_route *blocking_route;
    far_route *batch_route; /* Only the chunks of this route have a rail_context. */

    _Atomic phase phase; /* Storing READY or FAILED publishes the fields below. */
    far_work_queue work;
    far_task starter;
    far_io_queue *blocking; /* serves everything in `mt` mode, and host memory in `batch` mode */
    far_gds_batches batches;
    far_gds_caps caps;
    uint32_t without_dma; /* a bit for each file system that has a text in caps.without_dma */
    char reason[FAR_MESSAGE_BYTES];
    char host_reason[FAR_MESSAGE_BYTES];
} gds_state;

static far_status open_backend(far_agent *agent, unsigned index, uint32_t allowed, void **opened)
{
    (void)index;
    (void)allowed;
    const far_agent_options *settings = far_agent_settings(agent);
    bool batched = strcmp(settings->gds_mode, "batch") == 0;
    if (!batched && strcmp(settings->gds_mode, "mt") != 0)
        return FAR_FAIL(FAR_ERR_INVALID, "gds_mode (FARCOPY_GDS_MODE): '%s' is not batch or mt",
                        settings->gds_mode);
    gds_state *state = malloc(sizeof *state);
    if (!state)
        return FAR_FAIL_MEMORY("the gds backend");
    *state = (gds_state){.agent = agent, .settings = settings, .batched = batched};
    state->work = (far_work_queue){.agent = agent, .width = 1};
    *opened = state;
    return FAR_OK;
}

static void stop_engines(gds_state *state)
{
    far_io_queue_destroy(state->blocking);
    far_io_queue_destroy(state->batches.queue);
    state->blocking = state->batches.queue = NULL;
}

static void close_backend(void *opened)
{
    gds_state *state = opened;
    stop_engines(state);
    free(state->batches.pool);
    free(state);
}

static void describe(const gds_state *state, const far_gds_caps *caps, char *text, size_t size)
{
    (void)snprintf(text, size, "%s, %s, %s", caps->name, state->settings->gds_mode,
                   caps->dma_summary);
}

static bool probe(void *opened, unsigned path, char *detail, size_t size)
{
    (void)path;
    const gds_state *state = opened;
    far_gds_caps caps;
    bool failed = atomic_load(&state->phase) == FAILED;
    if (failed || far_gds_probe(&caps) != FAR_OK) {
        (void)snprintf(detail, size, "%s", failed ? state->reason : far_last_error());
        return false;
    }
    describe(state, &caps, detail, size);
    return true;
}

static far_storage_request_rules rules_for(const gds_state *state, unsigned spread)
{
    return (far_storage_request_rules){.most_bytes = state->settings->gds_max_request_size,
                                       .most_parts = 1,
                                       .spread = spread,
                                       .vendor = true,
                                       .staging = far_agent_staging(state->agent)};
}

static far_status start_threads(gds_state *state)
{
    unsigned threads = (unsigned)state->settings->gds_threads;
    far_storage_request_rules rules = rules_for(state, threads);
    FAR_TRY(far_io_queue_create(state->agent, &rules, threads, &state->blocking));
    return far_io_queue_start_blocking(state->blocking, "far-gds", far_gds_perform);
}

static far_status start_batches(gds_state *state, const far_gds_caps *caps)
{
    const far_agent_options *settings = state->settings;
    far_gds_batches *batches = &state->batches;
    uint64_t threads = far_min(far_min(settings->gds_threads, settings->gds_batch_pool_size),
                               far_cpus_usable(far_agent_cpus(state->agent)));
    uint64_t entries =
        far_min(settings->gds_batch_limit, far_min(caps->batch_limit, FAR_GDS_BATCH_ENTRIES));
    /* Where that limit applies, the thread that submits or polls an entry also copies its bytes, so
     * the entries are divided among the threads. */
    if (caps->gpu_limit)
        entries = far_min(entries, far_max(caps->gpu_limit / threads, 1));
    batches->handles = (unsigned)settings->gds_batch_pool_size;
    batches->entries = (unsigned)entries;
    batches->threads = (unsigned)threads;
    far_storage_request_rules rules = rules_for(state, 1);
    FAR_TRY(far_io_queue_create(state->agent, &rules, batches->handles * entries, &batches->queue));
    return far_gds_batches_start(batches);
}

static void start(far_task *task)
{
    gds_state *state = FAR_CONTAINER(task, gds_state, starter);
    far_gds_caps caps;
    far_status status = far_gds_open(&caps);
    if (status == FAR_OK)
        status = start_threads(state);
    if (status == FAR_OK && state->batched)
        status = start_batches(state, &caps);
    if (status == FAR_OK) {
        state->caps = caps;
        for (unsigned i = 0; i < FAR_FS_COUNT; i++)
            state->without_dma |= caps.without_dma[state->batched][i] ? 1U << i : 0;
        describe(state, &caps, state->reason, sizeof state->reason);
        (void)snprintf(state->host_reason, sizeof state->host_reason, "%s%s", state->reason,
                       state->batched ? "; host memory takes blocking calls" : "");
    } else {
        (void)snprintf(state->reason, sizeof state->reason, "%s", far_last_error());
        stop_engines(state);
    }
    atomic_store(&state->phase, status == FAR_OK ? READY : FAILED);
    far_link_changed(state->link);
}

static phase ensure_started(gds_state *state)
{
    phase seen = atomic_load(&state->phase);
    if (seen != UNTRIED || !atomic_compare_exchange_strong(&state->phase, &seen, STARTING))
        return seen;
    state->starter.run = start;
    far_work_queue_add(&state->work, &state->starter);
    return STARTING;
}

static far_status open_link(void *opened, far_link *link, void **context)
{
    gds_state *state = opened;
    *context = NULL;
    if (!far_link_is_self(link))
        return FAR_OK;
    *context = state;
    state->link = link;
    uint64_t bytes = far_max(state->settings->gds_max_request_size, LEAST_CHUNK_BYTES);
    FAR_TRY(far_storage_route(link, "gds", bytes, ROUTE_QUEUE_DEPTH, NULL, &state->blocking_route));
    return far_storage_route(link, "gds batches", bytes, ROUTE_QUEUE_DEPTH, state,
                             &state->batch_route);
}

static void close_link(void *context)
{
    gds_state *state = context;
    if (state)
        far_work_queue_finish(&state->work);
}

static const char *lack_of_dma(const far_file *file, const void *state)
{
    const gds_state *self = state;
    return self->caps.without_dma[self->batched][file->file_system];
}

static const char *gpu_reason(const gds_state *state, const far_side *files)
{
    const char *lack = state->without_dma & far_file_systems_seen()
                           ? far_gds_query_files(files, lack_of_dma, state)
                           : NULL;
    return lack ? lack : state->reason;
}

static far_status route(void *context, const far_query *query, far_answer *answer)
{
    gds_state *state = context;
    bool gpu = query->local.kind == FAR_KIND_GPU;
    if (!state || (!gpu && !query->named))
        return FAR_ERR_NO_PATH;
    phase reached = ensure_started(state);
    if (reached == STARTING)
        return FAR_PENDING;
    const char *denial = reached == FAILED ? state->reason : far_gds_refusal(&query->remote);
    if (!denial && !gpu && !state->caps.host_memory)
        denial = "cuFile takes no host memory before CUDA 12.2";
    if (denial) {
        answer->reason = denial;
        answer->fallback = true;
        return FAR_ERR_NO_PATH;
    }
    answer->route = gpu && state->batched ? state->batch_route : state->blocking_route;
    answer->reason = gpu ? gpu_reason(state, &query->remote) : state->host_reason;
    return FAR_OK;
}

static void submit(void *context, far_chunk *chunk)
{
    const gds_state *state = context;
    far_io_queue_submit(chunk->rail_context ? state->batches.queue : state->blocking, chunk, NULL);
}

/* Cancels only queued work. The engines check the requests that they hold for stop orders
 * themselves. */
static void cancel_pending(void *context)
{
    const gds_state *state = context;
    if (!state || atomic_load(&state->phase) != READY)
        return;
    far_io_queue_cancel_pending(state->blocking);
    if (state->batched)
        far_io_queue_cancel_pending(state->batches.queue);
}

const far_backend far_gds_backend = {
    .version = FAR_BACKEND_VERSION,
    .size = sizeof(far_backend),
    .name = "gds",
    .paths = (const char *const[]){"gds", NULL},
    .priority = 40,
    .remote_kinds = FAR_KIND_BIT(FAR_KIND_FILE),
    .open = open_backend,
    .close = close_backend,
    .probe = probe,
    .link_open = open_link,
    .link_close = close_link,
    .route = route,
    .submit = submit,
    .cancel_pending = cancel_pending,
};
