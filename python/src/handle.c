#include "handle.h"

#include <farcopy/backend/clock.h>

#include <pthread.h>
#include <structmember.h>
#include <unistd.h>

static uint32_t fork_epoch;
static _Thread_local library_call *interruptible_call;

static void note_fork(void)
{
    fork_epoch++;
}

void gate_open(gate *self, void *native)
{
    self->native = native;
    self->fork_epoch = fork_epoch;
    atomic_store_explicit(&self->state, OPEN, memory_order_relaxed);
}

/* Closing a handle that is in use is rare, so this polls, and entering a gate stays cheap. */
static void nap(uint64_t *length)
{
    *length = far_min(*length * 2 + 10 * FAR_MICROSECOND, FAR_MILLISECOND);
    far_nap(*length);
}

void gate_await_close(gate *self)
{
    uint64_t length = 0;
    while (self->state == CLOSING && self->fork_epoch == fork_epoch) {
        PyThreadState *thread = PyEval_SaveThread();
        nap(&length);
        PyEval_RestoreThread(thread);
    }
}

static bool is_open(const handle *self)
{
    return self->gate->state == OPEN && (!self->class->owned || self->agent->own.state == OPEN);
}

bool handle_usable(const handle *self)
{
    if (FAR_UNLIKELY(!is_open(self))) {
        bool agent_closed = self->class->owned && self->agent->own.state != OPEN;
        return REFUSE(FAR_ERR_CLOSED, "%s",
                      (agent_closed ? self->agent : self)->class->when_closed);
    }
    if (FAR_UNLIKELY(self->gate->fork_epoch != fork_epoch))
        return REFUSE(FAR_ERR_FORKED, "this %s was made before a fork, and is the parent's",
                      self->class->name);
    return true;
}

bool handle_is_live(const handle *self)
{
    return is_open(self) && self->gate->fork_epoch == fork_epoch;
}

static void enter(library_call *self, gate *entered)
{
    atomic_fetch_add_explicit(&entered->users, 1, memory_order_relaxed);
    self->gates[self->entered++] = entered;
}

bool call_begin(library_call *self, bool takes_long, handle *const *handles, size_t count)
{
    self->thread = NULL;
    self->entered = 0;
    self->interruptible = false;
    for (size_t i = 0; i < count; i++)
        if (handles[i] && !handle_usable(handles[i]))
            return false;
    if (!takes_long)
        return true;
    for (size_t i = 0; i < count; i++) {
        if (!handles[i])
            continue;
        enter(self, handles[i]->gate);
        if (handles[i]->class->owned)
            enter(self, &handles[i]->agent->own);
    }
    self->thread = PyEval_SaveThread();
    return true;
}

void call_leave_gates(library_call *self)
{
    while (self->entered > 0)
        atomic_fetch_sub_explicit(&self->gates[--self->entered]->users, 1, memory_order_release);
}

void call_end(library_call *self)
{
    call_leave_gates(self);
    if (self->thread)
        PyEval_RestoreThread(self->thread);
}

bool call_finish(library_call *self, far_status status)
{
    if (self->interruptible)
        interruptible_call = self->outer;
    call_end(self);
    return !PyErr_Occurred() && (status == FAR_OK || raise_status(status));
}

bool handle_not_suspended(const handle *self)
{
    for (const library_call *call = interruptible_call; call; call = call->outer)
        if (call->gates[0] == self->gate)
            return REFUSE(FAR_ERR_BUSY, "a signal has interrupted a wait on this %s",
                          self->class->name);
    return true;
}

bool call_begin_interruptible(library_call *self, handle *used)
{
    if (!handle_not_suspended(used) || !CALL_BEGIN(self, true, used))
        return false;
    self->interruptible = true;
    self->outer = interruptible_call;
    interruptible_call = self;
    return true;
}

int call_interrupted(void *Py_UNUSED(unused))
{
    library_call *call = interruptible_call;
    if (!call || call->gates[0]->state != OPEN)
        return call != NULL;
    if (gettid() != getpid()) /* signal handlers run on the main thread alone */
        return false;
    PyEval_RestoreThread(call->thread);
    bool raised = PyErr_Occurred() || PyErr_CheckSignals() < 0;
    call->thread = PyEval_SaveThread();
    return raised;
}

bool handle_wait(handle *self, wait_function *wait, void *context, uint64_t timeout, bool polls,
                 far_status *status)
{
    bool timed = timeout != 0 && timeout != FAR_FOREVER;
    uint64_t end = timed ? far_after(far_now(), timeout) : 0;
    for (uint64_t left = timeout;;) {
        library_call call;
        if (!CALL_BEGIN(&call, left != 0 || !polls, self))
            return false;
        *status = wait(native_of(self), far_min(left, WAIT_SLICE), context);
        call_end(&call);
        if (*status != FAR_PENDING || left <= WAIT_SLICE)
            return true;
        if (PyErr_CheckSignals() < 0)
            return false;
        if (timed)
            left = end - far_min(end, far_now());
    }
}

static far_status free_native(handle *self)
{
    const handle_class *class = self->class;
    gate *shut = self->gate;
    library_call call = {0};
    if (class->closing)
        class->closing(self);
    atomic_store_explicit(&shut->state, CLOSING, memory_order_relaxed);
    if (shut->users > 0 || !class->frees_at_once || !class->frees_at_once(self)) {
        if (class->owned)
            enter(&call, &self->agent->own);
        call.thread = PyEval_SaveThread();
    }
    for (uint64_t length = 0; shut->users > 0; nap(&length))
        if (class->interrupt)
            class->interrupt(shut->native);
    far_status status = class->free(shut->native);
    atomic_store_explicit(&shut->state, status == FAR_OK ? CLOSED : OPEN, memory_order_release);
    call_end(&call);
    return status;
}

static void notify_watchers(handle *self)
{
    PyObject *watchers = self->watchers;
    self->watchers = NULL;
    while (watchers && PySet_Size(watchers) > 0) {
        PyObject *watcher = PySet_Pop(watchers);
        PyObject *result = PyObject_CallNoArgs(watcher);
        if (!result)
            PyErr_WriteUnraisable(watcher);
        Py_XDECREF(result);
        Py_DECREF(watcher);
    }
    Py_XDECREF(watchers);
}

bool handle_close(handle *self)
{
    gate *outer = self->class->owned ? &self->agent->own : self->gate;
    bool ours = self->gate->fork_epoch == fork_epoch;
    if (self->gate->users > 0 && !handle_not_suspended(self))
        return false;
    for (;;) {
        /* The states are read once, since a failed close reopens the gate without the GIL. */
        int state = self->gate->state;
        int outer_state = outer->state;
        if (!ours || state == CLOSED || outer_state == CLOSED)
            break;
        if (state == OPEN && outer_state == OPEN) {
            far_status status = free_native(self);
            if (status != FAR_OK)
                return raise_status(status) != NULL;
            break;
        }
        gate_await_close(state == CLOSING ? self->gate : outer);
    }
    atomic_store_explicit(&self->gate->state, CLOSED, memory_order_relaxed);
    far_dlist_remove(&self->link);
    if (self->class->drop_references)
        self->class->drop_references(self);
    if (ours)
        notify_watchers(self);
    return true;
}

void handles_close(far_dlist *list, void (*closed)(handle *))
{
    for (far_dlist *link; (link = far_dlist_pop(list));) {
        handle *each = FAR_CONTAINER(link, handle, link);
        Py_INCREF((PyObject *)each);
        if (!handle_close(each))
            PyErr_WriteUnraisable((PyObject *)each);
        if (closed)
            closed(each);
        Py_DECREF((PyObject *)each);
    }
}

PyObject *handle_close_method(PyObject *self, PyObject *Py_UNUSED(unused))
{
    return none_if(handle_close((handle *)self));
}

bool handle_close_after(handle *self, bool waited)
{
    if (waited)
        return handle_close(self);
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    (void)handle_close(self);
    PyErr_Restore(type, value, traceback);
    return false;
}

/* A handle that is in use, or that cannot be freed, is left to handle_close. */
bool owned_close_all(handle *agent, PyObject *handles)
{
    size_t count = (size_t)PyTuple_Size(handles);
    handle **idle = PyMem_Calloc(count + 1, sizeof(handle *));
    if (!idle)
        return PyErr_NoMemory() != NULL;
    size_t taken = 0;
    for (size_t i = 0; i < count; i++) {
        handle *owned = (handle *)PyTuple_GetItem(handles, (Py_ssize_t)i);
        if (handle_is_live(owned) && owned->gate->users == 0) {
            atomic_store_explicit(&owned->gate->state, CLOSING, memory_order_relaxed);
            idle[taken++] = owned;
        }
    }
    if (taken) {
        library_call call = {0};
        enter(&call, &agent->own);
        call.thread = PyEval_SaveThread();
        for (size_t i = 0; i < taken; i++) {
            gate *shut = idle[i]->gate;
            bool freed = idle[i]->class->free(shut->native) == FAR_OK;
            atomic_store_explicit(&shut->state, freed ? CLOSED : OPEN, memory_order_release);
        }
        call_end(&call);
    }
    PyMem_Free(idle);
    for (size_t i = 0; i < count; i++)
        if (!handle_close((handle *)PyTuple_GetItem(handles, (Py_ssize_t)i)))
            return false;
    return true;
}

handle *handle_new(const handle_class *class, handle *agent)
{
    handle *self = (handle *)PyType_GenericAlloc(class->type, 0);
    if (!self)
        return NULL;
    self->class = class;
    self->gate = &self->own;
    far_dlist_init(&self->link);
    atomic_init(&self->own.state, CLOSED);
    self->agent = (handle *)Py_XNewRef((PyObject *)agent);
    return self;
}

bool handle_in(PyObject *object, const char *what, const handle_class *class, handle *agent,
               bool optional, handle **found)
{
    *found = NULL;
    if (optional && (!object || object == Py_None))
        return true;
    if (!is_handle(object, class))
        return REFUSE_TYPE("%s must be a %s, not %R", what, class->name, Py_TYPE(object));
    if (((handle *)object)->agent != agent)
        return REFUSE(FAR_ERR_INVALID, "%s belongs to another agent", what);
    *found = (handle *)object;
    return true;
}

/* The collector finalizes all of a cycle before it clears any of it, so an agent has stopped before
 * its memory goes. Closing drops every reference that can form a cycle, so there is no tp_clear. */
static void finalize(PyObject *object)
{
    handle *self = (handle *)object;
    if (self->class->owned)
        return;
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    if (self->class->dropped && handle_is_live(self))
        self->class->dropped(self);
    /* A finalizer cannot raise, so Ctrl-C is passed on to the code that runs next. */
    bool interrupted = PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_KeyboardInterrupt);
    if (interrupted)
        PyErr_Clear();
    if (!handle_close_after(self, !PyErr_Occurred()))
        PyErr_WriteUnraisable((PyObject *)Py_TYPE(object));
    if (interrupted)
        PyErr_SetInterrupt();
    PyErr_Restore(type, value, traceback);
}

static void dealloc(PyObject *object)
{
    handle *self = (handle *)object;
    PyTypeObject *type = Py_TYPE(object);
    PyObject_GC_UnTrack(object);
    far_dlist_remove(&self->link);
    if (self->class->deallocating)
        self->class->deallocating(self);
    if (self->weak_references)
        PyObject_ClearWeakRefs(object);
    finalize(object);
    Py_XDECREF(self->watchers);
    Py_XDECREF((PyObject *)self->agent);
    PyObject_GC_Del(object);
    Py_DECREF((PyObject *)type);
}

static int traverse(PyObject *object, visitproc visit, void *arg)
{
    handle *self = (handle *)object;
    Py_VISIT(Py_TYPE(object));
    Py_VISIT(self->agent);
    Py_VISIT(self->watchers);
    return self->class->traverse ? self->class->traverse(object, visit, arg) : 0;
}

static PyObject *enter_block(PyObject *self, PyObject *Py_UNUSED(unused))
{
    return Py_NewRef(self);
}

static PyObject *exit_block(PyObject *object, PyObject *const *args, Py_ssize_t nargs)
{
    handle *self = (handle *)object;
    bool waits = (nargs == 0 || args[0] == Py_None) && self->class->finish && handle_is_live(self);
    return none_if(handle_close_after(self, !waits || self->class->finish(self)));
}

static PyObject *get_closed(PyObject *self, void *Py_UNUSED(unused))
{
    return PyBool_FromLong(!is_open((handle *)self));
}

static PyObject *get_agent(PyObject *object, void *Py_UNUSED(unused))
{
    handle *self = (handle *)object;
    return Py_NewRef(self->agent ? (PyObject *)self->agent : object);
}

static PyObject *get_watchers(PyObject *object, void *Py_UNUSED(unused))
{
    handle *self = (handle *)object;
    PyObject *fresh = PySet_New(NULL); /* first, since a collection here may switch threads */
    if (!fresh)
        return NULL;
    if (!self->watchers)
        self->watchers = Py_NewRef(fresh);
    Py_DECREF(fresh);
    return Py_NewRef(self->watchers);
}

static PyMethodDef methods[] = {
    PLAIN_METHOD("__enter__", enter_block, "Returns the handle."),
    METHOD_OF(METH_FASTCALL, "__exit__", exit_block, "($self, *exception)",
              "Frees the handle. Unless there was an exception, its work ends first."),
    {0},
};

static PyGetSetDef properties[] = {
    {"closed", get_closed, NULL, "Whether the handle was freed.", NULL},
    {"agent", get_agent, NULL, "The agent that the handle came from.", NULL},
    {"_watchers", get_watchers, NULL, NULL, NULL},
    {0},
};

static PyMemberDef members[] = {
    {"__weaklistoffset__", T_PYSSIZET, offsetof(handle, weak_references), READONLY, NULL},
    {0},
};

#define FLAGS (Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_IMMUTABLETYPE)

static bool add_class(PyObject *module, PyObject *base, handle_class *class)
{
    /* A type that names no destructor gets Python's own, which is slower. */
    PyType_Slot slots[16] = {{Py_tp_dealloc, dealloc}, {Py_tp_traverse, traverse}};
    PyType_Spec spec = {class->name, (int)class->bytes, 0,
                        FLAGS | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    for (size_t i = 0; class->slots[i].slot; i++) {
        slots[2 + i] = class->slots[i];
        if (class->slots[i].slot == Py_tp_new)
            spec.flags = FLAGS;
    }
    class->type = (PyTypeObject *)PyType_FromSpecWithBases(&spec, base);
    return class->type && PyModule_AddType(module, class->type) == 0;
}

bool handles_init(PyObject *module, handle_class *const *classes, size_t count)
{
    if (pthread_atfork(NULL, NULL, note_fork) != 0)
        return PyErr_NoMemory() != NULL;
    PyType_Slot slots[] = {
        {Py_tp_dealloc, dealloc},
        {Py_tp_finalize, finalize},
        {Py_tp_traverse, traverse},
        {Py_tp_methods, methods},
        {Py_tp_getset, properties},
        {Py_tp_members, members},
        {0},
    };
    PyType_Spec spec = {"farcopy._native._Handle", sizeof(handle), 0,
                        FLAGS | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    PyObject *base = PyType_FromSpec(&spec);
    bool added = base && PyModule_AddType(module, (PyTypeObject *)base) == 0;
    for (size_t i = 0; added && i < count; i++)
        added = add_class(module, base, classes[i]);
    Py_XDECREF(base);
    return added;
}
