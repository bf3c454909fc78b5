/* The entry of the backend when it is built outside the tree. Its path says so in its detail. */
#include "backends/rdma/backend.h"

extern const far_backend far_rdma_backend;

static bool probe(void *state, unsigned path, char *detail, size_t size)
{
    size_t used = (size_t)snprintf(detail, size, "plug-in: ");
    return far_rdma_probe(state, path, detail + used, size - used);
}

const far_backend *far_backend_entry(uint32_t version)
{
    static far_backend table;
    if (!table.version) {
        table = far_rdma_backend;
        table.probe = probe;
    }
    return version == FAR_BACKEND_VERSION ? &table : NULL;
}
