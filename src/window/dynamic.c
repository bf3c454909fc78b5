/* Dynamic windows. An origin asks the target once which range lies at an address, and remembers the
 * answer. The range may have been detached or attached anew since, so later calls name no key but
 * the window and the address, and the target finds whatever is attached there by then. Bytes that
 * run on into adjacent ranges are named in the same way, since no one key covers them. */
#include "window/window.h"

#include "core/metadata.h"

#include <farcopy/backend/array.h>

#include <stdlib.h>
#include <string.h>

/* ---- Attaching. The static functions run under the RMA state's lock ---- */

static far_status insert(far_window *window, far_region *region)
{
    const far_region_view *view = &region->view;
    size_t at = far_regions_upper_bound(window->attached, window->attached_count,
                                        view->address + view->length - 1);
    const far_region_view *before = at ? &window->attached[at - 1]->view : NULL;
    if (before && before->address + before->length > view->address)
        return FAR_FAIL(FAR_ERR_BUSY, "the range overlaps the one attached at 0x%" PRIx64,
                        before->address);
    FAR_TRY(FAR_RESERVE(window->attached, window->attached_capacity, window->attached_count + 1));
    memmove(&window->attached[at + 1], &window->attached[at],
            (window->attached_count++ - at) * sizeof(far_region *));
    window->attached[at] = region;
    return FAR_OK;
}

static far_region *extract(far_window *window, uint64_t address)
{
    size_t at = far_regions_upper_bound(window->attached, window->attached_count, address);
    if (!at || window->attached[at - 1]->view.address != address)
        return NULL;
    far_region *region = window->attached[at - 1];
    memmove(&window->attached[at - 1], &window->attached[at],
            (window->attached_count-- - at) * sizeof(far_region *));
    return region;
}

far_status far_window_attach(far_window *window, void *address, size_t length)
{
    FAR_CHECK_HANDLE(window);
    if (!window->dynamic)
        return FAR_FAIL(FAR_ERR_INVALID, "memory can be attached to a dynamic window alone");
    far_region *region = NULL;
    FAR_TRY(far_window_open_region(window->rma->agent, address, length, &region));
    far_lock(&window->rma->lock);
    far_status status = insert(window, region);
    far_unlock(&window->rma->lock);
    if (status != FAR_OK)
        far_region_deregister_and_drop(region);
    return status;
}

far_status far_window_detach(far_window *window, void *address)
{
    FAR_CHECK_HANDLE(window);
    far_lock(&window->rma->lock);
    far_region *region = extract(window, (uintptr_t)address);
    far_unlock(&window->rma->lock);
    if (!region)
        return FAR_FAIL(FAR_ERR_NOT_FOUND, "no range is attached at %p", address);
    far_region_deregister_and_drop(region);
    return FAR_OK;
}

/* ---- At the target ---- */

/* Finds the range that has `address`, if it and adjacent ranges of its kind have all the bytes. */
static far_status find_first(const far_window *window, uint64_t address, uint64_t length,
                             far_region_view *view)
{
    size_t at = far_regions_upper_bound(window->attached, window->attached_count, address);
    *view = at ? window->attached[at - 1]->view : (far_region_view){0};
    for (uint64_t reach = view->length; !at || !far_within(address - view->address, length, reach);
         at++) {
        const far_region_view *next =
            at < window->attached_count ? &window->attached[at]->view : NULL;
        if (!next || next->address != view->address + reach || next->kind != view->kind)
            return FAR_FAIL(FAR_ERR_RANGE,
                            "%" PRIu64 " bytes at 0x%" PRIx64
                            " are not all attached, in one kind of memory",
                            length, address);
        reach += next->length;
    }
    return FAR_OK;
}

/* Makes the view of their first range cover all the bytes. If it has to grow, it loses its key. */
static void stretch(far_region_view *view, uint64_t address, uint64_t length)
{
    if (!far_within(address - view->address, length, view->length))
        *view = (far_region_view){.address = view->address,
                                  .length = address - view->address + length,
                                  .kind = view->kind};
}

far_status far_dynamic_enter(far_rma_state *rma, uint64_t id, uint64_t address, uint64_t length,
                             far_operation operation, far_region_view *view, far_region **region)
{
    far_window *window = NULL;
    FAR_TRY(far_window_find_and_lock(rma, id, &window));
    far_status status = find_first(window, address, length, view);
    stretch(view, address, length);
    *region = NULL;
    if (status == FAR_OK && !view->key)
        return FAR_OK;
    far_unlock(&rma->lock);
    return status == FAR_OK ? far_region_authorize(rma->agent, view->key, operation, region)
                            : status;
}

far_status far_dynamic_answer(far_rma_state *rma, const far_rma_call *call)
{
    const uint64_t *words = call->header.words;
    far_region_view view;
    if (call->reply_length != FAR_REGION_RECORD_BYTES)
        return far_rma_call_refuse(call);
    far_window *window = NULL;
    FAR_TRY(far_window_find_and_lock(rma, words[0], &window));
    far_status status = find_first(window, words[1], words[2], &view);
    far_unlock(&rma->lock);
    FAR_TRY(status);
    far_region_write(&(far_writer){.buffer = call->reply, .capacity = call->reply_length}, &view);
    return FAR_OK;
}

/* ---- At the origin ---- */

/* The latest ranges of host memory that one target has named. */
struct far_known_ranges {
    far_block ranges[8];
    size_t next; /* to be replaced */
};

/* Forgets the ranges that overlap the view, since those have been detached. Without memory for the
 * table, each operation goes on asking. */
static void remember(far_window *window, uint32_t rank, const far_region_view *view)
{
    far_target *target = &window->targets[rank];
    far_write_lock(&window->mappings_lock);
    if (!target->known_ranges)
        target->known_ranges = calloc(1, sizeof *target->known_ranges);
    struct far_known_ranges *known = target->known_ranges;
    far_block *vacant = NULL;
    for (size_t i = 0; known && i < FAR_COUNT(known->ranges); i++) {
        far_block *range = &known->ranges[i];
        if (range->address < view->address + view->length &&
            view->address < range->address + range->length)
            *range = (far_block){0};
        vacant = range->length ? vacant : range;
    }
    if (known && view->kind == FAR_KIND_HOST) {
        vacant = vacant ? vacant : &known->ranges[known->next++ % FAR_COUNT(known->ranges)];
        *vacant = (far_block){.address = view->address, .length = view->length};
    }
    far_write_unlock(&window->mappings_lock);
}

far_status far_dynamic_look_up(far_window *window, uint32_t rank, uint64_t address, uint64_t length,
                               far_region_view *view)
{
    uint8_t record[FAR_REGION_RECORD_BYTES];
    far_rma_call call = {
        .header = {FAR_RMA_LOOK_UP, .words = {window->collective.id, address, length}},
        .reply = record,
        .reply_length = sizeof record};
    FAR_TRY(far_rma_call_run(window->group->members[rank].peer, &call));
    *view = far_region_read(record);
    if (!far_region_view_is_valid(view) || !far_within(address - view->address, 1, view->length) ||
        !far_within(address, length, UINT64_MAX))
        return FAR_FAIL(FAR_ERR_PROTOCOL, "rank %" PRIu32 " named a malformed range", rank);
    remember(window, rank, view);
    return FAR_OK;
}

far_status far_dynamic_locate(far_window *window, uint32_t rank, uint64_t address, uint64_t length,
                              far_region_view *view)
{
    bool found = false;
    far_read_lock(&window->mappings_lock);
    const struct far_known_ranges *known = window->targets[rank].known_ranges;
    for (size_t i = 0; known && !found && i < FAR_COUNT(known->ranges); i++) {
        far_block range = known->ranges[i];
        if ((found = far_within(address - range.address, length, range.length)))
            *view = (far_region_view){
                .address = range.address, .length = range.length, .kind = FAR_KIND_HOST};
    }
    far_read_unlock(&window->mappings_lock);
    if (!found)
        FAR_TRY(far_dynamic_look_up(window, rank, address, length, view));
    stretch(view, address, length);
    return FAR_OK;
}
