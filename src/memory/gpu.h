/* What the core needs to know of GPUs. Without a driver all memory is host memory. */
#ifndef FAR_MEMORY_GPU_H
#define FAR_MEMORY_GPU_H

#include "base/common.h"

/* If `view->address` is GPU memory, checks that all of `view->length` is, and sets `kind`, `device`
 * and `uuid`. Otherwise changes nothing. Never loads or initializes a driver that the process has
 * not, and is quick where there is none. */
far_status far_gpu_identify(far_region_view *view);

/* An allocation of cuMemAlloc. No later one of this process has the same id. */
typedef struct far_gpu_buffer {
    uint64_t id;
    uint64_t address;
    uint64_t length;
} far_gpu_buffer;

/* The id is 0 unless one such allocation holds the whole range. Makes no system call. */
far_gpu_buffer far_gpu_buffer_of(uint64_t address, uint64_t length);

/* Before another device or the CPU maps an allocation: has CUDA's synchronous copies to it end
 * before they return. */
void far_gpu_expose(int device, uint64_t address);

/* For whole host pages. The caller closes the descriptor with far_descriptor_close. */
far_status far_gpu_dmabuf(int device, uint64_t address, uint64_t length, int *descriptor);

/* As sysfs names it, such as 0000:3b:00.0. */
far_status far_gpu_bus_id(int device, char *text, size_t size);

/* Whether far_gpu_identify is worth calling, in a few nanoseconds and with no lock. It may miss a
 * driver for a tick of the clock, in which none gets as far as an allocation. */
bool far_gpu_may_be_in_use(void);

/* For the library's own threads, before they call another vendor library: makes a GPU's primary
 * context current for good, and keeps the thread from disturbing the capture of a graph. */
far_status far_gpu_bind(int device);

/* Points in a caller's streams. They are recorded on the caller's thread, and tested on any. */
typedef struct far_gpu_mark far_gpu_mark;

/* Adds a point to `*mark`, which starts as null and stays so while every stream is idle. `gpus`
 * has a bit for each GPU whose default stream a device of -1 stands for, beside the current one.
 * Release the mark after a failure too. */
far_status far_gpu_mark_record(far_stream stream, uint64_t gpus, far_gpu_mark **mark);
far_status far_gpu_mark_test(far_gpu_mark *mark); /* FAR_PENDING until all are passed */
void far_gpu_mark_release(far_gpu_mark *mark);

#endif
