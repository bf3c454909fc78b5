/* An operation takes one chunk through these steps, of which those in brackets are for staging:
 *
 *   pin -> [fill the local stage] -> keys -> [the owner gathers] -> post -> [the owner scatters]
 *       -> [drain the local stage] -> hand back
 */
#include "backends/rdma/link.h"
#include "core/pin.h"
#include "memory/gpu_mapping.h"

#include <stdlib.h>

/* The owner's staging buffers are returned when they are idle, and periodically when they are busy,
 * so that the owner's other peers get their turn. */
#define SLOT_IDLE_TIME (50 * FAR_MILLISECOND)
#define SLOT_USES 256
#define SLOT_RETRY_PAUSE (2 * FAR_MILLISECOND)

static bool is_write(const far_rdma_flight *flight)
{
    return flight->chunk->kind == FAR_CHUNK_WRITE;
}

/* ---- Without the lock ---- */

static far_status pin_regions(far_rdma_flight *flight)
{
    const far_region_table *local = &flight->batch.local;
    FAR_TRY(far_regions_enter(local));
    far_status status = FAR_OK;
    for (uint32_t i = 0; status == FAR_OK && i < local->count; i++) {
        const far_region_view *view = far_region_view_of(local->regions[i]);
        status =
            far_region_pin(local->regions[i], &flight->rail->port->registrar, &flight->pins[i]);
        if (status == FAR_OK && view->span & FAR_GPU_SPAN_REMAPPABLE)
            far_rdma_begin_patrol(flight->rail->link->rdma);
    }
    far_regions_leave(local);
    flight->stages_here = status == FAR_ERR_UNSUPPORTED;
    return flight->stages_here ? FAR_OK : status;
}

/* Leaves `*made` null only for lack of memory. */
far_status far_rdma_flight_create(far_chunk *chunk, far_rdma_flight **made)
{
    size_t blocks = chunk->rail_context ? chunk->blocks : 0;
    far_rdma_flight *flight =
        malloc(sizeof *flight + blocks * (sizeof(far_segment) + 2 * sizeof(void *)));
    *made = flight;
    if (!flight)
        return FAR_FAIL_MEMORY("a chunk");
    memset(flight, 0, offsetof(far_rdma_flight, batch));
    far_chain_init(&flight->node);
    flight->chunk = chunk;
    flight->rail = chunk->rail_context;
    flight->slot = -1;
    flight->pins = memset(flight + 1, 0, 2 * blocks * sizeof(void *));
    flight->keys = (far_rdma_key **)(flight->pins + blocks);
    flight->batch.segments = (far_segment *)(flight->keys + blocks);
    flight->batch.capacity = (uint32_t)blocks;
    far_cursor cursor = {0};
    if (!far_chunk_resolve(chunk, &cursor, chunk->bytes, &flight->batch))
        return FAR_OK;
    return pin_regions(flight);
}

static void leave_regions(far_rdma_flight *flight)
{
    if (flight->entered)
        far_regions_leave(&flight->batch.local);
    flight->entered = false;
}

/* Gives FAR_PENDING if `ended` will be called; the regions stay entered until then. */
static far_status copy_stage(far_rdma_flight *flight, void (*ended)(far_stage *, far_status))
{
    const far_batch *batch = &flight->batch;
    far_stage *stage = flight->stage;
    FAR_TRY(far_regions_enter(&batch->local));
    flight->entered = true;
    size_t position = 0;
    for (uint32_t i = 0; i < batch->count; i++) {
        const far_segment *each = &batch->segments[i];
        FAR_TRY(far_stage_add(stage, far_region_view_of(batch->local.regions[each->local_region]),
                              each->local, position, each->length));
        position += each->length;
    }
    stage->context = flight;
    (is_write(flight) ? far_stage_gather : far_stage_scatter)(stage);
    far_stage_then(stage, ended);
    return FAR_PENDING;
}

static void on_gathered(far_stage *stage, far_status status)
{
    far_rdma_flight *flight = stage->context;
    far_rdma_link *link = flight->rail->link;
    leave_regions(flight);
    far_lock(&link->lock);
    far_rdma_flight_staged(link, flight, status);
    far_rdma_unlock(link);
}

far_status far_rdma_flight_fill_stage(far_rdma_flight *flight)
{
    far_cache_request request = far_stage_surroundings(flight->stage);
    FAR_TRY(far_cache_acquire(&flight->rail->port->registrar, &request, &flight->stage_pin));
    return is_write(flight) ? copy_stage(flight, on_gathered) : FAR_OK;
}

static void retire(far_rdma_flight *flight, far_status status)
{
    far_chunk *chunk = flight->chunk;
    leave_regions(flight);
    if (flight->stage)
        far_stage_release(flight->stage);
    free(flight->message);
    free(flight);
    if (status == FAR_PENDING)
        far_chunk_retry(chunk);
    else
        far_chunk_done(chunk, status);
}

static void on_scattered(far_stage *stage, far_status status)
{
    retire(stage->context, status);
}

void far_rdma_flight_hand_back(far_rdma_flight *flight)
{
    far_status status = flight->status;
    for (uint32_t i = 0; i < flight->batch.local.count; i++)
        far_cache_release(flight->pins[i]);
    far_cache_release(flight->stage_pin);
    if (status > FAR_PENDING)
        (void)far_fail(status, "%s", flight->message ? flight->message : far_status_name(status));
    else if (status == FAR_OK && flight->stage && !is_write(flight) &&
             (status = copy_stage(flight, on_scattered)) == FAR_PENDING)
        return;
    retire(flight, status);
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
            far_rdma_ask(link, (far_rdma_message){.kind = FAR_RDMA_GRANT, .words = {port, region}});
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
static far_status need_keys(far_rdma_link *link, far_rdma_flight *flight)
{
    const far_region_table *remote = &flight->batch.remote;
    far_status all = FAR_OK;
    for (uint32_t i = 0; i < remote->count; i++) {
        far_status status = need_key(link, flight->rail->remote_port,
                                     far_region_view_of(remote->regions[i])->key, &flight->keys[i]);
        if (status > FAR_PENDING && status != FAR_ERR_UNSUPPORTED)
            return status;
        if (status != FAR_OK && all != FAR_PENDING)
            all = status;
    }
    return all;
}

/* The owner also withdraws the key of a region that was mapped anew. Asking again tells which. */
static bool needs_new_key(const far_rdma_flight *flight)
{
    const far_region_table *remote = &flight->batch.remote;
    for (uint32_t i = 0; i < remote->count; i++)
        if (flight->keys[i] && flight->keys[i]->withdrawn &&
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
    bool idle = now >= link->slot_taken_at + SLOT_IDLE_TIME && link->answered == link->asked;
    for (int slot = 0; slot < FAR_RDMA_SLOTS; slot++)
        idle &= link->slots[slot] <= link->answered;
    for (int slot = 0; idle && slot < FAR_RDMA_SLOTS; slot++)
        return_slot(link, slot);
    if (idle)
        link->slot_taken_at = 0;
    else
        far_rdma_tick_by(link, now + SLOT_IDLE_TIME);
}

static void take_slot(far_rdma_link *link, far_rdma_flight *flight)
{
    uint64_t now = far_now();
    for (int slot = 0; flight->slot < 0 && slot < FAR_RDMA_SLOTS; slot++) {
        if (link->slots[slot] > link->answered)
            continue;
        bool granted =
            far_table_get(&link->keys[flight->rail->remote_port], FAR_RDMA_SLOT_KEY(slot));
        if (!granted && now < link->slot_refused_at + SLOT_RETRY_PAUSE) {
            link->starving = true;
            continue;
        }
        if (++link->slot_uses[slot] % SLOT_USES == 0)
            return_slot(link, slot);
        link->slots[slot] = FAR_RDMA_NEVER;
        link->slot_taken_at = now;
        flight->slot = slot;
        far_rdma_tick_by(link, now + SLOT_IDLE_TIME);
    }
}

/* An owner whose staging memory is taken answers FAR_ERR_BUSY. */
static far_status need_slot(far_rdma_link *link, far_rdma_flight *flight)
{
    if (flight->slot < 0)
        take_slot(link, flight);
    if (flight->slot < 0)
        return FAR_PENDING;
    far_status status = need_key(link, flight->rail->remote_port, FAR_RDMA_SLOT_KEY(flight->slot),
                                 &flight->slot_key);
    if (status != FAR_ERR_BUSY)
        return status;
    far_rdma_key_drop(link, flight->slot_key);
    flight->slot_key = NULL;
    link->slots[flight->slot] = 0;
    flight->slot = -1;
    link->slot_refused_at = far_now();
    link->starving = true;
    return FAR_PENDING;
}

void far_rdma_flight_let_go(far_rdma_link *link, far_rdma_flight *flight)
{
    for (uint32_t i = 0; i < flight->batch.remote.count; i++) {
        far_rdma_key_drop(link, flight->keys[i]);
        flight->keys[i] = NULL;
    }
    far_rdma_key_drop(link, flight->slot_key);
    flight->slot_key = NULL;
    if (flight->slot >= 0)
        link->slots[flight->slot] = flight->id;
    flight->slot = -1;
    flight->refused = false;
}

/* ---- Steps ---- */

static void move_to(far_chain *list, far_rdma_flight *flight)
{
    far_chain_remove(&flight->node);
    far_chain_append(list, &flight->node);
}

void far_rdma_flight_finish(far_rdma_link *link, far_rdma_flight *flight, far_status status)
{
    flight->status = status;
    if (status > FAR_PENDING)
        flight->message = strdup(far_last_error());
    leave_regions(flight);
    far_rdma_flight_let_go(link, flight);
    move_to(&link->finished, flight);
}

static void await(far_rdma_link *link, far_rdma_flight *flight, far_rdma_await what, uint64_t id)
{
    flight->await = what;
    flight->id = id;
    move_to(&link->asking, flight);
}

static void ask_to_copy(far_rdma_link *link, far_rdma_flight *flight)
{
    const far_batch *batch = &flight->batch;
    uint8_t ranges[FAR_RDMA_CHUNK_BLOCKS * FAR_RDMA_RANGE_BYTES];
    far_writer writer = {.buffer = ranges, .capacity = sizeof ranges};
    for (const far_segment *each = batch->segments; each < batch->segments + batch->count; each++) {
        far_write_number(&writer,
                         far_region_view_of(batch->remote.regions[each->remote_region])->key, 8);
        far_write_number(&writer, each->remote, 8);
        far_write_number(&writer, each->length, 4);
    }
    far_rdma_message request = {.kind = is_write(flight) ? FAR_RDMA_SCATTER : FAR_RDMA_GATHER,
                                .words = {(uint64_t)flight->slot},
                                .tail = ranges,
                                .tail_length = writer.used};
    await(link, flight, FAR_RDMA_AWAIT_ANSWER, far_rdma_ask(link, request));
}

/* Gives FAR_OK once the operation has left the waiting list. */
static far_status try_to_send(far_rdma_link *link, far_rdma_flight *flight)
{
    const far_chunk *chunk = flight->chunk;
    if (far_chunk_order(chunk) != FAR_ORDER_GO)
        return FAR_FAIL(FAR_ERR_CANCELLED, "the transfer was stopped");
    if (flight->rail && (!flight->rail->up || needs_new_key(flight))) {
        far_rdma_flight_finish(link, flight, FAR_PENDING);
        return FAR_OK;
    }
    if (link->state == FAR_RDMA_LINK_IDLE && link->failure != FAR_OK)
        return far_fail(link->failure, "%s", link->cause);
    if (link->state != FAR_RDMA_LINK_OPEN)
        return FAR_PENDING;
    if (far_chunk_epoch(chunk) < link->epoch)
        return FAR_FAIL(FAR_ERR_REVOKED, "'%s' revoked this agent after the transfer was posted",
                        far_link_identity(link->core)->name);
    if (!flight->rail) {
        far_rdma_message request = {.kind = FAR_RDMA_NOTIFY,
                                    .words = {chunk->number, chunk->floor},
                                    .tail = chunk->message,
                                    .tail_length = chunk->bytes};
        /* Once the socket is full, waiting for an answer keeps the output from piling up. */
        if (chunk->flags & FAR_CHUNK_UNCONFIRMED &&
            link->control.out.start == link->control.out.end) {
            request.kind = FAR_RDMA_UNCONFIRMED;
            far_rdma_control_send(&link->control, &request);
            far_rdma_flight_finish(link, flight, FAR_OK);
            return FAR_OK;
        }
        if (chunk->kind == FAR_CHUNK_CALL) {
            request.kind = FAR_RDMA_CALL;
            request.words[0] = chunk->reply_length;
        }
        await(link, flight, FAR_RDMA_AWAIT_ANSWER, far_rdma_ask(link, request));
        return FAR_OK;
    }

    flight->generation = link->generation;
    /* The local stage, which other peers need too, is taken last, when nothing waits for this owner
     * any more. */
    far_status status = need_keys(link, flight);
    FAR_TRY(status == FAR_ERR_UNSUPPORTED ? need_slot(link, flight) : status);
    if (flight->slot >= 0 && !is_write(flight) && !flight->gathered) {
        ask_to_copy(link, flight);
        return FAR_OK;
    }
    if (flight->rail->state != FAR_RDMA_RAIL_READY)
        return FAR_PENDING;
    if (!flight->stages_here || flight->stage)
        return far_rdma_post(flight);
    status = far_stage_acquire(link->rdma->staging, chunk->bytes, chunk->bytes, &flight->stage);
    link->starving |= status == FAR_PENDING;
    if (status == FAR_OK)
        move_to(&link->chores, flight);
    return status;
}

void far_rdma_flight_advance(far_rdma_link *link, far_rdma_flight *flight)
{
    far_status status = try_to_send(link, flight);
    if (status > FAR_PENDING)
        far_rdma_flight_finish(link, flight, status);
}

void far_rdma_flight_staged(far_rdma_link *link, far_rdma_flight *flight, far_status status)
{
    if (flight->generation != link->generation) { /* keys and slot were lost with a connection */
        flight->slot = -1;
        status = status == FAR_OK ? FAR_PENDING : status;
    }
    if (status == FAR_OK)
        far_chain_append(&link->waiting, &flight->node);
    else
        far_rdma_flight_finish(link, flight, status);
}

/* The card has finished with it, and other paths need it while this flight waits for the owner. */
static void return_stage(far_rdma_flight *flight)
{
    if (flight->stage)
        far_stage_release(flight->stage);
    flight->stage = NULL;
}

void far_rdma_flight_landed(far_rdma_link *link, far_rdma_flight *flight)
{
    leave_regions(flight);
    if (is_write(flight))
        return_stage(flight);
    if (flight->slot >= 0 && is_write(flight))
        ask_to_copy(link, flight);
    else
        far_rdma_flight_finish(link, flight, FAR_OK);
}

/* Called when the operation's queue pair has been destroyed. A write may still be on the wire, and
 * a refusal needs its reason, which the owner has sent by the time of the fence. */
void far_rdma_flight_interrupted(far_rdma_link *link, far_rdma_flight *flight, uint64_t fence)
{
    leave_regions(flight);
    return_stage(flight);
    if (is_write(flight) || flight->refused)
        await(link, flight, FAR_RDMA_AWAIT_FENCE, fence);
    else
        far_rdma_flight_finish(link, flight, FAR_PENDING);
}

static far_status after_fence(far_rdma_link *link, far_rdma_flight *flight)
{
    if (!flight->refused || needs_new_key(flight))
        return FAR_PENDING;
    far_status status = need_keys(link, flight);
    if (status == FAR_ERR_STALE)
        return status;
    return FAR_FAIL(FAR_ERR_DEVICE, "the card of '%s' refused access to a region that it granted",
                    far_link_identity(link->core)->name);
}

static far_status take_reply(const far_chunk *chunk, const far_rdma_message *answer)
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
static bool may_repeat(const far_rdma_link *link, const far_rdma_flight *flight,
                       const far_rdma_message *fence)
{
    return flight->rail || flight->chunk->flags & FAR_CHUNK_HARMLESS ||
           fence->kind == FAR_RDMA_EVICTED ||
           (flight->chunk->kind == FAR_CHUNK_NOTIFY && fence->words[0] == link->session);
}

void far_rdma_flight_answered(far_rdma_link *link, far_rdma_flight *flight,
                              const far_rdma_message *answer)
{
    far_status status;
    if (flight->await == FAR_RDMA_AWAIT_ANSWER)
        status = take_reply(flight->chunk, answer);
    else if (may_repeat(link, flight, answer))
        status = after_fence(link, flight);
    else
        status = FAR_FAIL(FAR_ERR_UNKNOWN_OUTCOME, "the connection broke before the answer came");
    flight->gathered = status == FAR_OK && flight->chunk->kind == FAR_CHUNK_READ;
    if (flight->gathered)
        move_to(&link->waiting, flight);
    else
        far_rdma_flight_finish(link, flight, status);
}

/* Abandons an operation that is waiting for an answer. */
void far_rdma_flight_abandon(far_rdma_link *link, far_rdma_flight *flight)
{
    bool harmless =
        flight->chunk->kind == FAR_CHUNK_READ || flight->chunk->flags & FAR_CHUNK_HARMLESS;
    if (!harmless && !link->settled_by)
        far_link_unsettle(link->core);
    if (!harmless)
        link->settled_by = far_max(link->settled_by, flight->id);
    far_rdma_flight_finish(link, flight,
                           far_fail(harmless ? FAR_ERR_CANCELLED : FAR_ERR_UNKNOWN_OUTCOME,
                                    "the transfer was stopped"));
}
