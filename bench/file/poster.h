/* The method that uses farcopy: it posts transfers, and takes their completions from a queue. */
#ifndef BENCH_FILE_POSTER_H
#define BENCH_FILE_POSTER_H

#include "file/workload.h"

/* The caller sets every field of `mover` except `move`, and zeroes the rest. */
struct file_poster {
    struct mover mover;
    far_agent *agent;
    far_region *memory;
    far_region *files[WORKLOAD_MAX_FILES];
    far_list *local;
    far_list *remote;
    far_queue *queue;
    far_block *blocks; /* of one transfer, for --request create */
    far_transfer **transfers;
    char path[32];
    char reason[FAR_MESSAGE_BYTES];
};

/* The poster must be closed even if opening it fails. */
far_status file_poster_open(struct file_poster *self, const far_agent_options *options);
void file_poster_close(struct file_poster *self);

#endif
