/* Put, get and atomics. An operation takes the first of three methods that applies: direct access,
 * if the target's memory is mapped in this process; a call, if the operation is small and both
 * sides are host memory; or a transfer. */
#include "window/window.h"

#include "core/transfer.h"
#include "memory/copy.h"
#include "memory/gpu.h"
#include "window/atomic.h"

#include <stdlib.h>

/* Above this length, a transfer repays the cost of finding or registering the origin's region. */
#define MOST_BY_CALL (16 * FAR_KIB)

/* The place in the target's memory that an operation acts on. */
struct spot {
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
static size_t extent_of(const far_ask *ask)
{
    size_t width = far_type_bytes(ask->head.type);
    switch (ask->head.verb) {
    case FAR_VERB_PUT:
        return ask->reply_length ? 0 : ask->body_length;
    case FAR_VERB_GET:
        return ask->reply_length;
    case FAR_VERB_COMPARE:
        return ask->reply_length == width ? width : 0;
    default:
        return ask->body_length % width ||
                       (ask->reply_length && ask->reply_length != ask->body_length)
                   ? 0
                   : ask->body_length;
    }
}

static inline void copy(void *to, const void *from, size_t length)
{
    if (length < FAR_LARGE_BYTES)
        memmove(to, from, length);
    else
        far_copy_spans(&(far_span){(uintptr_t)to, (uintptr_t)from, length}, 1, FAR_COPY_STREAMED);
}

static inline void carry_out(const far_ask *ask, uint8_t *target)
{
    const far_head *head = &ask->head;
    size_t width = far_type_bytes(head->type);
    if (head->verb == FAR_VERB_PUT) {
        copy(target, ask->body, ask->body_length);
    } else if (head->verb == FAR_VERB_GET) {
        copy(ask->reply, target, ask->reply_length);
    } else if (head->verb == FAR_VERB_COMPARE) {
        far_bits_store(ask->reply,
                       far_atomic_compare(target, head->words[2], head->words[3], width), width);
    } else {
        for (size_t at = 0; at < ask->body_length; at += width) {
            uint64_t operand = far_bits_load((const uint8_t *)ask->body + at, width);
            uint64_t old = far_atomic_reduce(target + at, operand, head->type, head->reduction);
            if (ask->reply_length)
                far_bits_store((uint8_t *)ask->reply + at, old, width);
        }
    }
}

static bool is_atomic(const far_ask *ask)
{
    return ask->head.verb == FAR_VERB_REDUCE || ask->head.verb == FAR_VERB_COMPARE;
}

static far_status check_call(const far_ask *ask, const far_region_view *view)
{
    uint64_t offset = ask->head.words[1];
    size_t extent = extent_of(ask);
    if (!extent || view->kind != FAR_KIND_HOST)
        return far_ask_refuse(ask);
    if (!far_within(offset, extent, view->length))
        return FAR_FAIL(FAR_ERR_RANGE, "the operation lies outside the window");
    if (!is_atomic(ask))
        return FAR_OK;
    if (ask->reply_length && view->flags & FAR_REGION_NO_REMOTE_READ)
        return FAR_FAIL(FAR_ERR_PERMISSION, "the owner does not let peers read the region");
    FAR_TRY(far_atomic_check(ask->head.type, ask->head.reduction));
    return check_atomic_target(view->address + offset, ask->head.type);
}

far_status far_access_answer(far_hub *hub, const far_ask *ask)
{
    const far_head *head = &ask->head;
    bool reads = head->verb == FAR_VERB_GET ||
                 (head->verb == FAR_VERB_REDUCE && head->reduction == FAR_KEEP);
    far_region *region = NULL;
    FAR_TRY(far_region_admit(hub->agent, head->words[0], reads ? FAR_READ : FAR_WRITE, &region));
    far_status status = check_call(ask, &region->view);
    if (status == FAR_OK)
        carry_out(ask, far_pointer(region->view.address + head->words[1]));
    far_region_leave(region);
    return status;
}

/* ---- Direct access, calls and transfers ---- */

static inline far_status locate(far_window *window, uint32_t rank, uint64_t offset, uint64_t length,
                                struct spot *spot)
{
    FAR_TRY(far_group_check_rank(window->group, rank));
    spot->view = &window->targets[rank].view;
    spot->offset = offset;
    if (FAR_UNLIKELY(window->dynamic)) {
        if (!length)
            return FAR_OK;
        FAR_TRY(far_window_look_up(window, rank, offset, length, &spot->looked_up));
        spot->view = &spot->looked_up;
        spot->offset -= spot->view->address;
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
go_directly(far_window *window, uint32_t rank, const struct spot *spot, const far_ask *ask)
{
    unsigned slot = far_worker_number();
    far_aperture *aperture = far_target_enter(window, rank, slot);
    if (!aperture)
        return FAR_PENDING;
    carry_out(ask, aperture->address + spot->offset);
    /* A released window's pages are discarded, so a read that races with the release is invalid. */
    far_status status = FAR_OK;
    if (ask->head.verb == FAR_VERB_GET)
        status = far_aperture_still_stands(aperture) ? FAR_OK : FAR_PENDING;
    else if (ask->reply_length && FAR_UNLIKELY(!far_aperture_key_stands(aperture)))
        status = FAR_FAIL(FAR_ERR_UNKNOWN_OUTCOME,
                          "rank %" PRIu32 " released the window during the atomic", rank);
    far_aperture_leave(aperture, slot);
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

static far_ask aimed(const far_ask *ask, const struct spot *spot)
{
    far_ask copy = *ask;
    copy.head.words[0] = spot->view->key;
    copy.head.words[1] = spot->offset;
    return copy;
}

static far_status begin_call(far_window *window, uint32_t rank, const struct spot *spot,
                             far_ask ask, far_request **request)
{
    far_transfer *transfer = NULL;
    ask = aimed(&ask, spot);
    FAR_TRY(far_ask_make(window->group->members[rank].peer, &ask, &transfer));
    return far_pending_start(window, rank, transfer,
                             ask.reply_length ? FAR_READS : FAR_WRITES_A_COPY, request);
}

/* Returns the region with a reference. For another agent's memory a temporary region is made, so
 * that no table grows with the number of windows. */
static far_status hold_region(far_peer *peer, far_operation operation, const far_region_view *view,
                              far_region **region)
{
    if (peer == peer->agent->self) {
        FAR_TRY(far_region_admit(peer->agent, view->key, operation, region));
        far_region_hold(*region);
        far_region_leave(*region);
        return FAR_OK;
    }
    if (!(*region = malloc(sizeof **region)))
        return FAR_FAIL_MEMORY("an operation");
    **region = (far_region){.view = *view, .refs = 1};
    return FAR_OK;
}

static far_status begin_transfer(far_window *window, uint32_t rank, const struct spot *spot,
                                 far_operation operation, far_block origin, far_request **request)
{
    far_peer *peer = window->group->members[rank].peer;
    far_region *region = NULL;
    far_transfer *transfer = NULL;
    FAR_TRY(hold_region(peer, operation, spot->view, &region));
    far_status status =
        far_transfer_create_within(peer, region, spot->offset, operation, &origin, &transfer);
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

__attribute__((always_inline)) static inline far_status move(far_window *window, const far_ask *ask,
                                                             const void *origin, size_t length,
                                                             uint32_t rank, uint64_t offset,
                                                             far_request **request)
{
    struct spot spot;
    far_kind kind = FAR_KIND_HOST;
    FAR_TRY(locate(window, rank, offset, length, &spot));
    if (length && FAR_UNLIKELY(!origin))
        return FAR_FAIL(FAR_ERR_INVALID, "the origin is null");
    if (length && FAR_UNLIKELY(far_gpu_may_be_in_use()))
        FAR_TRY(find_kind(origin, length, &kind));

    bool hosts = kind == FAR_KIND_HOST && spot.view->kind == FAR_KIND_HOST;
    if (!length || (hosts && go_directly(window, rank, &spot, ask) == FAR_OK)) {
        if (request)
            *request = far_request_done();
        return FAR_OK;
    }
    if (hosts && length <= MOST_BY_CALL)
        return begin_call(window, rank, &spot, *ask, request);
    return begin_transfer(window, rank, &spot,
                          ask->head.verb == FAR_VERB_PUT ? FAR_WRITE : FAR_READ,
                          (far_block){.address = (uintptr_t)origin, .length = length}, request);
}

far_status far_window_put(far_window *window, const void *origin, size_t length, uint32_t rank,
                          uint64_t offset, far_request **request)
{
    FAR_CHECK_HANDLE(window);
    const far_ask ask = {.head.verb = FAR_VERB_PUT, .body = origin, .body_length = length};
    return note_if_lost(window, rank, move(window, &ask, origin, length, rank, offset, request));
}

far_status far_window_get(far_window *window, void *origin, size_t length, uint32_t rank,
                          uint64_t offset, far_request **request)
{
    FAR_CHECK_HANDLE(window);
    const far_ask ask = {.head.verb = FAR_VERB_GET, .reply = origin, .reply_length = length};
    return move(window, &ask, origin, length, rank, offset, request);
}

/* ---- Atomics ---- */

static inline far_status locate_atomic(far_window *window, far_type type, uint32_t rank,
                                       uint64_t offset, uint64_t length, struct spot *spot)
{
    FAR_TRY(locate(window, rank, offset, length, spot));
    if (FAR_UNLIKELY(spot->view->kind == FAR_KIND_GPU))
        return FAR_FAIL(FAR_ERR_UNSUPPORTED,
                        "atomics need host memory, and rank %" PRIu32 " has GPU memory there",
                        rank);
    return check_atomic_target(spot->view->address + spot->offset, type);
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
    struct spot spot;
    far_kind kind = FAR_KIND_HOST;
    FAR_TRY(locate_atomic(window, type, rank, offset, length, &spot));
    if (length && far_gpu_may_be_in_use())
        FAR_TRY(find_kind(operands, length, &kind));
    if (kind != FAR_KIND_HOST)
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "the operands of an atomic must be in host memory");

    far_ask ask = {.head = {FAR_VERB_REDUCE, (uint8_t)type, .reduction = (uint8_t)reduction}};
    for (size_t done = 0; done < length; done += ask.body_length, spot.offset += ask.body_length) {
        ask.body = (const uint8_t *)operands + done;
        ask.body_length = far_min(length - done, FAR_MAX_BODY);
        if (go_directly(window, rank, &spot, &ask) != FAR_OK)
            FAR_TRY(begin_call(window, rank, &spot, ask, NULL));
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

static far_status call_now(far_window *window, uint32_t rank, const struct spot *spot, far_ask ask)
{
    ask = aimed(&ask, spot);
    return far_ask_now(window->group->members[rank].peer, &ask);
}

/* A broken connection may lose an atomic's result and yet leave no write that can still land. That
 * case is not recorded as a loss, so later fences succeed, as other operations do. */
static far_status note_if_atomic_lost(far_window *window, uint32_t rank, far_status status)
{
    if (status == FAR_ERR_UNKNOWN_OUTCOME &&
        !atomic_load(&window->group->members[rank].peer->unsettled))
        return status;
    return note_if_lost(window, rank, status);
}

__attribute__((always_inline)) static inline far_status
fetch(far_window *window, const far_ask *ask, uint32_t rank, uint64_t offset)
{
    struct spot spot;
    far_status status =
        locate_atomic(window, ask->head.type, rank, offset, ask->reply_length, &spot);
    if (status == FAR_OK && (status = go_directly(window, rank, &spot, ask)) == FAR_PENDING)
        status = call_now(window, rank, &spot, *ask);
    if (FAR_UNLIKELY(status != FAR_OK) && ask->head.reduction != FAR_KEEP)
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
    const far_ask ask = {{FAR_VERB_REDUCE, (uint8_t)type, (uint8_t)reduction, 0, {0}},
                         operand,
                         width,
                         result,
                         width};
    return fetch(window, &ask, rank, offset);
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
    const far_ask ask = {
        .head = {FAR_VERB_COMPARE, (uint8_t)type, FAR_REPLACE,
                 .words = {0, 0, far_bits_load(expected, width), far_bits_load(value, width)}},
        .reply = result,
        .reply_length = width};
    return fetch(window, &ask, rank, offset);
}
