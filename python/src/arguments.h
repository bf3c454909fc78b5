/* From Python to C: parameters and plain values. In each function that takes a `what`, that names
 * the argument in errors, and a null object leaves the output as it is. */
#ifndef FAR_PYTHON_ARGUMENTS_H
#define FAR_PYTHON_ARGUMENTS_H

#include "values.h"

#define MAX_PARAMETERS 16

typedef struct signature {
    const char *function;
    size_t required;
    size_t positional; /* the rest are keywords only */
    const char *names[MAX_PARAMETERS + 1];
    PyObject *keys[MAX_PARAMETERS]; /* the names as interned strings, made on first use */
} signature;

/* Sorts a call's arguments by parameter, with none of the tuples and dictionaries that Python's own
 * parser needs. `values` starts as nulls. An optional argument that is absent or None stays null.
 */
bool parse(signature *wanted, PARAMETERS, PyObject **values);

bool number_in(PyObject *object, const char *what, uint64_t *number);
bool int_in(PyObject *object, const char *what, int *number);
bool kind_in(PyObject *object, const char *what, far_kind *kind);

/* Seconds become nanoseconds, and infinity FAR_FOREVER. */
bool seconds_in(PyObject *object, const char *what, uint64_t *nanoseconds);

/* The arguments of a method `wait(timeout=None)`. */
bool timeout_in(PARAMETERS, uint64_t *timeout);

/* Sets `flag` in `*flags` if the object's truth is `when`. */
bool flag_in(PyObject *object, bool when, uint32_t flag, uint32_t *flags);

/* `*text` points into `*bytes`, a new reference. */
bool text_in(PyObject *object, const char *what, PyObject **bytes, const char **text);

/* A buffer, or a str as UTF-8. `view->obj` is null until it is filled, and PyBuffer_Release
 * accepts it either way. */
bool bytes_in(PyObject *object, const char *what, Py_buffer *view);

#endif
