#include "core/rail.h"
#include "core/route.h"

far_rail *far_schedule(far_route *route, far_demand *demand)
{
    far_rail *best = NULL;
    FAR_CHAIN_EACH (node, &route->rails) {
        far_rail *rail = FAR_CONTAINER(node, far_rail, node);
        if (rail->up && (demand->urgent || rail->bulk_chunks < route->shape.window) &&
            (!best || rail->bytes_in_flight < best->bytes_in_flight))
            best = rail;
    }
    return best;
}
