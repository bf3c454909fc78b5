#include "unfinished.h"

#include "agent.h"
#include "window.h"

#include <unistd.h>

/* Past either limit, a program that drops transfers faster than they end is made to wait. The bytes
 * are those of unregistered arrays, which nothing but a transfer may be keeping alive. */
#define MAX_DROPPED 16384
#define MAX_KEPT_BYTES FAR_GIB

static far_dlist adopted = {&adopted, &adopted}; /* holds a reference to each transfer */
static size_t adopted_count;
static uint64_t kept_bytes;
static pid_t reaper_pid; /* the process with the reaper thread (a forked child has none), or 0 */

void unfinished_add(handle *work)
{
    if (far_dlist_empty(&work->link))
        far_dlist_append(&((agent_handle *)work->agent)->unfinished, &work->link);
}

static void reap(void)
{
    far_dlist ended;
    far_dlist_init(&ended);
    FAR_DLIST_EACH (link, &adopted) {
        transfer_handle *transfer = FAR_CONTAINER(link, transfer_handle, adoption);
        if (transfer_is_running(transfer))
            continue;
        far_dlist_remove(link);
        far_dlist_append(&ended, link);
        adopted_count--;
        kept_bytes -= transfer->held_bytes;
    }
    /* They are freed after the loop, since that runs Python code, which may drop more transfers. */
    for (far_dlist *link; (link = far_dlist_pop(&ended));)
        Py_DECREF((PyObject *)FAR_CONTAINER(link, transfer_handle, adoption));
}

PyObject *unfinished_reap(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    reap();
    if (!adopted_count)
        reaper_pid = 0;
    return PyLong_FromSize_t(adopted_count);
}

/* Waits for the transfer without marking its outcome as seen. */
static bool await_transfer(handle *transfer)
{
    far_status status;
    far_status cause;
    transfer_await_post((transfer_handle *)transfer);
    if (handle_wait(transfer, transfer_wait, &cause, FAR_FOREVER, false, &status))
        return true;
    if (handle_is_live(transfer) || !PyErr_ExceptionMatches(PyExc_Exception))
        return false;
    PyErr_Clear(); /* another thread has released it */
    return true;
}

static bool start_reaper(void)
{
    if (reaper_pid == getpid())
        return true;
    reaper_pid = getpid();
    PyObject *started = call_helper("farcopy._dropped", "start_thread", "()");
    if (!started)
        reaper_pid = 0;
    Py_XDECREF(started);
    return started != NULL;
}

void unfinished_adopt(transfer_handle *dropped)
{
    bool has_room = adopted_count < MAX_DROPPED && !values_exiting() &&
                    (!dropped->held_bytes || kept_bytes < MAX_KEPT_BYTES);
    transfer_handle *successor = has_room ? transfer_hand_over(dropped) : NULL;
    if (!successor) {
        PyErr_Clear();
        (void)await_transfer(&dropped->base);
        return;
    }
    Py_INCREF((PyObject *)successor);
    far_dlist_append(&adopted, &successor->adoption);
    adopted_count++;
    kept_bytes += successor->held_bytes;
    if (!start_reaper() && PyErr_ExceptionMatches(PyExc_Exception)) {
        PyErr_Clear();
        if (await_transfer(&successor->base))
            reap();
    }
    Py_DECREF((PyObject *)successor);
}

/* A transfer that its queue alone keeps was dropped too. */
static bool was_dropped(handle *work)
{
    const transfer_handle *transfer = (transfer_handle *)work;
    return is_handle((PyObject *)work, &transfer_class) &&
           (!far_dlist_empty(&transfer->adoption) ||
            (transfer->queue && transfer->queue->posted && Py_REFCNT((PyObject *)work) == 1));
}

bool unfinished_await(handle *agent, bool dropped_alone)
{
    if (!handle_is_live(agent))
        return true;
    PyObject *list = PyList_New(0); /* a copy, since the agent's list changes during a wait */
    FAR_DLIST_EACH (link, &((agent_handle *)agent)->unfinished) {
        handle *work = FAR_CONTAINER(link, handle, link);
        if (list && (!dropped_alone || was_dropped(work)))
            append_or_drop(&list, Py_NewRef((PyObject *)work));
    }
    bool ended = list != NULL;
    for (Py_ssize_t i = 0; ended && i < PyList_Size(list); i++) {
        PyObject *work = PyList_GetItem(list, i);
        if (is_handle(work, &window_class))
            window_flush_unseen((handle *)work);
        else
            ended = await_transfer((handle *)work);
    }
    Py_XDECREF(list);
    if (ended)
        reap();
    return ended;
}

void unfinished_report(handle *agent)
{
    FAR_DLIST_EACH (link, &((agent_handle *)agent)->unfinished) {
        handle *work = FAR_CONTAINER(link, handle, link);
        if (is_handle((PyObject *)work, &transfer_class))
            transfer_report(work);
    }
}
