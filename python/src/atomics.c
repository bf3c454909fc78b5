/* A window's atomics. */
#include "arguments.h"
#include "window.h"

#include <math.h>

typedef union scalar {
    int32_t int32;
    uint32_t uint32;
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

static item_type item_type_for(far_type type)
{
    bool wide = type == FAR_INT64 || type == FAR_UINT64 || type == FAR_DOUBLE;
    bool is_signed = type == FAR_INT32 || type == FAR_INT64;
    unsigned code = type >= FAR_FLOAT ? CODE_FLOAT : is_signed ? CODE_INT : CODE_UINT;
    return item_type_of(code, wide ? 64 : 32);
}

/* Gives 0 if no atomic acts on such items. */
static int atomic_type_for(item_type items)
{
    int type = FAR_DOUBLE;
    while (type && item_type_for((far_type)type) != items)
        type--;
    return type;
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
    number = number ? number : FAR_INT64;
    if (!int_in(type, "type", &number))
        return false;
    if (number < FAR_INT32 || number > FAR_DOUBLE)
        return REFUSE(FAR_ERR_INVALID, "type is %d, which is no Type", number);
    found->type = (far_type)number;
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
    if (type == FAR_INT32)
        return !__builtin_add_overflow(wide, 0, &value->int32) && !overflow;
    if (type == FAR_UINT32)
        return !__builtin_add_overflow(wide, 0, &value->uint32) && !overflow;
    value->int64 = wide;
    return !overflow;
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
    switch (type) {
    case FAR_INT32:
        return PyLong_FromLong(old->int32);
    case FAR_UINT32:
        return PyLong_FromUnsignedLong(old->uint32);
    case FAR_INT64:
        return PyLong_FromLongLong(old->int64);
    case FAR_UINT64:
        return PyLong_FromUnsignedLongLong(old->uint64);
    default:
        return PyFloat_FromDouble(type == FAR_FLOAT ? old->single : old->real);
    }
}

PyObject *window_fetch_and_op(PyObject *self, PARAMETERS)
{
    static signature wanted = {"fetch_and_op", 2, 4,
                               .names = {"operand", "rank", "offset", "reduction", "type"}};
    PyObject *given[5] = {0};
    target at;
    scalar operand;
    scalar old;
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
    scalar old;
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
    static signature wanted = {"compare_and_swap", 3, 4,
                               .names = {"expected", "value", "rank", "offset", "type"}};
    PyObject *given[5] = {0};
    target at;
    scalar expected;
    scalar value;
    scalar old;
    library_call call;
    if (!parse(&wanted, ARGUMENTS, given) || !target_in(self, given + 2, NULL, given[4], &at) ||
        !scalar_in(given[0], at.type, &expected) || !scalar_in(given[1], at.type, &value) ||
        !CALL_BEGIN(&call, true, (handle *)self))
        return NULL;
    far_status status = far_window_compare_and_swap(native_of((handle *)self), &expected, &value,
                                                    &old, at.type, at.rank, at.offset);
    return finish(&call, status, at.type, &old);
}

static bool take_type(PyObject *window, const array *operands, target *at)
{
    item_type items = operands->layout.type;
    at->type = (far_type)atomic_type_for(items);
    if (!at->type)
        return REFUSE_TYPE("operands must be integers or floats of 32 or 64 bits, not %s",
                           item_type_name(items).text);
    return window_check_type((window_handle *)window, at->rank, items);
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
        array_open_contiguous(&operands, given[0]) && take_type(self, &operands, &at) &&
        CALL_BEGIN(&call, true, (handle *)self) &&
        call_finish(&call, far_window_accumulate(native_of((handle *)self), operands.data,
                                                 operands.bytes / operands.item_bytes, at.type,
                                                 at.reduction, at.rank, at.offset));
    array_close(&operands);
    return none_if(begun);
}
