/* The class farcopy.Group. */
#include "agent.h"
#include "arguments.h"
#include "window.h"

bool rank_in(PyObject *object, const char *what, uint32_t *rank)
{
    int number = 0;
    if (!object)
        return true;
    if (!int_in(object, what, &number))
        return false;
    *rank = (uint32_t)number;
    return true;
}

static bool options_in(PyObject *timeout, far_group_options *options)
{
    options->interrupted = call_interrupted;
    if (!seconds_in(timeout, "timeout", &options->timeout))
        return false;
    if (timeout) /* zero would ask for no limit */
        options->timeout = far_max(options->timeout, 1);
    return true;
}

/* Ends the call that made `native`, and takes the reference to `group`. */
static PyObject *finish(handle *group, library_call *making, far_status status, far_group *native)
{
    bool made = call_finish(making, status);
    if (status == FAR_OK)
        gate_open(&group->own, native);
    if (!made)
        Py_CLEAR(group);
    return (PyObject *)group;
}

struct gathering {
    library_call call;
    handle *agent;
    PyObject *function;
    uint32_t size;
};

/* The caller's function may block forever, so it runs outside the agent's gate. If the agent is
 * closed meanwhile, its completion queue keeps its struct allocated until the library returns. */
static int gather_in_python(void *context, const void *own, void *all, size_t length)
{
    struct gathering *gathering = context;
    call_end(&gathering->call);
    PyObject *parts = call_helper("farcopy._windows", "gather", "(Oy#I)", gathering->function, own,
                                  (Py_ssize_t)length, gathering->size);
    if (parts)
        memcpy(all, PyBytes_AsString(parts), length * gathering->size);
    Py_XDECREF(parts);
    if (parts && CALL_BEGIN(&gathering->call, true, gathering->agent))
        return 0;
    gathering->call.thread = PyEval_SaveThread();
    return 1;
}

PyObject *agent_create_group(PyObject *self, PARAMETERS)
{
    static signature wanted = {"create_group", 3, 3,
                               .names = {"rank", "size", "allgather", "timeout"}};
    PyObject *given[4] = {0};
    far_group_options options = FAR_INIT(options);
    struct gathering gathering = {.agent = (handle *)self};
    uint32_t rank = 0;
    if (!parse(&wanted, ARGUMENTS, given) || !rank_in(given[0], "rank", &rank) ||
        !rank_in(given[1], "size", &gathering.size) || !options_in(given[3], &options))
        return NULL;
    gathering.function = given[2];
    handle *group = handle_new(&group_class, gathering.agent);
    if (!group || !CALL_BEGIN(&gathering.call, true, gathering.agent)) {
        Py_XDECREF((PyObject *)group);
        return NULL;
    }
    far_group *native = NULL;
    far_status status = far_group_create(native_of(gathering.agent), rank, gathering.size,
                                         gather_in_python, &gathering, &options, &native);
    return finish(group, &gathering.call, status, native);
}

PyObject *agent_join_group(PyObject *self, PARAMETERS)
{
    static signature wanted = {"join_group", 0, 1, .names = {"rendezvous", "token", "timeout"}};
    PyObject *given[3] = {0};
    PyObject *rendezvous = NULL;
    PyObject *token = NULL;
    PyObject *result = NULL;
    handle *group = NULL;
    far_group_options options = FAR_INIT(options);
    library_call call;
    if (parse(&wanted, ARGUMENTS, given) &&
        text_in(given[0], "rendezvous", &rendezvous, &options.rendezvous) &&
        text_in(given[1], "token", &token, &options.token) && options_in(given[2], &options))
        group = handle_new(&group_class, (handle *)self);
    if (group && call_begin_interruptible(&call, (handle *)self)) {
        far_group *native = NULL;
        far_status status = far_group_join(native_of((handle *)self), &options, &native);
        result = finish(group, &call, status, native);
    } else {
        Py_XDECREF((PyObject *)group);
    }
    Py_XDECREF(token);
    Py_XDECREF(rendezvous);
    return result;
}

static PyObject *select_listed(handle *parent, PyObject *listed, uint32_t *ranks, size_t count)
{
    if (count > FAR_MAX_RANKS)
        return raise_text(FAR_ERR_LIMIT, "a group has at most %u ranks", FAR_MAX_RANKS);
    for (size_t i = 0; i < count; i++)
        if (!rank_in(PyTuple_GetItem(listed, (Py_ssize_t)i), "each rank", &ranks[i]))
            return NULL;
    handle *group = handle_new(&group_class, parent->agent);
    library_call call;
    if (!group || !CALL_BEGIN(&call, true, parent)) {
        Py_XDECREF((PyObject *)group);
        return NULL;
    }
    far_group *native = NULL;
    far_status status = far_group_select(native_of(parent), ranks, (uint32_t)count, &native);
    return finish(group, &call, status, native);
}

static PyObject *select_ranks(PyObject *self, PARAMETERS)
{
    static signature wanted = {"select", 1, 1, .names = {"ranks"}};
    PyObject *given = NULL;
    PyObject *listed = parse(&wanted, ARGUMENTS, &given) ? PySequence_Tuple(given) : NULL;
    if (!listed)
        return NULL;
    size_t count = (size_t)PyTuple_Size(listed);
    uint32_t *ranks = PyMem_Calloc(count + 1, sizeof *ranks);
    PyObject *group =
        ranks ? select_listed((handle *)self, listed, ranks, count) : PyErr_NoMemory();
    PyMem_Free(ranks);
    Py_DECREF(listed);
    return group;
}

static bool read_info(PyObject *self, far_group_info *info)
{
    if (!handle_usable((handle *)self))
        return false;
    far_status status = far_group_describe(native_of((handle *)self), info);
    return status == FAR_OK || raise_status(status);
}

static PyObject *describe(PyObject *self, PyObject *Py_UNUSED(unused))
{
    far_group_info info = FAR_INIT(info);
    if (!read_info(self, &info))
        return NULL;
    return record_out(GROUP_INFO, "(IIK)", info.rank, info.ranks, info.addresses_exchanged);
}

static PyObject *get_rank(PyObject *self, void *Py_UNUSED(unused))
{
    far_group_info info = FAR_INIT(info);
    return read_info(self, &info) ? PyLong_FromUnsignedLong(info.rank) : NULL;
}

static PyObject *get_size(PyObject *self, void *Py_UNUSED(unused))
{
    far_group_info info = FAR_INIT(info);
    return read_info(self, &info) ? PyLong_FromUnsignedLong(info.ranks) : NULL;
}

struct membership {
    handle *group;
    uint32_t rank;
    uint32_t world_rank;
};

static bool find_member(far_agent *agent, void *context, far_peer **peer)
{
    struct membership *asked = context;
    if (!handle_usable(asked->group))
        return false;
    far_status status =
        far_group_member(native_of(asked->group), asked->rank, &asked->world_rank, peer);
    /* A group keeps a peer even after its removal, which only shows when the peer is used. */
    far_transfer *trial;
    if (status == FAR_OK)
        status = far_transfer_create(agent, FAR_READ, NULL, *peer, NULL, 0, NULL, &trial);
    if (status == FAR_OK)
        status = far_transfer_release(trial);
    return status == FAR_OK || raise_status(status);
}

static PyObject *describe_member(PyObject *self, PARAMETERS)
{
    static signature wanted = {"member", 1, 1, .names = {"rank"}};
    PyObject *given = NULL;
    struct membership asked = {.group = (handle *)self};
    if (!parse(&wanted, ARGUMENTS, &given) || !rank_in(given, "rank", &asked.rank))
        return NULL;
    PyObject *peer = peer_look_up((agent_handle *)asked.group->agent, find_member, &asked);
    return peer ? record_out(MEMBER, "(IN)", asked.world_rank, peer) : NULL;
}

static bool gather(handle *group, const void *own, void *all, size_t length)
{
    library_call call;
    return call_begin_interruptible(&call, group) &&
           call_finish(&call, far_group_allgather(native_of(group), own, all, length));
}

static PyObject *allgather(PyObject *self, PARAMETERS)
{
    static signature wanted = {"allgather", 1, 1, .names = {"own", "stream"}};
    PyObject *given[2] = {0};
    far_group_info info = FAR_INIT(info);
    Py_buffer own;
    if (!parse(&wanted, ARGUMENTS, given) ||
        !streams_follow_all(((handle *)self)->agent, given[1]) || !read_info(self, &info) ||
        PyObject_GetBuffer(given[0], &own, PyBUF_SIMPLE) < 0)
        return NULL;
    char *all = PyMem_Calloc(info.ranks, (size_t)own.len);
    PyObject *list = NULL;
    if (!all)
        PyErr_NoMemory();
    else if (gather((handle *)self, own.buf, all, (size_t)own.len))
        list = PyList_New(0);
    for (uint32_t rank = 0; list && rank < info.ranks; rank++)
        append_or_drop(&list, PyBytes_FromStringAndSize(all + rank * own.len, own.len));
    PyMem_Free(all);
    PyBuffer_Release(&own);
    return list;
}

static PyObject *barrier(PyObject *self, PARAMETERS)
{
    static signature wanted = {"barrier", 0, 0, .names = {"stream"}};
    PyObject *given = NULL;
    return none_if(parse(&wanted, ARGUMENTS, &given) &&
                   streams_follow_all(((handle *)self)->agent, given) &&
                   gather((handle *)self, NULL, NULL, 0));
}

static far_status release(void *native)
{
    return far_group_release(native);
}

static PyMethodDef methods[] = {
    PLAIN_METHOD("describe", describe, "This rank, their number, and the addresses exchanged."),
    METHOD("member", describe_member, "($self, rank)", "A member's world rank, and its Peer."),
    METHOD("select", select_ranks, "($self, ranks)", "The group of these ranks, in this order."),
    METHOD("allgather", allgather, "($self, own, *, stream=None)",
           "Collective: the bytes of each rank."),
    METHOD("barrier", barrier, "($self, *, stream=None)", "Collective: waits for every rank."),
    METHOD("create_window", group_create_window, "($self, memory=None, *, stream=None)",
           "Collective: exposes an array."),
    METHOD("allocate_window", group_allocate_window, "($self, length)",
           "Collective: exposes new, zeroed host memory."),
    PLAIN_METHOD("create_dynamic_window", group_create_dynamic_window,
                 "Collective: makes a window with no memory yet."),
    PLAIN_METHOD("release", handle_close_method, "Its windows keep working."),
    {0},
};

static PyGetSetDef properties[] = {
    {"rank", get_rank, NULL, "This agent's.", NULL},
    {"size", get_size, NULL, "The number of ranks.", NULL},
    {0},
};

handle_class group_class = {
    .name = "farcopy.Group",
    .when_closed = "the group was released",
    .bytes = sizeof(handle),
    .slots =
        (PyType_Slot[]){
            {Py_tp_doc, "Ranks, each of them an agent."},
            {Py_tp_methods, methods},
            {Py_tp_getset, properties},
            {0},
        },
    .free = release,
};
