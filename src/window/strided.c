/* Operations with layouts. They are checked as a whole, and then divided into pieces. The pieces
 * are performed directly if the target is mapped. Otherwise atomics and small blocks go into the
 * target's batch, and any other block goes as a put or a get of its own. */
#include "window/access.h"
#include "window/batch.h"

#include <farcopy/backend/sized.h>

/* From this length on, a block fills most of a batch, and a transfer copies it less often. */
#define MIN_UNBATCHED_BYTES (16 * FAR_KIB)

struct operation {
    far_window *window;
    uint32_t rank;
    far_action action;
    const far_window_layout *layouts[FAR_SIDES];
    uint64_t bases[FAR_SIDES];

    far_layout_summary target;
    far_kind origin_kind;
    far_location location; /* `view` is the region of the latest piece */
    uint64_t region_start; /* where that region starts, as the target layout counts */

    far_window_batch *batch; /* locked, or null */
    far_request **joined;    /* null if the caller wants no request */
};

typedef far_status piece_function(struct operation *operation, far_piece *piece, void *context);

static inline far_status for_each_piece(struct operation *operation, piece_function *function,
                                        void *context)
{
    far_layout_cursor cursors[FAR_SIDES];
    for (int side = 0; side < FAR_SIDES; side++)
        cursors[side] =
            (far_layout_cursor){operation->layouts[side], .base = operation->bases[side]};
    for (uint64_t left = operation->target.bytes; left;) {
        far_piece piece;
        far_piece_take(cursors, &piece);
        left -= piece.length * piece.count;
        FAR_TRY(function(operation, &piece, context));
    }
    return FAR_OK;
}

static bool is_atomic(const struct operation *operation)
{
    return operation->action.opcode == FAR_RMA_REDUCE;
}

/* ---- Checking ---- */

static far_status check_elements(const struct operation *operation,
                                 const far_layout_summary *summary, const char *name)
{
    if (is_atomic(operation) && summary->length_bits & (far_type_bytes(operation->action.type) - 1))
        return FAR_FAIL(FAR_ERR_INVALID, "a block of the %s has no whole number of elements", name);
    return FAR_OK;
}

static far_status check_origin(struct operation *operation, int side)
{
    const char *name = !is_atomic(operation) ? "origin"
                       : side == FAR_SOURCE  ? "operands"
                                             : "result";
    far_layout_summary summary;
    FAR_TRY(far_layout_summarize(operation->layouts[side], operation->bases[side], name, &summary));
    if (summary.bytes != operation->target.bytes)
        return FAR_FAIL(FAR_ERR_INVALID,
                        "the layout of the %s has %" PRIu64 " bytes, and the target's %" PRIu64,
                        name, summary.bytes, operation->target.bytes);
    if (!summary.bytes)
        return FAR_OK;
    if (!summary.first)
        return FAR_FAIL(FAR_ERR_INVALID, "the address of the %s is null", name);
    FAR_TRY(check_elements(operation, &summary, name));
    FAR_TRY(far_find_kind(summary.first, 1, &operation->origin_kind));
    if (is_atomic(operation) && operation->origin_kind != FAR_KIND_HOST)
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "the %s of an atomic must be in host memory", name);
    return FAR_OK;
}

static far_status locate(struct operation *operation, uint64_t offset, uint64_t length)
{
    far_location *location = &operation->location;
    FAR_TRY(far_locate(operation->window, operation->rank, offset, length, location));
    operation->region_start = offset - location->offset;
    return is_atomic(operation) ? far_check_atomic_kind(location->view, operation->rank) : FAR_OK;
}

/* Takes the leading blocks of `rest` that lie in one region, with their target as offsets in it.
 * Only in a dynamic window can that be another region than the previous piece's. */
static far_status take_within_region(struct operation *operation, far_piece *rest, far_piece *taken)
{
    for (*taken = *rest;;) {
        far_piece_side *target = &taken->sides[FAR_TARGET];
        target->address = rest->sides[FAR_TARGET].address - operation->region_start;
        taken->count =
            far_blocks_within(*target, rest->length, rest->count, operation->location.view->length);
        if (taken->count)
            break;
        FAR_TRY(locate(operation, rest->sides[FAR_TARGET].address, rest->length));
    }
    far_piece_skip(rest, taken->count);
    return FAR_OK;
}

static far_status check_attached(struct operation *operation, far_piece *piece, void *unused)
{
    (void)unused;
    for (far_piece taken; piece->count;)
        FAR_TRY(take_within_region(operation, piece, &taken));
    return FAR_OK;
}

static far_status check(struct operation *operation)
{
    far_layout_summary *target = &operation->target;
    FAR_TRY(far_group_check_rank(operation->window->group, operation->rank));
    FAR_TRY(far_layout_summarize(operation->layouts[FAR_TARGET], operation->bases[FAR_TARGET],
                                 "target", target));
    FAR_TRY(check_elements(operation, target, "target"));
    if (far_action_writes(operation->action))
        FAR_TRY(check_origin(operation, FAR_SOURCE));
    if (operation->action.fetches)
        FAR_TRY(check_origin(operation, FAR_RESULT));
    if (!target->bytes)
        return FAR_OK;
    far_status status = locate(operation, target->first, target->span);
    if (status != FAR_ERR_RANGE || !operation->window->dynamic || !operation->location.view)
        return status;
    return for_each_piece(operation, check_attached, NULL);
}

/* ---- Performing ---- */

static far_status apply(struct operation *operation, far_piece *piece, void *address)
{
    piece->sides[FAR_TARGET].address += (uintptr_t)address;
    far_piece_apply(piece, operation->action, NULL);
    return FAR_OK;
}

/* Returns FAR_PENDING if the operation must go another way. */
static far_status perform_directly(struct operation *operation)
{
    far_window *window = operation->window;
    const far_region_view *view = operation->location.view;
    far_action action = operation->action;
    if (operation->origin_kind != FAR_KIND_HOST || view->kind != FAR_KIND_HOST ||
        far_lock_is_deferred(window, operation->rank))
        return FAR_PENDING;
    if (is_atomic(operation) &&
        (!far_atomic_is_word(view->address | operation->target.address_bits, action.type) ||
         (action.fetches && far_type_has_padding(action.type)) ||
         !far_batch_is_idle(window, operation->rank)))
        return FAR_PENDING;
    unsigned worker = far_worker_number();
    far_mapped_window *mapping =
        far_mapping_enter(window, operation->rank, &window->targets[operation->rank].part, worker);
    if (!mapping)
        return FAR_PENDING;
    (void)for_each_piece(operation, apply, mapping->address); /* cannot fail */
    return far_leave_after_access(mapping, worker, operation->rank, action.opcode == FAR_RMA_GET,
                                  action.fetches);
}

static far_status end_batch(struct operation *operation, far_status status)
{
    far_window_batch *batch = operation->batch;
    operation->batch = NULL;
    if (!batch)
        return status;
    return far_batch_end(
        batch, status,
        far_batch_should_collect(operation->window, operation->rank, operation->target.bytes));
}

static far_status begin_blocks(struct operation *operation, far_piece *piece, bool hosts)
{
    if (far_lock_is_deferred(operation->window, operation->rank)) {
        FAR_TRY(end_batch(operation, FAR_OK));
        FAR_TRY(far_batch_bypass(operation->window, operation->rank, false));
    }
    bool gets = operation->action.fetches;
    for (; piece->count; far_piece_skip(piece, 1)) {
        far_block origin = {piece->sides[gets ? FAR_RESULT : FAR_SOURCE].address, piece->length, 0};
        far_request *request = NULL;
        operation->location.offset = piece->sides[FAR_TARGET].address;
        FAR_TRY(far_access_begin(operation->window, operation->rank, &operation->location,
                                 gets ? FAR_READ : FAR_WRITE, origin, hosts,
                                 operation->joined ? &request : NULL));
        if (request)
            far_request_join(operation->joined, request);
    }
    return FAR_OK;
}

static far_status begin_piece(struct operation *operation, far_piece *piece, void *unused)
{
    (void)unused;
    for (far_piece taken; piece->count;) {
        FAR_TRY(take_within_region(operation, piece, &taken));
        const far_region_view *view = operation->location.view;
        bool hosts = operation->origin_kind == FAR_KIND_HOST && view->kind == FAR_KIND_HOST;
        if (!is_atomic(operation) && (!hosts || taken.length >= MIN_UNBATCHED_BYTES)) {
            FAR_TRY(begin_blocks(operation, &taken, hosts));
            continue;
        }
        if (!operation->batch)
            FAR_TRY(far_batch_begin(operation->window, operation->rank, operation->joined,
                                    &operation->batch));
        FAR_TRY(far_batch_add(operation->batch, view, taken, operation->action));
    }
    return FAR_OK;
}

static far_status run(struct operation *operation, far_request **request)
{
    bool writes = far_action_writes(operation->action);
    operation->origin_kind = FAR_KIND_HOST;
    far_status status = check(operation);
    if (status != FAR_OK)
        return writes ? far_note_if_lost(operation->window, operation->rank, status) : status;

    far_request *joined = NULL;
    operation->joined = request ? &joined : NULL;
    if (operation->target.bytes && (writes || operation->action.fetches) &&
        (status = perform_directly(operation)) == FAR_PENDING)
        status = end_batch(operation, for_each_piece(operation, begin_piece, NULL));
    operation->joined = NULL;
    return far_access_end(operation->window, operation->rank, writes, status, joined, request);
}

far_status far_window_put_strided(far_window *window, const void *origin,
                                  const far_window_layout *origin_layout, uint32_t rank,
                                  uint64_t offset, const far_window_layout *target_layout,
                                  far_request **request)
{
    FAR_CHECK_HANDLE(window);
    struct operation operation = {
        window, rank, .action = {.opcode = FAR_RMA_PUT},
        .layouts = {[FAR_TARGET] = target_layout, [FAR_SOURCE] = origin_layout},
        .bases = {[FAR_TARGET] = offset, [FAR_SOURCE] = (uintptr_t)origin}};
    return run(&operation, request);
}

far_status far_window_get_strided(far_window *window, void *origin,
                                  const far_window_layout *origin_layout, uint32_t rank,
                                  uint64_t offset, const far_window_layout *target_layout,
                                  far_request **request)
{
    FAR_CHECK_HANDLE(window);
    struct operation operation = {
        window, rank, .action = {.opcode = FAR_RMA_GET, .fetches = true},
        .layouts = {[FAR_TARGET] = target_layout, [FAR_RESULT] = origin_layout},
        .bases = {[FAR_TARGET] = offset, [FAR_RESULT] = (uintptr_t)origin}};
    return run(&operation, request);
}

/* Returns the bytes of a layout that is one short block at its base, and 0 for any other. */
static inline uint64_t block_length(const far_window_layout *layout)
{
    const far_run *run = layout->runs;
    if (layout->run_count != 1 || !run || run->address || run->count != 1 ||
        (run->length | layout->count) > UINT32_MAX ||
        (layout->count != 1 && layout->extent != run->length))
        return 0;
    return run->length * layout->count;
}

/* Does what `run` would for the commonest accumulate, which has one block on each side and a mapped
 * target, in a third of the time. Gives FAR_PENDING for any other, and for bad arguments. */
static inline far_status accumulate_block(far_window *window, const far_accumulation *given,
                                          bool fetches, uint32_t rank, uint64_t offset)
{
    if (rank >= window->group->size || window->dynamic)
        return FAR_PENDING;
    far_target *target = &window->targets[rank];
    const far_region_view *view = &target->part.view;
    uint64_t length = block_length(&given->target_layout);
    if (!length || atomic_load(&target->part.unmappable) ||
        (given->target_layout.runs->length & (far_type_bytes(given->type) - 1)) ||
        (given->reduction != FAR_KEEP &&
         (!given->operands || block_length(&given->operands_layout) != length)) ||
        (fetches && (!given->result || block_length(&given->result_layout) != length ||
                     far_type_has_padding(given->type))) ||
        !far_within(offset, length, view->length) || view->kind != FAR_KIND_HOST ||
        !far_atomic_is_word(view->address + offset, given->type) || far_gpu_may_be_in_use() ||
        far_lock_is_deferred(window, rank) || atomic_load(&target->ordering))
        return FAR_PENDING;
    unsigned worker = far_worker_number();
    far_mapped_window *mapping = far_mapping_enter(window, rank, &target->part, worker);
    if (!mapping)
        return FAR_PENDING;
    far_atomic_reduce(mapping->address + offset, given->operands, given->result, length,
                      given->type, given->reduction, NULL);
    return far_leave_after_access(mapping, worker, rank, false, fetches);
}

far_status far_window_accumulate_ordered(far_window *window, const far_accumulation *accumulation,
                                         uint32_t rank, uint64_t offset, far_request **request)
{
    FAR_CHECK_HANDLE(window);
    FAR_REQUIRE(accumulation);
    far_accumulation copy;
    const far_accumulation *given = accumulation;
    if (FAR_UNLIKELY(given->size != sizeof copy)) {
        FAR_TRY(far_sized_read(&copy, sizeof copy, accumulation, "far_accumulation"));
        given = &copy;
    }
    FAR_TRY(far_atomic_check(given->type, given->reduction));
    bool fetches = given->result || given->result_layout.run_count;
    far_status status = accumulate_block(window, given, fetches, rank, offset);
    if (status == FAR_OK && request)
        *request = &far_request_done;
    if (status != FAR_PENDING)
        return given->reduction == FAR_KEEP ? status : far_note_if_lost(window, rank, status);
    struct operation operation = {
        window, rank,
        .action = {FAR_RMA_REDUCE, (uint8_t)given->type, (uint8_t)given->reduction, fetches},
        .layouts = {&given->target_layout,
                    given->reduction == FAR_KEEP ? NULL : &given->operands_layout,
                    fetches ? &given->result_layout : NULL},
        .bases = {offset, (uintptr_t)given->operands, (uintptr_t)given->result}};
    return run(&operation, request);
}
