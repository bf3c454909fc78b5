/* Put, get and atomics. An operation takes the first of three methods that applies: direct access,
 * if the target's memory is mapped in this process; a call, if the operation is small and both
 * sides are host memory; or a transfer. */
#include "window/window.h"

#include "core/transfer.h"
#include "memory/gpu.h"
#include "window/atomic.h"

#include <farcopy/backend/copy.h>

#include <stdlib.h>

/* Above this length, a transfer repays the cost of finding or registering the origin's region. */
#define MAX_BYTES_BY_CALL (16 * FAR_KIB)

/* The place in the target's memory that an operation acts on. */
struct location {
    const far_region_view *view;
    uint64_t offset; /* from the start of `view` */
    far_region_view looked_up;
};

/* ---- Executing a call, at the target or through a mapped window ---- */

static far_status check_atomic_target(uint64_t address, far_type type)
{
    if (FAR_UNLIKELY(address & (far_type_bytes(type) - 1)))
        return FAR_FAIL(FAR_ERR_INVALID, "the target of an atomic is not aligned to its %zu bytes",
                        far_type_bytes(type));
    return FAR_OK;
}

/* Returns the number of bytes that a call touches at its target, or 0 if the call is malformed. */
static size_t extent_of(const far_rma_call *call)
{
    size_t width = far_type_bytes(call->header.type);
    switch (call->header.opcode) {
    case FAR_RMA_PUT:
        return call->reply_length ? 0 : call->body_length;
    case FAR_RMA_GET:
        return call->reply_length;
    case FAR_RMA_COMPARE:
        return call->reply_length == width ? width : 0;
    default:
        return call->body_length % width ||
                       (call->reply_length && call->reply_length != call->body_length)
                   ? 0
                   : call->body_length;
    }
}

static inline void copy(void *to, const void *from, size_t length)
{
    if (length < FAR_LARGE_BYTES)
        memmove(to, from, length);
    else
        far_copy_spans(&(far_span){(uintptr_t)to, (uintptr_t)from, length}, 1, FAR_COPY_STREAMED);
}

static inline void execute(const far_rma_call *call, uint8_t *target)
{
    const far_rma_header *header = &call->header;
    size_t width = far_type_bytes(header->type);
    if (header->opcode == FAR_RMA_PUT) {
        copy(target, call->body, call->body_length);
    } else if (header->opcode == FAR_RMA_GET) {
        copy(call->reply, target, call->reply_length);
    } else if (header->opcode == FAR_RMA_COMPARE) {
        far_bits_store(call->reply,
                       far_atomic_compare(target, header->words[2], header->words[3], width),
                       width);
    } else {
        for (size_t at = 0; at < call->body_length; at += width) {
            uint64_t operand = far_bits_load((const uint8_t *)call->body + at, width);
            uint64_t old = far_atomic_reduce(target + at, operand, header->type, header->reduction);
            if (call->reply_length)
                far_bits_store((uint8_t *)call->reply + at, old, width);
        }
    }
}

static bool is_atomic(const far_rma_call *call)
{
    return call->header.opcode == FAR_RMA_REDUCE || call->header.opcode == FAR_RMA_COMPARE;
}

static far_status check_call(const far_rma_call *call, const far_region_view *view)
{
    uint64_t offset = call->header.words[1];
    size_t extent = extent_of(call);
    if (!extent || view->kind != FAR_KIND_HOST)
        return far_rma_call_refuse(call);
    if (!far_within(offset, extent, view->length))
        return FAR_FAIL(FAR_ERR_RANGE, "the operation lies outside the window");
    if (!is_atomic(call))
        return FAR_OK;
    if (call->reply_length && view->flags & FAR_REGION_NO_REMOTE_READ)
        return FAR_FAIL(FAR_ERR_PERMISSION, "the owner does not let peers read the region");
    FAR_TRY(far_atomic_check(call->header.type, call->header.reduction));
    return check_atomic_target(view->address + offset, call->header.type);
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
        execute(call, far_pointer(region->view.address + header->words[1]));
    far_region_leave(region);
    return status;
}

/* ---- Direct access, calls and transfers ---- */

static inline far_status locate(far_window *window, uint32_t rank, uint64_t offset, uint64_t length,
                                struct location *location)
{
    FAR_TRY(far_group_check_rank(window->group, rank));
    location->view = &window->targets[rank].view;
    location->offset = offset;
    if (FAR_UNLIKELY(window->dynamic)) {
        if (!length)
            return FAR_OK;
        FAR_TRY(far_window_look_up(window, rank, offset, length, &location->looked_up));
        location->view = &location->looked_up;
        location->offset -= location->view->address;
    } else if (FAR_UNLIKELY(!far_within(offset, length, window->targets[rank].length))) {
        return FAR_FAIL(FAR_ERR_RANGE,
                        "%" PRIu64 " bytes at offset %" PRIu64 " are outside the %" PRIu64
                        " that rank %" PRIu32 " has in the window",
                        length, offset, window->targets[rank].length, rank);
    }
    return FAR_OK;
}

/* Returns FAR_PENDING if the caller must use another method: the mapping is missing or closed to
 * access, or it became invalid during a get. */
__attribute__((always_inline)) static inline far_status
access_directly(far_window *window, uint32_t rank, const struct location *location,
                const far_rma_call *call)
{
    unsigned slot = far_worker_number();
    far_mapped_window *mapping = far_target_enter(window, rank, slot);
    if (!mapping)
        return FAR_PENDING;
    execute(call, mapping->address + location->offset);
    /* A released window's pages are discarded, so a read that races with the release is invalid. */
    far_status status = FAR_OK;
    if (call->header.opcode == FAR_RMA_GET)
        status = far_mapped_window_is_valid_after_read(mapping) ? FAR_OK : FAR_PENDING;
    else if (call->reply_length && FAR_UNLIKELY(!far_mapped_window_key_is_valid(mapping)))
        status = FAR_FAIL(FAR_ERR_UNKNOWN_OUTCOME,
                          "rank %" PRIu32 " released the window during the atomic", rank);
    far_mapped_window_leave(mapping, slot);
    return status;
}

/* Records a loss for a write that fails before its function returns. Bad arguments are no loss. */
static inline far_status note_if_lost(far_window *window, uint32_t rank, far_status status)
{
    if (FAR_UNLIKELY(status != FAR_OK) && status != FAR_ERR_INVALID && status != FAR_ERR_RANGE &&
        status != FAR_ERR_UNSUPPORTED)
        far_loss_note(window, rank, status);
    return status;
}

_Static_assert((int)FAR_WINDOW_PUT == FAR_RMA_PUT && (int)FAR_WINDOW_GET == FAR_RMA_GET &&
                   (int)FAR_WINDOW_REDUCE == FAR_RMA_REDUCE &&
                   (int)FAR_WINDOW_COMPARE == FAR_RMA_COMPARE,
               "an operation's kind is its opcode");

/* Makes the call, and describes it for a backend that can perform it natively. A region with flags
 * is left to its owner, who checks them. */
static far_status make_call(far_window *window, uint32_t rank, const struct location *location,
                            far_rma_call call, far_transfer **transfer)
{
    call.header.words[0] = location->view->key;
    call.header.words[1] = location->offset;
    FAR_TRY(far_rma_call_make(window->group->members[rank].peer, &call, transfer));
    if (location->view->flags)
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

static far_status begin_call(far_window *window, uint32_t rank, const struct location *location,
                             far_rma_call call, far_request **request)
{
    far_transfer *transfer = NULL;
    FAR_TRY(make_call(window, rank, location, call, &transfer));
    return far_pending_start(window, rank, transfer,
                             call.reply_length ? FAR_READS : FAR_WRITES_A_COPY, request);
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

static far_status begin_transfer(far_window *window, uint32_t rank, const struct location *location,
                                 far_operation operation, far_block origin, far_request **request)
{
    far_peer *peer = window->group->members[rank].peer;
    far_region *region = NULL;
    far_transfer *transfer = NULL;
    FAR_TRY(hold_region(peer, operation, location->view, &region));
    far_status status =
        far_transfer_create_within(peer, region, location->offset, operation, &origin, &transfer);
    far_region_drop(region);
    FAR_TRY(status);
    return far_pending_start(window, rank, transfer, operation == FAR_READ ? FAR_READS : FAR_WRITES,
                             request);
}

/* ---- Put and get ---- */

static far_status find_kind(const void *address, size_t length, far_kind *kind)
{
    far_region_view view = {.address = (uintptr_t)address, .length = length, .kind = FAR_KIND_HOST};
    FAR_TRY(far_gpu_identify(&view));
    *kind = view.kind;
    return FAR_OK;
}

__attribute__((always_inline)) static inline far_status
move(far_window *window, const far_rma_call *call, const void *origin, size_t length, uint32_t rank,
     uint64_t offset, far_request **request)
{
    struct location location;
    far_kind kind = FAR_KIND_HOST;
    FAR_TRY(locate(window, rank, offset, length, &location));
    if (length && FAR_UNLIKELY(!origin))
        return FAR_FAIL(FAR_ERR_INVALID, "the origin is null");
    if (length && FAR_UNLIKELY(far_gpu_may_be_in_use()))
        FAR_TRY(find_kind(origin, length, &kind));

    bool hosts = kind == FAR_KIND_HOST && location.view->kind == FAR_KIND_HOST;
    if (!length || (hosts && access_directly(window, rank, &location, call) == FAR_OK)) {
        if (request)
            *request = far_request_done();
        return FAR_OK;
    }
    if (hosts && length <= MAX_BYTES_BY_CALL)
        return begin_call(window, rank, &location, *call, request);
    return begin_transfer(window, rank, &location,
                          call->header.opcode == FAR_RMA_PUT ? FAR_WRITE : FAR_READ,
                          (far_block){.address = (uintptr_t)origin, .length = length}, request);
}

far_status far_window_put(far_window *window, const void *origin, size_t length, uint32_t rank,
                          uint64_t offset, far_request **request)
{
    FAR_CHECK_HANDLE(window);
    const far_rma_call call = {.header.opcode = FAR_RMA_PUT, .body = origin, .body_length = length};
    return note_if_lost(window, rank, move(window, &call, origin, length, rank, offset, request));
}

far_status far_window_get(far_window *window, void *origin, size_t length, uint32_t rank,
                          uint64_t offset, far_request **request)
{
    FAR_CHECK_HANDLE(window);
    const far_rma_call call = {
        .header.opcode = FAR_RMA_GET, .reply = origin, .reply_length = length};
    return move(window, &call, origin, length, rank, offset, request);
}

/* ---- Atomics ---- */

static inline far_status locate_atomic(far_window *window, far_type type, uint32_t rank,
                                       uint64_t offset, uint64_t length, struct location *location)
{
    FAR_TRY(locate(window, rank, offset, length, location));
    if (FAR_UNLIKELY(location->view->kind == FAR_KIND_GPU))
        return FAR_FAIL(FAR_ERR_UNSUPPORTED,
                        "atomics need host memory, and rank %" PRIu32 " has GPU memory there",
                        rank);
    return check_atomic_target(location->view->address + location->offset, type);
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
    struct location location;
    far_kind kind = FAR_KIND_HOST;
    FAR_TRY(locate_atomic(window, type, rank, offset, length, &location));
    if (length && far_gpu_may_be_in_use())
        FAR_TRY(find_kind(operands, length, &kind));
    if (kind != FAR_KIND_HOST)
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "the operands of an atomic must be in host memory");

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
    return note_if_lost(window, rank,
                        accumulate(window, operands, count, type, reduction, rank, offset));
}

static far_status run_call(far_window *window, uint32_t rank, const struct location *location,
                           far_rma_call call)
{
    far_transfer *transfer = NULL;
    FAR_TRY(make_call(window, rank, location, call, &transfer));
    return far_transfer_run(transfer);
}

/* A broken connection may lose an atomic's result and yet leave no write that can still land. That
 * case is not recorded as a loss, so later fences succeed, as other operations do. */
static far_status note_if_atomic_lost(far_window *window, uint32_t rank, far_status status)
{
    if (status == FAR_ERR_UNKNOWN_OUTCOME &&
        !atomic_load(&window->group->members[rank].peer->transfer_blocks))
        return status;
    return note_if_lost(window, rank, status);
}

__attribute__((always_inline)) static inline far_status
fetch(far_window *window, const far_rma_call *call, uint32_t rank, uint64_t offset)
{
    struct location location;
    far_status status =
        locate_atomic(window, call->header.type, rank, offset, call->reply_length, &location);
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
    static const uint64_t unused = 0;
    FAR_CHECK_HANDLE(window);
    FAR_TRY(far_atomic_check(type, reduction));
    if (reduction == FAR_KEEP)
        operand = &unused;
    FAR_REQUIRE(operand);
    FAR_REQUIRE(result);
    size_t width = far_type_bytes(type);
    const far_rma_call call = {
        {FAR_RMA_REDUCE, (uint8_t)type, (uint8_t)reduction, 0, {0}}, operand, width, result, width};
    return fetch(window, &call, rank, offset);
}

far_status far_window_swap(far_window *window, const void *value, void *result, far_type type,
                           uint32_t rank, uint64_t offset)
{
    return far_window_fetch_and_op(window, value, result, type, FAR_REPLACE, rank, offset);
}

far_status far_window_compare_and_swap(far_window *window, const void *expected, const void *value,
                                       void *result, far_type type, uint32_t rank, uint64_t offset)
{
    FAR_CHECK_HANDLE(window);
    FAR_TRY(far_atomic_check(type, FAR_REPLACE));
    FAR_REQUIRE(expected);
    FAR_REQUIRE(value);
    FAR_REQUIRE(result);
    size_t width = far_type_bytes(type);
    const far_rma_call call = {
        .header = {FAR_RMA_COMPARE, (uint8_t)type, FAR_REPLACE,
                   .words = {0, 0, far_bits_load(expected, width), far_bits_load(value, width)}},
        .reply = result,
        .reply_length = width};
    return fetch(window, &call, rank, offset);
}
