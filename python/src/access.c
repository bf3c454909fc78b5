/* Put and get, and Request. */
#include "arguments.h"
#include "strided.h"
#include "window.h"

typedef struct request_handle {
    handle base;
    PyObject *window; /* a reference, since dropping the window would wait for the operation */
    /* Null, or the origin's hold and the set of the window's `origins` that it was put in. */
    PyObject *hold;
    PyObject *holds;
    bool seen; /* the program has learnt how it ended */
} request_handle;

/* Adds the hold to the window's set for `rank`, and returns that set. Runs no Python code once it
 * has looked at the window. */
static PyObject *keep_origin(window_handle *window, uint32_t rank, PyObject *hold)
{
    PyObject *spare_origins = PyDict_New();
    PyObject *holds = PySet_New(NULL);
    PyObject *key = PyLong_FromUnsignedLong(rank);
    bool kept = spare_origins && holds && key;
    if (kept && window->base.own.state != CLOSED) {
        if (!window->origins)
            window->origins = Py_NewRef(spare_origins);
        PyObject *known = Py_XNewRef(PyDict_GetItem(window->origins, key));
        if (known) {
            Py_DECREF(holds);
            holds = known;
        }
        kept = (known || PyDict_SetItem(window->origins, key, holds) == 0) &&
               PySet_Add(holds, hold) == 0;
    }
    Py_XDECREF(key);
    Py_XDECREF(spare_origins);
    if (!kept) {
        Py_INCREF(hold); /* leaked, since the operation may still use it */
        Py_CLEAR(holds);
    }
    return holds;
}

typedef struct operation {
    bool put;
    const array *origin;
    PyObject *hold;
    pairing runs; /* empty unless the origin is strided */
    uint32_t rank;
    uint64_t offset;
    request_handle *request; /* null unless the caller wants one */
} operation;

static far_status begin_natively(far_window *window, const operation *asked, far_request **request)
{
    const array *origin = asked->origin;
    uint32_t rank = asked->rank;
    if (!asked->runs.ends)
        return asked->put ? far_window_put(window, origin->data, origin->bytes, rank, asked->offset,
                                           request)
                          : far_window_get(window, origin->data, origin->bytes, rank, asked->offset,
                                           request);
    far_window_layout here = {asked->runs.local, asked->runs.count, 1, 0};
    far_window_layout there = {asked->runs.remote, asked->runs.count, 1, 0};
    return asked->put
               ? far_window_put_strided(window, NULL, &here, rank, asked->offset, &there, request)
               : far_window_get_strided(window, NULL, &here, rank, asked->offset, &there, request);
}

/* Most operations on one host are over at once, and then their origin need not be kept. */
static bool begin(window_handle *window, const operation *asked)
{
    library_call call;
    if (!CALL_BEGIN(&call, true, &window->base))
        return false;
    far_request *request = NULL;
    far_status status = begin_natively(native_of(&window->base), asked, &request);
    if (status == FAR_OK)
        status = far_request_wait(request, 0);
    if (request && !asked->request)
        (void)far_request_release(request); /* cannot fail; keeps the error message */
    call_end(&call);
    if (request && asked->request)
        gate_open(&asked->request->base.own, request);
    if (status != FAR_PENDING)
        return status == FAR_OK || raise_status(status);

    PyObject *holds = keep_origin(window, asked->rank, asked->hold);
    if (holds && asked->request) {
        asked->request->holds = Py_NewRef(holds);
        asked->request->hold = Py_NewRef(asked->hold);
    }
    Py_XDECREF(holds);
    return holds != NULL;
}

/* Raw bytes match any type. An operation on this rank's own part touches that memory too. */
static bool prepare(window_handle *window, const operation *asked, PyObject *stream)
{
    item_type type = asked->origin->layout.type;
    gpu_use use = asked->origin->use;
    if (asked->rank == window->rank)
        gpu_use_add(&use, window->use);
    return (type == RAW_BYTES || window_check_type(window, asked->rank, type)) &&
           streams_follow(window->base.agent, stream, use);
}

static PyObject *move(PyObject *window, signature *wanted, bool put, PARAMETERS)
{
    PyObject *given[5] = {0};
    operation asked = {.put = put};
    uint32_t with_request = 0;
    if (!parse(wanted, ARGUMENTS, given) || !rank_in(given[1], "rank", &asked.rank) ||
        !number_in(given[2], "offset", &asked.offset) || !flag_in(given[3], true, 1, &with_request))
        return NULL;
    PyObject *result = Py_NewRef(Py_None);
    if (with_request) {
        Py_DECREF(result);
        result = (PyObject *)handle_new(&request_class, ((handle *)window)->agent);
        if (!result)
            return NULL;
        asked.request = (request_handle *)result;
        asked.request->window = Py_NewRef(window);
    }
    asked.hold = hold_strided(given[0], !put, &asked.origin);
    if (!asked.hold ||
        (needs_view(asked.origin) &&
         !pairing_of_array(&asked.runs, put ? FAR_WRITE : FAR_READ, asked.origin)) ||
        !prepare((window_handle *)window, &asked, given[4]) ||
        !begin((window_handle *)window, &asked))
        Py_CLEAR(result);
    pairing_close(&asked.runs);
    Py_XDECREF(asked.hold);
    return result;
}

PyObject *window_put(PyObject *self, PARAMETERS)
{
    static signature wanted = {"put", 2, 3,
                               .names = {"origin", "rank", "offset", "request", "stream"}};
    return move(self, &wanted, true, ARGUMENTS);
}

PyObject *window_get(PyObject *self, PARAMETERS)
{
    static signature wanted = {"get", 2, 3,
                               .names = {"origin", "rank", "offset", "request", "stream"}};
    return move(self, &wanted, false, ARGUMENTS);
}

static far_status request_wait(void *native, uint64_t timeout, void *Py_UNUSED(context))
{
    return far_request_wait(native, timeout);
}

static void forget_origin(request_handle *self)
{
    Py_CLEAR(self->holds);
    Py_CLEAR(self->hold);
}

static PyObject *wait_up_to(PyObject *object, uint64_t timeout)
{
    request_handle *self = (request_handle *)object;
    far_status status;
    if (!handle_wait(&self->base, request_wait, NULL, timeout, false, &status))
        return NULL;
    if (status == FAR_PENDING)
        Py_RETURN_FALSE;
    self->seen = true;
    PyObject *result = status == FAR_OK ? Py_NewRef(Py_True) : raise_status(status);
    if (self->hold)
        (void)PySet_Discard(self->holds, self->hold); /* hashing a hold cannot fail */
    forget_origin(self);
    return result;
}

static PyObject *test(PyObject *self, PyObject *Py_UNUSED(unused))
{
    return wait_up_to(self, 0);
}

static PyObject *wait_for_end(PyObject *self, PARAMETERS)
{
    uint64_t timeout;
    return timeout_in(ARGUMENTS, &timeout) ? wait_up_to(self, timeout) : NULL;
}

static PyObject *await_end(PyObject *self)
{
    return call_helper("farcopy._asyncio", "await_request", "(O)", self);
}

static far_status release(void *native)
{
    return far_request_release(native);
}

static bool finish(handle *self)
{
    if (((request_handle *)self)->seen)
        return true;
    PyObject *done = wait_up_to((PyObject *)self, FAR_FOREVER);
    Py_XDECREF(done);
    return done != NULL;
}

static void drop_references(handle *base)
{
    request_handle *self = (request_handle *)base;
    forget_origin(self);
    Py_CLEAR(self->window);
}

static int traverse(PyObject *self, visitproc visit, void *arg)
{
    Py_VISIT(((request_handle *)self)->window);
    return 0;
}

static PyMethodDef methods[] = {
    PLAIN_METHOD("test", test, "True once it is complete, False until then. Raises if it failed."),
    METHOD("wait", wait_for_end, "($self, timeout=None)", "Like test, but waits up to `timeout`."),
    PLAIN_METHOD("release", handle_close_method, "The operation goes on, and a flush covers it."),
    {0},
};

handle_class request_class = {
    .name = "farcopy.Request",
    .when_closed = "the request was released",
    .bytes = sizeof(request_handle),
    .slots =
        (PyType_Slot[]){
            {Py_tp_doc, "A put or a get that has begun."},
            {Py_tp_methods, methods},
            {Py_am_await, await_end},
            {0},
        },
    .free = release,
    .finish = finish,
    .drop_references = drop_references,
    .traverse = traverse,
};
