#include "tables.h"

#include "agent.h"
#include "arguments.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

_Static_assert(sizeof(far_block) == BLOCK_COLUMNS * sizeof(uint64_t), "a block is a row");
_Static_assert(sizeof(far_run) == RUN_COLUMNS * sizeof(uint64_t), "a run is a row");

enum { FILE_COLUMN = 2 };
enum { INFO_KEY = 3, INFO_KIND = 4, INFO_INCARNATION = 10 }; /* fields of a RegionInfo */

static void *allocate_items(size_t count, size_t item_bytes)
{
    if (count > FAR_MAX_BLOCKS)
        return raise_text(FAR_ERR_LIMIT, "%zu blocks are more than the limit of %u", count,
                          FAR_MAX_BLOCKS);
    void *items = PyMem_Malloc(count * item_bytes);
    return items ? items : PyErr_NoMemory();
}

static bool open_integers(array *source, PyObject *object, const char *what)
{
    if (!array_open(source, object))
        return false;
    if (source->use.gpus)
        return REFUSE(FAR_ERR_INVALID,
                      "%s is a table of numbers, so it must lie in host memory; to name a "
                      "tensor's own memory, put the tensor in a list",
                      what);
    return true;
}

static PyObject *as_tuple(PyObject *object, const char *what)
{
    if (!PyType_GetSlot(Py_TYPE(object), Py_tp_iter) && !PySequence_Check(object))
        return PyErr_Format(PyExc_TypeError, "%s must be an array or a sequence, not %R", what,
                            Py_TYPE(object));
    return PySequence_Tuple(object);
}

void rows_init(rows *self)
{
    self->kind = FAR_KIND_MEMORY;
    self->use = (gpu_use){0};
    self->layouts = NULL;
    self->held_bytes = 0;
    self->agent = NULL;
    self->peer = NULL;
    self->file_keys = NULL;
    self->items = NULL;
    self->keep = KEEP_NOTHING;
    self->holds = NULL;
    self->views = NULL;
    self->copy = NULL;
    array_init(&self->source);
}

void rows_close(rows *self)
{
    PyMem_Free(self->copy);
    if (self->layouts != &self->only_layout)
        PyMem_Free(self->layouts);
    Py_XDECREF(self->file_keys);
    Py_XDECREF(self->items);
    Py_XDECREF(self->holds);
    Py_XDECREF(self->views);
    array_close(&self->source);
}

static uint64_t *make_room(rows *self, size_t count, size_t columns)
{
    self->count = count;
    self->columns = columns;
    uint64_t *room = self->few;
    if (count > FAR_COUNT(self->few) / columns)
        room = self->copy = allocate_items(count, columns * sizeof *room);
    self->data = room;
    return room;
}

static bool rows_from_array(rows *self, PyObject *object, const char *what, bool may_be_runs)
{
    array *source = &self->source;
    if (!open_integers(source, object, what))
        return false;
    size_t given = source->layout.dimensions == 2 ? (size_t)source->layout.shape[1] : 0;
    bool runs = may_be_runs && given == RUN_COLUMNS;
    if (!source->integers || !(runs || given == 2 || given == BLOCK_COLUMNS))
        return REFUSE_TYPE("%s is an array, so it must hold integers in rows of (address, length) "
                           "or (address, length, file)%s; to name an array's own memory, put the "
                           "array in a list",
                           what, may_be_runs ? ", or runs of five" : "");

    size_t columns = runs ? RUN_COLUMNS : BLOCK_COLUMNS;
    if (given == columns && array_is_plain(source, sizeof(uint64_t))) {
        self->data = source->data;
        self->count = (size_t)source->layout.shape[0];
        self->columns = columns;
        return true;
    }
    uint64_t *out = make_room(self, (size_t)source->layout.shape[0], columns);
    for (size_t row = 0; out && row < self->count; row++)
        for (size_t column = 0; column < columns; column++)
            *out++ = column < given ? array_integer(source, row, column) : 0;
    return out != NULL;
}

static bool is_numbers(PyObject *item)
{
    return PyTuple_CheckExact(item) ||
           ((PyList_Check(item) || PyTuple_Check(item)) && !is_record(item, REGION_INFO));
}

static bool read_numbers(PyObject *item, size_t count, uint64_t *out)
{
    static const char *const names[] = {"a block's address", "a block's length", "a block's file",
                                        "a run's stride", "a run's count"};
    for (size_t i = 0; i < count; i++) {
        PyObject *number = PyTuple_CheckExact(item)
                               ? Py_XNewRef(PyTuple_GetItem(item, (Py_ssize_t)i))
                               : PySequence_GetItem(item, (Py_ssize_t)i);
        if (!number)
            return false;
        bool read;
        if (i == FILE_COLUMN) { /* ignored for memory, where callers put a device such as -1 */
            out[i] = PyLong_AsUnsignedLongLongMask(number);
            read = out[i] != UINT64_MAX || !PyErr_Occurred();
        } else {
            read = number_in(number, names[i], &out[i]);
        }
        Py_DECREF(number);
        if (!read)
            return false;
    }
    return true;
}

static bool note_array(rows *self, const array *memory, const uint64_t *row)
{
    gpu_use_add(&self->use, memory->use);
    if (self->columns == RUN_COLUMNS) /* where a row's number is not its block's */
        return true;
    if (!self->layouts)
        self->layouts =
            self->count == 1 ? &self->only_layout : PyMem_Calloc(self->count, sizeof(layout));
    if (!self->layouts)
        return PyErr_NoMemory() != NULL;
    self->layouts[(size_t)(row - (const uint64_t *)self->data) / BLOCK_COLUMNS] = memory->layout;
    return true;
}

/* NumPy and PyTorch each have an attribute for the array that a view was taken from. */
static bool is_view_of_table(PyObject *item)
{
    PyObject *base = PyObject_GetAttrString(item, "base");
    if (!base) {
        PyErr_Clear();
        base = PyObject_GetAttrString(item, "_base");
    }
    PyObject *dimensions = base ? PyObject_GetAttrString(base, "ndim") : NULL;
    bool table = dimensions && PyLong_AsLong(dimensions) == 2;
    Py_XDECREF(dimensions);
    Py_XDECREF(base);
    PyErr_Clear();
    return table;
}

/* Iterating over a table of blocks gives arrays, which would each stand for their own few bytes. */
static bool is_row_of_table(PyObject *item, const array *memory)
{
    if (memory->layout.dimensions != 1 || !memory->integers || memory->item_bytes != 8 ||
        memory->use.gpus)
        return false;
    int64_t count = memory->layout.shape[0];
    if (count != 2 && count != BLOCK_COLUMNS && count != RUN_COLUMNS)
        return false;
    /* An interpreter that is not position-independent lies at addresses that are everyday numbers.
     */
    void *page = far_pointer(array_integer(memory, 0, 0) & ~((uint64_t)sysconf(_SC_PAGESIZE) - 1));
    Dl_info program;
    bool begins_with_address = msync(page, 1, MS_ASYNC) == 0 && !dladdr(page, &program);
    return begins_with_address || is_view_of_table(item);
}

static bool note_view(rows *self, const array *memory, uint64_t *row)
{
    if (self->columns == RUN_COLUMNS)
        return memory->contiguous ||
               REFUSE(FAR_ERR_INVALID,
                      "among runs, give a strided array as farcopy.runs_of(array)");
    return views_add(&self->views, (size_t)(row - (const uint64_t *)self->data) / BLOCK_COLUMNS,
                     memory, (far_block *)row);
}

static bool read_array(rows *self, PyObject *item, const char *what, uint64_t *out)
{
    const array *memory;
    PyObject *hold = hold_strided(item, self->keep == KEEP_TARGETS, &memory);
    if (!hold)
        return false;
    out[0] = (uintptr_t)memory->data;
    out[1] = memory->bytes;
    bool read =
        note_array(self, memory, out) && (!needs_view(memory) || note_view(self, memory, out));
    if (read && is_row_of_table(item, memory))
        read =
            REFUSE_TYPE("%s holds an array of %d integers, which may be a table's row that names "
                        "a block or memory to copy: give the table itself or its rows as "
                        "tuples, or for the memory a view of it as uint8",
                        what, (int)memory->layout.shape[0]);
    if (read && self->keep != KEEP_NOTHING) {
        if (!self->holds)
            self->holds = PyList_New(0);
        read = self->holds && PyList_Append(self->holds, hold) == 0;
        self->held_bytes += memory->bytes;
    }
    Py_DECREF(hold);
    return read;
}

/* Files and objects number their ids apart, so one's id must not pass for the other's. */
static bool note_storage(rows *self, far_kind kind)
{
    if (far_kind_is_storage(self->kind) && self->kind != kind)
        return REFUSE(FAR_ERR_MISMATCH, "the blocks are of both files and objects");
    self->kind = kind;
    return true;
}

static bool read_region(rows *self, owned_handle *region, uint64_t *out)
{
    if (!handle_usable(&region->base))
        return false;
    const owned *record = region->owned;
    out[0] = record->info.address;
    out[1] = record->info.length;
    out[FILE_COLUMN] = record->info.file;
    if (far_kind_is_storage(record->info.kind) && !note_storage(self, record->info.kind))
        return false;
    return !array_is_open(&record->memory) || note_array(self, &record->memory, out);
}

/* Blocks in storage have no room for a key, so the agent's own records tell whether it stands. */
static bool check_file(rows *self, PyObject *key)
{
    if (!self->file_keys) {
        if (!(self->file_keys = PySet_New(NULL)))
            return false;
        FAR_DLIST_EACH (link, &((agent_handle *)self->agent)->regions) {
            const far_region_info *info = &FAR_CONTAINER(link, owned, link)->info;
            if (!far_kind_is_storage(info->kind))
                continue;
            PyObject *number = PyLong_FromUnsignedLongLong(info->key);
            bool added = number && PySet_Add(self->file_keys, number) == 0;
            Py_XDECREF(number);
            if (!added)
                return false;
        }
    }
    int found = PySet_Contains(self->file_keys, key);
    return found > 0 || (!found && REFUSE(FAR_ERR_STALE, "the region was deregistered"));
}

static bool read_region_info(rows *self, PyObject *item, const char *what, uint64_t *out)
{
    if (Py_SIZE(item) <= INFO_INCARNATION)
        return REFUSE_TYPE("%s holds a RegionInfo that lacks fields", what);
    PyObject *key = PyTuple_GetItem(item, INFO_KEY);
    far_kind kind = FAR_KIND_MEMORY;
    uint64_t incarnation = 0;
    if (!read_numbers(item, BLOCK_COLUMNS, out) ||
        !kind_in(PyTuple_GetItem(item, INFO_KIND), "a region's kind", &kind) ||
        !number_in(PyTuple_GetItem(item, INFO_INCARNATION), "an incarnation", &incarnation))
        return false;
    if (!self->agent)
        return true;
    if (incarnation && incarnation != incarnation_of(self->agent, self->peer))
        return REFUSE(FAR_ERR_STALE,
                      "%s holds a region of another agent, or from before its agent restarted",
                      what);
    if (far_kind_is_storage(kind))
        return note_storage(self, kind) && check_file(self, key);
    if (!far_kind_is_storage(self->kind))
        self->kind = FAR_KIND_KEYED;
    self->keyed_kind = kind;
    return number_in(key, "a region's key", &out[FILE_COLUMN]);
}

static bool read_row(rows *self, PyObject *item, const char *what, uint64_t *out)
{
    out[FILE_COLUMN] = 0;
    if (self->columns == RUN_COLUMNS) { /* a block among runs is a run of one */
        out[3] = 0;
        out[4] = 1;
    }
    if (is_numbers(item)) {
        Py_ssize_t given = Py_SIZE(item);
        if (given != 2 && given != BLOCK_COLUMNS && given != (Py_ssize_t)self->columns)
            return REFUSE(FAR_ERR_INVALID,
                          "%s has a row of %zd numbers: a block is (address, length) or (address, "
                          "length, file), and only lists take runs of five",
                          what, given);
        return read_numbers(item, (size_t)given, out);
    }
    if (is_record(item, REGION_INFO))
        return read_region_info(self, item, what, out);
    if (is_handle(item, &region_class))
        return read_region(self, (owned_handle *)item, out);
    if (!is_array(item))
        return REFUSE_TYPE("%s must hold rows such as (address, length), regions or arrays, not %R",
                           what, Py_TYPE(item));
    return read_array(self, item, what, out);
}

static bool any_run(PyObject *items, Py_ssize_t count)
{
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *item = PyTuple_GetItem(items, i);
        if (is_numbers(item) && Py_SIZE(item) == RUN_COLUMNS)
            return true;
    }
    return false;
}

bool rows_in(rows *self, PyObject *object, const char *what, bool may_be_runs)
{
    if (is_handle(object, &region_class) || is_record(object, REGION_INFO))
        return read_row(self, object, what, make_room(self, 1, BLOCK_COLUMNS));
    if (is_array(object))
        return rows_from_array(self, object, what, may_be_runs);

    self->items = as_tuple(object, what);
    if (!self->items)
        return false;
    Py_ssize_t count = PyTuple_Size(self->items);
    bool runs = may_be_runs && any_run(self->items, count);
    uint64_t *out = make_room(self, (size_t)count, runs ? RUN_COLUMNS : BLOCK_COLUMNS);
    if (!out)
        return false;
    for (size_t i = 0; i < self->count; i++)
        if (!read_row(self, PyTuple_GetItem(self->items, (Py_ssize_t)i), what,
                      &out[i * self->columns]))
            return false;
    /* The third number of a row of memory may be a device's, which must not pass for a key. */
    for (size_t i = 0; self->kind == FAR_KIND_KEYED && i < self->count; i++)
        if (!is_record(PyTuple_GetItem(self->items, (Py_ssize_t)i), REGION_INFO))
            out[i * self->columns + FILE_COLUMN] = 0;
    return true;
}

bool rows_kind(const rows *self, far_kind *kind)
{
    if (self->kind == FAR_KIND_MEMORY)
        return true;
    far_kind found = self->kind == FAR_KIND_KEYED ? self->keyed_kind : self->kind;
    if (*kind != FAR_KIND_MEMORY && *kind != self->kind && *kind != found)
        return REFUSE(FAR_ERR_MISMATCH, "the blocks are to be of %R, and a region is of %R",
                      kind_out(*kind), kind_out(found));
    *kind = self->kind;
    return true;
}

void indices_init(indices *self)
{
    self->data = NULL;
    self->count = 0;
    self->wide = false;
    self->copy = NULL;
    array_init(&self->source);
}

void indices_close(indices *self)
{
    PyMem_Free(self->copy);
    array_close(&self->source);
}

/* No list is so long that an index needs more than 31 bits. */
static bool store_index(indices *self, size_t position, uint64_t index, const char *what)
{
    if (index > FAR_MAX_BLOCKS)
        return REFUSE(FAR_ERR_RANGE, "%s[%zu] is %lld, which is out of bounds", what, position,
                      (long long)index);
    ((uint32_t *)self->copy)[position] = (uint32_t)index;
    return true;
}

static bool indices_from_array(indices *self, PyObject *object, const char *what)
{
    array *source = &self->source;
    if (!open_integers(source, object, what))
        return false;
    if (source->layout.dimensions != 1 || (!source->integers && source->layout.shape[0] != 0))
        return REFUSE_TYPE("%s must be an array of integers with one dimension, not of %s with %d",
                           what, item_type_name(source->layout.type).text,
                           source->layout.dimensions);
    self->count = (size_t)source->layout.shape[0];
    self->wide = self->count && array_is_plain(source, sizeof(uint64_t));
    if (self->wide || (self->count && array_is_plain(source, sizeof(uint32_t)))) {
        self->data = source->data;
        return true;
    }
    self->data = self->copy = allocate_items(self->count, sizeof(uint32_t));
    for (size_t i = 0; self->copy && i < self->count; i++)
        if (!store_index(self, i, array_integer(source, i, 0), what))
            return false;
    return self->copy != NULL;
}

/* Python takes True for 1, and so does PyTorch an item of a mask. */
static Py_ssize_t index_of(PyObject *item, size_t position, const char *what)
{
    bool boolean = PyBool_Check(item);
    if (!boolean && !PyObject_CheckBuffer(item) && is_array(item)) {
        array memory;
        array_init(&memory);
        boolean = array_open(&memory, item) && memory.layout.type == item_type_of(CODE_BOOL, 8);
        array_close(&memory);
    }
    if (boolean)
        PyErr_Format(PyExc_TypeError,
                     "%s[%zu] is a boolean, and indices are integers: a mask's are its nonzero()",
                     what, position);
    return PyErr_Occurred() ? -1 : PyNumber_AsSsize_t(item, NULL);
}

bool indices_in(indices *self, PyObject *object, const char *what)
{
    if (object == Py_None)
        return true;
    if (is_array(object))
        return indices_from_array(self, object, what);

    /* A list is read in place. Its items' __index__ may shorten it, which PyList_GetItem sees. */
    bool list = PyList_CheckExact(object);
    PyObject *items = list ? Py_NewRef(object) : as_tuple(object, what);
    if (!items)
        return false;
    self->count = (size_t)Py_SIZE(items);
    self->data = self->copy = allocate_items(self->count, sizeof(uint32_t));
    bool read = self->copy != NULL;
    for (size_t i = 0; read && i < self->count; i++) {
        PyObject *item = (list ? PyList_GetItem : PyTuple_GetItem)(items, (Py_ssize_t)i);
        Py_ssize_t index = -1;
        if (item && PyLong_CheckExact(item)) {
            index = PyLong_AsSsize_t(item);
        } else if (item) {
            Py_INCREF(item);
            index = index_of(item, i, what);
            Py_DECREF(item);
        }
        if (index == -1 && PyErr_Occurred()) {
            read = false;
            if (PyErr_ExceptionMatches(PyExc_OverflowError)) {
                PyErr_Clear();
                raise_text(FAR_ERR_RANGE, "%s[%zu] is out of bounds", what, i);
            }
        } else {
            read = store_index(self, i, (uint64_t)index, what);
        }
    }
    Py_DECREF(items);
    return read;
}

uint64_t indices_at(const indices *self, size_t position)
{
    if (!self->data)
        return position;
    return self->wide ? ((const uint64_t *)self->data)[position]
                      : ((const uint32_t *)self->data)[position];
}

bool indices_match(indices *one, indices *other)
{
    if (!one->data || !other->data || one->wide == other->wide)
        return true;
    indices *narrow = one->wide ? other : one;
    uint64_t *wide = allocate_items(narrow->count, sizeof *wide);
    if (!wide)
        return false;
    for (size_t i = 0; i < narrow->count; i++)
        wide[i] = (uint64_t)((const int32_t *)narrow->data)[i];
    PyMem_Free(narrow->copy);
    narrow->data = narrow->copy = wide;
    narrow->wide = true;
    return true;
}
