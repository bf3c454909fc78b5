/* Keeps files open outside the process's table of descriptors, where they do not count against
 * RLIMIT_NOFILE. A store is a thread with a table of its own, and descriptors travel to and from it
 * over a socket. What comes back is the same open file, whatever has become of its name. */
#ifndef FAR_STORAGE_FDSTORE_H
#define FAR_STORAGE_FDSTORE_H

#include "base/common.h"

typedef struct far_stored_fd {
    struct far_fdstore *store;
    int number; /* in the store's table */
} far_stored_fd;

/* Stores a duplicate. Returns false if it cannot, as on kernels before 5.9. */
bool far_fdstore_put(int descriptor, far_stored_fd *stored);

/* Gives a duplicate with O_CLOEXEC, or else -1 and errno. */
int far_fdstore_get(far_stored_fd stored);

/* Closes the stored descriptor, which leaves the process's record locks alone. */
void far_fdstore_remove(far_stored_fd stored);

#endif
