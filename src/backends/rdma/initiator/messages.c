/* Sends notifications and calls over the card. A window's atomics and small accesses are calls.
 *
 * The owner keeps the last reply of each slot. If the connection breaks, the answer to the fence
 * has those replies, so each message is known to have been served or not, and none is served twice.
 */
#include "backends/rdma/initiator/rail.h"

/* A chunk that has been sent keeps these in its scratch space, since a fence outlasts its
 * operation. */
enum { SEQUENCE, SLOT, ACKNOWLEDGED };

far_status far_rdma_message_send(far_rdma_op *op)
{
    far_rdma_rail *rail = op->rail;
    far_chunk *chunk = op->chunk;
    unsigned slot = 0;
    while (slot < FAR_RDMA_MESSAGE_SLOTS && (rail->slots[slot] || rail->mailbox->out[slot].posted))
        slot++;
    if (slot == FAR_RDMA_MESSAGE_SLOTS)
        return FAR_PENDING;
    rail->slots[slot] = op;
    op->slot = (int)slot;
    chunk->scratch[SEQUENCE].number = ++rail->sequence;
    chunk->scratch[SLOT].number = slot;
    chunk->scratch[ACKNOWLEDGED].number = false;

    far_writer request = {.buffer = rail->mailbox->out[slot].bytes,
                          .capacity = FAR_RDMA_SLOT_BYTES};
    far_write_number(&request, rail->sequence, 8);
    far_write_number(&request, slot, 1);
    far_write_number(&request, chunk->kind, 1);
    far_write_number(&request, chunk->reply_length, 2);
    far_write_number(&request, chunk->number, 8);
    far_write_number(&request, chunk->floor, 8);
    far_write_bytes(&request, chunk->message, chunk->bytes);
    far_rdma_op_move(op, &rail->posted);
    if (far_rdma_mailbox_send(rail->mailbox, slot, request.used) != FAR_OK)
        far_rdma_rail_fail(rail);
    return FAR_OK;
}

/* Reads a reply from its status on. Gives FAR_PENDING if the reply to a call is not all there. */
static far_status take_reply(far_chunk *chunk, far_reader *reply)
{
    unsigned code = (unsigned)far_read_number(reply, 1);
    if (code != FAR_OK)
        return far_fail(far_status_of_peer(code), "%.*s", (int)reply->left, reply->at);
    if (reply->failed || reply->left != chunk->reply_length)
        return FAR_PENDING;
    if (reply->left)
        memcpy(chunk->reply, reply->at, reply->left);
    return FAR_OK;
}

far_status far_rdma_message_completed(far_rdma_rail *rail, far_rdma_work *work)
{
    far_rdma_buffer *buffer = far_rdma_mailbox_take(rail->mailbox, work);
    rail->rescan = true;
    if (!buffer) {
        far_rdma_op *sent =
            rail->slots[FAR_CONTAINER(work, far_rdma_buffer, work) - rail->mailbox->out];
        if (sent)
            sent->chunk->scratch[ACKNOWLEDGED].number = true;
        return FAR_OK;
    }
    far_reader reply = far_rdma_buffer_reader(buffer);
    uint64_t sequence = far_read_number(&reply, 8);
    uint64_t slot = far_read_number(&reply, 1);
    far_rdma_op *op = slot < FAR_RDMA_MESSAGE_SLOTS ? rail->slots[slot] : NULL;
    far_status status = op && op->chunk->scratch[SEQUENCE].number == sequence
                            ? take_reply(op->chunk, &reply)
                            : FAR_PENDING;
    if (status == FAR_PENDING)
        return FAR_FAIL(FAR_ERR_PROTOCOL, "the reply to a message is malformed");
    far_rdma_op_end(op, status);
    rail->pause = 0;
    return far_rdma_mailbox_post(rail->mailbox, buffer);
}

/* ---- After a fence ---- */

static far_status unknown(const far_chunk *chunk)
{
    return chunk->flags & FAR_CHUNK_REPEATABLE
               ? FAR_PENDING
               : FAR_FAIL(FAR_ERR_UNKNOWN_OUTCOME, "the connection broke before the answer came");
}

static far_status outcome_from(far_chunk *chunk, far_reader kept)
{
    far_reader reply = {0};
    for (uint64_t slot = 0; slot <= chunk->scratch[SLOT].number; slot++) {
        reply.left = far_read_number(&kept, 2);
        reply.at = far_read_bytes(&kept, reply.left);
    }
    if (kept.failed)
        return unknown(chunk);
    if (!reply.left || far_read_number(&reply, 8) != chunk->scratch[SEQUENCE].number)
        return FAR_PENDING; /* it was not served */
    (void)far_read_number(&reply, 1);
    far_status status = take_reply(chunk, &reply);
    return status == FAR_PENDING ? unknown(chunk) : status;
}

/* An owner that revokes an agent may fail to get its last replies out, so a call may have been
 * served. A notification counts as refused unless the owner's card has taken it: an agent that was
 * revoked while it was idle learns of that in no other way. */
static far_status outcome_without_client(far_rdma_link *link, const far_chunk *chunk)
{
    if (chunk->kind == FAR_CHUNK_CALL || chunk->scratch[ACKNOWLEDGED].number)
        return unknown(chunk);
    far_query query = {.kind = FAR_CHUNK_NOTIFY, .named = true};
    far_answer answer = {0};
    far_status status = far_control_check(link->control, &query, &answer);
    return status == FAR_ERR_REVOKED ? status : unknown(chunk);
}

void far_rdma_link_fenced(void *context, far_chunk *chunk, const far_reader *reply)
{
    if (chunk->kind == FAR_CHUNK_NOTIFY || chunk->kind == FAR_CHUNK_CALL)
        far_chunk_set_outcome(chunk, reply ? outcome_from(chunk, *reply)
                                           : outcome_without_client(context, chunk));
}
