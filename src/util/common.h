/* Small definitions that every part of the library uses. */
#ifndef FAR_UTIL_COMMON_H
#define FAR_UTIL_COMMON_H

#include <farcopy/backend.h>

#include <inttypes.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define FAR_KIB UINT64_C(1024)
#define FAR_MIB (FAR_KIB * 1024)
#define FAR_GIB (FAR_MIB * 1024)
#define FAR_CACHE_LINE 64
#define FAR_MESSAGE_BYTES 512

#define FAR_COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define FAR_CONTAINER(pointer, type, member)                                                       \
    ((type *)(void *)((char *)(pointer)-offsetof(type, member)))
#define FAR_UNLIKELY(condition) __builtin_expect(!!(condition), 0)

/* Returns from the calling function unless `call` gives FAR_OK. */
#define FAR_TRY(call)                                                                              \
    do {                                                                                           \
        far_status tried_ = (call);                                                                \
        if (FAR_UNLIKELY(tried_ != FAR_OK))                                                        \
            return tried_;                                                                         \
    } while (0)

/* far_fail, written so that the compiler and the analyzer see which status comes back. */
#define FAR_FAIL(status, ...) (far_fail((status), __VA_ARGS__), (status))
#define FAR_FAIL_MEMORY(what) FAR_FAIL(FAR_ERR_NO_MEMORY, "out of memory for %s", (what))

/* Converts an error code from a peer, whose later version may have codes that this one lacks. */
static inline far_status far_status_of_peer(unsigned code)
{
    return code > FAR_PENDING && code <= FAR_ERR_FORKED ? (far_status)code : FAR_ERR_PROTOCOL;
}

/* Returns FAR_ERR_INVALID from the calling function if a pointer argument is null. */
#define FAR_REQUIRE(argument)                                                                      \
    do {                                                                                           \
        if (FAR_UNLIKELY(!(argument)))                                                             \
            return FAR_FAIL(FAR_ERR_INVALID, "%s: `%s` is null", __func__, #argument);             \
    } while (0)

static inline uint64_t far_min(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static inline uint64_t far_max(uint64_t a, uint64_t b)
{
    return a > b ? a : b;
}

static inline uint64_t far_round_up(uint64_t value, uint64_t unit)
{
    return (value + unit - 1) / unit * unit;
}

/* Whether `length` bytes at `offset` lie within `size` bytes. Cannot overflow. */
static inline bool far_within(uint64_t offset, uint64_t length, uint64_t size)
{
    return offset <= size && length <= size - offset;
}

/* Addresses are integers wherever they may be another process's. */
static inline void *far_pointer(uint64_t address)
{
    return (void *)(uintptr_t)address; /* NOLINT(performance-no-int-to-ptr) */
}

/* Pauses the processor for one iteration of a spin loop. */
static inline void far_relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* A reference count, which starts at 1. far_refs_drop returns true for the last reference. */
typedef _Atomic uint32_t far_refs;

static inline void far_refs_hold(far_refs *refs)
{
    atomic_fetch_add_explicit(refs, 1, memory_order_relaxed);
}

static inline bool far_refs_drop(far_refs *refs)
{
    return atomic_fetch_sub_explicit(refs, 1, memory_order_acq_rel) == 1;
}

/* Takes a reference unless the last one is gone. */
static inline bool far_refs_try_hold(far_refs *refs)
{
    uint32_t seen = atomic_load(refs);
    while (seen != 0)
        if (atomic_compare_exchange_weak(refs, &seen, seen + 1))
            return true;
    return false;
}

#endif
