/* The directory's record of each member, and its choice of a relay.
 *
 * Subscribers of one slicing form a chain, in the order in which they join a version. Each serves
 * one reader on its own host and one elsewhere, so no link carries the weights more than once. */
#ifndef FAR_WEIGHTS_CHAIN_H
#define FAR_WEIGHTS_CHAIN_H

#include "weights/member.h"

#include <farcopy/backend/crypto.h>

#define FAR_NO_RANK UINT32_MAX

typedef struct far_client {
    uint64_t id;
    uint64_t heard_at; /* a tick */
    far_bytes metadata;

    uint32_t rank; /* of a publisher, or FAR_NO_RANK */
    bool replaced; /* another process has taken its rank */

    /* The version that a subscriber waits for. */
    uint64_t wanting; /* the serial of that pull, or 0 */
    uint64_t least;
    uint64_t most;
    bool has_weights; /* which a pull that cannot end would destroy */

    /* The pull that it joined last. */
    uint64_t flags; /* FAR_WEIGHTS_PULLING and FAR_WEIGHTS_SERVING */
    uint64_t serial;
    uint64_t edition;
    uint64_t order;
    uint64_t host;
    uint8_t signature[FAR_PROOF_BYTES];
    bool suspect; /* a reader has given up on it */
    uint64_t relay;
    uint64_t relay_serial;
    uint64_t readers[2]; /* the last one elsewhere, and the last one on its host */
} far_client;

static inline bool far_client_is_heard(const far_client *client, uint64_t ticks)
{
    return ticks - client->heard_at <= FAR_WEIGHTS_SILENT_TICKS;
}

static inline bool far_client_is_pulling(const far_client *client, uint64_t ticks)
{
    return client->flags & FAR_WEIGHTS_PULLING && far_client_is_heard(client, ticks);
}

/* Gives `reader` a relay among `clients` in place of any that it had, which has failed. Returns
 * null if it is to read from the publishers. With `even_busy` a relay may get a second reader. */
far_client *far_chain_attach(const far_table *clients, far_client *reader, uint64_t ticks,
                             bool even_busy);

#endif
