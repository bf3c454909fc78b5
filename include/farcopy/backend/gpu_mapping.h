/* Brings memory within a GPU's reach: host memory by pinning it, and another process's GPU memory
 * by importing it. These are all of the expensive registrations with the driver. */
#ifndef FARCOPY_BACKEND_GPU_MAPPING_H
#define FARCOPY_BACKEND_GPU_MAPPING_H

#include <farcopy/backend/gpu.h>
#include <farcopy/backend/pinning.h>

/* ---- Host memory --------------------------------------------------------------------------- */

typedef struct far_gpu_host_range {
    uint64_t address;
    uint64_t length;
    far_cache_owner *owner; /* far_cache_disown ends this owner's pins. Null creates no pin. */
    bool written;           /* whether the GPU writes the range, now or later */
} far_gpu_host_range;

/* Returns whether farcopy or the program has pinned this host address with the driver. */
FAR_API bool far_gpu_is_pinned(uint64_t address);

/* ---- GPU memory that is unmapped and mapped anew ------------------------------------------- */

/* This flag is in the `span` of a region whose allocator may unmap and remap it while it is
 * registered. An inference engine that goes to sleep unmaps whole allocations, so the next two
 * calls check only the two ends of a range. Neither call waits for the driver. */
#define FAR_GPU_SPAN_REMAPPABLE (UINT64_C(1) << 63)

/* Returns a number that changes when other memory is mapped at the range, and is 0 while none is
 * mapped. */
FAR_API uint64_t far_gpu_stamp(uint64_t address, uint64_t length);

/* Returns FAR_ERR_STALE if the GPU that owns the range would fault on it. */
FAR_API far_status far_gpu_check_mapped(int device, uint64_t address, uint64_t length);

static inline far_status far_gpu_explain_unmapped(uint64_t address)
{
    return FAR_FAIL(FAR_ERR_STALE, "the registered GPU memory at %#" PRIx64 " is not mapped",
                    address);
}

/* ---- GPU memory between processes ---------------------------------------------------------- */

#define FAR_GPU_HANDLE_ALLOCATIONS 32
#define FAR_GPU_FABRIC_ALLOCATIONS 4

/* Describes all or part of a region for import by another process. One IPC handle covers memory
 * from cudaMalloc. Memory that was mapped with cuMemMap is a chain of adjacent allocations. Each of
 * those is shared as a descriptor or as a fabric handle, as its allocator has chosen. */
typedef struct far_gpu_handle {
    uint64_t address;          /* the start of the span: all allocations that the region touches */
    uint64_t span;             /* the length of the span */
    uint64_t offset;           /* where in the span this handle's first allocation starts */
    uint32_t allocation_count; /* 0 for an IPC handle */
    uint32_t fabric;           /* not 0 if the allocations are in `fabrics` */
    union {
        uint8_t ipc[64];
        uint64_t sizes[FAR_GPU_HANDLE_ALLOCATIONS];
        struct far_gpu_fabric_allocation {
            uint64_t size;
            uint8_t handle[64];
        } fabrics[FAR_GPU_FABRIC_ALLOCATIONS];
    };
} far_gpu_handle;

static inline size_t far_gpu_handle_descriptors(const far_gpu_handle *handle)
{
    return handle->fabric ? 0 : handle->allocation_count;
}

/* Widens a GPU region to the whole of the allocations that it touches, and sets its `span` to
 * FAR_GPU_SPAN_REMAPPABLE or 0. */
FAR_API far_status far_gpu_widen(far_region_view *region);

/* Describes a widened region from `offset` on. The caller closes the handle's
 * descriptors with far_descriptor_close. FAR_ERR_UNSUPPORTED says that it cannot be shared. */
FAR_API far_status far_gpu_export(const far_region_view *region, uint64_t offset,
                                  far_gpu_handle *handle, int *descriptors);

/* The same for another host, which only fabric handles can reach. */
FAR_API far_status far_gpu_export_fabric(const far_region_view *region, uint64_t offset,
                                         far_gpu_handle *handle);

/* Whether a GPU could import those. */
FAR_API bool far_gpu_has_fabric(int device);

/* Set `device`, and zero the rest. */
typedef struct far_gpu_import {
    int device;
    uint64_t origin; /* the span's address in the exporting process */
    uint64_t base;   /* the span's address in this process */
    uint64_t span;
    uint64_t mapped; /* the bytes mapped so far, which is the offset of the next handle */
    bool chained;
} far_gpu_import;

/* Maps what the handle describes. Returns FAR_PENDING while the import needs a further handle. The
 * caller still owns the descriptors. FAR_ERR_BUSY means that an import of earlier memory at this
 * address must be closed first. */
FAR_API far_status far_gpu_import_extend(far_gpu_import *import, const far_gpu_handle *handle,
                                         const int *descriptors);

/* Unmaps whatever the import has mapped. No copy may still use that memory. */
FAR_API void far_gpu_import_close(far_gpu_import *import);

#endif
