/* A build without the header of libibverbs: the path keeps its name, and says why it is missing. */
#include "backends/rdma/cards.h"

#include <farcopy/backend/table.h>

static far_status refuse(far_agent *agent, unsigned index, uint32_t allowed, void **state)
{
    (void)agent;
    (void)index;
    (void)allowed;
    (void)state;
    return far_verbs_warn_if_unused(
        FAR_FAIL(FAR_ERR_UNSUPPORTED, "farcopy was built without infiniband/verbs.h"));
}

const far_backend far_rdma_backend = {
    .version = FAR_BACKEND_VERSION,
    .name = "rdma",
    .paths = (const char *const[]){"rdma", NULL},
    .priority = FAR_VERBS_PRIORITY,
    .open = refuse,
};
