/* The owner's end of a control connection. All of it runs on the serving loop. */
#include "backends/rdma/slots.h"
#include "net/handshake.h"
#include "util/options.h"

#include <farcopy/backend/loop.h>

#include <stdlib.h>

enum { TURN_MESSAGES = 64 };

#define COPY_PAUSE (20 * FAR_MICROSECOND)

struct server {
    far_rdma *rdma;
    far_dlist node;
    far_rdma_control control;
    far_task again;
    far_hello hello;
    uint64_t ticket;

    /* These exist while the connection has a session. */
    far_session *session;
    uint64_t session_number; /* the ticket of the connection that began the session */
    struct ibv_qp *qps[FAR_RDMA_PORTS][FAR_RDMA_QPS_PER_RAIL];
    far_rdma_grants grants;
    far_rdma_slots slots;

    /* These record what is waiting for the GPU's copies to end. */
    enum { SERVING, EVICTING, ENDING } state;
    bool has_deferred;
    far_rdma_message deferred;
};

static far_status malformed(const struct server *server)
{
    return FAR_FAIL(FAR_ERR_PROTOCOL, "'%s' sent a malformed request", server->hello.name);
}

static void send_message(struct server *server, const far_rdma_message *message)
{
    far_lock(&server->rdma->serving);
    far_rdma_control_send(&server->control, message);
    far_unlock(&server->rdma->serving);
}

/* An error is sent with this thread's error message. */
static void send_answer(struct server *server, far_rdma_message *answer)
{
    if (answer->status != FAR_OK) {
        answer->tail = far_last_error();
        answer->tail_length = strlen(answer->tail);
    }
    send_message(server, answer);
}

static void flush(struct server *server)
{
    far_lock(&server->rdma->serving);
    server->control.paused = server->has_deferred || server->state != SERVING;
    far_rdma_control_flush(&server->control);
    far_unlock(&server->rdma->serving);
}

static void disconnect(struct server *server, size_t rail)
{
    for (size_t i = 0; i < FAR_RDMA_QPS_PER_RAIL; i++)
        far_rdma_qp_destroy(&server->qps[rail][i]);
}

/* Afterwards the initiator's card can reach nothing here. */
static void revoke_access(struct server *server)
{
    for (size_t rail = 0; rail < FAR_RDMA_PORTS; rail++)
        disconnect(server, rail);
    far_rdma_grants_clear(server->rdma, &server->grants);
}

/* The initiator's access must have been revoked, and no copy may be running. */
static void close_session(struct server *server)
{
    far_rdma_slots_trim(&server->slots, &server->grants);
    if (server->session)
        far_session_close(server->session);
    server->session = NULL;
}

/* If a GPU copy is running for the connection, a later turn finishes closing it. */
static void close_server(struct server *server)
{
    revoke_access(server);
    far_rdma_control_close(&server->control); /* with no grants, no other thread uses it */
    server->state = ENDING;
    for (far_rdma_message discarded; far_rdma_slots_reap(&server->slots, &discarded);)
        continue;
    if (server->slots.copies)
        return;
    close_session(server);
    far_loop_cancel(server->rdma->serving_loop, &server->again);
    far_dlist_remove(&server->node);
    free(server);
}

static bool is_earlier(const struct server *other, const struct server *server)
{
    return other->hello.incarnation == server->hello.incarnation && other->ticket < server->ticket;
}

/* ---- Requests ---- */

/* A peer has one link to this agent at a time, so its earlier connections are dead or abandoned.
 * Opening the session before ending them keeps the session's record of notifications. */
static far_status open_session(struct server *server, uint64_t metadata_epoch,
                               far_rdma_message *answer)
{
    const far_hello *hello = &server->hello;
    if (server->session)
        return malformed(server);
    far_status status = far_session_open(server->rdma->agent, hello->name, hello->incarnation,
                                         hello->link, metadata_epoch, &server->session);
    server->session_number = server->ticket;
    FAR_DLIST_EACH (node, &server->rdma->servers) {
        struct server *other = FAR_CONTAINER(node, struct server, node);
        if (!is_earlier(other, server))
            continue;
        if (status == FAR_OK && other->session == server->session)
            server->session_number = other->session_number;
        close_server(other);
    }
    answer->words[0] = server->session_number;
    return status;
}

static far_status connect_rail(struct server *server, const far_rdma_message *request,
                               far_rdma_message *answer)
{
    far_rdma_address remote;
    far_reader reader = {.at = request->tail, .left = request->tail_length};
    far_rdma_address_read(&reader, &remote);
    if (reader.failed || request->words[0] >= FAR_RDMA_PORTS ||
        request->words[1] >= server->rdma->port_count)
        return malformed(server);
    far_rdma_port *port = &server->rdma->ports[request->words[1]];
    disconnect(server, request->words[0]);
    for (size_t i = 0; i < FAR_RDMA_QPS_PER_RAIL; i++) {
        struct ibv_qp **qp = &server->qps[request->words[0]][i];
        far_rdma_qp_info ours;
        FAR_TRY(far_rdma_qp_create(port, port->bind_cq, 1, qp, &ours));
        FAR_TRY(far_rdma_qp_connect(port, *qp, ours, &remote,
                                    far_rdma_qp_info_unpack(request->words[2 + i]),
                                    IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE));
        answer->words[2 + i] = far_rdma_qp_info_pack(ours);
    }
    answer->words[4] = (uintptr_t)port->sink->addr;
    answer->words[5] = port->sink->rkey;
    return FAR_OK;
}

/* A stalled caller loses its connection for its buffers, and makes a new one when it goes on. */
static far_status grant_slot(struct server *server, far_rdma_message *answer)
{
    far_status status = far_rdma_slots_grant(server->rdma, &server->slots, &server->grants, answer);
    if (status != FAR_ERR_BUSY)
        return status;
    FAR_DLIST_EACH (node, &server->rdma->servers) {
        struct server *other = FAR_CONTAINER(node, struct server, node);
        if (other != server && far_rdma_slots_are_abandoned(&other->slots))
            close_server(other);
    }
    return status;
}

/* The card checks each access against the region's permissions. */
static far_status grant(struct server *server, far_rdma_message *answer)
{
    uint64_t key = answer->words[1];
    if (answer->words[0] >= server->rdma->port_count)
        return malformed(server);
    if (far_rdma_slot_of_key(key) >= 0)
        return grant_slot(server, answer);
    far_region *region;
    far_status status = far_region_authorize(server->rdma->agent, key, FAR_READ, &region);
    if (status == FAR_ERR_PERMISSION)
        status = far_region_authorize(server->rdma->agent, key, FAR_WRITE, &region);
    FAR_TRY(status);
    status = far_rdma_grant(server->rdma, &server->grants, region, NULL, answer);
    far_region_leave(region);
    return status;
}

/* Any error but FAR_ERR_PROTOCOL is sent as the answer. */
static far_status serve(struct server *server, const far_rdma_message *request)
{
    far_rdma_message answer = *request;
    answer.tail_length = 0;
    if (!server->session && request->kind != FAR_RDMA_OPEN)
        return FAR_OK;
    switch (request->kind) {
    case FAR_RDMA_OPEN:
        answer.status = open_session(server, request->words[0], &answer);
        break;
    case FAR_RDMA_CONNECT:
        answer.status = connect_rail(server, request, &answer);
        break;
    case FAR_RDMA_DISCONNECT:
        if (request->words[0] >= FAR_RDMA_PORTS)
            return malformed(server);
        disconnect(server, request->words[0]);
        break;
    case FAR_RDMA_GRANT: {
        far_status status = grant(server, &answer);
        if (status == FAR_OK)
            return FAR_OK;
        answer.status = status;
        break;
    }
    case FAR_RDMA_NOTIFY:
        answer.status = far_session_notify(server->session, request->words[0], request->words[1],
                                           request->tail, request->tail_length);
        break;
    case FAR_RDMA_CALL:
        if (request->words[0] > FAR_MAX_CALL || request->tail_length > FAR_MAX_CALL)
            return malformed(server);
        answer.tail = server->rdma->reply;
        answer.tail_length = request->words[0];
        answer.status = far_session_call(server->session, request->tail, request->tail_length,
                                         server->rdma->reply, answer.tail_length);
        break;
    case FAR_RDMA_GATHER:
    case FAR_RDMA_SCATTER:
        if (far_rdma_slots_copy(server->rdma, &server->slots, server->session, request) != FAR_OK)
            return malformed(server);
        return FAR_OK;
    case FAR_RDMA_FORGET:
        if (request->words[0] >= server->rdma->port_count)
            return malformed(server);
        far_rdma_grant_forget(server->rdma, &server->grants, (unsigned)request->words[0],
                              request->words[1]);
        far_rdma_slots_trim(&server->slots, &server->grants);
        return FAR_OK;
    case FAR_RDMA_UNCONFIRMED: /* The initiator learns of a refusal from its next receipt. */
        (void)far_session_notify(server->session, 0, 0, request->tail, request->tail_length);
        return FAR_OK;
    case FAR_RDMA_PING:
        return FAR_OK;
    default:
        return malformed(server);
    }
    if (answer.status == FAR_ERR_PROTOCOL)
        return FAR_ERR_PROTOCOL;
    send_answer(server, &answer);
    return FAR_OK;
}

/* Answers leave in order, and the answer to an open promises that nothing earlier can still
 * land. */
static bool must_wait(struct server *server, const far_rdma_message *request)
{
    bool waits = server->slots.copies && request->kind != FAR_RDMA_GATHER &&
                 request->kind != FAR_RDMA_SCATTER;
    if (request->kind != FAR_RDMA_OPEN)
        return waits;
    FAR_DLIST_EACH (node, &server->rdma->servers) {
        struct server *other = FAR_CONTAINER(node, struct server, node);
        if (is_earlier(other, server) && other->slots.copies) {
            close_server(other);
            waits = true;
        }
    }
    return waits;
}

static far_status serve_next(struct server *server)
{
    if (!server->has_deferred) {
        far_lock(&server->rdma->serving);
        far_status status = far_rdma_control_receive(&server->control, &server->deferred);
        far_unlock(&server->rdma->serving);
        FAR_TRY(status);
    }
    server->has_deferred = must_wait(server, &server->deferred);
    return server->has_deferred ? FAR_PENDING : serve(server, &server->deferred);
}

static void take_turn(struct server *server)
{
    far_rdma *rdma = server->rdma;
    for (far_rdma_message answer; far_rdma_slots_reap(&server->slots, &answer);)
        send_answer(server, &answer);
    if (server->state == ENDING && !server->slots.copies) {
        close_server(server);
        return;
    }
    if (server->state == EVICTING && !server->slots.copies) {
        close_session(server);
        send_message(server, &(far_rdma_message){.kind = FAR_RDMA_EVICTED});
        server->state = SERVING;
    }
    far_status status = server->state == SERVING ? FAR_OK : FAR_PENDING;
    flush(server);
    for (int turn = 0; status == FAR_OK && turn < TURN_MESSAGES; turn++)
        status = serve_next(server);
    if (status == FAR_OK || server->slots.copies || server->has_deferred)
        far_loop_defer(rdma->serving_loop, &server->again, status == FAR_OK ? 0 : COPY_PAUSE);
    if (status > FAR_PENDING) {
        far_log(status == FAR_ERR_PROTOCOL ? FAR_LOG_WARN : FAR_LOG_DEBUG,
                "rdma: the connection from '%s' has ended: %s", server->hello.name,
                far_last_error());
        close_server(server);
        return;
    }
    flush(server);
    far_loop_keep_polling(rdma->serving_loop, far_or_zero(far_agent_settings(rdma->agent)->spin));
}

static void on_ready(far_watch *watch, uint32_t events)
{
    (void)events;
    take_turn(FAR_CONTAINER(watch, struct server, control.watch));
}

static void on_again(far_task *task)
{
    take_turn(FAR_CONTAINER(task, struct server, again));
}

/* ---- Incoming connections ---- */

struct handshaking {
    far_incoming base;
    far_handshake handshake;
};

static far_status advance_handshake(far_incoming *base)
{
    far_handshake *handshake = &FAR_CONTAINER(base, struct handshaking, base)->handshake;
    far_rdma *rdma = base->context;
    handshake->service = FAR_RDMA_SERVICE;
    handshake->owner = far_agent_identity(rdma->agent);
    handshake->tls |= rdma->tls;
    far_status status = far_handshake_respond(handshake, &base->channel);
    base->sending = handshake->sending;
    FAR_TRY(status);

    uint8_t welcome[FAR_WELCOME_BYTES];
    FAR_TRY(far_handshake_welcome(handshake, ++rdma->tickets, welcome));
    struct server *server = malloc(sizeof *server);
    if (!server)
        return FAR_FAIL_MEMORY("a connection");
    *server = (struct server){.rdma = rdma,
                              .control = {.watch.ready = on_ready, .throttled = true},
                              .again.run = on_again,
                              .hello = handshake->hello,
                              .ticket = rdma->tickets,
                              .grants.control = &server->control};
    far_dlist_append(&rdma->servers, &server->node);
    far_rdma_control_open(&server->control, rdma->serving_loop, far_incoming_detach(base));
    far_channel_keep_input(&server->control.channel);
    far_rdma_control_put(&server->control, welcome, sizeof welcome);
    far_rdma_control_flush(&server->control);
    return FAR_OK;
}

far_status far_rdma_serving_start(far_rdma *rdma)
{
    static const far_incoming_ops ops = {.size = sizeof(struct handshaking),
                                         .advance = advance_handshake};
    return far_acceptor_create(rdma->serving_loop, &rdma->listener.ports, &ops, rdma,
                               &rdma->acceptor);
}

/* The connection stays, so that the initiator learns exactly which of its requests were served. */
void far_rdma_serving_revoke(void *argument)
{
    far_rdma *rdma = argument;
    FAR_DLIST_EACH (node, &rdma->servers) {
        struct server *server = FAR_CONTAINER(node, struct server, node);
        if (!server->session || !far_session_revoked(server->session) || server->state != SERVING)
            continue;
        revoke_access(server);
        server->state = EVICTING;
        far_loop_defer(rdma->serving_loop, &server->again, 0);
    }
}

/* The ports close first, so that a peer that connects again is refused. */
void far_rdma_serving_stop(void *argument)
{
    far_rdma *rdma = argument;
    if (rdma->acceptor)
        far_acceptor_destroy(rdma->acceptor);
    far_ports_close(&rdma->listener.ports);
    FAR_DLIST_EACH (node, &rdma->servers)
        close_server(FAR_CONTAINER(node, struct server, node));
}
