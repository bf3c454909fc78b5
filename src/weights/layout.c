#include "weights/layout.h"

#include <farcopy/backend/array.h>

#include <stdio.h>
#include <string.h>

uint64_t far_box_bytes(const far_box *box)
{
    uint64_t bytes = box->item_bytes;
    for (size_t i = 0; i < box->dimensions; i++)
        bytes *= far_box_shape(box)[i];
    return bytes;
}

/* Returns false if the view leaves the address space. */
static bool find_span(const far_box *box, far_block *span)
{
    *span = (far_block){.address = box->address, .length = box->item_bytes};
    for (size_t i = 0; i < box->dimensions; i++) {
        int64_t stride = far_box_strides(box)[i];
        uint64_t reach;
        if (__builtin_mul_overflow(far_box_shape(box)[i] - 1,
                                   stride < 0 ? -(uint64_t)stride : (uint64_t)stride, &reach) ||
            !far_within(span->length, reach, FAR_NEST_MOST_BYTES) ||
            (stride < 0 && reach > span->address))
            return false;
        span->address -= stride < 0 ? reach : 0;
        span->length += reach;
    }
    return far_within(span->address, span->length, UINT64_MAX);
}

far_block far_box_span(const far_box *box)
{
    far_block span;
    (void)find_span(box, &span); /* the box was checked */
    return span;
}

void far_box_nest(const far_box *to, const far_box *from, const uint64_t *bounds, far_nest *nest)
{
    nest->to = to->address;
    nest->from = from->address;
    nest->length = to->item_bytes;
    nest->depth = to->dimensions;
    for (size_t i = 0; i < to->dimensions; i++) {
        far_axis axis = {bounds[to->dimensions + i], far_box_strides(to)[i],
                         far_box_strides(from)[i]};
        nest->to += (bounds[i] - far_box_offset(to)[i]) * (uint64_t)axis.to;
        nest->from += (bounds[i] - far_box_offset(from)[i]) * (uint64_t)axis.from;
        nest->axes[to->dimensions - 1 - i] = axis;
    }
    far_nest_simplify(nest);
}

far_status far_bounds_push(far_bounds_list *list, const uint64_t *bounds, size_t dimensions)
{
    FAR_TRY(FAR_RESERVE(list->numbers, list->capacity, list->length + 2 * dimensions));
    memcpy(list->numbers + list->length, bounds, 2 * dimensions * sizeof *bounds);
    list->length += 2 * dimensions;
    list->count++;
    return FAR_OK;
}

far_shape_text far_shape_format(const uint64_t *numbers, size_t count)
{
    far_shape_text out = {"("};
    size_t used = 1;
    for (size_t i = 0; i < count && used < sizeof out.text; i++)
        used += (size_t)snprintf(out.text + used, sizeof out.text - used, "%s%" PRIu64,
                                 i ? ", " : "", numbers[i]);
    used = far_min(used, sizeof out.text - 3);
    (void)snprintf(out.text + used, sizeof out.text - used, count == 1 ? ",)" : ")");
    return out;
}

static far_status check_numbers(const far_box *box)
{
    const char *name = far_box_name(box);
    const uint64_t *global = far_box_global_shape(box);
    uint64_t bytes = box->item_bytes;
    if (!bytes)
        return FAR_FAIL(FAR_ERR_INVALID, "the items of '%.200s' have no bytes", name);
    for (size_t i = 0; i < box->dimensions; i++) {
        if (!far_within(far_box_offset(box)[i], far_box_shape(box)[i], global[i]))
            return FAR_FAIL(FAR_ERR_RANGE,
                            "a shard of '%.200s' has shape %s at %s, outside the tensor's shape %s",
                            name, far_shape_format(far_box_shape(box), box->dimensions).text,
                            far_shape_format(far_box_offset(box), box->dimensions).text,
                            far_shape_format(global, box->dimensions).text);
        if (__builtin_mul_overflow(bytes, far_max(global[i], 1), &bytes) ||
            bytes > FAR_NEST_MOST_BYTES)
            return FAR_FAIL(FAR_ERR_RANGE, "the size of '%.200s' overflows", name);
    }
    far_block span;
    if (far_box_bytes(box) && !find_span(box, &span))
        return FAR_FAIL(FAR_ERR_RANGE, "the strides of '%.200s' leave the address space", name);
    return FAR_OK;
}

/* A stride that is never used is written as 0, so that equal views have equal records. */
static void write_numbers(far_box *box, const far_shard *shard)
{
    size_t count = box->dimensions;
    uint64_t dense = box->item_bytes;
    for (size_t i = count; i-- > 0; dense *= shard->shape[i]) {
        uint64_t stride = shard->strides ? (uint64_t)shard->strides[i] : dense;
        box->numbers[i] = shard->global_shape ? shard->global_shape[i] : shard->shape[i];
        box->numbers[count + i] = shard->offset ? shard->offset[i] : 0;
        box->numbers[2 * count + i] = shard->shape[i];
        box->numbers[3 * count + i] = shard->shape[i] > 1 ? stride : 0;
    }
}

far_status far_layout_add(far_layout *layout, const far_shard *shard)
{
    if (!shard->name || !shard->type || (shard->dimensions && !shard->shape))
        return FAR_FAIL(FAR_ERR_INVALID, "a shard's name, type or shape is null");
    size_t name_length = strlen(shard->name);
    size_t type_length = strlen(shard->type);
    if (far_max(name_length, type_length) > FAR_MAX_TENSOR_NAME)
        return FAR_FAIL(FAR_ERR_LIMIT, "the name or the type of '%.200s' has over %d bytes",
                        shard->name, FAR_MAX_TENSOR_NAME);
    if (shard->dimensions > FAR_MAX_DIMENSIONS)
        return FAR_FAIL(FAR_ERR_LIMIT, "'%.200s' has over %d dimensions", shard->name,
                        FAR_MAX_DIMENSIONS);

    far_box head = {.address = (uintptr_t)shard->address,
                    .item_bytes = shard->item_bytes,
                    .name_length = (uint16_t)name_length,
                    .type_length = (uint16_t)type_length,
                    .dimensions = (uint16_t)shard->dimensions};
    size_t bytes = far_box_record_bytes(&head);
    FAR_TRY(FAR_RESERVE(layout->bytes, layout->capacity, layout->length + bytes));
    far_box *box = memset(layout->bytes + layout->length, 0, bytes);
    *box = head;
    write_numbers(box, shard);
    char *texts = (char *)(box->numbers + 4 * (size_t)box->dimensions);
    memcpy(texts, shard->name, name_length + 1);
    memcpy(texts + name_length + 1, shard->type, type_length + 1);
    FAR_TRY(check_numbers(box));
    layout->length += bytes;
    return FAR_OK;
}

static bool is_text(const char *text, size_t length)
{
    return length <= FAR_MAX_TENSOR_NAME && strnlen(text, length + 1) == length;
}

far_status far_layout_check(const far_layout *layout)
{
    FAR_LAYOUT_EACH (box, layout) {
        size_t left = layout->length - (size_t)((const uint8_t *)box - layout->bytes);
        if (left < sizeof *box || left < far_box_record_bytes(box) ||
            box->dimensions > FAR_MAX_DIMENSIONS || box->on_gpu > 1 ||
            !is_text(far_box_name(box), box->name_length) ||
            !is_text(far_box_type(box), box->type_length))
            return FAR_FAIL(FAR_ERR_PROTOCOL, "a publisher's layout is malformed");
        if (check_numbers(box) != FAR_OK)
            return FAR_FAIL(FAR_ERR_PROTOCOL, "a publisher's layout is malformed: %s",
                            far_last_error());
    }
    return FAR_OK;
}
