/* The few CUDA calls that benchmarks need, from a driver that is opened at run time. A process
 * that has opened it must not fork. */
#ifndef BENCH_HARNESS_GPU_H
#define BENCH_HARNESS_GPU_H

#include <farcopy/backend/common.h>

/* Makes a GPU current for the calling thread. Call this before the other functions. */
far_status gpu_use(unsigned ordinal);

far_status gpu_allocate(size_t size, void **memory);
far_status gpu_allocate_pinned(size_t size, void **memory);
void gpu_free(void *memory);
void gpu_free_pinned(void *memory);

/* Queues a copy in any direction; gpu_finish waits for all of them. */
far_status gpu_copy(void *destination, const void *source, size_t length);
far_status gpu_finish(void);

/* Zeroes GPU memory, and waits until that is done. */
far_status gpu_clear(void *memory, size_t length);

/* These load a benchmark's own kernel from PTX, and run it on a non-blocking stream. */
far_status gpu_load_kernel(const char *code, const char *name, void **kernel);
far_status gpu_count_multiprocessors(unsigned ordinal, int *count);
far_status gpu_create_stream(void **stream);
far_status gpu_launch(void *kernel, unsigned blocks, unsigned threads, void *stream,
                      void **parameters);
far_status gpu_finish_stream(void *stream);

#endif
