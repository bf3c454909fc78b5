/* Object regions, and looking up keys. */
#include "backends/storage/s3/scheduler.h"

#include <farcopy/backend/clock.h>
#include <farcopy/backend/options.h>
#include <farcopy/backend/parse.h>
#include <farcopy/backend/sized.h>
#include <farcopy/backend/storage.h>
#include <farcopy/backend/sync.h>

static void release_name(void *name)
{
    far_s3_name_drop(name);
}

far_status far_object_register(far_agent *agent, far_bucket *bucket, const char *key,
                               const far_object_options *options, far_region **region)
{
    FAR_REQUIRE(agent);
    FAR_REQUIRE(key);
    FAR_REQUIRE(region);
    FAR_TRY(far_s3_bucket_check(bucket));
    far_object_options given;
    FAR_TRY(far_sized_read(&given, sizeof given, options, "far_object_options"));
    uint32_t unknown = given.flags & ~(uint32_t)(FAR_OBJECT_READ_ONLY | FAR_OBJECT_USE_ID);
    if (unknown)
        return FAR_FAIL(FAR_ERR_INVALID, "far_object_options.flags has the unknown flag %#x",
                        unknown);
    if (given.offset >= INT64_MAX || !far_within(given.offset, given.length, INT64_MAX))
        return FAR_FAIL(FAR_ERR_RANGE,
                        "%" PRIu64 " bytes at offset %" PRIu64 " overflow an object's offsets",
                        given.length, given.offset);

    far_s3_scheduler *scheduler;
    far_s3_name *name;
    FAR_TRY(far_s3_scheduler_of(agent, &scheduler));
    FAR_TRY(far_s3_name_create(bucket, key, &name));
    far_storage_range range = {
        .size = sizeof range,
        .kind = FAR_KIND_OBJECT,
        .flags = given.flags & FAR_OBJECT_READ_ONLY ? FAR_REGION_READ_ONLY : 0,
        .offset = given.offset,
        .length = given.length ? given.length : INT64_MAX - given.offset,
        .id = given.id || given.flags & FAR_OBJECT_USE_ID ? &given.id : NULL,
        .descriptor = -1,
        .inode = name->hash,
        .record = name,
        .release = release_name,
    };
    return far_storage_register(agent, &range, region);
}

/* ---- Queries ---- */

#define INTERRUPT_INTERVAL (100 * FAR_MILLISECOND)

/* Progress is dated by the look that finds it, so the timeout may be late by a sixteenth. */
static far_status await_answers(far_s3_scheduler *scheduler, far_s3_job *job,
                                const far_object_query_options *options)
{
    uint64_t interval = far_min(options->timeout / 16, INTERRUPT_INTERVAL);
    uint64_t seen = 0;
    uint64_t seen_at = far_now();
    bool interrupted = false;
    for (bool late = false; !late && !interrupted;) {
        far_futex_wait(&job->answered, 0, far_now() + interval);
        if (atomic_load(&job->answered))
            return FAR_OK;
        uint64_t now = far_now();
        uint64_t progress = atomic_load(&job->progress);
        if (progress != seen) {
            seen = progress;
            seen_at = now;
        }
        late = now - seen_at >= options->timeout;
        interrupted = options->interrupted && options->interrupted(options->context);
    }
    far_s3_scheduler_abandon(scheduler, job);
    while (!atomic_load(&job->answered))
        far_futex_wait(&job->answered, 0, FAR_FOREVER);
    return interrupted ? FAR_FAIL(FAR_ERR_CANCELLED, "the query was interrupted") : FAR_OK;
}

/* Gives the first key's error, of those that are more than the consequence of a timeout. */
static far_status check_answers(const far_s3_job *job, uint64_t timeout)
{
    const far_s3_object *stopped = NULL;
    for (const far_s3_object *object = job->objects; object < job->objects + job->object_count;
         object++) {
        if (object->failure && object->failure->status != FAR_ERR_CANCELLED)
            return far_s3_failure_raise(object->failure, object->name);
        if (!object->control.succeeded && !stopped)
            stopped = object;
    }
    if (!stopped)
        return FAR_OK;
    char limit[32];
    far_format_duration(timeout, limit, sizeof limit);
    far_s3_failure_raise(stopped->failure, stopped->name);
    return FAR_FAIL(FAR_ERR_TIMEOUT, "the query made no progress for %s; %s", limit,
                    far_last_error());
}

static far_status write_answers(const far_s3_job *job, far_object_info *infos)
{
    size_t stride = infos->size;
    for (size_t i = 0; i < job->object_count; i++) {
        far_object_info *theirs = (void *)((char *)infos + i * stride);
        theirs->size = stride;
        FAR_TRY(far_sized_write(theirs, &job->objects[i].info, sizeof *infos, "far_object_info"));
    }
    return FAR_OK;
}

far_status far_object_query(far_agent *agent, far_bucket *bucket, const char *const *keys,
                            size_t count, const far_object_query_options *options,
                            far_object_info *infos)
{
    FAR_REQUIRE(agent);
    FAR_TRY(far_s3_bucket_check(bucket));
    far_object_query_options given;
    FAR_TRY(far_sized_read(&given, sizeof given, options, "far_object_query_options"));
    far_s3_scheduler *scheduler;
    FAR_TRY(far_s3_scheduler_of(agent, &scheduler));
    if (count == 0)
        return FAR_OK;
    FAR_REQUIRE(keys);
    FAR_REQUIRE(infos);
    given.timeout = given.timeout ? given.timeout : far_agent_settings(agent)->timeout;

    far_s3_job *job = NULL;
    far_status status = far_s3_plan_query(bucket, keys, count, &job);
    if (status == FAR_OK)
        status = far_s3_scheduler_add(scheduler, job);
    if (status == FAR_OK)
        status = await_answers(scheduler, job, &given);
    if (status == FAR_OK)
        status = check_answers(job, given.timeout);
    if (status == FAR_OK)
        status = write_answers(job, infos);
    far_s3_job_drop(job);
    return status;
}
