/* Objects as regions. A farcopy.Bucket keeps the library's bucket in a capsule.
 *
 * The thread that fetches credentials is not Python's, and may outlive the interpreter, so it never
 * takes the GIL. It asks a thread of _objects.py, through a socket. */
#include "agent.h"
#include "arguments.h"

#include <farcopy/object.h>

#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#define CAPSULE "farcopy.bucket"

/* The answer is a zero byte and a far_credentials, or else the text of a failure. */
static far_status ask_python(void *context, far_credentials *credentials, char *cause, size_t size)
{
    int socket = (int)(uintptr_t)context;
    struct iovec parts[] = {{cause, 1}, {credentials, sizeof *credentials}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = FAR_COUNT(parts)};
    if (send(socket, "?", 1, MSG_NOSIGNAL) != 1 || recvmsg(socket, &message, 0) <= 0)
        return FAR_ERR_CLOSED;
    if (!*cause)
        return FAR_OK;
    (void)snprintf(cause + 1, size - 1, "%.*s", (int)sizeof credentials->access_key,
                   credentials->access_key);
    return FAR_ERR_AUTH;
}

/* Shutting it down ends Python's thread even while a forked child has a copy. */
static void hang_up(void *context)
{
    (void)shutdown((int)(uintptr_t)context, SHUT_RDWR);
    (void)close((int)(uintptr_t)context);
}

static void release_capsule(PyObject *capsule)
{
    (void)far_bucket_release(PyCapsule_GetPointer(capsule, CAPSULE)); /* fails in a forked child */
}

static PyObject *create(const char *name, far_bucket_options *options, int socket)
{
    int own = socket < 0 ? -1 : fcntl(socket, F_DUPFD_CLOEXEC, 0);
    if (socket >= 0) {
        if (own < 0)
            return PyErr_SetFromErrno(PyExc_OSError);
        options->fetch = ask_python;
        options->context = far_pointer((uint64_t)own);
        options->release = hang_up;
    }
    far_bucket *bucket = NULL;
    PyThreadState *thread = PyEval_SaveThread();
    far_status status = far_bucket_create(name, options, &bucket);
    PyEval_RestoreThread(thread);
    if (status != FAR_OK) {
        if (own >= 0)
            hang_up(options->context);
        return raise_status(status);
    }
    PyObject *capsule = PyCapsule_New(bucket, CAPSULE, release_capsule);
    if (!capsule)
        (void)far_bucket_release(bucket);
    return capsule;
}

PyObject *bucket_create(PyObject *Py_UNUSED(module), PARAMETERS)
{
    enum { TEXTS = 7, VIRTUAL = TEXTS, SOCKET, ALL };
    static signature wanted = {"Bucket", 1, ALL,
                               .names = {"name", "endpoint", "region", "ca_bundle", "access_key",
                                         "secret_key", "session_token", "virtual_addressing",
                                         "socket"}};
    far_bucket_options options = FAR_INIT(options);
    const char *name = NULL;
    const char **texts[TEXTS] = {&name,
                                 &options.endpoint,
                                 &options.region,
                                 &options.ca_bundle,
                                 &options.access_key,
                                 &options.secret_key,
                                 &options.session_token};
    PyObject *given[ALL] = {0};
    PyObject *bytes[TEXTS] = {0};
    uint32_t virtual = 0;
    int socket = -1;
    bool sound = parse(&wanted, ARGUMENTS, given) && flag_in(given[VIRTUAL], true, 1, &virtual) &&
                 int_in(given[SOCKET], "socket", &socket);
    for (size_t i = 0; sound && i < TEXTS; i++)
        sound = text_in(given[i], wanted.names[i], &bytes[i], texts[i]);
    if (given[VIRTUAL])
        options.virtual_addressing = virtual ? FAR_ON : FAR_OFF;
    PyObject *capsule = sound ? create(name, &options, socket) : NULL;
    for (size_t i = 0; i < TEXTS; i++)
        Py_XDECREF(bytes[i]);
    return capsule;
}

/* Returns a reference that keeps `*bucket` alive. */
static PyObject *bucket_in(PyObject *object, far_bucket **bucket)
{
    PyObject *capsule = PyObject_GetAttrString(object, "_capsule");
    if (capsule && (*bucket = PyCapsule_GetPointer(capsule, CAPSULE)))
        return capsule;
    Py_XDECREF(capsule);
    PyErr_Clear();
    return PyErr_Format(PyExc_TypeError, "bucket must be a farcopy.Bucket, not %R",
                        Py_TYPE(object));
}

static PyObject *register_object(handle *agent, far_bucket *bucket, const char *key,
                                 const far_object_options *options)
{
    owned_handle *region = owned_new(&region_class, agent);
    library_call call;
    if (region && CALL_BEGIN(&call, false, agent)) {
        far_region *native = NULL;
        far_status status = far_object_register(native_of(agent), bucket, key, options, &native);
        if (region_finish(region, &call, status, native))
            return (PyObject *)region;
    }
    Py_XDECREF((PyObject *)region);
    return NULL;
}

PyObject *agent_register_object(PyObject *self, PARAMETERS)
{
    enum { BUCKET, KEY, OFFSET, LENGTH, ID, READ_ONLY, ALL };
    static signature wanted = {"register_object", 2, 2,
                               .names = {"bucket", "key", "offset", "length", "id", "read_only"}};
    PyObject *given[ALL] = {0};
    far_object_options options = FAR_INIT(options);
    if (!parse(&wanted, ARGUMENTS, given) || !number_in(given[OFFSET], "offset", &options.offset) ||
        !number_in(given[LENGTH], "length", &options.length) ||
        !number_in(given[ID], "id", &options.id) ||
        !flag_in(given[READ_ONLY], true, FAR_OBJECT_READ_ONLY, &options.flags))
        return NULL;
    if (given[LENGTH] && options.length == 0) /* which the library would read as no bound */
        return raise_text(FAR_ERR_INVALID, "length is 0: pass None for no bound");
    options.flags |= given[ID] ? FAR_OBJECT_USE_ID : 0;

    far_bucket *bucket = NULL;
    const char *key = NULL;
    PyObject *bytes = NULL;
    PyObject *capsule = bucket_in(given[BUCKET], &bucket);
    PyObject *region = capsule && text_in(given[KEY], "key", &bytes, &key)
                           ? register_object((handle *)self, bucket, key, &options)
                           : NULL;
    Py_XDECREF(bytes);
    Py_XDECREF(capsule);
    return region;
}

/* Returns a list of the bytes that `texts` point into. */
static PyObject *encode_keys(PyObject *keys, const char **texts)
{
    PyObject *encoded = PyList_New(0);
    for (Py_ssize_t i = 0; encoded && i < PyTuple_Size(keys); i++) {
        PyObject *bytes = NULL;
        (void)text_in(PyTuple_GetItem(keys, i), "a key", &bytes, &texts[i]);
        append_or_drop(&encoded, bytes);
    }
    return encoded;
}

static PyObject *query(handle *agent, far_bucket *bucket, const char **keys, size_t count,
                       uint64_t timeout, far_object_info *infos)
{
    library_call call;
    far_object_query_options options = {sizeof options, timeout, .interrupted = call_interrupted};
    infos->size = sizeof *infos;
    if (!call_begin_interruptible(&call, agent) ||
        !call_finish(&call,
                     far_object_query(native_of(agent), bucket, keys, count, &options, infos)))
        return NULL;
    PyObject *list = PyList_New(0);
    for (size_t i = 0; list && i < count; i++)
        append_or_drop(&list, infos[i].exists ? record_out(OBJECT_INFO, "(Kd)", infos[i].length,
                                                           (double)infos[i].modified / 1e9)
                                              : Py_NewRef(Py_None));
    return list;
}

static PyObject *query_tuple(handle *agent, far_bucket *bucket, PyObject *keys, uint64_t timeout)
{
    size_t count = (size_t)PyTuple_Size(keys);
    const char **texts = PyMem_Calloc(count + 1, sizeof *texts);
    far_object_info *infos = PyMem_Calloc(count + 1, sizeof *infos);
    PyObject *encoded = texts && infos ? encode_keys(keys, texts) : PyErr_NoMemory();
    PyObject *list = infos && encoded ? query(agent, bucket, texts, count, timeout, infos) : NULL;
    Py_XDECREF(encoded);
    PyMem_Free(infos);
    PyMem_Free((void *)texts);
    return list;
}

PyObject *agent_query_objects(PyObject *self, PARAMETERS)
{
    enum { BUCKET, KEYS, TIMEOUT, ALL };
    static signature wanted = {"query_objects", 2, 2, .names = {"bucket", "keys", "timeout"}};
    PyObject *given[ALL] = {0};
    uint64_t timeout = 0;
    if (!parse(&wanted, ARGUMENTS, given) || !seconds_in(given[TIMEOUT], "timeout", &timeout))
        return NULL;
    if (PyUnicode_Check(given[KEYS]))
        return PyErr_Format(PyExc_TypeError, "query_objects() takes a sequence of keys, not one");
    timeout = given[TIMEOUT] ? far_max(timeout, 1) : 0;
    far_bucket *bucket = NULL;
    PyObject *capsule = bucket_in(given[BUCKET], &bucket);
    PyObject *keys = capsule ? PySequence_Tuple(given[KEYS]) : NULL;
    PyObject *list = keys ? query_tuple((handle *)self, bucket, keys, timeout) : NULL;
    Py_XDECREF(keys);
    Py_XDECREF(capsule);
    return list;
}
