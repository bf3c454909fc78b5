/* The engine `uring`: one thread that owns one io_uring. */
#ifndef FAR_STORAGE_FILE_URING_H
#define FAR_STORAGE_FILE_URING_H

#include "backends/storage/io_queue.h"

/* Checks whether this build, the kernel and the process's sandbox allow io_uring. */
far_status far_uring_probe(void);

/* Starts a thread that serves an I/O queue of `depth` requests, until that is destroyed. */
far_status far_uring_start(far_io_queue *queue, unsigned depth, uint64_t spin);

#endif
