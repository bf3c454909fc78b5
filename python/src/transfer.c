#include "transfer.h"

#include "agent.h"
#include "arguments.h"
#include "unfinished.h"

#include <farcopy/backend/table.h>

#include <sched.h>

static PyObject *numbered; /* from a transfer's number to its address */
static uint64_t last_number;

bool transfers_init(void)
{
    numbered = PyDict_New();
    return numbered != NULL;
}

transfer_handle *transfer_new(handle *agent)
{
    transfer_handle *self = (transfer_handle *)handle_new(&transfer_class, agent);
    if (self)
        far_dlist_init(&self->adoption);
    return self;
}

bool transfer_prepare(transfer_handle *self, settings *wanted)
{
    if (!wanted->queue) {
        wanted->options.queue = ((agent_handle *)self->base.agent)->completions;
        wanted->options.tag = (uintptr_t)self;
        return true;
    }
    if (!self->number) {
        PyObject *number = PyLong_FromUnsignedLongLong(++last_number);
        PyObject *address = number ? PyLong_FromVoidPtr(self) : NULL;
        if (address && PyDict_SetItem(numbered, number, address) == 0)
            self->number = Py_NewRef(number);
        Py_XDECREF(address);
        Py_XDECREF(number);
        if (!self->number)
            return false;
    }
    wanted->options.tag = PyLong_AsUnsignedLongLong(self->number);
    return true;
}

transfer_handle *transfer_by_number(uint64_t number)
{
    PyObject *key = PyLong_FromUnsignedLongLong(number);
    PyObject *address = key ? PyDict_GetItem(numbered, key) : NULL;
    Py_XDECREF(key);
    PyErr_Clear();
    transfer_handle *self = address ? PyLong_AsVoidPtr(address) : NULL;
    if (!self || self->base.own.state != OPEN)
        return NULL;
    return (transfer_handle *)Py_NewRef((PyObject *)self);
}

/* Neither hashing nor comparing a transfer can fail. */
static void leave_queue(transfer_handle *self, queue_handle *queue)
{
    if (queue && queue->posted)
        (void)PySet_Discard(queue->posted, (PyObject *)self);
}

/* A post begins under the GIL, so a false answer holds until the GIL is let go. */
static bool may_be_running(handle *base)
{
    transfer_handle *self = (transfer_handle *)base;
    if (self->running && !self->posting) {
        far_transfer_info info = FAR_INIT(info);
        self->running = far_transfer_describe(native_of(base), &info) == FAR_OK &&
                        (info.state == FAR_STATE_RUNNING || info.state == FAR_STATE_DRAINING);
    }
    return self->running;
}

bool transfer_is_running(transfer_handle *self)
{
    return handle_is_live(&self->base) && may_be_running(&self->base);
}

static void mark_seen(transfer_handle *self)
{
    self->unseen = false;
    far_dlist_remove(&self->base.link);
}

void transfer_report(handle *base)
{
    transfer_handle *self = (transfer_handle *)base;
    if (!self->unseen || self->posting || !handle_is_live(base))
        return;
    far_transfer_info info = FAR_INIT(info);
    if (far_transfer_describe(native_of(base), &info) != FAR_OK || info.state != FAR_STATE_ENDED)
        return;
    self->running = false;
    mark_seen(self);
    if (info.status != FAR_OK)
        far_log(FAR_LOG_ERROR, "a transfer of %" PRIu64 " bytes failed, and nobody saw it: %s",
                info.bytes, info.message);
}

transfer_handle *transfer_hand_over(transfer_handle *self)
{
    transfer_handle *successor = transfer_new(self->base.agent);
    if (!successor)
        return NULL;
    gate_open(&successor->base.own, native_of(&self->base));
    self->base.own.state = CLOSED;
    successor->holds = Py_XNewRef(self->holds);
    successor->held_bytes = self->held_bytes;
    successor->stream = Py_XNewRef(self->stream);
    successor->running = successor->unseen = true;
    unfinished_add(&successor->base);
    return successor;
}

void transfer_delivered(transfer_handle *self, queue_handle *queue)
{
    /* If it was posted again meanwhile, another event will come. */
    if (may_be_running(&self->base))
        return;
    mark_seen(self);
    leave_queue(self, queue);
}

void transfer_keep(transfer_handle *self, const settings *taken)
{
    queue_handle *queue = self->queue;
    PyObject *tag = self->tag;
    PyObject *stream = self->stream;
    self->queue = (queue_handle *)Py_XNewRef((PyObject *)taken->queue);
    self->tag = Py_XNewRef(taken->tag);
    self->stream = Py_XNewRef(taken->stream);
    self->order = taken->order;
    if (queue != self->queue)
        leave_queue(self, queue);
    Py_XDECREF((PyObject *)queue);
    Py_XDECREF(tag);
    Py_XDECREF(stream);
}

static PyObject *configure(PyObject *object, PARAMETERS)
{
    static signature wanted = {"configure", 0, 0, .names = {SETTING_NAMES}};
    transfer_handle *self = (transfer_handle *)object;
    PyObject *given[SETTINGS] = {0};
    if (!parse(&wanted, ARGUMENTS, given))
        return NULL;
    settings fresh;
    library_call call;
    PyObject *result = NULL;
    if (settings_in(&fresh, self->base.agent, given) && transfer_prepare(self, &fresh) &&
        CALL_BEGIN(&call, false, &self->base, fresh.queue)) {
        far_status status = far_transfer_configure(native_of(&self->base), &fresh.options);
        if (status == FAR_OK)
            transfer_keep(self, &fresh);
        result = status == FAR_OK ? Py_NewRef(Py_None) : raise_status(status);
    }
    settings_close(&fresh);
    return result;
}

far_status transfer_post(far_transfer *native, const streams *after)
{
    return after->count ? far_transfer_post_after(native, after->each, after->count)
                        : far_transfer_post(native);
}

static PyObject *post(PyObject *object, PyObject *Py_UNUSED(unused))
{
    transfer_handle *self = (transfer_handle *)object;
    streams after;
    after.count = 0;
    if (follows_streams(&self->order, self->use) && !streams_find(&after, &self->order, self->use))
        return NULL;
    if (!handle_usable(&self->base))
        return NULL;
    /* The exit would not wait for a transfer that a daemon thread posts this late. */
    if (((agent_handle *)self->base.agent)->exiting)
        return raise_status(FAR_FAIL(FAR_ERR_CLOSED, "the interpreter is exiting"));
    transfer_report(&self->base);
    if (self->queue && self->queue->posted && PySet_Add(self->queue->posted, object) < 0)
        return NULL;

    library_call call;
    bool was_unseen = self->unseen;
    self->running = self->unseen = true;
    self->posts++;
    unfinished_add(&self->base);
    atomic_fetch_add_explicit(&self->posting, 1, memory_order_relaxed);
    (void)CALL_BEGIN(&call, true, &self->base); /* no Python code has run since the check */
    far_status status = transfer_post(native_of(&self->base), &after);
    atomic_fetch_sub_explicit(&self->posting, 1, memory_order_release);
    call_end(&call);
    if (status == FAR_OK)
        return Py_NewRef(object);
    if (status != FAR_ERR_BUSY)
        leave_queue(self, self->queue);
    if (status != FAR_ERR_BUSY && !was_unseen)
        mark_seen(self);
    return raise_status(status);
}

far_status transfer_wait(void *native, uint64_t timeout, void *cause)
{
    far_status status = timeout ? far_transfer_wait(native, timeout) : far_transfer_test(native);
    far_transfer_info info = FAR_INIT(info);
    bool explained = status == FAR_ERR_UNKNOWN_OUTCOME &&
                     far_transfer_describe(native, &info) == FAR_OK && info.status == status;
    *(far_status *)cause = explained ? info.cause : status;
    return status;
}

/* An observed end belongs to the latest post only if no post overlaps the call that observes it. */
static uint32_t current_run(const transfer_handle *self)
{
    return self->posts - (self->posting != 0);
}

static void saw_end_of(transfer_handle *self, uint32_t run)
{
    if (run != self->posts)
        return;
    self->running = false;
    mark_seen(self);
}

static PyObject *wait_up_to(PyObject *self, uint64_t timeout)
{
    far_status status;
    far_status cause;
    if (!handle_usable((handle *)self))
        return NULL;
    /* Reacquiring the GIL can take milliseconds, so the wait for an ended transfer keeps it. */
    bool ended = !may_be_running((handle *)self);
    uint32_t run = current_run((transfer_handle *)self);
    if (!handle_wait((handle *)self, transfer_wait, &cause, ended ? 0 : timeout, ended, &status))
        return NULL;
    if (status != FAR_PENDING)
        saw_end_of((transfer_handle *)self, run);
    if (status > FAR_PENDING)
        return raise_outcome(status, cause);
    return Py_NewRef(bool_out(status == FAR_OK));
}

static PyObject *test(PyObject *self, PyObject *Py_UNUSED(unused))
{
    return wait_up_to(self, 0);
}

static PyObject *wait_for_end(PyObject *self, PARAMETERS)
{
    uint64_t timeout;
    return timeout_in(ARGUMENTS, &timeout) ? wait_up_to(self, timeout) : NULL;
}

/* Whoever cancels a running transfer knows that it may not be done. */
static void note_cancel(transfer_handle *self)
{
    if (transfer_is_running(self))
        mark_seen(self);
}

static PyObject *cancel_async(PyObject *self, PyObject *Py_UNUSED(unused))
{
    library_call call;
    note_cancel((transfer_handle *)self);
    return CALL_BEGIN(&call, true, (handle *)self) &&
                   call_finish(&call, far_transfer_cancel_async(native_of((handle *)self)))
               ? Py_NewRef(Py_None)
               : NULL;
}

static PyObject *cancel(PyObject *self, PyObject *Py_UNUSED(unused))
{
    library_call call;
    note_cancel((transfer_handle *)self);
    if (!CALL_BEGIN(&call, true, (handle *)self))
        return NULL;
    far_status status = far_transfer_cancel(native_of((handle *)self));
    call_end(&call);
    return status > FAR_PENDING ? raise_status(status) : Py_NewRef(bool_out(status == FAR_OK));
}

void transfer_await_post(transfer_handle *self)
{
    while (self->posting && handle_is_live(&self->base)) {
        PyThreadState *thread = PyEval_SaveThread();
        (void)sched_yield();
        PyEval_RestoreThread(thread);
    }
}

static bool read_info(transfer_handle *self, far_transfer_info *info)
{
    transfer_await_post(self);
    if (!handle_usable(&self->base))
        return false;
    far_status status = far_transfer_describe(native_of(&self->base), info);
    if (status == FAR_OK && info->state == FAR_STATE_ENDED)
        saw_end_of(self, self->posts);
    return status == FAR_OK || raise_status(status);
}

static PyObject *describe(PyObject *self, PyObject *Py_UNUSED(unused))
{
    far_transfer_info info = FAR_INIT(info);
    if (!read_info((transfer_handle *)self, &info))
        return NULL;
    /* The texts are copied before the record is made, which may set off a collection. */
    return record_out(TRANSFER_INFO, "(OOOONNNKKKddd)", state_out(info.state),
                      status_out(info.status), status_out(info.cause), bool_out(info.fallback),
                      text_out(info.message), text_out(info.path), text_out(info.reason),
                      info.blocks, info.bytes, info.bytes_done, seconds_out(info.posted_at),
                      seconds_out(info.post_time), seconds_out(info.transfer_time));
}

static PyObject *results_out(far_transfer *native, uint64_t first, uint64_t count)
{
    far_status *each = PyMem_Calloc(count + 1, sizeof *each);
    if (!each)
        return PyErr_NoMemory();
    far_status status = far_transfer_results(native, first, count, each);
    PyObject *list = status == FAR_OK ? PyList_New((Py_ssize_t)count) : raise_status(status);
    for (size_t i = 0; list && i < count; i++)
        (void)PyList_SetItem(list, (Py_ssize_t)i, Py_NewRef(status_out(each[i])));
    PyMem_Free(each);
    return list;
}

/* The first failure among the library's blocks from `first` to `end`. */
static PyObject *joint_result(far_transfer *native, size_t first, size_t end)
{
    far_status each[1024];
    while (first < end) {
        size_t count = far_min(end - first, FAR_COUNT(each));
        far_status status = far_transfer_results(native, first, count, each);
        if (status != FAR_OK)
            return raise_status(status);
        for (size_t i = 0; i < count; i++)
            if (each[i] != FAR_OK)
                return Py_NewRef(status_out(each[i]));
        first += count;
    }
    return Py_NewRef(status_out(FAR_OK));
}

static size_t first_block_of(PyObject *block_ends, size_t block)
{
    return block ? PyLong_AsSize_t(PyList_GetItem(block_ends, (Py_ssize_t)block - 1)) : 0;
}

/* A strided array has one result, however many blocks the library has made of it. */
static PyObject *program_results(far_transfer *native, PyObject *block_ends, size_t first,
                                 size_t count)
{
    if (!block_ends)
        return results_out(native, first, count);
    PyObject *list = PyList_New(0);
    for (size_t i = first; list && i < first + count; i++)
        append_or_drop(&list, joint_result(native, first_block_of(block_ends, i),
                                           first_block_of(block_ends, i + 1)));
    return list;
}

static size_t program_blocks(PyObject *block_ends, const far_transfer_info *info)
{
    return block_ends ? (size_t)PyList_Size(block_ends) : info->blocks;
}

void transfer_add_progress_to_error(far_transfer *native, PyObject *block_ends)
{
    far_transfer_info info = FAR_INIT(info);
    if (far_transfer_describe(native, &info) != FAR_OK || info.state != FAR_STATE_ENDED)
        return;
    PyObject *type;
    PyObject *error;
    PyObject *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    PyObject *each = program_results(native, block_ends, 0, program_blocks(block_ends, &info));
    PyObject *bytes_done = each ? PyLong_FromUnsignedLongLong(info.bytes_done) : NULL;
    bool added = bytes_done && PyObject_SetAttrString(error, "results", each) == 0 &&
                 PyObject_SetAttrString(error, "bytes_done", bytes_done) == 0;
    Py_XDECREF(bytes_done);
    Py_XDECREF(each);
    if (added) {
        PyErr_Restore(type, error, traceback);
        return;
    }
    /* Without its results the error would say that nothing has moved, so the new one stands. */
    Py_XDECREF(traceback);
    Py_XDECREF(error);
    Py_XDECREF(type);
}

static PyObject *results(PyObject *self, PARAMETERS)
{
    static signature wanted = {"results", 0, 2, .names = {"first", "count"}};
    PyObject *given[2] = {0};
    uint64_t first = 0;
    uint64_t count = 0;
    far_transfer_info info = FAR_INIT(info);
    if (!parse(&wanted, ARGUMENTS, given) || !number_in(given[0], "first", &first) ||
        !number_in(given[1], "count", &count) || !read_info((transfer_handle *)self, &info))
        return NULL;
    PyObject *block_ends = ((transfer_handle *)self)->block_ends;
    info.blocks = program_blocks(block_ends, &info);
    if (!given[1])
        count = info.blocks - far_min(first, info.blocks);
    if (!far_within(first, count, info.blocks))
        return raise_text(FAR_ERR_RANGE, "%zu results from %zu reach past the %zu blocks",
                          (size_t)count, (size_t)first, (size_t)info.blocks);
    return program_results(native_of((handle *)self), block_ends, first, count);
}

static PyObject *await_end(PyObject *self)
{
    return call_helper("farcopy._asyncio", "await_transfer", "(O)", self);
}

static PyObject *get_queue(PyObject *self, void *Py_UNUSED(unused))
{
    PyObject *queue = (PyObject *)((transfer_handle *)self)->queue;
    return Py_NewRef(queue ? queue : Py_None);
}

static PyObject *get_bytes_done(PyObject *self, void *Py_UNUSED(unused))
{
    far_transfer_info info = FAR_INIT(info);
    return read_info((transfer_handle *)self, &info) ? PyLong_FromUnsignedLongLong(info.bytes_done)
                                                     : NULL;
}

static PyObject *get_tag(PyObject *self, void *Py_UNUSED(unused))
{
    PyObject *tag = ((transfer_handle *)self)->tag;
    return Py_NewRef(tag ? tag : Py_None);
}

static far_status release(void *native)
{
    return far_transfer_release(native);
}

static bool finish(handle *self)
{
    if (!((transfer_handle *)self)->unseen)
        return true;
    PyObject *done = wait_up_to((PyObject *)self, FAR_FOREVER);
    Py_XDECREF(done);
    return done != NULL;
}

static void dropped(handle *base)
{
    transfer_handle *self = (transfer_handle *)base;
    if (self->unseen && may_be_running(base))
        unfinished_adopt(self);
}

static bool releases_at_once(handle *self)
{
    return !may_be_running(self);
}

static void interrupt(void *native)
{
    (void)far_transfer_cancel(native);
}

static void deallocating(handle *base)
{
    transfer_handle *self = (transfer_handle *)base;
    Py_CLEAR(self->block_ends);
    if (!self->number)
        return;
    (void)PyDict_DelItem(numbered, self->number);
    Py_CLEAR(self->number);
}

static void drop_references(handle *self)
{
    static const settings none;
    transfer_keep((transfer_handle *)self, &none);
    Py_CLEAR(((transfer_handle *)self)->holds);
}

static int traverse(PyObject *object, visitproc visit, void *arg)
{
    transfer_handle *self = (transfer_handle *)object;
    Py_VISIT(self->queue);
    Py_VISIT(self->tag);
    Py_VISIT(self->stream);
    return 0;
}

static PyMethodDef methods[] = {
    METHOD("configure", configure, "($self, **options)", "Replaces all of its options."),
    PLAIN_METHOD("post", post, "Starts it, or starts it again, and returns it."),
    PLAIN_METHOD("test", test, "True once it is done, False while it runs. Raises if it failed."),
    METHOD("wait", wait_for_end, "($self, timeout=None)", "Like test, but waits up to `timeout`."),
    PLAIN_METHOD("cancel_async", cancel_async, "Has it stop, and does not wait for its end."),
    PLAIN_METHOD("cancel", cancel, "Stops it. False says that it is still draining."),
    PLAIN_METHOD("release", handle_close_method, "Cancels it if it runs, and frees it."),
    PLAIN_METHOD("describe", describe, "Its state, path, sizes and times."),
    METHOD("results", results, "($self, first=0, count=None)", "The status of each block."),
    {0},
};

static PyGetSetDef properties[] = {
    {"queue", get_queue, NULL, "The queue that it was given, or None.", NULL},
    {"bytes_done", get_bytes_done, NULL, "How many bytes have landed so far.", NULL},
    {"tag", get_tag, NULL, "The tag that it was given, or None.", NULL},
    {0},
};

handle_class transfer_class = {
    .name = "farcopy.Transfer",
    .when_closed = "the transfer was released",
    .bytes = sizeof(transfer_handle),
    .slots =
        (PyType_Slot[]){
            {Py_tp_doc,
             "Pairs of blocks to copy. Once posted, it runs to its end even if it is dropped."},
            {Py_tp_methods, methods},
            {Py_tp_getset, properties},
            {Py_am_await, await_end},
            {0},
        },
    .free = release,
    .finish = finish,
    .dropped = dropped,
    .closing = transfer_report,
    .frees_at_once = releases_at_once,
    .interrupt = interrupt,
    .drop_references = drop_references,
    .deallocating = deallocating,
    .traverse = traverse,
};
