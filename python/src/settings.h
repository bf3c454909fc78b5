/* The keywords that every maker of transfers takes. */
#ifndef FAR_PYTHON_SETTINGS_H
#define FAR_PYTHON_SETTINGS_H

#include "queue.h"
#include "streams.h"

#define SETTING_NAMES                                                                              \
    "notification", "timeout", "deadline", "queue", "tag", "stream", "paths", "fallback",          \
        "durable", "remote_kind", "post_notification"

enum {
    SETTING_NOTIFICATION,
    SETTING_TIMEOUT,
    SETTING_DEADLINE,
    SETTING_QUEUE,
    SETTING_TAG,
    SETTING_STREAM,
    SETTING_PATHS,
    SETTING_FALLBACK,
    SETTING_DURABLE,
    SETTING_REMOTE_KIND,
    SETTING_POST_NOTIFICATION,
    SETTINGS
};

typedef struct settings {
    far_transfer_options options; /* but for `tag`, which is the transfer's number */
    handle *queue;                /* these three are borrowed from the caller's arguments */
    PyObject *tag;
    PyObject *stream;
    stream_choice order;
    Py_buffer notification;
    PyObject *paths;
} settings;

/* `given` holds the arguments in the order above. Close the settings even after a failure. */
bool settings_in(settings *self, handle *agent, PyObject *const *given);
void settings_close(settings *self);

#endif
