/* GPU memory for the harness's buffers. Link farcopy_gpu_media beside farcopy_harness. */
#ifndef TESTS_GPU_MEDIA_H
#define TESTS_GPU_MEDIA_H

#include "gpu/device.h"
#include "harness/buffer.h"

/* One for each gpu_memory, on the first GPU that its process sees. */
extern const medium gpu_medium;
extern const medium chain_medium;
extern const medium unshareable_medium;
extern const medium fabric_medium;
extern const medium pinned_medium;

/* On the second. */
extern const medium second_gpu_medium;
extern const medium second_chain_medium;

#endif
