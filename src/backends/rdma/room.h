/* Buffers and queues need locked memory too, and pinning ahead may have taken all of it. These
 * calls unpin idle regions until there is room. They may block. */
#ifndef FAR_RDMA_ROOM_H
#define FAR_RDMA_ROOM_H

#include "backends/rdma/rdma.h"

far_status far_rdma_buffer_register(far_rdma_domain *domain, const far_rdma_range *range,
                                    far_rdma_memory *memory);

/* Works like the provider's `create`. */
far_status far_rdma_connection_make(far_rdma_domain *domain, const far_rdma_shape *shape,
                                    const far_reader *theirs, far_writer *ours,
                                    far_rdma_connection **connection);

#endif
