/* Deals the requests of an agent's jobs out to connections, on a few worker loops. Jobs take turns,
 * and each bucket has connections of its own, so that a slow store holds up no other. */
#ifndef FAR_STORAGE_S3_SCHEDULER_H
#define FAR_STORAGE_S3_SCHEDULER_H

#include "backends/storage/s3/connection.h"
#include "backends/storage/s3/options.h"

typedef struct far_s3_scheduler far_s3_scheduler;

/* backend.c. Checks the handle, and starts the agent's scheduler if this is its first use. The
 * caller has a bucket, so libcurl is loaded. */
far_status far_s3_scheduler_of(far_agent *agent, far_s3_scheduler **scheduler);

/* libcurl must have been loaded. */
far_status far_s3_scheduler_create(far_agent *agent, const far_option_value *options,
                                   far_s3_scheduler **scheduler);

/* Every job has been reported. It waits a few seconds at most for uploads to be aborted. */
void far_s3_scheduler_destroy(far_s3_scheduler *self);

/* These two are the backend's `submit` and `cancel_pending`. */
void far_s3_scheduler_submit(far_s3_scheduler *self, far_chunk *chunk);
void far_s3_scheduler_cancel_pending(far_s3_scheduler *self);

/* Runs a query, under a reference of its own. */
far_status far_s3_scheduler_add(far_s3_scheduler *self, far_s3_job *job);

/* Stops a query, which is then soon reported. */
void far_s3_scheduler_abandon(far_s3_scheduler *self, far_s3_job *job);

/* A connection calls the next three on its loop. */

/* Its request has ended, and it is idle from now on. */
void far_s3_scheduler_finish(far_s3_connection *connection);

/* Its request goes on, but will not use the job's chunk or memory again. With `fences`, no other
 * request for that object is sent until this one has ended. */
void far_s3_scheduler_detach(far_s3_connection *connection, bool fences);

bool far_s3_scheduler_is_fenced(const far_s3_connection *connection);

#endif
