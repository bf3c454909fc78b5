/* Operations in flight. Each is on the pending list of the worker that began it, so threads submit
 * without a common lock, and a rank that is not addressed costs nothing. A pending list outlives
 * its thread. */
#include "window/batch.h"

#include "core/transfer.h"

#include <farcopy/backend/clock.h>

#include <stdlib.h>

/* With this many operations running on a list, a new one first waits for the oldest. */
enum { MAX_RUNNING = 256 };

struct far_request {
    uint32_t fork_epoch;
    far_refs refs; /* one each for the list, the handle and every waiting thread */
    far_transfer *transfer;
    far_request *earlier; /* a reference to the rest of what the handle stands for, or null */
    far_replies *replies;
    far_pending_list *pending;
    uint64_t serial;
    uint32_t rank;
    far_effect effect;

    /* These fields are protected by the pending list's lock. */
    far_dlist node;
    far_window *window; /* null once the request is off the list */
    bool failed;        /* stays listed until its own worker has seen the failure */
    bool reported_to_other;
};

far_request far_request_done;

static void drop(far_request *request)
{
    while (request && far_refs_drop(&request->refs)) {
        far_request *earlier = request->earlier;
        (void)far_transfer_release(request->transfer); /* cannot fail; keeps the error message */
        far_replies_free(request->replies);
        free(request);
        request = earlier;
    }
}

/* ---- Under a pending list's lock. The caller has its own reference to the request ---- */

static void retire(far_request *request)
{
    if (!request->window)
        return;
    far_dlist_remove(&request->node);
    request->pending->running -= !request->failed;
    atomic_fetch_sub_explicit(&request->window->requests, 1, memory_order_release);
    request->window = NULL;
    (void)far_refs_drop(&request->refs);
}

/* One failed request stands for all that have its window, rank and effect, since the same flushes
 * cover them. That bounds the number of failed requests on a list. */
static void keep_failure(far_request *request, bool reported)
{
    request->reported_to_other |= reported;
    if (!request->window || request->failed)
        return;
    FAR_DLIST_EACH (node, &request->pending->requests) {
        far_request *other = FAR_CONTAINER(node, far_request, node);
        if (other->failed && other->window == request->window && other->rank == request->rank &&
            other->effect == request->effect) {
            other->reported_to_other &= reported;
            retire(request);
            return;
        }
    }
    request->failed = true;
    request->pending->running--;
}

/* Acts on a request's status while it is still listed, so that a flush finds either the request or
 * its replies delivered, and a fence either the request or the loss. With FAR_OK the caller must
 * retire the request before it releases the lock. */
static void note_status(const far_request *request, far_status status)
{
    far_rma_show_order();
    if (!request->window || request->failed)
        return;
    if (status == FAR_OK)
        far_replies_deliver(request->replies);
    else if (status != FAR_PENDING && request->effect != FAR_READS)
        far_loss_note(request->window, request->rank, status);
}

/* Releases the list's lock while it waits, and returns the request's status. It takes a reference
 * to the request, which the caller must drop. Without `serving` it does not wait. */
static far_status await(far_request *request, far_serving *serving)
{
    far_pending_list *pending = request->pending;
    far_refs_hold(&request->refs);
    far_unlock(&pending->lock);
    far_status status = serving ? far_transfer_wait_serving(request->transfer, serving)
                                : far_transfer_test(request->transfer);
    far_lock(&pending->lock);
    note_status(request, status);
    if (status == FAR_OK)
        retire(request);
    return status;
}

/* Awaits a request whose failure is for a later flush to report. */
static void await_and_keep_failure(far_request *request)
{
    far_serving serving = far_serving_if_late(request->transfer->agent);
    if (await(request, &serving) != FAR_OK)
        keep_failure(request, false);
    far_serving_stop(&serving);
}

static void make_room(far_pending_list *pending)
{
    while (pending->running >= MAX_RUNNING) {
        far_dlist *node = pending->requests.next;
        /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): the list holds a reference to each request */
        while (FAR_CONTAINER(node, far_request, node)->failed)
            node = node->next;
        far_request *oldest = FAR_CONTAINER(node, far_request, node);
        await_and_keep_failure(oldest);
        drop(oldest);
    }
}

/* ---- Beginning ---- */

far_status far_pending_start(far_window *window, const far_pending *operation,
                             far_request **request)
{
    far_rma_state *rma = window->rma;
    far_transfer *transfer = operation->transfer;
    unsigned number = operation->worker;
    far_pending_list *pending = &rma->pending_lists[number];
    far_request *made = malloc(sizeof *made);
    far_status status = made ? FAR_OK : FAR_FAIL_MEMORY("an operation");
    if (status == FAR_OK)
        status = far_transfer_post(transfer);
    if (status != FAR_OK) {
        (void)far_transfer_release(transfer); /* cannot fail; keeps the error message */
        far_replies_free(operation->replies);
        free(made);
        return status;
    }
    *made = (far_request){.fork_epoch = window->fork_epoch,
                          .refs = request ? 2 : 1,
                          .transfer = transfer,
                          .pending = pending,
                          .replies = operation->replies,
                          .rank = operation->rank,
                          .effect = operation->effect,
                          .window = window};
    if (!(atomic_load(&rma->pending_lists_used) >> number & 1))
        atomic_fetch_or(&rma->pending_lists_used, UINT64_C(1) << number);
    atomic_fetch_add(&window->requests, 1);

    far_lock(&pending->lock);
    if (!operation->on_loop)
        make_room(pending);
    made->serial = ++pending->last_serial;
    far_dlist_append(&pending->requests, &made->node);
    pending->running++;
    far_unlock(&pending->lock);
    if (request)
        *request = made;
    return FAR_OK;
}

/* ---- Requests ---- */

far_request *far_request_hold(far_request *request)
{
    far_refs_hold(&request->refs);
    return request;
}

void far_request_join(far_request **joined, far_request *later)
{
    far_request *earliest = later;
    while (earliest->earlier)
        earliest = earliest->earlier;
    earliest->earlier = *joined;
    *joined = later;
}

bool far_request_settle(far_request *request, bool wait)
{
    if (!wait && far_transfer_state(request->transfer) == FAR_STATE_RUNNING)
        return false;
    far_lock(&request->pending->lock);
    await_and_keep_failure(request);
    far_unlock(&request->pending->lock);
    (void)far_refs_drop(&request->refs); /* the caller has another */
    return true;
}

static void report(far_request *request, far_status status)
{
    far_lock(&request->pending->lock);
    note_status(request, status);
    if (!request->failed) /* a failed request may stand for other failures too */
        retire(request);
    far_unlock(&request->pending->lock);
}

/* An operation of several parts has ended only when all have, even if one has failed. */
far_status far_request_wait(far_request *request, uint64_t timeout)
{
    if (request == &far_request_done)
        return FAR_OK;
    FAR_CHECK_HANDLE(request);
    uint64_t until = request->earlier ? far_after(far_now(), timeout) : 0;
    for (far_request *part = request; part; part = part->earlier) {
        if (part != request)
            timeout = until - far_min(until, far_now());
        if (far_transfer_wait(part->transfer, timeout) == FAR_PENDING)
            return FAR_PENDING;
    }
    far_status outcome = FAR_OK;
    for (far_request *part = request; part; part = part->earlier) {
        far_status status = far_transfer_test(part->transfer);
        report(part, status);
        outcome = status == FAR_OK ? outcome : status;
    }
    return outcome;
}

far_status far_request_release(far_request *request)
{
    if (request == &far_request_done)
        return FAR_OK;
    FAR_CHECK_HANDLE(request);
    drop(request);
    return FAR_OK;
}

/* ---- Flushing ---- */

struct flush {
    far_window *window;
    uint32_t rank;
    enum { AT_TARGET, LOCAL, CANCEL } mode;
    far_serving *serving; /* null under CANCEL */
    far_error *failure;   /* gets the first failure, unless it has one */
};

static bool covers(const struct flush *flush, const far_request *request, bool own)
{
    return request->window == flush->window &&
           (flush->rank == FAR_ALL_RANKS || flush->rank == request->rank) &&
           (flush->mode != LOCAL || request->effect != FAR_WRITES_A_COPY) &&
           (own || !request->reported_to_other);
}

/* Returns the first request that the flush covers whose serial is above `after` and at most
 * `last`. */
static far_request *next_covered(const struct flush *flush, far_pending_list *pending, bool own,
                                 uint64_t after, uint64_t last)
{
    /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): the list holds a reference to each request */
    FAR_DLIST_EACH (node, &pending->requests) {
        far_request *request = FAR_CONTAINER(node, far_request, node);
        if (request->serial > last)
            break;
        if (request->serial > after && covers(flush, request, own))
            return request;
    }
    return NULL;
}

static void flush_list(const struct flush *flush, far_pending_list *pending, bool own)
{
    far_request *request;
    far_lock(&pending->lock);
    uint64_t last = pending->last_serial;
    for (uint64_t after = 0; (request = next_covered(flush, pending, own, after, last));) {
        after = request->serial;
        far_status status = await(request, flush->serving);
        if (status == FAR_PENDING) {
            far_unlock(&pending->lock);
            (void)far_transfer_cancel(request->transfer); /* the wait outlasts any draining */
            status = far_transfer_wait(request->transfer, FAR_FOREVER);
            far_lock(&pending->lock);
            if (status == FAR_OK)
                note_status(request, status);
        }
        if (status != FAR_OK && flush->failure->status == FAR_OK)
            far_error_keep(flush->failure, far_fail(status, "rank %" PRIu32 ": %s", request->rank,
                                                    far_last_error()));
        if (own)
            retire(request);
        else if (status != FAR_OK)
            keep_failure(request, true);
        drop(request);
    }
    far_unlock(&pending->lock);
}

static void flush_lists(const struct flush *flush)
{
    far_rma_state *rma = flush->window->rma;
    unsigned own = far_worker_number();
    for (uint64_t used = atomic_load(&rma->pending_lists_used); used; used &= used - 1) {
        unsigned number = (unsigned)__builtin_ctzll(used);
        flush_list(flush, &rma->pending_lists[number], number == own || flush->mode == CANCEL);
    }
}

static far_status send_and_flush(far_window *window, uint32_t rank, bool local,
                                 far_serving *serving)
{
    far_error failure;
    far_error_keep(&failure, far_batches_send(window, rank, local));
    flush_lists(&(struct flush){window, rank, local ? LOCAL : AT_TARGET, serving, &failure});
    return far_error_raise(&failure);
}

/* Direct accesses are complete when they return, and only have to be ordered before later ones. On
 * x86 the locked instruction with which each one leaves its mapping has done that. */
static inline void order_direct_accesses(void)
{
#ifndef __x86_64__
    atomic_thread_fence(memory_order_seq_cst);
#endif
}

far_status far_pending_flush_serving(far_window *window, far_serving *serving)
{
    order_direct_accesses();
    return far_pending_exists(window) ? send_and_flush(window, FAR_ALL_RANKS, false, serving)
                                      : FAR_OK;
}

static far_status flush_pending(far_window *window, uint32_t rank, bool local)
{
    far_serving serving = far_serving_if_late(window->rma->agent);
    far_status status = send_and_flush(window, rank, local, &serving);
    far_serving_stop(&serving);
    return status;
}

static inline far_status flush(far_window *window, uint32_t rank, bool local)
{
    bool takes_lock = false;
    if (rank != FAR_ALL_RANKS) {
        FAR_TRY(far_group_check_rank(window->group, rank));
        takes_lock = !local && far_lock_is_deferred(window, rank);
    }
    order_direct_accesses();
    return takes_lock || far_pending_exists(window) ? flush_pending(window, rank, local) : FAR_OK;
}

far_status far_window_flush(far_window *window, uint32_t rank)
{
    FAR_CHECK_HANDLE(window);
    return flush(window, rank, false);
}

far_status far_window_flush_local(far_window *window, uint32_t rank)
{
    FAR_CHECK_HANDLE(window);
    return flush(window, rank, true);
}

void far_pending_settle(far_window *window, uint32_t rank)
{
    const struct flush flush = {window, rank, .mode = LOCAL};
    far_pending_list *pending = &window->rma->pending_lists[far_worker_number()];
    far_request *request;
    far_lock(&pending->lock);
    uint64_t last = pending->last_serial;
    for (uint64_t after = 0; (request = next_covered(&flush, pending, true, after, last));) {
        after = request->serial;
        await_and_keep_failure(request);
        drop(request);
    }
    far_unlock(&pending->lock);
}

void far_pending_cancel(far_window *window)
{
    far_error ignored = {.status = FAR_OK};
    flush_lists(&(struct flush){window, FAR_ALL_RANKS, CANCEL, NULL, &ignored});
}
