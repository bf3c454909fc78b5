#include "memory/cache.h"
#include "memory/cuda/device.h"
#include "memory/gpu_copy.h"

#include <farcopy/backend/fork.h>
#include <farcopy/backend/gpu_mapping.h>
#include <farcopy/backend/work_queue.h>

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

/* CU_MEM_HANDLE_TYPE_FABRIC, which cuda.h has from CUDA 12.3 on. */
#define FABRIC ((CUmemAllocationHandleType)8)

/* ---- Host memory --------------------------------------------------------------------------- */

static bool is_pinned(uint64_t address, far_cuda_pointer *pointer)
{
    return far_cuda_pointer_describe(address, pointer) == CUDA_SUCCESS &&
           pointer->type == CU_MEMORYTYPE_HOST;
}

bool far_gpu_is_pinned(uint64_t address)
{
    far_cuda_pointer pointer;
    return far_cuda_present() && is_pinned(address, &pointer);
}

/* Runs within a scope. The cache lets no other pin of farcopy's overlap this one, so a pin that the
 * driver already knows is the program's. Such a pin is used as it is, and gets a null handle. */
static far_status pin_host(far_registrar *registrar, far_registration *pin)
{
    (void)registrar;
    far_cuda_pointer pointer;
    if (is_pinned(pin->address, &pointer)) {
        if (far_within(pin->address - pointer.start, pin->length, pointer.size))
            return FAR_OK;
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "the program has pinned only a part of it");
    }
    pin->handle = far_pointer(pin->address);
    unsigned flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
    far_status status = FAR_CUDA(cuMemHostRegister, pin->handle, pin->length, flags);
    if (status != FAR_OK && !pin->writable)
        status = FAR_CUDA(cuMemHostRegister, pin->handle, pin->length,
                          flags | CU_MEMHOSTREGISTER_READ_ONLY);
    if (status == FAR_ERR_NO_MEMORY)
        return FAR_ERR_LIMIT;
    return status == FAR_OK ? FAR_OK : FAR_ERR_UNSUPPORTED;
}

/* A portable pin can be ended in any context. */
static void unpin_host(far_registrar *registrar, const far_registration *pin)
{
    (void)registrar;
    FAR_CUDA_SCOPE(scope);
    if (!pin->handle || far_cuda_enter(far_cuda_device_first()->context, &scope) != FAR_OK)
        return;
    if (FAR_CUDA(cuMemHostUnregister, pin->handle) != FAR_OK)
        far_log(FAR_LOG_INFO, "unpinning: %s", far_last_error());
}

/* A pin that outlived its mapping would show the GPU, in the program's own copies too, pages that
 * the process no longer sees. */
static far_registrar host_pins = {
    .kind = FAR_CACHE_HOST_PIN, .exclusive = true, .pin = pin_host, .unpin = unpin_host};

/* Finds an existing pin of the range. If that pin is the program's, its cache entry is dropped at
 * once. While listed, the entry would block the next copy, as any overlapping pin of farcopy's
 * does, so only one thread at a time runs this lookup. */
static far_status find_pin(const far_cache_request *request, far_registration **pin)
{
    static far_mutex lock = FAR_MUTEX_INIT;
    far_lock(&lock);
    far_status status = far_cache_peek(&host_pins, request, pin);
    if (status == FAR_ERR_NOT_FOUND)
        status = far_cache_acquire(&host_pins, request, pin);
    if (status == FAR_OK && !(*pin)->handle) {
        far_cache_release(*pin);
        *pin = NULL;
    }
    far_unlock(&lock);
    return status;
}

enum lookup { ACQUIRE, FIND, FIND_OWN };

static far_status get_pin(int device, const far_gpu_host_range *range, enum lookup lookup,
                          far_registration **pin, uint64_t *address)
{
    far_cache_request request = {range->address, range->length, -1,
                                 range->written, false,         range->owner};
    far_cuda_pointer pointer;
    FAR_CUDA_SCOPE(scope);
    *pin = NULL;
    FAR_TRY(far_cuda_enter_device(device, &scope));
    far_status status = FAR_ERR_NOT_FOUND;
    if (range->owner)
        status =
            (lookup == ACQUIRE ? far_cache_acquire : far_cache_peek)(&host_pins, &request, pin);
    if (status == FAR_ERR_NOT_FOUND && lookup != FIND_OWN && is_pinned(range->address, &pointer)) {
        request.owner = NULL;
        status = find_pin(&request, pin);
        if (status != FAR_OK && range->owner)
            status = FAR_ERR_NOT_FOUND; /* A wider pin may replace one of farcopy's. */
    } else if (status == FAR_ERR_NOT_FOUND && !range->owner) {
        status = FAR_FAIL(FAR_ERR_UNSUPPORTED, "it is not pinned");
    }
    CUdeviceptr gpu_address = 0;
    if (status == FAR_OK)
        status = FAR_CUDA(cuMemHostGetDevicePointer, &gpu_address, far_pointer(range->address), 0);
    far_cuda_leave(&scope);
    if (status != FAR_OK) {
        far_cache_release(*pin);
        *pin = NULL;
    }
    *address = gpu_address;
    return status;
}

far_status far_gpu_pin_acquire(int device, const far_gpu_host_range *range, far_registration **pin,
                               uint64_t *address)
{
    return get_pin(device, range, ACQUIRE, pin, address);
}

far_status far_gpu_pin_find(int device, const far_gpu_host_range *range, bool own_only,
                            far_registration **pin, uint64_t *address)
{
    return get_pin(device, range, own_only ? FIND_OWN : FIND, pin, address);
}

struct deferred_pin {
    far_task task;
    int device;
    far_gpu_host_range range;
};

static void pin_now(far_task *task)
{
    struct deferred_pin *self = FAR_CONTAINER(task, struct deferred_pin, task);
    far_gate *pinning = &self->range.owner->pinning;
    far_registration *pin = NULL;
    uint64_t address = 0;
    if (!far_gate_closed(pinning) &&
        far_gpu_pin_acquire(self->device, &self->range, &pin, &address) != FAR_OK)
        far_log(FAR_LOG_INFO, "host memory stays staged: %s", far_last_error());
    far_cache_release(pin);
    far_gate_leave(pinning);
    free(self);
}

void far_gpu_pin_later(far_work_queue *queue, int device, const far_gpu_host_range *range)
{
    uint32_t idle = 0;
    if (!atomic_compare_exchange_strong(&range->owner->pinning, &idle, 1))
        return;
    struct deferred_pin *self = malloc(sizeof(*self));
    if (!self) { /* The next transfer tries again. */
        far_gate_leave(&range->owner->pinning);
        return;
    }
    *self = (struct deferred_pin){{.run = pin_now}, device, *range};
    far_work_queue_add(queue, &self->task);
}

/* ---- GPU memory that is unmapped and mapped anew ------------------------------------------- */

/* Returns the id of the mapping at `address`, or 0 if there is none. Each mapping has its own
 * id. */
static uint64_t buffer_id(uint64_t address)
{
    CUpointer_attribute name = CU_POINTER_ATTRIBUTE_BUFFER_ID;
    unsigned long long id = 0;
    void *value = &id;
    return far_cuda.cuPointerGetAttributes(1, &name, &value, address) == CUDA_SUCCESS ? id : 0;
}

/* Ids only grow, so a remapping always changes their sum. */
uint64_t far_gpu_stamp(uint64_t address, uint64_t length)
{
    if (!far_cuda_present())
        return 0;
    uint64_t first = buffer_id(address);
    uint64_t last = buffer_id(address + length - 1);
    return first && last ? first + last : 0;
}

/* Returns whether `device` may access `address`. A new mapping is inaccessible until
 * cuMemSetAccess. Only memory from cuMemMap has access flags. */
static bool is_accessible(int device, uint64_t address)
{
    CUmemLocation location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device};
    unsigned long long access = 0;
    if (far_cuda.cuMemGetAccess(&access, &location, address) == CUDA_SUCCESS && access)
        return true;
    far_cuda_pointer pointer;
    CUmemGenericAllocationHandle allocation = 0;
    if (far_cuda_pointer_describe(address, &pointer) != CUDA_SUCCESS || !pointer.buffer_id)
        return false;
    if (pointer.legacy_ipc || pointer.managed ||
        far_cuda.cuMemRetainAllocationHandle(&allocation, far_pointer(address)) != CUDA_SUCCESS)
        return buffer_id(address) != 0;
    (void)far_cuda.cuMemRelease(allocation);
    return false;
}

far_status far_gpu_check_mapped(int device, uint64_t address, uint64_t length)
{
    if (is_accessible(device, address) && is_accessible(device, address + length - 1))
        return FAR_OK;
    return far_gpu_explain_unmapped(address);
}

/* ---- Exports ------------------------------------------------------------------------------- */

far_status far_gpu_widen(far_region_view *region)
{
    far_cuda_pointer pointer;
    FAR_TRY(far_cuda_check(far_cuda_pointer_describe(region->address, &pointer),
                           "cuPointerGetAttributes"));
    region->span = pointer.legacy_ipc || pointer.managed ? 0 : FAR_GPU_SPAN_REMAPPABLE;
    if (!region->span) {
        region->address = pointer.start;
        region->length = pointer.size;
        return FAR_OK;
    }
    FAR_CUDA_SCOPE(scope);
    FAR_TRY(far_cuda_enter_device(region->device, &scope));
    uint64_t first = 0;
    uint64_t last = 0;
    uint64_t size = 0;
    FAR_TRY(far_cuda_allocation(region->address, &first, &size));
    FAR_TRY(far_cuda_allocation(region->address + region->length - 1, &last, &size));
    region->address = first;
    region->length = last + size - first;
    return FAR_OK;
}

static far_status export_descriptor(CUmemGenericAllocationHandle allocation, int *descriptor)
{
    int made = -1;
    far_fork_block(); /* A child that kept the descriptor would keep the memory. */
    far_status status = FAR_CUDA(cuMemExportToShareableHandle, &made, allocation,
                                 CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
    if (status == FAR_OK)
        (void)fcntl(made, F_SETFD, FD_CLOEXEC); /* cannot fail on an open descriptor */
    *descriptor = far_descriptor_adopt(status == FAR_OK ? made : -1);
    if (status == FAR_OK && *descriptor < 0)
        return FAR_FAIL_MEMORY("a descriptor");
    return status;
}

/* A descriptor is preferred, because importing a fabric handle needs an IMEX channel. The handle's
 * first allocation decides the kind for all of its allocations. */
static far_status export_allocation(uint64_t address, uint64_t size, far_gpu_handle *handle,
                                    int *descriptors)
{
    CUmemGenericAllocationHandle allocation = 0;
    uint32_t index = handle->allocation_count;
    FAR_TRY(FAR_CUDA(cuMemRetainAllocationHandle, &allocation, far_pointer(address)));
    far_status status =
        handle->fabric ? FAR_OK : export_descriptor(allocation, &descriptors[index]);
    handle->fabric |= status == FAR_ERR_DEVICE && index == 0;
    if (handle->fabric) {
        status = FAR_CUDA(cuMemExportToShareableHandle, handle->fabrics[index].handle, allocation,
                          FABRIC, 0);
        handle->fabrics[index].size = size;
    } else {
        handle->sizes[index] = size;
    }
    (void)far_cuda.cuMemRelease(allocation);
    handle->allocation_count += status == FAR_OK;
    return status;
}

static uint32_t most_allocations(const far_gpu_handle *handle)
{
    return handle->fabric ? FAR_GPU_FABRIC_ALLOCATIONS : FAR_GPU_HANDLE_ALLOCATIONS;
}

static far_status export_chain(const far_region_view *region, far_gpu_handle *handle,
                               int *descriptors)
{
    uint64_t first = region->address;
    uint64_t base = 0;
    uint64_t size = 0;
    if (handle->offset >= handle->span)
        return FAR_FAIL(FAR_ERR_RANGE, "the offset lies beyond the region's allocations");
    for (uint64_t at = handle->offset;
         at < handle->span && handle->allocation_count < most_allocations(handle); at += size) {
        FAR_TRY(far_cuda_allocation(first + at, &base, &size));
        if (base != first + at)
            return FAR_FAIL(FAR_ERR_RANGE, "no allocation starts at the offset");
        FAR_TRY(export_allocation(base, size, handle, descriptors));
    }
    return FAR_OK;
}

/* Runs within a scope. */
static far_status get_handle(far_registrar *registrar, far_registration *registration)
{
    (void)registrar;
    CUipcMemHandle *ipc = malloc(sizeof(*ipc));
    if (!ipc)
        return FAR_FAIL_MEMORY("an IPC handle");
    far_status status = FAR_CUDA(cuIpcGetMemHandle, ipc, registration->address);
    if (status == FAR_OK)
        registration->handle = ipc;
    else
        free(ipc);
    return status;
}

static void forget_handle(far_registrar *registrar, const far_registration *registration)
{
    (void)registrar;
    free(registration->handle);
}

static far_registrar ipc_handles = {
    .kind = FAR_CACHE_CUDA_IPC, .pin = get_handle, .unpin = forget_handle};

static far_status export_region(const far_region_view *region, far_gpu_handle *handle,
                                int *descriptors)
{
    far_cuda_pointer pointer;
    FAR_TRY(far_cuda_check(far_cuda_pointer_describe(region->address, &pointer),
                           "cuPointerGetAttributes"));
    if (pointer.managed)
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "it is managed memory");
    if (!pointer.legacy_ipc || handle->fabric)
        return export_chain(region, handle, descriptors);
    far_cache_request request = {pointer.start, pointer.size, region->device, true, false, NULL};
    far_registration *ipc = NULL;
    _Static_assert(sizeof(CUipcMemHandle) == sizeof(handle->ipc), "an IPC handle has 64 bytes");
    FAR_TRY(far_cache_acquire(&ipc_handles, &request, &ipc));
    memcpy(handle->ipc, ipc->handle, sizeof(handle->ipc));
    far_cache_release(ipc);
    return FAR_OK;
}

static far_status export(const far_region_view *region, uint64_t offset, bool fabric,
                         far_gpu_handle *handle, int *descriptors)
{
    memset(handle, 0, sizeof(*handle));
    handle->fabric = fabric;
    handle->address = region->address;
    handle->span = region->length;
    handle->offset = offset;
    FAR_CUDA_SCOPE(scope);
    FAR_TRY(far_cuda_enter_device(region->device, &scope));
    if (export_region(region, handle, descriptors) == FAR_OK)
        return FAR_OK;
    for (size_t i = 0; i < far_gpu_handle_descriptors(handle); i++)
        far_descriptor_close(descriptors[i]);
    handle->allocation_count = 0;
    return FAR_FAIL(FAR_ERR_UNSUPPORTED, "the GPU memory cannot be exported: %s", far_last_error());
}

far_status far_gpu_export(const far_region_view *region, uint64_t offset, far_gpu_handle *handle,
                          int *descriptors)
{
    return export(region, offset, false, handle, descriptors);
}

far_status far_gpu_export_fabric(const far_region_view *region, uint64_t offset,
                                 far_gpu_handle *handle)
{
    int none[FAR_GPU_FABRIC_ALLOCATIONS] = {0};
    return export(region, offset, true, handle, none);
}

bool far_gpu_has_fabric(int device)
{
    far_cuda_device *found = NULL;
    return far_cuda_device_open(device, &found) == FAR_OK && found->fabric;
}

/* ---- Imports ------------------------------------------------------------------------------- */

static far_status import_whole(far_gpu_import *import, const far_gpu_handle *handle)
{
    CUipcMemHandle ipc;
    CUdeviceptr base = 0;
    memcpy(&ipc, handle->ipc, sizeof(ipc));
    CUresult result = far_cuda.cuIpcOpenMemHandle(&base, ipc, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    far_status status = far_cuda_check(result, "cuIpcOpenMemHandle");
    if (status != FAR_OK)
        return result == CUDA_ERROR_ALREADY_MAPPED ? FAR_ERR_BUSY : status;
    import->base = base;
    import->span = handle->span;
    import->mapped = handle->span;
    return FAR_OK;
}

static far_status import_allocation(far_gpu_import *import, CUmemAllocationHandleType type,
                                    void *shared, uint64_t size)
{
    if (size == 0 || !far_within(import->mapped, size, import->span))
        return FAR_FAIL(FAR_ERR_PROTOCOL, "an allocation lies outside its chain");
    CUmemGenericAllocationHandle allocation = 0;
    FAR_TRY(FAR_CUDA(cuMemImportFromShareableHandle, &allocation, shared, type));
    far_status status = FAR_CUDA(cuMemMap, import->base + import->mapped, size, 0, allocation, 0);
    (void)far_cuda.cuMemRelease(allocation); /* The mapping keeps the allocation alive. */
    if (status == FAR_OK)
        import->mapped += size;
    return status;
}

static far_status import_chain(far_gpu_import *import, const far_gpu_handle *handle,
                               const int *descriptors)
{
    if (!import->base) {
        CUdeviceptr base = 0;
        FAR_TRY(FAR_CUDA(cuMemAddressReserve, &base, handle->span, 0, 0, 0));
        import->base = base;
        import->span = handle->span;
        import->chained = true;
    }
    for (uint32_t i = 0; i < handle->allocation_count; i++) {
        if (handle->fabric)
            FAR_TRY(import_allocation(import, FABRIC, (void *)handle->fabrics[i].handle,
                                      handle->fabrics[i].size));
        else
            FAR_TRY(import_allocation(import, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                                      far_pointer((uint64_t)descriptors[i]), handle->sizes[i]));
    }
    /* The destination pulls, so an importer only ever reads. */
    CUmemAccessDesc access = {{.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = import->device},
                              CU_MEM_ACCESS_FLAGS_PROT_READ};
    return FAR_CUDA(cuMemSetAccess, import->base + handle->offset, import->mapped - handle->offset,
                    &access, 1);
}

far_status far_gpu_import_extend(far_gpu_import *import, const far_gpu_handle *handle,
                                 const int *descriptors)
{
    if (handle->allocation_count > most_allocations(handle) || handle->offset != import->mapped ||
        (import->base && (handle->span != import->span || handle->allocation_count == 0)))
        return FAR_FAIL(FAR_ERR_PROTOCOL, "the handle of a GPU region does not fit it");
    FAR_CUDA_SCOPE(scope);
    FAR_TRY(far_cuda_enter_device(import->device, &scope));
    FAR_TRY(handle->allocation_count ? import_chain(import, handle, descriptors)
                                     : import_whole(import, handle));
    import->origin = handle->address;
    return import->mapped < import->span ? FAR_PENDING : FAR_OK;
}

static far_status unmap(const far_gpu_import *import)
{
    if (!import->chained)
        return FAR_CUDA(cuIpcCloseMemHandle, import->base);
    if (import->mapped > 0)
        FAR_TRY(FAR_CUDA(cuMemUnmap, import->base, import->mapped));
    return FAR_CUDA(cuMemAddressFree, import->base, import->span);
}

void far_gpu_import_close(far_gpu_import *import)
{
    FAR_CUDA_SCOPE(scope);
    if (import->base && far_cuda_enter_device(import->device, &scope) == FAR_OK &&
        unmap(import) != FAR_OK)
        far_log(FAR_LOG_INFO, "unmapping a peer's GPU memory: %s", far_last_error());
    *import = (far_gpu_import){.device = import->device};
}
