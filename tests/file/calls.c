#include "file/calls.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

char *fresh_path(void)
{
    return test_text("%s/%" PRIx64, test_directory(), test_random());
}

static void close_descriptor(void *descriptor)
{
    check(close(*(int *)descriptor) == 0);
}

int open_for_case(const char *path, int flags)
{
    int *descriptor = test_memory(1, sizeof *descriptor);
    *descriptor = open(path, flags | O_CLOEXEC, 0640);
    if (*descriptor >= 0)
        test_defer(close_descriptor, descriptor);
    return *descriptor;
}

static void restore_limit(void *limit)
{
    check(setrlimit(RLIMIT_NOFILE, limit) == 0);
}

void limit_descriptors(unsigned most)
{
    if (syscall(SYS_close_range, UINT32_MAX, UINT32_MAX, 0) != 0)
        skip_because("this kernel has no close_range");
    struct rlimit *before = test_memory(1, sizeof *before);
    check(getrlimit(RLIMIT_NOFILE, before) == 0);
    if (before->rlim_max < most)
        skip_because("the hard limit on descriptors is too low");
    check(setrlimit(RLIMIT_NOFILE, &(struct rlimit){most, before->rlim_max}) == 0);
    test_defer(restore_limit, before);
}

rig plain_rig(void)
{
    return rig_open(NULL, NULL, &host_medium, &cached_medium, FAR_MIB);
}

far_region_info describe_region(const far_region *region)
{
    far_region_info info = FAR_INIT(info);
    check_ok(far_region_describe(region, &info));
    return info;
}

far_status move(rig both, far_operation operation, far_block local, far_block remote,
                far_transfer_options options)
{
    far_transfer *transfer;
    options.size = sizeof options;
    FAR_TRY(far_transfer_create(both.owner->agent, operation, &local, NULL, &remote, 1, &options,
                                &transfer));
    check_ok(far_transfer_post(transfer));
    far_status status = far_transfer_wait(transfer, PATIENCE);
    check_ok(far_transfer_release(transfer));
    return status;
}

far_status move_file(rig both, far_operation operation, uint64_t at, far_block remote)
{
    return move(both, operation, buffer_block(both.memory, at, remote.length), remote,
                (far_transfer_options){.remote_kind = FAR_KIND_FILE});
}
