/* What a backend needs in order to hand GPU memory to a device or to a vendor's library. A
 * `device` is a CUDA ordinal of this process. A caller needs no CUDA context. */
#ifndef FARCOPY_BACKEND_GPU_H
#define FARCOPY_BACKEND_GPU_H

#include <farcopy/backend/common.h>
#include <farcopy/backend/region.h>

enum { FAR_GPU_UNSEEN = -2 }; /* a GPU that is not visible to this process */

/* Returns whether a GPU could be used. `detail` says which GPU, or why there is none. Creates no
 * context. */
FAR_API bool far_gpu_probe(char *detail, size_t size);

/* Finds the ordinal of the GPU with this UUID. Loads and initializes the driver if need be. */
FAR_API far_status far_gpu_find(const uint8_t *uuid, int *device);

/* Returns whether `device` can address a GPU region of this process. Enables peer access if need
 * be. */
FAR_API bool far_gpu_reaches(int device, const far_region_view *region);

/* Returns whether this process has a context on a GPU that far_gpu_find has found. */
FAR_API bool far_gpu_is_in_use(int device);

/* GPU memory of the library's own. It may be destroyed while another process has it imported, which
 * memory from cuMemAlloc may not. Destroying ignores an address of 0. */
FAR_API far_status far_gpu_buffer_create(int device, uint64_t length, uint64_t *address);
FAR_API void far_gpu_buffer_destroy(int device, uint64_t address, uint64_t length);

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

/* Calls `function` on any thread with a GPU's primary context current, and then restores the
 * thread's own. Calls it even if there is no such GPU. */
FAR_API void far_gpu_call(int device, void (*function)(void *), void *argument);

#endif
