#include "backends/storage/gds/entry.h"

#include <farcopy/backend/clock.h>
#include <farcopy/backend/gpu_mapping.h>

#include <errno.h>
#include <unistd.h>

static far_gds_step fail_on_gpu(far_storage_request *request, const char *cause)
{
    far_log(FAR_LOG_ERROR, "gds: %s: %s", cause, far_last_error());
    request->cause = cause;
    return FAR_GDS_ENDED;
}

/* Writes the request's next `length` bytes, which lie in one page, without the vendor's library.
 * The library promises nothing for writes that share a sector, so it is never given part of a
 * page. */
static far_gds_step write_page(far_storage_request *request, uint64_t length)
{
    const far_region_view *view = far_region_view_of(request->memory_region);
    if (view->kind != FAR_KIND_GPU) {
        far_storage_request_perform(request);
        return FAR_GDS_ENDED;
    }
    far_stage *stage;
    far_status status = far_stage_acquire(request->rules->staging, length, length, &stage);
    if (status == FAR_PENDING)
        return FAR_GDS_LATER;
    if (status != FAR_OK)
        return fail_on_gpu(request, "there is no staging buffer");
    status = far_stage_add(stage, view, (uintptr_t)request->vectors->iov_base - view->address, 0,
                           length);
    if (status == FAR_OK) {
        stage->self_driven = true;
        far_stage_gather(stage);
        status = far_stage_wait(stage);
    }
    int64_t result = 0;
    if (status == FAR_OK) {
        result = pwrite(request->descriptor, stage->bytes, length, (off_t)request->offset);
        result = result < 0 ? -errno : result;
    }
    far_stage_release(stage);
    if (status != FAR_OK)
        return fail_on_gpu(request, "the copy from the GPU failed");
    return far_storage_request_advance(request, result) ? FAR_GDS_ENDED : FAR_GDS_LATER;
}

/* Returns how many of the request's next bytes one entry can take, or 0 if the first byte is not
 * mapped. cuFile aborts the process on a range that leaves its allocation, and a region may span
 * many allocations. */
static uint64_t entry_length(const far_storage_request *request, const far_registration *buffer)
{
    far_region_view around = *far_region_view_of(request->memory_region);
    uint64_t address = (uintptr_t)request->vectors->iov_base;
    if (buffer) {
        around.address = buffer->address;
        around.length = buffer->length;
    } else if (around.kind == FAR_KIND_GPU) {
        around.address = address;
        around.length = 1;
        if (far_gpu_widen(&around) != FAR_OK)
            return 0;
    } else {
        return request->vectors->iov_len; /* This may be a bounce buffer, outside the region. */
    }
    return far_min(request->vectors->iov_len, around.address + around.length - address);
}

far_gds_step far_gds_begin(far_storage_request *request, far_gds_entry *entry)
{
    request->cancelled = far_storage_request_stopped(request);
    if (request->cancelled)
        return FAR_GDS_ENDED;
    if (far_gds_bind(far_gds_device(request)) != FAR_OK)
        return fail_on_gpu(request, "the GPU cannot be used");
    void *file = far_gds_handle(request->file);
    request->refused = !file;
    if (request->refused)
        return FAR_GDS_ENDED;
    if (request->form == FAR_FORM_EDGE)
        return write_page(request, request->vectors->iov_len);

    uint64_t address = (uintptr_t)request->vectors->iov_base;
    far_registration *buffer = far_gds_buffer(request->memory_region, address);
    uint64_t length = entry_length(request, buffer);
    bool mapped = length > 0;
    uint64_t page = request->file->page;
    if (request->write && length < request->vectors->iov_len)
        length -= length % page;
    if (!length) {
        far_cache_release(buffer);
        if (!mapped)
            return fail_on_gpu(request, "the GPU memory is not mapped");
        return write_page(request, far_min(page, request->vectors->iov_len));
    }
    uint64_t base = buffer ? buffer->address : address;
    request->held = buffer;
    *entry = (far_gds_entry){
        .file = file,
        .base = far_pointer(base),
        .base_offset = address - base,
        .file_offset = request->offset,
        .length = length,
        .write = request->write,
        .cookie = request,
    };
    return FAR_GDS_ISSUED;
}

bool far_gds_end(far_storage_request *request, int64_t result)
{
    far_cache_release(request->held);
    if (result == FAR_GDS_UNEXPLAINED || result == -ECANCELED) {
        /* Unless it is stopped, a blocking retry will report the cause. */
        request->blocking = true;
        return false;
    }
    if (result > (int64_t)request->vectors->iov_len)
        request->cause = "cuFile reported more bytes than were asked for";
    else if (result <= -FAR_GDS_OWN_CODES)
        request->cause = far_gds->explain((int)-result);
    return request->cause || far_storage_request_advance(request, result);
}

bool far_gds_move(far_storage_request *request, const far_gds_entry *entry)
{
    int64_t result = far_gds->move(entry);
    return far_gds_end(request, result == -ECANCELED ? -EIO : result);
}

void far_gds_perform(far_storage_request *request)
{
    for (;;) {
        far_gds_entry entry;
        far_gds_step step = far_gds_begin(request, &entry);
        if (step == FAR_GDS_LATER)
            far_nap(50 * FAR_MICROSECOND);
        else if (step == FAR_GDS_ENDED || far_gds_move(request, &entry))
            return;
    }
}
