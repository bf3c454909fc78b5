/* Finds a link's rails, brings them up, and takes them down. */
#include "backends/tcp/link.h"

#include <stdio.h>
#include <stdlib.h>

#define FIRST_PATIENCE (3 * FAR_SECOND)
#define LATER_PATIENCE (250 * FAR_MILLISECOND) /* and four round trips */
#define PROBATION (50 * FAR_MILLISECOND)       /* doubles with each strike */
#define STRIKES_LAPSE (5 * FAR_SECOND)

static void on_express_dialled(far_dial *dial, far_status status);
static void on_bulk_dialled(far_dial *dial, far_status status);

far_status far_tcp_rails_find(far_tcp_link *link)
{
    size_t length;
    const void *blob = far_link_address(link->core, &length);
    if (!blob) {
        link->absence = "tcp: the peer does not offer it";
        return FAR_OK;
    }
    far_endpoints endpoints;
    far_pairing pairings[FAR_MAX_PAIRINGS];
    FAR_TRY(far_endpoints_parse(blob, length, &endpoints));
    size_t count = far_station_pair(&link->tcp->station, &endpoints, pairings);
    if (count == 0) {
        link->absence = "tcp: no allowed interface leads to any of the peer's addresses";
        return FAR_OK;
    }
    link->ways = calloc(count, sizeof *link->ways);
    link->rails = calloc(count, sizeof *link->rails);
    if (!link->ways || !link->rails)
        return FAR_FAIL_MEMORY("a peer's rails");
    for (; link->way_count < count; link->way_count++) {
        far_tcp_way *way = &link->ways[link->way_count];
        way->pairing = pairings[link->way_count];
        way->dial.done = on_express_dialled;
        FAR_TCP_EACH (earlier, link->ways, link->way_count)
            if (far_pairings_share_cards(&earlier->pairing, &way->pairing))
                way->rail = earlier->rail;
        if (!way->rail)
            way->rail = &link->rails[link->rail_count++];
        way->rail->link = link;
    }
    return FAR_OK;
}

static const char *peer_name(const far_tcp_link *link)
{
    return far_link_identity(link->core)->name;
}

static void call_task(far_tcp_link *link)
{
    far_loop_defer(link->tcp->loop, &link->task, 0);
}

static void start_dial(far_dial *dial, const far_tcp_way *way, bool bulk)
{
    const far_tcp_link *link = way->rail->link;
    const far_identity *self = far_agent_identity(link->tcp->agent);
    dial->handshake = (far_handshake){.service = FAR_TCP_SERVICE,
                                      .owner = far_link_identity(link->core),
                                      .tls = link->tcp->tls,
                                      .hello = {self->incarnation, link->id, bulk, ""}};
    (void)snprintf(dial->handshake.hello.name, sizeof dial->handshake.hello.name, "%s", self->name);
    far_dial_start(dial, link->tcp->loop, &way->pairing,
                   way->proven ? LATER_PATIENCE + 4 * way->rail->latency : FIRST_PATIENCE);
}

/* ---- Down ---------------------------------------------------------------------------------- */

static void reset_lane(far_tcp_lane *lane)
{
    far_dial_cancel(&lane->dial);
    far_tcp_remains remains = far_tcp_stream_reset(&lane->stream);
    lane->quiet_since = 0;
    far_tcp_doubts_add(lane, &remains);
    far_tcp_hand_back(&remains.clear);
}

void far_tcp_rail_fail(far_tcp_rail *rail, bool silenced)
{
    far_tcp_link *link = rail->link;
    uint64_t now = far_now();
    /* A peer that closes resets its rails too, and a transfer that this harms says so itself. */
    far_log(silenced ? FAR_LOG_WARN : FAR_LOG_DEBUG, "tcp: the rail %s to '%s' is down: %s",
            rail->name, peer_name(link), far_last_error());
    rail->strikes = now - rail->changed_at < STRIKES_LAPSE ? rail->strikes + 1 : 0;
    rail->changed_at = now;
    rail->silenced = silenced;
    rail->way = NULL;
    link->rails_up--;
    far_rail_set_up(rail->core, false);
    FAR_TCP_EACH (lane, rail->lanes, link->lane_count)
        reset_lane(lane);
    call_task(link);
}

static void repair_lane(far_tcp_lane *lane)
{
    far_tcp_rail *rail = lane->rail;
    far_tcp_stream *stream = &lane->stream;
    if (atomic_load(&stream->condition) == FAR_TCP_BROKEN) {
        if (!stream->bulk) {
            (void)far_fail(FAR_ERR_PEER_LOST, "%s", stream->cause);
            far_tcp_rail_fail(rail, false);
            return;
        }
        far_log(FAR_LOG_DEBUG, "tcp: a stream on %s has ended: %s", rail->name, stream->cause);
        reset_lane(lane);
    }
    if (atomic_load(&stream->condition) != FAR_TCP_UNCONNECTED || !atomic_load(&stream->load))
        return;
    if (!rail->way)
        reset_lane(lane); /* the chunk was on its way here when the rail went down */
    else if (!lane->dial.active)
        start_dial(&lane->dial, rail->way, true);
}

void far_tcp_rails_repair(far_tcp_link *link)
{
    FAR_TCP_EACH (rail, link->rails, link->rail_count)
        for (unsigned i = 0; rail->lanes && i < link->lane_count; i++)
            repair_lane(&rail->lanes[i]);
}

void far_tcp_rails_hang_up(far_tcp_link *link)
{
    FAR_TCP_EACH (way, link->ways, link->way_count)
        far_dial_cancel(&way->dial);
    FAR_TCP_EACH (rail, link->rails, link->rail_count)
        for (unsigned i = 0; rail->lanes && i < link->lane_count; i++)
            far_dial_cancel(&rail->lanes[i].dial);
}

/* ---- Up ------------------------------------------------------------------------------------ */

static far_status furnish(far_tcp_rail *rail, const far_tcp_way *way)
{
    far_tcp_link *link = rail->link;
    if (rail->lanes)
        return FAR_OK;
    far_tcp_lane *lanes = calloc(link->lane_count, sizeof *lanes);
    if (!lanes)
        return FAR_FAIL_MEMORY("a rail");
    FAR_TCP_EACH (lane, lanes, link->lane_count) {
        lane->rail = rail;
        lane->dial.done = on_bulk_dialled;
        far_tcp_stream_init(&lane->stream, link->tcp, &link->task, lane != lanes);
    }
    rail->lanes = lanes;

    char text[FAR_ADDRESS_TEXT];
    far_address remote = way->pairing.remote;
    bool ambiguous = false; /* without its port */
    FAR_TCP_EACH (other, link->ways, link->way_count)
        ambiguous |= other->rail != rail && other->pairing.local == way->pairing.local &&
                     far_address_match(&other->pairing.remote, &remote, 128);
    if (!ambiguous)
        far_address_set_port(&remote, 0);
    (void)snprintf(rail->name, sizeof rail->name, "%s>%s", way->pairing.local->name,
                   far_address_format(&remote, text));
    return FAR_OK;
}

/* Takes the dial's channel, also if it fails. */
static far_status connect_lane(far_tcp_lane *lane, far_dial *dial)
{
    far_status status = far_tcp_doubts_reserve(lane);
    if (status != FAR_OK) {
        far_channel_close(&dial->channel);
        return status;
    }
    return far_tcp_stream_connect(&lane->stream, dial->channel, dial->handshake.ticket);
}

static far_status bring_up(far_tcp_way *way)
{
    far_tcp_rail *rail = way->rail;
    far_tcp_link *link = rail->link;
    far_dial *dial = &way->dial;
    far_status status = furnish(rail, way);
    if (status != FAR_OK) {
        far_channel_close(&dial->channel);
        return status;
    }
    FAR_TRY(connect_lane(rail->lanes, dial));
    if (rail->core) {
        far_rail_set_up(rail->core, true);
    } else if ((status = far_rail_add(link->route, rail->name, rail, &rail->core)) != FAR_OK) {
        reset_lane(rail->lanes);
        return status;
    }
    rail->latency = dial->handshake.round_trip;
    far_rail_set_latency(rail->core, rail->latency);
    rail->way = way;
    rail->changed_at = far_now();
    link->rails_up++;
    way->proven = true;
    FAR_TCP_EACH (sibling, link->ways, link->way_count) {
        if (sibling->rail != rail)
            continue;
        far_dial_cancel(&sibling->dial);
        sibling->outcome = FAR_OK;
        sibling->failures = 0;
    }
    far_log(FAR_LOG_INFO, "tcp: the rail %s to '%s' is up%s", rail->name, peer_name(link),
            dial->channel.tls ? ", under TLS" : "");
    return FAR_OK;
}

static void on_express_dialled(far_dial *dial, far_status status)
{
    far_tcp_way *way = FAR_CONTAINER(dial, far_tcp_way, dial);
    if (status == FAR_OK)
        status = bring_up(way);
    if (status != FAR_OK) {
        char text[FAR_ADDRESS_TEXT];
        (void)snprintf(way->cause, sizeof way->cause, "at %s: %s",
                       far_address_format(&way->pairing.remote, text), far_last_error());
        far_log(FAR_LOG_DEBUG, "tcp: '%s' %s", peer_name(way->rail->link), way->cause);
        /* A process that is stopped is there all the same. */
        way->outcome = status == FAR_ERR_TIMEOUT && dial->connected ? FAR_PENDING : status;
        way->failures++;
        way->failed_at = far_now();
    }
    call_task(way->rail->link);
}

static void on_bulk_dialled(far_dial *dial, far_status status)
{
    far_tcp_lane *lane = FAR_CONTAINER(dial, far_tcp_lane, dial);
    if (status == FAR_OK)
        status = connect_lane(lane, dial);
    far_tcp_rail *rail = lane->rail;
    lane->quiet_since = 0;
    if (status != FAR_OK) {
        far_tcp_rail_fail(rail, status == FAR_ERR_TIMEOUT && !dial->connected);
        return;
    }
    /* Whatever else a handshake had to wait for only adds to it. */
    rail->latency = far_min(rail->latency, dial->handshake.round_trip);
    far_rail_set_latency(rail->core, rail->latency);
}

/* While other rails carry the traffic there is no hurry: a rail that flaps is kept out for longer
 * each time, and an address that has never answered is tried ever more rarely. */
static uint64_t next_try(const far_tcp_way *way)
{
    const far_tcp_rail *rail = way->rail;
    bool spare = rail->link->rails_up > 0;
    if (way->failures) {
        uint64_t longest = spare && !way->proven ? 60 * FAR_SECOND : 250 * FAR_MILLISECOND;
        return way->failed_at + far_min(FAR_TCP_TICK << far_min(way->failures - 1, 12), longest);
    }
    if (spare && rail->silenced)
        return rail->changed_at + (PROBATION << far_min(rail->strikes, 6));
    return rail->strikes > 3 ? rail->changed_at + FAR_TCP_TICK / 4 : 0;
}

void far_tcp_rails_dial(far_tcp_link *link, uint64_t now)
{
    bool reserves = link->rails_up == 0;
    FAR_TCP_EACH (way, link->ways, link->way_count)
        reserves &= way->pairing.reserve || way->failures > 0;
    FAR_TCP_EACH (way, link->ways, link->way_count)
        if (!way->rail->way && !way->dial.active && (reserves || !way->pairing.reserve) &&
            now >= next_try(way))
            start_dial(&way->dial, way, false);
}

/* ---- The verdict --------------------------------------------------------------------------- */

/* How much a failure says about the peer itself. 0 is nothing: it may pass. */
static int weight_of(far_status outcome)
{
    switch (outcome) {
    case FAR_ERR_TIMEOUT:
        return 0;
    case FAR_ERR_STALE:
        return 3;
    case FAR_ERR_PEER_LOST:
    case FAR_ERR_NOT_FOUND:
        return 1;
    default:
        return 2;
    }
}

/* Once the peer has answered somewhere, the other addresses may be anybody's. */
far_status far_tcp_rails_judge(const far_tcp_link *link)
{
    bool known = false;
    FAR_TCP_EACH (way, link->ways, link->way_count)
        known |= way->proven;
    const far_tcp_way *telling = NULL;
    FAR_TCP_EACH (way, link->ways, link->way_count) {
        if (known && !way->proven)
            continue;
        if (way->outcome <= FAR_PENDING)
            return FAR_OK;
        if (weight_of(way->outcome) > (telling ? weight_of(telling->outcome) : 0))
            telling = way;
    }
    if (!telling)
        return FAR_OK;
    return far_fail(weight_of(telling->outcome) == 1 ? FAR_ERR_PEER_LOST : telling->outcome,
                    "the peer '%s' %s", peer_name(link), telling->cause);
}
