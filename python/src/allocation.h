/* farcopy.allocate and farcopy.block_of. */
#ifndef FAR_PYTHON_ALLOCATION_H
#define FAR_PYTHON_ALLOCATION_H

#include "module.h"

bool memory_init(PyObject *module);
PyObject *memory_allocate(PyObject *module, PARAMETERS);
PyObject *memory_block_of(PyObject *module, PyObject *object);

/* Frees allocations that lost their last reference while a region, registered by its address, still
 * lay inside them. Cannot fail. */
void memory_free_abandoned(void);

#endif
