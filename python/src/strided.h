/* Strided arrays as blocks. To the program such an array is one block, with its items in C's order.
 * To the library it is runs, which depend on the block that it is paired with. */
#ifndef FAR_PYTHON_STRIDED_H
#define FAR_PYTHON_STRIDED_H

#include "array.h"

/* An array that is not one range of bytes: it is strided, or empty. */
typedef struct strided_view {
    uint64_t address; /* of its first item */
    uint64_t bytes;
    uint64_t item_bytes;
    uint32_t dimensions;
    uint64_t numbers[]; /* its shape, and then its strides */
} strided_view;

static inline bool needs_view(const array *memory)
{
    return !memory->contiguous || !memory->bytes;
}

/* *Views* are null, or a dictionary from the number of a block to its strided_view. This adds one,
 * and gives the range from the array's lowest byte to its highest. */
bool views_add(PyObject **views, size_t block, const array *memory, far_block *span);

/* `*view` becomes null for an ordinary block. */
bool views_find(PyObject *views, size_t block, const strided_view **view);

/* One end of a pair. With a view, only the block's `file` counts. */
typedef struct pair_end {
    far_block block;
    const strided_view *view;
} pair_end;

/* The runs of a transfer that has views among its blocks. Zero is empty. */
typedef struct pairing {
    far_run *local;
    far_run *remote;
    size_t count;
    size_t capacity;
    uint32_t blocks; /* as the library counts them */

    /* A list that has, for each of the program's blocks, the end of the library's. */
    PyObject *ends;
} pairing;

bool pairing_add(pairing *self, far_operation operation, pair_end local, pair_end remote);
void pairing_close(pairing *self);

/* Pairs an array, as the local side, with as many contiguous bytes from address 0 on. */
bool pairing_of_array(pairing *self, far_operation operation, const array *memory);

PyObject *strided_runs_of(PyObject *module, PyObject *object);

#endif
