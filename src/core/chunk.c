#include "core/chunk.h"

#include "core/route.h"
#include "core/substitute.h"
#include "core/transfer.h"

#include <farcopy/backend/array.h>
#include <farcopy/backend/whole_chunk.h>

#include <stdio.h>

far_order far_chunk_order(const far_chunk *chunk)
{
    return atomic_load(&far_work_item_of(chunk)->transfer->run.order);
}

uint64_t far_chunk_metadata_epoch(const far_chunk *chunk)
{
    return far_work_item_of(chunk)->transfer->run.metadata_epoch;
}

bool far_chunk_resolve_flush(const far_chunk *chunk, far_cursor *cursor, far_batch *batch)
{
    far_transfer *transfer = far_work_item_of(chunk)->transfer;
    far_work_item whole = {{.kind = FAR_CHUNK_WRITE, .bytes = transfer->bytes},
                           .transfer = transfer};
    return far_chunk_resolve(&whole.chunk, cursor, UINT32_MAX, batch);
}

uint64_t far_chunk_posted_at(const far_chunk *chunk)
{
    return far_work_item_of(chunk)->transfer->run.posted_at;
}

uint64_t far_chunk_generation(const far_chunk *chunk)
{
    return far_work_item_of(chunk)->transfer->run.generation;
}

const far_window_op *far_chunk_window_op(const far_chunk *chunk)
{
    return far_transfer_window_op(far_work_item_of(chunk)->transfer);
}

/* The caller holds the transfer's lock, and has already saved this thread's error message, which
 * this may overwrite. */
static void record_failure(far_transfer *transfer, far_failure failure)
{
    far_run_state *run = &transfer->run;
    far_failure *last = run->failure_count ? &transfer->failures[run->failure_count - 1] : NULL;
    if (failure.first == failure.end)
        return;
    if (last && last->end == failure.first && last->status == failure.status)
        last->end = failure.end;
    else if (FAR_RESERVE(transfer->failures, transfer->failure_capacity, run->failure_count + 1) ==
             FAR_OK)
        transfer->failures[run->failure_count++] = failure;
    else
        run->all_failed = true;
}

/* Fails some blocks of a chunk, with this thread's message, and lets the transfer go on. */
static void fail_blocks(far_work_item *item, far_failure failure, uint64_t bytes, bool in_doubt)
{
    far_transfer *transfer = item->transfer;
    far_run_state *run = &transfer->run;
    far_lock(&transfer->lock);
    item->failed_bytes += bytes;
    item->stale |= failure.status == FAR_ERR_STALE;
    run->unknown |= in_doubt;
    /* Chunks end in any order. Naming the lowest block makes the message the same every time. */
    if (run->cause == FAR_OK || failure.first + 1 < run->named_block) {
        run->cause = failure.status;
        run->named_block = failure.first + 1;
        (void)snprintf(transfer->message, sizeof transfer->message, "block %" PRIu32 ": %s",
                       failure.first, far_last_error());
    }
    if (in_doubt)
        failure.status = FAR_ERR_UNKNOWN_OUTCOME;
    record_failure(transfer, failure);
    far_unlock(&transfer->lock);
}

void far_chunk_fail_range(far_chunk *chunk, uint64_t offset, uint64_t length, far_status status)
{
    far_work_item *item = far_work_item_of(chunk);
    if (offset >= chunk->bytes || !length)
        return;
    length = far_min(length, chunk->bytes - offset);
    far_failure failure = {far_work_item_block_at(item, offset),
                           far_work_item_block_at(item, offset + length - 1) + 1, status};
    fail_blocks(item, failure, length, false);
}

static void note_success(const far_work_item *item)
{
    far_run_state *run = &item->transfer->run;
    if (item->chunk.kind <= FAR_CHUNK_WRITE)
        atomic_fetch_add_explicit(
            &run->bytes_done, item->chunk.bytes - far_min(item->failed_bytes, item->chunk.bytes),
            memory_order_relaxed);
    else
        atomic_store_explicit(&run->phase_done, true, memory_order_relaxed);
    if (item->counted)
        atomic_fetch_add_explicit(&run->progress, 1, memory_order_relaxed);
}

/* Returns whether this failure is the one that stops the transfer. */
static bool note_failure(const far_work_item *item, far_status status)
{
    far_transfer *transfer = item->transfer;
    bool unknown = status == FAR_ERR_UNKNOWN_OUTCOME;
    far_lock(&transfer->lock);
    bool first = false;
    /* A chunk that is dropped on the way to another route is no failure of the transfer. */
    if (status != FAR_ERR_CANCELLED || !atomic_load(&transfer->run.rerouting))
        first = far_transfer_order_stop(transfer, unknown ? FAR_ERR_PEER_LOST : status);
    transfer->run.unknown |= unknown;
    record_failure(transfer, (far_failure){item->first_block, item->end_block, status});
    far_unlock(&transfer->lock);
    return first;
}

static void begin_rerouting(far_work_item *item)
{
    atomic_store(&item->transfer->run.rerouting, true);
    far_route_withdraw(item->route, item->transfer);
}

void far_chunk_done(far_chunk *chunk, far_status status)
{
    far_work_item *item = far_work_item_of(chunk);
    far_transfer *transfer = item->transfer;
    bool stops = false;
    if (FAR_UNLIKELY(status == FAR_ERR_STALE || (status == FAR_OK && item->stale)) &&
        far_substitutes_may_serve(item)) {
        atomic_store(&transfer->run.substituting, true);
        begin_rerouting(item);
        status = FAR_ERR_CANCELLED;
    }
    if (status == FAR_OK)
        note_success(item);
    else
        stops = note_failure(item, status);
    far_route_finish(item, status);
    if (stops)
        far_transfer_halt(transfer);
    far_transfer_drop(transfer);
}

void far_chunk_retry(far_chunk *chunk)
{
    if (!far_route_retry(far_work_item_of(chunk)))
        far_chunk_done(chunk, FAR_ERR_CANCELLED);
}

void far_chunk_reroute(far_chunk *chunk)
{
    begin_rerouting(far_work_item_of(chunk));
    far_chunk_done(chunk, FAR_ERR_CANCELLED);
}

void far_chunk_reroute_with(far_chunk *chunk, uint32_t hint)
{
    atomic_fetch_or(&far_work_item_of(chunk)->transfer->run.hint, hint);
    far_chunk_reroute(chunk);
}

/* ---- Chunks that are whole transfers ---- */

bool far_chunk_block(const far_chunk *chunk, uint32_t number, far_block_pair *pair)
{
    const far_transfer *transfer = far_work_item_of(chunk)->transfer;
    if (number >= transfer->blocks)
        return false;
    far_place local =
        far_list_place(transfer->local, far_index_at(transfer->local_indices, number));
    far_place remote =
        far_list_place(transfer->remote, far_index_at(transfer->remote_indices, number));
    *pair = (far_block_pair){local.region, remote.region, local.offset, remote.offset,
                             local.run->length};
    return true;
}

void far_chunk_note_progress(far_chunk *chunk)
{
    atomic_fetch_add_explicit(&far_work_item_of(chunk)->transfer->run.progress, 1,
                              memory_order_relaxed);
}

void far_chunk_fail_block(far_chunk *chunk, uint32_t number, far_status status, bool in_doubt)
{
    far_block_pair pair;
    if (far_chunk_block(chunk, number, &pair))
        fail_blocks(far_work_item_of(chunk), (far_failure){number, number + 1, status}, pair.length,
                    in_doubt);
}

void far_chunk_explain_timeout(far_chunk *chunk)
{
    far_transfer *transfer = far_work_item_of(chunk)->transfer;
    far_lock(&transfer->lock);
    if (transfer->run.cause == FAR_ERR_TIMEOUT) {
        far_fail(FAR_ERR_TIMEOUT, "%s; %s", transfer->message, far_last_error());
        (void)snprintf(transfer->message, sizeof transfer->message, "%s", far_last_error());
    }
    far_unlock(&transfer->lock);
}
