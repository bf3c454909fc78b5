#include "backends/shm/server.h"

#include "backends/shm/share.h"

#include <farcopy/backend/clock.h>
#include <farcopy/backend/crypto.h>
#include <farcopy/backend/handshake.h>
#include <farcopy/backend/shared_memory.h>

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>

/* A connection whose initiator has not sent its shared memory yet. */
struct incoming {
    far_incoming base;
    far_handshake handshake;
    bool proved;
};

void far_shm_server_connection_drop(far_shm_server_connection *connection)
{
    if (!far_refs_drop(&connection->refs))
        return;
    far_shm_endpoint_unmap(&connection->endpoint);
    free(connection);
}

static bool has_active_access(const far_shm_endpoint *endpoint)
{
    if (!endpoint->queue || (endpoint->life && !far_robust_mutex_owner_lives(endpoint->life)))
        return false;
    for (size_t i = 0; i < FAR_COUNT(endpoint->queue->accesses); i++)
        if (atomic_load(&endpoint->queue->accesses[i].count))
            return true;
    return false;
}

/* This also drops the closed connections whose accesses have ended meanwhile. */
bool far_shm_server_has_active_access(far_shm *shm, const char *name)
{
    bool found = false;
    FAR_DLIST_EACH (node, &shm->closed_connections) {
        far_shm_server_connection *connection =
            FAR_CONTAINER(node, far_shm_server_connection, node);
        if (name && has_active_access(&connection->endpoint)) {
            found |= strcmp(connection->name, name) == 0;
        } else {
            far_dlist_remove(node);
            far_shm_server_connection_drop(connection);
        }
    }
    return found;
}

/* An initiator that has gone may have left spool files in the socket. If it left messages from this
 * side unread, the socket first reports one error, and only then delivers the remaining packets. */
static void drain_spool(far_shm_server_connection *connection)
{
    far_shm_endpoint *endpoint = &connection->endpoint;
    far_status status = FAR_OK;
    for (int errors = 0; status == FAR_OK && errors < 2 && far_shm_peer_has_hung_up(endpoint);) {
        far_shm_packet packet;
        errors += far_shm_packet_receive(endpoint->watch.descriptor, &packet) != FAR_OK;
        if (packet.message.type == FAR_MESSAGE_SPOOL)
            status = far_spool_switch(endpoint, connection->session, &packet);
        far_shm_packet_close(&packet);
    }
    (void)far_spool_read(endpoint, connection->session); /* the connection ends in any case */
}

/* The caller holds `use` to write, and this function releases it. Once the initiator sees the
 * socket close, none of its requests is in flight here. */
static void remove_and_unlock(far_shm_server_connection *connection)
{
    far_shm_endpoint *endpoint = &connection->endpoint;
    far_loop_cancel(endpoint->shm->loop, &connection->retry);
    far_shm_endpoint_stop(endpoint);
    far_write_unlock(&endpoint->use);
    far_lock(&endpoint->shm->served_lock);
    far_dlist_remove(&connection->served_node);
    far_unlock(&endpoint->shm->served_lock);
    if (connection->session) {
        far_session_set_counters(connection->session, NULL);
        far_session_close(connection->session);
    }
    far_dlist_remove(&connection->node);
    far_dlist_append(&endpoint->shm->closed_connections, &connection->node);
    (void)far_shm_server_has_active_access(endpoint->shm, "");
}

/* Returns whether the connection is gone. */
static bool try_to_remove(far_shm_server_connection *connection)
{
    bool idle = far_shm_endpoint_try_lock_idle(&connection->endpoint);
    if (idle)
        remove_and_unlock(connection);
    else
        far_loop_defer(connection->endpoint.shm->loop, &connection->retry,
                       FAR_ENDPOINT_RETRY_PAUSE);
    return idle;
}

static void retry_removal(far_task *task)
{
    (void)try_to_remove(FAR_CONTAINER(task, far_shm_server_connection, retry));
}

static void mark_closed(far_shm_server_connection *connection, far_status why)
{
    far_shm_endpoint *endpoint = &connection->endpoint;
    if (endpoint->up && !connection->closing)
        drain_spool(connection);
    if (endpoint->queue && (!connection->closing || why == FAR_ERR_REVOKED))
        atomic_store(&endpoint->queue->closed, why);
    atomic_thread_fence(memory_order_seq_cst); /* as in far_control_close_key */
    connection->closing = true;
    connection->retry.run = retry_removal;
}

/* Returns whether the connection is gone. If not, it is removed once its work has drained. */
static bool close_connection(far_shm_server_connection *connection, far_status why)
{
    mark_closed(connection, why);
    return try_to_remove(connection);
}

/* ---- Messages from the initiator ---- */

static far_status handle_export(far_shm_endpoint *endpoint, const far_shm_packet *packet)
{
    far_status status = far_shm_handle_export(endpoint, packet);
    if (status != FAR_OK)
        far_log(FAR_LOG_INFO, "%s", far_last_error());
    far_shm_packet answer = {
        .message = {FAR_MESSAGE_IMPORTED, status, .export_info = packet->message.export_info}};
    far_lock(&endpoint->lock);
    status = far_shm_endpoint_send(endpoint, &answer);
    far_unlock(&endpoint->lock);
    return status;
}

static far_status handle(far_shm_endpoint *endpoint, far_shm_packet *packet)
{
    far_shm_server_connection *connection =
        FAR_CONTAINER(endpoint, far_shm_server_connection, endpoint);
    const far_shm_message *message = &packet->message;
    switch (message->type) {
    case FAR_MESSAGE_SPOOL:
        return far_spool_switch(endpoint, connection->session, packet);
    case FAR_MESSAGE_REQUEST:
        return far_shm_serve_attached(connection, packet);
    case FAR_MESSAGE_EXPORT_REQUEST:
        return far_shm_handle_export_request(endpoint, &message->export_info);
    case FAR_MESSAGE_EXPORT:
        return handle_export(endpoint, packet);
    case FAR_MESSAGE_REVOKE_EXPORT:
        far_shm_handle_revoke_export(endpoint, message->export_info.allocation);
        return FAR_OK;
    default:
        return far_gpu_ipc_handle(endpoint, packet);
    }
}

static void on_socket(far_watch *watch, uint32_t events)
{
    far_shm_server_connection *connection =
        FAR_CONTAINER(watch, far_shm_server_connection, endpoint.watch);
    /* A late message to the initiator has caused the socket to be watched again. */
    if (connection->closing)
        return;
    far_status status = far_shm_endpoint_exchange(&connection->endpoint, events, handle);
    if (status == FAR_OK)
        status = far_spool_read(&connection->endpoint, connection->session);
    if (status == FAR_OK) {
        far_shm_server_wake(connection);
        return;
    }
    far_log(status == FAR_ERR_PEER_LOST ? FAR_LOG_DEBUG : FAR_LOG_WARN, "'%s' is disconnected: %s",
            connection->name, far_last_error());
    close_connection(connection, far_session_revoked(connection->session) ? FAR_ERR_REVOKED
                                                                          : FAR_ERR_PEER_LOST);
}

/* ---- The handshake ---- */

/* A new socket has room for all of the handshake's messages. */
static far_status shake_hands(struct incoming *incoming)
{
    far_handshake *handshake = &incoming->handshake;
    uint8_t proof[FAR_WELCOME_BYTES];
    handshake->service = FAR_SHM_SERVICE;
    handshake->owner = far_agent_identity(((far_shm *)incoming->base.context)->agent);
    handshake->packets = true;
    FAR_TRY(far_handshake_respond(handshake, &incoming->base.channel));
    FAR_TRY(far_random(&handshake->ticket, sizeof handshake->ticket));
    FAR_TRY(far_handshake_welcome(handshake, handshake->ticket, proof));
    if (send(incoming->base.channel.descriptor, proof, sizeof proof, MSG_NOSIGNAL) < 0)
        return far_fail_errno(errno, "send");
    incoming->proved = true;
    return FAR_PENDING;
}

static far_status set_up(far_shm_server_connection *connection, const far_shm_packet *packet,
                         uint64_t session_id)
{
    const far_shm_connect_info *connect_info = &packet->message.connect_info;
    far_shm_endpoint *endpoint = &connection->endpoint;
    if (packet->descriptor_count != 2)
        return FAR_FAIL(FAR_ERR_LIMIT, "no descriptor is free for another connection");
    if (!connect_info->queue_units || connect_info->queue_units > FAR_SHM_QUEUE_MAX_UNITS)
        return FAR_FAIL(FAR_ERR_PROTOCOL, "the shared queue has an impossible size");
    FAR_TRY(far_session_open(endpoint->shm->agent, connection->name, connection->incarnation,
                             session_id, connect_info->metadata_epoch, &connection->session));
    FAR_TRY(far_shm_endpoint_attach(endpoint, packet->descriptors[0], connection->incarnation));

    void *queue = NULL;
    endpoint->queue_units = (uint32_t)connect_info->queue_units;
    uint64_t bytes = far_shm_queue_bytes(endpoint->queue_units);
    FAR_TRY(far_shared_map(packet->descriptors[1], bytes, true, &queue));
    FAR_TRY(far_shm_mapping_adopt(queue, bytes, &endpoint->queue_mapping));
    endpoint->queue = queue;
    far_session_set_counters(connection->session, endpoint->queue->bytes_moved);
    atomic_store(&endpoint->queue->cma_denial, atomic_load(&endpoint->cma_denial));
    return FAR_OK;
}

/* Closes the earlier connections of the same initiator, because a write that it gave up on may
 * still be running on one. Returns whether all of them are gone. */
static bool close_earlier(far_shm_server_connection *connection)
{
    bool gone = true;
    FAR_DLIST_EACH (node, &connection->endpoint.shm->connections) {
        far_shm_server_connection *earlier = FAR_CONTAINER(node, far_shm_server_connection, node);
        if (earlier == connection)
            break;
        if (earlier->incarnation == connection->incarnation)
            gone &= close_connection(earlier, FAR_ERR_PEER_LOST);
    }
    return gone;
}

static void welcome(far_shm_server_connection *connection, far_status result)
{
    far_shm_endpoint *endpoint = &connection->endpoint;
    if (result == FAR_OK)
        result = far_loop_watch(endpoint->shm->loop, &endpoint->watch, EPOLLIN);
    far_shm_packet packet = {.message = {.type = FAR_MESSAGE_WELCOME, .status = result}};
    if (result == FAR_OK)
        packet.descriptors[packet.descriptor_count++] = endpoint->shm->control.descriptor;
    else
        (void)snprintf(packet.message.refusal.text, sizeof packet.message.refusal.text, "%s",
                       far_last_error());
    if (far_shm_packet_send(endpoint->watch.descriptor, &packet) != FAR_OK || result != FAR_OK) {
        far_log(FAR_LOG_INFO, "'%s' was refused: %s", connection->name, far_last_error());
        close_connection(connection, FAR_ERR_PEER_LOST);
        return;
    }
    far_shm_endpoint_start(endpoint);
    far_lock(&endpoint->shm->served_lock);
    far_dlist_append(&endpoint->shm->served, &connection->served_node);
    far_unlock(&endpoint->shm->served_lock);
}

static void welcome_after_earlier(far_task *task)
{
    far_shm_server_connection *connection = FAR_CONTAINER(task, far_shm_server_connection, retry);
    if (close_earlier(connection))
        welcome(connection, FAR_OK);
    else
        far_loop_defer(connection->endpoint.shm->loop, task, FAR_ENDPOINT_RETRY_PAUSE);
}

static far_status handle_connect(struct incoming *incoming, const far_shm_packet *packet)
{
    far_shm *shm = incoming->base.context;
    const far_hello *hello = &incoming->handshake.hello;
    size_t name_length = strlen(hello->name);
    far_shm_server_connection *connection = calloc(1, sizeof *connection + name_length + 1);
    if (!connection)
        return FAR_FAIL_MEMORY("a connection");
    memcpy(connection->name, hello->name, name_length);
    far_shm_endpoint_init(&connection->endpoint, shm, connection->name, on_socket);
    connection->endpoint.watch.descriptor = far_incoming_detach(&incoming->base).descriptor;
    connection->refs = 1;
    far_dlist_init(&connection->served_node);
    connection->incarnation = hello->incarnation;
    connection->task.run = far_shm_serve;
    connection->retry.run = welcome_after_earlier;
    far_dlist_append(&shm->connections, &connection->node);

    far_status status = set_up(connection, packet, incoming->handshake.ticket);
    if (status == FAR_OK)
        welcome_after_earlier(&connection->retry);
    else
        welcome(connection, status);
    return FAR_OK;
}

static far_status advance(far_incoming *head)
{
    struct incoming *incoming = FAR_CONTAINER(head, struct incoming, base);
    far_shm_packet packet;
    if (!incoming->proved)
        return shake_hands(incoming);
    FAR_TRY(far_shm_packet_receive(head->channel.descriptor, &packet));
    far_status status;
    if (packet.message.type == FAR_MESSAGE_CONNECT)
        status = handle_connect(incoming, &packet);
    else
        status = FAR_FAIL(FAR_ERR_PROTOCOL, "it does not speak the same-host protocol");
    far_shm_packet_close(&packet);
    return status;
}

/* ---- All server connections ---- */

far_status far_shm_server_open(far_shm *shm)
{
    static const far_incoming_ops kind = {.size = sizeof(struct incoming), .advance = advance};
    return far_acceptor_create(shm->loop, &shm->rendezvous.ports, &kind, shm, &shm->acceptor);
}

void far_shm_server_close(far_shm *shm)
{
    far_loop_cancel(shm->loop, &shm->lease_check);
    if (shm->acceptor)
        far_acceptor_destroy(shm->acceptor);
    FAR_DLIST_EACH (node, &shm->connections) {
        far_shm_server_connection *connection =
            FAR_CONTAINER(node, far_shm_server_connection, node);
        mark_closed(connection, FAR_ERR_PEER_LOST);
        far_shm_endpoint_lock_idle(&connection->endpoint);
        remove_and_unlock(connection);
    }
    (void)far_shm_server_has_active_access(shm, NULL);
}

bool far_shm_server_close_revoked(far_shm *shm)
{
    bool gone = true;
    FAR_DLIST_EACH (node, &shm->connections) {
        far_shm_server_connection *connection =
            FAR_CONTAINER(node, far_shm_server_connection, node);
        if (connection->session && far_session_revoked(connection->session))
            gone &= close_connection(connection, FAR_ERR_REVOKED);
    }
    return gone;
}
