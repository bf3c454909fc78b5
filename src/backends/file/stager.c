#include "backends/file/stager.h"

#include "base/clock.h"
#include "base/options.h"
#include "base/thread.h"
#include "core/agent.h"
#include "storage/backlog.h"

#include <stdlib.h>

/* A copy that has run for this long is queued behind other work on the GPU: nap between looks. */
#define SLOW_COPY FAR_MILLISECOND
#define NAP (100 * FAR_MICROSECOND)

struct far_stager {
    far_staging *pool;
    far_feed *feed;
    uint64_t spin;
    pthread_t thread;

    far_mutex lock;
    far_backlog backlog; /* chunks that wait for a buffer */
    far_job *returned;   /* by the feed */

    /* As in the feed, the thread sets `sleeping` before it looks at `events` for the last time. */
    _Atomic uint32_t events;
    _Atomic bool sleeping;
    _Atomic bool stopping;

    far_stage *copying; /* the thread's alone; each has its job as its context */
};

uint64_t far_stager_chunk_bytes(const far_staging *pool)
{
    uint64_t bytes = FAR_MIB;
    while (bytes >= far_staging_stage_bytes(pool))
        bytes /= 2;
    return bytes;
}

static void signal_event(far_stager *stager)
{
    atomic_fetch_add(&stager->events, 1);
    if (atomic_load(&stager->sleeping) && atomic_exchange(&stager->sleeping, false))
        far_futex_wake(&stager->events, 1);
}

static far_stage *stage_of(const far_job *job)
{
    return job->chunk->scratch[1].pointer;
}

static void take_back(far_job *job)
{
    far_stager *stager = job->owner;
    far_lock(&stager->lock);
    job->next = stager->returned;
    stager->returned = job;
    far_unlock(&stager->lock);
    signal_event(stager);
}

static void finish(far_job *job, far_status status)
{
    far_stage_release(stage_of(job));
    far_job_close(job, status);
}

/* Places each segment so that O_DIRECT needs no bounce for it, as far as there is room. */
static void lay_out(far_job *job, const far_stage *stage)
{
    uint64_t spare = stage->capacity - job->batch.bytes;
    uint64_t position = 0;
    for (uint32_t i = 0; i < job->batch.count; i++) {
        const far_segment *segment = &job->batch.segments[i];
        const far_file *file = far_file_of(far_job_file_region(job, segment));
        uint64_t gap =
            (far_job_file_offset(job, segment) - position) & (file->memory_alignment - 1);
        if (file->direct && gap <= spare) {
            spare -= gap;
            position += gap;
        }
        job->pieces[i].memory = stage->bytes + position;
        position += segment->length;
    }
}

static far_status start_copy(far_stager *stager, far_job *job)
{
    far_stage *stage = stage_of(job);
    for (uint32_t i = 0; i < job->batch.count; i++) {
        const far_segment *segment = &job->batch.segments[i];
        const struct far_job_piece *piece = &job->pieces[i];
        if (piece->good)
            FAR_TRY(far_stage_add(stage, far_region_view_of(far_job_memory_region(job, segment)),
                                  segment->local, (size_t)(piece->memory - stage->bytes),
                                  piece->good));
    }
    FAR_TRY(job->chunk->kind == FAR_CHUNK_READ ? far_stage_scatter(stage)
                                               : far_stage_gather(stage));
    stage->context = job;
    stage->next = stager->copying;
    stager->copying = stage;
    return FAR_OK;
}

static void begin(far_stager *stager, far_chunk *chunk, far_stage *stage)
{
    far_job *job;
    far_status status = far_job_open(chunk, &job);
    if (status != FAR_OK) {
        far_stage_release(stage);
        far_chunk_done(chunk, status);
        return;
    }
    chunk->scratch[1].pointer = stage;
    job->detour = take_back;
    job->owner = stager;
    lay_out(job, stage);
    if (chunk->kind == FAR_CHUNK_READ) {
        far_feed_submit(stager->feed, chunk, job);
        return;
    }
    status = start_copy(stager, job);
    if (status != FAR_OK)
        finish(job, status);
}

static bool begin_waiting(far_stager *stager)
{
    far_lock(&stager->lock);
    bool empty = far_backlog_empty(&stager->backlog);
    far_unlock(&stager->lock);
    far_stage *stage = NULL;
    far_status status = empty ? FAR_PENDING : far_stage_acquire(stager->pool, &stage);
    if (status == FAR_PENDING)
        return false;

    far_lock(&stager->lock);
    far_chunk *chunk = far_backlog_pop(&stager->backlog); /* a sweep may have come between */
    far_unlock(&stager->lock);
    if (chunk && status == FAR_OK)
        begin(stager, chunk, stage);
    else if (chunk)
        far_chunk_done(chunk, status);
    else if (status == FAR_OK)
        far_stage_release(stage);
    return true;
}

static bool continue_returned(far_stager *stager)
{
    far_lock(&stager->lock);
    far_job *job = stager->returned;
    stager->returned = NULL;
    far_unlock(&stager->lock);

    bool worked = job != NULL;
    for (far_job *next; job; job = next) {
        next = job->next;
        bool scatter = job->chunk->kind == FAR_CHUNK_READ && job->status == FAR_OK;
        far_status status = scatter ? start_copy(stager, job) : job->status;
        if (!scatter || status != FAR_OK)
            finish(job, status);
    }
    return worked;
}

static bool continue_copied(far_stager *stager)
{
    bool worked = false;
    for (far_stage **at = &stager->copying; *at;) {
        far_stage *stage = *at;
        far_status status = far_stage_test(stage);
        if (status == FAR_PENDING) {
            at = &stage->next;
            continue;
        }
        *at = stage->next;
        worked = true;
        far_job *job = stage->context;
        if (status == FAR_OK && job->chunk->kind == FAR_CHUNK_WRITE)
            far_feed_submit(stager->feed, job->chunk, job);
        else
            finish(job, status);
    }
    return worked;
}

static void *serve(void *argument)
{
    far_stager *stager = argument;
    uint64_t worked_at = 0;
    for (;;) {
        uint32_t events = atomic_load(&stager->events);
        if (atomic_load(&stager->stopping))
            return NULL;
        bool worked = continue_returned(stager);
        worked |= continue_copied(stager);
        while (begin_waiting(stager))
            worked = true;

        uint64_t now = far_now();
        if (worked) {
            worked_at = now;
        } else if (now - worked_at < (stager->copying ? SLOW_COPY : stager->spin)) {
            (void)sched_yield();
        } else {
            atomic_store(&stager->sleeping, true);
            far_futex_wait(&stager->events, events, stager->copying ? now + NAP : FAR_FOREVER);
            atomic_store(&stager->sleeping, false);
        }
    }
}

far_status far_stager_start(far_agent *agent, far_staging *pool, far_feed *feed,
                            far_stager **stager)
{
    far_stager *made = calloc(1, sizeof *made);
    if (!made)
        return FAR_FAIL_MEMORY("staging");
    made->pool = pool;
    made->feed = feed;
    made->spin = far_or_zero(far_agent_settings(agent)->spin);
    far_mutex_init(&made->lock);
    far_status status =
        far_thread_start(&made->thread, "far-file-gpu", far_agent_cpus(agent), serve, made);
    if (status != FAR_OK) {
        free(made);
        return status;
    }
    *stager = made;
    return FAR_OK;
}

void far_stager_stop(far_stager *stager)
{
    if (!stager)
        return;
    atomic_store(&stager->stopping, true);
    signal_event(stager);
    (void)pthread_join(stager->thread, NULL);
}

void far_stager_free(far_stager *stager)
{
    free(stager);
}

void far_stager_submit(far_stager *stager, far_chunk *chunk)
{
    far_lock(&stager->lock);
    far_backlog_push(&stager->backlog, chunk);
    far_unlock(&stager->lock);
    signal_event(stager);
}

void far_stager_sweep(far_stager *stager)
{
    far_lock(&stager->lock);
    far_chunk *stopped = far_backlog_sweep(&stager->backlog);
    far_unlock(&stager->lock);
    for (far_chunk *next; stopped; stopped = next) {
        next = stopped->next;
        far_chunk_done(stopped, FAR_ERR_CANCELLED);
    }
}
