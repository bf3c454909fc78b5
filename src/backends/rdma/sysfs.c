#include "backends/rdma/sysfs.h"

#include "backends/rdma/backend.h"

#include <dirent.h>
#include <limits.h>
#include <stdio.h>
#include <unistd.h>

static bool has_driver(const char *folder, const char *device, const char *driver)
{
    char path[2 * PATH_MAX];
    char target[PATH_MAX] = "";
    (void)snprintf(path, sizeof path, "%s/%s/device/driver", folder, device);
    const char *last = readlink(path, target, sizeof target - 1) > 0 ? strrchr(target, '/') : NULL;
    return last && strcmp(last + 1, driver) == 0;
}

size_t far_rdma_count_devices(const char *class, const char *driver)
{
    char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "%s/class/%s", far_rdma_sysfs(), class);
    DIR *folder = opendir(path);
    if (!folder)
        return 0;
    size_t count = 0;
    /* NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread has this stream */
    for (const struct dirent *entry; (entry = readdir(folder));)
        count += entry->d_name[0] != '.' && (!driver || has_driver(path, entry->d_name, driver));
    (void)closedir(folder);
    return count;
}
