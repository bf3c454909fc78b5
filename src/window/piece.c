#include "window/piece.h"

__extension__ typedef __int128 wide;

/* ---- Performing a piece ---- */

static inline void copy_each(far_piece_side to, far_piece_side from, uint64_t length,
                             uint64_t count)
{
    for (; count; count--, to.address += to.stride, from.address += from.stride)
        far_copy_block(far_pointer(to.address), far_pointer(from.address), length);
}

/* The commonest lengths get loops of their own. */
void far_copy_strided(far_piece_side to, far_piece_side from, uint64_t length, uint64_t count)
{
    if (length == 4)
        copy_each(to, from, 4, count);
    else if (length == 8)
        copy_each(to, from, 8, count);
    else if (length == 16)
        copy_each(to, from, 16, count);
    else
        copy_each(to, from, length, count);
}

void far_piece_apply(const far_piece *piece, far_action action, far_mutex *owner_lock)
{
    const far_piece_side *sides = piece->sides;
    if (action.opcode == FAR_RMA_PUT)
        far_copy_strided(sides[FAR_TARGET], sides[FAR_SOURCE], piece->length, piece->count);
    else if (action.opcode == FAR_RMA_GET)
        far_copy_strided(sides[FAR_RESULT], sides[FAR_TARGET], piece->length, piece->count);
    else
        for (far_piece rest = *piece; rest.count; far_piece_skip(&rest, 1))
            far_atomic_reduce(far_pointer(rest.sides[FAR_TARGET].address),
                              far_pointer(rest.sides[FAR_SOURCE].address),
                              action.fetches ? far_pointer(rest.sides[FAR_RESULT].address) : NULL,
                              rest.length, action.type, action.reduction, owner_lock);
}

uint64_t far_blocks_within(far_piece_side side, uint64_t length, uint64_t count, uint64_t limit)
{
    if (!count || !far_within(side.address, length, limit))
        return 0;
    if (count == 1 || !side.stride)
        return count;
    uint64_t further = (int64_t)side.stride < 0 ? side.address / -side.stride
                                                : (limit - length - side.address) / side.stride;
    return far_min(further, count - 1) + 1;
}

/* ---- Checking a layout ---- */

struct range {
    wide low;
    wide high;
};

/* Widens the range to cover `count` copies of itself. Returns false if that cannot be addressed. */
static bool repeat(struct range *range, uint64_t count, uint64_t stride)
{
    int64_t distance;
    if (__builtin_mul_overflow(count - 1, (int64_t)stride, &distance))
        return false;
    *(distance < 0 ? &range->low : &range->high) += distance;
    return true;
}

static bool add_runs(const far_window_layout *layout, far_layout_summary *summary,
                     struct range *all)
{
    for (size_t i = 0; i < layout->run_count; i++) {
        const far_run *run = &layout->runs[i];
        if (!run->length || !run->count)
            continue;
        struct range range = {(int64_t)run->address, (wide)(int64_t)run->address + run->length};
        uint64_t bytes;
        if (!repeat(&range, run->count, run->stride) ||
            __builtin_mul_overflow(run->length, run->count, &bytes))
            return false;
        if (!summary->bytes || range.low < all->low)
            all->low = range.low;
        if (!summary->bytes || range.high > all->high)
            all->high = range.high;
        if (__builtin_add_overflow(summary->bytes, bytes, &summary->bytes))
            return false;
        summary->length_bits |= run->length;
        summary->address_bits |= run->address | (run->count > 1 ? run->stride : 0);
    }
    return true;
}

far_status far_layout_summarize(const far_window_layout *layout, uint64_t base, const char *name,
                                far_layout_summary *summary)
{
    struct range all = {0};
    *summary = (far_layout_summary){.first = base};
    if (!layout || (layout->run_count && !layout->runs))
        return FAR_FAIL(FAR_ERR_INVALID, "the layout of the %s, or its runs, are null", name);
    if (!layout->count)
        return FAR_OK;
    if (!add_runs(layout, summary, &all) || !repeat(&all, layout->count, layout->extent) ||
        __builtin_mul_overflow(summary->bytes, layout->count, &summary->bytes) ||
        all.high - all.low > INT64_MAX || summary->bytes > INT64_MAX)
        return FAR_FAIL(FAR_ERR_RANGE, "the layout of the %s overflows", name);
    summary->first += (uint64_t)all.low;
    summary->span = (uint64_t)(all.high - all.low);
    summary->address_bits |= base | (layout->count > 1 ? layout->extent : 0);
    return FAR_OK;
}

/* ---- Walking layouts ---- */

static void join_adjacent_blocks(far_run *run)
{
    if (run->count && run->stride == run->length) {
        run->length *= run->count;
        run->count = 1;
    }
}

/* A layout of one run is taken with all of its repetitions at once, if they continue that run. */
static void load_run(far_layout_cursor *cursor)
{
    const far_window_layout *layout = cursor->layout;
    far_run *run = &cursor->run;
    while (!run->count || !run->length) {
        if (cursor->next_run == layout->run_count) {
            cursor->next_run = 0;
            cursor->base += layout->extent;
        }
        *run = layout->runs[cursor->next_run++];
        run->address += cursor->base;
        join_adjacent_blocks(run);
        if (layout->run_count == 1 &&
            (run->count == 1 || run->count * run->stride == layout->extent)) {
            run->stride = run->count == 1 ? layout->extent : run->stride;
            run->count *= layout->count;
            join_adjacent_blocks(run);
        }
    }
}

/* A side gives either whole blocks of its run, or adjacent parts of its current block. */
void far_piece_take(far_layout_cursor cursors[FAR_SIDES], far_piece *piece)
{
    *piece = (far_piece){.length = UINT64_MAX, .count = UINT64_MAX};
    for (far_layout_cursor *cursor = cursors; cursor < cursors + FAR_SIDES; cursor++) {
        if (!cursor->layout)
            continue;
        load_run(cursor);
        piece->length = far_min(piece->length, cursor->run.length - cursor->used);
    }
    for (int side = 0; side < FAR_SIDES; side++) {
        const far_run *run = &cursors[side].run;
        if (!cursors[side].layout)
            continue;
        bool whole = run->length == piece->length;
        piece->sides[side] = (far_piece_side){run->address + cursors[side].used,
                                              whole ? run->stride : piece->length};
        if (piece->count > 1)
            piece->count =
                far_min(piece->count,
                        whole ? run->count : (run->length - cursors[side].used) / piece->length);
    }
    for (far_layout_cursor *cursor = cursors; cursor < cursors + FAR_SIDES; cursor++) {
        far_run *run = &cursor->run;
        if (!cursor->layout)
            continue;
        uint64_t blocks = piece->count;
        if (run->length != piece->length) {
            cursor->used += piece->count * piece->length;
            blocks = cursor->used == run->length;
            cursor->used = blocks ? 0 : cursor->used;
        }
        run->count -= blocks;
        run->address += blocks * run->stride;
    }
}
