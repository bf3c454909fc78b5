/* Keeps the memory of a PyTorch tensor in place. An export does not: resize_ moves the memory of
 * the tensor's storage, and set_ gives the tensor another storage and frees the first. */
#ifndef FAR_PYTHON_STORAGE_H
#define FAR_PYTHON_STORAGE_H

#include "values.h"

typedef struct fixed_storage {
    PyObject *object; /* an UntypedStorage; null if there is none, and then the rest is undefined */
    PyObject *address;
    PyObject *flag; /* null unless this is counted as keeping the resizable flag cleared */
} fixed_storage;

/* `described` is what _foreign.py gives: the storage, its data's address, and the address of the
 * flag that lets PyTorch resize it, or 0. Release it even after a failure. */
bool storage_fix(fixed_storage *self, PyObject *described);

/* No exception may be pending, and none is afterwards. */
void storage_release(fixed_storage *self);

#endif
