#include "core/region.h"

#include "base/array.h"
#include "base/sized.h"
#include "core/agent.h"
#include "core/pin.h"
#include "memory/allocation.h"
#include "memory/gpu.h"
#include "memory/host.h"

#include <stdlib.h>

void far_region_hold(far_region *region)
{
    far_refs_hold(&region->refs);
}

void far_region_drop(far_region *region)
{
    if (far_refs_drop(&region->refs))
        free(region);
}

void **far_region_context(far_region *region, unsigned backend_index)
{
    return &region->contexts[backend_index];
}

void *far_region_owned(const far_region *region)
{
    return region->owned;
}

far_status far_region_enter(far_region *region)
{
    if (far_gate_enter(&region->gate))
        return FAR_OK;
    return FAR_FAIL(FAR_ERR_STALE, "the region at 0x%" PRIx64 " was deregistered",
                    region->view.address);
}

void far_region_leave(far_region *region)
{
    far_gate_leave(&region->gate);
}

far_status far_regions_enter(const far_region_table *table)
{
    for (uint32_t i = 0; i < table->count; i++) {
        far_status status = far_region_enter(table->regions[i]);
        if (status != FAR_OK) {
            while (i-- > 0)
                far_region_leave(table->regions[i]);
            return status;
        }
    }
    return FAR_OK;
}

void far_regions_leave(const far_region_table *table)
{
    for (uint32_t i = 0; i < table->count; i++)
        far_region_leave(table->regions[i]);
}

static far_status admit(far_region *region, uint64_t key, uint32_t bans)
{
    if (!region || region->view.key != key || region->view.kind == FAR_KIND_FILE)
        return FAR_FAIL(FAR_ERR_STALE, "the owner has deregistered the region of key 0x%" PRIx64,
                        key);
    if (region->view.flags & bans)
        return FAR_FAIL(FAR_ERR_PERMISSION,
                        "the owner does not let peers %s the region at 0x%" PRIx64,
                        bans == far_region_bans(FAR_READ) ? "read" : "write", region->view.address);
    return far_region_enter(region);
}

far_status far_region_enter_key(far_agent *agent, uint64_t key, uint32_t bans, far_region **region)
{
    far_region_map *map = &agent->self->regions;
    far_read_lock(&map->lock);
    far_region *found = far_region_map_at(map, FAR_KEY_SLOT(key));
    far_status status = admit(found, key, bans);
    far_read_unlock(&map->lock);
    if (status == FAR_OK)
        *region = found;
    return status;
}

far_status far_region_admit(far_agent *agent, uint64_t key, far_operation operation,
                            far_region **region)
{
    return far_region_enter_key(agent, key, far_region_bans(operation), region);
}

/* ---- Opening and closing ---- */

/* Also reserves what giving the slot back and mapping the region will need. */
static far_status take_key(far_agent *agent, uint64_t *key)
{
    if (!agent->free_slot_count) {
        if (agent->slots_used == FAR_MAX_REGIONS)
            return FAR_FAIL(FAR_ERR_LIMIT, "an agent has at most %u regions", FAR_MAX_REGIONS);
        FAR_TRY(FAR_RESERVE(agent->free_slots, agent->free_slot_capacity, agent->slots_used + 1U));
        FAR_TRY(far_region_map_reserve(&agent->self->regions, agent->slots_used + 1U));
        agent->free_slots[agent->free_slot_count++] = agent->slots_used++;
    }
    if (!FAR_KEY_GENERATION(agent->generation + 1))
        return FAR_FAIL(FAR_ERR_LIMIT, "this agent has used up its keys");
    *key = (uint64_t)agent->free_slots[--agent->free_slot_count] << 42 | ++agent->generation;
    return FAR_OK;
}

/* Closes a drained region in the first `count` backends, and frees its slot. */
static void retire(far_agent *agent, far_region *region, unsigned count)
{
    while (count-- > 0) {
        const far_backend_slot *slot = &agent->backends.slots[count];
        if (slot->open && slot->table->region_close)
            slot->table->region_close(slot->state, region);
    }
    far_write_lock(&agent->self->regions.lock);
    agent->free_slots[agent->free_slot_count++] = (uint32_t)FAR_KEY_SLOT(region->view.key);
    far_write_unlock(&agent->self->regions.lock);
}

static far_status publish(far_agent *agent, far_region *region)
{
    far_region_map *map = &agent->self->regions;
    far_write_lock(&map->lock);
    far_status status = take_key(agent, &region->view.key);
    far_write_unlock(&map->lock);
    FAR_TRY(status);

    for (unsigned i = 0; i < agent->backends.count; i++) {
        const far_backend_slot *slot = &agent->backends.slots[i];
        if (slot->open && slot->table->region_open)
            status = slot->table->region_open(slot->state, region);
        if (status != FAR_OK) {
            retire(agent, region, i);
            return status;
        }
    }
    far_write_lock(&map->lock);
    far_region_map_insert(map, region);
    far_write_unlock(&map->lock);
    return FAR_OK;
}

far_status far_region_add(far_agent *agent, const far_region_view *view, uint64_t file, void *owned,
                          void (*release)(void *owned), far_region **region)
{
    far_region *made = malloc(sizeof *made);
    if (!made)
        return FAR_FAIL_MEMORY("a region");
    *made = (far_region){.view = *view,
                         .file = file,
                         .refs = 1,
                         .epoch = agent->epoch,
                         .agent = agent,
                         .pins = {.since = far_cache_moment(), .widen = far_region_pin_around},
                         .owned = owned,
                         .release = release};
    far_status status = publish(agent, made);
    if (status != FAR_OK) {
        free(made);
        return status;
    }
    *region = made;
    return FAR_OK;
}

static void close_region(far_region *region)
{
    far_agent *agent = region->agent;
    far_region_map *map = &agent->self->regions;
    far_gate_close(&region->gate);
    far_write_lock(&map->lock);
    far_region_map_remove(map, region);
    far_write_unlock(&map->lock);

    far_gate_drain(&region->gate);
    retire(agent, region, agent->backends.count);
    far_cache_disown(&region->pins);
    if (region->release)
        region->release(region->owned);
    far_region_drop(region);
}

far_status far_region_deregister(far_region *region)
{
    FAR_CHECK_HANDLE(region);
    close_region(region);
    return FAR_OK;
}

void far_regions_close(far_agent *agent)
{
    while (agent->self->regions.root)
        close_region(agent->self->regions.root);
}

/* ---- Memory ---- */

/* A view of registered, writable host memory needs no system call to vouch for it. */
static bool is_known_writable(far_agent *agent, const far_region_view *view)
{
    far_region_map *map = &agent->self->regions;
    far_read_lock(&map->lock);
    const far_region *around = far_region_map_find(map, NULL, view->address, view->length);
    bool known = around && around->view.kind == FAR_KIND_HOST &&
                 !(around->view.flags & FAR_REGION_READ_ONLY);
    far_read_unlock(&map->lock);
    return known;
}

static far_status inspect(far_agent *agent, far_region_view *view, far_kind expected)
{
    if (!is_known_writable(agent, view)) {
        FAR_TRY(far_gpu_identify(view));
        bool writable = true;
        if (view->kind == FAR_KIND_HOST && expected != FAR_KIND_GPU)
            FAR_TRY(far_host_probe(view->address, view->length, &writable));
        view->flags |= writable ? 0 : FAR_REGION_READ_ONLY;
    }
    if (expected != FAR_KIND_MEMORY && expected != view->kind)
        return FAR_FAIL(FAR_ERR_MISMATCH, "0x%" PRIx64 " is not %s memory", view->address,
                        expected == FAR_KIND_GPU ? "GPU" : "host");
    return FAR_OK;
}

static void release_allocation(void *allocation)
{
    if (allocation)
        far_allocation_release(allocation);
}

far_status far_region_register(far_agent *agent, void *address, size_t length,
                               const far_region_options *options, far_region **region)
{
    FAR_CHECK_HANDLE(agent);
    FAR_REQUIRE(address);
    FAR_REQUIRE(region);
    far_region_options given;
    FAR_TRY(far_sized_read(&given, sizeof given, options, "far_region_options"));
    if (given.flags & ~(uint32_t)FAR_REGION_FLAGS)
        return FAR_FAIL(FAR_ERR_INVALID, "unknown region flags 0x%" PRIx32, given.flags);
    if ((unsigned)given.kind > FAR_KIND_GPU)
        return FAR_FAIL(FAR_ERR_INVALID, "%d is not a kind of memory", (int)given.kind);
    if (length == 0)
        return FAR_FAIL(FAR_ERR_INVALID, "a region's length cannot be 0");
    if (!far_within((uintptr_t)address, length, UINT64_MAX))
        return FAR_FAIL(FAR_ERR_RANGE, "%zu bytes at %p overflow the address space", length,
                        address);

    far_region_view view = {.address = (uintptr_t)address,
                            .length = length,
                            .kind = FAR_KIND_HOST,
                            .flags = given.flags,
                            .device = -1};
    FAR_TRY(inspect(agent, &view, given.kind));
    far_allocation *allocation = far_allocation_acquire(view.address, length);
    if (allocation) {
        view.allocation = allocation->id;
        view.allocation_offset = view.address - allocation->address;
    }
    far_status status = far_region_add(agent, &view, 0, allocation, release_allocation, region);
    if (status != FAR_OK)
        release_allocation(allocation);
    return status;
}

far_region_info far_region_summary(const far_region *region)
{
    return (far_region_info){
        .address = region->view.address,
        .length = region->view.length,
        .file = region->file,
        .key = region->view.key,
        .kind = region->view.kind,
        .flags = region->view.flags,
        .device = region->view.device,
        .mapped = region->view.allocation != 0,
    };
}

far_status far_region_describe(const far_region *region, far_region_info *info)
{
    FAR_CHECK_HANDLE(region);
    FAR_REQUIRE(info);
    far_region_info ours = far_region_summary(region);
    return far_sized_write(info, &ours, sizeof ours, "far_region_info");
}
