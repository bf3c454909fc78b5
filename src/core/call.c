#include "core/call.h"

#include "core/agent.h"
#include "core/substitute.h"
#include "core/transfer.h"

#include <farcopy/backend/bytes.h>

#include <string.h>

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

far_status far_call_answer(far_agent *agent, const void *message, size_t length, void *reply,
                           size_t reply_length)
{
    far_service *service = far_agent_service(agent);
    FAR_TRY(check_lengths(length, reply_length));
    if (far_key_query_is(message, length))
        return far_key_query_answer(agent, message, length, reply, reply_length);
    uint64_t opcode = far_read_number(&(far_reader){message, length, false}, 2);
    const far_gpu_service *gpus = &agent->gpu_service;
    if (opcode == FAR_OPCODE_GPU_HANDLES || opcode == FAR_OPCODE_GPU_STAMPS) {
        if (!gpus->answer)
            return FAR_FAIL(FAR_ERR_UNSUPPORTED, "'%s' exports no GPU memory", agent->self->name);
        return gpus->answer(agent, gpus->state, message, length, reply, reply_length);
    }
    if (!service)
        return FAR_FAIL(FAR_ERR_NOT_FOUND, "'%s' is in no group", agent->self->name);
    return service->answer(service, message, length, reply, reply_length);
}
