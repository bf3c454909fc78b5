/* Making and ending windows. */
#include "window/window.h"

#include "core/metadata.h"
#include "group/wait.h"
#include "window/batch.h"

#include <farcopy/backend/sized.h>

#include <stdlib.h>
#include <string.h>

enum flavor { OVER_MEMORY = 1, ALLOCATED, DYNAMIC };

/* What each rank tells the other ranks about its part of the window. */
struct part {
    uint32_t status;
    uint16_t flavor;
    uint16_t tag;
    uint8_t region[FAR_REGION_RECORD_BYTES]; /* zero if the rank exposes nothing */
    uint8_t sync_words[FAR_REGION_RECORD_BYTES];
};

static size_t size_for(const far_group *group)
{
    return sizeof(far_window) + group->size * sizeof(far_target);
}

/* ---- Regions ---- */

/* An agent that is being destroyed waits for the gate of its own peer entry before it closes its
 * regions. */
far_status far_window_open_region(far_agent *agent, void *address, size_t length,
                                  far_region **region)
{
    if (!far_gate_enter(&agent->self->gate))
        return FAR_FAIL(FAR_ERR_CLOSED, "the agent was destroyed");
    far_status status = far_region_register(agent, address, length, NULL, region);
    if (status == FAR_OK)
        far_region_hold(*region);
    far_gate_leave(&agent->self->gate);
    return status;
}

static void export_region(void *record, const far_region *region)
{
    far_region_write(&(far_writer){.buffer = record, .capacity = FAR_REGION_RECORD_BYTES},
                     &region->view);
}

/* ---- Creating and releasing ---- */

static void destroy(far_window *window)
{
    far_rma_state *rma = window->rma;
    far_group *group = window->group;
    far_batches_stop_timer(window);
    far_pending_cancel(window);
    far_lock(&rma->lock);
    far_table_remove(&rma->windows, window->collective.id);
    far_dlist_remove(&window->unreported_node);
    far_unlock(&rma->lock);

    far_batches_free(window);
    for (uint32_t rank = 0; rank < group->size; rank++) {
        far_mapping_close(&window->targets[rank].part);
        far_mapping_close(&window->targets[rank].sync_words);
        free(window->targets[rank].known_ranges);
    }
    for (size_t i = 0; i < window->attached_count; i++)
        far_region_deregister_and_drop(window->attached[i]);
    if (window->region)
        far_region_deregister_and_drop(window->region);
    if (window->sync_region)
        far_region_deregister_and_drop(window->sync_region);
    far_slab_free(&window->allocation);
    far_slab_free(&window->sync_block);
    free(window->exposure.ranks);
    free(window->access.ranks);
    far_lock_tickets_free(window);
    free(window->attached);
    free(window);
    far_group_drop(group);
}

/* The window can be destroyed even after a failure. */
static far_status register_window(far_window *window, far_group *group)
{
    far_rma_state *rma = group->rma;
    far_refs_hold(&group->refs);
    window->group = group;
    window->rma = rma;
    window->fork_epoch = group->fork_epoch;
    far_dlist_init(&window->lock_queue);
    far_dlist_init(&window->grants);
    far_dlist_init(&window->abandoned);
    far_dlist_init(&window->unreported_node);
    far_lock(&rma->lock);
    far_collective_init(&window->collective, group, ++group->windows_made);
    far_status status = far_table_put(&rma->windows, window->collective.id, window);
    far_unlock(&rma->lock);
    return status;
}

static far_status init_sync_words(far_window *window)
{
    far_rma_state *rma = window->rma;
    far_slab_block *block = &window->sync_block;
    FAR_TRY(
        far_slab_allocate(&rma->slabs, far_sync_words_bytes(window->group->size), false, block));
    far_lock(&rma->lock);
    window->sync_words = block->address;
    far_unlock(&rma->lock);
    return far_window_open_region(rma->agent, block->address, block->length, &window->sync_region);
}

static far_status init_memory(far_window *window, enum flavor flavor, void *address, size_t length)
{
    window->dynamic = flavor == DYNAMIC;
    FAR_TRY(init_sync_words(window));
    if (!length)
        return FAR_OK;
    if (flavor == ALLOCATED) {
        FAR_TRY(far_slab_allocate(&window->rma->slabs, length, true, &window->allocation));
        address = window->allocation.address;
    }
    return far_window_open_region(window->rma->agent, address, length, &window->region);
}

static bool is_valid_target(const far_window *window, const far_target *target)
{
    const far_region_view *sync_words = &target->sync_words.view;
    return (!target->part.view.length || far_region_view_is_valid(&target->part.view)) &&
           far_region_view_is_valid(sync_words) &&
           sync_words->length == far_sync_words_bytes(window->group->size) &&
           sync_words->allocation_offset % _Alignof(far_sync_words) == 0;
}

static far_status take_parts(far_window *window, const struct part *parts)
{
    const far_group *group = window->group;
    for (uint32_t rank = 0; rank < group->size; rank++) {
        const struct part *part = &parts[rank];
        if (part->status != FAR_OK)
            return far_fail(far_status_of_peer(part->status),
                            "rank %" PRIu32 " could not make its part of the window", rank);
        if (part->flavor != parts[group->rank].flavor)
            return FAR_FAIL(FAR_ERR_MISMATCH, "rank %" PRIu32 " makes another kind of window",
                            rank);
        far_target *target = &window->targets[rank];
        target->part.view = far_region_read(part->region);
        target->sync_words.view = far_region_read(part->sync_words);
        if (!is_valid_target(window, target))
            return FAR_FAIL(FAR_ERR_PROTOCOL, "the part of rank %" PRIu32 " is malformed", rank);
        target->tag = part->tag;
        target->part.unmappable = part->flavor == DYNAMIC ||
                                  target->part.view.flags & FAR_REGION_READ_ONLY ||
                                  (part->flavor == OVER_MEMORY && rank != group->rank);
    }
    return FAR_OK;
}

/* A rank whose own set-up has failed still takes part, so that the group stays usable. */
static far_status exchange_parts(far_window *window, enum flavor flavor, uint16_t tag,
                                 far_status own_status, struct part *parts)
{
    far_error own_error;
    far_error_keep(&own_error, own_status);
    struct part own = {.status = own_status, .flavor = (uint16_t)flavor, .tag = tag};
    if (window->region)
        export_region(own.region, window->region);
    if (window->sync_region)
        export_region(own.sync_words, window->sync_region);

    far_status status = far_collective_gather(&window->group->collective, &own, parts, sizeof own);
    FAR_TRY(far_error_raise(&own_error));
    return status == FAR_OK ? take_parts(window, parts) : status;
}

static far_status create(far_group *group, enum flavor flavor, void *address, size_t length,
                         uint16_t tag, far_window **window)
{
    far_window *made = calloc(1, size_for(group));
    struct part *parts = made ? calloc(group->size, sizeof *parts) : NULL;
    if (!parts) {
        free(made);
        far_collective_break(&group->collective, FAR_ERR_NO_MEMORY);
        return FAR_FAIL_MEMORY("a window");
    }
    far_status status = register_window(made, group);
    if (status == FAR_OK)
        status = init_memory(made, flavor, address, length);
    status = exchange_parts(made, flavor, tag, status, parts);
    free(parts);
    if (status != FAR_OK) {
        destroy(made);
        return status;
    }
    *window = made;
    return FAR_OK;
}

far_status far_window_create(far_group *group, void *address, size_t length, far_window **window)
{
    return far_window_create_tagged(group, address, length, 0, window);
}

far_status far_window_create_tagged(far_group *group, void *address, size_t length, uint16_t tag,
                                    far_window **window)
{
    FAR_CHECK_HANDLE(group);
    FAR_REQUIRE(window);
    return create(group, OVER_MEMORY, address, length, tag, window);
}

far_status far_window_allocate(far_group *group, size_t length, void **address, far_window **window)
{
    FAR_CHECK_HANDLE(group);
    FAR_REQUIRE(address);
    FAR_REQUIRE(window);
    FAR_TRY(create(group, ALLOCATED, NULL, length, 0, window));
    *address = (*window)->allocation.address;
    return FAR_OK;
}

far_status far_window_create_dynamic(far_group *group, far_window **window)
{
    FAR_CHECK_HANDLE(group);
    FAR_REQUIRE(window);
    return create(group, DYNAMIC, NULL, 0, 0, window);
}

far_status far_window_fence(far_window *window)
{
    FAR_CHECK_HANDLE(window);
    far_error flushed;
    const far_group *group = window->group;
    far_serving serving = far_window_serving(window);
    far_wait_expect(group, &serving, group->rank + 1 < group->size ? group->rank + 1 : 0);
    far_error_keep(&flushed, far_pending_flush_serving(window, &serving));
    far_loss loss = far_loss_take_for_fence(window);
    if (flushed.status != FAR_OK)
        loss = (far_loss){.status = flushed.status, .origin = window->group->rank};
    far_status status =
        far_collective_synchronize(&window->collective, &serving, loss, NULL, NULL, 0);
    FAR_TRY(far_error_raise(&flushed));
    return status;
}

far_status far_window_free(far_window *window)
{
    FAR_CHECK_HANDLE(window);
    far_error fenced;
    far_error_keep(&fenced, far_window_fence(window));
    destroy(window);
    return far_error_raise(&fenced);
}

far_status far_window_release(far_window *window)
{
    FAR_CHECK_HANDLE(window);
    destroy(window);
    return FAR_OK;
}

far_status far_window_describe(far_window *window, uint32_t rank, far_window_info *info)
{
    FAR_CHECK_HANDLE(window);
    FAR_REQUIRE(info);
    FAR_TRY(far_group_check_rank(window->group, rank));
    far_target *target = &window->targets[rank];
    bool direct = far_mapping_is_open(window, &target->part);
    far_lock(&window->rma->lock);
    size_t regions = window->attached_count + (window->region != NULL) + 1;
    far_window_info ours = {
        .address = target->part.view.address,
        .length = target->part.view.length,
        .kind = target->part.view.kind,
        .direct = direct,
        .footprint = size_for(window->group) + window->sync_block.length +
                     regions * sizeof(far_region) +
                     window->attached_capacity * sizeof(far_region *),
        .tag = target->tag,
    };
    far_unlock(&window->rma->lock);
    return far_sized_write(info, &ours, sizeof ours, "far_window_info");
}

far_status far_window_find_and_lock(far_rma_state *rma, uint64_t id, far_window **window)
{
    far_lock(&rma->lock);
    if ((*window = far_table_get(&rma->windows, id)) && (*window)->sync_words)
        return FAR_OK;
    far_unlock(&rma->lock);
    return FAR_FAIL(FAR_ERR_STALE, "the target has released the window");
}
