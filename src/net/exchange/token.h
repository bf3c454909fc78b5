/* The token that guards a listener or a rendezvous. There is always one. */
#ifndef FAR_NET_EXCHANGE_TOKEN_H
#define FAR_NET_EXCHANGE_TOKEN_H

#include <farcopy/backend/common.h>

/* Makes a key of FAR_SECRET_BYTES from the first token that is neither null nor empty: `given`,
 * FARCOPY_TOKEN, or the user's own, whose file is made if it is missing. */
far_status far_token_key(const char *given, uint8_t *key);

#endif
