/* The program's own memory and streams, as the driver describes them. */
#include "memory/cuda/device.h"
#include "memory/gpu_copy.h"

#include <stdlib.h>
#include <string.h>

CUresult far_cuda_pointer_describe(uint64_t address, far_cuda_pointer *pointer)
{
    CUpointer_attribute names[] = {
        CU_POINTER_ATTRIBUTE_CONTEXT,        CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        CU_POINTER_ATTRIBUTE_IS_MANAGED,     CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        CU_POINTER_ATTRIBUTE_RANGE_SIZE,     CU_POINTER_ATTRIBUTE_BUFFER_ID,
    };
    void *values[] = {&pointer->context, &pointer->type,  &pointer->managed, &pointer->legacy_ipc,
                      &pointer->device,  &pointer->start, &pointer->size,    &pointer->buffer_id};
    *pointer = (far_cuda_pointer){0};
    return far_cuda.cuPointerGetAttributes(FAR_COUNT(names), names, values, address);
}

far_status far_cuda_allocation(uint64_t address, uint64_t *base, uint64_t *size)
{
    CUdeviceptr found = 0;
    size_t bytes = 0;
    FAR_TRY(FAR_CUDA(cuMemGetAddressRange, &found, &bytes, address));
    if (address < found || address - found >= bytes)
        return FAR_FAIL(FAR_ERR_DEVICE, "no GPU memory is mapped at %#" PRIx64, address);
    *base = found;
    *size = bytes;
    return FAR_OK;
}

static bool may_access(int device, uint64_t address)
{
    CUmemLocation location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device};
    unsigned long long access = 0;
    return far_cuda.cuMemGetAccess(&access, &location, address) == CUDA_SUCCESS &&
           access == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
}

/* Returns how many of a region's leading bytes are mapped and, unless `accessor` is -1, accessible
 * to that GPU. Only memory that was mapped with cuMemMap takes more than one iteration. Call this
 * within a scope. */
static uint64_t mapped_bytes(const far_region_view *region, int accessor)
{
    uint64_t done = 0;
    while (done < region->length) {
        uint64_t base = 0;
        uint64_t size = 0;
        if (far_cuda_allocation(region->address + done, &base, &size) != FAR_OK ||
            (accessor >= 0 && !may_access(accessor, base)))
            return done;
        done = base + size - region->address;
    }
    return region->length;
}

far_status far_gpu_identify(far_region_view *view)
{
    far_cuda_pointer pointer;
    if (!far_cuda_present() || far_cuda_pointer_describe(view->address, &pointer) != CUDA_SUCCESS ||
        (pointer.type != CU_MEMORYTYPE_DEVICE && !pointer.managed))
        return FAR_OK;

    far_cuda_device *device = NULL;
    FAR_TRY(far_cuda_device_open(pointer.device, &device));
    if (pointer.context && pointer.context != device->context && !pointer.managed)
        return FAR_FAIL(FAR_ERR_UNSUPPORTED,
                        "the memory at %#" PRIx64 " is not in the primary context of GPU %d",
                        view->address, pointer.device);

    uint64_t good = far_min(view->length, pointer.start + pointer.size - view->address);
    if (!pointer.legacy_ipc && !pointer.managed) {
        FAR_CUDA_SCOPE(scope);
        FAR_TRY(far_cuda_enter(device->context, &scope));
        good = far_min(good, mapped_bytes(view, -1));
    }
    if (good < view->length)
        return FAR_FAIL(FAR_ERR_RANGE,
                        "the GPU allocation ends after %" PRIu64 " of the %" PRIu64
                        " bytes at %#" PRIx64,
                        good, view->length, view->address);
    view->kind = FAR_KIND_GPU;
    view->device = pointer.device;
    memcpy(view->uuid, device->uuid, sizeof(view->uuid));
    return FAR_OK;
}

far_gpu_buffer far_gpu_buffer_of(uint64_t address, uint64_t length)
{
    far_cuda_pointer pointer;
    if (!far_cuda_present() || far_cuda_pointer_describe(address, &pointer) != CUDA_SUCCESS ||
        !pointer.legacy_ipc || !far_within(address - pointer.start, length, pointer.size))
        return (far_gpu_buffer){0};
    return (far_gpu_buffer){pointer.buffer_id, pointer.start, pointer.size};
}

bool far_gpu_reaches(int device, const far_region_view *region)
{
    if (region->device == device)
        return true;
    far_cuda_device *accessor = NULL;
    far_cuda_pointer pointer;
    if (far_cuda_device_open(device, &accessor) != FAR_OK ||
        far_cuda_pointer_describe(region->address, &pointer) != CUDA_SUCCESS)
        return false;
    if (pointer.legacy_ipc)
        return far_cuda_device_peers(accessor, region->device);

    /* For any other memory, its allocator decides which GPUs have access. */
    FAR_CUDA_SCOPE(scope);
    if (far_cuda_enter_device(region->device, &scope) != FAR_OK)
        return false;
    return mapped_bytes(region, device) == region->length;
}

struct far_gpu_mark {
    CUcontext context;
    CUevent event;
    far_gpu_mark *next;
};

/* An event takes some microseconds to be reached even on an idle stream, so no event is recorded on
 * an idle stream. */
static far_status record_in(CUcontext context, far_stream given, far_gpu_mark **mark)
{
    FAR_CUDA_SCOPE(scope);
    FAR_TRY(far_cuda_enter(context, &scope));
    CUstream stream = given.handle;
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    CUresult asked = far_cuda.cuStreamIsCapturing(stream, &capture);
    /* The legacy default stream cannot be used while a blocking stream is being captured. */
    if (given.unless_captured &&
        (capture != CU_STREAM_CAPTURE_STATUS_NONE || asked == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT))
        return FAR_OK;
    FAR_TRY(far_cuda_check(asked, "cuStreamIsCapturing"));
    if (capture != CU_STREAM_CAPTURE_STATUS_NONE)
        return FAR_FAIL(FAR_ERR_INVALID, "farcopy cannot wait for a stream that is captured");
    CUresult state = far_cuda.cuStreamQuery(stream);
    if (state != CUDA_ERROR_NOT_READY)
        return far_cuda_check(state, "the stream");

    CUevent event = NULL;
    FAR_TRY(FAR_CUDA(cuEventCreate, &event, CU_EVENT_DISABLE_TIMING));
    far_gpu_mark *made = malloc(sizeof(*made));
    if (!made) {
        (void)far_cuda.cuEventDestroy(event);
        return FAR_FAIL_MEMORY("a stream's mark");
    }
    *made = (far_gpu_mark){context, event, *mark};
    *mark = made;
    return FAR_CUDA(cuEventRecord, event, stream);
}

/* With no current context and no bit in `gpus`, the default stream is that of the first open
 * GPU. */
static far_status record_defaults(far_stream stream, uint64_t gpus, far_gpu_mark **mark)
{
    CUcontext current = NULL;
    FAR_TRY(FAR_CUDA(cuCtxGetCurrent, &current));
    if (!current && !gpus) {
        far_cuda_device *first = far_cuda_device_first();
        if (!first)
            return FAR_FAIL(FAR_ERR_INVALID,
                            "this thread has no CUDA context, so no default stream");
        current = first->context;
    }
    for (; gpus; gpus &= gpus - 1) {
        far_cuda_device *device = NULL;
        FAR_TRY(far_cuda_device_open(__builtin_ctzll(gpus), &device));
        if (device->context != current)
            FAR_TRY(record_in(device->context, stream, mark));
    }
    return current ? record_in(current, stream, mark) : FAR_OK;
}

far_status far_gpu_mark_record(far_stream stream, uint64_t gpus, far_gpu_mark **mark)
{
    if (!far_cuda_present())
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "this process does not use CUDA, so has no stream");
    FAR_TRY(far_cuda_start());
    CUstream handle = stream.handle;
    if (handle && handle != CU_STREAM_LEGACY && handle != CU_STREAM_PER_THREAD) {
        CUcontext context = NULL;
        FAR_TRY(FAR_CUDA(cuStreamGetCtx, handle, &context));
        return record_in(context, stream, mark);
    }
    if (stream.device == -1)
        return record_defaults(stream, gpus, mark);
    far_cuda_device *device = NULL;
    FAR_TRY(far_cuda_device_open(stream.device, &device));
    return record_in(device->context, stream, mark);
}

far_status far_gpu_mark_test(far_gpu_mark *mark)
{
    CUresult result = CUDA_SUCCESS;
    for (; mark && result == CUDA_SUCCESS; mark = mark->next) {
        FAR_CUDA_SCOPE(scope);
        FAR_TRY(far_cuda_enter(mark->context, &scope));
        result = far_cuda.cuEventQuery(mark->event);
    }
    return result == CUDA_ERROR_NOT_READY ? FAR_PENDING : far_cuda_check(result, "the stream");
}

void far_gpu_mark_release(far_gpu_mark *mark)
{
    while (mark) {
        far_gpu_mark *next = mark->next;
        FAR_CUDA_SCOPE(scope);
        if (far_cuda_enter(mark->context, &scope) == FAR_OK)
            (void)far_cuda.cuEventDestroy(mark->event); /* The event may still be pending. */
        free(mark);
        mark = next;
    }
}
