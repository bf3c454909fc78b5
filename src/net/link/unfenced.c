/* An unfenced connection has ended here, but the owner may still be serving it. A command asks the
 * owner to stop it, and to say how far it got. */
#include "core/fence.h"
#include "net/link/link.h"

#include <stdlib.h>

enum { MAX_EMPTY_UNFENCED = 64 };

struct unfenced {
    far_net_command command;
    far_net_link *link;
    far_fence fence;
    bool carried_control;
    uint8_t ticket[8];
    uint8_t reply[FAR_NET_MAX_TEXT];
};

/* A fence tells everything that a lost reply held, except a call's result and the cause of a
 * refusal. A chunk is left to be retried if it was not executed, or if its outcome is unknown and
 * it is repeatable. So a refused notification learns the cause when it is retried. A refused call
 * may have been executed in part. */
static void apply_history(far_chunk *chunk, const far_net_history *history)
{
    far_net_request_result result =
        far_net_history_result(history, chunk->scratch[FAR_NET_REQUEST].number - 1);
    bool notification = chunk->kind == FAR_CHUNK_NOTIFY;
    if (chunk->kind == FAR_CHUNK_WRITE || result == FAR_NET_UNSERVED ||
        (notification && result == FAR_NET_REFUSED))
        return;
    if (result == FAR_NET_EXECUTED && (notification || !chunk->reply_length))
        far_chunk_set_outcome(chunk, FAR_OK);
    else if (!(chunk->flags & FAR_CHUNK_REPEATABLE))
        far_chunk_set_outcome(chunk, FAR_FAIL(FAR_ERR_UNKNOWN_OUTCOME,
                                              "a connection broke, and its replies were lost"));
}

/* A fence fails only when its link closes, with no chunk left. The owner then fences the connection
 * when the next link connects. */
static void on_answer(far_net_command *command, far_status status)
{
    (void)status;
    struct unfenced *unfenced = FAR_CONTAINER(command, struct unfenced, command);
    far_net_link *link = unfenced->link;
    far_chunk_queue chunks = far_fence_complete(&unfenced->fence);
    far_net_history history = far_net_read_history(unfenced->reply);
    for (far_chunk *chunk = chunks.first; chunk; chunk = chunk->next)
        apply_history(chunk, &history);
    link->unfenced_count--;
    link->unfenced_controls -= unfenced->carried_control;
    free(unfenced);
    far_chunks_hand_back(&chunks);
}

far_status far_net_unfenced_reserve(far_net_connection *connection)
{
    if (!connection->unfenced && !(connection->unfenced = calloc(1, sizeof *connection->unfenced)))
        return FAR_FAIL_MEMORY("a connection");
    return FAR_OK;
}

void far_net_unfenced_add(far_net_connection *connection, far_net_reset_result *leftover)
{
    far_net_link *link = connection->rail->link;
    bool carried_control = far_net_commands_take_back(link, &connection->stream);
    /* If nothing is in doubt, a fence only frees a dead connection at the owner. */
    if (!leftover->ticket || (!leftover->in_doubt.first && !carried_control &&
                              link->unfenced_count >= MAX_EMPTY_UNFENCED))
        return;
    struct unfenced *unfenced = connection->unfenced;
    connection->unfenced = NULL;
    *unfenced = (struct unfenced){.command = {.done = on_answer,
                                              .kind = FAR_NET_FENCE,
                                              .fields = unfenced->ticket,
                                              .length = sizeof unfenced->ticket,
                                              .reply = unfenced->reply,
                                              .reply_capacity = FAR_NET_HISTORY_BYTES},
                                  .link = link,
                                  .carried_control = carried_control};
    far_write_number(&(far_writer){.buffer = unfenced->ticket, .capacity = 8}, leftover->ticket, 8);
    far_fence_init(&unfenced->fence, link->core);
    far_fence_add(&unfenced->fence, &leftover->in_doubt);
    link->unfenced_count++;
    link->unfenced_controls += carried_control;
    far_net_command_post(link, &unfenced->command);
}
