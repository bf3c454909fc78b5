#ifndef FAR_RDMA_VERBS_UNUSED_H
#define FAR_RDMA_VERBS_UNUSED_H

#include <farcopy/farcopy.h>

/* Passes on the status of opening the ports. If that leaves all of the host's cards unused, it logs
 * this thread's error message as a warning, once in a process. */
far_status far_verbs_warn_if_unused(far_status status);

#endif
