/* Put, get and atomics. An operation takes the first of three methods that applies: direct access,
 * if the target's memory is mapped in this process; a call, if the operation is small and both
 * sides are host memory; or a transfer. */
#include "window/access.h"

#include "core/transfer.h"
#include "window/batch.h"

#include <stdlib.h>

/* Above this length, a transfer repays the cost of finding or registering the origin's region. */
#define MAX_BYTES_BY_CALL (16 * FAR_KIB)

/* ---- Direct access, calls and transfers ---- */

/* Returns FAR_PENDING if the caller must use another method: the mapping is missing or closed to
 * access, it became invalid during a get, or only the owner can update the elements. */
__attribute__((always_inline)) static inline far_status
access_directly(far_window *window, uint32_t rank, const far_location *location,
                const far_rma_call *call)
{
    if (call->header.type &&
        !far_atomic_is_word(location->view->address + location->offset, call->header.type))
        return FAR_PENDING;
    unsigned worker = far_worker_number();
    far_mapped_window *mapping =
        far_mapping_enter(window, rank, &window->targets[rank].part, worker);
    if (!mapping)
        return FAR_PENDING;
    far_execute(call, mapping->address + location->offset, NULL);
    return far_leave_after_access(mapping, worker, rank, call->header.opcode == FAR_RMA_GET,
                                  call->reply_length);
}

_Static_assert((int)FAR_WINDOW_PUT == FAR_RMA_PUT && (int)FAR_WINDOW_GET == FAR_RMA_GET &&
                   (int)FAR_WINDOW_REDUCE == FAR_RMA_REDUCE &&
                   (int)FAR_WINDOW_COMPARE == FAR_RMA_COMPARE,
               "an operation's kind is its opcode");

/* Makes the call, and describes it for a backend that can perform it natively. A region with flags
 * is left to its owner, who checks them, and so are elements that need the owner's lock. */
far_status far_access_make_call(far_window *window, uint32_t rank, const far_location *location,
                                far_rma_call call, far_transfer **transfer)
{
    bool by_address = !location->view->key;
    call.header.rank = by_address ? FAR_BY_ADDRESS : 0;
    call.header.words[0] = by_address ? window->collective.id : location->view->key;
    call.header.words[1] = location->offset + (by_address ? location->view->address : 0);
    FAR_TRY(far_rma_call_make(window->group->members[rank].peer, &call, transfer));
    if (by_address || location->view->flags ||
        (call.header.type &&
         !far_atomic_is_word(location->view->address + location->offset, call.header.type)))
        return FAR_OK;
    (*transfer)->window_op = (far_window_op){
        .kind = (far_window_op_kind)call.header.opcode,
        .type = call.header.type,
        .reduction = call.header.reduction,
        .region = *location->view,
        .offset = location->offset,
        .length = far_max(call.body_length, call.reply_length),
        .operands = call.body_length ? (*transfer)->notification + sizeof call.header : NULL,
        .result = call.reply,
        .expected = call.header.words[2],
        .value = call.header.words[3],
    };
    return FAR_OK;
}

static far_status begin_call(far_window *window, uint32_t rank, const far_location *location,
                             far_rma_call call, far_request **request)
{
    far_pending pending = {.rank = rank,
                           .worker = far_worker_number(),
                           .effect = call.reply_length ? FAR_READS : FAR_WRITES_A_COPY};
    FAR_TRY(far_access_make_call(window, rank, location, call, &pending.transfer));
    return far_pending_start(window, &pending, request);
}

/* Returns the region with a reference. For another agent's memory a temporary region is made, so
 * that no table grows with the number of windows. */
static far_status hold_region(far_peer *peer, far_operation operation, const far_region_view *view,
                              far_region **region)
{
    if (peer == peer->agent->self) {
        FAR_TRY(far_region_authorize(peer->agent, view->key, operation, region));
        far_region_hold(*region);
        far_region_leave(*region);
        return FAR_OK;
    }
    if (!(*region = malloc(sizeof **region)))
        return FAR_FAIL_MEMORY("an operation");
    **region = (far_region){.view = *view, .refs = 1};
    return FAR_OK;
}

static far_status begin_transfer(far_window *window, uint32_t rank, const far_region_view *view,
                                 uint64_t offset, far_operation operation, far_block origin,
                                 far_request **request)
{
    far_peer *peer = window->group->members[rank].peer;
    far_region *region = NULL;
    far_pending pending = {.rank = rank,
                           .worker = far_worker_number(),
                           .effect = operation == FAR_READ ? FAR_READS : FAR_WRITES};
    FAR_TRY(hold_region(peer, operation, view, &region));
    far_status status =
        far_transfer_create_within(peer, region, offset, operation, &origin, &pending.transfer);
    far_region_drop(region);
    FAR_TRY(status);
    return far_pending_start(window, &pending, request);
}

far_status far_access_end(far_window *window, uint32_t rank, bool writes, far_status status,
                          far_request *joined, far_request **request)
{
    if (status == FAR_OK) {
        if (request)
            *request = joined ? joined : &far_request_done;
        return FAR_OK;
    }
    far_error error;
    far_error_keep(&error, status);
    if (joined)
        (void)far_request_release(joined); /* fails only for a bad handle */
    if (writes)
        far_loss_note(window, rank, status);
    far_pending_settle(window, rank);
    return far_error_raise(&error);
}

/* Begins a transfer for each of the adjacent ranges that a block runs through. */
static far_status begin_in_each_range(far_window *window, uint32_t rank, far_region_view view,
                                      uint64_t address, far_operation operation, far_block origin,
                                      far_request **joined)
{
    for (uint64_t done = 0; done < origin.length;) {
        if (done)
            FAR_TRY(far_dynamic_look_up(window, rank, address + done, 1, &view));
        uint64_t offset = address + done - view.address;
        far_block part = {.address = origin.address + done,
                          .length = far_min(origin.length - done, view.length - offset)};
        far_request *request = NULL;
        FAR_TRY(
            begin_transfer(window, rank, &view, offset, operation, part, joined ? &request : NULL));
        if (request)
            far_request_join(joined, request);
        done += part.length;
    }
    return FAR_OK;
}

/* A transfer needs its region's key, so this asks the target what is attached at the address. */
static far_status begin_by_address(far_window *window, uint32_t rank, uint64_t address,
                                   far_operation operation, far_block origin, far_request **request)
{
    far_region_view view;
    FAR_TRY(far_dynamic_look_up(window, rank, address, origin.length, &view));
    if (far_within(address - view.address, origin.length, view.length))
        return begin_transfer(window, rank, &view, address - view.address, operation, origin,
                              request);
    far_request *joined = NULL;
    far_status status = begin_in_each_range(window, rank, view, address, operation, origin,
                                            request ? &joined : NULL);
    return far_access_end(window, rank, operation == FAR_WRITE, status, joined, request);
}

/* ---- Put and get ---- */

static inline far_rma_call call_for(far_operation operation, far_block origin)
{
    void *address = far_pointer(origin.address);
    if (operation == FAR_READ)
        return (far_rma_call){{.opcode = FAR_RMA_GET}, NULL, 0, address, origin.length};
    return (far_rma_call){{.opcode = FAR_RMA_PUT}, address, origin.length, NULL, 0};
}

far_status far_access_begin(far_window *window, uint32_t rank, const far_location *location,
                            far_operation operation, far_block origin, bool hosts,
                            far_request **request)
{
    if (hosts && origin.length <= MAX_BYTES_BY_CALL)
        return begin_call(window, rank, location, call_for(operation, origin), request);
    const far_region_view *view = location->view;
    if (!view->key)
        return begin_by_address(window, rank, view->address + location->offset, operation, origin,
                                request);
    return begin_transfer(window, rank, view, location->offset, operation, origin, request);
}

/* Under a deferred lock an operation goes as one with layouts, which can wait in a batch. */
static far_status move_deferred(far_window *window, far_operation operation, far_block origin,
                                uint32_t rank, uint64_t offset, far_request **request)
{
    far_window_layout layout = {&(far_run){.length = origin.length, .count = 1}, 1, 1, 0};
    void *address = far_pointer(origin.address);
    return operation == FAR_READ
               ? far_window_get_strided(window, address, &layout, rank, offset, &layout, request)
               : far_window_put_strided(window, address, &layout, rank, offset, &layout, request);
}

static far_status collect(far_window *window, uint32_t rank, const far_location *location,
                          far_operation operation, far_block origin)
{
    bool gets = operation == FAR_READ;
    far_piece piece = {origin.length, 1, {[FAR_TARGET] = {.address = location->offset}}};
    piece.sides[gets ? FAR_RESULT : FAR_SOURCE].address = origin.address;
    far_action action = {.opcode = gets ? FAR_RMA_GET : FAR_RMA_PUT, .fetches = gets};
    far_window_batch *batch = NULL;
    FAR_TRY(far_batch_begin(window, rank, NULL, &batch));
    return far_batch_end(batch, far_batch_add(batch, location->view, piece, action), true);
}

__attribute__((always_inline)) static inline far_status
move(far_window *window, far_operation operation, const void *address, size_t length, uint32_t rank,
     uint64_t offset, far_request **request)
{
    const far_block origin = {.address = (uintptr_t)address, .length = length};
    FAR_TRY(far_group_check_rank(window->group, rank));
    if (FAR_UNLIKELY(far_lock_is_deferred(window, rank)))
        return move_deferred(window, operation, origin, rank, offset, request);
    far_location location;
    far_kind kind = FAR_KIND_HOST;
    FAR_TRY(far_locate(window, rank, offset, length, &location));
    if (length && FAR_UNLIKELY(!address))
        return FAR_FAIL(FAR_ERR_INVALID, "the origin is null");
    FAR_TRY(far_find_kind(origin.address, length, &kind));

    const far_rma_call call = call_for(operation, origin);
    bool hosts = kind == FAR_KIND_HOST && location.view->kind == FAR_KIND_HOST;
    if (!length || (hosts && access_directly(window, rank, &location, &call) == FAR_OK)) {
        if (request)
            *request = &far_request_done;
        return FAR_OK;
    }
    if (hosts && !request && far_batch_should_collect(window, rank, length))
        return collect(window, rank, &location, operation, origin);
    return far_access_begin(window, rank, &location, operation, origin, hosts, request);
}

far_status far_window_put(far_window *window, const void *origin, size_t length, uint32_t rank,
                          uint64_t offset, far_request **request)
{
    FAR_CHECK_HANDLE(window);
    return far_note_if_lost(window, rank,
                            move(window, FAR_WRITE, origin, length, rank, offset, request));
}

far_status far_window_get(far_window *window, void *origin, size_t length, uint32_t rank,
                          uint64_t offset, far_request **request)
{
    FAR_CHECK_HANDLE(window);
    return move(window, FAR_READ, origin, length, rank, offset, request);
}

/* ---- Atomics ---- */

static inline far_status locate_atomic(far_window *window, size_t alignment, uint32_t rank,
                                       uint64_t offset, uint64_t length, far_location *location)
{
    FAR_TRY(far_locate(window, rank, offset, length, location));
    FAR_TRY(far_check_atomic_kind(location->view, rank));
    if (FAR_UNLIKELY((location->view->address + location->offset) & (alignment - 1)))
        return FAR_FAIL(FAR_ERR_INVALID, "the target of an atomic is not aligned to %zu bytes",
                        alignment);
    return FAR_OK;
}

static far_status accumulate(far_window *window, const void *operands, size_t count, far_type type,
                             far_reduction reduction, uint32_t rank, uint64_t offset)
{
    FAR_TRY(far_atomic_check(type, reduction));
    if (count)
        FAR_REQUIRE(operands);
    if (count > SIZE_MAX / far_type_bytes(type))
        return FAR_FAIL(FAR_ERR_RANGE, "the length of %zu operands overflows", count);
    size_t length = count * far_type_bytes(type);
    far_location location;
    far_kind kind = FAR_KIND_HOST;
    FAR_TRY(locate_atomic(window, far_types[type].alignment, rank, offset, length, &location));
    FAR_TRY(far_find_kind((uintptr_t)operands, length, &kind));
    if (kind != FAR_KIND_HOST)
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "the operands of an atomic must be in host memory");
    if (FAR_UNLIKELY(far_lock_is_deferred(window, rank)))
        FAR_TRY(far_batch_bypass(window, rank, false));

    far_rma_call call = {
        .header = {FAR_RMA_REDUCE, (uint8_t)type, .reduction = (uint8_t)reduction}};
    for (size_t done = 0; done < length;
         done += call.body_length, location.offset += call.body_length) {
        call.body = (const uint8_t *)operands + done;
        call.body_length = far_min(length - done, FAR_RMA_MAX_BODY);
        if (access_directly(window, rank, &location, &call) != FAR_OK)
            FAR_TRY(begin_call(window, rank, &location, call, NULL));
    }
    return FAR_OK;
}

far_status far_window_accumulate(far_window *window, const void *operands, size_t count,
                                 far_type type, far_reduction reduction, uint32_t rank,
                                 uint64_t offset)
{
    FAR_CHECK_HANDLE(window);
    return far_note_if_lost(window, rank,
                            accumulate(window, operands, count, type, reduction, rank, offset));
}

static far_status run_call(far_window *window, uint32_t rank, const far_location *location,
                           far_rma_call call)
{
    far_transfer *transfer = NULL;
    FAR_TRY(far_access_make_call(window, rank, location, call, &transfer));
    return far_rma_transfer_run(transfer);
}

/* A broken connection may lose an atomic's result and yet leave no write that can still land. That
 * case is not recorded as a loss, so later fences succeed, as other operations do. */
static far_status note_if_atomic_lost(far_window *window, uint32_t rank, far_status status)
{
    if (status == FAR_ERR_UNKNOWN_OUTCOME &&
        !atomic_load(&window->group->members[rank].peer->transfer_blocks))
        return status;
    return far_note_if_lost(window, rank, status);
}

__attribute__((always_inline)) static inline far_status fetch(far_window *window,
                                                              const far_rma_call *call,
                                                              size_t alignment, uint32_t rank,
                                                              uint64_t offset)
{
    far_location location;
    far_status status =
        locate_atomic(window, alignment, rank, offset, call->reply_length, &location);
    if (status == FAR_OK && FAR_UNLIKELY(far_lock_is_deferred(window, rank) ||
                                         atomic_load(&window->targets[rank].ordering)))
        status = far_batch_bypass(window, rank, true);
    if (status == FAR_OK &&
        (status = access_directly(window, rank, &location, call)) == FAR_PENDING)
        status = run_call(window, rank, &location, *call);
    if (FAR_UNLIKELY(status != FAR_OK) && call->header.reduction != FAR_KEEP)
        return note_if_atomic_lost(window, rank, status);
    return status;
}

far_status far_window_fetch_and_op(far_window *window, const void *operand, void *result,
                                   far_type type, far_reduction reduction, uint32_t rank,
                                   uint64_t offset)
{
    static const uint8_t unused[FAR_MAX_TYPE_BYTES];
    FAR_CHECK_HANDLE(window);
    FAR_TRY(far_atomic_check(type, reduction));
    if (reduction == FAR_KEEP)
        operand = unused;
    FAR_REQUIRE(operand);
    FAR_REQUIRE(result);
    size_t width = far_type_bytes(type);
    const far_rma_call call = {
        {FAR_RMA_REDUCE, (uint8_t)type, (uint8_t)reduction, 0, {0}}, operand, width, result, width};
    return fetch(window, &call, far_types[type].alignment, rank, offset);
}

far_status far_window_swap(far_window *window, const void *value, void *result, far_type type,
                           uint32_t rank, uint64_t offset)
{
    return far_window_fetch_and_op(window, value, result, type, FAR_REPLACE, rank, offset);
}

static inline far_status compare(far_window *window, const void *expected, const void *value,
                                 void *result, far_type type, bool aligned, uint32_t rank,
                                 uint64_t offset)
{
    FAR_CHECK_HANDLE(window);
    FAR_TRY(far_atomic_check(type, FAR_REPLACE));
    FAR_REQUIRE(expected);
    FAR_REQUIRE(value);
    FAR_REQUIRE(result);
    size_t width = far_type_bytes(type);
    if (FAR_UNLIKELY(width > 8))
        return FAR_FAIL(FAR_ERR_INVALID, "compare-and-swap takes types of up to 8 bytes");
    const far_rma_call call = {
        .header = {FAR_RMA_COMPARE, (uint8_t)type, FAR_REPLACE,
                   .words = {0, 0, far_bits_load(expected, width), far_bits_load(value, width)}},
        .reply = result,
        .reply_length = width};
    return fetch(window, &call, aligned ? far_types[type].alignment : 1, rank, offset);
}

far_status far_window_compare_and_swap(far_window *window, const void *expected, const void *value,
                                       void *result, far_type type, uint32_t rank, uint64_t offset)
{
    return compare(window, expected, value, result, type, true, rank, offset);
}

far_status far_window_compare_and_swap_unaligned(far_window *window, const void *expected,
                                                 const void *value, void *result, far_type type,
                                                 uint32_t rank, uint64_t offset)
{
    return compare(window, expected, value, result, type, false, rank, offset);
}
