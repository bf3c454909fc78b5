#include "harness/allocator.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

/* Relaxed, so that they order nothing for ThreadSanitizer. */
#define LOAD(counter) atomic_load_explicit(&(counter), memory_order_relaxed)
#define COUNT(counter) atomic_fetch_add_explicit(&(counter), 1, memory_order_relaxed)

static _Atomic uint64_t calls, first_failure, end_of_failures, failures;

uint64_t allocator_calls(void)
{
    return LOAD(calls);
}

void allocator_fail(uint64_t spared, uint64_t count)
{
    end_of_failures = 0;
    failures = 0;
    first_failure = calls + spared;
    end_of_failures = first_failure + count;
}

uint64_t allocator_relent(void)
{
    end_of_failures = 0;
    return failures;
}

static bool must_fail(void)
{
    uint64_t number = COUNT(calls);
    if (number >= LOAD(end_of_failures) || number < LOAD(first_failure))
        return false;
    COUNT(failures);
    errno = ENOMEM;
    return true;
}

#define WRAP(type, name, parameters, arguments, failure)                                           \
    type __real_##name parameters;                                                                 \
    type __wrap_##name parameters;                                                                 \
    type __wrap_##name parameters                                                                  \
    {                                                                                              \
        return must_fail() ? (failure) : __real_##name arguments;                                  \
    }

WRAP(void *, malloc, (size_t size), (size), NULL)
WRAP(void *, calloc, (size_t count, size_t size), (count, size), NULL)
WRAP(void *, realloc, (void *old, size_t size), (old, size), NULL)
WRAP(void *, reallocarray, (void *old, size_t count, size_t size), (old, count, size), NULL)
WRAP(void *, aligned_alloc, (size_t alignment, size_t size), (alignment, size), NULL)
WRAP(int, posix_memalign, (void **made, size_t alignment, size_t size), (made, alignment, size),
     ENOMEM)
WRAP(char *, strdup, (const char *text), (text), NULL)
