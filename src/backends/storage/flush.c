/* Flushes files at the end of durable writes. A flush can take seconds, so flushes run on a work
 * queue and not on the engine's threads. */
#include "backends/storage/io_queue.h"
#include "backends/storage/table.h"

#include <farcopy/backend/hash_table.h>

#include <errno.h>
#include <limits.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

_Static_assert(sizeof(far_task) <= sizeof((far_chunk *)0)->scratch, "a chunk holds its own task");

/* Opens the directory that currently holds the file, or returns -1. */
static int open_directory(const far_file *file)
{
    char path[PATH_MAX];
    char *slash = far_file_path(file, path, sizeof path) ? strrchr(path, '/') : NULL;
    if (!slash)
        return -1;
    *slash = '\0';
    int directory = open(slash == path ? "/" : path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    struct stat stats;
    if (directory < 0 || (fstatat(directory, slash + 1, &stats, AT_SYMLINK_NOFOLLOW) == 0 &&
                          stats.st_ino == file->inode && stats.st_dev == file->device))
        return directory;
    (void)close(directory);
    return -1;
}

/* A new file survives a crash only once its directory has been flushed. If the directory cannot be
 * found or read, this function flushes the whole file system instead. Returns an errno value or
 * 0. */
static int flush_name(far_file *file)
{
    struct stat stats;
    if (fstat(file->descriptor, &stats) != 0)
        return errno;
    if (!stats.st_nlink)
        return 0; /* The file has no name, but may be given one later. */
    int directory = open_directory(file);
    int error = (directory < 0 ? syncfs(file->descriptor) : fsync(directory)) == 0 ? 0 : errno;
    if (directory >= 0)
        (void)close(directory);
    file->flushed_name = true;
    return error == EINVAL ? 0 : error; /* EINVAL: directories need no flush here. */
}

/* The kernel reports a failed write-back to only one caller, and then counts the pages as clean.
 * Flushes of a file are therefore serialized, and an error is sticky: it may concern any transfer
 * that has written to the file. */
static int flush_entered(far_file *file)
{
    uint64_t needed = atomic_load(&file->durable_writes);
    far_lock(&file->flush_lock);
    int error = 0;
    if (file->flushed_writes < needed) {
        uint64_t covered = atomic_load(&file->durable_writes);
        if (!file->flush_error && fdatasync(file->descriptor) != 0)
            file->flush_error = errno;
        if (!file->flush_error && !file->flushed_name && file->file_system != FAR_FS_DEVICE)
            file->flush_error = flush_name(file);
        error = file->flush_error;
        if (!error)
            file->flushed_writes = covered;
    }
    far_unlock(&file->flush_lock);
    return error;
}

static far_status flush_file(far_file *file)
{
    int error = far_file_enter(file);
    if (!error) {
        error = flush_entered(file);
        far_file_leave(file);
    }
    if (!error)
        return FAR_OK;
    char name[FAR_MESSAGE_BYTES / 2];
    far_file_name(file, name, sizeof name);
    (void)far_fail_errno(error, "cannot flush %s to the disk", name);
    return FAR_ERR_IO;
}

/* Flushes the region's file unless it is in `flushed`. A region that was written to and has since
 * been deregistered cannot be flushed, which is an error. */
static far_status flush_once(far_region *region, far_table *flushed)
{
    FAR_TRY(far_region_enter(region));
    far_file *file = far_file_of(region);
    far_status status = FAR_OK;
    if (!far_table_get(flushed, (uintptr_t)file)) {
        status = flush_file(file);
        (void)far_table_put(flushed, (uintptr_t)file, file); /* A failure only repeats a flush. */
    }
    far_region_leave(region);
    return status;
}

/* Flushes the files that the transfer's blocks are in. Its list may name many other files. */
static far_status flush_files(const far_chunk *chunk)
{
    far_segment segments[FAR_BATCH_REGIONS];
    far_batch batch = {.segments = segments, .capacity = FAR_COUNT(segments)};
    far_cursor cursor = {0};
    far_table flushed = {0};
    far_status status = FAR_OK;
    while (status == FAR_OK && far_chunk_resolve_flush(chunk, &cursor, &batch))
        for (uint32_t i = 0; status == FAR_OK && i < batch.remote.count; i++)
            status = far_chunk_order(chunk) == FAR_ORDER_GO
                         ? flush_once(batch.remote.regions[i], &flushed)
                         : FAR_ERR_CANCELLED;
    far_table_clear(&flushed);
    return status;
}

static void run_flush(far_task *task)
{
    far_chunk *chunk = FAR_CONTAINER(task, far_chunk, scratch);
    far_chunk_done(chunk, flush_files(chunk));
}

void far_flush_submit(far_work_queue *flushes, far_chunk *chunk)
{
    far_task *task = (void *)chunk->scratch;
    *task = (far_task){.run = run_flush};
    far_work_queue_add(flushes, task);
}
