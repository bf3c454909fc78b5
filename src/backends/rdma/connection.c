/* The initiator's control connection: dialing, answers, and the handling of its loss.
 *
 * Queue pairs and grants last no longer than their connection. When the connection is lost, any
 * request that may still take effect waits for the answer to the next open. The owner ends the old
 * connection before it sends that answer. */
#include "backends/rdma/link.h"

#include <farcopy/backend/error.h>

#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>

#define DIAL_TIMEOUT (2 * FAR_SECOND)
#define SHORT_DIAL_TIMEOUT (500 * FAR_MILLISECOND)
#define FIRST_BACKOFF (5 * FAR_MILLISECOND)
#define MAX_BACKOFF FAR_SECOND
#define PING_PERIOD (250 * FAR_MILLISECOND)

enum { SILENT_RETRANSMISSIONS = 3 }; /* about 1.5 s */

struct far_rdma_dial {
    far_dial dial;
    far_rdma_link *link;
    far_status status; /* FAR_OK until the dial has failed */
};

static const char *peer_name(const far_rdma_link *link)
{
    return far_link_identity(link->core)->name;
}

uint64_t far_rdma_send_request(far_rdma_link *link, far_rdma_message request)
{
    if (link->requested == link->answered) {
        link->heard_at = far_now();
        far_rdma_schedule_tick(link, link->heard_at + PING_PERIOD);
    }
    request.id = ++link->requested;
    far_rdma_control_send(&link->control, &request);
    return request.id;
}

/* ---- Losing the connection ---- */

static void stop_dialing(far_rdma_link *link)
{
    for (size_t i = 0; link->dials && i < link->pairings.count; i++)
        far_dial_cancel(&link->dials[i].dial);
    free(link->dials);
    link->dials = NULL;
}

static void forget_keys(far_rdma_link *link)
{
    for (size_t port = 0; port < FAR_RDMA_PORTS; port++) {
        far_table keys = link->keys[port]; /* the owner is told of none that is outside its table */
        far_rdma_key *key;
        link->keys[port] = (far_table){0};
        for (size_t position = 0; (key = far_table_next(&keys, &position));)
            far_rdma_key_drop(link, key);
        far_table_clear(&keys);
    }
    memset(link->slots, 0, sizeof link->slots);
}

static void suspend(far_rdma_link *link, far_rdma_link_state state)
{
    link->state = state;
    for (size_t i = 0; i < link->rail_count; i++)
        far_rdma_rail_release(&link->rails[i]);
    far_rdma_routes_update(link);
    FAR_DLIST_EACH (node, &link->waiting)
        if (far_rdma_op_at(node)->rail)
            far_rdma_op_finish(link, far_rdma_op_at(node), FAR_PENDING);
    FAR_DLIST_EACH (node, &link->awaiting_answer) {
        far_rdma_op *op = far_rdma_op_at(node);
        far_rdma_op_release_keys(link, op);
        op->await = FAR_RDMA_AWAIT_FENCE;
        op->id = FAR_RDMA_NEVER;
    }
    if (link->blocked_until)
        link->blocked_until = FAR_RDMA_NEVER;
    link->answered = link->requested;
    link->generation++;
    forget_keys(link);
}

static void unblock_transfers(far_rdma_link *link)
{
    if (link->blocked_until)
        far_link_unblock_transfers(link->core);
    link->blocked_until = 0;
}

void far_rdma_connection_close(far_rdma_link *link)
{
    stop_dialing(link);
    suspend(link, FAR_RDMA_LINK_IDLE);
    far_rdma_control_close(&link->control);
    unblock_transfers(link);
}

/* For a link without a connection: returns whether an earlier request may still take effect. */
static bool is_in_doubt(const far_rdma_link *link)
{
    return link->blocked_until || !far_dlist_empty(&link->awaiting_answer);
}

/* Fails the link, once none of its requests can take effect any more: nothing is in doubt, or the
 * owner is gone or has refused an open. An unanswered call may already have taken effect. */
static void fail_link(far_rdma_link *link, far_status status)
{
    (void)snprintf(link->cause, sizeof link->cause, "%s", far_last_error());
    link->failure = status;
    link->failed_at = far_now();
    far_rdma_connection_close(link);
    far_link_set_diagnosis(link->core, "");
    (void)far_fail(status, "%s", link->cause);
    FAR_DLIST_EACH (node, &link->awaiting_answer) {
        far_rdma_op *op = far_rdma_op_at(node);
        bool in_doubt = op->chunk->kind == FAR_CHUNK_CALL && status != FAR_ERR_PEER_LOST;
        far_rdma_op_finish(link, op, in_doubt ? FAR_ERR_UNKNOWN_OUTCOME : status);
    }
    far_rdma_routes_fail(link, status);
    far_link_changed(link->core);
}

static void dial_later(far_rdma_link *link)
{
    link->state = FAR_RDMA_LINK_DIALING;
    link->dial_at = far_now() + link->dial_pause;
    link->dial_pause = far_min(far_max(2 * link->dial_pause, FIRST_BACKOFF), MAX_BACKOFF);
    far_rdma_schedule_tick(link, link->dial_at);
}

/* The link dials again even with nothing to do, since only a refusal shows that the owner has
 * died. */
static void on_connection_lost(far_rdma_link *link, far_status status)
{
    far_error cause;
    far_error_keep(&cause, status);
    far_log(FAR_LOG_DEBUG, "rdma: the connection to '%s' has ended: %s", peer_name(link),
            cause.message);
    suspend(link, FAR_RDMA_LINK_DIALING);
    far_rdma_control_close(&link->control);
    if (status == FAR_ERR_PROTOCOL && !is_in_doubt(link))
        fail_link(link, far_error_raise(&cause));
    else
        dial_later(link);
}

/* ---- Answers ---- */

static void send_open(far_rdma_link *link)
{
    if (link->revoked)
        link->metadata_epoch = far_link_metadata_epoch(link->core);
    link->revoked = false;
    link->state = FAR_RDMA_LINK_OPENING;
    far_rdma_send_request(
        link, (far_rdma_message){.kind = FAR_RDMA_OPEN, .words = {link->metadata_epoch}});
}

/* Called when every request that was in doubt is known to have stopped. */
static void complete_fence(far_rdma_link *link, const far_rdma_message *message)
{
    FAR_DLIST_EACH (node, &link->awaiting_answer)
        far_rdma_op_answered(link, far_rdma_op_at(node), message);
    unblock_transfers(link);
}

static void handle_refusal(far_rdma_link *link, far_status status)
{
    link->revoked = status == FAR_ERR_REVOKED;
    if (link->revoked && far_link_metadata_epoch(link->core) > link->metadata_epoch)
        send_open(link);
    else
        fail_link(link, status);
}

static void handle_opened(far_rdma_link *link, const far_rdma_message *answer)
{
    if (answer->status != FAR_OK) {
        handle_refusal(link, far_rdma_answer_status(answer));
        return;
    }
    link->state = FAR_RDMA_LINK_OPEN;
    link->dial_pause = 0;
    complete_fence(link, answer);
    link->session = answer->words[0];
    far_rdma_schedule_tick(link, 0);
    far_link_changed(link->core);
}

static far_status handle_key(far_rdma_link *link, const far_rdma_message *message)
{
    far_table *table = &link->keys[message->words[0] % FAR_RDMA_PORTS];
    far_rdma_key *key = far_table_get(table, message->words[1]);
    bool withdrawn = message->kind == FAR_RDMA_WITHDRAWN;
    if (!key || withdrawn == (key->status == FAR_PENDING))
        return FAR_FAIL(FAR_ERR_PROTOCOL, "'%s' named a key that was not asked for",
                        peer_name(link));
    if (withdrawn) {
        far_rdma_key_withdraw(link, key);
        return FAR_OK;
    }
    key->status = message->status;
    key->address = message->words[2];
    key->remote_key = (uint32_t)message->words[3];
    if (key->status == FAR_OK || key->status == FAR_ERR_UNSUPPORTED)
        return FAR_OK;
    (void)far_rdma_answer_status(message);
    key->refusal = strdup(far_last_error());
    far_table_remove(table, key->region);
    far_rdma_key_drop(link, key);
    return FAR_OK;
}

static far_status handle_message(far_rdma_link *link, const far_rdma_message *message)
{
    link->heard_at = far_now();
    if (message->kind == FAR_RDMA_WITHDRAWN)
        return handle_key(link, message);
    if (message->kind == FAR_RDMA_EVICTED) {
        suspend(link, FAR_RDMA_LINK_OPENING);
        complete_fence(link, message);
        handle_refusal(link,
                       far_fail(FAR_ERR_REVOKED,
                                "'%s' has revoked this agent, which needs newer metadata from it",
                                peer_name(link)));
        return FAR_OK;
    }
    if (link->answered == link->requested || message->id != link->answered + 1 ||
        (message->kind == FAR_RDMA_OPEN) != (link->state == FAR_RDMA_LINK_OPENING))
        return FAR_FAIL(FAR_ERR_PROTOCOL, "'%s' answered out of turn", peer_name(link));
    link->answered++;
    if (message->kind == FAR_RDMA_OPEN) {
        handle_opened(link, message);
        return FAR_OK;
    }
    while (!far_dlist_empty(&link->awaiting_answer) &&
           far_rdma_op_at(link->awaiting_answer.next)->id == message->id)
        far_rdma_op_answered(link, far_rdma_op_at(link->awaiting_answer.next), message);
    if (link->blocked_until == message->id)
        unblock_transfers(link);
    if (message->kind == FAR_RDMA_CONNECT && message->words[0] < link->rail_count)
        far_rdma_rail_connected(&link->rails[message->words[0]], message);
    return message->kind == FAR_RDMA_GRANT ? handle_key(link, message) : FAR_OK;
}

static void on_ready(far_watch *watch, uint32_t events)
{
    (void)events;
    far_rdma_link *link = FAR_CONTAINER(watch, far_rdma_link, control.watch);
    far_lock(&link->lock);
    far_rdma_control_flush(&link->control);
    far_status status = FAR_OK;
    while (status == FAR_OK && link->control.loop) {
        far_rdma_message message;
        status = far_rdma_control_receive(&link->control, &message);
        if (status == FAR_OK)
            status = handle_message(link, &message);
    }
    if (status > FAR_PENDING)
        on_connection_lost(link, status);
    far_rdma_unlock(link);
}

/* ---- Dialing ---- */

static void start_dials(far_rdma_link *link, bool fallbacks);

static const char *report_dials(const far_rdma_link *link, far_dial_report *report)
{
    *report = (far_dial_report){.used = 0};
    for (size_t i = 0; i < link->pairings.count; i++)
        far_dial_report_add(report, &link->dials[i].dial, &link->pairings.list[i]);
    far_link_set_diagnosis(link->core, far_dial_report_end(report));
    return report->text;
}

/* Called when every candidate has failed. Silence may be transient, so an owner that was reached
 * before, or whose host answers, is tried again for as long as transfers need it. */
static void finish_round(far_rdma_link *link, far_status last, const char *tried)
{
    bool silent = false;
    bool stopped = false;
    for (size_t i = 0; i < link->pairings.count; i++) {
        silent |= link->dials[i].status == FAR_ERR_TIMEOUT;
        stopped |= link->dials[i].status == FAR_ERR_TIMEOUT && link->dials[i].dial.connected;
    }
    stop_dialing(link);
    if (!stopped && !(silent && link->reached)) {
        bool lost = last == FAR_ERR_TIMEOUT || last == FAR_ERR_NOT_FOUND;
        fail_link(link, far_fail(lost ? FAR_ERR_PEER_LOST : last, "rdma cannot reach '%s': %s",
                                 peer_name(link), tried));
        link->silent = silent;
    } else if (far_rdma_is_busy(link)) {
        dial_later(link);
    } else {
        link->state = FAR_RDMA_LINK_IDLE;
        far_link_changed(link->core); /* waiting transfers will make the link dial again */
    }
}

static size_t count_dials(const far_rdma_link *link)
{
    size_t active = 0;
    for (size_t i = 0; i < link->pairings.count; i++)
        active += link->dials[i].dial.active;
    return active;
}

static void handle_dial_failure(far_rdma_link *link, size_t index, far_status status)
{
    bool known = link->known_pairing == index + 1;
    if (is_in_doubt(link) && !(known && far_dial_shows_gone(status)))
        status = FAR_ERR_TIMEOUT; /* this failure proves no more than silence does */
    link->dials[index].status = status;
    char address[FAR_ADDRESS_TEXT];
    far_address_format(&link->pairings.list[index].remote, address);
    far_log(FAR_LOG_DEBUG, "rdma: '%s' at %s: %s", peer_name(link), address, far_last_error());
    bool elsewhere = status == FAR_ERR_PEER_LOST || status == FAR_ERR_NOT_FOUND;
    if (status != FAR_ERR_TIMEOUT && (!elsewhere || known)) {
        fail_link(link,
                  far_fail(elsewhere ? FAR_ERR_PEER_LOST : status, "rdma has lost '%s' at %s: %s",
                           peer_name(link), address, far_last_error()));
        return;
    }
    start_dials(link, false);
    if (count_dials(link) == 0)
        start_dials(link, true);
    far_dial_report report;
    const char *tried = report_dials(link, &report);
    if (count_dials(link) == 0)
        finish_round(link, status, tried);
}

static void on_dialed(far_dial *dial, far_status status)
{
    struct far_rdma_dial *attempt = FAR_CONTAINER(dial, struct far_rdma_dial, dial);
    far_rdma_link *link = attempt->link;
    size_t index = (size_t)(attempt - link->dials);
    far_lock(&link->lock);
    if (status == FAR_OK) {
        link->known_pairing = index + 1;
        link->reached = true;
        link->control.watch.ready = on_ready;
        far_rdma_control_open(&link->control, link->rdma->loop, dial->channel);
        stop_dialing(link);
        far_link_set_diagnosis(link->core, "");
        send_open(link);
    } else {
        handle_dial_failure(link, index, status);
    }
    far_rdma_unlock(link);
}

static void start_dials(far_rdma_link *link, bool fallbacks)
{
    const far_identity *self = far_agent_identity(link->rdma->agent);
    size_t active = count_dials(link);
    bool many = link->pairings.count > FAR_MAX_DIALS;
    for (size_t i = 0; i < link->pairings.count && active < FAR_MAX_DIALS; i++) {
        struct far_rdma_dial *attempt = &link->dials[i];
        if (attempt->status != FAR_OK || attempt->dial.active ||
            (link->pairings.list[i].fallback && !fallbacks && i > 0))
            continue;
        active++;
        attempt->link = link;
        attempt->dial.done = on_dialed;
        far_handshake *handshake = &attempt->dial.handshake;
        handshake->service = FAR_RDMA_SERVICE;
        handshake->owner = far_link_identity(link->core);
        handshake->tls = link->rdma->tls;
        handshake->hello = (far_hello){.incarnation = self->incarnation, .link = link->id};
        (void)snprintf(handshake->hello.name, sizeof handshake->hello.name, "%s", self->name);
        far_dial_start(&attempt->dial, link->rdma->loop, &link->pairings.list[i],
                       many && i + 1 != link->known_pairing ? SHORT_DIAL_TIMEOUT : DIAL_TIMEOUT);
    }
}

/* Either end's addresses may have changed. If that leaves no pairing, the old pairings stay. */
static void refresh_pairings(far_rdma_link *link)
{
    far_reader reader = {0};
    reader.at = far_link_latest_address(link->core, &reader.left);
    size_t length = far_read_number(&reader, 2);
    const uint8_t *listener_blob = far_read_bytes(&reader, length);
    far_pairings found;
    if (!listener_blob ||
        far_net_listener_pair(&link->rdma->listener, listener_blob, length, &found) != FAR_OK ||
        found.count == 0)
        return;
    size_t known = link->known_pairing;
    link->known_pairing = 0;
    for (size_t i = 0; known && i < found.count; i++)
        if (far_pairings_equal(&found.list[i], &link->pairings.list[known - 1]))
            link->known_pairing = i + 1;
    free(link->pairings.list);
    link->pairings = found;
}

static void begin_round(far_rdma_link *link)
{
    refresh_pairings(link);
    if (!(link->dials = calloc(link->pairings.count, sizeof *link->dials))) {
        dial_later(link);
        return;
    }
    start_dials(link, false);
    /* Later rounds keep the diagnosis from the earlier rounds, which says more. */
    if (link->dial_pause <= FIRST_BACKOFF)
        (void)report_dials(link, &(far_dial_report){.used = 0});
}

/* The owner's kernel acknowledges even while its process is stopped or busy. */
static void watch_for_silence(far_rdma_link *link, uint64_t now)
{
    struct tcp_info info = {0};
    socklen_t length = sizeof info;
    (void)getsockopt(link->control.channel.descriptor, IPPROTO_TCP, TCP_INFO, &info, &length);
    if (info.tcpi_retransmits >= SILENT_RETRANSMISSIONS ||
        info.tcpi_probes >= SILENT_RETRANSMISSIONS) {
        on_connection_lost(link, far_fail(FAR_ERR_TIMEOUT, "its host does not answer"));
        return;
    }
    if (now >= link->heard_at + PING_PERIOD && !info.tcpi_unacked &&
        link->control.out.start == link->control.out.end)
        far_rdma_control_send(&link->control, &(far_rdma_message){.kind = FAR_RDMA_PING});
    far_rdma_schedule_tick(link, now + PING_PERIOD);
}

void far_rdma_connection_tick(far_rdma_link *link, uint64_t now)
{
    if (link->state >= FAR_RDMA_LINK_OPENING && link->requested != link->answered)
        watch_for_silence(link, now);
    if (link->state != FAR_RDMA_LINK_DIALING || link->dials)
        return;
    if (now < link->dial_at)
        far_rdma_schedule_tick(link, link->dial_at);
    else
        begin_round(link);
}
