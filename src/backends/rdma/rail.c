/* A rail connects, probes its path, and reaps completions. After any error both of its queue pairs
 * are replaced. */
#include "backends/rdma/link.h"

#include <errno.h>
#include <stdio.h>

#define FIRST_BACKOFF (250 * FAR_MILLISECOND)
#define MAX_BACKOFF (4 * FAR_SECOND)

enum {
    BULK_DEPTH = 2048,
    URGENT_DEPTH = 256,
    REAPED_AT_ONCE = 32,
    PROBE_ID = FAR_RDMA_QPS_PER_RAIL, /* other requests carry their queue pair's index */
};

bool far_rdma_rail_has_posted(const far_rdma_rail *rail)
{
    return !far_dlist_empty(&rail->queues[0].posted) || !far_dlist_empty(&rail->queues[1].posted);
}

static bool expects_completion(const far_rdma_rail *rail)
{
    return rail->state == FAR_RDMA_RAIL_PROBING || far_rdma_rail_has_posted(rail);
}

/* ---- Stopping ---- */

static void destroy_qps(far_rdma_rail *rail)
{
    struct ibv_wc stale[REAPED_AT_ONCE];
    for (size_t i = 0; i < FAR_RDMA_QPS_PER_RAIL; i++)
        far_rdma_qp_destroy(&rail->queues[i].qp);
    while (rail->completions && ibv_poll_cq(rail->completions, REAPED_AT_ONCE, stale) > 0)
        continue;
    rail->state = FAR_RDMA_RAIL_CLOSED;
}

void far_rdma_rail_reset(far_rdma_rail *rail)
{
    far_rdma_link *link = rail->link;
    destroy_qps(rail);
    uint64_t fence = FAR_RDMA_NEVER;
    if (link->state == FAR_RDMA_LINK_OPEN) {
        fence = far_rdma_send_request(
            link, (far_rdma_message){.kind = FAR_RDMA_DISCONNECT, .words = {rail->index}});
        far_rdma_schedule_tick(link, rail->retry_at);
    }
    for (size_t i = 0; i < FAR_RDMA_QPS_PER_RAIL; i++)
        FAR_DLIST_EACH (node, &rail->queues[i].posted)
            far_rdma_op_interrupted(link, far_rdma_op_at(node), fence);
}

void far_rdma_rail_fail(far_rdma_rail *rail)
{
    far_rdma_link *link = rail->link;
    far_log(rail->failed ? FAR_LOG_DEBUG : FAR_LOG_WARN, "rdma: the rail %s>%s to '%s' is down: %s",
            rail->port->address.name, link->remote_ports[rail->remote_port].name,
            far_link_identity(link->core)->name, far_last_error());
    rail->pause = rail->failed ? far_min(2 * rail->pause, MAX_BACKOFF) : FIRST_BACKOFF;
    rail->failed_at = far_now();
    rail->retry_at = rail->failed_at + rail->pause;
    rail->failed = true;
    rail->up = false;
    far_rdma_rail_reset(rail);
    far_rdma_routes_update(link);
}

void far_rdma_rail_release(far_rdma_rail *rail)
{
    far_rdma_rail_reset(rail);
    if (rail->completions)
        (void)far_verbs.destroy_cq(rail->completions); /* its events were all acknowledged */
    rail->completions = NULL;
    rail->armed = rail->up = rail->failed = false;
    rail->retry_at = 0;
}

/* ---- Connecting ---- */

static far_status begin_connecting(far_rdma_rail *rail)
{
    far_rdma_port *port = rail->port;
    if (!rail->completions) /* an error completes every request, signalled or not */
        rail->completions =
            far_verbs.create_cq(port->context, BULK_DEPTH + URGENT_DEPTH, rail, port->channel, 0);
    if (!rail->completions)
        return far_verbs_fail(errno, "ibv_create_cq", port->address.name);

    uint8_t address[FAR_RDMA_ADDRESS_BYTES];
    far_rdma_address_write(&(far_writer){.buffer = address, .capacity = sizeof address},
                           &port->address);
    far_rdma_message request = {.kind = FAR_RDMA_CONNECT,
                                .words = {rail->index, rail->remote_port},
                                .tail = address,
                                .tail_length = sizeof address};
    for (size_t i = 0; i < FAR_RDMA_QPS_PER_RAIL; i++) {
        far_rdma_queue *queue = &rail->queues[i];
        queue->room = i ? URGENT_DEPTH : (uint32_t)far_min(BULK_DEPTH, port->depth);
        FAR_TRY(
            far_rdma_qp_create(port, rail->completions, queue->room, &queue->qp, &queue->qp_info));
        request.words[2 + i] = far_rdma_qp_info_pack(queue->qp_info);
    }
    rail->connect_id = far_rdma_send_request(rail->link, request);
    rail->state = FAR_RDMA_RAIL_CONNECTING;
    return FAR_OK;
}

static far_status probe(far_rdma_rail *rail, const far_rdma_message *answer)
{
    FAR_TRY(far_rdma_answer_status(answer));
    for (size_t i = 0; i < FAR_RDMA_QPS_PER_RAIL; i++)
        FAR_TRY(far_rdma_qp_connect(rail->port, rail->queues[i].qp, rail->queues[i].qp_info,
                                    &rail->link->remote_ports[rail->remote_port],
                                    far_rdma_qp_info_unpack(answer->words[2 + i]), 0));
    rail->sink_address = answer->words[4];
    rail->sink_key = (uint32_t)answer->words[5];
    struct ibv_send_wr *refused;
    struct ibv_send_wr empty_write = {.wr_id = PROBE_ID,
                                      .opcode = IBV_WR_RDMA_WRITE,
                                      .send_flags = IBV_SEND_SIGNALED,
                                      .wr.rdma = {rail->sink_address, rail->sink_key}};
    rail->state = FAR_RDMA_RAIL_PROBING;
    rail->moved_at = far_now();
    far_rdma_schedule_tick(rail->link, rail->moved_at + FAR_RDMA_STALL_TIMEOUT);
    int error = ibv_post_send(rail->queues[0].qp, &empty_write, &refused);
    return error ? far_verbs_fail(error, "ibv_post_send", rail->port->address.name) : FAR_OK;
}

void far_rdma_rail_connected(far_rdma_rail *rail, const far_rdma_message *answer)
{
    if (rail->state == FAR_RDMA_RAIL_CONNECTING && rail->connect_id == answer->id &&
        probe(rail, answer) != FAR_OK)
        far_rdma_rail_fail(rail);
}

/* A rail that is down is tried again only while there is work for the link. */
void far_rdma_rail_tick(far_rdma_rail *rail, uint64_t now)
{
    far_rdma_link *link = rail->link;
    if (expects_completion(rail) && now >= rail->moved_at + FAR_RDMA_STALL_TIMEOUT &&
        !far_rdma_rail_reap(rail)) {
        (void)far_fail(FAR_ERR_TIMEOUT, "nothing completes");
        far_rdma_rail_fail(rail);
    }
    if (expects_completion(rail))
        far_rdma_schedule_tick(link, rail->moved_at + FAR_RDMA_STALL_TIMEOUT);
    if (rail->state != FAR_RDMA_RAIL_CLOSED)
        return;
    if (now >= rail->retry_at && begin_connecting(rail) != FAR_OK)
        far_rdma_rail_fail(rail);
    if (now < rail->retry_at && far_rdma_is_busy(link))
        far_rdma_schedule_tick(link, rail->retry_at);
}

/* ---- Completions ---- */

static void handle_error(far_rdma_rail *rail, far_rdma_op *op, enum ibv_wc_status error)
{
    (void)far_fail(FAR_ERR_DEVICE, "%s: %s", rail->port->address.name,
                   far_verbs.wc_status_str(error));
    if (op && (error == IBV_WC_REM_ACCESS_ERR || error == IBV_WC_REM_OP_ERR)) {
        op->refused = true;
        far_rdma_rail_reset(rail);
    } else {
        far_rdma_rail_fail(rail);
    }
}

/* Returns false if it has destroyed the queue pairs, which voids the completions after this one. */
static bool handle_completion(far_rdma_rail *rail, const struct ibv_wc *completion)
{
    far_rdma_queue *queue = completion->wr_id == PROBE_ID ? NULL : &rail->queues[completion->wr_id];
    far_rdma_op *op =
        queue && !far_dlist_empty(&queue->posted) ? far_rdma_op_at(queue->posted.next) : NULL;
    if (completion->status != IBV_WC_SUCCESS) {
        handle_error(rail, op, completion->status);
        return false;
    }
    if (op) {
        queue->room += op->requests;
        far_rdma_op_completed(rail->link, op);
    } else if (rail->state == FAR_RDMA_RAIL_PROBING) {
        rail->latency = far_now() - rail->moved_at;
        rail->state = FAR_RDMA_RAIL_READY;
        rail->up = true;
        rail->failed = false;
        far_rdma_routes_update(rail->link);
    }
    return true;
}

bool far_rdma_rail_reap(far_rdma_rail *rail)
{
    bool any = false;
    for (int count = REAPED_AT_ONCE; count == REAPED_AT_ONCE && expects_completion(rail);) {
        struct ibv_wc completions[REAPED_AT_ONCE];
        count = ibv_poll_cq(rail->completions, REAPED_AT_ONCE, completions);
        if (count < 0) {
            (void)far_verbs_fail(EIO, "ibv_poll_cq", rail->port->address.name);
            far_rdma_rail_fail(rail);
        }
        for (int i = 0; i < count && handle_completion(rail, &completions[i]); i++)
            continue;
        any |= count != 0;
    }
    if (any)
        rail->moved_at = far_now();
    return any;
}

/* A completion that came before the arming raises no event, so it is reaped here. */
bool far_rdma_rail_arm(far_rdma_rail *rail)
{
    if (rail->armed || !expects_completion(rail))
        return false;
    rail->armed = ibv_req_notify_cq(rail->completions, 0) == 0; /* else the tick reaps */
    return far_rdma_rail_reap(rail);
}

void far_rdma_on_completions(far_watch *watch, uint32_t events)
{
    (void)events;
    far_rdma_port *port = FAR_CONTAINER(watch, far_rdma_port, watch);
    struct ibv_cq *completions;
    void *context;
    if (far_verbs.get_cq_event(port->channel, &completions, &context) != 0)
        return;
    far_verbs.ack_cq_events(completions, 1);
    far_rdma_rail *rail = context;
    far_lock(&rail->link->lock);
    rail->armed = false;
    far_rdma_rail_reap(rail);
    far_rdma_unlock(rail->link);
}
