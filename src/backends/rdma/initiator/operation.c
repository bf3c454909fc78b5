/* An operation takes one chunk through these steps. Those in brackets are only for GPU memory that
 * is staged or remappable:
 *
 *   keys and pins -> [lease, stage] -> post -> reap -> [scatter; check that the pages are current]
 */
#include "backends/rdma/initiator/rail.h"

#include <farcopy/backend/array.h>

#include <stdlib.h>

far_batch *far_rdma_resolve(const far_chunk *chunk, far_rdma_batch *room)
{
    far_cursor cursor = {0};
    room->batch.segments = room->segments;
    room->batch.capacity = FAR_RDMA_CHUNK_BLOCKS;
    (void)far_chunk_resolve(chunk, &cursor, chunk->bytes, &room->batch); /* it is never empty */
    return &room->batch;
}

/* ---- Ending ---- */

far_chunk *far_rdma_op_detach(far_rdma_op *op)
{
    far_rdma_rail *rail = op->rail;
    far_rdma_holds_release(op);
    if (FAR_UNLIKELY(op->question))
        op->question->op = NULL;
    if (FAR_UNLIKELY(op->stage))
        far_stage_release(op->stage);
    if (FAR_UNLIKELY(op->slot >= 0))
        far_rdma_slot_release(op);
    far_dlist_remove(&op->node);
    far_dlist_append(rail->spares.next, &op->node); /* in front, where it is reused first */
    return op->chunk;
}

void far_rdma_op_end(far_rdma_op *op, far_status outcome)
{
    if (outcome != FAR_OK)
        far_chunk_set_outcome(op->chunk, outcome);
    far_chunk_push(&op->rail->ended, far_rdma_op_detach(op));
}

/* Has the transfer routed again, so that its caller learns of the fallback or can forbid it. */
static void reroute(far_rdma_op *op, unsigned hints)
{
    op->chunk->scratch[0].number = hints;
    far_chunk_push(&op->rail->rerouted, far_rdma_op_detach(op));
}

void far_rdma_ops_free(far_dlist *spares)
{
    for (far_dlist *node; (node = far_dlist_pop(spares));) {
        far_rdma_op *op = far_rdma_op_at(node);
        free(op->work.requests);
        free(op->holds);
        free(op->checks);
        free(op->staged_regions);
        free(op);
    }
}

/* ---- Other threads ---- */

void far_rdma_op_lend(far_rdma_op *op, void (*run)(far_task *))
{
    far_dlist_remove(&op->node);
    atomic_fetch_add(&op->rail->link->helpers, 1);
    op->task = (far_task){.run = run};
    far_work_queue_add(&op->rail->link->rdma->buffering, &op->task);
}

void far_rdma_op_return(far_rdma_op *op, far_status status, bool has_ended)
{
    far_rdma_rail *rail = op->rail;
    far_rdma_link *link = rail->link;
    far_lock(&rail->lock);
    if (status != FAR_OK || has_ended) {
        far_rdma_op_end(op, status);
    } else {
        far_dlist_append(&rail->waiting, &op->node);
        far_rdma_op_advance(op);
    }
    far_rdma_rail_unlock(rail);
    far_gate_leave(&link->helpers);
}

static void pin_unregistered(far_task *task)
{
    far_rdma_op *op = FAR_CONTAINER(task, far_rdma_op, task);
    far_status status = far_rdma_holds_pin(op);
    op->unreachable = status == FAR_ERR_UNSUPPORTED;
    far_rdma_op_return(op, op->unreachable ? FAR_OK : status, false);
}

/* ---- Requests ---- */

static far_status add_request(far_rdma_op *op, size_t *count, far_rdma_request request)
{
    FAR_TRY(FAR_RESERVE(op->work.requests, op->request_capacity, *count + 1));
    op->work.requests[(*count)++] = request;
    return FAR_OK;
}

/* A segment is split where it crosses from one registration into the next, on either side. No piece
 * is shorter than a chunk, so that happens at most once on each. */
static far_status add_segments(far_rdma_op *op, const far_batch *batch,
                               const far_rdma_key *const *keys, size_t *count)
{
    const far_rdma_rail *rail = op->rail;
    const unsigned local_bits = rail->domain->port->address.piece_bits;
    const unsigned remote_bits = rail->link->remote_ports[rail->remote_port].piece_bits;
    const uint64_t local_size = UINT64_C(1) << local_bits;
    const uint64_t remote_size = UINT64_C(1) << remote_bits;
    const far_rdma_hold *holds = op->holds;
    FAR_TRY(FAR_RESERVE(op->work.requests, op->request_capacity, 3 * (size_t)batch->count));
    far_rdma_request *next = op->work.requests;
    for (const far_segment *each = batch->segments, *end = each + batch->count; each < end;
         each++) {
        const far_rdma_memory *ours = holds[each->local_region].pieces;
        const far_rdma_place *theirs = keys[each->remote_region]->pieces;
        uint64_t local = holds[each->local_region].offset + each->local;
        uint64_t remote = each->remote;
        if (local + each->length <= local_size && remote + each->length <= remote_size) {
            *next++ = (far_rdma_request){far_rdma_place_at(ours->local, local),
                                         far_rdma_place_at(*theirs, remote), each->length};
            continue;
        }
        for (uint64_t left = each->length, length; left; left -= length) {
            uint64_t here = local & (local_size - 1);
            uint64_t there = remote & (remote_size - 1);
            length = far_min(left, far_min(local_size - here, remote_size - there));
            *next++ = (far_rdma_request){far_rdma_place_at(ours[local >> local_bits].local, here),
                                         far_rdma_place_at(theirs[remote >> remote_bits], there),
                                         (uint32_t)length};
            local += length;
            remote += length;
        }
    }
    *count = (size_t)(next - op->work.requests);
    return FAR_OK;
}

/* Returns whether `*seen`, a set of GPUs, lacked the region's GPU, and adds it. */
static bool is_new_gpu(const far_region *region, uint64_t *seen)
{
    unsigned device = (unsigned)far_region_view_of(region)->device;
    uint64_t bit = device < 64 ? UINT64_C(1) << device : 0;
    bool is_new = !(*seen & bit);
    *seen |= bit;
    return is_new;
}

/* A write is acknowledged once the owner's card has it, which may be before the owner's memory
 * does. A read from the same device cannot pass it on the bus, and costs no further round trip. */
static far_status flush_there(far_rdma_op *op, const far_region_table *regions,
                              const far_rdma_key *const *keys, size_t *count)
{
    far_rdma_place landing =
        far_rdma_place_at(op->rail->domain->scratch.local, FAR_RDMA_SINK_BYTES);
    if (op->leased || far_region_view_of(regions->regions[0])->kind != FAR_KIND_GPU)
        return add_request(op, count, (far_rdma_request){landing, op->rail->sink, 1});
    uint64_t seen = 0;
    for (uint32_t i = 0; i < regions->count; i++)
        if (is_new_gpu(regions->regions[i], &seen))
            FAR_TRY(add_request(op, count, (far_rdma_request){landing, keys[i]->flush, 1}));
    return FAR_OK;
}

/* A read's completion goes to host memory, and may overtake the bytes that go to a GPU. So the card
 * reads one of those bytes back, and sends it to the sink of the peer that it came from. */
static far_status flush_here(far_rdma_op *op, const far_batch *batch, size_t *count)
{
    if (op->stage || far_region_view_of(batch->local.regions[0])->kind != FAR_KIND_GPU)
        return FAR_OK;
    unsigned bits = op->rail->domain->port->address.piece_bits;
    uint64_t seen = 0;
    uint32_t next = 0; /* regions are numbered in the order of their first segments */
    for (const far_segment *each = batch->segments, *end = each + batch->count;
         each < end && next < batch->local.count; each++) {
        if (each->local_region != next || !is_new_gpu(batch->local.regions[next++], &seen))
            continue;
        const far_rdma_hold *hold = &op->holds[each->local_region];
        uint64_t at = hold->offset + each->local;
        far_rdma_place byte =
            far_rdma_place_at(hold->pieces[at >> bits].local, at & ((UINT64_C(1) << bits) - 1));
        FAR_TRY(add_request(op, count, (far_rdma_request){byte, op->rail->sink, 1}));
    }
    return FAR_OK;
}

static far_status list_checks(far_rdma_op *op, const far_region_table *regions,
                              const far_rdma_key *const *keys)
{
    for (uint32_t i = 0; i < regions->count; i++) {
        if (!far_rdma_is_remappable(far_region_view_of(regions->regions[i])))
            continue;
        size_t used = far_max(op->check_length, FAR_RDMA_HEADER_BYTES);
        FAR_TRY(FAR_RESERVE(op->checks, op->check_capacity, used + 16));
        far_writer writer = {op->checks, op->check_capacity, used, false};
        far_write_number(&writer, keys[i]->region, 8);
        far_write_number(&writer, keys[i]->serial, 8);
        op->check_length = writer.used;
    }
    return FAR_OK;
}

/* A staged side is one buffer, in which the segments lie one after another. */
static void pack_segments(const far_rdma_op *op, far_batch *batch)
{
    uint64_t position = 0;
    for (far_segment *each = batch->segments; each < batch->segments + batch->count; each++) {
        if (op->stage)
            *each = (far_segment){position, each->remote, each->length, 0, each->remote_region};
        if (op->leased)
            *each = (far_segment){each->local, position, each->length, each->local_region, 0};
        position += each->length;
    }
    if (op->stage && op->leased) {
        batch->segments[0].length = (uint32_t)position;
        batch->count = 1;
    }
}

static far_status make_work(far_rdma_op *op, far_batch *batch, const far_rdma_key *const *keys)
{
    union {
        far_rdma_key key;
        uint8_t room[sizeof(far_rdma_key) + sizeof(far_rdma_place)];
    } buffer;
    const far_rdma_key *buffer_key = &buffer.key;
    if (FAR_UNLIKELY(op->stage || op->leased))
        pack_segments(op, batch);
    if (op->leased) {
        buffer.key.pieces[0] = op->leased_buffer;
        keys = &buffer_key;
    } else if (far_region_view_of(batch->remote.regions[0])->kind == FAR_KIND_GPU) {
        FAR_TRY(list_checks(op, &batch->remote, keys));
    }
    size_t count = 0;
    FAR_TRY(add_segments(op, batch, keys, &count));
    far_rdma_work *work = &op->work;
    work->count = (uint32_t)count;
    work->verb = op->chunk->kind == FAR_CHUNK_READ ? FAR_RDMA_READ : FAR_RDMA_WRITE;
    work->urgent = op->chunk->flags & FAR_CHUNK_URGENT;
    FAR_TRY(work->verb == FAR_RDMA_WRITE ? flush_there(op, &batch->remote, keys, &count)
                                         : flush_here(op, batch, &count));
    work->flushes = (uint32_t)count - work->count;
    far_rdma_op_move(op, &op->rail->ready);
    return FAR_OK;
}

/* ---- Before the post ---- */

static bool is_failure(far_status status)
{
    return status > FAR_PENDING && status != FAR_ERR_UNSUPPORTED && status != FAR_ERR_NOT_FOUND;
}

static unsigned hint_for(far_status status, const far_region_table *regions, unsigned staging)
{
    if (status != FAR_ERR_UNSUPPORTED)
        return 0;
    return far_region_view_of(regions->regions[0])->kind == FAR_KIND_GPU ? staging
                                                                         : FAR_RDMA_UNPINNABLE;
}

/* An operation that comes back from another thread has its holds already. */
static far_status need_holds(far_rdma_op *op, const far_region_table *regions)
{
    if (FAR_UNLIKELY(op->unreachable))
        return FAR_ERR_UNSUPPORTED;
    if (op->hold_count)
        return FAR_OK;
    far_status status = far_rdma_holds_take(op, regions);
    if (status != FAR_OK || !op->remappable || far_rdma_holds_are_current(op))
        return status;
    far_rdma_holds_release(op);
    op->rail->rescan = true; /* the outdated pins are closed, so the next try requests new ones */
    return FAR_PENDING;
}

/* Gives FAR_PENDING, with no region held, if the operation has to wait. */
static far_status prepare(far_rdma_op *op)
{
    far_rdma_batch room;
    far_batch *batch = far_rdma_resolve(op->chunk, &room);
    const far_rdma_key *keys[FAR_BATCH_REGIONS];
    far_status there = far_rdma_keys_find(op->rail, op->chunk, &batch->remote, keys);
    if (is_failure(there))
        return there;
    far_status here = op->stage ? FAR_OK : need_holds(op, &batch->local);
    if (is_failure(here))
        return here;
    if (here == FAR_OK && there == FAR_OK && !op->leased)
        return make_work(op, batch, keys);

    /* The local stage, which other peers need too, is taken when nothing waits for the owner. */
    unsigned hints = hint_for(here, &batch->local, FAR_RDMA_STAGE_HERE) |
                     hint_for(there, &batch->remote, FAR_RDMA_STAGE_THERE);
    bool waits = here == FAR_PENDING || there == FAR_PENDING;
    bool leases = hints & FAR_RDMA_STAGE_THERE && !op->leased;
    if (!op->stage && (waits || leases || here == FAR_ERR_UNSUPPORTED))
        far_rdma_holds_release(op);
    if (waits)
        return FAR_PENDING;
    if (hints & ~far_chunk_generation(op->chunk)) {
        reroute(op, hints);
        return FAR_OK;
    }
    if (leases)
        return far_rdma_lease_begin(op, batch);
    if (here == FAR_ERR_UNSUPPORTED)
        return far_rdma_stage_begin(op);
    if (here == FAR_OK)
        return make_work(op, batch, keys);
    far_rdma_op_lend(op, pin_unregistered);
    return FAR_OK;
}

/* Gives FAR_OK if the operation has left the waiting list. */
static far_status try_to_begin(far_rdma_op *op)
{
    far_rdma_rail *rail = op->rail;
    if (far_chunk_order(op->chunk) != FAR_ORDER_GO)
        return FAR_FAIL(FAR_ERR_CANCELLED, "the transfer was stopped");
    bool ready = rail->state == FAR_RDMA_RAIL_READY;
    if (op->attempt ? op->attempt != rail->attempt || !ready : !ready && rail->down) {
        far_rdma_op_end(op, FAR_PENDING);
        return FAR_OK;
    }
    if (!ready)
        return FAR_PENDING;
    FAR_TRY(far_control_admit(rail->link->control, op->chunk));
    op->attempt = rail->attempt;
    return rail->for_messages ? far_rdma_message_send(op) : prepare(op);
}

void far_rdma_op_advance(far_rdma_op *op)
{
    far_status status = try_to_begin(op);
    if (status > FAR_PENDING)
        far_rdma_op_end(op, status);
}

void far_rdma_op_accept(far_rdma_rail *rail, far_chunk *chunk)
{
    far_dlist *spare = far_dlist_pop(&rail->spares);
    far_rdma_op *op = spare ? far_rdma_op_at(spare) : calloc(1, sizeof *op);
    if (!op) {
        far_chunk_set_outcome(chunk, FAR_FAIL_MEMORY("a chunk"));
        far_chunk_push(&rail->ended, chunk);
        return;
    }
    op->rail = rail;
    op->chunk = chunk;
    op->attempt = op->waited_since = op->check_length = 0;
    op->question = NULL;
    op->stage = NULL;
    op->slot = -1;
    op->leased = op->scattering = op->unreachable = false;
    far_dlist_append(&rail->waiting, &op->node);
    far_rdma_op_advance(op);
}

/* ---- After the post ---- */

static void finish(far_rdma_op *op)
{
    if (op->stage && op->chunk->kind == FAR_CHUNK_READ)
        far_rdma_scatter_here(op);
    else
        far_rdma_op_end(op, FAR_OK);
}

/* The chunk may have reached pages that the owner has unmapped, and is then moved again. */
static void on_checked(far_rdma_question *question, far_status status, far_reader *reply)
{
    (void)reply;
    for (far_reader *asked = &question->body; status != FAR_OK && asked->left;) {
        far_rdma_key_forget(question->rail, far_read_number(asked, 8));
        (void)far_read_number(asked, 8);
    }
    if (question->op && status == FAR_OK)
        finish(question->op);
    else if (question->op)
        far_rdma_op_end(question->op, FAR_PENDING);
}

void far_rdma_op_completed(far_rdma_op *op)
{
    far_rdma_rail *rail = op->rail;
    rail->refusals = 0;
    rail->pause = 0;
    if (FAR_UNLIKELY(!atomic_load_explicit(&rail->link->has_worked, memory_order_relaxed)))
        atomic_store(&rail->link->has_worked, true);
    if (op->remappable && !far_rdma_holds_are_current(op)) {
        far_rdma_op_end(op, FAR_PENDING);
        return;
    }
    far_rdma_holds_release(op);
    if (op->stage && op->chunk->kind == FAR_CHUNK_WRITE) {
        far_stage_release(op->stage);
        op->stage = NULL;
    }
    if (op->leased && op->chunk->kind == FAR_CHUNK_WRITE) {
        far_rdma_scatter_there(op);
    } else if (op->check_length) {
        far_writer request =
            far_rdma_request_begin(rail, FAR_RDMA_CHECK, op->checks, op->check_length);
        request.used = op->check_length;
        far_status status = far_rdma_ask(rail, &request, 0, on_checked, op);
        if (status != FAR_OK)
            far_rdma_op_end(op, status);
    } else {
        finish(op);
    }
}
