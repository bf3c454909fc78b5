#include "weights.h"

#include "agent.h"
#include "arguments.h"

#include <farcopy/backend/clock.h>

typedef struct member_handle {
    handle base;
    PyObject *holds; /* a list of holds on the shards' arrays */
    gpu_use use;
} member_handle;

static far_dlist members = {&members, &members};

/* ---- Shards ---- */

/* Appends a new reference to a list and drops it. Gives it back as borrowed, or null. */
static PyObject *keep(PyObject *list, PyObject *object)
{
    bool kept = object && PyList_Append(list, object) == 0;
    Py_XDECREF(object);
    return kept ? object : NULL;
}

/* Gives a copy that lives as long as the list. */
static const void *keep_bytes(PyObject *list, const void *bytes, size_t length)
{
    PyObject *copy = keep(list, PyByteArray_FromStringAndSize(bytes, (Py_ssize_t)length));
    return copy ? PyByteArray_AsString(copy) : NULL;
}

/* Reads a tuple that has a number for each dimension. None leaves `*numbers` null. */
static bool numbers_in(PyObject *tuple, const char *what, const far_shard *shard, PyObject *kept,
                       const uint64_t **numbers)
{
    if (tuple == Py_None)
        return true;
    Py_ssize_t count = PyTuple_Size(tuple);
    if (count >= 0 && count != (Py_ssize_t)shard->dimensions)
        return REFUSE(FAR_ERR_MISMATCH, "the array has %u dimensions, and %s is %R",
                      shard->dimensions, what, tuple);
    uint64_t read[FAR_MAX_DIMENSIONS];
    for (Py_ssize_t i = 0; i < count; i++)
        if (!number_in(PyTuple_GetItem(tuple, i), what, &read[i]))
            return false;
    return count >= 0 && (*numbers = keep_bytes(kept, read, (size_t)count * sizeof *read));
}

/* A row is the name, the array, the global shape and the offset. The shard points into the row and
 * into `kept`. */
static bool shard_in(member_handle *self, PyObject *row, PyObject *kept, far_shard *shard)
{
    PyObject *object, *global_shape, *offset;
    const array *memory;
    geometry found;
    if (!PyArg_ParseTuple(row, "sOOO", &shard->name, &object, &global_shape, &offset) ||
        !keep(self->holds, hold_strided(object, self->base.class == &subscriber_class, &memory)) ||
        !array_geometry(memory, &found))
        return false;
    gpu_use_add(&self->use, memory->use);
    type_name type = item_type_name(memory->layout.type);
    shard->size = sizeof *shard;
    shard->item_bytes = (uint32_t)far_min(memory->item_bytes, UINT32_MAX);
    shard->dimensions = found.count;
    shard->address = memory->data;
    if (shard->item_bytes != memory->item_bytes)
        return REFUSE(FAR_ERR_LIMIT, "an item has at most %u bytes", UINT32_MAX);
    return (shard->type = keep_bytes(kept, type.text, strlen(type.text) + 1)) &&
           (shard->shape = keep_bytes(kept, found.shape, found.count * sizeof(uint64_t))) &&
           (shard->strides = keep_bytes(kept, found.strides, found.count * sizeof(int64_t))) &&
           numbers_in(global_shape, "the global shape", shard, kept, &shard->global_shape) &&
           numbers_in(offset, "the offset", shard, kept, &shard->offset);
}

/* Has the pending exception name the tensor. */
static void name_in_error(const char *name)
{
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    PyObject *arguments = Py_BuildValue("(N)", PyUnicode_FromFormat("'%s': %S", name, value));
    if (!arguments || PyObject_SetAttrString(value, "args", arguments) < 0)
        PyErr_Clear();
    Py_XDECREF(arguments);
    PyErr_Restore(type, value, traceback);
}

static bool start(member_handle *self, const char *address, const far_shard *shards, size_t count,
                  const far_weights_options *options)
{
    far_publisher *publisher = NULL;
    far_subscriber *subscriber = NULL;
    PyThreadState *thread = PyEval_SaveThread();
    far_status status = self->base.class == &publisher_class
                            ? far_publisher_create(address, shards, count, options, &publisher)
                            : far_subscriber_create(address, shards, count, options, &subscriber);
    PyEval_RestoreThread(thread);
    if (status != FAR_OK)
        return raise_status(status) != NULL;
    gate_open(&self->base.own, publisher ? (void *)publisher : subscriber);
    far_dlist_append(&members, &self->base.link);
    return true;
}

static PyObject *create(const handle_class *class, const char *address, PyObject *rows,
                        PyObject *texts, far_weights_options options)
{
    far_agent_options agent = FAR_INIT(agent);
    options.size = sizeof options;
    options.agent = &agent;
    options.interrupted = call_interrupted;
    member_handle *self =
        agent_options_in(texts, &agent) ? (member_handle *)handle_new(class, NULL) : NULL;
    if (!self)
        return NULL;
    Py_ssize_t count = PyList_Size(rows);
    PyObject *kept = PyList_New(0);
    far_shard *shards = PyMem_Calloc((size_t)count + 1, sizeof *shards);
    if (!shards)
        PyErr_NoMemory();
    bool good = shards && kept && (self->holds = PyList_New(0));
    for (Py_ssize_t i = 0; good && i < count; i++) {
        good = shard_in(self, PyList_GetItem(rows, i), kept, &shards[i]);
        if (!good && shards[i].name)
            name_in_error(shards[i].name);
    }
    if (!good || !start(self, address, shards, (size_t)count, &options))
        Py_CLEAR(self);
    PyMem_Free(shards);
    Py_XDECREF(kept);
    return (PyObject *)self;
}

void members_close(void)
{
    handles_close(&members, NULL);
}

static void drop_references(handle *self)
{
    Py_CLEAR(((member_handle *)self)->holds);
}

/* Waits for the work that is queued on the shards, and takes that time from `*timeout`. */
static bool follow_streams(PyObject *self, PyObject *stream, uint64_t *timeout)
{
    stream_choice choice;
    uint64_t until = far_after(far_now(), *timeout);
    if (!stream_in(stream == Py_None ? NULL : stream, &choice) ||
        !streams_wait(&choice, ((member_handle *)self)->use, far_max(*timeout, 1)))
        return false;
    if (*timeout != FAR_FOREVER)
        *timeout = until - far_min(until, far_now());
    return true;
}

static bool optional_seconds_in(PyObject *object, uint64_t *timeout)
{
    *timeout = FAR_FOREVER;
    return seconds_in(object == Py_None ? NULL : object, "timeout", timeout);
}

/* ---- Publishers ---- */

static bool rank_number_in(PyObject *object, const char *what, uint32_t *number)
{
    uint64_t wide = 0;
    bool read = number_in(object, what, &wide);
    *number = (uint32_t)far_min(wide, UINT32_MAX);
    return read;
}

static PyObject *publisher_new(PyTypeObject *Py_UNUSED(type), PyObject *arguments,
                               PyObject *Py_UNUSED(keywords))
{
    const char *address;
    PyObject *rows, *texts, *rank, *size;
    far_weights_options options = {0};
    if (!PyArg_ParseTuple(arguments, "sO!O!zOO", &address, &PyList_Type, &rows, &PyList_Type,
                          &texts, &options.token, &rank, &size) ||
        !rank_number_in(rank, "rank", &options.rank) ||
        !rank_number_in(size, "size", &options.ranks))
        return NULL;
    if (!options.ranks)
        return raise_text(FAR_ERR_INVALID, "size is 0, and at least one rank publishes");
    return create(&publisher_class, address, rows, texts, options);
}

static PyObject *publish(PyObject *self, PyObject *arguments)
{
    PyObject *number, *stream;
    uint64_t version = 0;
    uint64_t timeout = FAR_FOREVER;
    library_call call;
    if (!PyArg_ParseTuple(arguments, "OO", &number, &stream) ||
        !number_in(number, "version", &version) || !follow_streams(self, stream, &timeout) ||
        !CALL_BEGIN(&call, true, (handle *)self))
        return NULL;
    return none_if(call_finish(&call, far_publisher_publish(native_of((handle *)self), version)));
}

static PyObject *publisher_retract(PyObject *self, PyObject *seconds)
{
    uint64_t timeout;
    library_call call;
    if (!optional_seconds_in(seconds, &timeout) || !call_begin_interruptible(&call, (handle *)self))
        return NULL;
    return none_if(call_finish(&call, far_publisher_retract(native_of((handle *)self), timeout)));
}

static PyObject *get_port(PyObject *self, void *Py_UNUSED(unused))
{
    uint32_t port;
    if (!handle_usable((handle *)self))
        return NULL;
    far_status status = far_publisher_port(native_of((handle *)self), &port);
    return status == FAR_OK ? PyLong_FromUnsignedLong(port) : raise_status(status);
}

static far_status destroy_publisher(void *native)
{
    return far_publisher_destroy(native);
}

static PyMethodDef publisher_methods[] = {
    {"publish", publish, METH_VARARGS, NULL},
    {"retract", publisher_retract, METH_O, NULL},
    {"release", handle_close_method, METH_NOARGS, NULL},
    {0},
};

static PyGetSetDef publisher_properties[] = {
    {"port", get_port, NULL, NULL, NULL},
    {0},
};

handle_class publisher_class = {
    .name = "farcopy._native._Publisher",
    .when_closed = "the publisher is closed",
    .bytes = sizeof(member_handle),
    .slots =
        (PyType_Slot[]){
            {Py_tp_new, publisher_new},
            {Py_tp_methods, publisher_methods},
            {Py_tp_getset, publisher_properties},
            {0},
        },
    .free = destroy_publisher,
    .drop_references = drop_references,
};

/* ---- Subscribers ---- */

static PyObject *subscriber_new(PyTypeObject *Py_UNUSED(type), PyObject *arguments,
                                PyObject *Py_UNUSED(keywords))
{
    const char *address;
    PyObject *rows, *texts;
    int relay;
    far_weights_options options = {0};
    if (!PyArg_ParseTuple(arguments, "zO!O!zi", &address, &PyList_Type, &rows, &PyList_Type, &texts,
                          &options.token, &relay))
        return NULL;
    options.relay = (far_relay)relay;
    return create(&subscriber_class, address, rows, texts, options);
}

static bool begin_filling(library_call *call, PyObject *self, PyObject *seconds, PyObject *stream,
                          uint64_t *timeout)
{
    return optional_seconds_in(seconds, timeout) && follow_streams(self, stream, timeout) &&
           call_begin_interruptible(call, (handle *)self);
}

/* Gives the exception of a pull or a load the attribute `changed`. */
static bool finish_filling(library_call *call, PyObject *self, far_status status)
{
    far_subscriber_info info = FAR_INIT(info);
    if (status != FAR_OK && status != FAR_ERR_BUSY) /* success keeps the thread's message */
        (void)far_subscriber_describe(native_of((handle *)self), &info);
    if (call_finish(call, status))
        return true;
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    if (PyObject_SetAttrString(value, "changed", bool_out(info.changed || status == FAR_OK)) < 0)
        PyErr_Clear();
    PyErr_Restore(type, value, traceback);
    return false;
}

static PyObject *pull(PyObject *self, PyObject *arguments)
{
    PyObject *number, *seconds, *stream;
    int exactly;
    uint64_t version = 0;
    uint64_t timeout;
    library_call call;
    if (!PyArg_ParseTuple(arguments, "OpOO", &number, &exactly, &seconds, &stream) ||
        !number_in(number, exactly ? "version" : "newer_than", &version) ||
        !begin_filling(&call, self, seconds, stream, &timeout))
        return NULL;
    far_subscriber *subscriber = native_of((handle *)self);
    far_status status = exactly ? far_subscriber_pull_exactly(subscriber, version, timeout)
                                : far_subscriber_pull(subscriber, version, timeout, &version);
    return finish_filling(&call, self, status) ? PyLong_FromUnsignedLongLong(version) : NULL;
}

static PyObject *load(PyObject *self, PyObject *arguments)
{
    const char *path;
    PyObject *seconds, *stream;
    uint64_t timeout;
    library_call call;
    if (!PyArg_ParseTuple(arguments, "yOO", &path, &seconds, &stream) ||
        !begin_filling(&call, self, seconds, stream, &timeout))
        return NULL;
    far_status status = far_subscriber_load(native_of((handle *)self), path, timeout);
    return none_if(finish_filling(&call, self, status));
}

static PyObject *subscriber_retract(PyObject *self, PyObject *Py_UNUSED(unused))
{
    library_call call;
    if (!CALL_BEGIN(&call, true, (handle *)self))
        return NULL;
    return none_if(call_finish(&call, far_subscriber_retract(native_of((handle *)self))));
}

static PyObject *describe(PyObject *self, PyObject *Py_UNUSED(unused))
{
    library_call call;
    far_subscriber_info info = FAR_INIT(info);
    if (!CALL_BEGIN(&call, true, (handle *)self) ||
        !call_finish(&call, far_subscriber_describe(native_of((handle *)self), &info)))
        return NULL;
    return Py_BuildValue("(NOKKKKd)",
                         info.has_version ? PyLong_FromUnsignedLongLong(info.version)
                                          : Py_NewRef(Py_None),
                         bool_out(info.changed), info.bytes, info.bytes_from_origin,
                         info.bytes_from_relays, info.plans, seconds_out(info.plan_time));
}

static PyObject *tensors(PyObject *self, PyObject *Py_UNUSED(unused))
{
    PyObject *list = PyList_New(0);
    for (size_t i = 0; list; i++) {
        library_call call;
        far_tensor_info info = FAR_INIT(info);
        if (!CALL_BEGIN(&call, true, (handle *)self)) {
            Py_CLEAR(list);
            break;
        }
        far_status status = far_subscriber_tensor(native_of((handle *)self), i, &info);
        call_end(&call);
        if (status == FAR_ERR_NOT_FOUND)
            break;
        append_or_drop(&list, status != FAR_OK
                                  ? raise_status(status)
                                  : Py_BuildValue("(NNN)", text_out(info.name), text_out(info.type),
                                                  shape_out(info.shape, info.dimensions)));
    }
    return list;
}

static far_status destroy_subscriber(void *native)
{
    return far_subscriber_destroy(native);
}

static PyMethodDef subscriber_methods[] = {
    {"pull", pull, METH_VARARGS, NULL},
    {"load", load, METH_VARARGS, NULL},
    {"retract", subscriber_retract, METH_NOARGS, NULL},
    {"describe", describe, METH_NOARGS, NULL},
    {"tensors", tensors, METH_NOARGS, NULL},
    {"release", handle_close_method, METH_NOARGS, NULL},
    {0},
};

handle_class subscriber_class = {
    .name = "farcopy._native._Subscriber",
    .when_closed = "the subscriber is closed",
    .bytes = sizeof(member_handle),
    .slots =
        (PyType_Slot[]){
            {Py_tp_new, subscriber_new},
            {Py_tp_methods, subscriber_methods},
            {0},
        },
    .free = destroy_subscriber,
    .drop_references = drop_references,
};
