/* Opening, losing and closing a link, and the messages on its connection. */
#include "backends/shm/link.h"

#include "backends/shm/gpu_ipc/fabric.h"
#include "backends/shm/gpu_ipc/pull.h"
#include "backends/shm/share.h"

#include <farcopy/backend/clock.h>

#include <poll.h>
#include <stdlib.h>
#include <string.h>

/* The owner's liveness word is polled, because a dying process closes its sockets only after it has
 * freed its memory, which can take seconds. */
#define LIVENESS_PERIOD (100 * FAR_MILLISECOND)

/* The index of the submission time in a chunk's scratch space. */
enum { SUBMITTED_AT = 1 };

/* ---- Chunks ---- */

far_status far_shm_link_enter(far_shm_link *link, const far_chunk *chunk)
{
    far_shm_endpoint *endpoint = &link->endpoint;
    far_read_lock(&endpoint->use);
    if (endpoint->up && far_chunk_generation(chunk) == link->generation)
        return FAR_OK;
    bool revoked = link->revoked;
    far_read_unlock(&endpoint->use);
    return far_shm_endpoint_explain_loss(endpoint, revoked);
}

static bool is_timed(const far_chunk *chunk)
{
    return chunk->flags & FAR_CHUNK_LARGE && chunk->kind <= FAR_CHUNK_WRITE &&
           far_shm_method_of(chunk) < FAR_METHOD_RELAY &&
           far_shm_path_of(far_shm_method_of(chunk)) != FAR_PATH_MAPPED &&
           chunk->bytes >= chunk->blocks * FAR_CMA_THRESHOLD;
}

static void count_for_owner(far_shm_endpoint *endpoint, const far_chunk *chunk)
{
    far_read_lock(&endpoint->use);
    if (endpoint->up && endpoint->queue)
        atomic_fetch_add_explicit(&endpoint->queue->bytes_moved[chunk->kind == FAR_CHUNK_WRITE],
                                  chunk->bytes, memory_order_relaxed);
    far_read_unlock(&endpoint->use);
}

void far_shm_hand_back(far_shm_link *link, far_chunk *chunk, far_status status)
{
    if (status == FAR_OK && chunk->kind <= FAR_CHUNK_WRITE)
        count_for_owner(&link->endpoint, chunk);
    if (status == FAR_OK && is_timed(chunk))
        far_tuner_record(far_shm_tuner_of(link, chunk->kind),
                         far_shm_method_of(chunk) == FAR_METHOD_RING, chunk->bytes,
                         chunk->scratch[SUBMITTED_AT].number, far_now());
    if (status == FAR_REQUEST_DENIED)
        far_chunk_reroute(chunk);
    else if (status != FAR_PENDING)
        far_chunk_done(chunk, status);
}

void far_shm_submit(void *context, far_chunk *chunk)
{
    far_shm_link *link = context;
    far_shm_method method = far_shm_method_of(chunk);
    far_status status;
    if (is_timed(chunk))
        chunk->scratch[SUBMITTED_AT].number = far_now();
    if (method == FAR_METHOD_SELF) {
        status = far_shm_pull(link, chunk);
    } else if (method == FAR_METHOD_FABRIC_PULL) {
        status = far_fabric_submit(link, chunk);
    } else if (link->routes[FAR_METHOD_SELF] && method >= FAR_METHOD_GPU_PULL) {
        status = far_gpu_ipc_pull(link, chunk, (far_cursor){0});
    } else if ((status = far_shm_link_enter(link, chunk)) == FAR_OK) {
        if (method == FAR_METHOD_MAPPED_READ || method == FAR_METHOD_CMA_READ)
            status = far_shm_pull(link, chunk);
        else if (method >= FAR_METHOD_GPU_PULL)
            status = far_gpu_ipc_pull(link, chunk, (far_cursor){0});
        else if (chunk->flags & FAR_CHUNK_UNCONFIRMED)
            status = far_spool_write(&link->endpoint, chunk->message, chunk->bytes);
        else
            status = far_shm_post_request(link, chunk);
        far_read_unlock(&link->endpoint.use);
    }
    far_shm_hand_back(link, chunk, status);
}

void far_shm_park(far_shm_link *link, far_chunk *chunk)
{
    chunk->next = link->parked;
    link->parked = chunk;
    far_shm_watch_liveness(link);
}

void far_shm_unpark(far_shm_link *link)
{
    far_lock(&link->endpoint.lock);
    far_chunk *chunks = link->parked;
    link->parked = NULL;
    far_unlock(&link->endpoint.lock);
    for (far_chunk *next; chunks; chunks = next) {
        next = chunks->next;
        far_chunk_retry(chunks);
    }
}

/* ---- Losing a connection ---- */

/* The caller holds `use` to write, and this function releases it. Returns the link's chunks. */
static far_chunk *disconnect_and_unlock(far_shm_link *link, unsigned *blocking)
{
    far_shm_endpoint *endpoint = &link->endpoint;
    link->revoked = far_shm_endpoint_is_revoked(endpoint);
    far_shm_endpoint_stop(endpoint);
    far_chunk *chunks = far_shm_abandon_requests(link, blocking);
    far_shm_endpoint_unmap(endpoint);
    far_write_unlock(&endpoint->use);
    return chunks;
}

/* An owner that may still be serving this connection stops before it welcomes the next one. If a
 * request is in doubt, no later transfer may begin on any path until then. */
static void finish_teardown(far_task *task)
{
    far_shm_link *link = FAR_CONTAINER(task, far_shm_link, teardown);
    if (!far_shm_endpoint_try_lock_idle(&link->endpoint)) {
        far_loop_defer(link->endpoint.shm->loop, task, FAR_ENDPOINT_RETRY_PAUSE);
        return;
    }
    unsigned blocking = 0;
    far_chunk *chunks = disconnect_and_unlock(link, &blocking);
    bool in_doubt = blocking;
    for (const far_chunk *chunk = chunks; chunk; chunk = chunk->next)
        in_doubt |= chunk->kind != FAR_CHUNK_READ;
    if (in_doubt && !link->owner_stopped)
        far_link_require_connection(link->link);

    for (far_chunk *next; chunks; chunks = next) {
        next = chunks->next;
        far_status status = far_error_raise(&link->loss);
        bool known = link->owner_stopped || chunks->kind == FAR_CHUNK_READ;
        far_chunk_done(chunks, known ? status : FAR_ERR_UNKNOWN_OUTCOME);
    }
    link->loss.status = FAR_OK;
    while (blocking-- > 0)
        far_link_unblock_transfers(link->link);
    far_link_changed(link->link);
}

/* An end of input does not prove that the owner has closed its socket, since either side may have
 * shut down just one direction. */
static bool owner_has_closed(const far_shm_endpoint *endpoint)
{
    struct pollfd socket = {.fd = endpoint->watch.descriptor};
    return poll(&socket, 1, 0) > 0 && socket.revents & POLLHUP;
}

/* Tears the connection down. The next transfer dials again, and so learns what has become of the
 * peer. */
static void begin_teardown(far_shm_link *link, far_status status)
{
    far_shm_endpoint *endpoint = &link->endpoint;
    far_error_keep(&link->loss, status == FAR_ERR_PEER_LOST
                                    ? far_shm_endpoint_explain_loss(
                                          endpoint, far_shm_endpoint_is_revoked(endpoint))
                                    : status);
    far_log(FAR_LOG_DEBUG, "%s", link->loss.message);
    link->dial.died = endpoint->life && !far_robust_mutex_owner_lives(endpoint->life);
    link->owner_stopped = link->dial.died || owner_has_closed(endpoint);
    far_shm_reap(link);

    /* Once `closed` is set, no thread begins anything on the connection. */
    uint32_t open = FAR_OK;
    atomic_compare_exchange_strong(&endpoint->queue->closed, &open, FAR_ERR_PEER_LOST);
    finish_teardown(&link->teardown);
}

static bool is_tearing_down(const far_shm_link *link)
{
    return link->loss.status != FAR_OK;
}

void far_shm_watch_liveness(far_shm_link *link)
{
    if (!atomic_load(&link->check_scheduled) && !atomic_exchange(&link->check_scheduled, true))
        far_loop_defer(link->endpoint.shm->loop, &link->liveness_check, LIVENESS_PERIOD);
}

static void run_liveness_check(far_task *task)
{
    far_shm_link *link = FAR_CONTAINER(task, far_shm_link, liveness_check);
    far_shm_endpoint *endpoint = &link->endpoint;
    if (endpoint->up && !is_tearing_down(link) && endpoint->life &&
        !far_robust_mutex_owner_lives(endpoint->life))
        begin_teardown(link, FAR_ERR_PEER_LOST);
    far_lock(&endpoint->lock);
    link->check_scheduled = false;
    if (link->posted || link->parked)
        far_shm_watch_liveness(link);
    far_unlock(&endpoint->lock);
    /* A request that failed before it was posted has freed its room without unparking any chunk. */
    far_shm_unpark(link);
    if (atomic_load(&endpoint->vanished_at))
        far_link_changed(link->link); /* a read may be waiting to see whether the owner dies */
}

/* ---- Messages ---- */

/* Denies `mapped` if an allocation could not be shared. A stale key is no reason for that: the
 * chunk that needed the allocation finds it out itself. */
static void note_share_status(far_shm_link *link, far_status status)
{
    if (status == FAR_OK || status == FAR_ERR_STALE)
        return;
    far_log(FAR_LOG_INFO, "an allocation cannot be shared with '%s': %s", link->endpoint.name,
            far_status_name(status));
    atomic_store(&link->mapped_denied, true);
}

static far_status handle(far_shm_endpoint *endpoint, far_shm_packet *packet)
{
    far_shm_link *link = FAR_CONTAINER(endpoint, far_shm_link, endpoint);
    const far_shm_message *message = &packet->message;
    far_status status = message->status == FAR_OK ? FAR_OK : far_status_of_peer(message->status);
    switch (message->type) {
    case FAR_MESSAGE_EXPORT:
        note_share_status(link,
                          status == FAR_OK ? far_shm_handle_export(endpoint, packet) : status);
        far_lock(&endpoint->lock);
        far_table_remove(&link->requested, message->export_info.allocation);
        far_unlock(&endpoint->lock);
        break;
    case FAR_MESSAGE_IMPORTED:
        note_share_status(link, status);
        far_lock(&endpoint->lock);
        far_shm_handle_imported(endpoint, message);
        far_unlock(&endpoint->lock);
        break;
    case FAR_MESSAGE_REVOKE_EXPORT:
        far_shm_handle_revoke_export(endpoint, message->export_info.allocation);
        return FAR_OK;
    default:
        FAR_TRY(far_gpu_ipc_handle(endpoint, packet));
    }
    far_shm_unpark(link);
    return FAR_OK;
}

static void unpark_after_share(far_shm_endpoint *endpoint)
{
    far_shm_unpark(FAR_CONTAINER(endpoint, far_shm_link, endpoint));
}

static void on_socket(far_watch *watch, uint32_t events)
{
    far_shm_link *link = FAR_CONTAINER(watch, far_shm_link, endpoint.watch);
    if (!link->endpoint.up) {
        far_shm_dial_advance(link);
        return;
    }
    /* A late message to the owner has caused the socket to be watched again. */
    if (is_tearing_down(link))
        return;
    far_status status = far_shm_endpoint_exchange(&link->endpoint, events, handle);
    if (status != FAR_OK) {
        begin_teardown(link, status);
        return;
    }
    atomic_store(&link->endpoint.queue->initiator.rung, 0);
    far_shm_reap(link);
}

/* ---- Opening and closing ---- */

far_status far_shm_link_open(void *state, far_link *core_link, void **context)
{
    far_shm *shm = state;
    far_shm_link *link = calloc(1, sizeof *link);
    if (!link)
        return FAR_FAIL_MEMORY("a link");
    far_shm_endpoint_init(&link->endpoint, shm, far_link_identity(core_link)->name, on_socket);
    link->endpoint.cuda.on_share_change = unpark_after_share;
    link->link = core_link;
    link->dial.task.run = far_shm_dial_run;
    link->liveness_check.run = run_liveness_check;
    link->teardown.run = finish_teardown;
    for (size_t i = 0; i < FAR_COUNT(link->tuners); i++)
        far_tuner_init(&link->tuners[i], 32 * FAR_MIB);

    size_t length = 0;
    const void *address = far_link_address(core_link, &length);
    far_shm_location there;
    link->same_host = far_shm_location_parse(address, length, &there) &&
                      memcmp(there.host, shm->rendezvous.here.host, sizeof there.host) == 0;
    far_status status = FAR_OK;
    for (far_shm_method method = 0;
         method < FAR_METHODS && status == FAR_OK && far_link_is_self(core_link); method++)
        if (method == FAR_METHOD_SELF || method >= FAR_METHOD_GPU_PULL)
            status = far_shm_make_route(link, method);
    if (status != FAR_OK) {
        free(link);
        return status;
    }
    *context = link;
    return FAR_OK;
}

static void close_on_loop(void *context)
{
    far_shm_link *link = context;
    unsigned blocking = 0;
    far_loop_cancel(link->endpoint.shm->loop, &link->dial.task);
    far_shm_dial_forget(link);
    far_loop_cancel(link->endpoint.shm->loop, &link->liveness_check);
    far_loop_cancel(link->endpoint.shm->loop, &link->teardown);
    far_shm_endpoint_lock_idle(&link->endpoint);
    (void)disconnect_and_unlock(link, &blocking); /* no chunk is in flight */
}

void far_shm_link_close(void *context)
{
    far_shm_link *link = context;
    far_lock(&link->endpoint.lock);
    bool dialled = link->dial.begun_at;
    far_unlock(&link->endpoint.lock);
    if (dialled)
        far_loop_call(link->endpoint.shm->loop, close_on_loop, link);
    else
        far_gpu_ipc_drain(
            &link->endpoint); /* a copy thread may be on its way out of the last GPU copy */
    if (link->fabric)
        far_fabric_close(link);
    free(link);
}
