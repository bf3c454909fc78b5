#include "member.h"

#include "allocation.h"

static void attach(member_handle *self, member *record)
{
    self->member = record;
    self->base.gate = &record->gate;
    record->object = &self->base;
}

member_handle *member_new(const handle_class *class, handle *agent)
{
    member_handle *self = (member_handle *)handle_new(class, agent);
    if (!self)
        return NULL;
    member *record = PyMem_Calloc(1, sizeof *record);
    if (!record) {
        Py_DECREF((PyObject *)self);
        PyErr_NoMemory();
        return NULL;
    }
    far_chain_init(&record->link);
    atomic_init(&record->gate.state, CLOSED);
    attach(self, record);
    return self;
}

void member_adopt(member_handle *self, member *record)
{
    PyMem_Free(self->member);
    attach(self, record);
}

void member_retire(member *record)
{
    /* Dropping references runs Python code, which could otherwise free the object and the
     * record. */
    PyObject *object = Py_XNewRef((PyObject *)record->object);
    far_chain_remove(&record->link);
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

void member_let_go(handle *self)
{
    member_retire(((member_handle *)self)->member);
}

void member_forget(handle *self)
{
    member *record = ((member_handle *)self)->member;
    if (!record)
        return;
    record->object = NULL;
    self->gate = &self->own;
    if (far_chain_empty(&record->link))
        member_retire(record);
}
