/* Guards against late bytes. A write that was on a connection when the connection ended is neither
 * retried nor failed until the owner has fenced that connection. The fence is requested over every
 * rail that is up. */
#include "backends/tcp/link.h"

#include <stdlib.h>

enum { MOST_IDLE_DOUBTS = 64 };

struct doubt {
    far_chain node;
    uint64_t ticket;
    far_tcp_chunks chunks;
    bool abandoned;  /* one of its chunks has ended without the fence */
    bool unsettling; /* it holds one of the link's transfer blocks */
};

static struct doubt *doubt_of(far_chain *node)
{
    return FAR_CONTAINER(node, struct doubt, node);
}

static void settle(far_tcp_link *link, struct doubt *doubt)
{
    if (doubt->unsettling)
        far_link_settle(link->core);
    doubt->unsettling = false;
}

static void fail_all(far_tcp_chunks *chunks, far_status status)
{
    for (far_chunk *chunk = chunks->first; chunk; chunk = chunk->next)
        far_tcp_chunk_decide(chunk, status);
    far_tcp_hand_back(chunks);
}

far_status far_tcp_doubts_reserve(far_tcp_lane *lane)
{
    if (!lane->doubt && !(lane->doubt = calloc(1, sizeof *lane->doubt)))
        return FAR_FAIL_MEMORY("a connection");
    return FAR_OK;
}

void far_tcp_doubts_add(far_tcp_lane *lane, far_tcp_remains *remains)
{
    far_tcp_link *link = lane->rail->link;
    /* If no chunk is in doubt, a fence only frees a dead connection at the owner. */
    if (!remains->ticket || (!remains->doubtful.first && link->doubt_count >= MOST_IDLE_DOUBTS))
        return;
    struct doubt *doubt = lane->doubt;
    lane->doubt = NULL;
    doubt->ticket = remains->ticket;
    doubt->chunks = remains->doubtful;
    far_chain_append(&link->doubts, &doubt->node);
    link->doubt_count++;
}

/* A fence tells everything that a lost reply held, except a call's result and the cause of a
 * refusal. A chunk is left to be retried if it was not executed, or if its outcome is unknown and
 * it is repeatable. So a refused notification learns the cause when it is retried. A refused call
 * may have been executed in part. */
static void decide(far_chunk *chunk, const far_tcp_fence *fence)
{
    far_tcp_fate fate = far_tcp_fate_of(&fence->tally, chunk->scratch[FAR_TCP_REQUEST].number - 1);
    bool notification = chunk->kind == FAR_CHUNK_NOTIFY;
    if (chunk->kind == FAR_CHUNK_WRITE || fate == FAR_TCP_UNSERVED ||
        (notification && fate == FAR_TCP_REFUSED))
        return;
    if (fate == FAR_TCP_CARRIED_OUT && (notification || !chunk->reply_length))
        far_tcp_chunk_decide(chunk, FAR_OK);
    else if (!(chunk->flags & FAR_CHUNK_REPEATABLE))
        far_tcp_chunk_decide(chunk, FAR_FAIL(FAR_ERR_UNKNOWN_OUTCOME,
                                             "a connection broke, and its replies were lost"));
}

/* Moves the connection that `fence` answers for to `resolved`, unless another rail was first. */
static void resolve(far_tcp_link *link, const far_tcp_fence *fence, far_chain *resolved)
{
    FAR_CHAIN_EACH (node, &link->doubts) {
        struct doubt *doubt = doubt_of(node);
        /* NOLINTNEXTLINE(clang-analyzer-core.*): it takes the head of `resolved` for an entry */
        if (doubt->ticket != fence->ticket)
            continue;
        for (far_chunk *chunk = doubt->chunks.first; chunk; chunk = chunk->next)
            decide(chunk, fence);
        far_chain_remove(node);
        far_chain_append(resolved, node);
        link->doubt_count--;
    }
}

static void obey_orders(far_tcp_link *link, struct doubt *doubt)
{
    far_tcp_chunks all = doubt->chunks;
    far_tcp_chunks abandoned = {0};
    doubt->chunks = (far_tcp_chunks){0};
    for (far_chunk *chunk; (chunk = far_tcp_chunks_pop(&all));)
        far_tcp_chunks_push(
            far_chunk_order(chunk) == FAR_ORDER_ABANDON ? &abandoned : &doubt->chunks, chunk);
    if (!abandoned.first)
        return;
    if (!doubt->unsettling)
        far_link_unsettle(link->core);
    doubt->abandoned = doubt->unsettling = true;
    fail_all(&abandoned, FAR_FAIL(FAR_ERR_UNKNOWN_OUTCOME, "the peer does not answer"));
}

void far_tcp_doubts_tend(far_tcp_link *link)
{
    far_chain resolved;
    far_chain_init(&resolved);
    FAR_TCP_EACH (rail, link->rails, link->rail_count) {
        far_tcp_fence fence = {0};
        while (rail->way && far_tcp_stream_take_fence(&rail->lanes->stream, &fence))
            resolve(link, &fence, &resolved);
    }
    FAR_CHAIN_EACH (node, &link->doubts) {
        obey_orders(link, doubt_of(node));
        FAR_TCP_EACH (rail, link->rails, link->rail_count)
            if (rail->way)
                far_tcp_stream_fence(&rail->lanes->stream, doubt_of(node)->ticket);
    }
    FAR_CHAIN_EACH (node, &resolved) {
        settle(link, doubt_of(node));
        far_tcp_hand_back(&doubt_of(node)->chunks);
        free(doubt_of(node));
    }
}

bool far_tcp_doubts_block(const far_tcp_link *link)
{
    FAR_CHAIN_EACH (node, &link->doubts)
        if (doubt_of(node)->abandoned)
            return true;
    return false;
}

bool far_tcp_doubts_matter(const far_tcp_link *link)
{
    FAR_CHAIN_EACH (node, &link->doubts)
        if (doubt_of(node)->abandoned || doubt_of(node)->chunks.first)
            return true;
    return false;
}

/* The connections stay on the list: if the peer is not really gone, they are fenced before anything
 * else is sent. */
void far_tcp_doubts_condemn(far_tcp_link *link, far_status verdict)
{
    FAR_CHAIN_EACH (node, &link->doubts)
        for (far_chunk *chunk = doubt_of(node)->chunks.first; chunk; chunk = chunk->next)
            far_tcp_chunk_decide(chunk, verdict);
    FAR_CHAIN_EACH (node, &link->doubts) {
        struct doubt *doubt = doubt_of(node);
        doubt->abandoned |= doubt->chunks.first != NULL;
        settle(link, doubt);
        far_tcp_hand_back(&doubt->chunks);
    }
}

void far_tcp_doubts_free(far_tcp_link *link)
{
    for (far_chain *node; (node = far_chain_pop(&link->doubts));) {
        settle(link, doubt_of(node));
        free(doubt_of(node));
    }
}
