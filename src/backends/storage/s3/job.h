/* A job is one transfer or one query, cut into requests (plan.c). job.c follows each object through
 * its requests, and reports the outcome.
 *
 *     read     GET...                            ranges, in parallel
 *     write    PUT                               a small object
 *              CREATE, PART..., COMPLETE         a large one; ABORT in place of COMPLETE on failure
 *     query    HEAD
 */
#ifndef FAR_STORAGE_S3_JOB_H
#define FAR_STORAGE_S3_JOB_H

#include "backends/storage/s3/answer.h"
#include "backends/storage/s3/bucket.h"

#include <farcopy/backend/chunk.h>
#include <farcopy/backend/dlist.h>

typedef enum far_s3_step {
    FAR_S3_GET,
    FAR_S3_HEAD,
    FAR_S3_PUT,
    FAR_S3_CREATE,
    FAR_S3_PART,
    FAR_S3_COMPLETE,
    FAR_S3_VERIFY, /* a HEAD that tells whether a COMPLETE whose answer was lost took effect */
    FAR_S3_ABORT,
} far_s3_step;

/* Whether the step replaces the object, once the store has the last byte of its request. */
static inline bool far_s3_step_commits(far_s3_step step)
{
    return step == FAR_S3_PUT || step == FAR_S3_COMPLETE;
}

typedef struct far_s3_failure {
    far_status status;
    char *message; /* null if there was no memory for it */
} far_s3_failure;

/* A block that is not empty. A job's pieces are sorted by object, and then by offset. */
typedef struct far_s3_piece {
    far_region *local;
    far_region *remote;
    uint64_t local_offset; /* in its region */
    uint64_t offset;       /* in the object */
    uint64_t length;
    uint32_t block;
    uint32_t object;
    const far_s3_failure *failure;
    bool in_doubt;
} far_s3_piece;

/* While it runs, a request belongs to its connection. */
typedef struct far_s3_request {
    far_dlist node; /* in its job's queue */
    struct far_s3_object *object;
    far_s3_step step;

    /* The bytes of the object that it moves, and the pieces that they touch. From one piece to the
     * next, neither the start nor the end goes back. */
    uint64_t begin;
    uint64_t end;
    far_s3_piece *pieces;
    size_t piece_count;

    uint64_t landed; /* of a GET: the bytes before this offset are in their blocks */
    char *etag;      /* of a PART */
    bool succeeded;
    bool in_doubt;      /* an attempt whose answer was lost may have replaced the object */
    bool spares_others; /* its failure is no reason to give up the object's other ranges */
    far_s3_failure failure;
} far_s3_request;

typedef struct far_s3_object {
    far_s3_name *name;
    far_s3_piece *pieces;
    size_t piece_count;
    far_s3_request *ranges; /* its GETs, its PUT or its PARTs */
    size_t range_count;

    /* Each step but those takes its turn in this request, and sets the fields below it. */
    far_s3_request control;
    char *upload; /* the id of the multipart upload, escaped */
    char mark[FAR_S3_MARK_BYTES];
    far_object_info info;

    _Atomic(char *) version; /* the ETag of the first range that was read */

    /* These change under the scheduler's lock. */
    atomic_bool failed;
    const far_s3_failure *failure;
    size_t parts_left;
    bool stored;
    bool in_doubt;
} far_s3_object;

typedef struct far_s3_job {
    far_refs refs;    /* its planner's; one until it is reported; one until its last request ends */
    far_chunk *chunk; /* null in a query; invalid once the job is reported */
    bool writes;
    bool gpu;
    bool large; /* too large for the caches */
    far_s3_piece *pieces;
    size_t piece_count;
    far_s3_object *objects;
    size_t object_count;
    far_s3_request *ranges;
    size_t range_count;

    /* The caller of a query watches these two, and sleeps on the second. */
    _Atomic uint64_t progress;
    _Atomic uint32_t answered;

    /* The rest changes under the scheduler's lock. */
    _Atomic far_order order;
    far_dlist queue;   /* the requests that wait for a connection */
    size_t unfinished; /* requests that are queued or running */
    unsigned attached; /* connections that may use the chunk and its memory */
    bool reported;
    bool has_failures; /* among its blocks, once it is judged */
    struct far_s3_store *store;
    far_dlist node;       /* among the scheduler's jobs */
    far_dlist ready_node; /* among its store's jobs that have queued requests */
    struct far_s3_job *next;
} far_s3_job;

/* plan.c. A job's first requests are queued, unless all of its objects have failed already. The
 * caller sets `*job` to null, and drops it even after a failure. */
far_status far_s3_plan_transfer(far_chunk *chunk, uint64_t part_bytes, far_s3_job **job);
far_status far_s3_plan_query(far_bucket *bucket, const char *const *keys, size_t count,
                             far_s3_job **job);

/* job.c */
void far_s3_job_drop(far_s3_job *job); /* ignores null */
void far_s3_job_enqueue(far_s3_job *job, far_s3_request *request);

/* Keeps this thread's message behind the object's name, unless the request has failed before. */
void far_s3_request_fail(far_s3_request *request, far_status status);

/* Has the request's failure and doubt count for its object. */
void far_s3_request_fail_object(far_s3_request *request);

/* Takes in a request that has ended, or that will never run, and queues what follows from it. */
void far_s3_job_advance(far_s3_job *job, far_s3_request *request);

/* Fixes the result of each block, with no connection attached. Needs the scheduler's lock. */
void far_s3_job_judge(far_s3_job *job);

/* Hands the chunk back, or wakes the caller of a query. No lock may be held. */
void far_s3_job_report(far_s3_job *job);

/* Makes the failure's message this thread's. Null stands for a request that was never sent. */
far_status far_s3_failure_raise(const far_s3_failure *failure, const far_s3_name *name);

/* The caller is attached to the job, or holds the scheduler's lock before it is reported. */
void far_s3_job_note_progress(far_s3_job *job);

/* Whether the request is still wanted. An upload is aborted whatever has become of its job. */
static inline bool far_s3_request_is_wanted(const far_s3_job *job, const far_s3_request *request)
{
    return request->step == FAR_S3_ABORT ||
           (atomic_load(&job->order) == FAR_ORDER_GO && !atomic_load(&request->object->failed));
}

#endif
