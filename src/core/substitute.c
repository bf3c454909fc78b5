#include "core/substitute.h"

#include "core/agent.h"
#include "core/routing.h"
#include "core/transfer.h"

#include <farcopy/backend/bytes.h>
#include <farcopy/backend/clock.h>

#include <stdlib.h>

/* docs/wire-format.md gives the call's layout. */
enum { KEYS_VERB = 256, HEAD_BYTES = 40, MOST_KEYS = 4096 };

enum { LOCAL, REMOTE, SIDES };

/* ---- A transfer's lists ---- */

static far_list **list_of(far_transfer *transfer, int side)
{
    return side == LOCAL ? &transfer->local : &transfer->remote;
}

static far_selection select_blocks(const far_transfer *transfer, int side, uint32_t first,
                                   uint32_t end)
{
    if (side == LOCAL)
        return (far_selection){transfer->local, transfer->local_indices, first, end,
                               far_region_local_deny_flags(transfer->operation)};
    return (far_selection){transfer->remote, transfer->remote_indices, first, end,
                           far_region_remote_deny_flags(transfer->operation)};
}

static bool has_other_owner(const far_transfer *transfer)
{
    return transfer->peer != transfer->agent->self;
}

bool far_substitutes_may_serve(const far_work_item *item)
{
    const far_transfer *transfer = item->transfer;
    if (transfer->run.stays_stale || far_transfer_stopping(transfer))
        return false;
    for (int side = LOCAL; side < SIDES; side++) {
        far_selection blocks = select_blocks(transfer, side, item->first_block, item->end_block);
        if (far_list_has_substitute(&blocks, side == REMOTE && has_other_owner(transfer)))
            return true;
    }
    return false;
}

static void replace_list(far_transfer *transfer, int side, far_list *fresh)
{
    far_list **list = list_of(transfer, side);
    if (transfer->replaced[side]) {
        far_list_drop(*list);
    } else {
        transfer->replaced[side] = *list;
        atomic_store_explicit(&(*list)->has_stale, true, memory_order_relaxed);
    }
    *list = fresh;
    *(side == LOCAL ? &transfer->local_indices : &transfer->remote_indices) = NULL;
}

far_status far_substitutes_apply(far_transfer *transfer)
{
    far_status status = FAR_ERR_NOT_FOUND;
    for (int side = LOCAL; side < SIDES; side++) {
        far_selection blocks = select_blocks(transfer, side, 0, transfer->blocks);
        far_list *fresh = NULL;
        if (!far_list_has_substitute(&blocks, false))
            continue;
        FAR_TRY(far_list_substitute(&blocks, &fresh));
        replace_list(transfer, side, fresh);
        status = FAR_OK;
    }
    return status;
}

void far_substitutes_drop(far_transfer *transfer)
{
    for (int side = LOCAL; side < SIDES; side++) {
        if (!transfer->replaced[side])
            continue;
        far_list_drop(*list_of(transfer, side));
        *list_of(transfer, side) = transfer->replaced[side];
        transfer->replaced[side] = NULL;
    }
}

/* ---- Asking the peer ---- */

/* A search has a hold on its transfer, and runs on the copy threads, since the lists may be
 * long. */
struct search {
    far_task task;
    far_transfer *transfer;
    bool has_asked;
    far_table regions; /* to ask about, by key; held */
    size_t position;   /* in that table, after the present call's regions */

    far_transfer *call; /* or null */
    uint64_t called_at;
    size_t count;
    far_region *asked[MOST_KEYS];
    uint8_t keys[MOST_KEYS * sizeof(uint64_t)];
    uint8_t registered[MOST_KEYS];
};

static far_status add_region(struct search *search, far_region *region)
{
    if (far_gate_closed(&region->gate) || far_table_get(&search->regions, region->view.key))
        return FAR_OK;
    FAR_TRY(far_table_put(&search->regions, region->view.key, region));
    far_region_hold(region);
    return FAR_OK;
}

/* A run first asks about the regions of its own blocks. If their substitutes are stale too, it asks
 * about all of the peer's, so that many layers of views do not take an attempt each. */
static far_status gather_regions(struct search *search)
{
    far_transfer *transfer = search->transfer;
    const far_list *list = transfer->remote;
    for (uint32_t i = 0; i < transfer->blocks; i++) {
        const far_list_run *run = far_list_run_of(list, far_index_at(transfer->remote_indices, i));
        FAR_TRY(add_region(search, list->regions[run->region]));
    }
    if (transfer->run.key_queries++ == 0)
        return FAR_OK;

    far_region_map *map = &transfer->peer->regions;
    far_status status = FAR_OK;
    far_region *region;
    far_read_lock(&map->lock);
    for (size_t position = 0; status == FAR_OK && (region = far_region_map_next(map, &position));)
        status = add_region(search, region);
    far_read_unlock(&map->lock);
    return status;
}

/* Leaves `call` null once every region has been asked about. */
static far_status post_next_call(struct search *search)
{
    static const uint8_t head[HEAD_BYTES] = {KEYS_VERB % 256, KEYS_VERB / 256};
    far_writer writer = {.buffer = search->keys, .capacity = sizeof search->keys};
    far_region *region;
    search->count = 0;
    while (search->count < MOST_KEYS &&
           (region = far_table_next(&search->regions, &search->position))) {
        search->asked[search->count++] = region;
        far_write_number(&writer, region->view.key, sizeof region->view.key);
    }
    if (!search->count)
        return FAR_OK;
    far_call call = {.head = head,
                     .head_length = sizeof head,
                     .body = search->keys,
                     .body_length = writer.used,
                     .reply = search->registered,
                     .reply_length = search->count,
                     .repeatable = true};
    FAR_TRY(far_call_make(search->transfer->peer, &call, &search->call));
    search->call->timeout = search->transfer->timeout;
    search->called_at = far_now();
    return far_transfer_post(search->call);
}

static void take_reply(struct search *search)
{
    far_region_map *map = &search->transfer->peer->regions;
    far_write_lock(&map->lock);
    for (size_t i = 0; i < search->count; i++)
        if (!search->registered[i])
            far_region_map_retire(map, search->asked[i]);
    far_write_unlock(&map->lock);
    atomic_fetch_add(&search->transfer->run.progress, 1);
    (void)far_transfer_release(search->call); /* cannot fail */
    search->call = NULL;
}

/* Gives FAR_PENDING while a call is under way. The watchdog ends one that is ordered to stop. */
static far_status ask_peer(struct search *search)
{
    if (!search->has_asked) {
        search->has_asked = true;
        FAR_TRY(gather_regions(search));
        FAR_TRY(post_next_call(search));
    }
    while (search->call) {
        if (far_transfer_stopping(search->transfer)) {
            far_lock(&search->call->lock);
            far_transfer_order_stop(search->call, FAR_FAIL(FAR_ERR_CANCELLED, "it is not needed"));
            far_unlock(&search->call->lock);
        }
        FAR_TRY(far_transfer_test(search->call));
        take_reply(search);
        FAR_TRY(post_next_call(search));
    }
    return FAR_OK;
}

/* ---- The search ---- */

/* Without a substitute, the run makes one more attempt, which fails with the usual message and
 * results. Newer metadata may follow a revocation, which an earlier transfer must not outlast. */
static void resume(far_transfer *transfer, far_status status)
{
    far_run_state *run = &transfer->run;
    atomic_store(&run->substituting, false);
    run->stays_stale = status != FAR_OK;
    if (status == FAR_ERR_NO_MEMORY)
        far_transfer_stop(transfer, status);
    else if (has_other_owner(transfer) &&
             run->metadata_epoch != atomic_load(&transfer->peer->metadata_epoch))
        far_transfer_stop(transfer, FAR_FAIL(FAR_ERR_STALE, "a block's region was deregistered"));
    else if (!far_transfer_stopping(transfer))
        far_routing_start(transfer);
}

static void free_search(struct search *search)
{
    far_region *region;
    if (search->call)
        (void)far_transfer_release(search->call); /* is not running, and leaves the message */
    for (size_t position = 0; (region = far_table_next(&search->regions, &position));)
        far_region_drop(region);
    far_table_clear(&search->regions);
    free(search);
}

static void schedule_search(far_task *task);

static void run_search(far_task *task)
{
    struct search *search = FAR_CONTAINER(task, struct search, task);
    far_transfer *transfer = search->transfer;
    far_status status = search->has_asked ? FAR_ERR_NOT_FOUND : far_substitutes_apply(transfer);
    if (status == FAR_ERR_NOT_FOUND && has_other_owner(transfer) &&
        (status = ask_peer(search)) == FAR_OK)
        status = far_substitutes_apply(transfer);
    if (status == FAR_PENDING) {
        uint64_t pause = (far_now() - search->called_at) / 4;
        task->run = schedule_search;
        far_loop_defer(transfer->agent->loop, task,
                       far_min(far_max(pause, 20 * FAR_MICROSECOND), 10 * FAR_MILLISECOND));
        return;
    }
    free_search(search);
    resume(transfer, status);
    far_transfer_drop(transfer);
}

static void schedule_search(far_task *task)
{
    task->run = run_search;
    far_task_schedule(FAR_CONTAINER(task, struct search, task)->transfer->agent, task);
}

void far_substitutes_find(far_transfer *transfer)
{
    struct search *search = calloc(1, sizeof *search);
    if (!search) {
        resume(transfer, FAR_FAIL_MEMORY("the search for a stale block's older region"));
        return;
    }
    search->transfer = transfer;
    far_refs_hold(&transfer->holds);
    schedule_search(&search->task);
}

/* ---- Answering ---- */

bool far_key_query_is(const void *message, size_t length)
{
    far_reader reader = {message, length, false};
    return length >= HEAD_BYTES && far_read_number(&reader, 2) == KEYS_VERB;
}

far_status far_key_query_answer(far_agent *agent, const void *message, size_t length, void *reply,
                                size_t reply_length)
{
    far_reader reader = {(const uint8_t *)message + HEAD_BYTES, length - HEAD_BYTES, false};
    if (reader.left != reply_length * sizeof(uint64_t))
        return FAR_FAIL(FAR_ERR_PROTOCOL, "a query of keys needs one byte of reply for each");
    far_region_map *map = &agent->self->regions;
    far_read_lock(&map->lock);
    for (size_t i = 0; i < reply_length; i++) {
        uint64_t key = far_read_number(&reader, sizeof key);
        const far_region *region = far_region_map_at(map, FAR_KEY_SLOT(key));
        ((uint8_t *)reply)[i] =
            region && region->view.key == key && !region->hidden && !far_gate_closed(&region->gate);
    }
    far_read_unlock(&map->lock);
    return FAR_OK;
}
