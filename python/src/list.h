/* The class farcopy.List. */
#ifndef FAR_PYTHON_LIST_H
#define FAR_PYTHON_LIST_H

#include "strided.h"

typedef struct list_handle {
    handle base;
    gpu_use use; /* of the arrays and the regions that it was made from */
    /* Null unless a block was given as an array. Then there is one layout for each block, or one
     * for all blocks if they agree. */
    layout *layouts;
    size_t layout_count;
    handle *peer; /* a reference, or null for the agent's own blocks */

    /* Null unless it has strided or empty arrays. The library's list then has the range that each
     * spans, and leaves out the empty ones: `places` has its index for each of the `count` blocks.
     */
    PyObject *views;
    uint32_t *places;
    size_t count;
    uint64_t bytes;
} list_handle;

/* Gives a block as an end of a pair. In memory its `file` is the key of its region. */
bool list_pair_end(list_handle *self, uint64_t index, pair_end *end);

extern handle_class list_class;

PyObject *agent_create_list(PyObject *self, PARAMETERS);

#endif
