/* The baseline of `gds`: direct calls to cuFile, without farcopy's engines. */
#ifndef CLI_FILE_VENDOR_H
#define CLI_FILE_VENDOR_H

#include "file/poster.h"
#include "memory/cache.h"

#define VENDOR_MAX_BATCHES 64

/* The caller sets every field of `mover` except `move`, and zeroes the rest. */
struct vendor_calls {
    struct mover mover;
    far_registration *buffer;
    struct far_file *entered[WORKLOAD_MAX_FILES];
    void *files[WORKLOAD_MAX_FILES];
    size_t threads;
    unsigned entries; /* I/Os in a batch */
    size_t batch_count;
    struct vendor_batch {
        void *handle;
        unsigned pending;
    } batches[VENDOR_MAX_BATCHES];
};

/* Shares the poster's registered buffer and files, since cuFile registers each only once. The queue
 * depth is split over `batches` batches; if that is 0, threads make blocking calls instead. Close
 * `self` before the poster, even if this call fails. */
far_status vendor_open(struct vendor_calls *self, const struct file_poster *poster, size_t batches);
void vendor_close(struct vendor_calls *self);

#endif
