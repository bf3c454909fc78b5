/* Loans of memory from far_memory_allocate, which make the `mapped` path. An allocation is mapped
 * whole, when a transfer first needs it, and until its lender has no region left in it. */
#ifndef FAR_LOCAL_SHARE_H
#define FAR_LOCAL_SHARE_H

#include "backends/local/end.h"

/* ---- The lender ---- */

far_status far_share_count_region(far_local *local, uint64_t allocation);
void far_share_discount_region(far_local *local, uint64_t allocation);

/* Under the end's lock, for a region that is entered. Offers its allocation unless that is on
 * offer, and gives FAR_PENDING until the other end has taken it. */
far_status far_share_lend(far_end *end, far_region *region);

/* With no lock: whether far_share_lend is known to give FAR_OK. If the loan ends just afterwards,
 * the other end finds the region's key gone. */
static inline bool far_share_is_taken(const far_end *end, uint64_t allocation)
{
    return atomic_load(&end->taken[allocation % FAR_COUNT(end->taken)]) == allocation;
}

/* The other end's answer to that offer. */
void far_share_note_taken(far_end *end, const far_message *message);

/* Answers a WANT. */
far_status far_share_grant(far_end *end, const far_loan *wanted);

/* ---- The borrower ---- */

/* On the loop: act on an OFFER and on a FORGET. */
far_status far_share_borrow(far_end *end, const far_parcel *offer);
void far_share_forget(far_end *end, uint64_t allocation);

/* Where the other's allocation, or its region, is mapped here. FAR_PENDING if it is not. */
far_status far_share_find(const far_end *end, uint64_t allocation, void **address,
                          uint64_t *length);
far_status far_share_locate(const far_end *end, const far_region_view *region, uint64_t *address);

/* Keeps an allocation that was located mapped, and writable, past its loan. Drop ignores null. */
typedef struct far_mapping far_mapping;
far_status far_share_hold_writable(const far_end *end, uint64_t allocation, far_mapping **held);
void far_share_drop(far_mapping *mapping);

/* Both sides of it, for an end that has stopped. */
void far_share_end_all(far_end *end);

#endif
