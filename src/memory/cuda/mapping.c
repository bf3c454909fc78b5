#include "memory/cuda/device.h"
#include "memory/gpu_mapping.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

/* ---- Host memory --------------------------------------------------------------------------- */

struct far_gpu_pin {
    uint64_t address;
    uint64_t length;
    const void *owner;
    int device;
    bool read_only;
    CUresult refusal; /* remembered, because a failed attempt costs as much as a pin */
    far_gate users;
};

/* Sorted by address, and disjoint, as the driver demands. A pin is listed for as long as the driver
 * knows it, so that it is never taken for the program's own. */
static far_mutex table_lock = FAR_MUTEX_INIT;
static far_gpu_pin **table;
static size_t table_capacity;
static _Atomic size_t table_count;

/* Held, outside `table_lock`, across each change of the table and the driver call that goes with
 * it. Those who find their pin never wait for it. */
static far_mutex change_lock = FAR_MUTEX_INIT;

/* The index of the first pin that ends above `address`. */
static size_t search(uint64_t address)
{
    size_t low = 0;
    size_t high = table_count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (table[middle]->address + table[middle]->length <= address)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* Gives FAR_ERR_NOT_FOUND, without a message, if no pin touches the range. */
static far_status join_pin(const far_gpu_host_range *range, far_gpu_pin **joined)
{
    far_lock(&table_lock);
    size_t index = search(range->address);
    far_gpu_pin *pin = index < table_count ? table[index] : NULL;
    far_status status = FAR_ERR_UNSUPPORTED;
    if (!pin || pin->address >= range->address + range->length)
        status = FAR_ERR_NOT_FOUND;
    else if (pin->refusal != CUDA_SUCCESS)
        (void)far_cuda_check(pin->refusal, "cuMemHostRegister");
    else if (pin->address > range->address ||
             !far_within(range->address - pin->address, range->length, pin->length) ||
             (pin->read_only && range->written) || !far_gate_enter(&pin->users))
        (void)far_fail(status, "it overlaps memory that is pinned for another region");
    else
        status = FAR_OK;
    far_unlock(&table_lock);
    *joined = status == FAR_OK ? pin : NULL;
    return status;
}

static bool make_room(void)
{
    if (table_count < table_capacity)
        return true;
    size_t capacity = 2 * table_capacity + 64;
    far_lock(&table_lock);
    far_gpu_pin **grown = realloc(table, capacity * sizeof(far_gpu_pin *));
    if (grown) {
        table = grown;
        table_capacity = capacity;
    }
    far_unlock(&table_lock);
    return grown != NULL;
}

/* Within a scope and `change_lock`. Leaves `*made` null if the program has pinned the range. */
static far_status make_pin(int device, const far_gpu_host_range *range, far_gpu_pin **made)
{
    far_cuda_pointer pointer;
    if (far_cuda_pointer_describe(range->address, &pointer) == CUDA_SUCCESS &&
        pointer.type == CU_MEMORYTYPE_HOST) {
        if (far_within(range->address - pointer.start, range->length, pointer.size))
            return FAR_OK;
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "the program has pinned only a part of it");
    }
    if (!range->owner)
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "it is not pinned");
    far_gpu_pin *pin = make_room() ? malloc(sizeof(*pin)) : NULL;
    if (!pin)
        return FAR_FAIL_MEMORY("a pin");
    *pin = (far_gpu_pin){range->address, range->length, range->owner, device, false, 0, 0};

    unsigned flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
    pin->refusal = far_cuda.cuMemHostRegister(far_pointer(pin->address), pin->length, flags);
    if (pin->refusal != CUDA_SUCCESS && !range->written) {
        pin->read_only = true;
        pin->refusal = far_cuda.cuMemHostRegister(far_pointer(pin->address), pin->length,
                                                  flags | CU_MEMHOSTREGISTER_READ_ONLY);
    }
    far_lock(&table_lock);
    size_t index = search(pin->address);
    memmove(&table[index + 1], &table[index], (table_count - index) * sizeof(far_gpu_pin *));
    table[index] = pin;
    table_count++;
    far_unlock(&table_lock);
    return join_pin(range, made);
}

far_status far_gpu_pin_enter(int device, const far_gpu_host_range *range, far_gpu_pin **pin,
                             uint64_t *address)
{
    far_cuda_scope scope;
    FAR_TRY(far_cuda_enter_device(device, &scope));
    far_status status = join_pin(range, pin);
    if (status == FAR_ERR_NOT_FOUND) {
        far_lock(&change_lock);
        status = join_pin(range, pin);
        if (status == FAR_ERR_NOT_FOUND)
            status = make_pin(device, range, pin);
        far_unlock(&change_lock);
    }
    CUdeviceptr seen = 0;
    if (status == FAR_OK) {
        status = FAR_CUDA(cuMemHostGetDevicePointer, &seen, far_pointer(range->address), 0);
        if (status != FAR_OK) {
            far_gpu_pin_leave(*pin);
            *pin = NULL;
        }
    }
    far_cuda_leave(&scope);
    *address = seen;
    return status;
}

void far_gpu_pin_leave(far_gpu_pin *pin)
{
    if (pin)
        far_gate_leave(&pin->users);
}

void far_gpu_unpin(const void *owner, uint64_t address)
{
    if (table_count == 0 || far_cuda_start() != FAR_OK)
        return;
    far_lock(&table_lock);
    size_t index = search(address);
    far_gpu_pin *pin = index < table_count && table[index]->owner == owner ? table[index] : NULL;
    far_unlock(&table_lock);
    if (!pin)
        return;
    (void)far_gate_close(&pin->users);
    far_gate_drain(&pin->users);

    far_lock(&change_lock);
    far_cuda_scope scope;
    if (pin->refusal == CUDA_SUCCESS && far_cuda_enter_device(pin->device, &scope) == FAR_OK) {
        if (FAR_CUDA(cuMemHostUnregister, far_pointer(pin->address)) != FAR_OK)
            far_log(FAR_LOG_INFO, "unpinning: %s", far_last_error());
        far_cuda_leave(&scope);
    }
    far_lock(&table_lock);
    index = search(pin->address);
    table_count--;
    memmove(&table[index], &table[index + 1], (table_count - index) * sizeof(far_gpu_pin *));
    far_unlock(&table_lock);
    far_unlock(&change_lock);
    free(pin);
}

/* ---- Exports ------------------------------------------------------------------------------- */

static far_status export_link(uint64_t address, int *descriptor)
{
    CUmemGenericAllocationHandle allocation = 0;
    FAR_TRY(FAR_CUDA(cuMemRetainAllocationHandle, &allocation, far_pointer(address)));
    int made = -1;
    far_fork_block(); /* a child that kept the descriptor would keep the memory */
    far_status status = FAR_CUDA(cuMemExportToShareableHandle, &made, allocation,
                                 CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
    if (status == FAR_OK)
        (void)fcntl(made, F_SETFD, FD_CLOEXEC); /* cannot fail on an open descriptor */
    *descriptor = far_descriptor_adopt(status == FAR_OK ? made : -1);
    (void)far_cuda.cuMemRelease(allocation);
    if (status == FAR_OK && *descriptor < 0)
        return FAR_FAIL_MEMORY("a descriptor");
    return status;
}

static far_status export_chain(const far_region_view *region, far_gpu_handle *handle,
                               int *descriptors)
{
    uint64_t first = 0;
    uint64_t base = 0;
    uint64_t size = 0;
    FAR_TRY(far_cuda_allocation(region->address, &first, &size));
    FAR_TRY(far_cuda_allocation(region->address + region->length - 1, &base, &size));
    handle->start = region->address - first;
    handle->span = base + size - first;
    if (handle->offset >= handle->span)
        return FAR_FAIL(FAR_ERR_RANGE, "the offset lies beyond the region's allocations");
    for (uint64_t at = handle->offset; at < handle->span && handle->links < FAR_GPU_LINKS;
         at += size) {
        FAR_TRY(far_cuda_allocation(first + at, &base, &size));
        if (base != first + at)
            return FAR_FAIL(FAR_ERR_RANGE, "no allocation starts at the offset");
        FAR_TRY(export_link(base, &descriptors[handle->links]));
        handle->sizes[handle->links++] = size;
    }
    return FAR_OK;
}

static far_status export_region(const far_region_view *region, far_gpu_handle *handle,
                                int *descriptors)
{
    far_cuda_pointer pointer;
    FAR_TRY(far_cuda_check(far_cuda_pointer_describe(region->address, &pointer),
                           "cuPointerGetAttributes"));
    if (pointer.managed)
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "it is managed memory");
    if (!pointer.classic)
        return export_chain(region, handle, descriptors);
    CUipcMemHandle ipc;
    _Static_assert(sizeof(ipc) == sizeof(handle->ipc), "an IPC handle has 64 bytes");
    FAR_TRY(FAR_CUDA(cuIpcGetMemHandle, &ipc, pointer.start));
    memcpy(handle->ipc, &ipc, sizeof(ipc));
    handle->start = region->address - pointer.start;
    handle->span = pointer.size;
    return FAR_OK;
}

far_status far_gpu_export(const far_region_view *region, uint64_t offset, far_gpu_handle *handle,
                          int *descriptors)
{
    memset(handle, 0, sizeof(*handle));
    handle->offset = offset;
    far_cuda_scope scope;
    FAR_TRY(far_cuda_enter_device(region->device, &scope));
    far_status status = export_region(region, handle, descriptors);
    far_cuda_leave(&scope);
    if (status == FAR_OK)
        return FAR_OK;
    while (handle->links > 0)
        far_descriptor_close(descriptors[--handle->links]);
    return FAR_FAIL(FAR_ERR_UNSUPPORTED, "the GPU memory cannot be exported: %s", far_last_error());
}

/* ---- Imports ------------------------------------------------------------------------------- */

static far_status import_whole(far_gpu_import *import, const far_gpu_handle *handle)
{
    CUipcMemHandle ipc;
    CUdeviceptr base = 0;
    memcpy(&ipc, handle->ipc, sizeof(ipc));
    FAR_TRY(FAR_CUDA(cuIpcOpenMemHandle, &base, ipc, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
    import->base = base;
    import->span = handle->span;
    import->mapped = handle->span;
    return FAR_OK;
}

static far_status import_link(far_gpu_import *import, int descriptor, uint64_t size)
{
    if (size == 0 || !far_within(import->mapped, size, import->span))
        return FAR_FAIL(FAR_ERR_PROTOCOL, "an allocation lies outside its chain");
    CUmemGenericAllocationHandle allocation = 0;
    FAR_TRY(FAR_CUDA(cuMemImportFromShareableHandle, &allocation, far_pointer((uint64_t)descriptor),
                     CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
    far_status status = FAR_CUDA(cuMemMap, import->base + import->mapped, size, 0, allocation, 0);
    (void)far_cuda.cuMemRelease(allocation); /* the mapping keeps it */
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
    for (uint64_t i = 0; i < handle->links; i++)
        FAR_TRY(import_link(import, descriptors[i], handle->sizes[i]));
    /* The destination pulls, so an importer only ever reads. */
    CUmemAccessDesc access = {{.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = import->device},
                              CU_MEM_ACCESS_FLAGS_PROT_READ};
    return FAR_CUDA(cuMemSetAccess, import->base + handle->offset, import->mapped - handle->offset,
                    &access, 1);
}

far_status far_gpu_import_extend(far_gpu_import *import, const far_gpu_handle *handle,
                                 const int *descriptors)
{
    if (handle->links > FAR_GPU_LINKS || handle->offset != import->mapped ||
        !far_within(handle->start, import->length, handle->span) ||
        (import->base && (handle->span != import->span || handle->links == 0)))
        return FAR_FAIL(FAR_ERR_PROTOCOL, "the handle of a GPU region does not fit it");
    far_cuda_scope scope;
    FAR_TRY(far_cuda_enter_device(import->device, &scope));
    far_status status =
        handle->links ? import_chain(import, handle, descriptors) : import_whole(import, handle);
    far_cuda_leave(&scope);
    if (status != FAR_OK)
        return status;
    if (import->mapped < import->span)
        return FAR_PENDING;
    import->address = import->base + handle->start;
    return FAR_OK;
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
    far_cuda_scope scope;
    if (import->base && far_cuda_enter_device(import->device, &scope) == FAR_OK) {
        if (unmap(import) != FAR_OK)
            far_log(FAR_LOG_INFO, "unmapping a peer's GPU memory: %s", far_last_error());
        far_cuda_leave(&scope);
    }
    *import = (far_gpu_import){.device = import->device, .length = import->length};
}
