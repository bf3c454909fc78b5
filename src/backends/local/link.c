/* Opening, losing and closing a link, and the messages on its connection. */
#include "backends/local/link.h"

#include "backends/local/cuda_fabric.h"
#include "backends/local/cuda_pull.h"
#include "backends/local/share.h"
#include "base/clock.h"
#include "core/link.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>

/* The owner's liveness word is polled, because a dying process closes its sockets only after it has
 * freed its memory, which can take seconds. */
#define PULSE_PERIOD (100 * FAR_MILLISECOND)

/* The index of the submission time in a chunk's scratch space. */
enum { SUBMITTED_AT = 1 };

/* ---- Chunks ---- */

far_status far_local_link_enter(far_local_link *link, const far_chunk *chunk)
{
    far_end *end = &link->end;
    far_read_lock(&end->use);
    if (end->up && far_chunk_generation(chunk) == link->generation)
        return FAR_OK;
    bool revoked = link->revoked;
    far_read_unlock(&end->use);
    return far_end_explain_loss(end, revoked);
}

static bool is_racing(const far_chunk *chunk)
{
    return chunk->flags & FAR_CHUNK_LARGE && chunk->kind <= FAR_CHUNK_WRITE &&
           far_way_of(chunk) < FAR_WAY_RELAY && far_path_of(far_way_of(chunk)) != FAR_PATH_MAPPED &&
           chunk->bytes >= chunk->blocks * FAR_CMA_THRESHOLD;
}

void far_local_hand_back(far_local_link *link, far_chunk *chunk, far_status status)
{
    if (status == FAR_OK && is_racing(chunk))
        far_race_note(far_race_of(link, chunk->kind), far_way_of(chunk) == FAR_WAY_RING,
                      chunk->bytes, chunk->scratch[SUBMITTED_AT].number, far_now());
    if (status == FAR_REQUEST_DENIED)
        far_chunk_reroute(chunk);
    else if (status != FAR_PENDING)
        far_chunk_done(chunk, status);
}

void far_local_submit(void *context, far_chunk *chunk)
{
    far_local_link *link = context;
    far_way way = far_way_of(chunk);
    far_status status;
    if (is_racing(chunk))
        chunk->scratch[SUBMITTED_AT].number = far_now();
    if (way == FAR_WAY_SELF) {
        status = far_local_copy_within(chunk);
    } else if (way == FAR_WAY_FABRIC_PULL) {
        status = far_fabric_submit(link, chunk);
    } else if (link->routes[FAR_WAY_SELF] && way >= FAR_WAY_GPU_PULL) {
        status = far_cuda_pull(link, chunk);
    } else if ((status = far_local_link_enter(link, chunk)) == FAR_OK) {
        if (way == FAR_WAY_MAPPED_READ || way == FAR_WAY_CMA_READ)
            status = far_local_pull(link, chunk);
        else if (way >= FAR_WAY_GPU_PULL)
            status = far_cuda_pull(link, chunk);
        else if (chunk->flags & FAR_CHUNK_UNCONFIRMED)
            status = far_spool_write(&link->end, chunk->message, chunk->bytes);
        else
            status = far_local_request(link, chunk);
        far_read_unlock(&link->end.use);
    }
    far_local_hand_back(link, chunk, status);
}

void far_local_park(far_local_link *link, far_chunk *chunk)
{
    chunk->next = link->parked;
    link->parked = chunk;
    far_local_keep_pulse(link);
}

void far_local_unpark(far_local_link *link)
{
    far_lock(&link->end.lock);
    far_chunk *chunks = link->parked;
    link->parked = NULL;
    far_unlock(&link->end.lock);
    for (far_chunk *next; chunks; chunks = next) {
        next = chunks->next;
        far_chunk_retry(chunks);
    }
}

/* ---- Losing a connection ---- */

/* The caller holds `use` to write, and this function releases it. Returns the link's chunks. */
static far_chunk *disconnect_and_unlock(far_local_link *link, unsigned *unsettled)
{
    far_end *end = &link->end;
    link->revoked = far_end_is_revoked(end);
    far_end_stop(end);
    far_chunk *chunks = far_local_abandon_requests(link, unsettled);
    far_end_unmap(end);
    far_write_unlock(&end->use);
    return chunks;
}

/* An owner that may still be serving this connection stops before it welcomes the next one. If a
 * request is in doubt, no later transfer may begin on any path until then. */
static void finish_losing(far_task *task)
{
    far_local_link *link = FAR_CONTAINER(task, far_local_link, ending);
    if (!far_end_try_lock_idle(&link->end)) {
        far_loop_defer(link->end.local->loop, task, FAR_END_RETRY_PAUSE);
        return;
    }
    unsigned unsettled = 0;
    far_chunk *chunks = disconnect_and_unlock(link, &unsettled);
    bool in_doubt = unsettled;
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
    while (unsettled-- > 0)
        far_link_settle(link->link);
    far_link_changed(link->link);
}

/* An end of input does not prove that the owner has closed its socket, since either side may have
 * shut down just one direction. */
static bool owner_has_closed(const far_end *end)
{
    struct pollfd socket = {.fd = end->watch.descriptor};
    return poll(&socket, 1, 0) > 0 && socket.revents & POLLHUP;
}

/* Tears the connection down. The next transfer dials again, and so learns what has become of the
 * peer. */
static void lose(far_local_link *link, far_status status)
{
    far_end *end = &link->end;
    far_error_keep(&link->loss, status == FAR_ERR_PEER_LOST
                                    ? far_end_explain_loss(end, far_end_is_revoked(end))
                                    : status);
    far_log(FAR_LOG_DEBUG, "%s", link->loss.message);
    link->dial.died = end->life && !far_life_goes_on(end->life);
    link->owner_stopped = link->dial.died || owner_has_closed(end);
    far_local_reap(link);

    /* Once `closed` is set, no thread begins anything on the connection. */
    uint32_t open = FAR_OK;
    atomic_compare_exchange_strong(&end->lane->closed, &open, FAR_ERR_PEER_LOST);
    finish_losing(&link->ending);
}

static bool is_ending(const far_local_link *link)
{
    return link->loss.status != FAR_OK;
}

void far_local_take_pulse(far_local_link *link)
{
    far_loop_defer(link->end.local->loop, &link->pulse, 0);
}

void far_local_keep_pulse(far_local_link *link)
{
    if (!atomic_load(&link->pulsing) && !atomic_exchange(&link->pulsing, true))
        far_loop_defer(link->end.local->loop, &link->pulse, PULSE_PERIOD);
}

static void run_pulse(far_task *task)
{
    far_local_link *link = FAR_CONTAINER(task, far_local_link, pulse);
    far_end *end = &link->end;
    if (end->up && !is_ending(link) && end->life && !far_life_goes_on(end->life))
        lose(link, FAR_ERR_PEER_LOST);
    far_lock(&end->lock);
    link->pulsing = false;
    if (link->posted || link->parked)
        far_local_keep_pulse(link);
    far_unlock(&end->lock);
    /* A request that failed before it was posted has freed its room without unparking any chunk. */
    far_local_unpark(link);
    if (atomic_load(&end->vanished_at))
        far_link_changed(link->link); /* a read may be waiting to see whether the owner dies */
}

/* ---- Messages ---- */

/* Denies `mapped` if an allocation could not be shared. A stale key is no reason for that: the
 * chunk that needed the allocation finds it out itself. */
static void note_loan(far_local_link *link, far_status status)
{
    if (status == FAR_OK || status == FAR_ERR_STALE)
        return;
    far_log(FAR_LOG_INFO, "an allocation cannot be shared with '%s': %s", link->end.name,
            far_status_name(status));
    atomic_store(&link->mapped_denied, true);
}

static far_status handle(far_end *end, const far_parcel *parcel)
{
    far_local_link *link = FAR_CONTAINER(end, far_local_link, end);
    const far_message *message = &parcel->message;
    far_status status = message->status == FAR_OK ? FAR_OK : far_status_of_peer(message->status);
    switch (message->type) {
    case FAR_MESSAGE_OFFER:
        note_loan(link, status == FAR_OK ? far_share_borrow(end, parcel) : status);
        far_lock(&end->lock);
        far_table_remove(&link->wanted, message->loan.allocation);
        far_unlock(&end->lock);
        break;
    case FAR_MESSAGE_TAKEN:
        note_loan(link, status);
        far_lock(&end->lock);
        far_share_note_taken(end, message);
        far_unlock(&end->lock);
        break;
    case FAR_MESSAGE_FORGET:
        far_share_forget(end, message->loan.allocation);
        return FAR_OK;
    default:
        FAR_TRY(far_cuda_handle(end, parcel));
    }
    far_local_unpark(link);
    return FAR_OK;
}

static void on_import_settled(far_end *end)
{
    far_local_unpark(FAR_CONTAINER(end, far_local_link, end));
}

static void on_socket(far_watch *watch, uint32_t events)
{
    far_local_link *link = FAR_CONTAINER(watch, far_local_link, end.watch);
    if (!link->end.up) {
        far_local_dial_advance(link);
        return;
    }
    /* A late message to the owner has caused the socket to be watched again. */
    if (is_ending(link))
        return;
    far_status status = far_end_exchange(&link->end, events, handle);
    if (status != FAR_OK) {
        lose(link, status);
        return;
    }
    atomic_store(&link->end.lane->initiator.rung, 0);
    far_local_reap(link);
}

/* ---- Opening and closing ---- */

far_status far_local_link_open(void *state, far_link *core_link, void **context)
{
    far_local *local = state;
    far_local_link *link = calloc(1, sizeof *link);
    if (!link)
        return FAR_FAIL_MEMORY("a link");
    far_end_init(&link->end, local, far_link_identity(core_link)->name, on_socket);
    link->end.cuda.settled = on_import_settled;
    link->link = core_link;
    link->dial.task.run = far_local_dial_run;
    link->pulse.run = run_pulse;
    link->ending.run = finish_losing;
    for (size_t i = 0; i < FAR_COUNT(link->races); i++)
        far_race_init(&link->races[i], 32 * FAR_MIB);

    size_t length = 0;
    const void *address = far_link_address(core_link, &length);
    far_whereabouts there;
    link->same_host = far_whereabouts_parse(address, length, &there) &&
                      memcmp(there.host, local->rendezvous.here.host, sizeof there.host) == 0;
    far_status status = FAR_OK;
    for (far_way way = 0; way < FAR_WAYS && status == FAR_OK && far_link_is_self(core_link); way++)
        if (way == FAR_WAY_SELF || way >= FAR_WAY_GPU_PULL)
            status = far_local_make_route(link, way, &link->routes[way]);
    if (status != FAR_OK) {
        free(link);
        return status;
    }
    *context = link;
    return FAR_OK;
}

static void close_on_loop(void *context)
{
    far_local_link *link = context;
    unsigned unsettled = 0;
    far_loop_recall(link->end.local->loop, &link->dial.task);
    far_loop_recall(link->end.local->loop, &link->pulse);
    far_loop_recall(link->end.local->loop, &link->ending);
    far_end_lock_idle(&link->end);
    (void)disconnect_and_unlock(link, &unsettled); /* no chunk is in flight */
}

void far_local_link_close(void *context)
{
    far_local_link *link = context;
    far_lock(&link->end.lock);
    bool dialled = link->dial.begun_at;
    far_unlock(&link->end.lock);
    if (dialled)
        far_loop_call(link->end.local->loop, close_on_loop, link);
    else
        far_cuda_drain(&link->end); /* a copy thread may be on its way out of the last GPU copy */
    if (link->fabric)
        far_fabric_close(link);
    free(link);
}
