/* The class farcopy.Transfer. */
#ifndef FAR_PYTHON_TRANSFER_H
#define FAR_PYTHON_TRANSFER_H

#include "settings.h"

typedef struct transfer_handle {
    handle base;
    /* Null, or a unique int that serves as the library's tag. An event may outlive its transfer, so
     * the tag must not be a pointer to the transfer. */
    PyObject *number;
    queue_handle *queue;
    PyObject *tag;
    PyObject *stream;
    PyObject *holds; /* null, or a list of holds on its local arrays */
    uint64_t held_bytes;
    PyObject *block_ends; /* null, or a pairing's `ends` */
    stream_choice order;
    gpu_use use;         /* zero if it follows no current stream */
    far_dlist adoption;  /* node in the list of successors of dropped transfers */
    uint32_t posts;      /* the number of posts, which wraps around */
    bool unseen;         /* it was posted, and the program has not learnt how that ended */
    bool running;        /* false only if it is known not to run */
    _Atomic int posting; /* threads inside far_transfer_post, which rewrites the texts */
} transfer_handle;

extern handle_class transfer_class;

bool transfers_init(void);
transfer_handle *transfer_new(handle *agent);

/* Call this before the settings go to the library. It numbers the transfer if the settings name a
 * queue, and otherwise selects the agent's completion queue. */
bool transfer_prepare(transfer_handle *self, settings *wanted);

/* Keeps the objects that the settings refer to, once the library has accepted the settings. */
void transfer_keep(transfer_handle *self, const settings *taken);

/* Returns a new reference, or null with no exception if that transfer was released. */
transfer_handle *transfer_by_number(uint64_t number);

/* Records that the transfer's event was taken from `queue`, which then need not keep the transfer
 * alive. The caller must hold a reference to the transfer. */
void transfer_delivered(transfer_handle *self, queue_handle *queue);

/* A wait_function whose context is a far_status, which gets the cause of a failure. */
far_status transfer_wait(void *native, uint64_t timeout, void *cause);

/* Gives the pending exception the `results` and `bytes_done` of a transfer that has failed. */
void transfer_add_progress_to_error(far_transfer *native, PyObject *block_ends);

/* Neither this function nor transfer_report runs Python code. */
bool transfer_is_running(transfer_handle *self);

/* Waits while another thread is posting the transfer. */
void transfer_await_post(transfer_handle *self);

/* Logs the transfer's failure if the program has not seen it. */
void transfer_report(handle *base);

/* Closes `self`, and returns a new object that takes over its native transfer and its memory. */
transfer_handle *transfer_hand_over(transfer_handle *self);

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
