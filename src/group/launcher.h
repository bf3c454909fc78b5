/* Reads this process's rank and job from the environment variables that its launchers have set.
 * docs/windows.md has the rules. */
#ifndef FAR_GROUP_LAUNCHER_H
#define FAR_GROUP_LAUNCHER_H

#include <farcopy/backend/common.h>

/* Hashes of the variables that tell one job from another. Each is 0 if there are none. */
typedef struct far_job {
    uint64_t launch;
    uint64_t allocation; /* Slurm's job id, which a rank started over ssh lacks */
} far_job;

typedef struct far_launch {
    uint32_t rank;
    uint32_t size;
    far_job job;
} far_launch;

far_status far_launch_read(far_launch *launch);

/* Parses a whole number no greater than `max`. `what` names the number in an error message. */
far_status far_launch_number(const char *what, const char *text, uint32_t max, uint32_t *number);

#endif
