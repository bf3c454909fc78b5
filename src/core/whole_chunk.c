#include <farcopy/backend/whole_chunk.h>

#include "core/transfer.h"

#include <stdio.h>

static const far_list_run *locate(const far_list *list, uint32_t index, far_region **region,
                                  uint64_t *offset)
{
    const far_list_run *run = far_list_run_of(list, index);
    *region = list->regions[run->region];
    *offset = run->offset + (index - run->first) * run->stride;
    return run;
}

bool far_chunk_block(const far_chunk *chunk, uint32_t number, far_block_pair *pair)
{
    const far_transfer *transfer = far_work_item_of(chunk)->transfer;
    if (number >= transfer->blocks)
        return false;
    const far_list_run *run = locate(transfer->local, far_index_at(transfer->local_indices, number),
                                     &pair->local, &pair->local_offset);
    pair->length = run->length;
    locate(transfer->remote, far_index_at(transfer->remote_indices, number), &pair->remote,
           &pair->remote_offset);
    return true;
}

void far_chunk_note_progress(far_chunk *chunk)
{
    atomic_fetch_add_explicit(&far_work_item_of(chunk)->transfer->run.progress, 1,
                              memory_order_relaxed);
}

void far_chunk_fail_block(far_chunk *chunk, uint32_t number, far_status status, bool in_doubt)
{
    far_work_item *item = far_work_item_of(chunk);
    far_transfer *transfer = item->transfer;
    far_run_state *run = &transfer->run;
    far_block_pair pair;
    if (!far_chunk_block(chunk, number, &pair))
        return;

    far_lock(&transfer->lock);
    item->failed_bytes += pair.length;
    item->stale |= status == FAR_ERR_STALE;
    run->unknown |= in_doubt;
    if (run->cause == FAR_OK) {
        run->cause = status;
        (void)snprintf(transfer->message, sizeof transfer->message, "block %" PRIu32 ": %s", number,
                       far_last_error());
    }
    far_transfer_record_failure(
        transfer, (far_failure){number, number + 1, in_doubt ? FAR_ERR_UNKNOWN_OUTCOME : status});
    far_unlock(&transfer->lock);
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
