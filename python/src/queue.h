/* The class farcopy.Queue. */
#ifndef FAR_PYTHON_QUEUE_H
#define FAR_PYTHON_QUEUE_H

#include "handle.h"

typedef struct queue_handle {
    handle base;
    /* The set of posted transfers whose events are still to be taken. It keeps them alive for
     * those events. Null in the queue of notifications, and once released. */
    PyObject *posted;
} queue_handle;

extern handle_class queue_class;

PyObject *agent_queue(PyObject *self, PyObject *unused);
PyObject *agent_create_queue(PyObject *self, PyObject *unused);

#endif
