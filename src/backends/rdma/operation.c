/* An operation takes one chunk through these steps, of which those in brackets are for staging:
 *
 *   pin -> [fill the local stage] -> keys -> [the owner gathers] -> post -> [the owner scatters]
 *       -> [drain the local stage] -> hand back
 */
#include "backends/rdma/link.h"

#include <farcopy/backend/gpu_mapping.h>
#include <farcopy/backend/pinning.h>

#include <stdlib.h>

/* The owner's staging buffers are returned when they are idle, and periodically when they are busy,
 * so that the owner's other peers get their turn. */
#define SLOT_IDLE_TIME (50 * FAR_MILLISECOND)
#define SLOT_USES 256
#define SLOT_RETRY_PAUSE (2 * FAR_MILLISECOND)

static bool is_write(const far_rdma_op *op)
{
    return op->chunk->kind == FAR_CHUNK_WRITE;
}

/* ---- Without the lock ---- */

static far_status pin_regions(far_rdma_op *op)
{
    const far_region_table *local = &op->batch.local;
    FAR_TRY(far_regions_enter(local));
    far_status status = FAR_OK;
    for (uint32_t i = 0; status == FAR_OK && i < local->count; i++) {
        const far_region_view *view = far_region_view_of(local->regions[i]);
        status = far_region_pin(local->regions[i], &op->rail->port->registrar, &op->pins[i]);
        if (status == FAR_OK && view->span & FAR_GPU_SPAN_REMAPPABLE)
            far_rdma_schedule_remap_check(op->rail->link->rdma);
    }
    far_regions_leave(local);
    op->staged_locally = status == FAR_ERR_UNSUPPORTED;
    return op->staged_locally ? FAR_OK : status;
}

/* Leaves `*made` null only for lack of memory. */
far_status far_rdma_op_create(far_chunk *chunk, far_rdma_op **made)
{
    size_t blocks = chunk->rail_context ? chunk->blocks : 0;
    far_rdma_op *op = malloc(sizeof *op + blocks * (sizeof(far_segment) + 2 * sizeof(void *)));
    *made = op;
    if (!op)
        return FAR_FAIL_MEMORY("a chunk");
    memset(op, 0, offsetof(far_rdma_op, batch));
    far_dlist_init(&op->node);
    op->chunk = chunk;
    op->rail = chunk->rail_context;
    op->slot = -1;
    op->pins = memset(op + 1, 0, 2 * blocks * sizeof(void *));
    op->keys = (far_rdma_key **)(op->pins + blocks);
    op->batch.segments = (far_segment *)(op->keys + blocks);
    op->batch.capacity = (uint32_t)blocks;
    far_cursor cursor = {0};
    if (!far_chunk_resolve(chunk, &cursor, chunk->bytes, &op->batch))
        return FAR_OK;
    return pin_regions(op);
}

static void leave_regions(far_rdma_op *op)
{
    if (op->entered)
        far_regions_leave(&op->batch.local);
    op->entered = false;
}

/* Gives FAR_PENDING if `ended` will be called; the regions stay entered until then. */
static far_status copy_stage(far_rdma_op *op, void (*ended)(far_stage *, far_status))
{
    const far_batch *batch = &op->batch;
    far_stage *stage = op->stage;
    FAR_TRY(far_regions_enter(&batch->local));
    op->entered = true;
    size_t position = 0;
    for (uint32_t i = 0; i < batch->count; i++) {
        const far_segment *each = &batch->segments[i];
        FAR_TRY(far_stage_add(stage, far_region_view_of(batch->local.regions[each->local_region]),
                              each->local, position, each->length));
        position += each->length;
    }
    stage->context = op;
    (is_write(op) ? far_stage_gather : far_stage_scatter)(stage);
    far_stage_on_completion(stage, ended);
    return FAR_PENDING;
}

static void on_gathered(far_stage *stage, far_status status)
{
    far_rdma_op *op = stage->context;
    far_rdma_link *link = op->rail->link;
    leave_regions(op);
    far_lock(&link->lock);
    far_rdma_op_staged(link, op, status);
    far_rdma_unlock(link);
}

far_status far_rdma_op_fill_stage(far_rdma_op *op)
{
    far_cache_request request = far_stage_slab_range(op->stage);
    FAR_TRY(far_cache_acquire(&op->rail->port->registrar, &request, &op->stage_pin));
    return is_write(op) ? copy_stage(op, on_gathered) : FAR_OK;
}

static void complete_chunk(far_rdma_op *op, far_status status)
{
    far_chunk *chunk = op->chunk;
    leave_regions(op);
    if (op->stage)
        far_stage_release(op->stage);
    free(op->message);
    free(op);
    if (status == FAR_PENDING)
        far_chunk_retry(chunk);
    else
        far_chunk_done(chunk, status);
}

static void on_scattered(far_stage *stage, far_status status)
{
    complete_chunk(stage->context, status);
}

void far_rdma_op_hand_back(far_rdma_op *op)
{
    far_status status = op->status;
    for (uint32_t i = 0; i < op->batch.local.count; i++)
        far_cache_release(op->pins[i]);
    far_cache_release(op->stage_pin);
    if (status > FAR_PENDING)
        (void)far_fail(status, "%s", op->message ? op->message : far_status_name(status));
    else if (status == FAR_OK && op->stage && !is_write(op) &&
             (status = copy_stage(op, on_scattered)) == FAR_PENDING)
        return;
    complete_chunk(op, status);
}

/* ---- Keys and slots ---- */

/* A withdrawn key stays in its table until the owner is told to forget it, or a new request for
 * the region could overtake that. */
void far_rdma_key_drop(far_rdma_link *link, far_rdma_key *key)
{
    if (!key)
        return;
    far_table *table = &link->keys[key->port];
    if (--key->users == 1 && key->withdrawn && far_table_get(table, key->region) == key) {
        far_table_remove(table, key->region);
        key->users = 0;
        far_rdma_control_send(
            &link->control,
            &(far_rdma_message){.kind = FAR_RDMA_FORGET, .words = {key->port, key->region}});
    }
    if (key->users)
        return;
    free(key->refusal);
    free(key);
}

void far_rdma_key_withdraw(far_rdma_link *link, far_rdma_key *key)
{
    key->withdrawn = true;
    key->users++;
    far_rdma_key_drop(link, key);
}

/* Gives the key's status, and first requests the key from the owner if no operation has yet. */
static far_status need_key(far_rdma_link *link, unsigned port, uint64_t region, far_rdma_key **held)
{
    if (!*held) {
        far_rdma_key *key = far_table_get(&link->keys[port], region);
        if (key && key->withdrawn)
            return FAR_PENDING;
        if (!key) {
            FAR_TRY(far_table_reserve(&link->keys[port], 1));
            if (!(key = malloc(sizeof *key)))
                return FAR_FAIL_MEMORY("a remote key");
            *key =
                (far_rdma_key){.region = region, .port = port, .users = 1, .status = FAR_PENDING};
            (void)far_table_put(&link->keys[port], region, key); /* room was reserved */
            far_rdma_send_request(
                link, (far_rdma_message){.kind = FAR_RDMA_GRANT, .words = {port, region}});
        }
        key->users++;
        *held = key;
    }
    const far_rdma_key *key = *held;
    if (key->withdrawn)
        return FAR_FAIL(FAR_ERR_STALE, "the owner has deregistered the region of key 0x%" PRIx64,
                        region);
    if (key->refusal)
        (void)far_fail(key->status, "%s", key->refusal);
    return key->status;
}

/* Gives FAR_ERR_UNSUPPORTED if the owner has to stage a region. */
static far_status need_keys(far_rdma_link *link, far_rdma_op *op)
{
    const far_region_table *remote = &op->batch.remote;
    far_status all = FAR_OK;
    for (uint32_t i = 0; i < remote->count; i++) {
        far_status status = need_key(link, op->rail->remote_port,
                                     far_region_view_of(remote->regions[i])->key, &op->keys[i]);
        if (status > FAR_PENDING && status != FAR_ERR_UNSUPPORTED)
            return status;
        if (status != FAR_OK && all != FAR_PENDING)
            all = status;
    }
    return all;
}

/* The owner also withdraws the key of a region that was mapped anew. Asking again tells which. */
static bool needs_new_key(const far_rdma_op *op)
{
    const far_region_table *remote = &op->batch.remote;
    for (uint32_t i = 0; i < remote->count; i++)
        if (op->keys[i] && op->keys[i]->withdrawn &&
            far_region_view_of(remote->regions[i])->span & FAR_GPU_SPAN_REMAPPABLE)
            return true;
    return false;
}

/* Returns a slot that no operation is using. The owner frees the buffer once no port has a key to
 * it. */
static void return_slot(far_rdma_link *link, int slot)
{
    for (size_t port = 0; port < FAR_RDMA_PORTS; port++) {
        far_rdma_key *key = far_table_get(&link->keys[port], FAR_RDMA_SLOT_KEY(slot));
        if (key && key->status == FAR_OK)
            far_rdma_key_withdraw(link, key);
    }
}

void far_rdma_slots_tick(far_rdma_link *link, uint64_t now)
{
    if (!link->slot_taken_at)
        return;
    bool idle = now >= link->slot_taken_at + SLOT_IDLE_TIME && link->answered == link->requested;
    for (int slot = 0; slot < FAR_RDMA_SLOTS; slot++)
        idle &= link->slots[slot] <= link->answered;
    for (int slot = 0; idle && slot < FAR_RDMA_SLOTS; slot++)
        return_slot(link, slot);
    if (idle)
        link->slot_taken_at = 0;
    else
        far_rdma_schedule_tick(link, now + SLOT_IDLE_TIME);
}

static void take_slot(far_rdma_link *link, far_rdma_op *op)
{
    uint64_t now = far_now();
    for (int slot = 0; op->slot < 0 && slot < FAR_RDMA_SLOTS; slot++) {
        if (link->slots[slot] > link->answered)
            continue;
        bool granted = far_table_get(&link->keys[op->rail->remote_port], FAR_RDMA_SLOT_KEY(slot));
        if (!granted && now < link->slot_refused_at + SLOT_RETRY_PAUSE) {
            link->needs_staging = true;
            continue;
        }
        if (++link->slot_uses[slot] % SLOT_USES == 0)
            return_slot(link, slot);
        link->slots[slot] = FAR_RDMA_NEVER;
        link->slot_taken_at = now;
        op->slot = slot;
        far_rdma_schedule_tick(link, now + SLOT_IDLE_TIME);
    }
}

/* An owner whose staging memory is taken answers FAR_ERR_BUSY. */
static far_status need_slot(far_rdma_link *link, far_rdma_op *op)
{
    if (op->slot < 0)
        take_slot(link, op);
    if (op->slot < 0)
        return FAR_PENDING;
    far_status status =
        need_key(link, op->rail->remote_port, FAR_RDMA_SLOT_KEY(op->slot), &op->slot_key);
    if (status != FAR_ERR_BUSY)
        return status;
    far_rdma_key_drop(link, op->slot_key);
    op->slot_key = NULL;
    link->slots[op->slot] = 0;
    op->slot = -1;
    link->slot_refused_at = far_now();
    link->needs_staging = true;
    return FAR_PENDING;
}

void far_rdma_op_release_keys(far_rdma_link *link, far_rdma_op *op)
{
    for (uint32_t i = 0; i < op->batch.remote.count; i++) {
        far_rdma_key_drop(link, op->keys[i]);
        op->keys[i] = NULL;
    }
    far_rdma_key_drop(link, op->slot_key);
    op->slot_key = NULL;
    if (op->slot >= 0)
        link->slots[op->slot] = op->id;
    op->slot = -1;
    op->refused = false;
}

/* ---- Steps ---- */

static void move_to(far_dlist *list, far_rdma_op *op)
{
    far_dlist_remove(&op->node);
    far_dlist_append(list, &op->node);
}

void far_rdma_op_finish(far_rdma_link *link, far_rdma_op *op, far_status status)
{
    op->status = status;
    if (status > FAR_PENDING)
        op->message = strdup(far_last_error());
    leave_regions(op);
    far_rdma_op_release_keys(link, op);
    move_to(&link->finished, op);
}

static void await(far_rdma_link *link, far_rdma_op *op, far_rdma_await what, uint64_t id)
{
    op->await = what;
    op->id = id;
    move_to(&link->awaiting_answer, op);
}

static void request_slot_copy(far_rdma_link *link, far_rdma_op *op)
{
    const far_batch *batch = &op->batch;
    uint8_t ranges[FAR_RDMA_CHUNK_BLOCKS * FAR_RDMA_RANGE_BYTES];
    far_writer writer = {.buffer = ranges, .capacity = sizeof ranges};
    for (const far_segment *each = batch->segments; each < batch->segments + batch->count; each++) {
        far_write_number(&writer,
                         far_region_view_of(batch->remote.regions[each->remote_region])->key, 8);
        far_write_number(&writer, each->remote, 8);
        far_write_number(&writer, each->length, 4);
    }
    far_rdma_message request = {.kind = is_write(op) ? FAR_RDMA_SCATTER : FAR_RDMA_GATHER,
                                .words = {(uint64_t)op->slot},
                                .tail = ranges,
                                .tail_length = writer.used};
    await(link, op, FAR_RDMA_AWAIT_ANSWER, far_rdma_send_request(link, request));
}

/* Gives FAR_OK once the operation has left the waiting list. */
static far_status try_to_send(far_rdma_link *link, far_rdma_op *op)
{
    const far_chunk *chunk = op->chunk;
    if (far_chunk_order(chunk) != FAR_ORDER_GO)
        return FAR_FAIL(FAR_ERR_CANCELLED, "the transfer was stopped");
    if (op->rail && (!op->rail->up || needs_new_key(op))) {
        far_rdma_op_finish(link, op, FAR_PENDING);
        return FAR_OK;
    }
    if (link->state == FAR_RDMA_LINK_IDLE && link->failure != FAR_OK)
        return far_fail(link->failure, "%s", link->cause);
    if (link->state != FAR_RDMA_LINK_OPEN)
        return FAR_PENDING;
    if (far_chunk_metadata_epoch(chunk) < link->metadata_epoch)
        return FAR_FAIL(FAR_ERR_REVOKED, "'%s' revoked this agent after the transfer was posted",
                        far_link_identity(link->core)->name);
    if (!op->rail) {
        far_rdma_message request = {.kind = FAR_RDMA_NOTIFY,
                                    .words = {chunk->number, chunk->floor},
                                    .tail = chunk->message,
                                    .tail_length = chunk->bytes};
        /* Once the socket is full, waiting for an answer keeps the output from piling up. */
        if (chunk->flags & FAR_CHUNK_UNCONFIRMED &&
            link->control.out.start == link->control.out.end) {
            request.kind = FAR_RDMA_UNCONFIRMED;
            far_rdma_control_send(&link->control, &request);
            far_rdma_op_finish(link, op, FAR_OK);
            return FAR_OK;
        }
        if (chunk->kind == FAR_CHUNK_CALL) {
            request.kind = FAR_RDMA_CALL;
            request.words[0] = chunk->reply_length;
        }
        await(link, op, FAR_RDMA_AWAIT_ANSWER, far_rdma_send_request(link, request));
        return FAR_OK;
    }

    op->generation = link->generation;
    /* The local stage, which other peers need too, is taken last, when nothing waits for this owner
     * any more. */
    far_status status = need_keys(link, op);
    FAR_TRY(status == FAR_ERR_UNSUPPORTED ? need_slot(link, op) : status);
    if (op->slot >= 0 && !is_write(op) && !op->gathered) {
        request_slot_copy(link, op);
        return FAR_OK;
    }
    if (op->rail->state != FAR_RDMA_RAIL_READY)
        return FAR_PENDING;
    if (!op->staged_locally || op->stage)
        return far_rdma_post(op);
    status = far_stage_acquire(link->rdma->staging, chunk->bytes, chunk->bytes, &op->stage);
    link->needs_staging |= status == FAR_PENDING;
    if (status == FAR_OK)
        move_to(&link->to_stage, op);
    return status;
}

void far_rdma_op_advance(far_rdma_link *link, far_rdma_op *op)
{
    far_status status = try_to_send(link, op);
    if (status > FAR_PENDING)
        far_rdma_op_finish(link, op, status);
}

void far_rdma_op_staged(far_rdma_link *link, far_rdma_op *op, far_status status)
{
    if (op->generation != link->generation) { /* keys and slot were lost with a connection */
        op->slot = -1;
        status = status == FAR_OK ? FAR_PENDING : status;
    }
    if (status == FAR_OK)
        far_dlist_append(&link->waiting, &op->node);
    else
        far_rdma_op_finish(link, op, status);
}

/* The card has finished with it, and other paths need it while this flight waits for the owner. */
static void return_stage(far_rdma_op *op)
{
    if (op->stage)
        far_stage_release(op->stage);
    op->stage = NULL;
}

void far_rdma_op_completed(far_rdma_link *link, far_rdma_op *op)
{
    leave_regions(op);
    if (is_write(op))
        return_stage(op);
    if (op->slot >= 0 && is_write(op))
        request_slot_copy(link, op);
    else
        far_rdma_op_finish(link, op, FAR_OK);
}

/* Called when the operation's queue pair has been destroyed. A write may still be on the wire, and
 * a refusal needs its reason, which the owner has sent by the time of the fence. */
void far_rdma_op_interrupted(far_rdma_link *link, far_rdma_op *op, uint64_t fence)
{
    leave_regions(op);
    return_stage(op);
    if (is_write(op) || op->refused)
        await(link, op, FAR_RDMA_AWAIT_FENCE, fence);
    else
        far_rdma_op_finish(link, op, FAR_PENDING);
}

static far_status after_fence(far_rdma_link *link, far_rdma_op *op)
{
    if (!op->refused || needs_new_key(op))
        return FAR_PENDING;
    far_status status = need_keys(link, op);
    if (status == FAR_ERR_STALE)
        return status;
    return FAR_FAIL(FAR_ERR_DEVICE, "the card of '%s' refused access to a region that it granted",
                    far_link_identity(link->core)->name);
}

static far_status copy_reply(const far_chunk *chunk, const far_rdma_message *answer)
{
    FAR_TRY(far_rdma_answer_status(answer));
    if (chunk->kind != FAR_CHUNK_CALL || !chunk->reply_length)
        return FAR_OK;
    if (answer->tail_length != chunk->reply_length)
        return FAR_FAIL(FAR_ERR_PROTOCOL, "the reply to a call has the wrong length");
    memcpy(chunk->reply, answer->tail, answer->tail_length);
    return FAR_OK;
}

/* An eviction follows the last request that was served, so an unanswered request was not. A session
 * that has survived can detect a repeated notification. */
static bool may_repeat(const far_rdma_link *link, const far_rdma_op *op,
                       const far_rdma_message *fence)
{
    return op->rail || op->chunk->flags & FAR_CHUNK_HARMLESS || fence->kind == FAR_RDMA_EVICTED ||
           (op->chunk->kind == FAR_CHUNK_NOTIFY && fence->words[0] == link->session);
}

void far_rdma_op_answered(far_rdma_link *link, far_rdma_op *op, const far_rdma_message *answer)
{
    far_status status;
    if (op->await == FAR_RDMA_AWAIT_ANSWER)
        status = copy_reply(op->chunk, answer);
    else if (may_repeat(link, op, answer))
        status = after_fence(link, op);
    else
        status = FAR_FAIL(FAR_ERR_UNKNOWN_OUTCOME, "the connection broke before the answer came");
    op->gathered = status == FAR_OK && op->chunk->kind == FAR_CHUNK_READ;
    if (op->gathered)
        move_to(&link->waiting, op);
    else
        far_rdma_op_finish(link, op, status);
}

/* Abandons an operation that is waiting for an answer. */
void far_rdma_op_abandon(far_rdma_link *link, far_rdma_op *op)
{
    bool harmless = op->chunk->kind == FAR_CHUNK_READ || op->chunk->flags & FAR_CHUNK_HARMLESS;
    if (!harmless && !link->blocked_until)
        far_link_block_transfers(link->core);
    if (!harmless)
        link->blocked_until = far_max(link->blocked_until, op->id);
    far_rdma_op_finish(link, op,
                       far_fail(harmless ? FAR_ERR_CANCELLED : FAR_ERR_UNKNOWN_OUTCOME,
                                "the transfer was stopped"));
}
