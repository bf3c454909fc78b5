/* A build without the CUDA toolkit: all memory is host memory, and no copy or pin ever exists. */
#include "memory/gpu_copy.h"

#include <farcopy/backend/gpu_mapping.h>

#include <stdio.h>

#pragma GCC diagnostic ignored "-Wunused-parameter"
/* NOLINTBEGIN(misc-unused-parameters,readability-non-const-parameter) */

#define WHY "farcopy was built without the CUDA toolkit"

static far_status absent(void)
{
    return FAR_FAIL(FAR_ERR_UNSUPPORTED, WHY);
}

bool far_gpu_may_be_in_use(void)
{
    return false;
}

far_status far_gpu_identify(far_region_view *view)
{
    return FAR_OK;
}

far_gpu_buffer far_gpu_buffer_of(uint64_t address, uint64_t length)
{
    return (far_gpu_buffer){0};
}

void far_gpu_expose(int device, uint64_t address)
{
}

far_status far_gpu_dmabuf(int device, uint64_t address, uint64_t length, int *descriptor)
{
    return absent();
}

far_status far_gpu_bus_id(int device, char *text, size_t size)
{
    return absent();
}

far_status far_gpu_bind(int device)
{
    return absent();
}

void far_gpu_call(int device, void (*function)(void *), void *argument)
{
    function(argument);
}

far_status far_gpu_mark_record(far_stream stream, uint64_t gpus, far_gpu_mark **mark)
{
    return absent();
}

far_status far_gpu_mark_test(far_gpu_mark *mark)
{
    return absent();
}

void far_gpu_mark_release(far_gpu_mark *mark)
{
}

bool far_gpu_probe(char *detail, size_t size)
{
    (void)snprintf(detail, size, WHY);
    return false;
}

far_status far_gpu_find(const uint8_t *uuid, int *device)
{
    return absent();
}

bool far_gpu_reaches(int device, const far_region_view *region)
{
    return false;
}

far_gpu_link far_gpu_link_between(int device, int other)
{
    return FAR_GPU_LINK_NONE;
}

bool far_gpu_is_in_use(int device)
{
    return false;
}

far_status far_gpu_buffer_create(int device, uint64_t length, uint64_t *address)
{
    return absent();
}

void far_gpu_buffer_destroy(int device, uint64_t address, uint64_t length)
{
}

far_task *far_gpu_take_loader(int device)
{
    return NULL;
}

void far_gpu_copy_add_in_order(far_gpu_copy *copy, uint64_t to, uint64_t from, uint64_t length)
{
}

far_status far_gpu_copy_begin(const far_gpu_plan *plan, far_gpu_copy **copy)
{
    return absent();
}

void far_gpu_copy_add_slowly(far_gpu_copy *copy, uint64_t to, uint64_t from, uint64_t length)
{
}

bool far_gpu_copy_pick(far_gpu_copy *copy, const far_gpu_picks *to, const far_gpu_picks *from,
                       uint32_t count, uint32_t length)
{
    return false;
}

void far_gpu_copy_start(far_gpu_copy *copy)
{
}

far_status far_gpu_copy_test(far_gpu_copy *copy)
{
    return absent();
}

bool far_gpu_is_pinned(uint64_t address)
{
    return false;
}

far_status far_gpu_pin_acquire(int device, const far_gpu_host_range *range, far_registration **pin,
                               uint64_t *address)
{
    return absent();
}

far_status far_gpu_pin_find(int device, const far_gpu_host_range *range, bool own_only,
                            far_registration **pin, uint64_t *address)
{
    return absent();
}

void far_gpu_pin_later(far_work_queue *queue, int device, const far_gpu_host_range *range)
{
}

uint64_t far_gpu_stamp(uint64_t address, uint64_t length)
{
    return 0;
}

far_status far_gpu_check_mapped(int device, uint64_t address, uint64_t length)
{
    return absent();
}

far_status far_gpu_widen(far_region_view *region)
{
    return absent();
}

far_status far_gpu_export(const far_region_view *region, uint64_t offset, far_gpu_handle *handle,
                          int *descriptors)
{
    return absent();
}

far_status far_gpu_export_fabric(const far_region_view *region, uint64_t offset,
                                 far_gpu_handle *handle)
{
    return absent();
}

bool far_gpu_has_fabric(int device)
{
    return false;
}

far_status far_gpu_import_extend(far_gpu_import *import, const far_gpu_handle *handle,
                                 const int *descriptors)
{
    return absent();
}

void far_gpu_import_close(far_gpu_import *import)
{
}

/* NOLINTEND(misc-unused-parameters,readability-non-const-parameter) */
