/* The library logs on any thread and under its locks, where the GIL must not be awaited. So each
 * line goes to a socket, as a byte for its level and then its text, and _log.py reads it there. */
#include "agent.h"

#include <sys/socket.h>

static _Atomic int sink = -1; /* never closed while the process can log to it */

static void forward(far_log_level level, const char *line)
{
    char first = (char)level;
    struct iovec parts[] = {{&first, 1}, {(void *)line, strlen(line)}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = FAR_COUNT(parts)};
    /* Where the reader is far behind, the line is lost. */
    (void)sendmsg(sink, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
}

PyObject *log_redirect(PyObject *Py_UNUSED(module), PyObject *descriptor)
{
    int number;
    if (!PyArg_Parse(descriptor, "i", &number))
        return NULL;
    if (number >= 0)
        sink = number;
    far_log_redirect(number >= 0 ? forward : NULL);
    Py_RETURN_NONE;
}
