/* The process's table of open files, and its budget of descriptors.
 *
 * The program needs descriptors too. Once the lower half of the numbers that RLIMIT_NOFILE allows
 * is in use, idle files are parked in a descriptor store (fdstore.h), and are fetched back for each
 * use. A file that the program has locked is neither parked nor closed, because either would
 * release the lock. */
#ifndef FAR_STORAGE_TABLE_H
#define FAR_STORAGE_TABLE_H

#include "backends/storage/file.h"

/* Finds or creates the far_file for `descriptor`. The caller still owns the descriptor. */
far_status far_file_share(int descriptor, far_file **file);

/* Works like far_file_share for a descriptor from far_file_own, and either keeps or closes that
 * descriptor. */
far_status far_file_adopt(int descriptor, far_file **file);

/* Returns a reference to the file at `path` if it is already open with these flags and the program
 * has locked it, and null otherwise. A further descriptor of such a file could not be closed
 * without releasing the lock. */
far_file *far_file_share_locked(const char *path, int flags);

void far_file_release(far_file *file);

/* Enters the file, and first fetches its descriptor if it is parked. Returns 0 or an errno
 * value. */
int far_file_enter(far_file *file);

/* Returns false for a parked file, and never waits. */
static inline bool far_file_try_enter(far_file *file)
{
    return far_gate_enter(&file->gate);
}

static inline void far_file_leave(far_file *file)
{
    far_gate_leave(&file->gate);
}

/* Call this after each attempt to create a descriptor, with the attempt's result and errno, and
 * with no file's lock held. Parks files if descriptors are scarce. Returns whether to repeat the
 * attempt, and preserves errno. */
bool far_files_make_room(int made);

/* Returns how many requests an engine may have in flight on files that have been parked. */
size_t far_files_fetch_limit(void);

#endif
