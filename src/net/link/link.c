#include "net/link/link.h"

#include "core/fence.h"
#include "core/link.h"
#include "core/peer.h"

#include <farcopy/backend/crypto.h>

#include <errno.h>
#include <stdlib.h>

/* The link to a peer that has long been silent is updated less often. */
#define LONG_WAIT (3 * FAR_SECOND)
#define SLOW_TICK (250 * FAR_MILLISECOND)

/* A further stream is used once the streams before it each hold this much. The scheduler gives a
 * rail work by its speed, so a slow rail makes do with one stream and a fast rail uses them all. */
#define SPILL_BYTES FAR_MIB

/* ---- The periodic update ------------------------------------------------------------------- */

void far_net_link_schedule(far_net_link *link, uint64_t delay)
{
    far_loop_defer(link->network->loop, &link->task, delay);
}

/* Marks the link as used, and schedules its task if the link was asleep. */
static void wake_link(far_net_link *link, uint64_t delay)
{
    if (atomic_load(&link->activity) != FAR_NET_USED &&
        atomic_exchange(&link->activity, FAR_NET_USED) == FAR_NET_ASLEEP)
        far_net_link_schedule(link, delay);
}

/* The update clears `usable` and then looks at the route's queue, so either it sees the transfer or
 * this sees that the link is down. */
void far_net_link_wake_if_down(void *link)
{
    if (!atomic_load(&((far_net_link *)link)->usable))
        wake_link(link, 0);
}

bool far_net_link_is_in_doubt(const far_net_link *link)
{
    return far_fences_pending(link->core) || far_net_controls_in_doubt(link);
}

static void set_link_error(far_net_link *link, far_status error)
{
    far_lock(&link->lock);
    far_error_keep(&link->error, error);
    link->failed_at = far_now();
    link->reconnect_requested = false;
    far_unlock(&link->lock);
    link->failed = error != FAR_OK;
}

static void take_reconnect_request(far_net_link *link)
{
    far_lock(&link->lock);
    link->failed = !link->reconnect_requested;
    far_unlock(&link->lock);
    /* A control's backend may have asked for a fence since. */
    if (!far_dial_shows_gone(link->error.status) && far_net_controls_in_doubt(link))
        link->failed = false;
    if (link->failed)
        return;
    FAR_NET_EACH_CANDIDATE (candidate, link) {
        candidate->outcome = FAR_OK;
        candidate->failures = 0;
    }
}

static void check_link_error(far_net_link *link)
{
    far_status error = far_net_rails_link_error(link);
    if (error == FAR_OK || (!far_dial_shows_gone(error) && far_net_link_is_in_doubt(link)))
        return;
    set_link_error(link, error);
    far_net_rails_cancel_dials(link);
    far_route_fail(link->route, error);
    far_fences_fail(link->core, far_error_raise(&link->error));
    far_net_controls_fail(link);
    far_link_changed(link->core);
}

static void update_usable(far_net_link *link)
{
    if (link->rails_up > 0 && link->error.status != FAR_OK)
        set_link_error(link, FAR_OK);
    bool usable = link->rails_up > 0 && !far_fences_abandoned(link->core);
    if (atomic_exchange(&link->usable, usable) != usable && usable)
        far_link_changed(link->core);
}

static void update_link(far_task *task)
{
    far_net_link *link = FAR_CONTAINER(task, far_net_link, task);
    if (link->closing)
        return;
    if (far_dlist_empty(&link->node))
        far_dlist_append(&link->network->links, &link->node);
    uint64_t now = far_now();
    bool used = atomic_exchange(&link->activity, FAR_NET_TICKING) == FAR_NET_USED;
    far_net_rails_repair(link);
    far_net_candidates_update(link, now);
    if (now - link->silence_checked_at >= FAR_NET_TICK / 2) {
        link->silence_checked_at = now;
        link->longest_wait = far_net_check_silence(link, now);
    }
    far_fences_abandon(link->core);
    if (link->failed)
        take_reconnect_request(link);
    else if (link->rails_up == 0)
        check_link_error(link);
    far_net_commands_update(link, now);
    update_usable(link);

    bool busy = far_route_is_busy(link->route);
    used |= far_net_controls_update(link);
    bool down = !link->failed && !atomic_load(&link->usable);
    bool wanted = !link->failed && (used || busy || (down && far_link_is_awaited(link->core)));
    if (wanted) {
        link->wanted_at = now;
        far_net_rails_dial(link, now);
        FAR_NET_EACH_CANDIDATE (candidate, link)
            if (candidate->dial.active && candidate->dial.error == EMFILE)
                far_net_idle_check(link->network);
    } else if (down) {
        far_link_changed(link->core); /* a transfer that is about to wait then asks again */
    }
    far_net_diagnose(link);

    far_net_activity ticking = FAR_NET_TICKING;
    if (wanted || link->longest_wait ||
        !atomic_compare_exchange_strong(&link->activity, &ticking, FAR_NET_ASLEEP))
        far_net_link_schedule(
            link, !used && !busy && link->longest_wait > LONG_WAIT ? SLOW_TICK : FAR_NET_TICK);
}

size_t far_net_link_count_connected(const far_net_link *link)
{
    size_t count = 0;
    FAR_NET_EACH (rail, link->rails, link->rail_count)
        for (unsigned i = 0; rail->candidate && i < link->connection_count; i++)
            if (atomic_load(&rail->connections[i].stream.state) == FAR_NET_CONNECTED)
                count += rail->connections[i].stream.bulk ? 1 : 2;
    return count;
}

size_t far_net_link_close_idle(far_net_link *link, uint64_t idle)
{
    if (atomic_load(&link->activity) != FAR_NET_ASLEEP || far_now() - link->wanted_at < idle)
        return 0;
    size_t count = far_net_link_count_connected(link);
    FAR_NET_EACH (rail, link->rails, link->rail_count) {
        if (rail->candidate) {
            (void)far_fail(FAR_ERR_LIMIT, "it was idle, and descriptors are running out");
            far_net_rail_fail(rail, false);
        }
    }
    return count;
}

/* ---- Opening and closing ------------------------------------------------------------------- */

static void free_link(far_net_link *link)
{
    for (size_t r = 0; r < link->rail_count; r++) {
        far_net_rail *rail = &link->rails[r];
        for (unsigned i = 0; rail->connections && i < link->connection_count; i++)
            free(rail->connections[i].unfenced);
        free(rail->connections);
    }
    for (size_t i = 0; i < FAR_COUNT(link->controls); i++)
        free(link->controls[i]);
    for (far_net_candidate *candidate; (candidate = link->candidates); free(candidate))
        link->candidates = candidate->next;
    free(link);
}

static far_status init_link(far_net_link *link)
{
    static const far_route_shape shape = {
        .flags = FAR_ROUTE_SAMPLED | FAR_ROUTE_EAGER | FAR_ROUTE_STAGES,
        .chunk_bytes = FAR_NET_MAX_MOVE / FAR_ROUTE_GPU_FACTOR,
        .chunk_blocks = FAR_NET_MAX_SEGMENTS,
        .least_chunk_bytes = 32 * FAR_KIB,
        .small_bytes = FAR_NET_SMALL_BYTES,
        .small_blocks = FAR_BATCH_REGIONS,
        .queue_depth = 64,
        .max_pollers = 1,
    };
    FAR_TRY(far_random(&link->id, sizeof link->id));
    /* Asking for the agent's own address waits for its loop, which may be waiting to open a link.
     * So that is left to the first update. */
    link->offers_blocks = link->network->listener.offers_blocks;
    if (!far_link_is_self(link->core))
        FAR_TRY(far_net_candidates_find(link));
    FAR_TRY(far_route_create(link->core, &shape, &link->route));
    link->core->on_no_rail = far_net_link_wake_if_down;
    link->core->no_rail_argument = link;
    link->core->peer->network_link = link;
    return FAR_OK;
}

far_status far_net_link_open(void *state, far_link *core, void **context)
{
    far_net_link *link = calloc(1, sizeof *link);
    if (!link)
        return FAR_FAIL_MEMORY("a link");
    link->network = state;
    link->core = core;
    link->task.run = update_link;
    link->connection_count = 1 + 2 * link->network->streams;
    far_dlist_init(&link->node);
    far_dlist_init(&link->commands);
    link->command_inbox = FAR_INBOX_OF(far_net_command, next);
    link->users = 1;
    far_status status = init_link(link);
    if (status != FAR_OK) {
        free_link(link);
        return status;
    }
    *context = link;
    return FAR_OK;
}

static void stop_updates(void *argument)
{
    far_net_link *link = argument;
    link->closing = true;
    far_dlist_remove(&link->node);
    far_net_rails_cancel_dials(link);
    far_loop_cancel(link->network->loop, &link->task);
}

void far_net_link_close(void *context)
{
    far_net_link *link = context;
    if (!far_refs_drop(&link->users))
        return;
    if (atomic_load(&link->started)) {
        far_loop_call(link->network->loop, stop_updates, link);
        FAR_NET_EACH (rail, link->rails, link->rail_count)
            for (unsigned i = 0; rail->connections && i < link->connection_count; i++)
                far_net_stream_destroy(&rail->connections[i].stream);
        far_loop_call(link->network->loop, stop_updates,
                      link); /* a stream may have woken it again */
        far_net_commands_close(link);
    }
    free_link(link);
}

/* ---- Transfers ----------------------------------------------------------------------------- */

far_status far_net_link_await(far_net_link *link, const far_query *query, far_answer *answer)
{
    /* The loop clears `no_path_reason` before it records the new addresses, so the field is read a
     * second time. */
    if (link->no_path_reason && !far_net_candidates_outdated(link) &&
        (answer->reason = link->no_path_reason))
        return FAR_ERR_NO_PATH;
    far_status status = FAR_PENDING;
    far_lock(&link->lock);
    bool reconnect = link->error.status != FAR_OK && query->posted_at > link->failed_at;
    link->reconnect_requested |= reconnect;
    if (link->error.status != FAR_OK && !reconnect)
        status = far_error_raise(&link->error);
    far_unlock(&link->lock);
    if (status == FAR_PENDING) {
        atomic_store(&link->started, true);
        wake_link(link, 0);
    }
    return status;
}

far_status far_net_link_route(void *context, const far_query *query, far_answer *answer)
{
    far_net_link *link = context;
    if (query->kind != FAR_CHUNK_NOTIFY && !atomic_load(&link->offers_blocks)) {
        answer->reason = "tcp: the peer does not offer it";
        return FAR_ERR_NO_PATH;
    }
    if (!atomic_load(&link->usable))
        return far_net_link_await(link, query, answer);
    answer->route = link->route;
    answer->reason = "tcp: no faster path that is allowed reaches the peer";
    return FAR_OK;
}

void far_net_link_submit(void *context, far_chunk *chunk)
{
    far_net_link *link = context;
    far_net_connection *connections = ((far_net_rail *)chunk->rail_context)->connections;
    far_net_stream *stream = &connections->stream;
    if (!(chunk->flags & FAR_CHUNK_URGENT) || chunk->bytes > FAR_NET_SMALL_BYTES) {
        unsigned streams = link->network->streams;
        unsigned first = chunk->kind == FAR_CHUNK_READ ? 1 : 1 + streams;
        stream = &connections[first].stream;
        for (unsigned i = first + 1;
             i < first + streams && atomic_load(&stream->load) >= SPILL_BYTES; i++)
            if (atomic_load(&connections[i].stream.load) < atomic_load(&stream->load))
                stream = &connections[i].stream;
    }
    wake_link(link, FAR_NET_TICK);
    far_net_stream_submit(stream, chunk);
}

void far_net_link_cancel_pending(void *context)
{
    far_net_link *link = context;
    FAR_NET_EACH (rail, link->rails, link->rail_count)
        for (unsigned i = 0; rail->connections && i < link->connection_count; i++)
            far_net_stream_cancel_pending(&rail->connections[i].stream);
}

far_poll far_net_link_poll(void *context)
{
    far_net_link *link = context;
    far_poll best = FAR_POLL_LATER;
    FAR_NET_EACH (rail, link->rails, link->rail_count)
        if (rail->connections)
            best = (far_poll)far_max(
                best, far_net_stream_poll(&rail->connections->stream, &link->pollers));
    return best;
}

void far_net_link_set_polling(void *context, bool polling)
{
    far_net_link *link = context;
    if (polling)
        atomic_fetch_add(&link->pollers, 1);
    else if (atomic_fetch_sub(&link->pollers, 1) == 1)
        FAR_NET_EACH (rail, link->rails, link->rail_count)
            if (rail->connections)
                far_net_stream_unmute(&rail->connections->stream);
}
