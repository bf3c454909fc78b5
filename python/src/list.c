#include "list.h"

#include "arguments.h"
#include "owned.h"
#include "tables.h"

static bool keep_layouts(list_handle *self, const rows *blocks)
{
    self->use = blocks->use;
    if (!blocks->layouts)
        return true;
    size_t alike = 1;
    while (alike < blocks->count && layouts_equal(blocks->layouts, &blocks->layouts[alike]))
        alike++;
    self->layout_count = alike == blocks->count ? 1 : blocks->count;
    self->layouts = PyMem_Calloc(self->layout_count, sizeof(layout));
    if (!self->layouts)
        return PyErr_NoMemory() != NULL;
    memcpy(self->layouts, blocks->layouts, self->layout_count * sizeof(layout));
    return true;
}

static bool fill(handle *list, handle *peer, far_kind kind, const rows *blocks)
{
    library_call call;
    if (!CALL_BEGIN(&call, blocks->count > FEW_BLOCKS, list->agent, peer))
        return false;
    far_agent *agent = native_of(list->agent);
    far_list *native;
    far_status status =
        blocks->columns == RUN_COLUMNS
            ? far_list_create_runs(agent, native_of(peer), kind, blocks->data, blocks->count,
                                   &native)
            : far_list_create(agent, native_of(peer), kind, blocks->data, blocks->count, &native);
    call_end(&call);
    if (status != FAR_OK)
        return raise_status(status) != NULL;
    gate_open(&list->own, native);
    return true;
}

PyObject *agent_create_list(PyObject *self, PARAMETERS)
{
    static signature wanted = {"create_list", 1, 2, .names = {"blocks", "peer", "kind"}};
    PyObject *given[3] = {0};
    handle *peer;
    far_kind kind = FAR_KIND_MEMORY;
    if (!parse(&wanted, ARGUMENTS, given) ||
        !handle_in(given[1], "peer", &peer_class, (handle *)self, true, &peer) ||
        !kind_in(given[2], "kind", &kind))
        return NULL;

    rows blocks;
    rows_init(&blocks);
    blocks.agent = (handle *)self;
    blocks.peer = peer;
    handle *list = NULL;
    if (rows_in(&blocks, given[0], "blocks", true) && rows_kind(&blocks, &kind))
        list = handle_new(&list_class, (handle *)self);
    if (list && !(keep_layouts((list_handle *)list, &blocks) && fill(list, peer, kind, &blocks)))
        Py_CLEAR(list);
    rows_close(&blocks);
    return (PyObject *)list;
}

static bool read_info(PyObject *self, far_list_info *info)
{
    if (!handle_usable((handle *)self))
        return false;
    far_status status = far_list_describe(native_of((handle *)self), info);
    return status == FAR_OK || raise_status(status);
}

static PyObject *describe(PyObject *self, PyObject *Py_UNUSED(unused))
{
    far_list_info info = FAR_INIT(info);
    if (!read_info(self, &info))
        return NULL;
    return record_out(LIST_INFO, "(OKKKK)", kind_out(info.kind), info.blocks, info.runs, info.bytes,
                      info.footprint);
}

static Py_ssize_t count_blocks(PyObject *self)
{
    far_list_info info = FAR_INIT(info);
    return read_info(self, &info) ? (Py_ssize_t)info.blocks : -1;
}

static far_status release(void *native)
{
    return far_list_release(native);
}

static void deallocating(handle *self)
{
    PyMem_Free(((list_handle *)self)->layouts);
}

static PyMethodDef methods[] = {
    PLAIN_METHOD("describe", describe, "Its kind, blocks, runs and bytes."),
    PLAIN_METHOD("release", handle_close_method, "Transfers made from it keep working."),
    {0},
};

handle_class list_class = {
    .name = "farcopy.List",
    .when_closed = "the list was released",
    .bytes = sizeof(list_handle),
    .slots =
        (PyType_Slot[]){
            {Py_tp_doc, "Blocks that were checked once, to be picked by index."},
            {Py_tp_methods, methods},
            {Py_mp_length, count_blocks},
            {0},
        },
    .free = release,
    .deallocating = deallocating,
};
