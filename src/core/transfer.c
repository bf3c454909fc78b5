/* Making transfers. Everything that can be wrong with the caller's input is found here. */
#include "core/transfer.h"

#include "core/agent.h"
#include "core/substitute.h"
#include "util/picks.h"

#include <farcopy/backend/array.h>
#include <farcopy/backend/sized.h>

#include <stdlib.h>
#include <string.h>

#define KNOWN_FLAGS                                                                                \
    (FAR_TRANSFER_INDICES_64 | FAR_TRANSFER_NO_FALLBACK | FAR_TRANSFER_AFTER_STREAM |              \
     FAR_TRANSFER_DURABLE | FAR_TRANSFER_REGISTERED_ONLY | FAR_TRANSFER_POST_NOTIFICATION)

far_transfer *far_transfer_allocate(void)
{
    far_transfer *transfer = calloc(1, sizeof *transfer);
    if (!transfer)
        return NULL;
    far_dlist_init(&transfer->watch_node);
    far_dlist_init(&transfer->wait_node);
    far_dlist_init(&transfer->route_node);
    far_dlist_init(&transfer->held_node);
    far_dlist_init(&transfer->entry.node);
    return transfer;
}

void far_transfer_free(far_transfer *transfer)
{
    far_list_free_arrays(&transfer->own[0]);
    far_list_free_arrays(&transfer->own[1]);
    free(transfer->implicit.regions);
    free(transfer->indices);
    free(transfer->notification);
    free(transfer->failures);
    free(transfer);
}

size_t far_transfer_footprint(const far_transfer *transfer)
{
    return sizeof *transfer + far_list_footprint(&transfer->own[0]) +
           far_list_footprint(&transfer->own[1]) + transfer->index_capacity * sizeof(uint32_t) +
           transfer->implicit.capacity * sizeof(void *) + transfer->notification_capacity +
           transfer->failure_capacity * sizeof(far_failure);
}

static void leave_queue(far_transfer *transfer)
{
    if (!transfer->queue)
        return;
    far_queue_retract(transfer->queue, &transfer->entry);
    far_queue_drop(transfer->queue);
    transfer->queue = NULL;
}

/* The last reference may take the agent and its workers with it, so it is dropped last. */
void far_transfer_recycle(far_transfer *transfer)
{
    if (FAR_UNLIKELY(transfer->replaced[0] || transfer->replaced[1]))
        far_substitutes_drop(transfer);
    far_list *local = transfer->local;
    far_list *remote = transfer->remote;
    far_peer *peer = transfer->peer;
    bool one_step = local == &transfer->own[0];
    leave_queue(transfer);
    if (one_step) {
        far_list_empty(local);
        far_list_empty(remote);
        far_implicit_regions_release(&transfer->implicit);
    }
    far_worker_return_transfer(transfer);
    if (one_step) {
        far_peer_drop(peer);
    } else {
        far_list_drop(local);
        far_list_drop(remote);
    }
}

/* ---- Options ---- */

far_status far_notification_check(const void *message, size_t length)
{
    if (length && !message)
        return FAR_FAIL(FAR_ERR_INVALID, "the notification is null, and its length is not 0");
    if (length > FAR_MAX_NOTIFICATION)
        return FAR_FAIL(FAR_ERR_LIMIT, "a notification has at most %u bytes, and this one has %zu",
                        FAR_MAX_NOTIFICATION, length);
    return FAR_OK;
}

static far_status read_options(const far_transfer_options *options, far_transfer_options *given)
{
    FAR_TRY(far_sized_read(given, sizeof *given, options, "far_transfer_options"));
    if (given->flags & ~(uint32_t)KNOWN_FLAGS)
        return FAR_FAIL(FAR_ERR_INVALID, "unknown transfer flags 0x%" PRIx32, given->flags);
    FAR_TRY(far_notification_check(given->notification, given->notification_length));
    if (given->stream && !(given->flags & FAR_TRANSFER_AFTER_STREAM))
        return FAR_FAIL(FAR_ERR_INVALID, "a stream is given without FAR_TRANSFER_AFTER_STREAM");
    return FAR_OK;
}

/* Leaves the transfer's options unchanged if it fails. */
static far_status apply_options(far_transfer *transfer, const far_transfer_options *given)
{
    const far_agent *agent = transfer->agent;
    far_paths named = UINT32_MAX;
    if (given->paths)
        FAR_TRY(far_paths_parse(&agent->backends, given->paths, &named));
    FAR_TRY(FAR_RESERVE(transfer->notification, transfer->notification_capacity,
                        given->notification_length));
    if (given->queue)
        FAR_TRY(far_queue_hold(given->queue, agent));
    leave_queue(transfer);

    transfer->queue = given->queue;
    transfer->entry.event = (far_event){.transfer = transfer, .tag = given->tag};
    transfer->flags = given->flags;
    if (agent->options.fallback == FAR_OFF)
        transfer->flags |= FAR_TRANSFER_NO_FALLBACK;
    transfer->paths = agent->backends.allowed & named;
    transfer->paths_named = given->paths || agent->options.paths;
    transfer->timeout = given->timeout ? given->timeout : agent->options.timeout;
    transfer->deadline = given->deadline ? given->deadline : FAR_OFF;
    transfer->stream = given->stream;
    transfer->notifies = given->notification;
    transfer->calls = false;
    transfer->outbox = NULL;
    transfer->notification_length = given->notification_length;
    if (given->notification && given->notification_length)
        memcpy(transfer->notification, given->notification, given->notification_length);
    return FAR_OK;
}

far_status far_transfer_configure(far_transfer *transfer, const far_transfer_options *options)
{
    FAR_CHECK_HANDLE(transfer);
    far_transfer_options given;
    FAR_TRY(read_options(options, &given));
    far_lock(&transfer->lock);
    far_status status;
    if (far_transfer_state(transfer) == FAR_STATE_RUNNING)
        status = FAR_FAIL(FAR_ERR_BUSY, "a running transfer cannot be configured");
    else
        status = apply_options(transfer, &given);
    far_unlock(&transfer->lock);
    return status;
}

/* ---- Indices ---- */

/* far_indices_copy, for 64-bit indices. */
static bool copy_wide(uint32_t *restrict to, const void *restrict from, size_t count, uint64_t last)
{
    uint64_t wrong = 0;
    for (size_t i = 0; i < count; i++) {
        uint64_t index;
        memcpy(&index, (const char *)from + i * sizeof index, sizeof index);
        wrong |= index | (last - index);
        to[i] = (uint32_t)index;
    }
    return !(wrong >> 63);
}

static int64_t given_index(const void *from, size_t position, bool wide)
{
    int64_t index = 0;
    int32_t narrow = 0;
    if (wide)
        memcpy(&index, (const char *)from + position * sizeof index, sizeof index);
    else
        memcpy(&narrow, (const char *)from + position * sizeof narrow, sizeof narrow);
    return index + narrow;
}

static far_status copy_indices(uint32_t *to, const void *from, size_t count, bool wide,
                               const far_list *list, const char *side)
{
    if (!from && count > list->blocks)
        return FAR_FAIL(FAR_ERR_RANGE, "%zu blocks are asked for, and the %s list has %" PRIu32,
                        count, side, list->blocks);
    if (!from || !count ||
        (list->blocks && (wide ? copy_wide(to, from, count, list->blocks - 1)
                               : far_indices_copy(to, from, count, list->blocks - 1))))
        return FAR_OK;

    size_t position = 0;
    while (position < count - 1 && (uint64_t)given_index(from, position, wide) < list->blocks)
        position++;
    return FAR_FAIL(FAR_ERR_RANGE,
                    "block %zu: the %s index %" PRId64 " is outside its list of %" PRIu32 " blocks",
                    position, side, given_index(from, position, wide), list->blocks);
}

static far_status take_indices(far_transfer *transfer, const void *local, const void *remote,
                               bool wide)
{
    size_t count = transfer->blocks;
    if (local || remote)
        FAR_TRY(FAR_RESERVE(transfer->indices, transfer->index_capacity, 2 * count + 1));
    uint32_t *local_copy = local ? transfer->indices : NULL;
    uint32_t *remote_copy = remote ? transfer->indices + count : NULL;
    transfer->local_indices = local_copy;
    transfer->remote_indices = remote_copy;
    FAR_TRY(copy_indices(local_copy, local, count, wide, transfer->local, "local"));
    return copy_indices(remote_copy, remote, count, wide, transfer->remote, "remote");
}

/* ---- Pairs of blocks ---- */

static far_status check_each_pair(far_transfer *transfer, uint32_t local_deny_flags,
                                  uint32_t remote_deny_flags)
{
    const far_list *local = transfer->local;
    const far_list *remote = transfer->remote;
    transfer->bytes = 0;
    for (uint32_t i = 0; i < transfer->blocks; i++) {
        const far_list_run *ours = far_list_run_of(local, far_index_at(transfer->local_indices, i));
        const far_list_run *theirs =
            far_list_run_of(remote, far_index_at(transfer->remote_indices, i));
        if (ours->length != theirs->length)
            return FAR_FAIL(FAR_ERR_MISMATCH,
                            "block %" PRIu32 ": the lengths differ, %" PRIu64 " local and %" PRIu64
                            " remote",
                            i, ours->length, theirs->length);
        if (local_deny_flags && local->regions[ours->region]->view.flags & local_deny_flags)
            return FAR_FAIL(FAR_ERR_PERMISSION, "block %" PRIu32 ": the local region is read-only",
                            i);
        if (remote_deny_flags && remote->regions[theirs->region]->view.flags & remote_deny_flags)
            return FAR_FAIL(FAR_ERR_PERMISSION, "block %" PRIu32 ": the %s %s", i,
                            far_kind_is_storage(remote->kind) ? far_storage_noun(remote->kind)
                                                              : "remote region",
                            transfer->operation == FAR_READ ? "may not be read" : "is read-only");
        if (__builtin_add_overflow(transfer->bytes, ours->length, &transfer->bytes))
            return FAR_FAIL(FAR_ERR_RANGE, "block %" PRIu32 ": the sum of the lengths overflows",
                            i);
    }
    return FAR_OK;
}

/* Looks at single blocks only where the lists' common lengths and flags do not decide the
 * matter. */
static far_status check_pairs(far_transfer *transfer)
{
    const far_list *local = transfer->local;
    const far_list *remote = transfer->remote;
    uint32_t local_deny_flags = local->flags & far_region_local_deny_flags(transfer->operation);
    uint32_t remote_deny_flags = remote->flags & far_region_remote_deny_flags(transfer->operation);
    transfer->length = far_min(local->length, remote->length);
    if (local_deny_flags || remote_deny_flags || local->length != remote->length ||
        transfer->length == FAR_MIXED_LENGTHS ||
        __builtin_mul_overflow(transfer->length, transfer->blocks, &transfer->bytes))
        return check_each_pair(transfer, local_deny_flags, remote_deny_flags);
    return FAR_OK;
}

static bool has_stale(const far_list *list)
{
    return atomic_load_explicit(&list->has_stale, memory_order_relaxed);
}

/* A region that is known to be deregistered neither forbids the transfer nor costs it an attempt.
 */
static far_status check_blocks(far_transfer *transfer)
{
    far_status status = check_pairs(transfer);
    if (FAR_UNLIKELY(status == FAR_ERR_PERMISSION || has_stale(transfer->local) ||
                     has_stale(transfer->remote)) &&
        far_substitutes_apply(transfer) == FAR_OK)
        return check_pairs(transfer);
    return status;
}

/* ---- The two ways to make one ---- */

static far_status begin(far_peer *peer, far_operation operation, size_t count,
                        far_transfer **transfer)
{
    if (operation != FAR_READ && operation != FAR_WRITE)
        return FAR_FAIL(FAR_ERR_INVALID, "%d is neither FAR_READ nor FAR_WRITE", (int)operation);
    if (count > FAR_MAX_BLOCKS)
        return FAR_FAIL(FAR_ERR_LIMIT, "a transfer has at most %u blocks", FAR_MAX_BLOCKS);
    if (far_gate_closed(&peer->gate))
        return far_peer_explain_closed(peer);
    far_transfer *made = far_worker_take_transfer(peer->agent);
    if (!made)
        return FAR_FAIL_MEMORY("a transfer");
    made->operation = operation;
    made->peer = peer;
    made->blocks = (uint32_t)count;
    made->local_indices = NULL;
    made->remote_indices = NULL;
    atomic_store_explicit(&made->state, FAR_STATE_MADE, memory_order_relaxed);
    *transfer = made;
    return FAR_OK;
}

static far_status complete(far_transfer *made, far_status status, const far_transfer_options *given,
                           far_transfer **transfer)
{
    if (status == FAR_OK)
        status = check_blocks(made);
    if (status == FAR_OK)
        status = apply_options(made, given);
    if (status != FAR_OK) {
        far_transfer_recycle(made);
        return status;
    }
    *transfer = made;
    return FAR_OK;
}

far_status far_transfer_make(far_operation operation, far_list *local, const void *local_indices,
                             far_list *remote, const void *remote_indices, size_t count,
                             const far_transfer_options *options, far_transfer **transfer)
{
    FAR_CHECK_HANDLE(local);
    FAR_CHECK_HANDLE(remote);
    FAR_REQUIRE(transfer);
    if (local->peer->agent != remote->peer->agent)
        return FAR_FAIL(FAR_ERR_INVALID, "the two lists belong to different agents");
    if (local->peer != local->peer->agent->self)
        return FAR_FAIL(FAR_ERR_INVALID, "the local list is of the peer '%s'", local->peer->name);
    if (local->kind == FAR_KIND_OBJECT)
        return FAR_FAIL(FAR_ERR_MISMATCH, "the local list is of objects, which are always remote");
    if (local->kind == FAR_KIND_FILE)
        return FAR_FAIL(FAR_ERR_MISMATCH, "the local list is of files: %s",
                        remote->kind == FAR_KIND_FILE ? "there is no path from file to file"
                                                      : "a file is always the remote side");
    far_transfer_options given;
    far_transfer *made = NULL;
    FAR_TRY(read_options(options, &given));
    FAR_TRY(begin(remote->peer, operation, count, &made));
    far_refs_hold(&local->refs);
    far_refs_hold(&remote->refs);
    made->local = local;
    made->remote = remote;
    bool wide = given.flags & FAR_TRANSFER_INDICES_64;
    return complete(made, take_indices(made, local_indices, remote_indices, wide), &given,
                    transfer);
}

/* Covers each run from its first block to its last. Filling the list reports one that overflows. */
static far_status cover_runs(far_transfer *made, const far_run *runs, size_t count)
{
    far_block *spans = calloc(count, sizeof *spans);
    if (!spans)
        return FAR_FAIL_MEMORY("the unregistered runs");
    for (size_t i = 0; i < count; i++) {
        uint64_t length;
        if (runs[i].count && !__builtin_mul_overflow(runs[i].count - 1, runs[i].stride, &length) &&
            !__builtin_add_overflow(length, runs[i].length, &length))
            spans[i] = (far_block){runs[i].address, length, 0};
    }
    far_status status =
        far_implicit_regions_cover_blocks(&made->implicit, made->agent, spans, count);
    free(spans);
    return status;
}

/* Gives a one-step transfer lists of its own, and fills the local one. */
static far_status take_local_blocks(far_transfer *made, const far_given_blocks *local,
                                    uint32_t flags)
{
    far_refs_hold(&made->peer->refs);
    made->local = &made->own[0];
    made->remote = &made->own[1];
    far_peer *self = made->agent->self;
    far_status status = far_list_fill(made->local, self, FAR_KIND_MEMORY, local, NULL, "local ");
    if (status != FAR_ERR_RANGE || flags & FAR_TRANSFER_REGISTERED_ONLY)
        return status;
    FAR_TRY(local->runs ? cover_runs(made, local->runs, local->count)
                        : far_implicit_regions_cover_blocks(&made->implicit, made->agent,
                                                            local->blocks, local->count));
    return far_list_fill(made->local, self, FAR_KIND_MEMORY, local, &made->implicit, "local ");
}

static far_status take_blocks(far_transfer *made, const far_given_blocks *local,
                              const far_given_blocks *remote, const far_transfer_options *given)
{
    FAR_TRY(take_local_blocks(made, local, given->flags));
    FAR_TRY(far_list_fill(made->remote, made->peer, given->remote_kind, remote, NULL, "remote "));
    for (size_t i = 0; local->runs && i < local->count; i++)
        if (local->runs[i].count != remote->runs[i].count)
            return FAR_FAIL(FAR_ERR_MISMATCH,
                            "run %zu has %" PRIu64 " local blocks, and %" PRIu64 " remote ones", i,
                            local->runs[i].count, remote->runs[i].count);
    made->blocks = made->local->blocks;
    return FAR_OK;
}

static inline far_status create(far_agent *agent, far_operation operation,
                                const far_given_blocks *local, far_peer *peer,
                                const far_given_blocks *remote, const far_transfer_options *options,
                                far_transfer **transfer)
{
    far_transfer_options given;
    far_transfer *made = NULL;
    FAR_TRY(far_peer_resolve(agent, &peer));
    FAR_TRY(read_options(options, &given));
    FAR_TRY(begin(peer, operation, local->count, &made));
    return complete(made, take_blocks(made, local, remote, &given), &given, transfer);
}

far_status far_transfer_create(far_agent *agent, far_operation operation, const far_block *local,
                               far_peer *peer, const far_block *remote, size_t count,
                               const far_transfer_options *options, far_transfer **transfer)
{
    FAR_CHECK_HANDLE(agent);
    FAR_REQUIRE(transfer);
    return create(agent, operation, &(far_given_blocks){local, NULL, count}, peer,
                  &(far_given_blocks){remote, NULL, count}, options, transfer);
}

far_status far_transfer_create_runs(far_agent *agent, far_operation operation, const far_run *local,
                                    far_peer *peer, const far_run *remote, size_t count,
                                    const far_transfer_options *options, far_transfer **transfer)
{
    FAR_CHECK_HANDLE(agent);
    FAR_REQUIRE(transfer);
    return create(agent, operation, &(far_given_blocks){NULL, local, count}, peer,
                  &(far_given_blocks){NULL, remote, count}, options, transfer);
}

far_status far_transfer_create_message(far_peer *peer, size_t length, far_transfer **transfer)
{
    far_transfer *made = NULL;
    FAR_TRY(far_transfer_create(peer->agent, FAR_WRITE, NULL, peer, NULL, 0, NULL, &made));
    far_status status = FAR_RESERVE(made->notification, made->notification_capacity, length);
    if (status != FAR_OK) {
        far_transfer_recycle(made);
        return status;
    }
    made->notification_length = length;
    made->notifies = true;
    *transfer = made;
    return FAR_OK;
}

static far_status create_within(far_peer *peer, far_region *region, uint64_t offset,
                                far_operation operation, const far_block *local,
                                far_transfer **transfer)
{
    far_transfer *made = NULL;
    FAR_TRY(begin(peer, operation, 1, &made));
    far_status status =
        take_local_blocks(made, &(far_given_blocks){local, NULL, 1}, FAR_TRANSFER_REGISTERED_ONLY);
    /* Here a block may lie across the edge of a region too, such as another window's. */
    if (status == FAR_ERR_RANGE &&
        (status = far_implicit_regions_cover_range(&made->implicit, made->agent, local->address,
                                                   local->length)) == FAR_OK)
        status = far_list_fill_within(made->local, made->agent->self, made->implicit.regions[0], 0,
                                      local->length);
    if (status == FAR_OK)
        status = far_list_fill_within(made->remote, peer, region, offset, local->length);
    return complete(made, status, &(far_transfer_options){0}, transfer);
}

/* A window outlives its agent. The peer's gate keeps the agent from ending while the origin is
 * registered. */
far_status far_transfer_create_within(far_peer *peer, far_region *region, uint64_t offset,
                                      far_operation operation, const far_block *local,
                                      far_transfer **transfer)
{
    FAR_TRY(far_peer_enter(peer));
    far_status status = create_within(peer, region, offset, operation, local, transfer);
    far_gate_leave(&peer->gate);
    return status;
}
