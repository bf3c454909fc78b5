/* The agent's methods for posted notifications. */
#include "agent.h"
#include "arguments.h"
#include "transfer.h"

PyObject *agent_post_notification(PyObject *self, PARAMETERS)
{
    static signature wanted = {"post_notification", 2, 2, .names = {"peer", "message", "stream"}};
    handle *agent = (handle *)self;
    PyObject *given[3] = {0};
    handle *peer = NULL;
    Py_buffer message = {0};
    library_call call;
    bool posted = parse(&wanted, ARGUMENTS, given) &&
                  handle_in(given[0], "peer", &peer_class, agent, true, &peer) &&
                  bytes_in(given[1], "the notification", &message) &&
                  streams_follow_all(agent, given[2]) && CALL_BEGIN(&call, true, agent, peer) &&
                  call_finish(&call, far_notify_post(native_of(agent), native_of(peer), message.buf,
                                                     (size_t)message.len));
    PyBuffer_Release(&message);
    return posted ? Py_NewRef(Py_None) : NULL;
}

static far_status flush(void *peer, uint64_t timeout, void *agent)
{
    return far_notify_flush(agent, peer, timeout);
}

/* What is posted to the agent itself is in its queue at once. */
PyObject *agent_flush_notifications(PyObject *self, PARAMETERS)
{
    static signature wanted = {"flush_notifications", 1, 2, .names = {"peer", "timeout"}};
    handle *agent = (handle *)self;
    PyObject *given[2] = {0};
    handle *peer = NULL;
    uint64_t timeout = FAR_FOREVER;
    far_status status = FAR_OK;
    if (!parse(&wanted, ARGUMENTS, given) ||
        !handle_in(given[0], "peer", &peer_class, agent, true, &peer) ||
        !seconds_in(given[1], "timeout", &timeout) || !handle_usable(agent) ||
        (peer && !handle_wait(peer, flush, native_of(agent), timeout, false, &status)))
        return NULL;
    return status > FAR_PENDING ? raise_status(status) : Py_NewRef(bool_out(status == FAR_OK));
}
