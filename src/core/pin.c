
#include "core/agent.h"

#include <farcopy/backend/clock.h>
#include <farcopy/backend/pinning.h>
#include <farcopy/backend/shared_memory.h>

far_cache_owner *far_region_owner(far_region *region)
{
    return region->hidden ? NULL : &region->pins;
}

static far_cache_request request_for(far_region *region)
{
    return (far_cache_request){.address = region->view.address,
                               .length = region->view.length,
                               .device = region->view.device,
                               .writable = !(region->view.flags & FAR_REGION_READ_ONLY),
                               .owner = &region->pins};
}

far_region *far_region_enter_widest(far_region *region)
{
    far_region_map *map = &region->agent->self->regions;
    far_read_lock(&map->lock);
    far_region *widest = far_region_map_widest(map, region);
    bool entered = widest != region && far_gate_enter(&widest->gate);
    far_read_unlock(&map->lock);
    return entered ? widest : NULL;
}

far_status far_region_pin_around(far_cache_owner *owner, far_registrar *registrar,
                                 far_registration **registration)
{
    far_region *region = FAR_CONTAINER(owner, far_region, pins);
    if (region->view.allocation) {
        far_allocation_view *allocation = far_region_allocation(region);
        far_cache_request whole = {allocation->address, allocation->length, -1, true, true,
                                   &allocation->pins};
        return far_cache_acquire(registrar, &whole, registration);
    }
    far_region *widest = far_region_enter_widest(region);
    if (!widest)
        return FAR_ERR_NOT_FOUND;
    far_cache_request request = request_for(widest);
    request.optional = true;
    far_status status = far_cache_acquire(registrar, &request, registration);
    far_region_leave(widest);
    return status;
}

far_status far_region_pin(far_region *region, far_registrar *registrar,
                          far_registration **registration)
{
    far_cache_request request = request_for(region);
    if (region->hidden && registrar->exclusive)
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "it is in no registered region");
    return far_cache_acquire(registrar, &request, registration);
}

far_status far_region_find_pin(far_region *region, far_registrar *registrar,
                               far_registration **registration)
{
    far_cache_request request = request_for(region);
    far_status status = far_cache_peek(registrar, &request, registration);
    return status == FAR_ERR_BUSY ? FAR_ERR_NOT_FOUND : status;
}

far_status far_agent_wait_pinned(far_agent *agent, uint64_t timeout)
{
    FAR_CHECK_HANDLE(agent);
    uint64_t until = far_after(far_now(), timeout);
    for (unsigned i = 0; i < agent->backends.count; i++) {
        const far_backend_slot *slot = &agent->backends.slots[i];
        if (slot->open && slot->table->wait_pinned)
            FAR_TRY(slot->table->wait_pinned(slot->state, until));
    }
    return FAR_OK;
}
