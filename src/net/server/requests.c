#include "net/server/client.h"
#include "net/server/server.h"

#include <stdlib.h>

enum { LONGEST_REPLY = FAR_NET_HEADER_BYTES + FAR_NET_MAX_TEXT }; /* but for a control's */

static void release_request(far_net_server *server)
{
    far_net_payload *payload = &server->payload;
    far_net_payload_detach(payload);
    while (payload->regions.count > 0)
        far_region_drop(payload->regions.regions[--payload->regions.count]);
    free(server->message);
    server->message = NULL;
}

/* A request whose reply is being sent has been executed. */
void far_net_server_finalize_record(far_net_server *server)
{
    release_request(server);
    if (server->phase == FAR_NET_SENDING)
        far_net_history_add(&server->record.history, false);
    server->phase = FAR_NET_READING_REQUEST;
}

static void refuse(far_net_server *server, far_status status)
{
    server->status = status;
    *(char *)mempcpy(server->cause, far_last_error(), strnlen(far_last_error(), FAR_NET_MAX_TEXT)) =
        '\0';
    release_request(server);
}

/* Room for the reply was reserved before the request was read. Returns a writer for its fields. */
static far_writer begin_reply(far_net_server *server)
{
    const far_net_socket *socket = &server->socket;
    size_t start = socket->out.end + FAR_NET_HEADER_BYTES;
    return (far_writer){.buffer = socket->out.bytes + start,
                        .capacity = far_min(socket->capacity - start, FAR_MAX_CONTROL)};
}

static void commit_reply(far_net_server *server, size_t fields, size_t payload)
{
    far_net_socket *socket = &server->socket;
    far_writer writer = {socket->out.bytes, socket->capacity, socket->out.end, false};
    far_net_write_header(&writer, &(far_net_header){.kind = server->request.kind,
                                                    .status = (uint8_t)server->status,
                                                    .fields = (uint32_t)fields,
                                                    .payload = (uint32_t)payload,
                                                    .number = server->record.history.served});
    writer.used += fields;
    far_net_socket_commit(socket, &writer);
}

static void write_reply(far_net_server *server, size_t payload)
{
    far_writer fields = begin_reply(server);
    if (server->status > FAR_PENDING)
        far_write_bytes(&fields, server->cause, strlen(server->cause));
    commit_reply(server, fields.used, payload);
}

static void finish_request(far_net_server *server)
{
    unsigned kind = server->request.kind;
    if (server->status == FAR_OK && (kind == FAR_NET_READ || kind == FAR_NET_WRITE))
        far_session_count(server->session, (far_operation)kind, server->payload.bytes);
    release_request(server);
    server->phase = FAR_NET_READING_REQUEST;
    far_net_history_add(&server->record.history, server->status != FAR_OK);
}

/* Each request carries the metadata epoch that its transfer began under. A revoked initiator gets
 * back in with newer metadata, and its older transfers stay out. */
static far_status open_session(far_net_server *server)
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

static far_status authorize_ranges(far_net_server *server, const far_net_ranges *ranges)
{
    far_net_payload *payload = &server->payload;
    far_region **regions = payload->regions.regions;
    if (!server->network->listener.offers_blocks)
        return FAR_FAIL(FAR_ERR_NO_PATH, "the owner does not allow the path tcp");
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

static far_status authorize_message(far_net_server *server, uint64_t reply_length)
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

static far_status serve_fence(far_net_server *server, const uint8_t *fields)
{
    far_net_record record;
    FAR_TRY(far_net_server_fence(server, far_net_word(fields, 0), &record));
    far_writer reply = begin_reply(server);
    far_net_write_history(&reply, &record.history);
    commit_reply(server, reply.used, 0);
    finish_request(server);
    return FAR_OK;
}

static far_status serve_control(far_net_server *server, const uint8_t *fields)
{
    if (server->hello.bulk)
        return FAR_FAIL(FAR_ERR_INVALID,
                        "a control's request must come over an express connection");
    far_reader request = {.at = fields, .left = server->request.fields};
    far_writer reply = begin_reply(server);
    FAR_TRY(far_net_clients_serve(server->network, &server->hello, server->request.number, &request,
                                  &reply));
    commit_reply(server, reply.used, 0);
    finish_request(server);
    return FAR_OK;
}

/* Sets the phase for a request that is allowed, or gives the reason for refusing it. */
static far_status begin_request(far_net_server *server, const uint8_t *fields,
                                const far_net_ranges *ranges)
{
    server->phase = FAR_NET_RECEIVING;
    switch (server->request.kind) {
    case FAR_NET_READ:
        FAR_TRY(authorize_ranges(server, ranges));
        server->reply_mark = far_net_socket_mark(&server->socket);
        write_reply(server, ranges->bytes);
        server->phase = FAR_NET_SENDING;
        return FAR_OK;
    case FAR_NET_WRITE:
        return authorize_ranges(server, ranges);
    case FAR_NET_NOTIFY:
        server->number = far_net_word(fields, 0);
        server->floor = far_net_word(fields, 1);
        return authorize_message(server, 0);
    case FAR_NET_CALL:
        far_net_server_note_call(server);
        return authorize_message(server, far_net_word(fields, 0));
    case FAR_NET_PING:
        far_net_payload_set(&server->payload, NULL, 0);
        return FAR_OK;
    case FAR_NET_FENCE:
        return serve_fence(server, fields);
    case FAR_NET_CONTROL:
        return serve_control(server, fields);
    default:
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "farcopy %s knows no request of kind %u",
                        far_version(), server->request.kind);
    }
}

static far_status read_request(far_net_server *server)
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
    server->needs_loop = server->in_waiter && request->kind != FAR_NET_CALL;
    if (server->needs_loop)
        return FAR_PENDING;
    size_t length = FAR_NET_HEADER_BYTES + request->fields;
    FAR_TRY(far_net_socket_peek(socket, length, &bytes));
    const uint8_t *fields = bytes + FAR_NET_HEADER_BYTES;
    if (request->kind == FAR_NET_READ || request->kind == FAR_NET_WRITE)
        FAR_TRY(far_net_parse_ranges(request, fields, &ranges));
    if (request->kind == FAR_NET_CONTROL)
        FAR_TRY(far_net_socket_reserve(socket, FAR_NET_HEADER_BYTES + FAR_MAX_CONTROL, &room));
    if (request->kind == FAR_NET_FENCE) {
        far_net_record record;
        (void)far_net_server_fence(server, far_net_word(fields, 0),
                                   &record); /* the reply has any error */
        socket->polling = far_net_initiator_is_draining(server);
        if (socket->polling)
            return FAR_PENDING;
    }
    if (request->kind == FAR_NET_BARRIER) {
        FAR_TRY(
            far_net_server_pass_barrier(server, far_net_word(fields, 0), far_net_word(fields, 1)));
        socket->in.start += length;
        return FAR_OK;
    }
    socket->in.start += length;

    /* The initiator learns of a refusal from its next receipt. */
    if (request->kind == FAR_NET_UNCONFIRMED) {
        server->unconfirmed++;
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

static far_status answer_call(far_net_server *server)
{
    size_t length = server->request.payload;
    uint8_t *reply = server->message + far_round_up(length, 16);
    FAR_TRY(
        far_session_call(server->session, server->message, length, reply, server->reply_length));
    server->reply_mark = far_net_socket_mark(&server->socket);
    write_reply(server, server->reply_length);
    far_net_payload_set(&server->payload, reply, server->reply_length);
    server->phase = FAR_NET_SENDING;
    return FAR_OK;
}

static far_status receive_payload(far_net_server *server)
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
    write_reply(server, 0);
    finish_request(server);
    return FAR_OK;
}

static far_status send_requested_bytes(far_net_server *server)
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
        write_reply(server, 0);
    }
    finish_request(server);
    return FAR_OK;
}

far_status far_net_server_serve(far_net_server *server)
{
    far_net_socket *socket = &server->socket;
    far_status status = FAR_OK;
    far_net_turn_begin(socket);
    if (!server->in_waiter && far_net_initiator_is_draining(server)) {
        socket->polling = true;
        return far_net_turn_end(socket, false);
    }
    while (status == FAR_OK && !far_net_turn_is_over(socket)) {
        if (server->phase == FAR_NET_READING_REQUEST)
            status = read_request(server);
        else
            status = server->phase == FAR_NET_RECEIVING ? receive_payload(server)
                                                        : send_requested_bytes(server);
    }
    if (status != FAR_OK && status != FAR_PENDING)
        return status;
    bool wants_input = socket->drained;
    status =
        far_net_payload_flush(server->phase == FAR_NET_SENDING ? &server->payload : NULL, socket);
    if (status != FAR_OK && status != FAR_PENDING)
        return status;
    server->muted = server->in_waiter && wants_input;
    return far_net_turn_end(socket, wants_input && !server->muted ? EPOLLIN : 0);
}
