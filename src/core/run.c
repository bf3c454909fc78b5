/* A transfer's run: from the post, through its phases, to its end. */
#include "core/transfer.h"

#include "core/agent.h"
#include "core/route.h"
#include "core/routing.h"
#include "core/substitute.h"

#include <farcopy/backend/backoff.h>
#include <farcopy/backend/clock.h>

#include <stdio.h>
#include <string.h>

enum { MOST_REROUTES = 4 };

/* ---- Stopping ---- */

bool far_transfer_order_stop(far_transfer *transfer, far_status cause)
{
    far_run_state *run = &transfer->run;
    if (run->cause == FAR_OK) {
        run->cause = cause;
        (void)snprintf(transfer->message, sizeof transfer->message, "%s", far_last_error());
    }
    if (far_transfer_stopping(transfer))
        return false;
    run->stopped_at = far_now();
    /* A peer that has yet to confirm that an earlier write stopped is not waited for a second
     * time. */
    bool silent = atomic_load(&transfer->peer->transfer_blocks);
    /* A thread that queues the transfer stores its route and then loads the order, so either that
     * thread sees the order or this one sees the route. */
    atomic_store(&run->order, silent ? FAR_ORDER_ABANDON : FAR_ORDER_STOP);
    far_watchdog_expect(transfer);
    return true;
}

void far_transfer_halt(far_transfer *transfer)
{
    far_routing_withdraw(transfer);
    far_route *route = atomic_load(&transfer->run.route);
    if (!route)
        return;
    far_route_withdraw(route, transfer);
    if (atomic_load(&transfer->holds) > 1)
        far_route_cancel_pending(route);
}

void far_transfer_stop(far_transfer *transfer, far_status cause)
{
    far_lock(&transfer->lock);
    bool first = far_transfer_order_stop(transfer, cause);
    far_unlock(&transfer->lock);
    if (first)
        far_transfer_halt(transfer);
}

void far_transfer_conclude_phase(far_transfer *transfer, far_status status)
{
    if (status == FAR_OK)
        atomic_store(&transfer->run.phase_done, true);
    else
        far_transfer_stop(transfer, status);
}

/* ---- Waiting for a stream ---- */

/* A CUDA event can only be polled. */
#define LONGEST_STREAM_NAP FAR_MILLISECOND

static far_status mark_streams(const far_stream *streams, size_t count, uint64_t gpus,
                               far_gpu_mark **mark)
{
    for (size_t i = 0; i < count; i++)
        FAR_TRY(far_gpu_mark_record(streams[i], gpus, mark));
    return FAR_OK;
}

far_status far_streams_wait(const far_stream *streams, size_t count, uint64_t timeout)
{
    if (count)
        FAR_REQUIRE(streams);
    far_gpu_mark *mark = NULL;
    far_status status = mark_streams(streams, count, 0, &mark);
    if (status == FAR_OK && mark) {
        far_backoff backoff = {.longest_nap = LONGEST_STREAM_NAP};
        while ((status = far_gpu_mark_test(mark)) == FAR_PENDING &&
               far_backoff_waited(&backoff, far_now()) < timeout)
            far_backoff_pause(&backoff, far_now());
    }
    far_gpu_mark_release(mark);
    return status;
}

static void watch_stream(far_task *task)
{
    far_transfer *transfer = FAR_CONTAINER(task, far_transfer, stream_task);
    far_status status =
        far_transfer_stopping(transfer) ? FAR_ERR_CANCELLED : far_gpu_mark_test(transfer->mark);
    if (status == FAR_PENDING) {
        far_loop_defer(transfer->agent->loop, task,
                       far_backoff_delay(far_now() - transfer->run.posted_at, LONGEST_STREAM_NAP));
        return;
    }
    far_transfer_conclude_phase(transfer, status);
    far_gpu_mark_release(transfer->mark);
    transfer->mark = NULL;
    far_transfer_drop(transfer);
}

/* ---- Phases ---- */

static bool is_needed(far_transfer *transfer, far_phase phase)
{
    const far_route *route = atomic_load_explicit(&transfer->run.route, memory_order_relaxed);
    switch (phase) {
    case FAR_PHASE_STREAM:
        return transfer->mark;
    case FAR_PHASE_DATA:
        return transfer->bytes;
    case FAR_PHASE_FLUSH:
        return transfer->flags & FAR_TRANSFER_DURABLE && transfer->operation == FAR_WRITE &&
               route && route->shape.flags & FAR_ROUTE_FLUSHES;
    case FAR_PHASE_NOTIFY:
        return transfer->notifies;
    default:
        return true;
    }
}

static far_phase first_needed(far_transfer *transfer, far_phase phase)
{
    while (!is_needed(transfer, phase))
        phase++;
    return phase;
}

/* The caller has the only hold. */
static void begin_phase(far_transfer *transfer)
{
    switch (transfer->run.phase) {
    case FAR_PHASE_STREAM:
        far_refs_hold(&transfer->holds);
        transfer->stream_task.run = watch_stream;
        watch_stream(&transfer->stream_task);
        break;
    case FAR_PHASE_FLUSH:
        far_route_start(atomic_load(&transfer->run.route), transfer);
        break;
    case FAR_PHASE_DATA:
        if (FAR_UNLIKELY(atomic_load_explicit(&transfer->run.substituting, memory_order_relaxed)))
            far_substitutes_find(transfer);
        else
            far_routing_start(transfer);
        break;
    case FAR_PHASE_NOTIFY:
        if (transfer->flags & FAR_TRANSFER_POST_NOTIFICATION)
            far_transfer_conclude_phase(transfer, far_outbox_add(transfer));
        else
            far_routing_start(transfer);
        break;
    default:
        break;
    }
}

static bool is_phase_done(const far_transfer *transfer)
{
    const far_run_state *run = &transfer->run;
    if (run->phase == FAR_PHASE_DATA)
        return atomic_load_explicit(&run->bytes_done, memory_order_relaxed) == transfer->bytes;
    return run->phase == FAR_PHASE_END ||
           atomic_load_explicit(&run->phase_done, memory_order_relaxed);
}

/* Under the lock. Forgets what the abandoned route did, since the next one does it all again. */
static bool restart_run(far_transfer *transfer)
{
    far_run_state *run = &transfer->run;
    if (!atomic_load(&run->substituting) && ++run->reroutes > MOST_REROUTES) {
        far_transfer_order_stop(transfer,
                                FAR_FAIL(FAR_ERR_NO_PATH, "every path handed the transfer on"));
        return false;
    }
    atomic_store(&run->rerouting, false);
    if (run->phase == FAR_PHASE_NOTIFY)
        return true;
    atomic_store(&run->bytes_done, 0);
    run->phase = FAR_PHASE_DATA;
    run->slicer = (far_slicer){0};
    run->cause = FAR_OK;
    run->failure_count = 0;
    run->named_block = 0;
    run->all_failed = false;
    return true;
}

/* Called under the lock, with no hold left. Moves to the next phase, and returns whether there is a
 * phase to begin. */
static bool advance(far_transfer *transfer)
{
    far_run_state *run = &transfer->run;
    bool stopping = far_transfer_stopping(transfer);
    if (atomic_load_explicit(&run->rerouting, memory_order_relaxed))
        return !stopping && restart_run(transfer);

    bool done = is_phase_done(transfer);
    far_phase next = first_needed(transfer, (far_phase)far_min(run->phase + 1, FAR_PHASE_END));
    /* After single blocks have failed, the others are still flushed to disk, but no later phase
     * runs. */
    bool whole = done && !run->failure_count && !run->all_failed;
    if (!whole && (stopping || next != FAR_PHASE_FLUSH))
        return false;
    run->all_failed |= stopping && next == FAR_PHASE_FLUSH;
    run->phase = next;
    atomic_store_explicit(&run->phase_done, false, memory_order_relaxed);
    return next != FAR_PHASE_END && !stopping;
}

/* Returns the run's final status, under the lock. A stop that came after the last byte changes
 * nothing. */
static far_status final_status(far_transfer *transfer)
{
    far_run_state *run = &transfer->run;
    if (run->phase == FAR_PHASE_END) {
        run->cause = FAR_OK;
        return FAR_OK;
    }
    if (run->cause == FAR_OK)
        far_transfer_order_stop(transfer,
                                FAR_FAIL(FAR_ERR_SYSTEM, "a backend lost part of the transfer"));
    if (run->cause == FAR_ERR_PEER_LOST)
        atomic_store(&transfer->peer->suspected, true);
    if (!run->unknown)
        return run->cause;
    size_t used = strlen(transfer->message);
    (void)snprintf(transfer->message + used, sizeof transfer->message - used,
                   "; the peer did not confirm that it stopped, so the remote outcome is unknown");
    return FAR_ERR_UNKNOWN_OUTCOME;
}

/* Called with the lock, which it releases. The caller may then free the transfer, so it is not
 * touched again; the peer lasts until its gate is empty. */
static void end_and_unlock(far_transfer *transfer, uint64_t now)
{
    far_peer *peer = transfer->peer;
    far_outbox *outbox = transfer->outbox;
    if (FAR_UNLIKELY(transfer->implicit.count))
        far_implicit_regions_end_run(&transfer->implicit);
    far_status status = final_status(transfer);
    transfer->run.ended_at = now;
    far_worker_account(transfer, status);

    atomic_store_explicit(&transfer->status, status, memory_order_relaxed);
    uint32_t before = atomic_exchange(&transfer->state, FAR_STATE_ENDED);
    if (transfer->queue) {
        transfer->entry.event.status = status;
        far_queue_push(transfer->queue, &transfer->entry);
    }
    far_unlock(&transfer->lock);
    if (before & FAR_STATE_SLEEPERS)
        far_futex_wake(&transfer->state, INT32_MAX);
    if (FAR_UNLIKELY(outbox))
        far_outbox_wake(outbox);
    far_gate_leave(&peer->gate);
}

void far_transfer_drop(far_transfer *transfer)
{
    while (far_refs_drop(&transfer->holds)) {
        far_lock(&transfer->lock);
        if (!advance(transfer)) {
            end_and_unlock(transfer, far_now());
            return;
        }
        atomic_store(&transfer->holds, 1);
        far_unlock(&transfer->lock);
        begin_phase(transfer);
    }
}

/* ---- Posting ---- */

static far_status follow_streams(far_transfer *transfer, const far_stream *streams, size_t count)
{
    uint64_t gpus = far_transfer_gpus(transfer);
    far_status status = mark_streams(streams, count, gpus, &transfer->mark);
    if (status == FAR_OK && transfer->flags & FAR_TRANSFER_AFTER_STREAM)
        status = far_gpu_mark_record((far_stream){.handle = transfer->stream, .device = -1}, gpus,
                                     &transfer->mark);
    if (status != FAR_OK) {
        far_gpu_mark_release(transfer->mark);
        transfer->mark = NULL;
    }
    return status;
}

static far_status arm(far_transfer *transfer, const far_stream *streams, size_t count, uint64_t now)
{
    if (far_transfer_state(transfer) == FAR_STATE_RUNNING)
        return FAR_FAIL(FAR_ERR_BUSY, "the transfer is still running, and cannot be posted");
    FAR_TRY(far_peer_enter(transfer->peer));
    if (count || transfer->flags & FAR_TRANSFER_AFTER_STREAM) {
        far_status status = follow_streams(transfer, streams, count);
        if (status != FAR_OK) {
            far_gate_leave(&transfer->peer->gate);
            return status;
        }
    }
    if (transfer->queue)
        far_queue_retract(transfer->queue, &transfer->entry);
    if (FAR_UNLIKELY(transfer->implicit.count))
        far_implicit_regions_begin_run(&transfer->implicit);
    memset(&transfer->run, 0, sizeof transfer->run);
    transfer->run.posted_at = now;
    transfer->run.metadata_epoch = atomic_load(&transfer->peer->metadata_epoch);
    transfer->run.phase = first_needed(transfer, FAR_PHASE_STREAM);
    atomic_store_explicit(&transfer->holds, 1, memory_order_relaxed);
    atomic_store_explicit(&transfer->state, FAR_STATE_RUNNING, memory_order_release);
    return FAR_OK;
}

/* Ends a run whose only phase was done within the post. The watchdog then never has to see the
 * transfer. */
static bool end_at_once(far_transfer *transfer, uint64_t now)
{
    far_run_state *run = &transfer->run;
    uint32_t only_ours = 1;
    if ((transfer->notifies && run->phase != FAR_PHASE_NOTIFY) ||
        transfer->flags & FAR_TRANSFER_DURABLE || run->phase == FAR_PHASE_STREAM ||
        !is_phase_done(transfer) ||
        !atomic_compare_exchange_strong(&transfer->holds, &only_ours, 0))
        return false;
    far_lock(&transfer->lock);
    run->phase = FAR_PHASE_END;
    end_and_unlock(transfer, now);
    return true;
}

static far_status post(far_transfer *transfer, const far_stream *streams, size_t count)
{
    FAR_CHECK_HANDLE(transfer);
    uint64_t posted_at = far_now();
    far_lock(&transfer->lock);
    far_status status = arm(transfer, streams, count, posted_at);
    far_unlock(&transfer->lock);
    FAR_TRY(status);

    begin_phase(transfer);
    uint64_t now = far_now();
    atomic_store_explicit(&transfer->run.post_time, now - posted_at, memory_order_relaxed);
    if (!end_at_once(transfer, now)) {
        far_worker_watch(transfer);
        far_transfer_drop(transfer);
    }
    return FAR_OK;
}

far_status far_transfer_post(far_transfer *transfer)
{
    return post(transfer, NULL, 0);
}

far_status far_transfer_post_after(far_transfer *transfer, const far_stream *streams, size_t count)
{
    if (count)
        FAR_REQUIRE(streams);
    return post(transfer, streams, count);
}
