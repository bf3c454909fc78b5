#include "strided.h"

static const int64_t *strides_of(const strided_view *view)
{
    return view ? (const int64_t *)view->numbers + view->dimensions : NULL;
}

static far_block span_of(const strided_view *view)
{
    far_block span = {view->address, view->bytes ? view->item_bytes : 0, 0};
    for (uint32_t i = 0; view->bytes && i < view->dimensions; i++) {
        uint64_t reach = (view->numbers[i] - 1) * (uint64_t)strides_of(view)[i];
        bool downwards = strides_of(view)[i] < 0;
        span.address += downwards ? reach : 0;
        span.length += downwards ? -reach : reach;
    }
    return span;
}

bool views_add(PyObject **views, size_t block, const array *memory, far_block *span)
{
    geometry found;
    if (!array_geometry(memory, &found) || (!*views && !(*views = PyDict_New())))
        return false;
    size_t half = found.count * sizeof(uint64_t);
    PyObject *key = PyLong_FromSize_t(block);
    PyObject *record =
        PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)(sizeof(strided_view) + 2 * half));
    bool added = key && record && PyDict_SetItem(*views, key, record) == 0;
    if (added) {
        strided_view *view = (void *)PyByteArray_AsString(record);
        *view =
            (strided_view){(uintptr_t)memory->data, memory->bytes, memory->item_bytes, found.count};
        memcpy(view->numbers, found.shape, half);
        memcpy(view->numbers + found.count, found.strides, half);
        *span = span_of(view);
    }
    Py_XDECREF(record);
    Py_XDECREF(key);
    return added;
}

bool views_find(PyObject *views, size_t block, const strided_view **view)
{
    *view = NULL;
    if (!views)
        return true;
    PyObject *key = PyLong_FromSize_t(block);
    PyObject *record = key ? PyDict_GetItem(views, key) : NULL;
    if (record)
        *view = (void *)PyByteArray_AsString(record);
    Py_XDECREF(key);
    return key != NULL;
}

/* ---- Pairing ---- */

static bool grow(far_run **runs, size_t capacity)
{
    far_run *grown = PyMem_Realloc(*runs, capacity * sizeof *grown);
    if (grown)
        *runs = grown;
    return grown || PyErr_NoMemory();
}

static bool add_runs(pairing *self, const far_run *local, const far_run *remote, size_t count)
{
    if (self->count + count > self->capacity) {
        size_t capacity = far_max(self->count + count, 2 * self->capacity);
        if (!grow(&self->local, capacity) || !grow(&self->remote, capacity))
            return false;
        self->capacity = capacity;
    }
    for (size_t i = 0; i < count; i++) {
        if (local[i].count > FAR_MAX_BLOCKS - self->blocks)
            return REFUSE(FAR_ERR_LIMIT, "the strided arrays have over %u blocks", FAR_MAX_BLOCKS);
        self->blocks += (uint32_t)local[i].count;
        self->local[self->count] = local[i];
        self->remote[self->count++] = remote[i];
    }
    return true;
}

static far_view native_view(pair_end end)
{
    return (far_view){end.view ? end.view->address : end.block.address, end.block.file,
                      strides_of(end.view)};
}

static bool add_views(pairing *self, far_operation operation, pair_end local, pair_end remote)
{
    const strided_view *view = local.view ? local.view : remote.view;
    far_view ends[] = {native_view(local), native_view(remote)};
    bool writes = operation == FAR_WRITE;
    far_run *runs = NULL;
    size_t count = 0;
    far_status status = far_views_pair(view->dimensions, view->numbers, view->item_bytes,
                                       &ends[writes], &ends[!writes], &runs, &count);
    if (status != FAR_OK)
        return raise_status(status) != NULL;
    bool added = add_runs(self, runs + (writes ? count : 0), runs + (writes ? 0 : count), count);
    far_free(runs);
    return added;
}

static bool have_one_shape(const strided_view *a, const strided_view *b)
{
    return a->dimensions == b->dimensions &&
           memcmp(a->numbers, b->numbers, a->dimensions * sizeof *a->numbers) == 0;
}

static bool add_pair(pairing *self, far_operation operation, pair_end local, pair_end remote)
{
    Py_ssize_t block = PyList_Size(self->ends);
    size_t ours = local.view ? local.view->bytes : local.block.length;
    size_t theirs = remote.view ? remote.view->bytes : remote.block.length;
    if (ours != theirs)
        return REFUSE(FAR_ERR_MISMATCH, "block %zd: the lengths differ, %zu local and %zu remote",
                      block, ours, theirs);
    if (!ours)
        return true;
    if (local.view && remote.view && !have_one_shape(local.view, remote.view))
        return REFUSE(FAR_ERR_MISMATCH, "block %zd: two strided arrays must have one shape", block);
    if (local.view || remote.view)
        return add_views(self, operation, local, remote);
    return add_runs(self, &(far_run){local.block.address, ours, local.block.file, 0, 1},
                    &(far_run){remote.block.address, ours, remote.block.file, 0, 1}, 1);
}

bool pairing_add(pairing *self, far_operation operation, pair_end local, pair_end remote)
{
    if ((!self->ends && !(self->ends = PyList_New(0))) || !add_pair(self, operation, local, remote))
        return false;
    append_or_drop(&self->ends, PyLong_FromUnsignedLong(self->blocks));
    return self->ends != NULL;
}

void pairing_close(pairing *self)
{
    PyMem_Free(self->local);
    PyMem_Free(self->remote);
    Py_XDECREF(self->ends);
}

bool pairing_of_array(pairing *self, far_operation operation, const array *memory)
{
    PyObject *views = NULL;
    pair_end local = {0};
    bool paired = views_add(&views, 0, memory, &local.block) && views_find(views, 0, &local.view) &&
                  pairing_add(self, operation, local, (pair_end){.block = {0, memory->bytes}});
    Py_XDECREF(views);
    return paired;
}

PyObject *strided_runs_of(PyObject *Py_UNUSED(module), PyObject *object)
{
    array memory;
    pairing pairs = {0};
    array_init(&memory);
    bool paired = array_open(&memory, object) && pairing_of_array(&pairs, FAR_WRITE, &memory);
    PyObject *list = paired ? PyList_New(0) : NULL;
    for (size_t i = 0; list && i < pairs.count; i++) {
        const far_run *run = &pairs.local[i];
        append_or_drop(&list, Py_BuildValue("(KKKKK)", run->address, run->length, run->file,
                                            run->stride, run->count));
    }
    pairing_close(&pairs);
    array_close(&memory);
    return list;
}
