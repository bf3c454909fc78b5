#include "core/region.h"

#include "core/agent.h"
#include "core/file_ids.h"
#include "memory/allocation.h"
#include "memory/gpu.h"
#include "memory/host.h"

#include <farcopy/backend/array.h>
#include <farcopy/backend/pinning.h>
#include <farcopy/backend/sized.h>

#include <stdlib.h>

void far_region_hold(far_region *region)
{
    far_refs_hold(&region->refs);
}

static inline void free_region(far_region *region)
{
    if (far_kind_is_storage(region->view.kind))
        free(region->owned);
    free(region);
}

void far_region_drop(far_region *region)
{
    if (far_refs_drop(&region->refs))
        free_region(region);
}

void **far_region_context(far_region *region, unsigned backend_index)
{
    return &region->contexts[backend_index];
}

far_agent *far_region_agent(const far_region *region)
{
    return region->agent;
}

far_allocation_view *far_region_allocation(const far_region *region)
{
    return &((far_allocation *)region->owned)->view;
}

void far_region_set_span(far_region *region, uint64_t span)
{
    region->view.span = span;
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

static far_status check_and_enter(far_region *region, uint64_t key, uint32_t deny_flags)
{
    if (!region || region->view.key != key || far_kind_is_storage(region->view.kind))
        return FAR_FAIL(FAR_ERR_STALE, "the owner has deregistered the region of key 0x%" PRIx64,
                        key);
    if (region->view.flags & deny_flags)
        return FAR_FAIL(FAR_ERR_PERMISSION,
                        "the owner does not let peers %s the region at 0x%" PRIx64,
                        deny_flags == far_region_remote_deny_flags(FAR_READ) ? "read" : "write",
                        region->view.address);
    return far_region_enter(region);
}

static far_status enter_key(far_agent *agent, uint64_t key, uint32_t deny_flags,
                            far_region **region)
{
    far_region_map *map = &agent->self->regions;
    far_read_lock(&map->lock);
    far_region *found = far_region_map_at(map, FAR_KEY_SLOT(key));
    far_status status = check_and_enter(found, key, deny_flags);
    far_read_unlock(&map->lock);
    if (status == FAR_OK)
        *region = found;
    return status;
}

far_status far_region_enter_key(far_agent *agent, uint64_t key, far_region **region)
{
    return enter_key(agent, key, 0, region);
}

far_status far_region_authorize(far_agent *agent, uint64_t key, far_operation operation,
                                far_region **region)
{
    return enter_key(agent, key, far_region_remote_deny_flags(operation), region);
}

/* ---- Opening and closing ---- */

/* Takes a new key, and reserves the memory that freeing its slot and mapping the region will
 * need. */
static inline far_status take_key(far_agent *agent, uint64_t *key)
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

/* Closes a drained region in the backends that have a bit in `which`. */
static inline void close_in_backends(far_agent *agent, far_region *region, uint32_t which)
{
    for (; which; which &= which - 1) {
        const far_backend_slot *slot = &agent->backends.slots[__builtin_ctz(which)];
        if (slot->table->region_close)
            slot->table->region_close(slot->state, region);
    }
}

static void free_slot(far_agent *agent, const far_region *region)
{
    agent->free_slots[agent->free_slot_count++] = (uint32_t)FAR_KEY_SLOT(region->view.key);
}

static far_status open_in_backends(far_agent *agent, far_region *region)
{
    uint32_t hooks = agent->backends.region_hooks[region->view.kind];
    for (uint32_t left = hooks; left; left &= left - 1) {
        const far_backend_slot *slot = &agent->backends.slots[__builtin_ctz(left)];
        far_status status =
            slot->table->region_open ? slot->table->region_open(slot->state, region) : FAR_OK;
        if (status != FAR_OK) {
            close_in_backends(agent, region, hooks & ~left);
            return status;
        }
    }
    return FAR_OK;
}

/* Called with the write lock, which it releases. */
static inline far_status publish_and_unlock(far_agent *agent, far_region *region)
{
    far_region_map *map = &agent->self->regions;
    far_status status = take_key(agent, &region->view.key);
    far_write_unlock(&map->lock);
    FAR_TRY(status);

    status = open_in_backends(agent, region);
    far_write_lock(&map->lock);
    if (status == FAR_OK)
        far_region_map_insert(map, region);
    else
        free_slot(agent, region);
    far_write_unlock(&map->lock);
    return status;
}

static inline far_region *allocate_region(far_agent *agent)
{
    far_region *made = malloc(sizeof *made + agent->backends.count * sizeof(void *));
    if (!made)
        return NULL;
    /* The fields are set one by one, since compilers zero this much at once with a slow string
     * instruction. */
    made->view = (far_region_view){.kind = FAR_KIND_HOST, .device = -1};
    made->node.space = 0;
    atomic_init(&made->refs, 1);
    atomic_init(&made->gate, 0);
    made->hidden = false;
    made->pins = (far_cache_owner){.widen = far_region_pin_around};
    made->owned = NULL;
    for (unsigned i = 0; i < agent->backends.count; i++)
        ((void *volatile *)made->contexts)[i] = NULL; /* or the loop becomes a call of memset */
    made->fork_epoch = agent->fork_epoch;
    made->agent = agent;
    return made;
}

far_status far_region_add(far_agent *agent, const far_region_view *view, uint64_t id, void *owned,
                          far_region **region)
{
    far_region *made = allocate_region(agent);
    if (!made)
        return FAR_FAIL_MEMORY("a region");
    made->view = *view;
    made->node.space = id;
    made->owned = owned;
    far_write_lock(&agent->self->regions.lock);
    far_status status = publish_and_unlock(agent, made);
    if (status == FAR_OK)
        *region = made;
    else
        free(made);
    return status;
}

static void remove_region(far_agent *agent, far_region *region)
{
    if (agent->last_enclosing == region)
        agent->last_enclosing = NULL;
    far_region_map_remove(&agent->self->regions, region);
}

static void release_owned(const far_region *region)
{
    if (region->view.allocation)
        (void)far_refs_drop(&((far_allocation *)region->owned)->refs); /* never the last */
    else if (region->owned)
        far_storage_release(region->owned);
}

/* The caller has closed the region's gate. A region that has to drain is removed from the map
 * first, so that its addresses no longer resolve to it. */
static void close_region(far_region *region)
{
    far_agent *agent = region->agent;
    far_region_map *map = &agent->self->regions;
    bool busy = atomic_load_explicit(&region->gate, memory_order_acquire) != FAR_GATE_CLOSED;
    if (busy) {
        far_write_lock(&map->lock);
        remove_region(agent, region);
        far_write_unlock(&map->lock);
        far_gate_drain(&region->gate);
    }
    close_in_backends(agent, region, agent->backends.region_hooks[region->view.kind]);
    far_write_lock(&map->lock);
    if (!busy)
        remove_region(agent, region);
    free_slot(agent, region);
    far_write_unlock(&map->lock);

    if (far_cache_owns_any(&region->pins))
        far_cache_disown(&region->pins);
    release_owned(region);
    /* Once a region is out of the map, only a thread that has a reference can take another. */
    if (atomic_load_explicit(&region->refs, memory_order_acquire) == 1)
        free_region(region);
    else
        far_region_drop(region);
}

far_status far_region_deregister(far_region *region)
{
    FAR_CHECK_HANDLE(region);
    far_gate_close(&region->gate);
    close_region(region);
    return FAR_OK;
}

/* The release of a transfer or a window may be deregistering a region meanwhile. The thread that
 * closes the region's gate is the one that closes the region. */
void far_regions_close(far_agent *agent)
{
    far_region_map *map = &agent->self->regions;
    far_lock(&agent->closing_regions);
    for (size_t position = 0, left = 1; left;) {
        far_read_lock(&map->lock);
        left = far_region_map_size(map);
        far_region *region = far_region_map_next(map, &position);
        bool ours = region && far_gate_close(&region->gate);
        far_read_unlock(&map->lock);
        if (ours)
            close_region(region);
        position = region ? position : 0;
    }
    far_unlock(&agent->closing_regions);
}

void far_region_deregister_and_drop(far_region *region)
{
    far_agent *agent = region->agent;
    if (far_gate_enter(&agent->open)) {
        if (far_gate_close(&region->gate)) {
            close_region(region);
        } else { /* wait for far_regions_close: the caller may free the memory next */
            far_lock(&agent->closing_regions);
            far_unlock(&agent->closing_regions);
        }
        far_gate_leave(&agent->open);
    }
    far_region_drop(region); /* NOLINT(clang-analyzer-unix.Malloc): the caller's hold kept it */
}

/* ---- Memory ---- */

static void place_in(far_region *region, far_allocation *allocation)
{
    region->owned = allocation;
    region->view.allocation = allocation->view.id;
    region->view.allocation_offset = region->view.address - allocation->view.address;
}

/* Under the lock. A view of registered, writable host memory needs no system call to check it. */
static inline bool inherit(far_agent *agent, far_region *region)
{
    far_region *enclosing = agent->last_enclosing;
    if (!enclosing || !far_within(region->view.address - enclosing->view.address,
                                  region->view.length, enclosing->view.length))
        enclosing =
            far_region_map_find(&agent->self->regions, region->view.address, region->view.length);
    if (!enclosing || enclosing->view.kind != FAR_KIND_HOST ||
        enclosing->view.flags & FAR_REGION_READ_ONLY)
        return false;
    agent->last_enclosing = enclosing;
    region->pins.since = enclosing->pins.since;
    if (enclosing->view.allocation) {
        far_allocation *allocation = enclosing->owned;
        far_refs_hold(&allocation->refs);
        place_in(region, allocation);
    }
    return true;
}

static __attribute__((noinline)) far_status inspect(far_region *region, far_kind expected,
                                                    far_host_span known)
{
    far_region_view *view = &region->view;
    region->pins.since = far_cache_generation();
    FAR_TRY(far_gpu_identify(view));
    if (expected != FAR_KIND_MEMORY && expected != view->kind)
        return FAR_FAIL(FAR_ERR_MISMATCH, "0x%" PRIx64 " is not %s memory", view->address,
                        expected == FAR_KIND_GPU ? "GPU" : "host");
    if (view->kind == FAR_KIND_GPU)
        return FAR_OK;
    bool writable = true;
    far_allocation *allocation = far_allocation_acquire(view->address, view->length);
    if (allocation)
        place_in(region, allocation);
    if (!far_host_span_covers(known, view->address, view->length))
        FAR_TRY(far_host_probe(view->address, view->length, &writable));
    view->flags |= writable ? 0 : FAR_REGION_READ_ONLY;
    return FAR_OK;
}

/* Registers a region whose range and flags are set, and frees the region on failure. */
static inline far_status add_memory(far_region *made, far_kind expected, far_host_span known)
{
    far_agent *agent = made->agent;
    far_rwlock *lock = &agent->self->regions.lock;
    far_status status = FAR_OK;
    far_write_lock(lock);
    if (expected == FAR_KIND_GPU || !inherit(agent, made)) {
        far_write_unlock(lock);
        status = inspect(made, expected, known);
        if (status == FAR_OK)
            far_write_lock(lock);
    }
    if (status == FAR_OK)
        status = publish_and_unlock(agent, made);
    if (status == FAR_OK)
        return FAR_OK;
    release_owned(made);
    free(made);
    return status;
}

__attribute__((always_inline)) static inline far_status
register_memory(far_agent *agent, void *address, size_t length, const far_region_options *options,
                far_host_span known, far_region **region)
{
    FAR_REQUIRE(address);
    FAR_REQUIRE(region);
    far_region_options given = {0};
    if (options) {
        far_region_options read;
        FAR_TRY(far_sized_read(&read, sizeof read, options, "far_region_options"));
        given = read;
    }
    if (given.flags & ~(uint32_t)FAR_REGION_FLAGS)
        return FAR_FAIL(FAR_ERR_INVALID, "unknown region flags 0x%" PRIx32, given.flags);
    if ((unsigned)given.kind > FAR_KIND_GPU)
        return FAR_FAIL(FAR_ERR_INVALID, "%d is not a kind of memory", (int)given.kind);
    if (length == 0)
        return FAR_FAIL(FAR_ERR_INVALID, "a region's length cannot be 0");
    if (!far_within((uintptr_t)address, length, UINT64_MAX))
        return FAR_FAIL(FAR_ERR_RANGE, "%zu bytes at %p overflow the address space", length,
                        address);

    far_region *made = allocate_region(agent);
    if (!made)
        return FAR_FAIL_MEMORY("a region");
    made->view.address = (uintptr_t)address;
    made->view.length = length;
    made->view.flags = given.flags;
    FAR_TRY(add_memory(made, given.kind, known));
    *region = made;
    return FAR_OK;
}

far_status far_region_register(far_agent *agent, void *address, size_t length,
                               const far_region_options *options, far_region **region)
{
    FAR_CHECK_HANDLE(agent);
    return register_memory(agent, address, length, options, (far_host_span){0}, region);
}

far_status far_region_register_blocks(far_agent *agent, const far_block *blocks, size_t count,
                                      const far_region_options *options, far_region **regions)
{
    /* Looking up a mapping must pay off, so at least this many blocks follow each lookup. */
    enum { BLOCKS_PER_LOOKUP = 256 };
    FAR_CHECK_HANDLE(agent);
    if (count) {
        FAR_REQUIRE(blocks);
        FAR_REQUIRE(regions);
    }
    far_host_span known = {0};
    for (size_t i = 0, next_lookup = 0; i < count; i++) {
        far_block block = blocks[i];
        if (i >= next_lookup && count - i >= BLOCKS_PER_LOOKUP &&
            !far_host_span_covers(known, block.address, block.length)) {
            known = far_host_span_around(block.address);
            /* After a lookup that finds nothing, as for GPU memory, the gap before the next one
             * grows. */
            next_lookup = (known.length ? i : 2 * i) + BLOCKS_PER_LOOKUP;
        }
        far_status status = register_memory(agent, far_pointer(block.address), block.length,
                                            options, known, &regions[i]);
        if (status != FAR_OK) {
            far_error error;
            far_error_keep(&error, status);
            while (i-- > 0)
                (void)far_region_deregister(regions[i]); /* cannot fail for a new region */
            return far_error_raise(&error);
        }
    }
    return FAR_OK;
}

far_status far_region_create_hidden(far_agent *agent, uint64_t address, uint64_t length,
                                    far_region **region)
{
    far_region *made = allocate_region(agent);
    if (!made)
        return FAR_FAIL_MEMORY("a region");
    made->view.address = address;
    made->view.length = length;
    made->view.flags = FAR_REGION_NO_REMOTE_READ | FAR_REGION_NO_REMOTE_WRITE;
    made->hidden = true;
    atomic_init(&made->refs, 2);
    FAR_TRY(add_memory(made, FAR_KIND_MEMORY, (far_host_span){0}));
    *region = made;
    return FAR_OK;
}

far_region_info far_region_summary(const far_region *region)
{
    return (far_region_info){
        .address = region->view.address,
        .length = region->view.length,
        .file = region->node.space,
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
