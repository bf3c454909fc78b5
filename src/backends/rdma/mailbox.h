/* The registered buffers at one end of a connection for messages. A request and its reply use the
 * same slot of `out` at their ends, and any buffer of `in`. */
#ifndef FAR_RDMA_MAILBOX_H
#define FAR_RDMA_MAILBOX_H

#include "backends/rdma/registration.h"

typedef struct far_rdma_buffer {
    far_rdma_work work;
    far_rdma_request request;
    uint8_t *bytes;
    bool posted; /* of a buffer in `out` */
} far_rdma_buffer;

typedef struct far_rdma_mailbox {
    far_rdma_domain *domain;
    far_rdma_connection *connection;
    far_rdma_memory memory;
    far_rdma_buffer in[FAR_RDMA_MESSAGE_SLOTS];
    far_rdma_buffer out[FAR_RDMA_MESSAGE_SLOTS];
    unsigned sending; /* buffers that are posted in `out` */
    uint8_t bytes[2 * FAR_RDMA_MESSAGE_SLOTS][FAR_RDMA_SLOT_BYTES];
} far_rdma_mailbox;

/* Registers the buffers and posts those of `in`. A mailbox that was stored is closed by the caller,
 * after its connection, even if this fails. Both calls may block. Closing ignores null. */
far_status far_rdma_mailbox_open(far_rdma_domain *domain, far_rdma_connection *connection,
                                 far_rdma_mailbox **mailbox);
void far_rdma_mailbox_close(far_rdma_mailbox *mailbox);

far_status far_rdma_mailbox_send(far_rdma_mailbox *mailbox, unsigned slot, size_t length);

/* Takes work of the mailbox that is done. Returns the buffer of a message that has come, to be
 * posted again once it is read, or null for a send. */
far_rdma_buffer *far_rdma_mailbox_take(far_rdma_mailbox *mailbox, far_rdma_work *work);
far_status far_rdma_mailbox_post(far_rdma_mailbox *mailbox, far_rdma_buffer *buffer);

static inline far_reader far_rdma_buffer_reader(const far_rdma_buffer *buffer)
{
    return (far_reader){buffer->bytes, far_min(buffer->work.received, FAR_RDMA_SLOT_BYTES), false};
}

#endif
