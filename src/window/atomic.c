#include "window/atomic.h"

static uint64_t load(void *target, size_t width)
{
    return width == 8 ? atomic_load((_Atomic uint64_t *)target)
                      : atomic_load((_Atomic uint32_t *)target);
}

uint64_t far_atomic_compare(void *target, uint64_t expected, uint64_t value, size_t width)
{
    uint32_t narrow = (uint32_t)expected;
    if (width == 8) {
        atomic_compare_exchange_strong((_Atomic uint64_t *)target, &expected, value);
        return expected;
    }
    atomic_compare_exchange_strong((_Atomic uint32_t *)target, &narrow, (uint32_t)value);
    return narrow;
}

/* A double holds a float's sums and products exactly enough to round to the same float. */
static double to_real(uint64_t bits, far_type type)
{
    float narrow;
    double wide;
    memcpy(&narrow, &bits, sizeof narrow);
    memcpy(&wide, &bits, sizeof wide);
    return type == FAR_FLOAT ? narrow : wide;
}

static uint64_t from_real(double wide, far_type type)
{
    float narrow = (float)wide;
    return type == FAR_FLOAT ? far_bits_load(&narrow, 4) : far_bits_load(&wide, 8);
}

static bool is_less(uint64_t a, uint64_t b, far_type type)
{
    if (type >= FAR_FLOAT)
        return to_real(a, type) < to_real(b, type);
    if (type == FAR_INT32)
        return (int32_t)(uint32_t)a < (int32_t)(uint32_t)b;
    return type == FAR_INT64 ? (int64_t)a < (int64_t)b : a < b;
}

static uint64_t combine(uint64_t old, uint64_t operand, far_type type, far_reduction reduction)
{
    switch (reduction) {
    case FAR_SUM:
        return from_real(to_real(old, type) + to_real(operand, type), type);
    case FAR_PRODUCT:
        return type >= FAR_FLOAT ? from_real(to_real(old, type) * to_real(operand, type), type)
                                 : old * operand;
    case FAR_MINIMUM:
        return is_less(operand, old, type) ? operand : old;
    case FAR_MAXIMUM:
        return is_less(old, operand, type) ? operand : old;
    case FAR_AND:
        return old & operand;
    case FAR_OR:
        return old | operand;
    default:
        return old ^ operand;
    }
}

uint64_t far_atomic_reduce(void *target, uint64_t operand, far_type type, far_reduction reduction)
{
    size_t width = far_type_bytes(type);
    _Atomic uint64_t *wide = target;
    _Atomic uint32_t *narrow = target;
    if (reduction == FAR_SUM && type < FAR_FLOAT)
        return width == 8 ? atomic_fetch_add(wide, operand)
                          : atomic_fetch_add(narrow, (uint32_t)operand);
    if (reduction == FAR_REPLACE)
        return width == 8 ? atomic_exchange(wide, operand)
                          : atomic_exchange(narrow, (uint32_t)operand);

    uint64_t old = load(target, width);
    while (reduction != FAR_KEEP) {
        uint64_t seen =
            far_atomic_compare(target, old, combine(old, operand, type, reduction), width);
        if (seen == old)
            break;
        old = seen;
    }
    return old;
}
