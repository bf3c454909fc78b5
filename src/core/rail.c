#include "core/rail.h"

#include "core/route.h"

#include <stdlib.h>
#include <string.h>

far_status far_rail_add(far_route *route, const char *name, void *context, far_rail **rail)
{
    size_t name_size = strlen(name) + 1;
    far_rail *made = calloc(1, sizeof *made + name_size);
    if (!made)
        return FAR_FAIL_MEMORY("a rail");
    made->route = route;
    made->context = context;
    made->up = true;
    memcpy(made->name, name, name_size);
    if (rail)
        *rail = made;

    far_lock(&route->lock);
    far_chain_append(&route->rails, &made->node);
    far_route_unlock_and_resume(route);
    return FAR_OK;
}

void far_rail_set_up(far_rail *rail, bool up)
{
    far_lock(&rail->route->lock);
    rail->up = up;
    far_route_unlock_and_resume(rail->route);
}

void far_rail_begin(far_rail *rail, far_piece *piece)
{
    rail->bulk_chunks += !(piece->chunk.flags & FAR_CHUNK_URGENT);
    rail->bytes_in_flight += piece->chunk.bytes;
}

void far_rail_end(far_rail *rail, far_piece *piece, far_status status)
{
    (void)status;
    rail->bulk_chunks -= !(piece->chunk.flags & FAR_CHUNK_URGENT);
    rail->bytes_in_flight -= piece->chunk.bytes;
}
