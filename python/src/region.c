/* Region, and the registering of memory. */
#include "agent.h"
#include "arguments.h"
#include "tables.h"

#define SHARED_NAMES "kind", "remote_read", "remote_write", "read_only", "owner"
enum { KIND, REMOTE_READ, REMOTE_WRITE, READ_ONLY, OWNER, SHARED };

static bool options_in(PyObject *const *given, far_region_options *options)
{
    return kind_in(given[KIND], "kind", &options->kind) &&
           flag_in(given[REMOTE_READ], false, FAR_REGION_NO_REMOTE_READ, &options->flags) &&
           flag_in(given[REMOTE_WRITE], false, FAR_REGION_NO_REMOTE_WRITE, &options->flags) &&
           flag_in(given[READ_ONLY], true, FAR_REGION_READ_ONLY, &options->flags);
}

bool region_finish(member_handle *region, library_call *registering, far_status status,
                   far_region *native)
{
    member *record = region->member;
    handle *agent = region->base.agent;
    record->info.size = sizeof record->info;
    if (status == FAR_OK)
        (void)far_region_describe(native, &record->info); /* cannot fail for a new region */
    call_end(registering);
    if (status != FAR_OK)
        return raise_status(status) != NULL;

    /* If the agent began to close meanwhile, the memory is held until it has stopped. */
    gate_settle(&agent->own);
    if (!handle_usable(agent))
        return false;
    gate_open(&record->gate, native);
    far_chain_append(&((agent_handle *)agent)->regions, &record->link);
    return true;
}

/* Registers an array if there is one, and otherwise `block`. */
static PyObject *register_one(handle *agent, PyObject *object, far_block block,
                              far_region_options options, PyObject *owner)
{
    member_handle *region = member_new(&region_class, agent);
    if (!region)
        return NULL;
    region->member->owner = Py_XNewRef(owner);
    array *memory = &region->member->memory;
    bool good = !object || array_open_contiguous(memory, object);
    if (object && good) {
        block = (far_block){(uintptr_t)memory->data, memory->bytes, 0};
        if (memory->read_only)
            options.flags |= FAR_REGION_READ_ONLY;
        if (memory->on_gpu && options.kind == FAR_KIND_MEMORY)
            options.kind = FAR_KIND_GPU;
    }

    library_call call;
    if (good && CALL_BEGIN(&call, true, agent)) {
        far_region *native = NULL;
        far_status status = far_region_register(native_of(agent), far_pointer(block.address),
                                                block.length, &options, &native);
        if (region_finish(region, &call, status, native))
            return (PyObject *)region;
    }
    Py_DECREF((PyObject *)region);
    return NULL;
}

PyObject *agent_register(PyObject *self, PARAMETERS)
{
    static signature wanted = {"register", 1, 2, .names = {"memory", "length", SHARED_NAMES}};
    PyObject *given[2 + SHARED] = {0};
    far_region_options options = FAR_INIT(options);
    if (!parse(&wanted, ARGUMENTS, given) || !options_in(given + 2, &options))
        return NULL;

    /* A numpy integer has a buffer too, so `length` decides what the first argument is. */
    far_block block = {0};
    PyObject *object = given[1] ? NULL : given[0];
    if (object && PyLong_Check(object))
        return PyErr_Format(PyExc_TypeError, "register() needs `length` with an address");
    if (!object && is_array(given[0]) && PySequence_Check(given[0]))
        return PyErr_Format(PyExc_TypeError, "register() takes `length` only with an address: "
                                             "to register a part of an array, slice it");
    if (!object && (!number_in(given[0], "the address", &block.address) ||
                    !number_in(given[1], "length", &block.length)))
        return NULL;
    return register_one((handle *)self, object, block, options, given[2 + OWNER]);
}

static void deregister_all(PyObject *regions)
{
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    for (Py_ssize_t i = 0; i < PyList_Size(regions); i++)
        if (!handle_close((handle *)PyList_GetItem(regions, i)))
            PyErr_WriteUnraisable(regions);
    PyErr_Restore(type, value, traceback);
}

PyObject *agent_register_blocks(PyObject *self, PARAMETERS)
{
    static signature wanted = {"register_blocks", 1, 1, .names = {"blocks", SHARED_NAMES}};
    PyObject *given[1 + SHARED] = {0};
    far_region_options options = FAR_INIT(options);
    if (!parse(&wanted, ARGUMENTS, given) || !options_in(given + 1, &options))
        return NULL;

    rows blocks;
    rows_init(&blocks);
    PyObject *regions = rows_in(&blocks, given[0], "blocks", false) ? PyList_New(0) : NULL;
    for (size_t i = 0; regions && i < blocks.count; i++) {
        PyObject *item = blocks.items ? PyTuple_GetItem(blocks.items, (Py_ssize_t)i) : NULL;
        PyObject *region =
            register_one((handle *)self, item && is_array(item) ? item : NULL,
                         ((const far_block *)blocks.data)[i], options, given[1 + OWNER]);
        if (!region || PyList_Append(regions, region) < 0) {
            deregister_all(regions);
            Py_CLEAR(regions);
        }
        Py_XDECREF(region);
    }
    rows_close(&blocks);
    return regions;
}

PyObject *region_info_out(const far_region_info *info)
{
    return record_out(REGION_INFO, "(KKKKOiOOOO)", info->address, info->length, info->file,
                      info->key, kind_out(info->kind), info->device, bool_out(info->mapped),
                      bool_out(!(info->flags & FAR_REGION_NO_REMOTE_READ)),
                      bool_out(!(info->flags & FAR_REGION_NO_REMOTE_WRITE)),
                      bool_out(info->flags & FAR_REGION_READ_ONLY));
}

static const far_region_info *info_of(PyObject *self)
{
    return &((member_handle *)self)->member->info;
}

static PyObject *describe(PyObject *self, PyObject *Py_UNUSED(unused))
{
    return handle_usable((handle *)self) ? region_info_out(info_of(self)) : NULL;
}

static PyObject *get_number(PyObject *self, void *offset)
{
    uint64_t number;
    memcpy(&number, (const char *)info_of(self) + *(const size_t *)offset, sizeof number);
    return PyLong_FromUnsignedLongLong(number);
}

static PyObject *represent(PyObject *self)
{
    const far_region_info *info = info_of(self);
    if (info->kind == FAR_KIND_FILE)
        return PyUnicode_FromFormat("<farcopy.Region of file %zu>", (size_t)info->file);
    return PyUnicode_FromFormat("<farcopy.Region of %zu bytes at %p>", (size_t)info->length,
                                far_pointer(info->address));
}

static far_status deregister(void *native)
{
    return far_region_deregister(native);
}

static PyMethodDef methods[] = {
    PLAIN_METHOD("describe", describe, "Its place, key, kind and permissions."),
    PLAIN_METHOD("deregister", handle_close_method, "On return no transfer will write to it."),
    {0},
};

#define FIELD(name) (&(size_t){offsetof(far_region_info, name)})

static PyGetSetDef properties[] = {
    {"address", get_number, NULL, "Where it starts; in a file, an offset.", FIELD(address)},
    {"length", get_number, NULL, "Its bytes.", FIELD(length)},
    {"file", get_number, NULL, "For a file, what its blocks put in their third field.",
     FIELD(file)},
    {0},
};

handle_class region_class = {
    .name = "farcopy.Region",
    .when_closed = "the region was deregistered",
    .bytes = sizeof(member_handle),
    .slots =
        (PyType_Slot[]){
            {Py_tp_doc, "Registered memory, or a range of a file."},
            {Py_tp_repr, represent},
            {Py_tp_methods, methods},
            {Py_tp_getset, properties},
            {0},
        },
    .member = true,
    .free = deregister,
    .let_go = member_let_go,
    .forget = member_forget,
};
