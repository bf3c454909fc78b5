/* A move is a sequence of steps. Each step does what it can without waiting, and then sets the next
 * step, returns FAR_PENDING to be called again, or returns an error. No step fails while the GPU is
 * still copying. */

#include "memory/gdrcopy.h"
#include "memory/gpu_copy.h"

#include <farcopy/backend/gpu_move.h>

#define SPANS 128
#define LEAST_STAGED (128 * FAR_KIB)
#define MOST_STAGED FAR_MIB /* bytes staged at a time, which fit the processor's cache */
/* A piece table is prefetched this many bytes ahead, because the GPU's reads have evicted it from
 * this core's cache. */
#define TABLE_PREFETCH_BYTES 1024

/* A segment that has passed its bounds checks. */
typedef struct span {
    const far_gpu_region *to;
    const far_gpu_region *from;
    uint64_t to_offset;
    uint64_t from_offset;
    uint32_t length;
} span;

/* Sets `*region` to UINT32_MAX for a block that is in no run. */
static void read_pick(const far_gpu_move *move, unsigned side, uint32_t block, uint64_t *offset,
                      uint32_t *region)
{
    const far_pick_list *list = &move->picks->lists[side];
    uint32_t index = ((const volatile uint32_t *)move->indices[side])[block];
    uint32_t run = far_pick_run_of(list->inverse, index);
    index -= run * list->per_run;
    bool known = run < far_min(list->run_count, FAR_PICK_RUNS) && index < list->runs[run].count;
    *offset = known ? list->runs[run].offset + index * list->runs[run].stride : 0;
    *region = known ? list->runs[run].region : UINT32_MAX;
}

static inline bool read_span(const far_gpu_move *move, uint32_t index, span *found)
{
    uint64_t local;
    uint64_t remote;
    uint32_t local_region;
    uint32_t remote_region;
    uint32_t length;
    if (move->picks) {
        read_pick(move, FAR_PICK_LOCAL, index, &local, &local_region);
        read_pick(move, FAR_PICK_REMOTE, index, &remote, &remote_region);
        length = move->picks->length;
    } else {
        const volatile far_segment *shared = &move->segments[index];
        local = shared->local;
        remote = shared->remote;
        local_region = shared->local_region;
        remote_region = shared->remote_region;
        length = shared->length;
    }
    uint32_t to = move->into_remote ? remote_region : local_region;
    uint32_t from = move->into_remote ? local_region : remote_region;
    if (FAR_UNLIKELY(to >= move->to.count || from >= move->from.count))
        return false;
    *found = (span){&move->to.regions[to], &move->from.regions[from],
                    move->into_remote ? remote : local, move->into_remote ? local : remote, length};
    return found->length && far_within(found->to_offset, found->length, found->to->length) &&
           far_within(found->from_offset, found->length, found->from->length);
}

static far_status bad_segment(uint32_t index)
{
    return FAR_FAIL(FAR_ERR_RANGE, "segment %" PRIu32 " lies outside its region", index);
}

static inline bool is_assigned_to(const span *each, int device)
{
    return each->to->device == device || (each->to->device < 0 && each->from->device == device);
}

static far_region_view view_of(const far_gpu_region *region)
{
    return (far_region_view){.address = region->address,
                             .length = region->length,
                             .span = region->remappable ? FAR_GPU_SPAN_REMAPPABLE : 0,
                             .kind = FAR_KIND_GPU,
                             .device = region->device};
}

/* ---- Through a stage ----------------------------------------------------------------------- */

/* Fills or drains the stage with the segments from `move->first` on, as far as the stage has room.
 * Sets `move->end` to the position that it has reached. */
static far_status fill_or_drain(far_gpu_move *move, bool filling)
{
    far_stage *stage = move->stage;
    far_span spans[SPANS];
    size_t count = 0;
    far_gpu_cursor at = move->first;
    size_t position = 0;
    while (at.segment < move->count && position < stage->capacity) {
        span each;
        if (!read_span(move, at.segment, &each) || at.offset >= each.length)
            return bad_segment(at.segment);
        if (!is_assigned_to(&each, move->device) ||
            (each.to->gpu_address && each.from->gpu_address)) {
            at = (far_gpu_cursor){at.segment + 1, 0};
            continue;
        }
        const far_gpu_region *region = filling ? each.from : each.to;
        uint64_t offset = (filling ? each.from_offset : each.to_offset) + at.offset;
        size_t length = far_min(each.length - at.offset, stage->capacity - position);
        uint64_t outside = region->address + offset;
        uint64_t inside = (uintptr_t)stage->bytes + position;
        if (region->device >= 0) {
            far_region_view view = view_of(region);
            FAR_TRY(far_stage_add(stage, &view, offset, position, length));
        } else {
            spans[count++] =
                filling ? (far_span){inside, outside, length} : (far_span){outside, inside, length};
        }
        if (count == SPANS) {
            far_copy_spans(spans, count, move->style);
            count = 0;
        }
        position += length;
        at.offset += (uint32_t)length;
        if (at.offset == each.length)
            at = (far_gpu_cursor){at.segment + 1, 0};
    }
    far_copy_spans(spans, count, move->style);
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
    FAR_TRY(fill_or_drain(move, false));
    move->step = await_drained;
    far_stage_scatter(move->stage);
    return FAR_OK;
}

static far_status acquire_stage(far_gpu_move *move)
{
    size_t bytes = 0;
    span each;
    for (uint32_t i = 0; i < move->count && bytes < MOST_STAGED; i++)
        bytes += read_span(move, i, &each) ? each.length : 1;
    FAR_TRY(far_stage_acquire(move->staging, far_min(bytes, LEAST_STAGED),
                              far_min(bytes, MOST_STAGED), &move->stage));
    move->stage->self_driven = true;
    move->stage->foreign = move->foreign;
    return FAR_OK;
}

static far_status fill(far_gpu_move *move)
{
    if (!move->count) {
        move->step = NULL;
        return FAR_OK;
    }
    if (!move->stage)
        FAR_TRY(acquire_stage(move));
    FAR_TRY(fill_or_drain(move, true));
    move->step = drain;
    far_stage_gather(move->stage);
    return FAR_OK;
}

/* ---- Directly ------------------------------------------------------------------------------ */

/* Returns the address at which the GPU can access a host region, or 0. */
static uint64_t find_pin(const far_gpu_move *move, far_gpu_region *region)
{
    uint64_t pinned = 0;
    far_status status =
        far_gpu_pin_find(move->device, &region->around, false, &region->pin, &pinned);
    if (status == FAR_ERR_NOT_FOUND && region->around.owner && !move->urgent)
        far_gpu_pin_later(move->slow_calls, move->device, &region->around);
    return status == FAR_OK ? pinned + (region->address - region->around.address) : 0;
}

/* Finds the address of each of the side's regions on the moving GPU. Returns the link between that
 * GPU and the regions that it can access, and the faster link if there are two. */
static far_gpu_link locate(const far_gpu_move *move, const far_gpu_side *side)
{
    const int device = move->device;
    far_gpu_link link = FAR_GPU_LINK_NONE;
    int last = device;
    for (far_gpu_region *region = side->regions; region < side->regions + side->count; region++) {
        far_region_view view = view_of(region);
        region->gpu_address = 0;
        region->pin = NULL;
        if (region->device == device || (region->kind == FAR_GPU_REGION_DEVICE &&
                                         side == &move->from && far_gpu_reaches(device, &view)))
            region->gpu_address = region->address;
        else if (region->kind == FAR_GPU_REGION_HOST)
            region->gpu_address = find_pin(move, region);
        int home = region->kind == FAR_GPU_REGION_IMPORT ? region->home : region->device;
        if (region->gpu_address && home != last) {
            far_gpu_link its = far_gpu_link_between(device, home);
            link = its > link ? its : link;
            last = home;
        }
    }
    return link;
}

static void leave_pins(const far_gpu_side *side)
{
    for (far_gpu_region *region = side->regions; region < side->regions + side->count; region++) {
        far_cache_release(region->pin);
        region->pin = NULL;
    }
}

static bool can_access_any(const far_gpu_side *side)
{
    for (uint32_t i = 0; i < side->count; i++)
        if (side->regions[i].gpu_address)
            return true;
    return false;
}

/* Working on a copy of `move` keeps its fields in registers. The stores of pieces could alias the
 * original. */
static far_status add_spans(far_gpu_move *move)
{
    const far_gpu_move fixed = *move;
    for (uint32_t i = 0; i < fixed.count; i++) {
        span each;
        if (FAR_UNLIKELY(!read_span(&fixed, i, &each)))
            return bad_segment(i);
        if (FAR_UNLIKELY(!is_assigned_to(&each, fixed.device)))
            continue;
        if (FAR_UNLIKELY(!each.to->gpu_address || !each.from->gpu_address))
            move->staged = true;
        else
            far_gpu_copy_add(fixed.copy, each.to->gpu_address + each.to_offset,
                             each.from->gpu_address + each.from_offset, each.length);
    }
    return FAR_OK;
}

/* A list of picks whose runs have each been bounds-checked as a whole, and whose offsets have been
 * turned into addresses on the GPU. */
typedef struct resolved_picks {
    const uint32_t *indices;
    uint64_t inverse;
    uint32_t per_run;
    uint32_t run_count;
    far_pick_run *runs;
} resolved_picks;

static bool resolve_runs(const far_gpu_move *move, const far_gpu_side *side, unsigned which,
                         resolved_picks *list)
{
    const far_pick_list *given = &move->picks->lists[which];
    *list = (resolved_picks){move->indices[which], given->inverse, given->per_run, given->run_count,
                             list->runs};
    if (!list->run_count || list->run_count > FAR_PICK_RUNS)
        return false;
    for (uint32_t i = 0; i < list->run_count; i++) {
        far_pick_run *run = &list->runs[i];
        uint64_t last;
        *run = given->runs[i];
        if (!run->count)
            continue;
        if (run->region >= side->count || !side->regions[run->region].gpu_address ||
            __builtin_mul_overflow(run->stride, run->count - 1, &last) ||
            __builtin_add_overflow(last, run->offset, &last) ||
            !far_within(last, move->picks->length, side->regions[run->region].length))
            return false;
        run->offset += side->regions[run->region].gpu_address;
    }
    return true;
}

/* Returns 0 for an index that is in no run. */
static inline uint64_t address_of(const resolved_picks *list, uint32_t block)
{
    uint32_t index = ((const volatile uint32_t *)list->indices)[block];
    uint32_t run = far_pick_run_of(list->inverse, index);
    index -= run * list->per_run;
    if (FAR_UNLIKELY(run >= list->run_count || index >= list->runs[run].count))
        return 0;
    return list->runs[run].offset + index * list->runs[run].stride;
}

static far_status add_resolved(far_gpu_move *move, resolved_picks to, resolved_picks from)
{
    far_gpu_copy *copy = move->copy;
    const uint32_t length = move->picks->length;
    const uint32_t count = move->count;
    far_gpu_piece *next = copy->next;
    far_gpu_piece *end = copy->end;
    uint32_t block = 0;
    for (; block < count; block++) {
        uint64_t target = address_of(&to, block);
        uint64_t source = address_of(&from, block);
        if (FAR_UNLIKELY(!target || !source))
            break;
        if (FAR_UNLIKELY(next == end)) {
            far_gpu_copy_wrote(copy, next, length);
            far_gpu_copy_add_slowly(copy, target, source, length);
            next = copy->next;
            end = copy->end;
        } else {
            __builtin_prefetch(far_pointer((uintptr_t)next + TABLE_PREFETCH_BYTES), 1);
            *next++ = far_gpu_piece_make(target, source, length);
        }
    }
    far_gpu_copy_wrote(copy, next, length);
    return block < count ? bad_segment(block) : FAR_OK;
}

static bool all_assigned_here(const far_gpu_move *move)
{
    const far_gpu_side *side = move->to.regions[0].device >= 0 ? &move->to : &move->from;
    for (uint32_t i = 0; i < side->count; i++)
        if (side->regions[i].device != move->device)
            return false;
    return true;
}

/* Describes the runs for the picks kernel. Returns false unless the runs in use have one stride,
 * and all but the last are full. */
static bool describe_runs(const resolved_picks *list, uint64_t *addresses, far_gpu_picks *picks)
{
    const far_pick_run *first = list->runs;
    const far_pick_run *last = list->runs + list->run_count - 1;
    while (first < last && !first->count)
        first++;
    while (first < last && !last->count)
        last--;
    uint64_t last_index = (uint64_t)(last - list->runs) * list->per_run + last->count - 1;
    if (!last->count || last->count > list->per_run || last_index > INT32_MAX)
        return false;
    for (const far_pick_run *run = first; run <= last; run++) {
        if (run->count && ((run->stride != first->stride && run->count > 1) ||
                           (run < last && run->count != list->per_run)))
            return false;
        addresses[run - first] = run->count ? run->offset : 0;
    }
    *picks = (far_gpu_picks){{.stride = first->stride,
                              .per_run = list->per_run,
                              .first_index = (uint32_t)(first - list->runs) * list->per_run,
                              .count = (uint32_t)(last - first) + 1},
                             addresses,
                             (uint32_t)last_index,
                             list->indices};
    return true;
}

/* The GPU itself resolves picks from uniform runs, and add_resolved handles other picks. add_spans
 * handles segments, and picks that are unusual or invalid. */
static far_status add_all(far_gpu_move *move)
{
    far_pick_run runs[2][FAR_PICK_RUNS];
    resolved_picks to = {.runs = runs[0]};
    resolved_picks from = {.runs = runs[1]};
    if (!move->picks || !move->picks->length || move->picks->length > FAR_GPU_PIECE_BYTES ||
        !all_assigned_here(move) ||
        !resolve_runs(move, &move->to, move->into_remote ? FAR_PICK_REMOTE : FAR_PICK_LOCAL, &to) ||
        !resolve_runs(move, &move->from, move->into_remote ? FAR_PICK_LOCAL : FAR_PICK_REMOTE,
                      &from))
        return add_spans(move);
    uint64_t addresses[2][FAR_PICK_RUNS];
    far_gpu_picks picks[2];
    if (move->count > FAR_GPU_MOST_PICKS || !describe_runs(&to, addresses[0], &picks[0]) ||
        !describe_runs(&from, addresses[1], &picks[1]) ||
        picks[0].runs.count + picks[1].runs.count > FAR_GPU_INLINE_RUNS)
        return add_resolved(move, to, from);
    if (far_gpu_copy_pick(move->copy, &picks[0], &picks[1], move->count, move->picks->length))
        return FAR_OK;
    return FAR_ERR_RANGE;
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
    far_gpu_link out = locate(move, &move->to);
    far_gpu_link in = locate(move, &move->from);
    far_gpu_plan plan = {.device = move->device,
                         .multiprocessors = move->multiprocessors,
                         .link = out ? out : in,
                         .outward = out,
                         .urgent = move->urgent,
                         .foreign = move->foreign,
                         .pieces = move->count};
    if (!can_access_any(&move->to) || !can_access_any(&move->from)) {
        move->step = fill;
        return FAR_OK;
    }
    FAR_TRY(far_gpu_copy_begin(&plan, &move->copy));
    move->outcome = add_all(move);
    far_gpu_copy_start(move->copy);
    move->step = await_copy;
    return FAR_OK;
}

/* ---- By the processor ---------------------------------------------------------------------- */

enum { MOST_MAPPED_SPANS = 64 };

/* Returns whether each span is between host memory and this GPU's own memory, and the total is
 * small enough for GDRCopy. */
static bool suits_mappings(const far_gpu_move *move, span *spans)
{
    uint64_t cost = 0;
    for (uint32_t i = 0; i < move->count; i++) {
        if (!read_span(move, i, &spans[i]))
            return false;
        bool inward = spans[i].from->kind == FAR_GPU_REGION_HOST;
        const far_gpu_region *gpu = inward ? spans[i].to : spans[i].from;
        if (gpu->kind != FAR_GPU_REGION_DEVICE || gpu->device != move->device ||
            (!inward && spans[i].to->kind != FAR_GPU_REGION_HOST))
            return false;
        cost += (uint64_t)spans[i].length * (inward ? 1 : FAR_GDRCOPY_READ_PENALTY);
    }
    return cost <= move->gdrcopy_bytes;
}

static far_status copy_mapped(const span *each, bool last)
{
    bool inward = each->from->kind == FAR_GPU_REGION_HOST;
    const far_gpu_region *gpu = inward ? each->to : each->from;
    uint64_t to = each->to->address + each->to_offset;
    uint64_t from = each->from->address + each->from_offset;
    far_cache_request request = {gpu->address,        gpu->length, gpu->device,
                                 gpu->around.written, false,       gpu->around.owner};
    far_registration *mapping;
    FAR_TRY(far_gdrcopy_map(&request, &mapping));
    far_status status = far_gdrcopy_copy(mapping, inward ? to : from,
                                         far_pointer(inward ? from : to), each->length, inward);
    char byte;
    if (status == FAR_OK && inward && last)
        status = far_gdrcopy_copy(mapping, to + each->length - 1, &byte, 1, false);
    far_cache_release(mapping);
    return status;
}

/* Copies through GDRCopy. If that fails partway, this returns false and the GPU copies everything
 * again. */
static bool move_through_mappings(const far_gpu_move *move)
{
    span spans[MOST_MAPPED_SPANS];
    if (!move->gdrcopy_bytes || move->count > MOST_MAPPED_SPANS || !far_gdrcopy_present() ||
        !suits_mappings(move, spans))
        return false;
    for (uint32_t i = 0; i < move->count; i++)
        if (copy_mapped(&spans[i], i + 1 == move->count) != FAR_OK)
            return false;
    return true;
}

/* ---- Running the steps -------------------------------------------------------------------- */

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

static far_status check_mapped(const far_gpu_side *side)
{
    for (const far_gpu_region *region = side->regions; region < side->regions + side->count;
         region++)
        if (region->remappable)
            FAR_TRY(far_gpu_check_mapped(region->device, region->address, region->length));
    return FAR_OK;
}

far_status far_gpu_move_start(far_gpu_move *move)
{
    FAR_TRY(check_mapped(&move->to));
    FAR_TRY(check_mapped(&move->from));
    move->step = move_through_mappings(move) ? NULL : launch;
    move->outcome = FAR_OK;
    move->staged = false;
    move->copy = NULL;
    move->stage = NULL;
    move->first = (far_gpu_cursor){0, 0};
    far_status status = far_gpu_move_advance(move, false);
    far_task *loader = move->urgent ? far_gpu_take_loader(move->device) : NULL;
    if (loader)
        far_work_queue_add(move->slow_calls, loader);
    return status;
}
