/* Says what to change when `farcopy ping` does not get through. Each function writes whole
 * sentences to `cure`, or an empty text if it knows none. */
#ifndef CLI_DIAGNOSIS_H
#define CLI_DIAGNOSIS_H

#include <farcopy/backend/error.h>

struct target {
    char host[256];
    int port;
};

/* Fetching the listener's metadata has given `status`. */
void diagnose_listener(const struct target *target, far_status status,
                       char cure[FAR_MESSAGE_BYTES]);

/* The listener has answered, and yet no connection to its agent could be made. */
void diagnose_agent(const struct target *target, far_peer *peer, char cure[FAR_MESSAGE_BYTES]);

/* Calls `report` for each network interface of the peer that none of `rails` leads to. */
struct far_rail_info;
void diagnose_rails(far_peer *peer, const struct far_rail_info *rails, size_t count,
                    void (*report)(const char *address, const char *cure));

#endif
