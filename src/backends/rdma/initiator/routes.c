/* Chooses the rails for a transfer. There is a route for each pair of memories' nearest ports, and
 * one for messages. A rail connects when a route first needs it. */
#include "backends/rdma/initiator/rail.h"

#include <stdio.h>
#include <stdlib.h>

enum { MOST_MESSAGE_PAIRS = 4, MOST_POLLERS = 4 };

/* What tells routes apart. That for messages has no ports. */
struct ends {
    uint32_t local_ports;
    uint32_t remote_ports;
    int local_device;
    int remote_device;
};

struct candidate {
    far_rdma_pair pair;
    far_rdma_rail *rail; /* null until it is needed */
    far_rail *core;      /* null until it has been up */
    bool up;
};

enum route_state { CONNECTING, USABLE, FAILED };

typedef struct far_rdma_route {
    struct far_rdma_route *next;
    struct ends ends;
    far_route *core;
    const char *reason;

    /* The loop writes these, and transfers read them. */
    _Atomic int state;
    _Atomic uint64_t retry_at;  /* from when a rail that is not up may be tried */
    _Atomic uint64_t failed_at; /* when the last try failed, in the state FAILED */
    atomic_bool wanted;         /* a transfer has asked for a further try */

    size_t count;
    struct candidate candidates[];
} far_rdma_route;

/* A request whose answer concerns the whole link. */
struct inquiry {
    far_dlist node;
    far_rdma_link *link;
    uint64_t subject;
    uint64_t fallback;
};

/* ---- Updating, on the loop ---- */

static far_rdma_rail *need_rail(far_rdma_link *link, const far_rdma_route *route,
                                struct candidate *candidate, bool create)
{
    bool for_messages = !route->ends.local_ports;
    for (far_rdma_rail *rail = link->rails; rail && !candidate->rail; rail = rail->next)
        if (rail->domain->index == candidate->pair.local &&
            rail->remote_port == candidate->pair.remote && rail->for_messages == for_messages)
            candidate->rail = rail;
    if (!candidate->rail && create) /* without memory it stays untried */
        (void)far_rdma_rail_create(link, &candidate->pair, for_messages, &candidate->rail);
    return candidate->rail;
}

/* What an update has seen of a rail. */
struct sight {
    far_rdma_health health;
    uint64_t retry_at; /* FAR_FOREVER while it is up or being tried */
    uint64_t failed_at;
    uint64_t latency;
};

static struct sight look_at(far_rdma_rail *rail, bool may_connect, uint64_t now)
{
    if (!rail)
        return (struct sight){.health = FAR_RDMA_UNTRIED};
    far_lock(&rail->lock);
    bool idle = rail->state == FAR_RDMA_RAIL_CLOSED && rail->health != FAR_RDMA_UP;
    if (idle && may_connect && now >= rail->retry_at)
        far_rdma_rail_connect(rail);
    idle = rail->state == FAR_RDMA_RAIL_CLOSED && rail->health != FAR_RDMA_UP;
    struct sight seen = {rail->health, idle ? rail->retry_at : FAR_FOREVER, rail->failed_at,
                         rail->latency};
    far_rdma_rail_unlock(rail);
    return seen;
}

static void show_to_core(far_rdma_link *link, far_rdma_route *route, struct candidate *candidate,
                         bool up, uint64_t latency)
{
    if (up == candidate->up)
        return;
    char name[2 * sizeof link->remote_ports->name];
    (void)snprintf(name, sizeof name, "%s>%s", link->rdma->addresses[candidate->pair.local].name,
                   link->remote_ports[candidate->pair.remote].name);
    if (!candidate->core && far_rail_add(route->core, name, candidate->rail, &candidate->core))
        return;
    if (up)
        far_rail_set_latency(candidate->core, latency);
    far_rail_set_up(candidate->core, up);
    candidate->up = up;
    candidate->rail->shown += up ? 1 : -1U;
}

/* Returns whether the route's state has changed. */
static bool update_route(far_rdma_link *link, far_rdma_route *route, uint64_t now)
{
    bool busy = far_route_is_busy(route->core);
    bool may_connect = (atomic_exchange(&route->wanted, false) || busy) && link->has_client;
    unsigned tier = UINT32_MAX; /* the first that has a rail which has not failed */
    bool usable = false;
    uint64_t retry_at = FAR_FOREVER;
    uint64_t failed_at = 0;
    for (struct candidate *each = route->candidates; each < route->candidates + route->count;
         each++) {
        struct sight seen = {0};
        if (each->pair.tier <= tier) {
            seen = look_at(need_rail(link, route, each, may_connect), may_connect, now);
            tier = seen.health == FAR_RDMA_FAILED ? tier : each->pair.tier;
            retry_at = far_min(retry_at, seen.retry_at);
            failed_at = far_max(failed_at, seen.failed_at);
        }
        show_to_core(link, route, each, seen.health == FAR_RDMA_UP, seen.latency);
        usable |= each->up;
    }
    atomic_store(&route->retry_at, retry_at);
    atomic_store(&route->failed_at, failed_at);
    /* Once a further try is due, the transfers that still wait are asked whether they want it. */
    if (may_connect && retry_at != FAR_FOREVER)
        far_loop_defer(link->rdma->loop, &link->retry,
                       far_max(retry_at, now + FAR_MILLISECOND) - now);

    int state = usable ? USABLE : tier == UINT32_MAX ? FAILED : CONNECTING;
    if (atomic_exchange(&route->state, state) == state)
        return false;
    if (state == FAILED)
        far_route_reroute(route->core);
    return true;
}

void far_rdma_routes_update(far_task *task)
{
    far_rdma_link *link = FAR_CONTAINER(task, far_rdma_link, update);
    if (link->closing)
        return;
    bool news = atomic_exchange(&link->has_news, false);
    uint64_t now = far_now();
    for (far_rdma_route *route = link->routes; route; route = route->next)
        news |= update_route(link, route, now);
    /* The core gives these rails no more chunks, so those that they have can go back to it. */
    for (far_rdma_rail *rail = link->rails; rail; rail = rail->next) {
        far_lock(&rail->lock);
        rail->down = rail->health != FAR_RDMA_UP && !rail->shown;
        rail->rescan |= rail->down;
        far_rdma_rail_unlock(rail);
    }
    if (news)
        far_link_changed(link->core);
}

void far_rdma_routes_retry(far_task *task)
{
    far_rdma_link_announce(FAR_CONTAINER(task, far_rdma_link, retry));
}

void far_rdma_routes_fail(far_rdma_link *link, const far_error *error)
{
    for (far_rdma_route *route = link->routes; route; route = route->next)
        far_route_fail(route->core, far_error_raise(error));
}

void far_rdma_routes_free(far_rdma_link *link)
{
    for (far_rdma_route *route; (route = link->routes); free(route))
        link->routes = route->next;
    FAR_DLIST_EACH (node, &link->inquiries)
        free(FAR_CONTAINER(node, struct inquiry, node));
}

/* ---- Making routes ---- */

/* An answer's reason must outlast the link. */
static const char *reason_for(far_rdma *rdma, const struct ends *ends)
{
    static const char plain[] = "both agents have RDMA ports that reach each other";
    char text[96];
    if (ends->local_device >= 0 && ends->remote_device >= 0)
        (void)snprintf(text, sizeof text,
                       "the cards reach GPU %d here and the peer's GPU %d directly",
                       ends->local_device, ends->remote_device);
    else if (ends->local_device >= 0)
        (void)snprintf(text, sizeof text, "the card reaches GPU %d here directly",
                       ends->local_device);
    else if (ends->remote_device >= 0)
        (void)snprintf(text, sizeof text, "the peer's card reaches its GPU %d directly",
                       ends->remote_device);
    else
        return plain;
    const far_interned *kept = far_intern(&rdma->reasons, text, strlen(text) + 1);
    return kept ? (const char *)kept->bytes : plain;
}

static far_status add_route(far_rdma_link *link, const struct ends *ends, far_rdma_route **added)
{
    far_rdma *rdma = link->rdma;
    bool for_messages = !ends->local_ports;
    far_rdma_end local = {rdma->addresses, rdma->port_count,
                          for_messages ? UINT32_MAX : ends->local_ports};
    far_rdma_end remote = {link->remote_ports, link->remote_count,
                           for_messages ? UINT32_MAX : ends->remote_ports};
    far_rdma_pair pairs[FAR_RDMA_MOST_PAIRS];
    size_t count = far_rdma_pair_ports(&local, &remote, pairs);
    count = for_messages ? far_min(count, MOST_MESSAGE_PAIRS) : count;
    far_rdma_route *route = calloc(1, sizeof *route + count * sizeof *route->candidates);
    if (!route)
        return FAR_FAIL_MEMORY("a route");
    *route = (far_rdma_route){
        .next = link->routes, .ends = *ends, .reason = reason_for(rdma, ends), .count = count};
    far_route_shape shape = {.flags = FAR_ROUTE_SIGNALLED | (for_messages ? 0 : FAR_ROUTE_SAMPLED),
                             .chunk_bytes = FAR_RDMA_CHUNK_BYTES,
                             .chunk_blocks = FAR_RDMA_CHUNK_BLOCKS,
                             .least_chunk_bytes = 32 * FAR_KIB,
                             .small_bytes = 64 * FAR_KIB,
                             .small_blocks = 32,
                             .queue_depth = 32};
    for (unsigned i = 0; i < count; i++) {
        route->candidates[i].pair = pairs[i];
        if (for_messages) /* messages take one rail at a time */
            route->candidates[i].pair.tier = i;
        shape.max_pollers += route->candidates[i].pair.tier == route->candidates[0].pair.tier;
    }
    shape.max_pollers = (unsigned)far_min(shape.max_pollers, MOST_POLLERS);
    far_status status = far_route_create(link->core, &shape, &route->core);
    if (status == FAR_OK)
        link->routes = *added = route;
    else
        free(route);
    return status;
}

static far_rdma_route *find_route(far_rdma_link *link, const struct ends *ends)
{
    far_rdma_route *route = link->routes;
    while (route && memcmp(&route->ends, ends, sizeof *ends) != 0)
        route = route->next;
    return route;
}

/* Also has the route's rails that are not up tried, if it is time for that. */
static far_status need_route(far_rdma_link *link, const struct ends *ends, const far_query *query,
                             far_rdma_route **found)
{
    far_status status = FAR_OK;
    if (FAR_UNLIKELY(!(*found = find_route(link, ends)))) {
        far_lock(&link->lock);
        status = (*found = find_route(link, ends)) ? FAR_OK : add_route(link, ends, found);
        far_unlock(&link->lock);
    }
    FAR_TRY(status);
    far_rdma_route *route = *found;
    if ((route->state != USABLE || query->posted_at >= route->retry_at) &&
        !atomic_exchange(&route->wanted, true))
        far_loop_defer(link->rdma->loop, &link->update, 0);
    return FAR_OK;
}

/* ---- Inquiries ---- */

static far_status inquire(far_rdma_link *link, const far_writer *request, far_control_done *done,
                          struct inquiry inquiry)
{
    struct inquiry *kept = malloc(sizeof *kept);
    if (!kept)
        return FAR_FAIL_MEMORY("a request");
    *kept = inquiry;
    kept->link = link;
    far_lock(&link->lock);
    far_status status =
        far_control_send(link->control, request->buffer, request->used, 4, done, kept);
    if (status == FAR_OK)
        far_dlist_append(&link->inquiries, &kept->node);
    else
        free(kept);
    far_unlock(&link->lock);
    return status;
}

static struct inquiry take_inquiry(struct inquiry *kept)
{
    struct inquiry inquiry = *kept;
    far_lock(&inquiry.link->lock);
    far_dlist_remove(&kept->node);
    far_unlock(&inquiry.link->lock);
    free(kept);
    return inquiry;
}

/* What is known of a region that is gone must not count for its neighbours. Any port will do for
 * finding out that it is stale. */
static void on_located(void *argument, far_status status, far_reader *reply)
{
    struct inquiry inquiry = take_inquiry(argument);
    far_rdma_link *link = inquiry.link;
    uint32_t all = far_rdma_all_ports(link->remote_count);
    uint32_t ports = status == FAR_OK ? (uint32_t)far_read_number(reply, 4) & all : 0;
    if (status != FAR_ERR_CLOSED)
        far_rdma_nearness_store(link->nearness, ports ? inquiry.subject : inquiry.fallback,
                                ports ? ports : all);
    far_link_changed(link->core);
}

static far_status find_remote_ports(far_rdma_link *link, const far_region_view *region,
                                    uint32_t *ports)
{
    *ports = far_rdma_all_ports(link->remote_count);
    if (!link->nearness)
        return FAR_OK;
    struct inquiry inquiry = {.subject = far_rdma_nearness_id(region), .fallback = ~region->key};
    if ((*ports = far_rdma_nearness_find(link->nearness, inquiry.subject)) ||
        (*ports = far_rdma_nearness_find(link->nearness, inquiry.fallback)))
        return FAR_OK;
    uint8_t bytes[FAR_RDMA_HEADER_BYTES + 8] = {FAR_RDMA_LOCATE};
    far_writer request = {bytes, sizeof bytes, FAR_RDMA_HEADER_BYTES, false};
    far_write_number(&request, region->key, 8);
    far_status status = inquire(link, &request, on_located, inquiry);
    if (status == FAR_ERR_CLOSED)
        far_link_changed(link->core); /* the next check opens another client */
    return status == FAR_OK || status == FAR_ERR_CLOSED ? FAR_PENDING : status;
}

static void on_verified(void *argument, far_status status, far_reader *reply)
{
    (void)reply;
    struct inquiry inquiry = take_inquiry(argument);
    if (status == FAR_OK && inquiry.subject > inquiry.link->verified_epoch)
        inquiry.link->verified_epoch = inquiry.subject;
}

/* ---- Answering the core ---- */

/* A message never waits for a rail: the control channel carries it meanwhile. */
static far_status route_message(far_rdma_link *link, const far_query *query, far_answer *answer)
{
    if (!link->rdma->provider->carries_messages || query->posted ||
        far_max(query->bytes, query->reply_bytes) > FAR_RDMA_MESSAGE_BYTES)
        return FAR_ERR_NO_PATH;
    /* Newer metadata may follow a revocation, after which the card would drop a message silently.
     */
    uint64_t epoch = far_link_metadata_epoch(link->core);
    if (epoch > link->verified_epoch) {
        /* If this fails, the next message asks again. */
        (void)inquire(link, &(far_writer){0}, on_verified, (struct inquiry){.subject = epoch});
        return FAR_ERR_NO_PATH;
    }
    far_rdma_route *route;
    FAR_TRY(need_route(link, &(struct ends){0, 0, -1, -1}, query, &route));
    if (route->state != USABLE)
        return FAR_ERR_NO_PATH;
    answer->route = route->core;
    answer->reason = route->reason;
    return FAR_OK;
}

/* A transfer that has no other path waits for a further try, and goes on waiting if the link has
 * worked before. */
static far_status explain_failure(far_rdma_link *link, far_rdma_route *route,
                                  const far_query *query, far_answer *answer)
{
    far_lock(&link->lock);
    (void)far_fail(FAR_ERR_NO_PATH, "%s", link->cause);
    far_unlock(&link->lock);
    if (query->last_resort && (link->has_worked || query->posted_at > route->failed_at)) {
        far_link_set_diagnosis(link->core, far_last_error());
        return FAR_PENDING;
    }
    answer->fallback = true;
    answer->reason = "no packet passes between the two agents' RDMA ports";
    return FAR_ERR_NO_PATH;
}

static far_status route_data(far_rdma_link *link, const far_query *query, far_answer *answer)
{
    static const char *const stagings[] = {
        [FAR_RDMA_STAGE_HERE] = "the card cannot reach this agent's GPU memory, which is staged",
        [FAR_RDMA_STAGE_THERE] = "the peer's card cannot reach its GPU memory, which is staged",
        [FAR_RDMA_STAGE_HERE | FAR_RDMA_STAGE_THERE] =
            "neither card can reach its GPU memory, which is staged at both ends"};
    if (query->hint & FAR_RDMA_UNPINNABLE) {
        answer->fallback = true;
        answer->reason = "an RDMA card cannot pin the memory";
        return FAR_ERR_NO_PATH;
    }
    const far_region_view *local = far_region_view_of(query->local.regions[0]);
    const far_region_view *remote = far_region_view_of(query->remote.regions[0]);
    struct ends ends = {far_rdma_ports_near(link->rdma, local), 0, local->device, remote->device};
    FAR_TRY(find_remote_ports(link, remote, &ends.remote_ports));
    far_rdma_route *route;
    FAR_TRY(need_route(link, &ends, query, &route));
    int state = route->state;
    if (state != USABLE)
        return state == FAILED ? explain_failure(link, route, query, answer) : FAR_PENDING;
    answer->route = route->core;
    answer->fallback = query->hint;
    answer->reason = query->hint ? stagings[query->hint] : route->reason;
    answer->generation = query->hint;
    return FAR_OK;
}

far_status far_rdma_link_route(void *context, const far_query *query, far_answer *answer)
{
    far_rdma_link *link = context;
    if (!link->control) {
        answer->reason = link->no_path_reason;
        return FAR_ERR_NO_PATH;
    }
    FAR_TRY(far_control_check(link->control, query, answer));
    if (query->connects_only)
        return FAR_OK;
    return query->kind == FAR_CHUNK_NOTIFY ? route_message(link, query, answer)
                                           : route_data(link, query, answer);
}
