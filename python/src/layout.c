#include "layout.h"

/* Indexed by DLPack's code. The names from CODE_FLOAT8 on include the size. */
static const char *const names[] = {
    "int",
    "uint",
    "float",
    "void",
    "bfloat",
    "complex",
    "bool",
    "float8_e3m4",
    "float8_e4m3",
    "float8_e4m3b11fnuz",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
    "float6_e2m3fn",
    "float6_e3m2fn",
    "float4_e2m1fn",
};

type_name item_type_name(item_type type)
{
    type_name name = {"uint8"};
    if (type == RAW_BYTES)
        return name;
    unsigned code = (type >> 8) % 128U - 1;
    unsigned size = type & UINT8_MAX;
    const char *order = type & SWAPPED_BYTES ? "byte-swapped " : "";
    if (code == CODE_OPAQUE || code >= FAR_COUNT(names))
        (void)snprintf(name.text, sizeof name.text, "items of size %u", size);
    else if (code >= CODE_BOOL)
        (void)snprintf(name.text, sizeof name.text, "%s", names[code]);
    else
        (void)snprintf(name.text, sizeof name.text, "%s%s%u", order, names[code], size);
    return name;
}

/* NumPy has no format for the types that other packages add to it, such as bfloat16. */
static item_type type_by_name(PyObject *object, size_t item_bytes)
{
    PyObject *dtype = PyObject_GetAttrString(object, "dtype");
    PyObject *text = dtype ? PyObject_Str(dtype) : NULL;
    item_type found = dtype || item_bytes > 1 ? item_type_of(CODE_OPAQUE, item_bytes) : RAW_BYTES;
    for (unsigned code = CODE_BFLOAT; text && code < FAR_COUNT(names); code++) {
        item_type type = item_type_of(code, item_bytes * 8);
        if (PyUnicode_CompareWithASCIIString(text, item_type_name(type).text) == 0)
            found = type;
    }
    Py_XDECREF(text);
    Py_XDECREF(dtype);
    PyErr_Clear();
    return found;
}

static unsigned code_of(const char *format)
{
    if (format[0] == 'Z')
        return CODE_COMPLEX;
    if (!format[0] || format[1])
        return CODE_OPAQUE;
    switch (format[0]) {
    case 'b':
    case 'h':
    case 'i':
    case 'l':
    case 'q':
    case 'n':
        return CODE_INT;
    case 'c':
    case 'B':
    case 'H':
    case 'I':
    case 'L':
    case 'Q':
    case 'N':
        return CODE_UINT;
    case 'e':
    case 'f':
    case 'd':
    case 'g':
        return CODE_FLOAT;
    case '?':
        return CODE_BOOL;
    default:
        return CODE_OPAQUE;
    }
}

item_type item_type_of_buffer(PyObject *object, const char *format, size_t item_bytes)
{
    if (!*format)
        return type_by_name(object, item_bytes);
    bool big = *format == '>' || *format == '!';
    bool swapped = item_bytes > 1 && (PY_LITTLE_ENDIAN ? big : *format == '<');
    unsigned code = code_of(format + (big || *format == '<' || *format == '=' || *format == '@'));
    if (code == CODE_OPAQUE)
        return item_type_of(code, item_bytes);
    return item_type_of(code, item_bytes * 8) | (swapped ? SWAPPED_BYTES : 0);
}

static size_t kept_dimensions(const layout *self)
{
    return (size_t)(self->dimensions < MAX_DIMENSIONS ? self->dimensions : MAX_DIMENSIONS);
}

bool layouts_equal(const layout *one, const layout *other)
{
    return one->known == other->known && one->type == other->type &&
           one->dimensions == other->dimensions &&
           memcmp(one->shape, other->shape, kept_dimensions(one) * sizeof *one->shape) == 0;
}

/* Viewing an array as bytes changes its shape too. But two arrays of uint8 that each have several
 * dimensions are ordinary data, such as images, so their shapes must agree. */
static bool is_raw(const layout *self, const layout *other)
{
    return !self->known ||
           (self->type == RAW_BYTES && (self->dimensions <= 1 || other->type != RAW_BYTES));
}

PyObject *shape_out(const uint64_t *shape, size_t count)
{
    PyObject *list = PyList_New(0);
    for (size_t i = 0; list && i < count; i++)
        append_or_drop(&list, PyLong_FromUnsignedLongLong(shape[i]));
    PyObject *tuple = list ? PyList_AsTuple(list) : NULL;
    Py_XDECREF(list);
    return tuple;
}

bool layouts_check(const layout *local, const layout *remote, size_t block)
{
    if (is_raw(local, remote) || is_raw(remote, local) || layouts_equal(local, remote))
        return true;
    PyObject *ours = shape_out((const uint64_t *)local->shape, kept_dimensions(local));
    PyObject *theirs =
        ours ? shape_out((const uint64_t *)remote->shape, kept_dimensions(remote)) : NULL;
    if (theirs)
        raise_text(FAR_ERR_MISMATCH,
                   "block %zu: the local array is %s of shape %R, and the remote one %s of shape "
                   "%R; to copy raw bytes, give a flat view of either as uint8",
                   block, item_type_name(local->type).text, ours, item_type_name(remote->type).text,
                   theirs);
    Py_XDECREF(theirs);
    Py_XDECREF(ours);
    return false;
}
