/* Brings a link's rails up, and takes them down. */
#include "backends/tcp/link.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define FIRST_PATIENCE (3 * FAR_SECOND)
#define LATER_PATIENCE (250 * FAR_MILLISECOND) /* plus four round trips */
#define PROBATION (50 * FAR_MILLISECOND)       /* doubles with each failure */
#define STRIKES_LAPSE (5 * FAR_SECOND)
#define QUARANTINE (15 * FAR_SECOND) /* after the second stall; each further one quadruples it */
#define LONGEST_PAUSE (60 * FAR_SECOND)

static void on_bulk_dialled(far_dial *dial, far_status status);

far_tcp_rail *far_tcp_rail_of(far_tcp_link *link, const far_pairing *pairing)
{
    FAR_TCP_EACH (rail, link->rails, link->rail_count)
        if (far_pairings_share_cards(&rail->cards, pairing))
            return rail;
    return NULL;
}

static const char *peer_name(const far_tcp_link *link)
{
    return far_link_identity(link->core)->name;
}

static void call_task(far_tcp_link *link)
{
    far_loop_defer(link->tcp->loop, &link->task, 0);
}

static void start_dial(far_dial *dial, const far_tcp_way *way, bool bulk, uint64_t patience)
{
    const far_tcp_link *link = way->link;
    const far_identity *self = far_agent_identity(link->tcp->agent);
    dial->handshake = (far_handshake){.service = FAR_TCP_SERVICE,
                                      .owner = far_link_identity(link->core),
                                      .tls = link->tcp->tls,
                                      .hello = {self->incarnation, link->id, bulk, ""}};
    (void)snprintf(dial->handshake.hello.name, sizeof dial->handshake.hello.name, "%s", self->name);
    far_dial_start(dial, link->tcp->loop, &way->pairing, patience);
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
    /* A peer that closes resets its rails too, so a reset is no warning. A transfer that is harmed
     * reports its own error. */
    far_log(silenced ? FAR_LOG_WARN : FAR_LOG_DEBUG, "tcp: the rail %s to '%s' is down: %s",
            rail->name, peer_name(link), far_last_error());
    rail->strikes = now - rail->changed_at < STRIKES_LAPSE ? rail->strikes + 1 : 0;
    rail->changed_at = now;
    rail->silenced = silenced;
    rail->stalls = silenced && rail->stalling ? rail->stalls + 1 : 0;
    if (rail->stalls == 2)
        far_log(FAR_LOG_WARN,
                "tcp: the rail %s to '%s' connects, but carries no large packet, and is left out "
                "while another works: check the MTU along it",
                rail->name, peer_name(link));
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
        reset_lane(lane);        /* a chunk was being submitted when the rail went down */
    else if (!lane->dial.active) /* silence.c notices sooner if the rail is dead */
        start_dial(&lane->dial, rail->way, true, FIRST_PATIENCE);
}

void far_tcp_rails_repair(far_tcp_link *link)
{
    FAR_TCP_EACH (rail, link->rails, link->rail_count)
        for (unsigned i = 0; rail->lanes && i < link->lane_count; i++)
            repair_lane(&rail->lanes[i]);
}

void far_tcp_rails_hang_up(far_tcp_link *link)
{
    FAR_TCP_EACH_WAY (way, link)
        far_dial_cancel(&way->dial);
    FAR_TCP_EACH (rail, link->rails, link->rail_count)
        for (unsigned i = 0; rail->lanes && i < link->lane_count; i++)
            far_dial_cancel(&rail->lanes[i].dial);
}

/* ---- Up ------------------------------------------------------------------------------------ */

/* Makes the rail over the candidate's cards. */
static far_status furnish(far_tcp_way *way)
{
    far_tcp_link *link = way->link;
    if (link->rail_count == FAR_TCP_MOST_RAILS)
        return FAR_FAIL(FAR_ERR_LIMIT, "a peer has at most %d rails", FAR_TCP_MOST_RAILS);
    far_tcp_rail *rail = &link->rails[link->rail_count];
    far_tcp_lane *lanes = calloc(link->lane_count, sizeof *lanes);
    if (!lanes)
        return FAR_FAIL_MEMORY("a rail");
    FAR_TCP_EACH (lane, lanes, link->lane_count) {
        lane->rail = rail;
        lane->dial.done = on_bulk_dialled;
        far_tcp_stream_init(&lane->stream, link->tcp, &link->task, lane != lanes);
    }
    rail->link = link;
    rail->cards = way->pairing;
    rail->lanes = lanes;
    link->rail_count++;

    char text[FAR_ADDRESS_TEXT];
    far_address remote = way->pairing.remote;
    bool ambiguous = false; /* the name would be ambiguous without the port */
    FAR_TCP_EACH_WAY (other, link) {
        if (!other->rail && far_pairings_share_cards(&other->pairing, &way->pairing))
            other->rail = rail;
        ambiguous |= other->rail != rail &&
                     strcmp(other->pairing.local.name, way->pairing.local.name) == 0 &&
                     far_address_match(&other->pairing.remote, &remote, 128);
    }
    if (!ambiguous)
        far_address_set_port(&remote, 0);
    (void)snprintf(rail->name, sizeof rail->name, "%s>%s", way->pairing.local.name,
                   far_address_format(&remote, text));
    return FAR_OK;
}

/* Takes ownership of the dial's channel, even on failure. */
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
    far_tcp_link *link = way->link;
    far_dial *dial = &way->dial;
    far_status status = way->rail ? FAR_OK : furnish(way);
    if (status != FAR_OK) {
        far_channel_close(&dial->channel);
        return status;
    }
    far_tcp_rail *rail = way->rail;
    FAR_TCP_EACH (lane, rail->lanes, link->lane_count)
        atomic_store(&lane->stream.carried_large, false);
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
    link->reached = way->proven = true;
    way->withdrawn = false;
    FAR_TCP_EACH_WAY (sibling, link) {
        if (sibling->rail != rail)
            continue;
        far_dial_cancel(&sibling->dial);
        sibling->outcome = FAR_OK;
        sibling->failures = 0;
        sibling->dial.cause[0] = '\0';
    }
    far_log(FAR_LOG_INFO, "tcp: the rail %s to '%s' is up%s", rail->name, peer_name(link),
            dial->channel.tls ? ", under TLS" : "");
    return FAR_OK;
}

static bool is_crowded(const far_tcp_link *link)
{
    return link->way_count > FAR_MOST_DIALS;
}

/* Short timeouts notice soon that a link is back, and get through many addresses. Longer ones come
 * between them, since the round trip may be far longer than it was or than is usual. */
static uint64_t patience_of(const far_tcp_way *way)
{
    if (way->proven)
        return (LATER_PATIENCE + 4 * way->rail->latency) << way->failures % 4;
    return is_crowded(way->link) && way->failures < 3 ? LATER_PATIENCE << way->failures
                                                      : FIRST_PATIENCE;
}

static void on_express_dialled(far_dial *dial, far_status status)
{
    far_tcp_way *way = FAR_CONTAINER(dial, far_tcp_way, dial);
    if (status == FAR_OK && (status = bring_up(way)) != FAR_OK)
        (void)snprintf(dial->cause, sizeof dial->cause, "%s", far_last_error());
    if (status != FAR_OK) {
        char text[FAR_ADDRESS_TEXT];
        bool surplus = status == FAR_ERR_LIMIT && !way->rail && !way->failures;
        far_log(surplus ? FAR_LOG_WARN : FAR_LOG_DEBUG, "tcp: '%s' at %s: %s", peer_name(way->link),
                far_address_format(&way->pairing.remote, text), dial->cause);
        /* A stopped process still exists, and a dial with a short timeout proves nothing. */
        bool hurried = !way->proven && !dial->error && patience_of(way) < FIRST_PATIENCE;
        way->outcome =
            status == FAR_ERR_TIMEOUT && (dial->connected || hurried) ? FAR_PENDING : status;
        way->failures++;
        way->failed_at = far_now();
        if (way->proven) {
            way->rail->stalling = false;
            way->rail->stalls = 0;
        }
    }
    call_task(way->link);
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
    /* Other delays can only lengthen a handshake, so the least round trip is the best estimate. */
    rail->latency = far_min(rail->latency, dial->handshake.round_trip);
    far_rail_set_latency(rail->core, rail->latency);
}

/* While other rails carry the traffic there is no hurry: a rail that flaps is kept out for longer
 * each time, and an address that has never answered is tried ever more rarely. */
static uint64_t next_try(const far_tcp_way *way)
{
    const far_tcp_rail *rail = way->rail;
    bool spare = way->link->rails_up > 0;
    if (spare && rail && rail->stalls >= 2)
        return rail->changed_at + (QUARANTINE << 2 * far_min(rail->stalls - 2, 3));
    if (spare && way->failures && !way->proven && is_crowded(way->link))
        return way->failed_at + LONGEST_PAUSE;
    if (way->failures) {
        uint64_t longest = spare && !way->proven ? LONGEST_PAUSE : 250 * FAR_MILLISECOND;
        return way->failed_at + far_min(FAR_TCP_TICK << far_min(way->failures - 1, 12), longest);
    }
    if (!rail)
        return 0;
    if (spare && rail->silenced)
        return rail->changed_at + (PROBATION << far_min(rail->strikes, 6));
    return rail->strikes > 3 ? rail->changed_at + FAR_TCP_TICK / 4 : 0;
}

/* Picks among the candidates that are due: one that has worked, or else the one that has waited
 * longest. */
static far_tcp_way *next_way(const far_tcp_link *link, bool reserves, uint64_t now)
{
    far_tcp_way *next = NULL;
    FAR_TCP_EACH_WAY (way, link) {
        if ((way->rail && way->rail->way) || way->dial.active ||
            (way->pairing.reserve && !reserves) || now < next_try(way))
            continue;
        if (way->proven)
            return way;
        if (!next || way->failed_at < next->failed_at)
            next = way;
    }
    return next;
}

void far_tcp_rails_dial(far_tcp_link *link, uint64_t now)
{
    bool reserves = link->rails_up == 0;
    size_t active = 0;
    FAR_TCP_EACH_WAY (way, link) {
        reserves &= way->pairing.reserve || way->failures > 0;
        active += way->dial.active;
    }
    for (far_tcp_way *way; active < FAR_MOST_DIALS && (way = next_way(link, reserves, now));
         active++) {
        way->dial.done = on_express_dialled;
        start_dial(&way->dial, way, false, patience_of(way));
    }
}

/* ---- The link error ------------------------------------------------------------------------ */

/* Returns how much a failure says about the peer itself. 0 means nothing: the failure may be
 * transient. */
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

/* Once the peer has answered at one address, the others are ignored: they may belong to anybody. */
far_status far_tcp_rails_judge(const far_tcp_link *link)
{
    bool known = false;
    FAR_TCP_EACH_WAY (way, link)
        known |= way->proven;
    if (!known && link->reached && far_tcp_doubts_matter(link))
        return FAR_OK;
    const far_tcp_way *telling = NULL;
    FAR_TCP_EACH_WAY (way, link) {
        if (way->withdrawn || (known && !way->proven))
            continue;
        if (way->outcome <= FAR_PENDING)
            return FAR_OK;
        if (weight_of(way->outcome) > (telling ? weight_of(telling->outcome) : 0))
            telling = way;
    }
    if (!telling)
        return FAR_OK;
    char text[FAR_ADDRESS_TEXT];
    far_dial_report others;
    bool more = *far_tcp_ways_report(link, telling, &others);
    return far_fail(weight_of(telling->outcome) == 1 ? FAR_ERR_PEER_LOST : telling->outcome,
                    "the peer '%s' at %s: %s%s%s", peer_name(link),
                    far_address_format(&telling->pairing.remote, text), telling->dial.cause,
                    more ? "; also " : "", others.text);
}
