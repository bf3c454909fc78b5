/* libcuda, opened at run time. */
#ifndef FAR_MEMORY_CUDA_DRIVER_H
#define FAR_MEMORY_CUDA_DRIVER_H

#include <farcopy/backend/common.h>

#include <cuda.h>

/* cuda.h maps each name to the version of the symbol that has the declared type. The driver for
 * CUDA 12.0 has all of these symbols. */
#define FAR_CUDA_CALLS(CALL)                                                                       \
    CALL(cuCtxEnablePeerAccess)                                                                    \
    CALL(cuCtxGetCurrent)                                                                          \
    CALL(cuCtxGetFlags)                                                                            \
    CALL(cuCtxGetStreamPriorityRange)                                                              \
    CALL(cuCtxPopCurrent)                                                                          \
    CALL(cuCtxPushCurrent)                                                                         \
    CALL(cuCtxSetCurrent)                                                                          \
    CALL(cuDeviceCanAccessPeer)                                                                    \
    CALL(cuDeviceGet)                                                                              \
    CALL(cuDeviceGetAttribute)                                                                     \
    CALL(cuDeviceGetCount)                                                                         \
    CALL(cuDeviceGetName)                                                                          \
    CALL(cuDeviceGetP2PAttribute)                                                                  \
    CALL(cuDeviceGetUuid_v2)                                                                       \
    CALL(cuDevicePrimaryCtxGetState)                                                               \
    CALL(cuDevicePrimaryCtxRetain)                                                                 \
    CALL(cuDriverGetVersion)                                                                       \
    CALL(cuEventCreate)                                                                            \
    CALL(cuEventDestroy)                                                                           \
    CALL(cuEventQuery)                                                                             \
    CALL(cuEventRecord)                                                                            \
    CALL(cuGetErrorName)                                                                           \
    CALL(cuInit)                                                                                   \
    CALL(cuIpcCloseMemHandle)                                                                      \
    CALL(cuIpcGetMemHandle)                                                                        \
    CALL(cuIpcOpenMemHandle)                                                                       \
    CALL(cuLaunchKernel)                                                                           \
    CALL(cuLaunchKernelEx)                                                                         \
    CALL(cuMemAddressFree)                                                                         \
    CALL(cuMemAddressReserve)                                                                      \
    CALL(cuMemCreate)                                                                              \
    CALL(cuMemExportToShareableHandle)                                                             \
    CALL(cuMemGetAccess)                                                                           \
    CALL(cuMemGetAddressRange)                                                                     \
    CALL(cuMemGetHandleForAddressRange)                                                            \
    CALL(cuMemHostAlloc)                                                                           \
    CALL(cuMemHostGetDevicePointer)                                                                \
    CALL(cuMemHostRegister)                                                                        \
    CALL(cuMemHostUnregister)                                                                      \
    CALL(cuMemImportFromShareableHandle)                                                           \
    CALL(cuMemMap)                                                                                 \
    CALL(cuMemRelease)                                                                             \
    CALL(cuMemRetainAllocationHandle)                                                              \
    CALL(cuMemSetAccess)                                                                           \
    CALL(cuMemUnmap)                                                                               \
    CALL(cuMemcpyAsync)                                                                            \
    CALL(cuModuleGetFunction)                                                                      \
    CALL(cuModuleLoadData)                                                                         \
    CALL(cuPointerGetAttributes)                                                                   \
    CALL(cuPointerSetAttribute)                                                                    \
    CALL(cuStreamCreateWithPriority)                                                               \
    CALL(cuStreamGetCtx)                                                                           \
    CALL(cuStreamIsCapturing)                                                                      \
    CALL(cuStreamQuery)                                                                            \
    CALL(cuStreamSynchronize)                                                                      \
    CALL(cuThreadExchangeStreamCaptureMode)

/* CUmemcpyAttributes, which cuda.h has from CUDA 12.8 on. */
typedef struct far_cuda_copy_attributes {
    unsigned source_order;
    CUmemLocation hints[2];
    unsigned flags;
} far_cuda_copy_attributes;

typedef struct far_cuda_driver {
#define FAR_CUDA_FIELD(name) __typeof__(name) *(name);
    FAR_CUDA_CALLS(FAR_CUDA_FIELD)
#undef FAR_CUDA_FIELD

    int version; /* such as 12020 */

    CUresult (*set_context_flags)(unsigned flags); /* cuCtxSetFlags, or null before CUDA 12.1 */

    /* cuMemcpyBatchAsync as CUDA 12.8 has it, or null. */
    CUresult (*copy_batch)(CUdeviceptr *to, CUdeviceptr *from, size_t *lengths, size_t count,
                           far_cuda_copy_attributes *attributes, size_t *firsts,
                           size_t attribute_count, size_t *failed, CUstream stream);
} far_cuda_driver;

/* This table is filled once either of the next two calls has succeeded. */
extern far_cuda_driver far_cuda;

/* Returns whether the process has already loaded the driver. The driver may not be initialized
 * yet. */
bool far_cuda_present(void);

/* Loads and initializes the driver. The call fails in the child of a process in which it succeeded,
 * so a lock that is taken only after this call cannot have been inherited. */
far_status far_cuda_start(void);

/* Converts `result` to a status. On failure, sets the thread's error message, which names
 * `call`. */
far_status far_cuda_check(CUresult result, const char *call);

#define FAR_CUDA(name, ...) far_cuda_check(far_cuda.name(__VA_ARGS__), #name)

#endif
