#include "core/mapped_window.h"

#include "core/agent.h"
#include "core/link.h"

#include <stdlib.h>

static void close_own(far_mapped_window *mapped_window)
{
    free(mapped_window);
}

static far_status open_own(const far_region_view *region, far_mapped_window **mapped_window)
{
    static far_access_count unused_counts[FAR_WORKERS];
    static const _Atomic uint32_t never_closed = 0;
    static const _Atomic uint32_t alive = 1;
    static const _Atomic uint64_t no_key = 0;
    far_mapped_window *made = malloc(sizeof *made);
    if (!made)
        return FAR_FAIL_MEMORY("a window");
    *made = (far_mapped_window){.address = far_pointer(region->address),
                                .accesses = unused_counts,
                                .closed = &never_closed,
                                .transfer_blocks = &never_closed,
                                .owner_mutex = &alive,
                                .published_key = &no_key,
                                .close = close_own};
    *mapped_window = made;
    return FAR_OK;
}

static far_status open_through_backend(far_peer *peer, const far_region_view *region,
                                       far_mapped_window **mapped_window)
{
    const far_backends *backends = &peer->agent->backends;
    far_status status = FAR_ERR_NO_PATH;
    for (unsigned i = 0; status == FAR_ERR_NO_PATH && i < backends->count; i++) {
        far_link *link = NULL;
        if (!backends->slots[i].open || !backends->slots[i].table->map)
            continue;
        FAR_TRY(far_link_get(peer, i, &link));
        status = link->backend->map(link->context, region, mapped_window);
    }
    return status;
}

far_status far_mapped_window_open(far_peer *peer, const far_region_view *region,
                                  far_mapped_window **mapped_window)
{
    if (peer == peer->agent->self)
        return open_own(region, mapped_window);
    FAR_TRY(far_peer_enter(peer));
    far_status status = open_through_backend(peer, region, mapped_window);
    if (status == FAR_OK)
        (*mapped_window)->transfer_blocks = &peer->transfer_blocks;
    far_gate_leave(&peer->gate);
    return status;
}

bool far_mapped_window_is_drained(const far_mapped_window *mapped_window)
{
    if (!far_mapped_window_has_ended(mapped_window))
        return false;
    for (size_t i = 0; i < FAR_WORKERS; i++)
        if (atomic_load(&mapped_window->accesses[i].count))
            return false;
    return true;
}

void far_mapped_window_close(far_mapped_window *mapped_window)
{
    if (mapped_window)
        mapped_window->close(mapped_window);
}
