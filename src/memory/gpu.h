/* What the core needs to know of GPUs. Without a driver all memory is host memory. */
#ifndef FAR_MEMORY_GPU_H
#define FAR_MEMORY_GPU_H

#include <farcopy/backend/gpu.h>

/* If `view->address` is GPU memory, checks that all `view->length` bytes are, and sets `kind`,
 * `device` and `uuid`. Otherwise changes nothing. Never loads or initializes the driver unless the
 * process already has, and is quick without a driver. */
far_status far_gpu_identify(far_region_view *view);

/* Returns whether far_gpu_identify is worth calling, in a few nanoseconds and with no lock. A newly
 * loaded driver may go unnoticed for one tick of the clock, which is too short for any driver to
 * get as far as an allocation. */
bool far_gpu_may_be_in_use(void);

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
