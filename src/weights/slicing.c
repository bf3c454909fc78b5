#include "weights/slicing.h"

#include <farcopy/backend/array.h>

#include <stdlib.h>

/* Each relay in a chain lags by a piece, so there are many. But a GPU moves 64 MiB in the time of a
 * few calls, so there the pieces are larger. */
static uint64_t piece_bytes_for(const far_shards *shards)
{
    uint64_t share = shards->bytes / (shards->on_gpu ? 64 : 256);
    return far_min(far_max(share, 256 * FAR_KIB), (shards->on_gpu ? 512 : 32) * FAR_MIB);
}

typedef struct cutter {
    far_slicing *slicing;
    uint64_t piece_bytes;
    uint64_t filled; /* bytes in the piece that is not ended yet */
    const far_box *box;
    bool transposed;
    uint64_t bounds[2 * FAR_MAX_DIMENSIONS];
} cutter;

static far_status end_piece(cutter *self)
{
    far_slicing *slicing = self->slicing;
    if (!self->filled)
        return FAR_OK;
    FAR_TRY(FAR_RESERVE(slicing->piece_ends, slicing->piece_capacity, slicing->piece_count + 1));
    slicing->piece_ends[slicing->piece_count++] = slicing->part_count;
    self->filled = 0;
    return FAR_OK;
}

static far_status add_part(cutter *self, uint64_t bytes)
{
    far_slicing *slicing = self->slicing;
    if (self->filled + bytes > self->piece_bytes)
        FAR_TRY(end_piece(self));
    FAR_TRY(FAR_RESERVE(slicing->parts, slicing->part_capacity, slicing->part_count + 1));
    slicing->parts[slicing->part_count++] = (far_part){self->box, slicing->bounds.length};
    self->filled += bytes;
    return far_bounds_push(&slicing->bounds, self->bounds, self->box->dimensions);
}

/* Cutting the outermost dimension keeps blocks long. A transposed view and its source differ on
 * which that is, so it is cut into tiles. Returns the number of dimensions for a single item. */
static size_t dimension_to_cut(const cutter *self)
{
    size_t count = self->box->dimensions;
    const uint64_t *shape = self->bounds + count;
    size_t best = count;
    for (size_t i = 0; i < count; i++)
        if (shape[i] > 1 && (best == count || (self->transposed && shape[i] > shape[best])))
            best = i;
    return best;
}

/* Halves `bounds` until the parts fit into pieces, and leaves `bounds` as they were. */
static far_status cut(cutter *self, uint64_t bytes)
{
    size_t dimension = dimension_to_cut(self);
    if (bytes <= self->piece_bytes || dimension == self->box->dimensions)
        return add_part(self, bytes);
    uint64_t *offset = &self->bounds[dimension];
    uint64_t *extent = offset + self->box->dimensions;
    uint64_t whole = *extent;
    *extent = whole / 2;
    FAR_TRY(cut(self, bytes / whole * *extent));
    *offset += whole / 2;
    *extent = whole - whole / 2;
    FAR_TRY(cut(self, bytes / whole * *extent));
    *offset -= whole / 2;
    *extent = whole;
    return FAR_OK;
}

static bool is_transposed(const far_box *box)
{
    long long outer = INT64_MAX;
    for (size_t i = 0; i < box->dimensions; i++) {
        long long stride = llabs(far_box_strides(box)[i]);
        if (stride > outer)
            return true;
        outer = stride ? stride : outer;
    }
    return false;
}

/* Replaces the addresses with offsets in the regions, and numbers those in the order of their use.
 * `numbers` is zeroed, and has an element for each region. */
static void strip_addresses(const far_shards *shards, const far_layout *copy, uint32_t *numbers)
{
    uint32_t used = 0;
    FAR_LAYOUT_EACH (box, copy) {
        if (!far_box_bytes(box)) {
            box->address = 0;
            continue;
        }
        if (!numbers[box->region])
            numbers[box->region] = ++used;
        box->address -= shards->spans[box->region].address;
        box->region = numbers[box->region];
    }
}

/* The signature also tells which shards share memory, as tied weights do. A relay may rewrite such
 * memory after it has served it once, which is harmless only to a reader that will do the same. */
static far_status sign(far_slicing *self)
{
    static const uint8_t no_secret[FAR_PROOF_BYTES];
    const far_shards *shards = self->shards;
    far_bytes copy = {0};
    uint32_t *numbers = calloc(shards->region_count + 1, sizeof *numbers);
    if (!numbers)
        return FAR_FAIL_MEMORY("the slicing");
    far_status status =
        far_bytes_keep(&copy, (far_bytes){shards->layout.bytes, shards->layout.length});
    if (status == FAR_OK) {
        strip_addresses(shards, &(far_layout){(uint8_t *)copy.at, copy.length, 0}, numbers);
        status = far_proof_make(no_secret, copy.at, copy.length, self->signature);
    }
    far_bytes_free(&copy);
    free(numbers);
    return status;
}

far_status far_slicing_open(far_slicing *self, const far_shards *shards)
{
    self->shards = shards;
    cutter cutting = {.slicing = self, .piece_bytes = piece_bytes_for(shards)};
    FAR_LAYOUT_EACH (box, &shards->layout) {
        if (!far_box_bytes(box))
            continue;
        cutting.box = box;
        cutting.transposed = is_transposed(box);
        memcpy(cutting.bounds, far_box_offset(box), 2 * sizeof(uint64_t) * box->dimensions);
        FAR_TRY(cut(&cutting, far_box_bytes(box)));
    }
    FAR_TRY(end_piece(&cutting));
    return sign(self);
}

void far_slicing_close(far_slicing *self)
{
    free(self->parts);
    free(self->bounds.numbers);
    free(self->piece_ends);
}

uint64_t far_slicing_checksum(const far_slicing *self, size_t piece)
{
    uint64_t checksum = 0;
    for (size_t i = far_slicing_first_part(self, piece); i < self->piece_ends[piece]; i++) {
        const far_box *box = self->parts[i].box;
        far_nest nest;
        far_box_nest(box, box, far_slicing_bounds(self, i), &nest);
        checksum = far_nest_checksum(&nest, checksum);
    }
    return checksum;
}
