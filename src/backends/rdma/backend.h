/* Makes a backend out of a provider:
 *
 *     static far_status open_backend(far_agent *agent, unsigned index, uint32_t allowed, void
 * **state)
 *     {
 *         return far_rdma_open(&provider, agent, index, state);
 *     }
 *
 *     const far_backend far_example_backend = {FAR_RDMA_ENTRIES, .name = "example", ...};
 */
#ifndef FAR_RDMA_BACKEND_H
#define FAR_RDMA_BACKEND_H

#include "backends/rdma/cards.h"
#include "backends/rdma/provider.h"

#include <farcopy/backend/table.h>

far_status far_rdma_open(const far_rdma_provider *provider, far_agent *agent, unsigned index,
                         void **state);

void far_rdma_close(void *state);
bool far_rdma_probe(void *state, unsigned path, char *detail, size_t size);
const void *far_rdma_publish(void *state, size_t *length);
far_status far_rdma_region_open(void *state, far_region *region);
void far_rdma_region_close(void *state, far_region *region);
far_status far_rdma_wait_pinned(void *state, uint64_t until);
far_status far_rdma_link_open(void *state, far_link *core, void **context);
void far_rdma_link_close(void *context);
far_status far_rdma_link_route(void *context, const far_query *query, far_answer *answer);
void far_rdma_link_submit(void *context, far_chunk *chunk);
void far_rdma_link_cancel_pending(void *context);
far_poll far_rdma_link_poll(void *context);
void far_rdma_link_set_polling(void *context, bool polling);

/* All of a table but its name, paths, priority, options and `open`. */
#define FAR_RDMA_ENTRIES                                                                           \
    .version = FAR_BACKEND_VERSION, .size = sizeof(far_backend),                                   \
    .flags = FAR_BACKEND_NOTIFIES | FAR_BACKEND_CALLS | FAR_BACKEND_NETWORK,                       \
    .close = far_rdma_close, .probe = far_rdma_probe, .address = far_rdma_publish,                 \
    .region_open = far_rdma_region_open, .region_close = far_rdma_region_close,                    \
    .wait_pinned = far_rdma_wait_pinned, .link_open = far_rdma_link_open,                          \
    .link_close = far_rdma_link_close, .route = far_rdma_link_route,                               \
    .submit = far_rdma_link_submit, .cancel_pending = far_rdma_link_cancel_pending,                \
    .poll = far_rdma_link_poll, .set_polling = far_rdma_link_set_polling

#endif
