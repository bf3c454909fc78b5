#include "net/link/stream.h"

/* After this many connections that broke before any reply, the first request is taken to be the
 * cause. */
enum { MAX_EARLY_BREAKS = 16 };

static far_net_request *request_at(far_net_stream *stream, uint64_t number)
{
    return &stream->work->requests[number % FAR_NET_MAX_REQUESTS];
}

/* Returns whether a chunk may be dropped, or sent again, without confirmation from the owner. */
static bool is_harmless(const far_chunk *chunk)
{
    return chunk->kind == FAR_CHUNK_READ || chunk->flags & FAR_CHUNK_HARMLESS;
}

/* Drops one hold on the chunk, and returns whether that hold was the last. */
static bool drop_hold(far_net_stream *stream, far_chunk *chunk)
{
    if (--chunk->scratch[FAR_NET_HOLDS].number > 0)
        return false;
    atomic_fetch_sub(&stream->load, far_net_load_of(chunk));
    return true;
}

static void release(far_net_stream *stream, far_chunk *chunk, far_status outcome)
{
    if (outcome != FAR_OK)
        far_chunk_set_outcome(chunk, outcome);
    if (drop_hold(stream, chunk))
        far_chunk_push(&stream->finished, chunk);
}

static void detach_chunk(far_net_stream *stream, far_net_request *request, far_status outcome)
{
    if (request->chunk)
        release(stream, request->chunk, outcome);
    request->chunk = NULL;
}

/* The same cursor gives the same batch, so a read is resolved again when its reply comes. */
static const far_batch *resolve(far_net_stream *stream, const far_chunk *chunk, far_cursor *cursor)
{
    (void)far_chunk_resolve(chunk, cursor, FAR_NET_MAX_MOVE, &stream->work->batch); /* has more */
    return &stream->work->batch;
}

static void set_payload_from_batch(far_net_payload *payload, const far_batch *batch)
{
    far_net_payload_begin(payload, NULL);
    payload->regions.count = batch->local.count;
    for (uint32_t i = 0; i < batch->local.count; i++)
        payload->regions.regions[i] = batch->local.regions[i];
    for (uint32_t i = 0; i < batch->count; i++) {
        const far_segment *segment = &batch->segments[i];
        far_net_payload_add(payload, segment->local_region, segment->local, segment->length);
    }
}

/* ---- Requests ------------------------------------------------------------------------------ */

static void commit_request(far_net_stream *stream, const far_writer *writer,
                           far_net_request request)
{
    stream->mark = far_net_socket_mark(&stream->socket);
    far_net_socket_commit(&stream->socket, writer);
    *request_at(stream, stream->requested++) = request;
    if (!request.chunk)
        return;
    request.chunk->scratch[FAR_NET_HOLDS].number++;
    if (!is_harmless(request.chunk))
        request.chunk->scratch[FAR_NET_REQUEST].number = stream->requested;
}

static void leave_queue(far_net_stream *stream, far_status outcome)
{
    stream->cursor = (far_cursor){0};
    release(stream, far_chunk_pop(&stream->waiting), outcome);
}

static void send_read_or_write(far_net_stream *stream, far_writer *writer, far_chunk *chunk)
{
    bool writing = chunk->kind == FAR_CHUNK_WRITE;
    far_net_request request = {
        .chunk = chunk, .cursor = stream->cursor, .kind = writing ? FAR_NET_WRITE : FAR_NET_READ};
    const far_batch *batch = resolve(stream, chunk, &stream->cursor);
    request.bytes = writing ? 0 : (uint32_t)batch->bytes;
    far_net_write_header(writer, &(far_net_header){.kind = request.kind,
                                                   .fields = (uint32_t)far_net_ranges_size(batch),
                                                   .payload = writing ? (uint32_t)batch->bytes : 0,
                                                   .number = far_chunk_metadata_epoch(chunk)});
    far_net_write_ranges(writer, batch);
    commit_request(stream, writer, request);
    if (writing)
        set_payload_from_batch(&stream->work->out, batch);
    stream->sending = writing;
    if (stream->cursor.bytes == chunk->bytes)
        leave_queue(stream, FAR_OK);
}

/* Has the owner take the unconfirmed messages so far before the next request. */
static void write_barrier(far_net_stream *stream, far_writer *writer)
{
    far_net_write_header(writer, &(far_net_header){.kind = FAR_NET_BARRIER, .fields = 16});
    far_write_number(writer, stream->one_way_ticket, 8);
    far_write_number(writer, stream->unconfirmed, 8);
    stream->barrier = stream->unconfirmed;
}

/* Sends a notification or a call. A harmless call asks for a receipt. */
static void send_message(far_net_stream *stream, far_writer *writer, far_chunk *chunk)
{
    bool call = chunk->kind == FAR_CHUNK_CALL;
    if (is_harmless(chunk) && stream->barrier < stream->unconfirmed)
        write_barrier(stream, writer);
    far_net_request request = {.chunk = chunk,
                               .bytes = call ? (uint32_t)chunk->reply_length : 0,
                               .kind = call ? FAR_NET_CALL : FAR_NET_NOTIFY};
    far_net_write_header(writer, &(far_net_header){.kind = request.kind,
                                                   .fields = call ? 8 : 16,
                                                   .payload = (uint32_t)chunk->bytes,
                                                   .number = far_chunk_metadata_epoch(chunk)});
    far_write_number(writer, call ? chunk->reply_length : chunk->number, 8);
    if (!call)
        far_write_number(writer, chunk->floor, 8);
    commit_request(stream, writer, request);
    far_net_payload_set(&stream->work->out, chunk->message, chunk->bytes);
    stream->sending = true;
    leave_queue(stream, FAR_OK);
}

static far_status write_piece(far_net_stream *stream, const far_chunk *chunk)
{
    far_writer writer;
    FAR_TRY(far_net_socket_reserve(&stream->one_way, FAR_NET_HEADER_BYTES + chunk->bytes, &writer));
    far_net_write_header(&writer, &(far_net_header){.kind = FAR_NET_UNCONFIRMED,
                                                    .fields = (uint32_t)chunk->bytes,
                                                    .number = far_chunk_metadata_epoch(chunk)});
    far_write_bytes(&writer, chunk->message, chunk->bytes);
    far_net_socket_commit(&stream->one_way, &writer);
    stream->piece_written = true;
    stream->unconfirmed++;
    return FAR_OK;
}

static void release_piece(far_net_stream *stream, far_status outcome)
{
    stream->piece_written = false;
    release(stream, far_chunk_pop(&stream->pieces), outcome);
}

far_status far_net_send_pieces(far_net_stream *stream)
{
    for (;; release_piece(stream, FAR_OK)) {
        if (stream->pieces.first && !stream->piece_written)
            FAR_TRY(write_piece(stream, stream->pieces.first));
        FAR_TRY(far_net_socket_flush(&stream->one_way));
        if (!stream->pieces.first)
            return FAR_OK;
    }
}

static void send_command(far_net_stream *stream, far_writer *writer)
{
    far_net_command *command = stream->unsent;
    stream->unsent = command->next;
    far_net_write_header(writer, &(far_net_header){.kind = (uint8_t)command->kind,
                                                   .fields = (uint32_t)command->length,
                                                   .number = command->metadata_epoch});
    far_write_bytes(writer, command->fields, command->length);
    commit_request(stream, writer,
                   (far_net_request){.command = command, .kind = (uint8_t)command->kind});
}

static far_status send_next_request(far_net_stream *stream)
{
    far_chunk *chunk = stream->waiting.first;
    bool pings = stream->ping_wanted;
    bool commands = stream->unsent;
    if (!(chunk || pings || commands) ||
        stream->requested - stream->answered == FAR_NET_MAX_REQUESTS)
        return FAR_PENDING;
    far_writer writer;
    FAR_TRY(far_net_socket_reserve(&stream->socket, FAR_NET_HEADER_BYTES + FAR_NET_MAX_FIELDS,
                                   &writer));
    if (pings) {
        stream->ping_wanted = false;
        stream->ping_sent = true;
        far_net_write_header(&writer, &(far_net_header){.kind = FAR_NET_PING});
        commit_request(stream, &writer, (far_net_request){.kind = FAR_NET_PING});
    } else if (commands) {
        send_command(stream, &writer);
    } else if (far_chunk_order(chunk) != FAR_ORDER_GO || far_chunk_outcome(chunk) != FAR_OK) {
        leave_queue(stream, FAR_ERR_CANCELLED);
    } else if (chunk->kind > FAR_CHUNK_WRITE) {
        send_message(stream, &writer, chunk);
    } else {
        send_read_or_write(stream, &writer, chunk);
    }
    return FAR_OK;
}

static far_status send_payload(far_net_stream *stream)
{
    far_status status = far_net_payload_send(&stream->work->out, &stream->socket);
    if (status == FAR_PENDING || status == FAR_ERR_PEER_LOST)
        return status;
    stream->sending = false;
    if (status == FAR_OK)
        return FAR_OK;

    /* The source memory has gone. The owner receives straight into its region, so a write that is
     * partly sent cannot be padded, and its connection has to end. */
    far_net_request *request = request_at(stream, stream->requested - 1);
    far_chunk_set_outcome(request->chunk, status);
    far_net_payload_detach(&stream->work->out);
    if (!far_net_socket_retract(&stream->socket, stream->mark))
        return status;
    stream->requested--;
    detach_chunk(stream, request, status);
    return FAR_OK;
}

far_status far_net_send_requests(far_net_stream *stream)
{
    far_net_socket *socket = &stream->socket;
    far_status status = FAR_OK;
    while (status == FAR_OK && !far_net_turn_is_over(socket))
        status = stream->sending ? send_payload(stream) : send_next_request(stream);
    if (status > FAR_PENDING)
        return status;
    return far_net_payload_flush(stream->sending ? &stream->work->out : NULL, socket);
}

/* ---- Replies ------------------------------------------------------------------------------- */

static void finish_request(far_net_stream *stream, far_status outcome)
{
    far_net_request *request = request_at(stream, stream->answered++);
    if (request->chunk && request->chunk->bytes >= FAR_NET_SURELY_LARGE)
        atomic_store_explicit(&stream->carried_large, true, memory_order_relaxed);
    detach_chunk(stream, request, outcome);
    stream->receiving = false;
    stream->early_breaks = 0;
}

static void answer_command(far_net_stream *stream, far_net_command *command,
                           const far_net_header *reply, const uint8_t *fields)
{
    static const char overlong[] = "the owner's reply is longer than was expected";
    command->status =
        reply->status <= FAR_PENDING ? reply->status : far_status_of_peer(reply->status);
    command->reply_length = reply->fields;
    if (command->status == FAR_OK && reply->fields > command->reply_capacity) {
        command->status = FAR_ERR_PROTOCOL;
        command->reply_length = sizeof overlong - 1;
        fields = (const uint8_t *)overlong;
    }
    memcpy(command->reply, fields, command->reply_length);
    atomic_store(&command->answered, true);
    far_loop_defer(stream->network->loop, stream->link_task, 0);
}

static bool is_expected(far_net_stream *stream, const far_net_header *reply)
{
    /* A request is answered only once all of it has arrived. */
    if (reply->number != stream->answered ||
        stream->answered + stream->sending >= stream->requested)
        return false;
    const far_net_request *request = request_at(stream, stream->answered);
    if (reply->status != FAR_OK)
        return reply->kind == request->kind && reply->kind != FAR_NET_FENCE;
    return reply->kind == request->kind && reply->payload == request->bytes;
}

static far_status read_reply(far_net_stream *stream)
{
    far_net_socket *socket = &stream->socket;
    far_net_header reply;
    const uint8_t *bytes;
    FAR_TRY(far_net_socket_peek(socket, FAR_NET_HEADER_BYTES, &bytes));
    FAR_TRY(far_net_parse_reply(bytes, &reply));
    if (!is_expected(stream, &reply))
        return FAR_FAIL(FAR_ERR_PROTOCOL, "the owner sent a reply that fits no request");
    FAR_TRY(far_net_socket_peek(socket, FAR_NET_HEADER_BYTES + reply.fields, &bytes));
    const uint8_t *fields = bytes + FAR_NET_HEADER_BYTES;
    socket->in.start += FAR_NET_HEADER_BYTES + reply.fields;

    far_net_request *request = request_at(stream, stream->answered);
    stream->ping_sent &= reply.kind != FAR_NET_PING;
    if (request->command) {
        answer_command(stream, request->command, &reply, fields);
        finish_request(stream, FAR_OK);
    } else if (reply.status != FAR_OK) {
        finish_request(stream, far_fail(far_status_of_peer(reply.status), "%.*s", (int)reply.fields,
                                        (const char *)fields));
    } else if (reply.payload == 0) {
        finish_request(stream, FAR_OK);
    } else {
        stream->receiving = true;
        if (request->chunk && reply.kind == FAR_NET_READ)
            set_payload_from_batch(&stream->work->in,
                                   resolve(stream, request->chunk, &request->cursor));
        else
            far_net_payload_set(&stream->work->in, request->chunk ? request->chunk->reply : NULL,
                                reply.payload);
    }
    return FAR_OK;
}

static far_status receive_payload(far_net_stream *stream)
{
    far_status status = far_net_payload_receive(&stream->work->in, &stream->socket);
    if (status == FAR_PENDING || status == FAR_ERR_PEER_LOST)
        return status;
    if (status == FAR_OK) {
        finish_request(stream, FAR_OK);
    } else {
        far_net_payload_detach(&stream->work->in);
        detach_chunk(stream, request_at(stream, stream->answered), status);
    }
    return FAR_OK;
}

far_status far_net_receive_replies(far_net_stream *stream)
{
    far_status status = FAR_OK;
    while (status == FAR_OK && !far_net_turn_is_over(&stream->socket))
        status = stream->receiving ? receive_payload(stream) : read_reply(stream);
    return status;
}

/* ---- Stopping ------------------------------------------------------------------------------ */

/* A read stops at once, and its reply is discarded. A write that was sent must wait for its
 * reply. */
far_status far_net_apply_stop_orders(far_net_stream *stream)
{
    far_chunk_queue all = stream->waiting;
    stream->waiting = (far_chunk_queue){0};
    if (all.first && far_chunk_order(all.first) != FAR_ORDER_GO)
        stream->cursor = (far_cursor){0};
    for (far_chunk *chunk; (chunk = far_chunk_pop(&all));) {
        /* The first chunk may be partly sent, and may then be removed only if the cursor is
         * reset. */
        bool begun = !stream->waiting.first && stream->cursor.bytes > 0;
        if (begun || (far_chunk_order(chunk) == FAR_ORDER_GO))
            far_chunk_push(&stream->waiting, chunk);
        else
            release(stream, chunk, FAR_ERR_CANCELLED);
    }

    while (stream->pieces.first && far_chunk_order(stream->pieces.first) != FAR_ORDER_GO)
        release_piece(stream, FAR_ERR_CANCELLED);

    bool abandoned = false;
    for (uint64_t number = stream->answered; number < stream->requested; number++) {
        far_net_request *request = request_at(stream, number);
        far_order order = request->chunk ? far_chunk_order(request->chunk) : FAR_ORDER_GO;
        if (order == FAR_ORDER_GO)
            continue;
        if (!is_harmless(request->chunk) || (stream->sending && number + 1 == stream->requested)) {
            abandoned |= order == FAR_ORDER_ABANDON;
        } else {
            bool arriving = number == stream->answered && stream->receiving;
            if (arriving && far_net_payload_is_busy(&stream->work->in))
                continue; /* the core repeats the order */
            if (arriving)
                far_net_payload_detach(&stream->work->in);
            detach_chunk(stream, request, FAR_ERR_CANCELLED);
        }
    }
    return abandoned ? FAR_FAIL(FAR_ERR_CANCELLED, "a write on it was abandoned") : FAR_OK;
}

void far_net_drop_requests(far_net_stream *stream, far_chunk_queue *in_doubt)
{
    if (stream->sending)
        (void)far_net_payload_abandon(&stream->work->out, NULL);
    bool receiving = stream->receiving;
    far_chunk *arriving = receiving ? request_at(stream, stream->answered)->chunk : NULL;
    stream->sending = stream->receiving = false;
    while (stream->waiting.first)
        leave_queue(stream, FAR_PENDING);
    while (stream->pieces.first)
        release_piece(stream, FAR_PENDING);

    stream->early_breaks += stream->requested > 0 && stream->answered == 0;
    for (; stream->answered < stream->requested; stream->answered++) {
        far_chunk *chunk = request_at(stream, stream->answered)->chunk;
        if (!chunk)
            continue;
        if (stream->early_breaks >= MAX_EARLY_BREAKS && stream->cause[0]) {
            stream->early_breaks = 0;
            far_chunk_set_outcome(chunk, FAR_FAIL(FAR_ERR_PEER_LOST,
                                                  "every connection breaks at the same request: %s",
                                                  stream->cause));
        }
        far_chunk_set_outcome(chunk, FAR_PENDING);
        if (drop_hold(stream, chunk) && chunk != arriving)
            far_chunk_push(chunk->scratch[FAR_NET_REQUEST].number ? in_doubt : &stream->finished,
                           chunk);
    }
    if (receiving && !far_net_payload_abandon(&stream->work->in, arriving) && arriving)
        far_chunk_push(&stream->finished, arriving);
    stream->requested = stream->answered = 0;
}
