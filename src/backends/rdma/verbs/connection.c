/* A connection is a few reliable queue pairs that share one completion queue. The first takes
 * urgent work and messages. The others take bulk work, since one queue pair has too few reads in
 * flight to fill a fast link, and uses only one member of a bond.
 *
 * Each end tells the other its GID (16), LID (2), MTU (1), how many reads it serves at a time (1),
 * how many queue pairs it has (1), and the number (3) and first sequence number (3) of each. */
#include "backends/rdma/verbs/verbs.h"

#include <farcopy/backend/crypto.h>

#include <errno.h>
#include <stdlib.h>

enum {
    MOST_READS = 64,
    RETRIES = 6, /* Some providers take 7 for no limit. */
    RNR_RETRIES = 6,
    RNR_TIMER = 12, /* 0.64 ms; a receive is posted before any message can need it */
    HOP_LIMIT = 64,
    POSTED_AT_ONCE = 32,
    SMALL_MTU = IBV_MTU_1024, /* fits the usual 1,500 bytes of Ethernet */
};

struct queue_pair {
    struct ibv_qp *qp;
    uint32_t sequence;
    uint32_t room; /* free entries in its send queue */
};

struct far_rdma_connection {
    far_verbs_port *port;
    far_verbs_path path;
    struct ibv_cq *completions; /* null if it only serves a peer's card */
    unsigned count;
    unsigned turn;
    struct queue_pair pairs[FAR_VERBS_MOST_QPS];
};

struct endpoint {
    union ibv_gid gid;
    uint16_t lid;
    unsigned mtu;
    unsigned reads;
    unsigned count;
    uint32_t numbers[FAR_VERBS_MOST_QPS];
    uint32_t sequences[FAR_VERBS_MOST_QPS];
};

/* ---- Creating ---- */

static uint8_t reads_served(const far_verbs_port *port)
{
    return (uint8_t)far_min((uint64_t)port->card.max_qp_rd_atom, MOST_READS);
}

static uint32_t depth_of(unsigned index, bool posts, bool messages)
{
    if (!posts || messages)
        return posts ? FAR_RDMA_MESSAGE_SLOTS + 1 : 1;
    return index ? FAR_RDMA_MOST_REQUESTS : FAR_RDMA_MOST_REQUESTS / 4;
}

static far_status add_pair(far_rdma_connection *connection, uint32_t depth, bool messages)
{
    far_verbs_port *port = connection->port;
    struct queue_pair *pair = &connection->pairs[connection->count];
    struct ibv_cq *completions = connection->completions ? connection->completions : port->idle_cq;
    struct ibv_qp_init_attr shape = {.send_cq = completions,
                                     .recv_cq = completions,
                                     .cap = {.max_send_wr = depth,
                                             .max_recv_wr = messages ? FAR_RDMA_MESSAGE_SLOTS : 1,
                                             .max_send_sge = 1,
                                             .max_recv_sge = 1},
                                     .qp_type = IBV_QPT_RC};
    FAR_TRY(far_random(&pair->sequence, sizeof pair->sequence));
    pair->sequence &= 0xffffff;
    pair->room = depth;
    if (!(pair->qp = far_verbs.create_qp(port->domain, &shape)))
        return far_verbs_fail_to_lock(errno, "ibv_create_qp", port);
    connection->count++;
    return FAR_OK;
}

static void write_endpoint(const far_rdma_connection *connection, far_writer *ours)
{
    far_write_bytes(ours, connection->path.gid.raw, sizeof connection->path.gid.raw);
    far_write_number(ours, connection->path.lid, 2);
    far_write_number(ours, connection->path.mtu, 1);
    far_write_number(ours, reads_served(connection->port), 1);
    far_write_number(ours, connection->count, 1);
    for (unsigned i = 0; i < connection->count; i++) {
        far_write_number(ours, connection->pairs[i].qp->qp_num, 3);
        far_write_number(ours, connection->pairs[i].sequence, 3);
    }
}

static far_status create_end(far_verbs_port *port, const far_rdma_shape *shape, unsigned count,
                             bool posts, far_writer *ours, far_rdma_connection **made)
{
    far_rdma_connection *connection = *made = calloc(1, sizeof *connection);
    if (!connection)
        return FAR_FAIL_MEMORY("a connection");
    connection->port = port;
    far_lock(&port->lock);
    connection->path = port->path;
    far_unlock(&port->lock);
    if (shape->small_packets)
        connection->path.mtu = (enum ibv_mtu)far_min(connection->path.mtu, SMALL_MTU);

    /* An error completes every request, signalled or not. */
    uint32_t entries = shape->messages ? FAR_RDMA_MESSAGE_SLOTS : 0;
    for (unsigned i = 0; i < count; i++)
        entries += depth_of(i, posts, shape->messages);
    if (posts && !(connection->completions = far_verbs.create_cq(port->context, (int)entries,
                                                                 shape->wake, port->channel, 0)))
        return far_verbs_fail_to_lock(errno, "ibv_create_cq", port);
    for (unsigned i = 0; i < count; i++)
        FAR_TRY(add_pair(connection, depth_of(i, posts, shape->messages), shape->messages));
    write_endpoint(connection, ours);
    return FAR_OK;
}

bool far_verbs_destroy(far_rdma_connection *connection, bool drained)
{
    (void)drained;
    for (unsigned i = 0; i < connection->count; i++) {
        int error = far_verbs.destroy_qp(connection->pairs[i].qp);
        if (error) /* this fails only once the device itself is gone */
            far_log(FAR_LOG_ERROR, "rdma: ibv_destroy_qp gave errno %d", error);
    }
    if (connection->completions)
        (void)far_verbs.destroy_cq(connection->completions); /* closing the device frees it too */
    free(connection);
    return true;
}

/* ---- Connecting ---- */

static far_status read_endpoint(far_reader theirs, struct endpoint *endpoint)
{
    const uint8_t *gid = far_read_bytes(&theirs, sizeof endpoint->gid.raw);
    endpoint->lid = (uint16_t)far_read_number(&theirs, 2);
    endpoint->mtu = (unsigned)far_read_number(&theirs, 1);
    endpoint->reads = (unsigned)far_read_number(&theirs, 1);
    endpoint->count = (unsigned)far_read_number(&theirs, 1);
    for (unsigned i = 0; i < endpoint->count && i < FAR_VERBS_MOST_QPS; i++) {
        endpoint->numbers[i] = (uint32_t)far_read_number(&theirs, 3);
        endpoint->sequences[i] = (uint32_t)far_read_number(&theirs, 3);
    }
    if (!gid || theirs.failed || endpoint->mtu < IBV_MTU_256 || endpoint->mtu > IBV_MTU_4096 ||
        !endpoint->reads || !endpoint->count || endpoint->count > FAR_VERBS_MOST_QPS)
        return FAR_FAIL(FAR_ERR_PROTOCOL, "the peer's queue pairs are described wrongly");
    memcpy(endpoint->gid.raw, gid, sizeof endpoint->gid.raw);
    return FAR_OK;
}

/* A card waits 4.096 us * 2^n for each try. This gives the largest n whose tries fit the time. */
static uint8_t ack_timeout_for(uint64_t time)
{
    uint8_t exponent = 1;
    while ((RETRIES + 1) * (UINT64_C(4096) << (exponent + 1)) <= time)
        exponent++;
    return exponent;
}

/* On RoCE the move to ready-to-receive resolves the peer's address, which may take a second. */
static far_status connect_pairs(far_rdma_connection *connection, const struct endpoint *theirs,
                                unsigned access)
{
    static const struct {
        enum ibv_qp_state state;
        int fields;
    } steps[] = {
        {IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS},
        {IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                          IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER},
        {IBV_QPS_RTS, IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                          IBV_QP_MAX_QP_RD_ATOMIC},
    };
    const far_verbs_port *port = connection->port;
    const far_verbs_path *path = &connection->path;
    struct ibv_qp_attr settings = {
        .port_num = port->number,
        .pkey_index = path->pkey_index,
        .qp_access_flags = access,
        .path_mtu = (enum ibv_mtu)far_min(path->mtu, theirs->mtu),
        .max_dest_rd_atomic = reads_served(port),
        .max_rd_atomic = (uint8_t)far_min((uint64_t)port->card.max_qp_init_rd_atom, theirs->reads),
        .min_rnr_timer = RNR_TIMER,
        .timeout = ack_timeout_for(port->base.timeout),
        .retry_cnt = RETRIES,
        .rnr_retry = RNR_RETRIES,
        .ah_attr = {.dlid = theirs->lid,
                    .sl = (uint8_t)far_or_zero(port->settings->rdma_service_level),
                    .port_num = port->number,
                    .is_global = path->global,
                    .grh = {.dgid = theirs->gid,
                            .sgid_index = path->gid_index,
                            .hop_limit = HOP_LIMIT,
                            .traffic_class = path->traffic_class}}};
    for (unsigned i = 0; i < connection->count; i++)
        for (size_t step = 0; step < FAR_COUNT(steps); step++) {
            settings.qp_state = steps[step].state;
            settings.dest_qp_num = theirs->numbers[i];
            settings.rq_psn = theirs->sequences[i];
            settings.sq_psn = connection->pairs[i].sequence;
            int error = far_verbs.modify_qp(connection->pairs[i].qp, &settings,
                                            IBV_QP_STATE | steps[step].fields);
            if (error)
                return far_verbs_fail(error, "ibv_modify_qp", port->base.address.name);
        }
    return FAR_OK;
}

/* The owner makes as many queue pairs as the initiator has, and posts only to answer messages. */
far_status far_verbs_create(far_rdma_port *base, const far_rdma_shape *shape,
                            const far_reader *theirs, far_writer *ours,
                            far_rdma_connection **connection)
{
    far_verbs_port *port = far_verbs_port_of(base);
    unsigned bulk = shape->messages ? 0 : (unsigned)port->options[FAR_VERBS_QUEUE_PAIRS].number;
    if (!theirs)
        return create_end(port, shape, 1 + bulk, true, ours, connection);
    struct endpoint endpoint;
    FAR_TRY(read_endpoint(*theirs, &endpoint));
    FAR_TRY(create_end(port, shape, shape->messages ? 1 : endpoint.count, shape->messages, ours,
                       connection));
    return connect_pairs(*connection, &endpoint, IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE);
}

far_status far_verbs_connect(far_rdma_connection *connection, far_reader theirs)
{
    struct endpoint endpoint;
    FAR_TRY(read_endpoint(theirs, &endpoint));
    if (endpoint.count != connection->count)
        return FAR_FAIL(FAR_ERR_PROTOCOL, "the peer has made another number of queue pairs");
    return connect_pairs(connection, &endpoint, 0);
}

/* ---- Posting ---- */

static struct ibv_sge local_piece(const far_rdma_request *request)
{
    return (struct ibv_sge){request->local.address, request->length, (uint32_t)request->local.key};
}

/* Takes the bulk queue pairs in turn, and passes over those that lack room. */
static struct queue_pair *choose_pair(far_rdma_connection *connection, const far_rdma_work *work)
{
    uint32_t needed = work->count + work->flushes;
    if (work->urgent)
        return connection->pairs[0].room >= needed ? &connection->pairs[0] : NULL;
    for (unsigned tried = 1; tried < connection->count; tried++) {
        connection->turn = connection->turn + 1 < connection->count ? connection->turn + 1 : 1;
        if (connection->pairs[connection->turn].room >= needed)
            return &connection->pairs[connection->turn];
    }
    return NULL;
}

/* Only the last request is signalled, and its completion stands for all before it. */
static int post_chain(struct ibv_qp *qp, far_rdma_work *work)
{
    static const enum ibv_wr_opcode opcodes[] = {[FAR_RDMA_READ] = IBV_WR_RDMA_READ,
                                                 [FAR_RDMA_WRITE] = IBV_WR_RDMA_WRITE,
                                                 [FAR_RDMA_SEND] = IBV_WR_SEND};
    struct ibv_send_wr chain[POSTED_AT_ONCE];
    struct ibv_sge pieces[POSTED_AT_ONCE];
    const enum ibv_wr_opcode opcode = opcodes[work->verb];
    /* A read waits for the writes before it by itself, but a write needs a fence to wait for reads.
     */
    const enum ibv_wr_opcode flush_opcode =
        work->verb == FAR_RDMA_READ ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ;
    const unsigned flush_flags = work->verb == FAR_RDMA_READ ? IBV_SEND_FENCE : 0;
    const uint32_t total = work->count + work->flushes;
    int error = 0;
    for (uint32_t done = 0; !error && done < total;) {
        uint32_t count = (uint32_t)far_min(total - done, POSTED_AT_ONCE);
        for (uint32_t i = 0; i < count; i++, done++) {
            const far_rdma_request *request = &work->requests[done];
            struct ibv_send_wr *each = &chain[i];
            pieces[i] = local_piece(request);
            /* The rest of the struct is for other opcodes, and zeroing it would double the cost. */
            each->wr_id = (uintptr_t)work;
            each->next = each + 1;
            each->sg_list = &pieces[i];
            each->num_sge = 1;
            each->opcode = done < work->count ? opcode : flush_opcode;
            each->send_flags = done < work->count ? 0 : flush_flags;
            each->imm_data = 0;
            each->wr.rdma.remote_addr = request->remote.address;
            each->wr.rdma.rkey = (uint32_t)request->remote.key;
        }
        chain[count - 1].next = NULL;
        chain[count - 1].send_flags |= done == total ? IBV_SEND_SIGNALED : 0;
        struct ibv_send_wr *refused;
        error = ibv_post_send(qp, chain, &refused);
    }
    return error;
}

far_status far_verbs_post(far_rdma_connection *connection, far_rdma_work *work)
{
    const char *name = connection->port->base.address.name;
    if (work->verb == FAR_RDMA_RECEIVE) {
        struct ibv_sge piece = local_piece(work->requests);
        struct ibv_recv_wr receive = {.wr_id = (uintptr_t)work, .sg_list = &piece, .num_sge = 1};
        struct ibv_recv_wr *refused;
        int error = ibv_post_recv(connection->pairs[0].qp, &receive, &refused);
        return error ? far_verbs_fail(error, "ibv_post_recv", name) : FAR_OK;
    }
    struct queue_pair *pair = choose_pair(connection, work);
    if (!pair)
        return FAR_PENDING;
    pair->room -= work->count + work->flushes;
    work->scratch[0].pointer = pair;
    int error = post_chain(pair->qp, work);
    return error ? far_verbs_fail(error, "ibv_post_send", name) : FAR_OK;
}

/* ---- Reaping ---- */

static far_rdma_result result_of(enum ibv_wc_status status)
{
    switch (status) {
    case IBV_WC_REM_ACCESS_ERR:
    case IBV_WC_REM_OP_ERR:
    case IBV_WC_REM_INV_REQ_ERR:
        return FAR_RDMA_REFUSED;
    case IBV_WC_LOC_LEN_ERR:
    case IBV_WC_LOC_QP_OP_ERR:
    case IBV_WC_LOC_PROT_ERR:
    case IBV_WC_LOC_ACCESS_ERR:
        return FAR_RDMA_FAULT;
    default:
        return FAR_RDMA_BROKEN;
    }
}

/* A completion queue that cannot be polled ends no more work, so its rail stalls and is replaced.
 */
far_rdma_work *far_verbs_reap(far_rdma_connection *connection)
{
    struct ibv_wc completion;
    if (ibv_poll_cq(connection->completions, 1, &completion) != 1)
        return NULL;
    far_rdma_work *work = far_pointer(completion.wr_id);
    work->result = FAR_RDMA_DONE;
    if (FAR_UNLIKELY(completion.status != IBV_WC_SUCCESS)) {
        work->result = result_of(completion.status);
        (void)far_fail(FAR_ERR_DEVICE, "%s: %s (vendor code 0x%x)",
                       connection->port->base.address.name,
                       far_verbs.wc_status_str(completion.status), completion.vendor_err);
    } else if (work->verb == FAR_RDMA_RECEIVE) {
        work->received = completion.byte_len;
    } else {
        ((struct queue_pair *)work->scratch[0].pointer)->room += work->count + work->flushes;
    }
    return work;
}

void far_verbs_arm(far_rdma_connection *connection)
{
    (void)ibv_req_notify_cq(connection->completions, 0); /* else the rail's tick reaps */
}
