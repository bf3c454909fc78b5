/* Pins large regions on their nearest ports before a transfer needs them. */
#include "backends/rdma/pin_state.h"

/* The region is entered, and the lock is not held. */
static void plan_region(far_rdma *rdma, far_region *region)
{
    far_region *widest = far_rdma_enter_wider(region);
    if (widest) {
        far_region_leave(widest);
        return;
    }
    uint32_t ports = far_rdma_ports_near(rdma, far_region_view_of(region));
    far_lock(&rdma->pins->lock);
    for (; ports; ports &= ports - 1) {
        struct pin *pin;
        if (far_rdma_pin_need(&rdma->domains[__builtin_ctz(ports)], region, &pin) != FAR_OK ||
            pin->export || pin->cached || pin->failure != FAR_OK)
            continue;
        pin->ahead = true;
        rdma->pins->ahead++;
        pin->wanted = pin->export_wanted = true;
        far_rdma_pin_enqueue(pin, FAR_RDMA_PIN_AHEAD);
    }
    far_unlock(&rdma->pins->lock);
}

static void plan(far_task *task)
{
    struct far_rdma_pins *pins = FAR_CONTAINER(task, struct far_rdma_pins, planner);
    far_lock(&pins->lock);
    for (far_dlist *node; (node = far_dlist_pop(&pins->to_plan));) {
        far_region *region = FAR_CONTAINER(node, struct record, unplanned)->region;
        if (far_region_enter(region) != FAR_OK)
            continue;
        far_unlock(&pins->lock);
        plan_region(pins->rdma, region);
        far_region_leave(region);
        far_lock(&pins->lock);
    }
    pins->planning = false;
    far_rdma_pins_announce(pins);
    far_unlock(&pins->lock);
}

void far_rdma_pin_ahead(far_rdma *rdma)
{
    struct far_rdma_pins *pins = rdma->pins;
    far_lock(&pins->lock);
    for (far_dlist *node; (node = far_dlist_pop(&pins->unplanned));)
        far_dlist_append(&pins->to_plan, node);
    if (!pins->planning && !far_dlist_empty(&pins->to_plan)) {
        pins->planning = true;
        pins->planner.run = plan;
        far_work_queue_add(&rdma->pinning, &pins->planner);
    }
    far_unlock(&pins->lock);
}

/* Memory that a card cannot reach takes another way, and unmapped memory is pinned when it is back.
 */
static far_status first_failure(struct far_rdma_pins *pins)
{
    FAR_DLIST_EACH (node, &pins->records)
        for (struct pin *pin = FAR_CONTAINER(node, struct record, node)->pins; pin; pin = pin->next)
            if (pin->failure != FAR_OK && pin->failure != FAR_ERR_UNSUPPORTED &&
                pin->failure != FAR_ERR_STALE)
                return far_fail(pin->failure, "%s",
                                pin->cause ? pin->cause : "cannot pin a region");
    return FAR_OK;
}

far_status far_rdma_wait_pinned(void *state, uint64_t until)
{
    struct far_rdma_pins *pins = ((far_rdma *)state)->pins;
    far_rdma_pin_ahead(state);
    far_lock(&pins->lock);
    while ((pins->planning || pins->ahead) && far_now() < until)
        far_rdma_pins_await(pins, until);
    far_status status = pins->planning || pins->ahead ? FAR_PENDING : first_failure(pins);
    far_unlock(&pins->lock);
    return status;
}
