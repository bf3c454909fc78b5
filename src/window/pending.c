/* Operations in flight. Each is on the pending list of the worker that began it, so threads submit
 * without a common lock, and a rank that is not addressed costs nothing. A pending list outlives
 * its thread. */
#include "window/window.h"

#include <stdlib.h>

/* With this many operations running on a list, a new one first waits for the oldest. */
enum { MAX_RUNNING = 256 };

struct far_request {
    uint32_t fork_epoch;
    far_refs refs; /* one each for the list, the handle and every waiting thread */
    far_transfer *transfer;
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

static far_request done;

far_request *far_request_done(void)
{
    return &done;
}

static void drop(far_request *request)
{
    if (!far_refs_drop(&request->refs))
        return;
    (void)far_transfer_release(request->transfer); /* cannot fail; keeps the error message */
    free(request);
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

/* This runs before the request leaves the list, so a fence finds either the request or the loss. */
static void note_if_lost(const far_request *request, far_status status)
{
    if (status > FAR_PENDING && request->window && !request->failed && request->effect != FAR_READS)
        far_loss_note(request->window, request->rank, status);
}

/* Releases the list's lock while it waits, and returns the request's status. It takes a reference
 * to the request, which the caller must drop. */
static far_status await(far_request *request, uint64_t timeout)
{
    far_pending_list *pending = request->pending;
    far_refs_hold(&request->refs);
    far_unlock(&pending->lock);
    far_status status = far_transfer_wait(request->transfer, timeout);
    far_lock(&pending->lock);
    note_if_lost(request, status);
    if (status == FAR_OK)
        retire(request);
    return status;
}

static void make_room(far_pending_list *pending)
{
    while (pending->running >= MAX_RUNNING) {
        far_dlist *node = pending->requests.next;
        /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): the list holds a reference to each request */
        while (FAR_CONTAINER(node, far_request, node)->failed)
            node = node->next;
        far_request *oldest = FAR_CONTAINER(node, far_request, node);
        if (await(oldest, FAR_FOREVER) != FAR_OK)
            keep_failure(oldest, false);
        drop(oldest);
    }
}

/* ---- Beginning ---- */

far_status far_pending_start(far_window *window, uint32_t rank, far_transfer *transfer,
                             far_effect effect, far_request **request)
{
    far_rma_state *rma = window->rma;
    unsigned number = far_worker_number();
    far_pending_list *pending = &rma->pending_lists[number];
    far_request *made = malloc(sizeof *made);
    far_status status = FAR_ERR_NO_MEMORY;
    if (made)
        status = far_transfer_post(transfer);
    else
        far_fail(status, "out of memory for an operation");
    if (status != FAR_OK) {
        (void)far_transfer_release(transfer); /* cannot fail; keeps the error message */
        free(made);
        return status;
    }
    *made = (far_request){.fork_epoch = window->fork_epoch,
                          .refs = request ? 2 : 1,
                          .transfer = transfer,
                          .pending = pending,
                          .rank = rank,
                          .effect = effect,
                          .window = window};
    if (!(atomic_load(&rma->pending_lists_used) >> number & 1))
        atomic_fetch_or(&rma->pending_lists_used, UINT64_C(1) << number);
    atomic_fetch_add(&window->requests, 1);

    far_lock(&pending->lock);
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

far_status far_request_wait(far_request *request, uint64_t timeout)
{
    if (request == &done)
        return FAR_OK;
    FAR_CHECK_HANDLE(request);
    far_status status = far_transfer_wait(request->transfer, timeout);
    if (status != FAR_PENDING) {
        far_lock(&request->pending->lock);
        note_if_lost(request, status);
        if (!request->failed) /* a failed request may stand for other failures too */
            retire(request);
        far_unlock(&request->pending->lock);
    }
    return status;
}

far_status far_request_release(far_request *request)
{
    if (request == &done)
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
    far_error failure; /* the first failure found */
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

static void flush_list(struct flush *flush, far_pending_list *pending, bool own)
{
    far_request *request;
    far_lock(&pending->lock);
    uint64_t last = pending->last_serial;
    for (uint64_t after = 0; (request = next_covered(flush, pending, own, after, last));) {
        after = request->serial;
        far_status status = await(request, flush->mode == CANCEL ? 0 : FAR_FOREVER);
        if (status == FAR_PENDING) {
            far_unlock(&pending->lock);
            (void)far_transfer_cancel(request->transfer); /* the wait outlasts any draining */
            status = far_transfer_wait(request->transfer, FAR_FOREVER);
            far_lock(&pending->lock);
        }
        if (status != FAR_OK && flush->failure.status == FAR_OK)
            far_error_keep(&flush->failure, far_fail(status, "rank %" PRIu32 ": %s", request->rank,
                                                     far_last_error()));
        if (own)
            retire(request);
        else if (status != FAR_OK)
            keep_failure(request, true);
        drop(request);
    }
    far_unlock(&pending->lock);
}

static far_status flush_lists(far_window *window, uint32_t rank, unsigned mode)
{
    far_rma_state *rma = window->rma;
    struct flush flush;
    flush.window = window;
    flush.rank = rank;
    flush.mode = mode;
    flush.failure.status = FAR_OK;
    unsigned own = far_worker_number();
    for (uint64_t used = atomic_load(&rma->pending_lists_used); used; used &= used - 1) {
        unsigned number = (unsigned)__builtin_ctzll(used);
        flush_list(&flush, &rma->pending_lists[number], number == own || mode == CANCEL);
    }
    return far_error_raise(&flush.failure);
}

/* Direct accesses are complete when they return. The memory fence orders them before later ones. */
static inline far_status flush(far_window *window, uint32_t rank, unsigned mode)
{
    if (rank != FAR_ALL_RANKS)
        FAR_TRY(far_group_check_rank(window->group, rank));
    atomic_thread_fence(memory_order_seq_cst);
    if (!atomic_load_explicit(&window->requests, memory_order_acquire))
        return FAR_OK;
    return flush_lists(window, rank, mode);
}

far_status far_window_flush(far_window *window, uint32_t rank)
{
    FAR_CHECK_HANDLE(window);
    return flush(window, rank, AT_TARGET);
}

far_status far_window_flush_local(far_window *window, uint32_t rank)
{
    FAR_CHECK_HANDLE(window);
    return flush(window, rank, LOCAL);
}

void far_pending_cancel(far_window *window)
{
    (void)flush(window, FAR_ALL_RANKS, CANCEL);
}
