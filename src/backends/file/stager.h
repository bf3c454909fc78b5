/* Takes GPU memory to and from files through pinned buffers. Each chunk has a place of its own, so
 * the GPU copies some chunks while the disk moves others. One thread lays the chunks out. */
#ifndef FAR_BACKENDS_FILE_STAGER_H
#define FAR_BACKENDS_FILE_STAGER_H

#include "storage/feed.h"

typedef struct far_stager far_stager;

uint64_t far_stager_chunk_bytes(const far_agent *agent);

far_status far_stager_start(far_agent *agent, far_feed *feed, far_stager **stager);

/* No chunk is left. Stop it before the feed is destroyed, and free it afterwards: the feed's
 * threads may still be on their way out of it. Null is ignored. */
void far_stager_stop(far_stager *stager);
void far_stager_free(far_stager *stager);

void far_stager_submit(far_stager *stager, far_chunk *chunk);
void far_stager_sweep(far_stager *stager);

#endif
