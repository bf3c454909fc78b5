#include "backends/storage/table.h"

#include <farcopy/backend/clock.h>
#include <farcopy/backend/fork.h>
#include <farcopy/backend/thread.h>

#include <errno.h>
#include <search.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    IDLE_SHARE = 64,  /* When descriptors are scarce, idle files may keep 1/64 of them. */
    FETCH_SHARE = 32, /* Each engine's requests may then use 1/32 of them. */
    PARKING_TRIES = 8,
};

/* Lingering files are polled at this interval, because nothing signals that a lock was released. */
#define LINGER_POLL_INTERVAL (500 * FAR_MILLISECOND)

static far_mutex table_lock = FAR_MUTEX_INIT;
static struct table {
    uint32_t fork_epoch; /* the fork epoch plus 1 */
    void *root;
    far_dlist resident; /* the files that have references and are not parked, oldest first */
    size_t resident_count;
    far_dlist lingering; /* the files without references that the program has locked */
    size_t lingering_count;
    bool closer_runs;
} table;

static _Atomic size_t fetch_limit = SIZE_MAX;

#define ORDER(a, b) (((a) > (b)) - ((a) < (b)))

static int compare(const void *left, const void *right)
{
    const far_file *a = left;
    const far_file *b = right;
    if (a->inode != b->inode)
        return ORDER(a->inode, b->inode);
    return a->device != b->device ? ORDER(a->device, b->device) : ORDER(a->flags, b->flags);
}

/* In a forked child this also empties the table, because the fork has closed the descriptors. */
static void lock_table(void)
{
    far_fork_block();
    far_lock(&table_lock);
    if (table.fork_epoch == far_fork_count() + 1)
        return;
    table = (struct table){.fork_epoch = far_fork_count() + 1};
    far_dlist_init(&table.resident);
    far_dlist_init(&table.lingering);
}

static void unlock_table(void)
{
    far_unlock(&table_lock);
    far_fork_unblock();
}

/* ---- Under the table's lock ---- */

static void add_resident(far_file *file)
{
    far_dlist_append(&table.resident, &file->node);
    table.resident_count++;
}

static void remove_resident(far_file *file)
{
    table.resident_count -= far_dlist_remove(&file->node);
}

static void add_reference(far_file *file)
{
    if (file->references++)
        return;
    table.lingering_count -= far_dlist_remove(&file->node);
    add_resident(file);
}

/* Returns whether the flags of the file's descriptor have changed. The descriptor may duplicate one
 * of the program's, and the program is free to change its flags once it has deregistered its
 * regions. */
static bool has_changed(far_file *file)
{
    if (!far_file_try_enter(file))
        return false;
    int watched = FAR_FILE_IO_FLAGS | ((file->flags & O_ACCMODE) == O_RDONLY ? 0 : O_APPEND);
    bool changed = (fcntl(file->descriptor, F_GETFL) & watched) != file->flags;
    far_file_leave(file);
    return changed;
}

static far_file *find(const far_file *wanted)
{
    far_file **found = tfind(wanted, &table.root, compare);
    far_file *file = found ? *found : NULL;
    if (file && has_changed(file)) {
        (void)tdelete(file, &table.root, compare);
        return NULL;
    }
    if (file)
        add_reference(file);
    return file;
}

static void unlist(far_file *file)
{
    far_file **found = tfind(file, &table.root, compare);
    if (found && *found == file)
        (void)tdelete(file, &table.root, compare);
}

/* Takes over the descriptor on success. */
static far_file *insert(const far_file *wanted, int descriptor)
{
    far_file *made = malloc(sizeof *made);
    if (!made)
        return NULL;
    *made = *wanted;
    made->references = 1;
    made->descriptor = descriptor;
    made->cached = -1;
    if (!tsearch(made, &table.root, compare)) {
        free(made);
        return NULL;
    }
    add_resident(made);
    return made;
}

/* ---- Closing ---- */

static void close_descriptors(far_file *file)
{
    void *handle = atomic_exchange(&file->handle, NULL);
    if (handle)
        file->release_handle(handle);
    far_descriptor_close(atomic_exchange(&file->cached, -1));
    far_descriptor_close(file->descriptor);
    file->descriptor = -1;
}

/* Drops a reference. Dropping the last one closes the file, unless the program has locked it. In
 * that case the file lingers, and the function returns true. */
static bool drop_reference(far_file *file)
{
    bool locked = false;
    lock_table();
    if (file->references == 1 && far_file_try_enter(file)) {
        unlock_table();
        locked = far_file_is_locked(file);
        lock_table();
        far_file_leave(file);
    }
    bool last = --file->references == 0;
    if (last)
        remove_resident(file);
    if (last && locked) {
        file->flush_error = 0;
        file->flushed_name = false;
        far_dlist_append(&table.lingering, &file->node);
        table.lingering_count++;
    } else if (last) {
        unlist(file);
    }
    unlock_table();
    if (!last || locked)
        return last;

    close_descriptors(file);
    if (file->stored.store)
        far_fdstore_remove(file->stored);
    free(file);
    return false;
}

/* Checks the `count` files that have lingered longest, and closes those that are no longer
 * locked. */
static void close_lingering(size_t count)
{
    for (; count; count--) {
        lock_table();
        far_file *file =
            table.lingering_count ? FAR_CONTAINER(table.lingering.next, far_file, node) : NULL;
        if (file)
            add_reference(file);
        unlock_table();
        if (!file)
            return;
        (void)drop_reference(file);
    }
}

static void *run_closer(void *unused)
{
    for (size_t count = 1; count;) {
        far_nap(LINGER_POLL_INTERVAL);
        lock_table();
        count = table.lingering_count;
        table.closer_runs = count > 0;
        unlock_table();
        close_lingering(count);
    }
    return unused;
}

/* If the thread cannot start, the next file that lingers causes another attempt. */
static void start_closer(void)
{
    pthread_t thread;
    lock_table();
    if (!table.closer_runs &&
        far_thread_start(&thread, "far-file-close", NULL, run_closer, NULL) == FAR_OK) {
        (void)pthread_detach(thread);
        table.closer_runs = true;
    }
    unlock_table();
}

void far_file_release(far_file *file)
{
    if (!drop_reference(file))
        return;
    close_lingering(2); /* This keeps a quick loop over locked files from outrunning the thread. */
    start_closer();
}

/* ---- Parking ---- */

static bool park(far_file *file)
{
    uint32_t idle = 0;
    if (!far_try_lock(&file->lock))
        return false;
    bool parked = atomic_load(&file->gate) == idle && !far_file_is_locked(file) &&
                  (file->stored.store || far_fdstore_put(file->descriptor, &file->stored)) &&
                  atomic_compare_exchange_strong(&file->gate, &idle, FAR_GATE_CLOSED);
    if (parked) {
        atomic_store(&file->was_parked, true);
        close_descriptors(file);
        lock_table();
        remove_resident(file);
        unlock_table();
    }
    far_unlock(&file->lock);
    return parked;
}

/* Tries to park the few oldest files, while more than `spared` files are resident. Returns whether
 * any file was parked. */
static bool park_some(size_t spared)
{
    bool any = false;
    for (unsigned tries = 0; tries < PARKING_TRIES; tries++) {
        far_file *file = NULL;
        lock_table();
        if (table.resident_count > spared) {
            file = FAR_CONTAINER(table.resident.next, far_file, node);
            add_reference(file);
            remove_resident(file);
            add_resident(file);
        }
        unlock_table();
        if (!file)
            break;
        any |= park(file);
        far_file_release(file);
    }
    return any;
}

/* The kernel assigns the lowest free number, so all numbers below `made` are in use. */
bool far_files_make_room(int made)
{
    int error = errno;
    struct rlimit limit;
    if ((made < 0 && error != EMFILE) || getrlimit(RLIMIT_NOFILE, &limit) != 0 ||
        (made >= 0 && (rlim_t)made < limit.rlim_cur / 2))
        return false;
    atomic_store(&fetch_limit, far_max(limit.rlim_cur / FETCH_SHARE, 1));
    bool parked = park_some(made < 0 ? 0 : limit.rlim_cur / IDLE_SHARE);
    errno = error;
    return made < 0 && parked;
}

size_t far_files_fetch_limit(void)
{
    return atomic_load_explicit(&fetch_limit, memory_order_relaxed);
}

/* Enters the file, unparking it if need be, and returns its descriptor, or -1 with errno set. */
static int fetch(far_file *file)
{
    far_lock(&file->lock);
    if (!far_file_try_enter(file) &&
        (file->descriptor = far_file_own(far_fdstore_get(file->stored))) >= 0) {
        lock_table();
        add_resident(file);
        unlock_table();
        atomic_store(&file->gate, 1);
    }
    int descriptor = file->descriptor;
    far_unlock(&file->lock);
    return descriptor;
}

int far_file_enter(far_file *file)
{
    if (far_file_try_enter(file))
        return 0;
    int descriptor;
    do
        descriptor = fetch(file);
    while (far_files_make_room(descriptor));
    return descriptor < 0 ? errno : 0;
}

/* ---- Sharing ---- */

/* Finds the file in the table, or else inserts it with `descriptor` or a duplicate of that. Returns
 * the descriptor that the new file keeps, 0 if the file was found, or -1 with errno set. */
static int find_or_insert(const far_file *wanted, int descriptor, bool duplicate, far_file **file)
{
    int kept = 0;
    lock_table();
    *file = find(wanted);
    if (!*file) {
        kept =
            duplicate ? FAR_OWN(fcntl(descriptor, F_DUPFD_CLOEXEC, STDERR_FILENO + 1)) : descriptor;
        *file = kept < 0 ? NULL : insert(wanted, kept);
    }
    int error = kept < 0 ? errno : ENOMEM;
    unlock_table();
    if (!*file && duplicate)
        far_descriptor_close(kept);
    errno = error;
    return *file ? kept : -1;
}

far_status far_file_share(int descriptor, far_file **file)
{
    far_file wanted = {0};
    FAR_TRY(far_file_describe(descriptor, &wanted));
    int kept;
    do
        kept = find_or_insert(&wanted, descriptor, true, file);
    while (far_files_make_room(kept));
    return kept < 0 ? far_fail_errno(errno, "keeping a descriptor") : FAR_OK;
}

far_status far_file_adopt(int descriptor, far_file **file)
{
    far_file wanted = {0};
    far_status status = far_file_describe(descriptor, &wanted);
    int kept = status == FAR_OK ? find_or_insert(&wanted, descriptor, false, file) : -1;
    if (kept != descriptor)
        far_descriptor_close(descriptor);
    if (status == FAR_OK && kept < 0)
        return FAR_FAIL_MEMORY("a file");
    return status;
}

far_file *far_file_share_locked(const char *path, int flags)
{
    struct stat stats;
    if (stat(path, &stats) != 0)
        return NULL;
    lock_table();
    far_file *file = find(&(far_file){
        .device = stats.st_dev, .inode = stats.st_ino, .flags = flags & FAR_FILE_IO_FLAGS});
    unlock_table();
    bool locked = false;
    if (file && far_file_enter(file) == 0) {
        locked = far_file_is_locked(file);
        far_file_leave(file);
    }
    if (file && !locked)
        far_file_release(file);
    return locked ? file : NULL;
}
