/* A grant opens one region to one peer through one port: by a memory window onto the cached
 * registration, or else by a dedicated registration. Metadata holds no remote key.
 *
 * Cards reuse remote keys, and an old key must open nothing. So a memory window's key is retired
 * until its peer has said that it will not use the key, and each dedicated registration has a range
 * of addresses, as the card sees them, that no other has had. */
#ifndef FAR_RDMA_GRANT_H
#define FAR_RDMA_GRANT_H

#include "backends/rdma/rdma.h"

/* One peer's grants. A zeroed struct has none. */
typedef struct far_rdma_grants {
    far_table by_port[FAR_RDMA_PORTS]; /* each maps a region key to its grant */
    far_rdma_control *control;
} far_rdma_grants;

/* These run on the serving loop, and take the lock themselves. `answer` has the request's words,
 * and is completed and sent unless granting fails. `region` is entered, or is null for a staging
 * buffer, which `stage` then describes. */
far_status far_rdma_grant(far_rdma *rdma, far_rdma_grants *grants, far_region *region,
                          const far_stage *stage, far_rdma_message *answer);
void far_rdma_grant_forget(far_rdma *rdma, far_rdma_grants *grants, unsigned port, uint64_t key);
void far_rdma_grants_clear(far_rdma *rdma, far_rdma_grants *grants);

/* Runs on any thread. On return the cards refuse each of the region's keys. */
void far_rdma_grants_withdraw(far_rdma *rdma, far_rdma_region *region);

#endif
