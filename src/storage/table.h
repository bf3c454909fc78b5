/* The process's open files, and the descriptors that they take.
 *
 * The program needs descriptors too. So once the lower half of what RLIMIT_NOFILE allows is taken,
 * idle files are parked in a descriptor store, and fetched back for each use. A file that the
 * program has locked is neither parked nor closed, since either would end the lock. */
#ifndef FAR_STORAGE_TABLE_H
#define FAR_STORAGE_TABLE_H

#include "storage/file.h"

/* Finds or makes the file that `descriptor` is open on. The descriptor stays the caller's. */
far_status far_file_share(int descriptor, far_file **file);

/* The same for a descriptor from far_file_own, which it keeps or closes. */
far_status far_file_adopt(int descriptor, far_file **file);

/* Shares the file at `path` if it is open with these flags already, and the program has locked it:
 * a further descriptor could not be closed. Otherwise gives null. */
far_file *far_file_share_locked(const char *path, int flags);

void far_file_release(far_file *file);

/* Fetches the file if it is parked. Returns 0 or an errno value. */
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

/* Follows each attempt to make a descriptor, with its result and errno, and with no file's lock
 * held. Parks files if descriptors are scarce. Returns whether to try again, and keeps errno. */
bool far_files_make_room(int made);

/* How many requests an engine may have under way on files that were parked. */
size_t far_files_fetch_limit(void);

#endif
