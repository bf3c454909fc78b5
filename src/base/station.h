/* Where an agent listens, what its metadata says of that, and which of its own and a peer's
 * addresses belong together. */
#ifndef FAR_BASE_STATION_H
#define FAR_BASE_STATION_H

#include "base/acceptor.h"
#include "base/intern.h"
#include "base/sync.h"

/* A backend's address in the metadata has room for these. */
#define FAR_MAX_ENDPOINTS 2048

/* An address in the metadata. */
typedef struct far_endpoint {
    far_address address;
    unsigned interface; /* equal among the addresses of one card */
    bool advertised;    /* named in the options: to be taken at its word */
} far_endpoint;

/* The user frees `list`. */
typedef struct far_endpoints {
    uint64_t host; /* equal among agents that share a loopback interface; 0 if unknown */
    size_t count;
    far_endpoint *list;
} far_endpoints;

/* Zero is closed. */
typedef struct far_station {
    uint64_t id;
    const char *names; /* of the interfaces, if the options restrict them */
    bool advertises;
    far_ports ports;
    _Atomic uint64_t bound_version; /* of the interfaces at whose addresses those are bound */

    far_mutex lock;
    int monitor;
    bool outdated;    /* the interfaces may have changed, and could not be read yet */
    uint64_t version; /* grows when they change */
    far_interfaces interfaces;
    const far_interned *blob;
    far_intern_pool blobs;
} far_station;

/* Finds the interfaces, reserves a port, and makes the blob. Gives FAR_ERR_UNSUPPORTED on a host
 * without a usable interface. `service` is as in a handshake. Close it after a failure too. */
far_status far_station_open(far_station *station, const far_agent_options *settings,
                            const char *name, char service);
void far_station_close(far_station *station);

/* Takes in what has changed on this host, and gives the version of the interfaces. While nothing
 * has, that costs one system call. */
uint64_t far_station_refresh(far_station *station);

/* Has the acceptor of the station's ports listen at today's addresses, and gives the blob that
 * lists them. It lasts as long as the station. */
const far_interned *far_station_publish(far_station *station, far_acceptor *acceptor);

far_status far_endpoints_parse(const void *blob, size_t length, far_endpoints *endpoints);

/* One way in which a rail might be reached. */
typedef struct far_pairing {
    far_address remote;
    far_interface local;
    unsigned remote_interface;
    bool bind_address;
    bool bind_device; /* the routing table would pick another card */
    bool unrouted;    /* the routing table had no choice that is allowed */
    bool reserve;     /* try it only once the others have failed */
} far_pairing;

/* The most promising come first. The user frees `list`. */
typedef struct far_pairings {
    size_t count;
    far_pairing *list;
    uint64_t version; /* of the interfaces that they were made from */
} far_pairings;

/* Pairs today's interfaces with the addresses in a peer's blob. Sends nothing. */
far_status far_station_pair(far_station *station, const void *blob, size_t length,
                            far_pairings *pairings);

/* Whether two pairings run over the same two cards, so that one of them is enough. */
bool far_pairings_share_cards(const far_pairing *a, const far_pairing *b);

/* Whether they lead from the same address to the same port. */
bool far_pairings_equal(const far_pairing *a, const far_pairing *b);

#endif
