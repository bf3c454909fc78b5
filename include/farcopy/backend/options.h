/* A backend's own options. The backend lists them in its table. The core reads them from the
 * environment, checks them, and shows them in `farcopy info --options`. */
#ifndef FARCOPY_BACKEND_OPTIONS_H
#define FARCOPY_BACKEND_OPTIONS_H

#include <farcopy/farcopy.h>

#include <stdbool.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum far_option_type {
    FAR_OPTION_TEXT = 0,
    FAR_OPTION_COUNT = 1,
    FAR_OPTION_SIZE = 2,
    FAR_OPTION_DURATION = 3,
    FAR_OPTION_SWITCH = 4,
} far_option_type;

typedef struct far_option {
    const char *name;     /* such as "example_depth"; no two options of an agent share one */
    const char *variable; /* FARCOPY_ and the name in capitals */
    far_option_type type;
    bool may_be_off; /* a number may also be "off" or 0, which gives FAR_OFF */
    uint64_t least;  /* the range of a number */
    uint64_t most;
    const char *preset; /* the default, as a user would write it; or empty for none */
    const char *help;
} far_option;

/* A switch is FAR_ON or FAR_OFF. An option that has no value is zero or null. */
typedef union far_option_value {
    uint64_t number;
    const char *text;
} far_option_value;

/* Returns the values of a backend's options, in the order of its table. `index` is the one that
 * `open` got. The values last until `close` has returned. */
FAR_API const far_option_value *far_backend_options(const far_agent *agent, unsigned index);

/* Returns the agent's own options, with their defaults filled in. */
FAR_API const far_agent_options *far_agent_settings(const far_agent *agent);

/* Returns 0 for a number that is FAR_OFF, and otherwise the number. */
static inline uint64_t far_or_zero(uint64_t number)
{
    return number == FAR_OFF ? 0 : number;
}

#ifdef __cplusplus
}
#endif

#endif
