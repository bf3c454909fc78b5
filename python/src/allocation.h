/* farcopy.allocate and farcopy.block_of. */
#ifndef FAR_PYTHON_ALLOCATION_H
#define FAR_PYTHON_ALLOCATION_H

#include "module.h"

bool memory_init(PyObject *module);
PyObject *memory_allocate(PyObject *module, PARAMETERS);
PyObject *memory_block_of(PyObject *module, PyObject *object);

/* Maps the library's shared memory a second time, as a Memory. Arrays that are views of it thus
 * stay safe to touch after the library has unmapped its own. */
PyObject *memory_alias(void *address, size_t length);

/* Puts a private copy in the place of such a mapping. It sets no exception. */
bool memory_make_private(PyObject *alias);

/* Frees allocations that lost their last reference while a region, registered by its address, still
 * lay inside them. Cannot fail. */
void memory_free_abandoned(void);

#endif
