/* There is no method that frees: PyTorch and others keep a buffer's object but not its export, so
 * only the last reference shows that the memory is out of use. */
#include "allocation.h"

#include "arguments.h"
#include "array.h"

#include <farcopy/backend/dlist.h>

#include <errno.h>
#include <sys/mman.h>

typedef struct allocation {
    far_dlist link; /* on `abandoned` */
    void *address;
    size_t length;
    bool alias;
} allocation;

typedef struct memory_object {
    PyObject ob_base;
    allocation *allocation;
} memory_object;

static PyTypeObject *memory_type;
static far_dlist abandoned = {&abandoned, &abandoned};

static allocation *allocation_of(PyObject *self)
{
    return ((memory_object *)self)->allocation;
}

/* Unmapping gigabytes takes a while, so it is done without the GIL. */
static void free_or_abandon(allocation *block)
{
    PyThreadState *thread = PyEval_SaveThread();
    far_status status = FAR_OK;
    if (block->address && block->alias)
        (void)munmap(block->address, block->length); /* cannot fail for a whole mapping */
    else if (block->address)
        status = far_memory_free(block->address);
    PyEval_RestoreThread(thread);
    if (status == FAR_ERR_BUSY)
        far_dlist_append(&abandoned, &block->link);
    else
        PyMem_Free(block);
}

void memory_free_abandoned(void)
{
    FAR_DLIST_EACH (link, &abandoned) {
        allocation *block = FAR_CONTAINER(link, allocation, link);
        if (far_memory_free(block->address) == FAR_ERR_BUSY)
            continue;
        far_dlist_remove(link);
        PyMem_Free(block);
    }
}

static memory_object *memory_new(size_t length)
{
    allocation *block = PyMem_Calloc(1, sizeof *block);
    memory_object *self = block ? PyObject_New(memory_object, memory_type) : NULL;
    if (!self) {
        PyMem_Free(block);
        return (memory_object *)PyErr_NoMemory();
    }
    self->allocation = block;
    block->length = length;
    return self;
}

PyObject *memory_alias(void *address, size_t length)
{
    memory_object *self = memory_new(length);
    if (!self || length == 0)
        return (PyObject *)self;
    void *alias = mremap(address, 0, length, MREMAP_MAYMOVE);
    if (alias == MAP_FAILED) {
        raise_text(FAR_ERR_SYSTEM, "mremap of %zu bytes failed with errno %d", length, errno);
        Py_DECREF((PyObject *)self);
        return NULL;
    }
    self->allocation->address = alias;
    self->allocation->alias = true;
    return (PyObject *)self;
}

bool memory_make_private(PyObject *alias)
{
    const allocation *block = allocation_of(alias);
    size_t length = block->length;
    if (!length)
        return true;
    void *copy = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (copy == MAP_FAILED)
        return false;
    memcpy(copy, block->address, length);
    if (mremap(copy, length, length, MREMAP_MAYMOVE | MREMAP_FIXED, block->address) != MAP_FAILED)
        return true;
    (void)munmap(copy, length); /* cannot fail for a whole mapping */
    return false;
}

PyObject *memory_allocate(PyObject *Py_UNUSED(module), PARAMETERS)
{
    static signature wanted = {"allocate", 1, 1, .names = {"length"}};
    PyObject *given = NULL;
    uint64_t length = 0;
    if (!parse(&wanted, ARGUMENTS, &given) || !number_in(given, "length", &length))
        return NULL;
    memory_object *self = memory_new(length);
    if (!self)
        return NULL;

    PyThreadState *thread = PyEval_SaveThread();
    far_status status = far_memory_allocate(length, &self->allocation->address);
    PyEval_RestoreThread(thread);
    if (status == FAR_OK)
        return (PyObject *)self;
    Py_DECREF((PyObject *)self);
    return raise_status(status);
}

PyObject *memory_block_of(PyObject *Py_UNUSED(module), PyObject *object)
{
    array memory;
    array_init(&memory);
    PyObject *block = NULL;
    if (array_open_contiguous(&memory, object))
        block = Py_BuildValue("(KK)", (uint64_t)(uintptr_t)memory.data, memory.bytes);
    array_close(&memory);
    return block;
}

static void dealloc(PyObject *self)
{
    free_or_abandon(allocation_of(self));
    PyObject_Free(self);
    Py_DECREF((PyObject *)memory_type);
}

static int get_buffer(PyObject *self, Py_buffer *view, int flags)
{
    const allocation *block = allocation_of(self);
    return PyBuffer_FillInfo(view, self, block->address, (Py_ssize_t)block->length, 0, flags);
}

static Py_ssize_t get_length(PyObject *self)
{
    return (Py_ssize_t)allocation_of(self)->length;
}

static PyObject *get_address(PyObject *self, void *Py_UNUSED(unused))
{
    return PyLong_FromVoidPtr(allocation_of(self)->address);
}

static PyObject *represent(PyObject *self)
{
    const allocation *block = allocation_of(self);
    return PyUnicode_FromFormat("<farcopy.Memory of %zu bytes at %p>", block->length,
                                block->address);
}

bool memory_init(PyObject *module)
{
    static PyGetSetDef properties[] = {
        {"address", get_address, NULL, "Where the memory starts.", NULL},
        {0},
    };
    PyType_Slot slots[] = {
        {Py_tp_doc, "A writable buffer from allocate(). It is freed with its last reference."},
        {Py_tp_dealloc, dealloc},
        {Py_tp_repr, represent},
        {Py_tp_getset, properties},
        {Py_bf_getbuffer, get_buffer},
        {Py_mp_length, get_length},
        {0},
    };
    PyType_Spec spec = {
        "farcopy.Memory", sizeof(memory_object), 0,
        Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    memory_type = (PyTypeObject *)PyType_FromSpec(&spec);
    return memory_type && PyModule_AddType(module, memory_type) == 0;
}
