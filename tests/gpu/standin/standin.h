/* A stand-in for libcuda.so.1, with two GPUs or more. It is stricter than the driver: where a real
 * GPU would fault or do something undefined, it aborts.
 *
 * Device memory is a memfd that the CPU cannot touch at its device address. Each stream is a
 * thread. It knows farcopy's kernels alone. It honours CUDA_VISIBLE_DEVICES (indices), and:
 *
 *     STANDIN_CUDA_GPUS=8       there are this many GPUs, at most 8
 *     STANDIN_CUDA_DMABUF=0     device memory cannot be exported as a dma-buf
 *     STANDIN_CUDA_PEERS=0      the GPUs cannot reach each other
 *     STANDIN_CUDA_DELAY=500    each kernel and copy starts this many microseconds late
 *     STANDIN_CUDA_TURN=2000    each kernel waits this long for another process's turn to end
 *     STANDIN_CUDA_DRIVER=12020 the release of CUDA that the driver is for
 *     STANDIN_CUDA_KERNELS=0    no module can be loaded
 *     STANDIN_CUDA_PIN_DELAY=9  pinning takes this many microseconds for each MiB
 *     STANDIN_CUDA_IMEX=0       this process has no IMEX channel, and so imports no fabric handle
 */
#ifndef TESTS_GPU_STANDIN_H
#define TESTS_GPU_STANDIN_H

#include "pages.h"

#include <cuda.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

/* For the stand-in for GDRCopy: standin_bar_bytes returns the host address of device memory that
 * was allocated before `moment` was taken and has not been freed, or null. */
unsigned long long standin_bar_moment(void);
void *standin_bar_bytes(uint64_t address, size_t length, unsigned long long moment);

#pragma GCC visibility push(hidden)

#define GPUS 8
#define FABRIC ((CUmemAllocationHandleType)8) /* cuda.h has it from CUDA 12.3 on */
#define MULTIPROCESSORS 32
#define GRANULE ((size_t)2 << 20)

#define TRY(call)                                                                                  \
    do {                                                                                           \
        CUresult tried = (call);                                                                   \
        if (tried != CUDA_SUCCESS)                                                                 \
            return tried;                                                                          \
    } while (0)

struct CUctx_st {
    int gpu;                /* physical, as opposed to an ordinal */
    _Atomic unsigned peers; /* a bit for each GPU whose memory it was given access to */
    _Atomic unsigned flags;
    CUstream legacy;
};

_Noreturn void standin_fault(const char *what, uint64_t address);
void *standin_allocate(size_t bytes);
long standin_setting(const char *name, long preset);

CUresult standin_ready(void);
CUresult standin_current(CUcontext *context);
CUcontext standin_context(int gpu);
int standin_ordinal(int gpu); /* -1 if it is not visible */
int standin_gpu(int ordinal); /* -1 if there is none */
bool standin_linked(int gpu, int other);

/* For calls that break a graph which any thread is capturing, unless the caller's mode is relaxed.
 */
CUresult standin_unsafe(void);

/* Waits for all streams of the current context, as the driver does before it unmaps memory or loads
 * a module. Meanwhile other threads wait in standin_await_driver. */
CUresult standin_await_idle(void);

/* For calls that queue work, or that make or share an allocation. */
void standin_await_driver(void);

/* Moves bytes as `context`'s GPU would. The copy engine also takes host memory that is not pinned.
 */
void standin_move(CUcontext context, uint64_t to, uint64_t from, size_t length, bool engine);

CUstream standin_stream_make(CUcontext context);

static inline void *standin_pointer(uint64_t address)
{
    return (void *)(uintptr_t)address; /* NOLINT(performance-no-int-to-ptr) */
}

#pragma GCC visibility pop

#endif
