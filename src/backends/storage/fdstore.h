/* Keeps files open outside the process's descriptor table, where they do not count against
 * RLIMIT_NOFILE. A store is a thread with a private descriptor table, and descriptors are passed to
 * and from that thread over a socket. A descriptor that comes back refers to the same open file,
 * even if the file has been renamed or unlinked. */
#ifndef FAR_STORAGE_FDSTORE_H
#define FAR_STORAGE_FDSTORE_H

#include <farcopy/backend/common.h>

typedef struct far_stored_fd {
    struct far_fdstore *store;
    int number; /* in the store's descriptor table */
} far_stored_fd;

/* Stores a duplicate of `descriptor`. Returns false on failure, as on kernels before 5.9. */
bool far_fdstore_put(int descriptor, far_stored_fd *stored);

/* Returns a duplicate of the stored descriptor, with O_CLOEXEC, or -1 with errno set. */
int far_fdstore_get(far_stored_fd stored);

/* Closes the stored descriptor. Doing so does not release the process's record locks. */
void far_fdstore_remove(far_stored_fd stored);

#endif
