/* Guards against late bytes. A write that was on a connection when the connection ended is neither
 * retried nor failed until the owner has fenced that connection. The fence is requested over every
 * rail that is up. */
#include "net/link/link.h"

#include <stdlib.h>

enum { MAX_EMPTY_UNFENCED = 64 };

struct unfenced {
    far_dlist node;
    uint64_t ticket;
    far_net_chunks chunks;
    bool abandoned; /* one of its chunks has ended without the fence */
    bool blocking;  /* it holds one of the link's transfer blocks */
};

static struct unfenced *unfenced_of(far_dlist *node)
{
    return FAR_CONTAINER(node, struct unfenced, node);
}

static void unblock_transfers(far_net_link *link, struct unfenced *unfenced)
{
    if (unfenced->blocking)
        far_link_unblock_transfers(link->core);
    unfenced->blocking = false;
}

static void fail_all(far_net_chunks *chunks, far_status status)
{
    for (far_chunk *chunk = chunks->first; chunk; chunk = chunk->next)
        far_net_chunk_set_outcome(chunk, status);
    far_net_hand_back(chunks);
}

far_status far_net_unfenced_reserve(far_net_connection *connection)
{
    if (!connection->unfenced && !(connection->unfenced = calloc(1, sizeof *connection->unfenced)))
        return FAR_FAIL_MEMORY("a connection");
    return FAR_OK;
}

void far_net_unfenced_add(far_net_connection *connection, far_net_reset_result *leftover)
{
    far_net_link *link = connection->rail->link;
    /* If no chunk is in doubt, a fence only frees a dead connection at the owner. */
    if (!leftover->ticket ||
        (!leftover->in_doubt.first && link->unfenced_count >= MAX_EMPTY_UNFENCED))
        return;
    struct unfenced *unfenced = connection->unfenced;
    connection->unfenced = NULL;
    unfenced->ticket = leftover->ticket;
    unfenced->chunks = leftover->in_doubt;
    far_dlist_append(&link->unfenced_list, &unfenced->node);
    link->unfenced_count++;
}

/* A fence tells everything that a lost reply held, except a call's result and the cause of a
 * refusal. A chunk is left to be retried if it was not executed, or if its outcome is unknown and
 * it is repeatable. So a refused notification learns the cause when it is retried. A refused call
 * may have been executed in part. */
static void apply_fence(far_chunk *chunk, const far_net_fence *fence)
{
    far_net_request_result result =
        far_net_history_result(&fence->history, chunk->scratch[FAR_NET_REQUEST].number - 1);
    bool notification = chunk->kind == FAR_CHUNK_NOTIFY;
    if (chunk->kind == FAR_CHUNK_WRITE || result == FAR_NET_UNSERVED ||
        (notification && result == FAR_NET_REFUSED))
        return;
    if (result == FAR_NET_EXECUTED && (notification || !chunk->reply_length))
        far_net_chunk_set_outcome(chunk, FAR_OK);
    else if (!(chunk->flags & FAR_CHUNK_REPEATABLE))
        far_net_chunk_set_outcome(chunk, FAR_FAIL(FAR_ERR_UNKNOWN_OUTCOME,
                                                  "a connection broke, and its replies were lost"));
}

/* Moves the connection that `fence` answers for to `resolved`, unless another rail was first. */
static void resolve(far_net_link *link, const far_net_fence *fence, far_dlist *resolved)
{
    FAR_DLIST_EACH (node, &link->unfenced_list) {
        struct unfenced *unfenced = unfenced_of(node);
        /* NOLINTNEXTLINE(clang-analyzer-core.*): it takes the head of `resolved` for an entry */
        if (unfenced->ticket != fence->ticket)
            continue;
        for (far_chunk *chunk = unfenced->chunks.first; chunk; chunk = chunk->next)
            apply_fence(chunk, fence);
        far_dlist_remove(node);
        far_dlist_append(resolved, node);
        link->unfenced_count--;
    }
}

static void fail_abandoned(far_net_link *link, struct unfenced *unfenced)
{
    far_net_chunks all = unfenced->chunks;
    far_net_chunks abandoned = {0};
    unfenced->chunks = (far_net_chunks){0};
    for (far_chunk *chunk; (chunk = far_net_chunks_pop(&all));)
        far_net_chunks_push(
            far_chunk_order(chunk) == FAR_ORDER_ABANDON ? &abandoned : &unfenced->chunks, chunk);
    if (!abandoned.first)
        return;
    if (!unfenced->blocking)
        far_link_block_transfers(link->core);
    unfenced->abandoned = unfenced->blocking = true;
    fail_all(&abandoned, FAR_FAIL(FAR_ERR_UNKNOWN_OUTCOME, "the peer does not answer"));
}

void far_net_unfenced_update(far_net_link *link)
{
    far_dlist resolved;
    far_dlist_init(&resolved);
    FAR_NET_EACH(rail, link->rails, link->rail_count)
    {
        far_net_fence fence = {0};
        while (rail->candidate && far_net_stream_take_fence(&rail->connections->stream, &fence))
            resolve(link, &fence, &resolved);
    }
    FAR_DLIST_EACH (node, &link->unfenced_list) {
        fail_abandoned(link, unfenced_of(node));
        FAR_NET_EACH(rail, link->rails, link->rail_count)
        if (rail->candidate)
            far_net_stream_fence(&rail->connections->stream, unfenced_of(node)->ticket);
    }
    FAR_DLIST_EACH (node, &resolved) {
        unblock_transfers(link, unfenced_of(node));
        far_net_hand_back(&unfenced_of(node)->chunks);
        free(unfenced_of(node));
    }
}

bool far_net_unfenced_has_abandoned(const far_net_link *link)
{
    FAR_DLIST_EACH (node, &link->unfenced_list)
        if (unfenced_of(node)->abandoned)
            return true;
    return false;
}

bool far_net_unfenced_has_requests(const far_net_link *link)
{
    FAR_DLIST_EACH (node, &link->unfenced_list)
        if (unfenced_of(node)->abandoned || unfenced_of(node)->chunks.first)
            return true;
    return false;
}

/* The connections stay on the list: if the peer is not really gone, they are fenced before anything
 * else is sent. */
void far_net_unfenced_fail_chunks(far_net_link *link, far_status error)
{
    FAR_DLIST_EACH (node, &link->unfenced_list)
        for (far_chunk *chunk = unfenced_of(node)->chunks.first; chunk; chunk = chunk->next)
            far_net_chunk_set_outcome(chunk, error);
    FAR_DLIST_EACH (node, &link->unfenced_list) {
        struct unfenced *unfenced = unfenced_of(node);
        unfenced->abandoned |= unfenced->chunks.first != NULL;
        unblock_transfers(link, unfenced);
        far_net_hand_back(&unfenced->chunks);
    }
}

void far_net_unfenced_free(far_net_link *link)
{
    for (far_dlist *node; (node = far_dlist_pop(&link->unfenced_list));) {
        unblock_transfers(link, unfenced_of(node));
        free(unfenced_of(node));
    }
}
