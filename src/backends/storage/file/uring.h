/* The engine `uring`: one thread that owns one io_uring. */
#ifndef FAR_STORAGE_FILE_URING_H
#define FAR_STORAGE_FILE_URING_H

#include "backends/storage/io_queue.h"

typedef struct far_uring far_uring;

/* Checks whether this build, the kernel and the process's sandbox allow io_uring. */
far_status far_uring_probe(void);

/* Starts serving an I/O queue of `depth` requests. `*engine` may be set even after an error. Free
 * the engine after the queue is destroyed. far_uring_free ignores null. */
far_status far_uring_start(far_io_queue *queue, unsigned depth, uint64_t spin, far_uring **engine);
void far_uring_free(far_uring *engine);

#endif
