/* Counts the library's allocations and makes them fail. A test gets this by linking
 * farcopy_allocator and the static library, whose calls the linker then sends here. It works under
 * the sanitizers, which find what a failure leaks. */
#ifndef FAR_HARNESS_ALLOCATOR_H
#define FAR_HARNESS_ALLOCATOR_H

#include <stdint.h>

/* On every thread, so far. The test's own calls count too. */
uint64_t allocator_calls(void);

/* Lets `spared` more allocations succeed, and fails the `count` after them. */
void allocator_fail(uint64_t spared, uint64_t count);

/* Fails no more. Gives how many failed since allocator_fail. */
uint64_t allocator_relent(void);

#endif
