#include "backends/storage/s3/job.h"

#include <farcopy/backend/sync.h>
#include <farcopy/backend/whole_chunk.h>

#include <stdlib.h>
#include <string.h>

/* Stands for the failure of a request that was stopped before it began. */
static const far_s3_failure never_sent = {FAR_ERR_CANCELLED, NULL};

void far_s3_job_drop(far_s3_job *job)
{
    if (!job || !far_refs_drop(&job->refs))
        return;
    for (size_t i = 0; i < job->range_count; i++) {
        free(job->ranges[i].etag);
        free(job->ranges[i].failure.message);
    }
    for (far_s3_object *object = job->objects; object < job->objects + job->object_count;
         object++) {
        far_s3_name_drop(object->name);
        free(object->control.failure.message);
        free(object->upload);
        free(atomic_load(&object->version));
    }
    free(job->ranges);
    free(job->objects);
    free(job->pieces);
    free(job);
}

/* ---- Steps ---- */

void far_s3_job_enqueue(far_s3_job *job, far_s3_request *request)
{
    far_dlist_append(&job->queue, &request->node);
    job->unfinished++;
}

/* An upload that has begun goes ahead of other objects, so that few are open at a time. */
static void enqueue_first(far_s3_job *job, far_s3_request *request)
{
    far_dlist_append(job->queue.next, &request->node);
    job->unfinished++;
}

void far_s3_request_fail(far_s3_request *request, far_status status)
{
    if (request->failure.status != FAR_OK)
        return;
    request->failure.status = far_s3_name_blame(request->object->name, status);
    request->failure.message = strdup(far_last_error());
}

void far_s3_request_fail_object(far_s3_request *request)
{
    far_s3_object *object = request->object;
    object->in_doubt |= request->in_doubt;
    if (request->spares_others || request->failure.status == FAR_OK || object->failure)
        return;
    object->failure = &request->failure;
    atomic_store(&object->failed, true);
}

static void take_step(far_s3_job *job, far_s3_object *object, far_s3_step step)
{
    object->control.step = step;
    object->control.succeeded = false;
    enqueue_first(job, &object->control);
}

static void advance_upload(far_s3_job *job, far_s3_request *request)
{
    far_s3_object *object = request->object;
    bool goes_on = request->succeeded && far_s3_request_is_wanted(job, request);
    if (request->step == FAR_S3_CREATE && goes_on) {
        object->parts_left = object->range_count;
        for (size_t i = object->range_count; i-- > 0;)
            enqueue_first(job, &object->ranges[i]);
        return;
    }
    /* A part that is on its way could outlive an abort, so that waits for all of them. */
    if (request->step == FAR_S3_PART && --object->parts_left)
        return;
    if (object->upload)
        take_step(job, object, goes_on ? FAR_S3_COMPLETE : FAR_S3_ABORT);
}

void far_s3_job_advance(far_s3_job *job, far_s3_request *request)
{
    far_s3_step step = request->step;
    job->unfinished--;
    if (step == FAR_S3_ABORT)
        return;
    if (!request->succeeded)
        far_s3_request_fail_object(request);
    if (request->succeeded && (far_s3_step_commits(step) || step == FAR_S3_VERIFY))
        request->object->stored = true;
    else if (job->writes)
        advance_upload(job, request);
}

void far_s3_job_note_progress(far_s3_job *job)
{
    if (job->chunk)
        far_chunk_note_progress(job->chunk);
    else
        atomic_fetch_add_explicit(&job->progress, 1, memory_order_relaxed);
}

/* ---- The outcome ---- */

static void judge_range(const far_s3_request *range)
{
    const far_s3_failure *failure = range->failure.status ? &range->failure : &never_sent;
    for (far_s3_piece *piece = range->pieces; piece < range->pieces + range->piece_count; piece++)
        if (piece->offset + piece->length > range->landed &&
            (!piece->failure || piece->failure == &never_sent))
            piece->failure = failure;
}

void far_s3_job_judge(far_s3_job *job)
{
    for (size_t i = 0; job->chunk && i < job->object_count; i++) {
        far_s3_object *object = &job->objects[i];
        bool whole = job->writes ? !object->stored : object->failure != NULL;
        job->has_failures |= whole;
        for (size_t k = 0; whole && k < object->piece_count; k++) {
            object->pieces[k].failure = object->failure ? object->failure : &never_sent;
            object->pieces[k].in_doubt = object->in_doubt;
        }
        for (size_t k = 0; !job->writes && !whole && k < object->range_count; k++)
            if (!object->ranges[k].succeeded) {
                job->has_failures = true;
                judge_range(&object->ranges[k]);
            }
    }
}

far_status far_s3_failure_raise(const far_s3_failure *failure, const far_s3_name *name)
{
    failure = failure ? failure : &never_sent;
    if (failure->message)
        return far_fail(failure->status, "%s", failure->message);
    far_fail(failure->status, "%s",
             failure == &never_sent ? "the request waits for its turn"
                                    : far_status_name(failure->status));
    return far_s3_name_blame(name, failure->status);
}

static int by_block(const void *one, const void *other)
{
    uint32_t first = ((const far_s3_piece *)one)->block;
    uint32_t second = ((const far_s3_piece *)other)->block;
    return (first > second) - (first < second);
}

static void report_failures(far_s3_job *job)
{
    const far_s3_piece *stopped = NULL; /* the one that best explains a timeout */
    const far_s3_failure *raised = NULL;
    qsort(job->pieces, job->piece_count, sizeof *job->pieces, by_block);
    for (const far_s3_piece *piece = job->pieces; piece < job->pieces + job->piece_count; piece++) {
        if (!piece->failure)
            continue;
        if (piece->failure->status == FAR_ERR_CANCELLED &&
            (!stopped || (stopped->failure == &never_sent && piece->failure != &never_sent)))
            stopped = piece;
        /* Only the first block's message is kept. */
        if (!raised)
            far_s3_failure_raise(raised = piece->failure, job->objects[piece->object].name);
        far_chunk_fail_block(job->chunk, piece->block, piece->failure->status, piece->in_doubt);
    }
    if (stopped) {
        far_s3_failure_raise(stopped->failure, job->objects[stopped->object].name);
        far_chunk_explain_timeout(job->chunk);
    }
}

void far_s3_job_report(far_s3_job *job)
{
    if (!job->chunk) {
        atomic_store(&job->answered, 1);
        far_futex_wake(&job->answered, 1);
        return;
    }
    if (job->has_failures)
        report_failures(job);
    far_chunk_done(job->chunk, FAR_OK);
}
