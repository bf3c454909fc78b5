#include "core/routing.h"

#include "core/agent.h"
#include "core/link.h"
#include "core/route.h"
#include "core/transfer.h"

#include <stdio.h>
#include <string.h>

/* What the backends have answered so far. */
struct choice {
    far_route *route;
    unsigned path; /* the route's, among all of the agent's */
    uint64_t generation;
    const char *reasons[FAR_MOST_REASONS];
    size_t reason_count;
    bool fallback;
    const char *denial; /* the reason of the first fallback */
    bool final;
    far_status error; /* the first; its text is in `message` */
    char *message;
};

void far_reasons_join(const char *const *reasons, char *text)
{
    text[0] = '\0';
    for (size_t i = 0; i < FAR_MOST_REASONS && reasons[i]; i++) {
        size_t used = strlen(text);
        (void)snprintf(text + used, FAR_MESSAGE_BYTES - used, "%s%s", i ? "; " : "", reasons[i]);
    }
}

static far_side side_of(const far_list *list)
{
    return (far_side){list->kind, list->mapped, list->region_count, list->regions};
}

static far_status ask(far_transfer *transfer, unsigned backend_index, const far_query *query,
                      struct choice *choice)
{
    far_link *link;
    far_answer answer = {0};
    far_status status = far_link_get(transfer->peer, backend_index, &link);
    if (status == FAR_OK)
        status = link->backend->route(link->context, query, &answer);

    choice->route = answer.route;
    if (answer.route)
        choice->path =
            transfer->agent->backends.slots[backend_index].first_path + answer.route->shape.path;
    choice->generation = answer.generation;
    choice->final = answer.final;
    if (answer.reason && choice->reason_count < FAR_MOST_REASONS)
        choice->reasons[choice->reason_count++] = answer.reason;
    if (answer.fallback && !choice->fallback) {
        choice->fallback = true;
        choice->denial = answer.reason ? answer.reason : "a faster path is denied";
    }
    if (status > FAR_PENDING && status != FAR_ERR_NO_PATH &&
        (choice->error == FAR_OK || answer.final)) {
        choice->error = status;
        (void)snprintf(choice->message, FAR_MESSAGE_BYTES, "%s", far_last_error());
    }
    return status;
}

static bool takes_kinds(const far_backend *table, const far_transfer *transfer)
{
    return table->local_kinds & FAR_KIND_BIT(transfer->local->kind) &&
           table->remote_kinds & FAR_KIND_BIT(transfer->remote->kind);
}

static far_status explain_no_path(const far_transfer *transfer, const struct choice *choice)
{
    if (choice->error != FAR_OK)
        return far_fail(choice->error, "%s", choice->message);
    if (transfer->run.phase == FAR_PHASE_NOTIFY)
        far_fail(FAR_ERR_NO_PATH, "no path can carry a %s to '%s'",
                 transfer->calls ? "call" : "notification", transfer->peer->name);
    else
        far_fail(FAR_ERR_NO_PATH, "no allowed path joins %s with %s of '%s'",
                 far_kind_name(transfer->local->kind), far_kind_name(transfer->remote->kind),
                 transfer->peer->name);
    for (size_t i = 0; i < choice->reason_count; i++)
        far_fail(FAR_ERR_NO_PATH, "%s%s %s", far_last_error(), i ? ";" : ":", choice->reasons[i]);

    const far_backends *backends = &transfer->agent->backends;
    for (unsigned i = 0; transfer->paths_named && i < backends->count; i++) {
        const far_backend_slot *slot = &backends->slots[i];
        if (!far_paths_of(slot, transfer->paths))
            continue;
        if (transfer->run.phase != FAR_PHASE_NOTIFY && !takes_kinds(slot->table, transfer))
            far_fail(FAR_ERR_NO_PATH, "%s; the backend %s does not join these kinds",
                     far_last_error(), slot->table->name);
        else if (*slot->unavailable_reason)
            far_fail(FAR_ERR_NO_PATH, "%s; %s", far_last_error(), slot->unavailable_reason);
    }
    return FAR_ERR_NO_PATH;
}

static bool is_last_resort(const far_transfer *transfer, unsigned index)
{
    const far_backends *backends = &transfer->agent->backends;
    while (++index < backends->count) {
        const far_backend_slot *slot = &backends->slots[index];
        if (slot->open && far_paths_of(slot, transfer->paths) && takes_kinds(slot->table, transfer))
            return false;
    }
    return true;
}

/* A notification is not data: if no backend with an allowed path takes it, the others are asked. */
static far_status choose(far_transfer *transfer, struct choice *choice)
{
    const far_backends *backends = &transfer->agent->backends;
    bool notify = transfer->run.phase == FAR_PHASE_NOTIFY;
    uint32_t ability = transfer->calls ? FAR_BACKEND_CALLS : FAR_BACKEND_NOTIFIES;
    far_query query = {.kind = FAR_CHUNK_NOTIFY,
                       .named = transfer->paths_named,
                       .bytes = transfer->notification_length,
                       .posted_at = transfer->run.posted_at,
                       .hint = atomic_load_explicit(&transfer->run.hint, memory_order_relaxed),
                       .reply_bytes = transfer->calls ? transfer->reply_length : 0,
                       .posted = transfer->outbox};
    if (notify && (query.window_op = far_transfer_window_op(transfer)))
        ability |= FAR_BACKEND_WINDOW_OPS;
    if (!notify) {
        query.kind = (far_chunk_kind)transfer->operation;
        query.blocks = transfer->blocks;
        query.bytes = transfer->bytes;
        query.local = side_of(transfer->local);
        query.remote = side_of(transfer->remote);
    }
    for (unsigned turn = 0; turn < backends->count * (notify ? 2 : 1) && !choice->final; turn++) {
        unsigned index = turn < backends->count ? turn : turn - backends->count;
        const far_backend_slot *slot = &backends->slots[index];
        query.allowed = far_paths_of(slot, transfer->paths);
        if (!slot->open || (query.allowed != 0) != (turn < backends->count) ||
            !(notify ? slot->table->flags & ability : takes_kinds(slot->table, transfer)))
            continue;
        query.last_resort =
            !notify && slot->table->flags & FAR_BACKEND_NETWORK && is_last_resort(transfer, index);
        far_status status = ask(transfer, index, &query, choice);
        if (status == FAR_OK || status == FAR_PENDING)
            return status;
    }
    return explain_no_path(transfer, choice);
}

/* Has a backend connect, by asking it for a notification's route. */
static far_status ask_for_connection(far_transfer *transfer, unsigned index, struct choice *choice)
{
    const far_backends *backends = &transfer->agent->backends;
    far_query query = {.kind = FAR_CHUNK_NOTIFY,
                       .allowed = far_paths_of(&backends->slots[index], backends->allowed),
                       .named = true,
                       .posted_at = transfer->run.posted_at,
                       .connects_only = true};
    return ask(transfer, index, &query, choice);
}

/* Completes the peer's pending fences: connecting anew stops what a backend had left running at the
 * peer. Gives FAR_OK once transfers are no longer blocked. */
static far_status complete_fences(far_transfer *transfer, struct choice *choice)
{
    far_peer *peer = transfer->peer;
    for (uint32_t rest = atomic_load(&peer->pending_fences); rest; rest &= rest - 1) {
        unsigned index = (unsigned)__builtin_ctz(rest);
        far_status status = ask_for_connection(transfer, index, choice);
        if ((status == FAR_ERR_NO_PATH || status == FAR_ERR_UNSUPPORTED ||
             status == FAR_ERR_PEER_LOST) &&
            atomic_load(&peer->presumed_fences) >> index & 1)
            status = FAR_OK;
        if (status > FAR_PENDING)
            return far_fail(status, "an earlier write to '%s' cannot be stopped: %s", peer->name,
                            choice->error != FAR_OK ? choice->message : "its path is gone");
        if (status == FAR_OK &&
            atomic_fetch_and(&peer->pending_fences, ~(1U << index)) >> index & 1)
            far_routing_unblock(peer);
    }
    /* A link that blocks transfers does not reconnect until a transfer asks for it. */
    for (uint32_t rest = far_links_blocking(peer); rest; rest &= rest - 1)
        (void)ask_for_connection(transfer, (unsigned)__builtin_ctz(rest), choice);
    *choice = (struct choice){.message = choice->message};
    return atomic_load(&peer->transfer_blocks) ? FAR_PENDING : FAR_OK;
}

static void log_fallback_once(far_transfer *transfer, const struct choice *choice)
{
    far_backends *backends = &transfer->agent->backends;
    for (size_t i = 0; i < FAR_COUNT(backends->fallbacks_logged); i++) {
        const char *logged = atomic_load(&backends->fallbacks_logged[i]);
        if (!logged && atomic_compare_exchange_strong(&backends->fallbacks_logged[i], &logged,
                                                      choice->denial)) {
            far_log(FAR_LOG_WARN, "falling back to %s for '%s': %s", choice->route->path,
                    transfer->peer->name, choice->denial);
            return;
        }
        if (logged == choice->denial)
            return;
    }
}

static void log_path_once(const far_transfer *transfer, const struct choice *choice)
{
    far_peer *peer = transfer->peer;
    far_paths path = UINT32_C(1) << choice->path;
    if (atomic_load_explicit(&peer->paths_logged, memory_order_relaxed) & path ||
        !far_log_enabled(FAR_LOG_INFO) || atomic_fetch_or(&peer->paths_logged, path) & path)
        return;
    char reasons[FAR_MESSAGE_BYTES];
    far_reasons_join(choice->reasons, reasons);
    far_log(FAR_LOG_INFO, "'%s' reaches '%s' on %s: %s", peer->agent->self->name, peer->name,
            choice->route->path, reasons);
}

static far_status accept_choice(far_transfer *transfer, const struct choice *choice)
{
    bool data = transfer->run.phase == FAR_PHASE_DATA;
    if (data && choice->fallback) {
        if (transfer->flags & FAR_TRANSFER_NO_FALLBACK)
            return FAR_FAIL(FAR_ERR_NO_PATH, "falling back to %s is forbidden: %s",
                            choice->route->path, choice->denial);
        log_fallback_once(transfer, choice);
    }
    if (data)
        log_path_once(transfer, choice);
    transfer->run.generation = choice->generation;
    if (data || !transfer->bytes) {
        far_lock(&transfer->lock);
        transfer->run.path = choice->route->path;
        transfer->run.path_number = 1 + choice->path;
        transfer->run.fallback = choice->fallback;
        memcpy(transfer->run.reasons, choice->reasons, sizeof choice->reasons);
        far_unlock(&transfer->lock);
    }
    return FAR_OK;
}

/* Returns false if the peer has changed since `changes`, so that the answer may be old. */
static bool wait_for_change(far_transfer *transfer, uint32_t changes)
{
    far_peer *peer = transfer->peer;
    far_lock(&peer->lock);
    bool unchanged = atomic_load(&peer->changes) == changes;
    if (unchanged && !far_transfer_stopping(transfer)) {
        far_refs_hold(&transfer->holds);
        far_dlist_append(&peer->waiting, &transfer->wait_node);
    }
    far_unlock(&peer->lock);
    return unchanged;
}

static void notify_self(far_transfer *transfer)
{
    const far_identity *self = &transfer->peer->identity;
    far_status status;
    if (transfer->calls)
        status =
            far_call_answer(transfer->agent, transfer->notification, transfer->notification_length,
                            transfer->reply, transfer->reply_length);
    else
        status = far_queue_notify(transfer->agent->queue, self->name, self->incarnation,
                                  transfer->notification, transfer->notification_length);
    far_transfer_conclude_phase(transfer, status);
}

void far_routing_start(far_transfer *transfer)
{
    far_peer *peer = transfer->peer;
    if (transfer->run.phase == FAR_PHASE_NOTIFY && peer == transfer->agent->self) {
        notify_self(transfer);
        return;
    }
    char message[FAR_MESSAGE_BYTES];
    struct choice choice;
    far_status status;
    uint32_t changes;
    do {
        changes = atomic_load(&peer->changes);
        choice = (struct choice){.message = message};
        status = atomic_load(&peer->transfer_blocks) ? complete_fences(transfer, &choice) : FAR_OK;
        if (status == FAR_OK)
            status = choose(transfer, &choice);
    } while (status == FAR_PENDING && !wait_for_change(transfer, changes));

    if (status == FAR_OK)
        status = accept_choice(transfer, &choice);
    if (status == FAR_OK)
        far_route_start(choice.route, transfer);
    else if (status != FAR_PENDING)
        far_transfer_stop(transfer, status);
}

void far_routing_withdraw(far_transfer *transfer)
{
    far_lock(&transfer->peer->lock);
    bool waited = far_dlist_remove(&transfer->wait_node);
    far_unlock(&transfer->peer->lock);
    if (waited)
        far_transfer_drop(transfer);
}

void far_routing_changed(far_peer *peer)
{
    far_lock(&peer->lock);
    atomic_fetch_add(&peer->changes, 1);
    bool any = !far_dlist_empty(&peer->waiting);
    far_unlock(&peer->lock);
    if (any)
        far_peer_schedule(peer, &peer->retry_waiting);
}

void far_routing_unblock(far_peer *peer)
{
    if (atomic_fetch_sub(&peer->transfer_blocks, 1) == 1)
        far_routing_changed(peer);
}

void far_routing_retry_waiting(far_task *task)
{
    far_peer *peer = FAR_CONTAINER(task, far_peer, retry_waiting);
    far_dlist turn; /* under the peer's lock too, since a transfer may be withdrawn from it */
    far_dlist *node;
    far_dlist_init(&turn);
    far_lock(&peer->lock);
    while ((node = far_dlist_pop(&peer->waiting)))
        far_dlist_append(&turn, node);
    while ((node = far_dlist_pop(&turn))) {
        far_transfer *transfer = FAR_CONTAINER(node, far_transfer, wait_node);
        far_unlock(&peer->lock);
        far_routing_start(transfer);
        far_transfer_drop(transfer);
        far_lock(&peer->lock);
    }
    far_unlock(&peer->lock);
    far_peer_drop(peer);
}
