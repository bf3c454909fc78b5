/* A layout lists the boxes that one process or one file holds, and where their items lie. It is a
 * sequence of records, which has the same form in memory and on the wire. */
#ifndef FAR_WEIGHTS_LAYOUT_H
#define FAR_WEIGHTS_LAYOUT_H

#include "weights/nest.h"

/* A record. Its numbers are the tensor's shape, and the box's offset, shape and strides. The name
 * and the type follow them, each with a zero byte, and then padding to a multiple of 8 bytes. */
typedef struct far_box {
    uint64_t address; /* of its first item; in a file, an offset */
    uint32_t region;  /* an index into the keys of its source */
    uint32_t item_bytes;
    uint16_t name_length;
    uint16_t type_length;
    uint16_t dimensions;
    uint16_t on_gpu;
    uint64_t numbers[];
} far_box;

static inline const uint64_t *far_box_global_shape(const far_box *box)
{
    return box->numbers;
}

static inline const uint64_t *far_box_offset(const far_box *box)
{
    return box->numbers + box->dimensions;
}

static inline const uint64_t *far_box_shape(const far_box *box)
{
    return box->numbers + 2 * (size_t)box->dimensions;
}

static inline const int64_t *far_box_strides(const far_box *box)
{
    return (const int64_t *)box->numbers + 3 * (size_t)box->dimensions;
}

static inline const char *far_box_name(const far_box *box)
{
    return (const char *)(box->numbers + 4 * (size_t)box->dimensions);
}

static inline const char *far_box_type(const far_box *box)
{
    return far_box_name(box) + box->name_length + 1;
}

static inline size_t far_box_record_bytes(const far_box *box)
{
    return sizeof *box + 4 * sizeof(uint64_t) * box->dimensions +
           far_round_up(box->name_length + box->type_length + 2U, sizeof(uint64_t));
}

/* The bytes of its items. */
uint64_t far_box_bytes(const far_box *box);

/* The range from the lowest to the highest byte of a box that is not empty. */
far_block far_box_span(const far_box *box);

/* Makes the simplified nest that copies the items within `bounds`, which lie in both boxes and are
 * not none. *Bounds* are an offset in the tensor and then a shape, as far_box_offset gives. */
void far_box_nest(const far_box *to, const far_box *from, const uint64_t *bounds, far_nest *nest);

/* A growing list of bounds. Zero is an empty one, and its user frees `numbers`. */
typedef struct far_bounds_list {
    uint64_t *numbers;
    size_t length; /* in numbers, like `capacity` */
    size_t capacity;
    size_t count;
} far_bounds_list;

far_status far_bounds_push(far_bounds_list *list, const uint64_t *bounds, size_t dimensions);

/* Numbers as Python writes a tuple. */
typedef struct far_shape_text {
    char text[96];
} far_shape_text;

far_shape_text far_shape_format(const uint64_t *numbers, size_t count);

/* Zero is an empty layout. Its user frees `bytes`, which are aligned for records. */
typedef struct far_layout {
    uint8_t *bytes;
    size_t length;
    size_t capacity;
} far_layout;

/* Checks a shard, and appends it. */
far_status far_layout_add(far_layout *layout, const far_shard *shard);

/* Checks records that came from another process. */
far_status far_layout_check(const far_layout *layout);

/* Returns the record after `box`, or the first if that is null, or null after the last. */
static inline far_box *far_layout_next(const far_layout *layout, const far_box *box)
{
    size_t at =
        box ? (size_t)((const uint8_t *)box - layout->bytes) + far_box_record_bytes(box) : 0;
    return at < layout->length ? (far_box *)(void *)(layout->bytes + at) : NULL;
}

#define FAR_LAYOUT_EACH(box, layout)                                                               \
    for (far_box * (box) = NULL; ((box) = far_layout_next((layout), (box)));)

#endif
