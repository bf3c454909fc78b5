#include "memory/cuda/device.h"

#include "memory/gpu_copy.h"

#include <stdio.h>
#include <string.h>

static far_mutex open_lock = FAR_MUTEX_INIT;
static far_cuda_device devices[FAR_CUDA_DEVICES];
static atomic_bool opened[FAR_CUDA_DEVICES];

far_status far_cuda_enter(CUcontext context, far_cuda_scope *scope)
{
    FAR_TRY(FAR_CUDA(cuCtxPushCurrent, context));
    scope->mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    far_status status = FAR_CUDA(cuThreadExchangeStreamCaptureMode, &scope->mode);
    if (status != FAR_OK)
        (void)far_cuda.cuCtxPopCurrent(&context);
    return status;
}

/* These fail only once the driver has shut down, and then nothing is left to restore. */
void far_cuda_leave(far_cuda_scope *scope)
{
    CUcontext context = NULL;
    (void)far_cuda.cuThreadExchangeStreamCaptureMode(&scope->mode);
    (void)far_cuda.cuCtxPopCurrent(&context);
}

far_status far_cuda_enter_device(int ordinal, far_cuda_scope *scope)
{
    far_cuda_device *device = NULL;
    FAR_TRY(far_cuda_device_open(ordinal, &device));
    return far_cuda_enter(device->context, scope);
}

far_status far_gpu_bind(int device)
{
    far_cuda_device *found = NULL;
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    FAR_TRY(far_cuda_device_open(device, &found));
    FAR_TRY(FAR_CUDA(cuCtxSetCurrent, found->context));
    return FAR_CUDA(cuThreadExchangeStreamCaptureMode, &mode);
}

/* A second attempt goes on where the first one failed. */
static far_status furnish(far_cuda_device *device)
{
    if (!device->kernel) {
        CUmodule module = NULL;
        FAR_TRY(FAR_CUDA(cuModuleLoadData, &module, far_cuda_image));
        FAR_TRY(FAR_CUDA(cuModuleGetFunction, &device->kernel, module, FAR_GPU_KERNEL));
    }
    /* A copy is short and somebody waits for it, so it goes ahead of queued computation. */
    int least = 0;
    int greatest = 0;
    FAR_TRY(FAR_CUDA(cuCtxGetStreamPriorityRange, &least, &greatest));
    for (size_t i = 0; i < FAR_CUDA_STREAMS; i++)
        if (!device->streams[i])
            FAR_TRY(FAR_CUDA(cuStreamCreateWithPriority, &device->streams[i],
                             CU_STREAM_NON_BLOCKING, greatest));
    return FAR_OK;
}

static far_status open_device(int ordinal, far_cuda_device *device)
{
    CUuuid uuid;
    int multiprocessors = 0;
    FAR_TRY(FAR_CUDA(cuDeviceGet, &device->handle, ordinal));
    FAR_TRY(FAR_CUDA(cuDeviceGetUuid_v2, &uuid, device->handle));
    FAR_TRY(FAR_CUDA(cuDeviceGetAttribute, &multiprocessors,
                     CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device->handle));
    memcpy(device->uuid, uuid.bytes, sizeof(device->uuid));
    device->multiprocessors = (unsigned)multiprocessors;
    far_mutex_init(&device->lock);
    if (!device->context)
        FAR_TRY(FAR_CUDA(cuDevicePrimaryCtxRetain, &device->context, device->handle));

    far_cuda_scope scope;
    FAR_TRY(far_cuda_enter(device->context, &scope));
    far_status status = furnish(device);
    far_cuda_leave(&scope);
    return status;
}

far_status far_cuda_device_open(int ordinal, far_cuda_device **device)
{
    if (ordinal < 0 || ordinal >= FAR_CUDA_DEVICES)
        return FAR_FAIL(FAR_ERR_LIMIT, "GPU %d is not among the first %d", ordinal,
                        FAR_CUDA_DEVICES);
    FAR_TRY(far_cuda_start());
    *device = &devices[ordinal];
    if (atomic_load(&opened[ordinal]))
        return FAR_OK;
    far_lock(&open_lock);
    far_status status = atomic_load(&opened[ordinal]) ? FAR_OK : open_device(ordinal, *device);
    atomic_store(&opened[ordinal], status == FAR_OK);
    far_unlock(&open_lock);
    return status;
}

far_cuda_device *far_cuda_device_first(void)
{
    for (size_t i = 0; i < FAR_CUDA_DEVICES; i++)
        if (atomic_load(&opened[i]))
            return &devices[i];
    return NULL;
}

static bool enable_peer(far_cuda_device *device, int ordinal)
{
    far_cuda_device *owner = NULL;
    far_cuda_scope scope;
    int possible = 0;
    if (far_cuda_device_open(ordinal, &owner) != FAR_OK ||
        FAR_CUDA(cuDeviceCanAccessPeer, &possible, device->handle, owner->handle) != FAR_OK ||
        !possible || far_cuda_enter(device->context, &scope) != FAR_OK)
        return false;
    CUresult result = far_cuda.cuCtxEnablePeerAccess(owner->context, 0);
    far_cuda_leave(&scope);
    return result == CUDA_SUCCESS || result == CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
}

bool far_cuda_device_peers(far_cuda_device *device, int owner)
{
    uint64_t bit = UINT64_C(1) << owner;
    if (!(atomic_load(&device->peers_tried) & bit)) {
        if (enable_peer(device, owner))
            atomic_fetch_or(&device->peers_opened, bit);
        atomic_fetch_or(&device->peers_tried, bit);
    }
    return atomic_load(&device->peers_opened) & bit;
}

far_status far_gpu_find(const uint8_t *uuid, int *device)
{
    int count = 0;
    FAR_TRY(far_cuda_start());
    FAR_TRY(FAR_CUDA(cuDeviceGetCount, &count));
    for (int ordinal = 0; ordinal < count; ordinal++) {
        CUdevice handle = 0;
        CUuuid found;
        FAR_TRY(FAR_CUDA(cuDeviceGet, &handle, ordinal));
        FAR_TRY(FAR_CUDA(cuDeviceGetUuid_v2, &found, handle));
        if (memcmp(found.bytes, uuid, FAR_UUID_BYTES) == 0) {
            *device = ordinal;
            return FAR_OK;
        }
    }
    return FAR_FAIL(FAR_ERR_UNSUPPORTED, "GPU-%02x%02x%02x%02x is not visible to this process",
                    uuid[0], uuid[1], uuid[2], uuid[3]);
}

static far_status describe(char *detail, size_t size)
{
    int count = 0;
    int version = 0;
    CUdevice first = 0;
    char name[128];
    FAR_TRY(far_cuda_start());
    FAR_TRY(FAR_CUDA(cuDeviceGetCount, &count));
    FAR_TRY(FAR_CUDA(cuDriverGetVersion, &version));
    FAR_TRY(FAR_CUDA(cuDeviceGet, &first, 0));
    FAR_TRY(FAR_CUDA(cuDeviceGetName, name, (int)sizeof(name), first));
    (void)snprintf(detail, size, "%d GPU%s, %s%s, with a driver for CUDA %d.%d", count,
                   count == 1 ? "" : "s", count == 1 ? "" : "the first ", name, version / 1000,
                   version % 1000 / 10);
    return FAR_OK;
}

bool far_gpu_probe(char *detail, size_t size)
{
    if (describe(detail, size) == FAR_OK)
        return true;
    (void)snprintf(detail, size, "%s", far_last_error());
    return false;
}
