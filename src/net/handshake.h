/* The parts of the handshake that backends do not need. */
#ifndef FAR_NET_HANDSHAKE_H
#define FAR_NET_HANDSHAKE_H

#include "net/channel.h"

#include <farcopy/backend/handshake.h>

/* Hashes a name, so that names can be compared without being revealed. */
far_status far_name_digest(const char *name, uint64_t *digest);

#endif
