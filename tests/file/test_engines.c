/* The engines of the `file` path, and the choice between them. */
#include "core/agent.h"
#include "core/link.h"
#include "file/setups.h"
#include "util/thread.h"

#include <farcopy/backend/parse.h>

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>

static rig open_denied(long system_call, const char *options)
{
    if (uring_lacking())
        skip_because("%s", uring_lacking());
    process *home = process_start(NULL);
    process_deny(home, system_call, EPERM);
    return rig_open(home, options, &host_medium, &direct_medium, FAR_MIB);
}

static void threads_take_over_where_io_uring_is_denied(void)
{
    static const long calls[] = {SYS_io_uring_setup, SYS_io_uring_enter};
    for (size_t i = 0; i < FAR_COUNT(calls); i++) {
        plan *moves = rig_plan(open_denied(calls[i], "log=off"), FAR_READ, 16, 5000);
        outcome ended = plan_verify(moves, NULL);
        check(strcmp(ended.path, "file") == 0 && ended.fallback);
        check_that(strstr(ended.reason, "threads, as io_uring is not available"), "%s",
                   ended.reason);
        ended = plan_run(moves, &(far_transfer_options){.flags = FAR_TRANSFER_NO_FALLBACK});
        check(ended.status == FAR_ERR_NO_PATH && strstr(ended.message, "io_uring"));
    }
}

static void a_named_engine_never_falls_back(void)
{
    rig both = open_denied(SYS_io_uring_setup, "file_engine=uring");
    outcome ended = plan_run(rig_plan(both, FAR_READ, 1, 4096), NULL);
    check(ended.status == FAR_ERR_PERMISSION && strstr(ended.message, "io_uring"));
    buffer_check(both.memory);
}

static uint64_t read_calls(void)
{
    char text[512];
    if (!far_read_text("/proc/self/io", text, sizeof text))
        skip_because("this kernel does not count system calls");
    return strtoull(strstr(text, "syscr:") + strlen("syscr:"), NULL, 10);
}

static void blocks_that_are_neighbours_in_the_file_merge(void)
{
    rig both = rig_open(NULL, "file_engine=threads", &host_medium, &cached_medium, 4 * FAR_MIB);
    plan *moves = rig_plan(both, FAR_READ, 1024, 4096);
    plan_verify(moves, NULL);
    uint64_t before = read_calls();
    check_ok(plan_run(moves, NULL).status);
    uint64_t calls = read_calls() - before;
    check_that(calls <= 32, "1024 blocks took %" PRIu64 " calls", calls);
}

static far_backend file_backend = {.size = sizeof file_backend};
static far_backend slow_backend;
static atomic_uint links_opened;

static far_status open_link_slowly(void *state, far_link *link, void **context)
{
    links_opened++;
    test_sleep(20 * FAR_MILLISECOND);
    return file_backend.link_open(state, link, context);
}

static void get_slow_link(unsigned number, void *shared)
{
    (void)number;
    far_agent *agent = shared;
    far_link *link;
    for (unsigned i = 0; i < agent->backends.count; i++)
        if (agent->backends.slots[i].table == &slow_backend)
            check_ok(far_link_get(agent->self, i, &link));
}

/* The backend keeps the routes of the last link that it has opened. */
static void threads_that_post_first_together_open_one_link(void)
{
    far_agent *agent = node_start(NULL, "crowd", "paths=file")->agent;
    check_ok(far_backend_builtin("file", &file_backend));
    slow_backend = file_backend;
    slow_backend.link_open = open_link_slowly;
    for (unsigned i = 0; i < agent->backends.count; i++)
        if (strcmp(agent->backends.slots[i].table->name, "file") == 0)
            agent->backends.slots[i].table = &slow_backend;
    test_threads(4, get_slow_link, agent);
    check(links_opened == 1);
}

int main(int argc, char **argv)
{
    static const test_case others[] = {
        TEST(threads_take_over_where_io_uring_is_denied),
        TEST(a_named_engine_never_falls_back),
        TEST(blocks_that_are_neighbours_in_the_file_merge),
        TEST(threads_that_post_first_together_open_one_link),
    };
    return storage_main(argc, argv, setups, FAR_COUNT(setups), others, FAR_COUNT(others));
}
