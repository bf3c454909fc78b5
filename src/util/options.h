/* Resolves an agent's options from the caller's struct, the environment and the defaults. */
#ifndef FAR_UTIL_OPTIONS_H
#define FAR_UTIL_OPTIONS_H

#include <farcopy/backend/common.h>

/* In the result each switch is FAR_ON or FAR_OFF, each number is in its range or FAR_OFF, and a
 * field is zero only if its default has to be found at run time. The strings are copies. */
far_status far_options_resolve(far_agent_options *resolved, const far_agent_options *given);
void far_options_release(far_agent_options *resolved);

/* Returns 0 for a duration that is FAR_OFF, and otherwise the duration. */
static inline uint64_t far_or_zero(uint64_t duration)
{
    return duration == FAR_OFF ? 0 : duration;
}

#endif
