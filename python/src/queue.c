#include "queue.h"

#include "arguments.h"
#include "transfer.h"

#include <farcopy/backend/clock.h>

typedef struct batch {
    size_t capacity;
    size_t count;
    far_event events[64];
} batch;

static PyObject *open_queue(PyObject *agent, bool for_transfers)
{
    queue_handle *self = (queue_handle *)handle_new(&queue_class, (handle *)agent);
    if (self && for_transfers)
        self->posted = PySet_New(NULL);
    if (self && (self->posted || !for_transfers) && handle_usable((handle *)agent)) {
        far_queue *native;
        far_status status = (for_transfers ? far_queue_create
                                           : far_agent_queue)(native_of((handle *)agent), &native);
        if (status == FAR_OK) {
            gate_open(&self->base.own, native);
            return (PyObject *)self;
        }
        raise_status(status);
    }
    Py_XDECREF((PyObject *)self);
    return NULL;
}

PyObject *agent_queue(PyObject *self, PyObject *Py_UNUSED(unused))
{
    return open_queue(self, false);
}

PyObject *agent_create_queue(PyObject *self, PyObject *Py_UNUSED(unused))
{
    return open_queue(self, true);
}

/* Adds the events to `*list` and frees them, even after a failure. */
static void deliver(queue_handle *self, const batch *taken, PyObject **list)
{
    for (size_t i = 0; i < taken->count; i++) {
        const far_event *event = &taken->events[i];
        far_notification *note = event->notification;
        if (note && *list)
            append_or_drop(list,
                           record_out(NOTIFICATION, "(NKy#)", text_out(note->sender),
                                      note->incarnation, note->message, (Py_ssize_t)note->length));
        far_free(note);

        /* Another thread may have released the transfer since its event was taken. */
        transfer_handle *transfer = !note && *list ? transfer_by_number(event->tag) : NULL;
        if (!transfer)
            continue;
        transfer_delivered(transfer, self);
        append_or_drop(list, record_out(COMPLETION, "(NNO)", transfer,
                                        Py_NewRef(transfer->tag ? transfer->tag : Py_None),
                                        status_out(event->status)));
    }
}

static far_status take(void *native, uint64_t timeout, void *context)
{
    batch *taken = context;
    return far_queue_wait(native, taken->events, taken->capacity, timeout, &taken->count);
}

static PyObject *collect(queue_handle *self, uint64_t timeout, uint64_t capacity)
{
    PyObject *list = PyList_New(0);
    uint64_t end = timeout ? far_after(far_now(), timeout) : 0;
    uint64_t left = 0; /* the first look keeps the GIL */
    while (list) {
        batch taken;
        uint64_t held = (uint64_t)PyList_Size(list);
        taken.capacity = far_min(capacity - held, FAR_COUNT(taken.events));
        far_status status = FAR_OK;
        bool asked = handle_wait(&self->base, take, &taken, left, true, &status);
        if (held && (!asked || status != FAR_OK)) { /* an error waits for the next call */
            PyErr_Clear();
            break;
        }
        if (asked && status > FAR_PENDING)
            raise_status(status);
        if (!asked || status > FAR_PENDING) {
            Py_CLEAR(list);
            break;
        }
        deliver(self, &taken, &list);
        held = list ? (uint64_t)PyList_Size(list) : 0;
        left = held || !end ? 0 : end - far_min(end, far_now());
        if (held == capacity || (!left && taken.count < taken.capacity))
            break;
    }
    return list;
}

static PyObject *wait_for_events(PyObject *self, PARAMETERS)
{
    static signature wanted = {"wait", 0, 2, .names = {"timeout", "capacity"}};
    PyObject *given[2] = {0};
    uint64_t timeout = FAR_FOREVER;
    uint64_t capacity = UINT64_MAX;
    if (!parse(&wanted, ARGUMENTS, given) || !seconds_in(given[0], "timeout", &timeout) ||
        !number_in(given[1], "capacity", &capacity))
        return NULL;
    if (capacity == 0)
        return raise_text(FAR_ERR_INVALID, "capacity is 0, and must be at least 1");
    return collect((queue_handle *)self, timeout, capacity);
}

static PyObject *next_event(PyObject *object)
{
    handle *self = (handle *)object;
    PyObject *list = collect((queue_handle *)self, FAR_FOREVER, 1);
    if (!list) {
        bool ended = self->own.state != OPEN || self->agent->own.state != OPEN;
        if (ended && PyErr_ExceptionMatches(PyExc_Exception))
            PyErr_Clear();
        return NULL;
    }
    PyObject *event = PySequence_GetItem(list, 0);
    Py_DECREF(list);
    return event;
}

static PyObject *get_event(PyObject *self, PyObject *Py_UNUSED(unused))
{
    return call_helper("farcopy._asyncio", "get_event", "(O)", self);
}

static PyObject *next_event_later(PyObject *self)
{
    return call_helper("farcopy._asyncio", "next_event", "(O)", self);
}

static PyObject *descriptor(PyObject *self, PyObject *Py_UNUSED(unused))
{
    if (!handle_usable((handle *)self))
        return NULL;
    int number;
    far_status status = far_queue_descriptor(native_of((handle *)self), &number);
    return status == FAR_OK ? PyLong_FromLong(number) : raise_status(status);
}

static far_status release(void *native)
{
    return far_queue_release(native);
}

static bool releases_at_once(handle *Py_UNUSED(self))
{
    return true;
}

static void drop_references(handle *self)
{
    Py_CLEAR(((queue_handle *)self)->posted);
}

static int traverse(PyObject *self, visitproc visit, void *arg)
{
    Py_VISIT(((queue_handle *)self)->posted);
    return 0;
}

static PyMethodDef methods[] = {
    METHOD("wait", wait_for_events, "($self, timeout=None, capacity=None)",
           "Takes up to `capacity` events, waiting up to `timeout` for the first."),
    PLAIN_METHOD("get", get_event, "Awaits one event."),
    PLAIN_METHOD("fileno", descriptor, "A descriptor that is readable while there is an event."),
    PLAIN_METHOD("release", handle_close_method, "Gives up the handle."),
    METHOD_OF(METH_O | METH_CLASS, "__class_getitem__", Py_GenericAlias, "($type, item, /)",
              "For type hints."),
    {0},
};

handle_class queue_class = {
    .name = "farcopy.Queue",
    .when_closed = "the queue was released",
    .bytes = sizeof(queue_handle),
    .slots =
        (PyType_Slot[]){
            {Py_tp_doc, "Notifications, or the ends of transfers."},
            {Py_tp_methods, methods},
            {Py_tp_iter, PyObject_SelfIter},
            {Py_tp_iternext, next_event},
            {Py_am_aiter, PyObject_SelfIter},
            {Py_am_anext, next_event_later},
            {0},
        },
    .free = release,
    .frees_at_once = releases_at_once,
    .drop_references = drop_references,
    .traverse = traverse,
};
