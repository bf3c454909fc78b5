#include "backends/tcp/link.h"

#include "core/link.h"

#include <errno.h>
#include <stdlib.h>

/* The link to a peer that has long been silent is updated less often. */
#define LONG_WAIT (3 * FAR_SECOND)
#define SLOW_TICK (250 * FAR_MILLISECOND)

/* A further stream is used once the streams before it each hold this much. The scheduler gives a
 * rail work by its speed, so a slow rail makes do with one stream and a fast rail uses them all. */
#define SPILL_BYTES FAR_MIB

/* ---- The periodic update ------------------------------------------------------------------- */

/* Marks the link as used, and schedules its task if the link was asleep. */
static void rouse(far_tcp_link *link, uint64_t delay)
{
    if (atomic_load(&link->activity) != FAR_TCP_USED &&
        atomic_exchange(&link->activity, FAR_TCP_USED) == FAR_TCP_ASLEEP)
        far_loop_defer(link->tcp->loop, &link->task, delay);
}

static void set_verdict(far_tcp_link *link, far_status verdict)
{
    far_lock(&link->lock);
    far_error_keep(&link->verdict, verdict);
    link->judged_at = far_now();
    link->appealed = false;
    far_unlock(&link->lock);
    link->judged = verdict != FAR_OK;
}

static void hear_appeal(far_tcp_link *link)
{
    far_lock(&link->lock);
    link->judged = !link->appealed;
    far_unlock(&link->lock);
    if (link->judged)
        return;
    FAR_TCP_EACH_WAY (way, link) {
        way->outcome = FAR_OK;
        way->failures = 0;
    }
}

static void judge(far_tcp_link *link)
{
    far_status verdict = far_tcp_rails_judge(link);
    if (verdict == FAR_OK || (!far_dial_shows_gone(verdict) && far_tcp_doubts_matter(link)))
        return;
    set_verdict(link, verdict);
    far_tcp_rails_hang_up(link);
    far_route_fail(link->route, verdict);
    far_tcp_doubts_condemn(link, far_error_raise(&link->verdict));
    far_link_changed(link->core);
}

static void publish(far_tcp_link *link)
{
    if (link->rails_up > 0 && link->verdict.status != FAR_OK)
        set_verdict(link, FAR_OK);
    bool usable = link->rails_up > 0 && !far_tcp_doubts_block(link);
    if (atomic_exchange(&link->usable, usable) != usable && usable)
        far_link_changed(link->core);
}

static void tend(far_task *task)
{
    far_tcp_link *link = FAR_CONTAINER(task, far_tcp_link, task);
    if (link->closing)
        return;
    if (far_chain_empty(&link->node))
        far_chain_append(&link->tcp->links, &link->node);
    uint64_t now = far_now();
    bool used = atomic_exchange(&link->activity, FAR_TCP_TICKING) == FAR_TCP_USED;
    far_tcp_rails_repair(link);
    far_tcp_ways_update(link, now);
    if (now - link->listened_at >= FAR_TCP_TICK / 2) {
        link->listened_at = now;
        link->longest_wait = far_tcp_listen(link, now);
    }
    far_tcp_doubts_tend(link);
    publish(link);
    if (link->judged)
        hear_appeal(link);
    else if (link->rails_up == 0)
        judge(link);

    bool busy = far_route_is_busy(link->route);
    bool down = !link->judged && !atomic_load(&link->usable);
    bool wanted = !link->judged && (used || busy || (down && far_link_is_awaited(link->core)));
    if (wanted) {
        link->wanted_at = now;
        far_tcp_rails_dial(link, now);
        FAR_TCP_EACH_WAY (way, link)
            if (way->dial.active && way->dial.error == EMFILE)
                far_tcp_idle_check(link->tcp);
    } else if (down) {
        far_link_changed(link->core); /* a transfer that is about to wait then asks again */
    }
    far_tcp_diagnose(link);

    far_tcp_activity ticking = FAR_TCP_TICKING;
    if (wanted || link->longest_wait ||
        !atomic_compare_exchange_strong(&link->activity, &ticking, FAR_TCP_ASLEEP))
        far_loop_defer(link->tcp->loop, task,
                       !used && !busy && link->longest_wait > LONG_WAIT ? SLOW_TICK : FAR_TCP_TICK);
}

size_t far_tcp_link_connections(const far_tcp_link *link)
{
    size_t count = 0;
    FAR_TCP_EACH (rail, link->rails, link->rail_count)
        for (unsigned i = 0; rail->way && i < link->lane_count; i++)
            count += atomic_load(&rail->lanes[i].stream.condition) == FAR_TCP_CONNECTED;
    return count;
}

size_t far_tcp_link_close_idle(far_tcp_link *link, uint64_t idle)
{
    if (atomic_load(&link->activity) != FAR_TCP_ASLEEP || far_now() - link->wanted_at < idle)
        return 0;
    size_t count = far_tcp_link_connections(link);
    FAR_TCP_EACH (rail, link->rails, link->rail_count) {
        if (rail->way) {
            (void)far_fail(FAR_ERR_LIMIT, "it was idle, and descriptors are running out");
            far_tcp_rail_fail(rail, false);
        }
    }
    return count;
}

/* ---- Opening and closing ------------------------------------------------------------------- */

static void free_link(far_tcp_link *link)
{
    for (size_t r = 0; r < link->rail_count; r++) {
        far_tcp_rail *rail = &link->rails[r];
        for (unsigned i = 0; rail->lanes && i < link->lane_count; i++)
            free(rail->lanes[i].doubt);
        free(rail->lanes);
    }
    far_tcp_ways_free(link);
    free(link);
}

static far_status furnish(far_tcp_link *link)
{
    static const far_route_shape shape = {
        .flags = FAR_ROUTE_SAMPLED | FAR_ROUTE_EAGER | FAR_ROUTE_STAGES,
        .chunk_bytes = FAR_TCP_MAX_MOVE / FAR_ROUTE_GPU_FACTOR,
        .chunk_blocks = FAR_TCP_MAX_SEGMENTS,
        .least_chunk_bytes = 32 * FAR_KIB,
        .small_bytes = FAR_TCP_SMALL_BYTES,
        .small_blocks = FAR_BATCH_REGIONS,
        .window = 64,
        .drivers = 1,
    };
    FAR_TRY(far_random(&link->id, sizeof link->id));
    FAR_TRY(far_tcp_ways_find(link));
    return far_route_create(link->core, &shape, &link->route);
}

far_status far_tcp_link_open(void *state, far_link *core, void **context)
{
    far_tcp_link *link = calloc(1, sizeof *link);
    if (!link)
        return FAR_FAIL_MEMORY("a link");
    link->tcp = state;
    link->core = core;
    link->task.run = tend;
    link->lane_count = 1 + 2 * link->tcp->streams;
    far_mutex_init(&link->lock);
    far_chain_init(&link->node);
    far_chain_init(&link->doubts);
    far_status status = furnish(link);
    if (status != FAR_OK) {
        free_link(link);
        return status;
    }
    *context = link;
    return FAR_OK;
}

static void stop_tending(void *argument)
{
    far_tcp_link *link = argument;
    link->closing = true;
    far_chain_remove(&link->node);
    far_tcp_rails_hang_up(link);
    far_tcp_doubts_free(link);
    far_loop_recall(link->tcp->loop, &link->task);
}

void far_tcp_link_close(void *context)
{
    far_tcp_link *link = context;
    if (atomic_load(&link->started)) {
        far_loop_call(link->tcp->loop, stop_tending, link);
        FAR_TCP_EACH (rail, link->rails, link->rail_count)
            for (unsigned i = 0; rail->lanes && i < link->lane_count; i++)
                far_tcp_stream_destroy(&rail->lanes[i].stream);
        far_loop_call(link->tcp->loop, stop_tending, link); /* a stream may have woken it again */
    }
    free_link(link);
}

/* ---- Transfers ----------------------------------------------------------------------------- */

static far_status await_rail(far_tcp_link *link, const far_query *query)
{
    far_status status = FAR_PENDING;
    far_lock(&link->lock);
    bool appeal = link->verdict.status != FAR_OK && query->posted_at > link->judged_at;
    link->appealed |= appeal;
    if (link->verdict.status != FAR_OK && !appeal)
        status = far_error_raise(&link->verdict);
    far_unlock(&link->lock);
    if (status == FAR_PENDING) {
        atomic_store(&link->started, true);
        rouse(link, 0);
    }
    return status;
}

far_status far_tcp_link_route(void *context, const far_query *query, far_answer *answer)
{
    far_tcp_link *link = context;
    if (query->local.kind == FAR_KIND_FILE || query->remote.kind == FAR_KIND_FILE)
        return FAR_ERR_NO_PATH;
    /* The loop clears `absence` before it records the new addresses, so the field is read a second
     * time. */
    if (link->absence && !far_tcp_ways_outdated(link) && (answer->reason = link->absence))
        return FAR_ERR_NO_PATH;
    if (!atomic_load(&link->usable))
        return await_rail(link, query);
    answer->route = link->route;
    answer->reason = "tcp: no faster path that is allowed reaches the peer";
    return FAR_OK;
}

void far_tcp_link_submit(void *context, far_chunk *chunk)
{
    far_tcp_link *link = context;
    far_tcp_lane *lanes = ((far_tcp_rail *)chunk->rail_context)->lanes;
    far_tcp_stream *stream = &lanes->stream;
    if (!(chunk->flags & FAR_CHUNK_URGENT) || chunk->bytes > FAR_TCP_SMALL_BYTES) {
        unsigned streams = link->tcp->streams;
        unsigned first = chunk->kind == FAR_CHUNK_READ ? 1 : 1 + streams;
        stream = &lanes[first].stream;
        for (unsigned i = first + 1;
             i < first + streams && atomic_load(&stream->load) >= SPILL_BYTES; i++)
            if (atomic_load(&lanes[i].stream.load) < atomic_load(&stream->load))
                stream = &lanes[i].stream;
    }
    rouse(link, FAR_TCP_TICK);
    far_tcp_stream_submit(stream, chunk);
}

void far_tcp_link_sweep(void *context)
{
    far_tcp_link *link = context;
    FAR_TCP_EACH (rail, link->rails, link->rail_count)
        for (unsigned i = 0; rail->lanes && i < link->lane_count; i++)
            far_tcp_stream_sweep(&rail->lanes[i].stream);
    /* Chunks in doubt are checked at each tick, but at once if the peer is silent. */
    if (!atomic_load(&link->usable))
        far_loop_defer(link->tcp->loop, &link->task, 0);
}

far_poll far_tcp_link_poll(void *context)
{
    far_tcp_link *link = context;
    far_poll best = FAR_POLL_LATER;
    FAR_TCP_EACH (rail, link->rails, link->rail_count)
        if (rail->lanes)
            best = (far_poll)far_max(best,
                                     far_tcp_stream_poll(&rail->lanes->stream, &link->attendants));
    return best;
}

void far_tcp_link_attend(void *context, bool attending)
{
    far_tcp_link *link = context;
    if (attending)
        atomic_fetch_add(&link->attendants, 1);
    else if (atomic_fetch_sub(&link->attendants, 1) == 1)
        FAR_TCP_EACH (rail, link->rails, link->rail_count)
            if (rail->lanes)
                far_tcp_stream_unmute(&rail->lanes->stream);
}
