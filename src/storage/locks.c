#include "storage/locks.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* A line is like "3: POSIX  ADVISORY  READ 1234 08:01:5678 0 EOF". Its device is not compared,
 * since some file systems give stat another. Where the list cannot be read, any lock may be ours.
 */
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

/* F_OFD_GETLK, unlike F_GETLK, sees the process's own locks. It names only one lock, so another
 * holder's may hide ours. */
bool far_file_is_locked(const far_file *file)
{
    struct flock first = {.l_type = F_WRLCK};
    if (fcntl(file->descriptor, F_OFD_GETLK, &first) != 0 || first.l_type == F_UNLCK)
        return false;
    return first.l_pid == getpid() || is_listed(file->inode);
}
