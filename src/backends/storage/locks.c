#include "backends/storage/locks.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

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
