#include "settings.h"

#include "arguments.h"

/* The library reads zero as "unset", so a time of zero becomes the smallest positive one. */
static bool limit_in(PyObject *object, const char *what, uint64_t never, uint64_t *limit)
{
    if (!seconds_in(object, what, limit))
        return false;
    if (object)
        *limit = *limit == FAR_FOREVER ? never : far_max(*limit, 1);
    return true;
}

static bool queue_in(settings *self, handle *agent, PyObject *object)
{
    if (!handle_in(object, "queue", &queue_class, agent, true, &self->queue))
        return false;
    if (self->queue && !handle_usable(self->queue))
        return false;
    if (self->queue && !((queue_handle *)self->queue)->posted)
        return REFUSE(FAR_ERR_INVALID,
                      "that is the queue of notifications: transfers need one from create_queue()");
    self->options.queue = native_of(self->queue);
    return true;
}

bool settings_in(settings *self, handle *agent, PyObject *const *given)
{
    far_transfer_options *options = &self->options;
    *options = (far_transfer_options)FAR_INIT(*options);
    self->queue = NULL;
    self->tag = given[SETTING_TAG];
    self->stream = given[SETTING_STREAM];
    self->order.kind = CURRENT_STREAMS;
    self->notification.obj = NULL;
    self->paths = NULL;

    bool any = false;
    for (size_t i = 0; i < SETTINGS; i++)
        any |= given[i] != NULL;
    if (!any)
        return true;

    if (!bytes_in(given[SETTING_NOTIFICATION], "the notification", &self->notification))
        return false;
    if (self->notification.obj) {
        options->notification = self->notification.buf ? self->notification.buf : "";
        options->notification_length = (size_t)self->notification.len;
    }
    return limit_in(given[SETTING_TIMEOUT], "timeout", FAR_OFF, &options->timeout) &&
           limit_in(given[SETTING_DEADLINE], "deadline", 0, &options->deadline) &&
           queue_in(self, agent, given[SETTING_QUEUE]) && stream_in(self->stream, &self->order) &&
           text_in(given[SETTING_PATHS], "paths", &self->paths, &options->paths) &&
           flag_in(given[SETTING_FALLBACK], false, FAR_TRANSFER_NO_FALLBACK, &options->flags) &&
           flag_in(given[SETTING_DURABLE], true, FAR_TRANSFER_DURABLE, &options->flags) &&
           flag_in(given[SETTING_POST_NOTIFICATION], true, FAR_TRANSFER_POST_NOTIFICATION,
                   &options->flags) &&
           kind_in(given[SETTING_REMOTE_KIND], "remote_kind", &options->remote_kind);
}

void settings_close(settings *self)
{
    if (self->notification.obj)
        PyBuffer_Release(&self->notification);
    Py_XDECREF(self->paths);
}
