#include "core/outbox.h"

#include "core/agent.h"
#include "core/outbox_state.h"
#include "core/transfer.h"

#include <farcopy/backend/clock.h>
#include <farcopy/backend/crypto.h>
#include <farcopy/backend/loop.h>

#include <stdlib.h>

/* While receipts show no progress, the pause between them doubles up to this. */
#define LONGEST_PAUSE (250 * FAR_MILLISECOND)

/* A silent peer is waited for without limit. A peer counts as gone once it has refused every
 * connection for REFUSAL_LIMIT, or was removed and has been silent for REMOVED_LIMIT. */
#define REFUSAL_LIMIT (5 * FAR_SECOND)
#define REMOVED_LIMIT (3600 * FAR_SECOND)

/* These limit how long a caller waits for its notification to reach a connection, and for room.
 * They count from the peer's last progress. */
#define SEND_WAIT (5 * FAR_MILLISECOND)
#define ROOM_WAIT (100 * FAR_MILLISECOND)

#define PIECE_BYTES (FAR_MAX_UNCONFIRMED - FAR_PIECE_HEADER_BYTES)
#define NO_SEND_LIMIT (UINT64_C(1) << 62)

enum { STEPS_ON_A_LOOP = 64 };

static bool is_empty(const far_outbox *outbox)
{
    return far_send_buffer_empty(&outbox->buffer);
}

static uint64_t floor_of(const far_outbox *outbox)
{
    return far_send_buffer_floor(&outbox->buffer);
}

/* The log only warns if some notifications were never sent or a receipt showed a gap: what has
 * reached a connection has most likely arrived. */
void far_outbox_give_up(far_outbox *outbox, const far_peer *peer, const char *cause)
{
    size_t count = far_send_buffer_confirm(&outbox->buffer, outbox->buffer.end);
    if (count)
        far_log(outbox->furthest < outbox->buffer.end || outbox->misses ? FAR_LOG_WARN
                                                                        : FAR_LOG_INFO,
                "%zu notifications to '%s' may not have arrived: %s", count, peer->name, cause);
    outbox->lost |= count > 0;
}

/* ---- The outbox's own transfers; under the lock, which is released during a post ---- */

void far_outbox_wake_waiters(far_outbox *outbox)
{
    atomic_fetch_add_explicit(&outbox->changes, 1, memory_order_relaxed);
    if (outbox->waiters)
        far_futex_wake(&outbox->changes, INT32_MAX);
}

static void note_progress(far_outbox *outbox)
{
    outbox->progress_at = far_now();
}

static void keep_error(far_outbox *outbox, far_status status, uint64_t metadata_epoch)
{
    far_error_keep(&outbox->error, status);
    outbox->error_metadata_epoch = metadata_epoch;
}

/* A refusal of metadata that has been replaced since says nothing about a newer notification. */
static void fail_piece(far_outbox *outbox, far_status status, uint64_t metadata_epoch)
{
    keep_error(outbox, status, metadata_epoch);
    if (status != FAR_ERR_REVOKED || metadata_epoch == atomic_load(&outbox->peer->metadata_epoch))
        outbox->failed_pieces++;
    outbox->halted = true;
    outbox->due = far_now();
    far_send_buffer_seek(&outbox->buffer, floor_of(outbox));
}

static void fail_request(far_outbox *outbox, far_status status, uint64_t metadata_epoch)
{
    uint64_t now = far_now();
    keep_error(outbox, status, metadata_epoch);
    outbox->failing_since = outbox->failures++ ? outbox->failing_since : now;
    bool revoked =
        status == FAR_ERR_REVOKED && metadata_epoch == atomic_load(&outbox->peer->metadata_epoch);
    bool final = revoked || status == FAR_ERR_STALE ||
                 (status == FAR_ERR_TIMEOUT && outbox->lingering) ||
                 now - outbox->failing_since >= REFUSAL_LIMIT;
    outbox->refusing = final || outbox->failures > 1;
    if (final)
        far_outbox_give_up(outbox, outbox->peer, outbox->error.message);
    outbox->due = is_empty(outbox) ? 0 : now + outbox->pause;
    outbox->pause = far_min(2 * outbox->pause, LONGEST_PAUSE);
}

/* Posts one of the outbox's own transfers. `status` is the result of making that transfer. */
static far_status post(far_outbox *outbox, far_status status, far_transfer *made,
                       far_transfer **place)
{
    FAR_TRY(status);
    made->outbox = outbox;
    made->timeout = FAR_OFF;
    made->deadline = outbox->lingering ? REMOVED_LIMIT : FAR_OFF;
    far_unlock(&outbox->lock);
    status = far_transfer_post(made);
    far_lock(&outbox->lock);
    if (status == FAR_OK)
        *place = made;
    else
        far_transfer_recycle(made);
    return status;
}

static void send_piece(far_outbox *outbox)
{
    far_transfer *made = NULL;
    size_t most =
        FAR_PIECE_HEADER_BYTES + far_min(outbox->buffer.end - outbox->buffer.sent, PIECE_BYTES);
    far_status status = far_transfer_create_message(outbox->peer, most, &made);
    if (status == FAR_OK) {
        far_writer writer = {.buffer = (uint8_t *)made->notification, .capacity = most};
        far_piece_header header = {outbox->stream, floor_of(outbox), outbox->buffer.sent};
        far_piece_header_write(&writer, &header);
        outbox->piece_start = header.offset;
        outbox->piece_end = far_send_buffer_read(&outbox->buffer, &writer);
        made->notification_length = writer.used;
    }
    if ((status = post(outbox, status, made, &outbox->piece)) != FAR_OK)
        fail_piece(outbox, status, 0);
}

static void post_receipt_request(far_outbox *outbox)
{
    uint8_t message[FAR_RECEIPT_REQUEST_BYTES];
    far_receipt_request_write(message, outbox->stream, floor_of(outbox));
    far_call call = {.head = message,
                     .head_length = sizeof message,
                     .reply = outbox->receipt,
                     .reply_length = sizeof outbox->receipt,
                     .repeatable = true};
    far_transfer *made = NULL;
    outbox->expected = outbox->buffer.sent;
    outbox->due = 0;
    far_status status = far_call_make(outbox->peer, &call, &made);
    if ((status = post(outbox, status, made, &outbox->request)) != FAR_OK)
        fail_request(outbox, status, 0);
}

static bool has_ended(const far_transfer *transfer)
{
    return transfer && far_transfer_state(transfer) == FAR_STATE_ENDED;
}

static far_status collect(far_transfer **place, uint64_t *metadata_epoch)
{
    far_status status = far_transfer_test(*place);
    *metadata_epoch = (*place)->run.metadata_epoch;
    (void)far_transfer_release(*place); /* cannot fail, and leaves the message */
    *place = NULL;
    return status;
}

/* The peer ignores a piece that overtakes earlier ones, and this process may have ended before a
 * receipt says so. So all that is unconfirmed follows such a piece at once. */
static void collect_piece(far_outbox *outbox)
{
    uint64_t metadata_epoch;
    bool resends = outbox->piece->run.overtakes && outbox->piece_start > outbox->buffer.received;
    far_status status = collect(&outbox->piece, &metadata_epoch);
    if ((status == FAR_OK || status == FAR_ERR_UNKNOWN_OUTCOME) &&
        outbox->piece_end > outbox->furthest) {
        outbox->furthest = outbox->piece_end;
        note_progress(outbox);
        if (!resends)
            far_outbox_wake_waiters(outbox);
    }
    if (status != FAR_OK)
        fail_piece(outbox, status, metadata_epoch);
    else if (resends)
        far_send_buffer_seek(&outbox->buffer, outbox->buffer.received);
    else if (outbox->buffer.sent == outbox->piece_start)
        far_send_buffer_seek(&outbox->buffer, outbox->piece_end);
}

/* A request may overtake the pieces before it, so one receipt with a gap proves no loss. After a
 * second such receipt, the send limit restarts small: the peer's queue may be full, and would
 * refuse all of it. */
static void take_receipt(far_outbox *outbox, uint64_t offset)
{
    bool progress = offset > outbox->buffer.received;
    bool whole = offset >= outbox->expected;
    bool held_back =
        outbox->halted || outbox->buffer.sent >= outbox->buffer.received + outbox->send_limit;
    far_send_buffer_confirm(&outbox->buffer, far_max(offset, floor_of(outbox)));
    outbox->error.status = FAR_OK;
    outbox->halted = outbox->refusing = false;
    outbox->failures = 0;
    outbox->misses = progress || whole ? 0 : outbox->misses + 1;
    outbox->pause = outbox->misses ? far_min(2 * outbox->pause, LONGEST_PAUSE) : FAR_RECEIPT_DELAY;
    if (progress)
        note_progress(outbox);
    if (outbox->misses > 1) {
        far_send_buffer_seek(&outbox->buffer, outbox->buffer.received);
        outbox->send_limit = PIECE_BYTES;
    } else if (whole) {
        outbox->send_limit =
            is_empty(outbox) ? NO_SEND_LIMIT : far_min(2 * outbox->send_limit, NO_SEND_LIMIT);
    }
    bool urgent = progress && (held_back || outbox->waiters);
    outbox->due = is_empty(outbox) ? 0 : far_now() + (urgent ? 0 : outbox->pause);
}

static void collect_request(far_outbox *outbox)
{
    uint64_t metadata_epoch;
    far_status status = collect(&outbox->request, &metadata_epoch);
    uint64_t offset = far_receipt_read(outbox->receipt);
    if (status == FAR_OK && offset > outbox->buffer.end)
        status = FAR_FAIL(FAR_ERR_PROTOCOL, "'%s' confirmed notifications that were never sent",
                          outbox->peer->name);
    if (status == FAR_OK)
        take_receipt(outbox, offset);
    else
        fail_request(outbox, status, metadata_epoch);
}

void far_outbox_collect_last(far_outbox *outbox)
{
    if (outbox->piece)
        collect_piece(outbox);
    uint64_t metadata_epoch;
    if (outbox->request && collect(&outbox->request, &metadata_epoch) == FAR_OK)
        far_send_buffer_confirm(&outbox->buffer, far_min(far_max(far_receipt_read(outbox->receipt),
                                                                 outbox->buffer.received),
                                                         outbox->buffer.end));
}

/* ---- Pumping; under the lock, and inside the peer's gate ---- */

static bool is_first_held_sent(const far_outbox *outbox)
{
    return !far_dlist_empty(&outbox->held) &&
           FAR_CONTAINER(outbox->held.next, far_transfer, held_node)->notification_end <=
               outbox->buffer.sent;
}

/* Lets the first held transfer end, and releases the lock meanwhile. Returns false if there is
 * none. */
static bool drop_first_held(far_outbox *outbox)
{
    far_dlist *node = far_dlist_pop(&outbox->held);
    if (!node)
        return false;
    far_unlock(&outbox->lock);
    far_transfer_drop(FAR_CONTAINER(node, far_transfer, held_node));
    far_lock(&outbox->lock);
    return true;
}

/* A held transfer never waits for the peer: it also ends once nothing more can be sent at once. So
 * none is left when this returns false. */
static bool take_step(far_outbox *outbox)
{
    if (far_gate_closed(&outbox->peer->gate) || is_first_held_sent(outbox))
        return drop_first_held(outbox);
    if (has_ended(outbox->piece))
        collect_piece(outbox);
    else if (has_ended(outbox->request))
        collect_request(outbox);
    else if (!outbox->piece && !outbox->halted && outbox->buffer.sent < outbox->buffer.end &&
             outbox->buffer.sent < outbox->buffer.received + outbox->send_limit)
        send_piece(outbox);
    else if (!outbox->request && outbox->due && far_now() >= outbox->due)
        post_receipt_request(outbox);
    else
        return drop_first_held(outbox);
    return true;
}

void far_outbox_run_at(far_outbox *outbox, uint64_t time)
{
    if (outbox->timer && outbox->timer <= time)
        return;
    uint64_t now = far_now();
    outbox->timer = time;
    far_loop_defer(outbox->peer->agent->loop, &outbox->task, time > now ? time - now : 0);
}

/* A post may end other transfers, whose notifications then come back here. */
static _Thread_local unsigned pumps_on_this_thread;

/* One thread pumps at a time, and it sees whatever the others change while it posts. Returns
 * false if steps may be left, which the pump in progress or else the task then takes. */
static bool pump(far_outbox *outbox)
{
    if (outbox->pumping)
        return false;
    outbox->pumping = true;
    size_t steps = far_loop_current() ? STEPS_ON_A_LOOP : SIZE_MAX;
    pumps_on_this_thread++;
    while (steps && take_step(outbox))
        steps--;
    pumps_on_this_thread--;
    outbox->pumping = false;

    if (!steps || (!outbox->request && outbox->due))
        far_outbox_run_at(outbox, steps ? outbox->due : far_now());
    if (outbox->lingering && is_empty(outbox)) {
        outbox->lingering = false;
        far_peer_schedule(outbox->peer, &outbox->peer->retirement);
    }
    far_outbox_wake_waiters(outbox);
    return steps > 0;
}

/* A detached outbox's task is cancelled on the loop, so the outbox and its peer outlast this call
 * even outside the gate. */
static void run_task(far_task *task)
{
    far_outbox *outbox = FAR_CONTAINER(task, far_outbox, task);
    far_peer *peer = outbox->peer;
    bool entered = far_gate_enter(&peer->gate);
    far_lock(&outbox->lock);
    outbox->timer = 0;
    if (entered)
        pump(outbox);
    while (!entered && drop_first_held(outbox))
        continue;
    far_unlock(&outbox->lock);
    if (entered)
        far_gate_leave(&peer->gate);
}

void far_outbox_wake(far_outbox *outbox)
{
    far_lock(&outbox->lock);
    if (!outbox->pumping)
        far_outbox_run_at(outbox, far_now());
    far_unlock(&outbox->lock);
}

void far_outbox_request_receipt_now(far_outbox *outbox)
{
    if (!outbox->request && (!is_empty(outbox) || outbox->refusing))
        outbox->due = far_now();
    pump(outbox);
}

bool far_outbox_await_change(far_outbox *outbox, uint64_t until)
{
    if (far_now() >= until || far_gate_closed(&outbox->peer->gate))
        return false;
    uint32_t seen = atomic_load_explicit(&outbox->changes, memory_order_relaxed);
    outbox->waiters++;
    far_unlock(&outbox->lock);
    far_futex_wait(&outbox->changes, seen, until);
    far_lock(&outbox->lock);
    outbox->waiters--;
    return true;
}

/* ---- Accepting notifications ---- */

static far_status outbox_of(far_peer *peer, far_outbox **outbox)
{
    if ((*outbox = atomic_load(&peer->outbox)))
        return FAR_OK;
    uint64_t stream;
    FAR_TRY(far_random(&stream, sizeof stream));
    far_outbox *made = malloc(sizeof *made);
    if (!made)
        return FAR_FAIL_MEMORY("an outbox");
    *made = (far_outbox){.peer = peer,
                         .stream = stream,
                         .task.run = run_task,
                         .send_limit = NO_SEND_LIMIT,
                         .pause = FAR_RECEIPT_DELAY};
    far_dlist_init(&made->held);
    far_send_buffer_init(&made->buffer, peer->agent);
    if (atomic_compare_exchange_strong(&peer->outbox, outbox, made))
        *outbox = made;
    else
        free(made);
    return FAR_OK;
}

/* Under the lock. A refusal also asks the peer again, so that refusals end if the peer is back. */
static far_status reserve_room(far_outbox *outbox, size_t length, bool may_wait)
{
    if (outbox->refusing &&
        outbox->error_metadata_epoch == atomic_load(&outbox->peer->metadata_epoch)) {
        far_error error = outbox->error;
        far_outbox_request_receipt_now(outbox);
        return far_error_raise(&error);
    }
    if (is_empty(outbox) || outbox->refusing) {
        outbox->halted = outbox->refusing = false;
        outbox->failures = 0;
        outbox->pause = FAR_RECEIPT_DELAY;
        note_progress(outbox);
    }
    if (far_send_buffer_reserve(&outbox->buffer, length))
        return FAR_OK;
    if (may_wait && !outbox->misses)
        far_outbox_request_receipt_now(outbox);
    while (!far_send_buffer_reserve(&outbox->buffer, length))
        if (!may_wait || is_empty(outbox) ||
            !far_outbox_await_change(outbox, outbox->progress_at + ROOM_WAIT))
            return FAR_FAIL(FAR_ERR_LIMIT,
                            "'%s' has not taken %" PRIu64 " bytes of earlier notifications, and "
                            "notification_memory (FARCOPY_NOTIFICATION_MEMORY) leaves it no more",
                            outbox->peer->name, outbox->buffer.memory);
    return FAR_OK;
}

/* Under the lock. Sends the stream up to `end` as far as a connection takes it at once, in case the
 * process ends next. It waits for another thread that is pumping, however long that has to wait for
 * a processor: no post waits for the peer. The agent's loop and a thread within a pump may not
 * wait. Returns false if some of the sending is left to another pump. */
static bool send_up_to(far_outbox *outbox, uint64_t end)
{
    bool may_wait = !pumps_on_this_thread && far_loop_current() != outbox->peer->agent->loop;
    while (may_wait && outbox->pumping && outbox->furthest < end &&
           far_outbox_await_change(outbox, far_now() + SEND_WAIT))
        continue;
    return pump(outbox) || outbox->buffer.sent >= end;
}

/* Under the lock. Sends the newest record, which is the transfer's notification. The transfer must
 * not end before that was tried, since the process may end next. */
static void send_or_hold(far_outbox *outbox, far_transfer *transfer)
{
    transfer->notification_end = outbox->buffer.end;
    if (send_up_to(outbox, transfer->notification_end))
        return;
    far_refs_hold(&transfer->holds);
    far_dlist_append(&outbox->held, &transfer->held_node);
}

/* Under the lock. Sends the newest record, and waits a moment for a connection that is being made
 * or is full. If the peer turns out to be out of reach, the record is not accepted. */
static far_status send_and_wait(far_outbox *outbox, uint64_t start)
{
    uint64_t end = outbox->buffer.end;
    uint64_t failed_before = outbox->failed_pieces;
    send_up_to(outbox, end);
    uint64_t until = far_now() + SEND_WAIT;
    while (outbox->furthest < end && outbox->buffer.received < end &&
           outbox->failed_pieces == failed_before &&
           far_outbox_await_change(outbox, far_min(until, outbox->progress_at + SEND_WAIT)))
        continue;
    if (outbox->failed_pieces == failed_before || !outbox->halted || outbox->furthest > start ||
        outbox->buffer.end != end)
        return FAR_OK;
    if (outbox->buffer.received < end)
        far_send_buffer_retract(&outbox->buffer);
    far_outbox_wake_waiters(outbox);
    return far_error_raise(&outbox->error);
}

static far_status add_to_own_queue(const far_peer *self, const void *message, size_t length)
{
    far_queue *queue = self->agent->queue;
    far_notification *copy;
    FAR_TRY(far_queue_reserve(queue, self->name, self->identity.incarnation, length, &copy));
    if (length)
        memcpy((void *)copy->message, message, length);
    far_queue_deliver(queue, copy);
    return FAR_OK;
}

/* `transfer` is null for a notification that goes alone, and only that may wait for the peer. */
static far_status add(far_peer *peer, const void *message, size_t length, far_transfer *transfer)
{
    if (peer == peer->agent->self)
        return add_to_own_queue(peer, message, length);
    far_outbox *outbox;
    FAR_TRY(outbox_of(peer, &outbox));
    far_lock(&outbox->lock);
    far_status status = reserve_room(outbox, length, !transfer);
    far_unlock(&outbox->lock);
    FAR_TRY(status);

    far_record *record = far_record_create(message, length);
    far_lock(&outbox->lock);
    if (record) {
        uint64_t start = outbox->buffer.end;
        far_send_buffer_append(&outbox->buffer, record);
        if (!outbox->due && !outbox->request)
            outbox->due = far_now() + outbox->pause;
        if (transfer)
            send_or_hold(outbox, transfer);
        else
            status = send_and_wait(outbox, start);
    } else {
        far_send_buffer_unreserve(&outbox->buffer, length);
        status = FAR_FAIL_MEMORY("a notification");
    }
    far_unlock(&outbox->lock);
    return status;
}

far_status far_outbox_add(far_transfer *transfer)
{
    return add(transfer->peer, transfer->notification, transfer->notification_length, transfer);
}

far_status far_notify_post(far_agent *agent, far_peer *peer, const void *message, size_t length)
{
    FAR_CHECK_HANDLE(agent);
    FAR_TRY(far_notification_check(message, length));
    FAR_TRY(far_peer_resolve(agent, &peer));
    FAR_TRY(far_peer_enter(peer));
    far_status status = add(peer, message, length, NULL);
    far_gate_leave(&peer->gate);
    return status;
}

/* The stream may have become shorter than `end`, if another thread's notification was refused after
 * all. */
static bool has_reached(const far_outbox *outbox, uint64_t end)
{
    return outbox->buffer.received >= far_min(end, outbox->buffer.end);
}

static far_status flush(far_outbox *outbox, uint64_t until)
{
    uint64_t end = outbox->buffer.end;
    far_outbox_request_receipt_now(outbox);
    while (!has_reached(outbox, end) && far_outbox_await_change(outbox, until))
        continue;
    if (!outbox->lost && has_reached(outbox, end))
        return FAR_OK;
    if (!outbox->lost)
        return far_gate_closed(&outbox->peer->gate) ? far_peer_explain_closed(outbox->peer)
                                                    : FAR_PENDING;
    outbox->lost = false;
    if (outbox->error.status != FAR_OK)
        return far_error_raise(&outbox->error);
    return FAR_FAIL(FAR_ERR_UNKNOWN_OUTCOME,
                    "notifications to '%s' were given up while it refused this agent",
                    outbox->peer->name);
}

far_status far_notify_flush(far_agent *agent, far_peer *peer, uint64_t timeout)
{
    FAR_CHECK_HANDLE(agent);
    FAR_TRY(far_peer_resolve(agent, &peer));
    FAR_TRY(far_peer_enter(peer));
    far_outbox *outbox = atomic_load(&peer->outbox);
    far_status status = FAR_OK;
    if (outbox) {
        far_lock(&outbox->lock);
        status = flush(outbox, far_after(far_now(), timeout));
        far_unlock(&outbox->lock);
    }
    far_gate_leave(&peer->gate);
    return status;
}
