/* What the public calls for objects need of the backend. */
#ifndef FAR_STORAGE_S3_BACKEND_H
#define FAR_STORAGE_S3_BACKEND_H

#include "backends/storage/s3/scheduler.h"

/* Checks the handle, and starts the agent's scheduler if this is its first use. The caller has a
 * bucket, so libcurl is loaded. */
far_status far_s3_scheduler_of(far_agent *agent, far_s3_scheduler **scheduler);

#endif
