#include "agent.h"

#include "arguments.h"
#include "list.h"
#include "queue.h"
#include "unfinished.h"
#include "weights.h"
#include "window.h"

static far_dlist agents = {&agents, &agents};

PyObject *options_describe(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    PyObject *list = PyList_New(0);
    far_option_info info = FAR_INIT(info);
    for (size_t i = 0; list && far_option_describe(NULL, i, &info) == FAR_OK; i++)
        append_or_drop(&list, record_out(OPTION_INFO, "(sssss)", info.name, info.variable,
                                         info.type, info.preset, info.help));
    return list;
}

bool agent_options_in(PyObject *texts, far_agent_options *options)
{
    for (Py_ssize_t i = 0; i < PyList_Size(texts); i++) {
        const char *name;
        const char *text;
        if (!PyArg_ParseTuple(PyList_GetItem(texts, i), "yy", &name, &text))
            return false;
        far_status status = far_option_parse(options, name, text);
        if (status != FAR_OK)
            return raise_status(status) != NULL;
    }
    return true;
}

static bool start(agent_handle *self, const char *name, const far_agent_options *options)
{
    far_agent *native;
    far_agent_info info = FAR_INIT(info);
    PyThreadState *thread = PyEval_SaveThread();
    far_status status = far_agent_create(name, options, &native);
    PyEval_RestoreThread(thread);
    if (status == FAR_OK) {
        gate_open(&self->base.own, native);
        status = far_queue_create(native, &self->completions);
    }
    if (status == FAR_OK)
        status = far_agent_describe(native, &info);
    if (status != FAR_OK)
        return raise_status(status) != NULL;
    self->name = text_out(info.name);
    self->incarnation = info.incarnation;
    self->timeout = info.options->timeout;
    far_dlist_append(&agents, &self->base.link);
    return self->name != NULL;
}

static PyObject *create(PyTypeObject *Py_UNUSED(type), PyObject *arguments, PyObject *keywords)
{
    agent_handle *self = (agent_handle *)handle_new(&agent_class, NULL);
    if (!self)
        return NULL;
    self->follows_streams = true;
    far_dlist_init(&self->unfinished);
    far_dlist_init(&self->regions);
    far_dlist_init(&self->peers);

    PyObject *given_name;
    PyObject *texts;
    PyObject *name_bytes = NULL;
    const char *name = NULL;
    far_agent_options options = FAR_INIT(options);
    PyObject *sorted =
        call_helper("farcopy._options", "sort_arguments", "(NOO)", options_describe(NULL, NULL),
                    arguments, keywords ? keywords : Py_None);
    if (!sorted || !PyArg_ParseTuple(sorted, "OO!", &given_name, &PyList_Type, &texts) ||
        !text_in(given_name == Py_None ? NULL : given_name, "name", &name_bytes, &name) ||
        !agent_options_in(texts, &options) || !start(self, name, &options))
        Py_CLEAR(self);
    Py_XDECREF(name_bytes);
    Py_XDECREF(sorted);
    return (PyObject *)self;
}

static far_status destroy(void *native)
{
    return far_agent_destroy(native);
}

static bool finish(handle *self)
{
    return unfinished_await(self, false);
}

/* Transfers keep their agent alive, so a dropped agent has some only in a reference cycle. */
static void dropped(handle *self)
{
    (void)finish(self);
}

/* Waits only for dropped transfers. The program can see how the others have ended, and may be
 * closing the agent to end a wait for one. */
static PyObject *close_agent(PyObject *object, PyObject *Py_UNUSED(unused))
{
    handle *self = (handle *)object;
    return none_if(handle_close_after(self, unfinished_await(self, true)));
}

static void retire_all(far_dlist *records)
{
    while (!far_dlist_empty(records))
        owned_retire(FAR_CONTAINER(records->next, owned, link));
}

static void drop_references(handle *base)
{
    agent_handle *self = (agent_handle *)base;
    retire_all(&self->regions);
    retire_all(&self->peers);
}

static void deallocating(handle *base)
{
    agent_handle *self = (agent_handle *)base;
    Py_CLEAR(self->name);
    if (self->completions)
        (void)far_queue_release(self->completions); /* fails only in a forked child */
}

static int traverse(PyObject *object, visitproc visit, void *arg)
{
    FAR_DLIST_EACH (link, &((agent_handle *)object)->regions) {
        const owned *region = FAR_CONTAINER(link, owned, link);
        Py_VISIT(region->memory.view.obj);
        Py_VISIT(region->owner);
    }
    return 0;
}

/* Waits for the work of every agent before any is closed, since one may be another's peer. */
static bool finish_all(void)
{
    PyObject *list = PyList_New(0);
    FAR_DLIST_EACH (link, &agents) {
        handle *agent = FAR_CONTAINER(link, handle, link);
        ((agent_handle *)agent)->exiting = true;
        if (list)
            append_or_drop(&list, Py_NewRef((PyObject *)agent));
    }
    bool finished = list != NULL;
    for (Py_ssize_t i = 0; finished && i < PyList_Size(list); i++)
        finished = finish((handle *)PyList_GetItem(list, i));
    Py_XDECREF(list);
    return finished;
}

/* Peers must not write into a process that is taking its objects apart. */
PyObject *agents_close(PyObject *module, PyObject *wait)
{
    values_note_exit();
    if (wait == Py_True && !finish_all())
        PyErr_WriteUnraisable(module);
    handles_close(&agents, unfinished_report);
    members_close();
    Py_RETURN_NONE;
}

/* A dictionary of strings sets off no collection once it exists, so the agent stays open. */
static bool fill_options(PyObject *dictionary, far_agent *agent)
{
    far_option_info info = FAR_INIT(info);
    for (size_t i = 0; far_agent_option(agent, i, &info) == FAR_OK; i++) {
        PyObject *value = text_out(info.value);
        bool stored = value && PyDict_SetItemString(dictionary, info.name, value) == 0;
        Py_XDECREF(value);
        if (!stored)
            return false;
    }
    return true;
}

static PyObject *describe(PyObject *object, PyObject *Py_UNUSED(unused))
{
    agent_handle *self = (agent_handle *)object;
    PyObject *options = PyDict_New();
    PyObject *described = NULL;
    if (options && handle_usable(&self->base)) {
        far_agent_info info = FAR_INIT(info);
        far_status status = far_agent_describe(native_of(&self->base), &info);
        if (status != FAR_OK)
            raise_status(status);
        else if (fill_options(options, native_of(&self->base)))
            described =
                record_out(AGENT_INFO, "(OKOKKKKKKKKKK)", self->name, info.incarnation, options,
                           info.regions, info.peers, info.sessions, info.transfers_done,
                           info.transfers_failed, info.bytes_done, info.notifications_received,
                           info.notifications_dropped, info.workers, info.bytes_served);
    }
    Py_XDECREF(options);
    return described;
}

static PyObject *paths(PyObject *self, PyObject *Py_UNUSED(unused))
{
    PyObject *list = PyList_New(0);
    for (size_t i = 0; list; i++) {
        library_call call;
        if (!CALL_BEGIN(&call, true, (handle *)self)) {
            Py_CLEAR(list);
            break;
        }
        char name[64];
        char backend[64];
        far_path_info info = FAR_INIT(info);
        far_status status = far_agent_path(native_of((handle *)self), i, &info);
        if (status == FAR_OK) { /* the agent and its strings may be freed after call_end */
            (void)snprintf(name, sizeof name, "%s", info.name);
            (void)snprintf(backend, sizeof backend, "%s", info.backend);
        }
        call_end(&call);
        if (status == FAR_ERR_NOT_FOUND)
            break;
        append_or_drop(&list, status != FAR_OK
                                  ? raise_status(status)
                                  : record_out(PATH_INFO, "(ssON)", name, backend,
                                               bool_out(info.available), text_out(info.detail)));
    }
    return list;
}

static PyObject *revoke_sessions(PyObject *self, PARAMETERS)
{
    static signature wanted = {"revoke", 1, 1, .names = {"name"}};
    PyObject *given = NULL;
    PyObject *bytes = NULL;
    PyObject *result = NULL;
    const char *name = NULL;
    library_call call;
    if (parse(&wanted, ARGUMENTS, &given) && text_in(given, "name", &bytes, &name) &&
        CALL_BEGIN(&call, true, (handle *)self)) {
        far_status status = far_agent_revoke(native_of((handle *)self), name);
        call_end(&call);
        result = status == FAR_OK ? Py_NewRef(Py_None) : raise_status(status);
    }
    Py_XDECREF(bytes);
    return result;
}

static far_status await_pins(void *agent, uint64_t timeout, void *Py_UNUSED(unused))
{
    return far_agent_wait_pinned(agent, timeout);
}

static PyObject *wait_pinned(PyObject *self, PARAMETERS)
{
    static signature wanted = {"wait_pinned", 0, 1, .names = {"timeout"}};
    PyObject *given = NULL;
    uint64_t timeout = FAR_FOREVER;
    far_status status = FAR_OK;
    if (!parse(&wanted, ARGUMENTS, &given) || !seconds_in(given, "timeout", &timeout) ||
        !handle_wait((handle *)self, await_pins, NULL, timeout, false, &status))
        return NULL;
    return status > FAR_PENDING ? raise_status(status) : Py_NewRef(bool_out(status == FAR_OK));
}

static PyObject *completions_descriptor(PyObject *self, PyObject *Py_UNUSED(unused))
{
    int number;
    far_status status = far_queue_descriptor(((agent_handle *)self)->completions, &number);
    return status == FAR_OK ? PyLong_FromLong(number) : raise_status(status);
}

/* Returns the `id` of some transfers that have ended. Their objects may have been freed since. */
static PyObject *take_completions(PyObject *self, PyObject *Py_UNUSED(unused))
{
    far_event events[256];
    size_t count = 0;
    (void)far_queue_wait(((agent_handle *)self)->completions, events, FAR_COUNT(events), 0, &count);
    PyObject *list = PyList_New(0);
    for (size_t i = 0; list && i < count; i++)
        append_or_drop(&list, PyLong_FromUnsignedLongLong(events[i].tag));
    return list;
}

static PyObject *get_name(PyObject *self, void *Py_UNUSED(unused))
{
    return Py_NewRef(((agent_handle *)self)->name);
}

static PyObject *get_follows(PyObject *self, void *Py_UNUSED(unused))
{
    return PyBool_FromLong(((agent_handle *)self)->follows_streams);
}

static int set_follows(PyObject *self, PyObject *value, void *Py_UNUSED(unused))
{
    if (!value || !PyBool_Check(value)) {
        PyErr_SetString(PyExc_TypeError, "follows_streams must be True or False");
        return -1;
    }
    ((agent_handle *)self)->follows_streams = value == Py_True;
    return 0;
}

static PyObject *represent(PyObject *self)
{
    return PyUnicode_FromFormat("<farcopy.Agent %R>", ((agent_handle *)self)->name);
}

#define REGION_KEYWORDS                                                                            \
    "kind=0, remote_read=True, remote_write=True, read_only=False, owner=None, stream=None"
#define FILE_KEYWORDS "offset=0, length=None, id=None, read_only=False"

static PyMethodDef methods[] = {
    PLAIN_METHOD("close", close_agent, "Lets its dropped transfers end, and then stops it."),
    PLAIN_METHOD("release", handle_close_method, "Cancels all of its work, and stops it."),
    PLAIN_METHOD("describe", describe, "Its options and counters."),
    PLAIN_METHOD("paths", paths, "Probes each path."),
    METHOD("revoke", revoke_sessions, "($self, name)", "Ends the sessions of agents of this name."),
    METHOD("register", agent_register, "($self, memory, length=None, *, " REGION_KEYWORDS ")",
           "Registers a contiguous array, or `length` bytes at an address."),
    METHOD("register_blocks", agent_register_blocks, "($self, blocks, *, " REGION_KEYWORDS ")",
           "Registers each block as a region, or none."),
    METHOD("deregister", agent_deregister, "($self, regions)", "Deregisters many regions at once."),
    METHOD("wait_pinned", wait_pinned, "($self, timeout=None)",
           "Waits until its large regions are pinned for RDMA cards."),
    METHOD("register_file", agent_register_file, "($self, file, *, " FILE_KEYWORDS ")",
           "Registers a range of an open file."),
    METHOD("open_file", agent_open_file,
           "($self, path, *, " FILE_KEYWORDS
           ", create=False, direct=False, sync=False, noatime=False, mode=None)",
           "Registers a range of a file by its path."),
    METHOD("register_object", agent_register_object, "($self, bucket, key, *, " FILE_KEYWORDS ")",
           "Registers a range of an object, which need not exist."),
    METHOD("query_objects", agent_query_objects, "($self, bucket, keys, *, timeout=None)",
           "Looks up many keys at once."),
    METHOD("metadata", agent_metadata, "($self, regions=None, *, stream=None)",
           "A blob that lets its holder reach this agent. It is a credential."),
    METHOD("add_peer", agent_add_peer, "($self, metadata)", "Loads another agent's blob."),
    METHOD("find_peer", agent_find_peer, "($self, name)", "The newest peer of this name."),
    METHOD("create_list", agent_create_list, "($self, blocks, peer=None, *, kind=0)",
           "Checks blocks or runs ahead of time."),
    METHOD("make_transfer", agent_make_transfer,
           "($self, operation, local, local_indices, remote, remote_indices, **options)",
           "Pairs blocks of two lists by index."),
    METHOD("create_transfer", agent_create_transfer,
           "($self, operation, local, peer, remote, **options)", "Pairs blocks in one step."),
    METHOD("read", agent_read, "($self, local, peer, remote, **options)",
           "Copies the remote blocks to the local ones, and waits."),
    METHOD("write", agent_write, "($self, local, peer, remote, **options)",
           "Copies the local blocks to the remote ones, and waits."),
    METHOD("notify", agent_notify, "($self, peer, message, *, timeout=None, stream=None)",
           "Sends a notification alone, and waits until the peer has it."),
    METHOD("post_notification", agent_post_notification, "($self, peer, message, *, stream=None)",
           "Sends a notification in the background. It arrives once, and in order."),
    METHOD("flush_notifications", agent_flush_notifications, "($self, peer, timeout=None)",
           "Waits until the peer has all that was posted to it. False if the time ran out."),
    PLAIN_METHOD("queue", agent_queue, "The queue where notifications arrive."),
    PLAIN_METHOD("create_queue", agent_create_queue, "Makes a queue for the ends of transfers."),
    METHOD("rails", agent_rails, "($self, peer=None)", "The network links to one peer, or to all."),
    PLAIN_METHOD("metrics", agent_metrics, "Counters and rails in Prometheus's text format."),
    METHOD("listen", agent_listen, "($self, port=0, *, host=None, token=None, receives=False)",
           "Serves this agent's metadata by host and port."),
    METHOD("create_group", agent_create_group, "($self, rank, size, allgather, *, timeout=None)",
           "Collective: makes a world group through the program's all-gather."),
    METHOD("join_group", agent_join_group, "($self, rendezvous=None, *, token=None, timeout=None)",
           "Collective: makes the world group of a launcher's processes."),
    PLAIN_METHOD("_ends_descriptor", completions_descriptor, "For _asyncio."),
    PLAIN_METHOD("_take_ends", take_completions, "For _asyncio."),
    {0},
};

static PyGetSetDef properties[] = {
    {"name", get_name, NULL, "What peers call it.", NULL},
    {"follows_streams", get_follows, set_follows,
     "Whether its work follows the current CUDA streams where none is named.", NULL},
    {0},
};

handle_class agent_class = {
    .name = "farcopy.Agent",
    .when_closed = "the agent is closed",
    .bytes = sizeof(agent_handle),
    .slots =
        (PyType_Slot[]){
            {Py_tp_doc, "Agent(name=None, **options)\n--\n\nOwns regions, peers and threads."},
            {Py_tp_new, create},
            {Py_tp_repr, represent},
            {Py_tp_methods, methods},
            {Py_tp_getset, properties},
            {0},
        },
    .free = destroy,
    .finish = finish,
    .dropped = dropped,
    .drop_references = drop_references,
    .deallocating = deallocating,
    .traverse = traverse,
};
