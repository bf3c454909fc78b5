/* Gives each chunk to the rail that will finish it first. Times here are seconds. */
#include "core/rail.h"
#include "core/route.h"

/* A chunk is this much of its rail's time, so that all rails end a transfer about together. */
#define CHUNK_TIME 1e-3

/* Beyond what the round trip needs, a rail is given this much work ahead. That outlasts a thread's
 * wait for a processor, and is what a rail that slows down is left holding. */
#define QUEUE_TIME 8e-3

/* Taken for every rail while none has a sample; only the ratios matter. */
#define ASSUMED_SPEED 1e9

#define FIRST_IN_FLIGHT_LIMIT (256 * FAR_KIB)
#define PROBE_PERIOD (100 * FAR_MILLISECOND)

/* How long slow urgent chunks speak against a rail that ordered ones could move to. */
#define SLOW_MEMORY (10 * FAR_SECOND)

enum {
    ORDERED_GAIN = 4,      /* ordered chunks move to a rail that is this many times as fast */
    LEAST_QUEUE_DEPTH = 2, /* chunks */
    PROBE_AFTER = 32,      /* chunks that went elsewhere */
    PROBE_SHARE = 50,      /* a probe takes at most one part in this many of the time */
};

#define EACH_RAIL_UP(rail, route)                                                                  \
    FAR_DLIST_EACH (node, &(route)->rails)                                                         \
        for (far_rail * (rail) = FAR_CONTAINER(node, far_rail, node); (rail) && (rail)->up;        \
             (rail) = NULL)

static bool has_free_slot(const far_rail *rail, const far_demand *demand)
{
    return demand->urgent || rail->bulk_chunks < rail->route->shape.queue_depth;
}

static far_rail *least_loaded(far_route *route, const far_demand *demand)
{
    far_rail *best = NULL;
    EACH_RAIL_UP (rail, route)
        if (has_free_slot(rail, demand) && (!best || rail->bytes_in_flight < best->bytes_in_flight))
            best = rail;
    return best;
}

static uint64_t bounded(const far_route *route, const far_demand *demand, uint64_t bytes)
{
    if (demand->urgent || demand->retry || !route->shape.least_chunk_bytes)
        return demand->bytes;
    return far_min(far_max(bytes, route->shape.least_chunk_bytes), demand->bytes);
}

/* Without sampling: each rail gets the same number of bytes, whatever that costs. */
static far_rail *evenly(far_route *route, far_demand *demand)
{
    far_rail *best = NULL;
    unsigned rails = 0;
    EACH_RAIL_UP (rail, route) {
        rails++;
        if (!best || rail->bytes_assigned < best->bytes_assigned)
            best = rail;
    }
    if (!best || !has_free_slot(best, demand))
        return NULL;
    if (rails > 1)
        demand->bytes = bounded(route, demand, demand->remaining / rails);
    return best;
}

/* ---- By measured speed --------------------------------------------------------------------- */

/* The rails that are up, together. */
struct rail_totals {
    unsigned rails;
    double speed;
    double guess; /* for a rail without a sample */
    double end;   /* when they will have moved all that they have, and the rest of the transfer */
};

static struct rail_totals sum_rails(far_route *route, const far_demand *demand)
{
    struct rail_totals all = {0};
    unsigned known = 0;
    uint64_t bytes = demand->remaining;
    EACH_RAIL_UP (rail, route) {
        all.rails++;
        known += rail->sampler.speed != 0;
        all.speed += (double)rail->sampler.speed;
        bytes += rail->bytes_in_flight;
    }
    all.guess = known ? all.speed / known : ASSUMED_SPEED;
    all.speed += all.guess * (all.rails - known);
    all.end = all.rails ? (double)bytes / all.speed : 0;
    return all;
}

static double latency_of(const far_rail *rail)
{
    return (double)rail->latency * 1e-9;
}

/* A rail earns its window with confirmed bytes, so a wrong guess or one lucky sample cannot leave
 * a slow rail with a heap of work. */
static uint64_t in_flight_limit(const far_rail *rail)
{
    uint64_t earned = FIRST_IN_FLIGHT_LIMIT + rail->bytes_confirmed / 2;
    double useful = (double)rail->sampler.speed * (QUEUE_TIME + 3 * latency_of(rail));
    return rail->sampler.speed ? far_min(earned, (uint64_t)useful) : earned;
}

static bool has_room(const far_rail *rail, const far_demand *demand)
{
    return has_free_slot(rail, demand) &&
           (demand->urgent || rail->bulk_chunks < LEAST_QUEUE_DEPTH ||
            rail->bytes_in_flight < in_flight_limit(rail));
}

struct candidate {
    far_rail *rail;
    uint64_t bytes;
    double finish;
};

static struct candidate candidate_of(far_rail *rail, const struct rail_totals *all,
                                     const far_demand *demand)
{
    double speed = rail->sampler.speed ? (double)rail->sampler.speed : all->guess;
    /* Towards the end a chunk is half of the rail's share of what is left. */
    double last = (double)demand->remaining / all->speed / 2;
    /* A long link has so much in flight that the window's chunks must be larger to hold it. */
    double usual = CHUNK_TIME + 3 * latency_of(rail) / rail->route->shape.queue_depth;
    double time = last < usual ? last : usual;
    uint64_t bytes =
        bounded(rail->route, demand, far_min((uint64_t)(speed * time), in_flight_limit(rail) / 4));
    double finish = latency_of(rail) + (double)(rail->bytes_in_flight + bytes) / speed;
    return (struct candidate){rail, bytes, finish};
}

/* A rail that is thought slow gets no work, and so could never show that it has recovered. */
static bool needs_probe(far_rail *rail, const far_demand *demand)
{
    if (demand->retry || rail->bulk_chunks || ++rail->passed_over < PROBE_AFTER)
        return false;
    rail->passed_over = 0;
    const far_sampler *sampler = &rail->sampler;
    uint64_t cost = rail->latency;
    if (sampler->speed)
        cost += bounded(rail->route, demand, 0) * FAR_SECOND / sampler->speed;
    return sampler->clock() - sampler->sampled_at >= far_max(PROBE_PERIOD, PROBE_SHARE * cost);
}

static far_rail *probe(far_rail *rail, far_demand *demand)
{
    rail->sampler.probing = true;
    rail->bytes_confirmed = 0;
    demand->bytes = bounded(rail->route, demand, 0);
    return rail;
}

static far_rail *first_to_finish(far_route *route, far_demand *demand)
{
    bool room = false;
    EACH_RAIL_UP (rail, route)
        room |= has_room(rail, demand);
    if (!room)
        return NULL;
    struct rail_totals all = sum_rails(route, demand);
    struct candidate best = {0};
    struct candidate open = {0}; /* the best of those with room */
    EACH_RAIL_UP (rail, route) {
        struct candidate candidate = candidate_of(rail, &all, demand);
        if (!best.rail || candidate.finish < best.finish)
            best = candidate;
        if ((!open.rail || candidate.finish < open.finish) && has_room(rail, demand))
            open = candidate;
    }
    /* While the best is full another will do, unless it would hold up the end. */
    if (!open.rail || (open.rail != best.rail && open.finish > latency_of(best.rail) + all.end))
        return NULL;
    EACH_RAIL_UP (rail, route)
        if (rail != open.rail && needs_probe(rail, demand))
            return probe(rail, demand);
    demand->bytes = open.bytes;
    return open.rail;
}

/* ---- Urgent chunks ------------------------------------------------------------------------- */

/* A rail of which nothing is known is taken to be fast, so that it is tried beside a slow one. */
static double presumed_speed(const far_rail *rail, const struct rail_totals *all)
{
    if (rail->sampler.speed)
        return (double)rail->sampler.speed;
    return all->guess > ASSUMED_SPEED ? all->guess : ASSUMED_SPEED;
}

static double urgent_finish(const far_rail *rail, const struct rail_totals *all, uint64_t bytes)
{
    bool slow = rail->urgent.speed && !rail->bulk_chunks;
    double speed = slow ? (double)rail->urgent.speed : presumed_speed(rail, all);
    return latency_of(rail) + (double)(rail->bytes_in_flight + bytes) / speed;
}

static bool deserves_retrial(far_rail *rail, const far_demand *demand)
{
    far_urgent_timing *timing = &rail->urgent;
    if (!timing->speed || rail->bytes_in_flight || demand->bytes < timing->telling_bytes)
        return false;
    uint64_t now = rail->sampler.clock();
    if (now - timing->tried_at < far_max(PROBE_PERIOD, PROBE_SHARE * timing->slow_time))
        return false;
    timing->tried_at = now;
    return true;
}

static far_rail *quickest(far_route *route, const far_demand *demand)
{
    struct rail_totals all = sum_rails(route, demand);
    struct candidate best = {0};
    EACH_RAIL_UP (rail, route) {
        double finish = urgent_finish(rail, &all, demand->bytes);
        if (!best.rail || finish < best.finish)
            best = (struct candidate){rail, demand->bytes, finish};
    }
    if (!best.rail || !best.rail->urgent.speed)
        return best.rail;
    /* While the best is slow too, another may have recovered. */
    EACH_RAIL_UP (rail, route)
        if (deserves_retrial(rail, demand))
            return rail;
    return best.rail;
}

static double ordered_speed(const far_rail *rail, const struct rail_totals *all)
{
    bool slow = rail->urgent.speed && rail->sampler.clock() - rail->urgent.tried_at < SLOW_MEMORY;
    return slow ? (double)rail->urgent.speed : presumed_speed(rail, all);
}

/* When ordered chunks change rails, those that are unconfirmed have to be sent again. */
static far_rail *keep_order(far_route *route, const far_demand *demand)
{
    far_rail *kept = route->ordered_rail && route->ordered_rail->up ? route->ordered_rail : NULL;
    struct rail_totals all = sum_rails(route, demand);
    EACH_RAIL_UP (rail, route)
        if (!kept ||
            (rail != kept && ordered_speed(rail, &all) > ORDERED_GAIN * ordered_speed(kept, &all)))
            kept = rail;
    return route->ordered_rail = kept;
}

/* ---- The choice ---------------------------------------------------------------------------- */

/* With nothing to balance, chunks stay large. */
static far_rail *single_rail(far_rail *rail, far_demand *demand)
{
    if (!rail->up || !has_room(rail, demand))
        return NULL;
    demand->bytes = bounded(rail->route, demand, in_flight_limit(rail) / LEAST_QUEUE_DEPTH);
    return rail;
}

far_rail *far_schedule(far_route *route, far_demand *demand)
{
    if (demand->ordered)
        return keep_order(route, demand);
    if (!(route->shape.flags & FAR_ROUTE_SAMPLED) || far_dlist_empty(&route->rails))
        return least_loaded(route, demand);
    if (!route->sampling)
        return evenly(route, demand);
    if (route->rails.next == route->rails.previous)
        return single_rail(FAR_CONTAINER(route->rails.next, far_rail, node), demand);
    return demand->urgent ? quickest(route, demand) : first_to_finish(route, demand);
}
