/* A move is a chain of steps. Each does what it can without waiting, and either names the next one,
 * gives FAR_PENDING to be called again, or gives an error. None fails while the GPU is at work. */
#include "memory/gpu_move.h"

#include <string.h>

/* A checked segment. */
typedef struct span {
    const far_gpu_end *to;
    const far_gpu_end *from;
    uint64_t to_offset;
    uint64_t from_offset;
    uint32_t length;
} span;

static inline bool read_span(const far_gpu_move *move, uint32_t index, span *found)
{
    const volatile far_segment *shared = &move->segments[index];
    uint64_t local = shared->local;
    uint64_t remote = shared->remote;
    uint32_t local_region = shared->local_region;
    uint32_t remote_region = shared->remote_region;
    uint32_t to = move->into_remote ? remote_region : local_region;
    uint32_t from = move->into_remote ? local_region : remote_region;
    if (FAR_UNLIKELY(to >= move->to.count || from >= move->from.count))
        return false;
    *found = (span){&move->to.ends[to], &move->from.ends[from], move->into_remote ? remote : local,
                    move->into_remote ? local : remote, shared->length};
    return found->length && far_within(found->to_offset, found->length, found->to->length) &&
           far_within(found->from_offset, found->length, found->from->length);
}

static far_status bad_segment(uint32_t index)
{
    return FAR_FAIL(FAR_ERR_RANGE, "segment %" PRIu32 " lies outside its region", index);
}

static inline bool falls_to(const span *each, int device)
{
    return each->to->device == device || (each->to->device < 0 && each->from->device == device);
}

static far_region_view view_of(const far_gpu_end *end)
{
    return (far_region_view){.address = end->address,
                             .length = end->length,
                             .kind = FAR_KIND_GPU,
                             .device = end->device};
}

/* ---- Through a stage ----------------------------------------------------------------------- */

/* Fills or drains the stage from `first` on, as far as it goes, which sets `end`. */
static far_status walk(far_gpu_move *move, bool filling)
{
    far_stage *stage = move->stage;
    far_gpu_place at = move->first;
    size_t position = 0;
    while (at.segment < move->count && position < stage->capacity) {
        span each;
        if (!read_span(move, at.segment, &each) || at.offset >= each.length)
            return bad_segment(at.segment);
        if (!falls_to(&each, move->device) || (each.to->seen && each.from->seen)) {
            at = (far_gpu_place){at.segment + 1, 0};
            continue;
        }
        const far_gpu_end *end = filling ? each.from : each.to;
        uint64_t offset = (filling ? each.from_offset : each.to_offset) + at.offset;
        size_t length = far_min(each.length - at.offset, stage->capacity - position);
        void *bytes = far_pointer(end->address + offset);
        if (end->device >= 0) {
            far_region_view view = view_of(end);
            FAR_TRY(far_stage_add(stage, &view, offset, position, length));
        } else if (filling) {
            memcpy(stage->bytes + position, bytes, length);
        } else {
            memcpy(bytes, stage->bytes + position, length);
        }
        position += length;
        at.offset += (uint32_t)length;
        if (at.offset == each.length)
            at = (far_gpu_place){at.segment + 1, 0};
    }
    move->end = at;
    return FAR_OK;
}

static far_status fill(far_gpu_move *move);

static far_status await_drained(far_gpu_move *move)
{
    FAR_TRY(far_stage_test(move->stage));
    move->first = move->end;
    move->step = move->first.segment < move->count ? fill : NULL;
    return FAR_OK;
}

static far_status drain(far_gpu_move *move)
{
    FAR_TRY(far_stage_test(move->stage));
    FAR_TRY(walk(move, false));
    move->step = await_drained;
    return far_stage_scatter(move->stage);
}

static far_status fill(far_gpu_move *move)
{
    if (!move->stage)
        FAR_TRY(far_stage_acquire(move->staging, &move->stage));
    FAR_TRY(walk(move, true));
    move->step = drain;
    return far_stage_gather(move->stage);
}

/* ---- Directly ------------------------------------------------------------------------------ */

/* Returns whether the bus lies between the GPU and an end that it sees. */
static bool locate(const far_gpu_side *side, int device)
{
    bool crosses = false;
    for (far_gpu_end *end = side->ends; end < side->ends + side->count; end++) {
        far_region_view view = view_of(end);
        uint64_t pinned = 0;
        end->seen = 0;
        end->pin = NULL;
        if (end->device == device ||
            (end->kind == FAR_GPU_END_DEVICE && far_gpu_reaches(device, &view)))
            end->seen = end->address;
        else if (end->kind == FAR_GPU_END_HOST &&
                 far_gpu_pin_enter(device, &end->around, &end->pin, &pinned) == FAR_OK)
            end->seen = pinned + (end->address - end->around.address);
        crosses |= end->seen && end->device < 0;
    }
    return crosses;
}

static void leave_pins(const far_gpu_side *side)
{
    for (far_gpu_end *end = side->ends; end < side->ends + side->count; end++) {
        far_gpu_pin_leave(end->pin);
        end->pin = NULL;
    }
}

static bool sees_any(const far_gpu_side *side)
{
    for (uint32_t i = 0; i < side->count; i++)
        if (side->ends[i].seen)
            return true;
    return false;
}

/* The copy of `move` keeps its fields in registers, which the stores of pieces would forbid. */
static far_status add_spans(far_gpu_move *move)
{
    const far_gpu_move fixed = *move;
    for (uint32_t i = 0; i < fixed.count; i++) {
        span each;
        if (FAR_UNLIKELY(!read_span(&fixed, i, &each)))
            return bad_segment(i);
        if (FAR_UNLIKELY(!falls_to(&each, fixed.device)))
            continue;
        if (FAR_UNLIKELY(!each.to->seen || !each.from->seen))
            move->staged = true;
        else
            far_gpu_copy_add(fixed.copy, each.to->seen + each.to_offset,
                             each.from->seen + each.from_offset, each.length);
    }
    return FAR_OK;
}

static far_status await_copy(far_gpu_move *move)
{
    far_status status = far_gpu_copy_test(move->copy);
    if (status == FAR_PENDING)
        return status;
    move->copy = NULL;
    if (move->outcome != FAR_OK)
        return FAR_FAIL(move->outcome, "a segment lies outside its region");
    move->step = move->staged ? fill : NULL;
    return status;
}

static far_status launch(far_gpu_move *move)
{
    far_gpu_plan plan = {move->device, move->multiprocessors, locate(&move->to, move->device)};
    plan.crosses_bus |= locate(&move->from, move->device);
    if (!sees_any(&move->to) || !sees_any(&move->from)) {
        move->staged = true;
        move->step = fill;
        return FAR_OK;
    }
    FAR_TRY(far_gpu_copy_begin(&plan, &move->copy));
    move->outcome = add_spans(move);
    far_gpu_copy_start(move->copy);
    move->step = await_copy;
    return FAR_OK;
}

/* ---- The chain ----------------------------------------------------------------------------- */

far_status far_gpu_move_advance(far_gpu_move *move, bool stop)
{
    far_status status = FAR_OK;
    while (status == FAR_OK && move->step) {
        if (stop && move->step == fill)
            status = FAR_FAIL(FAR_ERR_CANCELLED, "the copy was stopped");
        else
            status = move->step(move);
    }
    if (status == FAR_PENDING)
        return status;
    if (move->stage)
        far_stage_release(move->stage);
    move->stage = NULL;
    leave_pins(&move->to);
    leave_pins(&move->from);
    return status;
}

far_status far_gpu_move_start(far_gpu_move *move)
{
    move->step = launch;
    move->outcome = FAR_OK;
    move->staged = false;
    move->copy = NULL;
    move->stage = NULL;
    move->first = (far_gpu_place){0, 0};
    return far_gpu_move_advance(move, false);
}
