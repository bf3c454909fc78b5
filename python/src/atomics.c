/* A window's atomics. */
#include "arguments.h"
#include "window.h"

#include <math.h>

typedef union scalar {
    int64_t int64;
    uint64_t uint64;
    float single;
    double real;
} scalar;

/* Where an atomic acts, and how. */
typedef struct target {
    uint32_t rank;
    uint64_t offset;
    far_reduction reduction;
    far_type type;
} target;

/* Gives RAW_BYTES for a type that arrays do not name, which must be given and applied to bytes. */
static item_type item_type_for(far_type type)
{
    uint64_t bits = 8 * far_type_size(type);
    switch (type) {
    case FAR_INT8:
    case FAR_INT16:
    case FAR_INT32:
    case FAR_INT64:
        return item_type_of(CODE_INT, bits);
    case FAR_UINT16:
    case FAR_UINT32:
    case FAR_UINT64:
        return item_type_of(CODE_UINT, bits);
    case FAR_FLOAT:
    case FAR_DOUBLE:
        return item_type_of(CODE_FLOAT, bits);
    case FAR_FLOAT_COMPLEX:
    case FAR_DOUBLE_COMPLEX:
        return item_type_of(CODE_COMPLEX, bits);
    case FAR_BOOL:
        return item_type_of(CODE_BOOL, bits);
    default:
        return RAW_BYTES;
    }
}

/* Gives 0 if no atomic acts on such items, or they are raw bytes. */
static int atomic_type_for(item_type items)
{
    for (int type = FAR_INT32; items != RAW_BYTES && far_type_size((far_type)type); type++)
        if (item_type_for((far_type)type) == items)
            return type;
    return 0;
}

static bool is_signed(far_type type)
{
    return type == FAR_INT8 || type == FAR_INT16 || type == FAR_INT32 || type == FAR_INT64;
}

static bool type_in(PyObject *given, int number, far_type *type)
{
    if (!int_in(given, "type", &number))
        return false;
    *type = (far_type)number;
    return far_type_size(*type) || REFUSE(FAR_ERR_INVALID, "type is %d, which is no Type", number);
}

/* `place` holds the rank and the offset. The library checks the reduction. */
static bool place_in(PyObject *const *place, PyObject *reduction, target *found)
{
    int number = FAR_SUM;
    found->offset = 0;
    bool read = rank_in(place[0], "rank", &found->rank) &&
                number_in(place[1], "offset", &found->offset) &&
                int_in(reduction, "reduction", &number);
    found->reduction = (far_reduction)number;
    return read;
}

/* The type is that of the target's array unless it is given, and for raw bytes FAR_INT64. */
static bool target_in(PyObject *object, PyObject *const *place, PyObject *reduction, PyObject *type,
                      target *found)
{
    const window_handle *window = (window_handle *)object;
    if (!place_in(place, reduction, found))
        return false;
    int number = atomic_type_for(window_type_at(window, found->rank));
    if (!type_in(type, number ? number : FAR_INT64, &found->type))
        return false;
    if (found->type > FAR_UINT16 && found->type != FAR_BOOL)
        return REFUSE(FAR_ERR_UNSUPPORTED, "this type needs arrays: use accumulate_ordered");
    return window_check_type(window, found->rank, item_type_for(found->type));
}

static bool integer_fits(PyObject *integer, far_type type, scalar *value)
{
    if (type == FAR_UINT64) {
        value->uint64 = PyLong_AsUnsignedLongLong(integer);
        return value->uint64 != UINT64_MAX || !PyErr_Occurred();
    }
    int overflow;
    int64_t wide = PyLong_AsLongLongAndOverflow(integer, &overflow);
    /* The narrow types are the leading bytes of the wide ones. */
    unsigned bits = type == FAR_BOOL ? 1 : 8 * (unsigned)far_type_size(type) - is_signed(type);
    value->int64 = wide;
    return !overflow && (wide >> bits == 0 || (is_signed(type) && wide >> bits == -1));
}

static bool scalar_in(PyObject *object, far_type type, scalar *value)
{
    if (type == FAR_FLOAT || type == FAR_DOUBLE) {
        double real = PyFloat_AsDouble(object);
        if (real == -1 && PyErr_Occurred())
            return false;
        if (type == FAR_DOUBLE) {
            value->real = real;
            return true;
        }
        value->single = (float)real;
        return !isinf(value->single) || isinf(real) ||
               REFUSE(FAR_ERR_RANGE, "%R does not fit the atomic's type", object);
    }
    PyObject *integer = PyNumber_Index(object);
    if (!integer)
        return false;
    bool fits = integer_fits(integer, type, value);
    Py_DECREF(integer);
    if (fits)
        return true;
    PyErr_Clear();
    return REFUSE(FAR_ERR_RANGE, "%R does not fit the atomic's type", object);
}

/* Ends the call that fetched `old`. */
static PyObject *finish(library_call *call, far_status status, far_type type, const scalar *old)
{
    if (!call_finish(call, status))
        return NULL;
    if (type == FAR_FLOAT || type == FAR_DOUBLE)
        return PyFloat_FromDouble(type == FAR_FLOAT ? old->single : old->real);
    if (type == FAR_BOOL)
        return PyBool_FromLong(old->uint64 != 0);
    uint64_t sign = UINT64_C(1) << (8 * far_type_size(type) - 1);
    return is_signed(type) ? PyLong_FromLongLong((int64_t)((old->uint64 ^ sign) - sign))
                           : PyLong_FromUnsignedLongLong(old->uint64);
}

PyObject *window_fetch_and_op(PyObject *self, PARAMETERS)
{
    static signature wanted = {"fetch_and_op", 2, 4,
                               .names = {"operand", "rank", "offset", "reduction", "type"}};
    PyObject *given[5] = {0};
    target at;
    scalar operand;
    scalar old = {0};
    library_call call;
    if (!parse(&wanted, ARGUMENTS, given) || !target_in(self, given + 1, given[3], given[4], &at) ||
        !scalar_in(given[0], at.type, &operand) || !CALL_BEGIN(&call, true, (handle *)self))
        return NULL;
    far_status status = far_window_fetch_and_op(native_of((handle *)self), &operand, &old, at.type,
                                                at.reduction, at.rank, at.offset);
    return finish(&call, status, at.type, &old);
}

PyObject *window_swap(PyObject *self, PARAMETERS)
{
    static signature wanted = {"swap", 2, 3, .names = {"value", "rank", "offset", "type"}};
    PyObject *given[4] = {0};
    target at;
    scalar value;
    scalar old = {0};
    library_call call;
    if (!parse(&wanted, ARGUMENTS, given) || !target_in(self, given + 1, NULL, given[3], &at) ||
        !scalar_in(given[0], at.type, &value) || !CALL_BEGIN(&call, true, (handle *)self))
        return NULL;
    far_status status =
        far_window_swap(native_of((handle *)self), &value, &old, at.type, at.rank, at.offset);
    return finish(&call, status, at.type, &old);
}

PyObject *window_compare_and_swap(PyObject *self, PARAMETERS)
{
    static signature wanted = {
        "compare_and_swap", 3, 4,
        .names = {"expected", "value", "rank", "offset", "type", "unaligned"}};
    PyObject *given[6] = {0};
    uint32_t unaligned = 0;
    target at;
    scalar expected;
    scalar value;
    scalar old = {0};
    library_call call;
    if (!parse(&wanted, ARGUMENTS, given) || !target_in(self, given + 2, NULL, given[4], &at) ||
        !scalar_in(given[0], at.type, &expected) || !scalar_in(given[1], at.type, &value) ||
        !flag_in(given[5], true, 1, &unaligned) || !CALL_BEGIN(&call, true, (handle *)self))
        return NULL;
    far_window *native = native_of((handle *)self);
    far_status status = unaligned
                            ? far_window_compare_and_swap_unaligned(native, &expected, &value, &old,
                                                                    at.type, at.rank, at.offset)
                            : far_window_compare_and_swap(native, &expected, &value, &old, at.type,
                                                          at.rank, at.offset);
    return finish(&call, status, at.type, &old);
}

bool atomic_type_in(PyObject *window, uint32_t rank, const array *operands, PyObject *given,
                    far_type *type)
{
    item_type items = operands->layout.type;
    int own = atomic_type_for(items);
    if (!given && !own)
        return REFUSE_TYPE("operands of %s need a `type`, which accumulate_ordered takes",
                           item_type_name(items).text);
    if (!type_in(given, own, type))
        return false;
    if (own && (far_type)own != *type)
        return REFUSE(FAR_ERR_MISMATCH, "the operands hold %s, which is not that Type",
                      item_type_name(items).text);
    return window_check_type((window_handle *)window, rank,
                             items == RAW_BYTES ? item_type_for(*type) : items);
}

PyObject *window_accumulate(PyObject *self, PARAMETERS)
{
    static signature wanted = {"accumulate", 2, 4,
                               .names = {"operands", "rank", "offset", "reduction"}};
    PyObject *given[4] = {0};
    target at;
    array operands;
    array_init(&operands);
    library_call call;
    bool begun =
        parse(&wanted, ARGUMENTS, given) && place_in(given + 1, given[3], &at) &&
        array_open_contiguous(&operands, given[0]) &&
        atomic_type_in(self, at.rank, &operands, NULL, &at.type) &&
        CALL_BEGIN(&call, true, (handle *)self) &&
        call_finish(&call, far_window_accumulate(native_of((handle *)self), operands.data,
                                                 operands.bytes / operands.item_bytes, at.type,
                                                 at.reduction, at.rank, at.offset));
    array_close(&operands);
    return none_if(begun);
}
