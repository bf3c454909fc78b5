/* A stand-in for libgdrapi.so.2, over the stand-in CUDA driver. It aborts where a caller breaks one
 * of the library's rules:
 *  - a pin starts on a 64 KiB page of the GPU, and a mapping is whole pages of its pin;
 *  - a pin is mapped at most once at a time, and unmapped before it is unpinned;
 *  - a copy stays inside its mapping, and the memory is still the one that was pinned;
 *  - no two threads change the pins of one driver handle at once. */
#ifndef TESTS_CACHE_GDRCOPY_STANDIN_H
#define TESTS_CACHE_GDRCOPY_STANDIN_H

#include <stddef.h>

/* The library exports one of these as `gdr_standin`. */
typedef struct gdr_standin_state {
    _Atomic unsigned pins;
    _Atomic unsigned maps;
    _Atomic unsigned live; /* pins */
    _Atomic unsigned refusals;
    _Atomic size_t written;
    _Atomic size_t read;
    size_t largest; /* pin that it grants; 0: any */
} gdr_standin_state;

#endif
