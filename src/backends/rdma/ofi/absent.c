/* A build without the headers of libfabric: the path keeps its name, and says why it is missing. */
#include "backends/rdma/cards.h"

#include <farcopy/backend/table.h>

static far_status refuse(far_agent *agent, unsigned index, uint32_t allowed, void **state)
{
    (void)agent;
    (void)index;
    (void)allowed;
    (void)state;
    return far_ofi_warn_if_unused(
        FAR_FAIL(FAR_ERR_UNSUPPORTED, "farcopy was built without libfabric's rdma/fabric.h"));
}

const far_backend far_ofi_backend = {
    .version = FAR_BACKEND_VERSION,
    .name = "ofi",
    .paths = (const char *const[]){"ofi", NULL},
    .priority = FAR_OFI_PRIORITY,
    .open = refuse,
};
