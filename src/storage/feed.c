#include "storage/feed.h"

#include "base/clock.h"
#include "base/inbox.h"
#include "base/options.h"
#include "base/thread.h"
#include "core/agent.h"
#include "storage/backlog.h"
#include "storage/flush.h"
#include "storage/table.h"

#include <stdlib.h>
#include <sys/eventfd.h>

struct far_feed {
    far_agent *agent;
    far_storage_request_rules rules;
    far_flusher flusher;
    uint64_t spin;
    far_storage_request *requests;
    size_t request_count;
    struct iovec *parts;

    pthread_t *threads;
    unsigned thread_count;
    far_feed_handler *handler;
    void *handler_context;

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

far_status far_feed_create(far_agent *agent, const far_storage_request_rules *rules,
                           size_t requests, far_feed **feed)
{
    far_feed *made = calloc(1, sizeof *made);
    if (!made)
        return FAR_FAIL_MEMORY("a file engine");
    made->agent = agent;
    made->rules = *rules;
    const uint64_t unit = 64 * FAR_KIB; /* a multiple of every page size and sector size */
    uint64_t share = far_agent_settings(agent)->staging_memory / requests / unit * unit;
    made->rules.bounce_bytes = far_min(far_max(share, unit), FAR_MIB);
    made->spin = far_or_zero(far_agent_settings(agent)->spin);
    made->doorbell = -1;
    far_mutex_init(&made->lock);
    made->inbox = FAR_INBOX_OF(far_chunk, next);
    far_flusher_init(&made->flusher, agent);
    made->requests = calloc(requests, sizeof *made->requests);
    made->parts = calloc(requests * rules->most_parts, sizeof *made->parts);
    if (!made->requests || !made->parts) {
        far_feed_destroy(made);
        return FAR_FAIL_MEMORY("a file engine's requests");
    }
    made->request_count = requests;
    for (size_t i = requests; i-- > 0;) {
        made->requests[i].rules = &made->rules;
        made->requests[i].parts = made->parts + i * rules->most_parts;
        made->requests[i].next = made->free;
        made->free = &made->requests[i];
    }
    *feed = made;
    return FAR_OK;
}

far_status far_feed_start(far_feed *feed, const char *name, unsigned count,
                          void *(*function)(void *), void *argument)
{
    feed->threads = calloc(count, sizeof *feed->threads);
    if (!feed->threads)
        return FAR_FAIL_MEMORY("a file engine's threads");
    for (; feed->thread_count < count; feed->thread_count++)
        FAR_TRY(far_thread_start(&feed->threads[feed->thread_count], name,
                                 far_agent_cpus(feed->agent), function, argument));
    return FAR_OK;
}

static void *serve_blocking(void *argument)
{
    far_feed *feed = argument;
    while (far_feed_wait(feed)) {
        far_storage_request *request = far_feed_take(feed, 1);
        if (!request)
            continue;
        if (far_storage_request_begin(request))
            feed->handler(feed->handler_context, request);
        far_feed_return(feed, request);
    }
    return NULL;
}

far_status far_feed_start_blocking(far_feed *feed, const char *name, unsigned count,
                                   far_feed_handler *handler, void *context)
{
    feed->handler = handler;
    feed->handler_context = context;
    return far_feed_start(feed, name, count, serve_blocking, feed);
}

static void wake(far_feed *feed, int threads)
{
    int doorbell = atomic_load(&feed->doorbell);
    if (doorbell >= 0) {
        (void)eventfd_write(doorbell, 1); /* The counter is read long before it could overflow. */
        return;
    }
    atomic_fetch_add(&feed->wakes, 1);
    far_futex_wake(&feed->wakes, threads);
}

void far_feed_destroy(far_feed *feed)
{
    if (!feed)
        return;
    atomic_store(&feed->stopping, true);
    wake(feed, INT32_MAX);
    for (unsigned i = 0; i < feed->thread_count; i++)
        (void)pthread_join(feed->threads[i], NULL);
    far_flusher_finish(&feed->flusher);
    for (size_t i = 0; i < feed->request_count; i++)
        free(feed->requests[i].bounce);
    free(feed->threads);
    free(feed->parts);
    free(feed->requests);
    free(feed);
}

static bool has_room(const far_feed *feed)
{
    return feed->free && feed->fetching < far_files_fetch_limit();
}

/* Moves the inbox to the backlog, updates `ready` and unlocks. If work is ready, wakes a thread
 * when `wakes` is set or the inbox held chunks. Waking one thread is enough, because a thread that
 * leaves work behind wakes the next. */
static void unlock(far_feed *feed, bool wakes)
{
    bool ready;
    do {
        for (far_chunk *chunk = far_inbox_take(&feed->inbox), *next; chunk; chunk = next) {
            next = chunk->next;
            far_backlog_push(&feed->backlog, chunk);
            wakes = true;
        }
        ready = has_room(feed) && (feed->current || !far_backlog_empty(&feed->backlog));
        if (ready != atomic_load_explicit(&feed->ready, memory_order_relaxed))
            atomic_store(&feed->ready, ready);
    } while (!far_unlock_unless_told(&feed->lock));

    if (!wakes || !ready || atomic_load(&feed->spinning) || !atomic_load(&feed->sleeping))
        return;
    if (atomic_load(&feed->doorbell) < 0 || atomic_exchange(&feed->sleeping, 0))
        wake(feed, 1);
}

void far_feed_submit(far_feed *feed, far_chunk *chunk, far_storage_job *job)
{
    if (chunk->kind == FAR_CHUNK_FLUSH) {
        far_flusher_submit(&feed->flusher, chunk);
        return;
    }
    chunk->scratch[0].pointer = job;
    (void)far_inbox_put(&feed->inbox, chunk);
    if (far_lock_or_tell(&feed->lock))
        unlock(feed, true);
}

static void end_job(far_storage_job *job)
{
    if (job->detour)
        job->detour(job);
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

void far_feed_sweep(far_feed *feed)
{
    far_lock(&feed->lock);
    far_chunk *stopped = far_backlog_sweep(&feed->backlog);
    far_storage_job *ended = NULL;
    if (feed->current && far_chunk_order(feed->current->chunk) != FAR_ORDER_GO) {
        feed->current->status = FAR_ERR_CANCELLED;
        ended = feed->current->requests ? NULL : feed->current;
        feed->current = NULL;
    }
    unlock(feed, true);

    if (ended)
        end_job(ended);
    for (far_chunk *next; stopped; stopped = next) {
        next = stopped->next;
        cancel_waiting(stopped);
    }
}

/* Makes `chunk` the current job. If the chunk is stopped, fails to open or has no segments, ends
 * the chunk instead, and drops the lock while doing so. */
static void admit(far_feed *feed, far_chunk *chunk)
{
    far_storage_job *job = chunk->scratch[0].pointer;
    bool stopped = far_chunk_order(chunk) != FAR_ORDER_GO;
    far_status status = job || stopped ? FAR_OK : far_storage_job_open(chunk, &job);
    if (!stopped && status == FAR_OK && job->count) {
        feed->current = job;
        return;
    }
    unlock(feed, false);
    if (stopped)
        cancel_waiting(chunk);
    else if (status == FAR_OK)
        end_job(job);
    else
        far_chunk_done(chunk, status);
    far_lock(&feed->lock);
}

far_storage_request *far_feed_take(far_feed *feed, size_t most)
{
    far_storage_request *taken = NULL;
    far_storage_request **end = &taken;
    far_lock(&feed->lock);
    while (most && has_room(feed)) {
        if (!feed->current) {
            far_chunk *chunk = far_backlog_pop(&feed->backlog);
            if (!chunk)
                break;
            admit(feed, chunk);
            continue;
        }
        far_storage_request *request = feed->free;
        feed->free = request->next;
        if (!far_storage_request_cut(request, feed->current))
            feed->current = NULL;
        feed->fetching += request->fetching;
        *end = request;
        end = &request->next;
        most--;
    }
    *end = NULL;
    unlock(feed, true);
    return taken;
}

void far_feed_return(far_feed *feed, far_storage_request *requests)
{
    far_storage_job *ended = NULL;
    far_storage_job **end = &ended;
    far_lock(&feed->lock);
    for (far_storage_request *next; requests; requests = next) {
        far_storage_job *job = requests->job;
        far_storage_request_report(requests);
        feed->fetching -= requests->fetching;
        if (!job->requests && job != feed->current) {
            *end = job;
            end = &job->next;
        }
        next = requests->next;
        requests->next = feed->free;
        feed->free = requests;
    }
    *end = NULL;
    unlock(feed, false); /* The caller itself takes the work that has become ready. */

    for (far_storage_job *next; ended; ended = next) {
        next = ended->next;
        end_job(ended);
    }
}

bool far_feed_ready(const far_feed *feed)
{
    return atomic_load(&feed->ready);
}

bool far_feed_stopping(const far_feed *feed)
{
    return atomic_load(&feed->stopping);
}

bool far_feed_wait(far_feed *feed)
{
    if (!far_feed_ready(feed) && feed->spin && !atomic_exchange(&feed->spinning, true)) {
        for (uint64_t until = far_after(far_now(), feed->spin);
             !far_feed_ready(feed) && !far_feed_stopping(feed) && far_now() < until;)
            (void)sched_yield(); /* Threads that return from disk I/O need a processor. */
        atomic_store(&feed->spinning, false);
    }
    if (!far_feed_ready(feed)) {
        uint32_t wakes = atomic_load(&feed->wakes);
        atomic_fetch_add(&feed->sleeping, 1);
        if (!far_feed_ready(feed) && !far_feed_stopping(feed))
            far_futex_wait(&feed->wakes, wakes, FAR_FOREVER);
        atomic_fetch_sub(&feed->sleeping, 1);
    }
    return !far_feed_stopping(feed);
}

void far_feed_set_doorbell(far_feed *feed, int doorbell)
{
    atomic_store(&feed->doorbell, doorbell);
}

bool far_feed_doze(far_feed *feed)
{
    atomic_store(&feed->sleeping, 1);
    if (!far_feed_ready(feed))
        return true;
    far_feed_rouse(feed);
    return false;
}

void far_feed_rouse(far_feed *feed)
{
    atomic_store(&feed->sleeping, 0);
}
