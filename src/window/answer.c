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

static far_status check_call(const far_rma_call *call, const far_region_view *view)
{
    uint64_t offset = call->header.words[1];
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
    far_region *region = NULL;
    FAR_TRY(
        far_region_authorize(rma->agent, header->words[0], reads ? FAR_READ : FAR_WRITE, &region));
    far_status status = check_call(call, &region->view);
    if (status == FAR_OK)
        far_execute(call, far_pointer(region->view.address + header->words[1]), &rma->element_lock);
    far_region_leave(region);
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

static far_status check_entry(const far_batch_entry *entry, const far_region_view *view)
{
    if (view->kind != FAR_KIND_HOST ||
        far_blocks_within(entry->target, entry->length, entry->count, view->length) != entry->count)
        return refuse_range();
    return entry->action.fetches ? check_readable(view) : FAR_OK;
}

/* Performs the entry at `*read` in the body, and advances that position and the one in the reply.
 */
static far_status perform_entry(far_rma_state *rma, const far_rma_call *call, size_t *read,
                                size_t *written)
{
    far_batch_entry entry;
    if (call->body_length - *read < sizeof entry)
        return far_rma_call_refuse(call);
    memcpy(&entry, (const uint8_t *)call->body + *read, sizeof entry);
    *read += sizeof entry;
    bool writes = far_action_writes(entry.action);
    size_t bytes = (size_t)entry.length * entry.count;
    if (!is_well_formed(&entry) || (!writes && !entry.action.fetches) ||
        (writes && bytes > call->body_length - *read) ||
        (entry.action.fetches && bytes > call->reply_length - *written))
        return far_rma_call_refuse(call);

    far_region *region = NULL;
    FAR_TRY(far_region_authorize(rma->agent, entry.key, writes ? FAR_WRITE : FAR_READ, &region));
    far_status status = check_entry(&entry, &region->view);
    far_piece piece = {
        entry.length,
        entry.count,
        {[FAR_TARGET] = {region->view.address + entry.target.address, entry.target.stride},
         [FAR_SOURCE] = {(uintptr_t)call->body + *read, entry.length},
         [FAR_RESULT] = {(uintptr_t)call->reply + *written, entry.length}}};
    if (status == FAR_OK)
        far_piece_apply(&piece, entry.action, &rma->element_lock);
    far_region_leave(region);
    *read += writes ? bytes : 0;
    *written += entry.action.fetches ? bytes : 0;
    return status;
}

static far_status perform_entries(far_rma_state *rma, const far_rma_call *call)
{
    size_t written = 0;
    for (size_t read = 0; read < call->body_length;)
        FAR_TRY(perform_entry(rma, call, &read, &written));
    return written == call->reply_length ? FAR_OK : far_rma_call_refuse(call);
}

far_status far_batch_answer(far_rma_state *rma, const far_rma_call *call)
{
    if (!call->header.type)
        return perform_entries(rma, call);
    if (!call->header.words[1])
        return far_rma_call_refuse(call);
    FAR_TRY(far_lock_take_for_batch(rma, &call->header));
    far_error performed;
    far_error_keep(&performed, perform_entries(rma, call));
    /* Entries before a failed one have taken effect, so what the lock guards is half changed. */
    far_lock_release_for_batch(rma, &call->header,
                               call->body_length > sizeof(far_batch_entry) ? performed.status
                                                                           : FAR_OK);
    return far_error_raise(&performed);
}
