/* What becomes of an outbox when its peer is removed or its agent ends. */
#include "core/outbox.h"

#include "core/agent.h"
#include "core/outbox_state.h"

#include <farcopy/backend/clock.h>
#include <farcopy/backend/loop.h>

#include <stdlib.h>

/* These limit how long an agent that ends waits for a receipt, and for a connection. They count
 * from the peer's last progress. */
#define CLOSING_WAIT (100 * FAR_MILLISECOND)
#define UNSENT_CLOSING_WAIT (500 * FAR_MILLISECOND)

void far_outbox_request_receipt(far_peer *peer)
{
    far_outbox *outbox = atomic_load(&peer->outbox);
    if (!outbox)
        return;
    far_lock(&outbox->lock);
    /* A peer that has long been stalled or full may have recovered since it was last asked. */
    outbox->progress_at = far_now();
    outbox->pause = FAR_RECEIPT_DELAY;
    far_outbox_request_receipt_now(outbox);
    far_unlock(&outbox->lock);
}

static uint64_t closing_wait(const far_outbox *outbox)
{
    return outbox->furthest < outbox->buffer.end ? UNSENT_CLOSING_WAIT : CLOSING_WAIT;
}

void far_outbox_drain(far_peer *peer)
{
    far_outbox *outbox = atomic_load(&peer->outbox);
    if (!outbox)
        return;
    far_lock(&outbox->lock);
    while (!far_send_buffer_empty(&outbox->buffer) && !outbox->refusing &&
           far_outbox_await_change(outbox, outbox->progress_at + closing_wait(outbox)))
        continue;
    far_unlock(&outbox->lock);
}

void far_outbox_interrupt(far_peer *peer)
{
    far_outbox *outbox = atomic_load(&peer->outbox);
    if (!outbox)
        return;
    far_lock(&outbox->lock);
    far_outbox_wake_waiters(outbox);
    far_unlock(&outbox->lock);
}

static void stop_task(void *argument)
{
    far_outbox *outbox = argument;
    far_loop_cancel(outbox->peer->agent->loop, &outbox->task);
    outbox->timer = 0;
}

far_outbox *far_outbox_detach(far_peer *peer)
{
    far_outbox *outbox = atomic_exchange(&peer->outbox, NULL);
    if (!outbox)
        return NULL;
    far_loop_call(peer->agent->loop, stop_task, outbox);
    far_outbox_collect_last(outbox);
    if (!far_send_buffer_empty(&outbox->buffer))
        return outbox;
    free(outbox);
    return NULL;
}

/* The old connection still delivers what it holds, so the new one begins with a receipt. */
void far_outbox_linger(far_outbox *outbox, far_peer *peer)
{
    far_lock(&outbox->lock);
    outbox->peer = peer;
    outbox->lingering = outbox->halted = true;
    outbox->due = far_now() + FAR_RECEIPT_DELAY;
    far_send_buffer_seek(&outbox->buffer, far_send_buffer_floor(&outbox->buffer));
    outbox->buffer.received = outbox->buffer.sent;
    atomic_store(&peer->outbox, outbox);
    far_outbox_run_at(outbox, outbox->due);
    far_unlock(&outbox->lock);
}

void far_outbox_adopt(far_peer *peer)
{
    far_outbox *outbox = atomic_load(&peer->outbox);
    far_lock(&outbox->lock);
    outbox->lingering = outbox->halted = false;
    far_unlock(&outbox->lock);
}

void far_outbox_free(far_outbox *outbox, const far_peer *peer)
{
    if (!outbox)
        return;
    far_outbox_give_up(outbox, peer,
                       "the peer had not confirmed them when its connection was closed");
    free(outbox);
}
