#include "backends/storage/file.h"

#include "backends/storage/table.h"

#include <farcopy/backend/clock.h>
#include <farcopy/backend/fork.h>
#include <farcopy/backend/storage.h>

#include <errno.h>
#include <linux/fs.h>
#include <linux/magic.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <unistd.h>

enum {
    USUAL_SECTOR = 4096, /* suits every disk; used if the kernel reports no sector size */
    LARGEST_BLOCK = 65536,
    LINK_BYTES = 32,
};

static void learn_alignment(far_file *file, int descriptor, const struct stat *stats)
{
    int sector = USUAL_SECTOR;
    if (S_ISBLK(stats->st_mode) && ioctl(descriptor, BLKSSZGET, &sector) != 0)
        sector = USUAL_SECTOR;
    file->sector = file->memory_alignment = (uint32_t)sector;
#ifdef STATX_DIOALIGN
    struct statx more;
    if (file->direct && statx(descriptor, "", AT_EMPTY_PATH, STATX_DIOALIGN, &more) == 0 &&
        (more.stx_mask & STATX_DIOALIGN) && more.stx_dio_offset_align && more.stx_dio_mem_align) {
        file->memory_alignment = more.stx_dio_mem_align;
        file->sector = (uint32_t)far_max(more.stx_dio_offset_align, more.stx_dio_mem_align);
    }
#endif
    /* A larger st_blksize is a network file system's preferred I/O size, and not a block size. */
    uint64_t block = (uint64_t)stats->st_blksize;
    if (block > LARGEST_BLOCK || (block & (block - 1)))
        block = 0;
    file->page = (uint32_t)far_max(far_max((uint64_t)sysconf(_SC_PAGESIZE), block), file->sector);
}

static _Atomic uint32_t file_systems_seen;

uint32_t far_file_systems_seen(void)
{
    return atomic_load(&file_systems_seen);
}

static far_file_system ask_file_system(int descriptor)
{
    static const struct {
        uint32_t magic;
        far_file_system kind;
    } known[] = {
        {EXT4_SUPER_MAGIC, FAR_FS_EXT4_OR_XFS},
        {XFS_SUPER_MAGIC, FAR_FS_EXT4_OR_XFS},
        {BTRFS_SUPER_MAGIC, FAR_FS_BTRFS_OR_ZFS},
        {0x2fc12fc1, FAR_FS_BTRFS_OR_ZFS},
        {F2FS_SUPER_MAGIC, FAR_FS_OTHER_LOCAL},
        {OVERLAYFS_SUPER_MAGIC, FAR_FS_OTHER_LOCAL},
        {TMPFS_MAGIC, FAR_FS_TMPFS},
        {NFS_SUPER_MAGIC, FAR_FS_NFS},
        {0x0bd00bd0, FAR_FS_LUSTRE},
        {0x47504653, FAR_FS_GPFS},
        {0x18031977, FAR_FS_WEKA},
        {0x19830326, FAR_FS_BEEGFS},
    };
    struct statfs stats;
    if (fstatfs(descriptor, &stats) != 0)
        return FAR_FS_OTHER;
    for (size_t i = 0; i < FAR_COUNT(known); i++)
        if ((uint32_t)stats.f_type == known[i].magic)
            return known[i].kind;
    return FAR_FS_OTHER;
}

/* On a network file system fstatfs asks the servers, and some programs register a file for each
 * transfer. Each thread therefore caches its last answer about such a file system for a second. */
static far_file_system file_system_of(int descriptor, const struct stat *stats)
{
    static _Thread_local struct {
        dev_t device;
        far_file_system kind;
        uint64_t until;
    } last;
    if (S_ISBLK(stats->st_mode))
        return FAR_FS_DEVICE;
    if (last.device != stats->st_dev || far_now() >= last.until) {
        last.device = stats->st_dev;
        last.kind = ask_file_system(descriptor);
        last.until = last.kind >= FAR_FS_NFS ? far_now() + FAR_SECOND : 0;
    }
    return last.kind;
}

far_status far_file_describe(int descriptor, far_file *file)
{
    struct stat stats;
    int flags = fcntl(descriptor, F_GETFL);
    if (flags < 0 && errno == EBADF)
        return FAR_FAIL(FAR_ERR_INVALID, "the descriptor is not open");
    if (flags < 0 || fstat(descriptor, &stats) != 0)
        return far_fail_errno(errno, "fstat");
    if (!S_ISREG(stats.st_mode) && !S_ISBLK(stats.st_mode))
        return FAR_FAIL(FAR_ERR_INVALID, "it is neither a regular file nor a block device");
    if (flags & O_PATH)
        return FAR_FAIL(FAR_ERR_INVALID, "it is open with O_PATH, which allows no I/O");
    if ((flags & O_APPEND) && (flags & O_ACCMODE) != O_RDONLY)
        return FAR_FAIL(FAR_ERR_INVALID, "it is open with O_APPEND, which ignores offsets");

    file->device = stats.st_dev;
    file->inode = stats.st_ino;
    file->flags = flags & FAR_FILE_IO_FLAGS;
    file->direct = flags & O_DIRECT;
    file->file_system = file_system_of(descriptor, &stats);
    atomic_fetch_or(&file_systems_seen, 1U << file->file_system);
    learn_alignment(file, descriptor, &stats);
    return FAR_OK;
}

far_file *far_file_of(const far_region *region)
{
    return far_storage_record(region);
}

int far_file_own(int descriptor)
{
    int owned = FAR_OWN(descriptor);
    if (owned < 0 || owned > STDERR_FILENO)
        return owned;
    int moved = FAR_OWN(fcntl(owned, F_DUPFD_CLOEXEC, STDERR_FILENO + 1));
    far_descriptor_close(owned);
    return moved;
}

static void link_of(const far_file *file, char *link)
{
    (void)snprintf(link, LINK_BYTES, "/proc/self/fd/%d", file->descriptor);
}

/* Returns whether every reader of the file sees the contents of this host's page cache. That holds
 * if no other host can reach the file system, or if the file system keeps the hosts' caches
 * coherent. It holds neither for NFS nor for a shared disk. */
static bool is_cache_coherent(const far_file *file)
{
    switch (file->file_system) {
    case FAR_FS_EXT4_OR_XFS:
    case FAR_FS_BTRFS_OR_ZFS:
    case FAR_FS_OTHER_LOCAL:
    case FAR_FS_TMPFS:
    case FAR_FS_LUSTRE:
    case FAR_FS_GPFS:
        return true;
    default:
        return false;
    }
}

/* Opens the file again without O_DIRECT, and with O_DSYNC if caches are not coherent. O_DSYNC also
 * keeps an NFS client from widening a write to a whole page, which would undo another host's
 * adjacent write. */
static int open_cached(far_file *file)
{
    far_lock(&file->lock);
    int cached = atomic_load(&file->cached);
    if (cached < 0) {
        char link[LINK_BYTES];
        link_of(file, link);
        int through = is_cache_coherent(file) ? 0 : O_DSYNC;
        cached = far_file_own(open(link, (file->flags & ~O_DIRECT) | through | O_CLOEXEC));
        atomic_store(&file->cached, cached);
    }
    far_unlock(&file->lock);
    return cached;
}

int far_file_cached_descriptor(far_file *file)
{
    int cached = file->direct ? atomic_load(&file->cached) : file->descriptor;
    if (cached >= 0)
        return cached;
    do
        cached = open_cached(file);
    while (far_files_make_room(cached));
    return cached < 0 ? -errno : cached;
}

bool far_file_path(const far_file *file, char *name, size_t size)
{
    char link[LINK_BYTES];
    link_of(file, link);
    ssize_t length = readlink(link, name, size - 1);
    name[length > 0 ? length : 0] = '\0';
    return length > 0 && (size_t)length < size - 1;
}

void far_file_name(far_file *file, char *name, size_t size)
{
    *name = '\0';
    if (far_file_try_enter(file)) {
        (void)far_file_path(file, name, size); /* A truncated path is good enough. */
        far_file_leave(file);
    }
    if (!*name)
        (void)snprintf(name, size, "inode %ju", (uintmax_t)file->inode);
}

/* Returns whether /proc/locks shows a POSIX lock of this process on the inode, or cannot be read. A
 * line looks like "3: POSIX  ADVISORY  READ 1234 08:01:5678 0 EOF". The device is not compared,
 * because some file systems report a different device to stat. */
static bool is_listed(ino_t inode)
{
    FILE *locks = fopen("/proc/locks", "re");
    if (!locks)
        return true;
    char owner[32];
    char file[32];
    char line[256];
    (void)snprintf(owner, sizeof owner, " %d ", (int)getpid());
    (void)snprintf(file, sizeof file, ":%ju ", (uintmax_t)inode);
    bool found = false;
    while (!found && fgets(line, sizeof line, locks))
        found = strstr(line, ": POSIX ") && strstr(line, owner) && strstr(line, file);
    (void)fclose(locks);
    return found;
}

/* F_OFD_GETLK, unlike F_GETLK, sees the process's own locks. It reports only one lock, so another
 * process's lock may hide that of this process. */
bool far_file_is_locked(const far_file *file)
{
    struct flock first = {.l_type = F_WRLCK};
    if (fcntl(file->descriptor, F_OFD_GETLK, &first) != 0 || first.l_type == F_UNLCK)
        return false;
    return first.l_pid == getpid() || is_listed(file->inode);
}
