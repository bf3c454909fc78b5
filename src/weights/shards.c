#include "weights/shards.h"

#include <farcopy/backend/sized.h>

#include <stdlib.h>

/* Shards of one name keep the caller's order. */
static int by_name(const void *left, const void *right, void *shards)
{
    size_t a = *(const size_t *)left;
    size_t b = *(const size_t *)right;
    const far_shard *all = shards;
    int order = strcmp(all[a].name, all[b].name);
    return order ? order : (a > b) - (a < b);
}

static far_status add_sorted(far_shards *self, const far_shard *given, size_t count,
                             far_shard *copy, size_t *order)
{
    for (size_t i = 0; i < count; i++) {
        /* The other elements need not have their size set. */
        const char *element = (const char *)given + i * given->size;
        if (!i)
            FAR_TRY(far_sized_read(copy, sizeof *copy, given, "far_shard"));
        memcpy(&copy[i], element, far_min(given->size, sizeof *copy));
        if (!copy[i].name)
            return FAR_FAIL(FAR_ERR_INVALID, "shard %zu has no name", i);
        order[i] = i;
    }
    qsort_r(order, count, sizeof *order, by_name, copy);
    for (size_t i = 0; i < count; i++) {
        FAR_TRY(far_layout_add(&self->layout, &copy[order[i]]));
        if (self->layout.length > FAR_MAX_LAYOUT)
            return FAR_FAIL(FAR_ERR_LIMIT, "the names and shapes of the shards take over %u bytes",
                            FAR_MAX_LAYOUT);
    }
    return FAR_OK;
}

static far_status make_layout(far_shards *self, const far_shard *given, size_t count)
{
    far_shard *copy = calloc(count + 1, sizeof *copy);
    size_t *order = calloc(count + 1, sizeof *order);
    far_status status = copy && order ? add_sorted(self, given, count, copy, order)
                                      : far_fail(FAR_ERR_NO_MEMORY, "out of memory for the shards");
    free(order);
    free(copy);
    return status;
}

typedef struct placed_box {
    far_block span;
    far_box *box;
} placed_box;

static int by_address(const void *left, const void *right)
{
    uint64_t a = ((const placed_box *)left)->span.address;
    uint64_t b = ((const placed_box *)right)->span.address;
    return (a > b) - (a < b);
}

static far_status check_destination(const far_box *box, const far_region_info *region)
{
    far_nest nest;
    far_box_nest(box, box, far_box_offset(box), &nest);
    if (!far_nest_is_disjoint(&nest))
        return FAR_FAIL(FAR_ERR_INVALID, "the strides of '%.200s' let its items overlap",
                        far_box_name(box));
    if (region->flags & FAR_REGION_READ_ONLY)
        return FAR_FAIL(FAR_ERR_PERMISSION, "the memory of '%.200s' is read-only",
                        far_box_name(box));
    return FAR_OK;
}

/* Registers `span`, which covers these boxes. */
static far_status add_region(far_shards *self, far_block span, const placed_box *boxes,
                             size_t count, bool to_be_written)
{
    far_region_options options = {.size = sizeof options,
                                  .flags = FAR_REGION_NO_REMOTE_READ | FAR_REGION_NO_REMOTE_WRITE};
    far_region *region;
    far_region_info info = FAR_INIT(info);
    far_status status =
        far_region_register(self->agent, far_pointer(span.address), span.length, &options, &region);
    if (status != FAR_OK)
        return far_fail(status, "the memory of '%.200s': %s", far_box_name(boxes->box),
                        far_last_error());
    FAR_TRY(far_region_describe(region, &info));
    for (size_t i = 0; i < count; i++) {
        far_box *box = boxes[i].box;
        if (to_be_written)
            FAR_TRY(check_destination(box, &info));
        box->region = (uint32_t)self->region_count;
        box->on_gpu = info.kind == FAR_KIND_GPU;
        self->on_gpu |= box->on_gpu;
        self->bytes += far_box_bytes(box);
    }
    self->spans[self->region_count] = span;
    self->keys[self->region_count++] = info.key;
    return FAR_OK;
}

/* Boxes that only touch keep regions of their own, since they may lie in two GPU allocations. */
static far_status register_boxes(far_shards *self, placed_box *boxes, bool to_be_written)
{
    size_t count = 0;
    FAR_LAYOUT_EACH (box, &self->layout)
        if (far_box_bytes(box))
            boxes[count++] = (placed_box){far_box_span(box), box};
    qsort(boxes, count, sizeof *boxes, by_address);
    for (size_t first = 0, end; first < count; first = end) {
        far_block span = boxes[first].span;
        for (end = first; end < count && boxes[end].span.address - span.address < span.length;
             end++)
            span.length = far_max(span.length,
                                  boxes[end].span.address - span.address + boxes[end].span.length);
        FAR_TRY(add_region(self, span, boxes + first, end - first, to_be_written));
    }
    return FAR_OK;
}

far_status far_shards_open(far_shards *self, far_agent *agent, const far_shard *shards,
                           size_t count, bool to_be_written)
{
    if (count)
        FAR_REQUIRE(shards);
    if (count > FAR_MAX_LAYOUT / sizeof(far_box))
        return FAR_FAIL(FAR_ERR_LIMIT, "%zu shards are more than a layout holds", count);
    self->agent = agent;
    FAR_TRY(make_layout(self, shards, count));
    self->spans = calloc(count + 1, sizeof *self->spans);
    self->keys = calloc(count + 1, sizeof *self->keys);
    self->exported = calloc(count + 1, sizeof(far_region *));
    placed_box *boxes =
        self->spans && self->keys && self->exported ? calloc(count + 1, sizeof *boxes) : NULL;
    if (!boxes)
        return FAR_FAIL_MEMORY("the shards");
    far_status status = register_boxes(self, boxes, to_be_written);
    free(boxes);
    return status;
}

void far_shards_close(far_shards *self)
{
    free(self->layout.bytes);
    free(self->spans);
    free(self->keys);
    free(self->exported);
}

far_status far_shards_export(far_shards *self)
{
    far_region_options options = {.size = sizeof options, .flags = FAR_REGION_NO_REMOTE_WRITE};
    far_shards_revoke(self);
    FAR_TRY(far_region_register_blocks(self->agent, self->spans, self->region_count, &options,
                                       self->exported));
    self->is_exported = true;
    return FAR_OK;
}

void far_shards_revoke(far_shards *self)
{
    for (size_t i = 0; self->is_exported && i < self->region_count; i++)
        (void)far_region_deregister(self->exported[i]); /* fails only in a forked child */
    self->is_exported = false;
}

void far_shards_write_export(const far_shards *self, far_message *message)
{
    far_message_number(message, self->region_count * sizeof(uint64_t));
    for (size_t i = 0; i < self->region_count; i++) {
        far_region_info info = FAR_INIT(info);
        (void)far_region_describe(self->exported[i], &info); /* fails only in a forked child */
        far_message_number(message, info.key);
    }
    far_message_metadata(message, self->agent, self->exported, self->region_count);
}

far_source far_export_read(far_reader *reader)
{
    far_bytes keys = far_read_field(reader);
    return (far_source){.keys = keys, .metadata = far_read_field(reader)};
}
