/* The log's thread is not Python's, and may outlive the interpreter, so it never takes the GIL.
 * Each line goes to a socket, as a byte for its level and then its text, and _log.py reads it
 * there. */
#include "agent.h"

#include <sys/socket.h>

static _Atomic int sink = -1; /* never closed while the process can log to it */

static void forward(far_log_level level, const char *line)
{
    char first = (char)level;
    struct iovec parts[] = {{&first, 1}, {(void *)line, strlen(line)}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = FAR_COUNT(parts)};
    /* Waiting for the receipt leaves the backlog with the library, which bounds and flushes it. */
    int socket = sink;
    char receipt;
    if (sendmsg(socket, &message, MSG_NOSIGNAL) > 0)
        (void)recv(socket, &receipt, 1, 0);
}

PyObject *log_redirect(PyObject *Py_UNUSED(module), PyObject *descriptor)
{
    int number;
    if (!PyArg_Parse(descriptor, "i", &number))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    far_log_flush(); /* the earlier lines are for the earlier socket */
    if (number >= 0)
        sink = number;
    far_log_redirect(number >= 0 ? forward : NULL);
    PyEval_RestoreThread(thread);
    Py_RETURN_NONE;
}
