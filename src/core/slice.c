#include "core/chunk.h"

#include "core/link.h"
#include "core/route.h"
#include "core/transfer.h"

/* A long block is cut at multiples of this, which keeps direct file I/O aligned. */
#define CUT_UNIT (4 * FAR_KIB)

static uint64_t length_of(const far_transfer *transfer, uint32_t block)
{
    return far_list_run_of(transfer->local, far_index_at(transfer->local_indices, block))->length;
}

/* Each of these two takes whole blocks, or else a part of one, and moves the slicer on. */
static void cut_even(const far_transfer *transfer, far_slicer *slicer, uint64_t max_bytes,
                     uint64_t max_blocks, far_chunk *chunk)
{
    uint64_t rest = transfer->length - slicer->offset;
    if (rest > max_bytes) {
        chunk->blocks = 1;
        chunk->bytes = max_bytes;
        slicer->offset += max_bytes;
        return;
    }
    uint64_t more = far_min(max_blocks, transfer->blocks - slicer->block) - 1;
    if (more * transfer->length > max_bytes - rest)
        more = (max_bytes - rest) / transfer->length;
    chunk->blocks = 1 + more;
    chunk->bytes = rest + more * transfer->length;
    slicer->block += (uint32_t)chunk->blocks;
    slicer->offset = 0;
}

static void cut_mixed(const far_transfer *transfer, far_slicer *slicer, uint64_t max_bytes,
                      uint64_t max_blocks, far_chunk *chunk)
{
    while (slicer->block < transfer->blocks && chunk->blocks < max_blocks) {
        uint64_t rest = length_of(transfer, slicer->block) - slicer->offset;
        if (rest > max_bytes - chunk->bytes) {
            if (chunk->bytes == 0) {
                chunk->blocks = 1;
                chunk->bytes = max_bytes;
                slicer->offset += max_bytes;
            }
            return;
        }
        chunk->blocks += rest > 0;
        chunk->bytes += rest;
        slicer->block++;
        slicer->offset = 0;
    }
}

static void cut_data(far_transfer *transfer, uint64_t max_bytes, uint64_t max_blocks,
                     far_work_item *item)
{
    far_slicer *slicer = &transfer->run.slicer;
    item->chunk.kind = (far_chunk_kind)transfer->operation;
    item->first_block = slicer->block;
    item->first_offset = slicer->offset;
    if (max_bytes > CUT_UNIT && !slicer->small)
        max_bytes -= max_bytes % CUT_UNIT;
    if (transfer->length == FAR_MIXED_LENGTHS)
        cut_mixed(transfer, slicer, max_bytes, max_blocks, &item->chunk);
    else
        cut_even(transfer, slicer, max_bytes, max_blocks, &item->chunk);
    item->end_block = slicer->block + (slicer->offset > 0);

    slicer->bytes += item->chunk.bytes;
    slicer->finished = slicer->bytes == transfer->bytes;
    if (slicer->finished)
        slicer->block = transfer->blocks; /* past any empty ones */
}

/* Under the route's lock. */
static void number_notification(far_route *route, far_work_item *item)
{
    item->chunk.number = atomic_fetch_add(&route->link->last_number, 1) + 1;
    far_dlist_append(&route->unconfirmed, &item->unconfirmed);
    item->chunk.floor =
        FAR_CONTAINER(route->unconfirmed.next, far_work_item, unconfirmed)->chunk.number;
}

void far_slice(far_transfer *transfer, far_route *route, uint64_t max_bytes, uint64_t max_blocks,
               far_work_item *item)
{
    *item = (far_work_item){.transfer = transfer, .route = route};
    far_chunk *chunk = &item->chunk;
    chunk->transfer = (uintptr_t)transfer;
    chunk->flags = (transfer->run.slicer.small ? FAR_CHUNK_URGENT : 0) |
                   (transfer->bytes >= FAR_LARGE_BYTES ? FAR_CHUNK_LARGE : 0) |
                   (transfer->flags & FAR_TRANSFER_DURABLE ? FAR_CHUNK_DURABLE : 0);
    if (transfer->run.phase == FAR_PHASE_DATA) {
        cut_data(transfer, max_bytes, max_blocks, item);
        return;
    }
    transfer->run.slicer.finished = true;
    if (transfer->run.phase == FAR_PHASE_FLUSH) {
        chunk->kind = FAR_CHUNK_FLUSH;
        item->end_block = transfer->blocks;
        return;
    }
    chunk->kind = transfer->calls ? FAR_CHUNK_CALL : FAR_CHUNK_NOTIFY;
    chunk->message = transfer->notification ? transfer->notification : "";
    chunk->bytes = transfer->notification_length;
    chunk->flags |= transfer->outbox ? FAR_CHUNK_HARMLESS : 0;
    if (transfer->calls) {
        chunk->flags |= transfer->repeatable ? FAR_CHUNK_REPEATABLE : 0;
        chunk->reply = transfer->reply;
        chunk->reply_length = transfer->reply_length;
    } else if (transfer->outbox) {
        chunk->flags |= FAR_CHUNK_UNCONFIRMED;
    } else {
        number_notification(route, item);
    }
}

uint32_t far_work_item_block_at(const far_work_item *item, uint64_t byte)
{
    const far_transfer *transfer = item->transfer;
    uint32_t block = item->first_block;
    byte += item->first_offset;
    if (transfer->length != FAR_MIXED_LENGTHS)
        return block + (uint32_t)(byte / transfer->length);
    for (; byte >= length_of(transfer, block); block++)
        byte -= length_of(transfer, block);
    return block;
}

/* ---- Segments ---- */

/* Finds each region's entry in a batch's table. Two regions whose indices in the list share their
 * low byte evict each other, which costs a second entry and nothing else. */
struct side {
    const far_list *list;
    const uint32_t *indices;
    far_region_table *table;
    uint8_t entries[FAR_BATCH_REGIONS];
};

static inline bool locate(struct side *side, uint32_t block, uint64_t *offset, uint16_t *entry,
                          uint64_t *length)
{
    uint32_t index = far_index_at(side->indices, block);
    const far_list_run *run = far_list_run_of(side->list, index);
    far_region *region = side->list->regions[run->region];
    far_region_table *table = side->table;
    uint8_t *known = &side->entries[run->region % FAR_BATCH_REGIONS];
    *offset = run->offset + (index - run->first) * run->stride;
    *length = run->length;
    if (*known >= table->count || table->regions[*known] != region) {
        if (!run->length)
            return true;
        if (table->count == FAR_BATCH_REGIONS)
            return false;
        *known = (uint8_t)table->count;
        table->regions[table->count++] = region;
    }
    *entry = *known;
    return true;
}

static inline bool continues(const far_segment *last, const far_segment *next)
{
    return last->local + last->length == next->local &&
           last->remote + last->length == next->remote &&
           last->local_region == next->local_region && last->remote_region == next->remote_region;
}

static void resolve_any(const far_transfer *transfer, far_cursor *at, uint64_t end,
                        far_batch *batch)
{
    struct side local = {transfer->local, transfer->local_indices, &batch->local, {0}};
    struct side remote = {transfer->remote, transfer->remote_indices, &batch->remote, {0}};
    far_segment *segments = batch->segments;
    far_cursor cursor = *at;
    uint32_t count = batch->count;
    while (cursor.bytes < end && count < batch->capacity) {
        far_segment next = {0};
        uint64_t length;
        if (!locate(&local, (uint32_t)cursor.block, &next.local, &next.local_region, &length) ||
            !locate(&remote, (uint32_t)cursor.block, &next.remote, &next.remote_region, &length))
            break;
        next.local += cursor.offset;
        next.remote += cursor.offset;
        next.length = (uint32_t)far_min(length - cursor.offset, end - cursor.bytes);
        if (count && continues(&segments[count - 1], &next))
            segments[count - 1].length += next.length;
        else if (next.length)
            segments[count++] = next;

        cursor.bytes += next.length;
        cursor.offset += next.length;
        if (cursor.offset == length) {
            cursor.block++;
            cursor.offset = 0;
        }
    }
    batch->count = count;
    *at = cursor;
}

/* The commonest case, at a few cycles a block: whole blocks of two lists of one run each. */
static void resolve_strided(const far_transfer *transfer, far_cursor *cursor, uint64_t end,
                            far_batch *batch)
{
    const far_list_run local = transfer->local->runs[0];
    const far_list_run remote = transfer->remote->runs[0];
    const uint32_t *local_indices = transfer->local_indices;
    const uint32_t *remote_indices = transfer->remote_indices;
    const uint32_t length = (uint32_t)local.length;
    const uint32_t capacity = batch->capacity;
    far_segment *segments = batch->segments;
    uint32_t count = 0;
    uint32_t block = (uint32_t)cursor->block;
    uint64_t left = end - cursor->bytes;
    uint64_t local_end = UINT64_MAX;
    uint64_t remote_end = UINT64_MAX;
    for (; left >= length && count < capacity; block++, left -= length) {
        uint64_t ours = local.offset + far_index_at(local_indices, block) * local.stride;
        uint64_t theirs = remote.offset + far_index_at(remote_indices, block) * remote.stride;
        if (FAR_UNLIKELY(ours == local_end && theirs == remote_end))
            segments[count - 1].length += length;
        else
            segments[count++] = (far_segment){ours, theirs, length, 0, 0};
        local_end = ours + length;
        remote_end = theirs + length;
    }
    batch->count = count;
    batch->local.count = batch->remote.count = 1;
    batch->local.regions[0] = transfer->local->regions[0];
    batch->remote.regions[0] = transfer->remote->regions[0];
    cursor->block = block;
    cursor->bytes = end - left;
}

bool far_chunk_resolve(const far_chunk *chunk, far_cursor *cursor, uint64_t max_bytes,
                       far_batch *batch)
{
    const far_work_item *item = far_work_item_of(chunk);
    const far_transfer *transfer = item->transfer;
    uint64_t begin = cursor->bytes;
    batch->count = batch->local.count = batch->remote.count = 0;
    batch->bytes = 0;
    if (begin >= chunk->bytes || chunk->kind > FAR_CHUNK_WRITE)
        return false;
    if (begin == 0) {
        cursor->block = item->first_block;
        cursor->offset = item->first_offset;
    }

    uint64_t end = begin + far_min(max_bytes, chunk->bytes - begin);
    if (transfer->local->run_count == 1 && transfer->remote->run_count == 1 && !cursor->offset &&
        transfer->length <= end - begin)
        resolve_strided(transfer, cursor, end, batch);
    if (cursor->bytes < end && batch->count < batch->capacity)
        resolve_any(transfer, cursor, end, batch);
    batch->bytes = cursor->bytes - begin;
    return true;
}

far_region *const *far_chunk_remote_regions(const far_chunk *chunk, size_t *count)
{
    const far_list *list = far_work_item_of(chunk)->transfer->remote;
    *count = list->region_count;
    return list->regions;
}
