#include "memory/cuda/device.h"

#include "memory/gpu_copy.h"

#include <stdio.h>
#include <string.h>

/* CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED, which cuda.h has from CUDA 12.3 on. */
#define FABRIC_SUPPORTED ((CUdevice_attribute)128)

#define GRANULE (2 * FAR_MIB) /* of cuMemCreate */

static far_mutex open_lock = FAR_MUTEX_INIT;
static far_cuda_device devices[FAR_CUDA_DEVICES];
static atomic_bool opened[FAR_CUDA_DEVICES];

far_status far_cuda_enter(CUcontext context, far_cuda_scope *scope)
{
    FAR_TRY(FAR_CUDA(cuCtxPushCurrent, context));
    scope->mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    far_status status = FAR_CUDA(cuThreadExchangeStreamCaptureMode, &scope->mode);
    scope->entered = status == FAR_OK;
    if (!scope->entered)
        (void)far_cuda.cuCtxPopCurrent(&context);
    return status;
}

/* These calls fail only once the driver has shut down, and then nothing is left to restore. */
void far_cuda_leave(far_cuda_scope *scope)
{
    CUcontext context = NULL;
    if (!scope->entered)
        return;
    scope->entered = false;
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

void far_gpu_call(int device, void (*function)(void *), void *argument)
{
    FAR_CUDA_SCOPE(scope);
    if (device >= 0)
        (void)far_cuda_enter_device(device, &scope);
    function(argument);
}

/* Creates the device's missing streams, so a second attempt continues where the first failed. */
static far_status create_streams(far_cuda_device *device)
{
    FAR_CUDA_SCOPE(scope);
    FAR_TRY(far_cuda_enter(device->context, &scope));
    /* A copy is short and a caller waits for it, so it gets priority over queued computation. */
    int least = 0;
    int greatest = 0;
    FAR_TRY(FAR_CUDA(cuCtxGetStreamPriorityRange, &least, &greatest));
    for (size_t i = 0; i < FAR_CUDA_STREAMS; i++)
        if (!device->streams[i])
            FAR_TRY(FAR_CUDA(cuStreamCreateWithPriority, &device->streams[i],
                             CU_STREAM_NON_BLOCKING, greatest));
    return FAR_OK;
}

/* Returns 0 for an attribute that the driver does not know. */
static int attribute(CUdevice handle, CUdevice_attribute name)
{
    int value = 0;
    return far_cuda.cuDeviceGetAttribute(&value, name, handle) == CUDA_SUCCESS ? value : 0;
}

static int capability_of(CUdevice handle)
{
    return 10 * attribute(handle, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
           attribute(handle, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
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
    device->capability = capability_of(device->handle);
    device->clusters = attribute(device->handle, CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH);
    device->fabric = attribute(device->handle, FABRIC_SUPPORTED);
    device->coherent_host =
        attribute(device->handle, CU_DEVICE_ATTRIBUTE_HOST_NATIVE_ATOMIC_SUPPORTED);
    if (!device->context)
        FAR_TRY(FAR_CUDA(cuDevicePrimaryCtxRetain, &device->context, device->handle));
    return create_streams(device);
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
    FAR_CUDA_SCOPE(scope);
    int possible = 0;
    if (far_cuda_device_open(ordinal, &owner) != FAR_OK ||
        FAR_CUDA(cuDeviceCanAccessPeer, &possible, device->handle, owner->handle) != FAR_OK ||
        !possible || far_cuda_enter(device->context, &scope) != FAR_OK)
        return false;
    CUresult result = far_cuda.cuCtxEnablePeerAccess(owner->context, 0);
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

/* Support for native atomic operations identifies NVLink, because only NVLink carries all of
 * them. */
far_gpu_link far_gpu_link_between(int device, int other)
{
    far_cuda_device *accessor = NULL;
    CUdevice owner = 0;
    int atomics = 0;
    if (device == other)
        return FAR_GPU_LINK_NONE;
    if (far_cuda_device_open(device, &accessor) != FAR_OK)
        return FAR_GPU_LINK_PCIE;
    if (other == FAR_GPU_HOST)
        return accessor->coherent_host ? FAR_GPU_LINK_NVLINK : FAR_GPU_LINK_PCIE;
    if (other == FAR_GPU_UNSEEN)
        return FAR_GPU_LINK_NVLINK;
    bool known =
        far_cuda.cuDeviceGet(&owner, other) == CUDA_SUCCESS &&
        far_cuda.cuDeviceGetP2PAttribute(&atomics, CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED,
                                         accessor->handle, owner) == CUDA_SUCCESS;
    return known && atomics ? FAR_GPU_LINK_NVLINK : FAR_GPU_LINK_PCIE;
}

bool far_gpu_is_in_use(int device)
{
    CUdevice handle = 0;
    unsigned flags = 0;
    int active = 0;
    return far_cuda.cuDeviceGet(&handle, device) == CUDA_SUCCESS &&
           far_cuda.cuDevicePrimaryCtxGetState(handle, &flags, &active) == CUDA_SUCCESS && active;
}

/* Within a scope. The mapping keeps the memory. */
static far_status map_buffer(int device, CUdeviceptr address, uint64_t length)
{
    CUmemAllocationProp kind = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                                .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device}};
    CUmemAccessDesc access = {kind.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUmemGenericAllocationHandle allocation = 0;
    FAR_TRY(FAR_CUDA(cuMemCreate, &allocation, length, &kind, 0));
    far_status status = FAR_CUDA(cuMemMap, address, length, 0, allocation, 0);
    (void)far_cuda.cuMemRelease(allocation);
    FAR_TRY(status);
    status = FAR_CUDA(cuMemSetAccess, address, length, &access, 1);
    if (status != FAR_OK)
        (void)far_cuda.cuMemUnmap(address, length);
    return status;
}

far_status far_gpu_buffer_create(int device, uint64_t length, uint64_t *address)
{
    FAR_CUDA_SCOPE(scope);
    CUdeviceptr made = 0;
    length = far_round_up(length, GRANULE);
    FAR_TRY(far_cuda_enter_device(device, &scope));
    far_status status = FAR_CUDA(cuMemAddressReserve, &made, length, 0, 0, 0);
    if (status == FAR_OK && (status = map_buffer(device, made, length)) != FAR_OK)
        (void)far_cuda.cuMemAddressFree(made, length);
    *address = status == FAR_OK ? made : 0;
    return status;
}

/* These fail only in a context that is broken. */
void far_gpu_buffer_destroy(int device, uint64_t address, uint64_t length)
{
    FAR_CUDA_SCOPE(scope);
    if (!address || far_cuda_enter_device(device, &scope) != FAR_OK)
        return;
    length = far_round_up(length, GRANULE);
    (void)far_cuda.cuMemUnmap(address, length);
    (void)far_cuda.cuMemAddressFree(address, length);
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
    CUdevice first = 0;
    char name[128];
    FAR_TRY(far_cuda_start());
    FAR_TRY(FAR_CUDA(cuDeviceGetCount, &count));
    FAR_TRY(FAR_CUDA(cuDeviceGet, &first, 0));
    FAR_TRY(FAR_CUDA(cuDeviceGetName, name, (int)sizeof(name), first));
    (void)snprintf(
        detail, size, "%d GPU%s, %s%s, with a driver for CUDA %d.%d; %s", count,
        count == 1 ? "" : "s", count == 1 ? "" : "the first ", name, far_cuda.version / 1000,
        far_cuda.version % 1000 / 10,
        far_cuda_kernel_origin(capability_of(first), atomic_load(&opened[0]) ? devices : NULL));
    return FAR_OK;
}

bool far_gpu_probe(char *detail, size_t size)
{
    if (describe(detail, size) == FAR_OK)
        return true;
    (void)snprintf(detail, size, "%s", far_last_error());
    return false;
}
