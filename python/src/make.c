/* The makers of transfers, and the calls that make one, run it and release it. */
#include "agent.h"
#include "arguments.h"
#include "list.h"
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

/* Whether a transfer may have GPU memory of this process, given the use of its arrays. */
static bool may_use_gpus(const handle *agent, gpu_use use)
{
    const agent_handle *self = (const agent_handle *)agent;
    return FAR_UNLIKELY(use.libraries | self->use.libraries) && self->follows_streams;
}

/* Blocks that are numbers may lie in any region, so the library says which GPUs those are on. */
static gpu_use use_of(const handle *agent, far_transfer *native, gpu_use use)
{
    far_transfer_info info = FAR_INIT(info);
    if (!may_use_gpus(agent, use) || far_transfer_describe(native, &info) != FAR_OK)
        return (gpu_use){0};
    gpu_use_add(&use, (gpu_use){info.gpus, ((const agent_handle *)agent)->use.libraries});
    return use;
}

/* Ends the call that made `native`. On entry `transfer->use` covers only the transfer's arrays. */
static bool finish(transfer_handle *transfer, library_call *making, far_status status,
                   far_transfer *native, const settings *taken)
{
    call_end(making);
    if (status != FAR_OK)
        return raise_status(status) != NULL;
    gate_open(&transfer->base.own, native);
    transfer->use = use_of(transfer->base.agent, native, transfer->use);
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

/* Null if the index is out of bounds, which the library will find. */
static const layout *layout_at(const side *end, size_t position)
{
    const list_handle *list = (list_handle *)end->list;
    uint64_t index = list->layout_count == 1 ? 0 : indices_at(&end->picks, position);
    return index < list->layout_count ? &list->layouts[index] : NULL;
}

static bool check_layouts(const side *local, const side *remote, size_t count)
{
    size_t ours = ((list_handle *)local->list)->layout_count;
    size_t theirs = ((list_handle *)remote->list)->layout_count;
    if (!ours || !theirs)
        return true;
    for (size_t i = 0; i < (ours == 1 && theirs == 1 ? far_min(count, 1) : count); i++) {
        const layout *here = layout_at(local, i);
        const layout *there = layout_at(remote, i);
        if (here && there && !layouts_check(here, there, i))
            return false;
    }
    return true;
}

static bool pair_picks(pairing *pairs, far_operation operation, const side *local,
                       const side *remote, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        pair_end ours;
        pair_end theirs;
        if (!list_pair_end((list_handle *)local->list, indices_at(&local->picks, i), &ours) ||
            !list_pair_end((list_handle *)remote->list, indices_at(&remote->picks, i), &theirs) ||
            !pairing_add(pairs, operation, ours, theirs))
            return false;
    }
    return true;
}

/* Makes a list of runs whose blocks came from `like`. It needs no GIL. */
static far_status list_runs(const handle *like, const handle *peer, const far_run *runs,
                            size_t count, far_list **list)
{
    far_list_info info = FAR_INIT(info);
    FAR_TRY(far_list_describe(native_of(like), &info));
    return far_list_create_runs(native_of(like->agent), native_of(peer),
                                far_kind_is_storage(info.kind) ? info.kind : FAR_KIND_KEYED, runs,
                                count, list);
}

/* Where a list has strided arrays, the pairs become two lists of runs. */
static bool make_from_runs(transfer_handle *transfer, far_operation operation, handle *const *lists,
                           const pairing *pairs, const settings *wanted)
{
    library_call call;
    handle *peers[2];
    for (size_t i = 0; i < 2; i++)
        peers[i] = ((list_handle *)lists[i])->peer;
    if (!CALL_BEGIN(&call, false, lists[0]->agent, lists[0], lists[1], peers[0], peers[1],
                    wanted->queue))
        return false;
    far_list *made[2] = {0};
    far_transfer *native = NULL;
    far_status status = FAR_OK;
    for (size_t i = 0; i < 2 && status == FAR_OK; i++)
        status =
            list_runs(lists[i], peers[i], i ? pairs->remote : pairs->local, pairs->count, &made[i]);
    if (status == FAR_OK)
        status = far_transfer_make(operation, made[0], NULL, made[1], NULL, pairs->blocks,
                                   &wanted->options, &native);
    for (size_t i = 0; i < 2 && made[i]; i++)
        (void)far_list_release(made[i]); /* cannot fail; the transfer keeps both */
    transfer->block_ends = Py_XNewRef(pairs->ends);
    return finish(transfer, &call, status, native, wanted);
}

static bool make_strided(transfer_handle *transfer, far_operation operation, const side *local,
                         const side *remote, size_t count, const settings *wanted)
{
    pairing pairs = {0};
    bool made = pair_picks(&pairs, operation, local, remote, count) &&
                make_from_runs(transfer, operation, (handle *[]){local->list, remote->list}, &pairs,
                               wanted);
    pairing_close(&pairs);
    return made;
}

static bool make(transfer_handle *transfer, far_operation operation, side *local, side *remote,
                 settings *wanted)
{
    size_t count;
    library_call call;
    transfer->use = ((list_handle *)local->list)->use;
    gpu_use_add(&transfer->use, ((list_handle *)remote->list)->use);
    if (!count_pairs(local, remote, &count) || !check_layouts(local, remote, count) ||
        !indices_match(&local->picks, &remote->picks) || !transfer_prepare(transfer, wanted))
        return false;
    if (FAR_UNLIKELY(((list_handle *)local->list)->views || ((list_handle *)remote->list)->views))
        return make_strided(transfer, operation, local, remote, count, wanted);
    if (!CALL_BEGIN(&call, count > FEW_INDICES, local->list, remote->list, wanted->queue))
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
        transfer = transfer_new(agent);
    if (transfer && !make(transfer, operation, &local, &remote, &options))
        Py_CLEAR(transfer);
    indices_close(&remote.picks);
    indices_close(&local.picks);
    settings_close(&options);
    return (PyObject *)transfer;
}

/* The arguments of a transfer that is made in one step. */
typedef struct transfer_args {
    handle *agent;
    handle *peer;
    far_operation operation;
    rows local;
    rows remote;
    pairing pairs; /* empty unless a side has strided arrays */
    gpu_use use;   /* of both sides */
    settings settings;
} transfer_args;

/* The library takes no keys for the local side of such a transfer, but it does for a list. */
static bool check_local_keys(const transfer_args *self)
{
    if (!handle_usable(self->agent))
        return false;
    far_list *trial;
    far_status status = far_list_create(native_of(self->agent), NULL, FAR_KIND_KEYED,
                                        self->local.data, self->local.count, &trial);
    if (status == FAR_OK)
        status = far_list_release(trial);
    return status == FAR_OK || raise_status(status);
}

static bool pair_rows(transfer_args *self)
{
    for (size_t i = 0; i < self->local.count; i++) {
        pair_end local = {.block = ((const far_block *)self->local.data)[i]};
        pair_end remote = {.block = ((const far_block *)self->remote.data)[i]};
        if (!views_find(self->local.views, i, &local.view) ||
            !views_find(self->remote.views, i, &remote.view) ||
            !pairing_add(&self->pairs, self->operation, local, remote))
            return false;
    }
    return true;
}

/* `given` holds local, peer, remote and the settings. Close `self` even after a failure. */
static bool transfer_args_in(transfer_args *self, PyObject *agent, far_operation operation,
                             PyObject *const *given)
{
    self->agent = (handle *)agent;
    self->operation = operation;
    rows_init(&self->local);
    rows_init(&self->remote);
    self->pairs = (pairing){0};
    self->local.keep = operation == FAR_READ ? KEEP_TARGETS : KEEP_SOURCES;
    if (!settings_in(&self->settings, self->agent, given + 3) ||
        !handle_in(given[1], "peer", &peer_class, self->agent, true, &self->peer))
        return false;
    self->local.agent = self->remote.agent = self->agent;
    self->remote.peer = self->peer;
    if (!rows_in(&self->local, given[0], "local", false) ||
        !rows_in(&self->remote, given[2], "remote", false))
        return false;
    if (self->local.count != self->remote.count)
        return REFUSE(FAR_ERR_MISMATCH, "%zu local blocks cannot be paired with %zu remote ones",
                      self->local.count, self->remote.count);
    if (far_kind_is_storage(self->local.kind))
        return REFUSE(FAR_ERR_INVALID,
                      "a file or an object can only be the remote side of a transfer");
    if (self->local.kind == FAR_KIND_KEYED && !check_local_keys(self))
        return false;
    for (size_t i = 0; self->local.layouts && self->remote.layouts && i < self->local.count; i++)
        if (!layouts_check(&self->local.layouts[i], &self->remote.layouts[i], i))
            return false;
    if (FAR_UNLIKELY(self->local.views || self->remote.views) && !pair_rows(self))
        return false;
    self->use = self->local.use;
    gpu_use_add(&self->use, self->remote.use);
    if (!self->local.count) /* a lone notification may tell the peer to use any region */
        self->use = ((agent_handle *)agent)->use;
    /* Only a region keeps the object behind a bare address alive. */
    if (!self->local.holds || (size_t)PyList_Size(self->local.holds) != self->local.count)
        self->settings.options.flags |= FAR_TRANSFER_REGISTERED_ONLY;
    return rows_kind(&self->remote, &self->settings.options.remote_kind);
}

static void transfer_args_close(transfer_args *self)
{
    if (FAR_UNLIKELY(self->local.views || self->remote.views))
        pairing_close(&self->pairs);
    rows_close(&self->remote);
    rows_close(&self->local);
    settings_close(&self->settings);
}

static bool has_many_blocks(const transfer_args *self)
{
    return far_max(self->local.count, self->pairs.count) > FEW_BLOCKS;
}

static far_status create(const transfer_args *self, far_transfer **native)
{
    if (FAR_UNLIKELY(self->pairs.ends))
        return far_transfer_create_runs(native_of(self->agent), self->operation, self->pairs.local,
                                        native_of(self->peer), self->pairs.remote,
                                        self->pairs.count, &self->settings.options, native);
    return far_transfer_create(native_of(self->agent), self->operation, self->local.data,
                               native_of(self->peer), self->remote.data, self->local.count,
                               &self->settings.options, native);
}

static bool create_object(transfer_handle *transfer, transfer_args *asked)
{
    library_call call;
    transfer->holds = Py_XNewRef(asked->local.holds);
    transfer->held_bytes = asked->local.held_bytes;
    transfer->block_ends = Py_XNewRef(asked->pairs.ends);
    transfer->use = asked->use;
    if (!transfer_prepare(transfer, &asked->settings) ||
        !CALL_BEGIN(&call, has_many_blocks(asked), asked->agent, asked->peer,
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
    transfer_args asked;
    transfer_handle *transfer = NULL;
    if (transfer_args_in(&asked, self, operation, given + 1))
        transfer = transfer_new((handle *)self);
    if (transfer && !create_object(transfer, &asked))
        Py_CLEAR(transfer);
    transfer_args_close(&asked);
    return (PyObject *)transfer;
}

/* Creates the transfer, and on success returns with the GIL released. Finding streams needs the
 * GIL, so a transfer of few blocks that may have streams is created while the GIL is held. */
static bool begin_run(const transfer_args *asked, library_call *call, far_status *status,
                      far_transfer **native, streams *after)
{
    const stream_choice *order = &asked->settings.order;
    bool finds = order->kind == NAMED_STREAM || may_use_gpus(asked->agent, asked->use);
    after->count = 0;
    if (!CALL_BEGIN(call, !finds || has_many_blocks(asked), asked->agent, asked->peer))
        return false;
    *status = create(asked, native);
    call_leave_gates(call);
    if (!finds)
        return true;
    call_end(call);
    if (*status == FAR_OK &&
        !streams_find(after, order, use_of(asked->agent, *native, asked->use))) {
        (void)far_transfer_release(*native); /* cannot fail for one that was never posted */
        return false;
    }
    call->thread = PyEval_SaveThread();
    return true;
}

/* No other thread knows this transfer, so it needs no Python object. A short transfer releases the
 * GIL only once. */
static PyObject *run(const transfer_args *asked)
{
    if (asked->settings.queue)
        return raise_text(FAR_ERR_INVALID, "a call that waits for its transfer takes no queue");
    library_call call;
    far_status status;
    far_transfer *native = NULL;
    streams after;
    if (!begin_run(asked, &call, &status, &native, &after))
        return NULL;
    if (status == FAR_OK)
        status = transfer_post(native, &after);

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
        if (native)
            transfer_add_progress_to_error(native, asked->pairs.ends);
        call.thread = PyEval_SaveThread();
    }
    if (native)
        (void)far_transfer_release(native);
    call_end(&call);
    return status == FAR_OK ? Py_NewRef(Py_None) : NULL;
}

static PyObject *parse_and_run(PyObject *agent, far_operation operation, PyObject *const *given)
{
    transfer_args asked;
    PyObject *result = transfer_args_in(&asked, agent, operation, given) ? run(&asked) : NULL;
    transfer_args_close(&asked);
    return result;
}

PyObject *agent_read(PyObject *self, PARAMETERS)
{
    static signature wanted = {"read", 3, 3, .names = {"local", "peer", "remote", SETTING_NAMES}};
    PyObject *given[3 + SETTINGS] = {0};
    return parse(&wanted, ARGUMENTS, given) ? parse_and_run(self, FAR_READ, given) : NULL;
}

PyObject *agent_write(PyObject *self, PARAMETERS)
{
    static signature wanted = {"write", 3, 3, .names = {"local", "peer", "remote", SETTING_NAMES}};
    PyObject *given[3 + SETTINGS] = {0};
    return parse(&wanted, ARGUMENTS, given) ? parse_and_run(self, FAR_WRITE, given) : NULL;
}

/* A transfer of no blocks, since the library's own call has a wait that no signal could end. */
PyObject *agent_notify(PyObject *self, PARAMETERS)
{
    static signature wanted = {"notify", 2, 2, .names = {"peer", "message", "timeout", "stream"}};
    PyObject *given[4] = {0};
    PyObject *none = parse(&wanted, ARGUMENTS, given) ? PyTuple_New(0) : NULL;
    if (!none)
        return NULL;
    PyObject *all[3 + SETTINGS] = {none, given[0], none};
    all[3 + SETTING_NOTIFICATION] = given[1];
    all[3 + SETTING_TIMEOUT] = given[2];
    all[3 + SETTING_STREAM] = given[3];
    PyObject *result = parse_and_run(self, FAR_WRITE, all);
    Py_DECREF(none);
    return result;
}
