/* The GPUs that this process uses. Each is opened once, in its primary context, and stays open. */
#ifndef FAR_MEMORY_CUDA_DEVICE_H
#define FAR_MEMORY_CUDA_DEVICE_H

#include "base/sync.h"
#include "memory/cuda/driver.h"

#define FAR_CUDA_DEVICES 64

/* Copies within the GPU and small ones take the first streams in turn. */
enum {
    FAR_STREAMS_IN_TURN = 4,
    FAR_STREAM_INWARD = FAR_STREAMS_IN_TURN, /* over a link */
    FAR_STREAM_OUTWARD,
    FAR_STREAM_PROBE,
    FAR_CUDA_STREAMS,
};

typedef enum far_cuda_kernels {
    FAR_KERNELS_ABSENT,
    FAR_KERNELS_WANTED, /* by a copy that could not wait for them */
    FAR_KERNELS_COMING,
    FAR_KERNELS_LOADED,
    FAR_KERNELS_FAILED,
} far_cuda_kernels;

typedef struct far_cuda_device {
    CUdevice handle;
    CUcontext context;
    CUstream streams[FAR_CUDA_STREAMS]; /* non-blocking, so never behind the default stream */
    unsigned multiprocessors;
    int capability;     /* such as 90 */
    bool clusters;      /* it can keep thread blocks side by side */
    bool fabric;        /* it knows fabric handles */
    bool coherent_host; /* NVLink joins it to the processor */
    uint8_t uuid[FAR_UUID_BYTES];

    _Atomic far_cuda_kernels kernels;
    far_mutex loading;
    far_task loader;
    CUfunction copy_pieces;
    CUfunction copy_picks;

    far_mutex probing;
    _Atomic uint64_t next_probe;
    atomic_bool contended;

    _Atomic uint32_t turn;         /* picks a stream */
    _Atomic uint64_t peers_tried;  /* a bit for each ordinal */
    _Atomic uint64_t peers_opened; /* set before the bit in `peers_tried` */

    far_mutex lock;
    struct far_cuda_copy *idle_copies;
    struct far_cuda_sheet *idle_sheets[2]; /* small and large ones */
} far_cuda_device;

far_status far_cuda_device_open(int ordinal, far_cuda_device **device);

/* module.c. The first two are called within a scope. Loading waits until the GPU has done all that
 * the process has queued, and returns whether the kernels can be used. */
bool far_cuda_kernels_load(far_cuda_device *device);

/* With the kernels loaded: whether one has lately had to wait for the GPU. */
bool far_cuda_is_contended(far_cuda_device *device);

/* Says where a GPU gets the kernels from. `device` is null unless it is open. */
const char *far_cuda_kernel_origin(int capability, const far_cuda_device *device);

/* The open device of the lowest ordinal, or null. */
far_cuda_device *far_cuda_device_first(void);

/* Whether memory from cuMemAlloc on `owner` can be addressed from `device`. */
bool far_cuda_device_peers(far_cuda_device *device, int owner);

/* Driver calls are made between enter and leave. That lends the thread a context, and relaxes its
 * capture mode: otherwise many calls would break a graph that any other thread is capturing. */
typedef struct far_cuda_scope {
    CUstreamCaptureMode mode;
} far_cuda_scope;

far_status far_cuda_enter(CUcontext context, far_cuda_scope *scope);
void far_cuda_leave(far_cuda_scope *scope);

/* Opens a device and enters its context. */
far_status far_cuda_enter_device(int ordinal, far_cuda_scope *scope);

/* What the driver knows of an address. All is zero for one that is not its own. */
typedef struct far_cuda_pointer {
    CUcontext context; /* null unless the memory belongs to one */
    unsigned type;     /* a CUmemorytype */
    unsigned managed;
    unsigned classic; /* from cuMemAlloc, so that an IPC handle and peer access cover it */
    int device;
    CUdeviceptr start; /* of its allocation, pin or reserved range */
    size_t size;
    unsigned long long buffer_id;
} far_cuda_pointer;

CUresult far_cuda_pointer_describe(uint64_t address, far_cuda_pointer *pointer);

/* Within a scope: the mapped allocation around `address`. */
far_status far_cuda_allocation(uint64_t address, uint64_t *base, uint64_t *size);

#endif
