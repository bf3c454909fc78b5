#include "backends/rdma/ofi/cards.h"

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

/* A null `driver` stands for any. */
static bool has_device(const char *class, const char *driver)
{
    char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "%s/class/%s", far_rdma_sysfs(), class);
    DIR *folder = opendir(path);
    if (!folder)
        return false;
    bool found = false;
    /* NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread has this stream */
    for (const struct dirent *entry; !found && (entry = readdir(folder));)
        found = entry->d_name[0] != '.' && (!driver || has_driver(path, entry->d_name, driver));
    (void)closedir(folder);
    return found;
}

const char *far_ofi_card_provider(void)
{
    if (has_device("infiniband", "efa"))
        return "efa";
    return has_device("cxi", NULL) ? "cxi" : NULL;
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
