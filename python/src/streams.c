#include "streams.h"

#include "agent.h"
#include "arguments.h"

static bool pair_in(PyObject *pair, far_stream *stream)
{
    PyObject *number;
    uint64_t address = 0;
    if (!PyArg_ParseTuple(pair, "Oi", &number, &stream->device) ||
        !number_in(number, "stream", &address))
        return false;
    stream->handle = far_pointer(address);
    return true;
}

bool stream_in(PyObject *object, stream_choice *choice)
{
    *choice = (stream_choice){CURRENT_STREAMS, {0}};
    if (!object)
        return true;
    PyObject *pair = call_helper("farcopy._foreign", "named_stream", "(O)", object);
    choice->kind = pair == Py_None ? NO_STREAM : NAMED_STREAM;
    bool read = pair && (pair == Py_None || pair_in(pair, &choice->named));
    Py_XDECREF(pair);
    return read;
}

bool streams_find(streams *self, const stream_choice *choice, gpu_use use)
{
    self->count = 0;
    if (choice->kind == NAMED_STREAM)
        self->each[self->count++] = choice->named;
    if (choice->kind != CURRENT_STREAMS || !use.gpus || !use.libraries)
        return true;
    PyObject *pairs = call_helper("farcopy._foreign", "current_streams", "(KI)",
                                  (unsigned long long)use.gpus, use.libraries);
    bool read = pairs != NULL;
    size_t count = read ? far_min((size_t)PyList_Size(pairs), FAR_COUNT(self->each)) : 0;
    for (; read && self->count < count; self->count++) {
        far_stream *stream = &self->each[self->count];
        stream->unless_captured = true; /* what is being captured does not run */
        read = pair_in(PyList_GetItem(pairs, (Py_ssize_t)self->count), stream);
    }
    Py_XDECREF(pairs);
    return read;
}

/* With no transfer to go by, a bare handle of a default stream stands for that of each GPU too. */
static void add_defaults(streams *self, uint64_t gpus)
{
    for (; gpus; gpus &= gpus - 1)
        self->each[self->count++] =
            (far_stream){.handle = self->each[0].handle, .device = __builtin_ctzll(gpus)};
}

bool streams_wait(const stream_choice *choice, gpu_use use, uint64_t timeout)
{
    if (!follows_streams(choice, use))
        return true;
    streams found;
    if (!streams_find(&found, choice, use))
        return false;
    if (choice->kind == NAMED_STREAM && choice->named.device == -1)
        add_defaults(&found, use.gpus);

    /* Each slice also waits for what other threads have queued since the last, so the slices grow:
     * one of them will outlast that work. */
    uint64_t left = timeout;
    for (uint64_t slice = WAIT_SLICE; left; slice += slice / 8) {
        PyThreadState *thread = PyEval_SaveThread();
        far_status status = far_streams_wait(found.each, found.count, far_min(slice, left));
        PyEval_RestoreThread(thread);
        if (status != FAR_PENDING)
            return status == FAR_OK || raise_status(status);
        if (PyErr_CheckSignals() < 0)
            return false;
        left -= far_min(slice, left);
    }
    return REFUSE(FAR_ERR_TIMEOUT, "the work on the CUDA stream outlasted the timeout");
}

bool streams_await(handle *agent, const stream_choice *choice, gpu_use use)
{
    const agent_handle *owner = (agent_handle *)agent;
    return (choice->kind == CURRENT_STREAMS && !owner->follows_streams) ||
           streams_wait(choice, use, owner->timeout);
}

bool streams_follow(handle *agent, PyObject *stream, gpu_use use)
{
    stream_choice choice;
    return stream_in(stream, &choice) && streams_await(agent, &choice, use);
}

bool streams_follow_all(handle *agent, PyObject *stream)
{
    return streams_follow(agent, stream, ((agent_handle *)agent)->use);
}
