#include "arguments.h"

/* Returns -1 with an exception where there is no such parameter. */
static Py_ssize_t find_parameter(signature *wanted, PyObject *keyword)
{
    for (Py_ssize_t i = 0; wanted->names[i]; i++)
        if (wanted->keys[i] == keyword)
            return i;
    for (Py_ssize_t i = 0; wanted->names[i]; i++) {
        if (PyUnicode_CompareWithASCIIString(keyword, wanted->names[i]) != 0)
            continue;
        if (!wanted->keys[i])
            wanted->keys[i] = PyUnicode_InternFromString(wanted->names[i]);
        return wanted->keys[i] ? i : -1;
    }
    PyErr_Format(PyExc_TypeError, "%s() has no parameter %R", wanted->function, keyword);
    return -1;
}

bool parse(signature *wanted, PARAMETERS, PyObject **values)
{
    if ((size_t)nargs > wanted->positional)
        return REFUSE_TYPE("%s() takes at most %zu positional arguments, and got %zd",
                           wanted->function, wanted->positional, nargs);
    for (Py_ssize_t i = 0; i < nargs; i++)
        values[i] = (size_t)i < wanted->required || args[i] != Py_None ? args[i] : NULL;

    Py_ssize_t keywords = kwnames ? PyTuple_Size(kwnames) : 0;
    for (Py_ssize_t k = 0; k < keywords; k++) {
        Py_ssize_t i = find_parameter(wanted, PyTuple_GetItem(kwnames, k));
        if (i < 0)
            return false;
        if (i < nargs)
            return REFUSE_TYPE("%s() got `%s` twice", wanted->function, wanted->names[i]);
        PyObject *value = args[nargs + k];
        values[i] = (size_t)i < wanted->required || value != Py_None ? value : NULL;
    }
    for (size_t i = (size_t)nargs; i < wanted->required; i++)
        if (!values[i])
            return REFUSE_TYPE("%s() needs `%s`", wanted->function, wanted->names[i]);
    return true;
}

bool number_in(PyObject *object, const char *what, uint64_t *number)
{
    if (!object)
        return true;
    if (!PyLong_CheckExact(object) && !PyIndex_Check(object))
        return REFUSE_TYPE("%s must be an integer, not %R", what, Py_TYPE(object));
    PyObject *integer = PyLong_CheckExact(object) ? Py_NewRef(object) : PyNumber_Index(object);
    if (!integer)
        return false;
    size_t value = PyLong_AsSize_t(integer);
    bool fits = value != SIZE_MAX || !PyErr_Occurred();
    if (fits) {
        *number = value;
    } else {
        PyErr_Clear();
        raise_text(FAR_ERR_RANGE, "%s is %S, which is negative or needs over 64 bits", what,
                   integer);
    }
    Py_DECREF(integer);
    return fits;
}

bool int_in(PyObject *object, const char *what, int *number)
{
    uint64_t value = 0;
    if (!object)
        return true;
    if (!number_in(object, what, &value))
        return false;
    if (value > INT_MAX)
        return REFUSE(FAR_ERR_RANGE, "%s is %S, which is too large", what, object);
    *number = (int)value;
    return true;
}

bool kind_in(PyObject *object, const char *what, far_kind *kind)
{
    uint64_t value = *kind;
    if (!number_in(object, what, &value))
        return false;
    if (value > FAR_KIND_OBJECT)
        return REFUSE(FAR_ERR_INVALID, "%s is %R, which is no Kind", what, object);
    *kind = (far_kind)value;
    return true;
}

bool seconds_in(PyObject *object, const char *what, uint64_t *nanoseconds)
{
    if (!object)
        return true;
    if (!PyNumber_Check(object))
        return REFUSE_TYPE("%s must be a number of seconds, not %R", what, Py_TYPE(object));
    double seconds = PyFloat_AsDouble(object);
    if (seconds == -1 && PyErr_Occurred())
        return false;
    if (!(seconds >= 0))
        return REFUSE(FAR_ERR_INVALID, "%s is %R, and must be 0 or more seconds", what, object);
    *nanoseconds = seconds < 1e10 ? (uint64_t)(seconds * 1e9) : FAR_FOREVER;
    return true;
}

bool timeout_in(PARAMETERS, uint64_t *timeout)
{
    static signature wanted = {"wait", 0, 1, .names = {"timeout"}};
    PyObject *given = NULL;
    *timeout = FAR_FOREVER;
    return parse(&wanted, ARGUMENTS, &given) && seconds_in(given, "timeout", timeout);
}

bool flag_in(PyObject *object, bool when, uint32_t flag, uint32_t *flags)
{
    if (!object)
        return true;
    int truth = PyObject_IsTrue(object);
    if (truth == (int)when)
        *flags |= flag;
    return truth >= 0;
}

bool text_in(PyObject *object, const char *what, PyObject **bytes, const char **text)
{
    if (!object)
        return true;
    if (!PyUnicode_Check(object))
        return REFUSE_TYPE("%s must be a str, not %R", what, Py_TYPE(object));
    PyObject *encoded = PyUnicode_AsEncodedString(object, "utf-8", "surrogateescape");
    if (!encoded)
        return false;
    const char *characters = PyBytes_AsString(encoded);
    if (strlen(characters) != (size_t)PyBytes_Size(encoded)) {
        Py_DECREF(encoded);
        return REFUSE(FAR_ERR_INVALID, "%s holds a zero character", what);
    }
    *bytes = encoded;
    *text = characters;
    return true;
}

bool bytes_in(PyObject *object, const char *what, Py_buffer *view)
{
    if (!object)
        return true;
    if (PyObject_CheckBuffer(object))
        return PyObject_GetBuffer(object, view, PyBUF_SIMPLE) == 0;
    if (!PyUnicode_Check(object))
        return REFUSE_TYPE("%s must be bytes or a str, not %R", what, Py_TYPE(object));
    PyObject *encoded = PyUnicode_AsEncodedString(object, "utf-8", "surrogateescape");
    bool got = encoded && PyObject_GetBuffer(encoded, view, PyBUF_SIMPLE) == 0;
    Py_XDECREF(encoded);
    return got;
}
