/* Closing any descriptor of a file ends all of the process's fcntl locks on that file. */
#ifndef FAR_STORAGE_LOCKS_H
#define FAR_STORAGE_LOCKS_H

#include "storage/file.h"

/* Whether this process has such a lock on a file whose descriptor is at hand. It may ask the file's
 * server. */
bool far_file_is_locked(const far_file *file);

#endif
