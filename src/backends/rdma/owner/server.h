/* The owner's end of a rail. Only the agent's loop uses it, except for the task that connects or
 * closes it, which has it alone while `working` is set. */
#ifndef FAR_RDMA_OWNER_SERVER_H
#define FAR_RDMA_OWNER_SERVER_H

#include "backends/rdma/mailbox.h"

#include <farcopy/backend/staging.h>

/* A staging buffer that the initiator fills or empties for one chunk at a time. */
typedef struct far_rdma_lease {
    struct far_rdma_server *server;
    uint64_t number; /* of the latest lease */
    enum {
        FAR_RDMA_LEASE_ENDED, /* the buffer may stay for the next lease */
        FAR_RDMA_LEASE_WAITING,
        FAR_RDMA_LEASE_GRANTED,
        FAR_RDMA_LEASE_SCATTERED,
    } state;
    uint64_t used_at;

    /* Another thread registers the buffer, frees it or copies while `working` is set. */
    atomic_bool working;
    far_task task;
    far_stage *stage;
    far_rdma_memory memory;
    far_region_table entered;
    far_error outcome;
} far_rdma_lease;

typedef enum far_rdma_server_state {
    FAR_RDMA_SERVER_CLOSED,
    FAR_RDMA_SERVER_OPEN, /* or opening, or with an `outcome` that is an error */
    FAR_RDMA_SERVER_DRAINING,
    FAR_RDMA_SERVER_CLOSING,
} far_rdma_server_state;

typedef struct far_rdma_server {
    far_rdma *rdma;
    far_session *session;
    uint64_t attempt;
    far_rdma_server_state state;
    atomic_bool working;
    far_task task;

    far_rdma_domain *domain;
    uint32_t moves; /* of the port, when it connected */
    far_rdma_shape shape;
    far_rdma_connection *connection;
    bool drained;
    far_error outcome;
    uint8_t theirs[FAR_RDMA_ENDPOINT_BYTES];
    size_t their_length;
    uint8_t ours[FAR_RDMA_ENDPOINT_BYTES];
    size_t our_length;

    /* For messages. */
    far_rdma_mailbox *mailbox;
    far_task wake;
    bool serving;
    far_rdma_buffer *unserved[FAR_RDMA_MESSAGE_SLOTS]; /* oldest first */
    size_t unserved_count;
    uint64_t served_at;
    uint64_t draining_since;
    uint8_t *kept_replies; /* of the attempt `kept_attempt`, for the answer to its disconnect */
    size_t kept_length;
    uint64_t kept_attempt;

    /* For staging. */
    far_rdma_lease *leases; /* FAR_RDMA_LEASE_SLOTS of them, from the first request on */
    far_task lease_check;
    uint64_t yields_until; /* having given a buffer up, it lets other rails go first */
} far_rdma_server;

/* messages.c. Draining gives FAR_PENDING while replies are still on their way out, and then keeps
 * them. */
void far_rdma_server_on_messages(far_task *task);
far_status far_rdma_server_drain_messages(far_rdma_server *server);

/* leases.c. Stopping gives FAR_PENDING while another thread works on a lease. The buffers are then
 * freed by a thread that may block. */
far_status far_rdma_leases_serve(far_rdma_server *server, far_rdma_kind kind, far_reader *request,
                                 far_writer *reply);
far_status far_rdma_leases_stop(far_rdma_server *server);
void far_rdma_leases_free(far_rdma_server *server);

static inline far_status far_rdma_malformed(void)
{
    return FAR_FAIL(FAR_ERR_PROTOCOL, "a request for RDMA is malformed");
}

#endif
