/* Transfer. */
#ifndef FAR_PYTHON_TRANSFER_H
#define FAR_PYTHON_TRANSFER_H

#include "settings.h"

typedef struct transfer_handle {
    handle base;
    /* Null, or an int that never repeats. It is the library's tag: an event may outlast its
     * transfer, so it must not point at it. */
    PyObject *number;
    queue_handle *queue;
    PyObject *tag;
    PyObject *stream;
    PyObject *holds; /* null, or a list of holds on its local arrays */
    uint64_t held_bytes;
    stream_choice order;
    gpu_use use;         /* zero if it follows no current stream */
    far_chain adoption;  /* among those that have taken over from a dropped one */
    uint32_t posts;      /* counts them, and wraps around */
    bool unseen;         /* it was posted, and the program has not learnt how that ended */
    bool running;        /* false only if it is known not to run */
    _Atomic int posting; /* threads inside far_transfer_post, which rewrites the texts */
} transfer_handle;

extern handle_class transfer_class;

bool transfers_init(void);
transfer_handle *transfer_new(handle *agent);

/* Before settings go to the library, numbers the transfer if they name a queue, and
 * otherwise names the agent's `ends`. */
bool transfer_prepare(transfer_handle *self, settings *wanted);

/* Once the library has taken them, keeps what they refer to. */
void transfer_keep(transfer_handle *self, const settings *taken);

/* Gives a reference, or null with no exception if that transfer was released. */
transfer_handle *transfer_by_number(uint64_t number);

/* Its event was taken from `queue`, which need keep it alive no longer. The caller holds it. */
void transfer_delivered(transfer_handle *self, queue_handle *queue);

/* A wait_function whose context is a far_status, which gets the cause of a failure. */
far_status transfer_wait(void *native, uint64_t timeout, void *cause);

/* Runs no Python code, and neither does the next. */
bool transfer_is_running(transfer_handle *self);

/* Logs its failure if the program has not seen that. */
void transfer_report(handle *base);

/* Gives a new object with the run and the memory of `self`, which is closed. */
transfer_handle *transfer_hand_on(transfer_handle *self);

/* Posts after the streams, of which there may be none. It needs no GIL. */
far_status transfer_post(far_transfer *native, const streams *after);

/* make.c */
PyObject *agent_make_transfer(PyObject *self, PARAMETERS);
PyObject *agent_create_transfer(PyObject *self, PARAMETERS);
PyObject *agent_read(PyObject *self, PARAMETERS);
PyObject *agent_write(PyObject *self, PARAMETERS);
PyObject *agent_notify(PyObject *self, PARAMETERS);
PyObject *agent_post_notification(PyObject *self, PARAMETERS);
PyObject *agent_flush_notifications(PyObject *self, PARAMETERS);

#endif
