#include "owned.h"

#include "allocation.h"

static void attach(owned_handle *self, owned *record)
{
    self->owned = record;
    self->base.gate = &record->gate;
    record->object = &self->base;
}

owned_handle *owned_new(const handle_class *class, handle *agent)
{
    owned_handle *self = (owned_handle *)handle_new(class, agent);
    if (!self)
        return NULL;
    owned *record = PyMem_Calloc(1, sizeof *record);
    if (!record) {
        Py_DECREF((PyObject *)self);
        PyErr_NoMemory();
        return NULL;
    }
    far_dlist_init(&record->link);
    atomic_init(&record->gate.state, CLOSED);
    attach(self, record);
    return self;
}

void owned_adopt(owned_handle *self, owned *record)
{
    PyMem_Free(self->owned);
    attach(self, record);
}

void owned_retire(owned *record)
{
    /* Dropping references runs Python code, which could otherwise free the object and the
     * record. */
    PyObject *object = Py_XNewRef((PyObject *)record->object);
    far_dlist_remove(&record->link);
    record->gate.state = CLOSED;
    if (!record->retired) {
        record->retired = true;
        array_close(&record->memory);
        Py_CLEAR(record->owner);
        memory_free_abandoned();
    }
    if (!object) {
        Py_XDECREF(record->name);
        PyMem_Free(record);
    }
    Py_XDECREF(object);
}

void owned_drop_references(handle *self)
{
    owned_retire(((owned_handle *)self)->owned);
}

void owned_deallocating(handle *self)
{
    owned *record = ((owned_handle *)self)->owned;
    if (!record)
        return;
    record->object = NULL;
    self->gate = &self->own;
    if (far_dlist_empty(&record->link))
        owned_retire(record);
}
