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

/* Drops the empty arrays from the rows, which are a copy wherever there are views. */
static bool keep_views(list_handle *self, rows *blocks)
{
    if (!blocks->views)
        return true;
    self->views = Py_NewRef(blocks->views);
    self->count = blocks->count;
    if (!(self->places = PyMem_Calloc(self->count, sizeof *self->places)))
        return PyErr_NoMemory() != NULL;
    far_block *each = (far_block *)blocks->data;
    blocks->count = 0;
    for (size_t i = 0; i < self->count; i++) {
        const strided_view *view;
        if (!views_find(self->views, i, &view))
            return false;
        self->bytes += view ? view->bytes : each[i].length;
        self->places[i] = (uint32_t)blocks->count;
        if (!view || view->bytes)
            each[blocks->count++] = each[i];
    }
    return true;
}

bool list_pair_end(list_handle *self, uint64_t index, pair_end *end)
{
    if (self->views && index >= self->count)
        return REFUSE(FAR_ERR_RANGE, "the index %lld is outside a list of %zu blocks",
                      (long long)index, self->count);
    *end = (pair_end){0};
    if (!views_find(self->views, index, &end->view) || !handle_usable(&self->base))
        return false;
    if (end->view && !end->view->bytes)
        return true;
    far_status status = far_list_block(native_of(&self->base),
                                       self->views ? self->places[index] : index, &end->block);
    return status == FAR_OK || raise_status(status);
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
    ((list_handle *)list)->peer = (handle *)Py_XNewRef((PyObject *)peer);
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
    if (list && !(keep_layouts((list_handle *)list, &blocks) &&
                  keep_views((list_handle *)list, &blocks) && fill(list, peer, kind, &blocks)))
        Py_CLEAR(list);
    rows_close(&blocks);
    return (PyObject *)list;
}

static bool read_info(PyObject *self, far_list_info *info)
{
    if (!handle_usable((handle *)self))
        return false;
    far_status status = far_list_describe(native_of((handle *)self), info);
    const list_handle *list = (list_handle *)self;
    if (list->views) {
        info->blocks = list->count;
        info->bytes = list->bytes;
    }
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

static void drop_references(handle *self)
{
    Py_CLEAR(((list_handle *)self)->peer);
}

static void deallocating(handle *base)
{
    list_handle *self = (list_handle *)base;
    PyMem_Free(self->layouts);
    PyMem_Free(self->places);
    Py_CLEAR(self->views);
}

static int traverse(PyObject *self, visitproc visit, void *arg)
{
    Py_VISIT(((list_handle *)self)->peer);
    return 0;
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
    .drop_references = drop_references,
    .deallocating = deallocating,
    .traverse = traverse,
};
