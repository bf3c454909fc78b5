/* Takes GPU memory to and from files through pinned buffers. Each chunk has a place of its own, so
 * the GPU copies some chunks while the disk moves others. One thread makes all the GPU's calls. */
#ifndef FAR_BACKENDS_FILE_STAGER_H
#define FAR_BACKENDS_FILE_STAGER_H

#include "memory/staging.h"
#include "storage/feed.h"

/* What to ask of far_staging_create: a chunk, and room to align its segments. */
#define FAR_STAGER_BUFFER_BYTES (FAR_MIB + 32 * FAR_KIB)

typedef struct far_stager far_stager;

uint64_t far_stager_chunk_bytes(const far_staging *pool);

far_status far_stager_start(far_agent *agent, far_staging *pool, far_feed *feed,
                            far_stager **stager);

/* No chunk is left. Stop it before the feed is destroyed, and free it afterwards: the feed's
 * threads may still be on their way out of it. Null is ignored. */
void far_stager_stop(far_stager *stager);
void far_stager_free(far_stager *stager);

void far_stager_submit(far_stager *stager, far_chunk *chunk);
void far_stager_sweep(far_stager *stager);

#endif
