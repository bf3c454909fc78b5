/* The GPUs that this process uses. Each is opened once, in its primary context, and stays open. */
#ifndef FAR_MEMORY_CUDA_DEVICE_H
#define FAR_MEMORY_CUDA_DEVICE_H

#include "memory/cuda/driver.h"

#include <farcopy/backend/region.h>
#include <farcopy/backend/sync.h>
#include <farcopy/backend/thread.h>

#define FAR_CUDA_DEVICES 64

/* Urgent copies, and copies within one GPU, rotate through the first streams. */
enum {
    FAR_STREAMS_IN_TURN = 4,
    FAR_STREAM_INWARD = FAR_STREAMS_IN_TURN, /* over a link */
    FAR_STREAM_OUTWARD,
    FAR_STREAM_PROBE,
    FAR_CUDA_STREAMS,
};

typedef enum far_cuda_kernels {
    FAR_KERNELS_ABSENT,
    FAR_KERNELS_WANTED, /* A copy needed the kernels, but could not wait for them to load. */
    FAR_KERNELS_LOADING,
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

    _Atomic uint32_t turn;         /* counts copies, to rotate through the streams */
    _Atomic uint64_t peers_tried;  /* a bit for each ordinal */
    _Atomic uint64_t peers_opened; /* set before the bit in `peers_tried` */

    far_mutex lock;
    struct far_cuda_copy *idle_copies;
    struct far_cuda_piece_table *idle_tables[2]; /* small and large ones */
} far_cuda_device;

far_status far_cuda_device_open(int ordinal, far_cuda_device **device);

/* Loads the copy kernels, and returns whether they can be used. Loading waits until the GPU has
 * done all that the process has queued. Call this within a scope. This function and the next two
 * are in module.c. */
bool far_cuda_kernels_load(far_cuda_device *device);

/* Returns whether a recent probe launch had to wait for the GPU. Call this within a scope, with the
 * kernels loaded. */
bool far_cuda_is_contended(far_cuda_device *device);

/* Returns a text that says where a GPU gets the kernels from. `device` is null unless the GPU is
 * open. */
const char *far_cuda_kernel_origin(int capability, const far_cuda_device *device);

/* Returns the open device with the lowest ordinal, or null. */
far_cuda_device *far_cuda_device_first(void);

/* Returns whether `device` can address memory from cuMemAlloc on the GPU `owner`. */
bool far_cuda_device_peers(far_cuda_device *device, int owner);

/* Driver calls are made within a scope, which lasts from far_cuda_enter to the end of the block
 * that declares it, or to an earlier far_cuda_leave. A scope makes a context current on the thread,
 * and relaxes the thread's capture mode. Otherwise many calls would break a graph that any other
 * thread is capturing. */
typedef struct far_cuda_scope {
    bool entered;
    CUstreamCaptureMode mode;
} far_cuda_scope;

#define FAR_CUDA_SCOPE(name) far_cuda_scope(name) __attribute__((cleanup(far_cuda_leave))) = {0}

far_status far_cuda_enter(CUcontext context, far_cuda_scope *scope);
void far_cuda_leave(far_cuda_scope *scope);

/* Opens a device and enters its context. */
far_status far_cuda_enter_device(int ordinal, far_cuda_scope *scope);

/* What the driver knows of an address. Every field is zero for an address that the driver does not
 * know. */
typedef struct far_cuda_pointer {
    CUcontext context; /* null unless the memory belongs to a context */
    unsigned type;     /* a CUmemorytype */
    unsigned managed;
    unsigned legacy_ipc; /* from cuMemAlloc, so that an IPC handle and peer access cover it */
    int device;
    CUdeviceptr start; /* the start of the allocation, pin or reserved range */
    size_t size;
    unsigned long long buffer_id;
} far_cuda_pointer;

CUresult far_cuda_pointer_describe(uint64_t address, far_cuda_pointer *pointer);

/* Finds the mapped allocation that contains `address`. Call this within a scope. */
far_status far_cuda_allocation(uint64_t address, uint64_t *base, uint64_t *size);

#endif
