/* Serves a connection's requests at the owner, mostly on its copy threads. */
#include "backends/shm/server.h"

#include "backends/shm/gpu_ipc/pull.h"
#include "backends/shm/job.h"

#include <farcopy/backend/backoff.h>
#include <farcopy/backend/clock.h>
#include <farcopy/backend/shared_memory.h>

#include <stdio.h>
#include <string.h>
#include <sys/socket.h>

#define POLLER_WAIT (3 * FAR_MICROSECOND)

/* An initiator that sleeps through a long write is woken once for this many answers. */
enum { ANSWERS_PER_DOORBELL = 16 };

/* Waking a thread takes as long as a GPU needs for a whole transfer, and between two transfers the
 * initiator has indices to copy. So after GPU work a serving thread spins this many times as
 * long. */
enum { GPU_SPIN_FACTOR = 8 };

/* The least time between two migrations of a thread to another processor. A migration takes tens of
 * microseconds, and gains nothing if all processors are busy. */
#define MIGRATION_INTERVAL (2 * FAR_MILLISECOND)

/* A request that a serving thread has taken. */
struct work {
    uint32_t number;
    far_shm_request *request;
    far_shm_request_header header; /* a copy, which the initiator cannot change */
    far_shm_layout layout;
};

/* ---- One request ---- */

static far_status check_header(const far_shm_endpoint *endpoint, const struct work *work)
{
    const far_shm_request_header *header = &work->header;
    uint64_t room =
        (endpoint->queue_units - work->number) * FAR_SHM_QUEUE_UNIT - sizeof(far_shm_request);
    bool pull = header->path == FAR_PATH_MAPPED || header->path == FAR_PATH_CMA ||
                header->path == FAR_PATH_CUDA;
    bool known = header->kind == FAR_CHUNK_NOTIFY || header->kind == FAR_CHUNK_CALL ||
                 (header->kind == FAR_CHUNK_WRITE && pull) ||
                 ((header->kind == FAR_CHUNK_READ || header->kind == FAR_CHUNK_WRITE) &&
                  header->path == FAR_PATH_RING);
    if (!known || header->keys > FAR_BATCH_REGIONS || header->views > FAR_BATCH_REGIONS ||
        work->layout.end > room)
        return FAR_FAIL(FAR_ERR_PROTOCOL, "the request is malformed");
    return FAR_OK;
}

static far_status authorize_regions(const far_shm_endpoint *endpoint, const struct work *work,
                                    far_region_table *table)
{
    for (table->count = 0; table->count < work->header.keys; table->count++) {
        uint64_t key;
        memcpy(&key, work->request->body + work->layout.keys + table->count * sizeof key,
               sizeof key);
        FAR_TRY(far_region_authorize(endpoint->shm->agent, key, (far_operation)work->header.kind,
                                     &table->regions[table->count]));
    }
    return FAR_OK;
}

static far_status pull(far_shm_endpoint *endpoint, const struct work *work, far_shm_job *job)
{
    far_region_view views[FAR_BATCH_REGIONS];
    const far_region_view *sources[FAR_BATCH_REGIONS];
    uint32_t count = work->header.views;
    memcpy(views, work->request->body + work->layout.views, count * sizeof *views);
    for (uint32_t i = 0; i < count; i++)
        sources[i] = &views[i];
    far_status status = far_shm_job_pull(job, endpoint, work->header.path, sources, count);
    if (status == FAR_REQUEST_DENIED)
        atomic_store(&endpoint->queue->cma_denial, atomic_load(&endpoint->cma_denial));
    if (status == FAR_PENDING)
        return FAR_FAIL(FAR_ERR_PROTOCOL, "the request names memory that was not exported");
    return status;
}

static far_status copy(far_shm_endpoint *endpoint, const struct work *work,
                       const far_region_table *regions)
{
    const far_shm_request_header *header = &work->header;
    far_shm_job job;
    far_shm_job_begin(&job, header->kind, header->flags, (const void *)work->request->body,
                      header->segments);
    FAR_TRY(far_shm_side_of_regions(&job.remote, regions));
    if (header->path != FAR_PATH_RING)
        return pull(endpoint, work, &job);
    far_shm_side_of_buffer(&job.local, work->request->body + work->layout.payload, header->payload);
    return far_shm_job_copy_payload(&job, endpoint);
}

static void answer(far_shm_server_connection *connection, const struct work *work,
                   far_status status);

static void finish_on_gpu(far_gpu_pull *pull, far_status status)
{
    struct work work = {pull->number, far_shm_queue_request(pull->endpoint->queue, pull->number),
                        .header = pull->header};
    answer(FAR_CONTAINER(pull->endpoint, far_shm_server_connection, endpoint), &work, status);
}

static far_status take_picks(far_gpu_pull *pull, const struct work *work)
{
    const uint32_t *indices = (const void *)(work->request->body + sizeof(far_picks));
    if (sizeof(far_picks) + 2 * sizeof *indices * pull->move.count > work->layout.keys)
        return FAR_FAIL(FAR_ERR_PROTOCOL, "the request has no room for its indices");
    const far_picks *given = (const void *)work->request->body;
    pull->picks.length = given->length;
    for (size_t side = 0; side < 2; side++) {
        far_pick_list *list = &pull->picks.lists[side];
        memcpy(list, &given->lists[side], offsetof(far_pick_list, runs));
        memcpy(list->runs, given->lists[side].runs,
               far_min(list->run_count, FAR_PICK_RUNS) * sizeof *list->runs);
        pull->move.indices[side] = indices + side * pull->move.count;
    }
    pull->move.picks = &pull->picks;
    return FAR_OK;
}

static far_status set_initiator_side(far_gpu_pull *pull, const struct work *work)
{
    const far_shm_request_header *header = &work->header;
    uint8_t *body = work->request->body;
    pull->move.count = header->segments;
    if (header->path == FAR_PATH_CUDA) {
        pull->move.segments = (const void *)body;
        if (header->flags & FAR_HEADER_PICKS)
            FAR_TRY(take_picks(pull, work));
        pull->source_count = header->views;
        memcpy(pull->views, body + work->layout.views, header->views * sizeof *pull->views);
        for (uint32_t i = 0; i < header->views; i++)
            pull->sources[i] = &pull->views[i];
        far_status status = far_gpu_pull_sources(pull);
        return status == FAR_PENDING ? far_gpu_pull_explain_no_import(pull) : status;
    }
    if (header->segments > FAR_GPU_PULL_SEGMENTS)
        return FAR_FAIL(FAR_ERR_PROTOCOL, "the request has too many segments");
    memcpy(pull->segments, body, header->segments * sizeof *pull->segments);
    return far_gpu_pull_payload(
        pull, header->kind == FAR_CHUNK_READ ? FAR_GPU_PULL_TO : FAR_GPU_PULL_FROM,
        body + work->layout.payload, header->payload);
}

/* Returns FAR_PENDING if the answer will follow. The pull does not need to stay inside the
 * session's gate, since revoking closes the connection, and that drains its pulls. */
static far_status start_on_gpu(far_shm_endpoint *endpoint, const struct work *work,
                               const far_region_table *regions)
{
    const far_shm_request_header *header = &work->header;
    far_gpu_pull *pull = NULL;
    FAR_TRY(far_gpu_pull_create(endpoint, header->kind, header->flags, &pull));
    pull->finish = finish_on_gpu;
    pull->number = work->number;
    pull->header = *header;
    far_status status = far_gpu_pull_regions(
        pull, header->kind == FAR_CHUNK_READ ? FAR_GPU_PULL_FROM : FAR_GPU_PULL_TO, regions);
    if (status == FAR_OK)
        status = set_initiator_side(pull, work);
    return far_gpu_pull_start(pull, status);
}

static bool needs_gpu(const far_shm_request_header *header, const far_region_table *regions)
{
    return header->path == FAR_PATH_CUDA ||
           (header->path == FAR_PATH_RING && regions->count &&
            far_region_view_of(regions->regions[0])->kind == FAR_KIND_GPU);
}

static far_status execute(far_shm_server_connection *connection, const struct work *work)
{
    const far_shm_request_header *header = &work->header;
    FAR_TRY(check_header(&connection->endpoint, work));
    uint8_t *payload = work->request->body + work->layout.payload;
    if (header->kind == FAR_CHUNK_NOTIFY)
        return far_session_notify(connection->session, header->number, header->floor, payload,
                                  header->payload);
    if (header->kind == FAR_CHUNK_CALL)
        return far_session_call(connection->session, payload, header->payload,
                                payload + header->payload, header->reply);
    FAR_TRY(far_session_enter(connection->session));
    far_region_table regions;
    far_status status = authorize_regions(&connection->endpoint, work, &regions);
    if (status == FAR_OK)
        status = needs_gpu(header, &regions) ? start_on_gpu(&connection->endpoint, work, &regions)
                                             : copy(&connection->endpoint, work, &regions);
    far_regions_leave(&regions);
    far_session_leave(connection->session);
    return status;
}

/* Returns whether the doorbell for the next queued request will do for this answer too. The caller
 * holds the endpoint's lock. */
static bool doorbell_can_wait(far_shm_server_connection *connection,
                              const far_shm_request_header *header)
{
    far_shm_queue *queue = connection->endpoint.queue;
    if (header->path == FAR_PATH_RING || header->flags & FAR_CHUNK_URGENT ||
        !far_shm_fifo_has_more(&queue->bulk, connection->bulk_taken))
        return false;
    uint32_t next = far_shm_fifo_peek(&queue->bulk, connection->bulk_taken);
    return next < connection->endpoint.queue_units &&
           far_shm_queue_request(queue, next)->header.transfer == header->transfer &&
           ++connection->answers_since_doorbell < ANSWERS_PER_DOORBELL;
}

/* A small transfer may be answered before its caller has got from posting to waiting. Letting it
 * get there takes less time than a doorbell, which would also wake a third thread. */
static bool poller_comes(const far_shm_server_connection *connection)
{
    const far_shm_endpoint *endpoint = &connection->endpoint;
    uint64_t until = 0;
    while (!atomic_load(&endpoint->queue->initiator.pollers)) {
        uint64_t now = far_now();
        until = until ? until : now + POLLER_WAIT;
        if (now >= until || far_shm_has_urgent(connection) ||
            endpoint->shm->settings->spin == FAR_OFF)
            return false;
    }
    return true;
}

static void answer(far_shm_server_connection *connection, const struct work *work,
                   far_status status)
{
    far_shm_endpoint *endpoint = &connection->endpoint;
    if (status != FAR_OK)
        (void)snprintf((char *)work->request->body, FAR_MESSAGE_BYTES, "%s", far_last_error());
    atomic_store_explicit(&work->request->status, status, memory_order_relaxed);

    far_lock(&endpoint->lock);
    bool wake = status != FAR_OK || !doorbell_can_wait(connection, &work->header);
    if (wake)
        connection->answers_since_doorbell = 0;
    far_shm_fifo_put(&endpoint->queue->answers, &connection->answers_put, work->number);
    far_unlock(&endpoint->lock);
    bool small = work->header.flags & FAR_CHUNK_URGENT && work->header.kind != FAR_CHUNK_CALL;
    if (wake && !(small && poller_comes(connection)))
        far_shm_ring_doorbell(endpoint, &endpoint->queue->initiator);
}

/* ---- The FIFOs ---- */

bool far_shm_has_urgent(const far_shm_server_connection *connection)
{
    return far_shm_fifo_has_more(&connection->endpoint.queue->urgent, connection->urgent_taken);
}

static bool has_bulk(const far_shm_server_connection *connection)
{
    return far_shm_fifo_has_more(&connection->endpoint.queue->bulk, connection->bulk_taken);
}

/* The caller holds the endpoint's lock, and an urgent request is queued. */
static bool next_is_call(const far_shm_server_connection *connection)
{
    far_shm_queue *queue = connection->endpoint.queue;
    uint32_t next = far_shm_fifo_peek(&queue->urgent, connection->urgent_taken);
    if (next >= connection->endpoint.queue_units)
        return false;
    const far_shm_request *request = far_shm_queue_request(queue, next);
    far_shm_request_prefetch(request);
    return request->header.kind == FAR_CHUNK_CALL;
}

enum scope { CALLS, URGENT, BULK_TOO };

static bool take(far_shm_server_connection *connection, enum scope scope, uint32_t *number)
{
    far_shm_queue *queue = connection->endpoint.queue;
    far_lock(&connection->endpoint.lock);
    bool urgent = far_shm_has_urgent(connection);
    bool any = urgent ? scope != CALLS || next_is_call(connection)
                      : scope == BULK_TOO && has_bulk(connection);
    if (any) {
        _Atomic uint32_t *taken = urgent ? &connection->urgent_taken : &connection->bulk_taken;
        *number = far_shm_fifo_peek(urgent ? &queue->urgent : &queue->bulk, *taken);
        atomic_store_explicit(taken, *taken + 1, memory_order_relaxed);
    }
    far_unlock(&connection->endpoint.lock);
    return any;
}

static void schedule_serving(far_shm_server_connection *connection)
{
    far_refs_hold(&connection->refs);
    if (!far_task_schedule(connection->endpoint.shm->agent, &connection->task))
        far_shm_server_connection_drop(connection);
}

static bool initiator_copies_too(const far_shm_request_header *header)
{
    return header->path == FAR_PATH_RING && !(header->flags & FAR_HEADER_RELAYED);
}

/* Moves this thread off the initiator's processor. Two threads that wake each other in turns are
 * apt to be kept on one processor while another idles, above all in a virtual machine on a busy
 * host. */
static void leave_initiators_processor(const far_shm_request_header *header)
{
    static _Thread_local uint64_t moved_at;
    if (!initiator_copies_too(header) || header->flags & FAR_CHUNK_URGENT ||
        header->processor != (uint32_t)sched_getcpu() || far_now() - moved_at < MIGRATION_INTERVAL)
        return;
    far_thread_move_away(pthread_self());
    moved_at = far_now();
}

/* Returns the most threads that should serve the connection. An initiator that copies too needs its
 * half of the processors. */
static unsigned threads_for(const far_shm_server_connection *connection,
                            const far_shm_request_header *header)
{
    unsigned threads = (unsigned)connection->endpoint.shm->settings->threads;
    if (header->path == FAR_PATH_CUDA && !connection->endpoint.cuda.staging)
        return 1;
    return initiator_copies_too(header) ? (threads + 1) / 2 : threads;
}

/* Claims the request whose number the caller has checked to lie in the arena. Returns
 * FAR_ERR_CANCELLED if the initiator has cancelled it first. */
static far_status claim(const far_shm_endpoint *endpoint, struct work *work)
{
    work->request = far_shm_queue_request(endpoint->queue, work->number);
    far_shm_request_prefetch(work->request);
    uint32_t posted = FAR_REQUEST_POSTED;
    bool claimed =
        atomic_compare_exchange_strong(&work->request->state, &posted, FAR_REQUEST_CLAIMED);
    work->header = *(const volatile far_shm_request_header *)&work->request->header;
    work->layout = far_shm_layout_of(&work->header);
    return claimed ? FAR_OK : far_fail(FAR_ERR_CANCELLED, "it was withdrawn");
}

far_status far_shm_serve_attached(far_shm_server_connection *connection,
                                  const far_shm_packet *packet)
{
    const far_attachment *attachment = &packet->message.attachment;
    if (attachment->request >= connection->endpoint.queue_units)
        return FAR_FAIL(FAR_ERR_PROTOCOL, "a request lies outside the shared queue");
    struct work work = {.number = (uint32_t)attachment->request};
    void *message = NULL;
    far_status status = claim(&connection->endpoint, &work);
    if (status == FAR_OK)
        status = far_attachment_map(packet, &message);
    if (status == FAR_OK)
        status = far_session_notify(connection->session, work.header.number, work.header.floor,
                                    message, attachment->length);
    far_shared_unmap(message, attachment->length);
    work.header.flags = FAR_CHUNK_URGENT;
    answer(connection, &work, status);
    return FAR_OK;
}

/* Returns false if there was nothing to serve. The caller holds `use`, and the endpoint is up. */
static bool serve_one(far_shm_server_connection *connection, enum scope scope)
{
    far_shm_endpoint *endpoint = &connection->endpoint;
    struct work work;
    if (!take(connection, scope, &work.number))
        return false;
    if (work.number >= endpoint->queue_units) {
        /* The loop then closes the connection. */
        (void)shutdown(endpoint->watch.descriptor, SHUT_RD);
        return false;
    }
    far_status status = claim(endpoint, &work);
    if (scope == BULK_TOO && has_bulk(connection) &&
        connection->serving_threads < threads_for(connection, &work.header))
        schedule_serving(connection);
    leave_initiators_processor(&work.header);
    if (status == FAR_OK)
        status = execute(connection, &work);
    if (status != FAR_PENDING)
        answer(connection, &work, status);
    return true;
}

bool far_shm_serve_call(far_shm_server_connection *connection)
{
    return serve_one(connection, CALLS);
}

static void count_serving_threads(far_shm_server_connection *connection, int change)
{
    far_lock(&connection->endpoint.lock);
    unsigned serving_threads = connection->serving_threads + (unsigned)change;
    atomic_store_explicit(&connection->serving_threads, serving_threads, memory_order_relaxed);
    atomic_store(&connection->endpoint.queue->owner.pollers, serving_threads);
    far_unlock(&connection->endpoint.lock);
}

/* Spins until a request arrives, and returns false if the thread should stop serving. Only the last
 * serving thread spins, or all of them while GPU copies have staging work. None spins once other
 * work waits for a thread. */
static bool await_request(far_shm_server_connection *connection, far_agent *agent, uint64_t spin)
{
    far_backoff backoff = far_backoff_for_polling(spin);
    for (unsigned factor = 1;;) {
        far_poll polled = far_gpu_ipc_poll(&connection->endpoint);
        factor = polled == FAR_POLL_LATER ? factor : GPU_SPIN_FACTOR;
        if (far_task_should_yield(agent))
            return false;
        if (far_shm_has_urgent(connection) || has_bulk(connection))
            return true;
        if (connection->serving_threads > 1 && !connection->endpoint.cuda.staging)
            return false;
        uint64_t now = far_now();
        if (polled == FAR_POLL_WORKED)
            far_backoff_reset(&backoff);
        else if (polled == FAR_POLL_NEEDED)
            far_backoff_pause(&backoff, now);
        else if (far_backoff_waited(&backoff, now) < factor * far_agent_spin(agent))
            far_relax();
        else
            return false;
    }
}

/* The backend may be closed once the endpoint is down, so this function touches the backend only
 * while the endpoint is up. */
void far_shm_serve(far_task *task)
{
    far_shm_server_connection *connection = FAR_CONTAINER(task, far_shm_server_connection, task);
    far_shm_endpoint *endpoint = &connection->endpoint;
    count_serving_threads(connection, 1);
    for (bool more = true; more;) {
        far_read_lock(&endpoint->use);
        more = endpoint->up;
        far_agent *agent = more ? endpoint->shm->agent : NULL;
        uint64_t spin = more ? far_or_zero(endpoint->shm->settings->spin) : 0;
        if (more)
            serve_one(connection, BULK_TOO);
        far_read_unlock(&endpoint->use);
        more = more && await_request(connection, agent, spin);
    }

    count_serving_threads(connection, -1);
    far_read_lock(&endpoint->use);
    if (endpoint->up && (far_shm_has_urgent(connection) || has_bulk(connection) ||
                         (!connection->serving_threads && endpoint->cuda.pulling)))
        schedule_serving(connection);
    far_read_unlock(&endpoint->use);
    far_shm_server_connection_drop(connection);
}

/* One urgent request is served directly on the loop, which saves waking a second thread. */
void far_shm_server_wake(far_shm_server_connection *connection)
{
    atomic_store(&connection->endpoint.queue->owner.rung, 0);
    bool served = serve_one(connection, URGENT);
    bool more = far_shm_has_urgent(connection) || has_bulk(connection) ||
                (served && connection->endpoint.cuda.pulling);
    if (more || (served && far_agent_spin(connection->endpoint.shm->agent)))
        schedule_serving(connection);
}
