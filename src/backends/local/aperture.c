/* The initiator's mapped windows onto the owner's allocations. */
#include "backends/local/link.h"

#include "backends/local/share.h"

#include <stdlib.h>

struct opening {
    far_aperture aperture;
    far_anchor *anchor;
    far_mapping *mapping;
};

static void close_opening(far_aperture *aperture)
{
    struct opening *opening = FAR_CONTAINER(aperture, struct opening, aperture);
    far_share_drop(opening->mapping);
    far_anchor_drop(opening->anchor);
    free(opening);
}

static far_status ask_for_loan(far_local_link *link, const far_region_view *region)
{
    far_lock(&link->end.lock);
    far_status status = far_local_want(link, region);
    far_unlock(&link->end.lock);
    return status == FAR_OK ? FAR_PENDING : status;
}

/* The caller holds `use`, and the endpoint is up. A mapped window needs the owner's liveness word,
 * since without it a store could not tell that the owner has died. */
static far_status open_on_connection(far_local_link *link, const far_region_view *region,
                                     far_aperture **aperture)
{
    far_end *end = &link->end;
    uint64_t address = 0;
    if (!end->life)
        return FAR_ERR_NO_PATH;
    if (atomic_load(&end->lane->closed) || atomic_load(&link->mapped_denied))
        return FAR_PENDING; /* until the next connection */
    FAR_TRY(far_end_check_key(end, region));
    far_status status = far_share_locate(end, region, &address);
    if (status != FAR_OK)
        return status == FAR_PENDING ? ask_for_loan(link, region) : status;

    struct opening *opening = calloc(1, sizeof *opening);
    if (!opening)
        return FAR_FAIL_MEMORY("a window");
    status = far_end_hold_anchor(end, &opening->anchor);
    if (status == FAR_OK)
        status = far_share_hold_writable(end, region->allocation, &opening->mapping);
    if (status != FAR_OK) {
        close_opening(&opening->aperture);
        return status;
    }
    opening->aperture = (far_aperture){.address = far_pointer(address),
                                       .accesses = end->lane->accesses,
                                       .closed = &end->lane->closed,
                                       .life = end->life,
                                       .key_shown = &end->control->keys[FAR_KEY_SLOT(region->key)],
                                       .key = region->key,
                                       .close = close_opening};
    *aperture = &opening->aperture;
    return FAR_OK;
}

far_status far_local_map(void *context, const far_region_view *region, far_aperture **aperture)
{
    far_local_link *link = context;
    far_end *end = &link->end;
    if (!link->same_host || !region->allocation || region->flags ||
        !(end->local->allowed & FAR_PATH_BIT(FAR_PATH_MAPPED)))
        return FAR_ERR_NO_PATH;
    far_read_lock(&end->use);
    far_status status = end->up ? open_on_connection(link, region, aperture) : FAR_PENDING;
    far_read_unlock(&end->use);
    return status;
}
