/* From C to Python: texts, enumerations, records and exceptions. */
#ifndef FAR_PYTHON_VALUES_H
#define FAR_PYTHON_VALUES_H

#include "module.h"

bool values_init(void);

/* Bytes that are not UTF-8 become lone surrogates, which text_in turns back. */
PyObject *text_out(const char *text);

/* Takes a blob that the library handed out, and frees it. */
PyObject *blob_out(void *blob, size_t length);

static inline double seconds_out(uint64_t nanoseconds)
{
    return (double)nanoseconds / 1e9;
}

static inline PyObject *none_if(bool succeeded)
{
    return succeeded ? Py_NewRef(Py_None) : NULL;
}

/* These functions cannot fail, and return a borrowed reference. */
PyObject *status_out(far_status status);
PyObject *kind_out(far_kind kind);
PyObject *state_out(far_state state);
PyObject *bool_out(bool value);

/* The named tuples of _records.py. */
enum record {
    AGENT_INFO,
    CACHE_INFO,
    COMPLETION,
    FILE_INFO,
    GROUP_INFO,
    LIST_INFO,
    MEMBER,
    NOTIFICATION,
    OBJECT_INFO,
    OPTION_INFO,
    PATH_INFO,
    PEER_INFO,
    RAIL_INFO,
    REGION_INFO,
    TRANSFER_INFO,
    WINDOW_INFO,
    RECORDS
};

/* `format` is Py_BuildValue's, and makes the tuple of fields. */
PyObject *record_out(enum record record, const char *format, ...);
bool is_record(PyObject *object, enum record record);

/* Appends an item that may be null after an error, and takes its reference. On failure it drops
 * the list and sets `*list` to null. */
void append_or_drop(PyObject **list, PyObject *item);

/* Each raises a farcopy.Error and returns null. The first two take far_last_error as the text. */
PyObject *raise_status(far_status status);
PyObject *raise_outcome(far_status status, far_status cause);
PyObject *raise_text(far_status status, const char *format, ...);

/* raise_text and PyErr_Format, for functions that return false. */
#define REFUSE(status, ...) (raise_text((status), __VA_ARGS__), false)
#define REFUSE_TYPE(...) (PyErr_Format(PyExc_TypeError, __VA_ARGS__), false)

/* From now on other threads get SystemExit in place of any farcopy.Error. So a daemon thread whose
 * agent or peer is closed under it ends without a traceback. */
void values_note_exit(void);
bool values_exiting(void);

#endif
