#include "storage.h"

/* Maps the address of each resizable flag that this module has cleared to the number of arrays that
 * need it cleared. No Python code runs between reading the count and changing the flag, so the two
 * always agree. */
static PyObject *holders;

static long count_holders(PyObject *flag)
{
    PyObject *count = PyDict_GetItem(holders, flag);
    return count ? PyLong_AsLong(count) : 0;
}

static bool store_holders(PyObject *flag, long count)
{
    PyObject *number = PyLong_FromLong(count);
    bool stored = number && PyDict_SetItem(holders, flag, number) == 0;
    Py_XDECREF(number);
    return stored;
}

bool storage_fix(fixed_storage *self, PyObject *described)
{
    PyObject *object, *address, *flag;
    if (!holders)
        holders = PyDict_New();
    if (!holders || !PyArg_ParseTuple(described, "OOO!", &object, &address, &PyLong_Type, &flag))
        return false;
    *self = (fixed_storage){Py_NewRef(object), Py_NewRef(address), NULL};
    bool *resizable = PyLong_AsVoidPtr(flag);
    long count = count_holders(flag);
    if (!resizable || (!*resizable && !count))
        return true;
    if (!store_holders(flag, count + 1))
        return false;
    *resizable = false;
    self->flag = Py_NewRef(flag);
    return true;
}

static void restore_resizable(const fixed_storage *self)
{
    /* share_memory_ replaces all of a storage, with one that must never be resized. */
    PyObject *address = PyObject_CallMethod(self->object, "data_ptr", NULL);
    bool same = address && PyObject_RichCompareBool(address, self->address, Py_EQ) == 1;
    Py_XDECREF(address);
    PyErr_Clear();

    long count = count_holders(self->flag);
    if (count > 1)
        (void)store_holders(self->flag, count - 1); /* on failure the flag stays cleared */
    else if (PyDict_DelItem(holders, self->flag) == 0 && same)
        *(bool *)PyLong_AsVoidPtr(self->flag) = true;
    PyErr_Clear();
}

void storage_release(fixed_storage *self)
{
    fixed_storage held = *self;
    self->object = NULL;
    if (!held.object)
        return;
    if (held.flag)
        restore_resizable(&held);
    Py_XDECREF(held.flag);
    Py_DECREF(held.address);
    Py_DECREF(held.object);
}
