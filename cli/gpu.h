/* The few CUDA calls that benchmarks need, from a driver that is opened at run time. A process
 * that has opened it must not fork. */
#ifndef CLI_GPU_H
#define CLI_GPU_H

#include "base/common.h"

/* Makes a device the calling thread's own. The other calls need this one first. */
far_status gpu_use(unsigned ordinal);

far_status gpu_allocate(size_t size, void **memory);
far_status gpu_allocate_pinned(size_t size, void **memory);
void gpu_free(void *memory);
void gpu_free_pinned(void *memory);

/* Queues a copy in any direction; gpu_finish waits for all of them. */
far_status gpu_copy(void *destination, const void *source, size_t length);
far_status gpu_finish(void);

/* It has ended on return. */
far_status gpu_clear(void *memory, size_t length);

/* For a kernel of the benchmark's own, from PTX, on a stream that waits for no other. */
far_status gpu_load_kernel(const char *code, const char *name, void **kernel);
far_status gpu_count_multiprocessors(unsigned ordinal, int *count);
far_status gpu_create_stream(void **stream);
far_status gpu_launch(void *kernel, unsigned blocks, unsigned threads, void *stream,
                      void **parameters);
far_status gpu_finish_stream(void *stream);

#endif
