/* File regions. */
#include <farcopy/backend/fork.h>
#include <farcopy/backend/sized.h>
#include <farcopy/backend/storage.h>
#include <farcopy/file.h>

#include "backends/storage/table.h"

#include <errno.h>
#include <fcntl.h>

enum {
    COMMON_FLAGS = FAR_FILE_READ_ONLY | FAR_FILE_USE_ID,
    OPEN_FLAGS = FAR_FILE_CREATE | FAR_FILE_DIRECT | FAR_FILE_SYNC | FAR_FILE_NOATIME,
    PRIVATE_MODE = 0600,
    MODE_BITS = 0777,
};

#define LARGEST_OFFSET ((uint64_t)INT64_MAX)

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
    if (options->mode && !(options->flags & FAR_FILE_CREATE))
        return FAR_FAIL(FAR_ERR_INVALID, "a mode is only for FAR_FILE_CREATE");
    if (options->mode & ~(uint32_t)MODE_BITS)
        return FAR_FAIL(FAR_ERR_INVALID, "the mode %#o is not within %#o", options->mode,
                        MODE_BITS);
    if (!options->mode)
        options->mode = PRIVATE_MODE;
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

/* Takes over the reference to `file`. `descriptor` is the one that the program registered, or
 * -1. */
static far_status add_region(far_agent *agent, far_file *file, int descriptor,
                             const far_file_options *options, far_region **region)
{
    bool read_only = (options->flags & FAR_FILE_READ_ONLY) || (file->flags & O_ACCMODE) == O_RDONLY;
    far_storage_range range = {
        .size = sizeof range,
        .kind = FAR_KIND_FILE,
        .flags = read_only ? FAR_REGION_READ_ONLY : 0,
        .offset = options->offset,
        .length = options->length,
        .id = options->flags & FAR_FILE_USE_ID ? &options->id : NULL,
        .descriptor = descriptor,
        .device = file->device,
        .inode = file->inode,
        .record = file,
        .release = release_file,
    };
    return far_storage_register(agent, &range, region);
}

far_status far_file_register(far_agent *agent, int descriptor, const far_file_options *options,
                             far_region **region)
{
    FAR_REQUIRE(agent);
    FAR_TRY(far_agent_check_fork(agent));
    FAR_REQUIRE(region);
    far_file_options checked;
    FAR_TRY(read_options(options, &checked));
    if (checked.flags & OPEN_FLAGS)
        return FAR_FAIL(FAR_ERR_INVALID,
                        "the flags %#x are for far_file_open: descriptor %d keeps its own",
                        checked.flags & OPEN_FLAGS, descriptor);

    far_file *file;
    far_status status = far_file_share(descriptor, &file);
    if (status == FAR_OK)
        status = add_region(agent, file, descriptor, &checked, region);
    if (status != FAR_OK)
        return FAR_FAIL(status, "cannot register descriptor %d: %s", descriptor, far_last_error());
    return FAR_OK;
}

static int flags_for(uint32_t wanted)
{
    int flags = wanted & FAR_FILE_READ_ONLY ? O_RDONLY : O_RDWR;
    flags |= wanted & FAR_FILE_CREATE ? O_CREAT : 0;
    flags |= wanted & FAR_FILE_DIRECT ? O_DIRECT : 0;
    flags |= wanted & FAR_FILE_SYNC ? O_SYNC : 0;
    flags |= wanted & FAR_FILE_NOATIME ? O_NOATIME : 0;
    return flags;
}

static far_status open_path(const char *path, int flags, mode_t mode, int *descriptor)
{
    /* Without O_NONBLOCK, opening a pipe would wait for a writer before the pipe could be
     * refused. */
    int opened;
    do
        opened = open(path, flags | O_CLOEXEC | O_NOCTTY | O_NONBLOCK, mode);
    while (far_files_make_room(opened));
    *descriptor = far_file_own(opened);
    if (*descriptor >= 0 && fcntl(*descriptor, F_SETFL, flags) == 0)
        return FAR_OK;

    int error = errno;
    far_descriptor_close(*descriptor);
    if (error == EINVAL && (flags & O_DIRECT))
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "cannot open %s: it does not support O_DIRECT", path);
    far_status status = far_fail_errno(error, "cannot open %s", path);
    return error == EISDIR ? FAR_ERR_INVALID : error == ENOTDIR ? FAR_ERR_NOT_FOUND : status;
}

far_status far_file_open(far_agent *agent, const char *path, const far_file_options *options,
                         far_region **region)
{
    FAR_REQUIRE(agent);
    FAR_TRY(far_agent_check_fork(agent));
    FAR_REQUIRE(path);
    FAR_REQUIRE(region);
    far_file_options checked;
    FAR_TRY(read_options(options, &checked));

    int flags = flags_for(checked.flags);
    far_status status = FAR_OK;
    far_file *file = far_file_share_locked(path, flags);
    if (!file) {
        int descriptor;
        FAR_TRY(open_path(path, flags, checked.mode, &descriptor));
        status = far_file_adopt(descriptor, &file);
    }
    if (status == FAR_OK)
        status = add_region(agent, file, -1, &checked, region);
    if (status != FAR_OK)
        return FAR_FAIL(status, "cannot register %s: %s", path, far_last_error());
    return FAR_OK;
}
