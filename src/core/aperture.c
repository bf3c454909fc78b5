#include "core/aperture.h"

#include "core/agent.h"
#include "core/link.h"

#include <stdlib.h>

static void close_own(far_aperture *aperture)
{
    free(aperture);
}

static far_status open_own(const far_region_view *region, far_aperture **aperture)
{
    static far_access_count unread[FAR_WORKERS];
    static const _Atomic uint32_t never_closed = 0;
    static const _Atomic uint32_t alive = 1;
    static const _Atomic uint64_t no_key = 0;
    far_aperture *made = malloc(sizeof *made);
    if (!made)
        return FAR_FAIL_MEMORY("a window");
    *made = (far_aperture){.address = far_pointer(region->address),
                           .accesses = unread,
                           .closed = &never_closed,
                           .unsettled = &never_closed,
                           .life = &alive,
                           .key_shown = &no_key,
                           .close = close_own};
    *aperture = made;
    return FAR_OK;
}

static far_status open_through_backend(far_peer *peer, const far_region_view *region,
                                       far_aperture **aperture)
{
    const far_backends *backends = &peer->agent->backends;
    far_status status = FAR_ERR_NO_PATH;
    for (unsigned i = 0; status == FAR_ERR_NO_PATH && i < backends->count; i++) {
        far_link *link = NULL;
        if (!backends->slots[i].open || !backends->slots[i].table->map)
            continue;
        FAR_TRY(far_link_get(peer, i, &link));
        status = link->backend->map(link->context, region, aperture);
    }
    return status;
}

far_status far_aperture_open(far_peer *peer, const far_region_view *region, far_aperture **aperture)
{
    if (peer == peer->agent->self)
        return open_own(region, aperture);
    FAR_TRY(far_peer_enter(peer));
    far_status status = open_through_backend(peer, region, aperture);
    if (status == FAR_OK)
        (*aperture)->unsettled = &peer->unsettled;
    far_gate_leave(&peer->gate);
    return status;
}

bool far_aperture_is_vacated(const far_aperture *aperture)
{
    if (!far_aperture_has_ended(aperture))
        return false;
    for (size_t i = 0; i < FAR_WORKERS; i++)
        if (atomic_load(&aperture->accesses[i].count))
            return false;
    return true;
}

void far_aperture_close(far_aperture *aperture)
{
    if (aperture)
        aperture->close(aperture);
}
