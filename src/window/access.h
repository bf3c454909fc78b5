/* What the files of put, get and atomics share. */
#ifndef FAR_WINDOW_ACCESS_H
#define FAR_WINDOW_ACCESS_H

#include "memory/gpu.h"
#include "window/piece.h"
#include "window/window.h"

/* The place in the target's memory that an operation acts on. */
typedef struct far_location {
    const far_region_view *view;
    uint64_t offset; /* from the start of `view` */
    far_region_view looked_up;
} far_location;

static inline far_status far_locate(far_window *window, uint32_t rank, uint64_t offset,
                                    uint64_t length, far_location *location)
{
    FAR_TRY(far_group_check_rank(window->group, rank));
    location->view = &window->targets[rank].part.view;
    location->offset = offset;
    if (FAR_UNLIKELY(window->dynamic)) {
        if (!length)
            return FAR_OK;
        FAR_TRY(far_dynamic_locate(window, rank, offset, length, &location->looked_up));
        location->view = &location->looked_up;
        location->offset -= location->view->address;
    } else if (FAR_UNLIKELY(!far_within(offset, length, location->view->length))) {
        return FAR_FAIL(FAR_ERR_RANGE,
                        "%" PRIu64 " bytes at offset %" PRIu64 " are outside the %" PRIu64
                        " that rank %" PRIu32 " has in the window",
                        length, offset, location->view->length, rank);
    }
    return FAR_OK;
}

/* Finds the kind of the caller's memory. `*kind` is FAR_KIND_HOST beforehand. */
static inline far_status far_find_kind(uint64_t address, size_t length, far_kind *kind)
{
    if (!length || !FAR_UNLIKELY(far_gpu_may_be_in_use()))
        return FAR_OK;
    far_region_view view = {.address = address, .length = length, .kind = FAR_KIND_HOST};
    FAR_TRY(far_gpu_identify(&view));
    *kind = view.kind;
    return FAR_OK;
}

static inline far_status far_check_atomic_kind(const far_region_view *view, uint32_t rank)
{
    if (FAR_UNLIKELY(view->kind == FAR_KIND_GPU))
        return FAR_FAIL(FAR_ERR_UNSUPPORTED,
                        "atomics need host memory, and rank %" PRIu32 " has GPU memory there",
                        rank);
    return FAR_OK;
}

/* Records a loss for a write that fails before its function returns. Bad arguments are no loss. */
static inline far_status far_note_if_lost(far_window *window, uint32_t rank, far_status status)
{
    if (FAR_UNLIKELY(status != FAR_OK) && status != FAR_ERR_INVALID && status != FAR_ERR_RANGE &&
        status != FAR_ERR_UNSUPPORTED)
        far_loss_note(window, rank, status);
    return status;
}

/* Leaves a mapping after a direct access. A released window's pages are discarded, so what is
 * fetched during the release is invalid. A get then gives FAR_PENDING, to be repeated by other
 * means. */
static inline far_status far_leave_after_access(far_mapped_window *mapping, unsigned worker,
                                                uint32_t rank, bool gets, bool fetches)
{
    far_status status = FAR_OK;
    if (gets)
        status = far_mapped_window_is_valid_after_read(mapping) ? FAR_OK : FAR_PENDING;
    else if (fetches && FAR_UNLIKELY(!far_mapped_window_key_is_valid(mapping)))
        status = FAR_FAIL(FAR_ERR_UNKNOWN_OUTCOME,
                          "rank %" PRIu32 " released the window during the atomic", rank);
    far_mapped_window_leave(mapping, worker);
    return status;
}

/* Executes a put, get, reduce or compare call, at the target or through a mapped window. */
static inline void far_execute(const far_rma_call *call, uint8_t *target, far_mutex *owner_lock)
{
    const far_rma_header *header = &call->header;
    if (header->opcode == FAR_RMA_PUT)
        far_copy_block(target, call->body, call->body_length);
    else if (header->opcode == FAR_RMA_GET)
        far_copy_block(call->reply, target, call->reply_length);
    else if (header->opcode == FAR_RMA_COMPARE)
        far_atomic_compare(target, header->words[2], header->words[3], call->reply, header->type,
                           owner_lock);
    else
        far_atomic_reduce(target, call->body, call->reply_length ? call->reply : NULL,
                          call->body_length, header->type, header->reduction, owner_lock);
}

/* Makes the transfer for such a call. */
far_status far_access_make_call(far_window *window, uint32_t rank, const far_location *location,
                                far_rma_call call, far_transfer **transfer);

/* Begins a put or a get of one block, as a call or as transfers. `hosts` says that both sides are
 * host memory. */
far_status far_access_begin(far_window *window, uint32_t rank, const far_location *location,
                            far_operation operation, far_block origin, bool hosts,
                            far_request **request);

/* Ends the call that has begun an operation in parts, whose requests are `joined`. After an error
 * the caller may free its memory, so this then waits for the parts that have begun. */
far_status far_access_end(far_window *window, uint32_t rank, bool writes, far_status status,
                          far_request *joined, far_request **request);

#endif
