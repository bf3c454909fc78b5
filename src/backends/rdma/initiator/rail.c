/* What happens each time that a rail's lock is released, and the watch for a rail that stalls. */
#include "backends/rdma/initiator/rail.h"

#include <stdlib.h>

#define TICK (50 * FAR_MILLISECOND)
#define PROBE_TIMEOUT (3 * FAR_SECOND) /* and the time that a card has to report its timeout */
#define DEREGISTER_TIMEOUT FAR_SECOND  /* for which a stalled rail may hold a deregistration up */

/* A card that goes on refusing keys which its owner has just given is taken to be broken. */
enum { MOST_REFUSALS = 8 };

static bool is_live(const far_rdma_rail *rail)
{
    return rail->state == FAR_RDMA_RAIL_READY || rail->state == FAR_RDMA_RAIL_PROBING;
}

/* Returns whether the card has work that will end without the owner's processor. */
static bool has_work_out(const far_rdma_rail *rail)
{
    if (rail->state != FAR_RDMA_RAIL_READY)
        return rail->state == FAR_RDMA_RAIL_PROBING;
    return rail->for_messages ? rail->mailbox->sending : !far_dlist_empty(&rail->posted);
}

static bool expects_completion(const far_rdma_rail *rail)
{
    return has_work_out(rail) || (is_live(rail) && !far_dlist_empty(&rail->posted));
}

/* ---- Posting and reaping ---- */

static void post_ready(far_rdma_rail *rail)
{
    FAR_DLIST_EACH (node, &rail->ready) {
        far_rdma_op *op = far_rdma_op_at(node);
        if (rail->state != FAR_RDMA_RAIL_READY)
            return;
        far_status status = rail->provider->post(rail->connection, &op->work);
        if (status != FAR_PENDING)
            far_rdma_op_move(op, &rail->posted);
        if (status > FAR_PENDING)
            far_rdma_rail_fail(rail);
    }
}

static void handle_error(far_rdma_rail *rail, far_rdma_work *work)
{
    far_rdma_op *op =
        work == &rail->probe || rail->for_messages ? NULL : FAR_CONTAINER(work, far_rdma_op, work);
    if (op && work->result == FAR_RDMA_FAULT) {
        far_error fault;
        far_error_keep(&fault, FAR_ERR_DEVICE);
        if (far_rdma_holds_are_current(op))
            far_chunk_set_outcome(op->chunk, far_error_raise(&fault));
        far_rdma_rail_reset(rail);
    } else if (!rail->for_messages && work->result == FAR_RDMA_REFUSED &&
               ++rail->refusals < MOST_REFUSALS) {
        far_rdma_rail_reset(rail); /* asking for the keys again tells which was withdrawn */
    } else {
        far_rdma_rail_fail(rail);
    }
}

bool far_rdma_rail_reap(far_rdma_rail *rail)
{
    uint64_t before = rail->completions;
    for (far_rdma_work *work;
         expects_completion(rail) && (work = rail->provider->reap(rail->connection));) {
        rail->completions++;
        if (work->result != FAR_RDMA_DONE)
            handle_error(rail, work);
        else if (work == &rail->probe)
            far_rdma_rail_probed(rail);
        else if (!rail->for_messages)
            far_rdma_op_completed(FAR_CONTAINER(work, far_rdma_op, work));
        else if (far_rdma_message_completed(rail, work) != FAR_OK)
            far_rdma_rail_fail(rail);
    }
    return rail->completions != before;
}

/* A thread that stops polling counts itself out and then looks at `expects`, so either that thread
 * has the rail armed or this one sees that it must. Returns whether it has armed the rail. */
static bool watch(far_rdma_rail *rail)
{
    bool expects = expects_completion(rail);
    if (expects != atomic_load_explicit(&rail->expects, memory_order_relaxed))
        atomic_store(&rail->expects, expects);
    if (!rail->ticking && (expects || !far_dlist_empty(&rail->spares))) {
        rail->ticking = true;
        rail->moved_at = far_now();
        far_loop_defer(rail->link->rdma->loop, &rail->tick, TICK);
    }
    if (!expects || rail->armed || atomic_load(&rail->link->pollers))
        return false;
    rail->provider->arm(rail->connection);
    rail->armed = true;
    return true;
}

static void advance(far_rdma_rail *rail)
{
    for (far_chunk *chunk = far_inbox_take(&rail->inbox), *next; chunk; chunk = next) {
        next = chunk->next;
        far_rdma_op_accept(rail, chunk);
    }
    do {
        while (rail->rescan) {
            rail->rescan = false;
            FAR_DLIST_EACH (node, &rail->waiting)
                far_rdma_op_advance(far_rdma_op_at(node));
        }
        post_ready(rail);
    } while (far_rdma_rail_reap(rail) || watch(rail));
    if (rail->state == FAR_RDMA_RAIL_CLOSED && rail->health == FAR_RDMA_UP &&
        !far_dlist_empty(&rail->waiting))
        far_rdma_rail_connect(rail);
}

static void take_all(far_chunk_queue *from, far_chunk_queue *to)
{
    for (far_chunk *chunk; (chunk = far_chunk_pop(from));)
        far_chunk_push(to, chunk);
}

bool far_rdma_rail_unlock(far_rdma_rail *rail)
{
    far_chunk_queue ended = {0};
    far_chunk_queue rerouted = {0};
    do {
        advance(rail);
        take_all(&rail->ended, &ended);
        take_all(&rail->rerouted, &rerouted);
    } while (!far_unlock_unless_pending(&rail->lock));
    bool any = ended.first || rerouted.first;
    far_chunks_hand_back(&ended);
    for (far_chunk *chunk; (chunk = far_chunk_pop(&rerouted));)
        far_chunk_reroute_with(chunk, (uint32_t)chunk->scratch[0].number);
    return any;
}

static void on_wake(far_task *task)
{
    far_rdma_rail *rail = FAR_CONTAINER(task, far_rdma_rail, waiter.task);
    far_lock(&rail->lock);
    rail->armed = false;
    rail->rescan = true;
    far_rdma_rail_unlock(rail);
}

/* ---- Stalls ---- */

static void on_ping(far_rdma_question *question, far_status status, far_reader *reply)
{
    (void)reply;
    question->rail->pinging = false;
    if (status == FAR_ERR_BUSY)
        far_rdma_rail_reset(question->rail);
    else if (status != FAR_OK)
        far_rdma_rail_fail(question->rail);
}

static bool holds_up_deregistration(far_rdma_rail *rail)
{
    far_dlist *lists[] = {&rail->posted, &rail->ready};
    bool any = false;
    for (size_t i = 0; i < FAR_COUNT(lists); i++)
        FAR_DLIST_EACH (node, lists[i])
            any |= far_rdma_holds_are_awaited(far_rdma_op_at(node));
    return any;
}

/* A card gets no word that its peer has died, has revoked this agent or has lost its link. The
 * control channel finds those out long before the card's timeout. */
static void handle_stall(far_rdma_rail *rail, uint64_t stalled)
{
    bool probing = rail->state == FAR_RDMA_RAIL_PROBING;
    if (has_work_out(rail) &&
        stalled >= PROBE_TIMEOUT + (probing ? 0 : rail->domain->port->timeout)) {
        (void)far_fail(FAR_ERR_TIMEOUT, "no packet is answered");
        far_rdma_rail_fail(rail);
    } else if (stalled >= DEREGISTER_TIMEOUT && holds_up_deregistration(rail)) {
        far_rdma_rail_reset(rail);
    } else if (!rail->pinging) {
        uint8_t bytes[FAR_RDMA_HEADER_BYTES];
        far_writer request = far_rdma_request_begin(rail, FAR_RDMA_PING, bytes, sizeof bytes);
        rail->pinging = far_rdma_ask(rail, &request, 0, on_ping, NULL) == FAR_OK;
    }
}

/* Counting completions keeps the clock off the way of a chunk. */
static void on_tick(far_task *task)
{
    far_rdma_rail *rail = FAR_CONTAINER(task, far_rdma_rail, tick);
    uint64_t now = far_now();
    far_lock(&rail->lock);
    (void)far_rdma_rail_reap(rail);
    bool moved = rail->completions != rail->completions_seen;
    rail->completions_seen = rail->completions;
    if (moved)
        rail->moved_at = now;
    else if (expects_completion(rail))
        handle_stall(rail, now - rail->moved_at);
    rail->ticking = moved || expects_completion(rail);
    if (rail->ticking)
        far_loop_defer(rail->link->rdma->loop, task, TICK);
    else
        far_rdma_ops_free(&rail->spares);
    far_rdma_rail_unlock(rail);
}

/* ---- Creating and freeing ---- */

far_status far_rdma_rail_create(far_rdma_link *link, const far_rdma_pair *pair, bool for_messages,
                                far_rdma_rail **rail)
{
    far_rdma_rail *made = aligned_alloc(FAR_CACHE_LINE, sizeof *made);
    if (!made)
        return FAR_FAIL_MEMORY("a rail");
    *made = (far_rdma_rail){.next = link->rails,
                            .link = link,
                            .domain = &link->rdma->domains[pair->local],
                            .provider = link->rdma->provider,
                            .number = link->rail_count++,
                            .remote_port = pair->remote,
                            .for_messages = for_messages,
                            .inbox = FAR_INBOX_OF(far_chunk, next),
                            .attempt = 1,
                            .waiter.task.run = on_wake,
                            .tick.run = on_tick};
    far_dlist *lists[] = {&made->waiting, &made->ready,     &made->posted,     &made->asking,
                          &made->spares,  &made->questions, &made->waiter.node};
    for (size_t i = 0; i < FAR_COUNT(lists); i++)
        far_dlist_init(lists[i]);
    link->rails = *rail = made;
    return FAR_OK;
}

void far_rdma_rail_free(far_rdma_rail *rail)
{
    far_rdma_waiter_cancel(rail->link->rdma, &rail->waiter);
    far_loop_cancel(rail->link->rdma->loop, &rail->tick);
    far_rdma_ops_free(&rail->spares);
    FAR_DLIST_EACH (node, &rail->questions)
        free(FAR_CONTAINER(node, far_rdma_question, node));
    free(rail);
}
