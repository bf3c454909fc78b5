/* Flushes files at the end of durable writes. A flush can take seconds, so flushes run on their own
 * threads and not on the engine's. Those threads start with the first flush. */
#ifndef FAR_STORAGE_FLUSH_H
#define FAR_STORAGE_FLUSH_H

#include "util/pool.h"

#include <farcopy/backend/chunk.h>
#include <farcopy/backend/sync.h>

typedef struct far_flusher {
    far_agent *agent;
    far_mutex lock;
    far_pool *pool;
} far_flusher;

void far_flusher_init(far_flusher *flusher, far_agent *agent);
void far_flusher_finish(far_flusher *flusher);

/* Submits a chunk of the kind FAR_CHUNK_FLUSH. */
void far_flusher_submit(far_flusher *flusher, far_chunk *chunk);

#endif
