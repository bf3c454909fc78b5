/* Moves a request's bytes between its pieces and the network. Host memory is copied at once. GPU
 * memory goes through one stage, which is a window that slides along the range. */
#ifndef FAR_STORAGE_S3_BODY_H
#define FAR_STORAGE_S3_BODY_H

#include "backends/storage/s3/job.h"

#include <farcopy/backend/copy.h>
#include <farcopy/backend/loop.h>
#include <farcopy/backend/staging.h>

/* Regions that have been entered. Zero is an empty set. */
typedef struct far_s3_gates {
    far_region **regions;
    size_t count;
    size_t capacity;
} far_s3_gates;

/* Enters the object's regions of these pieces, and if `local` is set their memory's too. After an
 * error the set is empty. */
far_status far_s3_gates_enter(far_s3_gates *gates, const far_s3_piece *pieces, size_t count,
                              bool local);
void far_s3_gates_leave(far_s3_gates *gates);

/* Zero it, and set the first three fields. Only the loop's thread uses it. */
typedef struct far_s3_body {
    far_loop *loop;
    far_staging *staging;
    void (*copied)(struct far_s3_body *body); /* called on the loop when a GPU copy has ended */

    far_s3_request *request;
    uint64_t position; /* in the object, of the next byte to or from the network */
    size_t piece;      /* no earlier piece of the request has bytes that are still to be copied */
    far_copy_style style;
    far_error error;

    far_stage *stage;
    uint64_t window_begin; /* the offset in the object of the stage's first byte */
    uint64_t window_end;
    bool copying;
    far_task start_copy;
    far_task end_copy;
    far_s3_gates gates;
} far_s3_body;

/* Begins an attempt: a GET's where the last one ended, and any other at the start of its range.
 * Gives FAR_PENDING while there is no staging memory. */
far_status far_s3_body_open(far_s3_body *body, const far_s3_job *job, far_s3_request *request);

/* These two take no lock. They move `length` bytes, or fewer if `load` lowers it, and give
 * FAR_PENDING if a copy must come first. An error is also kept in the body. */
far_status far_s3_body_store(far_s3_body *body, const char *bytes, size_t length);
far_status far_s3_body_load(far_s3_body *body, char *bytes, size_t *length);

/* Ends the attempt, and first copies to the GPU what is left in the stage if that is `wanted`.
 * Returns false, to be called again, while a copy runs. */
bool far_s3_body_close(far_s3_body *body, bool wanted);

#endif
