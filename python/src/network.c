/* Rails, metrics, Listener, and the exchange of metadata by host and port. */
#include "agent.h"
#include "arguments.h"

#include <farcopy/network.h>

PyObject *agent_rails(PyObject *self, PARAMETERS)
{
    static signature wanted = {"rails", 0, 1, .names = {"peer"}};
    handle *agent = (handle *)self;
    PyObject *given = NULL;
    handle *peer;
    library_call call;
    if (!parse(&wanted, ARGUMENTS, &given) ||
        !handle_in(given, "peer", &peer_class, agent, true, &peer) ||
        !CALL_BEGIN(&call, false, agent, peer))
        return NULL;

    far_rail_info *rails = NULL;
    size_t capacity = 0;
    size_t count = 4;
    far_status status = FAR_OK;
    while (status == FAR_OK && count > capacity) {
        PyMem_Free(rails);
        rails = PyMem_Calloc(capacity = count, sizeof *rails);
        if (!rails)
            return PyErr_NoMemory();
        rails->size = sizeof *rails;
        status = far_agent_rails(native_of(agent), native_of(peer), rails, capacity, &count);
    }
    PyObject *list = status == FAR_OK ? PyList_New(0) : raise_status(status);
    for (const far_rail_info *rail = rails; list && rail < rails + count; rail++)
        append_or_drop(&list,
                       record_out(RAIL_INFO, "(NKNNOKKKKK)", text_out(rail->peer),
                                  rail->incarnation, text_out(rail->path), text_out(rail->name),
                                  bool_out(rail->up), rail->bytes, rail->bytes_in_flight,
                                  rail->speed, rail->samples, rail->failures));
    PyMem_Free(rails);
    return list;
}

PyObject *agent_metrics(PyObject *self, PyObject *Py_UNUSED(unused))
{
    library_call call;
    char *text;
    if (!CALL_BEGIN(&call, true, (handle *)self))
        return NULL;
    far_status status = far_agent_metrics(native_of((handle *)self), &text);
    call_end(&call);
    if (status != FAR_OK)
        return raise_status(status);
    PyObject *metrics = text_out(text);
    far_free(text);
    return metrics;
}

static bool start_listening(handle *listener, const far_listener_options *options)
{
    library_call call;
    far_listener *native;
    if (!CALL_BEGIN(&call, true, listener->agent))
        return false;
    far_status status = far_listener_create(native_of(listener->agent), options, &native);
    call_end(&call);
    if (status != FAR_OK)
        return raise_status(status) != NULL;
    gate_open(&listener->own, native);
    return true;
}

PyObject *agent_listen(PyObject *self, PARAMETERS)
{
    static signature wanted = {"listen", 0, 1, .names = {"port", "host", "token", "receives"}};
    PyObject *given[4] = {0};
    PyObject *host = NULL;
    PyObject *token = NULL;
    handle *listener = NULL;
    int port = 0;
    far_listener_options options = FAR_INIT(options);
    if (parse(&wanted, ARGUMENTS, given) && int_in(given[0], "port", &port) &&
        text_in(given[1], "host", &host, &options.host) &&
        text_in(given[2], "token", &token, &options.token) &&
        flag_in(given[3], true, FAR_LISTENER_RECEIVES, &options.flags))
        listener = handle_new(&listener_class, (handle *)self);
    options.port = (uint32_t)port;
    if (listener && !start_listening(listener, &options))
        Py_CLEAR(listener);
    Py_XDECREF(token);
    Py_XDECREF(host);
    return (PyObject *)listener;
}

static PyObject *get_port(PyObject *self, void *Py_UNUSED(unused))
{
    uint32_t port;
    if (!handle_usable((handle *)self))
        return NULL;
    far_status status = far_listener_port(native_of((handle *)self), &port);
    return status == FAR_OK ? PyLong_FromUnsignedLong(port) : raise_status(status);
}

static PyObject *publish(PyObject *self, PARAMETERS)
{
    static signature wanted = {"publish", 0, 1, .names = {"blob"}};
    PyObject *given = NULL;
    PyObject *result = NULL;
    Py_buffer blob = {0};
    library_call call;
    if (parse(&wanted, ARGUMENTS, &given) && bytes_in(given, "blob", &blob) &&
        CALL_BEGIN(&call, true, (handle *)self)) {
        far_status status =
            far_listener_publish(native_of((handle *)self), blob.buf, (size_t)blob.len);
        call_end(&call);
        result = status == FAR_OK ? Py_NewRef(Py_None) : raise_status(status);
    }
    PyBuffer_Release(&blob);
    return result;
}

typedef struct received {
    void *blob;
    size_t length;
} received;

static far_status take_blob(void *native, uint64_t timeout, void *context)
{
    received *got = context;
    return far_listener_receive(native, timeout, &got->blob, &got->length);
}

static PyObject *receive(PyObject *self, PARAMETERS)
{
    static signature wanted = {"receive", 0, 1, .names = {"timeout"}};
    PyObject *given = NULL;
    uint64_t timeout = FAR_FOREVER;
    received got = {0};
    far_status status;
    if (!parse(&wanted, ARGUMENTS, &given) || !seconds_in(given, "timeout", &timeout) ||
        !handle_wait((handle *)self, take_blob, &got, timeout, true, &status))
        return NULL;
    if (status == FAR_PENDING)
        Py_RETURN_NONE;
    return status == FAR_OK ? blob_out(got.blob, got.length) : raise_status(status);
}

static far_status release(void *native)
{
    return far_listener_release(native);
}

static PyMethodDef methods[] = {
    METHOD("publish", publish, "($self, blob=None)", "Serves these bytes from now on."),
    METHOD("receive", receive, "($self, timeout=None)", "The oldest blob that was sent, or None."),
    PLAIN_METHOD("release", handle_close_method, "Stops serving."),
    {0},
};

static PyGetSetDef properties[] = {
    {"port", get_port, NULL, "The port that it listens on.", NULL},
    {0},
};

handle_class listener_class = {
    .name = "farcopy.Listener",
    .when_closed = "the listener was released",
    .bytes = sizeof(handle),
    .slots =
        (PyType_Slot[]){
            {Py_tp_doc, "Serves an agent's metadata by host and port."},
            {Py_tp_methods, methods},
            {Py_tp_getset, properties},
            {0},
        },
    .free = release,
};

/* Sends `blob` if there is one, and otherwise fetches. */
static PyObject *exchange(const char *host, int port, const far_fetch_options *options,
                          const Py_buffer *blob)
{
    received got = {0};
    PyThreadState *thread = PyEval_SaveThread();
    far_status status =
        blob->obj ? far_metadata_send(host, (uint32_t)port, options, blob->buf, (size_t)blob->len)
                  : far_metadata_fetch(host, (uint32_t)port, options, &got.blob, &got.length);
    PyEval_RestoreThread(thread);
    return status == FAR_OK ? blob_out(got.blob, got.length) : raise_status(status);
}

PyObject *metadata_exchange(PyObject *Py_UNUSED(module), PARAMETERS)
{
    static signature wanted = {"_exchange", 2, 6,
                               .names = {"host", "port", "blob", "token", "timeout", "wait"}};
    PyObject *given[6] = {0};
    PyObject *host_bytes = NULL;
    PyObject *token = NULL;
    PyObject *result = NULL;
    const char *host = NULL;
    int port = 0;
    Py_buffer blob = {0};
    far_fetch_options options = FAR_INIT(options);
    if (parse(&wanted, ARGUMENTS, given) && text_in(given[0], "host", &host_bytes, &host) &&
        int_in(given[1], "port", &port) && bytes_in(given[2], "blob", &blob) &&
        text_in(given[3], "token", &token, &options.token) &&
        seconds_in(given[4], "timeout", &options.timeout) &&
        flag_in(given[5], true, FAR_FETCH_WAIT, &options.flags)) {
        if (given[4]) /* zero would ask for the default */
            options.timeout = far_max(options.timeout, 1);
        result = exchange(host, port, &options, &blob);
    }
    PyBuffer_Release(&blob);
    Py_XDECREF(token);
    Py_XDECREF(host_bytes);
    return result;
}
