/* What the files of the extension share. Unless it says otherwise, a function needs the GIL, and
 * one that returns false or null has set an exception. */
#ifndef FAR_PYTHON_MODULE_H
#define FAR_PYTHON_MODULE_H

#define PY_SSIZE_T_CLEAN
#include <farcopy/backend/common.h>
#include <farcopy/backend/region.h>

#include <Python.h>

#include <stdio.h>
#include <string.h>

/* One build serves every Python from 3.11 on, whichever one's headers it had. But those of 3.12 and
 * 3.13 return these objects without a reference, which 3.11 needs. */
#undef Py_RETURN_NONE
#undef Py_RETURN_TRUE
#undef Py_RETURN_FALSE
#undef Py_RETURN_NOTIMPLEMENTED
#define Py_RETURN_NONE return Py_NewRef(Py_None)
#define Py_RETURN_TRUE return Py_NewRef(Py_True)
#define Py_RETURN_FALSE return Py_NewRef(Py_False)
#define Py_RETURN_NOTIMPLEMENTED return Py_NewRef(Py_NotImplemented)

/* And from 3.13 on the headers ignore PY_SSIZE_T_CLEAN, without which 3.11 and 3.12 refuse a format
 * that has a '#'. The stable ABI keeps the functions that it chose. */
#if defined(Py_LIMITED_API) && PY_VERSION_HEX >= 0x030D0000
/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
PyAPI_FUNC(PyObject *) _Py_BuildValue_SizeT(const char *format, ...);
PyAPI_FUNC(PyObject *) _Py_VaBuildValue_SizeT(const char *format, va_list values);
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
#define Py_BuildValue _Py_BuildValue_SizeT
#define Py_VaBuildValue _Py_VaBuildValue_SizeT
#endif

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
