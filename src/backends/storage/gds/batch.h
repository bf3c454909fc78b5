/* The engine `batch`: threads that divide a pool of batch handles among them, and fill and poll
 * those handles.
 *
 * The engine gets only GPU memory. A batch of cuFile 1.15 ignores the offset into a registered host
 * buffer, and frees its record of an unregistered host buffer at the first poll, even if the I/O
 * has not finished. */
#ifndef FAR_STORAGE_GDS_BATCH_H
#define FAR_STORAGE_GDS_BATCH_H

#include "backends/storage/gds/entry.h"
#include "backends/storage/io_queue.h"

/* Set `started` to zero. The structure must outlive its I/O queue. */
typedef struct far_gds_batches {
    far_io_queue *queue;
    unsigned handles;
    unsigned entries; /* in each batch; FAR_GDS_BATCH_ENTRIES at most */
    unsigned threads; /* no more than handles */
    _Atomic unsigned started;
    struct far_gds_batch *pool;
} far_gds_batches;

/* The caller frees `pool` after the I/O queue is destroyed, even if starting failed. */
far_status far_gds_batches_start(far_gds_batches *engine);

#endif
