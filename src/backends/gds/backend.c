/* The `gds` path: GPUDirect Storage, as batches or from threads that make blocking calls. */
#include "backends/gds/batch.h"
#include "base/thread.h"
#include "core/agent.h"
#include "storage/route.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LEAST_CHUNK_BYTES (16 * FAR_MIB)

enum { WINDOW = 32 };

/* The vendor's library is opened on a separate thread, for the first transfer that needs it. */
typedef enum phase { UNTRIED, STARTING, READY, FAILED } phase;

typedef struct gds_state {
    far_agent *agent;
    const far_agent_options *settings;
    bool batched;
    far_staging *edges;
    far_link *link; /* the agent's link to itself */
    far_route *blocking_route;
    far_route *batch_route; /* Only the chunks of this route have a rail_context. */

    _Atomic phase phase; /* Storing READY or FAILED publishes the fields below. */
    pthread_t starter;
    bool has_starter;
    far_feed *blocking; /* serves everything in `mt` mode, and host memory in `batch` mode */
    far_gds_batches batches;
    far_gds_facts facts;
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
    state->edges = far_agent_staging(agent);
    *opened = state;
    return FAR_OK;
}

static void stop_engines(gds_state *state)
{
    far_feed_destroy(state->blocking);
    far_feed_destroy(state->batches.feed);
    far_gds_batches_free(&state->batches);
    state->blocking = state->batches.feed = NULL;
}

static void close_backend(void *opened)
{
    gds_state *state = opened;
    stop_engines(state);
    free(state);
}

static void describe(const gds_state *state, const far_gds_facts *facts, char *text, size_t size)
{
    (void)snprintf(text, size, "%s, %s, %s", facts->name, state->settings->gds_mode, facts->manner);
}

static bool probe(void *opened, unsigned path, char *detail, size_t size)
{
    (void)path;
    const gds_state *state = opened;
    far_gds_facts facts;
    bool failed = atomic_load(&state->phase) == FAILED;
    if (failed || far_gds_probe(&facts) != FAR_OK) {
        (void)snprintf(detail, size, "%s", failed ? state->reason : far_last_error());
        return false;
    }
    describe(state, &facts, detail, size);
    return true;
}

static far_storage_request_rules rules_for(const gds_state *state, unsigned spread)
{
    return (far_storage_request_rules){.most_bytes = state->settings->gds_max_request_size,
                                       .most_parts = 1,
                                       .spread = spread,
                                       .vendor = true};
}

static far_status start_threads(gds_state *state)
{
    unsigned threads = (unsigned)state->settings->gds_threads;
    far_storage_request_rules rules = rules_for(state, threads);
    FAR_TRY(far_feed_create(state->agent, &rules, threads, &state->blocking));
    return far_feed_start_blocking(state->blocking, "far-gds", threads, far_gds_perform,
                                   state->edges);
}

static far_status start_batches(gds_state *state, const far_gds_facts *facts)
{
    const far_agent_options *settings = state->settings;
    far_gds_batches *batches = &state->batches;
    uint64_t threads = far_min(far_min(settings->gds_threads, settings->gds_batch_pool_size),
                               far_cpus_usable(far_agent_cpus(state->agent)));
    uint64_t entries =
        far_min(settings->gds_batch_limit, far_min(facts->batch_limit, FAR_GDS_BATCH_ENTRIES));
    /* Where that limit applies, the thread that submits or polls an entry also copies its bytes, so
     * the entries are divided among the threads. */
    if (facts->gpu_limit)
        entries = far_min(entries, far_max(facts->gpu_limit / threads, 1));
    batches->edges = state->edges;
    batches->handles = (unsigned)settings->gds_batch_pool_size;
    batches->entries = (unsigned)entries;
    batches->threads = (unsigned)threads;
    far_storage_request_rules rules = rules_for(state, 1);
    FAR_TRY(far_feed_create(state->agent, &rules, batches->handles * entries, &batches->feed));
    return far_gds_batches_start(batches);
}

static void *start(void *argument)
{
    gds_state *state = argument;
    far_gds_facts facts;
    far_status status = far_gds_open(&facts);
    if (status == FAR_OK)
        status = start_threads(state);
    if (status == FAR_OK && state->batched)
        status = start_batches(state, &facts);
    if (status == FAR_OK) {
        state->facts = facts;
        for (unsigned i = 0; i < FAR_FS_COUNT; i++)
            state->without_dma |= facts.without_dma[state->batched][i] ? 1U << i : 0;
        describe(state, &facts, state->reason, sizeof state->reason);
        (void)snprintf(state->host_reason, sizeof state->host_reason, "%s%s", state->reason,
                       state->batched ? "; host memory takes blocking calls" : "");
    } else {
        (void)snprintf(state->reason, sizeof state->reason, "%s", far_last_error());
        stop_engines(state);
    }
    atomic_store(&state->phase, status == FAR_OK ? READY : FAILED);
    far_link_changed(state->link);
    return NULL;
}

static phase ensure_started(gds_state *state)
{
    phase seen = atomic_load(&state->phase);
    if (seen != UNTRIED || !atomic_compare_exchange_strong(&state->phase, &seen, STARTING))
        return seen;
    state->has_starter = far_thread_start(&state->starter, "far-gds-open",
                                          far_agent_cpus(state->agent), start, state) == FAR_OK;
    if (!state->has_starter)
        (void)start(state);
    return atomic_load(&state->phase);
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
    FAR_TRY(far_storage_route(link, "gds", bytes, WINDOW, NULL, &state->blocking_route));
    return far_storage_route(link, "gds batches", bytes, WINDOW, state, &state->batch_route);
}

static void close_link(void *context)
{
    const gds_state *state = context;
    if (state && state->has_starter)
        (void)pthread_join(state->starter, NULL);
}

static const char *lack_of_dma(const far_file *file, const void *state)
{
    const gds_state *self = state;
    return self->facts.without_dma[self->batched][file->file_system];
}

static const char *gpu_reason(const gds_state *state, const far_side *files)
{
    const char *lack = state->without_dma & far_file_systems_seen()
                           ? far_gds_ask_files(files, lack_of_dma, state)
                           : NULL;
    return lack ? lack : state->reason;
}

static far_status route(void *context, const far_query *query, far_answer *answer)
{
    gds_state *state = context;
    bool gpu = query->local.kind == FAR_KIND_GPU;
    if (!far_storage_wanted(query, answer) || !state || (!gpu && !query->named))
        return FAR_ERR_NO_PATH;
    phase reached = ensure_started(state);
    if (reached == STARTING)
        return FAR_PENDING;
    const char *denial = reached == FAILED ? state->reason : far_gds_refusal(&query->remote);
    if (!denial && !gpu && !state->facts.host_memory)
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
    far_feed_submit(chunk->rail_context ? state->batches.feed : state->blocking, chunk, NULL);
}

/* Cancels only queued work. The engines check the requests that they hold for stop orders
 * themselves. */
static void sweep(void *context)
{
    const gds_state *state = context;
    if (!state || atomic_load(&state->phase) != READY)
        return;
    far_feed_sweep(state->blocking);
    if (state->batched)
        far_feed_sweep(state->batches.feed);
}

const far_backend far_gds_backend = {
    .version = FAR_BACKEND_VERSION,
    .name = "gds",
    .paths = (const char *const[]){"gds", NULL},
    .rank = 40,
    .open = open_backend,
    .close = close_backend,
    .probe = probe,
    .link_open = open_link,
    .link_close = close_link,
    .route = route,
    .submit = submit,
    .sweep = sweep,
};
