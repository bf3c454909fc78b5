/* Queue pairs, and posting to them. The errors of posting are those of providers/mlx5/qp.c, and of
 * the InfiniBand specification (11.4.1) where that provider leaves a mistake undefined. */
#include "library.h"

_Atomic unsigned messages_posted;

/* Linux, hw/mlx5/qp.c: the queues are the process's own memory, which ib_umem_get pins. */
static uint64_t locked_by(const struct ibv_qp_init_attr *shape)
{
    return UINT64_C(64) * shape->cap.max_send_wr + UINT64_C(16) * shape->cap.max_recv_wr;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr)
{
    const struct ibv_qp_init_attr *shape = qp_init_attr;
    if (shape->qp_type != IBV_QPT_RC)
        return refuse(NULL, EOPNOTSUPP);
    if (!shape->send_cq || !shape->recv_cq || shape->srq)
        return refuse(NULL, EINVAL);
    int error = lock_memory(pd->context, locked_by(shape));
    if (error)
        return refuse(NULL, error);
    user_qp *made = malloc(sizeof *made);
    command message = {
        .verb = CREATE_QP,
        .handle = pd->handle,
        .create = {shape->cap, shape->send_cq->handle, shape->recv_cq->handle, made}};
    if (!made || device_call(pd->context, &message, NULL)) {
        unlock_memory(locked_by(shape));
        return refuse(made, errno);
    }
    qp_page *page = (qp_page *)(device_of(pd->context)->arena + message.place);
    *made = (user_qp){.qp = {.context = pd->context,
                             .qp_context = shape->qp_context,
                             .pd = pd,
                             .send_cq = shape->send_cq,
                             .recv_cq = shape->recv_cq,
                             .handle = message.handle,
                             .qp_num = message.handle,
                             .qp_type = IBV_QPT_RC},
                      .page = page,
                      .shape = *shape,
                      .sends = {.lock = PTHREAD_MUTEX_INITIALIZER, .ring = &page->sends},
                      .receives = {.lock = PTHREAD_MUTEX_INITIALIZER, .ring = &page->receives}};
    source_add(pd->context, &made->source, message.handle, made);
    return &made->qp;
}

static void forget_work(user_qp *self)
{
    cq_forget(self->qp.send_cq, self);
    cq_forget(self->qp.recv_cq, self);
    self->sends.polled = self->sends.posted;
    self->receives.polled = self->receives.posted;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask)
{
    command message = {.verb = MODIFY_QP, .handle = qp->handle, .modify = {*attr, attr_mask}};
    int error = device_call(qp->context, &message, NULL);
    if (error || !(attr_mask & IBV_QP_STATE))
        return error;
    qp->state = attr->qp_state;
    if (qp->state == IBV_QPS_RESET)
        forget_work((user_qp *)qp);
    return 0;
}

int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask,
                 struct ibv_qp_init_attr *init_attr)
{
    command message = {.verb = QUERY_QP, .handle = qp->handle};
    int error = device_call(qp->context, &message, NULL);
    *attr = message.modify.attr;
    *init_attr = ((user_qp *)qp)->shape;
    if (!error && attr_mask & IBV_QP_STATE)
        qp->state = attr->qp_state;
    return error;
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
    int error = device_destroy(qp->context, qp->handle);
    if (error)
        return error;
    forget_work((user_qp *)qp);
    unlock_memory(locked_by(&((user_qp *)qp)->shape));
    source_remove(qp->context, &((user_qp *)qp)->source);
    free(qp);
    return 0;
}

int ibv_query_qp_data_in_order(struct ibv_qp *qp, enum ibv_wr_opcode op, uint32_t flags)
{
    (void)qp, (void)op, (void)flags;
    return 0;
}

/* libibverbs/verbs.c gives null for a queue pair that was not made for the ibv_wr_* calls. */
struct ibv_qp_ex *ibv_qp_to_qp_ex(struct ibv_qp *qp)
{
    (void)qp;
    return NULL;
}

/* ---- Posting ------------------------------------------------------------------------------- */

static void ring_doorbell(user_qp *self)
{
    if (!atomic_exchange(&self->page->rung, true))
        device_signal(self->qp.context, DOORBELL, self->qp.handle);
}

static uint64_t total_length(const struct ibv_sge *pieces, int count)
{
    uint64_t length = 0;
    for (int i = 0; i < count; i++)
        length += pieces[i].length;
    return length;
}

static bool is_full(user_queue *queue, uint32_t depth)
{
    return queue->posted - queue->polled >= depth;
}

static uint64_t take_serial(user_queue *queue)
{
    uint64_t serial = atomic_load_explicit(&queue->posted, memory_order_relaxed) + 1;
    atomic_store_explicit(&queue->posted, serial, memory_order_release);
    return serial;
}

/* ibv_post_send(3): only a send or a write can be inline, and other requests ignore the flag. */
static bool is_inline(const struct ibv_send_wr *request)
{
    return request->send_flags & IBV_SEND_INLINE &&
           (request->opcode < IBV_WR_RDMA_READ || request->opcode == IBV_WR_SEND_WITH_INV);
}

static int check_send(user_qp *self, const struct ibv_send_wr *request)
{
    const struct ibv_qp_cap *cap = &self->shape.cap;
    const card_view *view = &device_of(self->qp.context)->view;
    bool atomic = request->opcode == IBV_WR_ATOMIC_CMP_AND_SWP ||
                  request->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
    if (self->page->state < IBV_QPS_RTS || (unsigned)request->opcode >= CARD_OPCODES)
        return EINVAL;
    if (is_full(&self->sends, cap->max_send_wr) || (uint32_t)request->num_sge > cap->max_send_sge ||
        (is_inline(request) &&
         total_length(request->sg_list, request->num_sge) > cap->max_inline_data))
        return ENOMEM;
    if ((atomic && view->device.atomic_cap == IBV_ATOMIC_NONE) ||
        (request->opcode == IBV_WR_BIND_MW && request->bind_mw.bind_info.length > view->max_window))
        return EOPNOTSUPP;
    return 0;
}

static void describe_target(work *slot, const struct ibv_send_wr *request)
{
    const struct ibv_mw_bind_info *bind = &request->bind_mw.bind_info;
    switch (request->opcode) {
    case IBV_WR_ATOMIC_CMP_AND_SWP:
    case IBV_WR_ATOMIC_FETCH_AND_ADD:
        slot->remote = request->wr.atomic.remote_addr;
        slot->rkey = request->wr.atomic.rkey;
        slot->compare_add = request->wr.atomic.compare_add;
        slot->swap = request->wr.atomic.swap;
        break;
    case IBV_WR_BIND_MW:
        slot->remote = bind->addr;
        slot->length = bind->length;
        slot->rkey = request->bind_mw.rkey;
        slot->bind.window = request->bind_mw.mw->handle;
        slot->bind.region = bind->mr ? bind->mr->handle : 0;
        slot->bind.access = bind->mw_access_flags;
        break;
    default:
        slot->remote = request->wr.rdma.remote_addr;
        slot->rkey = request->wr.rdma.rkey;
    }
}

static void write_send(user_qp *self, const struct ibv_send_wr *request, unsigned flags)
{
    work *slot = work_at(self->sends.ring, self->sends.ring->posted);
    *slot = (work){.id = request->wr_id,
                   .serial = take_serial(&self->sends),
                   .length = total_length(request->sg_list, request->num_sge),
                   .immediate = request->imm_data,
                   .opcode = request->opcode,
                   .flags = is_inline(request) ? flags : flags & ~(unsigned)IBV_SEND_INLINE,
                   .count = request->num_sge};
    describe_target(slot, request);
    char *bytes = (char *)slot->pieces;
    for (int i = 0; i < request->num_sge; i++) {
        const struct ibv_sge *piece = &request->sg_list[i];
        if (!is_inline(request))
            slot->pieces[i] = *piece;
        else if (piece->length) /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
            bytes = mempcpy(bytes, (void *)(uintptr_t)piece->addr, piece->length);
    }
    if (request->opcode != IBV_WR_RDMA_WRITE && request->opcode != IBV_WR_RDMA_READ)
        messages_posted++;
    self->sends.ring->posted++;
}

/* The null card completes a read or a write here, unless earlier requests are with the fabric. */
static bool complete_at_once(user_qp *self, const struct ibv_send_wr *request, unsigned flags)
{
    bool read = request->opcode == IBV_WR_RDMA_READ;
    if ((!read && request->opcode != IBV_WR_RDMA_WRITE) || self->page->state != IBV_QPS_RTS ||
        self->sends.ring->finished != self->sends.ring->posted)
        return false;
    uint64_t serial = take_serial(&self->sends);
    if (!(flags & IBV_SEND_SIGNALED))
        return true;
    user_cq *cq = (user_cq *)self->qp.send_cq;
    struct ibv_wc wc = {.wr_id = request->wr_id,
                        .opcode = read ? IBV_WC_RDMA_READ : IBV_WC_RDMA_WRITE,
                        .byte_len = (uint32_t)total_length(request->sg_list, request->num_sge),
                        .qp_num = self->qp.qp_num};
    if (cq_push(cq->page, &(struct completed){wc, self, serial, false}) &&
        cq_disarm(cq->page, false))
        device_signal(self->qp.context, RAISE_CQ_EVENT, cq->cq.handle);
    return true;
}

int post_send(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **refused)
{
    user_qp *self = (user_qp *)qp;
    bool null = device_of(qp->context)->view.null;
    bool written = false;
    int error = 0;
    pthread_mutex_lock(&self->sends.lock);
    for (; request; request = request->next) {
        unsigned flags = request->send_flags | (self->shape.sq_sig_all ? IBV_SEND_SIGNALED : 0);
        error = check_send(self, request);
        if (error) {
            *refused = request;
            break;
        }
        if (null && complete_at_once(self, request, flags))
            continue;
        write_send(self, request, flags);
        written = true;
    }
    if (written)
        ring_doorbell(self);
    pthread_mutex_unlock(&self->sends.lock);
    return error;
}

static int write_receive(user_qp *self, const struct ibv_recv_wr *request)
{
    if (self->page->state == IBV_QPS_RESET ||
        (uint32_t)request->num_sge > self->shape.cap.max_recv_sge)
        return EINVAL;
    if (is_full(&self->receives, self->shape.cap.max_recv_wr))
        return ENOMEM;
    work *slot = work_at(self->receives.ring, self->receives.ring->posted);
    *slot = (work){.id = request->wr_id,
                   .serial = take_serial(&self->receives),
                   .length = total_length(request->sg_list, request->num_sge),
                   .count = request->num_sge};
    for (int i = 0; i < request->num_sge; i++)
        slot->pieces[i] = request->sg_list[i];
    self->receives.ring->posted++;
    return 0;
}

int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *request, struct ibv_recv_wr **refused)
{
    user_qp *self = (user_qp *)qp;
    int error = 0;
    pthread_mutex_lock(&self->receives.lock);
    for (; request && !error; request = request->next) {
        error = write_receive(self, request);
        if (error)
            *refused = request;
    }
    if (self->page->state == IBV_QPS_ERR) /* The fabric must flush it. */
        ring_doorbell(self);
    pthread_mutex_unlock(&self->receives.lock);
    return error;
}
