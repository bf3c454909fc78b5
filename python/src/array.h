/* One view of whatever has the buffer protocol or DLPack. */
#ifndef FAR_PYTHON_ARRAY_H
#define FAR_PYTHON_ARRAY_H

#include "layout.h"
#include "storage.h"
#include "streams.h"

#include <farcopy/weights.h>

/* An open array keeps its memory alive and in place. The struct must not be moved while open. */
typedef struct array {
    Py_buffer view;                 /* `obj` is null unless the buffer protocol gave the memory */
    PyObject *capsule;              /* null unless DLPack gave it */
    const struct dl_tensor *tensor; /* in that capsule */
    fixed_storage storage;
    char *data;
    uint64_t bytes;
    layout layout;
    int64_t strides[2]; /* of the first two dimensions, in bytes */
    size_t item_bytes;
    bool integers; /* in this machine's byte order */
    bool is_signed;
    bool contiguous; /* in C's order */
    bool read_only;
    gpu_use use;
} array;

/* Makes the array safe to close. */
static inline void array_init(array *self)
{
    self->view.obj = NULL;
    self->capsule = NULL;
    self->storage.object = NULL;
}

static inline bool array_is_open(const array *self)
{
    return self->view.obj || self->capsule;
}

/* Cannot fail. */
bool is_array(PyObject *object);

/* Opens an initialized array, which must be closed even after a failure. */
bool array_open(array *self, PyObject *object);

/* Works like array_open, for memory that is to be copied as one range. */
bool array_open_contiguous(array *self, PyObject *object);

/* Works like array_open_contiguous, and with `to_be_written` refuses read-only memory. */
bool array_open_memory(array *self, PyObject *object, bool to_be_written);

void array_close(array *self);

/* Returns a *hold*: a Python object that keeps such an array open. `*memory` points into it. */
PyObject *hold_new(PyObject *object, bool to_be_written, const array **memory);

/* Works like hold_new, and takes any strides. */
PyObject *hold_strided(PyObject *object, bool to_be_written, const array **memory);

/* The whole shape of an array, and its strides in bytes. */
typedef struct geometry {
    uint32_t count;
    uint64_t shape[FAR_MAX_DIMENSIONS];
    int64_t strides[FAR_MAX_DIMENSIONS];
} geometry;

bool array_geometry(const array *self, geometry *found);

/* Reads an element of an array of integers in host memory, extending its sign. */
uint64_t array_integer(const array *self, size_t row, size_t column);

/* Returns whether the library can read the data in place, as integers of `item_bytes` bytes. */
static inline bool array_is_plain(const array *self, size_t item_bytes)
{
    return self->contiguous && self->item_bytes == item_bytes &&
           (uintptr_t)self->data % item_bytes == 0;
}

#endif
