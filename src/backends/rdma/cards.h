/* Finds the host's cards without loading a library. */
#ifndef FAR_RDMA_CARDS_H
#define FAR_RDMA_CARDS_H

#include <farcopy/backend/common.h>

/* Where a host has cards for both paths, those for ofi are the ones that its jobs are meant to use.
 */
enum { FAR_OFI_PRIORITY = 19, FAR_VERBS_PRIORITY = 20 };

/* Returns where sysfs is mounted, which $SYSFS_PATH overrides as it does for libibverbs. */
const char *far_rdma_sysfs(void);

/* Counts the devices of a class, such as "infiniband". A null `driver` stands for any. */
size_t far_rdma_count_devices(const char *class, const char *driver);

/* Returns the name of libfabric's provider for this host's cards, "efa" or "cxi", or null. */
const char *far_ofi_card_provider(void);

/* These pass on the status of opening a path. If that leaves the host's cards for the path unused,
 * they log this thread's error message as a warning, once in a process. */
far_status far_verbs_warn_if_unused(far_status status);
far_status far_ofi_warn_if_unused(far_status status);

#endif
