/* Transfers in flight, each with a notification. The peer is stopped while they are posted. */
#include "scale.h"

enum { BLOCK_BYTES = 4096 };

static void post_all(far_transfer **transfers, size_t count)
{
    for (size_t i = 0; i < count; i++)
        check_ok(far_transfer_post(transfers[i]));
}

static void collect(far_queue *queue, size_t count)
{
    for (size_t taken; count > 0; count -= taken) {
        far_event events[64];
        check_ok(far_queue_wait(queue, events, FAR_COUNT(events), PATIENCE, &taken));
        for (size_t i = 0; i < taken; i++)
            check_ok(events[i].status);
    }
}

void scale_flight(const workload *self, size_t count)
{
    pair two = pair_open(self->options, scale_most() * BLOCK_BYTES);
    process *other = two.remote->owner->home;
    far_transfer **transfers = test_memory(count, sizeof(far_transfer *));
    const uint32_t *order = test_permutation(count);
    far_transfer_options options = {sizeof options, .notification = "done",
                                    .notification_length = 4};
    check_ok(far_queue_create(two.agent, &options.queue));
    process_stop(other);

    step_begin();
    for (size_t i = 0; i < count; i++) {
        far_block local = {two.local->place.address + i * BLOCK_BYTES, BLOCK_BYTES, 0};
        far_block remote = {two.remote->place.address + i * BLOCK_BYTES, BLOCK_BYTES, 0};
        check_ok(far_transfer_create(two.agent, self->variant, &local, two.peer, &remote, 1,
                                     &options, &transfers[i]));
    }
    step_end("make", count);
    post_all(transfers, count);
    step_end("post", count);
    process_resume(other);
    collect(options.queue, count);
    step_end("complete", count);

    /* A stopped peer confirms nothing, so a write that has left takes a fixed time to cancel. */
    if (self->variant == FAR_READ) {
        process_stop(other);
        post_all(transfers, count);
    }
    step_begin();
    for (size_t i = 0; i < count; i++)
        check_ok(far_transfer_release(transfers[order[i]]));
    step_end(self->variant == FAR_READ ? "cancel and release" : "release", count);
    check_ok(far_queue_release(options.queue));
}
