/* Connects a link to its owner. All steps run on the loop, and none of them blocks. */
#include "backends/local/link.h"

#include "base/clock.h"
#include "memory/shared.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>

#define BACKLOG_PAUSE (10 * FAR_MILLISECOND)

/* Transfers skip this backend for this long after a peer was unreachable, before one tries
 * again. */
#define UNREACHABLE_PAUSE FAR_SECOND

/* An owner hangs up on a handshake that takes too long, as it does when this process is stopped. */
enum { MOST_HANG_UPS = 3 };

far_status far_local_dial_request(far_local_link *link, const far_query *query, far_answer *answer)
{
    far_local_dial *dial = &link->dial;
    far_status status = FAR_PENDING;
    far_lock(&link->end.lock);
    if (dial->state == FAR_DIAL_FAILED &&
        query->posted_at <= dial->begun_at + (dial->final ? 0 : UNREACHABLE_PAUSE)) {
        status = far_fail(dial->failure, "%s", dial->message);
        answer->final = dial->final;
        answer->fallback = true;
        answer->reason = "the peer is on this host, and its socket is out of reach: containers "
                         "must share FARCOPY_RUNTIME_DIR";
    } else if (dial->state != FAR_DIAL_BUSY) {
        dial->state = FAR_DIAL_BUSY;
        dial->begun_at = far_now();
        far_loop_defer(link->end.local->loop, &dial->task, 0);
    }
    far_unlock(&link->end.lock);
    return status;
}

static void hang_up(far_local_link *link)
{
    far_write_lock(&link->end.use);
    far_end_stop(&link->end);
    far_end_unmap(&link->end);
    far_write_unlock(&link->end.use);
}

static void finish(far_local_link *link, far_status status, bool final)
{
    far_local_dial *dial = &link->dial;
    if (status != FAR_OK)
        hang_up(link);
    dial->hang_ups = 0;
    far_lock(&link->end.lock);
    dial->state = status == FAR_OK ? FAR_DIAL_IDLE : FAR_DIAL_FAILED;
    dial->failure = status;
    dial->final = final;
    (void)snprintf(dial->message, sizeof dial->message, "%s", far_last_error());
    far_unlock(&link->end.lock);
    far_link_changed(link->link);
}

/* ---- Finding the owner ---- */

static void explain_absence(far_local_link *link, const far_whereabouts *there)
{
    const far_rendezvous *rendezvous = &link->end.local->rendezvous;
    const far_identity *peer = far_link_identity(link->link);
    if (far_rendezvous_has_successor(rendezvous, peer, there))
        finish(link,
               FAR_FAIL(FAR_ERR_STALE, "'%s' has restarted, and its new metadata is needed",
                        peer->name),
               true);
    else if (link->dial.was_up || (there->network && there->network == rendezvous->here.network))
        finish(link, FAR_FAIL(FAR_ERR_PEER_LOST, "'%s' has died or closed its agent", peer->name),
               true);
    else
        finish(link,
               FAR_FAIL(FAR_ERR_PEER_LOST,
                        "'%s' has died, or is in another container and shares no "
                        "FARCOPY_RUNTIME_DIR with this one",
                        peer->name),
               false);
}

static far_status say_hello(far_local_link *link)
{
    far_parcel hello = {0};
    link->dial.proved = false;
    FAR_TRY(far_loop_watch(link->end.local->loop, &link->end.watch, EPOLLIN));
    FAR_TRY(far_greeting_make(&link->dial.transcript, FAR_MESSAGE_HELLO, &hello.message));
    far_status status = far_parcel_send(link->end.watch.descriptor, &hello);
    return status == FAR_ERR_PEER_LOST ? FAR_OK : status; /* the watch reports the hang-up */
}

void far_local_dial_run(far_task *task)
{
    far_local_link *link = FAR_CONTAINER(task, far_local_link, dial.task);
    far_local *local = link->end.local;
    /* The transfer that asked for this dial looked just before the connection came up. */
    if (link->end.up) {
        finish(link, FAR_OK, false);
        return;
    }
    size_t length = 0;
    const void *address = far_link_address(link->link, &length);
    far_whereabouts there;
    far_status status = FAR_ERR_PEER_LOST;
    /* The same address was parsed successfully when the link was opened. */
    (void)far_whereabouts_parse(address, length, &there);
    if (!link->dial.died)
        status = far_rendezvous_connect(&local->rendezvous, far_link_identity(link->link), &there,
                                        &link->end.watch.descriptor);
    if (status == FAR_PENDING)
        far_loop_defer(local->loop, task, BACKLOG_PAUSE);
    else if (status == FAR_ERR_PEER_LOST)
        explain_absence(link, &there);
    else if (status != FAR_OK || (status = say_hello(link)) != FAR_OK)
        finish(link, status, true);
}

/* ---- The handshake ---- */

static far_status introduce(far_local_link *link, int lane_descriptor)
{
    const far_local *local = link->end.local;
    const far_identity *self = far_agent_identity(local->agent);
    far_parcel proof = {.message.type = FAR_MESSAGE_PROOF,
                        .descriptor_count = 2,
                        .descriptors = {local->control.descriptor, lane_descriptor}};
    far_introduction *introduction = &proof.message.introduction;
    introduction->incarnation = self->incarnation;
    introduction->epoch = far_link_epoch(link->link);
    introduction->lane_units = link->end.lane_units;
    (void)snprintf(introduction->name, sizeof introduction->name, "%s", self->name);
    FAR_TRY(far_transcript_prove(&link->dial.transcript, FAR_MESSAGE_PROOF,
                                 far_link_identity(link->link)->secret, introduction->proof));
    return far_parcel_send(link->end.watch.descriptor, &proof);
}

static far_status answer_challenge(far_local_link *link, const far_message *challenge)
{
    far_end *end = &link->end;
    FAR_TRY(far_greeting_take(&link->dial.transcript, challenge));
    FAR_TRY(far_transcript_check(&link->dial.transcript, FAR_MESSAGE_CHALLENGE,
                                 far_link_identity(link->link)->secret, challenge->greeting.proof));
    link->dial.proved = true;

    int descriptor = -1;
    void *lane = NULL;
    uint64_t room = end->local->settings->staging_memory - sizeof(far_lane);
    end->lane_units = (uint32_t)far_min(room / FAR_LANE_UNIT, FAR_LANE_MOST_UNITS);
    FAR_TRY(far_shared_create("farcopy-lane", far_lane_bytes(end->lane_units), &descriptor, &lane));
    end->lane = lane;
    far_status status = introduce(link, descriptor);
    far_descriptor_close(descriptor);
    return status == FAR_OK ? FAR_PENDING : status;
}

static far_status take_welcome(far_local_link *link, const far_parcel *welcome)
{
    far_end *end = &link->end;
    const far_verdict *verdict = &welcome->message.verdict;
    if (welcome->message.status != FAR_OK)
        return far_fail(far_status_of_peer(welcome->message.status), "'%s' has refused: %.*s",
                        end->name, (int)sizeof verdict->text, verdict->text);
    if (welcome->descriptor_count != 1)
        return FAR_FAIL(FAR_ERR_LIMIT, "no descriptor is free to connect to '%s'", end->name);
    FAR_TRY(far_end_meet(end, welcome->descriptors[0], far_link_identity(link->link)->incarnation));

    /* No other thread reads these fields while the endpoint is down. */
    link->generation++;
    for (far_way way = FAR_WAY_SELF + 1; way < FAR_WAYS; way++)
        if (!link->routes[way])
            FAR_TRY(far_local_make_route(link, way, &link->routes[way]));
    link->slots = calloc(end->lane_units, sizeof *link->slots);
    if (!link->slots)
        return FAR_FAIL_MEMORY("a connection");
    atomic_store(&link->mapped_denied, false);
    link->dial.was_up = true;

    far_write_lock(&end->use);
    far_end_start(end);
    far_write_unlock(&end->use);
    return FAR_OK;
}

void far_local_dial_advance(far_local_link *link)
{
    far_local_dial *dial = &link->dial;
    far_parcel parcel;
    far_status status = far_parcel_receive(link->end.watch.descriptor, &parcel);
    if (status == FAR_OK) {
        if (parcel.message.type != (dial->proved ? FAR_MESSAGE_WELCOME : FAR_MESSAGE_CHALLENGE))
            status = FAR_FAIL(FAR_ERR_PROTOCOL, "'%s' does not speak the same-host protocol",
                              link->end.name);
        else if (dial->proved)
            status = take_welcome(link, &parcel);
        else
            status = answer_challenge(link, &parcel.message);
        far_parcel_close(&parcel);
    }

    if (status == FAR_ERR_PEER_LOST && ++dial->hang_ups < MOST_HANG_UPS) {
        hang_up(link);
        far_local_dial_run(&dial->task);
    } else if (status == FAR_ERR_PEER_LOST) {
        finish(link, far_end_explain_loss(&link->end, false), true);
    } else if (status != FAR_PENDING) {
        finish(link, status, true);
    }
}
