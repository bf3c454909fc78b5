#include "backends/rdma/verbs/unused.h"

#include "backends/rdma/backend.h"
#include "backends/rdma/sysfs.h"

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
