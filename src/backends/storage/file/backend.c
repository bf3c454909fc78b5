/* The `file` path: io_uring, or threads that make blocking calls. */
#include "backends/storage/file/stager.h"
#include "backends/storage/file/uring.h"
#include "backends/storage/table.h"

#include <farcopy/backend/options.h>
#include <farcopy/backend/table.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHUNK_BYTES (16 * FAR_MIB)
#define CACHED_READ_BYTES (64 * FAR_KIB)

enum { ROUTE_QUEUE_DEPTH = 32, MOST_PARTS = 128, URING_SPREAD = 4 };

typedef enum engine_choice { ENGINE_AUTO, ENGINE_URING, ENGINE_THREADS } engine_choice;

typedef struct file_state {
    far_agent *agent;
    const far_agent_options *settings;
    engine_choice choice;
    far_route *host_route;
    far_route *gpu_route;

    /* Held to start the engine or the stager. Each of the next two pointers is set once, after the
     * state that it depends on. */
    far_mutex start_lock;
    _Atomic(far_io_queue *) queue;
    _Atomic(far_stager *) stager;
    bool fallback;
    char reason[FAR_MESSAGE_BYTES];
} file_state;

static far_status choose_engine(const char *name, engine_choice *choice)
{
    static const char *const names[] = {"auto", "uring", "threads"};
    for (size_t i = 0; i < FAR_COUNT(names); i++)
        if (strcmp(name, names[i]) == 0) {
            *choice = (engine_choice)i;
            return FAR_OK;
        }
    return FAR_FAIL(FAR_ERR_INVALID,
                    "file_engine (FARCOPY_FILE_ENGINE): '%s' is not auto, uring or threads", name);
}

static far_status open_backend(far_agent *agent, unsigned index, uint32_t allowed, void **opened)
{
    (void)index;
    (void)allowed;
    const far_agent_options *settings = far_agent_settings(agent);
    engine_choice choice;
    FAR_TRY(choose_engine(settings->file_engine, &choice));
    file_state *state = *opened = malloc(sizeof *state);
    if (!state)
        return FAR_FAIL_MEMORY("the file backend");
    *state = (file_state){.agent = agent, .settings = settings, .choice = choice};
    return FAR_OK;
}

static void close_backend(void *opened)
{
    file_state *state = opened;
    far_stager_destroy(state->stager);
    far_io_queue_destroy(state->queue);
    free(state);
}

static unsigned thread_count(const file_state *state)
{
    return (unsigned)far_min(state->settings->file_threads, state->settings->file_depth);
}

/* `uring` is the result of starting io_uring. After a failure, this thread's error message has the
 * cause. */
static void describe_engine(const file_state *state, far_status uring, char *text, size_t size)
{
    if (state->choice == ENGINE_THREADS)
        (void)snprintf(text, size, "%u threads", thread_count(state));
    else if (uring == FAR_OK)
        (void)snprintf(text, size, "io_uring, depth %" PRIu64, state->settings->file_depth);
    else if (state->choice == ENGINE_AUTO)
        (void)snprintf(text, size, "%u threads, as %s", thread_count(state), far_last_error());
    else
        (void)snprintf(text, size, "%s", far_last_error());
}

static bool probe(void *opened, unsigned path, char *detail, size_t size)
{
    (void)path;
    const file_state *state = opened;
    far_status uring = state->choice == ENGINE_THREADS ? FAR_OK : far_uring_probe();
    describe_engine(state, uring, detail, size);
    return uring == FAR_OK || state->choice == ENGINE_AUTO;
}

static far_status start_queue(const file_state *state, bool uring, far_io_queue **queue)
{
    unsigned requests = uring ? (unsigned)state->settings->file_depth : thread_count(state);
    far_storage_request_rules rules = {.most_bytes = CHUNK_BYTES,
                                       .most_parts = MOST_PARTS,
                                       .spread = uring ? URING_SPREAD : requests};
    FAR_TRY(far_io_queue_create(state->agent, &rules, requests, queue));
    far_status status =
        uring ? far_uring_start(*queue, requests, far_or_zero(state->settings->spin))
              : far_io_queue_start_blocking(*queue, "far-file", far_storage_request_perform);
    if (status != FAR_OK)
        far_io_queue_destroy(*queue);
    return status;
}

static far_status start_engine(file_state *state)
{
    far_io_queue *queue = NULL;
    far_status uring =
        state->choice == ENGINE_THREADS ? FAR_ERR_UNSUPPORTED : start_queue(state, true, &queue);
    if (uring != FAR_OK && state->choice == ENGINE_URING)
        return uring;
    describe_engine(state, uring, state->reason, sizeof state->reason);
    state->fallback = uring != FAR_OK && uring != FAR_ERR_UNSUPPORTED;
    if (uring != FAR_OK)
        FAR_TRY(start_queue(state, false, &queue));
    atomic_store(&state->queue, queue);
    return FAR_OK;
}

static far_status start(file_state *state, bool gpu)
{
    far_lock(&state->start_lock);
    far_status status = state->queue ? FAR_OK : start_engine(state);
    if (status == FAR_OK && gpu && !state->stager) {
        far_stager *stager = NULL;
        status = far_stager_create(state->agent, state->queue, &stager);
        atomic_store(&state->stager, stager);
    }
    far_unlock(&state->start_lock);
    return status;
}

static far_status open_link(void *opened, far_link *link, void **context)
{
    file_state *state = opened;
    *context = state;
    if (!far_link_is_self(link))
        return FAR_OK;
    FAR_TRY(
        far_storage_route(link, "file", CHUNK_BYTES, ROUTE_QUEUE_DEPTH, NULL, &state->host_route));
    uint64_t chunk_bytes = far_stager_chunk_bytes(state->agent);
    return far_storage_route(link, "staged file", chunk_bytes,
                             (unsigned)(state->settings->staging_memory / chunk_bytes), state,
                             &state->gpu_route);
}

static void close_link(void *context)
{
    (void)context; /* The routes are freed with the link. */
}

static far_status route(void *context, const far_query *query, far_answer *answer)
{
    file_state *state = context;
    bool gpu = query->local.kind == FAR_KIND_GPU;
    if (FAR_UNLIKELY(gpu ? !state->stager : !state->queue))
        FAR_TRY(start(state, gpu));
    answer->route = gpu ? state->gpu_route : state->host_route;
    answer->reason = state->reason;
    answer->fallback = state->fallback;
    return FAR_OK;
}

/* Serves a small read from the page cache on the calling thread, which is quicker than waking an
 * engine thread. Returns false, without ending the chunk, for any other chunk. */
static bool read_cached(far_chunk *chunk)
{
    if (chunk->kind != FAR_CHUNK_READ || chunk->blocks != 1 || chunk->bytes > CACHED_READ_BYTES)
        return false;
    size_t count;
    far_region *const *files = far_chunk_remote_regions(chunk, &count);
    if (far_region_enter(files[0]) != FAR_OK)
        return false;
    bool direct = far_file_of(files[0])->direct; /* a cheap guess: the chunk may use another file */
    far_region_leave(files[0]);
    far_storage_job *job;
    if (direct || far_storage_job_open(chunk, &job) != FAR_OK)
        return false;

    const far_segment *segment = job->segments;
    far_file *file = job->count ? far_file_of(far_storage_job_file_region(job, segment)) : NULL;
    bool done = false;
    if (file && !file->direct && far_file_try_enter(file)) {
        done = preadv2(file->descriptor, &(struct iovec){job->pieces->memory, chunk->bytes}, 1,
                       (off_t)far_storage_job_file_offset(job, segment),
                       RWF_NOWAIT) == (ssize_t)chunk->bytes;
        far_file_leave(file);
    }
    if (done)
        far_storage_job_close(job, FAR_OK);
    else
        far_storage_job_discard(job);
    return done;
}

static void submit(void *context, far_chunk *chunk)
{
    file_state *state = context;
    if (chunk->rail_context && chunk->kind != FAR_CHUNK_FLUSH)
        far_stager_submit(state->stager, chunk);
    else if (!read_cached(chunk))
        far_io_queue_submit(state->queue, chunk, NULL);
}

static void cancel_pending(void *context)
{
    file_state *state = context;
    if (state->stager)
        far_stager_cancel_pending(state->stager);
    if (state->queue)
        far_io_queue_cancel_pending(state->queue);
}

const far_backend far_file_backend = {
    .version = FAR_BACKEND_VERSION,
    .size = sizeof(far_backend),
    .name = "file",
    .paths = (const char *const[]){"file", NULL},
    .priority = 50,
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
