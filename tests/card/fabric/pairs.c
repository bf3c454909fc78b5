/* Making queue pairs, and their state machine. */
#include "fabric.h"

static uint64_t shape_ring(work_ring *ring, uint32_t depth, uint32_t pieces, uint32_t inline_bytes)
{
    uint64_t tail = most(pieces * sizeof(struct ibv_sge), (inline_bytes + 7) / 8 * 8);
    ring->depth = depth;
    ring->stride = (uint32_t)(sizeof(work) + tail);
    return (uint64_t)depth * ring->stride;
}

int pair_create(client *owner, command *message)
{
    const settings *set = &owner->card->set;
    const struct ibv_qp_cap cap = message->create.cap;
    object *domain = object_find(owner, PD, message->handle);
    queue *send_cq = object_find(owner, CQ, message->create.send_cq);
    queue *recv_cq = object_find(owner, CQ, message->create.recv_cq);
    if (!domain || !send_cq || !recv_cq || cap.max_inline_data > set->max_inline ||
        most(cap.max_send_wr, cap.max_recv_wr) > set->max_qp_wr ||
        most(cap.max_send_sge, cap.max_recv_sge) > set->max_sge)
        return EINVAL;
    if (owner->card->counts.queue_pairs >= set->max_qp)
        return ENOMEM;

    qp_page page = {.state = IBV_QPS_RESET};
    uint64_t sends =
        shape_ring(&page.sends, cap.max_send_wr, cap.max_send_sge, cap.max_inline_data);
    uint64_t receives = shape_ring(&page.receives, cap.max_recv_wr, cap.max_recv_sge, 0);
    page.sends.offset = sizeof page - offsetof(qp_page, sends);
    page.receives.offset = sizeof page + sends - offsetof(qp_page, receives);
    pair *made = object_create(owner, QP, sizeof *made, message);
    made->domain = domain;
    made->send_cq = send_cq;
    made->recv_cq = recv_cq;
    made->owner = message->create.owner;
    made->attr.cap = cap;
    domain->users++;
    send_cq->object.users++;
    recv_cq->object.users++;
    made->page = object_place(&made->object, sizeof page + sends + receives, message);
    if (!made->page) {
        object_destroy(&made->object);
        return ENOMEM;
    }
    *made->page = page;
    owner->card->counts.queue_pairs_made++;
    return 0;
}

void pair_release(pair *gone)
{
    if (gone->page)
        pair_halt(gone);
    gone->domain->users--;
    gone->send_cq->object.users--;
    gone->recv_cq->object.users--;
}

/* Linux, qp_state_table in core/verbs.c, for a reliable connection. The fabric has neither
 * alternate paths nor the drained state. */
static bool is_allowed(enum ibv_qp_state from, enum ibv_qp_state to, int mask)
{
    enum {
        LOCAL = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
        RECEIVING = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                    IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
        SENDING = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                  IBV_QP_MAX_QP_RD_ATOMIC,
        RUNNING =
            IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER | IBV_QP_PATH_MIG_STATE,
    };
    static const struct {
        enum ibv_qp_state from, to;
        int required, optional;
    } moves[] = {
        {IBV_QPS_RESET, IBV_QPS_INIT, LOCAL, 0},
        {IBV_QPS_INIT, IBV_QPS_INIT, 0, LOCAL},
        {IBV_QPS_INIT, IBV_QPS_RTR, RECEIVING, IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX},
        {IBV_QPS_RTR, IBV_QPS_RTS, SENDING, RUNNING},
        {IBV_QPS_RTS, IBV_QPS_RTS, 0, RUNNING},
    };
    mask &= ~IBV_QP_STATE;
    for (size_t i = 0; i < COUNT(moves); i++)
        if (moves[i].from == from && moves[i].to == to)
            return (mask & ~moves[i].optional) == moves[i].required;
    return !mask && (to == IBV_QPS_RESET || (to == IBV_QPS_ERR && from != IBV_QPS_RESET));
}

static void take_fields(struct ibv_qp_attr *kept, const struct ibv_qp_attr *given, int mask)
{
#define TAKE(bit, field) (kept->field = mask & (bit) ? given->field : kept->field)
    TAKE(IBV_QP_ACCESS_FLAGS, qp_access_flags);
    TAKE(IBV_QP_PKEY_INDEX, pkey_index);
    TAKE(IBV_QP_PORT, port_num);
    TAKE(IBV_QP_AV, ah_attr);
    TAKE(IBV_QP_PATH_MTU, path_mtu);
    TAKE(IBV_QP_TIMEOUT, timeout);
    TAKE(IBV_QP_RETRY_CNT, retry_cnt);
    TAKE(IBV_QP_RNR_RETRY, rnr_retry);
    TAKE(IBV_QP_RQ_PSN, rq_psn);
    TAKE(IBV_QP_MAX_QP_RD_ATOMIC, max_rd_atomic);
    TAKE(IBV_QP_MIN_RNR_TIMER, min_rnr_timer);
    TAKE(IBV_QP_SQ_PSN, sq_psn);
    TAKE(IBV_QP_MAX_DEST_RD_ATOMIC, max_dest_rd_atomic);
    TAKE(IBV_QP_DEST_QPN, dest_qp_num);
#undef TAKE
    kept->rq_psn &= 0xffffff; /* _ib_modify_qp cuts these two, and refuses neither. */
    kept->sq_psn &= 0xffffff;
}

/* The limits of mlx5_ib_modify_qp, and the widths that the specification gives the fields. */
static bool is_in_range(const card *self, const struct ibv_qp_attr *attr, int mask)
{
    return attr->port_num == 1 && attr->pkey_index < self->view.port.pkey_tbl_len &&
           most(attr->max_rd_atomic, attr->max_dest_rd_atomic) <= self->set.max_rd_atom &&
           most(attr->timeout, attr->min_rnr_timer) < 32 &&
           most(attr->retry_cnt, attr->rnr_retry) < 8 && attr->dest_qp_num < 1 << 24 &&
           attr->ah_attr.sl < 16 &&
           (!(mask & IBV_QP_PATH_MTU) ||
            (attr->path_mtu >= IBV_MTU_256 && attr->path_mtu <= IBV_MTU_4096));
}

/* Linux, rdma_check_ah_attr and ib_resolve_unicast_gid_dmac: RoCE needs a global route, from a GID
 * that exists, to one of the same IP version. The kernel then waits a second for the neighbour's
 * answer (rdma_addr_find_l2_eth_by_grh). InfiniBand asks nobody. */
static int resolve(pair *self, uint64_t *delay)
{
    static const uint8_t ipv4[12] = {[10] = 0xff, 0xff};
    const card *local = card_of(self);
    const struct ibv_ah_attr *path = &self->attr.ah_attr;
    unsigned index = path->is_global ? path->grh.sgid_index : 0;
    if (path->port_num != self->attr.port_num || index >= GIDS ||
        (!path->is_global && !model->infiniband))
        return EINVAL;
    self->source = local->view.gids[index];
    self->source_lid = local->view.port.lid;
    if (!self->source.port_num)
        return ENODATA;
    if (model->infiniband)
        return 0;
    if (!memcmp(self->source.gid.raw, ipv4, sizeof ipv4) !=
        !memcmp(path->grh.dgid.raw, ipv4, sizeof ipv4))
        return EINVAL;
    if (card_reached(self))
        return 0;
    *delay = NANOSECONDS / local->set.hurry;
    return ETIMEDOUT;
}

/* ibv_modify_qp(3): a call that fails changes nothing. */
int pair_modify(pair *self, command *message)
{
    int mask = message->modify.mask;
    enum ibv_qp_state from = self->page->state;
    enum ibv_qp_state to = mask & IBV_QP_STATE ? message->modify.attr.qp_state : from;
    if (!is_allowed(from, to, mask))
        return EINVAL;
    if (to == IBV_QPS_ERR) {
        pair_fail(self);
        return 0;
    }
    if (to == IBV_QPS_RESET) {
        pair_halt(self);
        self->attr = (struct ibv_qp_attr){.cap = self->attr.cap};
        return 0;
    }
    pair changed = *self;
    take_fields(&changed.attr, &message->modify.attr, mask);
    if (!is_in_range(card_of(self), &changed.attr, mask))
        return EINVAL;
    int error = mask & IBV_QP_AV ? resolve(&changed, &message->delay) : 0;
    if (error)
        return error;
    *self = changed;
    self->page->state = to;
    if (to == IBV_QPS_RTS)
        card_of(self)->view.facts.connected = self->attr;
    return 0;
}
