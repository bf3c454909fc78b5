#include "weights/nest.h"

#include <stdlib.h>
#include <string.h>

static uint64_t magnitude(int64_t stride)
{
    return stride < 0 ? -(uint64_t)stride : (uint64_t)stride;
}

static void run_backwards(far_nest *nest, far_axis *axis)
{
    nest->to += (axis->count - 1) * (uint64_t)axis->to;
    nest->from += (axis->count - 1) * (uint64_t)axis->from;
    axis->to = -axis->to;
    axis->from = -axis->from;
}

/* Drops the loops of one round, and sorts the others by their stride in the destination. */
static void sort_axes(far_nest *nest)
{
    uint32_t kept = 0;
    for (uint32_t i = 0; i < nest->depth; i++) {
        far_axis axis = nest->axes[i];
        if (axis.count == 1)
            continue;
        if (axis.to < 0)
            run_backwards(nest, &axis);
        uint32_t place = kept++;
        for (; place > 0 && nest->axes[place - 1].to > axis.to; place--)
            nest->axes[place] = nest->axes[place - 1];
        nest->axes[place] = axis;
    }
    nest->depth = kept;
}

static bool continues(const far_axis *inner, const far_axis *outer)
{
    return (uint64_t)outer->to == (uint64_t)inner->to * inner->count &&
           (uint64_t)outer->from == (uint64_t)inner->from * inner->count;
}

void far_nest_simplify(far_nest *nest)
{
    sort_axes(nest);
    uint32_t kept = 0;
    for (uint32_t i = 0; i < nest->depth; i++) {
        far_axis axis = nest->axes[i];
        if (!kept && (uint64_t)axis.to == nest->length && axis.from == axis.to)
            nest->length *= axis.count;
        else if (kept && continues(&nest->axes[kept - 1], &axis))
            nest->axes[kept - 1].count *= axis.count;
        else
            nest->axes[kept++] = axis;
    }
    nest->depth = kept;
}

bool far_nest_is_disjoint(const far_nest *simplified)
{
    uint64_t span = simplified->length;
    for (uint32_t i = 0; i < simplified->depth; i++) {
        const far_axis *axis = &simplified->axes[i];
        if ((uint64_t)axis->to < span)
            return false;
        span += (axis->count - 1) * (uint64_t)axis->to;
    }
    return true;
}

/* Copies only the loops that are in use. */
static void assign(far_nest *to, const far_nest *from)
{
    memcpy(to, from, offsetof(far_nest, axes) + from->depth * sizeof(far_axis));
}

void far_nest_reverse(far_nest *nest)
{
    uint64_t to = nest->to;
    nest->to = nest->from;
    nest->from = to;
    for (far_axis *axis = nest->axes; axis < nest->axes + nest->depth; axis++)
        *axis = (far_axis){axis->count, axis->from, axis->to};
}

void far_nest_split(const far_nest *nest, uint64_t buffer, far_nest *gather, far_nest *scatter)
{
    assign(scatter, nest);
    far_nest_reverse(scatter);
    sort_axes(scatter);
    far_nest_reverse(scatter);
    assign(gather, scatter);

    gather->to = scatter->from = buffer;
    uint64_t stride = nest->length;
    for (uint32_t i = 0; i < gather->depth; i++) {
        gather->axes[i].to = scatter->axes[i].from = (int64_t)stride;
        stride *= gather->axes[i].count;
    }
    far_nest_simplify(gather);
    far_nest_simplify(scatter);
}

uint64_t far_nest_bytes(const far_nest *nest)
{
    uint64_t bytes = nest->length;
    for (uint32_t i = 0; i < nest->depth; i++)
        bytes *= nest->axes[i].count;
    return bytes;
}

void far_nest_begin(far_nest_cursor *cursor, const far_nest *nest, uint32_t first)
{
    cursor->nest = nest;
    cursor->first = first;
    cursor->to = nest->to;
    cursor->from = nest->from;
    for (uint32_t i = first; i < nest->depth; i++)
        cursor->indices[i] = 0;
}

bool far_nest_next(far_nest_cursor *cursor)
{
    for (uint32_t i = cursor->first; i < cursor->nest->depth; i++) {
        const far_axis *axis = &cursor->nest->axes[i];
        bool wraps = ++cursor->indices[i] == axis->count;
        uint64_t steps = wraps ? 1 - axis->count : 1;
        cursor->to += steps * (uint64_t)axis->to;
        cursor->from += steps * (uint64_t)axis->from;
        if (!wraps)
            return true;
        cursor->indices[i] = 0;
    }
    return false;
}

far_status far_nest_runs(const far_nest *simplified, far_run **runs, size_t *count)
{
    /* A run cannot go backwards, so there each block is a run. */
    bool forwards = far_nest_inner(simplified).from >= 0;
    far_axis inner = forwards ? far_nest_inner(simplified) : (far_axis){.count = 1};
    uint64_t length = simplified->length;
    size_t total = far_nest_bytes(simplified) / length / inner.count;
    far_run *made = calloc(total, 2 * sizeof *made);
    if (!made)
        return FAR_FAIL_MEMORY("the runs of a strided view");
    far_nest_cursor cursor;
    far_nest_begin(&cursor, simplified, forwards);
    for (size_t i = 0; i < total; i++, far_nest_next(&cursor)) {
        made[i] = (far_run){cursor.to, length, 0, (uint64_t)inner.to, inner.count};
        made[total + i] = (far_run){cursor.from, length, 0, (uint64_t)inner.from, inner.count};
    }
    *runs = made;
    *count = total;
    return FAR_OK;
}

/* Adds the loops of two views, innermost first. */
static far_status add_axes(far_nest *nest, uint32_t dimensions, const uint64_t *shape,
                           const far_view *to, const far_view *from)
{
    uint64_t dense = nest->length;
    for (uint32_t i = dimensions; i-- > 0;) {
        far_axis axis = {shape[i], to->strides ? to->strides[i] : (int64_t)dense,
                         from->strides ? from->strides[i] : (int64_t)dense};
        uint64_t most = FAR_NEST_MOST_BYTES / FAR_MAX_DIMENSIONS / axis.count;
        if (dense > FAR_NEST_MOST_BYTES / axis.count ||
            (axis.count > 1 && far_max(magnitude(axis.to), magnitude(axis.from)) > most))
            return FAR_FAIL(FAR_ERR_RANGE, "a view's size or strides overflow");
        dense *= axis.count;
        nest->axes[nest->depth++] = axis;
    }
    return FAR_OK;
}

far_status far_views_pair(uint32_t dimensions, const uint64_t *shape, uint64_t item_bytes,
                          const far_view *to, const far_view *from, far_run **runs, size_t *count)
{
    FAR_REQUIRE(shape || !dimensions);
    FAR_REQUIRE(to);
    FAR_REQUIRE(from);
    FAR_REQUIRE(runs);
    FAR_REQUIRE(count);
    if (dimensions > FAR_MAX_DIMENSIONS)
        return FAR_FAIL(FAR_ERR_LIMIT, "a view has at most %d dimensions", FAR_MAX_DIMENSIONS);
    far_nest nest = {.to = to->address, .from = from->address, .length = item_bytes};
    if (!item_bytes)
        return FAR_FAIL(FAR_ERR_INVALID, "the items of a view have no bytes");
    for (uint32_t i = 0; i < dimensions; i++)
        if (!shape[i]) {
            *runs = NULL;
            *count = 0;
            return FAR_OK;
        }
    FAR_TRY(add_axes(&nest, dimensions, shape, to, from));
    far_nest_simplify(&nest);
    if (!far_nest_is_disjoint(&nest))
        return FAR_FAIL(FAR_ERR_INVALID, "the strides of the destination let its items overlap");
    if (far_nest_bytes(&nest) / nest.length > FAR_MAX_BLOCKS)
        return FAR_FAIL(FAR_ERR_LIMIT, "the views have more than %u blocks", FAR_MAX_BLOCKS);
    FAR_TRY(far_nest_runs(&nest, runs, count));
    for (size_t i = 0; i < 2 * *count; i++)
        (*runs)[i].file = (i < *count ? to : from)->file;
    return FAR_OK;
}

/* ---- Copying ---- */

/* The rows and columns of a tile, whose cache lines stay in the first-level cache on both sides. */
enum { TILE = 32 };

/* It is inlined so that a constant `length` makes each memcpy one load and one store. */
__attribute__((always_inline)) static inline void
copy_tiles(uint64_t to, uint64_t from, far_axis inner, far_axis outer, size_t length)
{
    for (uint64_t top = 0; top < outer.count; top += TILE) {
        uint64_t bottom = far_min(top + TILE, outer.count);
        for (uint64_t left = 0; left < inner.count; left += TILE) {
            uint64_t right = far_min(left + TILE, inner.count);
            for (uint64_t row = top; row < bottom; row++)
                for (uint64_t i = left; i < right; i++)
                    memcpy(
                        far_pointer(to + row * (uint64_t)outer.to + i * (uint64_t)inner.to),
                        far_pointer(from + row * (uint64_t)outer.from + i * (uint64_t)inner.from),
                        length);
        }
    }
}

static void copy_plane(uint64_t to, uint64_t from, far_axis inner, far_axis outer, size_t length)
{
    if (length == 1)
        copy_tiles(to, from, inner, outer, 1);
    else if (length == 2)
        copy_tiles(to, from, inner, outer, 2);
    else if (length == 4)
        copy_tiles(to, from, inner, outer, 4);
    else if (length == 8)
        copy_tiles(to, from, inner, outer, 8);
    else
        copy_tiles(to, from, inner, outer, length);
}

/* The tiles span the destination's innermost loop, and the source's innermost among the rest. */
void far_nest_copy(const far_nest *simplified)
{
    far_nest nest;
    assign(&nest, simplified);
    for (uint32_t i = 2; i < nest.depth; i++) {
        far_axis axis = nest.axes[i];
        if (magnitude(axis.from) < magnitude(nest.axes[1].from)) {
            nest.axes[i] = nest.axes[1];
            nest.axes[1] = axis;
        }
    }
    far_axis outer = nest.depth > 1 ? nest.axes[1] : (far_axis){.count = 1};
    far_nest_cursor cursor;
    far_nest_begin(&cursor, &nest, 2);
    do
        copy_plane(cursor.to, cursor.from, far_nest_inner(&nest), outer, nest.length);
    while (far_nest_next(&cursor));
}

/* ---- Checksums ---- */

enum { LANES = 4 };

/* Each bit of the word reaches most bits of the result, so changes do not cancel out. */
static inline uint64_t mix(uint64_t state, uint64_t word)
{
    __extension__ unsigned __int128 product = state ^ word;
    product *= UINT64_C(0x9e3779b97f4a7c15);
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

static inline void add_block(uint64_t *lanes, const uint8_t *bytes, uint64_t length)
{
    uint64_t word;
    for (; length >= LANES * sizeof word; length -= LANES * sizeof word)
        for (size_t i = 0; i < LANES; i++, bytes += sizeof word) {
            memcpy(&word, bytes, sizeof word);
            lanes[i] = mix(lanes[i], word);
        }
    for (uint64_t done = 0; done < length; done += sizeof word) {
        word = 0;
        memcpy(&word, bytes + done, far_min(length - done, sizeof word));
        lanes[0] = mix(lanes[0], word);
    }
}

uint64_t far_nest_checksum(const far_nest *nest, uint64_t checksum)
{
    uint64_t lanes[LANES];
    for (size_t i = 0; i < LANES; i++)
        lanes[i] = mix(checksum, i + 1);
    far_nest_cursor cursor;
    far_nest_begin(&cursor, nest, 0);
    do
        add_block(lanes, far_pointer(cursor.to), nest->length);
    while (far_nest_next(&cursor));
    for (size_t i = 0; i < LANES; i++)
        checksum = mix(checksum, lanes[i]);
    return checksum;
}
