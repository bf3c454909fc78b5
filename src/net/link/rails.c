/* Brings a link's rails up, and takes them down. */
#include "net/link/link.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define FIRST_DIAL_TIMEOUT (3 * FAR_SECOND)
#define REDIAL_TIMEOUT (250 * FAR_MILLISECOND) /* plus four round trips */
#define FLAP_BACKOFF (50 * FAR_MILLISECOND)    /* doubles with each failure */
#define FAILURE_COUNT_RESET (5 * FAR_SECOND)

/* This holds after the second stall, and each further one quadruples it. */
#define STALL_BACKOFF (15 * FAR_SECOND)
#define MAX_BACKOFF (60 * FAR_SECOND)

static void on_bulk_dialled(far_dial *dial, far_status status);

far_net_rail *far_net_rail_of(far_net_link *link, const far_pairing *pairing)
{
    FAR_NET_EACH (rail, link->rails, link->rail_count)
        if (far_pairings_share_cards(&rail->cards, pairing))
            return rail;
    return NULL;
}

static const char *peer_name(const far_net_link *link)
{
    return far_link_identity(link->core)->name;
}

static void start_dial(far_dial *dial, const far_net_candidate *candidate, bool bulk,
                       uint64_t timeout)
{
    const far_net_link *link = candidate->link;
    const far_identity *self = far_agent_identity(link->network->agent);
    far_handshake handshake = {.service = FAR_NET_SERVICE,
                               .owner = far_link_identity(link->core),
                               .tls = link->network->tls,
                               .hello = {self->incarnation, link->id, bulk, ""}};
    (void)snprintf(handshake.hello.name, sizeof handshake.hello.name, "%s", self->name);
    far_dial_start(dial, link->network->loop, &candidate->pairing, &handshake, timeout);
}

/* ---- Down ---------------------------------------------------------------------------------- */

static void reset_connection(far_net_connection *connection)
{
    far_dial_cancel(&connection->dial);
    far_net_reset_result leftover = far_net_stream_reset(&connection->stream);
    connection->quiet_since = 0;
    far_net_unfenced_add(connection, &leftover);
    far_chunks_hand_back(&leftover.finished);
}

void far_net_rail_fail(far_net_rail *rail, bool timed_out)
{
    far_net_link *link = rail->link;
    uint64_t now = far_now();
    /* A peer that closes resets its rails too, so a reset is no warning. A transfer that is harmed
     * reports its own error. */
    far_log(timed_out ? FAR_LOG_WARN : FAR_LOG_DEBUG, "tcp: the rail %s to '%s' is down: %s",
            rail->name, peer_name(link), far_last_error());
    rail->failure_count =
        now - rail->changed_at < FAILURE_COUNT_RESET ? rail->failure_count + 1 : 0;
    rail->changed_at = now;
    rail->timed_out = timed_out;
    rail->stalls = timed_out && rail->stalling ? rail->stalls + 1 : 0;
    if (rail->stalls == 2)
        far_log(FAR_LOG_WARN,
                "tcp: the rail %s to '%s' connects, but carries no large packet, and is left out "
                "while another works: check the MTU along it",
                rail->name, peer_name(link));
    rail->candidate = NULL;
    link->rails_up--;
    far_rail_set_up(rail->core, false);
    FAR_NET_EACH (connection, rail->connections, link->connection_count)
        reset_connection(connection);
    far_net_link_schedule(link, 0);
}

static void repair_connection(far_net_connection *connection)
{
    far_net_rail *rail = connection->rail;
    far_net_stream *stream = &connection->stream;
    if (atomic_load(&stream->state) == FAR_NET_BROKEN) {
        if (!stream->bulk) {
            (void)far_fail(FAR_ERR_PEER_LOST, "%s", stream->cause);
            far_net_rail_fail(rail, false);
            return;
        }
        far_log(FAR_LOG_DEBUG, "tcp: a stream on %s has ended: %s", rail->name, stream->cause);
        reset_connection(connection);
    }
    if (atomic_load(&stream->state) != FAR_NET_UNCONNECTED || !atomic_load(&stream->load))
        return;
    if (!rail->candidate)
        reset_connection(connection);  /* a chunk was being submitted when the rail went down */
    else if (!connection->dial.active) /* silence.c notices sooner if the rail is dead */
        start_dial(&connection->dial, rail->candidate, true, FIRST_DIAL_TIMEOUT);
}

void far_net_rails_repair(far_net_link *link)
{
    FAR_NET_EACH (rail, link->rails, link->rail_count)
        for (unsigned i = 0; rail->connections && i < link->connection_count; i++)
            repair_connection(&rail->connections[i]);
}

void far_net_rails_cancel_dials(far_net_link *link)
{
    FAR_NET_EACH_CANDIDATE (candidate, link)
        far_dial_cancel(&candidate->dial);
    FAR_NET_EACH (rail, link->rails, link->rail_count)
        for (unsigned i = 0; rail->connections && i < link->connection_count; i++)
            far_dial_cancel(&rail->connections[i].dial);
}

/* ---- Up ------------------------------------------------------------------------------------ */

/* Makes the rail over the candidate's cards. */
static far_status init_rail(far_net_candidate *candidate)
{
    far_net_link *link = candidate->link;
    if (link->rail_count == FAR_NET_MAX_RAILS)
        return FAR_FAIL(FAR_ERR_LIMIT, "a peer has at most %d rails", FAR_NET_MAX_RAILS);
    far_net_rail *rail = &link->rails[link->rail_count];
    far_net_connection *connections = calloc(link->connection_count, sizeof *connections);
    if (!connections)
        return FAR_FAIL_MEMORY("a rail");
    FAR_NET_EACH (connection, connections, link->connection_count) {
        connection->rail = rail;
        connection->dial.done = on_bulk_dialled;
        far_net_stream_init(&connection->stream, link->network, &link->task,
                            connection != connections);
    }
    rail->link = link;
    rail->cards = candidate->pairing;
    rail->connections = connections;
    link->rail_count++;

    char text[FAR_ADDRESS_TEXT];
    far_address remote = candidate->pairing.remote;
    bool ambiguous = false; /* the name would be ambiguous without the port */
    FAR_NET_EACH_CANDIDATE (other, link) {
        if (!other->rail && far_pairings_share_cards(&other->pairing, &candidate->pairing))
            other->rail = rail;
        ambiguous |= other->rail != rail &&
                     strcmp(other->pairing.local.name, candidate->pairing.local.name) == 0 &&
                     far_address_match(&other->pairing.remote, &remote, 128);
    }
    if (!ambiguous)
        far_address_set_port(&remote, 0);
    (void)snprintf(rail->name, sizeof rail->name, "%s>%s", candidate->pairing.local.name,
                   far_address_format(&remote, text));
    return FAR_OK;
}

static far_status attach_connection(far_net_connection *connection, far_dial *dial)
{
    FAR_TRY(far_net_unfenced_reserve(connection));
    return far_net_stream_connect(&connection->stream, dial->legs);
}

static far_status bring_up(far_net_candidate *candidate)
{
    far_net_link *link = candidate->link;
    far_dial *dial = &candidate->dial;
    bool encrypted = dial->legs->channel.tls;
    if (!candidate->rail)
        FAR_TRY(init_rail(candidate));
    far_net_rail *rail = candidate->rail;
    FAR_NET_EACH (connection, rail->connections, link->connection_count)
        atomic_store(&connection->stream.carried_large, false);
    FAR_TRY(attach_connection(rail->connections, dial));
    far_status status;
    if (rail->core) {
        far_rail_set_up(rail->core, true);
    } else if ((status = far_rail_add(link->route, rail->name, rail, &rail->core)) != FAR_OK) {
        reset_connection(rail->connections);
        return status;
    }
    rail->latency = far_min(dial->legs[0].handshake.round_trip, dial->legs[1].handshake.round_trip);
    far_rail_set_latency(rail->core, rail->latency);
    rail->candidate = candidate;
    rail->changed_at = far_now();
    link->rails_up++;
    link->reached = candidate->verified = true;
    candidate->withdrawn = false;
    FAR_NET_EACH_CANDIDATE (sibling, link) {
        if (sibling->rail != rail)
            continue;
        far_dial_cancel(&sibling->dial);
        sibling->outcome = FAR_OK;
        sibling->failures = 0;
        sibling->dial.cause[0] = '\0';
    }
    far_log(FAR_LOG_INFO, "tcp: the rail %s to '%s' is up%s", rail->name, peer_name(link),
            encrypted ? ", under TLS" : "");
    return FAR_OK;
}

static bool has_many_candidates(const far_net_link *link)
{
    return link->candidate_count > FAR_MAX_DIALS;
}

/* Short timeouts notice soon that a link is back, and get through many addresses. Longer ones come
 * between them, since the round trip may be far longer than it was or than is usual. */
static uint64_t dial_timeout(const far_net_candidate *candidate)
{
    if (candidate->verified)
        return (REDIAL_TIMEOUT + 4 * candidate->rail->latency) << candidate->failures % 4;
    return has_many_candidates(candidate->link) && candidate->failures < 3
               ? REDIAL_TIMEOUT << candidate->failures
               : FIRST_DIAL_TIMEOUT;
}

static void on_express_dialled(far_dial *dial, far_status status)
{
    far_net_candidate *candidate = FAR_CONTAINER(dial, far_net_candidate, dial);
    if (status == FAR_OK && (status = bring_up(candidate)) != FAR_OK)
        (void)snprintf(dial->cause, sizeof dial->cause, "%s", far_last_error());
    if (status != FAR_OK) {
        char text[FAR_ADDRESS_TEXT];
        bool surplus = status == FAR_ERR_LIMIT && !candidate->rail && !candidate->failures;
        far_log(surplus ? FAR_LOG_WARN : FAR_LOG_DEBUG, "tcp: '%s' at %s: %s",
                peer_name(candidate->link), far_address_format(&candidate->pairing.remote, text),
                dial->cause);
        /* A stopped process still exists, and a dial with a short timeout proves nothing. */
        bool short_timeout =
            !candidate->verified && !dial->error && dial_timeout(candidate) < FIRST_DIAL_TIMEOUT;
        candidate->outcome =
            status == FAR_ERR_TIMEOUT && (dial->connected || short_timeout) ? FAR_PENDING : status;
        candidate->failures++;
        candidate->failed_at = far_now();
        if (candidate->verified) {
            candidate->rail->stalling = false;
            candidate->rail->stalls = 0;
        }
    }
    far_net_link_schedule(candidate->link, 0);
}

static void on_bulk_dialled(far_dial *dial, far_status status)
{
    far_net_connection *connection = FAR_CONTAINER(dial, far_net_connection, dial);
    if (status == FAR_OK)
        status = attach_connection(connection, dial);
    far_net_rail *rail = connection->rail;
    connection->quiet_since = 0;
    if (status != FAR_OK) {
        far_net_rail_fail(rail, status == FAR_ERR_TIMEOUT && !dial->connected);
        return;
    }
    /* Other delays can only lengthen a handshake, so the least round trip is the best estimate. */
    rail->latency = far_min(rail->latency, dial->legs->handshake.round_trip);
    far_rail_set_latency(rail->core, rail->latency);
}

/* While other rails carry the traffic there is no hurry: a rail that flaps is kept out for longer
 * each time, and an address that has never answered is tried ever more rarely. */
static uint64_t next_try(const far_net_candidate *candidate)
{
    const far_net_rail *rail = candidate->rail;
    bool spare = candidate->link->rails_up > 0;
    if (spare && rail && rail->stalls >= 2)
        return rail->changed_at + (STALL_BACKOFF << 2 * far_min(rail->stalls - 2, 3));
    if (spare && candidate->failures && !candidate->verified &&
        has_many_candidates(candidate->link))
        return candidate->failed_at + MAX_BACKOFF;
    if (candidate->failures) {
        uint64_t longest = spare && !candidate->verified ? MAX_BACKOFF : 250 * FAR_MILLISECOND;
        return candidate->failed_at +
               far_min(FAR_NET_TICK << far_min(candidate->failures - 1, 12), longest);
    }
    if (!rail)
        return 0;
    if (spare && rail->timed_out)
        return rail->changed_at + (FLAP_BACKOFF << far_min(rail->failure_count, 6));
    return rail->failure_count > 3 ? rail->changed_at + FAR_NET_TICK / 4 : 0;
}

/* Picks among the candidates that are due: one that has worked, or else the one that has waited
 * longest. */
static far_net_candidate *next_candidate(const far_net_link *link, bool fallbacks, uint64_t now)
{
    far_net_candidate *next = NULL;
    FAR_NET_EACH_CANDIDATE (candidate, link) {
        if ((candidate->rail && candidate->rail->candidate) || candidate->dial.active ||
            (candidate->pairing.fallback && !fallbacks) || now < next_try(candidate))
            continue;
        if (candidate->verified)
            return candidate;
        if (!next || candidate->failed_at < next->failed_at)
            next = candidate;
    }
    return next;
}

void far_net_rails_dial(far_net_link *link, uint64_t now)
{
    bool fallbacks = link->rails_up == 0;
    size_t active = 0;
    FAR_NET_EACH_CANDIDATE (candidate, link) {
        fallbacks &= candidate->pairing.fallback || candidate->failures > 0;
        active += candidate->dial.active;
    }
    for (far_net_candidate *candidate;
         active < FAR_MAX_DIALS && (candidate = next_candidate(link, fallbacks, now)); active++) {
        candidate->dial.done = on_express_dialled;
        start_dial(&candidate->dial, candidate, false, dial_timeout(candidate));
    }
}

/* ---- The link error ------------------------------------------------------------------------ */

/* Returns how much a failure says about the peer itself. 0 means nothing: the failure may be
 * transient. */
static int severity_of(far_status outcome)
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
far_status far_net_rails_link_error(const far_net_link *link)
{
    bool known = false;
    FAR_NET_EACH_CANDIDATE (candidate, link)
        known |= candidate->verified;
    if (!known && link->reached && far_net_link_is_in_doubt(link))
        return FAR_OK;
    const far_net_candidate *decisive = NULL;
    FAR_NET_EACH_CANDIDATE (candidate, link) {
        if (candidate->withdrawn || (known && !candidate->verified))
            continue;
        if (candidate->outcome <= FAR_PENDING)
            return FAR_OK;
        if (severity_of(candidate->outcome) > (decisive ? severity_of(decisive->outcome) : 0))
            decisive = candidate;
    }
    if (!decisive)
        return FAR_OK;
    char text[FAR_ADDRESS_TEXT];
    far_dial_report others;
    bool more = *far_net_candidates_report(link, decisive, &others);
    return far_fail(severity_of(decisive->outcome) == 1 ? FAR_ERR_PEER_LOST : decisive->outcome,
                    "the peer '%s' at %s: %s%s%s", peer_name(link),
                    far_address_format(&decisive->pairing.remote, text), decisive->dial.cause,
                    more ? "; also " : "", others.text);
}
