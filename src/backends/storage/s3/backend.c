/* The `s3` path: objects in a store that speaks S3's protocol. */
#include "backends/storage/s3/curl.h"
#include "backends/storage/s3/scheduler.h"

#include <farcopy/backend/sync.h>
#include <farcopy/backend/table.h>

#include <stdlib.h>

typedef struct s3_state {
    const far_option_value *options;
    far_route *route;
    char reason[96];

    /* The scheduler starts with the agent's first object, so that no post has to start it. */
    far_mutex start_lock;
    _Atomic(far_s3_scheduler *) scheduler;
} s3_state;

static far_status open_backend(far_agent *agent, unsigned index, uint32_t allowed, void **opened)
{
    (void)allowed;
    s3_state *state = calloc(1, sizeof *state);
    if (!state)
        return FAR_FAIL_MEMORY("the s3 backend");
    state->options = far_backend_options(agent, index);
    *opened = state;
    return FAR_OK;
}

static void close_backend(void *opened)
{
    s3_state *state = opened;
    if (state->scheduler)
        far_s3_scheduler_destroy(state->scheduler);
    free(state);
}

static void describe(const s3_state *state, char *text, size_t size)
{
    (void)snprintf(text, size, "libcurl %s, with up to %" PRIu64 " connections to a bucket",
                   far_curl.version->version, state->options[FAR_S3_CONNECTIONS].number);
}

static bool probe(void *state, unsigned path, char *detail, size_t size)
{
    (void)path;
    bool loaded = far_curl_load() == FAR_OK;
    if (loaded)
        describe(state, detail, size);
    else
        (void)snprintf(detail, size, "%s", far_last_error());
    return loaded;
}

far_status far_s3_scheduler_of(far_agent *agent, far_s3_scheduler **scheduler)
{
    void *opened;
    FAR_TRY(far_agent_backend_state(agent, "s3", &opened));
    s3_state *state = opened;
    far_status status = FAR_OK;
    far_lock(&state->start_lock);
    if (!(*scheduler = atomic_load(&state->scheduler))) {
        describe(state, state->reason, sizeof state->reason);
        status = far_s3_scheduler_create(agent, state->options, scheduler);
        atomic_store(&state->scheduler, *scheduler);
    }
    far_unlock(&state->start_lock);
    return status;
}

static far_status open_link(void *opened, far_link *link, void **context)
{
    s3_state *state = opened;
    *context = state;
    if (!far_link_is_self(link))
        return FAR_OK;
    /* The scheduler cuts the transfers and does the queueing. */
    far_route_shape shape = {.flags = FAR_ROUTE_WHOLE | FAR_ROUTE_DIRECT,
                             .chunk_bytes = UINT32_MAX,
                             .chunk_blocks = FAR_MAX_BLOCKS,
                             .queue_depth = 1,
                             .max_pollers = 1};
    far_rail *rail;
    FAR_TRY(far_route_create(link, &shape, &state->route));
    return far_rail_add(state->route, "s3", NULL, &rail);
}

static void close_link(void *context)
{
    (void)context; /* The route is freed with the link. */
}

static far_status route(void *context, const far_query *query, far_answer *answer)
{
    const s3_state *state = context;
    if (query->kind == FAR_CHUNK_NOTIFY || !query->allowed)
        return FAR_ERR_NO_PATH;
    answer->route = state->route;
    answer->reason = state->reason;
    return FAR_OK;
}

static void submit(void *context, far_chunk *chunk)
{
    far_s3_scheduler_submit(((s3_state *)context)->scheduler, chunk);
}

static void cancel_pending(void *context)
{
    far_s3_scheduler_cancel_pending(((s3_state *)context)->scheduler);
}

const far_backend far_s3_backend = {
    .version = FAR_BACKEND_VERSION,
    .size = sizeof(far_backend),
    .name = "s3",
    .paths = (const char *const[]){"s3", NULL},
    .priority = 60,
    .remote_kinds = FAR_KIND_BIT(FAR_KIND_OBJECT),
    .options = far_s3_options,
    .open = open_backend,
    .close = close_backend,
    .probe = probe,
    .link_open = open_link,
    .link_close = close_link,
    .route = route,
    .submit = submit,
    .cancel_pending = cancel_pending,
};
