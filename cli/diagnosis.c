#include "diagnosis.h"

#include "core/metadata.h"
#include "core/peer.h"
#include "net/listener.h"

#include <farcopy/network.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SAY(...) (void)snprintf(cure, FAR_MESSAGE_BYTES, __VA_ARGS__)

void diagnose_listener(const struct target *target, far_status status, char cure[FAR_MESSAGE_BYTES])
{
    switch (status) {
    case FAR_ERR_AUTH:
        SAY("The two ends have different tokens. Set FARCOPY_TOKEN to the same secret at both, or "
            "copy ~/.farcopy-token from one to the other.");
        break;
    case FAR_ERR_TIMEOUT:
        SAY("Port %d is blocked, or the host is down. Let TCP port %d through the firewall or the "
            "security group of %s.",
            target->port, target->port, target->host);
        break;
    case FAR_ERR_PEER_LOST:
        SAY("Run `farcopy ping --listen %d` on %s. If it runs, a firewall rejects the port, no "
            "route leads there, or its FARCOPY_INTERFACES leaves that address out.",
            target->port, target->host);
        break;
    case FAR_ERR_NOT_FOUND:
        SAY("Check the name, or give an IP address.");
        break;
    case FAR_ERR_VERSION:
        SAY("Install the same release of farcopy at both ends.");
        break;
    default:
        *cure = '\0';
    }
}

/* Gives an empty list if the peer has no port. */
static far_endpoints endpoints_of(far_peer *peer)
{
    size_t length;
    far_endpoints endpoints;
    const void *blob = far_metadata_address(peer->first_addresses, "tcp", &length);
    return blob && far_endpoints_parse(blob, length, &endpoints) == FAR_OK ? endpoints
                                                                           : (far_endpoints){0};
}

/* Returns the endpoint at the address where the listener has answered, or null. */
static const far_endpoint *find_proven(const struct target *target, const far_endpoints *endpoints)
{
    far_address addresses[8];
    size_t count = 0;
    (void)far_address_resolve(target->host, 0, addresses, FAR_COUNT(addresses), &count);
    for (size_t e = 0; e < endpoints->count; e++)
        for (size_t a = 0; a < count; a++)
            if (far_address_match(&endpoints->list[e].address, &addresses[a], 128))
                return &endpoints->list[e];
    return NULL;
}

void diagnose_agent(const struct target *target, far_peer *peer, char cure[FAR_MESSAGE_BYTES])
{
    far_endpoints endpoints = endpoints_of(peer);
    const far_endpoint *proven = find_proven(target, &endpoints);
    char address[FAR_ADDRESS_TEXT];
    if (!endpoints.list || endpoints.count == 0)
        SAY("The other end has opened no port. Add tcp to its FARCOPY_PATHS, and check its "
            "FARCOPY_INTERFACES.");
    else if (proven)
        SAY("The agent's port %u is blocked, though the listener's is open. Let it through the "
            "firewall, or set FARCOPY_PORTS at the other end to ports that are open%s.",
            far_address_port(&proven->address),
            proven->advertised ? ", and see that the port in FARCOPY_ADVERTISE leads to it" : "");
    else if (endpoints.list[0].advertised)
        SAY("The other end advertises %s, which does not lead to it. Set FARCOPY_ADVERTISE there "
            "to %s, or unset it.",
            far_address_format(&endpoints.list[0].address, address), target->host);
    else
        SAY("The other end does not have the address %s, so it is behind NAT or in a container. "
            "Set FARCOPY_PORTS there to a port that is forwarded, and FARCOPY_ADVERTISE to %s "
            "with that port as this host sees it.",
            target->host, target->host);
    free(endpoints.list);
}

/* A rail of tcp is named LOCAL>ADDRESS, with the port where that is needed to tell it apart. */
static bool has_rail(const far_endpoints *endpoints, unsigned interface, const far_rail_info *rails,
                     size_t count)
{
    for (size_t e = 0; e < endpoints->count; e++) {
        char text[FAR_ADDRESS_TEXT];
        char with_port[FAR_ADDRESS_TEXT];
        far_address address = endpoints->list[e].address;
        far_address_format(&address, with_port);
        far_address_set_port(&address, 0);
        far_address_format(&address, text);
        for (size_t r = 0; endpoints->list[e].interface == interface && r < count; r++) {
            const char *remote = strchr(rails[r].name, '>');
            if (remote && (strcmp(remote + 1, text) == 0 || strcmp(remote + 1, with_port) == 0))
                return true;
        }
    }
    return false;
}

void diagnose_rails(far_peer *peer, const far_rail_info *rails, size_t count,
                    void (*report)(const char *address, const char *cure))
{
    /* Within one host, loopback is the only rail. */
    if (count == 0 || strncmp(rails[0].name, "lo>", 3) == 0)
        return;
    far_endpoints endpoints = endpoints_of(peer);
    bool seen[UINT8_MAX + 1] = {false};
    for (size_t e = 0; e < endpoints.count; e++) {
        const far_endpoint *endpoint = &endpoints.list[e];
        char address[FAR_ADDRESS_TEXT];
        if (seen[endpoint->interface] || far_address_is_loopback(&endpoint->address))
            continue;
        seen[endpoint->interface] = true;
        if (!has_rail(&endpoints, endpoint->interface, rails, count))
            report(far_address_format(&endpoint->address, address),
                   "If that link should carry data, check its route and firewall. If not, leave it "
                   "out of FARCOPY_INTERFACES at the other end.");
    }
    free(endpoints.list);
}
