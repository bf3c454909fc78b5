#include "backends/rdma/ofi/cards.h"

#include "backends/rdma/backend.h"
#include "backends/rdma/sysfs.h"

const char *far_ofi_card_provider(void)
{
    if (far_rdma_count_devices("infiniband", "efa"))
        return "efa";
    return far_rdma_count_devices("cxi", NULL) ? "cxi" : NULL;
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
