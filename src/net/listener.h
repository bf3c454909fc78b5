/* An agent's listening port, the addresses that the metadata gives for that port, and the pairing
 * of local addresses with a peer's. */
#ifndef FAR_NET_LISTENER_H
#define FAR_NET_LISTENER_H

#include "net/acceptor.h"

#include <farcopy/backend/intern.h>
#include <farcopy/backend/sync.h>

/* A backend's address in the metadata has room for this many endpoints. */
#define FAR_MAX_ENDPOINTS 2048

/* An address in the metadata. */
typedef struct far_endpoint {
    far_address address;
    unsigned interface; /* equal among the addresses of one card */
    bool advertised;    /* named in the options, and so used as given */
} far_endpoint;

/* The user frees `list`. */
typedef struct far_endpoints {
    uint64_t host;      /* equal among agents that share a loopback interface; 0 if unknown */
    bool offers_blocks; /* the port serves the path tcp, and not only control and messages */
    size_t count;
    far_endpoint *list;
} far_endpoints;

/* A zeroed listener is closed. */
typedef struct far_net_listener {
    uint64_t id;
    const char *names; /* of the allowed interfaces, or null for all */
    bool advertises;
    bool offers_blocks; /* set before opening */
    far_ports ports;
    _Atomic uint64_t bound_version; /* the `version` whose addresses `ports` are bound to */

    far_mutex lock;
    int monitor;
    bool outdated;    /* the interfaces may have changed, and could not be read yet */
    uint64_t version; /* grows when the interfaces change */
    far_interfaces interfaces;
    const far_interned *blob;
    far_intern_pool blobs;
} far_net_listener;

/* Finds the interfaces, reserves a port, and makes the address blob. Gives FAR_ERR_UNSUPPORTED on a
 * host without a usable interface. Close the listener after a failure too. */
far_status far_net_listener_open(far_net_listener *listener, const far_agent_options *settings,
                                 const char *name);
void far_net_listener_close(far_net_listener *listener);

/* Reads the host's interfaces again if they have changed, and returns their version. While nothing
 * has changed, this costs one system call. */
uint64_t far_net_listener_refresh(far_net_listener *listener);

/* Makes `acceptor`, which serves the listener's ports, listen at the current addresses. Returns the
 * blob that lists them, which lasts as long as the listener. */
const far_interned *far_net_listener_publish(far_net_listener *listener, far_acceptor *acceptor);

far_status far_endpoints_parse(const void *blob, size_t length, far_endpoints *endpoints);

/* A local and a remote address that might form a rail. */
typedef struct far_pairing {
    far_address remote;
    far_interface local;
    unsigned remote_interface;
    bool bind_address;
    bool bind_device; /* the routing table would pick another card */
    bool unrouted;    /* the routing table had no choice that is allowed */
    bool fallback;    /* tried only once the other pairings have failed */
} far_pairing;

/* The most promising pairings come first. The user frees `list`. */
typedef struct far_pairings {
    size_t count;
    far_pairing *list;
    uint64_t version; /* of the interfaces that the pairings were made from */
    bool offers_blocks;
} far_pairings;

/* Pairs the current interfaces with the addresses in a peer's blob. Sends nothing. */
far_status far_net_listener_pair(far_net_listener *listener, const void *blob, size_t length,
                                 far_pairings *pairings);

/* Returns whether two pairings run over the same two cards, so that one of them is enough. */
bool far_pairings_share_cards(const far_pairing *a, const far_pairing *b);

/* Returns whether two pairings lead from the same local address to the same remote port. */
bool far_pairings_equal(const far_pairing *a, const far_pairing *b);

#endif
