/* Looking up paths. */
#include <farcopy/backend/clock.h>
#include <farcopy/backend/sized.h>
#include <farcopy/file.h>

#include <errno.h>
#include <fcntl.h>
#include <linux/fs.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

static uint64_t device_length(const char *path)
{
    uint64_t length = 0;
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0)
        return 0;
    if (ioctl(descriptor, BLKGETSIZE64, &length) != 0)
        length = 0;
    (void)close(descriptor);
    return length;
}

/* Saturates, because file systems can hold times that overflow 64 bits of nanoseconds. */
static int64_t nanoseconds(struct timespec time)
{
    int64_t sum;
    if (__builtin_mul_overflow(time.tv_sec, (int64_t)FAR_SECOND, &sum) ||
        __builtin_add_overflow(sum, time.tv_nsec, &sum))
        return time.tv_sec < 0 ? INT64_MIN : INT64_MAX;
    return sum;
}

static far_file_info look_up(const char *path)
{
    far_file_info info = FAR_INIT(info);
    struct stat stats;
    if (stat(path, &stats) != 0) {
        bool missing = errno == ENOENT || errno == ENOTDIR;
        info.status = missing ? FAR_ERR_NOT_FOUND : far_fail_errno(errno, "stat %s", path);
        return info;
    }
    info.mode = stats.st_mode;
    info.length = S_ISBLK(stats.st_mode) ? device_length(path) : (uint64_t)stats.st_size;
    info.modified = nanoseconds(stats.st_mtim);
    return info;
}

far_status far_file_query(const char *const *paths, size_t count, far_file_info *infos)
{
    if (count == 0)
        return FAR_OK;
    FAR_REQUIRE(paths);
    FAR_REQUIRE(infos);
    for (size_t i = 0; i < count; i++)
        if (!paths[i])
            return FAR_FAIL(FAR_ERR_INVALID, "path %zu is null", i);

    size_t stride = infos->size;
    for (size_t i = 0; i < count; i++) {
        far_file_info info = look_up(paths[i]);
        far_file_info *theirs = (void *)((char *)infos + i * stride);
        theirs->size = stride;
        FAR_TRY(far_sized_write(theirs, &info, sizeof info, "far_file_info"));
    }
    return FAR_OK;
}
