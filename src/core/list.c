#include "core/list.h"

#include "core/agent.h"
#include "core/file_ids.h"

#include <farcopy/backend/array.h>
#include <farcopy/backend/sized.h>

#include <stdlib.h>

/* Up to this many regions are found by looking at each. */
enum { FEW_REGIONS = 8 };

/* Lives while the lock of the peer's regions is held for reading. */
struct builder {
    far_list *list;
    const char *side;
    bool storage;
    bool keyed;
    const far_implicit_regions *implicit; /* or null */
    far_table indices;                    /* by key: 1 + the index of a region in the list */

    far_region *region; /* of the last block */
    uint32_t index;
    bool exact;                                  /* that block named its region */
    enum { UNKNOWN, UNSHADOWED, SHADOWED } view; /* whether a newer region overlaps it */
};

/* Whether every range inside the last block's region resolves to it. */
static bool is_unshadowed(struct builder *builder)
{
    const far_region_map *map = &builder->list->peer->regions;
    const far_region *region = builder->region;
    if (builder->view == UNKNOWN) {
        bool shadowed = region->hidden
                            ? far_region_map_touches(map, region->view.address, region->view.length)
                            : far_region_map_shadowed(map, region);
        builder->view = shadowed ? SHADOWED : UNSHADOWED;
    }
    return builder->view == UNSHADOWED;
}

static far_status index_region(struct builder *builder, far_region *region)
{
    far_list *list = builder->list;
    size_t index = 0;
    while (index < far_min(list->region_count, FEW_REGIONS) && list->regions[index] != region)
        index++;
    if (index == FEW_REGIONS) {
        uintptr_t known = (uintptr_t)far_table_get(&builder->indices, region->view.key);
        index = known ? known - 1 : list->region_count;
    }
    if (index == list->region_count) {
        FAR_TRY(FAR_RESERVE(list->regions, list->region_capacity, index + 1));
        if (index >= FEW_REGIONS)
            FAR_TRY(far_table_put(&builder->indices, region->view.key, far_pointer(index + 1)));
        far_region_hold(region);
        list->regions[list->region_count++] = region;
        list->kind = region->view.kind;
        list->flags |= region->view.flags;
        list->mapped &= region->view.allocation != 0;
        if (region->view.kind == FAR_KIND_GPU && list->peer == list->peer->agent->self)
            list->gpus |= UINT64_C(1) << region->view.device;
    }
    builder->region = region;
    builder->index = (uint32_t)index;
    builder->view = UNKNOWN;
    return FAR_OK;
}

static void explain_outside(const struct builder *builder, const far_run *run)
{
    const far_list *list = builder->list;
    if (builder->storage)
        far_fail(FAR_ERR_RANGE,
                 "%sblock %" PRIu32 ": %" PRIu64 " bytes at offset %" PRIu64
                 " are not inside one registered region of %s %" PRIu64,
                 builder->side, list->blocks, run->length, run->address,
                 far_storage_noun(list->kind), run->file);
    else
        far_fail(FAR_ERR_RANGE,
                 "%sblock %" PRIu32 ": %" PRIu64 " bytes at 0x%" PRIx64
                 " are not inside one registered region of '%s'",
                 builder->side, list->blocks, run->length, run->address, list->peer->name);
}

/* Finds the region whose key a block names, even where a newer one covers its addresses. */
static far_status find_by_key(const struct builder *builder, const far_run *run, far_region **found)
{
    const far_list *list = builder->list;
    const far_region_map *map = &list->peer->regions;
    far_region *region = far_region_map_at(map, FAR_KEY_SLOT(run->file));
    if (!region || region->view.key != run->file || region->hidden ||
        far_kind_is_storage(region->view.kind))
        return FAR_FAIL(FAR_ERR_STALE,
                        "%sblock %" PRIu32 ": '%s' has deregistered the region at 0x%" PRIx64
                        ", or it is in none of the metadata that was loaded",
                        builder->side, list->blocks, list->peer->name, run->address);
    bool inside = far_within(run->address - region->view.address, run->length, region->view.length);
    *found = inside ? region : NULL;
    return FAR_OK;
}

/* Makes the region of the first block of `run` the builder's. */
static far_status resolve(struct builder *builder, const far_run *run)
{
    far_list *list = builder->list;
    far_region *region = builder->region;
    bool keyed = builder->keyed && run->file;
    builder->exact = keyed;
    if (region && !keyed &&
        far_within(run->address - region->view.address, run->length, region->view.length) &&
        (!builder->storage || region->node.space == run->file) && is_unshadowed(builder))
        return FAR_OK;

    if (keyed)
        FAR_TRY(find_by_key(builder, run, &region));
    else if (builder->storage)
        region = far_region_map_find_stored(&list->peer->regions, list->kind, run->file,
                                            run->address, run->length);
    else
        region = far_region_map_find(&list->peer->regions, run->address, run->length);
    if (!region && builder->implicit &&
        !far_region_map_touches(&list->peer->regions, run->address, far_max(run->length, 1)))
        region = far_implicit_regions_find(builder->implicit, run->address, run->length);
    if (!region && !builder->storage && !run->address)
        return FAR_FAIL(FAR_ERR_INVALID, "%sblock %" PRIu32 " has a null address", builder->side,
                        list->blocks);
    if (!region) {
        explain_outside(builder, run);
        return FAR_ERR_RANGE;
    }
    if (list->kind != FAR_KIND_MEMORY && list->kind != region->view.kind)
        return FAR_FAIL(FAR_ERR_MISMATCH, "%sblock %" PRIu32 " is in %s, and the list is of %s",
                        builder->side, list->blocks, far_kind_name(region->view.kind),
                        far_kind_name(list->kind));
    return region == builder->region ? FAR_OK : index_region(builder, region);
}

/* Appends the first `count` blocks of `run`, which lie in the builder's region. */
static far_status append(struct builder *builder, const far_run *run, uint64_t count)
{
    far_list *list = builder->list;
    far_list_run next = {run->address - builder->region->view.address,
                         run->length,
                         run->stride,
                         list->blocks,
                         builder->index & INT32_MAX,
                         builder->exact};
    const far_list_run *last = list->run_count ? &list->runs[list->run_count - 1] : NULL;
    if (!last || last->stride != next.stride || last->length != next.length ||
        last->offset + (next.first - last->first) * last->stride != next.offset ||
        last->region != next.region || last->exact != next.exact) {
        FAR_TRY(FAR_RESERVE(list->runs, list->run_capacity, list->run_count + 1));
        list->runs[list->run_count++] = next;
    }
    list->length = !list->blocks || list->length == run->length ? run->length : FAR_MIXED_LENGTHS;
    list->blocks += (uint32_t)count;
    return FAR_OK;
}

static far_status check_run(struct builder *builder, const far_run *run)
{
    far_list *list = builder->list;
    uint64_t end;
    uint64_t bytes;
    if (run->count > FAR_MAX_BLOCKS - list->blocks)
        return FAR_FAIL(FAR_ERR_LIMIT, "a list has at most %u blocks", FAR_MAX_BLOCKS);
    if (__builtin_mul_overflow(run->count - 1, run->stride, &end) ||
        __builtin_add_overflow(end, run->address, &end) ||
        __builtin_add_overflow(end, run->length, &end))
        return FAR_FAIL(FAR_ERR_RANGE, "%sblock %" PRIu32 ": its end%s overflows 64 bits",
                        builder->side, list->blocks, run->count > 1 ? ", or its run's," : "");
    if (__builtin_mul_overflow(run->count, run->length, &bytes) ||
        __builtin_add_overflow(list->bytes, bytes, &list->bytes))
        return FAR_FAIL(FAR_ERR_RANGE,
                        "%sblock %" PRIu32 ": the sum of the lengths overflows 64 bits",
                        builder->side, list->blocks);
    return FAR_OK;
}

/* A run may cross from one region into others. */
static far_status add_run(struct builder *builder, far_run run)
{
    if (run.count)
        FAR_TRY(check_run(builder, &run));
    if (run.count && builder->list->kind == FAR_KIND_FILE &&
        !far_file_id_resolve(builder->list->peer->agent, &run.file))
        return FAR_FAIL(FAR_ERR_INVALID,
                        "%sblock %" PRIu32 ": several files were registered as descriptor %" PRIu64
                        ", so name the file by its region's id",
                        builder->side, builder->list->blocks, run.file);
    while (run.count) {
        FAR_TRY(resolve(builder, &run));
        uint64_t inside = 1;
        if (run.count > 1 && !run.stride) {
            inside = run.count;
        } else if (run.count > 1 && (builder->exact || is_unshadowed(builder))) {
            const far_region_view *view = &builder->region->view;
            uint64_t room = view->address + view->length - (run.address + run.length);
            inside = far_min(run.count, room / run.stride + 1);
        }
        FAR_TRY(append(builder, &run, inside));
        run.address += inside * run.stride;
        run.count -= inside;
    }
    return FAR_OK;
}

/* The run that the blocks begin with. Any two blocks are evenly spaced, so it takes three to make
 * one: scattered blocks then stay single, and their runs are found by division. */
static far_run leading_run(const far_block *blocks, size_t count, bool files)
{
    far_run run = {blocks->address, blocks->length, blocks->file, 0, 1};
    if (count < 3)
        return run;
    uint64_t stride = blocks[1].address - blocks[0].address;
    if (blocks[2].address - blocks[1].address != stride)
        return run;
    size_t even = 1;
    while (even < count && blocks[even].address - blocks[even - 1].address == stride &&
           blocks[even].address >= blocks[even - 1].address && blocks[even].length == run.length &&
           (!files || blocks[even].file == run.file))
        even++;
    if (even >= 3) {
        run.stride = stride;
        run.count = even;
    }
    return run;
}

static far_status index_runs(far_list *list)
{
    uint32_t each = list->run_count > 1 ? list->runs[1].first : FAR_MAX_BLOCKS;
    bool even = list->blocks <= (uint64_t)each * list->run_count;
    for (size_t i = 2; even && i < list->run_count; i++)
        even = list->runs[i].first == i * each;
    list->blocks_per_run = even ? each : 0;
    if (even)
        return FAR_OK;

    list->guide_shift = 0;
    while (list->blocks >> list->guide_shift > list->run_count)
        list->guide_shift++;
    size_t entries = (size_t)(list->blocks >> list->guide_shift) + 2;
    FAR_TRY(FAR_RESERVE(list->guide, list->guide_capacity, entries));
    uint32_t run = 0;
    for (size_t i = 0; i < entries; i++) {
        while (run + 1 < list->run_count && list->runs[run + 1].first <= i << list->guide_shift)
            run++;
        list->guide[i] = run;
    }
    return FAR_OK;
}

far_status far_list_fill(far_list *list, far_peer *peer, far_kind kind,
                         const far_given_blocks *given, const far_implicit_regions *implicit,
                         const char *side)
{
    const far_block *blocks = given->blocks;
    const far_run *runs = given->runs;
    size_t count = given->count;
    if ((unsigned)kind > FAR_KIND_OBJECT)
        return FAR_FAIL(FAR_ERR_INVALID, "%d is not a kind of region", (int)kind);
    if (far_kind_is_storage(kind) && peer != peer->agent->self)
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "a peer's %ss cannot be reached, only the agent's own",
                        far_storage_noun(kind));
    if (count > FAR_MAX_BLOCKS)
        return FAR_FAIL(FAR_ERR_LIMIT, "a list has at most %u blocks", FAR_MAX_BLOCKS);
    if (count && !blocks && !runs)
        return FAR_FAIL(FAR_ERR_INVALID, "the array of %sblocks is null", side);
    list->peer = peer;
    list->kind = kind == FAR_KIND_KEYED ? FAR_KIND_MEMORY : kind;
    list->mapped = true;

    struct builder builder = {.list = list,
                              .side = side,
                              .implicit = implicit,
                              .storage = far_kind_is_storage(kind),
                              .keyed = kind == FAR_KIND_KEYED};
    far_status status = FAR_OK;
    far_read_lock(&peer->regions.lock);
    for (size_t i = 0; status == FAR_OK && i < count;) {
        far_run run =
            runs ? runs[i] : leading_run(blocks + i, count - i, builder.storage || builder.keyed);
        status = add_run(&builder, run);
        i += runs ? 1 : run.count;
    }
    far_read_unlock(&peer->regions.lock);
    if (builder.indices.capacity)
        far_table_clear(&builder.indices);

    if (status == FAR_OK)
        status = index_runs(list);
    if (status != FAR_OK)
        far_list_empty(list);
    return status;
}

far_status far_list_fill_within(far_list *list, far_peer *peer, far_region *region, uint64_t offset,
                                uint64_t length)
{
    struct builder builder = {.list = list, .exact = true};
    far_run run = {.address = region->view.address + offset, .length = length, .count = 1};
    list->peer = peer;
    list->mapped = true;
    list->bytes = length;
    FAR_TRY(index_region(&builder, region));
    FAR_TRY(append(&builder, &run, 1));
    return index_runs(list);
}

void far_list_empty(far_list *list)
{
    for (size_t i = 0; i < list->region_count; i++)
        far_region_drop(list->regions[i]);
    list->region_count = 0;
    list->run_count = 0;
    atomic_store_explicit(&list->has_stale, false, memory_order_relaxed);
    list->flags = 0;
    list->gpus = 0;
    list->blocks = 0;
    list->length = 0;
    list->bytes = 0;
}

void far_list_free_arrays(far_list *list)
{
    free(list->runs);
    free(list->regions);
    free(list->guide);
}

size_t far_list_footprint(const far_list *list)
{
    return sizeof *list + list->run_capacity * sizeof *list->runs +
           list->region_capacity * sizeof(void *) + list->guide_capacity * sizeof *list->guide;
}

/* Publishes a newly allocated list, or frees it if `status` says that filling it failed. */
static far_status finish(far_list *made, far_status status, far_list **list)
{
    made->fork_epoch = made->peer->fork_epoch;
    made->refs = 1;
    far_refs_hold(&made->peer->refs);
    if (status == FAR_OK)
        *list = made;
    else
        far_list_drop(made);
    return status;
}

static far_status create(far_agent *agent, far_peer *peer, far_kind kind,
                         const far_given_blocks *given, far_list **list)
{
    FAR_TRY(far_peer_resolve(agent, &peer));
    far_list *made = calloc(1, sizeof *made);
    if (!made)
        return FAR_FAIL_MEMORY("a list");
    made->peer = peer;
    return finish(made, far_list_fill(made, peer, kind, given, NULL, ""), list);
}

far_status far_list_create(far_agent *agent, far_peer *peer, far_kind kind, const far_block *blocks,
                           size_t count, far_list **list)
{
    FAR_CHECK_HANDLE(agent);
    FAR_REQUIRE(list);
    return create(agent, peer, kind, &(far_given_blocks){blocks, NULL, count}, list);
}

far_status far_list_create_runs(far_agent *agent, far_peer *peer, far_kind kind,
                                const far_run *runs, size_t count, far_list **list)
{
    FAR_CHECK_HANDLE(agent);
    FAR_REQUIRE(list);
    return create(agent, peer, kind, &(far_given_blocks){NULL, runs, count}, list);
}

void far_list_drop(far_list *list)
{
    if (!far_refs_drop(&list->refs))
        return;
    far_list_empty(list);
    far_list_free_arrays(list);
    far_peer_drop(list->peer);
    free(list);
}

far_status far_list_release(far_list *list)
{
    FAR_CHECK_HANDLE(list);
    far_list_drop(list);
    return FAR_OK;
}

far_status far_list_describe(const far_list *list, far_list_info *info)
{
    FAR_CHECK_HANDLE(list);
    FAR_REQUIRE(info);
    far_list_info ours = {
        .kind = list->kind,
        .blocks = list->blocks,
        .runs = list->run_count,
        .bytes = list->bytes,
        .footprint = far_list_footprint(list),
    };
    return far_sized_write(info, &ours, sizeof ours, "far_list_info");
}

far_place far_list_place(const far_list *list, uint32_t index)
{
    const far_list_run *run = far_list_run_of(list, index);
    return (far_place){run, list->regions[run->region],
                       run->offset + (index - run->first) * run->stride};
}

far_status far_list_block(const far_list *list, size_t index, far_block *block)
{
    FAR_CHECK_HANDLE(list);
    FAR_REQUIRE(block);
    if (index >= list->blocks)
        return FAR_FAIL(FAR_ERR_RANGE, "the index %zu is outside a list of %" PRIu32 " blocks",
                        index, list->blocks);
    far_place place = far_list_place(list, (uint32_t)index);
    *block = (far_block){place.region->view.address + place.offset, place.run->length,
                         far_kind_is_storage(list->kind) ? place.region->node.space
                                                         : place.region->view.key};
    return FAR_OK;
}

/* ---- Substitutes ---- */

/* Under the lock of the peer's regions. Returns null if there is none. */
static far_region *substitute_for(const far_selection *blocks, const far_place *place)
{
    if (place->run->exact)
        return NULL;
    far_region *older =
        far_region_map_find_older(&blocks->list->peer->regions, place->region,
                                  place->region->view.address + place->offset, place->run->length);
    bool serves = older && older->view.kind == place->region->view.kind &&
                  !(older->view.flags & blocks->deny_flags);
    /* A program may give one id to different files or objects. */
    if (serves && far_kind_is_storage(older->view.kind))
        serves = far_storage_is_same(older->owned, place->region->owned);
    return serves ? older : NULL;
}

bool far_list_has_substitute(const far_selection *blocks, bool any_region)
{
    far_rwlock *lock = &blocks->list->peer->regions.lock;
    bool found = false;
    far_read_lock(lock);
    for (uint32_t i = blocks->first; i < blocks->end && !found; i++) {
        far_place place = far_list_place(blocks->list, far_index_at(blocks->indices, i));
        found =
            (any_region || far_gate_closed(&place.region->gate)) && substitute_for(blocks, &place);
    }
    far_read_unlock(lock);
    return found;
}

static far_status add_substitutes(struct builder *builder, const far_selection *blocks)
{
    for (uint32_t i = blocks->first; i < blocks->end; i++) {
        far_place place = far_list_place(blocks->list, far_index_at(blocks->indices, i));
        far_region *older =
            far_gate_closed(&place.region->gate) ? substitute_for(blocks, &place) : NULL;
        far_region *region = older ? older : place.region;
        if (!builder->region || region != builder->region)
            FAR_TRY(index_region(builder, region));
        builder->exact = place.run->exact;
        far_run block = {.address = place.region->view.address + place.offset,
                         .length = place.run->length,
                         .stride = place.run->stride};
        FAR_TRY(append(builder, &block, 1));
    }
    return index_runs(builder->list);
}

far_status far_list_substitute(const far_selection *blocks, far_list **list)
{
    far_peer *peer = blocks->list->peer;
    struct builder builder = {.list = calloc(1, sizeof(far_list))};
    if (!builder.list)
        return FAR_FAIL_MEMORY("a list");
    builder.list->peer = peer;
    builder.list->mapped = true;
    far_read_lock(&peer->regions.lock);
    far_status status = add_substitutes(&builder, blocks);
    far_read_unlock(&peer->regions.lock);
    far_table_clear(&builder.indices);
    return finish(builder.list, status, list);
}
