#include "core/route.h"

#include "core/agent.h"
#include "core/fence.h"
#include "core/link.h"
#include "core/rail.h"
#include "core/transfer.h"

#include <stdlib.h>
#include <string.h>

enum {
    MOST_URGENT_CHUNKS = 64,
    LEAST_CHUNKS = 16,  /* into which a transfer is spread, where its chunks may shrink */
    PASSING_RATIO = 16, /* a transfer passes those that are at least this many times its size */
};

static far_status create(far_link *link, const far_route_shape *shape, far_route **route)
{
    unsigned paths = link->peer->agent->backends.slots[link->backend_index].path_count;
    if (shape->path >= paths || !shape->chunk_bytes ||
        shape->chunk_bytes >
            UINT32_MAX / (shape->flags & FAR_ROUTE_STAGES ? FAR_ROUTE_GPU_FACTOR : 1) ||
        shape->small_bytes > UINT32_MAX || !shape->chunk_blocks || !shape->queue_depth ||
        !shape->max_pollers)
        return FAR_FAIL(FAR_ERR_INVALID, "the backend %s made a route of an impossible shape",
                        link->backend->name);
    far_route *made = calloc(1, sizeof *made);
    if (!made)
        return FAR_FAIL_MEMORY("a route");
    made->link = link;
    made->shape = *shape;
    made->path = link->backend->paths[shape->path];
    made->sampling =
        shape->flags & FAR_ROUTE_SAMPLED && link->peer->agent->options.rail_sampling != FAR_OFF;
    made->task.run = far_route_run;
    made->inbox = FAR_INBOX_OF(far_transfer, next_in_inbox);
    far_dlist_init(&made->unconfirmed);
    far_dlist_init(&made->rails);
    far_dlist_init(&made->small);
    for (size_t i = 0; i < FAR_BULK_QUEUES; i++)
        far_dlist_init(&made->bulk[i]);
    far_lock(&link->lock);
    far_dlist_append(&link->routes, &made->node);
    far_unlock(&link->lock);
    *route = made;
    return FAR_OK;
}

far_status far_route_create_sized(far_link *link, const far_route_shape *shape, size_t size,
                                  far_route **route)
{
    far_route_shape known = {0};
    for (size_t i = sizeof known; i < size; i++)
        if (((const char *)shape)[i])
            return FAR_FAIL(FAR_ERR_VERSION,
                            "the backend %s sets a field of a route that farcopy %s lacks",
                            link->backend->name, far_version());
    return create(link, memcpy(&known, shape, far_min(size, sizeof known)), route);
}

void far_route_free(far_route *route)
{
    FAR_DLIST_EACH (node, &route->rails)
        free(FAR_CONTAINER(node, far_rail, node));
    while (route->spares) {
        far_work_item *item = route->spares;
        route->spares = item->next;
        free(item);
    }
    free(route->failure_message);
    free(route);
}

void far_route_cancel_pending(far_route *route)
{
    route->link->backend->cancel_pending(route->link->context);
    far_fences_abandon(route->link);
}

/* ---- The queues ---- */

static bool is_queued(const far_route *route)
{
    bool any = !far_dlist_empty(&route->small);
    for (size_t i = 0; i < FAR_BULK_QUEUES; i++)
        any |= !far_dlist_empty(&route->bulk[i]);
    return any;
}

static bool is_wanted(const far_transfer *transfer)
{
    return !far_transfer_stopping(transfer) && !atomic_load(&transfer->run.rerouting);
}

static far_transfer *transfer_at(const far_dlist *node)
{
    return FAR_CONTAINER(node, far_transfer, route_node);
}

/* A piece of posted notifications must reach its connection before the post returns, since the
 * process may end next. So it waits behind no other transfer, and is left to no other thread. */
static bool is_piece(const far_transfer *transfer)
{
    return transfer->outbox && !transfer->calls;
}

/* A transfer that comes back for a retry has waited once already, and goes to the front. */
static void add_to_queue(far_route *route, far_transfer *transfer)
{
    far_dlist *queue = &route->small;
    if (!transfer->run.slicer.small) {
        queue = &route->bulk[transfer->operation == FAR_WRITE ? 2 : 0];
        queue += !far_dlist_empty(queue) &&
                 transfer->bytes <=
                     far_max(transfer_at(queue->next)->bytes, transfer_at(queue->previous)->bytes) /
                         PASSING_RATIO;
        atomic_store(&transfer->run.awaiting_turn, !transfer->run.retries);
    }
    bool ahead = is_piece(transfer) || (transfer->run.retries && !transfer->run.slicer.small);
    far_dlist_append(ahead ? queue->next : queue, &transfer->route_node);
}

static void enqueue(far_route *route, far_transfer *transfer)
{
    if (!far_dlist_empty(&transfer->route_node))
        return;
    far_refs_hold(&transfer->holds);
    add_to_queue(route, transfer);
}

static void empty_inbox(far_route *route)
{
    for (far_transfer *each = far_inbox_take(&route->inbox); each; each = each->next_in_inbox)
        add_to_queue(route, each);
}

/* The eager route whose chunks this thread is issuing. A chunk that comes back within submit must
 * not start that again, or the stack would grow with the transfer. */
static _Thread_local const far_route *issuing;

/* Unlocks, sets `ready` and returns its value, which is true in any case if another thread has left
 * work in the inbox meanwhile. */
static bool unlock(far_route *route, bool ready)
{
    for (;; ready = true) {
        if (ready != atomic_load_explicit(&route->ready, memory_order_relaxed))
            atomic_store(&route->ready, ready);
        if (far_unlock_unless_pending(&route->lock))
            return ready;
        empty_inbox(route);
    }
}

/* Unlocks likewise, and wakes a copy thread if the route is ready and no thread is serving it. */
static bool unlock_and_wake(far_route *route, bool ready)
{
    ready = unlock(route, ready);
    if (ready && issuing != route && atomic_load(&route->pollers) == 0)
        far_route_wake_poller(route);
    return ready;
}

void far_route_unlock(far_route *route)
{
    if (far_unlock_unless_pending(&route->lock))
        return;
    empty_inbox(route);
    (void)unlock_and_wake(route, true);
}

static bool issue_and_unlock(far_route *route);

void far_route_unlock_and_resume(far_route *route)
{
    bool queued = is_queued(route);
    if (!queued || !(route->shape.flags & FAR_ROUTE_EAGER) || issuing) {
        (void)unlock_and_wake(route, queued);
        return;
    }
    issuing = route;
    while (issue_and_unlock(route) && atomic_load_explicit(&route->ready, memory_order_relaxed) &&
           (far_try_lock_briefly(&route->lock) || far_lock_or_mark_pending(&route->lock)))
        continue;
    issuing = NULL;
}

void far_route_fail(far_route *route, far_status status)
{
    far_lock(&route->lock);
    free(route->failure_message);
    route->failure_message = strdup(far_last_error());
    route->failure = status;
    far_route_unlock_and_resume(route);
}

void far_route_reroute(far_route *route)
{
    far_lock(&route->lock);
    route->failure = FAR_PENDING;
    far_route_unlock_and_resume(route);
}

bool far_route_is_busy(far_route *route)
{
    far_lock(&route->lock);
    bool busy = is_queued(route) || atomic_load(&route->in_flight);
    far_route_unlock(route);
    return busy;
}

void far_route_withdraw(far_route *route, far_transfer *transfer)
{
    far_lock(&route->lock);
    empty_inbox(route);
    /* The transfer may have moved on to another route, whose lock then guards these fields. */
    bool here = atomic_load(&transfer->run.route) == route;
    bool queued = here && far_dlist_remove(&transfer->route_node);
    far_work_item *retries = here ? transfer->run.retries : NULL;
    if (here)
        transfer->run.retries = NULL;
    far_route_unlock(route);

    while (retries) {
        far_work_item *item = retries;
        retries = item->next;
        far_chunk_done(&item->chunk, FAR_ERR_CANCELLED);
    }
    if (queued)
        far_transfer_drop(transfer);
}

/* ---- Chunks going out ---- */

/* The caller has its own hold on the transfer, beside the chunk's hold. */
static void submit(far_route *route, far_transfer *transfer, far_work_item *item, far_rail *rail)
{
    item->chunk.rail = rail;
    item->chunk.rail_context = rail->context;
    route->link->backend->submit(route->link->context, &item->chunk);
    /* A call of `cancel_pending` may have come before the backend had the chunk. */
    if (far_transfer_stopping(transfer))
        far_route_cancel_pending(route);
}

/* Moves `*turn` on to the bulk queue that it picks from. */
static far_transfer *next_queued(far_route *route, unsigned *turn)
{
    if (!far_dlist_empty(&route->small) &&
        (route->urgent_chunks < MOST_URGENT_CHUNKS || is_piece(transfer_at(route->small.next))))
        return transfer_at(route->small.next);
    for (size_t i = 0; i < FAR_BULK_QUEUES; i++) {
        *turn = (*turn + 1) % FAR_BULK_QUEUES;
        if (!far_dlist_empty(&route->bulk[*turn]))
            return transfer_at(route->bulk[*turn].next);
    }
    return NULL;
}

/* Takes the transfer's next retry, or else cuts a new chunk. Returns null if there is no memory. */
static far_work_item *next_item(far_route *route, far_transfer *transfer, uint64_t max_bytes)
{
    far_work_item *item = transfer->run.retries;
    if (item) {
        transfer->run.retries = item->next;
        return item;
    }
    item = route->spares;
    if (item)
        route->spares = item->next;
    else if (!(item = malloc(sizeof *item)))
        return NULL;
    far_refs_hold(&transfer->holds);
    far_slice(transfer, route, max_bytes,
              transfer->run.slicer.small ? FAR_MAX_BLOCKS : route->shape.chunk_blocks, item);
    return item;
}

static far_rail *pick_rail(far_route *route, const far_transfer *transfer, uint64_t *max_bytes)
{
    const far_run_state *run = &transfer->run;
    far_demand demand = {
        .urgent = run->slicer.small,
        .remaining = transfer->bytes - run->slicer.bytes,
        .bytes = run->retries ? run->retries->chunk.bytes : run->slicer.chunk_bytes,
        .retry = run->retries,
        .ordered = transfer->outbox,
    };
    if (run->phase == FAR_PHASE_NOTIFY)
        demand.bytes = transfer->notification_length;
    far_rail *rail = far_schedule(route, &demand);
    *max_bytes = demand.urgent ? run->slicer.chunk_bytes : demand.bytes;
    return rail;
}

static void count_issued(far_route *route, far_work_item *item, far_rail *rail)
{
    if (is_piece(item->transfer)) {
        item->transfer->run.overtakes |= rail != route->piece_rail;
        route->piece_rail = rail;
    }
    item->counted = true;
    route->urgent_chunks += (item->chunk.flags & FAR_CHUNK_URGENT) != 0;
    atomic_store_explicit(&route->in_flight, route->in_flight + 1, memory_order_relaxed);
    far_rail_begin(rail, item);
}

/* Called with the lock, which it releases. */
static void fail_and_unlock(far_route *route, far_transfer *transfer)
{
    far_status status = far_fail(route->failure, "%s",
                                 route->failure_message ? route->failure_message : "no rail is up");
    far_refs_hold(&transfer->holds);
    (void)unlock_and_wake(route, true);
    if (status == FAR_PENDING)
        atomic_store(&transfer->run.rerouting, true);
    else
        far_transfer_stop(transfer, status);
    far_route_withdraw(route, transfer);
    far_transfer_drop(transfer);
}

/* Called with the lock, which it releases. */
static bool issue_and_unlock(far_route *route)
{
    uint64_t max_bytes = 0;
    unsigned turn = route->turn;
    far_transfer *transfer = next_queued(route, &turn);
    far_rail *rail = transfer ? pick_rail(route, transfer, &max_bytes) : NULL;
    if (FAR_UNLIKELY(transfer && !rail && route->failure != FAR_OK)) {
        fail_and_unlock(route, transfer);
        return true;
    }
    if (!rail) {
        if (transfer && route->link->on_no_rail)
            route->link->on_no_rail(route->link->no_rail_argument);
        return unlock_and_wake(route, false);
    }
    far_work_item *item = next_item(route, transfer, max_bytes);
    if (item)
        count_issued(route, item, rail);
    route->turn = turn;
    atomic_store_explicit(&transfer->run.awaiting_turn, false, memory_order_relaxed);
    /* This thread needs a hold. It takes over the queue's hold if the transfer has nothing more to
     * issue. */
    if (transfer->run.retries || !transfer->run.slicer.finished)
        far_refs_hold(&transfer->holds);
    else
        far_dlist_remove(&transfer->route_node);

    if (unlock(route, is_queued(route)) && issuing != route)
        far_route_wake_poller(route);
    if (item)
        submit(route, transfer, item, rail);
    else
        far_transfer_stop(transfer, FAR_FAIL_MEMORY("a chunk"));
    far_transfer_drop(transfer);
    return true;
}

bool far_route_issue(far_route *route)
{
    if (!atomic_load_explicit(&route->ready, memory_order_relaxed))
        return false;
    far_lock(&route->lock);
    return issue_and_unlock(route);
}

static void prepare_slicer(const far_route_shape *shape, far_transfer *transfer)
{
    far_slicer *slicer = &transfer->run.slicer;
    slicer->finished = false;
    slicer->small =
        transfer->run.phase != FAR_PHASE_DATA ||
        (transfer->bytes <= shape->small_bytes && transfer->blocks <= shape->small_blocks) ||
        shape->flags & FAR_ROUTE_WHOLE;
    slicer->chunk_bytes = slicer->small ? transfer->bytes : shape->chunk_bytes;
    if (!slicer->small && shape->flags & FAR_ROUTE_STAGES &&
        (transfer->local->kind == FAR_KIND_GPU || transfer->remote->kind == FAR_KIND_GPU))
        slicer->chunk_bytes = far_min(far_max(transfer->bytes / LEAST_CHUNKS, shape->chunk_bytes),
                                      FAR_ROUTE_GPU_FACTOR * shape->chunk_bytes);
    /* Where rails are sampled, the scheduler sizes each chunk. */
    if (!slicer->small && shape->least_chunk_bytes && !(shape->flags & FAR_ROUTE_SAMPLED)) {
        uint64_t share = transfer->bytes / far_max(LEAST_CHUNKS, 4 * (uint64_t)shape->max_pollers);
        slicer->chunk_bytes = far_min(shape->chunk_bytes, far_max(share, shape->least_chunk_bytes));
    }
}

/* Queues the transfer and returns with the lock. If another thread holds the lock, the transfer
 * goes through the inbox instead, and this returns false. */
static bool lock_and_enqueue(far_route *route, far_transfer *transfer)
{
    if (far_try_lock_briefly(&route->lock)) {
        empty_inbox(route); /* this thread may have left an earlier one there */
        if (is_wanted(transfer))
            enqueue(route, transfer);
        return true;
    }
    far_refs_hold(&transfer->holds);
    (void)far_inbox_put(&route->inbox, transfer);
    if (far_lock_or_mark_pending(&route->lock)) {
        empty_inbox(route);
        far_route_unlock_and_resume(route);
    }
    /* A thread that stops the transfer stores the order and then empties the inbox, so either that
     * thread sees the transfer or this one sees the order. */
    if (!is_wanted(transfer))
        far_route_withdraw(route, transfer);
    return false;
}

void far_route_start(far_route *route, far_transfer *transfer)
{
    prepare_slicer(&route->shape, transfer);
    atomic_store(&transfer->run.route, route);
    bool small = transfer->run.slicer.small;
    if (small && route->shape.flags & FAR_ROUTE_DIRECT && transfer->run.phase != FAR_PHASE_NOTIFY) {
        if (!is_wanted(transfer))
            return;
        far_refs_hold(&transfer->holds);
        far_slice(transfer, route, transfer->bytes, FAR_MAX_BLOCKS, &transfer->item);
        submit(route, transfer, &transfer->item, FAR_CONTAINER(route->rails.next, far_rail, node));
        return;
    }

    if (FAR_UNLIKELY(is_piece(transfer))) {
        far_lock(&route->lock);
        if (is_wanted(transfer))
            enqueue(route, transfer);
        (void)issue_and_unlock(route);
        return;
    }
    if (!lock_and_enqueue(route, transfer))
        return;
    if (!small || route->urgent_chunks >= MOST_URGENT_CHUNKS ||
        route->shape.flags & FAR_ROUTE_EAGER) {
        far_route_unlock_and_resume(route);
        return;
    }
    /* The caller may never wait, so a backend that needs polling gets a poller. */
    const far_link *link = route->link;
    if (issue_and_unlock(route) && link->backend->poll &&
        !(route->shape.flags & FAR_ROUTE_SIGNALLED) &&
        atomic_load_explicit(&route->in_flight, memory_order_relaxed) &&
        atomic_load(&route->pollers) == 0)
        far_route_poll_once(route, false);
}

/* ---- Chunks coming back ---- */

static void count_returned(far_route *route, far_work_item *item, far_status status)
{
    if (!item->counted)
        return;
    item->counted = false;
    route->urgent_chunks -= (item->chunk.flags & FAR_CHUNK_URGENT) != 0;
    atomic_store_explicit(&route->in_flight, route->in_flight - 1, memory_order_relaxed);
    if (status == FAR_OK && !(item->chunk.flags & FAR_CHUNK_URGENT))
        atomic_store_explicit(&route->progress, route->progress + 1, memory_order_relaxed);
    far_rail_end(item->chunk.rail, item, status);
}

void far_route_finish(far_work_item *item, far_status status)
{
    far_route *route = item->route;
    bool embedded = item == &item->transfer->item;
    if (status == FAR_OK)
        atomic_fetch_add_explicit(&item->chunk.rail->bytes_done, item->chunk.bytes,
                                  memory_order_relaxed);
    if (embedded && !item->counted)
        return;
    far_lock(&route->lock);
    count_returned(route, item, status);
    if (item->chunk.number)
        far_dlist_remove(&item->unconfirmed);
    if (!embedded) {
        item->next = route->spares;
        route->spares = item;
    }
    far_route_unlock_and_resume(route);
}

bool far_route_retry(far_work_item *item)
{
    far_route *route = item->route;
    far_transfer *transfer = item->transfer;
    far_lock(&route->lock);
    if (!is_wanted(transfer)) {
        far_route_unlock(route);
        return false;
    }
    count_returned(route, item, FAR_ERR_CANCELLED);
    item->next = transfer->run.retries;
    transfer->run.retries = item;
    enqueue(route, transfer);
    /* Once unlocked, the transfer may end and its peer be removed. */
    far_refs_hold(&transfer->holds);
    far_route_unlock_and_resume(route);
    far_transfer_drop(transfer);
    return true;
}
