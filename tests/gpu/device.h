/* GPU memory for tests, from whichever libcuda.so.1 the loader finds: the driver or the stand-in.
 * Only gpu_lacking reports a failure; the others abort. None leaves a context on the thread. */
#ifndef TESTS_GPU_DEVICE_H
#define TESTS_GPU_DEVICE_H

#include <stdbool.h>
#include <stddef.h>

/* Initializes the driver. Null if there is a GPU, and otherwise the reason to skip. */
const char *gpu_lacking(void);

bool gpu_is_standin(void);
bool gpu_has_fabric(void);
int gpu_count(void);

typedef enum gpu_memory {
    GPU_PLAIN,       /* as from cudaMalloc */
    GPU_CHAIN,       /* 2 MiB allocations mapped side by side, like an expandable segment */
    GPU_UNSHAREABLE, /* the same, but made so that it cannot be exported */
    GPU_FABRIC,      /* the same, to be exported as fabric handles alone */
    GPU_PINNED,      /* host memory, as from cudaMallocHost */
} gpu_memory;

void *gpu_allocate(int device, gpu_memory memory, size_t length);
void gpu_free(void *address);

/* As vLLM's sleep mode: unmaps and releases a chain, and maps fresh memory at its address. */
void gpu_sleep(void *address);
void gpu_wake(void *address);

/* Does both to some of a chain's allocations. */
void gpu_remap(void *address, size_t offset, size_t length);

/* Between any two kinds of memory. The bytes have arrived on return. */
void gpu_copy(void *to, const void *from, size_t length);

size_t gpu_free_bytes(int device);
bool gpu_is_pinned(const void *address);

/* A stream on GPU 0 that stands still until it is let go, and then copies. */
typedef struct gpu_stall gpu_stall;
gpu_stall *gpu_stall_begin(void *to, const void *from, size_t length);
void *gpu_stall_stream(gpu_stall *stall);
void gpu_stall_lift(gpu_stall *stall);
void gpu_stall_end(gpu_stall *stall); /* waits for the copy */

/* Captures a graph on GPU 0 in the strictest mode. End says whether the capture stayed valid. */
void *gpu_capture_begin(void);
bool gpu_capture_end(void *stream);

/* Each is since its last call, and the first is in thread blocks. Only the stand-in knows them;
 * otherwise they are 0. */
unsigned gpu_widest_launch(void);
unsigned gpu_launches(void);
unsigned gpu_modules_loaded(void);

#endif
