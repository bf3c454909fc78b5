/* Detects the program's fcntl locks. Closing any descriptor of a file releases all of the process's
 * fcntl locks on that file. */
#ifndef FAR_STORAGE_LOCKS_H
#define FAR_STORAGE_LOCKS_H

#include "backends/storage/file.h"

/* Returns whether this process holds an fcntl lock on a file, which must not be parked. On a
 * network file system the call may ask the server. */
bool far_file_is_locked(const far_file *file);

#endif
