/* Memory to move, without the harness's model of its contents, which would outweigh the library. */
#include "scale.h"

#include <string.h>

struct order {
    far_agent *agent;
    store place;
};

static far_status create_here(void *argument)
{
    struct order *order = argument;
    uint64_t each = order->place.length / POOL_REGIONS;
    host_medium.allocate(&order->place);
    memset(far_pointer(order->place.address), 1, order->place.length);
    for (size_t i = 0; i < POOL_REGIONS; i++) {
        far_region *region;
        FAR_TRY(far_region_register(order->agent, far_pointer(order->place.address + i * each),
                                    each, NULL, &region));
    }
    return FAR_OK;
}

static void destroy(void *argument)
{
    pool *self = argument;
    if (self->owner->home)
        return; /* it goes with its process */
    node_destroy(self->owner);
    host_medium.release(&self->place);
}

pool *pool_create(node *owner, uint64_t least_bytes)
{
    uint64_t each = far_round_up(least_bytes / POOL_REGIONS + 1, 128 * FAR_KIB);
    struct order order = {owner->agent, {.length = each * POOL_REGIONS}};
    check_ok(process_call(owner->home, create_here, &order, sizeof order));
    pool *self = test_memory(1, sizeof *self);
    *self = (pool){owner, order.place};
    test_defer(destroy, self);
    return self;
}

void see_through(far_transfer *transfer)
{
    check_ok(far_transfer_wait(transfer, PATIENCE));
}

pair pair_open(const char *options, uint64_t pool_bytes)
{
    node *there = node_start(process_start(NULL), "there", options);
    node *here = node_start(NULL, "here", options);
    pair two = {pool_create(here, pool_bytes), pool_create(there, pool_bytes), here->agent, NULL};
    two.peer = node_meet(here, there);

    /* Each way, and large enough to make the connections for bulk data. */
    far_block local = {two.local->place.address, 128 * FAR_KIB, 0};
    far_block remote = {two.remote->place.address, 128 * FAR_KIB, 0};
    for (far_operation operation = FAR_READ; operation <= FAR_WRITE; operation++) {
        far_transfer *transfer;
        check_ok(far_transfer_create(two.agent, operation, &local, two.peer, &remote, 1, NULL,
                                     &transfer));
        check_ok(far_transfer_post(transfer));
        see_through(transfer);
        check_ok(far_transfer_release(transfer));
    }
    return two;
}
