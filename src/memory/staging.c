#include "memory/staging_internal.h"

#include "util/options.h"

#include <farcopy/backend/array.h>

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define LARGEST_SLAB (4 * FAR_MIB)
#define LEAST_SLABS 4
#define UNITS 64

/* Beyond its minimum size, a stage takes at most 1/SHARES of the free memory. */
#define SHARES 8

far_status far_staging_create(const far_agent_options *settings, const cpu_set_t *cpus,
                              far_staging **pool)
{
    far_staging *made = calloc(1, sizeof(*made));
    if (!made)
        return FAR_FAIL_MEMORY("a staging pool");
    made->slab_bytes = LARGEST_SLAB;
    while (LEAST_SLABS * made->slab_bytes > settings->staging_memory)
        made->slab_bytes /= 2;
    made->unit_bytes = far_max(made->slab_bytes / UNITS, (uint64_t)sysconf(_SC_PAGESIZE));
    made->memory = settings->staging_memory / made->slab_bytes * made->slab_bytes;
    made->multiprocessors = settings->gpu_multiprocessors ? settings->gpu_multiprocessors : FAR_OFF;
    made->spin = far_or_zero(settings->spin);
    made->cpus = cpus;
    far_dlist *lists[] = {&made->idle, &made->queued, &made->finished, &made->waiting,
                          &made->batches};
    for (size_t i = 0; i < FAR_COUNT(lists); i++)
        far_dlist_init(lists[i]);
    *pool = made;
    return FAR_OK;
}

void far_staging_destroy(far_staging *pool)
{
    if (!pool)
        return;
    far_staging_stop_thread(pool);
    far_cache_disown(&pool->pins);
    far_gpu_buffer_destroy(pool->pack_device, pool->pack_buffer, pool->twin_bytes);
    for (far_slab *slab; (slab = pool->slabs); free(slab)) {
        pool->slabs = slab->next;
        (void)munmap(slab->bytes, pool->slab_bytes);
    }
    for (far_dlist *node; (node = far_dlist_pop(&pool->idle));) {
        far_stage_slot *slot = FAR_CONTAINER(node, far_stage_slot, node);
        free(slot->pieces);
        free(slot->ranges);
        free(slot);
    }
    free(pool);
}

size_t far_staging_largest(const far_staging *pool)
{
    return pool->slab_bytes;
}

/* ---- Memory, under the lock ---- */

static uint64_t low_bits(size_t count)
{
    return UINT64_MAX >> (64 - count);
}

/* Returns the mask of the lowest `count` adjacent free units, or 0. */
static uint64_t find_units(const far_slab *slab, size_t count)
{
    uint64_t starts = slab->free_units;
    for (size_t i = 1; i < count && starts; i++)
        starts &= starts >> 1;
    return starts ? low_bits(count) << __builtin_ctzll(starts) : 0;
}

static far_status add_slab(far_staging *pool, far_slab **link)
{
    far_slab *slab = calloc(1, sizeof(*slab));
    void *bytes = slab ? mmap(NULL, pool->slab_bytes, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                       : MAP_FAILED;
    if (bytes == MAP_FAILED) {
        free(slab);
        return FAR_FAIL_MEMORY("a staging buffer");
    }
    /* Both hints only save work. Without the first, a fork would copy the pinned pages at once. */
    (void)madvise(bytes, pool->slab_bytes, MADV_DONTFORK);
    (void)madvise(bytes, pool->slab_bytes, MADV_HUGEPAGE);
    slab->bytes = bytes;
    slab->offset = pool->mapped;
    slab->free_units = low_bits(pool->slab_bytes / pool->unit_bytes);
    pool->mapped += pool->slab_bytes;
    *link = slab;
    return FAR_OK;
}

static far_status take_units(far_staging *pool, size_t count, far_stage_slot *slot)
{
    far_slab **link = &pool->slabs;
    while (*link && !find_units(*link, count))
        link = &(*link)->next;
    if (!*link && pool->mapped == pool->memory)
        return FAR_PENDING;
    if (!*link)
        FAR_TRY(add_slab(pool, link));
    slot->slab = *link;
    slot->units = find_units(*link, count);
    slot->slab->free_units &= ~slot->units;
    slot->stage = (far_stage){.bytes = slot->slab->bytes +
                                       (size_t)__builtin_ctzll(slot->units) * pool->unit_bytes,
                              .capacity = count * pool->unit_bytes};
    pool->held += slot->stage.capacity;
    return FAR_OK;
}

static far_status acquire(far_staging *pool, size_t least, size_t most, far_stage **stage)
{
    FAR_TRY(far_staging_start_thread(pool));
    if (far_dlist_empty(&pool->idle)) {
        far_stage_slot *made = calloc(1, sizeof(*made));
        if (!made)
            return FAR_FAIL_MEMORY("a staging buffer");
        made->pool = pool;
        far_dlist_append(&pool->idle, &made->node);
    }
    far_stage_slot *slot = FAR_CONTAINER(pool->idle.previous, far_stage_slot, node);
    most = far_min(far_min(most, pool->slab_bytes), (pool->memory - pool->held) / SHARES);
    size_t fewest = (least - 1) / pool->unit_bytes + 1;
    size_t count = (far_max(most, least) - 1) / pool->unit_bytes + 1;
    far_status status;
    while ((status = take_units(pool, count, slot)) == FAR_PENDING && count > fewest)
        count = far_max(count / 2, fewest);
    FAR_TRY(status);
    far_dlist_remove(&slot->node);
    *stage = &slot->stage;
    return FAR_OK;
}

/* ---- Stages ---- */

far_status far_stage_acquire(far_staging *pool, size_t least, size_t most, far_stage **stage)
{
    if (least == 0 || least > pool->slab_bytes)
        return FAR_FAIL(FAR_ERR_INVALID, "no staging buffer has %zu bytes", least);
    far_lock(&pool->lock);
    far_status status = acquire(pool, least, most, stage);
    far_unlock(&pool->lock);
    return status;
}

void far_stage_release(far_stage *stage)
{
    far_stage_slot *slot = far_stage_slot_of(stage);
    far_staging *pool = slot->pool;
    far_stage_forget(stage);
    slot->outcome.status = FAR_OK;
    far_lock(&pool->lock);
    slot->slab->free_units |= slot->units;
    pool->held -= stage->capacity;
    pool->held_for_peers -= slot->held_for_peer ? stage->capacity : 0;
    slot->held_for_peer = false;
    far_dlist_append(&pool->idle, &slot->node);
    far_unlock(&pool->lock);
}

bool far_stage_may_hold_for_peer(far_stage *stage, unsigned quarters)
{
    far_stage_slot *slot = far_stage_slot_of(stage);
    far_staging *pool = slot->pool;
    if (slot->held_for_peer)
        return true;
    far_lock(&pool->lock);
    slot->held_for_peer = pool->held_for_peers + stage->capacity <= pool->memory / 4 * quarters;
    pool->held_for_peers += slot->held_for_peer ? stage->capacity : 0;
    far_unlock(&pool->lock);
    return slot->held_for_peer;
}

far_cache_request far_stage_slab_range(const far_stage *stage)
{
    const far_stage_slot *slot = far_stage_slot_of(stage);
    return (far_cache_request){
        (uintptr_t)slot->slab->bytes, slot->pool->slab_bytes, -1, true, false, &slot->pool->pins};
}

void far_stage_forget(far_stage *stage)
{
    far_stage_slot *slot = far_stage_slot_of(stage);
    slot->count = slot->range_count = 0;
}

static far_status note_range(far_stage_slot *slot, const far_region_view *region)
{
    size_t count = slot->range_count;
    if (count && slot->ranges[count - 1].address == region->address &&
        slot->ranges[count - 1].length == region->length)
        return FAR_OK;
    FAR_TRY(FAR_RESERVE(slot->ranges, slot->range_capacity, count + 1));
    slot->ranges[slot->range_count++] =
        (far_stage_range){region->address, region->length, region->device};
    return FAR_OK;
}

far_status far_stage_add(far_stage *stage, const far_region_view *region, uint64_t offset,
                         size_t position, size_t length)
{
    far_stage_slot *slot = far_stage_slot_of(stage);
    if (far_stage_is_running(stage))
        return FAR_FAIL(FAR_ERR_BUSY, "a copy still runs on this staging buffer");
    if (region->kind != FAR_KIND_GPU)
        return FAR_FAIL(FAR_ERR_MISMATCH, "only GPU memory is staged");
    if (!far_within(offset, length, region->length) ||
        !far_within(position, length, stage->capacity))
        return FAR_FAIL(FAR_ERR_RANGE, "%zu staged bytes lie outside their region or buffer",
                        length);
    if (length == 0)
        return FAR_OK;
    if (region->span & FAR_GPU_SPAN_REMAPPABLE)
        FAR_TRY(note_range(slot, region));
    FAR_TRY(FAR_RESERVE(slot->pieces, slot->capacity, slot->count + 1));
    slot->pieces[slot->count++] = (far_stage_piece){region->address + offset, (uint32_t)position,
                                                    (uint32_t)length, region->device};
    return FAR_OK;
}
