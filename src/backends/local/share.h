/* Exports and imports of memory from far_memory_allocate, on which the `mapped` path rests. An
 * allocation is mapped whole when a transfer first needs it, and stays mapped until its exporter
 * has no region left in it. */
#ifndef FAR_LOCAL_SHARE_H
#define FAR_LOCAL_SHARE_H

#include "backends/local/end.h"

/* ---- The exporter ---- */

far_status far_share_count_region(far_local *local, uint64_t allocation);
void far_share_discount_region(far_local *local, uint64_t allocation);

/* Exports the allocation of an entered region, unless it is already exported. Returns FAR_PENDING
 * until the peer has imported it. The caller holds the endpoint's lock. */
far_status far_share_lend(far_end *end, far_region *region);

/* Returns whether far_shm_export is known to return FAR_OK, and needs no lock. If the export is
 * revoked just afterwards, the peer finds that the region's key has gone. */
static inline bool far_share_is_taken(const far_end *end, uint64_t allocation)
{
    return atomic_load(&end->taken[allocation % FAR_COUNT(end->taken)]) == allocation;
}

/* Records the peer's answer to an export. */
void far_share_note_taken(far_end *end, const far_message *message);

/* Answers a FAR_MESSAGE_EXPORT_REQUEST. */
far_status far_share_grant(far_end *end, const far_loan *wanted);

/* ---- The importer ---- */

/* These handle FAR_MESSAGE_EXPORT and FAR_MESSAGE_REVOKE_EXPORT, on the loop. */
far_status far_share_borrow(far_end *end, const far_parcel *offer);
void far_share_forget(far_end *end, uint64_t allocation);

/* These find where an allocation or a region of the peer is mapped in this process. They return
 * FAR_PENDING if it is not mapped. */
far_status far_share_find(const far_end *end, uint64_t allocation, void **address,
                          uint64_t *length);
far_status far_share_locate(const far_end *end, const far_region_view *region, uint64_t *address);

/* Holding makes an imported allocation writable, and keeps it mapped even after its export is
 * revoked. Dropping ignores null. */
typedef struct far_mapping far_mapping;
far_status far_share_hold_writable(const far_end *end, uint64_t allocation, far_mapping **held);
void far_share_drop(far_mapping *mapping);

/* Ends all exports and imports of an endpoint that has stopped. */
void far_share_end_all(far_end *end);

#endif
