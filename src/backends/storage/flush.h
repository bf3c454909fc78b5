/* Flushes files at the end of durable writes. A flush can take seconds, so flushes run on a work
 * queue and not on the engine's threads. */
#ifndef FAR_STORAGE_FLUSH_H
#define FAR_STORAGE_FLUSH_H

#include <farcopy/backend/chunk.h>
#include <farcopy/backend/work_queue.h>

/* Submits a chunk of the kind FAR_CHUNK_FLUSH. */
void far_flush_submit(far_work_queue *flushes, far_chunk *chunk);

#endif
