#include "backends/rdma/room.h"

#include "backends/rdma/pins.h"

#define CONNECTION_BYTES (4 * FAR_MIB) /* more than the queues of one connection lock */

far_status far_rdma_buffer_register(far_rdma_domain *domain, const far_rdma_range *range,
                                    far_rdma_memory *memory)
{
    far_status status;
    do
        status = far_rdma_register(domain, range, memory);
    while (far_rdma_pins_evict(domain, status, range->length, far_now()));
    return status;
}

/* A card that is out of queue pairs fails in the same way, so room is made only once. */
far_status far_rdma_connection_make(far_rdma_domain *domain, const far_rdma_shape *shape,
                                    const far_reader *theirs, far_writer *ours,
                                    far_rdma_connection **connection)
{
    const far_rdma_provider *provider = domain->rdma->provider;
    const far_writer unwritten = *ours;
    far_status status = provider->create(domain->port, shape, theirs, ours, connection);
    if (!far_rdma_pins_evict(domain, status, CONNECTION_BYTES, far_now()))
        return status;
    if (*connection)
        (void)provider->destroy(*connection, true); /* the peer has not heard of it */
    *connection = NULL;
    *ours = unwritten;
    return provider->create(domain->port, shape, theirs, ours, connection);
}
