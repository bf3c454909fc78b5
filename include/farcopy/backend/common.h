/* Small definitions that the library and its backends share. */
#ifndef FARCOPY_BACKEND_COMMON_H
#define FARCOPY_BACKEND_COMMON_H

#include <farcopy/backend/error.h>

#include <inttypes.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define FAR_KIB UINT64_C(1024)
#define FAR_MIB (FAR_KIB * 1024)
#define FAR_GIB (FAR_MIB * 1024)
#define FAR_CACHE_LINE 64

#define FAR_COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define FAR_CONTAINER(pointer, type, member)                                                       \
    ((type *)(void *)((char *)(pointer)-offsetof(type, member)))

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
