#include "core/call.h"

#include "core/agent.h"
#include "core/link.h"
#include "core/substitute.h"
#include "core/transfer.h"

#include <farcopy/backend/bytes.h>

#include <string.h>

/* A call between backends begins with this opcode (2), the length of a name (1), and that name. */
enum { OPCODE_BACKEND = 257 };

far_service *far_agent_service(far_agent *agent)
{
    return atomic_load_explicit(&agent->service, memory_order_acquire);
}

far_service *far_agent_install_service(far_agent *agent, far_service *service)
{
    far_service *earlier = NULL;
    return atomic_compare_exchange_strong(&agent->service, &earlier, service) ? service : earlier;
}

static far_status check_lengths(size_t length, size_t reply_length)
{
    if (length > FAR_MAX_CALL || reply_length > FAR_MAX_CALL)
        return FAR_FAIL(FAR_ERR_LIMIT, "a call and its reply have at most %u bytes each",
                        FAR_MAX_CALL);
    return FAR_OK;
}

/* A call takes the place of a notification in a transfer without blocks. */
far_status far_call_make(far_peer *peer, const far_call *call, far_transfer **transfer)
{
    size_t length = call->head_length + call->body_length;
    far_transfer *made = NULL;
    FAR_TRY(check_lengths(length, call->reply_length));
    FAR_TRY(far_transfer_create_message(peer, length, &made));
    memcpy(made->notification, call->head, call->head_length);
    if (call->body_length)
        memcpy(made->notification + call->head_length, call->body, call->body_length);
    made->calls = true;
    made->window_op.kind = 0;
    made->repeatable = call->repeatable;
    made->reply = call->reply;
    made->reply_length = call->reply_length;
    *transfer = made;
    return FAR_OK;
}

far_status far_link_call(far_link *link, const void *message, size_t length, void *reply,
                         size_t reply_length, far_transfer **call)
{
    uint8_t head[3 + UINT8_MAX];
    far_writer writer = {.buffer = head, .capacity = sizeof head};
    const char *name = link->backend->name;
    far_write_number(&writer, OPCODE_BACKEND, 2);
    far_write_number(&writer, strlen(name), 1);
    far_write_bytes(&writer, name, strlen(name));
    far_transfer *made = *call = NULL;
    FAR_TRY(far_call_make(
        link->peer, &(far_call){head, writer.used, message, length, reply, reply_length, true},
        &made));
    far_status status = far_transfer_post(made);
    if (status == FAR_OK)
        *call = made;
    else
        (void)far_transfer_release(made); /* it is not running */
    return status;
}

static far_status answer_for_backend(far_agent *agent, far_reader *reader, void *reply,
                                     size_t reply_length)
{
    char name[UINT8_MAX + 1] = "";
    size_t length = far_read_number(reader, 1);
    const uint8_t *bytes = far_read_bytes(reader, length);
    if (reader->failed)
        return FAR_FAIL(FAR_ERR_PROTOCOL, "a call to a backend is malformed");
    memcpy(name, bytes, length);
    if (!far_gate_enter(&agent->open))
        return FAR_FAIL(FAR_ERR_CLOSED, "'%s' is closing", agent->self->name);
    const far_backend_slot *slot = far_backends_find(&agent->backends, name);
    far_status status;
    if (slot && slot->open && slot->table->answer)
        status = slot->table->answer(slot->state, reader->at, reader->left, reply, reply_length);
    else
        status = FAR_FAIL(FAR_ERR_UNSUPPORTED, "'%s' has no such backend that answers",
                          agent->self->name);
    far_gate_leave(&agent->open);
    return status;
}

far_status far_call_answer(far_agent *agent, const void *message, size_t length, void *reply,
                           size_t reply_length)
{
    far_service *service = far_agent_service(agent);
    FAR_TRY(check_lengths(length, reply_length));
    if (far_key_query_is(message, length))
        return far_key_query_answer(agent, message, length, reply, reply_length);
    far_reader reader = {message, length, false};
    if (far_read_number(&reader, 2) == OPCODE_BACKEND)
        return answer_for_backend(agent, &reader, reply, reply_length);
    if (!service)
        return FAR_FAIL(FAR_ERR_NOT_FOUND, "'%s' is in no group", agent->self->name);
    return service->answer(service, message, length, reply, reply_length);
}
