#include "core/chunk.h"

#include "core/transfer.h"

#include <farcopy/backend/picks.h>

/* With fewer, describing the runs would take longer, and more room, than the segments. */
#define LEAST_BLOCKS 1024

#define STRETCH 128 /* indices that are likely to lie in one run */

_Static_assert(sizeof(far_picks) + 2 * sizeof(uint32_t) * LEAST_BLOCKS <=
                   LEAST_BLOCKS * sizeof(far_segment),
               "picks and their indices fit where the segments would go");

static bool is_regular(const far_list *list)
{
    return list->blocks_per_run > 1 && list->run_count <= FAR_PICK_RUNS &&
           list->region_count <= FAR_BATCH_REGIONS;
}

static bool begins_with_neighbours(const far_list *list, const uint32_t *indices, uint32_t block)
{
    uint32_t index = far_index_at(indices, block);
    const far_list_run *run = far_list_run_of(list, index);
    return far_index_at(indices, block + 1) == index + 1 && run->stride == run->length;
}

/* Marks the run of each stretch's first index, and returns how many runs that is. An engine's
 * transfer touches every run, which shows so without a look at the other indices. */
static uint32_t sample_runs(const uint32_t *indices, uint32_t count, uint64_t inverse, bool *used)
{
    uint32_t marked = 0;
    for (uint32_t i = 0; i < count; i += STRETCH) {
        uint32_t run = far_pick_run_of(inverse, indices[i]);
        marked += !used[run];
        used[run] = true;
    }
    return marked;
}

/* Marks the runs that sample_runs has missed. Indices mostly come run by run. A stretch that stays
 * in one takes a loop that vectorizes: an index outside it sets the top bit. */
static void mark_runs(const uint32_t *indices, uint32_t count, uint64_t inverse, uint32_t per_run,
                      bool *used)
{
    for (uint32_t done = 0; done < count; done += STRETCH) {
        uint32_t end = (uint32_t)far_min(done + STRETCH, count);
        uint32_t first = far_pick_run_of(inverse, indices[done]) * per_run;
        uint32_t outside = per_run;
        for (size_t i = done; i < end; i++)
            outside |= (indices[i] - first) | (first + per_run - 1 - indices[i]);
        for (uint32_t i = done; outside >> 31 && i < end; i++)
            used[far_pick_run_of(inverse, indices[i])] = true;
    }
}

/* Only the regions that the chunk touches may be entered or checked. */
static void describe(const far_list *list, const uint32_t *indices, uint32_t count,
                     far_pick_list *picked, far_region_table *table)
{
    uint64_t inverse = UINT64_MAX / list->blocks_per_run + 1;
    bool used[FAR_PICK_RUNS] = {0};
    uint16_t entries[FAR_BATCH_REGIONS] = {0}; /* 1 + the place in the table */
    if (sample_runs(indices, count, inverse, used) < list->run_count)
        mark_runs(indices, count, inverse, list->blocks_per_run, used);

    picked->inverse = inverse;
    picked->per_run = list->blocks_per_run;
    picked->run_count = (uint32_t)list->run_count;
    table->count = 0;
    for (uint32_t i = 0; i < picked->run_count; i++) {
        const far_list_run *run = &list->runs[i];
        picked->runs[i] = (far_pick_run){0};
        if (!used[i])
            continue;
        if (!entries[run->region]) {
            table->regions[table->count++] = list->regions[run->region];
            entries[run->region] = (uint16_t)table->count;
        }
        picked->runs[i] = (far_pick_run){
            run->offset, run->stride, (uint32_t)far_min(picked->per_run, list->blocks - run->first),
            entries[run->region] - 1U};
    }
}

static const uint32_t *expand_indices(const uint32_t *indices, uint32_t first, uint32_t count,
                                      uint32_t *room)
{
    if (indices)
        return indices + first;
    for (uint32_t i = 0; i < count; i++)
        room[i] = first + i;
    return room;
}

bool far_chunk_pick(const far_chunk *chunk, far_picks *picks, const uint32_t **indices,
                    uint32_t *room, far_batch *batch)
{
    const far_work_item *item = far_work_item_of(chunk);
    const far_transfer *transfer = item->transfer;
    uint32_t first = item->first_block;
    uint32_t count = (uint32_t)chunk->blocks;
    if (count < LEAST_BLOCKS || transfer->length == FAR_MIXED_LENGTHS ||
        chunk->bytes != count * transfer->length || !is_regular(transfer->local) ||
        !is_regular(transfer->remote))
        return false;
    /* Segments merge neighbours. */
    if (begins_with_neighbours(transfer->local, transfer->local_indices, first) &&
        begins_with_neighbours(transfer->remote, transfer->remote_indices, first))
        return false;

    indices[FAR_PICK_LOCAL] = expand_indices(transfer->local_indices, first, count, room);
    indices[FAR_PICK_REMOTE] = expand_indices(transfer->remote_indices, first, count, room + count);
    describe(transfer->local, indices[FAR_PICK_LOCAL], count, &picks->lists[FAR_PICK_LOCAL],
             &batch->local);
    describe(transfer->remote, indices[FAR_PICK_REMOTE], count, &picks->lists[FAR_PICK_REMOTE],
             &batch->remote);
    picks->length = (uint32_t)transfer->length;
    batch->count = count;
    batch->bytes = chunk->bytes;
    return true;
}
