/* Group, Window and Request. */
#ifndef FAR_PYTHON_WINDOW_H
#define FAR_PYTHON_WINDOW_H

#include "array.h"
#include "handle.h"

#include <farcopy/window.h>

typedef struct window_handle {
    handle base;
    handle *group;
    PyObject *memory; /* what `Window.memory` gives, or null */
    array exposed;    /* of a window over the caller's memory */

    /* Each is null or a dictionary. */
    PyObject *attached; /* from an address to its hold */
    PyObject *origins;  /* from a rank to the set of holds of the operations that may still run */
} window_handle;

extern handle_class group_class;
extern handle_class window_class;
extern handle_class request_class;

/* group.c */
PyObject *agent_create_group(PyObject *self, PARAMETERS);
PyObject *agent_join_group(PyObject *self, PARAMETERS);
bool rank_in(PyObject *object, const char *what, uint32_t *rank);

/* window.c */
PyObject *group_create_window(PyObject *group, PARAMETERS);
PyObject *group_allocate_window(PyObject *group, PARAMETERS);
PyObject *group_create_dynamic_window(PyObject *group, PyObject *unused);

/* access.c */
PyObject *window_put(PyObject *self, PARAMETERS);
PyObject *window_get(PyObject *self, PARAMETERS);

/* atomics.c */
PyObject *window_accumulate(PyObject *self, PARAMETERS);
PyObject *window_fetch_and_op(PyObject *self, PARAMETERS);
PyObject *window_swap(PyObject *self, PARAMETERS);
PyObject *window_compare_and_swap(PyObject *self, PARAMETERS);

#endif
