#include "backends/rdma/cards.h"

#include <dirent.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

const char *far_rdma_sysfs(void)
{
    const char *path = secure_getenv("SYSFS_PATH");
    return path ? path : "/sys";
}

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

const char *far_ofi_card_provider(void)
{
    if (far_rdma_count_devices("infiniband", "efa"))
        return "efa";
    return far_rdma_count_devices("cxi", NULL) ? "cxi" : NULL;
}

/* EFA shows in the same class, and is left to the path ofi. */
far_status far_verbs_warn_if_unused(far_status status)
{
    static atomic_bool warned;
    if (status == FAR_ERR_UNSUPPORTED &&
        far_rdma_count_devices("infiniband", NULL) > far_rdma_count_devices("infiniband", "efa") &&
        !atomic_exchange(&warned, true))
        far_log(FAR_LOG_WARN, "rdma: none of this host's RDMA cards can be used: %s",
                far_last_error());
    return status;
}

far_status far_ofi_warn_if_unused(far_status status)
{
    static atomic_bool warned;
    const char *provider = status == FAR_ERR_UNSUPPORTED ? far_ofi_card_provider() : NULL;
    if (provider && !atomic_exchange(&warned, true))
        far_log(FAR_LOG_WARN, "ofi: no path can use this host's %s card: %s",
                strcmp(provider, "efa") == 0 ? "EFA" : "Slingshot", far_last_error());
    return status;
}
