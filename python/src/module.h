/* What the files of the extension share. Unless it says otherwise, a function needs the GIL, and
 * one that returns false or null has set an exception. */
#ifndef FAR_PYTHON_MODULE_H
#define FAR_PYTHON_MODULE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "base/common.h"

#include <stdio.h>
#include <string.h>

/* The parameters of a METH_FASTCALL | METH_KEYWORDS function, and how they are passed on. */
#define PARAMETERS PyObject *const *args, Py_ssize_t nargs, PyObject *kwnames
#define ARGUMENTS args, nargs, kwnames

/* Rows of a method table. `signature` is what `inspect` shows; _native.pyi has the full text. */
#define METHOD_OF(flags, name, function, signature, text)                                          \
    {                                                                                              \
        name, (PyCFunction)(void (*)(void))(function), flags, name signature "\n--\n\n" text       \
    }
#define METHOD(...) METHOD_OF(METH_FASTCALL | METH_KEYWORDS, __VA_ARGS__)
#define PLAIN_METHOD(name, function, text) METHOD_OF(METH_NOARGS, name, function, "($self)", text)

/* Calls a function that is written in Python, in a module of the package. `format` is
 * Py_BuildValue's, and makes the tuple of arguments. */
PyObject *call_helper(const char *module, const char *function, const char *format, ...);

#endif
