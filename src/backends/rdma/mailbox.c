#include "backends/rdma/mailbox.h"

#include "backends/rdma/room.h"

#include <stdlib.h>

static void init_buffer(far_rdma_mailbox *mailbox, far_rdma_buffer *buffer, far_rdma_verb verb,
                        size_t index)
{
    buffer->bytes = mailbox->bytes[index];
    buffer->request.local = far_rdma_place_at(mailbox->memory.local, index * FAR_RDMA_SLOT_BYTES);
    buffer->request.length = verb == FAR_RDMA_RECEIVE ? FAR_RDMA_SLOT_BYTES : 0;
    buffer->work =
        (far_rdma_work){.verb = verb, .urgent = true, .requests = &buffer->request, .count = 1};
}

far_status far_rdma_mailbox_open(far_rdma_domain *domain, far_rdma_connection *connection,
                                 far_rdma_mailbox **mailbox)
{
    far_rdma_mailbox *made = *mailbox = calloc(1, sizeof *made);
    if (!made)
        return FAR_FAIL_MEMORY("the buffers for messages");
    made->domain = domain;
    made->connection = connection;
    far_rdma_range range = {(uintptr_t)made->bytes, sizeof made->bytes, -1, FAR_RDMA_LOCAL_WRITE};
    FAR_TRY(far_rdma_buffer_register(domain, &range, &made->memory));
    for (size_t i = 0; i < FAR_RDMA_MESSAGE_SLOTS; i++) {
        init_buffer(made, &made->out[i], FAR_RDMA_SEND, i);
        init_buffer(made, &made->in[i], FAR_RDMA_RECEIVE, FAR_RDMA_MESSAGE_SLOTS + i);
        FAR_TRY(far_rdma_mailbox_post(made, &made->in[i]));
    }
    return FAR_OK;
}

void far_rdma_mailbox_close(far_rdma_mailbox *mailbox)
{
    if (mailbox)
        far_rdma_deregister(mailbox->domain, &mailbox->memory);
    free(mailbox);
}

/* A connection has room for every buffer. */
far_status far_rdma_mailbox_post(far_rdma_mailbox *mailbox, far_rdma_buffer *buffer)
{
    far_status status = mailbox->domain->rdma->provider->post(mailbox->connection, &buffer->work);
    return status == FAR_PENDING ? far_fail(FAR_ERR_DEVICE, "a queue for messages is full")
                                 : status;
}

far_status far_rdma_mailbox_send(far_rdma_mailbox *mailbox, unsigned slot, size_t length)
{
    far_rdma_buffer *buffer = &mailbox->out[slot];
    buffer->request.length = (uint32_t)length;
    buffer->posted = true;
    mailbox->sending++;
    return far_rdma_mailbox_post(mailbox, buffer);
}

far_rdma_buffer *far_rdma_mailbox_take(far_rdma_mailbox *mailbox, far_rdma_work *work)
{
    far_rdma_buffer *buffer = FAR_CONTAINER(work, far_rdma_buffer, work);
    if (work->verb == FAR_RDMA_RECEIVE)
        return buffer;
    buffer->posted = false;
    mailbox->sending--;
    return NULL;
}
