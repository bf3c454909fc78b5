/* The table of the backend `ofi`. */
#include "backends/rdma/ofi/ofi.h"

static const far_option options[] = {
    [FAR_OFI_ENDPOINTS] =
        {"ofi_endpoints", "FARCOPY_OFI_ENDPOINTS", FAR_OPTION_COUNT, false, 1, 1024, "8",
         "libfabric endpoints on a card in each direction; more rails share them"},
    [FAR_OFI_TIMEOUT] = {"ofi_timeout", "FARCOPY_OFI_TIMEOUT", FAR_OPTION_DURATION, false,
                         10 * FAR_MILLISECOND, 600 * FAR_SECOND, "8s",
                         "about how long nothing may complete before a rail is down"},
    {0},
};

static const far_rdma_provider provider = {
    .name = "ofi",
    .open = far_ofi_open,
    .close = far_ofi_close,
    .register_memory = far_ofi_register,
    .deregister = far_ofi_deregister,
    .create = far_ofi_create,
    .connect = far_ofi_connect,
    .drain = far_ofi_drain,
    .destroy = far_ofi_destroy,
    .was_closed = far_ofi_was_closed,
    .post = far_ofi_post,
    .reap = far_ofi_reap,
    .arm = far_ofi_arm,
};

static far_status open_backend(far_agent *agent, unsigned index, uint32_t allowed, void **state)
{
    (void)allowed;
    return far_rdma_open(&provider, agent, index, state);
}

const far_backend far_ofi_backend = {
    FAR_RDMA_ENTRIES,
    .name = "ofi",
    .paths = (const char *const[]){"ofi", NULL},
    .priority = FAR_OFI_PRIORITY,
    .options = options,
    .open = open_backend,
};
