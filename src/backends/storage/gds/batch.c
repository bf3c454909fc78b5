/* A batch holds requests of any number of transfers, so that many small transfers share a batch
 * handle. Each handle belongs to one thread, and no lock is held during the library's calls. */
#include "backends/storage/gds/batch.h"

#include <farcopy/backend/backoff.h>
#include <farcopy/backend/clock.h>

#include <errno.h>
#include <stdlib.h>

/* A batch that nobody needs is cancelled only after this delay. Cancelling uses up a handle and
 * takes a tenth of a second, and most batches end by themselves sooner. */
#define CANCEL_AFTER (10 * FAR_MILLISECOND)

/* How long a batch may drain after a call on it has failed. Such a failure may lose events. */
#define DRAIN_TIMEOUT FAR_SECOND

/* Events can only be polled for. After this long without one, a thread sleeps between polls. */
#define BUSY_POLL_TIME FAR_MILLISECOND

typedef struct far_gds_batch {
    void *handle;                  /* null until it is first needed */
    far_storage_request *requests; /* the requests that await their events */
    unsigned count;
    int device;
    bool cancelled;      /* The handle of a cancelled batch is never used again. */
    uint64_t stopped_at; /* when all of the requests were found to be stopped, or 0 */
    uint64_t failing_since;
} batch;

typedef struct worker {
    far_gds_batches *engine;
    batch *batches;
    unsigned batch_count;
    unsigned busy;
    far_storage_request *waiting; /* requests taken from the I/O queue that are in no batch */
    far_storage_request *ended;
} worker;

static void push(far_storage_request **list, far_storage_request *request)
{
    request->next = *list;
    *list = request;
}

/* Records the result of one entry. The cookie is looked up among the batch's requests before it is
 * dereferenced, so an event with an unknown cookie is dropped. */
static void complete_entry(worker *self, batch *sent, const void *cookie, int64_t result)
{
    far_storage_request **at = &sent->requests;
    while (*at && *at != cookie)
        at = &(*at)->next;
    far_storage_request *request = *at;
    if (!request)
        return;
    *at = request->next;
    self->busy -= --sent->count == 0;
    far_gds_unreserve();
    push(far_gds_end(request, result) ? &self->ended : &self->waiting, request);
}

static void create_handle(const worker *self, batch *idle)
{
    if (far_gds->create_batch(self->engine->entries, &idle->handle) != 0)
        idle->handle = NULL; /* Each use of the batch tries again. */
}

/* Destroys the batch's handle and creates another. Entries without an event are certain to have
 * stopped only after the handle is destroyed. Those that are still needed are repeated with
 * blocking calls. */
static void replace_handle(worker *self, batch *sent)
{
    far_gds->destroy_batch(sent->handle);
    while (sent->requests)
        complete_entry(self, sent, sent->requests, -ECANCELED);
    create_handle(self, sent);
}

static void note_failure(batch *sent, const char *call, int code)
{
    static atomic_flag warned = ATOMIC_FLAG_INIT;
    sent->failing_since = far_now();
    far_log(atomic_flag_test_and_set(&warned) ? FAR_LOG_DEBUG : FAR_LOG_WARN,
            "gds: cannot %s a batch, so what it leaves undone takes blocking calls: %s (%d)", call,
            far_gds->explain(code), code);
}

/* Returns whether there was an event. */
static bool poll_batch(worker *self, batch *sent)
{
    far_gds_event events[FAR_GDS_BATCH_ENTRIES];
    unsigned count;
    (void)far_gds_bind(sent->device); /* The same call succeeded for the submit. */
    int code = far_gds->poll(sent->handle, events, &count);
    if (code && !sent->failing_since)
        note_failure(sent, "poll", code);
    for (unsigned i = 0; i < count; i++)
        complete_entry(self, sent, events[i].cookie, events[i].result);
    return count > 0;
}

static bool is_failing(const batch *sent, uint64_t now)
{
    return sent->failing_since && now >= sent->failing_since + DRAIN_TIMEOUT;
}

static bool is_wanted(const batch *sent)
{
    for (const far_storage_request *request = sent->requests; request; request = request->next)
        if (!far_storage_request_stopped(request))
            return true;
    return false;
}

/* If cancelling fails, the batch is left to drain, and cancelling is retried periodically. */
static void cancel_batch(worker *self, batch *sent, uint64_t now)
{
    sent->cancelled = true;
    sent->stopped_at = now;
    if (far_gds->cancel(sent->handle) == 0 || is_failing(sent, now)) {
        (void)poll_batch(self, sent);
        replace_handle(self, sent);
    }
}

static bool progress_batch(worker *self, batch *sent, uint64_t now)
{
    bool worked = poll_batch(self, sent);
    if (!sent->count) {
        if (sent->cancelled)
            replace_handle(self, sent);
        return worked;
    }
    if (!sent->stopped_at && !is_wanted(sent))
        sent->stopped_at = now;
    if (is_failing(sent, now) || (sent->stopped_at && now >= sent->stopped_at + CANCEL_AFTER))
        cancel_batch(self, sent, now);
    return worked || !sent->count;
}

static void take_requests(worker *self, unsigned most)
{
    far_storage_request **end = &self->waiting;
    for (; *end && most; end = &(*end)->next)
        most--;
    if (!most || !far_io_queue_ready(self->engine->queue))
        return;
    *end = far_io_queue_take(self->engine->queue, most);
    while (*end) {
        far_storage_request *request = *end;
        if (far_storage_request_begin(request)) {
            end = &request->next;
        } else {
            *end = request->next;
            push(&self->ended, request);
        }
    }
}

/* Returns FAR_GDS_ISSUED if the request now has an entry in the batch. */
static far_gds_step place(batch *idle, far_storage_request *request, far_gds_entry *entry)
{
    int device = far_gds_device(request);
    if ((idle->count && device != idle->device) || !far_gds_reserve())
        return FAR_GDS_LATER;

    far_gds_step step = far_gds_begin(request, entry);
    if (step == FAR_GDS_ISSUED && idle->handle && !request->blocking) {
        idle->device = device;
        return step;
    }
    if (step == FAR_GDS_ISSUED)
        step = far_gds_move(request, entry) ? FAR_GDS_ENDED : FAR_GDS_LATER;
    far_gds_unreserve();
    return step;
}

/* Fills an idle batch with waiting requests and submits it. Returns whether any request was issued
 * or has ended. */
static bool send(worker *self, batch *idle)
{
    far_gds_entry entries[FAR_GDS_BATCH_ENTRIES];
    if (!idle->handle)
        create_handle(self, idle);
    *idle = (batch){.handle = idle->handle};
    far_storage_request **end = &idle->requests;
    bool worked = false;
    for (far_storage_request **at = &self->waiting; *at && idle->count < self->engine->entries;) {
        far_storage_request *request = *at;
        far_gds_step step = place(idle, request, &entries[idle->count]);
        if (step == FAR_GDS_LATER) {
            at = &request->next;
            continue;
        }
        worked = true;
        *at = request->next;
        push(step == FAR_GDS_ENDED ? &self->ended : end, request);
        if (step == FAR_GDS_ISSUED) {
            end = &request->next;
            idle->count++;
        }
    }
    if (!idle->count)
        return worked;

    /* A failed submit may have started any of the entries. The other entries never get an event. */
    self->busy++;
    int code = far_gds->submit(idle->handle, entries, idle->count);
    if (code) {
        note_failure(idle, "submit", code);
        cancel_batch(self, idle, idle->failing_since);
    }
    return true;
}

/* Cancels the stopped requests that are in no batch, which takes no call to the library. */
static void drop_stopped(worker *self)
{
    for (far_storage_request **at = &self->waiting; *at;) {
        far_storage_request *request = *at;
        request->cancelled = far_storage_request_stopped(request);
        if (request->cancelled) {
            *at = request->next;
            push(&self->ended, request);
        } else {
            at = &request->next;
        }
    }
}

static void return_ended(worker *self)
{
    if (self->ended)
        far_io_queue_return(self->engine->queue, self->ended);
    self->ended = NULL;
}

static bool progress(worker *self, uint64_t now)
{
    bool worked = false;
    batch *idle = NULL;
    for (unsigned i = self->batch_count; i-- > 0;) {
        if (self->batches[i].count)
            worked |= progress_batch(self, &self->batches[i], now);
        return_ended(self);
        if (!self->batches[i].count)
            idle = &self->batches[i];
    }
    if (idle)
        take_requests(self, self->engine->entries);
    drop_stopped(self);
    if (idle && self->waiting)
        worked |= send(self, idle);
    return_ended(self);
    return worked;
}

static void *serve(void *argument)
{
    far_gds_batches *engine = argument;
    unsigned number = atomic_fetch_add(&engine->started, 1);
    unsigned first = number * engine->handles / engine->threads;
    worker self = {.engine = engine,
                   .batches = engine->pool + first,
                   .batch_count = (number + 1) * engine->handles / engine->threads - first};
    far_backoff backoff = {
        .spin = BUSY_POLL_TIME, .longest_nap = BUSY_POLL_TIME / 8, .yields = true};
    while (self.busy || self.waiting || far_io_queue_wait(engine->queue)) {
        uint64_t now = far_now();
        if (progress(&self, now))
            far_backoff_reset(&backoff);
        else if (self.busy || self.waiting)
            far_backoff_pause(&backoff, now);
    }
    for (unsigned i = 0; i < self.batch_count; i++)
        if (self.batches[i].handle)
            far_gds->destroy_batch(self.batches[i].handle);
    return NULL;
}

far_status far_gds_batches_start(far_gds_batches *engine)
{
    engine->pool = calloc(engine->handles, sizeof *engine->pool);
    if (!engine->pool)
        return FAR_FAIL_MEMORY("a pool of batches");
    return far_io_queue_start(engine->queue, "far-gds", engine->threads, serve, engine);
}
