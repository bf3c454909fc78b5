/* The engines of the `file` path, and the choice between them. */
#include "base/thread.h"
#include "file/setups.h"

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

int main(int argc, char **argv)
{
    static const test_case others[] = {
        TEST(threads_take_over_where_io_uring_is_denied),
        TEST(a_named_engine_never_falls_back),
        TEST(blocks_that_are_neighbours_in_the_file_merge),
    };
    return storage_main(argc, argv, setups, FAR_COUNT(setups), others, FAR_COUNT(others));
}
