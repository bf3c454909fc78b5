/* Brings memory within a GPU's reach: host memory by pinning it, and another process's GPU memory
 * by importing it. These are all of the expensive registrations with the driver. */
#ifndef FAR_MEMORY_GPU_MAPPING_H
#define FAR_MEMORY_GPU_MAPPING_H

#include "memory/cache.h"
#include "memory/gpu.h"

/* ---- Host memory --------------------------------------------------------------------------- */

typedef far_registration far_gpu_pin;

typedef struct far_gpu_host_range {
    uint64_t address;
    uint64_t length;
    far_cache_owner *owner; /* far_cache_disown ends its pins; null: pin nothing anew */
    bool written;           /* by the GPU, now or later */
} far_gpu_host_range;

/* Whether the driver knows this host address, through a pin of ours or of the program. */
bool far_gpu_is_pinned(uint64_t address);

/* Gives the address at which `device` sees the range until far_gpu_pin_leave. Uses a pin that
 * covers it, the program's own too, or else makes one. FAR_ERR_UNSUPPORTED says that it must be
 * staged. */
far_status far_gpu_pin_enter(int device, const far_gpu_host_range *range, far_gpu_pin **pin,
                             uint64_t *address);
void far_gpu_pin_leave(far_gpu_pin *pin); /* ignores null */

/* ---- GPU memory between processes ---------------------------------------------------------- */

#define FAR_GPU_LINKS 32

/* A part of the way to a region. One IPC handle covers memory from cudaMalloc. Memory that was put
 * together with cuMemMap is a chain of allocations, and each link travels as a descriptor. */
typedef struct far_gpu_handle {
    uint64_t address; /* of the span: all allocations that the region touches */
    uint64_t span;    /* their bytes */
    uint64_t offset;  /* where in the span the first of these links starts */
    uint64_t links;   /* 0 for an IPC handle */
    union {
        uint8_t ipc[64];
        uint64_t sizes[FAR_GPU_LINKS];
    };
} far_gpu_handle;

/* Widens a GPU region to the whole of the allocations that it touches. */
far_status far_gpu_widen(far_region_view *region);

/* Describes a widened region from `offset` on. The caller closes `handle->links`
 * descriptors with far_descriptor_close. FAR_ERR_UNSUPPORTED says that it cannot be shared. */
far_status far_gpu_export(const far_region_view *region, uint64_t offset, far_gpu_handle *handle,
                          int *descriptors);

/* Set `device`, and zero the rest. */
typedef struct far_gpu_import {
    int device;
    uint64_t origin; /* the span's address in its own process */
    uint64_t base;   /* and here */
    uint64_t span;
    uint64_t mapped; /* the offset of the next handle that it needs */
    bool chained;
} far_gpu_import;

/* Gives FAR_PENDING while it needs a further handle. The descriptors stay the caller's.
 * FAR_ERR_BUSY says that an import of what was at this address before must be closed first. */
far_status far_gpu_import_extend(far_gpu_import *import, const far_gpu_handle *handle,
                                 const int *descriptors);

/* Unmaps whatever it has. No copy uses it any more. */
void far_gpu_import_close(far_gpu_import *import);

#endif
