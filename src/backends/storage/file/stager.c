#include "backends/storage/file/stager.h"

#include "backends/storage/backlog.h"

#include <farcopy/backend/backoff.h>
#include <farcopy/backend/clock.h>
#include <farcopy/backend/options.h>
#include <farcopy/backend/staging.h>
#include <farcopy/backend/thread.h>
#include <farcopy/backend/work_queue.h>

#include <stdlib.h>

/* A copy that has run for this long is queued behind other work on the GPU, so the thread sleeps
 * between polls. */
#define SLOW_COPY FAR_MILLISECOND
#define POLL_INTERVAL (50 * FAR_MICROSECOND)

#define PAGE (4 * FAR_KIB)
#define ALIGNING_ROOM (32 * FAR_KIB)

/* A staging buffer in use. Small chunks of one direction share a buffer, and all of its chunks that
 * are ready go in one GPU copy, because a copy for each chunk would cost more than the disk I/O.
 * The buffer is released when its last job has ended. */
typedef struct staging_buffer {
    struct staging_buffer *next;
    far_stage *stage;
    bool write;
    uint64_t used;
    unsigned jobs;
    far_storage_job *ready; /* jobs that wait for the next copy */
    far_storage_job *copying;
} staging_buffer;

struct far_stager {
    far_staging *pool;
    far_io_queue *queue;
    uint64_t spin;
    far_work_queue work;
    far_task task;

    /* A thread that adds to these lists queues `task` before it unlocks, since the stager may be
     * destroyed as soon as its last chunk has ended. */
    far_mutex lock;
    far_backlog backlog;       /* chunks that wait for a buffer */
    far_storage_job *returned; /* jobs whose file I/O has ended */

    /* Only `task` uses these fields. */
    far_backoff backoff;
    staging_buffer *buffers; /* newest first */
    far_chunk *next_chunk;   /* a chunk that has left the backlog and has no buffer yet */
};

uint64_t far_stager_chunk_bytes(const far_agent *agent)
{
    return far_min(FAR_MIB, far_staging_largest(far_agent_staging(agent)) / 2);
}

static void wake_and_unlock(far_stager *stager)
{
    far_work_queue_add(&stager->work, &stager->task);
    far_unlock(&stager->lock);
}

static staging_buffer *buffer_of(const far_storage_job *job)
{
    return job->chunk->scratch[1].pointer;
}

static void push(far_storage_job **list, far_storage_job *job)
{
    job->next = *list;
    *list = job;
}

static void queue_returned_job(far_storage_job *job)
{
    far_stager *stager = job->owner;
    far_lock(&stager->lock);
    push(&stager->returned, job);
    wake_and_unlock(stager);
}

static void finish(far_storage_job *job, far_status status)
{
    buffer_of(job)->jobs--;
    far_storage_job_close(job, status);
}

/* ---- Placing chunks in staging buffers ---- */

/* Places the job's segments in the buffer. As far as there is room, aligns each segment so that
 * O_DIRECT needs no bounce buffer for it. */
static void lay_out(far_storage_job *job, staging_buffer *buffer)
{
    uint64_t position = buffer->used;
    uint64_t spare = buffer->stage->capacity - position - job->chunk->bytes;
    for (uint32_t i = 0; i < job->count; i++) {
        const far_segment *segment = &job->segments[i];
        const far_file *file = far_file_of(far_storage_job_file_region(job, segment));
        uint64_t gap =
            (far_storage_job_file_offset(job, segment) - position) & (file->memory_alignment - 1);
        if (file->direct && gap <= spare) {
            spare -= gap;
            position += gap;
        }
        job->pieces[i].memory = buffer->stage->bytes + position;
        position += segment->length;
    }
    buffer->used = far_round_up(position, PAGE);
    buffer->jobs++;
}

/* Returns FAR_PENDING while all staging memory is in use. */
static far_status find_buffer(far_stager *stager, const far_chunk *chunk, staging_buffer **found)
{
    bool write = chunk->kind == FAR_CHUNK_WRITE;
    staging_buffer *newest = stager->buffers;
    while (newest && newest->write != write)
        newest = newest->next;
    if (newest && newest->used + chunk->bytes + PAGE <= newest->stage->capacity) {
        *found = newest;
        return FAR_OK;
    }
    far_stage *stage;
    FAR_TRY(far_stage_acquire(stager->pool, chunk->bytes + ALIGNING_ROOM, FAR_MIB, &stage));
    stage->self_driven = true;
    *found = malloc(sizeof **found);
    if (!*found) {
        far_stage_release(stage);
        return FAR_FAIL_MEMORY("staging");
    }
    **found = (staging_buffer){.next = stager->buffers, .stage = stage, .write = write};
    stager->buffers = *found;
    return FAR_OK;
}

/* Starts a chunk. Returns false, and leaves the chunk untouched, if it must wait for a buffer. */
static bool begin(far_stager *stager, far_chunk *chunk)
{
    staging_buffer *buffer = NULL;
    far_storage_job *job = NULL;
    far_status status = far_chunk_order(chunk) == FAR_ORDER_GO ? find_buffer(stager, chunk, &buffer)
                                                               : FAR_ERR_CANCELLED;
    if (status == FAR_OK)
        status = far_storage_job_open(chunk, &job);
    if (status == FAR_PENDING)
        return false;
    if (status != FAR_OK) {
        far_chunk_done(chunk, status);
        return true;
    }
    chunk->scratch[1].pointer = buffer;
    job->on_io_done = queue_returned_job;
    job->owner = stager;
    lay_out(job, buffer);
    if (buffer->write)
        push(&buffer->ready, job);
    else
        far_io_queue_submit(stager->queue, chunk, job);
    return true;
}

static bool begin_waiting(far_stager *stager)
{
    if (!stager->next_chunk) {
        far_lock(&stager->lock);
        stager->next_chunk = far_backlog_pop(&stager->backlog);
        far_unlock(&stager->lock);
    }
    if (!stager->next_chunk || !begin(stager, stager->next_chunk))
        return false;
    stager->next_chunk = NULL;
    return true;
}

static bool continue_returned(far_stager *stager)
{
    far_lock(&stager->lock);
    far_storage_job *job = stager->returned;
    stager->returned = NULL;
    far_unlock(&stager->lock);

    bool worked = job != NULL;
    for (far_storage_job *next; job; job = next) {
        next = job->next;
        if (job->chunk->kind == FAR_CHUNK_READ && job->status == FAR_OK)
            push(&buffer_of(job)->ready, job);
        else
            finish(job, job->status);
    }
    return worked;
}

/* ---- Copies ---- */

static far_status add_pieces(far_stage *stage, const far_storage_job *job)
{
    for (uint32_t i = 0; i < job->count; i++) {
        const far_segment *segment = &job->segments[i];
        const struct far_storage_job_piece *piece = &job->pieces[i];
        FAR_TRY(far_stage_add(
            stage, far_region_view_of(far_storage_job_memory_region(job, segment)), segment->local,
            (size_t)(piece->memory - stage->bytes), piece->valid_bytes));
    }
    return FAR_OK;
}

static void end_copy(far_stager *stager, staging_buffer *self, far_status status)
{
    far_error cause; /* Ending one job may overwrite this thread's error message. */
    far_error_keep(&cause, status);
    for (far_storage_job *job; (job = self->copying);) {
        self->copying = job->next;
        if (status != FAR_OK)
            finish(job, far_error_raise(&cause));
        else if (self->write)
            far_io_queue_submit(stager->queue, job->chunk, job);
        else
            finish(job, FAR_OK);
    }
}

static void start_copy(far_stager *stager, staging_buffer *self)
{
    far_status added = FAR_OK;
    self->copying = self->ready;
    self->ready = NULL;
    for (const far_storage_job *job = self->copying; job && added == FAR_OK; job = job->next)
        added = add_pieces(self->stage, job);
    if (added != FAR_OK) {
        far_stage_forget(self->stage);
        end_copy(stager, self, added);
    } else if (self->write) {
        far_stage_gather(self->stage);
    } else {
        far_stage_scatter(self->stage);
    }
}

/* Returns whether a copy began or ended, or a buffer came free. */
static bool progress_buffers(far_stager *stager, bool *copying)
{
    bool worked = false;
    for (staging_buffer **at = &stager->buffers; *at;) {
        staging_buffer *self = *at;
        far_status status = self->copying ? far_stage_test(self->stage) : FAR_PENDING;
        if (status != FAR_PENDING)
            end_copy(stager, self, status);
        bool starts = self->ready && !self->copying;
        if (starts)
            start_copy(stager, self);
        worked |= status != FAR_PENDING || starts || !self->jobs;
        *copying |= self->copying != NULL;
        if (self->jobs) {
            at = &self->next;
            continue;
        }
        *at = self->next;
        far_stage_release(self->stage);
        free(self);
    }
    return worked;
}

/* Returns once there is nothing to poll for. */
static void serve(far_task *task)
{
    far_stager *stager = FAR_CONTAINER(task, far_stager, task);
    for (;;) {
        bool worked = continue_returned(stager);
        bool copying = false;
        while (begin_waiting(stager))
            worked = true;
        worked |= progress_buffers(stager, &copying);
        copying |= stager->next_chunk != NULL; /* Another path frees stages without an event. */

        stager->backoff.spin = copying ? SLOW_COPY : stager->spin;
        if (worked)
            far_backoff_reset(&stager->backoff);
        else if (copying)
            far_backoff_pause(&stager->backoff, far_now());
        else if (!far_backoff_spin(&stager->backoff, far_now()))
            return;
    }
}

far_status far_stager_create(far_agent *agent, far_io_queue *queue, far_stager **stager)
{
    if (!(*stager = malloc(sizeof **stager)))
        return FAR_FAIL_MEMORY("staging");
    **stager = (far_stager){.pool = far_agent_staging(agent),
                            .queue = queue,
                            .spin = far_or_zero(far_agent_settings(agent)->spin),
                            .work = {.agent = agent, .width = 1},
                            .task.run = serve,
                            .backoff = {.longest_nap = POLL_INTERVAL, .yields = true}};
    return FAR_OK;
}

void far_stager_destroy(far_stager *stager)
{
    if (stager)
        far_work_queue_finish(&stager->work);
    free(stager);
}

void far_stager_submit(far_stager *stager, far_chunk *chunk)
{
    far_lock(&stager->lock);
    far_backlog_push(&stager->backlog, chunk);
    wake_and_unlock(stager);
}

void far_stager_cancel_pending(far_stager *stager)
{
    far_lock(&stager->lock);
    far_chunk_queue stopped = far_backlog_take_stopped(&stager->backlog);
    wake_and_unlock(stager); /* The task checks `next_chunk` itself. */
    for (far_chunk *chunk; (chunk = far_chunk_pop(&stopped));)
        far_chunk_done(chunk, FAR_ERR_CANCELLED);
}
