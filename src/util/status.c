/* Status names, and each thread's last error. */
#include "util/text.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define TEXT(number) #number
#define VERSION(major, minor, patch) TEXT(major) "." TEXT(minor) "." TEXT(patch)

static _Thread_local char last_error[FAR_MESSAGE_BYTES];

const char *far_version(void)
{
    return VERSION(FAR_VERSION_MAJOR, FAR_VERSION_MINOR, FAR_VERSION_PATCH);
}

const char *far_status_name(far_status status)
{
    static const char *const names[] = {
        [FAR_OK] = "ok",
        [FAR_PENDING] = "pending",
        [FAR_ERR_INVALID] = "invalid",
        [FAR_ERR_RANGE] = "range",
        [FAR_ERR_MISMATCH] = "mismatch",
        [FAR_ERR_NOT_FOUND] = "not found",
        [FAR_ERR_PERMISSION] = "permission",
        [FAR_ERR_STALE] = "stale",
        [FAR_ERR_BUSY] = "busy",
        [FAR_ERR_TIMEOUT] = "timeout",
        [FAR_ERR_CANCELLED] = "cancelled",
        [FAR_ERR_UNKNOWN_OUTCOME] = "unknown outcome",
        [FAR_ERR_PEER_LOST] = "peer lost",
        [FAR_ERR_REVOKED] = "revoked",
        [FAR_ERR_NO_PATH] = "no path",
        [FAR_ERR_UNSUPPORTED] = "unsupported",
        [FAR_ERR_NO_MEMORY] = "no memory",
        [FAR_ERR_LIMIT] = "limit",
        [FAR_ERR_METADATA] = "metadata",
        [FAR_ERR_VERSION] = "version",
        [FAR_ERR_AUTH] = "auth",
        [FAR_ERR_PROTOCOL] = "protocol",
        [FAR_ERR_IO] = "io",
        [FAR_ERR_DEVICE] = "device",
        [FAR_ERR_SYSTEM] = "system",
        [FAR_ERR_CLOSED] = "closed",
        [FAR_ERR_FORKED] = "forked",
    };
    return (size_t)status < FAR_COUNT(names) ? names[status] : "unknown status";
}

const char *far_last_error(void)
{
    return last_error;
}

/* Formats beside the message, since the old one may be an argument of the new. */
static void __attribute__((format(printf, 2, 0)))
set_message(const char *cause, const char *format, va_list arguments)
{
    char text[FAR_MESSAGE_BYTES] = "";
    (void)vsnprintf(text, sizeof text, format, arguments);
    size_t used = strlen(text);
    if (cause)
        (void)snprintf(text + used, sizeof text - used, ": %s", cause);
    far_copy_printable(last_error, sizeof last_error, text);
}

far_status far_fail(far_status status, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    set_message(NULL, format, arguments);
    va_end(arguments);
    return status;
}

far_status far_fail_errno(int error, const char *format, ...)
{
    char buffer[128];
    va_list arguments;
    va_start(arguments, format);
    set_message(strerror_r(error, buffer, sizeof buffer), format, arguments);
    va_end(arguments);

    switch (error) {
    case ENOMEM:
    case ENOBUFS:
        return FAR_ERR_NO_MEMORY;
    case EMFILE:
    case ENFILE:
        return FAR_ERR_LIMIT;
    case EACCES:
    case EPERM:
    case EROFS:
        return FAR_ERR_PERMISSION;
    case ENOENT:
        return FAR_ERR_NOT_FOUND;
    case EIO:
    case ENOSPC:
    case EDQUOT:
    case EFBIG:
        return FAR_ERR_IO;
    default:
        return FAR_ERR_SYSTEM;
    }
}

void far_free(void *memory)
{
    free(memory);
}
