/* Tells a dead rail from a slow one, and from a peer that is merely stopped.
 *
 * A connection is quiet while it waits for the peer and nothing moves. That alone proves nothing,
 * so every rail is then pinged. The rail goes down only if the peer is heard elsewhere and the
 * connection stays quiet for some round trips more. */
#include "backends/tcp/link.h"

#define PING_AFTER (40 * FAR_MILLISECOND)
#define AFTER_WITNESS (120 * FAR_MILLISECOND)
#define RAIL_LIMIT (200 * FAR_MILLISECOND)

/* This applies to one quiet connection of a rail whose others are heard. It outlasts the repair of
 * a lost packet. */
#define LANE_LIMIT (300 * FAR_MILLISECOND)
#define LAST_RAIL_LIMIT (2 * FAR_SECOND)

/* The kernel would retransmit for minutes, and ever more rarely. Dialling notices sooner that the
 * link is back. */
enum { MOST_RETRANSMISSIONS = 3 };

static bool hear(far_tcp_rail *rail, uint64_t now)
{
    FAR_TCP_EACH (lane, rail->lanes, rail->link->lane_count) {
        uint64_t heard = atomic_load_explicit(&lane->stream.heard, memory_order_relaxed);
        if (heard != lane->heard) {
            rail->heard_at = now;
            lane->quiet_since = 0;
        }
        lane->heard = heard;
    }
    return rail->heard_at == now;
}

static void watch_large_packets(far_tcp_rail *rail, uint64_t now)
{
    bool carried = false;
    rail->stalling = rail->stalls > 0;
    FAR_TCP_EACH (lane, rail->lanes, rail->link->lane_count) {
        const far_tcp_stream *stream = &lane->stream;
        carried |= atomic_load_explicit(&stream->carried_large, memory_order_relaxed);
        rail->stalling |= lane->quiet_since &&
                          now - lane->quiet_since >= AFTER_WITNESS + 2 * rail->latency &&
                          atomic_load(&stream->condition) == FAR_TCP_CONNECTED &&
                          atomic_load(&stream->load) > FAR_TCP_SURELY_SMALL;
    }
    rail->stalling &= !carried;
    rail->stalls = carried ? 0 : rail->stalls;
}

static uint64_t limit_of(const far_tcp_lane *lane, const far_tcp_pulse *pulse)
{
    const far_tcp_rail *rail = lane->rail;
    if (rail->heard_at < lane->witnessed_at)
        return RAIL_LIMIT;
    if (rail->stalls && rail->link->rails_up > 1)
        return LANE_LIMIT;
    /* A connection that was never answered may be waiting for something slow at the owner. */
    uint64_t limit = rail->link->rails_up > 1 ? LANE_LIMIT : LAST_RAIL_LIMIT;
    return limit << far_min(pulse->fruitless / 2, 4);
}

/* TCP's estimate of the round trip also grows behind a queue, and a wait also with a stopped peer.
 * When both have grown, the way itself is longer, and the rail needs more in flight. */
static void follow_round_trip(const far_tcp_lane *lane, const far_tcp_pulse *pulse, uint64_t now)
{
    far_tcp_rail *rail = lane->rail;
    uint64_t least = far_min(now - far_max(lane->quiet_since, rail->heard_at), pulse->round_trip);
    if (least < rail->latency + rail->latency / 4 + PING_AFTER)
        return;
    rail->latency = least;
    far_rail_set_latency(rail->core, least);
}

static bool is_dead(far_tcp_lane *lane, bool peer_heard, uint64_t now)
{
    if (!atomic_load(&lane->stream.load) && !atomic_load(&lane->stream.awaited)) {
        lane->quiet_since = 0;
        return false;
    }
    if (!lane->quiet_since) {
        lane->quiet_since = now;
        lane->witnessed_at = 0;
        return false;
    }
    far_tcp_pulse pulse = far_tcp_stream_pulse(&lane->stream);
    if (pulse.held_up || pulse.progress != lane->progress) {
        /* The first sample has nothing to compare with, and must not delay detection by a tick. */
        bool first = !pulse.held_up && lane->looked_at < lane->quiet_since;
        lane->quiet_since = first ? lane->quiet_since : now;
        lane->witnessed_at = 0;
    }
    lane->progress = pulse.progress;
    lane->looked_at = now;
    follow_round_trip(lane, &pulse, now);
    if (peer_heard && !lane->witnessed_at && now - lane->quiet_since >= PING_AFTER)
        lane->witnessed_at = now;

    uint64_t trips = 2 * far_max(lane->rail->latency, pulse.round_trip);
    if (lane->dial.active)
        trips *= 3; /* connecting, TLS and the handshake take round trips too */
    if (lane->rail->way->withdrawn && now - lane->quiet_since >= RAIL_LIMIT + trips)
        return true;
    return pulse.retransmissions >= MOST_RETRANSMISSIONS ||
           (lane->witnessed_at && now - lane->witnessed_at >= AFTER_WITNESS + trips &&
            now - lane->quiet_since >= limit_of(lane, &pulse) + trips);
}

uint64_t far_tcp_listen(far_tcp_link *link, uint64_t now)
{
    bool peer_heard = false;
    FAR_TCP_EACH (rail, link->rails, link->rail_count)
        peer_heard |= rail->way && hear(rail, now);

    uint64_t longest = 0;
    FAR_TCP_EACH (rail, link->rails, link->rail_count) {
        if (rail->way)
            watch_large_packets(rail, now);
        for (unsigned i = 0; rail->way && i < link->lane_count; i++) {
            far_tcp_lane *lane = &rail->lanes[i];
            if (is_dead(lane, peer_heard, now)) {
                (void)far_fail(FAR_ERR_TIMEOUT, "it has been silent for %" PRIu64 " ms",
                               (now - lane->quiet_since) / FAR_MILLISECOND);
                far_tcp_rail_fail(rail, true);
            } else if (lane->quiet_since) {
                longest = far_max(longest, now - lane->quiet_since + 1);
            }
        }
    }
    FAR_TCP_EACH (rail, link->rails, link->rail_count)
        if (rail->way && longest > PING_AFTER)
            far_tcp_stream_ping(&rail->lanes->stream);
    return longest;
}
