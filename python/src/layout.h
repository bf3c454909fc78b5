/* The type and the shape of an array, which the two sides of a copy must agree on. */
#ifndef FAR_PYTHON_LAYOUT_H
#define FAR_PYTHON_LAYOUT_H

#include "values.h"

/* DLPack's codes, of which there are more. An opaque item is a record or the like. */
enum { CODE_INT, CODE_UINT, CODE_FLOAT, CODE_OPAQUE, CODE_BFLOAT, CODE_COMPLEX, CODE_BOOL };

/* Ranks exchange this number, so its encoding is fixed. The low byte holds an item's size in bits,
 * or an opaque item's size in bytes. The next seven bits hold 1 + DLPack's code. uint8 is encoded
 * as RAW_BYTES, which matches any type. */
typedef uint16_t item_type;
enum { RAW_BYTES = 0, SWAPPED_BYTES = 1 << 15 };

static inline item_type item_type_of(unsigned code, uint64_t size)
{
    if (code == CODE_UINT && size == 8)
        return RAW_BYTES;
    return (item_type)((code + 1) % 128 << 8 | far_min(size, UINT8_MAX));
}

/* Derives the type from a struct-module format, or from the object's `dtype` if that is empty. */
item_type item_type_of_buffer(PyObject *object, const char *format, size_t item_bytes);

/* The name of an item type, such as "float32". */
typedef struct type_name {
    char text[48];
} type_name;

type_name item_type_name(item_type type);

enum { MAX_DIMENSIONS = 8 };

/* Zero stands for memory that is no array. */
typedef struct layout {
    bool known;
    item_type type;
    int dimensions;
    int64_t shape[MAX_DIMENSIONS]; /* the last has the product of any further ones too */
} layout;

/* Gives a tuple. */
PyObject *shape_out(const uint64_t *shape, size_t count);

bool layouts_equal(const layout *one, const layout *other);

/* Refuses the pair of blocks numbered `block` unless they agree, or either is raw bytes. */
bool layouts_check(const layout *local, const layout *remote, size_t block);

#endif
