#include "net/server/server.h"

#include "net/acceptor.h"
#include "net/server/client.h"

#include <farcopy/backend/backoff.h>
#include <farcopy/backend/clock.h>
#include <farcopy/backend/hash_table.h>
#include <farcopy/backend/loop.h>

#include <limits.h>
#include <stdlib.h>

#define DRAIN_PAUSE (200 * FAR_MICROSECOND)

enum { MAX_RECORDS = 4096 };

/* ---- Fences -------------------------------------------------------------------------------- */

/* Called with the server's lock. Returns false while a GPU copy still runs. */
static bool try_to_finalize_record(far_net_server *server)
{
    bool busy = far_net_payload_is_busy(&server->payload);
    if (!busy)
        far_net_server_finalize_record(server);
    if (atomic_exchange(&server->draining, busy) != busy)
        atomic_fetch_add(&server->network->draining, busy ? 1 : UINT_MAX);
    return !busy;
}

bool far_net_initiator_is_draining(const far_net_server *requester)
{
    if (requester->hello.bulk || !atomic_load(&requester->network->draining))
        return false;
    FAR_DLIST_EACH (node, &requester->network->servers) {
        const far_net_server *server = FAR_CONTAINER(node, far_net_server, node);
        if (server->hello.incarnation == requester->hello.incarnation && server->draining)
            return true;
    }
    return false;
}

/* Stops a connection. Nothing more of it takes effect once it is not draining. */
static far_net_record fence(far_net_server *server)
{
    atomic_store(&server->fenced, true);
    far_lock(&server->lock);
    (void)try_to_finalize_record(server);
    if (!server->ended)
        far_loop_defer(server->socket.loop, &server->socket.again, 0);
    far_net_record record = server->record;
    far_unlock(&server->lock);
    return record;
}

/* Finds a connection of the requester's initiator. */
static far_net_server *find(const far_net_server *requester, uint64_t ticket)
{
    FAR_DLIST_EACH (node, &requester->network->servers) {
        far_net_server *server = FAR_CONTAINER(node, far_net_server, node);
        if (server->record.ticket == ticket &&
            server->hello.incarnation == requester->hello.incarnation)
            return server;
    }
    return NULL;
}

far_status far_net_server_fence(far_net_server *requester, uint64_t ticket, far_net_record *record)
{
    far_network *network = requester->network;
    uint64_t incarnation = requester->hello.incarnation;
    if (requester->hello.bulk || ticket == requester->record.ticket)
        return FAR_FAIL(FAR_ERR_INVALID, "a fence must come over another express connection");
    far_net_server *server = find(requester, ticket);
    if (server) {
        *record = fence(server);
        return FAR_OK;
    }
    for (size_t i = 0; i < far_min(network->record_count, MAX_RECORDS); i++)
        if (network->records[i].ticket == ticket &&
            network->records[i].incarnation == incarnation) {
            *record = network->records[i];
            return FAR_OK;
        }
    /* The connection ended long ago, and which of its requests were refused is forgotten. */
    *record = (far_net_record){.history.served = UINT64_MAX};
    return FAR_OK;
}

/* A peer has one link to this agent at a time. A write that the peer abandoned may still run on the
 * connections of an earlier link, of which the peer keeps no record. */
static void fence_earlier_links(far_network *network, const far_hello *hello)
{
    FAR_DLIST_EACH (node, &network->servers) {
        far_net_server *server = FAR_CONTAINER(node, far_net_server, node);
        if (server->hello.incarnation == hello->incarnation && server->hello.link != hello->link)
            (void)fence(server);
    }
}

/* ---- Barriers ------------------------------------------------------------------------------ */

far_status far_net_server_pass_barrier(far_net_server *server, uint64_t ticket, uint64_t count)
{
    if (server->hello.bulk)
        return FAR_FAIL(FAR_ERR_PROTOCOL, "a barrier must come over an express connection");
    far_net_server *twin = server->twin ? server->twin : find(server, ticket);
    if (twin && (twin == server || twin->hello.bulk || twin->at_barrier ||
                 (twin->twin && twin->twin != server)))
        return FAR_FAIL(FAR_ERR_PROTOCOL, "a barrier names no one-way connection");
    if ((server->twin = twin))
        twin->twin = server;
    server->at_barrier = twin && twin->unconfirmed < count;
    if (!server->at_barrier)
        return FAR_OK;
    /* No call reads the socket meanwhile, so none would find out that it was reset. */
    return far_socket_error(server->socket.channel.descriptor)
               ? FAR_FAIL(FAR_ERR_PEER_LOST, "the connection failed at a barrier")
               : FAR_PENDING;
}

static void wake_twin(const far_net_server *server)
{
    far_net_server *twin = server->twin;
    if (twin && twin->at_barrier && !twin->ended)
        far_loop_defer(twin->socket.loop, &twin->socket.again, 0);
}

/* ---- A connection's life ------------------------------------------------------------------- */

static void free_server(far_task *task)
{
    far_net_server *server = FAR_CONTAINER(task, far_net_server, free_task);
    far_network *network = server->network;
    far_lock(&server->lock); /* waits for the connection's loop to end its turn */
    far_unlock(&server->lock);
    if (!network->records)
        network->records = malloc(MAX_RECORDS * sizeof *network->records);
    if (network->records)
        network->records[network->record_count++ % MAX_RECORDS] = server->record;
    far_dlist_remove(&server->node);
    wake_twin(server);
    if (server->twin)
        server->twin->twin = NULL;
    if (!server->hello.bulk)
        far_net_clients_note_disconnect(network, &server->hello);
    far_net_server_unlist(server);
    far_net_server_drop(server);
}

bool far_net_servers_have_link(const far_network *network, uint64_t incarnation, uint64_t link)
{
    FAR_DLIST_EACH (node, &network->servers) {
        const far_hello *hello = &FAR_CONTAINER(node, far_net_server, node)->hello;
        if (hello->incarnation == incarnation && hello->link == link && !hello->bulk)
            return true;
    }
    return false;
}

void far_net_server_begin_ending(far_net_server *server, far_status status)
{
    if (!server->ending)
        far_log(status == FAR_ERR_PROTOCOL ? FAR_LOG_WARN : FAR_LOG_DEBUG,
                "tcp: a connection from '%s' has ended: %s", server->hello.name, far_last_error());
    server->ending = true;
}

static void close_server(far_net_server *server, far_status status)
{
    far_net_socket *socket = &server->socket;
    far_net_server_begin_ending(server, status);
    if (!try_to_finalize_record(server)) {
        far_loop_unwatch(socket->loop, &socket->watch);
        far_loop_defer(socket->loop, &socket->again, DRAIN_PAUSE);
        return;
    }
    if (server->session)
        far_session_close(server->session);
    if (server->fenced && !server->idle)
        far_socket_abort(server->socket.channel.descriptor);
    far_net_socket_destroy(&server->socket);
    server->ended = true;
    far_loop_defer(server->network->loop, &server->free_task, 0);
}

static void take_turn(far_net_server *server)
{
    atomic_store_explicit(&server->last_turn_at, far_now(), memory_order_relaxed);
    far_lock(&server->lock);
    server->needs_loop = false;
    far_status status = server->fenced || server->ending
                            ? far_fail(FAR_ERR_CANCELLED, "it was fenced")
                            : far_net_server_serve(server);
    if (status != FAR_OK)
        close_server(server, status);
    else if (!server->hello.bulk)
        far_loop_keep_polling(server->socket.loop, far_agent_spin(server->network->agent));
    wake_twin(server);
    far_unlock(&server->lock);
}

static void on_ready(far_watch *watch, uint32_t events)
{
    (void)events;
    take_turn(FAR_CONTAINER(watch, far_net_server, socket.watch));
}

static void on_again(far_task *task)
{
    take_turn(FAR_CONTAINER(task, far_net_server, socket.again));
}

/* Input that the connection's loop has not seen yet may be a notification whose sender has
 * exited. */
static bool close_if_between_requests(far_net_server *server)
{
    if (server->fenced || !far_try_lock(&server->lock))
        return false;
    far_net_socket *socket = &server->socket;
    char next;
    bool idle = !server->ended && server->phase == FAR_NET_READING_REQUEST &&
                !far_net_buffered(&socket->in) && !far_net_buffered(&socket->out) &&
                recv(socket->channel.descriptor, &next, 1, MSG_PEEK | MSG_DONTWAIT) <= 0;
    server->idle = idle;
    far_unlock(&server->lock);
    if (idle)
        (void)fence(server);
    return idle;
}

static bool is_idle_for(const far_net_server *server, uint64_t idle, uint64_t now)
{
    return atomic_load_explicit(&server->last_turn_at, memory_order_relaxed) + idle <= now;
}

size_t far_net_servers_close_idle(far_network *network, uint64_t bulk_idle, uint64_t idle)
{
    uint64_t now = far_now();
    far_table active = {0}; /* initiators; one omitted for lack of memory only dials again */
    FAR_DLIST_EACH (node, &network->servers) {
        far_net_server *server = FAR_CONTAINER(node, far_net_server, node);
        if (!server->fenced && !is_idle_for(server, idle, now))
            (void)far_table_put(&active, server->hello.incarnation, server);
    }
    size_t count = 0;
    FAR_DLIST_EACH (node, &network->servers) {
        far_net_server *server = FAR_CONTAINER(node, far_net_server, node);
        if (server->hello.bulk ? is_idle_for(server, bulk_idle, now)
                               : !far_table_get(&active, server->hello.incarnation))
            count += close_if_between_requests(server);
    }
    far_table_clear(&active);
    return count;
}

struct handshaking {
    far_incoming base;
    far_handshake handshake;
};

static far_status start_server(far_network *network, struct handshaking *incoming)
{
    uint8_t welcome[FAR_WELCOME_BYTES];
    const far_hello *hello = &incoming->handshake.hello;
    FAR_TRY(far_handshake_welcome(&incoming->handshake, ++network->tickets, welcome));
    far_net_server *server = calloc(1, sizeof *server);
    if (!server || far_net_socket_prepare(&server->socket, hello->bulk) != FAR_OK) {
        free(server);
        return FAR_FAIL_MEMORY("a connection");
    }
    server->network = network;
    server->hello = *hello;
    server->refs = 1;
    server->free_task.run = free_server;
    server->last_turn_at = far_now();
    server->record.ticket = network->tickets;
    server->record.incarnation = hello->incarnation;
    server->payload.staging = network->staging;
    if (!hello->bulk)
        fence_earlier_links(network, hello);
    far_dlist_append(&network->servers, &server->node);

    far_net_socket *socket = &server->socket;
    socket->channel = far_incoming_detach(&incoming->base);
    far_net_idle_note_connection(network);
    if (!hello->bulk) /* posted notifications wait there while this process is stopped */
        far_socket_grow_receive_buffer(socket->channel.descriptor);
    socket->loop = hello->bulk ? far_net_bulk_loop(network) : network->loop;
    socket->spin = hello->bulk ? network->spin : 0;
    socket->watch = (far_watch){on_ready, socket->channel.descriptor};
    socket->again.run = on_again;
    memcpy(socket->out.bytes, welcome, sizeof welcome);
    socket->out.end = sizeof welcome;
    if (hello->bulk)
        far_loop_defer(socket->loop, &socket->again, 0);
    else
        take_turn(server);
    return FAR_OK;
}

static far_status advance_handshake(far_incoming *base)
{
    struct handshaking *incoming = FAR_CONTAINER(base, struct handshaking, base);
    far_network *network = base->context;
    if (!incoming->handshake.owner) {
        incoming->handshake.service = FAR_NET_SERVICE;
        incoming->handshake.owner = far_agent_identity(network->agent);
        incoming->handshake.tls = network->tls;
    }
    far_status status = far_handshake_respond(&incoming->handshake, &base->channel);
    base->sending = incoming->handshake.sending;
    return status == FAR_OK ? start_server(network, incoming) : status;
}

static void make_room(void *context)
{
    far_net_idle_check(context);
}

far_status far_net_servers_open(far_network *network)
{
    static const far_incoming_ops ops = {
        .size = sizeof(struct handshaking), .advance = advance_handshake, .make_room = make_room};
    return far_acceptor_create(network->loop, &network->listener.ports, &ops, network,
                               &network->acceptor);
}

struct stop_request {
    far_network *network;
    far_status status;
};

static void stop_serving(void *argument)
{
    struct stop_request *request = argument;
    far_network *network = request->network;
    /* The ports go first, so that a peer that connects again is refused. */
    if (network->acceptor)
        far_acceptor_destroy(network->acceptor);
    network->acceptor = NULL;
    far_loop_cancel(network->loop, &network->idle_task);
    far_ports_close(&network->listener.ports);
    FAR_DLIST_EACH (node, &network->servers)
        (void)fence(FAR_CONTAINER(node, far_net_server, node));
    request->status = far_dlist_empty(&network->servers) ? FAR_OK : FAR_PENDING;
}

void far_net_servers_close(far_network *network)
{
    struct stop_request request = {network, FAR_PENDING};
    while (request.status == FAR_PENDING)
        far_loop_call(network->loop, stop_serving, &request);
    free(network->records);
    far_table_clear(&network->callers);
}
