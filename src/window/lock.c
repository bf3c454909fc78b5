/* Window locks. The target keeps a queue of tickets. An origin repeats its request until its ticket
 * is granted, and meanwhile pings the rank at the head of the queue, so no thread of the target has
 * to wait or to send. While the queue is empty, the lock can be taken directly in the sync words.
 * The rank that holds it there counts as the head of any queue that forms later. */
#include "window/window.h"

#include "base/clock.h"
#include "window/ping.h"

#include <stdlib.h>
#include <string.h>

#define LONGEST_PAUSE FAR_MILLISECOND
#define PING_PERIOD (100 * FAR_MILLISECOND)

enum { MOST_LOCKERS = 1 << 20 };

struct locker {
    far_chain node;
    uint64_t ticket; /* unique within its rank, and never 0 */
    uint32_t rank;
    bool exclusive;
};

/* A ticket of this rank. An unlock names its ticket, since the target cannot tell that ticket from
 * one whose grant has not yet reached another thread of this rank. */
struct stub {
    far_chain node;
    uint64_t ticket;
    uint32_t target;
};

/* The reply to a lock request: the head of the queue, or a ticket of 0 if the lock is granted. If
 * `loss` is set, the lock will never be granted, and `rank` is the origin of the loss. */
struct obstacle {
    uint64_t ticket;
    uint32_t rank;
    uint32_t loss;
};

#define TICKET_OF_THE_BOARD UINT64_MAX

/* ---- Answering calls, under the RMA state's lock ---- */

static far_status queue_up(far_window *window, const far_head *head, struct obstacle *obstacle)
{
    if (window->lock_loss.word) {
        *obstacle =
            (struct obstacle){.rank = window->lock_loss.origin, .loss = window->lock_loss.status};
        return FAR_OK;
    }
    uint64_t ticket = head->words[1];
    struct locker *own = NULL;
    bool exclusive = head->type == FAR_LOCK_EXCLUSIVE;
    size_t ahead = 0;
    for (far_chain *node = window->lockers.next; node != &window->lockers; node = node->next) {
        struct locker *locker = FAR_CONTAINER(node, struct locker, node);
        if (locker->rank == head->rank && locker->ticket == ticket) {
            own = locker;
            break;
        }
        exclusive |= locker->exclusive;
        ahead++;
    }
    if (!own) {
        if (ahead == MOST_LOCKERS)
            return FAR_FAIL(FAR_ERR_LIMIT, "too many wait for the lock");
        if (!(own = malloc(sizeof *own)))
            return FAR_FAIL_MEMORY("a lock");
        *own = (struct locker){
            .ticket = ticket, .rank = head->rank, .exclusive = head->type == FAR_LOCK_EXCLUSIVE};
        far_chain_append(&window->lockers, &own->node);
    }
    const struct locker *first = FAR_CONTAINER(window->lockers.next, struct locker, node);
    *obstacle = (struct obstacle){first->ticket, first->rank, FAR_OK};
    uint64_t direct = window->board ? atomic_fetch_or(&window->board->lock, FAR_BOARD_LINE) : 0;
    if (direct & FAR_BOARD_HOLDER) {
        *obstacle = (struct obstacle){TICKET_OF_THE_BOARD,
                                      (uint32_t)(direct & FAR_BOARD_HOLDER) - 1, FAR_OK};
        exclusive |= (direct & FAR_BOARD_EXCLUSIVE) != 0;
        ahead++;
    }
    if (!ahead || !exclusive)
        *obstacle = (struct obstacle){0};
    return FAR_OK;
}

/* A ticket of 0 stands for a lock that the rank took directly in the sync words. */
static far_status leave_line(far_window *window, const far_head *head)
{
    uint64_t ticket = head->words[1];
    far_loss loss = {.word = head->words[2]};
    if (loss.status != FAR_OK) {
        window->lock_loss = loss;
        if (window->board)
            atomic_fetch_or(&window->board->lock, FAR_BOARD_LINE); /* never cleared again */
    }
    FAR_CHAIN_EACH (node, &window->lockers) {
        struct locker *locker = FAR_CONTAINER(node, struct locker, node);
        if (locker->rank == head->rank && locker->ticket == ticket) {
            far_chain_remove(node);
            free(locker);
            if (window->board && far_chain_empty(&window->lockers) && !window->lock_loss.word)
                atomic_fetch_and(&window->board->lock, ~FAR_BOARD_LINE);
            return FAR_OK;
        }
    }
    if (!ticket && window->board && far_board_release(window->board, head->rank))
        return FAR_OK;
    return FAR_FAIL(FAR_ERR_INVALID, "rank %" PRIu32 " holds no lock there", head->rank);
}

/* Answers a rank that waits behind one of this rank's tickets. Succeeds if this rank has abandoned
 * the ticket. The waiter may then unlock on this rank's behalf, and must pass on `*loss`. */
static far_status disown(far_window *window, uint64_t ticket, uint64_t target, far_loss *loss)
{
    if (target < window->group->size && window->targets[target].unlock_failed) {
        *loss = far_loss_towards(window, (uint32_t)target);
        return FAR_OK;
    }
    FAR_CHAIN_EACH (node, &window->strays)
        if (FAR_CONTAINER(node, struct stub, node)->ticket == ticket)
            return FAR_OK;
    return FAR_FAIL(FAR_ERR_BUSY, "the ticket has not been given up");
}

far_status far_lock_answer(far_hub *hub, const far_ask *ask)
{
    const far_head *head = &ask->head;
    bool locking = head->verb == FAR_VERB_LOCK;
    bool disowning = head->verb == FAR_VERB_DISOWN;
    union {
        struct obstacle obstacle;
        far_loss loss;
    } reply = {0};
    size_t reply_length = locking ? sizeof reply.obstacle : disowning ? sizeof reply.loss : 0;
    far_window *window = NULL;
    if (ask->reply_length != reply_length || (locking && !head->words[1]))
        return far_ask_refuse(ask);
    far_lock(&hub->lock);
    far_status status = far_window_find(hub, head->words[0], &window);
    if (status == FAR_OK && disowning)
        status = disown(window, head->words[1], head->words[2], &reply.loss);
    else if (status == FAR_OK)
        status = locking ? queue_up(window, head, &reply.obstacle) : leave_line(window, head);
    far_unlock(&hub->lock);
    if (reply_length)
        memcpy(ask->reply, &reply, reply_length);
    return status;
}

void far_lockers_free(far_window *window)
{
    FAR_CHAIN_EACH (node, &window->lockers)
        free(FAR_CONTAINER(node, struct locker, node));
    FAR_CHAIN_EACH (node, &window->grants)
        free(FAR_CONTAINER(node, struct stub, node));
    FAR_CHAIN_EACH (node, &window->strays)
        free(FAR_CONTAINER(node, struct stub, node));
}

/* ---- Locking and unlocking at the origin ---- */

static far_status ask_to_leave(far_window *window, uint32_t rank, uint64_t ticket, far_loss loss)
{
    far_ask ask = {.head = {FAR_VERB_UNLOCK, .rank = window->group->rank,
                            .words = {window->circle.id, ticket, loss.word}}};
    return far_ask_now(window->group->members[rank].peer, &ask);
}

static void keep_stub(far_window *window, far_chain *stubs, struct stub *stub)
{
    far_lock(&window->hub->lock);
    far_chain_append(stubs, &stub->node);
    far_unlock(&window->hub->lock);
}

/* Removes and returns the list's first ticket for `target`, or null if there is none. */
static struct stub *take_stub(far_window *window, far_chain *stubs, uint32_t target)
{
    struct stub *found = NULL;
    far_lock(&window->hub->lock);
    for (far_chain *node = stubs->next; node != stubs && !found; node = node->next)
        /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): a ticket that was freed has left the list */
        if (FAR_CONTAINER(node, struct stub, node)->target == target)
            found = FAR_CONTAINER(node, struct stub, node);
    if (found)
        far_chain_remove(&found->node);
    far_unlock(&window->hub->lock);
    return found;
}

/* Takes a ticket out of the target's queue and frees it. If the ticket may still be queued, it is
 * put on the list `tickets` for another try. */
static far_status hand_in(far_window *window, far_chain *stubs, struct stub *stub, far_loss loss)
{
    far_status status = ask_to_leave(window, stub->target, stub->ticket, loss);
    if (status == FAR_OK || status == FAR_ERR_INVALID)
        free(stub);
    else
        keep_stub(window, stubs, stub);
    return status;
}

/* An earlier unlock that failed may still have removed its ticket, so the next ticket is tried. */
static far_status unlock_by_call(far_window *window, uint32_t rank, far_loss loss)
{
    for (struct stub *stub; (stub = take_stub(window, &window->grants, rank));) {
        far_status status = hand_in(window, &window->grants, stub, loss);
        if (status != FAR_ERR_INVALID)
            return status;
    }
    return ask_to_leave(window, rank, 0, loss);
}

/* If the unlock fails, the next rank that waits for the lock delivers the loss to the target. */
static far_status unlock_with_loss(far_window *window, uint32_t rank, far_loss loss)
{
    if (unlock_by_call(window, rank, loss) != FAR_OK) {
        far_lock(&window->hub->lock);
        window->targets[rank].unlock_failed = true;
        far_unlock(&window->hub->lock);
    }
    return far_loss_raise(loss);
}

static far_status withdraw_strays(far_window *window, uint32_t rank)
{
    for (struct stub *stub; (stub = take_stub(window, &window->strays, rank));) {
        far_status status = hand_in(window, &window->strays, stub, (far_loss){0});
        if (status != FAR_OK && status != FAR_ERR_INVALID)
            return status;
    }
    return FAR_OK;
}

/* Withdraws the blocking ticket if its rank has abandoned it and could not withdraw it. A failure
 * here only means that the next check tries again. */
static void clear_if_stray(far_window *window, uint32_t rank, const struct obstacle *obstacle)
{
    const far_member *members = window->group->members;
    far_loss loss = {0};
    far_ask ask = {.head = {FAR_VERB_DISOWN, .words = {window->circle.id, obstacle->ticket, rank}},
                   .reply = &loss,
                   .reply_length = sizeof loss};
    if (far_ask_now(members[obstacle->rank].peer, &ask) != FAR_OK)
        return;
    ask = (far_ask){.head = {FAR_VERB_UNLOCK, .rank = obstacle->rank,
                             .words = {window->circle.id, obstacle->ticket, loss.word}}};
    (void)far_ask_now(members[rank].peer, &ask);
}

static far_status ask_for_lock(far_window *window, uint32_t rank, const far_ask *ask)
{
    const struct obstacle *obstacle = ask->reply;
    FAR_TRY(far_ask_now(window->group->members[rank].peer, ask));
    if (obstacle->loss == FAR_OK)
        return FAR_OK;
    return far_loss_raise((far_loss){.status = obstacle->loss, .origin = obstacle->rank});
}

/* Fails if the rank at the head of the queue is gone, and did not unlock first. */
static far_status check_on(far_window *window, uint32_t rank, const far_ask *ask)
{
    const struct obstacle *obstacle = ask->reply;
    struct obstacle before = *obstacle;
    if (before.rank >= window->group->size)
        return FAR_FAIL(FAR_ERR_PROTOCOL, "the lock is held by a rank that does not exist");
    far_error pinged;
    far_error_keep(&pinged, far_circle_ping(&window->circle, before.rank));
    if (pinged.status == FAR_OK) {
        clear_if_stray(window, rank, &before);
        return FAR_OK;
    }
    FAR_TRY(ask_for_lock(window, rank, ask));
    if (obstacle->ticket != before.ticket || obstacle->rank != before.rank)
        return FAR_OK;
    return far_fail(pinged.status, "rank %" PRIu32 " holds the lock: %s", before.rank,
                    pinged.message);
}

/* The pause between requests grows with the wait, and lengthens the wait by at most an eighth. */
static far_status wait_in_line(far_window *window, uint32_t rank, const far_ask *ask)
{
    const struct obstacle *obstacle = ask->reply;
    FAR_TRY(ask_for_lock(window, rank, ask));
    uint64_t since = obstacle->ticket ? far_now() : 0;
    for (uint64_t pinged_at = since; obstacle->ticket;) {
        uint64_t now = far_now();
        if (now - since >= window->group->timeout)
            return FAR_FAIL(FAR_ERR_TIMEOUT, "rank %" PRIu32 " has held the lock past the timeout",
                            obstacle->rank);
        if (now - pinged_at >= PING_PERIOD) {
            FAR_TRY(far_interrupter_poll(&window->group->interrupter));
            FAR_TRY(check_on(window, rank, ask));
            pinged_at = far_now(); /* or a slow ping would leave no time to ask again */
            continue;
        }
        if (now - since >= window->hub->agent->spin)
            far_nap(far_min((now - since) / 8, LONGEST_PAUSE));
        FAR_TRY(ask_for_lock(window, rank, ask));
    }
    return FAR_OK;
}

far_status far_window_lock(far_window *window, uint32_t rank, far_lock_mode mode)
{
    FAR_CHECK_HANDLE(window);
    FAR_TRY(far_group_check_rank(window->group, rank));
    if (mode != FAR_LOCK_SHARED && mode != FAR_LOCK_EXCLUSIVE)
        return FAR_FAIL(FAR_ERR_INVALID, "%d is not a far_lock_mode", (int)mode);
    if (far_board_lock(window, rank, mode))
        return FAR_OK;
    FAR_TRY(withdraw_strays(window, rank));
    uint64_t ticket = atomic_fetch_add(&window->last_ticket, 1) + 1;
    struct stub *stub = malloc(sizeof *stub);
    if (!stub)
        return FAR_FAIL_MEMORY("a lock");
    *stub = (struct stub){.ticket = ticket, .target = rank};
    struct obstacle obstacle = {0};
    far_ask ask = {.head = {FAR_VERB_LOCK, (uint8_t)mode, .rank = window->group->rank,
                            .words = {window->circle.id, ticket}},
                   .reply = &obstacle,
                   .reply_length = sizeof obstacle};
    far_error waited;
    far_error_keep(&waited, wait_in_line(window, rank, &ask));
    if (waited.status == FAR_OK)
        keep_stub(window, &window->grants, stub);
    else /* the target may be what has failed */
        (void)hand_in(window, &window->strays, stub, (far_loss){0});
    return far_error_raise(&waited);
}

far_status far_window_unlock(far_window *window, uint32_t rank)
{
    FAR_CHECK_HANDLE(window);
    FAR_TRY(far_group_check_rank(window->group, rank));
    far_error flushed;
    far_error_keep(&flushed, far_window_flush(window, rank));
    far_loss loss = far_loss_towards(window, rank);
    far_status status = FAR_OK;
    if (FAR_UNLIKELY(loss.word))
        status = unlock_with_loss(window, rank, loss);
    else if (!far_board_unlock(window, rank))
        status = unlock_by_call(window, rank, loss);
    FAR_TRY(far_error_raise(&flushed));
    return status;
}
