#include "backends/gds/entry.h"

#include "base/clock.h"

#include <errno.h>

static far_gds_step fail_on_gpu(far_storage_request *request, const char *cause)
{
    far_log(FAR_LOG_ERROR, "gds: %s: %s", cause, far_last_error());
    request->cause = cause;
    return FAR_GDS_ENDED;
}

/* The library promises nothing for writes that share a sector, so it never sees part of a page. */
static far_gds_step write_edge(far_staging *edges, far_storage_request *request)
{
    const far_region_view *view = far_region_view_of(request->memory_region);
    if (view->kind != FAR_KIND_GPU) {
        far_storage_request_perform(request);
        return FAR_GDS_ENDED;
    }
    far_stage *stage;
    far_status status = far_stage_acquire(edges, &stage);
    if (status == FAR_PENDING)
        return FAR_GDS_LATER;
    if (status != FAR_OK)
        return fail_on_gpu(request, "there is no staging buffer");
    status = far_stage_add(stage, view, (uintptr_t)request->vectors->iov_base - view->address, 0,
                           request->length);
    if (status == FAR_OK)
        status = far_stage_gather(stage);
    if (status == FAR_OK)
        status = far_stage_wait(stage);
    if (status == FAR_OK) {
        request->vectors->iov_base = stage->bytes;
        far_storage_request_perform(request);
    }
    far_stage_release(stage);
    return status == FAR_OK ? FAR_GDS_ENDED : fail_on_gpu(request, "the copy from the GPU failed");
}

far_gds_step far_gds_begin(far_staging *edges, far_storage_request *request, far_gds_entry *entry)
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
        return write_edge(edges, request);

    uint64_t address = (uintptr_t)request->vectors->iov_base;
    uint64_t length = request->vectors->iov_len;
    far_registration *buffer = far_gds_buffer(request->memory_region, address);
    uint64_t base = buffer ? buffer->address : address;
    request->held = buffer;
    *entry = (far_gds_entry){
        .file = file,
        .base = far_pointer(base),
        .base_offset = address - base,
        .file_offset = request->offset,
        .length = buffer ? far_min(length, base + buffer->length - address) : length,
        .write = request->write,
        .cookie = request,
    };
    return FAR_GDS_ISSUED;
}

bool far_gds_end(far_storage_request *request, int64_t result)
{
    far_cache_release(request->held);
    if (result == FAR_GDS_UNEXPLAINED || result == -ECANCELED) {
        request->blocking = true; /* which will tell the cause, unless it is stopped by then */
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

void far_gds_perform(void *edges, far_storage_request *request)
{
    for (;;) {
        far_gds_entry entry;
        far_gds_step step = far_gds_begin(edges, request, &entry);
        if (step == FAR_GDS_LATER)
            far_nap(50 * FAR_MICROSECOND);
        else if (step == FAR_GDS_ENDED || far_gds_move(request, &entry))
            return;
    }
}
