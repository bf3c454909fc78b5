#include "base/station.h"

struct search {
    const far_station *station;
    const far_endpoints *peer;
    far_pairing *pairings;
    size_t count;
};

static void add(struct search *search, const far_endpoint *endpoint, far_pairing pairing)
{
    pairing.remote = endpoint->address;
    pairing.remote_interface = endpoint->interface;
    if (search->count < FAR_MAX_PAIRINGS)
        search->pairings[search->count++] = pairing;
}

static bool is_neighbour(const far_interface *local, const far_endpoint *endpoint)
{
    return far_address_match(&local->address, &endpoint->address, local->prefix);
}

static const far_interface *owner_of(const far_station *station, const far_address *address)
{
    for (size_t i = 0; i < station->interface_count; i++)
        if (far_address_match(&station->interfaces[i].address, address, 128))
            return &station->interfaces[i];
    return NULL;
}

/* The first address of each local card that shares the endpoint's subnet. */
static size_t find_neighbours(const far_station *station, const far_endpoint *endpoint,
                              const far_interface **found)
{
    size_t count = 0;
    uint64_t cards = 0;
    for (size_t i = 0; i < station->interface_count; i++) {
        const far_interface *local = &station->interfaces[i];
        if (is_neighbour(local, endpoint) && !(cards >> local->number & 1)) {
            cards |= UINT64_C(1) << local->number;
            found[count++] = local;
        }
    }
    return count;
}

/* Where several cards at each end share a subnet, the first goes with the first and so on, and the
 * end with fewer uses them again. Each card then carries a rail, without a rail for every pair. */
static bool pair_in_subnet(struct search *search, const far_endpoint *endpoint)
{
    const far_interface *locals[FAR_MAX_ADDRESSES];
    size_t local_count = find_neighbours(search->station, endpoint, locals);
    if (local_count == 0)
        return false;
    uint64_t cards = UINT64_C(1) << endpoint->interface % 64;
    for (size_t i = 0; i < search->peer->count; i++)
        if (is_neighbour(locals[0], &search->peer->list[i]))
            cards |= UINT64_C(1) << search->peer->list[i].interface % 64;
    size_t remote_count = (size_t)__builtin_popcountll(cards);
    size_t rank =
        (size_t)__builtin_popcountll(cards & ((UINT64_C(1) << endpoint->interface % 64) - 1));
    for (size_t i = rank; i < far_max(local_count, remote_count); i += remote_count) {
        const far_interface *local = locals[i % local_count];
        far_address source;
        const far_interface *routed = far_socket_source(&endpoint->address, &source)
                                          ? owner_of(search->station, &source)
                                          : NULL;
        bool elsewhere = !routed || routed->number != local->number;
        /* Between two addresses of this very host nothing passes through a card. */
        bool here = owner_of(search->station, &endpoint->address) != NULL;
        add(search, endpoint,
            (far_pairing){.local = local, .bind_address = true, .bind_device = elsewhere && !here});
    }
    return true;
}

/* Beyond a router the routing table picks the card. If the options forbid that one, the allowed
 * ones are tried instead, since they may have routes of their own. */
static void pair_by_route(struct search *search, const far_endpoint *endpoint)
{
    const far_station *station = search->station;
    far_address source;
    const far_interface *local =
        far_socket_source(&endpoint->address, &source) ? owner_of(station, &source) : NULL;
    if (local) {
        add(search, endpoint, (far_pairing){.local = local});
        return;
    }
    for (size_t i = 0; i < station->interface_count; i++) {
        local = &station->interfaces[i];
        if (!far_address_match(&local->address, &endpoint->address, 0) ||
            far_address_is_loopback(&local->address))
            continue;
        add(search, endpoint,
            (far_pairing){.local = local,
                          .bind_address = station->restricted,
                          .bind_device = station->restricted});
        if (!station->restricted)
            return;
    }
}

static void pair_loopback(struct search *search, const far_endpoint *endpoint)
{
    const far_interface *locals[FAR_MAX_ADDRESSES];
    if (find_neighbours(search->station, endpoint, locals) > 0)
        add(search, endpoint, (far_pairing){.local = locals[0]});
}

size_t far_station_pair(const far_station *station, const far_endpoints *peer,
                        far_pairing *pairings)
{
    struct search search = {station, peer, pairings, 0};
    bool known = station->id != 0 && peer->host != 0;
    bool elsewhere = known && station->id != peer->host;
    for (size_t i = 0; i < peer->count; i++)
        if (far_address_is_loopback(&peer->list[i].address) &&
            (!elsewhere || peer->list[i].advertised))
            pair_loopback(&search, &peer->list[i]);
    bool over_loopback = known && !elsewhere && search.count > 0;
    bool advertised = peer->count > 0 && peer->list[0].advertised;

    /* Neighbours first, so that they are kept where there are too many. */
    bool routed[FAR_MAX_ADDRESSES] = {false};
    for (size_t i = 0; i < peer->count; i++) {
        const far_endpoint *endpoint = &peer->list[i];
        /* An address that both hosts have, such as a container bridge's, leads back here. */
        bool ours = elsewhere && !endpoint->advertised && owner_of(station, &endpoint->address);
        if (!ours && !far_address_is_loopback(&endpoint->address))
            routed[i] = !pair_in_subnet(&search, endpoint);
    }
    for (size_t i = 0; i < peer->count; i++)
        if (routed[i])
            pair_by_route(&search, &peer->list[i]);

    /* On one host a second rail adds nothing. The others stay for clones of a virtual machine,
     * which look like one host. */
    for (size_t i = 1; over_loopback && i < search.count; i++)
        pairings[i].reserve = !advertised;
    return search.count;
}

bool far_pairings_share_cards(const far_pairing *a, const far_pairing *b)
{
    return a->local->number == b->local->number && a->remote_interface == b->remote_interface;
}
