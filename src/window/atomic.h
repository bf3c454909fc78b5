/* Atomic operations on host memory. Every path ends in these functions, on a processor of the
 * owner's host, so different paths can update the same element.
 *
 * A *word* is an element of up to 8 bytes that is aligned to its size. Any process that has mapped
 * a word updates it with the processor's atomics. Other elements are updated by their owner alone,
 * under a lock, so that no other rank can die while it holds that lock. */
#ifndef FAR_WINDOW_ATOMIC_H
#define FAR_WINDOW_ATOMIC_H

#include <farcopy/backend/error.h>
#include <farcopy/backend/sync.h>
#include <farcopy/window.h>

#include <string.h>

enum { FAR_TYPES = FAR_DOUBLE_DOUBLE + 1, FAR_MAX_TYPE_BYTES = 32 };

typedef struct far_type_traits {
    uint8_t bytes; /* a power of two */
    uint8_t alignment;
    uint16_t reductions; /* a bit for each that takes the type */
    void (*combine)(void *element, const void *operand, far_reduction reduction);
} far_type_traits;

extern const far_type_traits far_types[FAR_TYPES];

far_status far_atomic_refuse(far_type type, far_reduction reduction);

/* The other functions here take only what has passed this check. */
static inline far_status far_atomic_check(far_type type, far_reduction reduction)
{
    if (FAR_UNLIKELY((unsigned)type >= FAR_TYPES || (unsigned)reduction > FAR_MAXLOC ||
                     !(far_types[type].reductions >> reduction & 1)))
        return far_atomic_refuse(type, reduction);
    return FAR_OK;
}

static inline size_t far_type_bytes(far_type type)
{
    return far_types[type].bytes;
}

static inline bool far_atomic_is_word(uint64_t address, far_type type)
{
    return far_type_bytes(type) <= 8 && !(address & (far_type_bytes(type) - 1));
}

static inline bool far_type_has_padding(far_type type)
{
    return type == FAR_INT16_INT32 || type == FAR_INT64_INT32 || type == FAR_DOUBLE_INT32 ||
           type == FAR_LONG_DOUBLE_INT32;
}

/* Copies with constant lengths for the common cases, which spares them a call. */
static inline void far_copy_short(void *to, const void *from, size_t length)
{
    if (length == 8)
        memmove(to, from, 8);
    else if (length == 4)
        memmove(to, from, 4);
    else
        memmove(to, from, length);
}

static inline uint64_t far_bits_load(const void *from, size_t width)
{
    uint64_t bits = 0;
    far_copy_short(&bits, from, width);
    return bits;
}

/* Combines the elements in `length` bytes with their operands. `results` may be null, and so may
 * `operands` under FAR_KEEP, and `owner_lock` if the elements are words. */
void far_atomic_reduce(uint8_t *target, const uint8_t *operands, uint8_t *results, size_t length,
                       far_type type, far_reduction reduction, far_mutex *owner_lock);

/* The same for one element of up to 8 bytes, which stores `value` if it has the bits `expected`. */
void far_atomic_compare(uint8_t *target, uint64_t expected, uint64_t value, uint8_t *result,
                        far_type type, far_mutex *owner_lock);

#endif
