/* Settles an agent's options from the caller's struct, the environment and the defaults. */
#ifndef FAR_BASE_OPTIONS_H
#define FAR_BASE_OPTIONS_H

#include "base/common.h"

/* Afterwards each switch is FAR_ON or FAR_OFF, each number is in its range or FAR_OFF, and a field
 * is zero only if its default has to be found at run time. Its texts are copies. */
far_status far_options_settle(far_agent_options *settled, const far_agent_options *given);
void far_options_release(far_agent_options *settled);

/* A duration for which FAR_OFF means none at all. */
static inline uint64_t far_or_zero(uint64_t duration)
{
    return duration == FAR_OFF ? 0 : duration;
}

#endif
