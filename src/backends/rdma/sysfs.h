/* Finds the host's cards without loading a library. */
#ifndef FAR_RDMA_SYSFS_H
#define FAR_RDMA_SYSFS_H

#include <stddef.h>

/* Counts the devices of a class, such as "infiniband". A null `driver` stands for any. */
size_t far_rdma_count_devices(const char *class, const char *driver);

#endif
