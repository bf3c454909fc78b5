#include "values.h"

#include <pthread.h>

static PyObject *statuses[FAR_ERR_FORKED + 1];
static PyObject *kinds[FAR_KIND_OBJECT + 1];
static PyObject *states[FAR_STATE_ENDED + 1];
static PyObject *records[RECORDS];
static PyObject *make_error;
static newfunc new_tuple;
static bool exiting;
static pthread_t exiting_thread;

static PyObject *import_name(const char *module_name, const char *name)
{
    PyObject *module = PyImport_ImportModule(module_name);
    if (!module)
        return NULL;
    PyObject *value = PyObject_GetAttrString(module, name);
    Py_DECREF(module);
    return value;
}

PyObject *call_helper(const char *module, const char *function, const char *format, ...)
{
    va_list values;
    va_start(values, format);
    PyObject *arguments = Py_VaBuildValue(format, values);
    va_end(values);
    PyObject *helper = arguments ? import_name(module, function) : NULL;
    PyObject *result = helper ? PyObject_CallObject(helper, arguments) : NULL;
    Py_XDECREF(helper);
    Py_XDECREF(arguments);
    return result;
}

static bool load_members(const char *enumeration, PyObject **members, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        members[i] = call_helper("farcopy._enums", enumeration, "(i)", (int)i);
        if (!members[i])
            return false;
    }
    return true;
}

bool values_init(void)
{
    static const char *const names[RECORDS] = {
        [AGENT_INFO] = "AgentInfo",   [CACHE_INFO] = "CacheInfo",
        [COMPLETION] = "Completion",  [FILE_INFO] = "FileInfo",
        [GROUP_INFO] = "GroupInfo",   [MEMBER] = "Member",
        [OBJECT_INFO] = "ObjectInfo", [WINDOW_INFO] = "WindowInfo",
        [LIST_INFO] = "ListInfo",     [NOTIFICATION] = "Notification",
        [OPTION_INFO] = "OptionInfo", [PATH_INFO] = "PathInfo",
        [PEER_INFO] = "PeerInfo",     [RAIL_INFO] = "RailInfo",
        [REGION_INFO] = "RegionInfo", [TRANSFER_INFO] = "TransferInfo",
    };
    for (size_t i = 0; i < RECORDS; i++) {
        records[i] = import_name("farcopy._records", names[i]);
        if (!records[i])
            return false;
    }
    new_tuple = (newfunc)PyType_GetSlot(&PyTuple_Type, Py_tp_new);
    /* Kept, since errors are still raised when the interpreter can no longer import. */
    make_error = import_name("farcopy._errors", "make_error");
    return make_error && load_members("Status", statuses, FAR_COUNT(statuses)) &&
           load_members("Kind", kinds, FAR_COUNT(kinds)) &&
           load_members("State", states, FAR_COUNT(states));
}

PyObject *text_out(const char *text)
{
    return PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "surrogateescape");
}

PyObject *blob_out(void *blob, size_t length)
{
    PyObject *bytes = PyBytes_FromStringAndSize(blob, (Py_ssize_t)length);
    far_free(blob);
    return bytes;
}

PyObject *status_out(far_status status)
{
    return statuses[(size_t)status < FAR_COUNT(statuses) ? status : FAR_ERR_SYSTEM];
}

PyObject *kind_out(far_kind kind)
{
    return kinds[(size_t)kind < FAR_COUNT(kinds) ? kind : FAR_KIND_MEMORY];
}

PyObject *state_out(far_state state)
{
    return states[(size_t)state < FAR_COUNT(states) ? state : FAR_STATE_ENDED];
}

PyObject *bool_out(bool value)
{
    return value ? Py_True : Py_False;
}

PyObject *record_out(enum record record, const char *format, ...)
{
    va_list values;
    va_start(values, format);
    PyObject *fields = Py_VaBuildValue(format, values);
    va_end(values);
    /* tuple.__new__(record, fields) skips the named tuple's constructor, which is Python code. */
    PyObject *arguments = fields ? PyTuple_Pack(1, fields) : NULL;
    PyObject *made = arguments ? new_tuple((PyTypeObject *)records[record], arguments, NULL) : NULL;
    Py_XDECREF(arguments);
    Py_XDECREF(fields);
    return made;
}

bool is_record(PyObject *object, enum record record)
{
    return (PyObject *)Py_TYPE(object) == records[record];
}

void append_or_drop(PyObject **list, PyObject *item)
{
    if (!item || PyList_Append(*list, item) < 0)
        Py_CLEAR(*list);
    Py_XDECREF(item);
}

void values_note_exit(void)
{
    exiting = true;
    exiting_thread = pthread_self();
}

bool values_exiting(void)
{
    return exiting;
}

/* Takes the reference to `text`, which is null after an error. */
static PyObject *raise_error(far_status status, far_status cause, PyObject *text)
{
    if (!text)
        return NULL;
    if (exiting && !pthread_equal(exiting_thread, pthread_self())) {
        Py_DECREF(text);
        PyErr_SetNone(PyExc_SystemExit);
        return NULL;
    }
    PyObject *error =
        PyObject_CallFunctionObjArgs(make_error, status_out(status), status_out(cause), text, NULL);
    Py_DECREF(text);
    if (error) {
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
        Py_DECREF(error);
    }
    return NULL;
}

PyObject *raise_outcome(far_status status, far_status cause)
{
    const char *text = far_last_error();
    return raise_error(status, cause,
                       PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "backslashreplace"));
}

PyObject *raise_status(far_status status)
{
    return raise_outcome(status, status);
}

PyObject *raise_text(far_status status, const char *format, ...)
{
    va_list values;
    va_start(values, format);
    PyObject *text = PyUnicode_FromFormatV(format, values);
    va_end(values);
    return raise_error(status, status, text);
}
