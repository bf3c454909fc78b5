/* The class farcopy.Window: its lifetime, memory, flushes, fences and locks. */
#include "window.h"

#include "agent.h"
#include "allocation.h"
#include "arguments.h"
#include "unfinished.h"

#include <farcopy/backend/table.h>

/* ---- Creating a window ---- */

static window_handle *window_new(PyObject *group)
{
    window_handle *self = (window_handle *)handle_new(&window_class, ((handle *)group)->agent);
    if (!self)
        return NULL;
    self->group = (handle *)Py_NewRef(group);
    far_group_info info = FAR_INIT(info);
    if (handle_is_live(self->group) &&
        far_group_describe(native_of(self->group), &info) == FAR_OK) {
        self->rank = info.rank;
        self->ranks = info.ranks;
    }
    return self;
}

/* Other ranks may use the memory at once, so the work that is queued on it ends first. */
static bool expose(window_handle *self, const array *memory, PyObject *stream)
{
    gpu_use_add(&self->use, memory->use);
    gpu_use_add(&((agent_handle *)self->base.agent)->use, memory->use);
    return streams_follow(self->base.agent, stream, memory->use);
}

static void learn_types(window_handle *self)
{
    for (uint32_t rank = 0; rank < self->ranks; rank++) {
        far_window_info info = FAR_INIT(info);
        (void)far_window_describe(native_of(&self->base), rank, &info); /* cannot fail */
        self->types[rank] = (item_type)info.tag;
    }
}

bool window_check_type(const window_handle *self, uint32_t rank, item_type type)
{
    item_type theirs = window_type_at(self, rank);
    if (theirs == RAW_BYTES || theirs == type)
        return true;
    return REFUSE(FAR_ERR_MISMATCH,
                  "the operation is on %s, and the array of rank %u holds %s; a window over a view "
                  "of it as uint8 takes any type",
                  item_type_name(type).text, rank, item_type_name(theirs).text);
}

/* Ends the call that made `native`, and takes the reference to `self`. */
static PyObject *finish(window_handle *self, library_call *making, far_status status,
                        far_window *native)
{
    bool made = call_finish(making, status);
    if (status == FAR_OK) {
        gate_open(&self->base.own, native);
        unfinished_add(&self->base);
    }
    if (!made)
        Py_CLEAR(self);
    return (PyObject *)self;
}

/* After a bad argument this rank still takes part, with memory that the library refuses. So the
 * other ranks get an error too, and do not wait. It takes the reference to `self`. */
static PyObject *fail_on_all_ranks(PyObject *group, window_handle *self)
{
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    library_call call;
    far_window *none;
    if (call_begin_interruptible(&call, (handle *)group))
        (void)call_finish(&call, far_window_create(native_of((handle *)group), NULL, 1, &none));
    PyErr_Restore(type, value, traceback);
    Py_XDECREF((PyObject *)self);
    return NULL;
}

PyObject *group_create_window(PyObject *group, PARAMETERS)
{
    static signature wanted = {"create_window", 0, 1, .names = {"memory", "stream"}};
    PyObject *given[2] = {0};
    window_handle *self = parse(&wanted, ARGUMENTS, given) ? window_new(group) : NULL;
    if (self && !(self->types = PyMem_Calloc(self->ranks, sizeof *self->types)))
        PyErr_NoMemory();
    library_call call;
    if (!self || !self->types || (given[0] && !array_open_memory(&self->exposed, given[0], true)) ||
        !expose(self, &self->exposed, given[1]) || !call_begin_interruptible(&call, self->group))
        return fail_on_all_ranks(group, self);
    const array *memory = &self->exposed;
    far_window *native = NULL;
    far_status status = far_window_create_tagged(native_of(self->group), memory->data,
                                                 memory->bytes, memory->layout.type, &native);
    if (!finish(self, &call, status, native))
        return NULL;
    learn_types(self);
    self->memory = Py_XNewRef(given[0]);
    return (PyObject *)self;
}

PyObject *group_allocate_window(PyObject *group, PARAMETERS)
{
    static signature wanted = {"allocate_window", 1, 1, .names = {"length"}};
    PyObject *given = NULL;
    uint64_t length = 0;
    window_handle *self = parse(&wanted, ARGUMENTS, &given) ? window_new(group) : NULL;
    library_call call;
    if (!self || !number_in(given, "length", &length) ||
        !call_begin_interruptible(&call, self->group))
        return fail_on_all_ranks(group, self);
    void *address = NULL;
    far_window *native = NULL;
    far_status status = far_window_allocate(native_of(self->group), length, &address, &native);
    if (!finish(self, &call, status, native))
        return NULL;
    self->memory = memory_alias(address, length);
    if (!self->memory)
        Py_CLEAR(self);
    return (PyObject *)self;
}

PyObject *group_create_dynamic_window(PyObject *group, PyObject *Py_UNUSED(unused))
{
    window_handle *self = window_new(group);
    library_call call;
    if (self)
        self->attached = PyDict_New();
    if (!self || !self->attached || !call_begin_interruptible(&call, self->group))
        return fail_on_all_ranks(group, self);
    far_window *native = NULL;
    far_status status = far_window_create_dynamic(native_of(self->group), &native);
    return finish(self, &call, status, native);
}

/* ---- Dynamic windows. These keep the GIL, so that `attached` and the library always agree ---- */

static PyObject *attach(PyObject *object, PARAMETERS)
{
    static signature wanted = {"attach", 1, 1, .names = {"memory", "stream"}};
    window_handle *self = (window_handle *)object;
    PyObject *given[2] = {0};
    const array *memory;
    PyObject *hold = parse(&wanted, ARGUMENTS, given) ? hold_new(given[0], true, &memory) : NULL;
    bool ready = hold && expose(self, memory, given[1]) && handle_usable(&self->base);
    PyObject *address = ready ? PyLong_FromVoidPtr(memory->data) : NULL;
    if (address) {
        far_status status = far_window_attach(native_of(&self->base), memory->data, memory->bytes);
        if (status != FAR_OK) {
            Py_CLEAR(address);
            raise_status(status);
        } else if (PyDict_SetItem(self->attached, address, hold) < 0) {
            (void)far_window_detach(native_of(&self->base), memory->data);
            Py_CLEAR(address);
        }
    }
    Py_XDECREF(hold);
    return address;
}

static PyObject *detach(PyObject *object, PARAMETERS)
{
    static signature wanted = {"detach", 1, 1, .names = {"address"}};
    window_handle *self = (window_handle *)object;
    PyObject *given = NULL;
    uint64_t address = 0;
    if (!parse(&wanted, ARGUMENTS, &given) || !number_in(given, "address", &address) ||
        !handle_usable(&self->base))
        return NULL;
    PyObject *key = PyLong_FromUnsignedLongLong(address);
    if (!key)
        return NULL;
    far_status status = far_window_detach(native_of(&self->base), far_pointer(address));
    PyObject *result =
        status == FAR_OK ? none_if(PyDict_DelItem(self->attached, key) == 0) : raise_status(status);
    Py_DECREF(key);
    return result;
}

/* ---- Completion and locks ---- */

/* Gives the holds of the operations begun so far towards `rank`, or null. Runs no Python code. */
static PyObject *take_origins(window_handle *self, uint32_t rank)
{
    PyObject *origins = self->origins;
    if (!origins || rank == FAR_ALL_RANKS) {
        self->origins = NULL;
        return origins;
    }
    PyObject *key = PyLong_FromUnsignedLong(rank);
    PyObject *holds = key ? Py_XNewRef(PyDict_GetItem(origins, key)) : NULL;
    if (holds)
        (void)PyDict_DelItem(origins, key);
    Py_XDECREF(key);
    PyErr_Clear(); /* after an error the holds stay until the next flush */
    return holds;
}

/* Calls `flush`, and then drops the holds of the operations on `rank`, which have completed locally
 * whether or not the call fails. */
static bool complete(PyObject *object, far_status (*flush)(far_window *, uint32_t), uint32_t rank)
{
    window_handle *self = (window_handle *)object;
    if (!handle_usable(&self->base) || !handle_not_suspended(&self->base))
        return false;
    PyObject *holds = take_origins(self, rank);
    library_call call;
    (void)call_begin_interruptible(&call,
                                   &self->base); /* no Python code has run since the checks */
    bool done = call_finish(&call, flush(native_of(&self->base), rank));
    Py_XDECREF(holds);
    return done;
}

/* Waits for GPU work on this rank's memory, before a call that lets other ranks use the memory. */
static bool await_own_work(PyObject *object, PyObject *stream)
{
    window_handle *self = (window_handle *)object;
    return streams_follow(self->base.agent, stream, self->use);
}

void window_flush_unseen(handle *self)
{
    library_call call;
    if (!handle_is_live(self) || !CALL_BEGIN(&call, true, self))
        return;
    if (far_window_flush(native_of(self), FAR_ALL_RANKS) != FAR_OK)
        far_log(FAR_LOG_ERROR, "a window's operation failed, and nobody saw it: %s",
                far_last_error());
    call_end(&call);
}

static PyObject *complete_rank(PyObject *self, signature *wanted,
                               far_status (*flush)(far_window *, uint32_t), PARAMETERS)
{
    PyObject *given = NULL;
    uint32_t rank = FAR_ALL_RANKS;
    return none_if(parse(wanted, ARGUMENTS, &given) && rank_in(given, "rank", &rank) &&
                   complete(self, flush, rank));
}

static PyObject *flush(PyObject *self, PARAMETERS)
{
    static signature wanted = {"flush", 0, 1, .names = {"rank"}};
    return complete_rank(self, &wanted, far_window_flush, ARGUMENTS);
}

static PyObject *flush_local(PyObject *self, PARAMETERS)
{
    static signature wanted = {"flush_local", 0, 1, .names = {"rank"}};
    return complete_rank(self, &wanted, far_window_flush_local, ARGUMENTS);
}

static PyObject *unlock(PyObject *self, PARAMETERS)
{
    static signature wanted = {"unlock", 1, 1, .names = {"rank", "stream"}};
    PyObject *given[2] = {0};
    uint32_t rank = 0;
    if (!parse(&wanted, ARGUMENTS, given) || !rank_in(given[0], "rank", &rank))
        return NULL;
    bool own = rank == ((window_handle *)self)->rank;
    return none_if((!own || await_own_work(self, given[1])) &&
                   complete(self, far_window_unlock, rank));
}

static far_status fence_all(far_window *window, uint32_t Py_UNUSED(rank))
{
    return far_window_fence(window);
}

static PyObject *fence(PyObject *self, PARAMETERS)
{
    static signature wanted = {"fence", 0, 0, .names = {"stream"}};
    PyObject *given = NULL;
    return none_if(parse(&wanted, ARGUMENTS, &given) && await_own_work(self, given) &&
                   complete(self, fence_all, FAR_ALL_RANKS));
}

static PyObject *lock(PyObject *self, PARAMETERS)
{
    static signature wanted = {"lock", 1, 1, .names = {"rank", "shared", "deferred"}};
    PyObject *given[3] = {0};
    uint32_t rank = 0;
    uint32_t shared = 0;
    uint32_t deferred = 0;
    library_call call;
    if (!parse(&wanted, ARGUMENTS, given) || !rank_in(given[0], "rank", &rank) ||
        !flag_in(given[1], true, 1, &shared) || !flag_in(given[2], true, 1, &deferred) ||
        !call_begin_interruptible(&call, (handle *)self))
        return NULL;
    far_lock_mode mode = shared ? FAR_LOCK_SHARED : FAR_LOCK_EXCLUSIVE;
    far_window *native = native_of((handle *)self);
    return none_if(call_finish(&call, deferred ? far_window_lock_deferred(native, rank, mode)
                                               : far_window_lock(native, rank, mode)));
}

static PyObject *locked(PyObject *self, PARAMETERS)
{
    static signature wanted = {"locked", 1, 1, .names = {"rank", "shared"}};
    PyObject *given[2] = {0};
    if (!parse(&wanted, ARGUMENTS, given))
        return NULL;
    return call_helper("farcopy._windows", "locked", "(OOO)", self, given[0],
                       given[1] ? given[1] : Py_False);
}

static PyObject *lock_all(PyObject *self, PyObject *Py_UNUSED(unused))
{
    library_call call;
    return none_if(call_begin_interruptible(&call, (handle *)self) &&
                   call_finish(&call, far_window_lock_all(native_of((handle *)self))));
}

static far_status unlock_every_rank(far_window *window, uint32_t Py_UNUSED(rank))
{
    return far_window_unlock_all(window);
}

static PyObject *unlock_all(PyObject *self, PARAMETERS)
{
    static signature wanted = {"unlock_all", 0, 0, .names = {"stream"}};
    PyObject *given = NULL;
    return none_if(parse(&wanted, ARGUMENTS, &given) && await_own_work(self, given) &&
                   complete(self, unlock_every_rank, FAR_ALL_RANKS));
}

/* ---- Epochs ---- */

static bool open_epoch(PyObject *self, PyObject *given, bool posts)
{
    PyObject *listed = PySequence_Tuple(given);
    if (!listed)
        return false;
    uint32_t count = (uint32_t)far_min((size_t)PyTuple_Size(listed), FAR_MAX_RANKS + 1);
    uint32_t *ranks = PyMem_Calloc(count + 1, sizeof *ranks);
    bool read = ranks || PyErr_NoMemory();
    for (uint32_t i = 0; read && i < count; i++)
        read = rank_in(PyTuple_GetItem(listed, i), "each rank", &ranks[i]);
    Py_DECREF(listed);
    library_call call;
    bool opened =
        read && call_begin_interruptible(&call, (handle *)self) &&
        call_finish(&call, posts ? far_window_post(native_of((handle *)self), ranks, count, 0)
                                 : far_window_start(native_of((handle *)self), ranks, count, 0));
    PyMem_Free(ranks);
    return opened;
}

static PyObject *post(PyObject *self, PARAMETERS)
{
    static signature wanted = {"post", 1, 1, .names = {"ranks", "stream"}};
    PyObject *given[2] = {0};
    return none_if(parse(&wanted, ARGUMENTS, given) && await_own_work(self, given[1]) &&
                   open_epoch(self, given[0], true));
}

static PyObject *start(PyObject *self, PARAMETERS)
{
    static signature wanted = {"start", 1, 1, .names = {"ranks"}};
    PyObject *given = NULL;
    return none_if(parse(&wanted, ARGUMENTS, &given) && open_epoch(self, given, false));
}

/* Without an epoch nothing is flushed, and the origins that the caller drops would be in use. */
static far_status flush_and_complete(far_window *window, uint32_t rank)
{
    far_status status = far_window_complete(window);
    if (status == FAR_ERR_INVALID)
        FAR_TRY(far_window_flush_local(window, rank));
    return status;
}

static PyObject *complete_epoch(PyObject *self, PyObject *Py_UNUSED(unused))
{
    return none_if(complete(self, flush_and_complete, FAR_ALL_RANKS));
}

static PyObject *wait_for_origins(PyObject *self, PARAMETERS)
{
    uint64_t timeout;
    library_call call;
    if (!timeout_in(ARGUMENTS, &timeout) || !call_begin_interruptible(&call, (handle *)self))
        return NULL;
    far_status status = far_window_wait(native_of((handle *)self), timeout);
    if (!call_finish(&call, status == FAR_PENDING ? FAR_OK : status))
        return NULL;
    return PyBool_FromLong(status == FAR_OK);
}

/* ---- Closing, properties and the class ---- */

/* What far_window_free does, in two steps: the fence must leave the window open to other threads,
 * one of which may release it to end the wait. */
static PyObject *close_together(PyObject *object, PyObject *Py_UNUSED(unused))
{
    handle *self = (handle *)object;
    bool live = handle_is_live(self) && handle_is_live(self->agent);
    return none_if(handle_close_after(self, !live || complete(object, fence_all, FAR_ALL_RANKS)));
}

/* A rank that leaves by an exception may be out of step, so it does not wait for the others. */
static PyObject *exit_block(PyObject *self, PyObject *const *args, Py_ssize_t nargs)
{
    return (nargs > 0 && args[0] != Py_None ? handle_close_method : close_together)(self, NULL);
}

static PyObject *describe(PyObject *self, PARAMETERS)
{
    static signature wanted = {"describe", 1, 1, .names = {"rank"}};
    PyObject *given = NULL;
    uint32_t rank = 0;
    if (!parse(&wanted, ARGUMENTS, &given) || !rank_in(given, "rank", &rank) ||
        !handle_usable((handle *)self))
        return NULL;
    far_window_info info = FAR_INIT(info);
    far_status status = far_window_describe(native_of((handle *)self), rank, &info);
    if (status != FAR_OK)
        return raise_status(status);
    return record_out(WINDOW_INFO, "(KKOOK)", info.address, info.length, kind_out(info.kind),
                      bool_out(info.direct), info.footprint);
}

static PyObject *get_memory(PyObject *object, void *Py_UNUSED(unused))
{
    window_handle *self = (window_handle *)object;
    return handle_usable(&self->base) ? Py_NewRef(self->memory ? self->memory : Py_None) : NULL;
}

static PyObject *get_group(PyObject *self, void *Py_UNUSED(unused))
{
    return Py_NewRef((PyObject *)((window_handle *)self)->group);
}

static far_status release(void *native)
{
    return far_window_release(native);
}

/* The library gives back an allocated window's pages, and the program may still have views. */
static void keep_views(handle *base)
{
    window_handle *self = (window_handle *)base;
    if (self->memory && !array_is_open(&self->exposed) && Py_REFCNT(self->memory) > 1 &&
        !memory_make_private(self->memory))
        far_log(FAR_LOG_ERROR, "views of a closed window read as zeros: no memory for a copy");
}

static void drop_references(handle *base)
{
    window_handle *self = (window_handle *)base;
    Py_CLEAR(self->origins);
    Py_CLEAR(self->attached);
    Py_CLEAR(self->memory);
    array_close(&self->exposed);
}

static void deallocating(handle *self)
{
    Py_CLEAR(((window_handle *)self)->group);
    PyMem_Free(((window_handle *)self)->types);
}

static int traverse(PyObject *object, visitproc visit, void *arg)
{
    window_handle *self = (window_handle *)object;
    Py_VISIT(self->group);
    Py_VISIT(self->memory);
    Py_VISIT(self->exposed.view.obj);
    return 0;
}

#define AT "rank, offset=0"

static PyMethodDef methods[] = {
    METHOD("put", window_put, "($self, origin, " AT ", *, request=False, stream=None)",
           "Begins to copy an array to a rank."),
    METHOD("get", window_get, "($self, origin, " AT ", *, request=False, stream=None)",
           "Begins to fill an array from a rank."),
    METHOD("accumulate", window_accumulate, "($self, operands, " AT ", reduction=1)",
           "Begins to combine each element with a rank's, atomically."),
    METHOD("accumulate_ordered", window_accumulate_ordered,
           "($self, operands, " AT ", reduction=1, *, runs=None, result=None, type=None)",
           "Like accumulate, in the order of the calls. `result` gets what the target held."),
    METHOD("put_strided", window_put_strided,
           "($self, origin, rank, runs, offset=0, *, stream=None)",
           "Copies an array of any strides to runs of (offset, length, stride, count)."),
    METHOD("get_strided", window_get_strided,
           "($self, origin, rank, runs, offset=0, *, stream=None)",
           "Fills an array of any strides from such runs."),
    METHOD("fetch_and_op", window_fetch_and_op,
           "($self, operand, " AT ", reduction=1, *, type=None)",
           "Combines a number with a rank's, and returns what that was."),
    METHOD("swap", window_swap, "($self, value, " AT ", *, type=None)",
           "Stores a number, and returns the old one."),
    METHOD("compare_and_swap", window_compare_and_swap,
           "($self, expected, value, " AT ", *, type=None, unaligned=False)",
           "Stores a number if the old one is `expected`, and returns the old one."),
    METHOD("flush", flush, "($self, rank=None)", "Completes operations at their targets."),
    METHOD("flush_local", flush_local, "($self, rank=None)", "Completes operations here."),
    METHOD("fence", fence, "($self, *, stream=None)",
           "Collective: completes every rank's operations."),
    METHOD("lock", lock, "($self, rank, *, shared=False, deferred=False)",
           "Waits for the lock on a rank's part."),
    METHOD("unlock", unlock, "($self, rank, *, stream=None)",
           "Flushes that rank, and gives up its lock."),
    METHOD("locked", locked, "($self, rank, *, shared=False)", "The lock, for a `with` block."),
    PLAIN_METHOD("lock_all", lock_all, "A shared, deferred lock on every rank's part."),
    METHOD("unlock_all", unlock_all, "($self, *, stream=None)",
           "Flushes, and gives up those locks."),
    METHOD("post", post, "($self, ranks, *, stream=None)",
           "Lets these ranks start on this rank's part."),
    METHOD("start", start, "($self, ranks)", "Waits until these ranks have posted."),
    PLAIN_METHOD("complete", complete_epoch, "Flushes, and tells the ranks that start named."),
    METHOD("wait", wait_for_origins, "($self, timeout=None)",
           "Whether the ranks that post named have completed in time."),
    METHOD("attach", attach, "($self, memory, *, stream=None)",
           "Exposes an array, and returns its address."),
    METHOD("detach", detach, "($self, address)", "On return nothing lands in that array."),
    METHOD("describe", describe, "($self, rank)", "The address, length and kind of a rank's part."),
    PLAIN_METHOD("close", close_together, "Collective: a fence, and then release."),
    PLAIN_METHOD("release", handle_close_method, "Cancels its operations, and closes its memory."),
    METHOD_OF(METH_FASTCALL, "__exit__", exit_block, "($self, *exception)",
              "Closes the window, or after an exception releases it."),
    {0},
};

static PyGetSetDef properties[] = {
    {"memory", get_memory, NULL, "This rank's part, or None.", NULL},
    {"group", get_group, NULL, "The group that made it.", NULL},
    {0},
};

handle_class window_class = {
    .name = "farcopy.Window",
    .when_closed = "the window is closed",
    .bytes = sizeof(window_handle),
    .slots =
        (PyType_Slot[]){
            {Py_tp_doc, "Memory that a group exposes for put, get and atomics."},
            {Py_tp_methods, methods},
            {Py_tp_getset, properties},
            {0},
        },
    .free = release,
    .dropped = window_flush_unseen,
    .closing = keep_views,
    .drop_references = drop_references,
    .deallocating = deallocating,
    .traverse = traverse,
};
