/* The class farcopy.List. */
#ifndef FAR_PYTHON_LIST_H
#define FAR_PYTHON_LIST_H

#include "layout.h"
#include "streams.h"

typedef struct list_handle {
    handle base;
    gpu_use use; /* of the arrays and the regions that it was made from */
    /* Null unless a block was given as an array. Then there is one layout for each block, or one
     * for all blocks if they agree. */
    layout *layouts;
    size_t layout_count;
} list_handle;

extern handle_class list_class;

PyObject *agent_create_list(PyObject *self, PARAMETERS);

#endif
