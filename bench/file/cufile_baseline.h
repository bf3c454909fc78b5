/* The baseline of `gds`: direct calls to cuFile, without farcopy's engines. */
#ifndef BENCH_FILE_CUFILE_BASELINE_H
#define BENCH_FILE_CUFILE_BASELINE_H

#include "file/poster.h"
#include "memory/cache.h"

#define CUFILE_BASELINE_MAX_BATCHES 64

/* The caller sets every field of `mover` except `move`, and zeroes the rest. */
struct cufile_baseline {
    struct mover mover;
    far_registration *buffer;
    struct far_file *entered[WORKLOAD_MAX_FILES];
    void *files[WORKLOAD_MAX_FILES];
    size_t threads;
    unsigned entries; /* I/Os in a batch */
    size_t batch_count;
    struct cufile_batch {
        void *handle;
        unsigned pending;
    } batches[CUFILE_BASELINE_MAX_BATCHES];
};

/* Shares the poster's registered buffer and files, since cuFile registers each only once. The queue
 * depth is split over `batches` batches; if that is 0, threads make blocking calls instead. Close
 * `self` before the poster, even if this call fails. */
far_status cufile_baseline_open(struct cufile_baseline *self, const struct file_poster *poster,
                                size_t batches);
void cufile_baseline_close(struct cufile_baseline *self);

#endif
