#include "kit/stub.h"

#include <dlfcn.h>
#include <stdio.h>

static far_status open_backend(far_agent *agent, unsigned index, uint32_t allowed, void **state)
{
    (void)index, (void)allowed;
    *state = agent;
    return FAR_OK;
}

static void do_nothing(void *unused)
{
    (void)unused;
}

static bool probe(void *state, unsigned path, char *detail, size_t size)
{
    (void)state, (void)path;
    (void)snprintf(detail, size, "a test");
    return true;
}

static far_status open_link(void *state, far_link *link, void **context)
{
    (void)state;
    static const far_route_shape shape = {.chunk_bytes = FAR_MIB,
                                          .chunk_blocks = 64,
                                          .small_bytes = FAR_MIB,
                                          .small_blocks = 64,
                                          .queue_depth = 8,
                                          .max_pollers = 1};
    far_route *route = NULL;
    FAR_TRY(far_route_create(link, &shape, &route));
    *context = route;
    return far_rail_add(route, "stub", NULL, NULL);
}

static far_status choose_route(void *context, const far_query *query, far_answer *answer)
{
    (void)query;
    answer->route = context;
    return FAR_OK;
}

static void submit(void *context, far_chunk *chunk)
{
    (void)context;
    far_chunk_done(chunk, FAR_OK);
}

far_backend stub_table(void)
{
    static const char *const paths[] = {"stub", NULL};
    return (far_backend){
        .version = FAR_BACKEND_VERSION,
        .size = sizeof(far_backend),
        .name = "stub",
        .paths = paths,
        .open = open_backend,
        .close = do_nothing,
        .probe = probe,
        .link_open = open_link,
        .link_close = do_nothing,
        .route = choose_route,
        .submit = submit,
        .cancel_pending = do_nothing,
    };
}

void stub_install(const far_backend *table)
{
    const char *folder = test_text("%s/kit-plugin", test_program_directory());
    void *library = dlopen(test_text("%s/plugin.so", folder), RTLD_NOW);
    check_that(library, "%s", dlerror());
    *(const far_backend **)dlsym(library, "plugin_table") = table;
    test_setenv("FARCOPY_BACKEND_DIR", folder);
}
