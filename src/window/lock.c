/* Window locks. The target keeps a queue of tickets. An origin repeats its request until its ticket
 * is granted, and meanwhile pings the rank at the head of the queue, so no thread of the target has
 * to wait or to send. While the queue is empty, the lock can be taken directly in the sync words.
 * The rank that holds it there counts as the head of any queue that forms later. */
#include "window/window.h"

#include "group/ping.h"
#include "group/wait.h"
#include "window/batch.h"

#include <farcopy/backend/backoff.h>
#include <farcopy/backend/clock.h>

#include <stdlib.h>
#include <string.h>

enum { MAX_LOCK_REQUESTS = 1 << 20 };

/* A request for a lock, in the target's queue or on one of the origin's lists. An unlock names its
 * ticket, since the target cannot tell that ticket from one whose grant has not yet reached another
 * thread of the origin. */
struct ticket {
    far_dlist node;
    uint64_t number; /* unique within its origin, and never 0 */
    uint32_t rank;   /* at the target the origin, and at the origin the target */
    bool exclusive;
};

/* The reply to a lock request: the head of the queue, or a ticket of 0 if the lock is granted. If
 * `loss` is set, the lock will never be granted, and `rank` is the origin of the loss. */
struct blocker {
    uint64_t ticket;
    uint32_t rank;
    uint32_t loss;
};

#define DIRECT_TICKET UINT64_MAX
#define TICKET_AT(link) FAR_CONTAINER(link, struct ticket, node)

/* ---- Answering calls, under the RMA state's lock ---- */

/* Finds the caller's request in the queue, or appends it. */
static far_status find_request(far_window *window, const far_rma_header *header,
                               struct ticket **own)
{
    size_t count = 0;
    FAR_DLIST_EACH (node, &window->lock_queue) {
        *own = TICKET_AT(node);
        if ((*own)->rank == header->rank && (*own)->number == header->words[1])
            return FAR_OK;
        count++;
    }
    if (count == MAX_LOCK_REQUESTS)
        return FAR_FAIL(FAR_ERR_LIMIT, "too many wait for the lock");
    if (!(*own = malloc(sizeof **own)))
        return FAR_FAIL_MEMORY("a lock");
    **own = (struct ticket){.number = header->words[1],
                            .rank = header->rank,
                            .exclusive = header->type == FAR_LOCK_EXCLUSIVE};
    far_dlist_append(&window->lock_queue, &(*own)->node);
    return FAR_OK;
}

static bool is_blocked_in_queue(const far_window *window, const struct ticket *own)
{
    for (far_dlist *node = window->lock_queue.next; node != &own->node; node = node->next)
        if (own->exclusive || TICKET_AT(node)->exclusive)
            return true;
    return false;
}

static far_status enqueue(far_window *window, const far_rma_header *header, struct blocker *blocker)
{
    if (window->lock_loss.word) {
        *blocker =
            (struct blocker){.rank = window->lock_loss.origin, .loss = window->lock_loss.status};
        return FAR_OK;
    }
    struct ticket *own = NULL;
    FAR_TRY(find_request(window, header, &own));
    uint64_t direct = atomic_fetch_or(&window->sync_words->lock, FAR_SYNC_QUEUED);
    far_rma_show_order();
    uint32_t holder = (uint32_t)(direct & FAR_SYNC_HOLDER);
    bool held_shared =
        holder ? !(direct & FAR_SYNC_EXCLUSIVE) : !TICKET_AT(window->lock_queue.next)->exclusive;
    if (header->type == FAR_LOCK_PASSING && !own->exclusive && held_shared) {
        far_dlist_remove(&own->node);
        far_dlist_append(window->lock_queue.next, &own->node); /* at the head */
    }
    const struct ticket *head = TICKET_AT(window->lock_queue.next);
    if (!is_blocked_in_queue(window, own) && (!holder || (held_shared && !own->exclusive)))
        *blocker = (struct blocker){0};
    else if (holder)
        *blocker = (struct blocker){DIRECT_TICKET, holder - 1, FAR_OK};
    else
        *blocker = (struct blocker){head->number, head->rank, FAR_OK};
    return FAR_OK;
}

/* A ticket of 0 stands for a lock that the rank took directly in the sync words. */
static far_status dequeue(far_window *window, uint32_t rank, uint64_t ticket, far_loss loss)
{
    if (loss.status != FAR_OK) {
        window->lock_loss = loss;
        atomic_fetch_or(&window->sync_words->lock, FAR_SYNC_QUEUED); /* never cleared again */
    }
    FAR_DLIST_EACH (node, &window->lock_queue) {
        if (TICKET_AT(node)->rank == rank && TICKET_AT(node)->number == ticket) {
            far_dlist_remove(node);
            free(TICKET_AT(node));
            far_rma_show_order();
            if (far_dlist_empty(&window->lock_queue) && !window->lock_loss.word)
                atomic_fetch_and(&window->sync_words->lock, ~FAR_SYNC_QUEUED);
            return FAR_OK;
        }
    }
    if (!ticket && far_sync_release(window->sync_words, rank))
        return FAR_OK;
    return FAR_FAIL(FAR_ERR_INVALID, "rank %" PRIu32 " holds no lock there", rank);
}

/* Answers a rank that waits behind one of this rank's tickets. Succeeds if this rank has abandoned
 * the ticket. The waiter may then unlock on this rank's behalf, and must pass on `*loss`. */
static far_status check_abandoned(far_window *window, uint64_t ticket, uint64_t target,
                                  far_loss *loss)
{
    if (target < window->group->size && window->targets[target].unlock_failed) {
        *loss = far_loss_towards(window, (uint32_t)target);
        return FAR_OK;
    }
    FAR_DLIST_EACH (node, &window->abandoned)
        if (TICKET_AT(node)->number == ticket)
            return FAR_OK;
    return FAR_FAIL(FAR_ERR_BUSY, "the ticket has not been given up");
}

far_status far_lock_answer(far_rma_state *rma, const far_rma_call *call)
{
    const far_rma_header *header = &call->header;
    bool locking = header->opcode == FAR_RMA_LOCK;
    bool querying = header->opcode == FAR_RMA_QUERY_TICKET;
    union {
        struct blocker blocker;
        far_loss loss;
    } reply = {0};
    size_t reply_length = locking ? sizeof reply.blocker : querying ? sizeof reply.loss : 0;
    far_window *window = NULL;
    if (call->reply_length != reply_length || (locking && !header->words[1]))
        return far_rma_call_refuse(call);
    FAR_TRY(far_window_find_and_lock(rma, header->words[0], &window));
    far_status status =
        locking ? enqueue(window, header, &reply.blocker)
        : querying
            ? check_abandoned(window, header->words[1], header->words[2], &reply.loss)
            : dequeue(window, header->rank, header->words[1], (far_loss){.word = header->words[2]});
    far_unlock(&rma->lock);
    if (reply_length)
        memcpy(call->reply, &reply, reply_length);
    return status;
}

far_status far_lock_take_for_batch(far_rma_state *rma, const far_rma_header *header)
{
    far_window *window = NULL;
    struct blocker blocker = {0};
    FAR_TRY(far_window_find_and_lock(rma, header->words[0], &window));
    far_status status = enqueue(window, header, &blocker);
    if (blocker.ticket)
        (void)dequeue(window, header->rank, header->words[1], (far_loss){0}); /* it is queued */
    far_unlock(&rma->lock);
    return blocker.ticket || blocker.loss ? far_fail(FAR_ERR_BUSY, "the lock is not free") : status;
}

void far_lock_release_for_batch(far_rma_state *rma, const far_rma_header *header, far_status loss)
{
    far_window *window = NULL;
    if (far_window_find_and_lock(rma, header->words[0], &window) != FAR_OK)
        return;
    (void)dequeue(window, header->rank, header->words[1],
                  (far_loss){.status = loss, .origin = header->rank}); /* it is queued */
    far_unlock(&rma->lock);
}

void far_lock_tickets_free(far_window *window)
{
    FAR_DLIST_EACH (node, &window->lock_queue)
        free(TICKET_AT(node));
    FAR_DLIST_EACH (node, &window->grants)
        free(TICKET_AT(node));
    FAR_DLIST_EACH (node, &window->abandoned)
        free(TICKET_AT(node));
}

/* ---- Locking and unlocking at the origin ---- */

static far_status request_unlock(far_window *window, uint32_t rank, uint32_t holder,
                                 uint64_t ticket, far_loss loss)
{
    far_rma_call call = {.header = {FAR_RMA_UNLOCK, .rank = holder,
                                    .words = {window->collective.id, ticket, loss.word}}};
    return far_rma_call_run(window->group->members[rank].peer, &call);
}

static void keep_ticket(far_window *window, far_dlist *tickets, struct ticket *own)
{
    far_lock(&window->rma->lock);
    far_dlist_append(tickets, &own->node);
    far_unlock(&window->rma->lock);
}

/* Removes and returns the list's first ticket for `target`, or null if there is none. */
static struct ticket *take_ticket(far_window *window, far_dlist *tickets, uint32_t target)
{
    struct ticket *found = NULL;
    far_lock(&window->rma->lock);
    for (far_dlist *node = tickets->next; node != tickets && !found; node = node->next)
        /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): a ticket that was freed has left the list */
        if (TICKET_AT(node)->rank == target)
            found = TICKET_AT(node);
    if (found)
        far_dlist_remove(&found->node);
    far_unlock(&window->rma->lock);
    return found;
}

/* Takes a ticket out of the target's queue and frees it. If the ticket may still be queued, it is
 * put on the list `tickets` for another try. */
static far_status release_ticket(far_window *window, far_dlist *tickets, struct ticket *own,
                                 far_loss loss)
{
    far_status status = request_unlock(window, own->rank, window->group->rank, own->number, loss);
    if (status == FAR_OK || status == FAR_ERR_INVALID)
        free(own);
    else
        keep_ticket(window, tickets, own);
    return status;
}

/* An earlier unlock that failed may still have removed its ticket, so the next ticket is tried. */
static far_status unlock_by_call(far_window *window, uint32_t rank, far_loss loss)
{
    for (struct ticket *own; (own = take_ticket(window, &window->grants, rank));) {
        far_status status = release_ticket(window, &window->grants, own, loss);
        if (status != FAR_ERR_INVALID)
            return status;
    }
    return request_unlock(window, rank, window->group->rank, 0, loss);
}

/* If the unlock fails, the next rank that waits for the lock delivers the loss to the target. */
static far_status unlock_with_loss(far_window *window, uint32_t rank, far_loss loss)
{
    if (unlock_by_call(window, rank, loss) != FAR_OK) {
        far_lock(&window->rma->lock);
        window->targets[rank].unlock_failed = true;
        far_unlock(&window->rma->lock);
    }
    return far_loss_raise(loss);
}

static far_status withdraw_abandoned(far_window *window, uint32_t rank)
{
    for (struct ticket *own; (own = take_ticket(window, &window->abandoned, rank));) {
        far_status status = release_ticket(window, &window->abandoned, own, (far_loss){0});
        if (status != FAR_OK && status != FAR_ERR_INVALID)
            return status;
    }
    return FAR_OK;
}

/* Withdraws the blocking ticket if its rank has abandoned it and could not withdraw it. A failure
 * here only means that the next check tries again. */
static void withdraw_if_abandoned(far_window *window, uint32_t rank, const struct blocker *blocker)
{
    far_loss loss = {0};
    far_rma_call call = {
        .header = {FAR_RMA_QUERY_TICKET, .words = {window->collective.id, blocker->ticket, rank}},
        .reply = &loss,
        .reply_length = sizeof loss};
    if (far_rma_call_run(window->group->members[blocker->rank].peer, &call) == FAR_OK)
        (void)request_unlock(window, rank, blocker->rank, blocker->ticket, loss);
}

static far_status request_lock(far_window *window, uint32_t rank, const far_rma_call *call)
{
    const struct blocker *blocker = call->reply;
    FAR_TRY(far_rma_call_run(window->group->members[rank].peer, call));
    if (blocker->loss == FAR_OK)
        return FAR_OK;
    return far_loss_raise((far_loss){.status = blocker->loss, .origin = blocker->rank});
}

/* Fails if the rank at the head of the queue is gone, and did not unlock first. */
static far_status check_blocker(far_window *window, uint32_t rank, const far_rma_call *call)
{
    const struct blocker *blocker = call->reply;
    struct blocker before = *blocker;
    if (before.rank >= window->group->size)
        return FAR_FAIL(FAR_ERR_PROTOCOL, "the lock is held by a rank that does not exist");
    far_error pinged;
    far_error_keep(&pinged,
                   far_collective_ping(&window->collective, before.rank, FAR_SENT_RELEASED));
    if (pinged.status == FAR_OK) {
        withdraw_if_abandoned(window, rank, &before);
        return FAR_OK;
    }
    FAR_TRY(request_lock(window, rank, call));
    if (blocker->ticket != before.ticket || blocker->rank != before.rank)
        return FAR_OK;
    return far_fail(pinged.status, "rank %" PRIu32 " holds the lock: %s", before.rank,
                    pinged.message);
}

static far_status wait_in_queue(far_window *window, uint32_t rank, const far_rma_call *call)
{
    const struct blocker *blocker = call->reply;
    FAR_TRY(request_lock(window, rank, call));
    uint64_t since = blocker->ticket ? far_now() : 0;
    far_backoff backoff = {.spin = window->rma->agent->spin, .longest_nap = FAR_PROGRESS_PERIOD};
    for (uint64_t pinged_at = since; blocker->ticket;) {
        uint64_t now = far_now();
        if (now - since >= window->group->options.timeout)
            return FAR_FAIL(FAR_ERR_TIMEOUT, "rank %" PRIu32 " has held the lock past the timeout",
                            blocker->rank);
        if (now - pinged_at >= FAR_PING_PERIOD) {
            FAR_TRY(far_check_interrupted(&window->group->options));
            FAR_TRY(check_blocker(window, rank, call));
            pinged_at = far_now(); /* or a slow ping would leave no time to ask again */
            continue;
        }
        far_wait_let_progress(window->group);
        far_backoff_pause(&backoff, now);
        FAR_TRY(request_lock(window, rank, call));
    }
    return FAR_OK;
}

far_status far_lock_acquire(far_window *window, uint32_t rank, far_lock_mode mode)
{
    if (far_sync_lock(window, rank, mode))
        return FAR_OK;
    FAR_TRY(withdraw_abandoned(window, rank));
    uint64_t ticket = atomic_fetch_add(&window->last_ticket, 1) + 1;
    struct ticket *own = malloc(sizeof *own);
    if (!own)
        return FAR_FAIL_MEMORY("a lock");
    *own = (struct ticket){.number = ticket, .rank = rank};
    struct blocker blocker = {0};
    far_rma_call call = {.header = {FAR_RMA_LOCK, (uint8_t)mode, .rank = window->group->rank,
                                    .words = {window->collective.id, ticket}},
                         .reply = &blocker,
                         .reply_length = sizeof blocker};
    far_error waited;
    far_error_keep(&waited, wait_in_queue(window, rank, &call));
    if (waited.status == FAR_OK)
        keep_ticket(window, &window->grants, own);
    else /* the target may be what has failed */
        (void)release_ticket(window, &window->abandoned, own, (far_loss){0});
    return far_error_raise(&waited);
}

static far_status check_lock(const far_window *window, uint32_t rank, far_lock_mode mode)
{
    FAR_TRY(far_group_check_rank(window->group, rank));
    if (mode != FAR_LOCK_SHARED && mode != FAR_LOCK_EXCLUSIVE)
        return FAR_FAIL(FAR_ERR_INVALID, "%d is not a far_lock_mode", (int)mode);
    if (far_lock_is_deferred(window, rank))
        return FAR_FAIL(FAR_ERR_INVALID, "this rank has a deferred lock on rank %" PRIu32, rank);
    return FAR_OK;
}

far_status far_window_lock(far_window *window, uint32_t rank, far_lock_mode mode)
{
    FAR_CHECK_HANDLE(window);
    FAR_TRY(check_lock(window, rank, mode));
    return far_sync_lock(window, rank, mode) ? FAR_OK : far_lock_acquire(window, rank, mode);
}

far_status far_window_lock_deferred(far_window *window, uint32_t rank, far_lock_mode mode)
{
    FAR_CHECK_HANDLE(window);
    FAR_TRY(check_lock(window, rank, mode));
    if (far_sync_lock(window, rank, mode))
        return FAR_OK;
    if (rank == window->group->rank)
        return far_lock_acquire(window, rank, mode);
    atomic_store(&window->targets[rank].deferred_lock, (uint8_t)mode);
    return FAR_OK;
}

far_status far_window_lock_all(far_window *window)
{
    FAR_CHECK_HANDLE(window);
    const far_group *group = window->group;
    for (uint32_t rank = 0; rank < group->size; rank++)
        FAR_TRY(check_lock(window, rank, FAR_LOCK_SHARED));
    FAR_TRY(far_lock_acquire(window, group->rank, FAR_LOCK_PASSING));
    for (uint32_t rank = 0; rank < group->size; rank++)
        if (rank != group->rank)
            atomic_store_explicit(&window->targets[rank].deferred_lock, FAR_LOCK_PASSING,
                                  memory_order_release);
    return FAR_OK;
}

static far_status flush_and_unlock(far_window *window, uint32_t rank)
{
    bool held = true;
    far_error flushed;
    far_error_keep(&flushed, far_lock_is_deferred(window, rank)
                                 ? far_batch_unlock(window, rank, &held)
                                 : FAR_OK);
    far_status status = far_window_flush(window, rank);
    if (flushed.status == FAR_OK)
        far_error_keep(&flushed, status);
    far_loss loss = far_loss_towards(window, rank);
    if (FAR_UNLIKELY(loss.word))
        status = unlock_with_loss(window, rank, loss);
    else if (held && !far_sync_unlock(window, rank))
        status = unlock_by_call(window, rank, loss);
    FAR_TRY(far_error_raise(&flushed));
    return status;
}

/* An unlock in the sync words is a memory fence, and so needs no flush for direct accesses. */
static inline far_status unlock(far_window *window, uint32_t rank)
{
    if (!far_pending_exists(window) && !far_lock_is_deferred(window, rank) &&
        atomic_load(&window->targets[rank].loss) == FAR_OK && far_sync_unlock(window, rank))
        return FAR_OK;
    return flush_and_unlock(window, rank);
}

far_status far_window_unlock(far_window *window, uint32_t rank)
{
    FAR_CHECK_HANDLE(window);
    FAR_TRY(far_group_check_rank(window->group, rank));
    return unlock(window, rank);
}

far_status far_window_unlock_all(far_window *window)
{
    FAR_CHECK_HANDLE(window);
    far_error first = {.status = FAR_OK};
    for (uint32_t rank = 0; rank < window->group->size; rank++) {
        far_status status = unlock(window, rank);
        if (first.status == FAR_OK)
            far_error_keep(&first, status);
    }
    return far_error_raise(&first);
}
