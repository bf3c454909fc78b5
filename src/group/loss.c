#include "group/loss.h"

#include "window/window.h"

static far_loss loss_of(const far_group *group, uint32_t status)
{
    return (far_loss){.status = status, .origin = status == FAR_OK ? 0 : group->rank};
}

far_status far_loss_raise(far_loss loss)
{
    if (!loss.word)
        return FAR_OK;
    far_status status = far_status_of_peer(loss.status);
    return far_fail(status,
                    "an operation of rank %" PRIu32 " has failed (%s), so bytes are missing",
                    loss.origin, far_status_name(status));
}

void far_loss_note(far_window *window, uint32_t rank, far_status status)
{
    far_rma_state *rma = window->rma;
    far_target *target = &window->targets[rank];
    far_lock(&rma->lock);
    if (atomic_load(&target->loss) == FAR_OK)
        atomic_store(&target->loss, (uint8_t)status);
    if (atomic_load(&window->loss) == FAR_OK)
        atomic_store(&window->loss, (uint8_t)status);
    target->unreported = true;
    far_dlist_remove(&window->unreported_node);
    far_dlist_append(&rma->unreported, &window->unreported_node);
    far_unlock(&rma->lock);
}

far_loss far_loss_towards(const far_window *window, uint32_t rank)
{
    return loss_of(window->group, atomic_load(&window->targets[rank].loss));
}

static bool is_member(const far_group *group, const far_peer *peer)
{
    for (uint32_t rank = 0; rank < group->size; rank++)
        if (group->members[rank].peer->identity.incarnation == peer->identity.incarnation)
            return true;
    return false;
}

/* Marks the window's losses at members of `group` as reported, and returns the status of one, or
 * FAR_OK if none was unreported. The caller holds the RMA state's lock. */
static uint32_t take_unreported(far_window *window, const far_group *group)
{
    uint32_t status = FAR_OK;
    bool remains = false;
    for (uint32_t rank = 0; rank < window->group->size; rank++) {
        far_target *target = &window->targets[rank];
        if (target->unreported &&
            (group == window->group || is_member(group, window->group->members[rank].peer))) {
            target->unreported = false;
            status = atomic_load(&target->loss);
        }
        remains |= target->unreported;
    }
    if (!remains)
        far_dlist_remove(&window->unreported_node);
    return status;
}

far_loss far_loss_take_for_fence(far_window *window)
{
    far_loss loss = loss_of(window->group, atomic_load(&window->loss));
    if (FAR_UNLIKELY(loss.word)) {
        far_lock(&window->rma->lock);
        (void)take_unreported(window, window->group);
        far_unlock(&window->rma->lock);
    }
    return loss;
}

far_loss far_loss_take_for_gather(far_group *group)
{
    far_rma_state *rma = group->rma;
    uint32_t status = FAR_OK;
    far_lock(&rma->lock);
    FAR_DLIST_EACH (node, &rma->unreported) {
        uint32_t taken = take_unreported(FAR_CONTAINER(node, far_window, unreported_node), group);
        status = status == FAR_OK ? taken : status;
    }
    far_unlock(&rma->lock);
    return loss_of(group, status);
}
