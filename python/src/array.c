#include "array.h"

/* The layouts and numbers that the DLPack standard fixes, as of its version 1. */
enum { DL_CPU = 1, DL_CUDA = 2, DL_CUDA_HOST = 3, DL_CUDA_MANAGED = 13 };
enum { DL_READ_ONLY = 1 << 0, DL_COPIED = 1 << 1, DL_PADDED = 1 << 2 };

struct dl_tensor {
    char *data;
    int32_t device_type;
    int32_t device;
    int32_t dimensions;
    uint8_t type;
    uint8_t bits;
    uint16_t lanes;
    int64_t *shape;
    int64_t *strides; /* in items; null where it is contiguous */
    uint64_t offset;
};

struct dl_versioned {
    uint32_t major;
    uint32_t minor;
    void *context;
    void (*deleter)(struct dl_versioned *);
    uint64_t flags;
    struct dl_tensor tensor;
};

static bool has_dlpack(PyObject *object)
{
    return PyObject_HasAttrString(object, "__dlpack__");
}

bool is_array(PyObject *object)
{
    if (PyList_Check(object) || PyTuple_Check(object) || PyLong_Check(object))
        return false;
    return PyObject_CheckBuffer(object) || has_dlpack(object);
}

/* Dimensions are given from the last to the first. */
static void note_extent(layout *self, int dimension, int64_t extent)
{
    int64_t *last = &self->shape[MAX_DIMENSIONS - 1];
    if (dimension < MAX_DIMENSIONS - 1)
        self->shape[dimension] = extent;
    else if (dimension == self->dimensions - 1)
        *last = extent;
    else
        *last = (int64_t)((uint64_t)*last * (uint64_t)extent);
}

/* What the type of the items says of them as numbers. */
static void note_type(array *self, item_type type, int dimensions)
{
    size_t bits = self->item_bytes * 8;
    self->layout.known = true;
    self->layout.type = type;
    self->layout.dimensions = dimensions;
    self->is_signed = type == item_type_of(CODE_INT, bits);
    self->integers = (self->is_signed || type == item_type_of(CODE_UINT, bits)) &&
                     (bits == 8 || bits == 16 || bits == 32 || bits == 64);
}

static bool measure_tensor(array *self, const struct dl_tensor *tensor, uint64_t flags)
{
    uint64_t bits = (uint64_t)tensor->bits * tensor->lanes;
    if (flags & DL_PADDED)
        bits = far_round_up(bits, 8);
    self->item_bytes = bits / 8;
    note_type(self, item_type_of(tensor->type, tensor->bits), tensor->dimensions);
    self->contiguous = true;

    uint64_t items = 1;
    for (int32_t i = tensor->dimensions - 1; i >= 0; i--) {
        uint64_t stride = tensor->strides ? (uint64_t)tensor->strides[i] : items;
        if (tensor->shape[i] != 1 && stride != items)
            self->contiguous = false;
        note_extent(&self->layout, i, tensor->shape[i]);
        if (i < 2)
            self->strides[i] = (int64_t)(stride * self->item_bytes);
        if (tensor->shape[i] < 0 || __builtin_mul_overflow(items, tensor->shape[i], &items))
            return REFUSE(FAR_ERR_RANGE, "the tensor's shape is negative or overflows");
    }
    if (__builtin_mul_overflow(items, bits, &bits))
        return REFUSE(FAR_ERR_RANGE, "the tensor's size overflows");
    self->bytes = bits / 8 + (bits % 8 != 0);
    self->contiguous = self->contiguous || items == 0;
    return true;
}

/* The capsule is never marked as used, so dropping it calls the producer's deleter. */
static bool take_capsule(array *self, PyObject *object)
{
    PyObject *capsule;
    PyObject *storage;
    int immutable;
    PyObject *exported = call_helper("farcopy._foreign", "export", "(O)", object);
    bool taken = exported && PyArg_ParseTuple(exported, "OIpO", &capsule, &self->use.libraries,
                                              &immutable, &storage);
    if (taken) {
        self->capsule = Py_NewRef(capsule);
        self->read_only = immutable;
        taken = storage == Py_None || storage_fix(&self->storage, storage);
    }
    Py_XDECREF(exported);
    return taken;
}

static bool open_dlpack(array *self, PyObject *object)
{
    if (!take_capsule(self, object))
        return false;

    const struct dl_tensor *tensor;
    uint64_t flags = 0;
    if (PyCapsule_IsValid(self->capsule, "dltensor_versioned")) {
        const struct dl_versioned *versioned =
            PyCapsule_GetPointer(self->capsule, "dltensor_versioned");
        if (versioned->major != 1)
            return REFUSE(FAR_ERR_VERSION, "the tensor is of DLPack version %u, and not 1",
                          versioned->major);
        tensor = &versioned->tensor;
        flags = versioned->flags;
    } else if (PyCapsule_IsValid(self->capsule, "dltensor")) {
        tensor = PyCapsule_GetPointer(self->capsule, "dltensor");
    } else {
        return REFUSE_TYPE("__dlpack__ of %R gave no fresh DLPack capsule", Py_TYPE(object));
    }

    int device = tensor->device_type;
    if (device != DL_CPU && device != DL_CUDA && device != DL_CUDA_HOST &&
        device != DL_CUDA_MANAGED)
        return REFUSE(FAR_ERR_UNSUPPORTED,
                      "the tensor is on DLPack device type %d, and not on the host or a CUDA GPU",
                      device);
    if (flags & DL_COPIED)
        return REFUSE(FAR_ERR_INVALID, "%R exported a copy, and not its memory", Py_TYPE(object));
    self->data = far_pointer((uintptr_t)tensor->data + tensor->offset);
    if (device != DL_CUDA && device != DL_CUDA_MANAGED)
        self->use = (gpu_use){0};
    else if ((uint32_t)tensor->device < 64)
        self->use.gpus = UINT64_C(1) << tensor->device;
    else
        return REFUSE(FAR_ERR_LIMIT, "GPU %d is not among the first 64", tensor->device);
    self->read_only |= (flags & DL_READ_ONLY) != 0;
    self->tensor = tensor;
    return measure_tensor(self, tensor, flags);
}

/* In a format of the struct module, the names of fields stand between colons. */
static bool holds_objects(const char *format)
{
    bool in_name = false;
    for (; *format; format++) {
        if (*format == 'O' && !in_name)
            return true;
        in_name ^= *format == ':';
    }
    return false;
}

static bool measure_buffer(array *self, PyObject *object)
{
    const Py_buffer *view = &self->view;
    const char *format = view->format ? view->format : "";
    if (holds_objects(format))
        return REFUSE(FAR_ERR_INVALID, "the array holds Python objects, and not plain data");
    self->data = view->buf;
    self->bytes = (uint64_t)view->len;
    self->item_bytes = (size_t)view->itemsize;
    note_type(self, item_type_of_buffer(object, format, self->item_bytes), view->ndim);
    self->contiguous = PyBuffer_IsContiguous(view, 'C');
    self->read_only = view->readonly;
    self->use = (gpu_use){0};

    /* ctypes leaves the strides out. */
    Py_ssize_t stride = view->itemsize;
    for (int i = view->ndim - 1; i >= 0; i--) {
        note_extent(&self->layout, i, view->shape[i]);
        if (i < 2)
            self->strides[i] = view->strides ? view->strides[i] : stride;
        stride *= view->shape[i];
    }
    return true;
}

bool array_open(array *self, PyObject *object)
{
    if (PyObject_CheckBuffer(object)) {
        if (PyObject_GetBuffer(object, &self->view, PyBUF_RECORDS_RO) == 0)
            return measure_buffer(self, object);
        /* Types such as bfloat16 have no format, and arrays on a GPU have no buffer after all. */
        PyErr_Clear();
        bool other_way = has_dlpack(object);
        if (PyObject_GetBuffer(object, &self->view, PyBUF_STRIDED_RO) == 0)
            return measure_buffer(self, object);
        self->view.obj = NULL;
        if (!other_way)
            return false;
        PyErr_Clear();
    } else if (!has_dlpack(object)) {
        return REFUSE_TYPE("%R has neither the buffer protocol nor DLPack", Py_TYPE(object));
    }
    return open_dlpack(self, object);
}

bool array_open_contiguous(array *self, PyObject *object)
{
    if (!array_open(self, object))
        return false;
    if (!self->contiguous)
        return REFUSE(FAR_ERR_INVALID,
                      "the array is not contiguous in C's order: register the array that it is a "
                      "view of and give the view as a block, or make a contiguous copy");
    return true;
}

void array_close(array *self)
{
    /* Releasing may run Python code, which may come here again. */
    PyObject *capsule = self->capsule;
    self->capsule = NULL;
    if (self->view.obj)
        PyBuffer_Release(&self->view);
    if (!capsule)
        return;
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    storage_release(&self->storage);
    Py_DECREF(capsule);
    PyErr_Restore(type, value, traceback);
}

static bool check_writable(const array *self, bool to_be_written)
{
    if (to_be_written && self->read_only)
        return REFUSE(FAR_ERR_PERMISSION, "the array is read-only or immutable");
    return true;
}

bool array_open_memory(array *self, PyObject *object, bool to_be_written)
{
    return array_open_contiguous(self, object) && check_writable(self, to_be_written);
}

static bool open_strided(array *self, PyObject *object, bool to_be_written)
{
    return array_open(self, object) && check_writable(self, to_be_written);
}

static void hold_destroy(PyObject *hold)
{
    array *memory = PyCapsule_GetPointer(hold, NULL);
    array_close(memory);
    PyMem_Free(memory);
}

static PyObject *open_hold(bool (*open)(array *, PyObject *, bool), PyObject *object,
                           bool to_be_written, const array **memory)
{
    array *opened = PyMem_Malloc(sizeof *opened);
    if (!opened)
        return PyErr_NoMemory();
    PyObject *hold = PyCapsule_New(opened, NULL, hold_destroy);
    if (!hold) {
        PyMem_Free(opened);
        return NULL;
    }
    array_init(opened);
    *memory = opened;
    if (!open(opened, object, to_be_written))
        Py_CLEAR(hold);
    return hold;
}

PyObject *hold_new(PyObject *object, bool to_be_written, const array **memory)
{
    return open_hold(array_open_memory, object, to_be_written, memory);
}

PyObject *hold_strided(PyObject *object, bool to_be_written, const array **memory)
{
    return open_hold(open_strided, object, to_be_written, memory);
}

bool array_geometry(const array *self, geometry *found)
{
    if ((unsigned)self->layout.dimensions > FAR_MAX_DIMENSIONS)
        return REFUSE(FAR_ERR_LIMIT, "the array has over %d dimensions", FAR_MAX_DIMENSIONS);
    if (!self->item_bytes)
        return REFUSE(FAR_ERR_UNSUPPORTED, "the array's items are not whole bytes");
    found->count = (uint32_t)self->layout.dimensions;
    uint64_t dense = self->item_bytes;
    for (uint32_t i = found->count; i-- > 0; dense *= found->shape[i]) {
        found->strides[i] = (int64_t)dense;
        if (self->view.obj) {
            found->shape[i] = (uint64_t)self->view.shape[i];
            if (self->view.strides)
                found->strides[i] = self->view.strides[i];
        } else {
            found->shape[i] = (uint64_t)self->tensor->shape[i];
            if (self->tensor->strides)
                found->strides[i] =
                    (int64_t)((uint64_t)self->tensor->strides[i] * self->item_bytes);
        }
    }
    return true;
}

uint64_t array_integer(const array *self, size_t row, size_t column)
{
    const char *item = self->data + (int64_t)row * self->strides[0];
    if (column)
        item += (int64_t)column * self->strides[1];
    uint64_t value = 0;
    memcpy((char *)&value + (PY_LITTLE_ENDIAN ? 0 : 8 - self->item_bytes), item, self->item_bytes);
    uint64_t sign = self->is_signed ? UINT64_C(1) << (self->item_bytes * 8 - 1) : 0;
    return (value ^ sign) - sign;
}
