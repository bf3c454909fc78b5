/* The steps of an operation whose GPU memory a card cannot reach. Here it passes through a stage of
 * the agent's pipeline, and at the owner through a leased buffer. */
#include "backends/rdma/initiator/rail.h"
#include "backends/rdma/room.h"

#include <farcopy/backend/array.h>

#include <stdlib.h>

#define STAGE_PAUSE (200 * FAR_MICROSECOND)

enum {
    LEASE_HEADER_BYTES = FAR_RDMA_HEADER_BYTES + 9,
    LEASE_BYTES = LEASE_HEADER_BYTES + FAR_RDMA_CHUNK_BLOCKS * FAR_RDMA_RANGE_BYTES,
};

/* ---- At the owner ---- */

/* `batch` is null for a request without ranges. */
static far_writer write_request(const far_rdma_op *op, far_rdma_kind kind, const far_batch *batch,
                                uint8_t *bytes)
{
    far_writer request =
        far_rdma_request_begin(op->rail, kind, bytes, batch ? LEASE_BYTES : LEASE_HEADER_BYTES);
    far_write_number(&request, (uint64_t)op->slot, 1);
    far_write_number(&request, op->lease, 8);
    for (uint32_t i = 0; batch && i < batch->count; i++) {
        const far_segment *each = &batch->segments[i];
        const far_region *region = batch->remote.regions[each->remote_region];
        far_write_number(&request, far_region_view_of(region)->key, 8);
        far_write_number(&request, each->remote, 8);
        far_write_number(&request, each->length, 4);
    }
    return request;
}

void far_rdma_slot_release(far_rdma_op *op)
{
    far_rdma_rail *rail = op->rail;
    if (!rail->for_messages && !op->scattering && op->attempt == rail->attempt &&
        rail->state == FAR_RDMA_RAIL_READY) {
        uint8_t bytes[LEASE_HEADER_BYTES];
        far_writer request = write_request(op, FAR_RDMA_RELEASE, NULL, bytes);
        /* If this is lost, the slot's next lease or its expiry ends the lease. */
        (void)far_control_send(rail->link->control, bytes, request.used, 0, NULL, NULL);
    }
    rail->slots[op->slot] = NULL;
    rail->rescan = true;
    op->slot = -1;
}

static void on_leased(far_rdma_question *question, far_status status, far_reader *reply)
{
    far_rdma_op *op = question->op;
    if (!op)
        return;
    if (status == FAR_OK) {
        op->leased_buffer = far_rdma_place_read(reply);
        if (reply->failed)
            status = FAR_FAIL(FAR_ERR_PROTOCOL, "the answer to a lease is malformed");
    }
    if (status != FAR_OK) {
        far_rdma_op_end(op, status == FAR_ERR_BUSY ? FAR_PENDING : status);
        return;
    }
    op->leased = true;
    far_rdma_op_move(op, &op->rail->waiting);
    far_rdma_op_advance(op);
}

far_status far_rdma_lease_begin(far_rdma_op *op, const far_batch *batch)
{
    far_rdma_rail *rail = op->rail;
    int slot = 0;
    while (slot < FAR_RDMA_LEASE_SLOTS && rail->slots[slot])
        slot++;
    if (slot == FAR_RDMA_LEASE_SLOTS)
        return FAR_PENDING;
    rail->slots[slot] = op;
    op->slot = slot;
    op->lease = ++rail->sequence;
    uint8_t bytes[LEASE_BYTES];
    far_writer request =
        write_request(op, FAR_RDMA_LEASE, op->chunk->kind == FAR_CHUNK_READ ? batch : NULL, bytes);
    return far_rdma_ask(rail, &request, FAR_RDMA_PLACE_BYTES, on_leased, op);
}

void far_rdma_scatter_abandon(far_rdma_op *op)
{
    uint8_t bytes[LEASE_HEADER_BYTES];
    far_writer request = write_request(op, FAR_RDMA_RELEASE, NULL, bytes);
    far_control *control = op->rail->link->control;
    far_chunk_queue in_doubt = {0};
    far_chunk_push(&in_doubt, far_rdma_op_detach(op));
    far_control_fence(control, &in_doubt, bytes, request.used, 0);
}

/* An error may be the control channel's, which leaves open whether the owner is still copying. */
static void on_scattered(far_rdma_question *question, far_status status, far_reader *reply)
{
    (void)reply;
    far_rdma_op *op = question->op;
    if (op && status == FAR_OK) {
        far_rdma_op_end(op, FAR_OK);
    } else if (op) {
        if (status != FAR_ERR_BUSY)
            far_chunk_set_outcome(op->chunk, status);
        far_rdma_scatter_abandon(op);
    }
}

void far_rdma_scatter_there(far_rdma_op *op)
{
    far_rdma_batch room;
    uint8_t bytes[LEASE_BYTES];
    far_writer request =
        write_request(op, FAR_RDMA_SCATTER, far_rdma_resolve(op->chunk, &room), bytes);
    far_status status = far_chunk_order(op->chunk) == FAR_ORDER_GO
                            ? far_rdma_ask(op->rail, &request, 0, on_scattered, op)
                            : far_fail(FAR_ERR_CANCELLED, "the transfer was stopped");
    if (status == FAR_OK)
        op->scattering = true;
    else
        far_rdma_op_end(op, status);
}

/* ---- Here, without the lock ---- */

static void on_copied(far_stage *stage, far_status status)
{
    far_rdma_op *op = stage->context;
    far_regions_leave(op->staged_regions);
    far_rdma_op_return(op, status, op->chunk->kind == FAR_CHUNK_READ);
}

static far_status add_segments(far_stage *stage, const far_batch *batch)
{
    size_t position = 0;
    for (const far_segment *each = batch->segments; each < batch->segments + batch->count; each++) {
        FAR_TRY(far_stage_add(stage, far_region_view_of(batch->local.regions[each->local_region]),
                              each->local, position, each->length));
        position += each->length;
    }
    return FAR_OK;
}

/* Unless this fails, the pipeline's thread returns the operation. */
static far_status begin_copy(far_rdma_op *op)
{
    far_rdma_batch room;
    const far_batch *batch = far_rdma_resolve(op->chunk, &room);
    if (!op->staged_regions && !(op->staged_regions = malloc(sizeof *op->staged_regions)))
        return FAR_FAIL_MEMORY("a chunk");
    op->staged_regions->count = batch->local.count;
    memcpy(op->staged_regions->regions, batch->local.regions, batch->local.count * sizeof(void *));
    FAR_TRY(far_regions_enter(&batch->local));
    far_status status = add_segments(op->stage, batch);
    if (status != FAR_OK) {
        far_regions_leave(&batch->local);
        return status;
    }
    op->stage->context = op;
    (op->chunk->kind == FAR_CHUNK_WRITE ? far_stage_gather : far_stage_scatter)(op->stage);
    far_stage_on_completion(op->stage, on_copied);
    return FAR_OK;
}

/* The stage's slab takes the place of the operation's regions as its one hold. */
static far_status hold_stage(far_rdma_op *op)
{
    far_cache_request slab = far_stage_slab_range(op->stage);
    far_registration *cached;
    FAR_TRY(FAR_RESERVE(op->holds, op->hold_capacity, 1));
    far_status status;
    do
        status = far_cache_acquire(&op->rail->domain->registrar, &slab, &cached);
    while (far_rdma_pins_evict(op->rail->domain, status, slab.length, far_now()));
    FAR_TRY(status);
    op->holds[op->hold_count++] =
        (far_rdma_hold){.pieces = cached->handle,
                        .offset = (uintptr_t)op->stage->bytes - cached->address,
                        .cached = cached};
    return FAR_OK;
}

static void fill_stage(far_task *task)
{
    far_rdma_op *op = FAR_CONTAINER(task, far_rdma_op, task);
    far_status status = hold_stage(op);
    if (status == FAR_OK && op->chunk->kind == FAR_CHUNK_WRITE &&
        (status = begin_copy(op)) == FAR_OK)
        return;
    far_rdma_op_return(op, status, false);
}

static void drain_stage(far_task *task)
{
    far_rdma_op *op = FAR_CONTAINER(task, far_rdma_op, task);
    far_status status = begin_copy(op);
    if (status != FAR_OK)
        far_rdma_op_return(op, status, true);
}

/* ---- Here, under the lock ---- */

far_status far_rdma_stage_begin(far_rdma_op *op)
{
    far_rdma *rdma = op->rail->link->rdma;
    far_stage *stage;
    far_status status = far_stage_acquire(far_agent_staging(rdma->agent), op->chunk->bytes,
                                          op->chunk->bytes, &stage);
    if (status == FAR_PENDING)
        far_loop_defer(rdma->loop, &op->rail->waiter.task, STAGE_PAUSE);
    FAR_TRY(status);
    op->stage = stage;
    op->unreachable = false;
    far_rdma_op_lend(op, fill_stage);
    return FAR_OK;
}

void far_rdma_scatter_here(far_rdma_op *op)
{
    if (op->slot >= 0)
        far_rdma_slot_release(op);
    far_rdma_op_lend(op, drain_stage);
}
