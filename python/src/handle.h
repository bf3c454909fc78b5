/* What every handle shares: its lifetime, and the rule that no handle is freed during a call.
 *
 * The library forbids using a handle during or after the call that frees it. So a thread that
 * releases the GIL first enters the handle's gate, and the thread that closes the handle closes the
 * gate and waits until it is empty. Except in an interruptible call, no Python code runs inside a
 * gate, so a signal handler or a finalizer never waits for its own thread. A thread leaves the gate
 * before it takes the GIL again, so a daemon thread that the exiting interpreter stops at that
 * point blocks nobody. */
#ifndef FAR_PYTHON_HANDLE_H
#define FAR_PYTHON_HANDLE_H

#include "values.h"

#include <farcopy/backend/dlist.h>

enum { OPEN, CLOSING, CLOSED };

typedef struct gate {
    void *native;        /* the library's handle */
    _Atomic int state;   /* leaves OPEN only under the GIL */
    _Atomic int users;   /* grows only under the GIL */
    uint32_t fork_epoch; /* tells a forked child that the handle is its parent's */
} gate;

typedef struct handle handle;

typedef struct handle_class {
    const char *name;        /* such as "farcopy.Agent" */
    const char *when_closed; /* the text of ClosedError */
    size_t bytes;
    PyType_Slot *slots;
    bool owned; /* the agent owns the handle, so dropping the object does not close it */

    /* These two functions may be called without the GIL. */
    far_status (*free)(void *native);
    void (*interrupt)(void *native); /* may be null; ends the calls inside the gate early */

    /* Each of these functions may be null. */
    bool (*finish)(handle *self);  /* waits for its work at the normal end of a `with` block */
    void (*dropped)(handle *self); /* the last reference is going; it may leave an exception */
    void (*closing)(handle *self); /* it is about to be freed; runs no Python code */
    bool (*frees_at_once)(handle *self); /* if not, freeing may block */
    void (*drop_references)(
        handle *self); /* drops references once it is closed; may be called again */
    void (*deallocating)(handle *self); /* the object is about to go */
    traverseproc traverse;

    PyTypeObject *type;
} handle_class;

struct handle {
    PyObject ob_base;
    const handle_class *class;
    gate *gate; /* points to `own`, or to the gate in an agent-owned record */
    gate own;
    far_dlist link;     /* among its agent's unfinished work, or among those that the exit closes */
    handle *agent;      /* a reference; null in an agent */
    PyObject *watchers; /* null, or a set of functions that are called when it is closed */
    PyObject *weak_references;
};

bool handles_init(PyObject *module, handle_class *const *classes, size_t count);

/* The new handle is closed until gate_open is called. */
handle *handle_new(const handle_class *class, handle *agent);
void gate_open(gate *self, void *native);

static inline bool is_handle(PyObject *object, const handle_class *class)
{
    return Py_TYPE(object) == class->type;
}

/* Checks an argument's type, and that it is of `agent`. Where `optional`, None gives null. */
bool handle_in(PyObject *object, const char *what, const handle_class *class, handle *agent,
               bool optional, handle **found);

static inline void *native_of(const handle *self)
{
    return self ? self->gate->native : NULL;
}

/* After a true result, the native handle may be used until Python code runs or the GIL is
 * released. */
bool handle_usable(const handle *self);

/* Works like handle_usable, but sets no exception. */
bool handle_is_live(const handle *self);

/* Waits, without the GIL, while another thread is closing the gate. */
void gate_await_close(gate *self);

/* Frees the native handle. On return that has happened, whichever thread did it. */
bool handle_close(handle *self);
PyObject *handle_close_method(PyObject *self, PyObject *unused);

/* Closes every handle on the list, and then calls `closed` on it unless that is null. Errors are
 * printed. */
void handles_close(far_dlist *list, void (*closed)(handle *));

/* Closes the handle after a final wait. If `waited` is false, that wait's exception is kept. */
bool handle_close_after(handle *self, bool waited);

/* Closes a tuple of agent-owned handles, and releases the GIL only once for all of them. */
bool owned_close_all(handle *agent, PyObject *handles);

/* A call into the library. */
typedef struct library_call {
    PyThreadState *thread; /* null while the GIL is held */
    size_t entered;
    gate *gates[6];
    bool interruptible;
    struct library_call *outer; /* the enclosing interruptible call, or null */
} library_call;

/* Checks the handles, of which some may be null. Where the call may take long, it also enters
 * their gates and lets go of the GIL. */
#define CALL_BEGIN(self, takes_long, ...)                                                          \
    call_begin((self), (takes_long), (handle *[]){__VA_ARGS__},                                    \
               sizeof((handle *[]){__VA_ARGS__}) / sizeof(handle *))
bool call_begin(library_call *self, bool takes_long, handle *const *handles, size_t count);
void call_leave_gates(library_call *self);
void call_end(library_call *self);

/* Ends the call, and raises `status` unless that is FAR_OK or Python code has raised meanwhile. */
bool call_finish(library_call *self, far_status status);

/* An *interruptible* call may wait for another rank without limit. The library then polls
 * call_interrupted, which runs Python's signal handlers, and ends the wait if a handler raises or
 * the handle is being closed. Such a handler can neither close that handle nor wait on it again. */
bool call_begin_interruptible(library_call *self, handle *used);
int call_interrupted(void *unused);
bool handle_not_suspended(const handle *self);

/* Up to this many blocks or indices, the work can take less time than reacquiring the GIL. */
#define FEW_BLOCKS 256
#define FEW_INDICES 16384

/* A wait goes in slices, between which Python's signal handlers run and the handle may close. */
#define WAIT_SLICE UINT64_C(100000000)

/* Repeats `wait` while it gives FAR_PENDING and `timeout` lasts. `self` may be null. With `polls`,
 * a timeout of zero keeps the GIL. */
typedef far_status wait_function(void *native, uint64_t timeout, void *context);
bool handle_wait(handle *self, wait_function *wait, void *context, uint64_t timeout, bool polls,
                 far_status *status);

#endif
