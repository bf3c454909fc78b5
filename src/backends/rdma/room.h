/* Pins, buffers and queues need locked memory, and pinning ahead may have taken all of it. These
 * calls unpin idle regions until there is room. They may block. */
#ifndef FAR_RDMA_ROOM_H
#define FAR_RDMA_ROOM_H

#include "backends/rdma/rdma.h"

/* If `failure` is a lack of room, unpins about `bytes` and waits for that. It takes pins that are
 * idle, that no peer has needed and that were last requested before `since`. Returns whether it has
 * made any room, and leaves this thread's error message as it is. */
bool far_rdma_pins_evict(far_rdma_domain *domain, far_status failure, uint64_t bytes,
                         uint64_t since);

far_status far_rdma_buffer_register(far_rdma_domain *domain, const far_rdma_range *range,
                                    far_rdma_memory *memory);

/* Works like the provider's `create`. */
far_status far_rdma_connection_make(far_rdma_domain *domain, const far_rdma_shape *shape,
                                    const far_reader *theirs, far_writer *ours,
                                    far_rdma_connection **connection);

#endif
