/* A link as the core sees it: routes, submission and polling. */
#include "backends/rdma/link.h"

#include <farcopy/backend/crypto.h>
#include <farcopy/backend/error.h>

#include <stdio.h>
#include <stdlib.h>

/* An owner that did not answer is not dialed again for this long, if another path may serve. */
#define SILENCE_BACKOFF (10 * FAR_SECOND)

static const far_route_shape data_shape = {
    .flags = FAR_ROUTE_SAMPLED | FAR_ROUTE_SIGNALLED,
    .chunk_bytes = FAR_RDMA_CHUNK_BYTES,
    .chunk_blocks = FAR_RDMA_CHUNK_BLOCKS,
    .least_chunk_bytes = 32 * FAR_KIB,
    .small_bytes = 64 * FAR_KIB,
    .small_blocks = 32,
    .queue_depth = 16,
    .max_pollers = 1,
};

/* ---- After every change ---- */

void far_rdma_schedule_tick(far_rdma_link *link, uint64_t time)
{
    if (time >= link->tick_at)
        return;
    uint64_t now = far_now();
    link->tick_at = time;
    far_loop_defer(link->rdma->loop, &link->tick, time > now ? time - now : 0);
}

static void take_all(far_dlist *from, far_dlist *to)
{
    for (far_dlist *node; (node = far_dlist_pop(from));)
        far_dlist_append(to, node);
}

/* Repeats until nothing changes: an operation that ends may free a slot for an earlier one, and
 * arming a rail may reap completions. */
static void advance_ops(far_rdma_link *link)
{
    for (far_rdma_op *each = far_inbox_take(&link->inbox); each; each = each->next_in_inbox)
        far_dlist_append(&link->waiting, &each->node);
    for (bool again = true; again;) {
        const far_dlist *last_finished = link->finished.previous;
        link->needs_staging = false;
        FAR_DLIST_EACH (node, &link->waiting)
            far_rdma_op_advance(link, far_rdma_op_at(node));
        again = link->finished.previous != last_finished;
        for (size_t i = 0; !link->pollers && i < link->rail_count; i++)
            again |= far_rdma_rail_arm(&link->rails[i]);
    }
    if (link->needs_staging)
        far_rdma_schedule_tick(link, far_now() + 200 * FAR_MICROSECOND);
    if (link->control.out.start != link->control.out.end)
        far_rdma_control_flush(&link->control);
}

/* An operation that is still to be staged keeps the link alive. */
void far_rdma_unlock(far_rdma_link *link)
{
    far_dlist to_stage;
    far_dlist_init(&to_stage);
    for (;;) {
        far_dlist finished;
        far_dlist_init(&finished);
        do {
            advance_ops(link);
            take_all(&link->finished, &finished);
            take_all(&link->to_stage, &to_stage);
        } while (!far_unlock_unless_pending(&link->lock));
        for (far_dlist *node; (node = far_dlist_pop(&finished));)
            far_rdma_op_hand_back(far_rdma_op_at(node));

        far_rdma_op *op = NULL;
        far_status status = FAR_PENDING;
        for (far_dlist *node; status == FAR_PENDING && (node = far_dlist_pop(&to_stage));)
            status = far_rdma_op_fill_stage(op = far_rdma_op_at(node));
        if (status == FAR_PENDING)
            return;
        far_lock(&link->lock);
        far_rdma_op_staged(link, op, status);
    }
}

/* Unlocks for a thread that has changed no operation. */
static void unlock_unchanged(far_rdma_link *link)
{
    if (!far_unlock_unless_pending(&link->lock))
        far_rdma_unlock(link);
}

static void on_tick(far_task *task)
{
    far_rdma_link *link = FAR_CONTAINER(task, far_rdma_link, tick);
    uint64_t now = far_now();
    far_lock(&link->lock);
    link->tick_at = FAR_RDMA_NEVER;
    far_rdma_connection_tick(link, now);
    far_rdma_slots_tick(link, now);
    for (size_t i = 0; link->state == FAR_RDMA_LINK_OPEN && i < link->rail_count; i++)
        far_rdma_rail_tick(&link->rails[i], now);
    far_rdma_unlock(link);
}

/* ---- Routes ---- */

bool far_rdma_is_busy(far_rdma_link *link)
{
    bool busy = link->blocked_until || far_route_is_busy(link->notifications);
    for (size_t i = 0; !busy && i < link->route_count; i++)
        busy = far_route_is_busy(link->routes[i].route);
    return busy;
}

static void set_rail(far_rdma_link *link, far_rdma_route *route, far_rdma_rail *rail, bool up)
{
    far_rail **known = &route->rails[rail->index];
    char name[2 * sizeof rail->port->address.name];
    (void)snprintf(name, sizeof name, "%s>%s", rail->port->address.name,
                   link->remote_ports[rail->remote_port].name);
    if (!*known && far_rail_add(route->route, name, rail, known) != FAR_OK)
        return;
    far_rail_set_latency(*known, rail->latency);
    far_rail_set_up(*known, up);
    route->up ^= UINT32_C(1) << rail->index;
}

/* Ports that are far from the memory are used only while no near port works. */
void far_rdma_routes_update(far_rdma_link *link)
{
    uint32_t up = 0;
    uint32_t failed = 0;
    for (size_t i = 0; i < link->rail_count; i++) {
        up |= (uint32_t)link->rails[i].up << i;
        failed |= (uint32_t)link->rails[i].failed << i;
    }
    for (far_rdma_route *route = link->routes; route < link->routes + link->route_count; route++) {
        uint32_t near = 0;
        for (size_t i = 0; i < link->rail_count; i++)
            near |= (route->ports >> (link->rails[i].port - link->rdma->ports) & 1) << i;
        uint32_t wanted = near & ~failed ? up & near : up;
        for (size_t i = 0; i < link->rail_count; i++)
            if ((wanted ^ route->up) >> i & 1)
                set_rail(link, route, &link->rails[i], wanted >> i & 1);
    }
    atomic_store(&link->usable, up != 0);
    atomic_store(&link->degraded, failed != 0);
    far_link_changed(link->core);
}

void far_rdma_routes_fail(far_rdma_link *link, far_status status)
{
    for (size_t i = 0; i < link->route_count; i++)
        far_route_fail(link->routes[i].route, status);
}

/* Returns the mask of the ports nearest to the first region, or 0 if that is not known. */
static uint32_t nearest_ports(const far_rdma *rdma, const far_side *local)
{
    if (!rdma->locations_differ || !local->count || far_region_enter(local->regions[0]) != FAR_OK)
        return 0;
    far_rdma_region *known = far_rdma_region_of(rdma, local->regions[0]);
    if (known && !known->nearest) {
        far_rdma_location memory;
        far_rdma_location_of_memory(far_region_view_of(local->regions[0]), &memory);
        known->nearest = far_rdma_nearest(rdma->locations, rdma->port_count, &memory);
    }
    uint32_t nearest = known ? known->nearest : 0;
    far_region_leave(local->regions[0]);
    return nearest;
}

static far_route *find_route(const far_rdma_link *link, uint32_t ports)
{
    size_t count = link->route_count;
    for (size_t i = 0; i < count; i++)
        if (link->routes[i].ports == ports)
            return link->routes[i].route;
    return count == FAR_RDMA_ROUTES ? link->routes[0].route : NULL;
}

static far_status need_route(far_rdma_link *link, uint32_t ports, far_route **route)
{
    if ((*route = find_route(link, ports)))
        return FAR_OK;
    FAR_TRY(far_route_create(link->core, &data_shape, route));
    link->routes[link->route_count] = (far_rdma_route){.ports = ports, .route = *route};
    link->route_count++;
    far_rdma_routes_update(link);
    return FAR_OK;
}

static far_status need_connection(far_rdma_link *link, const far_query *query, far_answer *answer)
{
    if (link->state != FAR_RDMA_LINK_IDLE)
        return link->state == FAR_RDMA_LINK_OPEN ? FAR_OK : FAR_PENDING;
    uint64_t backoff = link->silent && !query->named ? SILENCE_BACKOFF : 0;
    bool final = link->revoked && far_link_metadata_epoch(link->core) <= link->metadata_epoch;
    if (final || (link->failure != FAR_OK && !link->revoked &&
                  query->posted_at <= link->failed_at + backoff)) {
        answer->final = final;
        answer->fallback = true;
        answer->reason = "rdma has no control connection to the peer";
        return far_fail(link->failure, "%s", link->cause);
    }
    link->failure = FAR_OK;
    link->silent = false;
    link->state = FAR_RDMA_LINK_DIALING;
    link->dial_at = 0;
    far_rdma_schedule_tick(link, 0);
    return FAR_PENDING;
}

/* Once every rail has failed, only a caller that named its paths waits for a further try. */
static far_status need_rail(far_rdma_link *link, const far_query *query, far_answer *answer)
{
    bool may_connect = false;
    for (size_t i = 0; i < link->rail_count; i++) {
        far_rdma_rail *rail = &link->rails[i];
        bool retry_now = query->named && !link->usable && query->posted_at > rail->failed_at;
        if (retry_now)
            rail->retry_at = 0;
        if (rail->state == FAR_RDMA_RAIL_CLOSED)
            far_rdma_schedule_tick(link, rail->retry_at);
        may_connect |= !rail->failed || retry_now;
    }
    if (link->usable)
        return FAR_OK;
    if (may_connect)
        return FAR_PENDING;
    answer->fallback = true;
    answer->reason = "no packet passes between the two agents' RDMA ports";
    return FAR_ERR_NO_PATH;
}

far_status far_rdma_link_route(void *context, const far_query *query, far_answer *answer)
{
    far_rdma_link *link = context;
    bool notifies = query->kind == FAR_CHUNK_NOTIFY;
    if (!notifies && query->remote.kind == FAR_KIND_FILE)
        return FAR_ERR_NO_PATH;
    if (link->no_path_reason) {
        answer->reason = link->no_path_reason;
        return FAR_ERR_NO_PATH;
    }
    uint32_t ports = notifies ? 0 : nearest_ports(link->rdma, &query->local);
    ports = ports ? ports : UINT32_MAX >> (FAR_RDMA_PORTS - link->rdma->port_count);
    far_route *route = notifies ? link->notifications : find_route(link, ports);
    if (FAR_UNLIKELY(!route || !link->usable || link->degraded)) {
        far_lock(&link->lock);
        far_status status = need_connection(link, query, answer);
        if (status == FAR_OK && !notifies)
            status = need_rail(link, query, answer);
        if (status == FAR_OK && !notifies)
            status = need_route(link, ports, &route);
        far_error outcome;
        far_error_keep(&outcome, status);
        unlock_unchanged(link);
        FAR_TRY(far_error_raise(&outcome));
    }
    answer->route = route;
    answer->reason = "both agents have RDMA ports that reach each other";
    return FAR_OK;
}

/* ---- Chunks ---- */

void far_rdma_link_submit(void *context, far_chunk *chunk)
{
    far_rdma_link *link = context;
    far_rdma_op *op;
    far_status status = far_rdma_op_create(chunk, &op);
    if (!op) {
        far_chunk_done(chunk, status);
        return;
    }
    if (status == FAR_OK) {
        (void)far_inbox_put(&link->inbox, op);
        if (!far_lock_or_mark_pending(&link->lock))
            return;
    } else {
        far_lock(&link->lock);
        far_rdma_op_finish(link, op, status);
    }
    far_rdma_unlock(link);
}

static bool is_abandoned(far_dlist *node)
{
    const far_chunk *chunk = far_rdma_op_at(node)->chunk;
    return far_chunk_order(chunk) >=
           (chunk->flags & FAR_CHUNK_HARMLESS ? FAR_ORDER_STOP : FAR_ORDER_ABANDON);
}

/* Posted operations are left to drain, which disturbs no other transfer. Only a rail that does not
 * drain in time is reset, and the other chunks on that rail are then retried. */
void far_rdma_link_cancel_pending(void *context)
{
    far_rdma_link *link = context;
    far_lock(&link->lock);
    for (far_rdma_rail *rail = link->rails; rail < link->rails + link->rail_count; rail++) {
        bool stuck = false;
        far_rdma_rail_reap(rail);
        for (size_t queue = 0; queue < FAR_RDMA_QPS_PER_RAIL; queue++)
            FAR_DLIST_EACH (node, &rail->queues[queue].posted)
                stuck |= is_abandoned(node);
        if (stuck)
            far_rdma_rail_reset(rail);
    }
    FAR_DLIST_EACH (node, &link->awaiting_answer)
        if (is_abandoned(node))
            far_rdma_op_abandon(link, far_rdma_op_at(node));
    far_rdma_unlock(link);
}

far_poll far_rdma_link_poll(void *context)
{
    far_rdma_link *link = context;
    bool worked = false;
    far_lock(&link->lock);
    for (size_t i = 0; i < link->rail_count; i++)
        worked |= far_rdma_rail_reap(&link->rails[i]);
    if (worked)
        far_rdma_unlock(link);
    else
        unlock_unchanged(link);
    return worked ? FAR_POLL_WORKED : FAR_POLL_SOON;
}

void far_rdma_link_set_polling(void *context, bool polling)
{
    far_rdma_link *link = context;
    far_lock(&link->lock);
    link->pollers += polling ? 1 : -1U;
    far_rdma_unlock(link);
}

/* ---- Opening and closing ---- */

static far_status read_address(far_rdma_link *link, far_reader reader)
{
    far_rdma *rdma = link->rdma;
    size_t length = far_read_number(&reader, 2);
    const uint8_t *listener_blob = far_read_bytes(&reader, length);
    size_t count = far_read_number(&reader, 2);
    for (size_t i = 0; i < count && i < FAR_RDMA_PORTS; i++)
        far_rdma_address_read(&reader, &link->remote_ports[i]);
    if (reader.failed || count > FAR_RDMA_PORTS)
        return FAR_FAIL(FAR_ERR_METADATA, "the peer's RDMA address is damaged");
    FAR_TRY(far_net_listener_pair(&rdma->listener, listener_blob, length, &link->pairings));

    far_rdma_address ours[FAR_RDMA_PORTS];
    far_rdma_port_pair pairs[FAR_RDMA_PORTS];
    for (size_t i = 0; i < rdma->port_count; i++)
        ours[i] = rdma->ports[i].address;
    count = far_rdma_pair_ports(ours, rdma->port_count, link->remote_ports, count, pairs);
    if (!count || !link->pairings.count) {
        link->no_path_reason = count ? "no network interface reaches the peer, to set up rdma"
                                     : "the peer's RDMA ports are on another kind of fabric";
        return FAR_OK;
    }
    if (!(link->rails = calloc(count, sizeof *link->rails)))
        return FAR_FAIL_MEMORY("the rails");
    for (unsigned i = 0; i < count; i++) {
        far_rdma_rail *rail = &link->rails[link->rail_count++];
        *rail = (far_rdma_rail){.link = link,
                                .index = i,
                                .port = &rdma->ports[pairs[i].local],
                                .remote_port = pairs[i].remote};
        for (size_t queue = 0; queue < FAR_RDMA_QPS_PER_RAIL; queue++)
            far_dlist_init(&rail->queues[queue].posted);
    }
    far_route_shape shape = data_shape;
    shape.flags = FAR_ROUTE_SIGNALLED;
    FAR_TRY(far_random(&link->id, sizeof link->id));
    FAR_TRY(far_route_create(link->core, &shape, &link->notifications));
    return far_rail_add(link->notifications, "control", NULL, NULL);
}

far_status far_rdma_link_open(void *state, far_link *core, void **context)
{
    far_rdma_link *link = calloc(1, sizeof *link);
    if (!link)
        return FAR_FAIL_MEMORY("a link");
    link->rdma = state;
    link->core = core;
    link->metadata_epoch = far_link_metadata_epoch(core);
    link->tick.run = on_tick;
    link->tick_at = FAR_RDMA_NEVER;
    far_mutex_init(&link->lock);
    link->inbox = FAR_INBOX_OF(far_rdma_op, next_in_inbox);
    far_dlist_init(&link->waiting);
    far_dlist_init(&link->awaiting_answer);
    far_dlist_init(&link->to_stage);
    far_dlist_init(&link->finished);

    far_reader reader = {0};
    reader.at = far_link_latest_address(core, &reader.left);
    link->no_path_reason = reader.at ? NULL : "the peer has no RDMA port";
    far_status status = reader.at ? read_address(link, reader) : FAR_OK;
    if (status != FAR_OK) {
        free(link->pairings.list);
        free(link->rails);
        free(link);
        return status;
    }
    *context = link;
    return FAR_OK;
}

static void close_on_loop(void *context)
{
    far_rdma_link *link = context;
    far_lock(&link->lock);
    if (link->control.loop && link->blocked_until) /* unsent requests must never leave */
        far_socket_abort(link->control.channel.descriptor);
    far_rdma_connection_close(link);
    far_loop_cancel(link->rdma->loop, &link->tick);
    far_unlock(&link->lock);
}

void far_rdma_link_close(void *context)
{
    far_rdma_link *link = context;
    far_loop_call(link->rdma->loop, close_on_loop, link);
    free(link->pairings.list);
    free(link->rails);
    free(link);
}
