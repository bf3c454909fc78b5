/* The stager moves GPU memory to and from files through pinned staging buffers. Each chunk has its
 * own space in a buffer, so the GPU copies some chunks while the disk moves others. One task
 * assigns that space. */
#ifndef FAR_STORAGE_FILE_STAGER_H
#define FAR_STORAGE_FILE_STAGER_H

#include "backends/storage/io_queue.h"

typedef struct far_stager far_stager;

uint64_t far_stager_chunk_bytes(const far_agent *agent);

far_status far_stager_create(far_agent *agent, far_io_queue *queue, far_stager **stager);

/* No chunk may be left, and the I/O queue must still exist. Null is ignored. */
void far_stager_destroy(far_stager *stager);

void far_stager_submit(far_stager *stager, far_chunk *chunk);
void far_stager_cancel_pending(far_stager *stager);

#endif
