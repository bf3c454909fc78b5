/* File regions. */
#include <farcopy/file.h>

#include "base/sized.h"
#include "core/agent.h"
#include "core/region.h"
#include "storage/file.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

enum {
    COMMON_FLAGS = FAR_FILE_READ_ONLY | FAR_FILE_USE_ID,
    OPEN_FLAGS = FAR_FILE_CREATE | FAR_FILE_DIRECT | FAR_FILE_SYNC | FAR_FILE_NOATIME,
};

#define LARGEST_OFFSET ((uint64_t)INT64_MAX)

/* Above every descriptor, and exact in a double for callers that hold numbers in one. */
static _Atomic uint64_t next_path_id = UINT64_C(1) << 48;

static far_status read_options(const far_file_options *given, far_file_options *options)
{
    FAR_TRY(far_sized_read(options, sizeof *options, given, "far_file_options"));
    uint32_t unknown = options->flags & ~(uint32_t)(COMMON_FLAGS | OPEN_FLAGS);
    if (unknown)
        return FAR_FAIL(FAR_ERR_INVALID, "far_file_options.flags has the unknown flag %#x",
                        unknown);
    if (options->offset >= LARGEST_OFFSET ||
        !far_within(options->offset, options->length, LARGEST_OFFSET))
        return FAR_FAIL(FAR_ERR_RANGE,
                        "%" PRIu64 " bytes at offset %" PRIu64 " overflow a file's offsets",
                        options->length, options->offset);
    if (!options->length)
        options->length = LARGEST_OFFSET - options->offset;
    if (options->id)
        options->flags |= FAR_FILE_USE_ID;
    return FAR_OK;
}

static void release_file(void *file)
{
    far_file_release(file);
}

static far_status add_region(far_agent *agent, int descriptor, const far_file_options *options,
                             far_region **region)
{
    far_file *file;
    FAR_TRY(far_file_share(descriptor, &file));
    bool read_only = (options->flags & FAR_FILE_READ_ONLY) || (file->flags & O_ACCMODE) == O_RDONLY;
    far_region_view view = {
        .address = options->offset,
        .length = options->length,
        .kind = FAR_KIND_FILE,
        .flags = read_only ? FAR_REGION_READ_ONLY : 0,
        .device = -1,
    };
    far_status status = far_region_add(agent, &view, options->id, file, release_file, region);
    if (status != FAR_OK)
        far_file_release(file);
    return status;
}

far_status far_file_register(far_agent *agent, int descriptor, const far_file_options *options,
                             far_region **region)
{
    FAR_CHECK_HANDLE(agent);
    FAR_REQUIRE(region);
    far_file_options settled;
    FAR_TRY(read_options(options, &settled));
    if (settled.flags & OPEN_FLAGS)
        return FAR_FAIL(FAR_ERR_INVALID,
                        "the flags %#x are for far_file_open: descriptor %d keeps its own",
                        settled.flags & OPEN_FLAGS, descriptor);
    if (!(settled.flags & FAR_FILE_USE_ID))
        settled.id = (uint64_t)descriptor;

    far_status status = add_region(agent, descriptor, &settled, region);
    if (status != FAR_OK)
        return FAR_FAIL(status, "cannot register descriptor %d: %s", descriptor, far_last_error());
    return FAR_OK;
}

static far_status open_path(const char *path, uint32_t wanted, int *descriptor)
{
    int flags = wanted & FAR_FILE_READ_ONLY ? O_RDONLY : O_RDWR;
    flags |= wanted & FAR_FILE_CREATE ? O_CREAT : 0;
    flags |= wanted & FAR_FILE_DIRECT ? O_DIRECT : 0;
    flags |= wanted & FAR_FILE_SYNC ? O_SYNC : 0;
    flags |= wanted & FAR_FILE_NOATIME ? O_NOATIME : 0;

    /* Without O_NONBLOCK, the path of a pipe would wait for a writer before it could be refused. */
    *descriptor = open(path, flags | O_CLOEXEC | O_NOCTTY | O_NONBLOCK, 0666);
    if (*descriptor >= 0 && fcntl(*descriptor, F_SETFL, flags) == 0)
        return FAR_OK;

    int error = errno;
    if (*descriptor >= 0)
        (void)close(*descriptor);
    if (error == EINVAL && (flags & O_DIRECT))
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "cannot open %s: it does not support O_DIRECT", path);
    far_status status = far_fail_errno(error, "cannot open %s", path);
    return error == EISDIR ? FAR_ERR_INVALID : error == ENOTDIR ? FAR_ERR_NOT_FOUND : status;
}

far_status far_file_open(far_agent *agent, const char *path, const far_file_options *options,
                         far_region **region)
{
    FAR_CHECK_HANDLE(agent);
    FAR_REQUIRE(path);
    FAR_REQUIRE(region);
    far_file_options settled;
    FAR_TRY(read_options(options, &settled));
    if (!(settled.flags & FAR_FILE_USE_ID))
        settled.id = atomic_fetch_add(&next_path_id, 1);

    int descriptor;
    FAR_TRY(open_path(path, settled.flags, &descriptor));
    far_status status = add_region(agent, descriptor, &settled, region);
    (void)close(descriptor); /* nothing was written through it */
    if (status != FAR_OK)
        return FAR_FAIL(status, "cannot register %s: %s", path, far_last_error());
    return FAR_OK;
}
