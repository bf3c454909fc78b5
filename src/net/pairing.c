#include "net/listener.h"

#include <farcopy/backend/array.h>

#include <stdlib.h>
#include <string.h>

struct search {
    const far_net_listener *listener;
    const far_interfaces *own;
    const far_endpoints *peer;
    bool elsewhere;                   /* the peer is known to be on another host */
    const far_interface **neighbours; /* has room for all of `own` */
    far_pairings *pairings;
    size_t capacity;
    far_status status;
};

static void add(struct search *search, const far_endpoint *endpoint, far_pairing pairing)
{
    far_pairings *pairings = search->pairings;
    pairing.remote = endpoint->address;
    pairing.remote_interface = endpoint->interface;
    if (search->status == FAR_OK)
        search->status = FAR_RESERVE(pairings->list, search->capacity, pairings->count + 1);
    if (search->status == FAR_OK)
        pairings->list[pairings->count++] = pairing;
}

static bool is_neighbour(const far_interface *local, const far_endpoint *endpoint)
{
    return far_address_match(&local->address, &endpoint->address, local->prefix);
}

/* Returns the local address that the routing table would send from, or null if there is none or the
 * options forbid it. */
static const far_interface *routed_from(const struct search *search, const far_endpoint *endpoint)
{
    far_address source;
    return far_socket_source(&endpoint->address, &source)
               ? far_interfaces_find(search->own, &source)
               : NULL;
}

static bool is_on_a_neighbour(const struct search *search, size_t count, const far_interface *local)
{
    for (size_t i = 0; i < count; i++)
        if (search->neighbours[i]->number == local->number)
            return true;
    return false;
}

/* Finds the first address of each local card that shares the endpoint's subnet. */
static size_t find_neighbours(struct search *search, const far_endpoint *endpoint)
{
    size_t count = 0;
    for (size_t i = 0; i < search->own->count; i++) {
        const far_interface *local = &search->own->list[i];
        if (is_neighbour(local, endpoint) && !is_on_a_neighbour(search, count, local))
            search->neighbours[count++] = local;
    }
    return count;
}

/* Returns how many of the peer's cards are in the subnet of `local`, and stores the position among
 * them of the card that has the endpoint. */
static size_t position_in_subnet(const far_endpoints *peer, const far_interface *local,
                                 const far_endpoint *endpoint, size_t *position)
{
    bool cards[UINT8_MAX + 1] = {false};
    for (size_t i = 0; i < peer->count; i++)
        cards[peer->list[i].interface] |= is_neighbour(local, &peer->list[i]);
    size_t count = 0;
    for (unsigned card = 0; card < FAR_COUNT(cards); card++) {
        *position = card == endpoint->interface ? count : *position;
        count += cards[card];
    }
    return count;
}

/* Where several cards at each end share a subnet, the first goes with the first and so on, and the
 * end with fewer uses them again. Each card then carries a rail, without a rail for every pair. */
static void pair_in_subnet(struct search *search, const far_endpoint *endpoint, size_t local_count)
{
    const far_interface *routed = routed_from(search, endpoint);
    /* Traffic between two addresses of this host passes through no card. */
    bool here = far_interfaces_find(search->own, &endpoint->address) != NULL;
    bool covered = here;
    size_t position = 0;
    size_t remote_count =
        position_in_subnet(search->peer, search->neighbours[0], endpoint, &position);
    for (size_t i = position; i < far_max(local_count, remote_count); i += remote_count) {
        const far_interface *local = search->neighbours[i % local_count];
        bool elsewhere = !routed || routed->number != local->number;
        covered |= !elsewhere && local == routed;
        add(search, endpoint,
            (far_pairing){.local = *local,
                          .bind_address = true,
                          .bind_device = elsewhere && !here,
                          .unrouted = !routed});
    }
    /* A matching subnet can mislead, as that of a local bridge does, so the routing table's choice
     * is tried as well. That choice is only a fallback if it leaves through one of the subnet's
     * cards. */
    if (routed && !covered)
        add(search, endpoint,
            (far_pairing){.local = *routed,
                          .fallback = is_on_a_neighbour(search, local_count, routed)});
}

/* Pairs an endpoint that the routing table does not reach through an allowed card. The allowed
 * cards may have routes of their own, and if all cards are allowed a route may yet appear. */
static void pair_without_route(struct search *search, const far_endpoint *endpoint)
{
    bool restricted = search->listener->names != NULL;
    for (size_t i = 0; i < search->own->count; i++) {
        const far_interface *local = &search->own->list[i];
        if (!far_address_match(&local->address, &endpoint->address, 0) ||
            far_address_is_loopback(&local->address))
            continue;
        add(search, endpoint,
            (far_pairing){.local = *local,
                          .bind_address = restricted,
                          .bind_device = restricted,
                          .unrouted = true});
        if (!restricted)
            return;
    }
}

/* The kinds of address, from the most promising to the least. */
enum stage { LOOPBACK, IN_SUBNET, BEYOND_ROUTER, WITHOUT_ROUTE };

static void pair(struct search *search, const far_endpoint *endpoint, enum stage stage)
{
    if (far_address_is_loopback(&endpoint->address) != (stage == LOOPBACK))
        return;
    /* An address that both hosts have, such as a container bridge's, leads back to this host. */
    if (search->elsewhere && !endpoint->advertised &&
        (stage == LOOPBACK || far_interfaces_find(search->own, &endpoint->address)))
        return;
    size_t neighbours = find_neighbours(search, endpoint);
    if (stage == LOOPBACK && neighbours)
        add(search, endpoint, (far_pairing){.local = *search->neighbours[0]});
    if (stage == IN_SUBNET && neighbours)
        pair_in_subnet(search, endpoint, neighbours);
    if (stage < BEYOND_ROUTER || neighbours)
        return;
    const far_interface *routed = routed_from(search, endpoint);
    if (stage == BEYOND_ROUTER && routed)
        add(search, endpoint, (far_pairing){.local = *routed});
    if (stage == WITHOUT_ROUTE && !routed)
        pair_without_route(search, endpoint);
}

static void pair_all(struct search *search)
{
    const far_endpoints *peer = search->peer;
    far_pairings *pairings = search->pairings;
    bool known = search->listener->id != 0 && peer->host != 0;
    bool over_loopback = false;
    search->elsewhere = known && search->listener->id != peer->host;
    for (enum stage stage = LOOPBACK; stage <= WITHOUT_ROUTE; stage++) {
        for (size_t i = 0; i < peer->count; i++)
            pair(search, &peer->list[i], stage);
        over_loopback |= stage == LOOPBACK && known && !search->elsewhere && pairings->count > 0;
    }
    /* On one host a second rail adds nothing. The other pairings stay as fallbacks for clones of a
     * virtual machine, which look like one host. */
    for (size_t i = 1; over_loopback && i < pairings->count; i++)
        pairings->list[i].fallback |= !peer->list[0].advertised;
}

far_status far_net_listener_pair(far_net_listener *listener, const void *blob, size_t length,
                                 far_pairings *pairings)
{
    far_endpoints peer;
    FAR_TRY(far_endpoints_parse(blob, length, &peer));
    (void)far_net_listener_refresh(listener);
    far_lock(&listener->lock);
    far_pairings found = {.version = listener->version, .offers_blocks = peer.offers_blocks};
    struct search search = {listener, &listener->interfaces, &peer, .pairings = &found};
    if ((search.neighbours = calloc(search.own->count + 1, sizeof(void *))))
        pair_all(&search);
    else
        search.status = FAR_FAIL_MEMORY("a peer's addresses");
    far_unlock(&listener->lock);
    free(search.neighbours);
    free(peer.list);
    if (search.status == FAR_OK)
        *pairings = found;
    else
        free(found.list);
    return search.status;
}

bool far_pairings_share_cards(const far_pairing *a, const far_pairing *b)
{
    return a->remote_interface == b->remote_interface && strcmp(a->local.name, b->local.name) == 0;
}

bool far_pairings_equal(const far_pairing *a, const far_pairing *b)
{
    return far_address_match(&a->remote, &b->remote, 128) &&
           far_address_port(&a->remote) == far_address_port(&b->remote) &&
           far_address_match(&a->local.address, &b->local.address, 128) &&
           strcmp(a->local.name, b->local.name) == 0;
}
