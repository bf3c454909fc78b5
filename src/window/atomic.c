#include "window/atomic.h"

#include <float.h>

__extension__ typedef __int128 int128;
__extension__ typedef unsigned __int128 uint128;
#if LDBL_MANT_DIG == 113
typedef long double float128;
#else
__extension__ typedef __float128 float128;
#endif

/* ---- The arithmetic of each type. Neither argument need be aligned ---- */

/* NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types and statements */
#define COMBINER(name, type, statements)                                                           \
    static void combine_##name(void *element, const void *operand, far_reduction reduction)        \
    {                                                                                              \
        type a;                                                                                    \
        type b;                                                                                    \
        memcpy(&a, element, sizeof a);                                                             \
        memcpy(&b, operand, sizeof b);                                                             \
        statements;                                                                                \
        memcpy(element, &a, sizeof a);                                                             \
    }

/* Whether a minimum, a maximum or a replacement takes the operand. */
#define TAKES_OPERAND(a, b)                                                                        \
    (reduction == FAR_REPLACE ||                                                                   \
     (reduction == FAR_MINIMUM || reduction == FAR_MINLOC ? (b) < (a) : (a) < (b)))

static inline uint128 combine_bits(uint128 a, uint128 b, far_reduction reduction, bool takes)
{
    switch (reduction) {
    case FAR_SUM:
        return a + b;
    case FAR_PRODUCT:
        return a * b;
    case FAR_AND:
        return a & b;
    case FAR_OR:
        return a | b;
    case FAR_XOR:
        return a ^ b;
    case FAR_LOGICAL_AND:
        return a && b;
    case FAR_LOGICAL_OR:
        return a || b;
    case FAR_LOGICAL_XOR:
        return !a != !b;
    default:
        return takes ? b : a;
    }
}

#define INTEGER(name, type)                                                                        \
    COMBINER(name, type,                                                                           \
             a = (type)combine_bits((uint128)a, (uint128)b, reduction, TAKES_OPERAND(a, b)))

#define REAL(name, type)                                                                           \
    COMBINER(name, type,                                                                           \
             a = reduction == FAR_SUM       ? a + b                                                \
                 : reduction == FAR_PRODUCT ? a * b                                                \
                 : TAKES_OPERAND(a, b)      ? b                                                    \
                                            : a)

#define COMPLEX(name, type)                                                                        \
    struct name {                                                                                  \
        type re;                                                                                   \
        type im;                                                                                   \
    };                                                                                             \
    COMBINER(name, struct name,                                                                    \
             a = (reduction == FAR_SUM ? (struct name){a.re + b.re, a.im + b.im}                   \
                  : reduction == FAR_PRODUCT                                                       \
                      ? (struct name){a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re}        \
                      : b))

/* The members are copied singly, so that the padding keeps its value. */
#define PAIR(name, value_type, location_type)                                                      \
    struct name {                                                                                  \
        value_type value;                                                                          \
        location_type location;                                                                    \
    };                                                                                             \
    static void combine_##name(void *element, const void *operand, far_reduction reduction)        \
    {                                                                                              \
        struct name a;                                                                             \
        struct name b;                                                                             \
        memcpy(&a, element, sizeof a);                                                             \
        memcpy(&b, operand, sizeof b);                                                             \
        if (!TAKES_OPERAND(a.value, b.value) && !(a.value == b.value && b.location < a.location))  \
            return;                                                                                \
        memcpy(element, operand, sizeof b.value);                                                  \
        memcpy((char *)element + offsetof(struct name, location), &b.location, sizeof b.location); \
    }
/* NOLINTEND(bugprone-macro-parentheses) */

INTEGER(int8, int8_t)
INTEGER(uint8, uint8_t)
INTEGER(int16, int16_t)
INTEGER(uint16, uint16_t)
INTEGER(int32, int32_t)
INTEGER(uint32, uint32_t)
INTEGER(int64, int64_t)
INTEGER(uint64, uint64_t)
INTEGER(int128, int128)
REAL(float, float)
REAL(double, double)
REAL(long_double, long double)
REAL(float128, float128)
COMPLEX(float_complex, float)
COMPLEX(double_complex, double)
COMPLEX(long_double_complex, long double)
COMPLEX(float128_complex, float128)
PAIR(int16_int32, int16_t, int32_t)
PAIR(int32_int32, int32_t, int32_t)
PAIR(int64_int32, int64_t, int32_t)
PAIR(float_int32, float, int32_t)
PAIR(double_int32, double, int32_t)
PAIR(long_double_int32, long double, int32_t)
PAIR(float_float, float, float)
PAIR(double_double, double, double)

enum {
    OF_ALL = 1 << FAR_REPLACE | 1 << FAR_KEEP,
    OF_COMPLEX = OF_ALL | 1 << FAR_SUM | 1 << FAR_PRODUCT,
    OF_REALS = OF_COMPLEX | 1 << FAR_MINIMUM | 1 << FAR_MAXIMUM,
    OF_BOOLS = OF_ALL | 1 << FAR_AND | 1 << FAR_OR | 1 << FAR_XOR | 1 << FAR_LOGICAL_AND |
               1 << FAR_LOGICAL_OR | 1 << FAR_LOGICAL_XOR,
    OF_INTEGERS = OF_REALS | OF_BOOLS,
    OF_PAIRS = OF_ALL | 1 << FAR_MINLOC | 1 << FAR_MAXLOC,
};

#define TRAITS(name, type, reductions) sizeof(type), _Alignof(type), (reductions), combine_##name
#define STRUCT_TRAITS(name, reductions) TRAITS(name, struct name, reductions)

const far_type_traits far_types[FAR_TYPES] = {
    [FAR_INT8] = {TRAITS(int8, int8_t, OF_INTEGERS)},
    [FAR_UINT8] = {TRAITS(uint8, uint8_t, OF_INTEGERS)},
    [FAR_INT16] = {TRAITS(int16, int16_t, OF_INTEGERS)},
    [FAR_UINT16] = {TRAITS(uint16, uint16_t, OF_INTEGERS)},
    [FAR_INT32] = {TRAITS(int32, int32_t, OF_INTEGERS)},
    [FAR_UINT32] = {TRAITS(uint32, uint32_t, OF_INTEGERS)},
    [FAR_INT64] = {TRAITS(int64, int64_t, OF_INTEGERS)},
    [FAR_UINT64] = {TRAITS(uint64, uint64_t, OF_INTEGERS)},
    [FAR_INT128] = {TRAITS(int128, int128, OF_INTEGERS)},
    [FAR_BOOL] = {TRAITS(uint8, uint8_t, OF_BOOLS)},
    [FAR_FLOAT] = {TRAITS(float, float, OF_REALS)},
    [FAR_DOUBLE] = {TRAITS(double, double, OF_REALS)},
    [FAR_LONG_DOUBLE] = {TRAITS(long_double, long double, OF_REALS)},
    [FAR_FLOAT128] = {TRAITS(float128, float128, OF_REALS)},
    [FAR_FLOAT_COMPLEX] = {STRUCT_TRAITS(float_complex, OF_COMPLEX)},
    [FAR_DOUBLE_COMPLEX] = {STRUCT_TRAITS(double_complex, OF_COMPLEX)},
    [FAR_LONG_DOUBLE_COMPLEX] = {STRUCT_TRAITS(long_double_complex, OF_COMPLEX)},
    [FAR_FLOAT128_COMPLEX] = {STRUCT_TRAITS(float128_complex, OF_COMPLEX)},
    [FAR_INT16_INT32] = {STRUCT_TRAITS(int16_int32, OF_PAIRS)},
    [FAR_INT32_INT32] = {STRUCT_TRAITS(int32_int32, OF_PAIRS)},
    [FAR_INT64_INT32] = {STRUCT_TRAITS(int64_int32, OF_PAIRS)},
    [FAR_FLOAT_INT32] = {STRUCT_TRAITS(float_int32, OF_PAIRS)},
    [FAR_DOUBLE_INT32] = {STRUCT_TRAITS(double_int32, OF_PAIRS)},
    [FAR_LONG_DOUBLE_INT32] = {STRUCT_TRAITS(long_double_int32, OF_PAIRS)},
    [FAR_FLOAT_FLOAT] = {STRUCT_TRAITS(float_float, OF_PAIRS)},
    [FAR_DOUBLE_DOUBLE] = {STRUCT_TRAITS(double_double, OF_PAIRS)},
};

size_t far_type_size(far_type type)
{
    return (unsigned)type < FAR_TYPES ? far_types[type].bytes : 0;
}

far_status far_atomic_refuse(far_type type, far_reduction reduction)
{
    if (!far_type_size(type))
        return FAR_FAIL(FAR_ERR_INVALID, "%d is not a far_type", (int)type);
    if (reduction < FAR_SUM || reduction > FAR_MAXLOC)
        return FAR_FAIL(FAR_ERR_INVALID, "%d is not a far_reduction", (int)reduction);
    return FAR_FAIL(FAR_ERR_INVALID, "%s",
                    reduction <= FAR_PRODUCT   ? "sum and product take numbers"
                    : reduction <= FAR_MAXIMUM ? "minimum and maximum take integers and reals"
                    : reduction < FAR_MINLOC   ? "and, or and xor take integers and bools"
                                               : "minloc and maxloc take pairs");
}

/* ---- Words ---- */

/* Defines the function that reduces words of one width. Doubles, the commonest elements that the
 * processor cannot add by itself, are summed without a call. */
#define WORD_REDUCER(bits)                                                                         \
    static inline void reduce_##bits(uint8_t *target, const uint8_t *operands, uint8_t *results,   \
                                     size_t length, far_type type, far_reduction reduction)        \
    {                                                                                              \
        bool adds = reduction == FAR_SUM && far_types[type].reductions == OF_INTEGERS;             \
        bool swaps = reduction == FAR_REPLACE && !far_type_has_padding(type);                      \
        for (size_t at = 0; at < length; at += (bits) / 8) {                                       \
            _Atomic uint##bits##_t *word = (void *)(target + at);                                  \
            uint##bits##_t operand = 0;                                                            \
            if (reduction != FAR_KEEP)                                                             \
                memcpy(&operand, operands + at, sizeof operand);                                   \
            uint##bits##_t old = adds    ? atomic_fetch_add(word, operand)                         \
                                 : swaps ? atomic_exchange(word, operand)                          \
                                         : atomic_load(word);                                      \
            for (bool done = adds || swaps || reduction == FAR_KEEP; !done;) {                     \
                uint64_t value = old;                                                              \
                if (type == FAR_DOUBLE && reduction == FAR_SUM)                                    \
                    combine_double(&value, operands + at, FAR_SUM);                                \
                else                                                                               \
                    far_types[type].combine(&value, &operand, reduction);                          \
                done = atomic_compare_exchange_weak(word, &old, (uint##bits##_t)value);            \
            }                                                                                      \
            if (results)                                                                           \
                memcpy(results + at, &old, sizeof old);                                            \
        }                                                                                          \
    }                                                                                              \
                                                                                                   \
    static void compare_##bits(void *target, uint64_t expected, uint64_t value, void *result)      \
    {                                                                                              \
        uint##bits##_t old = (uint##bits##_t)expected;                                             \
        atomic_compare_exchange_strong((_Atomic uint##bits##_t *)target, &old,                     \
                                       (uint##bits##_t)value);                                     \
        memcpy(result, &old, sizeof old);                                                          \
    }

WORD_REDUCER(8)
WORD_REDUCER(16)
WORD_REDUCER(32)
WORD_REDUCER(64)

/* ---- Sums of many words ---- */

typedef uint64_t integer_lanes __attribute__((vector_size(16)));
typedef double double_lanes __attribute__((vector_size(16)));

/* On x86 this sums two words with each locked instruction, which is atomic against those on one
 * word. A pair must be aligned to 16 bytes. */
static void sum_many(uint8_t *target, const uint8_t *operands, size_t length, far_type type)
{
    size_t at = (uintptr_t)target % 16;
    reduce_64(target, operands, NULL, at, type, FAR_SUM);
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
    for (; length - at >= sizeof(integer_lanes); at += sizeof(integer_lanes)) {
        volatile integer_lanes *pair = (void *)(target + at);
        integer_lanes operand;
        memcpy(&operand, operands + at, sizeof operand);
        bool stored;
        do { /* NOLINT(bugprone-infinite-loop): the instruction sets `stored`. */
            integer_lanes old = *pair;
            integer_lanes sum = type == FAR_DOUBLE
                                    ? (integer_lanes)((double_lanes)old + (double_lanes)operand)
                                    : old + operand;
            uint64_t low = old[0];
            uint64_t high = old[1];
            __asm__ volatile("lock cmpxchg16b %1"
                             : "=@ccz"(stored), "+m"(*pair), "+a"(low), "+d"(high)
                             : "b"(sum[0]), "c"(sum[1])
                             : "memory");
        } while (!stored);
    }
#endif
    reduce_64(target + at, operands + at, NULL, length - at, type, FAR_SUM);
}

/* ---- Any element ---- */

static void reduce_under_lock(uint8_t *target, const uint8_t *operands, uint8_t *results,
                              size_t length, far_type type, far_reduction reduction)
{
    size_t width = far_type_bytes(type);
    for (size_t at = 0; at < length; at += width) {
        uint8_t old[FAR_MAX_TYPE_BYTES];
        memcpy(old, target + at, width);
        if (reduction != FAR_KEEP)
            far_types[type].combine(target + at, operands + at, reduction);
        if (results)
            memcpy(results + at, old, width);
    }
}

void far_atomic_reduce(uint8_t *target, const uint8_t *operands, uint8_t *results, size_t length,
                       far_type type, far_reduction reduction, far_mutex *owner_lock)
{
    size_t width = far_type_bytes(type);
    if (FAR_UNLIKELY(!far_atomic_is_word((uintptr_t)target, type))) {
        far_lock(owner_lock);
        reduce_under_lock(target, operands, results, length, type, reduction);
        far_unlock(owner_lock);
    } else if (length >= 32 && reduction == FAR_SUM && !results &&
               (type == FAR_INT64 || type == FAR_UINT64 || type == FAR_DOUBLE)) {
        sum_many(target, operands, length, type);
    } else if (width == 8) {
        reduce_64(target, operands, results, length, type, reduction);
    } else if (width == 4) {
        reduce_32(target, operands, results, length, type, reduction);
    } else if (width == 2) {
        reduce_16(target, operands, results, length, type, reduction);
    } else {
        reduce_8(target, operands, results, length, type, reduction);
    }
}

void far_atomic_compare(uint8_t *target, uint64_t expected, uint64_t value, uint8_t *result,
                        far_type type, far_mutex *owner_lock)
{
    size_t width = far_type_bytes(type);
    if (FAR_UNLIKELY(!far_atomic_is_word((uintptr_t)target, type))) {
        far_lock(owner_lock);
        uint64_t old = far_bits_load(target, width);
        if (old == expected)
            memcpy(target, &value, width);
        far_unlock(owner_lock);
        memcpy(result, &old, width);
    } else if (width == 8) {
        compare_64(target, expected, value, result);
    } else if (width == 4) {
        compare_32(target, expected, value, result);
    } else if (width == 2) {
        compare_16(target, expected, value, result);
    } else {
        compare_8(target, expected, value, result);
    }
}
