/* Post, start, complete and wait. Each rank counts the posts and the completions that it has sent
 * to each other rank, and writes those counts into that rank's sync words, directly or by a call.
 *
 * A rank whose epoch fails breaks the window's collective context. The ranks that wait for it learn
 * that from their pings, as they do in a fence. */
#include "window/window.h"

#include "core/transfer.h"
#include "group/ping.h"
#include "group/wait.h"

#include <farcopy/backend/array.h>

#include <stdlib.h>

/* The most signals that are in flight together. */
enum { MAX_SIGNAL_CALLS = 32 };

/* ---- Signals ---- */

/* A rank's latest signal of one kind to another. */
struct latest_signal {
    uint32_t count;
    uint32_t loss; /* a status */
};

static uint32_t loss_for(const far_window *window, uint32_t rank, far_signal signal)
{
    return signal == FAR_COMPLETED ? far_loss_towards(window, rank).status : FAR_OK;
}

static void take_signal(far_window *window, uint32_t rank, far_signal signal,
                        struct latest_signal latest)
{
    if (latest.loss != FAR_OK)
        atomic_store(&window->targets[rank].their_loss, (uint8_t)far_status_of_peer(latest.loss));
    far_sync_raise_count(window->sync_words, rank, signal, latest.count);
}

far_status far_epoch_answer(far_rma_state *rma, const far_rma_call *call)
{
    const far_rma_header *header = &call->header;
    bool querying = header->opcode == FAR_RMA_QUERY_SIGNAL;
    struct latest_signal latest = {(uint32_t)header->words[1], (uint32_t)header->words[2]};
    far_window *window = NULL;
    far_status status = FAR_OK;
    FAR_TRY(far_window_find_and_lock(rma, header->words[0], &window));
    if (call->reply_length != (querying ? sizeof latest : 0) || header->type >= FAR_SIGNALS ||
        header->rank >= window->group->size) {
        status = far_rma_call_refuse(call);
    } else if (querying) {
        latest.count = atomic_load(&window->targets[header->rank].signals_sent[header->type]);
        latest.loss = loss_for(window, header->rank, header->type);
        memcpy(call->reply, &latest, sizeof latest);
    } else {
        take_signal(window, header->rank, header->type, latest);
    }
    far_unlock(&rma->lock);
    far_waiters_wake(rma);
    return status;
}

/* Leaves `*call` null if the sync words have carried the signal. They have no room for a loss. */
static far_status begin_signal(far_window *window, uint32_t rank, far_signal signal,
                               far_transfer **call)
{
    uint32_t count = ++window->targets[rank].signals_sent[signal];
    uint32_t loss = loss_for(window, rank, signal);
    if (loss == FAR_OK && far_sync_send_count(window, rank, signal, count))
        return FAR_OK;
    far_rma_call message = {.header = {FAR_RMA_SIGNAL, (uint8_t)signal, .rank = window->group->rank,
                                       .words = {window->collective.id, count, loss}}};
    FAR_TRY(far_rma_call_make(window->group->members[rank].peer, &message, call));
    far_status status = far_transfer_post(*call);
    if (status != FAR_OK) {
        (void)far_transfer_release(*call); /* cannot fail; keeps the error message */
        *call = NULL;
    }
    return status;
}

/* The receiver may get the signal, finish and exit before it has replied. If it has gone without
 * the signal, the next wait for it finds out. If it lives, it asks for the signal. */
static void keep_signal_failure(far_error *first, uint32_t rank, far_status status)
{
    if (first->status == FAR_OK && status != FAR_OK && status != FAR_ERR_PEER_LOST &&
        status != FAR_ERR_STALE && status != FAR_ERR_UNKNOWN_OUTCOME)
        far_error_keep(first, far_fail(status, "rank %" PRIu32 ": %s", rank, far_last_error()));
}

/* Signals every rank of the epoch, whatever becomes of the others, and stops `serving`. */
static far_status signal_all(far_window *window, const far_epoch *epoch, far_signal signal,
                             far_serving *serving)
{
    far_error first;
    first.status = FAR_OK;
    for (size_t done = 0; done < epoch->count; done += MAX_SIGNAL_CALLS) {
        const uint32_t *ranks = epoch->ranks + done;
        size_t count = far_min(epoch->count - done, MAX_SIGNAL_CALLS);
        far_transfer *calls[MAX_SIGNAL_CALLS];
        for (size_t i = 0; i < count; i++) {
            calls[i] = NULL;
            keep_signal_failure(&first, ranks[i],
                                begin_signal(window, ranks[i], signal, &calls[i]));
        }
        for (size_t i = 0; i < count; i++) {
            if (!calls[i])
                continue;
            far_wait_expect(window->group, serving, ranks[i]);
            keep_signal_failure(&first, ranks[i], far_transfer_wait_serving(calls[i], serving));
            (void)far_transfer_release(calls[i]); /* cannot fail */
        }
    }
    far_serving_stop(serving);
    return far_error_raise(&first);
}

/* ---- Waiting for signals ---- */

struct awaited {
    far_window *window;
    uint32_t rank;
    far_signal signal;
    uint32_t count;
};

static bool has_arrived(void *context)
{
    const struct awaited *awaited = context;
    return far_sync_has_count(awaited->window->sync_words, awaited->rank, awaited->signal,
                              awaited->count);
}

/* Fetches a signal that has gone with a broken connection. If that fails, the next check does. */
static void fetch_lost_signal(const struct awaited *awaited)
{
    far_window *window = awaited->window;
    struct latest_signal latest;
    far_rma_call call = {.header = {FAR_RMA_QUERY_SIGNAL, (uint8_t)awaited->signal,
                                    .rank = window->group->rank, .words = {window->collective.id}},
                         .reply = &latest,
                         .reply_length = sizeof latest};
    if (far_rma_call_run(window->group->members[awaited->rank].peer, &call) == FAR_OK &&
        (int32_t)(latest.count - awaited->count) >= 0)
        take_signal(window, awaited->rank, awaited->signal, latest);
}

/* Fails if the signal can no longer be expected. */
static far_status check_sender(far_epoch *epoch, const struct awaited *awaited, uint64_t now)
{
    far_window *window = awaited->window;
    if (now - epoch->waiting_since >= window->group->options.timeout)
        return FAR_FAIL(FAR_ERR_TIMEOUT, "it did not come within the timeout");
    if (now - epoch->checked_at < FAR_PING_PERIOD)
        return FAR_OK;
    FAR_TRY(far_collective_ping(&window->collective, awaited->rank, FAR_SENT_BROKEN));
    fetch_lost_signal(awaited);
    epoch->checked_at = far_now();
    return far_check_interrupted(&window->group->options);
}

static far_status await_signal(far_epoch *epoch, struct awaited *awaited, uint64_t timeout)
{
    far_group *group = awaited->window->group;
    if (has_arrived(awaited))
        return FAR_OK;
    uint64_t now = far_now();
    if (!epoch->waiting_since)
        epoch->waiting_since = epoch->checked_at = now;
    if (!epoch->until)
        epoch->until = far_after(now, timeout);
    far_serving serving = far_window_serving(awaited->window);
    far_wait_expect(group, &serving, awaited->rank);
    if (far_wait_spinning(group, &serving, has_arrived, awaited, epoch->until)) {
        far_serving_stop(&serving);
        return FAR_OK;
    }
    for (;;) {
        now = far_now();
        far_status status = check_sender(epoch, awaited, now);
        /* The sender may have signalled and finished since the last look. */
        if (status != FAR_OK)
            return has_arrived(awaited)
                       ? FAR_OK
                       : far_fail(status, "rank %" PRIu32 ": %s", awaited->rank, far_last_error());
        if (now >= epoch->until)
            return FAR_PENDING;
        far_sync_request_call(awaited->window->sync_words, awaited->rank, awaited->signal);
        uint64_t next_check = far_min(epoch->checked_at + FAR_PING_PERIOD,
                                      far_after(epoch->waiting_since, group->options.timeout));
        if (far_wait_sleeping(group, has_arrived, awaited, far_min(epoch->until, next_check)))
            return FAR_OK;
    }
}

static far_status await_all(far_window *window, far_epoch *epoch, far_signal signal,
                            uint64_t timeout)
{
    for (epoch->until = 0; epoch->arrived < epoch->count; epoch->arrived++) {
        uint32_t rank = epoch->ranks[epoch->arrived];
        far_target *target = &window->targets[rank];
        struct awaited awaited = {window, rank, signal, target->signals_taken[signal] + 1};
        FAR_TRY(await_signal(epoch, &awaited, timeout));
        target->signals_taken[signal]++;
        if (signal == FAR_COMPLETED && atomic_load(&target->their_loss) != FAR_OK)
            return far_loss_raise(
                (far_loss){.status = atomic_load(&target->their_loss), .origin = rank});
    }
    return FAR_OK;
}

/* ---- Opening and closing epochs. The caller holds the epoch's lock ---- */

static int compare_ranks(const void *a, const void *b)
{
    return (*(const uint32_t *)a > *(const uint32_t *)b) -
           (*(const uint32_t *)a < *(const uint32_t *)b);
}

static far_status open_epoch(far_window *window, far_epoch *epoch, const uint32_t *ranks,
                             uint32_t count, uint32_t flags)
{
    if (flags & ~(uint32_t)FAR_EPOCH_NO_CHECK)
        return FAR_FAIL(FAR_ERR_INVALID, "unknown epoch flags 0x%" PRIx32, flags);
    if (epoch->open)
        return FAR_FAIL(FAR_ERR_INVALID, "the previous epoch of this kind is still open");
    if (count > window->group->size)
        return FAR_FAIL(FAR_ERR_INVALID, "more ranks are named than the group has");
    if (count) {
        FAR_REQUIRE(ranks);
        FAR_TRY(FAR_RESERVE(epoch->ranks, epoch->capacity, count));
        memcpy(epoch->ranks, ranks, count * sizeof *ranks);
        qsort(epoch->ranks, count, sizeof *ranks, compare_ranks);
        FAR_TRY(far_group_check_rank(window->group, epoch->ranks[count - 1]));
    }
    for (uint32_t i = 1; i < count; i++)
        if (epoch->ranks[i] == epoch->ranks[i - 1])
            return FAR_FAIL(FAR_ERR_INVALID, "rank %" PRIu32 " is named twice", epoch->ranks[i]);
    FAR_TRY(far_collective_check(&window->collective));
    epoch->open = true;
    epoch->count = count;
    epoch->arrived = 0;
    epoch->waiting_since = 0;
    return FAR_OK;
}

static far_status close_epoch(far_window *window, far_epoch *epoch, far_status status)
{
    epoch->open = false;
    if (status != FAR_OK)
        far_collective_break(&window->collective, status);
    return status;
}

static far_status begin(far_window *window, far_epoch *epoch, const uint32_t *ranks, uint32_t count,
                        uint32_t flags)
{
    far_lock(&epoch->lock);
    far_status status = open_epoch(window, epoch, ranks, count, flags);
    if (status == FAR_OK && !(flags & FAR_EPOCH_NO_CHECK)) {
        far_serving serving = far_window_serving(window);
        status = epoch == &window->exposure ? signal_all(window, epoch, FAR_POSTED, &serving)
                                            : await_all(window, epoch, FAR_POSTED, FAR_FOREVER);
        if (status != FAR_OK)
            (void)close_epoch(window, epoch, status);
    }
    far_unlock(&epoch->lock);
    return status;
}

far_status far_window_post(far_window *window, const uint32_t *ranks, uint32_t count,
                           uint32_t flags)
{
    FAR_CHECK_HANDLE(window);
    return begin(window, &window->exposure, ranks, count, flags);
}

far_status far_window_start(far_window *window, const uint32_t *ranks, uint32_t count,
                            uint32_t flags)
{
    FAR_CHECK_HANDLE(window);
    return begin(window, &window->access, ranks, count, flags);
}

static far_status complete(far_window *window, far_epoch *epoch)
{
    far_error flushed;
    far_serving serving = far_window_serving(window);
    if (epoch->count)
        far_wait_expect(window->group, &serving, epoch->ranks[0]);
    far_error_keep(&flushed, far_pending_flush_serving(window, &serving));
    far_status status = signal_all(window, epoch, FAR_COMPLETED, &serving);
    FAR_TRY(far_error_raise(&flushed));
    for (size_t i = 0; i < epoch->count; i++)
        FAR_TRY(far_loss_raise(far_loss_towards(window, epoch->ranks[i])));
    return status;
}

far_status far_window_complete(far_window *window)
{
    FAR_CHECK_HANDLE(window);
    far_epoch *epoch = &window->access;
    far_lock(&epoch->lock);
    far_status status = epoch->open ? close_epoch(window, epoch, complete(window, epoch))
                                    : far_fail(FAR_ERR_INVALID, "no epoch has been started");
    far_unlock(&epoch->lock);
    return status;
}

far_status far_window_wait(far_window *window, uint64_t timeout)
{
    FAR_CHECK_HANDLE(window);
    far_epoch *epoch = &window->exposure;
    far_status status;
    far_lock(&epoch->lock);
    if (!epoch->open)
        status = FAR_FAIL(FAR_ERR_INVALID, "no epoch has been posted");
    else if ((status = await_all(window, epoch, FAR_COMPLETED, timeout)) != FAR_PENDING)
        (void)close_epoch(window, epoch, status);
    far_unlock(&epoch->lock);
    return status;
}
