#include "group/rma_state.h"

#include "core/transfer.h"
#include "group/collective.h"
#include "group/ping.h"
#include "window/window.h"

#include <stdlib.h>
#include <string.h>

#ifdef __SANITIZE_THREAD__
atomic_uint far_rma_order;
#endif

/* A lock request is safe to repeat: with the same ticket it keeps its place in the queue. Whether a
 * batch is depends on its entries, so its sender decides. */
static const struct {
    far_status (*answer)(far_rma_state *rma, const far_rma_call *call);
    bool repeatable;
} opcodes[] = {
    [FAR_RMA_PUT] = {far_access_answer, true},
    [FAR_RMA_GET] = {far_access_answer, true},
    [FAR_RMA_REDUCE] = {far_access_answer, false},
    [FAR_RMA_COMPARE] = {far_access_answer, false},
    [FAR_RMA_LOOK_UP] = {far_dynamic_answer, true},
    [FAR_RMA_LOCK] = {far_lock_answer, true},
    [FAR_RMA_UNLOCK] = {far_lock_answer, false},
    [FAR_RMA_MESSAGE] = {far_collective_answer_message, false},
    [FAR_RMA_PING] = {far_collective_answer_ping, true},
    [FAR_RMA_QUERY_TICKET] = {far_lock_answer, true},
    [FAR_RMA_BATCH] = {far_batch_answer, false},
    [FAR_RMA_SIGNAL] = {far_epoch_answer, true},
    [FAR_RMA_QUERY_SIGNAL] = {far_epoch_answer, true},
};

static far_status answer(far_service *service, const void *message, size_t length, void *reply,
                         size_t reply_length)
{
    far_rma_state *rma = FAR_CONTAINER(service, far_rma_state, service);
    far_rma_call call = {.reply = reply, .reply_length = reply_length};
    if (length < sizeof call.header)
        return far_rma_call_refuse(&call);
    memcpy(&call.header, message, sizeof call.header);
    call.body = (const char *)message + sizeof call.header;
    call.body_length = length - sizeof call.header;
    unsigned opcode = call.header.opcode;
    if (opcode >= FAR_COUNT(opcodes) || !opcodes[opcode].answer)
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "farcopy %s knows no call of kind %u", far_version(),
                        opcode);

    far_rma_show_order();
    far_status status = opcodes[opcode].answer(rma, &call);
    far_rma_show_order();
    return status;
}

/* No group or window is left at this point, since each holds a reference to the agent's struct. */
static void destroy(far_service *service)
{
    far_rma_state *rma = FAR_CONTAINER(service, far_rma_state, service);
    void *message;
    for (size_t position = 0; (message = far_table_next(&rma->messages, &position));)
        free(message);
    far_table_clear(&rma->messages);
    far_table_clear(&rma->instance_counts);
    far_table_clear(&rma->groups);
    far_table_clear(&rma->windows);
    far_slabs_close(&rma->slabs);
    free(rma);
}

far_status far_rma_state_of(far_agent *agent, far_rma_state **rma)
{
    far_service *service = far_agent_service(agent);
    if (!service) {
        far_rma_state *made = aligned_alloc(_Alignof(far_rma_state), sizeof *made);
        if (!made)
            return FAR_FAIL_MEMORY("the agent's groups");
        *made = (far_rma_state){.service = {answer, destroy}, .agent = agent};
        far_dlist_init(&made->unreported);
        for (size_t i = 0; i < FAR_WORKERS; i++)
            far_dlist_init(&made->pending_lists[i].requests);
        service = far_agent_install_service(agent, &made->service);
        if (service != &made->service)
            free(made);
    }
    *rma = FAR_CONTAINER(service, far_rma_state, service);
    return FAR_OK;
}

far_status far_rma_call_make(far_peer *peer, const far_rma_call *call, far_transfer **transfer)
{
    far_rma_show_order();
    far_call core_call = {&call->header,
                          sizeof call->header,
                          call->body,
                          call->body_length,
                          call->reply,
                          call->reply_length,
                          opcodes[call->header.opcode].repeatable};
    return far_call_make(peer, &core_call, transfer);
}

far_status far_rma_transfer_run(far_transfer *transfer)
{
    far_serving serving = far_serving_if_late(transfer->agent);
    far_status status = far_transfer_post(transfer);
    if (status == FAR_OK)
        status = far_transfer_wait_serving(transfer, &serving);
    far_serving_stop(&serving);
    far_rma_show_order();
    (void)far_transfer_release(transfer); /* cannot fail; keeps the error message */
    return status;
}

far_status far_rma_call_run(far_peer *peer, const far_rma_call *call)
{
    far_transfer *transfer = NULL;
    FAR_TRY(far_rma_call_make(peer, call, &transfer));
    return far_rma_transfer_run(transfer);
}
