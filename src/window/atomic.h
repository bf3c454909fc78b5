/* Atomic operations on host memory. Every path ends in these functions, on a processor of the
 * owner's host, so different paths can update the same word. Values are passed as raw bits. */
#ifndef FAR_WINDOW_ATOMIC_H
#define FAR_WINDOW_ATOMIC_H

#include <farcopy/backend/common.h>
#include <farcopy/window.h>
#include <string.h>

static inline size_t far_type_bytes(far_type type)
{
    return type == FAR_INT32 || type == FAR_UINT32 || type == FAR_FLOAT ? 4 : 8;
}

static inline far_status far_atomic_check(far_type type, far_reduction reduction)
{
    if (FAR_UNLIKELY(type < FAR_INT32 || type > FAR_DOUBLE))
        return FAR_FAIL(FAR_ERR_INVALID, "%d is not a far_type", (int)type);
    if (FAR_UNLIKELY(reduction < FAR_SUM || reduction > FAR_KEEP))
        return FAR_FAIL(FAR_ERR_INVALID, "%d is not a far_reduction", (int)reduction);
    if (FAR_UNLIKELY(type >= FAR_FLOAT && reduction >= FAR_AND && reduction <= FAR_XOR))
        return FAR_FAIL(FAR_ERR_INVALID, "and, or and xor take integers");
    return FAR_OK;
}

static inline uint64_t far_bits_load(const void *from, size_t width)
{
    uint64_t bits = 0;
    if (width == 8)
        memcpy(&bits, from, 8);
    else
        memcpy(&bits, from, 4);
    return bits;
}

static inline void far_bits_store(void *to, uint64_t bits, size_t width)
{
    if (width == 8)
        memcpy(to, &bits, 8);
    else
        memcpy(to, &bits, 4);
}

/* Both functions return the previous value of `target`, which must be aligned. */
uint64_t far_atomic_reduce(void *target, uint64_t operand, far_type type, far_reduction reduction);
uint64_t far_atomic_compare(void *target, uint64_t expected, uint64_t value, size_t width);

#endif
