/* A rail's requests to the owner, whose answers come on the agent's loop. */
#include "backends/rdma/initiator/rail.h"

#include <stdlib.h>

far_writer far_rdma_request_begin(const far_rdma_rail *rail, far_rdma_kind kind, uint8_t *buffer,
                                  size_t capacity)
{
    far_writer writer = {.buffer = buffer, .capacity = capacity};
    far_write_number(&writer, kind, 1);
    far_write_number(&writer, rail->number, 2);
    far_write_number(&writer, rail->attempt, 8);
    return writer;
}

static void on_answer(void *argument, far_status status, far_reader *reply)
{
    far_rdma_question *question = argument;
    far_rdma_rail *rail = question->rail;
    far_lock(&rail->lock);
    far_dlist_remove(&question->node);
    if (question->op)
        question->op->question = NULL;
    if (question->attempt == rail->attempt && rail->state != FAR_RDMA_RAIL_CLOSING &&
        rail->state != FAR_RDMA_RAIL_CLOSED) {
        if (status == FAR_ERR_CLOSED)
            far_rdma_rail_reset(rail);
        else
            question->answered(question, status, reply);
    }
    free(question);
    far_rdma_rail_unlock(rail);
}

far_status far_rdma_ask(far_rdma_rail *rail, const far_writer *request, size_t reply_capacity,
                        far_rdma_answered *answered, far_rdma_op *op)
{
    size_t length = request->used - FAR_RDMA_HEADER_BYTES;
    far_rdma_question *question = malloc(sizeof *question + length);
    if (!question)
        return FAR_FAIL_MEMORY("a request");
    *question = (far_rdma_question){.rail = rail,
                                    .attempt = rail->attempt,
                                    .answered = answered,
                                    .op = op,
                                    .body = {question->bytes, length, false}};
    memcpy(question->bytes, request->buffer + FAR_RDMA_HEADER_BYTES, length);
    far_status status = far_control_send(rail->link->control, request->buffer, request->used,
                                         reply_capacity, on_answer, question);
    if (status == FAR_OK) {
        far_dlist_append(&rail->questions, &question->node);
    } else {
        free(question);
        if (status != FAR_ERR_CLOSED)
            return status;
        far_rdma_rail_reset(rail); /* which retries the operation */
    }
    if (op) {
        op->question = status == FAR_OK ? question : NULL;
        far_rdma_op_move(op, &rail->asking);
    }
    return FAR_OK;
}
