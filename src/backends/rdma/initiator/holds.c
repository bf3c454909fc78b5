/* Keeps an operation's local regions registered while the card may use them. */
#include "backends/rdma/initiator/rail.h"
#include "backends/rdma/room.h"

#include <farcopy/backend/array.h>

static void use_cached(far_rdma_hold *hold)
{
    hold->pieces = hold->cached->handle;
    hold->offset = far_region_view_of(hold->entered)->address - hold->cached->address;
}

/* The pin may be that of a wider region. */
static void use_pin(far_rdma_op *op, far_rdma_hold *hold, const far_region *region)
{
    const far_rdma_pin *pin = hold->pin;
    hold->pieces = pin->pieces;
    hold->offset = pin->offset;
    if (FAR_UNLIKELY(pin->region != region))
        hold->offset +=
            far_region_view_of(region)->address - far_region_view_of(pin->region)->address;
    op->remappable |= pin->stamp != 0;
}

static far_status request_pin(far_rdma_op *op, far_region *region)
{
    op->waited_since = op->waited_since ? op->waited_since : far_now();
    return far_rdma_pin_request(op->rail->domain, region, op->waited_since, &op->rail->waiter);
}

/* For a region whose own pin is not open. The caller may free unregistered memory between posts, so
 * only the cache knows whether a registration of that is still good. */
static far_status hold_slowly(far_rdma_op *op, far_rdma_hold *hold, far_region *region)
{
    far_rdma_domain *domain = op->rail->domain;
    FAR_TRY(far_region_enter(region));
    hold->entered = region;
    if (!far_region_owner(region)) {
        FAR_TRY(far_region_find_pin(region, &domain->registrar, &hold->cached));
        use_cached(hold);
        return FAR_OK;
    }
    far_region *widest = far_rdma_enter_wider(region);
    if (widest) {
        hold->pin = far_rdma_pin_enter(domain, widest);
        far_status status = hold->pin ? FAR_OK : request_pin(op, widest);
        far_region_leave(widest);
        if (status == FAR_OK)
            use_pin(op, hold, region);
        if (status <= FAR_PENDING)
            return status;
    }
    return request_pin(op, region);
}

/* The outcome that decides what the operation does next. */
static far_status graver(far_status a, far_status b)
{
    static const far_status order[] = {FAR_OK, FAR_ERR_NOT_FOUND, FAR_ERR_UNSUPPORTED, FAR_PENDING};
    for (size_t i = 0; i < FAR_COUNT(order); i++)
        if (a == order[i] || b == order[i])
            return a == order[i] ? b : a;
    return a;
}

far_status far_rdma_holds_take(far_rdma_op *op, const far_region_table *regions)
{
    const far_rdma_domain *domain = op->rail->domain;
    FAR_TRY(FAR_RESERVE(op->holds, op->hold_capacity, regions->count));
    far_status all = FAR_OK;
    bool requested = op->waited_since;
    for (uint32_t i = 0; i < regions->count; i++) {
        far_region *region = regions->regions[i];
        far_rdma_hold *hold = &op->holds[op->hold_count++];
        *hold = (far_rdma_hold){.pin = far_rdma_pin_enter(domain, region)};
        if (hold->pin) {
            use_pin(op, hold, region);
            continue;
        }
        all = graver(all, hold_slowly(op, hold, region));
        if (all > FAR_PENDING && all != FAR_ERR_NOT_FOUND && all != FAR_ERR_UNSUPPORTED)
            break;
        if (all == FAR_PENDING && requested) /* the first try has requested the others too */
            break;
    }
    return all;
}

far_status far_rdma_holds_pin(far_rdma_op *op)
{
    far_rdma_domain *domain = op->rail->domain;
    for (far_rdma_hold *hold = op->holds; hold < op->holds + op->hold_count; hold++) {
        if (hold->pieces)
            continue;
        const far_region_view *view = far_region_view_of(hold->entered);
        far_status status;
        do
            status = far_region_pin(hold->entered, &domain->registrar, &hold->cached);
        while (view->kind == FAR_KIND_HOST &&
               far_rdma_pins_evict(domain, status, view->length, far_now()));
        FAR_TRY(far_rdma_is_staged_for_now(view, status) ? FAR_ERR_UNSUPPORTED : status);
        use_cached(hold);
    }
    return FAR_OK;
}

void far_rdma_holds_release(far_rdma_op *op)
{
    for (const far_rdma_hold *hold = op->holds, *end = hold + op->hold_count; hold < end; hold++) {
        if (hold->pin)
            far_gate_leave(&hold->pin->gate);
        if (FAR_UNLIKELY(hold->cached))
            far_cache_release(hold->cached);
        if (FAR_UNLIKELY(hold->entered))
            far_region_leave(hold->entered);
    }
    op->hold_count = 0;
    op->remappable = false;
}

bool far_rdma_holds_are_current(const far_rdma_op *op)
{
    bool current = true;
    for (size_t i = 0; op->remappable && i < op->hold_count; i++)
        current &= !op->holds[i].pin || far_rdma_pin_is_current(op->holds[i].pin);
    return current;
}

bool far_rdma_holds_are_awaited(const far_rdma_op *op)
{
    for (const far_rdma_hold *hold = op->holds; hold < op->holds + op->hold_count; hold++) {
        if (hold->pin && far_gate_closed(&hold->pin->gate))
            return true;
        if (hold->entered && far_region_enter(hold->entered) != FAR_OK)
            return true;
        if (hold->entered)
            far_region_leave(hold->entered);
    }
    return false;
}
