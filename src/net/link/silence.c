/* Tells a dead rail from a slow one, and from a peer that is merely stopped.
 *
 * A connection is quiet while it waits for the peer and nothing moves. That alone proves nothing,
 * so every rail is then pinged. The rail goes down only if the peer is heard elsewhere and the
 * connection stays quiet for some round trips more. */
#include "net/link/link.h"

#define PING_AFTER (40 * FAR_MILLISECOND)
#define AFTER_PEER_HEARD (120 * FAR_MILLISECOND)
#define RAIL_TIMEOUT (200 * FAR_MILLISECOND)

/* This applies to one quiet connection of a rail whose others are heard. It outlasts the repair of
 * a lost packet. */
#define CONNECTION_TIMEOUT (300 * FAR_MILLISECOND)
#define LAST_RAIL_TIMEOUT (2 * FAR_SECOND)

/* The kernel would retransmit for minutes, and ever more rarely. Dialling notices sooner that the
 * link is back. */
enum { MAX_RETRANSMISSIONS = 3 };

static bool note_input(far_net_rail *rail, uint64_t now)
{
    FAR_NET_EACH (connection, rail->connections, rail->link->connection_count) {
        uint64_t heard = atomic_load_explicit(&connection->stream.heard, memory_order_relaxed);
        if (heard != connection->heard) {
            rail->heard_at = now;
            connection->quiet_since = 0;
        }
        connection->heard = heard;
    }
    return rail->heard_at == now;
}

static void watch_large_packets(far_net_rail *rail, uint64_t now)
{
    bool carried = false;
    rail->stalling = rail->stalls > 0;
    FAR_NET_EACH (connection, rail->connections, rail->link->connection_count) {
        const far_net_stream *stream = &connection->stream;
        carried |= atomic_load_explicit(&stream->carried_large, memory_order_relaxed);
        rail->stalling |= connection->quiet_since &&
                          now - connection->quiet_since >= AFTER_PEER_HEARD + 2 * rail->latency &&
                          atomic_load(&stream->state) == FAR_NET_CONNECTED &&
                          atomic_load(&stream->load) > FAR_NET_SURELY_SMALL;
    }
    rail->stalling &= !carried;
    rail->stalls = carried ? 0 : rail->stalls;
}

static uint64_t silence_timeout(const far_net_connection *connection, const far_net_health *health)
{
    const far_net_rail *rail = connection->rail;
    if (rail->heard_at < connection->peer_heard_at)
        return RAIL_TIMEOUT;
    if (rail->stalls && rail->link->rails_up > 1)
        return CONNECTION_TIMEOUT;
    /* A connection that was never answered may be waiting for something slow at the owner. */
    uint64_t limit = rail->link->rails_up > 1 ? CONNECTION_TIMEOUT : LAST_RAIL_TIMEOUT;
    return limit << far_min(health->early_breaks / 2, 4);
}

/* TCP's estimate of the round trip also grows behind a queue, and a wait also with a stopped peer.
 * When both have grown, the way itself is longer, and the rail needs more in flight. */
static void follow_round_trip(const far_net_connection *connection, const far_net_health *health,
                              uint64_t now)
{
    far_net_rail *rail = connection->rail;
    uint64_t least =
        far_min(now - far_max(connection->quiet_since, rail->heard_at), health->round_trip);
    if (least < rail->latency + rail->latency / 4 + PING_AFTER)
        return;
    rail->latency = least;
    far_rail_set_latency(rail->core, least);
}

static bool is_dead(far_net_connection *connection, bool peer_heard, uint64_t now)
{
    if (!atomic_load(&connection->stream.load) && !atomic_load(&connection->stream.awaited)) {
        connection->quiet_since = 0;
        return false;
    }
    if (!connection->quiet_since) {
        connection->quiet_since = now;
        connection->peer_heard_at = 0;
        return false;
    }
    far_net_health health = far_net_stream_health(&connection->stream);
    if (health.locally_stalled || health.progress != connection->progress) {
        /* The first sample has nothing to compare with, and must not delay detection by a tick. */
        bool first = !health.locally_stalled && connection->sampled_at < connection->quiet_since;
        connection->quiet_since = first ? connection->quiet_since : now;
        connection->peer_heard_at = 0;
    }
    connection->progress = health.progress;
    connection->sampled_at = now;
    follow_round_trip(connection, &health, now);
    if (peer_heard && !connection->peer_heard_at && now - connection->quiet_since >= PING_AFTER)
        connection->peer_heard_at = now;

    uint64_t trips = 2 * far_max(connection->rail->latency, health.round_trip);
    if (connection->dial.active)
        trips *= 3; /* connecting, TLS and the handshake take round trips too */
    if (connection->rail->candidate->withdrawn &&
        now - connection->quiet_since >= RAIL_TIMEOUT + trips)
        return true;
    return health.retransmissions >= MAX_RETRANSMISSIONS ||
           (connection->peer_heard_at &&
            now - connection->peer_heard_at >= AFTER_PEER_HEARD + trips &&
            now - connection->quiet_since >= silence_timeout(connection, &health) + trips);
}

uint64_t far_net_check_silence(far_net_link *link, uint64_t now)
{
    bool peer_heard = false;
    FAR_NET_EACH (rail, link->rails, link->rail_count)
        peer_heard |= rail->candidate && note_input(rail, now);

    uint64_t longest = 0;
    FAR_NET_EACH (rail, link->rails, link->rail_count) {
        if (rail->candidate)
            watch_large_packets(rail, now);
        for (unsigned i = 0; rail->candidate && i < link->connection_count; i++) {
            far_net_connection *connection = &rail->connections[i];
            if (is_dead(connection, peer_heard, now)) {
                (void)far_fail(FAR_ERR_TIMEOUT, "it has been silent for %" PRIu64 " ms",
                               (now - connection->quiet_since) / FAR_MILLISECOND);
                far_net_rail_fail(rail, true);
            } else if (connection->quiet_since) {
                longest = far_max(longest, now - connection->quiet_since + 1);
            }
        }
    }
    FAR_NET_EACH (rail, link->rails, link->rail_count)
        if (rail->candidate && longest > PING_AFTER)
            far_net_stream_ping(&rail->connections->stream);
    return longest;
}
