/* Making and ending an agent's staging pipeline. */
#ifndef FAR_MEMORY_STAGING_H
#define FAR_MEMORY_STAGING_H

#include <farcopy/backend/staging.h>

/* The memory and the thread are created on first use, so this call needs no driver. `cpus` must
 * outlive the pipeline. */
far_status far_staging_create(const far_agent_options *settings, const cpu_set_t *cpus,
                              far_staging **pool);

/* Every stage must have been released or passed to far_stage_on_completion. Null is ignored. */
void far_staging_destroy(far_staging *pool);

#endif
