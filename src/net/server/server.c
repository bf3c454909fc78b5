#include "net/server/server.h"

#include "net/acceptor.h"
#include "net/handshake.h"

#include <farcopy/backend/clock.h>
#include <farcopy/backend/hash_table.h>
#include <farcopy/backend/loop.h>

#include <limits.h>
#include <stdlib.h>

#define DRAIN_PAUSE (200 * FAR_MICROSECOND)

enum { MAX_RECORDS = 4096, LONGEST_REPLY = FAR_NET_HEADER_BYTES + FAR_NET_MAX_TEXT };

/* What became of a connection's requests. The record outlives the connection, so that an initiator
 * that lost the replies can ask for it, and need not repeat what must happen only once. */
struct far_net_connection_record {
    uint64_t ticket;
    uint64_t incarnation;
    far_net_history history;
};

enum phase { READING_REQUEST, RECEIVING, SENDING };

/* The owner's end of a connection. It serves one request at a time, and reads none while it cannot
 * send. So an initiator that stops reading ties up this struct and two buffers, and nothing
 * else. */
struct server {
    far_network *network;
    far_hello hello;
    far_dlist node; /* these two belong to the agent's loop */
    far_task free_task;
    _Atomic uint64_t last_turn_at;
    bool idle; /* being closed as idle; under the lock */

    atomic_bool fenced;   /* set before taking the lock, which a busy loop might keep */
    far_mutex lock;       /* held for a turn, so that a fence falls between turns */
    atomic_bool draining; /* stopped, but a GPU copy still runs */
    bool ending;
    bool ended;
    struct far_net_connection_record record;
    far_session *session;
    uint64_t metadata_epoch; /* the one that the session was opened with */

    enum phase phase;
    far_net_header request;
    far_status status;
    uint64_t reply_mark;
    uint8_t *message; /* a notification; or a call, followed by room for its reply */
    size_t reply_length;
    uint64_t number;
    uint64_t floor;
    char cause[FAR_NET_MAX_TEXT + 1];
    far_net_socket socket;
    far_net_payload payload;
};

static void release_request(struct server *server)
{
    far_net_payload *payload = &server->payload;
    far_net_payload_detach(payload);
    while (payload->regions.count > 0)
        far_region_drop(payload->regions.regions[--payload->regions.count]);
    free(server->message);
    server->message = NULL;
}

/* A request whose reply is being sent has been executed. */
static void finalize_record(struct server *server)
{
    release_request(server);
    if (server->phase == SENDING)
        far_net_history_add(&server->record.history, false);
    server->phase = READING_REQUEST;
}

/* ---- Fences -------------------------------------------------------------------------------- */

/* Called with the server's lock. Returns false while a GPU copy still runs. */
static bool try_to_finalize_record(struct server *server)
{
    bool busy = far_net_payload_is_busy(&server->payload);
    if (!busy)
        finalize_record(server);
    if (atomic_exchange(&server->draining, busy) != busy)
        atomic_fetch_add(&server->network->draining, busy ? 1 : UINT_MAX);
    return !busy;
}

/* Returns whether bytes of a stopped connection of the same initiator may still land. Until they
 * have, that initiator's express connections send nothing, since it takes a fence's reply or a
 * welcome to mean that they have. Runs on the agent's loop. */
static bool initiator_is_draining(const struct server *requester)
{
    if (requester->hello.bulk || !atomic_load(&requester->network->draining))
        return false;
    FAR_DLIST_EACH (node, &requester->network->servers) {
        const struct server *server = FAR_CONTAINER(node, struct server, node);
        if (server->hello.incarnation == requester->hello.incarnation && server->draining)
            return true;
    }
    return false;
}

/* Stops a connection. Nothing more of it takes effect once it is not draining. */
static struct far_net_connection_record fence(struct server *server)
{
    atomic_store(&server->fenced, true);
    far_lock(&server->lock);
    (void)try_to_finalize_record(server);
    if (!server->ended)
        far_loop_defer(server->socket.loop, &server->socket.again, 0);
    struct far_net_connection_record record = server->record;
    far_unlock(&server->lock);
    return record;
}

static far_status fence_ticket(struct server *requester, uint64_t ticket,
                               struct far_net_connection_record *record)
{
    far_network *network = requester->network;
    uint64_t incarnation = requester->hello.incarnation;
    if (requester->hello.bulk || ticket == requester->record.ticket)
        return FAR_FAIL(FAR_ERR_INVALID, "a fence must come over another express connection");
    FAR_DLIST_EACH (node, &network->servers) {
        struct server *server = FAR_CONTAINER(node, struct server, node);
        if (server->record.ticket == ticket && server->hello.incarnation == incarnation) {
            *record = fence(server);
            return FAR_OK;
        }
    }
    for (size_t i = 0; i < far_min(network->record_count, MAX_RECORDS); i++)
        if (network->records[i].ticket == ticket &&
            network->records[i].incarnation == incarnation) {
            *record = network->records[i];
            return FAR_OK;
        }
    /* The connection ended long ago, and which of its requests were refused is forgotten. */
    *record = (struct far_net_connection_record){.history.served = UINT64_MAX};
    return FAR_OK;
}

/* A peer has one link to this agent at a time. A write that the peer abandoned may still run on the
 * connections of an earlier link, of which the peer keeps no record. */
static void fence_earlier_links(far_network *network, const far_hello *hello)
{
    FAR_DLIST_EACH (node, &network->servers) {
        struct server *server = FAR_CONTAINER(node, struct server, node);
        if (server->hello.incarnation == hello->incarnation && server->hello.link != hello->link)
            (void)fence(server);
    }
}

/* ---- Requests ------------------------------------------------------------------------------ */

static void refuse(struct server *server, far_status status)
{
    server->status = status;
    *(char *)mempcpy(server->cause, far_last_error(), strnlen(far_last_error(), FAR_NET_MAX_TEXT)) =
        '\0';
    release_request(server);
}

/* Room for the reply was reserved before the request was read. */
static void write_reply(struct server *server, const far_net_history *history, size_t payload)
{
    far_net_socket *socket = &server->socket;
    bool refused = server->status != FAR_OK;
    size_t text = refused ? strlen(server->cause) : 0;
    far_net_header header = {.kind = server->request.kind,
                             .status = (uint8_t)server->status,
                             .fields = (uint32_t)(text + (history ? FAR_NET_HISTORY_BYTES : 0)),
                             .payload = (uint32_t)payload,
                             .number = server->record.history.served};
    far_writer writer = {socket->out.bytes, socket->capacity, socket->out.end, false};
    far_net_write_header(&writer, &header);
    far_write_bytes(&writer, server->cause, text);
    if (history)
        far_net_write_history(&writer, history);
    far_net_socket_commit(socket, &writer);
}

static void finish_request(struct server *server)
{
    release_request(server);
    server->phase = READING_REQUEST;
    far_net_history_add(&server->record.history, server->status != FAR_OK);
}

/* Each request carries the metadata epoch that its transfer began under. A revoked initiator gets
 * back in with newer metadata, and its older transfers stay out. */
static far_status open_session(struct server *server)
{
    const far_hello *hello = &server->hello;
    uint64_t metadata_epoch = server->request.number;
    if (server->session && server->metadata_epoch == metadata_epoch)
        return FAR_OK;
    far_session *session;
    FAR_TRY(far_session_open(server->network->agent, hello->name, hello->incarnation, hello->link,
                             metadata_epoch, &session));
    if (server->session)
        far_session_close(server->session);
    server->session = session;
    server->metadata_epoch = metadata_epoch;
    return FAR_OK;
}

static far_status authorize_ranges(struct server *server, const far_net_ranges *ranges)
{
    far_net_payload *payload = &server->payload;
    far_region **regions = payload->regions.regions;
    FAR_TRY(open_session(server));
    FAR_TRY(far_session_enter(server->session)); /* a revoked peer learns nothing of keys */
    far_session_leave(server->session);
    far_net_payload_begin(payload, server->session);
    for (uint32_t i = 0; i < ranges->key_count; i++) {
        FAR_TRY(far_region_authorize(server->network->agent, far_net_word(ranges->keys, i),
                                     (far_operation)server->request.kind, &regions[i]));
        far_region_hold(regions[i]);
        far_region_leave(regions[i]);
        payload->regions.count++;
        if (far_region_view_of(regions[i])->kind != far_region_view_of(regions[0])->kind)
            return FAR_FAIL(FAR_ERR_MISMATCH, "one request names host and GPU memory");
    }
    for (uint32_t i = 0; i < ranges->count; i++) {
        far_net_range range = far_net_range_at(ranges, i);
        uint64_t size = far_region_view_of(regions[range.region])->length;
        if (!far_within(range.offset, range.length, size))
            return FAR_FAIL(FAR_ERR_RANGE,
                            "%u bytes at offset %" PRIu64 " lie outside a region of %" PRIu64,
                            range.length, range.offset, size);
        far_net_payload_add(payload, range.region, range.offset, range.length);
    }
    return FAR_OK;
}

static far_status authorize_message(struct server *server, uint64_t reply_length)
{
    FAR_TRY(open_session(server));
    if (reply_length > FAR_MAX_CALL)
        return FAR_FAIL(FAR_ERR_LIMIT, "a call's reply has at most %u bytes", FAR_MAX_CALL);
    server->reply_length = reply_length;
    server->message = malloc(far_round_up(server->request.payload, 16) + reply_length + 1);
    if (!server->message)
        return FAR_FAIL_MEMORY("a message");
    far_net_payload_set(&server->payload, server->message, server->request.payload);
    return FAR_OK;
}

static far_status serve_fence(struct server *server, const uint8_t *fields)
{
    struct far_net_connection_record record;
    FAR_TRY(fence_ticket(server, far_net_word(fields, 0), &record));
    write_reply(server, &record.history, 0);
    finish_request(server);
    return FAR_OK;
}

/* Sets the phase for a request that is allowed, or gives the reason for refusing it. */
static far_status begin_request(struct server *server, const uint8_t *fields,
                                const far_net_ranges *ranges)
{
    server->phase = RECEIVING;
    switch (server->request.kind) {
    case FAR_NET_READ:
        FAR_TRY(authorize_ranges(server, ranges));
        server->reply_mark = far_net_socket_mark(&server->socket);
        write_reply(server, NULL, ranges->bytes);
        server->phase = SENDING;
        return FAR_OK;
    case FAR_NET_WRITE:
        return authorize_ranges(server, ranges);
    case FAR_NET_NOTIFY:
        server->number = far_net_word(fields, 0);
        server->floor = far_net_word(fields, 1);
        return authorize_message(server, 0);
    case FAR_NET_CALL:
        return authorize_message(server, far_net_word(fields, 0));
    case FAR_NET_PING:
        far_net_payload_set(&server->payload, NULL, 0);
        return FAR_OK;
    case FAR_NET_FENCE:
        return serve_fence(server, fields);
    default:
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "farcopy %s knows no request of kind %u",
                        far_version(), server->request.kind);
    }
}

static far_status read_request(struct server *server)
{
    far_net_socket *socket = &server->socket;
    far_net_header *request = &server->request;
    far_net_ranges ranges = {0};
    far_writer room;
    const uint8_t *bytes;
    /* Replies to a run of small requests leave together, and before anything waits for input. */
    if (far_net_buffered(&socket->in) < FAR_NET_HEADER_BYTES || server->hello.bulk)
        FAR_TRY(far_net_socket_flush(socket));
    FAR_TRY(far_net_socket_reserve(socket, LONGEST_REPLY, &room));
    FAR_TRY(far_net_socket_peek(socket, FAR_NET_HEADER_BYTES, &bytes));
    FAR_TRY(far_net_parse_request(bytes, request));
    FAR_TRY(far_net_socket_peek(socket, FAR_NET_HEADER_BYTES + request->fields, &bytes));
    const uint8_t *fields = bytes + FAR_NET_HEADER_BYTES;
    if (request->kind == FAR_NET_READ || request->kind == FAR_NET_WRITE)
        FAR_TRY(far_net_parse_ranges(request, fields, &ranges));
    if (request->kind == FAR_NET_FENCE) {
        struct far_net_connection_record record;
        (void)fence_ticket(server, far_net_word(fields, 0), &record); /* the reply has any error */
        socket->polling = initiator_is_draining(server);
        if (socket->polling)
            return FAR_PENDING;
    }
    socket->in.start += FAR_NET_HEADER_BYTES + request->fields;

    /* The initiator learns of a refusal from its next receipt. */
    if (request->kind == FAR_NET_UNCONFIRMED) {
        if (open_session(server) == FAR_OK)
            (void)far_session_notify(server->session, 0, 0, fields, request->fields);
        return FAR_OK;
    }
    server->status = FAR_OK;
    far_status status = begin_request(server, fields, &ranges);
    if (status != FAR_OK) {
        refuse(server, status);
        far_net_payload_set(&server->payload, NULL, request->payload);
    }
    return FAR_OK;
}

static far_status answer_call(struct server *server)
{
    size_t length = server->request.payload;
    uint8_t *reply = server->message + far_round_up(length, 16);
    FAR_TRY(
        far_session_call(server->session, server->message, length, reply, server->reply_length));
    server->reply_mark = far_net_socket_mark(&server->socket);
    write_reply(server, NULL, server->reply_length);
    far_net_payload_set(&server->payload, reply, server->reply_length);
    server->phase = SENDING;
    return FAR_OK;
}

static far_status receive_payload(struct server *server)
{
    far_status status = far_net_payload_receive(&server->payload, &server->socket);
    if (status == FAR_PENDING || status == FAR_ERR_PEER_LOST)
        return status;
    if (status != FAR_OK) {
        refuse(server, status); /* the rest of the payload is discarded */
        return FAR_OK;
    }
    bool call = server->request.kind == FAR_NET_CALL;
    if (server->message && call && (status = answer_call(server)) == FAR_OK)
        return FAR_OK;
    if (server->message && !call)
        status = far_session_notify(server->session, server->number, server->floor, server->message,
                                    server->request.payload);
    if (status != FAR_OK)
        refuse(server, status);
    write_reply(server, NULL, 0);
    finish_request(server);
    return FAR_OK;
}

static far_status send_requested_bytes(struct server *server)
{
    far_status status = far_net_payload_send(&server->payload, &server->socket);
    if (status == FAR_PENDING || status == FAR_ERR_PEER_LOST)
        return status;
    if (status != FAR_OK) {
        /* A reply that is partly sent cannot be finished without inventing bytes. Ending the
         * connection makes the initiator repeat the request, which then gets a clean refusal. */
        if (!far_net_socket_retract(&server->socket, server->reply_mark))
            return status;
        refuse(server, status);
        far_writer room;
        FAR_TRY(far_net_socket_reserve(&server->socket, LONGEST_REPLY, &room));
        write_reply(server, NULL, 0);
    }
    finish_request(server);
    return FAR_OK;
}

/* ---- A connection's life ------------------------------------------------------------------- */

static far_status serve(struct server *server)
{
    far_net_socket *socket = &server->socket;
    far_status status = FAR_OK;
    far_net_turn_begin(socket);
    if (initiator_is_draining(server)) {
        socket->polling = true;
        return far_net_turn_end(socket, false);
    }
    while (status == FAR_OK && !far_net_turn_is_over(socket)) {
        if (server->phase == READING_REQUEST)
            status = read_request(server);
        else
            status =
                server->phase == RECEIVING ? receive_payload(server) : send_requested_bytes(server);
    }
    if (status != FAR_OK && status != FAR_PENDING)
        return status;
    bool wants_input = socket->drained;
    status = far_net_payload_flush(server->phase == SENDING ? &server->payload : NULL, socket);
    if (status != FAR_OK && status != FAR_PENDING)
        return status;
    return far_net_turn_end(socket, wants_input ? EPOLLIN : 0);
}

static void free_server(far_task *task)
{
    struct server *server = FAR_CONTAINER(task, struct server, free_task);
    far_network *network = server->network;
    far_lock(&server->lock); /* waits for the connection's loop to end its turn */
    far_unlock(&server->lock);
    if (!network->records)
        network->records = malloc(MAX_RECORDS * sizeof *network->records);
    if (network->records)
        network->records[network->record_count++ % MAX_RECORDS] = server->record;
    far_dlist_remove(&server->node);
    free(server);
}

static void close_server(struct server *server, far_status status)
{
    far_net_socket *socket = &server->socket;
    if (!server->ending)
        far_log(status == FAR_ERR_PROTOCOL ? FAR_LOG_WARN : FAR_LOG_DEBUG,
                "tcp: a connection from '%s' has ended: %s", server->hello.name, far_last_error());
    server->ending = true;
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

static void take_turn(struct server *server)
{
    atomic_store_explicit(&server->last_turn_at, far_now(), memory_order_relaxed);
    far_lock(&server->lock);
    far_status status = server->fenced || server->ending
                            ? far_fail(FAR_ERR_CANCELLED, "it was fenced")
                            : serve(server);
    if (status != FAR_OK)
        close_server(server, status);
    else if (!server->hello.bulk)
        far_loop_keep_polling(server->socket.loop, server->network->spin);
    far_unlock(&server->lock);
}

static void on_ready(far_watch *watch, uint32_t events)
{
    (void)events;
    take_turn(FAR_CONTAINER(watch, struct server, socket.watch));
}

static void on_again(far_task *task)
{
    take_turn(FAR_CONTAINER(task, struct server, socket.again));
}

/* Input that the connection's loop has not seen yet may be a notification whose sender has
 * exited. */
static bool close_if_between_requests(struct server *server)
{
    if (server->fenced || !far_try_lock(&server->lock))
        return false;
    far_net_socket *socket = &server->socket;
    char next;
    bool idle = !server->ended && server->phase == READING_REQUEST &&
                !far_net_buffered(&socket->in) && !far_net_buffered(&socket->out) &&
                recv(socket->channel.descriptor, &next, 1, MSG_PEEK | MSG_DONTWAIT) <= 0;
    server->idle = idle;
    far_unlock(&server->lock);
    if (idle)
        (void)fence(server);
    return idle;
}

static bool is_idle_for(const struct server *server, uint64_t idle, uint64_t now)
{
    return atomic_load_explicit(&server->last_turn_at, memory_order_relaxed) + idle <= now;
}

size_t far_net_servers_close_idle(far_network *network, uint64_t bulk_idle, uint64_t idle)
{
    uint64_t now = far_now();
    far_table active = {0}; /* initiators; one omitted for lack of memory only dials again */
    FAR_DLIST_EACH (node, &network->servers) {
        struct server *server = FAR_CONTAINER(node, struct server, node);
        if (!server->fenced && !is_idle_for(server, idle, now))
            (void)far_table_put(&active, server->hello.incarnation, server);
    }
    size_t count = 0;
    FAR_DLIST_EACH (node, &network->servers) {
        struct server *server = FAR_CONTAINER(node, struct server, node);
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
    struct server *server = calloc(1, sizeof *server);
    if (!server || far_net_socket_prepare(&server->socket, hello->bulk) != FAR_OK) {
        free(server);
        return FAR_FAIL_MEMORY("a connection");
    }
    server->network = network;
    server->hello = *hello;
    server->free_task.run = free_server;
    server->last_turn_at = far_now();
    far_mutex_init(&server->lock);
    server->record.ticket = network->tickets;
    server->record.incarnation = hello->incarnation;
    server->payload.staging = network->staging;
    if (!hello->bulk)
        fence_earlier_links(network, hello);
    far_dlist_append(&network->servers, &server->node);

    far_net_socket *socket = &server->socket;
    socket->channel = far_incoming_detach(&incoming->base);
    far_net_idle_note_connection(network);
    if (!hello->bulk)
        far_channel_keep_input(&socket->channel);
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
        (void)fence(FAR_CONTAINER(node, struct server, node));
    request->status = far_dlist_empty(&network->servers) ? FAR_OK : FAR_PENDING;
}

void far_net_servers_close(far_network *network)
{
    struct stop_request request = {network, FAR_PENDING};
    while (request.status == FAR_PENDING)
        far_loop_call(network->loop, stop_serving, &request);
    free(network->records);
}
