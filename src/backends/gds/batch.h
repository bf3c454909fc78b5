/* The engine `batch`: threads that share out a pool of batch handles, fill them and poll them.
 *
 * It is given GPU memory alone. A batch of cuFile 1.15 ignores the offset into a registered host
 * buffer, and frees its record of an unregistered one at the first poll, finished or not. */
#ifndef FAR_BACKENDS_GDS_BATCH_H
#define FAR_BACKENDS_GDS_BATCH_H

#include "backends/gds/entry.h"
#include "storage/feed.h"

/* Set `started` to zero. It must outlive the feed. */
typedef struct far_gds_batches {
    far_staging *edges;
    far_feed *feed;
    unsigned handles;
    unsigned entries; /* in each; FAR_GDS_BATCH_ENTRIES at most */
    unsigned threads; /* no more than handles */
    _Atomic unsigned started;
    struct far_gds_batch *pool;
} far_gds_batches;

far_status far_gds_batches_start(far_gds_batches *engine);

/* After the feed is destroyed, and also if starting failed. */
void far_gds_batches_free(far_gds_batches *engine);

#endif
