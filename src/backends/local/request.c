/* The chunks that the owner has to serve: writes, reads on `ring`, notifications and calls. */
#include "backends/local/link.h"

#include "backends/local/cuda_fabric.h"
#include "backends/local/cuda_pull.h"
#include "backends/local/job.h"
#include "backends/local/share.h"
#include "base/clock.h"
#include "memory/shared.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

/* While the owner has more bytes than this to pull, a spinning initiator would only take a
 * processor from it. */
#define WORTH_SPINNING_FOR (512 * FAR_KIB)

/* The initiator polls this long for a GPU's answer. A GPU answers sooner than a sleeping thread
 * wakes, and does not compete with the initiator for a processor. */
#define GPU_ANSWER_TIME FAR_MILLISECOND

#define ROUND_BYTES FAR_MIB

/* ---- Room in the shared queue ---- */

static bool is_attached(const far_chunk *chunk)
{
    return chunk->kind == FAR_CHUNK_NOTIFY && chunk->bytes > FAR_LANE_MOST_MESSAGE;
}

static uint32_t units_for(const far_chunk *chunk)
{
    if (is_attached(chunk))
        return 1;
    uint64_t regions = far_min(chunk->blocks, FAR_BATCH_REGIONS);
    bool ring = far_path_of(far_way_of(chunk)) == FAR_PATH_RING;
    far_errand most = {.segments = (uint32_t)chunk->blocks,
                       .keys = (uint16_t)regions,
                       .views = ring ? 0 : (uint16_t)regions,
                       .payload = ring ? (uint32_t)chunk->bytes : 0,
                       .reply = (uint32_t)chunk->reply_length};
    uint64_t bytes = sizeof(far_request) + far_layout_of(&most).end;
    return (uint32_t)(far_round_up(bytes, FAR_LANE_UNIT) / FAR_LANE_UNIT);
}

/* Returns the mask of those units of the range that lie in the same word of `busy_units` as
 * `unit`. */
static uint64_t bits_of(uint32_t unit, uint32_t end)
{
    return UINT64_MAX >> (64 - far_min(end - unit, 64)) << unit % 64;
}

static void free_units(far_local_link *link, uint32_t first, uint32_t end)
{
    for (uint32_t unit = first; unit < end; unit += 64 - unit % 64)
        atomic_fetch_and(&link->busy_units[unit / 64], ~bits_of(unit, end));
}

/* Claims all units of the range and returns `first`, or claims none and returns a unit just past a
 * busy one. */
static uint32_t claim_units(far_local_link *link, uint32_t first, uint32_t end)
{
    for (uint32_t unit = first; unit < end; unit += 64 - unit % 64) {
        _Atomic uint64_t *word = &link->busy_units[unit / 64];
        uint64_t bits = bits_of(unit, end);
        uint64_t seen = atomic_load(word);
        while (!(seen & bits) && !atomic_compare_exchange_weak(word, &seen, seen | bits))
            continue;
        if (seen & bits) {
            free_units(link, first, unit);
            return unit - unit % 64 + 64 - (uint32_t)__builtin_clzll(seen & bits);
        }
    }
    return first;
}

static far_slot *reserve_from(far_local_link *link, far_chunk *chunk, uint32_t first)
{
    uint32_t units = units_for(chunk);
    for (uint32_t next; first + units <= link->end.lane_units; first = next)
        if ((next = claim_units(link, first, first + units)) == first) {
            link->slots[first].chunk = chunk;
            link->slots[first].units = units;
            return &link->slots[first];
        }
    return NULL;
}

static uint32_t number_of(const far_local_link *link, const far_slot *slot)
{
    return (uint32_t)(slot - link->slots);
}

/* Reserves the lowest free units, which are the likeliest to be in a cache. But a large transfer on
 * `ring` cycles through the arena, since a line that the reader's own cache still has is slow to
 * write. */
static far_slot *reserve(far_local_link *link, far_chunk *chunk)
{
    if (far_way_of(chunk) != FAR_WAY_RING || !(chunk->flags & FAR_CHUNK_LARGE))
        return reserve_from(link, chunk, 0);
    uint32_t first = atomic_load_explicit(&link->next_in_round, memory_order_relaxed);
    far_slot *slot = reserve_from(link, chunk, first < ROUND_BYTES / FAR_LANE_UNIT ? first : 0);
    if (slot || (slot = reserve_from(link, chunk, 0)))
        atomic_store_explicit(&link->next_in_round, number_of(link, slot) + slot->units,
                              memory_order_relaxed);
    return slot;
}

static far_request *request_of(const far_local_link *link, const far_slot *slot)
{
    return far_lane_request(link->end.lane, number_of(link, slot));
}

/* The caller holds the endpoint's lock, so that no chunk is parked just after room has become
 * free. */
static void vacate(far_local_link *link, far_slot *slot)
{
    uint32_t end = number_of(link, slot) + slot->units;
    link->end.cuda.bounce_taken &= ~(unsigned)slot->bounce;
    *slot = (far_slot){0};
    free_units(link, number_of(link, slot), end);
}

static void set_posted(far_local_link *link, far_slot *slot, bool posted)
{
    uint64_t sign = posted ? 1 : UINT64_MAX;
    atomic_fetch_add(&link->posted, (uint32_t)sign);
    if (slot->work)
        atomic_fetch_add_explicit(&link->posted_work, sign * slot->work, memory_order_relaxed);
    atomic_store_explicit(&slot->posted, posted, memory_order_release);
}

/* ---- Posting. The caller holds `use`, and has the slot to itself ---- */

static uint32_t flags_of(const far_chunk *chunk)
{
    return chunk->flags | (far_way_of(chunk) == FAR_WAY_RELAY ? FAR_ERRAND_RELAYED : 0);
}

static void write_tables(far_request *request, const far_errand *errand, const far_batch *batch)
{
    far_layout layout = far_layout_of(errand);
    uint64_t *keys = (void *)(request->body + layout.keys);
    far_region_view *views = (void *)(request->body + layout.views);
    for (uint32_t i = 0; i < errand->keys; i++)
        keys[i] = far_region_view_of(batch->remote.regions[i])->key;
    for (uint32_t i = 0; i < errand->views; i++)
        views[i] = *far_region_view_of(batch->local.regions[i]);
}

/* Copies between this agent's regions and a request's payload, in either direction. */
static far_status copy_payload(far_end *end, const far_chunk *chunk, const far_batch *batch,
                               uint8_t *payload)
{
    far_job job;
    far_job_begin(&job, chunk->kind, flags_of(chunk), batch->segments, batch->count);
    far_face_of_buffer(&job.remote, payload, batch->bytes);
    FAR_TRY(far_face_of_regions(&job.local, &batch->local));
    FAR_TRY(far_regions_enter(&batch->local));
    far_status status = far_job_copy_payload(&job, end);
    far_regions_leave(&batch->local);
    return status;
}

/* Writes the next request of the slot's chunk. Returns FAR_PENDING if a GPU has begun to fill the
 * payload. */
static far_status fill(far_local_link *link, far_slot *slot, far_batch *batch)
{
    const far_chunk *chunk = slot->chunk;
    far_request *request = request_of(link, slot);
    far_way way = far_way_of(chunk);
    bool ring = far_path_of(way) == FAR_PATH_RING;
    slot->begin = slot->end;
    batch->segments = (void *)request->body;
    batch->capacity = (uint32_t)chunk->blocks;
    bool bounced = way == FAR_WAY_BOUNCED_WRITE;
    bool picks = far_path_of(way) == FAR_PATH_CUDA && !bounced && !slot->begin.bytes &&
                 far_cuda_write_picks(chunk, request->body, batch);
    if (picks)
        slot->end.bytes = chunk->bytes;
    else if (!far_chunk_resolve(chunk, &slot->end, UINT64_MAX, batch))
        slot->end.bytes = batch->bytes = chunk->bytes; /* a message */

    far_errand errand = {.kind = (uint8_t)chunk->kind,
                         .path = (uint8_t)far_path_of(way),
                         .flags = (uint16_t)(flags_of(chunk) | (picks ? FAR_ERRAND_PICKS : 0)),
                         .keys = (uint16_t)batch->remote.count,
                         .views = ring      ? 0
                                  : bounced ? 1
                                            : (uint16_t)batch->local.count,
                         .segments = batch->count,
                         .payload = ring ? (uint32_t)batch->bytes : 0,
                         .reply = (uint32_t)chunk->reply_length,
                         .processor = (uint32_t)sched_getcpu(),
                         .transfer = chunk->transfer,
                         .number = chunk->number,
                         .floor = chunk->floor};
    request->errand = errand;
    atomic_store_explicit(&request->state, FAR_REQUEST_POSTED, memory_order_relaxed);
    write_tables(request, &errand, batch);
    slot->payload = far_layout_of(&errand).payload;
    slot->work = ring ? 0 : batch->bytes;
    slot->on_gpu =
        batch->local.count && far_region_view_of(batch->local.regions[0])->kind == FAR_KIND_GPU;

    if (chunk->message)
        memcpy(request->body + slot->payload, chunk->message, chunk->bytes);
    else if (ring && chunk->kind == FAR_CHUNK_WRITE)
        return slot->on_gpu ? far_cuda_relay(link, slot, request->body + slot->payload)
                            : copy_payload(&link->end, chunk, batch, request->body + slot->payload);
    return FAR_OK;
}

/* Returns FAR_PENDING until the owner has mapped all sources. The caller holds the endpoint's
 * lock. */
static far_status lend_sources(far_local_link *link, const far_region_table *sources)
{
    FAR_TRY(far_regions_enter(sources));
    far_status status = atomic_load(&link->mapped_denied) ? FAR_REQUEST_DENIED : FAR_OK;
    for (uint32_t i = 0; status <= FAR_PENDING && i < sources->count; i++) {
        far_status lent = far_share_lend(&link->end, sources->regions[i]);
        status = lent == FAR_OK ? status : lent;
    }
    far_regions_leave(sources);
    return status;
}

/* Exports whatever the owner is to pull, be it host or GPU memory, and returns FAR_PENDING until
 * the owner has imported it. The caller holds the endpoint's lock. */
static far_status lend(far_local_link *link, const far_slot *slot, const far_batch *batch)
{
    far_way way = far_way_of(slot->chunk);
    if (far_path_of(way) != FAR_PATH_CUDA)
        return way == FAR_WAY_MAPPED_WRITE ? lend_sources(link, &batch->local) : FAR_OK;
    if (link->end.cuda.sibling)
        return FAR_OK;
    if (!slot->on_gpu)
        return lend_sources(link, &batch->local);
    FAR_TRY(far_regions_enter(&batch->local));
    far_status status = far_cuda_lend(&link->end, &batch->local, &batch->remote);
    far_regions_leave(&batch->local);
    return status;
}

/* Returns whether export_sources is known to have nothing to do. */
static bool is_lent(const far_local_link *link, far_way way, const far_region_table *sources)
{
    if (way != FAR_WAY_MAPPED_WRITE)
        return far_path_of(way) != FAR_PATH_CUDA;
    for (uint32_t i = 0; i < sources->count; i++)
        if (!far_share_is_taken(&link->end, far_region_view_of(sources->regions[i])->allocation))
            return false;
    return !atomic_load(&link->mapped_denied);
}

/* Once the request is posted, far_shm_cancel_pending may hand its chunk back at any time. */
static void enqueue(far_local_link *link, far_slot *slot)
{
    far_end *end = &link->end;
    bool urgent = slot->chunk->flags & FAR_CHUNK_URGENT;
    if ((far_way_of(slot->chunk) == FAR_WAY_GPU_WRITE || slot->bounce) &&
        end->local->settings->spin != FAR_OFF)
        atomic_store_explicit(&link->eager_until, far_now() + GPU_ANSWER_TIME,
                              memory_order_relaxed);
    set_posted(link, slot, true);
    far_lane_put(urgent ? &end->lane->urgent : &end->lane->bulk,
                 urgent ? &link->urgent_put : &link->bulk_put, number_of(link, slot));
    far_local_keep_pulse(link);
}

/* Enqueues a request once its sources are exported. `status` is the result of filling the request.
 * `batch` is null if nothing needs to be exported. */
static far_status publish(far_local_link *link, far_slot *slot, const far_batch *batch,
                          far_status status)
{
    far_end *end = &link->end;
    far_chunk *chunk = slot->chunk;
    if (status == FAR_OK && (!batch || is_lent(link, far_way_of(chunk), &batch->local))) {
        enqueue(link, slot);
    } else {
        far_lock(&end->lock);
        if (status == FAR_OK)
            status = lend(link, slot, batch);
        if (status == FAR_OK)
            enqueue(link, slot);
        else
            vacate(link, slot);
        if (status == FAR_PENDING)
            far_local_park(link, chunk);
        far_unlock(&end->lock);
        FAR_TRY(status);
    }
    far_end_ring(end, &end->lane->owner);
    return FAR_PENDING;
}

/* The request is published once this process's GPU has filled its part of the bounce buffer. */
static far_status bounce(far_local_link *link, far_slot *slot, const far_batch *batch)
{
    far_chunk *chunk = slot->chunk;
    far_cuda_make_bounce(link, batch);
    far_lock(&link->end.lock);
    far_status status = far_cuda_reserve_bounce(link, slot, batch);
    if (status != FAR_OK)
        vacate(link, slot);
    if (status == FAR_PENDING)
        far_local_park(link, chunk);
    far_unlock(&link->end.lock);
    FAR_TRY(status);

    uint8_t *body = request_of(link, slot)->body;
    far_errand sizes = {.segments = batch->count, .keys = (uint16_t)batch->remote.count};
    far_cuda_aim_at_bounce(link, slot, batch, (void *)(body + far_layout_of(&sizes).views));
    status = far_cuda_relay(link, slot, NULL);
    return status == FAR_PENDING ? status : publish(link, slot, NULL, status);
}

/* Returns FAR_PENDING once the chunk is posted, parked or being copied by a GPU. After an error the
 * slot is free. */
static far_status post(far_local_link *link, far_slot *slot)
{
    far_batch batch;
    far_status status = fill(link, slot, &batch);
    if (status == FAR_OK && far_way_of(slot->chunk) == FAR_WAY_BOUNCED_WRITE)
        return bounce(link, slot, &batch);
    return status == FAR_PENDING ? status : publish(link, slot, &batch, status);
}

/* Posts a notification that is too long for the shared queue, and returns as `post` does. */
static far_status post_attached(far_local_link *link, far_slot *slot)
{
    const far_chunk *chunk = slot->chunk;
    far_request *request = request_of(link, slot);
    request->errand =
        (far_errand){.kind = FAR_CHUNK_NOTIFY, .number = chunk->number, .floor = chunk->floor};
    atomic_store_explicit(&request->state, FAR_REQUEST_POSTED, memory_order_release);
    slot->end.bytes = chunk->bytes;

    far_parcel parcel = {.message = {.type = FAR_MESSAGE_REQUEST,
                                     .attachment = {chunk->bytes, number_of(link, slot)}}};
    void *copy = NULL;
    far_status status = far_shared_create("farcopy-note", chunk->bytes, parcel.descriptors, &copy);
    if (status == FAR_OK) {
        parcel.descriptor_count = 1;
        far_shared_unmap(memcpy(copy, chunk->message, chunk->bytes), chunk->bytes);
    }
    far_lock(&link->end.lock);
    if (status == FAR_OK)
        status = far_end_send(&link->end, &parcel);
    if (status == FAR_OK) {
        set_posted(link, slot, true);
        far_local_keep_pulse(link);
    } else {
        vacate(link, slot);
    }
    far_unlock(&link->end.lock);
    far_parcel_close(&parcel);
    return status == FAR_OK ? FAR_PENDING : status;
}

far_status far_local_request(far_local_link *link, far_chunk *chunk)
{
    FAR_TRY(far_end_check(&link->end));
    far_slot *slot = reserve(link, chunk);
    if (!slot) {
        far_lock(&link->end.lock);
        if (!(slot = reserve(link, chunk)))
            far_local_park(link, chunk);
        far_unlock(&link->end.lock);
    }
    if (!slot)
        return FAR_PENDING;
    return is_attached(chunk) ? post_attached(link, slot) : post(link, slot);
}

/* ---- Answers ---- */

/* Copies the payload of a read to its destination. The segments are resolved again, because the
 * owner could have changed those in the shared queue. */
static far_status scatter(far_local_link *link, const far_slot *slot)
{
    far_segment segments[256];
    const far_region_view *sources[FAR_BATCH_REGIONS];
    far_batch batch;
    batch.segments = segments;
    batch.capacity = FAR_COUNT(segments);
    uint8_t *payload = request_of(link, slot)->body + slot->payload;
    for (far_cursor at = slot->begin; at.bytes < slot->end.bytes; payload += batch.bytes) {
        far_chunk_resolve(slot->chunk, &at, slot->end.bytes - at.bytes, &batch);
        FAR_TRY(copy_payload(&link->end, slot->chunk, &batch, payload));
        FAR_TRY(far_sources_check(&link->end, sources, far_sources_of(&batch.remote, sources)));
    }
    return FAR_OK;
}

static far_status read_answer(far_local_link *link, const far_slot *slot)
{
    const far_request *request = request_of(link, slot);
    uint32_t status = atomic_load_explicit(&request->status, memory_order_relaxed);
    if (status != FAR_OK)
        return far_fail(far_status_of_peer(status), "at '%s': %.*s", link->end.name,
                        FAR_MESSAGE_BYTES, (const char *)request->body);
    const far_chunk *chunk = slot->chunk;
    if (chunk->reply_length)
        memcpy(chunk->reply, request->body + slot->payload + chunk->bytes, chunk->reply_length);
    if (chunk->kind != FAR_CHUNK_READ)
        return FAR_OK;
    return slot->on_gpu ? far_cuda_relay(link, slot, request_of(link, slot)->body + slot->payload)
                        : scatter(link, slot);
}

static bool has_answer(const far_local_link *link)
{
    return link->end.up && far_lane_has_more(&link->end.lane->answers, link->answers_taken);
}

static far_slot *take_answer(far_local_link *link)
{
    far_end *end = &link->end;
    far_slot *slot = NULL;
    far_lock(&end->lock);
    if (has_answer(link)) {
        uint32_t number = far_lane_peek(&end->lane->answers, link->answers_taken);
        atomic_store_explicit(&link->answers_taken, link->answers_taken + 1, memory_order_relaxed);
        if (number < end->lane_units && link->slots[number].posted)
            set_posted(link, slot = &link->slots[number], false);
        else
            (void)shutdown(end->watch.descriptor, SHUT_RD); /* the loop then ends the connection */
    }
    far_unlock(&end->lock);
    return slot;
}

/* Completes an answered request. The caller holds `use`, and this function releases it. */
static void conclude_and_unlock(far_local_link *link, far_slot *slot, far_status status)
{
    far_end *end = &link->end;
    far_chunk *chunk = slot->chunk;
    bool unsettled = slot->unsettled;
    bool more = status == FAR_OK && slot->end.bytes < chunk->bytes;
    if (more && far_chunk_order(chunk) != FAR_ORDER_GO) {
        more = false;
        status = FAR_FAIL(FAR_ERR_CANCELLED, "the transfer was stopped");
    }
    if (more)
        status = post(link, slot);
    far_lock(&end->lock);
    if (!more)
        vacate(link, slot);
    bool parked = link->parked;
    far_unlock(&end->lock);
    far_read_unlock(&end->use);

    if (unsettled)
        far_link_settle(link->link);
    if (parked)
        far_local_unpark(link);
    far_local_hand_back(link, chunk, status);
}

void far_local_resume(far_local_link *link, far_slot *slot, far_status status)
{
    far_chunk *chunk = slot->chunk;
    far_read_lock(&link->end.use);
    if (chunk->kind == FAR_CHUNK_READ) {
        conclude_and_unlock(link, slot, status);
        return;
    }
    if (status == FAR_OK && far_chunk_order(chunk) != FAR_ORDER_GO)
        status = FAR_FAIL(FAR_ERR_CANCELLED, "the transfer was stopped");
    status = publish(link, slot, NULL, status);
    far_read_unlock(&link->end.use);
    far_local_hand_back(link, chunk, status);
}

/* Returns false if there was no answer. */
static bool reap_one(far_local_link *link)
{
    far_read_lock(&link->end.use);
    far_slot *slot = has_answer(link) ? take_answer(link) : NULL;
    bool abandoned = slot && !slot->chunk;
    far_status status = slot && !abandoned ? read_answer(link, slot) : FAR_PENDING;
    if (abandoned || status != FAR_PENDING)
        conclude_and_unlock(link, slot, status);
    else
        far_read_unlock(&link->end.use);
    return slot;
}

/* The loop is bounded by the most answers that can have been waiting at its start. A later answer
 * rings the doorbell, or is found by a poller. */
void far_local_reap(far_local_link *link)
{
    for (uint32_t most = FAR_LANE_MOST_UNITS; most && reap_one(link);)
        most--;
}

far_poll far_local_poll(void *context)
{
    far_local_link *link = context;
    if (link->fabric)
        return far_fabric_poll(link);
    far_poll pulled = far_cuda_poll(&link->end);
    if (!atomic_load_explicit(&link->posted, memory_order_relaxed))
        return pulled;
    if (reap_one(link))
        return FAR_POLL_WORKED;
    if (pulled != FAR_POLL_LATER)
        return pulled;
    uint64_t eager_until = atomic_load_explicit(&link->eager_until, memory_order_relaxed);
    if (eager_until && far_now() < eager_until)
        return FAR_POLL_NEEDED;
    return atomic_load_explicit(&link->posted_work, memory_order_relaxed) > WORTH_SPINNING_FOR
               ? FAR_POLL_LATER
               : FAR_POLL_SOON;
}

/* A new shared queue shows no pollers, even if threads are polling the link. That costs extra
 * doorbells, but loses no wake-up. */
void far_local_attend(void *context, bool attending)
{
    far_local_link *link = context;
    far_end *end = &link->end;
    far_read_lock(&end->use);
    far_lock(&end->lock);
    link->attendants += attending ? 1 : UINT32_MAX;
    bool last = !link->attendants;
    if (end->up)
        atomic_store(&end->lane->initiator.attended, link->attendants);
    bool missed = last && has_answer(link);
    far_unlock(&end->lock);
    far_read_unlock(&end->use);
    if (missed)
        far_local_reap(link);
}

/* ---- Stopping ---- */

/* Returns whether the slot's chunk can be handed back now, and sets the status to hand it back
 * with. A stopped read always can, because it changes nothing at the owner and its payload stays in
 * the shared queue. The caller holds the endpoint's lock. */
static bool recall(far_local_link *link, far_slot *slot, far_status *status)
{
    far_order order = far_chunk_order(slot->chunk);
    uint32_t posted = FAR_REQUEST_POSTED;
    *status = FAR_ERR_CANCELLED;
    if (order == FAR_ORDER_GO)
        return false;
    if (atomic_compare_exchange_strong(&request_of(link, slot)->state, &posted,
                                       FAR_REQUEST_RECALLED) ||
        slot->chunk->kind == FAR_CHUNK_READ || slot->chunk->flags & FAR_CHUNK_HARMLESS)
        return true;
    if (order != FAR_ORDER_ABANDON)
        return false;
    far_link_unsettle(link->link);
    slot->unsettled = true;
    *status = FAR_ERR_UNKNOWN_OUTCOME;
    return true;
}

static void collect(far_chunk **chunks, far_chunk *chunk, far_status status)
{
    chunk->scratch[0].number = status;
    chunk->next = *chunks;
    *chunks = chunk;
}

void far_local_sweep(void *context)
{
    far_local_link *link = context;
    far_end *end = &link->end;
    far_chunk *chunks = NULL;
    far_status status;
    if (link->fabric) {
        (void)far_fabric_poll(link);
        return;
    }
    far_local_reap(link);
    far_cuda_sweep(end);
    far_read_lock(&end->use);
    far_lock(&end->lock);
    for (uint32_t i = 0; end->up && link->posted && i < end->lane_units; i++) {
        far_slot *slot = &link->slots[i];
        if (slot->posted && slot->chunk && recall(link, slot, &status)) {
            collect(&chunks, slot->chunk, status);
            slot->chunk = NULL;
        }
    }
    far_unlock(&end->lock);
    far_read_unlock(&end->use);

    /* The core does not issue a parked chunk again if it has been stopped. */
    far_local_unpark(link);
    for (far_chunk *next; chunks; chunks = next) {
        next = chunks->next;
        far_chunk_done(chunks,
                       far_fail((far_status)chunks->scratch[0].number, "the transfer was stopped"));
    }
}

far_chunk *far_local_abandon_requests(far_local_link *link, unsigned *unsettled)
{
    far_lock(&link->end.lock);
    far_chunk *chunks = link->parked;
    for (uint32_t i = 0; link->slots && i < link->end.lane_units; i++) {
        *unsettled += link->slots[i].unsettled;
        if (link->slots[i].chunk)
            collect(&chunks, link->slots[i].chunk, FAR_ERR_PEER_LOST);
    }
    free(link->slots);
    link->slots = NULL;
    link->parked = NULL;
    free_units(link, 0, FAR_LANE_MOST_UNITS);
    link->urgent_put = link->bulk_put = 0;
    link->answers_taken = link->posted = 0;
    link->posted_work = 0;
    far_table_clear(&link->wanted);
    far_unlock(&link->end.lock);
    return chunks;
}
