#include "core/fence.h"

#include "core/link.h"

static far_fence *fence_at(far_dlist *node)
{
    return FAR_CONTAINER(node, far_fence, node);
}

static void fail_all(far_chunk_queue *chunks, far_status status)
{
    for (far_chunk *chunk = chunks->first; chunk; chunk = chunk->next)
        far_chunk_set_outcome(chunk, status);
    far_chunks_hand_back(chunks);
}

void far_fence_init(far_fence *fence, far_link *link)
{
    *fence = (far_fence){.link = link};
    far_dlist_init(&fence->node);
}

static void add_locked(far_fence *fence, far_chunk_queue *chunks)
{
    for (far_chunk *chunk; (chunk = far_chunk_pop(chunks)); far_chunk_push(&fence->chunks, chunk))
        far_chunk_set_outcome(chunk, FAR_PENDING);
    if ((fence->chunks.first || fence->abandoned) && far_dlist_empty(&fence->node))
        far_dlist_append(&fence->link->fences, &fence->node);
}

void far_fence_add(far_fence *fence, far_chunk_queue *chunks)
{
    far_lock(&fence->link->fence_lock);
    add_locked(fence, chunks);
    far_unlock(&fence->link->fence_lock);
}

void far_fence_merge(far_fence *fence, far_fence *other)
{
    far_lock(&fence->link->fence_lock);
    bool blocks_twice = fence->blocking && other->blocking;
    fence->blocking |= other->blocking;
    fence->abandoned |= other->abandoned;
    add_locked(fence, &other->chunks);
    far_dlist_remove(&other->node);
    other->abandoned = other->blocking = false;
    far_unlock(&fence->link->fence_lock);
    if (blocks_twice)
        far_link_unblock_transfers(fence->link);
}

bool far_fence_is_pending(const far_fence *fence)
{
    far_lock(&fence->link->fence_lock);
    bool pending = !far_dlist_empty(&fence->node);
    far_unlock(&fence->link->fence_lock);
    return pending;
}

far_chunk_queue far_fence_complete(far_fence *fence)
{
    far_lock(&fence->link->fence_lock);
    far_fence completed = *fence;
    far_dlist_remove(&fence->node);
    fence->chunks = (far_chunk_queue){0};
    fence->abandoned = fence->blocking = false;
    far_unlock(&fence->link->fence_lock);
    if (completed.blocking)
        far_link_unblock_transfers(fence->link);
    return completed.chunks;
}

void far_fences_fail(far_link *link, far_status status)
{
    far_chunk_queue failed = {0};
    unsigned blocks = 0;
    far_lock(&link->fence_lock);
    FAR_DLIST_EACH (node, &link->fences) {
        far_fence *fence = fence_at(node);
        for (far_chunk *chunk; (chunk = far_chunk_pop(&fence->chunks));)
            far_chunk_push(&failed, chunk);
        blocks += fence->blocking;
        fence->blocking = false;
        fence->abandoned = true;
    }
    far_unlock(&link->fence_lock);
    while (blocks-- > 0)
        far_link_unblock_transfers(link);
    fail_all(&failed, status);
}

static void take_abandoned(far_fence *fence, far_chunk_queue *abandoned)
{
    far_chunk_queue all = fence->chunks;
    fence->chunks = (far_chunk_queue){0};
    for (far_chunk *chunk; (chunk = far_chunk_pop(&all));) {
        bool stays = far_chunk_order(chunk) != FAR_ORDER_ABANDON;
        far_chunk_push(stays ? &fence->chunks : abandoned, chunk);
        if (stays || fence->blocking)
            continue;
        far_link_block_transfers(fence->link);
        fence->abandoned = fence->blocking = true;
    }
}

void far_fences_abandon(far_link *link)
{
    far_chunk_queue abandoned = {0};
    far_lock(&link->fence_lock);
    FAR_DLIST_EACH (node, &link->fences)
        take_abandoned(fence_at(node), &abandoned);
    far_unlock(&link->fence_lock);
    if (abandoned.first)
        fail_all(&abandoned, FAR_FAIL(FAR_ERR_UNKNOWN_OUTCOME, "the peer does not answer"));
}

bool far_fences_pending(far_link *link)
{
    far_lock(&link->fence_lock);
    bool pending = !far_dlist_empty(&link->fences);
    far_unlock(&link->fence_lock);
    return pending;
}

bool far_fences_abandoned(far_link *link)
{
    bool abandoned = false;
    far_lock(&link->fence_lock);
    FAR_DLIST_EACH (node, &link->fences)
        abandoned |= fence_at(node)->abandoned;
    far_unlock(&link->fence_lock);
    return abandoned;
}
