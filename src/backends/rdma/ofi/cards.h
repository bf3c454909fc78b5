/* Finds the cards that only libfabric can drive, without loading it. */
#ifndef FAR_RDMA_OFI_CARDS_H
#define FAR_RDMA_OFI_CARDS_H

#include <farcopy/backend/common.h>

/* Where a host has other cards as well, these are the ones that its jobs are meant to use. */
enum { FAR_OFI_PRIORITY = 19 };

/* Returns the name of libfabric's provider for this host's cards, "efa" or "cxi", or null. */
const char *far_ofi_card_provider(void);

/* Passes on the status of opening the backend. If that leaves a card unused, it logs this thread's
 * error message as a warning, once in a process. */
far_status far_ofi_warn_if_unused(far_status status);

#endif
