/* What the launchers of this process have left in its environment. docs/windows.md has the rules.
 */
#ifndef FAR_WINDOW_LAUNCHER_H
#define FAR_WINDOW_LAUNCHER_H

#include "base/common.h"

/* Hashes of the variables that tell one job from another. Each is 0 if there are none. */
typedef struct far_job {
    uint64_t launch;
    uint64_t allocation; /* Slurm's, which a rank lacks that was started over ssh */
} far_job;

static inline bool far_job_is_same(const far_job *one, const far_job *other)
{
    return one->launch == other->launch &&
           (one->allocation == other->allocation || !one->allocation || !other->allocation);
}

typedef struct far_launch {
    uint32_t rank;
    uint32_t size;
    far_job job;
} far_launch;

far_status far_launch_read(far_launch *launch);

/* Reads a whole number up to `most`. `what` names it in an error. */
far_status far_launch_number(const char *what, const char *text, uint32_t most, uint32_t *number);

#endif
