/* The makers of transfers, and the calls that make one, run it and release it. */
#include "agent.h"
#include "arguments.h"
#include "tables.h"
#include "transfer.h"

static bool operation_in(PyObject *object, far_operation *operation)
{
    uint64_t number = 0;
    if (PyLong_Check(object) && !number_in(object, "operation", &number))
        return false;
    if (number != FAR_READ && number != FAR_WRITE)
        return REFUSE(FAR_ERR_INVALID, "operation is %R, and not farcopy.READ or farcopy.WRITE",
                      object);
    *operation = (far_operation)number;
    return true;
}

/* Ends the call that made `native`. */
static bool finish(transfer_handle *transfer, library_call *making, far_status status,
                   far_transfer *native, const settings *taken)
{
    call_end(making);
    if (status != FAR_OK)
        return raise_status(status) != NULL;
    gate_open(&transfer->base.own, native);
    transfer_keep(transfer, taken);
    return true;
}

/* One end of a transfer that is made from lists. */
typedef struct side {
    handle *list;
    indices picks;
} side;

/* Where one side has no indices, the other's count holds. Where neither has, the lists' do. */
static bool count_pairs(const side *local, const side *remote, size_t *count)
{
    size_t counts[2] = {local->picks.count, remote->picks.count};
    if (!local->picks.data && !remote->picks.data) {
        for (size_t i = 0; i < 2; i++) {
            Py_ssize_t blocks = PyObject_Size((PyObject *)(i ? remote : local)->list);
            if (blocks < 0)
                return false;
            counts[i] = (size_t)blocks;
        }
    } else if (!local->picks.data || !remote->picks.data) {
        counts[0] = counts[1] = counts[0] + counts[1];
    }
    if (counts[0] != counts[1])
        return REFUSE(FAR_ERR_MISMATCH, "%zu local blocks cannot be paired with %zu remote ones",
                      counts[0], counts[1]);
    *count = counts[0];
    return true;
}

static bool make(transfer_handle *transfer, far_operation operation, side *local, side *remote,
                 settings *wanted)
{
    size_t count;
    library_call call;
    if (!count_pairs(local, remote, &count) || !indices_match(&local->picks, &remote->picks) ||
        !transfer_prepare(transfer, wanted) ||
        !CALL_BEGIN(&call, count > FEW_INDICES, local->list, remote->list, wanted->queue))
        return false;
    if (local->picks.wide || remote->picks.wide)
        wanted->options.flags |= FAR_TRANSFER_INDICES_64;
    far_transfer *native = NULL;
    far_status status = far_transfer_make(operation, native_of(local->list), local->picks.data,
                                          native_of(remote->list), remote->picks.data, count,
                                          &wanted->options, &native);
    return finish(transfer, &call, status, native, wanted);
}

PyObject *agent_make_transfer(PyObject *self, PARAMETERS)
{
    static signature wanted = {"make_transfer", 5, 5,
                               .names = {"operation", "local", "local_indices", "remote",
                                         "remote_indices", SETTING_NAMES}};
    handle *agent = (handle *)self;
    PyObject *given[5 + SETTINGS] = {0};
    far_operation operation;
    side local;
    side remote;
    if (!parse(&wanted, ARGUMENTS, given) || !operation_in(given[0], &operation) ||
        !handle_in(given[1], "local", &list_class, agent, false, &local.list) ||
        !handle_in(given[3], "remote", &list_class, agent, false, &remote.list))
        return NULL;

    settings options;
    transfer_handle *transfer = NULL;
    indices_init(&local.picks);
    indices_init(&remote.picks);
    if (settings_in(&options, agent, given + 5) &&
        indices_in(&local.picks, given[2], "local_indices") &&
        indices_in(&remote.picks, given[4], "remote_indices"))
        transfer = (transfer_handle *)handle_new(&transfer_class, agent);
    if (transfer && !make(transfer, operation, &local, &remote, &options))
        Py_CLEAR(transfer);
    indices_close(&remote.picks);
    indices_close(&local.picks);
    settings_close(&options);
    return (PyObject *)transfer;
}

/* The arguments of a transfer that is made in one step. */
typedef struct request {
    handle *agent;
    handle *peer;
    far_operation operation;
    rows local;
    rows remote;
    settings settings;
} request;

/* `given` holds local, peer, remote and the settings. Close it even after a failure. */
static bool request_in(request *self, PyObject *agent, far_operation operation,
                       PyObject *const *given)
{
    self->agent = (handle *)agent;
    self->operation = operation;
    rows_init(&self->local);
    rows_init(&self->remote);
    self->local.keep = operation == FAR_READ ? KEEP_TARGETS : KEEP_SOURCES;
    if (!settings_in(&self->settings, self->agent, given + 3) ||
        !handle_in(given[1], "peer", &peer_class, self->agent, true, &self->peer) ||
        !rows_in(&self->local, given[0], "local", false) ||
        !rows_in(&self->remote, given[2], "remote", false))
        return false;
    if (self->local.count != self->remote.count)
        return REFUSE(FAR_ERR_MISMATCH, "%zu local blocks cannot be paired with %zu remote ones",
                      self->local.count, self->remote.count);
    if (self->local.files)
        return REFUSE(FAR_ERR_INVALID, "a file can only be the remote side of a transfer");
    /* Only a region keeps the object behind a bare address alive. */
    if (!self->local.holds || (size_t)PyList_Size(self->local.holds) != self->local.count)
        self->settings.options.flags |= FAR_TRANSFER_REGISTERED_ONLY;
    if (self->remote.files)
        self->settings.options.remote_kind = FAR_KIND_FILE;
    return true;
}

static void request_close(request *self)
{
    rows_close(&self->remote);
    rows_close(&self->local);
    settings_close(&self->settings);
}

static far_status create(const request *self, far_transfer **native)
{
    return far_transfer_create(native_of(self->agent), self->operation, self->local.data,
                               native_of(self->peer), self->remote.data, self->local.count,
                               &self->settings.options, native);
}

static bool create_object(transfer_handle *transfer, request *asked)
{
    library_call call;
    transfer->holds = Py_XNewRef(asked->local.holds);
    if (!transfer_prepare(transfer, &asked->settings) ||
        !CALL_BEGIN(&call, asked->local.count > FEW_BLOCKS, asked->agent, asked->peer,
                    asked->settings.queue))
        return false;
    far_transfer *native = NULL;
    far_status status = create(asked, &native);
    return finish(transfer, &call, status, native, &asked->settings);
}

PyObject *agent_create_transfer(PyObject *self, PARAMETERS)
{
    static signature wanted = {"create_transfer", 4, 4,
                               .names = {"operation", "local", "peer", "remote", SETTING_NAMES}};
    PyObject *given[4 + SETTINGS] = {0};
    far_operation operation;
    if (!parse(&wanted, ARGUMENTS, given) || !operation_in(given[0], &operation))
        return NULL;
    request asked;
    transfer_handle *transfer = NULL;
    if (request_in(&asked, self, operation, given + 1))
        transfer = (transfer_handle *)handle_new(&transfer_class, (handle *)self);
    if (transfer && !create_object(transfer, &asked))
        Py_CLEAR(transfer);
    request_close(&asked);
    return (PyObject *)transfer;
}

/* No other thread knows this transfer, so it needs no object. A short one lets go of the GIL once.
 */
static PyObject *run(const request *asked)
{
    if (asked->settings.queue)
        return raise_text(FAR_ERR_INVALID, "a call that waits for its transfer takes no queue");
    library_call call;
    if (!CALL_BEGIN(&call, true, asked->agent, asked->peer))
        return NULL;
    far_transfer *native = NULL;
    far_status status = create(asked, &native);
    call_leave_gates(&call);
    if (status == FAR_OK)
        status = far_transfer_post(native);

    far_status cause = status;
    bool interrupted = false;
    if (status == FAR_OK) {
        while (!interrupted &&
               (status = transfer_wait(native, WAIT_SLICE, &cause)) == FAR_PENDING) {
            PyEval_RestoreThread(call.thread);
            interrupted = PyErr_CheckSignals() < 0;
            call.thread = PyEval_SaveThread();
        }
    }
    if (status > FAR_PENDING) { /* before the release, which may replace the thread's message */
        PyEval_RestoreThread(call.thread);
        raise_outcome(status, cause);
        call.thread = PyEval_SaveThread();
    }
    if (native)
        (void)far_transfer_release(native);
    call_end(&call);
    return status == FAR_OK ? Py_NewRef(Py_None) : NULL;
}

static PyObject *run_request(PyObject *agent, far_operation operation, PyObject *const *given)
{
    request asked;
    PyObject *result = request_in(&asked, agent, operation, given) ? run(&asked) : NULL;
    request_close(&asked);
    return result;
}

PyObject *agent_read(PyObject *self, PARAMETERS)
{
    static signature wanted = {"read", 3, 3, .names = {"local", "peer", "remote", SETTING_NAMES}};
    PyObject *given[3 + SETTINGS] = {0};
    return parse(&wanted, ARGUMENTS, given) ? run_request(self, FAR_READ, given) : NULL;
}

PyObject *agent_write(PyObject *self, PARAMETERS)
{
    static signature wanted = {"write", 3, 3, .names = {"local", "peer", "remote", SETTING_NAMES}};
    PyObject *given[3 + SETTINGS] = {0};
    return parse(&wanted, ARGUMENTS, given) ? run_request(self, FAR_WRITE, given) : NULL;
}

/* A transfer of no blocks, since the library's own call has a wait that no signal could end. */
PyObject *agent_notify(PyObject *self, PARAMETERS)
{
    static signature wanted = {"notify", 2, 2, .names = {"peer", "message", "timeout"}};
    PyObject *given[3] = {0};
    PyObject *none = parse(&wanted, ARGUMENTS, given) ? PyTuple_New(0) : NULL;
    if (!none)
        return NULL;
    PyObject *all[3 + SETTINGS] = {none, given[0], none};
    all[3 + SETTING_NOTIFICATION] = given[1];
    all[3 + SETTING_TIMEOUT] = given[2];
    PyObject *result = run_request(self, FAR_WRITE, all);
    Py_DECREF(none);
    return result;
}
