#include "core/rail.h"

#include "core/link.h"
#include "core/peer.h"
#include "core/route.h"

#include <stdlib.h>
#include <string.h>

/* An urgent chunk is timed from this size on, and is slow if it takes this beyond two round trips.
 */
#define LEAST_TIMED_BYTES (4 * FAR_KIB)
#define SLOW_TIME FAR_MILLISECOND

/* Under the lock. A rail that comes up owes nothing for the time that it was down. */
static void bring_up(far_rail *rail)
{
    rail->up = true;
    rail->route->failure = FAR_OK;
    FAR_DLIST_EACH (node, &rail->route->rails)
        FAR_CONTAINER(node, far_rail, node)->bytes_assigned = 0;
}

far_status far_rail_add(far_route *route, const char *name, void *context, far_rail **rail)
{
    size_t name_size = strlen(name) + 1;
    far_rail *made = calloc(1, sizeof *made + name_size);
    if (!made)
        return FAR_FAIL_MEMORY("a rail");
    made->route = route;
    made->context = context;
    made->sampler.clock = far_now;
    memcpy(made->name, name, name_size);
    if (rail)
        *rail = made;

    far_lock(&route->lock);
    far_dlist_append(&route->rails, &made->node);
    bring_up(made);
    far_route_unlock_and_resume(route);
    return FAR_OK;
}

void far_rail_set_up(far_rail *rail, bool up)
{
    far_lock(&rail->route->lock);
    if (up && !rail->up) {
        bring_up(rail);
    } else if (!up && rail->up) {
        rail->up = false;
        rail->failures++;
        if (rail->route->piece_rail == rail)
            rail->route->piece_rail = NULL;
        rail->bytes_confirmed = 0;
        rail->urgent = (far_urgent_timing){0};
        far_sampler_restart(&rail->sampler);
    }
    far_route_unlock_and_resume(rail->route);
}

void far_rail_set_latency(far_rail *rail, uint64_t latency)
{
    far_lock(&rail->route->lock);
    rail->latency = latency;
    rail->sampler.least_time = 2 * latency;
    far_route_unlock(rail->route);
}

/* Unconfirmed chunks end at once, so the request for their receipt is timed in their place. */
static void begin_timing(far_rail *rail, const far_work_item *item)
{
    far_urgent_timing *timing = &rail->urgent;
    const far_chunk *chunk = &item->chunk;
    uint64_t bytes = rail->bytes_in_flight;
    if (chunk->flags & FAR_CHUNK_UNCONFIRMED) {
        timing->unconfirmed += chunk->bytes;
        return;
    }
    if (chunk->flags & FAR_CHUNK_HARMLESS) {
        bytes += timing->unconfirmed;
        timing->unconfirmed = 0;
    }
    if (timing->item || rail->bulk_chunks || bytes < LEAST_TIMED_BYTES)
        return;
    timing->item = item;
    timing->bytes = bytes;
    timing->began_at = rail->sampler.clock();
}

/* One slow chunk may be a thread's wait for a processor. */
static void end_timing(far_rail *rail)
{
    far_urgent_timing *timing = &rail->urgent;
    uint64_t now = rail->sampler.clock();
    uint64_t time = now - timing->began_at;
    if (time < SLOW_TIME + 2 * rail->latency) {
        if (timing->bytes >= timing->telling_bytes)
            timing->slow_speed = timing->speed = 0;
        return;
    }
    uint64_t speed = far_max(timing->bytes * FAR_SECOND / (time - rail->latency), 1);
    timing->speed = timing->slow_speed ? far_max(speed, timing->slow_speed) : 0;
    timing->slow_speed = speed;
    timing->slow_time = time;
    timing->telling_bytes = far_min(timing->bytes, rail->route->shape.small_bytes) / 2;
    timing->tried_at = now;
}

void far_rail_begin(far_rail *rail, far_work_item *item)
{
    rail->bytes_in_flight += item->chunk.bytes;
    rail->bytes_assigned += item->chunk.bytes;
    if (item->chunk.flags & FAR_CHUNK_URGENT) {
        if (rail->route->sampling && rail->route->rails.next != rail->route->rails.previous)
            begin_timing(rail, item);
        return;
    }
    rail->bulk_chunks++;
    rail->passed_over = 0;
    if (rail->route->sampling)
        item->generation = far_sampler_begin(&rail->sampler);
}

void far_rail_end(far_rail *rail, far_work_item *item, far_status status)
{
    uint64_t confirmed = status == FAR_OK ? item->chunk.bytes : 0;
    rail->bytes_in_flight -= item->chunk.bytes;
    if (item->chunk.flags & FAR_CHUNK_URGENT) {
        far_sampler_credit(&rail->sampler, confirmed);
        if (rail->urgent.item != item)
            return;
        rail->urgent.item = NULL;
        if (status == FAR_OK && !rail->bulk_chunks)
            end_timing(rail);
        return;
    }
    rail->bulk_chunks--;
    if (!rail->route->sampling)
        return;
    rail->bytes_confirmed += item->generation == rail->sampler.generation ? confirmed : 0;
    far_sample sample;
    if (far_sampler_end(&rail->sampler, item->generation, confirmed, status == FAR_OK, &sample))
        far_log(FAR_LOG_TRACE,
                "rail %s to '%s': sample of %" PRIu64 " bytes in %" PRIu64 " ns, %" PRIu64
                " B/s; estimate %" PRIu64 " B/s",
                rail->name, rail->route->link->peer->name, sample.bytes, sample.time, sample.speed,
                rail->sampler.speed);
}
