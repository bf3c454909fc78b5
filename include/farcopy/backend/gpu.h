/* What a backend needs in order to hand GPU memory to a device or to a vendor's library. */
#ifndef FARCOPY_BACKEND_GPU_H
#define FARCOPY_BACKEND_GPU_H

#include <farcopy/backend/common.h>
#include <farcopy/backend/region.h>

/* An allocation from cuMemAlloc. No later allocation of this process has the same id. */
typedef struct far_gpu_buffer {
    uint64_t id;
    uint64_t address;
    uint64_t length;
} far_gpu_buffer;

/* Returns the allocation that holds the whole range, or an id of 0 if none does. Makes no system
 * call. */
FAR_API far_gpu_buffer far_gpu_buffer_of(uint64_t address, uint64_t length);

/* Makes CUDA's synchronous copies to an allocation complete before they return. Call this before
 * another device or the CPU maps the allocation. */
FAR_API void far_gpu_expose(int device, uint64_t address);

/* Exports a range of whole host pages as a dma-buf. The caller closes the descriptor with
 * far_descriptor_close. */
FAR_API far_status far_gpu_dmabuf(int device, uint64_t address, uint64_t length, int *descriptor);

/* Gets the GPU's PCI address as sysfs writes it, such as 0000:3b:00.0. */
FAR_API far_status far_gpu_bus_id(int device, char *text, size_t size);

/* Makes a GPU's primary context permanently current, and keeps the thread from disturbing the
 * capture of a graph. farcopy's own threads call this before they call another vendor library. */
FAR_API far_status far_gpu_bind(int device);

#endif
