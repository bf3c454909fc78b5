/* What a caller does with a posted transfer: test, wait, cancel, release, and ask how it went. */
#include "core/transfer.h"

#include "core/agent.h"
#include "core/route.h"
#include "core/routing.h"

#include <farcopy/backend/clock.h>
#include <farcopy/backend/sized.h>

#include <string.h>

#define CANCEL_TIMEOUT FAR_SECOND

static far_status outcome(far_transfer *transfer)
{
    far_state state = far_transfer_state(transfer);
    if (state == FAR_STATE_RUNNING)
        return FAR_PENDING;
    if (state == FAR_STATE_MADE)
        return FAR_FAIL(FAR_ERR_INVALID, "the transfer has not been posted");
    far_status status = atomic_load_explicit(&transfer->status, memory_order_relaxed);
    if (status == FAR_OK)
        return FAR_OK;
    far_lock(&transfer->lock);
    far_fail(status, "%s", transfer->message);
    far_unlock(&transfer->lock);
    return status;
}

static bool is_running(const far_transfer *transfer)
{
    return far_transfer_state(transfer) == FAR_STATE_RUNNING;
}

/* Polls the transfer's route for as long as that helps, or just once if `until` is 0. */
static void poll_routes(far_transfer *transfer, uint64_t until, far_serving *serving)
{
    if (!far_gate_enter(&transfer->peer->gate))
        return;
    far_route *route;
    far_route *polled = NULL;
    while ((route = atomic_load(&transfer->run.route)) != polled && route && is_running(transfer)) {
        if (until)
            far_route_poll_until(route, transfer, until, serving);
        else
            far_route_poll_once(route, true);
        polled = route;
    }
    far_gate_leave(&transfer->peer->gate);
}

static void sleep_until_end(far_transfer *transfer, uint64_t until)
{
    while (is_running(transfer) && far_now() < until) {
        uint32_t seen = FAR_STATE_RUNNING;
        uint32_t marked = FAR_STATE_RUNNING | FAR_STATE_SLEEPERS;
        atomic_compare_exchange_strong(&transfer->state, &seen, marked);
        far_futex_wait(&transfer->state, marked, until);
    }
}

far_status far_transfer_wait(far_transfer *transfer, uint64_t timeout)
{
    FAR_CHECK_HANDLE(transfer);
    if (is_running(transfer)) {
        uint64_t until = timeout ? far_after(far_now(), timeout) : 0;
        poll_routes(transfer, until, NULL);
        sleep_until_end(transfer, until);
    }
    return outcome(transfer);
}

/* Only a call is sure to be polled without naps, and without copies that take long. */
far_status far_transfer_wait_serving(far_transfer *transfer, far_serving *serving)
{
    if (is_running(transfer) && !transfer->calls)
        far_serving_stop(serving);
    if (is_running(transfer))
        poll_routes(transfer, FAR_FOREVER, transfer->calls ? serving : NULL);
    if (is_running(transfer)) {
        far_serving_stop(serving);
        sleep_until_end(transfer, FAR_FOREVER);
    }
    return outcome(transfer);
}

far_status far_transfer_test(far_transfer *transfer)
{
    return far_transfer_wait(transfer, 0);
}

static void order_cancel(far_transfer *transfer)
{
    far_lock(&transfer->lock);
    /* Without a hold the run is between two phases, and finds the order before the next. */
    bool held = is_running(transfer) &&
                far_transfer_order_stop(
                    transfer, FAR_FAIL(FAR_ERR_CANCELLED, "the transfer was cancelled")) &&
                far_refs_try_hold(&transfer->holds);
    far_unlock(&transfer->lock);
    if (held) {
        far_transfer_halt(transfer);
        far_transfer_drop(transfer);
    }
}

/* The caller sleeps instead of polling, which would move other transfers' chunks while it waits. */
static void cancel_and_await(far_transfer *transfer, uint64_t timeout)
{
    order_cancel(transfer);
    sleep_until_end(transfer, far_after(far_now(), timeout));
}

far_status far_transfer_cancel(far_transfer *transfer)
{
    FAR_CHECK_HANDLE(transfer);
    cancel_and_await(transfer, CANCEL_TIMEOUT);
    return is_running(transfer) ? FAR_PENDING : FAR_OK;
}

far_status far_transfer_cancel_async(far_transfer *transfer)
{
    FAR_CHECK_HANDLE(transfer);
    order_cancel(transfer);
    return FAR_OK;
}

far_status far_transfer_release(far_transfer *transfer)
{
    FAR_CHECK_HANDLE(transfer);
    if (is_running(transfer))
        cancel_and_await(transfer, FAR_FOREVER);
    /* The thread that ended the transfer may not have released the lock yet. */
    far_lock(&transfer->lock);
    far_unlock(&transfer->lock);
    far_transfer_recycle(transfer);
    return FAR_OK;
}

far_status far_notify(far_agent *agent, far_peer *peer, const void *message, size_t length)
{
    if (length)
        FAR_REQUIRE(message);
    far_transfer_options options = FAR_INIT(options);
    options.notification = message ? message : "";
    options.notification_length = length;
    far_transfer *transfer = NULL;
    FAR_TRY(far_transfer_create(agent, FAR_WRITE, NULL, peer, NULL, 0, &options, &transfer));
    far_status status = far_transfer_post(transfer);
    if (status == FAR_OK)
        status = far_transfer_wait(transfer, FAR_FOREVER);
    (void)far_transfer_release(transfer); /* cannot fail, and leaves the message */
    return status;
}

/* ---- Reports ---- */

/* The reasons are the backends' own texts, which go when the agent does. */
static const char *join_reasons(far_transfer *transfer)
{
    const far_run_state *run = &transfer->run;
    if (!run->reasons[0])
        return "";
    if (memcmp(transfer->joined, run->reasons, sizeof run->reasons) == 0)
        return transfer->reason;
    if (!far_gate_enter(&transfer->agent->open))
        return "";
    far_reasons_join(run->reasons, transfer->reason);
    far_gate_leave(&transfer->agent->open);
    memcpy(transfer->joined, run->reasons, sizeof run->reasons);
    return transfer->reason;
}

static void describe_run(far_transfer *transfer, far_transfer_info *info)
{
    const far_run_state *run = &transfer->run;
    info->path = run->path ? run->path : "";
    info->reason = join_reasons(transfer);
    info->fallback = run->fallback;
    info->bytes_done = atomic_load(&run->bytes_done);
    info->posted_at = run->posted_at;
    info->post_time = atomic_load(&run->post_time);
    if (info->state == FAR_STATE_RUNNING) {
        info->status = info->cause = FAR_PENDING;
        if (far_transfer_stopping(transfer))
            info->state = FAR_STATE_DRAINING;
        return;
    }
    info->status = atomic_load(&transfer->status);
    info->cause = run->cause;
    info->message = run->cause == FAR_OK ? "" : transfer->message;
    info->transfer_time = run->ended_at - run->posted_at;
}

far_status far_transfer_describe(far_transfer *transfer, far_transfer_info *info)
{
    FAR_CHECK_HANDLE(transfer);
    FAR_REQUIRE(info);
    far_transfer_info ours = {.status = FAR_ERR_INVALID,
                              .cause = FAR_ERR_INVALID,
                              .message = "",
                              .path = "",
                              .reason = "",
                              .blocks = transfer->blocks,
                              .bytes = transfer->bytes,
                              .gpus = far_transfer_gpus(transfer)};
    far_lock(&transfer->lock);
    ours.state = far_transfer_state(transfer);
    if (ours.state != FAR_STATE_MADE)
        describe_run(transfer, &ours);
    far_unlock(&transfer->lock);
    return far_sized_write(info, &ours, sizeof ours, "far_transfer_info");
}

static void mark(far_status *results, size_t first, size_t count, far_failure failure)
{
    for (size_t block = far_max(first, failure.first); block < far_min(first + count, failure.end);
         block++)
        results[block - first] = failure.status;
}

static far_status fill_results(far_transfer *transfer, size_t first, size_t count,
                               far_status *results)
{
    const far_run_state *run = &transfer->run;
    far_state state = far_transfer_state(transfer);
    if (state != FAR_STATE_ENDED)
        return far_fail(state == FAR_STATE_MADE ? FAR_ERR_INVALID : FAR_ERR_BUSY,
                        "a transfer has results only once it has ended");
    uint32_t begun = run->all_failed ? 0 : run->slicer.block;
    mark(results, first, count, (far_failure){0, transfer->blocks, FAR_OK});
    mark(results, first, count, (far_failure){begun, transfer->blocks, run->cause});
    /* Latest first, so that a block that failed twice shows the first cause. */
    for (size_t i = run->failure_count; i-- > 0;) {
        far_failure failure = transfer->failures[i];
        if (failure.status == FAR_ERR_CANCELLED)
            failure.status = run->cause;
        mark(results, first, count, failure);
    }
    return FAR_OK;
}

far_status far_transfer_results(far_transfer *transfer, size_t first, size_t count,
                                far_status *results)
{
    FAR_CHECK_HANDLE(transfer);
    if (count)
        FAR_REQUIRE(results);
    if (!far_within(first, count, transfer->blocks))
        return FAR_FAIL(FAR_ERR_RANGE,
                        "%zu results from block %zu are asked for, of %" PRIu32 " blocks", count,
                        first, transfer->blocks);
    far_lock(&transfer->lock);
    far_status status = fill_results(transfer, first, count, results);
    far_unlock(&transfer->lock);
    return status;
}
