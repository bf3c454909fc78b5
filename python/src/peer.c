/* Metadata and Peer. */
#include "agent.h"
#include "arguments.h"

/* This function keeps the GIL, so that none of the regions can be closed meanwhile. */
static PyObject *partial_metadata(handle *agent, PyObject *regions, far_region **natives)
{
    size_t count = (size_t)PyTuple_Size(regions);
    for (size_t i = 0; i < count; i++) {
        handle *region;
        if (!handle_in(PyTuple_GetItem(regions, (Py_ssize_t)i), "each of `regions`", &region_class,
                       agent, false, &region) ||
            !handle_usable(region))
            return NULL;
        natives[i] = native_of(region);
    }
    if (!handle_usable(agent))
        return NULL;
    void *blob;
    size_t length;
    far_status status = far_agent_metadata(native_of(agent), natives, count, &blob, &length);
    return status == FAR_OK ? blob_out(blob, length) : raise_status(status);
}

PyObject *agent_metadata(PyObject *self, PARAMETERS)
{
    static signature wanted = {"metadata", 0, 1, .names = {"regions", "stream"}};
    handle *agent = (handle *)self;
    PyObject *given[2] = {0};
    if (!parse(&wanted, ARGUMENTS, given) || !streams_follow_all(agent, given[1]))
        return NULL;
    if (!given[0]) {
        library_call call;
        void *blob;
        size_t length;
        if (!CALL_BEGIN(&call, true, agent))
            return NULL;
        far_status status = far_agent_metadata(native_of(agent), NULL, 0, &blob, &length);
        call_end(&call);
        return status == FAR_OK ? blob_out(blob, length) : raise_status(status);
    }

    PyObject *regions = PySequence_Tuple(given[0]);
    if (!regions)
        return NULL;
    far_region **natives = PyMem_Calloc((size_t)PyTuple_Size(regions) + 1, sizeof(far_region *));
    PyObject *blob = natives ? partial_metadata(agent, regions, natives) : PyErr_NoMemory();
    PyMem_Free(natives);
    Py_DECREF(regions);
    return blob;
}

static owned *record_of(agent_handle *agent, const far_peer *native)
{
    FAR_DLIST_EACH (link, &agent->peers) {
        owned *record = FAR_CONTAINER(link, owned, link);
        if (record->gate.native == native)
            return record;
    }
    return NULL;
}

/* Waits for another thread that is removing the record's peer. */
static void await_removal(owned *record)
{
    PyObject *peer = Py_NewRef((PyObject *)record->object); /* that thread holds it too */
    gate_await_close(&record->gate);
    if (record->gate.state == CLOSED)
        owned_retire(record);
    Py_DECREF(peer);
}

static bool open_record(agent_handle *agent, owned *record, far_peer *native)
{
    far_peer_info info = FAR_INIT(info);
    far_status status = far_peer_describe(native, &info);
    if (status != FAR_OK)
        return raise_status(status) != NULL;
    record->incarnation = info.incarnation;
    record->name = text_out(info.name);
    if (!record->name)
        return false;
    gate_open(&record->gate, native);
    far_dlist_append(&agent->peers, &record->link);
    return true;
}

/* The library may answer with a handle that Python already has,
 * so the GIL is kept: no removal can then begin between the answer and the look at the records. */
PyObject *peer_look_up(agent_handle *agent, peer_finder *find, void *context)
{
    owned_handle *fresh = owned_new(&peer_class, &agent->base);
    PyObject *found = NULL;
    while (fresh && handle_usable(&agent->base)) {
        far_peer *native;
        if (!find(native_of(&agent->base), context, &native))
            break;
        owned *record = record_of(agent, native);
        if (record && record->gate.state != OPEN) {
            await_removal(record);
            continue;
        }
        if (record && !record->object)
            owned_adopt(fresh, record);
        if (record)
            found = Py_NewRef((PyObject *)record->object);
        else if (open_record(agent, fresh->owned, native))
            found = Py_NewRef((PyObject *)fresh);
        break;
    }
    Py_XDECREF((PyObject *)fresh);
    return found;
}

static bool add_blob(far_agent *agent, void *context, far_peer **peer)
{
    const Py_buffer *blob = context;
    far_status status = far_peer_add(agent, blob->buf, (size_t)blob->len, peer);
    return status == FAR_OK || raise_status(status);
}

static bool find_name(far_agent *agent, void *name, far_peer **peer)
{
    far_status status = far_peer_find(agent, name, peer);
    return status == FAR_OK || raise_status(status);
}

PyObject *agent_add_peer(PyObject *self, PARAMETERS)
{
    static signature wanted = {"add_peer", 1, 1, .names = {"metadata"}};
    PyObject *given = NULL;
    Py_buffer blob;
    if (!parse(&wanted, ARGUMENTS, &given) || PyObject_GetBuffer(given, &blob, PyBUF_SIMPLE) < 0)
        return NULL;
    PyObject *peer = peer_look_up((agent_handle *)self, add_blob, &blob);
    PyBuffer_Release(&blob);
    return peer;
}

PyObject *agent_find_peer(PyObject *self, PARAMETERS)
{
    static signature wanted = {"find_peer", 1, 1, .names = {"name"}};
    PyObject *given = NULL;
    PyObject *bytes = NULL;
    const char *name = NULL;
    if (!parse(&wanted, ARGUMENTS, &given) || !text_in(given, "name", &bytes, &name))
        return NULL;
    PyObject *peer = peer_look_up((agent_handle *)self, find_name, (void *)name);
    Py_XDECREF(bytes);
    return peer;
}

static PyObject *get_name(PyObject *self, void *Py_UNUSED(unused))
{
    return Py_NewRef(((owned_handle *)self)->owned->name);
}

static PyObject *describe(PyObject *self, PyObject *Py_UNUSED(unused))
{
    if (!handle_usable((handle *)self))
        return NULL;
    far_peer_info info = FAR_INIT(info);
    far_status status = far_peer_describe(native_of((handle *)self), &info);
    if (status != FAR_OK)
        return raise_status(status);
    return record_out(PEER_INFO, "(NKK)", get_name(self, NULL), info.incarnation, info.regions);
}

static PyObject *regions(PyObject *self, PyObject *Py_UNUSED(unused))
{
    far_region_info *infos = NULL;
    size_t capacity = 0;
    size_t count = 16;
    far_status status = FAR_OK;
    if (!handle_usable((handle *)self))
        return NULL;
    while (status == FAR_OK && count > capacity) {
        PyMem_Free(infos);
        infos = PyMem_Calloc(capacity = count, sizeof *infos);
        if (!infos)
            return PyErr_NoMemory();
        infos->size = sizeof *infos;
        status = far_peer_regions(native_of((handle *)self), infos, capacity, &count);
    }
    PyObject *list = status == FAR_OK ? PyList_New(0) : raise_status(status);
    for (size_t i = 0; list && i < count; i++)
        append_or_drop(&list,
                       region_info_out(&infos[i], ((owned_handle *)self)->owned->incarnation));
    PyMem_Free(infos);
    return list;
}

static PyObject *represent(PyObject *self)
{
    return PyUnicode_FromFormat("<farcopy.Peer %R>", ((owned_handle *)self)->owned->name);
}

static far_status remove_peer(void *native)
{
    return far_peer_remove(native);
}

static PyObject *forget_regions(PyObject *self, PyObject *Py_UNUSED(unused))
{
    if (!handle_usable((handle *)self))
        return NULL;
    far_status status = far_peer_forget(native_of((handle *)self));
    return status == FAR_OK ? Py_NewRef(Py_None) : raise_status(status);
}

static PyMethodDef methods[] = {
    PLAIN_METHOD("forget", forget_regions, "Forgets its regions, and keeps its connections."),
    PLAIN_METHOD("describe", describe, "Its name, incarnation and number of regions."),
    PLAIN_METHOD("regions", regions, "Its regions, oldest first."),
    PLAIN_METHOD("remove", handle_close_method, "Cancels the transfers to it and disconnects."),
    {0},
};

static PyGetSetDef properties[] = {
    {"name", get_name, NULL, "What it calls itself.", NULL},
    {0},
};

handle_class peer_class = {
    .name = "farcopy.Peer",
    .when_closed = "the peer was removed",
    .bytes = sizeof(owned_handle),
    .slots =
        (PyType_Slot[]){
            {Py_tp_doc, "Another agent, known from its metadata."},
            {Py_tp_repr, represent},
            {Py_tp_methods, methods},
            {Py_tp_getset, properties},
            {0},
        },
    .owned = true,
    .free = remove_peer,
    .drop_references = owned_drop_references,
    .deallocating = owned_deallocating,
};
