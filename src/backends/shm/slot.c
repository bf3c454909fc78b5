#include "backends/shm/slot.h"

#define CYCLE_BYTES FAR_MIB

static uint32_t units_for(const far_chunk *chunk)
{
    if (far_shm_is_attached(chunk))
        return 1;
    uint64_t regions = far_min(chunk->blocks, FAR_BATCH_REGIONS);
    bool ring = far_shm_path_of(far_shm_method_of(chunk)) == FAR_PATH_RING;
    far_shm_request_header most = {.segments = (uint32_t)chunk->blocks,
                                   .keys = (uint16_t)regions,
                                   .views = ring ? 0 : (uint16_t)regions,
                                   .payload = ring ? (uint32_t)chunk->bytes : 0,
                                   .reply = (uint32_t)chunk->reply_length};
    uint64_t bytes = sizeof(far_shm_request) + far_shm_layout_of(&most).end;
    return (uint32_t)(far_round_up(bytes, FAR_SHM_QUEUE_UNIT) / FAR_SHM_QUEUE_UNIT);
}

/* Returns the mask of those units of the range that lie in the same word of `busy_units` as
 * `unit`. */
static uint64_t bits_of(uint32_t unit, uint32_t limit)
{
    return UINT64_MAX >> (64 - far_min(limit - unit, 64)) << unit % 64;
}

static void free_units(far_shm_link *link, uint32_t first, uint32_t limit)
{
    for (uint32_t unit = first; unit < limit; unit += 64 - unit % 64)
        atomic_fetch_and(&link->busy_units[unit / 64], ~bits_of(unit, limit));
}

/* Claims all units of the range and returns `first`, or claims none and returns a unit just past a
 * busy one. */
static uint32_t claim_units(far_shm_link *link, uint32_t first, uint32_t limit)
{
    for (uint32_t unit = first; unit < limit; unit += 64 - unit % 64) {
        _Atomic uint64_t *word = &link->busy_units[unit / 64];
        uint64_t bits = bits_of(unit, limit);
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

static far_shm_slot *reserve_from(far_shm_link *link, far_chunk *chunk, uint32_t first)
{
    uint32_t units = units_for(chunk);
    for (uint32_t next; first + units <= link->endpoint.queue_units; first = next)
        if ((next = claim_units(link, first, first + units)) == first) {
            link->slots[first].chunk = chunk;
            link->slots[first].units = units;
            return &link->slots[first];
        }
    return NULL;
}

/* Reserves the lowest free units, which are the likeliest to be in a cache. But a large transfer on
 * `ring` cycles through the arena, since a line that the reader's own cache still has is slow to
 * write. */
far_shm_slot *far_shm_slot_reserve(far_shm_link *link, far_chunk *chunk)
{
    if (far_shm_method_of(chunk) != FAR_METHOD_RING || !(chunk->flags & FAR_CHUNK_LARGE))
        return reserve_from(link, chunk, 0);
    uint32_t first = atomic_load_explicit(&link->next_unit, memory_order_relaxed);
    far_shm_slot *slot =
        reserve_from(link, chunk, first < CYCLE_BYTES / FAR_SHM_QUEUE_UNIT ? first : 0);
    if (slot || (slot = reserve_from(link, chunk, 0)))
        atomic_store_explicit(&link->next_unit, far_shm_slot_number(link, slot) + slot->units,
                              memory_order_relaxed);
    return slot;
}

void far_shm_slot_free(far_shm_link *link, far_shm_slot *slot)
{
    uint32_t limit = far_shm_slot_number(link, slot) + slot->units;
    link->endpoint.cuda.bounce_taken &= ~(unsigned)slot->bounce;
    *slot = (far_shm_slot){0};
    free_units(link, far_shm_slot_number(link, slot), limit);
}
