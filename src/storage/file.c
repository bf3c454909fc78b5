#include "storage/file.h"

#include "base/fork.h"
#include "core/region.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/fs.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    KEPT_FLAGS = O_ACCMODE | O_DIRECT | O_SYNC | O_DSYNC | O_NOATIME,
    USUAL_SECTOR = 4096, /* suits every disk, where the kernel does not tell */
    LARGEST_BLOCK = 65536,
};

/* A forked child inherits the entries, whose descriptors are closed; their epoch hides them. */
static far_mutex table_lock = FAR_MUTEX_INIT;
static void *table;

#define ORDER(a, b) (((a) > (b)) - ((a) < (b)))

static int compare(const void *left, const void *right)
{
    const far_file *a = left;
    const far_file *b = right;
    if (a->inode != b->inode)
        return ORDER(a->inode, b->inode);
    if (a->device != b->device)
        return ORDER(a->device, b->device);
    return a->flags != b->flags ? ORDER(a->flags, b->flags) : ORDER(a->epoch, b->epoch);
}

static void lock_table(void)
{
    far_fork_block();
    far_lock(&table_lock);
}

static void unlock_table(void)
{
    far_unlock(&table_lock);
    far_fork_unblock();
}

static void learn_alignment(far_file *file, int descriptor, const struct stat *facts)
{
    int sector = USUAL_SECTOR;
    if (S_ISBLK(facts->st_mode) && ioctl(descriptor, BLKSSZGET, &sector) != 0)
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
    /* A larger st_blksize is a network file system's advice, and not the size of a block. */
    uint64_t block = (uint64_t)facts->st_blksize;
    if (block > LARGEST_BLOCK || (block & (block - 1)))
        block = 0;
    file->page = (uint32_t)far_max(far_max((uint64_t)sysconf(_SC_PAGESIZE), block), file->sector);
}

static far_status describe(int descriptor, far_file *file)
{
    struct stat facts;
    int flags = fcntl(descriptor, F_GETFL);
    if (flags < 0 && errno == EBADF)
        return FAR_FAIL(FAR_ERR_INVALID, "the descriptor is not open");
    if (flags < 0 || fstat(descriptor, &facts) != 0)
        return far_fail_errno(errno, "fstat");
    if (!S_ISREG(facts.st_mode) && !S_ISBLK(facts.st_mode))
        return FAR_FAIL(FAR_ERR_INVALID, "it is neither a regular file nor a block device");
    if (flags & O_PATH)
        return FAR_FAIL(FAR_ERR_INVALID, "it is open with O_PATH, which allows no I/O");
    if ((flags & O_APPEND) && (flags & O_ACCMODE) != O_RDONLY)
        return FAR_FAIL(FAR_ERR_INVALID, "it is open with O_APPEND, which ignores offsets");

    file->device = facts.st_dev;
    file->inode = facts.st_ino;
    file->flags = flags & KEPT_FLAGS;
    file->epoch = far_fork_epoch;
    file->direct = flags & O_DIRECT;
    learn_alignment(file, descriptor, &facts);
    return FAR_OK;
}

static far_status insert(const far_file *wanted, int descriptor, far_file **file)
{
    far_file *made = malloc(sizeof *made);
    if (!made)
        return FAR_FAIL_MEMORY("a file");
    *made = *wanted;
    far_mutex_init(&made->lock);
    far_mutex_init(&made->flush_lock);
    made->descriptor = FAR_OWN(fcntl(descriptor, F_DUPFD_CLOEXEC, STDERR_FILENO + 1));
    if (made->descriptor >= 0 && tsearch(made, &table, compare)) {
        *file = made;
        return FAR_OK;
    }
    far_status status =
        far_fail_errno(made->descriptor < 0 ? errno : ENOMEM, "keeping a descriptor");
    far_descriptor_close(made->descriptor);
    free(made);
    return status;
}

far_status far_file_share(int descriptor, far_file **file)
{
    far_file wanted = {.regions = 1, .cached = -1};
    FAR_TRY(describe(descriptor, &wanted));

    far_status status = FAR_OK;
    lock_table();
    far_file **found = tfind(&wanted, &table, compare);
    if (found) {
        *file = *found;
        (*file)->regions++;
    } else {
        status = insert(&wanted, descriptor, file);
    }
    unlock_table();
    return status;
}

void far_file_release(far_file *file)
{
    lock_table();
    bool last = --file->regions == 0;
    if (last)
        (void)tdelete(file, &table, compare);
    unlock_table();
    if (!last)
        return;
    if (file->handle)
        file->release_handle(file->handle);
    far_descriptor_close(file->cached);
    far_descriptor_close(file->descriptor);
    free(file);
}

far_file *far_file_of(const far_region *region)
{
    return far_region_owned(region);
}

enum { LINK_BYTES = 32 };

static void link_of(const far_file *file, char *link)
{
    (void)snprintf(link, LINK_BYTES, "/proc/self/fd/%d", file->descriptor);
}

int far_file_cached_descriptor(far_file *file)
{
    int cached = file->direct ? atomic_load(&file->cached) : file->descriptor;
    if (cached >= 0)
        return cached;

    far_lock(&file->lock);
    cached = atomic_load(&file->cached);
    if (cached < 0) {
        char link[LINK_BYTES];
        link_of(file, link);
        cached = open(link, (file->flags & ~O_DIRECT) | O_CLOEXEC);
        cached = cached < 0 ? cached : FAR_OWN(cached);
        atomic_store(&file->cached, cached);
    }
    int error = errno;
    far_unlock(&file->lock);
    return cached < 0 ? -error : cached;
}

/* The kernel reports lost pages to one caller alone, and then counts them as clean. So flushes take
 * turns, and an error stays: it may concern any transfer that has written to the file. */
far_status far_file_flush(far_file *file)
{
    uint64_t needed = atomic_load(&file->durable_writes);
    far_lock(&file->flush_lock);
    int error = 0;
    if (file->flushed_writes < needed) {
        uint64_t covered = atomic_load(&file->durable_writes);
        if (!file->flush_error && fdatasync(file->descriptor) != 0)
            file->flush_error = errno;
        error = file->flush_error;
        if (!error)
            file->flushed_writes = covered;
    }
    far_unlock(&file->flush_lock);
    if (!error)
        return FAR_OK;

    char name[FAR_MESSAGE_BYTES / 2];
    far_file_name(file, name, sizeof name);
    (void)far_fail_errno(error, "cannot flush %s to the disk", name);
    return FAR_ERR_IO;
}

void far_file_name(const far_file *file, char *name, size_t size)
{
    char link[LINK_BYTES];
    link_of(file, link);
    ssize_t length = readlink(link, name, size - 1);
    if (length > 0)
        name[length] = '\0';
    else
        (void)snprintf(name, size, "inode %ju", (uintmax_t)file->inode);
}
