/* Resolves an agent's options from the caller's struct, the environment and the defaults. */
#ifndef FAR_UTIL_OPTIONS_H
#define FAR_UTIL_OPTIONS_H

#include <farcopy/backend/common.h>
#include <farcopy/backend/options.h>

/* In the result each switch is FAR_ON or FAR_OFF, each number is in its range or FAR_OFF, and a
 * field is zero only if its default has to be found at run time. The strings are copies, which
 * must be released even after a failure. */
far_status far_options_resolve(far_agent_options *resolved, const far_agent_options *given);
void far_options_release(far_agent_options *resolved);

/* Resolves one option into a zeroed `value`. `given` may be zero. The caller frees a text. */
far_status far_option_resolve(const far_option *option, far_option_value given,
                              far_option_value *value);

far_status far_option_write_info(const far_option *option, far_option_value value,
                                 far_option_info *info);

/* The number of options in far_agent_options, and whether one of them has this name. */
size_t far_options_count(void);
bool far_options_include(const char *name);

#endif
