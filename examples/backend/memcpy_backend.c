/* The smallest whole backend: a path that copies host memory within one agent. The core slices
 * transfers and spreads their chunks over its threads, so all that is left is to copy a chunk. */

#include <farcopy/backend/table.h>

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum { SEGMENTS = 256 };

/* The core reads these from the environment, and `farcopy info --options` lists them. */
enum { CHUNK_SIZE };
static const far_option options[] = {
    [CHUNK_SIZE] = {.name = "example_chunk_size",
                    .variable = "FARCOPY_EXAMPLE_CHUNK_SIZE",
                    .type = FAR_OPTION_SIZE,
                    .least = 64 << 10,
                    .most = 1 << 30,
                    .preset = "1MiB",
                    .help = "the most that one thread copies at a time on the path memcpy"},
    {0},
};

/* The backend needs no state but the values of its options. */
static far_status open_backend(far_agent *agent, unsigned index, uint32_t allowed, void **state)
{
    (void)allowed;
    *state = (void *)far_backend_options(agent, index);
    return FAR_OK;
}

/* Closes the backend or a link, neither of which owns anything. It serves as cancel_pending too:
 * every chunk ends within submit, so none is ever left to stop. */
static void do_nothing(void *unused)
{
    (void)unused;
}

static bool probe(void *state, unsigned path, char *detail, size_t size)
{
    (void)path;
    const far_option_value *values = state;
    snprintf(detail, size, "host memory within one agent, in chunks of %" PRIu64 " bytes",
             values[CHUNK_SIZE].number);
    return true;
}

/* A link's context is its route, which it has only towards the agent itself. */
static far_status open_link(void *state, far_link *link, void **context)
{
    const far_option_value *values = state;
    *context = NULL;
    if (!far_link_is_self(link))
        return FAR_OK;

    const far_route_shape shape = {
        .flags = FAR_ROUTE_DIRECT,
        .chunk_bytes = values[CHUNK_SIZE].number,
        .chunk_blocks = 4096,
        .small_bytes = 64 << 10,
        .small_blocks = 64,
        .queue_depth = 8,
        .max_pollers = 8,
    };
    far_route *route;
    far_status status = far_route_create(link, &shape, &route);
    if (status != FAR_OK)
        return status;
    *context = route;
    return far_rail_add(route, "memory", NULL, NULL);
}

static far_status choose_route(void *context, const far_query *query, far_answer *answer)
{
    (void)query;
    if (!context)
        return FAR_ERR_NO_PATH;
    answer->route = context;
    answer->reason = "both sides are host memory of this agent";
    return FAR_OK;
}

static char *locate(const far_region_table *table, uint16_t region, uint64_t offset)
{
    uintptr_t address = far_region_view_of(table->regions[region])->address + offset;
    return (char *)address; /* NOLINT(performance-no-int-to-ptr): the API's addresses are numbers */
}

/* Memory is touched only between enter and leave, which is what deregistering waits for. */
static far_status copy_batch(const far_batch *batch, bool reads)
{
    far_status status = far_regions_enter(&batch->local);
    if (status != FAR_OK)
        return status;
    status = far_regions_enter(&batch->remote);
    if (status == FAR_OK) {
        for (uint32_t i = 0; i < batch->count; i++) {
            const far_segment *segment = &batch->segments[i];
            char *local = locate(&batch->local, segment->local_region, segment->local);
            char *remote = locate(&batch->remote, segment->remote_region, segment->remote);
            memmove(reads ? local : remote, reads ? remote : local, segment->length);
        }
        far_regions_leave(&batch->remote);
    }
    far_regions_leave(&batch->local);
    return status;
}

static void submit(void *context, far_chunk *chunk)
{
    (void)context;
    far_segment segments[SEGMENTS];
    far_batch batch = {.segments = segments, .capacity = SEGMENTS};
    far_cursor cursor = {0};
    far_status status = FAR_OK;
    while (status == FAR_OK && far_chunk_resolve(chunk, &cursor, chunk->bytes, &batch))
        status = copy_batch(&batch, chunk->kind == FAR_CHUNK_READ);
    far_chunk_done(chunk, status);
}

static const char *const paths[] = {"memcpy", NULL};

static const far_backend table = {
    .version = FAR_BACKEND_VERSION,
    .size = sizeof(far_backend),
    .name = "example",
    .paths = paths,
    .priority = 0, /* ahead of the built-in backends */
    .local_kinds = FAR_KIND_BIT(FAR_KIND_HOST),
    .remote_kinds = FAR_KIND_BIT(FAR_KIND_HOST),
    .options = options,
    .open = open_backend,
    .close = do_nothing,
    .probe = probe,
    .link_open = open_link,
    .link_close = do_nothing,
    .route = choose_route,
    .submit = submit,
    .cancel_pending = do_nothing,
};

const far_backend *far_backend_entry(uint32_t version)
{
    return version == FAR_BACKEND_VERSION ? &table : NULL;
}
