/* A plan pairs blocks of two buffers and knows what moving them does to the models. A job is a
 * transfer of a plan, run in the process of the local buffer's owner. */
#ifndef FAR_HARNESS_PLAN_H
#define FAR_HARNESS_PLAN_H

#include "harness/buffer.h"

typedef struct plan {
    far_operation operation;
    far_peer *peer;
    buffer *local;
    buffer *remote;
    far_block *local_blocks;
    far_block *remote_blocks;
    size_t count;
    size_t capacity;
    uint64_t bytes;
} plan;

plan *plan_create(far_operation operation, buffer *local, far_peer *peer, buffer *remote,
                  size_t capacity);
void plan_add(plan *self, uint64_t local_offset, uint64_t remote_offset, uint64_t length);

/* Adds blocks of `least` to `most` bytes, until the plan or the buffers are full. They lie in a
 * different order on each side, at any alignment, and some touch while others leave gaps. A write
 * must cover an object, so there the first block takes the bytes that the others leave. */
void plan_scatter(plan *self, uint64_t least, uint64_t most);

buffer *plan_source(const plan *self);
buffer *plan_destination(const plan *self);

/* Changes the destination's model as a whole transfer would. */
void plan_apply(const plan *self);

/* After a transfer that may have ended early: checks that each byte of the destination is either
 * as it was or as planned, the latter in blocks whose result is FAR_OK, and then takes what it
 * finds as the model. `results` may be null. */
void plan_check_partial(const plan *self, const far_status *results);

/* The same for a transfer whose source changed under it: a block whose result is not FAR_OK, or
 * every block if `results` is null, may hold anything. */
void plan_check_results(const plan *self, const far_status *results);

typedef struct job {
    const plan *plan;
    far_transfer *transfer; /* in its node's process; null once released */
} job;

/* Copied from far_transfer_info, so that it can leave its process. */
typedef struct outcome {
    far_state state;
    far_status status;
    far_status cause;
    bool fallback;
    uint64_t bytes_done;
    char path[32];
    char reason[256];
    char message[FAR_MESSAGE_BYTES];
} outcome;

/* `options` may be null, and its `size` and `remote_kind` are filled in. Its notification is
 * carried over, its `paths` must be a literal, and its queue must be of the node's process.
 * The job is released when the case ends. */
far_status job_try_create(const plan *moves, const far_transfer_options *options, job **made);
job *job_create(const plan *moves, const far_transfer_options *options);

/* Creates and posts. */
job *job_start(const plan *moves, const far_transfer_options *options);

far_status job_post(job *self);
far_status job_wait(job *self, uint64_t timeout);
far_status job_cancel(job *self);
void job_release(job *self);
outcome job_outcome(job *self);

/* For each block; they last until the case ends. */
far_status *job_results(job *self);

/* Creates, posts, waits and releases. An error from creating it comes back as the status. The case
 * fails if no byte is done for PATIENCE. */
outcome plan_run(const plan *self, const far_transfer_options *options);

/* Runs it, and checks that it is done and that both buffers are right. */
outcome plan_verify(const plan *self, const far_transfer_options *options);

#endif
