/* Where an agent listens, what its metadata says of that, and which of its own and a peer's
 * addresses belong together. */
#ifndef FAR_BASE_STATION_H
#define FAR_BASE_STATION_H

#include "base/socket.h"

#define FAR_MAX_PAIRINGS 32

/* An address in the metadata. */
typedef struct far_endpoint {
    far_address address;
    unsigned interface; /* equal among the addresses of one card */
    bool advertised;    /* named in the options: to be taken at its word */
} far_endpoint;

typedef struct far_endpoints {
    uint64_t host; /* equal among agents that share a loopback interface; 0 if unknown */
    size_t count;
    far_endpoint list[FAR_MAX_ADDRESSES];
} far_endpoints;

typedef struct far_station {
    uint64_t id;
    bool restricted; /* the options name the interfaces */
    size_t interface_count;
    far_interface interfaces[FAR_MAX_ADDRESSES];
    far_ports ports;
    size_t blob_length;
    uint8_t blob[16 + 24 * FAR_MAX_ADDRESSES];
} far_station;

/* Finds the interfaces, reserves a port, and makes the blob. Gives FAR_ERR_UNSUPPORTED on a host
 * without a usable interface. `service` is as in a handshake. After success, close `ports`. */
far_status far_station_open(far_station *station, const far_agent_options *settings,
                            const char *name, char service);

far_status far_endpoints_parse(const void *blob, size_t length, far_endpoints *endpoints);

/* One way in which a rail might be reached. */
typedef struct far_pairing {
    far_address remote;
    const far_interface *local;
    unsigned remote_interface;
    bool bind_address;
    bool bind_device; /* the routing table would pick another card */
    bool reserve;     /* try it only once the others have failed */
} far_pairing;

/* Gives up to FAR_MAX_PAIRINGS. Sends nothing. */
size_t far_station_pair(const far_station *station, const far_endpoints *peer,
                        far_pairing *pairings);

/* Whether two pairings run over the same two cards, so that one of them is enough. */
bool far_pairings_share_cards(const far_pairing *a, const far_pairing *b);

#endif
