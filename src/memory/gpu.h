/* What the core needs to know of GPUs. Without a driver all memory is host memory. */
#ifndef FAR_MEMORY_GPU_H
#define FAR_MEMORY_GPU_H

#include "util/common.h"

/* If `view->address` is GPU memory, checks that all `view->length` bytes are, and sets `kind`,
 * `device` and `uuid`. Otherwise changes nothing. Never loads or initializes the driver unless the
 * process already has, and is quick without a driver. */
far_status far_gpu_identify(far_region_view *view);

/* An allocation from cuMemAlloc. No later allocation of this process has the same id. */
typedef struct far_gpu_buffer {
    uint64_t id;
    uint64_t address;
    uint64_t length;
} far_gpu_buffer;

/* Returns the allocation that holds the whole range, or an id of 0 if none does. Makes no system
 * call. */
far_gpu_buffer far_gpu_buffer_of(uint64_t address, uint64_t length);

/* Makes CUDA's synchronous copies to an allocation complete before they return. Call this before
 * another device or the CPU maps the allocation. */
void far_gpu_expose(int device, uint64_t address);

/* Exports a range of whole host pages as a dma-buf. The caller closes the descriptor with
 * far_descriptor_close. */
far_status far_gpu_dmabuf(int device, uint64_t address, uint64_t length, int *descriptor);

/* Gets the GPU's PCI address as sysfs writes it, such as 0000:3b:00.0. */
far_status far_gpu_bus_id(int device, char *text, size_t size);

/* Returns whether far_gpu_identify is worth calling, in a few nanoseconds and with no lock. A newly
 * loaded driver may go unnoticed for one tick of the clock, which is too short for any driver to
 * get as far as an allocation. */
bool far_gpu_may_be_in_use(void);

/* Makes a GPU's primary context permanently current, and keeps the thread from disturbing the
 * capture of a graph. farcopy's own threads call this before they call another vendor library. */
far_status far_gpu_bind(int device);

/* A mark is a set of points in a caller's streams. It is recorded on the caller's thread, and may
 * be tested on any thread. */
typedef struct far_gpu_mark far_gpu_mark;

/* Adds a point to `*mark`, which starts as null and stays null while every stream is idle. A
 * default stream with a device of -1 stands for that of the current GPU and of each GPU with a bit
 * in `gpus`. Release the mark even after a failure. */
far_status far_gpu_mark_record(far_stream stream, uint64_t gpus, far_gpu_mark **mark);
far_status far_gpu_mark_test(far_gpu_mark *mark); /* FAR_PENDING until all points are reached */
void far_gpu_mark_release(far_gpu_mark *mark);

#endif
