#include "core/link.h"

#include "core/agent.h"
#include "core/metadata.h"
#include "core/route.h"
#include "core/routing.h"

#include <stdio.h>
#include <stdlib.h>

static void free_link(far_link *link)
{
    FAR_DLIST_EACH (node, &link->routes)
        far_route_free(FAR_CONTAINER(node, far_route, node));
    free(link);
}

far_status far_link_open_locked(far_peer *peer, unsigned backend_index)
{
    if (atomic_load(&peer->links[backend_index]))
        return FAR_OK;
    const far_backend_slot *slot = &peer->agent->backends.slots[backend_index];
    far_link *made = calloc(1, sizeof *made);
    if (!made)
        return FAR_FAIL_MEMORY("a link");
    made->peer = peer;
    made->backend = slot->table;
    made->state = slot->state;
    made->backend_index = backend_index;
    far_dlist_init(&made->routes);
    far_dlist_init(&made->fences);
    far_status status = slot->table->link_open(slot->state, made, &made->context);
    if (status == FAR_OK)
        atomic_store(&peer->links[backend_index], made);
    else
        free_link(made);
    return status;
}

far_status far_link_get(far_peer *peer, unsigned backend_index, far_link **link)
{
    *link = atomic_load_explicit(&peer->links[backend_index], memory_order_acquire);
    if (*link)
        return FAR_OK;

    far_lock(&peer->linking);
    far_status status = far_link_open_locked(peer, backend_index);
    far_unlock(&peer->linking);
    *link = atomic_load(&peer->links[backend_index]);
    return status;
}

uint32_t far_links_blocking(const far_peer *peer)
{
    uint32_t backends = 0;
    for (size_t i = 0; i < FAR_MAX_BACKENDS; i++) {
        const far_link *link = atomic_load(&peer->links[i]);
        backends |= (uint32_t)(link && atomic_load(&link->transfer_blocks)) << i;
    }
    return backends;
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

static const void *address_among(const far_link *link, const far_interned *addresses,
                                 size_t *length)
{
    if (far_link_is_self(link) && link->backend->address)
        return link->backend->address(link->state, length);
    return far_metadata_address(addresses, link->backend->name, length);
}

const void *far_link_address(const far_link *link, size_t *length)
{
    return address_among(link, link->peer->first_addresses, length);
}

const void *far_link_latest_address(const far_link *link, size_t *length)
{
    return address_among(link, atomic_load(&link->peer->latest_addresses), length);
}

void far_link_set_diagnosis(far_link *link, const char *text)
{
    far_lock(&link->diagnosis_lock);
    (void)snprintf(link->diagnosis, sizeof link->diagnosis, "%s", text);
    far_unlock(&link->diagnosis_lock);
}

far_status far_links_diagnose(const far_peer *peer, far_status status)
{
    for (size_t i = 0; i < FAR_MAX_BACKENDS; i++) {
        far_link *link = atomic_load(&peer->links[i]);
        if (!link)
            continue;
        far_lock(&link->diagnosis_lock);
        if (*link->diagnosis)
            far_fail(status, "%s; %s: %s", far_last_error(), link->backend->name, link->diagnosis);
        far_unlock(&link->diagnosis_lock);
    }
    return status;
}

uint64_t far_link_metadata_epoch(const far_link *link)
{
    return atomic_load(&link->peer->metadata_epoch);
}

void far_link_changed(far_link *link)
{
    far_routing_changed(link->peer);
}

bool far_link_is_awaited(const far_link *link)
{
    far_lock(&link->peer->lock);
    bool awaited = !far_dlist_empty(&link->peer->waiting);
    far_unlock(&link->peer->lock);
    return awaited;
}

bool far_link_is_busy(far_link *link)
{
    bool busy = false;
    far_lock(&link->lock);
    FAR_DLIST_EACH (node, &link->routes)
        busy = busy || far_route_is_busy(FAR_CONTAINER(node, far_route, node));
    far_unlock(&link->lock);
    return busy;
}

void far_link_block_transfers(far_link *link)
{
    atomic_fetch_add(&link->transfer_blocks, 1);
    atomic_fetch_add(&link->peer->transfer_blocks, 1);
}

void far_link_unblock_transfers(far_link *link)
{
    atomic_fetch_sub(&link->transfer_blocks, 1);
    far_routing_unblock(link->peer);
}

void far_link_require_connection(far_link *link)
{
    far_peer *peer = link->peer;
    uint32_t bit = UINT32_C(1) << link->backend_index;
    atomic_fetch_add(&peer->transfer_blocks, 1);
    atomic_fetch_and(&peer->presumed_fences, ~bit);
    if (atomic_fetch_or(&peer->pending_fences, bit) & bit)
        far_routing_unblock(peer); /* it was counted already */
}
