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
    gpu_use use;      /* covers `exposed`, or all memory ever attached */
    uint32_t rank;
    uint32_t ranks;
    item_type *types; /* of each rank's array; null in a window over none */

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

/* Also returns RAW_BYTES for a rank that is out of bounds, which the library will reject. */
static inline item_type window_type_at(const window_handle *self, uint32_t rank)
{
    return self->types && rank < self->ranks ? self->types[rank] : RAW_BYTES;
}

/* Refuses an operation of another type than the rank's array has, unless that is raw bytes. */
bool window_check_type(const window_handle *self, uint32_t rank, item_type type);

/* Flushes the window and logs any failure, since there is no caller to report it to. */
void window_flush_unseen(handle *self);

/* access.c */
PyObject *window_put(PyObject *self, PARAMETERS);
PyObject *window_get(PyObject *self, PARAMETERS);

/* window_runs.c */
PyObject *window_put_strided(PyObject *self, PARAMETERS);
PyObject *window_get_strided(PyObject *self, PARAMETERS);
PyObject *window_accumulate_ordered(PyObject *self, PARAMETERS);

/* atomics.c */

/* Finds the type of an atomic from its operands, or from `given` if that is not null. */
bool atomic_type_in(PyObject *window, uint32_t rank, const array *operands, PyObject *given,
                    far_type *type);
PyObject *window_accumulate(PyObject *self, PARAMETERS);
PyObject *window_fetch_and_op(PyObject *self, PARAMETERS);
PyObject *window_swap(PyObject *self, PARAMETERS);
PyObject *window_compare_and_swap(PyObject *self, PARAMETERS);

#endif
