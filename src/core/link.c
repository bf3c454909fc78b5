#include "core/link.h"

#include "core/agent.h"
#include "core/metadata.h"
#include "core/route.h"
#include "core/routing.h"

#include <stdlib.h>

static void free_link(far_link *link)
{
    FAR_CHAIN_EACH (node, &link->routes)
        far_route_free(FAR_CONTAINER(node, far_route, node));
    free(link);
}

far_status far_link_get(far_peer *peer, unsigned backend_index, far_link **link)
{
    *link = atomic_load_explicit(&peer->links[backend_index], memory_order_acquire);
    if (*link)
        return FAR_OK;

    const far_backend_slot *slot = &peer->agent->backends.slots[backend_index];
    far_link *made = calloc(1, sizeof *made);
    if (!made)
        return FAR_FAIL_MEMORY("a link");
    made->peer = peer;
    made->backend = slot->table;
    far_mutex_init(&made->lock);
    far_chain_init(&made->routes);
    far_chain_init(&made->unconfirmed);
    far_status status = slot->table->link_open(slot->state, made, &made->context);
    if (status == FAR_OK &&
        atomic_compare_exchange_strong(&peer->links[backend_index], link, made)) {
        *link = made;
        return FAR_OK;
    }
    if (status == FAR_OK) /* another thread was first, and `*link` is its link */
        slot->table->link_close(made->context);
    free_link(made);
    return status;
}

void far_links_close(far_peer *peer)
{
    for (size_t i = 0; i < FAR_MAX_BACKENDS; i++) {
        far_link *link = atomic_load(&peer->links[i]);
        if (link)
            link->backend->link_close(link->context);
    }
}

void far_links_free(far_peer *peer)
{
    for (size_t i = 0; i < FAR_MAX_BACKENDS; i++) {
        far_link *link = atomic_load(&peer->links[i]);
        if (link)
            free_link(link);
    }
}

const far_identity *far_link_identity(const far_link *link)
{
    return &link->peer->identity;
}

bool far_link_is_self(const far_link *link)
{
    return link->peer == link->peer->agent->self;
}

const void *far_link_address(const far_link *link, size_t *length)
{
    return far_metadata_address(link->peer, link->backend->name, length);
}

uint64_t far_link_epoch(const far_link *link)
{
    return atomic_load(&link->peer->metadata_epoch);
}

void far_link_changed(far_link *link)
{
    far_routing_changed(link->peer);
}

void far_link_unsettle(far_link *link)
{
    atomic_fetch_add(&link->peer->unsettled, 1);
}

void far_link_settle(far_link *link)
{
    if (atomic_fetch_sub(&link->peer->unsettled, 1) == 1)
        far_routing_changed(link->peer);
}

void far_link_hold(far_link *link)
{
    far_refs_hold(&link->peer->refs);
}

void far_link_drop(far_link *link)
{
    far_peer_drop(link->peer);
}
