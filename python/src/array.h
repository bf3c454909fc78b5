/* One view of whatever has the buffer protocol or DLPack. */
#ifndef FAR_PYTHON_ARRAY_H
#define FAR_PYTHON_ARRAY_H

#include "layout.h"
#include "storage.h"
#include "streams.h"

/* It keeps the memory alive and in place. It must not be moved while it is open. */
typedef struct array {
    Py_buffer view;    /* `obj` is null unless the buffer protocol gave the memory */
    PyObject *capsule; /* null unless DLPack gave it */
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

/* Makes it safe to close. */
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

/* The same, for memory that is to be copied as one range. */
bool array_open_contiguous(array *self, PyObject *object);

/* The same, and with `to_be_written` it refuses what is read-only. */
bool array_open_memory(array *self, PyObject *object, bool to_be_written);

void array_close(array *self);

/* Gives a *hold*: an object that keeps such an array open, and lends it. */
PyObject *hold_new(PyObject *object, bool to_be_written, const array **memory);

/* Reads an element of an array of integers in host memory, extending its sign. */
uint64_t array_integer(const array *self, size_t row, size_t column);

/* Whether C can take it as it is, as an array of `item_bytes` integers. */
static inline bool array_is_plain(const array *self, size_t item_bytes)
{
    return self->contiguous && self->item_bytes == item_bytes &&
           (uintptr_t)self->data % item_bytes == 0;
}

#endif
