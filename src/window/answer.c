/* The target's side of puts, gets, atomics and batches. Nothing in a call is trusted. */
#include "window/access.h"
#include "window/batch.h"

static far_status check_readable(const far_region_view *view)
{
    if (view->flags & FAR_REGION_NO_REMOTE_READ)
        return FAR_FAIL(FAR_ERR_PERMISSION, "the owner does not let peers read the region");
    return FAR_OK;
}

static far_status refuse_range(void)
{
    return FAR_FAIL(FAR_ERR_RANGE, "the operation lies outside the window");
}

/* Undoes far_region_authorize or far_dynamic_enter. */
static void leave(far_rma_state *rma, far_region *region)
{
    if (region)
        far_region_leave(region);
    else
        far_unlock(&rma->lock);
}

/* ---- A single operation ---- */

/* Returns the number of bytes that a call touches at its target, or 0 if the call is malformed. */
static size_t extent_of(const far_rma_call *call)
{
    switch (call->header.opcode) {
    case FAR_RMA_PUT:
        return call->reply_length ? 0 : call->body_length;
    case FAR_RMA_GET:
        return call->reply_length;
    case FAR_RMA_COMPARE:
        return call->reply_length == far_type_bytes(call->header.type) && call->reply_length <= 8
                   ? call->reply_length
                   : 0;
    default:
        return call->body_length % far_type_bytes(call->header.type) ||
                       (call->reply_length && call->reply_length != call->body_length)
                   ? 0
                   : call->body_length;
    }
}

static far_status check_call(const far_rma_call *call, const far_region_view *view, uint64_t offset)
{
    bool atomic = call->header.opcode == FAR_RMA_REDUCE || call->header.opcode == FAR_RMA_COMPARE;
    if (atomic)
        FAR_TRY(far_atomic_check(call->header.type, call->header.reduction));
    size_t extent = extent_of(call);
    if (!extent || view->kind != FAR_KIND_HOST)
        return far_rma_call_refuse(call);
    if (!far_within(offset, extent, view->length))
        return refuse_range();
    return atomic && call->reply_length ? check_readable(view) : FAR_OK;
}

far_status far_access_answer(far_rma_state *rma, const far_rma_call *call)
{
    const far_rma_header *header = &call->header;
    bool reads = header->opcode == FAR_RMA_GET ||
                 (header->opcode == FAR_RMA_REDUCE && header->reduction == FAR_KEEP);
    far_operation operation = reads ? FAR_READ : FAR_WRITE;
    bool by_address = header->rank == FAR_BY_ADDRESS;
    far_region *region = NULL;
    far_region_view attached;
    FAR_TRY(by_address ? far_dynamic_enter(rma, header->words[0], header->words[1],
                                           far_max(call->body_length, call->reply_length),
                                           operation, &attached, &region)
                       : far_region_authorize(rma->agent, header->words[0], operation, &region));
    const far_region_view *view = by_address ? &attached : &region->view;
    uint64_t offset = header->words[1] - (by_address ? view->address : 0);
    far_status status = check_call(call, view, offset);
    if (status == FAR_OK)
        far_execute(call, far_pointer(view->address + offset), &rma->element_lock);
    leave(rma, region);
    return status;
}

/* ---- A batch ---- */

static bool is_well_formed(const far_batch_entry *entry)
{
    far_action action = entry->action;
    if (!entry->length || !entry->count)
        return false;
    if (action.opcode != FAR_RMA_REDUCE)
        return action.opcode == (action.fetches ? FAR_RMA_GET : FAR_RMA_PUT);
    return far_atomic_check(action.type, action.reduction) == FAR_OK &&
           !(entry->length & (far_type_bytes(action.type) - 1));
}

/* How far the target has got with a batch. */
struct position {
    size_t read;    /* of the body */
    size_t written; /* of the reply */
    bool changed;   /* a block has been written to a window */
};

/* Performs the leading blocks of the entry that lie in one view, and takes them off the entry.
 * Only blocks that are named by their addresses may go on in another region. */
static far_status perform_blocks(far_rma_state *rma, const far_rma_call *call,
                                 far_batch_entry *entry, struct position *at)
{
    bool writes = far_action_writes(entry->action);
    far_operation operation = writes ? FAR_WRITE : FAR_READ;
    far_region *region = NULL;
    far_region_view attached;
    FAR_TRY(entry->key ? far_region_authorize(rma->agent, entry->key, operation, &region)
                       : far_dynamic_enter(rma, call->header.words[0], entry->target.address,
                                           entry->length, operation, &attached, &region));
    const far_region_view *view = entry->key ? &region->view : &attached;
    far_piece_side target = entry->target;
    target.address -= entry->key ? 0 : view->address;
    far_piece piece = {entry->length,
                       far_blocks_within(target, entry->length, entry->count, view->length),
                       {[FAR_TARGET] = {view->address + target.address, target.stride},
                        [FAR_SOURCE] = {(uintptr_t)call->body + at->read, entry->length},
                        [FAR_RESULT] = {(uintptr_t)call->reply + at->written, entry->length}}};
    far_status status = FAR_OK;
    if (view->kind != FAR_KIND_HOST || piece.count < (entry->key ? entry->count : 1))
        status = refuse_range();
    else if (entry->action.fetches)
        status = check_readable(view);
    if (status == FAR_OK)
        far_piece_apply(&piece, entry->action, &rma->element_lock);
    leave(rma, region);
    FAR_TRY(status);

    at->read += writes ? piece.length * piece.count : 0;
    at->written += entry->action.fetches ? piece.length * piece.count : 0;
    at->changed |= writes;
    entry->target.address += piece.count * target.stride;
    entry->count = (uint16_t)(entry->count - piece.count);
    return FAR_OK;
}

static far_status perform_entry(far_rma_state *rma, const far_rma_call *call, struct position *at)
{
    far_batch_entry entry;
    if (call->body_length - at->read < sizeof entry)
        return far_rma_call_refuse(call);
    memcpy(&entry, (const uint8_t *)call->body + at->read, sizeof entry);
    at->read += sizeof entry;
    bool writes = far_action_writes(entry.action);
    size_t bytes = (size_t)entry.length * entry.count;
    if (!is_well_formed(&entry) || (!writes && !entry.action.fetches) ||
        (writes && bytes > call->body_length - at->read) ||
        (entry.action.fetches && bytes > call->reply_length - at->written))
        return far_rma_call_refuse(call);
    while (entry.count)
        FAR_TRY(perform_blocks(rma, call, &entry, at));
    return FAR_OK;
}

static far_status perform_entries(far_rma_state *rma, const far_rma_call *call, struct position *at)
{
    while (at->read < call->body_length)
        FAR_TRY(perform_entry(rma, call, at));
    return at->written == call->reply_length ? FAR_OK : far_rma_call_refuse(call);
}

far_status far_batch_answer(far_rma_state *rma, const far_rma_call *call)
{
    struct position at = {0};
    if (!call->header.type)
        return perform_entries(rma, call, &at);
    if (!call->header.words[1])
        return far_rma_call_refuse(call);
    FAR_TRY(far_lock_take_for_batch(rma, &call->header));
    far_error performed;
    far_error_keep(&performed, perform_entries(rma, call, &at));
    /* If writes before a failed entry have taken effect, what the lock guards is half changed. */
    far_lock_release_for_batch(rma, &call->header, at.changed ? performed.status : FAR_OK);
    return far_error_raise(&performed);
}
