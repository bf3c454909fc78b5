#include "backends/storage/s3/scheduler.h"

#include "backends/storage/backlog.h"

#include <farcopy/backend/clock.h>
#include <farcopy/backend/sync.h>

#include <stdlib.h>

/* How often a busy worker looks for stalls, and passes progress on to the jobs that wait. */
#define TICK (10 * FAR_MILLISECOND)

#define CLOSING_TIMEOUT (3 * FAR_SECOND)

/* The jobs whose first object is in one bucket. */
typedef struct far_s3_store {
    far_dlist node;
    const far_bucket *bucket;
    far_dlist ready; /* jobs with queued requests, in the order of their turns */
    size_t jobs;
    unsigned connections;
    bool moved; /* a request has made progress since the last tick */
} far_s3_store;

struct far_s3_worker {
    far_s3_scheduler *scheduler;
    far_loop *loop;
    far_task serve;
    far_task review;
    unsigned load; /* its busy connections, under the scheduler's lock */

    /* Only its loop uses the rest. */
    far_s3_client client;
    far_task tick;
    far_dlist busy;
    far_dlist idle;
};

struct far_s3_scheduler {
    far_agent *agent;
    unsigned connections; /* to each bucket */
    uint64_t part_bytes;
    far_task sweep;
    atomic_bool closing;

    far_mutex lock;
    far_backlog backlog; /* chunks that have no job yet */
    far_dlist jobs;
    far_dlist stores;
    far_dlist fences;

    unsigned worker_count;
    far_s3_worker workers[];
};

/* What a thread has found due under the lock, and does once it has unlocked. */
typedef struct chores {
    far_s3_job *reports;
    far_s3_job *finished; /* a job whose last request has ended */
    bool reviews;
} chores;

static far_s3_worker *least_loaded(far_s3_scheduler *self)
{
    far_s3_worker *best = self->workers;
    for (unsigned i = 1; i < self->worker_count; i++)
        if (self->workers[i].load < best->load)
            best = &self->workers[i];
    return best;
}

static far_s3_store *store_with_work(const far_s3_scheduler *self)
{
    FAR_DLIST_EACH (node, &self->stores) {
        far_s3_store *store = FAR_CONTAINER(node, far_s3_store, node);
        if (!far_dlist_empty(&store->ready) && store->connections < self->connections)
            return store;
    }
    return NULL;
}

/* `willing` is a worker that would rather take the next request than wake another, or null. */
static void unlock(far_s3_scheduler *self, far_s3_worker *willing, chores *due)
{
    far_s3_worker *next = store_with_work(self) ? least_loaded(self) : NULL;
    if (next && willing && willing->load == next->load)
        next = willing;
    far_unlock(&self->lock);
    for (far_s3_job *job; (job = due->reports);) {
        due->reports = job->next;
        far_s3_job_report(job);
        far_s3_job_drop(job);
    }
    if (due->finished)
        far_s3_job_drop(due->finished);
    if (next)
        far_loop_defer(next->loop, &next->serve, 0);
    for (unsigned i = 0; due->reviews && i < self->worker_count; i++)
        far_loop_defer(self->workers[i].loop, &self->workers[i].review, 0);
}

/* ---- Jobs, under the lock ---- */

static far_s3_store *store_for(far_s3_scheduler *self, const far_bucket *bucket)
{
    FAR_DLIST_EACH (node, &self->stores)
        if (FAR_CONTAINER(node, far_s3_store, node)->bucket == bucket)
            return FAR_CONTAINER(node, far_s3_store, node);
    far_s3_store *made = calloc(1, sizeof *made);
    if (!made)
        return NULL;
    made->bucket = bucket;
    far_dlist_init(&made->ready);
    far_dlist_append(&self->stores, &made->node);
    return made;
}

/* Draws the consequences of any change to a job. */
static void settle(far_s3_job *job, chores *due)
{
    if (far_dlist_empty(&job->queue))
        far_dlist_remove(&job->ready_node);
    else if (far_dlist_empty(&job->ready_node))
        far_dlist_append(&job->store->ready, &job->ready_node);

    bool reports = !job->reported && !job->attached &&
                   (!job->unfinished || atomic_load(&job->order) == FAR_ORDER_ABANDON);
    if (reports) {
        job->reported = true;
        far_s3_job_judge(job);
        job->next = due->reports;
        due->reports = job;
    }
    if (job->unfinished) {
        if (reports)
            far_refs_hold(&job->refs);
        return;
    }
    far_dlist_remove(&job->node);
    if (!--job->store->jobs) {
        far_dlist_remove(&job->store->node);
        free(job->store);
    }
    if (!reports)
        due->finished = job;
}

/* Passes an order on to a job, and drops the queued requests that it no longer wants. */
static void give_order(far_s3_job *job, far_order order, chores *due)
{
    if (order <= atomic_load(&job->order))
        return;
    atomic_store(&job->order, order);
    /* Only an abort can follow from a dropped request, and that joins the queue at its front. */
    FAR_DLIST_EACH (node, &job->queue) {
        far_s3_request *request = FAR_CONTAINER(node, far_s3_request, node);
        if (request->step != FAR_S3_ABORT) {
            far_dlist_remove(node);
            far_s3_job_advance(job, request);
        }
    }
    due->reviews = true;
    settle(job, due);
}

far_status far_s3_scheduler_add(far_s3_scheduler *self, far_s3_job *job)
{
    chores due = {0};
    far_lock(&self->lock);
    job->store = store_for(self, job->objects->name->bucket);
    if (!job->store) {
        far_unlock(&self->lock);
        return FAR_FAIL_MEMORY("a bucket's queue");
    }
    far_refs_hold(&job->refs);
    job->store->jobs++;
    far_dlist_append(&self->jobs, &job->node);
    far_order order = job->chunk ? far_chunk_order(job->chunk) : FAR_ORDER_GO;
    if (order == FAR_ORDER_GO)
        settle(job, &due);
    else
        give_order(job, order, &due);
    unlock(self, NULL, &due);
    return FAR_OK;
}

void far_s3_scheduler_abandon(far_s3_scheduler *self, far_s3_job *job)
{
    chores due = {0};
    far_lock(&self->lock);
    if (!job->reported)
        give_order(job, FAR_ORDER_ABANDON, &due);
    unlock(self, NULL, &due);
}

static void sweep(far_task *task)
{
    far_s3_scheduler *self = FAR_CONTAINER(task, far_s3_scheduler, sweep);
    chores due = {0};
    far_lock(&self->lock);
    FAR_DLIST_EACH (node, &self->jobs) {
        far_s3_job *job = FAR_CONTAINER(node, far_s3_job, node);
        if (job->chunk && !job->reported)
            give_order(job, far_chunk_order(job->chunk), &due);
    }
    unlock(self, NULL, &due);
}

void far_s3_scheduler_cancel_pending(far_s3_scheduler *self)
{
    far_loop_defer(self->workers->loop, &self->sweep, 0);
}

void far_s3_scheduler_submit(far_s3_scheduler *self, far_chunk *chunk)
{
    far_lock(&self->lock);
    far_backlog_push(&self->backlog, chunk);
    far_s3_worker *worker = least_loaded(self);
    far_unlock(&self->lock);
    far_loop_defer(worker->loop, &worker->serve, 0);
}

/* ---- Connections ---- */

/* Under the lock. */
static void let_go(far_s3_connection *connection)
{
    connection->job->attached -= connection->attached;
    connection->attached = false;
}

void far_s3_scheduler_finish(far_s3_connection *connection)
{
    far_s3_worker *worker = connection->worker;
    far_s3_scheduler *self = worker->scheduler;
    far_s3_job *job = connection->job;
    far_s3_object *object = connection->request->object;
    far_dlist_remove(&connection->node);
    far_dlist_append(&worker->idle, &connection->node);

    far_lock(&self->lock);
    far_dlist_remove(&connection->fence);
    let_go(connection);
    worker->load--;
    job->store->connections--;
    job->store->moved |= connection->moved;
    bool had_failed = atomic_load(&object->failed);
    far_s3_job_advance(job, connection->request);
    chores due = {.reviews =
                      !had_failed && atomic_load(&object->failed) && object->range_count > 1};
    settle(job, &due);
    unlock(self, worker, &due);
}

void far_s3_scheduler_detach(far_s3_connection *connection, bool fences)
{
    far_s3_scheduler *self = connection->worker->scheduler;
    chores due = {0};
    far_lock(&self->lock);
    if (fences)
        far_dlist_append(&self->fences, &connection->fence);
    let_go(connection);
    far_s3_request_fail_object(connection->request);
    settle(connection->job, &due);
    unlock(self, NULL, &due);
}

bool far_s3_scheduler_is_fenced(const far_s3_connection *connection)
{
    far_s3_scheduler *self = connection->worker->scheduler;
    bool fenced = false;
    far_lock(&self->lock);
    FAR_DLIST_EACH (node, &self->fences) {
        const far_s3_connection *other = FAR_CONTAINER(node, far_s3_connection, fence);
        fenced |= other != connection && far_s3_name_equals(other->request->object->name,
                                                            connection->request->object->name);
    }
    far_unlock(&self->lock);
    return fenced;
}

/* ---- Workers ---- */

/* Under the lock. */
static void assign(far_s3_store *store, far_s3_connection *connection)
{
    far_s3_job *job = FAR_CONTAINER(far_dlist_pop(&store->ready), far_s3_job, ready_node);
    connection->job = job;
    connection->request = FAR_CONTAINER(far_dlist_pop(&job->queue), far_s3_request, node);
    connection->attached = atomic_load(&job->order) != FAR_ORDER_ABANDON;
    job->attached += connection->attached;
    if (!far_dlist_empty(&job->queue))
        far_dlist_append(&store->ready, &job->ready_node);
    store->connections++;
    connection->worker->load++;
}

static far_s3_connection *idle_connection(far_s3_worker *worker)
{
    far_s3_scheduler *self = worker->scheduler;
    if (!far_dlist_empty(&worker->idle))
        return FAR_CONTAINER(worker->idle.previous, far_s3_connection, node);
    far_s3_connection *made = far_s3_connection_create(self->agent, worker, &worker->client);
    if (made)
        far_dlist_append(&worker->idle, &made->node);
    return made;
}

/* A worker may run a little ahead of the others, or each request would cost a wake-up. */
static bool has_room(far_s3_worker *worker)
{
    unsigned least = least_loaded(worker->scheduler)->load;
    return worker->load <= least + least / 2;
}

static bool start_request(far_s3_worker *worker)
{
    far_s3_scheduler *self = worker->scheduler;
    far_s3_connection *connection = idle_connection(worker);
    if (!connection) {
        far_loop_defer(worker->loop, &worker->serve, TICK);
        return false;
    }
    far_lock(&self->lock);
    far_s3_store *store = has_room(worker) ? store_with_work(self) : NULL;
    if (!store) {
        unlock(self, NULL, &(chores){0});
        return false;
    }
    assign(store, connection);
    far_unlock(&self->lock);
    far_dlist_remove(&connection->node);
    far_dlist_append(&worker->busy, &connection->node);
    far_s3_connection_start(connection);
    far_loop_defer(worker->loop, &worker->tick, TICK); /* A tick that is queued keeps its time. */
    return true;
}

static bool plan_chunk(far_s3_scheduler *self)
{
    far_lock(&self->lock);
    far_chunk *chunk = far_backlog_pop(&self->backlog);
    far_unlock(&self->lock);
    if (!chunk)
        return false;
    far_s3_job *job = NULL;
    far_status status = far_s3_plan_transfer(chunk, self->part_bytes, &job);
    if (status == FAR_OK)
        status = far_s3_scheduler_add(self, job);
    if (status != FAR_OK)
        far_chunk_done(chunk, status);
    far_s3_job_drop(job);
    return true;
}

static void serve(far_task *task)
{
    far_s3_worker *worker = FAR_CONTAINER(task, far_s3_worker, serve);
    /* One chunk at a time, so that a stream of posts cannot keep the loop from its sockets. */
    if (plan_chunk(worker->scheduler))
        far_loop_defer(worker->loop, task, 0);
    while (start_request(worker))
        continue;
}

static void review(far_task *task)
{
    far_s3_worker *worker = FAR_CONTAINER(task, far_s3_worker, review);
    FAR_DLIST_EACH (node, &worker->busy)
        far_s3_connection_review(FAR_CONTAINER(node, far_s3_connection, node),
                                 atomic_load(&worker->scheduler->closing));
}

/* A job that waits for its turn makes progress as long as those ahead of it do. */
static void share_progress(far_s3_worker *worker)
{
    far_s3_scheduler *self = worker->scheduler;
    far_lock(&self->lock);
    FAR_DLIST_EACH (node, &worker->busy) {
        far_s3_connection *connection = FAR_CONTAINER(node, far_s3_connection, node);
        connection->job->store->moved |= connection->moved;
        connection->moved = false;
    }
    FAR_DLIST_EACH (each, &self->stores) {
        far_s3_store *store = FAR_CONTAINER(each, far_s3_store, node);
        FAR_DLIST_EACH (node, &store->ready) {
            far_s3_job *job = FAR_CONTAINER(node, far_s3_job, ready_node);
            if (!store->moved)
                break;
            if (!job->attached && !job->reported)
                far_s3_job_note_progress(job);
        }
        store->moved = false;
    }
    far_unlock(&self->lock);
}

static void tick(far_task *task)
{
    far_s3_worker *worker = FAR_CONTAINER(task, far_s3_worker, tick);
    uint64_t now = far_now();
    share_progress(worker);
    FAR_DLIST_EACH (node, &worker->busy)
        far_s3_connection_check_stall(FAR_CONTAINER(node, far_s3_connection, node), now);
    if (!far_dlist_empty(&worker->busy))
        far_loop_defer(worker->loop, task, TICK);
}

/* ---- Starting and stopping ---- */

static far_status start_worker(far_s3_scheduler *self, far_s3_worker *worker)
{
    *worker = (far_s3_worker){self, .serve.run = serve, .review.run = review, .tick.run = tick};
    far_dlist_init(&worker->busy);
    far_dlist_init(&worker->idle);
    FAR_TRY(far_loop_create("far-s3", far_agent_cpus(self->agent), &worker->loop));
    far_status status = far_s3_client_open(&worker->client, worker->loop, self->connections);
    if (status != FAR_OK)
        far_loop_destroy(worker->loop);
    return status;
}

far_status far_s3_scheduler_create(far_agent *agent, const far_option_value *options,
                                   far_s3_scheduler **scheduler)
{
    uint64_t threads = options[FAR_S3_THREADS].number;
    threads = threads ? threads : far_agent_settings(agent)->threads;
    far_s3_scheduler *made = calloc(1, sizeof *made + threads * sizeof *made->workers);
    if (!made)
        return FAR_FAIL_MEMORY("the s3 path");
    made->agent = agent;
    made->connections = (unsigned)options[FAR_S3_CONNECTIONS].number;
    made->part_bytes = options[FAR_S3_PART_SIZE].number;
    made->sweep.run = sweep;
    far_dlist_init(&made->jobs);
    far_dlist_init(&made->stores);
    far_dlist_init(&made->fences);
    for (; made->worker_count < threads; made->worker_count++) {
        far_status status = start_worker(made, &made->workers[made->worker_count]);
        if (status != FAR_OK) {
            far_s3_scheduler_destroy(made);
            return status;
        }
    }
    *scheduler = made;
    return FAR_OK;
}

static bool has_jobs(far_s3_scheduler *self)
{
    far_lock(&self->lock);
    bool any = !far_dlist_empty(&self->jobs);
    far_unlock(&self->lock);
    return any;
}

static void close_worker(void *argument)
{
    far_s3_worker *worker = argument;
    far_loop_cancel(worker->loop, &worker->serve);
    far_loop_cancel(worker->loop, &worker->tick);
    for (far_dlist *node; (node = far_dlist_pop(&worker->idle));)
        far_s3_connection_free(FAR_CONTAINER(node, far_s3_connection, node));
    far_s3_client_close(&worker->client);
}

static void do_nothing(void *argument)
{
    (void)argument;
}

void far_s3_scheduler_destroy(far_s3_scheduler *self)
{
    for (uint64_t until = far_now() + CLOSING_TIMEOUT; has_jobs(self); far_nap(FAR_MILLISECOND))
        if (far_now() > until) {
            atomic_store(&self->closing, true);
            far_lock(&self->lock);
            unlock(self, NULL, &(chores){.reviews = true});
        }
    /* A worker that has just ended the last job may still be about to wake another. */
    for (unsigned i = 0; i < self->worker_count; i++)
        far_loop_call(self->workers[i].loop, do_nothing, NULL);
    for (unsigned i = 0; i < self->worker_count; i++) {
        far_loop_call(self->workers[i].loop, close_worker, &self->workers[i]);
        far_loop_destroy(self->workers[i].loop);
    }
    free(self);
}
