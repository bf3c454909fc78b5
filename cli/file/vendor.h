/* The baseline of `gds`: the vendor's calls, with nothing of farcopy's engines around them. */
#ifndef CLI_FILE_VENDOR_H
#define CLI_FILE_VENDOR_H

#include "file/poster.h"
#include "memory/cache.h"

#define VENDOR_MAX_BATCHES 64

/* Set `mover` but for its function, and zero the rest. */
struct vendor_calls {
    struct mover mover;
    far_registration *buffer;
    struct far_file *entered[WORKLOAD_MAX_FILES];
    void *files[WORKLOAD_MAX_FILES];
    size_t threads;
    unsigned entries; /* in a batch */
    size_t batch_count;
    struct vendor_batch {
        void *handle;
        unsigned pending;
    } batches[VENDOR_MAX_BATCHES];
};

/* Shares the poster's registered buffer and files, since the library takes each once. With
 * `batches` the depth is split over that many; with 0 threads make blocking calls. Close it before
 * the poster, even if this fails. */
far_status vendor_open(struct vendor_calls *self, const struct file_poster *poster, size_t batches);
void vendor_close(struct vendor_calls *self);

#endif
