/* Exports and imports of memory from far_memory_allocate, on which the `mapped` path rests. An
 * allocation is mapped whole when a transfer first needs it, and stays mapped until its exporter
 * has no region left in it. */
#ifndef FAR_SHM_SHARE_H
#define FAR_SHM_SHARE_H

#include "backends/shm/endpoint.h"

/* ---- The exporter ---- */

far_status far_shm_count_region(far_shm *shm, uint64_t allocation);
void far_shm_uncount_region(far_shm *shm, uint64_t allocation);

/* Exports the allocation of an entered region, unless it is already exported. Returns FAR_PENDING
 * until the peer has imported it. The caller holds the endpoint's lock. */
far_status far_shm_export(far_shm_endpoint *endpoint, far_region *region);

/* Returns whether far_shm_export is known to return FAR_OK, and needs no lock. If the export is
 * revoked just afterwards, the peer finds that the region's key has gone. */
static inline bool far_shm_export_is_acknowledged(const far_shm_endpoint *endpoint,
                                                  uint64_t allocation)
{
    return atomic_load(&endpoint->acknowledged[allocation % FAR_COUNT(endpoint->acknowledged)]) ==
           allocation;
}

/* Records the peer's answer to an export. */
void far_shm_handle_imported(far_shm_endpoint *endpoint, const far_shm_message *message);

/* Answers a FAR_MESSAGE_EXPORT_REQUEST. */
far_status far_shm_handle_export_request(far_shm_endpoint *endpoint,
                                         const far_shm_export_info *wanted);

/* ---- The importer ---- */

/* These handle FAR_MESSAGE_EXPORT and FAR_MESSAGE_REVOKE_EXPORT, on the loop. */
far_status far_shm_handle_export(far_shm_endpoint *endpoint, const far_shm_packet *packet);
void far_shm_handle_revoke_export(far_shm_endpoint *endpoint, uint64_t allocation);

/* Finds where a region of the peer is mapped in this process, or returns FAR_PENDING. */
far_status far_shm_import_locate(const far_shm_endpoint *endpoint, const far_region_view *region,
                                 uint64_t *address);

/* Ends all exports and imports of an endpoint that has stopped. */
void far_shm_stop_sharing(far_shm_endpoint *endpoint);

#endif
