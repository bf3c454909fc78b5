/* Connects a link to its owner. All steps run on the loop, and none of them blocks. */
#include "backends/shm/link.h"

#include <farcopy/backend/clock.h>
#include <farcopy/backend/fork.h>
#include <farcopy/backend/shared_memory.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>

#define BACKLOG_PAUSE (10 * FAR_MILLISECOND)

/* Transfers skip this backend for this long after a peer was unreachable, before one tries
 * again. */
#define UNREACHABLE_PAUSE FAR_SECOND

/* An owner hangs up on a handshake that takes too long, as it does when this process is stopped. */
enum { MAX_HANG_UPS = 3 };

far_status far_shm_dial_request(far_shm_link *link, const far_query *query, far_answer *answer)
{
    far_shm_dial *dial = &link->dial;
    far_status status = FAR_PENDING;
    far_lock(&link->endpoint.lock);
    if (dial->state == FAR_DIAL_FAILED &&
        query->posted_at <= dial->begun_at + (dial->final ? 0 : UNREACHABLE_PAUSE)) {
        status = far_error_raise(&dial->failure);
        answer->final = dial->final;
        answer->fallback = true;
        answer->reason = "the peer is on this host, and its socket is out of reach: containers "
                         "must share FARCOPY_RUNTIME_DIR";
    } else if (dial->state != FAR_DIAL_BUSY) {
        dial->state = FAR_DIAL_BUSY;
        dial->begun_at = far_now();
        far_loop_defer(link->endpoint.shm->loop, &dial->task, 0);
    }
    far_unlock(&link->endpoint.lock);
    return status;
}

void far_shm_dial_forget(far_shm_link *link)
{
    free(link->dial.handshake);
    link->dial.handshake = NULL;
}

static void hang_up(far_shm_link *link)
{
    far_shm_dial_forget(link);
    far_write_lock(&link->endpoint.use);
    far_shm_endpoint_stop(&link->endpoint);
    far_shm_endpoint_unmap(&link->endpoint);
    far_write_unlock(&link->endpoint.use);
}

static void finish(far_shm_link *link, far_status status, bool final)
{
    far_shm_dial *dial = &link->dial;
    if (status != FAR_OK)
        hang_up(link);
    dial->hang_ups = 0;
    far_lock(&link->endpoint.lock);
    dial->state = status == FAR_OK ? FAR_DIAL_IDLE : FAR_DIAL_FAILED;
    far_error_keep(&dial->failure, status);
    dial->final = final;
    far_unlock(&link->endpoint.lock);
    far_link_changed(link->link);
}

/* ---- Finding the owner ---- */

static void fail_unreachable(far_shm_link *link, const far_shm_location *there)
{
    const far_rendezvous *rendezvous = &link->endpoint.shm->rendezvous;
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

/* The owner speaks first. */
static far_status await_greeting(far_shm_link *link)
{
    const far_identity *self = far_agent_identity(link->endpoint.shm->agent);
    far_handshake *handshake = link->dial.handshake = malloc(sizeof *handshake);
    if (!handshake)
        return FAR_FAIL_MEMORY("a connection");
    *handshake = (far_handshake){.service = FAR_SHM_SERVICE,
                                 .owner = far_link_identity(link->link),
                                 .packets = true,
                                 .hello.incarnation = self->incarnation};
    (void)snprintf(handshake->hello.name, sizeof handshake->hello.name, "%s", self->name);
    return far_loop_watch(link->endpoint.shm->loop, &link->endpoint.watch, EPOLLIN);
}

void far_shm_dial_run(far_task *task)
{
    far_shm_link *link = FAR_CONTAINER(task, far_shm_link, dial.task);
    far_shm *shm = link->endpoint.shm;
    /* The transfer that asked for this dial looked just before the connection came up. */
    if (link->endpoint.up) {
        finish(link, FAR_OK, false);
        return;
    }
    size_t length = 0;
    const void *address = far_link_address(link->link, &length);
    far_shm_location there;
    far_status status = FAR_ERR_PEER_LOST;
    /* The same address was parsed successfully when the link was opened. */
    (void)far_shm_location_parse(address, length, &there);
    if (there.version != FAR_SHM_VERSION)
        status =
            FAR_FAIL(FAR_ERR_VERSION,
                     "'%s' speaks version %u of the same-host protocol, and this agent version %d",
                     link->endpoint.name, there.version, FAR_SHM_VERSION);
    else if (!link->dial.died)
        status = far_rendezvous_connect(&shm->rendezvous, far_link_identity(link->link), &there,
                                        &link->endpoint.watch.descriptor);
    if (status == FAR_PENDING)
        far_loop_defer(shm->loop, task, BACKLOG_PAUSE);
    else if (status == FAR_ERR_PEER_LOST)
        fail_unreachable(link, &there);
    else if (status != FAR_OK || (status = await_greeting(link)) != FAR_OK)
        finish(link, status, true);
}

/* ---- The handshake ---- */

/* Advances the handshake, and offers this agent's shared memory once the owner has proved itself.
 * A new socket has room for all of these messages. */
static far_status shake_hands(far_shm_link *link)
{
    far_shm_endpoint *endpoint = &link->endpoint;
    FAR_TRY(far_handshake_initiate(link->dial.handshake,
                                   &(far_channel){.descriptor = endpoint->watch.descriptor}));
    far_shm_dial_forget(link);

    void *queue = NULL;
    uint64_t room = endpoint->shm->settings->staging_memory - sizeof(far_shm_queue);
    endpoint->queue_units = (uint32_t)far_min(room / FAR_SHM_QUEUE_UNIT, FAR_SHM_QUEUE_MAX_UNITS);
    far_shm_packet packet = {
        .message = {FAR_MESSAGE_CONNECT,
                    .connect_info = {far_link_metadata_epoch(link->link), endpoint->queue_units}},
        .descriptor_count = 2,
        .descriptors = {endpoint->shm->control.descriptor}};
    uint64_t bytes = far_shm_queue_bytes(endpoint->queue_units);
    FAR_TRY(far_shared_create("farcopy-queue", bytes, &packet.descriptors[1], &queue));
    far_status status = far_shm_mapping_adopt(queue, bytes, &endpoint->queue_mapping);
    if (status == FAR_OK) {
        endpoint->queue = queue;
        status = far_shm_packet_send(endpoint->watch.descriptor, &packet);
    }
    far_descriptor_close(packet.descriptors[1]);
    return status == FAR_OK ? FAR_PENDING : status;
}

static far_status handle_welcome(far_shm_link *link, const far_shm_packet *welcome)
{
    far_shm_endpoint *endpoint = &link->endpoint;
    const far_shm_refusal *refusal = &welcome->message.refusal;
    if (welcome->message.type != FAR_MESSAGE_WELCOME)
        return FAR_FAIL(FAR_ERR_PROTOCOL, "'%s' does not speak the same-host protocol",
                        endpoint->name);
    if (welcome->message.status != FAR_OK)
        return far_fail(far_status_of_peer(welcome->message.status), "'%s' has refused: %.*s",
                        endpoint->name, (int)sizeof refusal->text, refusal->text);
    if (welcome->descriptor_count != 1)
        return FAR_FAIL(FAR_ERR_LIMIT, "no descriptor is free to connect to '%s'", endpoint->name);
    FAR_TRY(far_shm_endpoint_attach(endpoint, welcome->descriptors[0],
                                    far_link_identity(link->link)->incarnation));

    /* No other thread reads these fields while the endpoint is down. */
    link->generation++;
    for (far_shm_method method = FAR_METHOD_SELF + 1; method < FAR_METHODS; method++)
        FAR_TRY(far_shm_make_route(link, method));
    link->slots = calloc(endpoint->queue_units, sizeof *link->slots);
    if (!link->slots)
        return FAR_FAIL_MEMORY("a connection");
    atomic_store(&link->mapped_denied, false);
    link->dial.was_up = true;

    far_shm_endpoint_start(endpoint);
    return FAR_OK;
}

void far_shm_dial_advance(far_shm_link *link)
{
    far_shm_dial *dial = &link->dial;
    far_shm_packet packet;
    far_status status = dial->handshake
                            ? shake_hands(link)
                            : far_shm_packet_receive(link->endpoint.watch.descriptor, &packet);
    if (status == FAR_OK) {
        status = handle_welcome(link, &packet);
        far_shm_packet_close(&packet);
    }

    if (status == FAR_ERR_PEER_LOST && ++dial->hang_ups < MAX_HANG_UPS) {
        hang_up(link);
        far_shm_dial_run(&dial->task);
    } else if (status == FAR_ERR_PEER_LOST) {
        finish(link, far_shm_endpoint_explain_loss(&link->endpoint, false), true);
    } else if (status != FAR_PENDING) {
        finish(link, status, true);
    }
}
