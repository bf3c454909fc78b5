/* Lists what the rails are doing. */
#include <farcopy/backend/array.h>
#include <farcopy/backend/sized.h>
#include <farcopy/network.h>

#include "core/agent.h"
#include "core/link.h"
#include "core/rail.h"
#include "core/route.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Routes that share a rail each count their own part of it. One entry adds those up. */
static far_status find_entry(far_rail_list *rail_list, const far_rail *rail, far_rail_info **found)
{
    const far_peer *peer = rail->route->link->peer;
    for (size_t i = rail_list->count; i-- > 0;) {
        far_rail_info *info = *found = &rail_list->rails[i];
        if (info->incarnation != peer->identity.incarnation)
            break;
        if (strcmp(info->path, rail->route->path) == 0 && strcmp(info->name, rail->name) == 0 &&
            i < rail_list->route_start)
            return FAR_OK;
    }
    FAR_TRY(FAR_RESERVE(rail_list->rails, rail_list->capacity, rail_list->count + 1));
    far_rail_info *info = *found = &rail_list->rails[rail_list->count++];
    *info = (far_rail_info){.incarnation = peer->identity.incarnation};
    (void)snprintf(info->peer, sizeof info->peer, "%s", peer->name);
    (void)snprintf(info->path, sizeof info->path, "%s", rail->route->path);
    (void)snprintf(info->name, sizeof info->name, "%s", rail->name);
    return FAR_OK;
}

static far_status collect_rail(far_rail_list *rail_list, const far_rail *rail)
{
    far_rail_info *info;
    FAR_TRY(find_entry(rail_list, rail, &info));
    info->up |= rail->up;
    info->bytes += atomic_load(&rail->bytes_done);
    info->bytes_in_flight += rail->bytes_in_flight;
    info->speed = far_max(info->speed, rail->sampler.speed);
    info->samples += rail->sampler.samples;
    info->failures = far_max(info->failures, rail->failures);
    return FAR_OK;
}

/* Routes are only ever added. */
static far_route *next_route(far_link *link, const far_route *route)
{
    far_lock(&link->lock);
    far_dlist *node = route ? route->node.next : link->routes.next;
    far_unlock(&link->lock);
    return node == &link->routes ? NULL : FAR_CONTAINER(node, far_route, node);
}

static far_status collect_route(far_rail_list *rail_list, far_route *route)
{
    far_status status = FAR_OK;
    rail_list->route_start = rail_list->count;
    far_lock(&route->lock);
    FAR_DLIST_EACH (node, &route->rails)
        if (status == FAR_OK)
            status = collect_rail(rail_list, FAR_CONTAINER(node, far_rail, node));
    far_route_unlock(route);
    return status;
}

static far_status collect_peer(far_rail_list *rail_list, far_peer *peer)
{
    for (size_t i = 0; i < FAR_MAX_BACKENDS; i++) {
        far_link *link = atomic_load(&peer->links[i]);
        for (far_route *route = NULL; link && (route = next_route(link, route));)
            if (route->shape.flags & FAR_ROUTE_SAMPLED)
                FAR_TRY(collect_route(rail_list, route));
    }
    return FAR_OK;
}

far_status far_rail_list_collect(far_rail_list *rail_list, far_agent *agent)
{
    far_status status = collect_peer(rail_list, agent->self);
    far_peer *peer;
    far_lock(&agent->peers.lock);
    for (size_t position = 0;
         status == FAR_OK && (peer = far_table_next(&agent->peers.by_incarnation, &position));)
        status = collect_peer(rail_list, peer);
    far_unlock(&agent->peers.lock);
    return status;
}

far_status far_agent_rails(far_agent *agent, far_peer *peer, far_rail_info *rails, size_t capacity,
                           size_t *count)
{
    FAR_CHECK_HANDLE(agent);
    FAR_REQUIRE(count);
    if (capacity)
        FAR_REQUIRE(rails);
    if (peer)
        FAR_TRY(far_peer_resolve(agent, &peer));
    far_rail_list rail_list = {0};
    far_status status =
        peer ? collect_peer(&rail_list, peer) : far_rail_list_collect(&rail_list, agent);
    if (status == FAR_OK)
        status = far_sized_write_array(rails, rail_list.rails, sizeof *rail_list.rails,
                                       far_min(rail_list.count, capacity), "far_rail_info");
    free(rail_list.rails);
    if (status == FAR_OK)
        *count = rail_list.count;
    return status;
}
