/* Serves the notifications and calls that come over the card. */
#include "backends/rdma/owner/server.h"

#include <stdlib.h>

/* A connection that is being closed has this long to get its last replies out. */
#define DRAIN_TIME (50 * FAR_MILLISECOND)

/* Gives FAR_PENDING while the card still has the slot's last reply. */
static far_status serve(far_rdma_server *server, far_rdma_buffer *buffer)
{
    far_rdma_mailbox *mailbox = server->mailbox;
    far_reader request = far_rdma_buffer_reader(buffer);
    uint64_t sequence = far_read_number(&request, 8);
    unsigned slot = (unsigned)far_read_number(&request, 1);
    uint64_t kind = far_read_number(&request, 1);
    size_t reply_length = far_read_number(&request, 2);
    uint64_t number = far_read_number(&request, 8);
    uint64_t floor = far_read_number(&request, 8);
    if (request.failed || slot >= FAR_RDMA_MESSAGE_SLOTS || reply_length > FAR_RDMA_MESSAGE_BYTES ||
        (kind != FAR_CHUNK_CALL && (kind != FAR_CHUNK_NOTIFY || reply_length || !number)))
        return far_rdma_malformed();
    if (mailbox->out[slot].posted)
        return FAR_PENDING;

    far_writer reply = {.buffer = mailbox->out[slot].bytes, .capacity = FAR_RDMA_SLOT_BYTES};
    far_status status =
        kind == FAR_CHUNK_CALL
            ? far_session_call(server->session, request.at, request.left,
                               reply.buffer + FAR_RDMA_REPLY_HEADER_BYTES, reply_length)
            : far_session_notify(server->session, number, floor, request.at, request.left);
    far_write_number(&reply, sequence, 8);
    far_write_number(&reply, slot, 1);
    far_write_number(&reply, status, 1);
    if (status == FAR_OK)
        reply.used += reply_length;
    else
        far_write_bytes(&reply, far_last_error(), strlen(far_last_error()));
    /* The reply is kept for the fence even if it cannot be sent. */
    mailbox->out[slot].request.length = (uint32_t)reply.used;
    FAR_TRY(far_rdma_mailbox_post(mailbox, buffer));
    return far_rdma_mailbox_send(mailbox, slot, reply.used);
}

/* Gives FAR_PENDING if nothing has happened. */
static far_status take_turn(far_rdma_server *server)
{
    far_status outcome = FAR_PENDING;
    for (far_rdma_work *work; (work = server->rdma->provider->reap(server->connection));) {
        if (work->result != FAR_RDMA_DONE)
            return FAR_ERR_DEVICE;
        far_rdma_buffer *buffer = far_rdma_mailbox_take(server->mailbox, work);
        if (buffer)
            server->unserved[server->unserved_count++] = buffer;
        outcome = FAR_OK;
    }
    size_t kept = 0;
    for (size_t i = 0; i < server->unserved_count; i++) {
        far_status status = serve(server, server->unserved[i]);
        if (status > FAR_PENDING)
            return status;
        if (status == FAR_PENDING)
            server->unserved[kept++] = server->unserved[i];
    }
    server->unserved_count = kept;
    return outcome;
}

/* The initiator learns of a failure from its next ping, and then disconnects. */
static bool has_worked(far_rdma_server *server)
{
    far_status status = take_turn(server);
    if (status > FAR_PENDING) {
        far_error_keep(&server->outcome, status);
        server->serving = false;
    }
    return status == FAR_OK;
}

/* For `spin` after each message the loop polls the card between its other work. */
void far_rdma_server_on_messages(far_task *task)
{
    far_rdma_server *server = FAR_CONTAINER(task, far_rdma_server, wake);
    far_rdma *rdma = server->rdma;
    if (!server->serving)
        return;
    uint64_t now = far_now();
    if (has_worked(server))
        server->served_at = now;
    bool again = now - server->served_at < far_or_zero(far_agent_settings(rdma->agent)->spin);
    if (!again && server->serving) {
        rdma->provider->arm(server->connection);
        again = has_worked(server);
    }
    if (again && server->serving)
        far_loop_defer(rdma->loop, task, 0);
}

/* Without memory nothing is kept, and the initiator then reports unknown outcomes. */
static void keep_replies(far_rdma_server *server)
{
    size_t most = (size_t)FAR_RDMA_MESSAGE_SLOTS * (2 + FAR_RDMA_KEPT_REPLY);
    if (!server->kept_replies && !(server->kept_replies = malloc(most)))
        return;
    far_writer kept = {.buffer = server->kept_replies, .capacity = most};
    for (size_t slot = 0; slot < FAR_RDMA_MESSAGE_SLOTS; slot++) {
        const far_rdma_buffer *reply = &server->mailbox->out[slot];
        size_t length = far_min(reply->request.length, FAR_RDMA_KEPT_REPLY);
        far_write_number(&kept, length, 2);
        far_write_bytes(&kept, reply->bytes, length);
    }
    server->kept_length = kept.used;
    server->kept_attempt = server->attempt;
}

/* A program may close its agent on the first sight of a notification, and the sender must still
 * hear that the notification has arrived. */
far_status far_rdma_server_drain_messages(far_rdma_server *server)
{
    if (!server->mailbox)
        return FAR_OK;
    if (server->serving)
        server->draining_since = far_now();
    server->serving = false;
    bool broken = server->outcome.status != FAR_OK;
    for (far_rdma_work *work; !broken && (work = server->rdma->provider->reap(server->connection));)
        if (!(broken = work->result != FAR_RDMA_DONE))
            (void)far_rdma_mailbox_take(server->mailbox, work);
    if (!broken && server->mailbox->sending && far_now() < server->draining_since + DRAIN_TIME)
        return FAR_PENDING;
    server->unserved_count = 0;
    keep_replies(server);
    return FAR_OK;
}
