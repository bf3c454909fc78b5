/* Region, and the registering of memory. */
#include "agent.h"
#include "arguments.h"
#include "tables.h"

#define SHARED_NAMES "kind", "remote_read", "remote_write", "read_only", "owner", "stream"
enum { KIND, REMOTE_READ, REMOTE_WRITE, READ_ONLY, OWNER, STREAM, SHARED };

/* What one call asks for all of its regions. */
typedef struct terms {
    far_region_options options;
    PyObject *owner;
    stream_choice order;
} terms;

static bool terms_in(PyObject *const *given, terms *self)
{
    far_region_options *options = &self->options;
    *options = (far_region_options)FAR_INIT(*options);
    self->owner = given[OWNER];
    return kind_in(given[KIND], "kind", &options->kind) &&
           flag_in(given[REMOTE_READ], false, FAR_REGION_NO_REMOTE_READ, &options->flags) &&
           flag_in(given[REMOTE_WRITE], false, FAR_REGION_NO_REMOTE_WRITE, &options->flags) &&
           flag_in(given[READ_ONLY], true, FAR_REGION_READ_ONLY, &options->flags) &&
           stream_in(given[STREAM], &self->order);
}

/* Runs inside the library call that registered `native`. */
static void note_info(owned *record, far_region *native)
{
    record->info.size = sizeof record->info;
    (void)far_region_describe(native, &record->info); /* cannot fail for a new region */
}

static bool end_registering(handle *agent, library_call *registering, far_status status)
{
    call_end(registering);
    if (status != FAR_OK)
        return raise_status(status) != NULL;
    /* If the agent began to close meanwhile, the memory is held until it has stopped. */
    gate_await_close(&agent->own);
    return handle_usable(agent);
}

static void hand_to_agent(owned_handle *region, far_region *native)
{
    gate_open(&region->owned->gate, native);
    far_dlist_append(&((agent_handle *)region->base.agent)->regions, &region->owned->link);
}

bool region_finish(owned_handle *region, library_call *registering, far_status status,
                   far_region *native)
{
    if (status == FAR_OK)
        note_info(region->owned, native);
    if (!end_registering(region->base.agent, registering, status))
        return false;
    hand_to_agent(region, native);
    return true;
}

/* One region that is to be registered. */
typedef struct entry {
    owned_handle *region; /* borrowed from the tuple of all the regions */
    far_region_options options;
} entry;

/* Makes the object for an array if there is one, and otherwise for `block`. */
static bool prepare(entry *self, PyObject *object, far_block *block, const terms *wanted)
{
    self->options = wanted->options;
    self->region->owned->owner = Py_XNewRef(wanted->owner);
    if (!object)
        return true;
    array *memory = &self->region->owned->memory;
    if (!array_open_contiguous(memory, object))
        return false;
    *block = (far_block){(uintptr_t)memory->data, memory->bytes, 0};
    if (memory->read_only)
        self->options.flags |= FAR_REGION_READ_ONLY;
    if (memory->use.gpus && self->options.kind == FAR_KIND_MEMORY)
        self->options.kind = FAR_KIND_GPU;
    return true;
}

/* Runs without the GIL. Adjacent entries with the same options are registered in one call. */
static far_status register_entries(far_agent *agent, const entry *entries, const far_block *blocks,
                                   far_region **natives, size_t count, size_t *done)
{
    while (*done < count) {
        const far_region_options *options = &entries[*done].options;
        size_t end = *done + 1;
        while (end < count && entries[end].options.flags == options->flags &&
               entries[end].options.kind == options->kind)
            end++;
        const far_block *first = &blocks[*done];
        FAR_TRY(end - *done == 1 ? far_region_register(agent, far_pointer(first->address),
                                                       first->length, options, &natives[*done])
                                 : far_region_register_blocks(agent, first, end - *done, options,
                                                              &natives[*done]));
        for (; *done < end; ++*done)
            note_info(entries[*done].region->owned, natives[*done]);
    }
    return FAR_OK;
}

static gpu_use use_of(const owned *record)
{
    if (array_is_open(&record->memory) || record->info.kind != FAR_KIND_GPU)
        return record->memory.use;
    return (gpu_use){UINT64_C(1) << record->info.device, ANY_LIBRARY};
}

/* Peers may use the memory as soon as they learn of it, so the work that is queued on it ends
 * before the call does. If this fails, the caller closes the regions. */
static bool register_prepared(handle *agent, const entry *entries, const far_block *blocks,
                              far_region **natives, size_t count, const terms *wanted)
{
    library_call call;
    if (!CALL_BEGIN(&call, true, agent))
        return false;
    size_t done = 0;
    far_status status = register_entries(native_of(agent), entries, blocks, natives, count, &done);
    bool registered = end_registering(agent, &call, status);
    gate_await_close(&agent->own);
    gpu_use use = {0};
    for (size_t i = 0; i < done && handle_is_live(agent); i++) {
        hand_to_agent(entries[i].region, natives[i]);
        gpu_use_add(&use, use_of(entries[i].region->owned));
    }
    gpu_use_add(&((agent_handle *)agent)->use, use);
    return registered && streams_await(agent, &wanted->order, use);
}

static void deregister_after_failure(handle *agent, PyObject *regions)
{
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    if (!owned_close_all(agent, regions))
        PyErr_WriteUnraisable(regions);
    PyErr_Restore(type, value, traceback);
}

/* Gives a tuple of regions. Where `items` has an array, that stands in for its block. */
static PyObject *register_all(handle *agent, PyObject *items, const far_block *given, size_t count,
                              const terms *wanted)
{
    if (count > FAR_MAX_REGIONS)
        return raise_text(FAR_ERR_LIMIT, "an agent has at most %u regions", FAR_MAX_REGIONS);
    entry *entries = PyMem_Malloc(count * (sizeof(entry) + sizeof(far_block) + sizeof(void *)));
    if (!entries)
        return PyErr_NoMemory();
    far_block *blocks = (far_block *)(entries + count);
    PyObject *regions = PyTuple_New((Py_ssize_t)count);
    for (size_t i = 0; regions && i < count; i++) {
        PyObject *item = items ? PyTuple_GetItem(items, (Py_ssize_t)i) : NULL;
        blocks[i] = given[i];
        entries[i].region = owned_new(&region_class, agent);
        if (!entries[i].region ||
            PyTuple_SetItem(regions, (Py_ssize_t)i, (PyObject *)entries[i].region) < 0 ||
            !prepare(&entries[i], item && is_array(item) ? item : NULL, &blocks[i], wanted))
            Py_CLEAR(regions);
    }
    far_region **natives = (far_region **)(blocks + count);
    if (regions && !register_prepared(agent, entries, blocks, natives, count, wanted)) {
        deregister_after_failure(agent, regions);
        Py_CLEAR(regions);
    }
    PyMem_Free(entries);
    return regions;
}

/* Registers an array if there is one, and otherwise `block`. */
static PyObject *register_one(handle *agent, PyObject *object, far_block block, const terms *wanted)
{
    entry one = {.region = owned_new(&region_class, agent)};
    far_region *native = NULL;
    if (!one.region)
        return NULL;
    if (prepare(&one, object, &block, wanted) &&
        register_prepared(agent, &one, &block, &native, 1, wanted))
        return (PyObject *)one.region;
    (void)handle_close_after(&one.region->base, false);
    Py_DECREF((PyObject *)one.region);
    return NULL;
}

PyObject *agent_register(PyObject *self, PARAMETERS)
{
    static signature wanted = {"register", 1, 2, .names = {"memory", "length", SHARED_NAMES}};
    PyObject *given[2 + SHARED] = {0};
    terms asked;
    if (!parse(&wanted, ARGUMENTS, given) || !terms_in(given + 2, &asked))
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
    return register_one((handle *)self, object, block, &asked);
}

PyObject *agent_register_blocks(PyObject *self, PARAMETERS)
{
    static signature wanted = {"register_blocks", 1, 1, .names = {"blocks", SHARED_NAMES}};
    PyObject *given[1 + SHARED] = {0};
    terms asked;
    if (!parse(&wanted, ARGUMENTS, given) || !terms_in(given + 1, &asked))
        return NULL;

    rows blocks;
    rows_init(&blocks);
    PyObject *regions = NULL;
    if (rows_in(&blocks, given[0], "blocks", false))
        regions = register_all((handle *)self, blocks.items, blocks.data, blocks.count, &asked);
    PyObject *list = regions ? PySequence_List(regions) : NULL;
    if (regions && !list)
        deregister_after_failure((handle *)self, regions);
    Py_XDECREF(regions);
    rows_close(&blocks);
    return list;
}

PyObject *agent_deregister(PyObject *self, PARAMETERS)
{
    static signature wanted = {"deregister", 1, 1, .names = {"regions"}};
    PyObject *given = NULL;
    PyObject *regions = parse(&wanted, ARGUMENTS, &given) ? PySequence_Tuple(given) : NULL;
    bool good = regions != NULL;
    for (Py_ssize_t i = 0; good && i < PyTuple_Size(regions); i++) {
        handle *region;
        good = handle_in(PyTuple_GetItem(regions, i), "each of `regions`", &region_class,
                         (handle *)self, false, &region);
    }
    good = good && owned_close_all((handle *)self, regions);
    Py_XDECREF(regions);
    return none_if(good);
}

PyObject *region_info_out(const far_region_info *info, uint64_t incarnation)
{
    return record_out(REGION_INFO, "(KKKKOiOOOOK)", info->address, info->length, info->file,
                      info->key, kind_out(info->kind), info->device, bool_out(info->mapped),
                      bool_out(!(info->flags & FAR_REGION_NO_REMOTE_READ)),
                      bool_out(!(info->flags & FAR_REGION_NO_REMOTE_WRITE)),
                      bool_out(info->flags & FAR_REGION_READ_ONLY), incarnation);
}

static const far_region_info *info_of(PyObject *self)
{
    return &((owned_handle *)self)->owned->info;
}

static PyObject *describe(PyObject *self, PyObject *Py_UNUSED(unused))
{
    if (!handle_usable((handle *)self))
        return NULL;
    return region_info_out(info_of(self), incarnation_of(((handle *)self)->agent, NULL));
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
    if (far_kind_is_storage(info->kind))
        return PyUnicode_FromFormat("<farcopy.Region of %s %zu>",
                                    info->kind == FAR_KIND_FILE ? "file" : "object",
                                    (size_t)info->file);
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
    {"file", get_number, NULL, "In storage, what its blocks put in their third field.",
     FIELD(file)},
    {0},
};

handle_class region_class = {
    .name = "farcopy.Region",
    .when_closed = "the region was deregistered",
    .bytes = sizeof(owned_handle),
    .slots =
        (PyType_Slot[]){
            {Py_tp_doc, "Registered memory, or a range of a file or an object."},
            {Py_tp_repr, represent},
            {Py_tp_methods, methods},
            {Py_tp_getset, properties},
            {0},
        },
    .owned = true,
    .free = deregister,
    .drop_references = owned_drop_references,
    .deallocating = owned_deallocating,
};
