#include "backends/storage/io_queue.h"

#include "backends/storage/backlog.h"
#include "backends/storage/table.h"

#include <farcopy/backend/backoff.h>
#include <farcopy/backend/clock.h>
#include <farcopy/backend/fork.h>
#include <farcopy/backend/inbox.h>
#include <farcopy/backend/options.h>
#include <farcopy/backend/thread.h>

#include <errno.h>
#include <stdlib.h>
#include <sys/eventfd.h>

enum { FLUSHES_AT_ONCE = 8 };

struct far_io_queue {
    far_agent *agent;
    far_storage_request_rules rules;
    far_work_queue flushes;
    uint64_t spin;
    far_storage_request *requests;
    size_t request_count;
    struct iovec *parts;

    pthread_t *threads;
    unsigned thread_count;
    far_io_queue_handler *handler;

    far_mutex lock;
    far_inbox inbox; /* submitted chunks, which the lock's holder moves to the backlog */
    far_backlog backlog;
    far_storage_job *current; /* the one job that is partly split into requests */
    far_storage_request *free;
    size_t fetching; /* requests in flight that may each need a descriptor for a parked file */

    /* A thread marks itself as idle and then reads `ready`. A thread that sets `ready` then reads
     * the idle marks. All of these accesses are sequentially consistent, so at least one of the two
     * threads sees the other's write. */
    _Atomic bool ready;
    _Atomic bool stopping;
    _Atomic bool spinning;
    _Atomic uint32_t sleeping;
    _Atomic uint32_t wakes;
    _Atomic int doorbell;
};

far_status far_storage_route(far_link *link, const char *name, uint64_t chunk_bytes,
                             unsigned queue_depth, void *context, far_route **route)
{
    far_route_shape shape = {
        .flags = FAR_ROUTE_FLUSHES | FAR_ROUTE_DIRECT, /* The I/O queue does the queueing. */
        .chunk_bytes = chunk_bytes,
        .chunk_blocks = FAR_STORAGE_JOB_BLOCKS,
        .small_bytes = far_min(chunk_bytes, FAR_MIB),
        .small_blocks = FAR_STORAGE_JOB_BLOCKS,
        .queue_depth = queue_depth,
        .max_pollers = 1,
    };
    far_rail *rail;
    FAR_TRY(far_route_create(link, &shape, route));
    return far_rail_add(*route, name, context, &rail);
}

far_status far_io_queue_create(far_agent *agent, const far_storage_request_rules *rules,
                               size_t requests, far_io_queue **queue)
{
    far_io_queue *made = calloc(1, sizeof *made);
    if (!made)
        return FAR_FAIL_MEMORY("a file engine");
    made->agent = agent;
    made->rules = *rules;
    const uint64_t unit = 64 * FAR_KIB; /* a multiple of every page size and sector size */
    uint64_t share = far_agent_settings(agent)->staging_memory / requests / unit * unit;
    made->rules.bounce_bytes = far_min(far_max(share, unit), FAR_MIB);
    made->spin = far_or_zero(far_agent_settings(agent)->spin);
    made->doorbell = -1;
    made->inbox = FAR_INBOX_OF(far_chunk, next);
    made->flushes = (far_work_queue){.agent = agent, .width = FLUSHES_AT_ONCE};
    made->requests = calloc(requests, sizeof *made->requests);
    made->parts = calloc(requests * rules->most_parts, sizeof *made->parts);
    if (!made->requests || !made->parts) {
        far_io_queue_destroy(made);
        return FAR_FAIL_MEMORY("a file engine's requests");
    }
    made->request_count = requests;
    for (size_t i = requests; i-- > 0;) {
        made->requests[i].rules = &made->rules;
        made->requests[i].parts = made->parts + i * rules->most_parts;
        made->requests[i].next = made->free;
        made->free = &made->requests[i];
    }
    *queue = made;
    return FAR_OK;
}

far_status far_io_queue_start(far_io_queue *queue, const char *name, unsigned count,
                              void *(*function)(void *), void *argument)
{
    queue->threads = calloc(count, sizeof *queue->threads);
    if (!queue->threads)
        return FAR_FAIL_MEMORY("a file engine's threads");
    for (; queue->thread_count < count; queue->thread_count++)
        FAR_TRY(far_thread_start(&queue->threads[queue->thread_count], name,
                                 far_agent_cpus(queue->agent), function, argument));
    return FAR_OK;
}

static void *serve_blocking(void *argument)
{
    far_io_queue *queue = argument;
    while (far_io_queue_wait(queue)) {
        far_storage_request *request = far_io_queue_take(queue, 1);
        if (!request)
            continue;
        if (far_storage_request_begin(request))
            queue->handler(request);
        far_io_queue_return(queue, request);
    }
    return NULL;
}

far_status far_io_queue_start_blocking(far_io_queue *queue, const char *name,
                                       far_io_queue_handler *handler)
{
    queue->handler = handler;
    return far_io_queue_start(queue, name, (unsigned)queue->request_count, serve_blocking, queue);
}

static void wake(far_io_queue *queue, int threads)
{
    int doorbell = atomic_load(&queue->doorbell);
    if (doorbell >= 0) {
        (void)eventfd_write(doorbell, 1); /* The counter is read long before it could overflow. */
        return;
    }
    atomic_fetch_add(&queue->wakes, 1);
    far_futex_wake(&queue->wakes, threads);
}

void far_io_queue_destroy(far_io_queue *queue)
{
    if (!queue)
        return;
    atomic_store(&queue->stopping, true);
    wake(queue, INT32_MAX);
    for (unsigned i = 0; i < queue->thread_count; i++)
        (void)pthread_join(queue->threads[i], NULL);
    far_work_queue_finish(&queue->flushes);
    for (size_t i = 0; i < queue->request_count; i++)
        free(queue->requests[i].bounce);
    far_descriptor_close(queue->doorbell);
    free(queue->threads);
    free(queue->parts);
    free(queue->requests);
    free(queue);
}

static bool has_room(const far_io_queue *queue)
{
    return queue->free && queue->fetching < far_files_fetch_limit();
}

/* Moves the inbox to the backlog, updates `ready` and unlocks. If work is ready, wakes a thread
 * when `wakes` is set or the inbox held chunks. Waking one thread is enough, because a thread that
 * leaves work behind wakes the next. */
static void unlock(far_io_queue *queue, bool wakes)
{
    bool ready;
    do {
        for (far_chunk *chunk = far_inbox_take(&queue->inbox), *next; chunk; chunk = next) {
            next = chunk->next;
            far_backlog_push(&queue->backlog, chunk);
            wakes = true;
        }
        ready = has_room(queue) && (queue->current || !far_backlog_empty(&queue->backlog));
        if (ready != atomic_load_explicit(&queue->ready, memory_order_relaxed))
            atomic_store(&queue->ready, ready);
    } while (!far_unlock_unless_pending(&queue->lock));

    if (!wakes || !ready || atomic_load(&queue->spinning) || !atomic_load(&queue->sleeping))
        return;
    if (atomic_load(&queue->doorbell) < 0 || atomic_exchange(&queue->sleeping, 0))
        wake(queue, 1);
}

void far_io_queue_submit(far_io_queue *queue, far_chunk *chunk, far_storage_job *job)
{
    if (chunk->kind == FAR_CHUNK_FLUSH) {
        far_flush_submit(&queue->flushes, chunk);
        return;
    }
    chunk->scratch[0].pointer = job;
    (void)far_inbox_put(&queue->inbox, chunk);
    if (far_lock_or_mark_pending(&queue->lock))
        unlock(queue, true);
}

static void end_job(far_storage_job *job)
{
    if (job->on_io_done)
        job->on_io_done(job);
    else
        far_storage_job_close(job, job->status);
}

static void cancel_waiting(far_chunk *chunk)
{
    far_storage_job *job = chunk->scratch[0].pointer;
    if (!job) {
        far_chunk_done(chunk, FAR_ERR_CANCELLED);
        return;
    }
    job->status = FAR_ERR_CANCELLED;
    end_job(job);
}

void far_io_queue_cancel_pending(far_io_queue *queue)
{
    far_lock(&queue->lock);
    far_chunk_queue stopped = far_backlog_take_stopped(&queue->backlog);
    far_storage_job *ended = NULL;
    if (queue->current && far_chunk_order(queue->current->chunk) != FAR_ORDER_GO) {
        queue->current->status = FAR_ERR_CANCELLED;
        ended = queue->current->requests ? NULL : queue->current;
        queue->current = NULL;
    }
    unlock(queue, true);

    if (ended)
        end_job(ended);
    for (far_chunk *chunk; (chunk = far_chunk_pop(&stopped));)
        cancel_waiting(chunk);
}

/* Makes `chunk` the current job. If the chunk is stopped, fails to open or has no segments, ends
 * the chunk instead, and drops the lock while doing so. */
static void start_job(far_io_queue *queue, far_chunk *chunk)
{
    far_storage_job *job = chunk->scratch[0].pointer;
    bool stopped = far_chunk_order(chunk) != FAR_ORDER_GO;
    far_status status = job || stopped ? FAR_OK : far_storage_job_open(chunk, &job);
    if (!stopped && status == FAR_OK && job->count) {
        queue->current = job;
        return;
    }
    unlock(queue, false);
    if (stopped)
        cancel_waiting(chunk);
    else if (status == FAR_OK)
        end_job(job);
    else
        far_chunk_done(chunk, status);
    far_lock(&queue->lock);
}

far_storage_request *far_io_queue_take(far_io_queue *queue, size_t most)
{
    far_storage_request *taken = NULL;
    far_storage_request **end = &taken;
    far_lock(&queue->lock);
    while (most && has_room(queue)) {
        if (!queue->current) {
            far_chunk *chunk = far_backlog_pop(&queue->backlog);
            if (!chunk)
                break;
            start_job(queue, chunk);
            continue;
        }
        far_storage_request *request = queue->free;
        queue->free = request->next;
        if (!far_storage_request_next(request, queue->current))
            queue->current = NULL;
        queue->fetching += request->fetching;
        *end = request;
        end = &request->next;
        most--;
    }
    *end = NULL;
    unlock(queue, true);
    return taken;
}

void far_io_queue_return(far_io_queue *queue, far_storage_request *requests)
{
    far_storage_job *ended = NULL;
    far_storage_job **end = &ended;
    far_lock(&queue->lock);
    for (far_storage_request *next; requests; requests = next) {
        far_storage_job *job = requests->job;
        far_storage_request_report(requests);
        queue->fetching -= requests->fetching;
        if (!job->requests && job != queue->current) {
            *end = job;
            end = &job->next;
        }
        next = requests->next;
        requests->next = queue->free;
        queue->free = requests;
    }
    *end = NULL;
    unlock(queue, false); /* The caller itself takes the work that has become ready. */

    for (far_storage_job *next; ended; ended = next) {
        next = ended->next;
        end_job(ended);
    }
}

bool far_io_queue_ready(const far_io_queue *queue)
{
    return atomic_load(&queue->ready);
}

bool far_io_queue_stopping(const far_io_queue *queue)
{
    return atomic_load(&queue->stopping);
}

bool far_io_queue_wait(far_io_queue *queue)
{
    if (!far_io_queue_ready(queue) && queue->spin && !atomic_exchange(&queue->spinning, true)) {
        /* Threads that return from disk I/O need a processor. */
        far_backoff backoff = {.spin = queue->spin, .yields = true};
        while (!far_io_queue_ready(queue) && !far_io_queue_stopping(queue) &&
               far_backoff_spin(&backoff, far_now()))
            continue;
        atomic_store(&queue->spinning, false);
    }
    if (!far_io_queue_ready(queue)) {
        uint32_t wakes = atomic_load(&queue->wakes);
        atomic_fetch_add(&queue->sleeping, 1);
        if (!far_io_queue_ready(queue) && !far_io_queue_stopping(queue))
            far_futex_wait(&queue->wakes, wakes, FAR_FOREVER);
        atomic_fetch_sub(&queue->sleeping, 1);
    }
    return !far_io_queue_stopping(queue);
}

far_status far_io_queue_open_doorbell(far_io_queue *queue, int *doorbell)
{
    *doorbell = FAR_OWN(eventfd(0, EFD_CLOEXEC));
    atomic_store(&queue->doorbell, *doorbell);
    return *doorbell < 0 ? far_fail_errno(errno, "eventfd") : FAR_OK;
}

bool far_io_queue_prepare_sleep(far_io_queue *queue)
{
    atomic_store(&queue->sleeping, 1);
    if (!far_io_queue_ready(queue))
        return true;
    far_io_queue_end_sleep(queue);
    return false;
}

void far_io_queue_end_sleep(far_io_queue *queue)
{
    atomic_store(&queue->sleeping, 0);
}
