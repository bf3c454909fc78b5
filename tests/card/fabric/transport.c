/* The reliable connected transport, after chapter 9 of the InfiniBand specification. The statuses
 * are those of its tables of requester and responder errors (9.9), which Linux's sw/rxe follows.
 *
 * A write, a send or an atomic takes effect when it reaches the responder. A read fetches its bytes
 * when it is answered, so a later request overtakes it unless it is fenced (10.8.3.3). */
#include "fabric.h"

enum {
    TURN_BYTES = 128 << 10, /* that a queue pair moves before the next has its turn */
    REQUEST_COST = 1 << 10, /* what a request counts as, besides its bytes */
    WIRE_BYTES = 1 << 20,   /* that can be on the wire when their sender stops */
    PSN_MASK = 0xffffff,
    RETRY_FOR_EVER = 7,
};

/* What a step gives is an ibv_wc_status, or one of these. */
enum { DONE = IBV_WC_SUCCESS, UNFINISHED = -1, LOST = -2, NOT_READY = -3 };

/* A write whose sender has stopped while it was on the wire. */
typedef struct straggler {
    STAILQ_ENTRY(straggler) link;
    uint32_t responder, psn, next_psn, rkey;
    uint64_t due, remote, length;
    char bytes[];
} straggler;

static TAILQ_HEAD(, pair) active = TAILQ_HEAD_INITIALIZER(active);
static STAILQ_HEAD(, straggler) stragglers = STAILQ_HEAD_INITIALIZER(stragglers);

/* The present turn: its time, the bytes that it may still move, and when the next is needed. */
static uint64_t now, budget, next_turn;

static bool is_atomic(const work *request)
{
    return request->opcode == IBV_WR_ATOMIC_CMP_AND_SWP ||
           request->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
}

static bool is_read(const work *request)
{
    return request->opcode == IBV_WR_RDMA_READ;
}

static bool fetches(const work *request)
{
    return is_read(request) || is_atomic(request);
}

static bool is_write(const work *request)
{
    return request->opcode == IBV_WR_RDMA_WRITE || request->opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
}

static bool is_local(const work *request)
{
    return request->opcode == IBV_WR_BIND_MW || request->opcode == IBV_WR_LOCAL_INV;
}

static bool is_send(const work *request)
{
    return !fetches(request) && !is_write(request) && !is_local(request);
}

static bool takes_receive(const work *request)
{
    return is_send(request) || request->opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
}

static uint64_t mtu_of(const pair *self)
{
    return UINT64_C(128) << self->attr.path_mtu;
}

static bool is_due(uint64_t time)
{
    if (time > now)
        next_turn = least(next_turn, time);
    return time <= now;
}

/* ---- Completions --------------------------------------------------------------------------- */

/* ibv_poll_cq(3): of a failed completion only four fields are valid, so the rest are spoilt. */
static void complete(pair *self, bool receive, struct ibv_wc wc, bool solicited)
{
    work_ring *ring = receive ? &self->page->receives : &self->page->sends;
    const work *request = work_at(ring, ring->finished);
    if (wc.status != IBV_WC_SUCCESS)
        wc = (struct ibv_wc){.status = wc.status, .opcode = 0x7f, .byte_len = 0xdbdbdbdb};
    wc.wr_id = request->id;
    wc.qp_num = self->object.handle;
    card_of(self)->counts.failures += wc.status && wc.status != IBV_WC_WR_FLUSH_ERR;
    if (receive || wc.status || request->flags & IBV_SEND_SIGNALED)
        queue_add(receive ? self->recv_cq : self->send_cq,
                  &(struct completed){wc, self->owner, request->serial, receive}, solicited);
    ring->finished++;
}

static void complete_send(pair *self, const work *request)
{
    static const enum ibv_wc_opcode opcodes[CARD_OPCODES] = {
        [IBV_WR_RDMA_WRITE] = IBV_WC_RDMA_WRITE,
        [IBV_WR_RDMA_WRITE_WITH_IMM] = IBV_WC_RDMA_WRITE,
        [IBV_WR_RDMA_READ] = IBV_WC_RDMA_READ,
        [IBV_WR_ATOMIC_CMP_AND_SWP] = IBV_WC_COMP_SWAP,
        [IBV_WR_ATOMIC_FETCH_AND_ADD] = IBV_WC_FETCH_ADD,
        [IBV_WR_LOCAL_INV] = IBV_WC_LOCAL_INV,
        [IBV_WR_BIND_MW] = IBV_WC_BIND_MW};
    struct ibv_wc wc = {.opcode = is_send(request) ? IBV_WC_SEND : opcodes[request->opcode],
                        .byte_len = fetches(request) ? (uint32_t)request->length : 0};
    complete(self, false, wc, false);
}

static void complete_receive(pair *responder, const work *request)
{
    struct ibv_wc wc = {.opcode = is_send(request) ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM,
                        .byte_len = (uint32_t)request->length};
    if (request->opcode != IBV_WR_SEND) {
        wc.imm_data = request->immediate;
        wc.wc_flags = request->opcode == IBV_WR_SEND_WITH_INV ? IBV_WC_WITH_INV : IBV_WC_WITH_IMM;
    }
    complete(responder, true, wc, request->flags & IBV_SEND_SOLICITED);
}

/* Unsignalled requests are flushed with a completion too. */
static void flush(pair *self)
{
    const struct ibv_wc flushed = {.status = IBV_WC_WR_FLUSH_ERR};
    while (self->page->sends.finished < self->page->sends.posted)
        complete(self, false, flushed, false);
    while (self->page->receives.finished < self->page->receives.posted)
        complete(self, true, flushed, false);
}

/* ---- Checks, which change nothing ---------------------------------------------------------- */

static bool may_use_pieces(const pair *self, const work *request, unsigned access)
{
    for (int i = 0; !(request->flags & IBV_SEND_INLINE) && i < request->count; i++) {
        const struct ibv_sge *piece = &request->pieces[i];
        if (piece->length && !region_find(self, piece->lkey, piece->addr, piece->length, access))
            return false;
    }
    return true;
}

/* 10.9.3: two ports talk if they are in one partition, and one of them is a full member. */
static bool share_partition(const pair *a, const pair *b)
{
    unsigned first = card_of(a)->view.pkeys[a->attr.pkey_index];
    unsigned second = card_of(b)->view.pkeys[b->attr.pkey_index];
    return first & 0x7fff && !((first ^ second) & 0x7fff) && (first | second) & 0x8000;
}

static bool is_receiving(const pair *self)
{
    return self && (self->page->state == IBV_QPS_RTR || self->page->state == IBV_QPS_RTS);
}

/* Null where the request or its answer would be dropped without a word. */
static pair *find_responder(const pair *self, const work *request)
{
    pair *other = object_find(NULL, QP, self->attr.dest_qp_num);
    if (!is_receiving(other) || other->attr.dest_qp_num != self->object.handle ||
        card_reached(self) != card_of(other) || card_reached(other) != card_of(self) ||
        !share_partition(self, other))
        return NULL;
    const settings *here = &card_of(self)->set;
    const settings *there = &card_of(other)->set;
    uint64_t widest =
        least(least(here->mtu, there->mtu), least(here->switch_mtu, there->switch_mtu));
    uint64_t packet = least(request->length, mtu_of(is_read(request) ? other : self));
    return packet <= widest || here == there ? other : NULL;
}

static work *next_receive(pair *responder)
{
    work_ring *ring = &responder->page->receives;
    return ring->finished < ring->posted ? work_at(ring, ring->finished) : NULL;
}

static unsigned access_of(const work *request)
{
    return is_read(request)     ? IBV_ACCESS_REMOTE_READ
           : is_atomic(request) ? IBV_ACCESS_REMOTE_ATOMIC
                                : IBV_ACCESS_REMOTE_WRITE;
}

static region *remote_region(const pair *responder, const work *request)
{
    return region_find(responder, request->rkey, request->remote, request->length,
                       access_of(request));
}

static int check_responder(const pair *self, pair *responder, const work *request)
{
    const work *receive = next_receive(responder);
    if (mtu_of(self) != mtu_of(responder) &&
        request->length > least(mtu_of(self), mtu_of(responder)))
        return is_read(request) ? IBV_WC_BAD_RESP_ERR : IBV_WC_REM_INV_REQ_ERR;
    if (is_send(request)) {
        if (!receive)
            return NOT_READY;
        if (request->length > receive->length ||
            (request->opcode == IBV_WR_SEND_WITH_INV &&
             !window_invalidate(responder, request->immediate, true)))
            return IBV_WC_REM_INV_REQ_ERR;
        return may_use_pieces(responder, receive, IBV_ACCESS_LOCAL_WRITE) ? DONE
                                                                          : IBV_WC_REM_OP_ERR;
    }
    if (!(responder->attr.qp_access_flags & access_of(request)) ||
        (is_atomic(request) && (request->remote % 8 || !card_of(responder)->set.atomics)))
        return IBV_WC_REM_INV_REQ_ERR;
    /* C9-88: the key of a read or a write of no bytes is not looked at. */
    if (request->length && !remote_region(responder, request))
        return IBV_WC_REM_ACCESS_ERR;
    return takes_receive(request) && !receive ? NOT_READY : DONE;
}

static int check(const pair *self, const work *request, pair **responder)
{
    if (request->length > card_of(self)->set.max_message ||
        (is_atomic(request) && request->length != 8))
        return IBV_WC_LOC_LEN_ERR;
    if (!may_use_pieces(self, request, fetches(request) ? IBV_ACCESS_LOCAL_WRITE : 0))
        return IBV_WC_LOC_PROT_ERR;
    *responder = find_responder(self, request);
    if (!*responder)
        return LOST;
    return request->status ? (int)request->status : check_responder(self, *responder, request);
}

/* ---- Moving bytes -------------------------------------------------------------------------- */

/* Copies to or from the memory that a checked request lists. */
static bool copy_pieces(const pair *self, const work *request, uint64_t offset, char *bytes,
                        uint64_t length, bool write)
{
    if (request->flags & IBV_SEND_INLINE) {
        memcpy(bytes, (const char *)request->pieces + offset, length);
        return true;
    }
    for (const struct ibv_sge *piece = request->pieces; length; piece++) {
        uint64_t part = offset < piece->length ? least(length, piece->length - offset) : 0;
        if (part && !region_copy(region_find(self, piece->lkey, piece->addr, piece->length, 0),
                                 piece->addr + offset, bytes, part, write))
            return false;
        offset -= least(offset, piece->length);
        bytes += part;
        length -= part;
    }
    return true;
}

static void account(card *from, card *to, uint64_t length)
{
    from->counts.bytes += length;
    from->counts.bytes_with[to->number] += length;
    budget -= least(budget, length);
    card *ends[] = {from, to == from ? NULL : to};
    for (size_t i = 0; i < 2 && ends[i]; i++)
        if (ends[i]->set.rate) /* A card that was woken late may catch up by a millisecond. */
            ends[i]->busy_until = most(ends[i]->busy_until, now - NANOSECONDS / 1000) +
                                  length * NANOSECONDS / ends[i]->set.rate;
}

static int move_bytes(pair *self, pair *responder, work *request)
{
    static char bytes[TURN_BYTES];
    card *from = card_of(self);
    card *to = card_of(responder);
    uint64_t part = least(request->length - request->moved, sizeof bytes);
    uint64_t at = request->moved;
    if (!part || (model->null && !is_send(request)))
        return DONE;
    if (!is_due(most(from->busy_until, to->busy_until)))
        return UNFINISHED;
    if (from->set.rate || to->set.rate)
        part = least(part, 16 << 10);
    region *remote = is_send(request) ? NULL : remote_region(responder, request);
    bool moved;
    if (is_read(request))
        moved = region_copy(remote, request->remote + at, bytes, part, false) &&
                copy_pieces(self, request, at, bytes, part, true);
    else
        moved = copy_pieces(self, request, at, bytes, part, false) &&
                (remote ? region_copy(remote, request->remote + at, bytes, part, true)
                        : copy_pieces(responder, next_receive(responder), at, bytes, part, true));
    if (!moved)
        return LOST;
    account(from, to, part);
    request->moved += part;
    if (request->moved == request->length)
        return DONE;
    next_turn = now;
    return UNFINISHED;
}

/* This is IBV_ATOMIC_HCA: no other card comes between the read and the write, but a processor may.
 * The old value waits in `swap` for the answer. */
static int apply_atomic(pair *responder, work *request)
{
    region *remote = remote_region(responder, request);
    uint64_t old = 0;
    if (!region_copy(remote, request->remote, (char *)&old, sizeof old, false))
        return LOST;
    bool adds = request->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
    uint64_t value = adds ? old + request->compare_add : request->swap;
    if ((adds || old == request->compare_add) &&
        !region_copy(remote, request->remote, (char *)&value, sizeof value, true))
        return LOST;
    request->swap = old;
    return DONE;
}

static uint32_t psn_after(const pair *self, uint32_t psn, const work *request)
{
    return (psn + (uint32_t)most(1, (request->length + mtu_of(self) - 1) / mtu_of(self))) &
           PSN_MASK;
}

/* ---- The three marks ----------------------------------------------------------------------- */

static void issue(pair *self)
{
    card_counts *counts = &card_of(self)->counts;
    for (; self->issued < self->page->sends.posted; self->issued++) {
        work *request = work_at(&self->page->sends, self->issued);
        if ((request->flags & IBV_SEND_FENCE && self->reads_issued) ||
            (fetches(request) && self->reads_issued >= most(1, self->attr.max_rd_atomic)))
            return;
        self->reads_issued += fetches(request);
        request->due = now + card_of(self)->set.latency / 2;
        counts->requests[request->opcode]++;
        counts->signalled += (request->flags & IBV_SEND_SIGNALED) != 0;
        counts->inlined += (request->flags & IBV_SEND_INLINE) != 0;
        counts->fenced += (request->flags & IBV_SEND_FENCE) != 0;
    }
}

static int arrive(pair *self, work *request, pair **responder)
{
    if (request->opcode == IBV_WR_BIND_MW)
        return window_bind(self, request) ? DONE : IBV_WC_MW_BIND_ERR;
    if (request->opcode == IBV_WR_LOCAL_INV)
        return window_invalidate(self, request->immediate, false) ? DONE : IBV_WC_MW_BIND_ERR;
    int result = check(self, request, responder);
    pair *other = *responder;
    if (other && other->attr.rq_psn != self->attr.sq_psn)
        return LOST;
    if (result != DONE)
        return result;
    if (fetches(request) && self->reads_arrived >= other->attr.max_dest_rd_atomic)
        return (int)(request->status = IBV_WC_REM_INV_REQ_ERR);
    if (other->page->state == IBV_QPS_RTR && !other->established)
        raise_event(other->object.client, IBV_EVENT_COMM_EST, other->object.handle);
    other->established = true;
    if (!is_read(request))
        result =
            is_atomic(request) ? apply_atomic(other, request) : move_bytes(self, other, request);
    if (result != DONE)
        return result;
    if (request->opcode == IBV_WR_SEND_WITH_INV)
        window_invalidate(other, request->immediate, false);
    if (takes_receive(request))
        complete_receive(other, request);
    self->attr.sq_psn = other->attr.rq_psn = psn_after(self, self->attr.sq_psn, request);
    self->reads_arrived += fetches(request);
    return DONE;
}

/* An answer that was sent needs only the wire. After a timeout the responder must repeat it. */
static int answer(pair *self, work *request, pair **responder)
{
    if (is_local(request))
        return DONE;
    if (card_of(self)->set.lose_acks || !card_reached(self))
        return LOST;
    if (is_read(request)) {
        int result = check(self, request, responder);
        return result == DONE ? move_bytes(self, *responder, request) : result;
    }
    if (self->retries && !find_responder(self, request))
        return LOST;
    if (!is_atomic(request))
        return DONE;
    if (!may_use_pieces(self, request, IBV_ACCESS_LOCAL_WRITE))
        return IBV_WC_LOC_PROT_ERR;
    return copy_pieces(self, request, 0, (char *)&request->swap, 8, true) ? DONE : LOST;
}

/* 9.7.5.2.8: the codes for the wait grow by turns to 1.5 and 2 times 10 us, and 0 is the longest.
 */
static uint64_t rnr_wait(unsigned code)
{
    code = code ? code : 32;
    return code == 1 ? 10000 : (code % 2 ? UINT64_C(15000) : UINT64_C(10000)) << code / 2;
}

static void fail_responder(pair *responder, const work *request, int status)
{
    const work *receive = is_send(request) ? next_receive(responder) : NULL;
    pair_fail(responder);
    if (receive) {
        bool protection = status == IBV_WC_REM_OP_ERR;
        struct ibv_wc wc = {.status = protection ? IBV_WC_LOC_PROT_ERR : IBV_WC_LOC_LEN_ERR};
        complete(responder, true, wc, false);
    } else {
        bool access = status == IBV_WC_REM_ACCESS_ERR;
        raise_event(responder->object.client,
                    access ? IBV_EVENT_QP_ACCESS_ERR : IBV_EVENT_QP_REQ_ERR,
                    responder->object.handle);
    }
}

/* Deals with the oldest request when it cannot go on. A timeout is 4.096 us times 2 to the power of
 * the attribute, and 0 means that there is none (9.7.6.1.3). */
static void set_back(pair *self, pair *responder, const work *request, int result)
{
    const struct ibv_qp_attr *attr = &self->attr;
    if (result == LOST) {
        uint64_t timeout = (UINT64_C(4096) << attr->timeout) / card_of(self)->set.hurry;
        self->resend_at = attr->timeout ? now + timeout : NEVER;
        self->retries++;
    } else if (result == NOT_READY) {
        bool for_ever = attr->rnr_retry == RETRY_FOR_EVER;
        card_of(self)->counts.not_ready++;
        self->resend_at =
            now + most(rnr_wait(responder->attr.min_rnr_timer), for_ever ? 500000 : 0);
        self->retries = 0;
        if (!for_ever && self->rnr_retries++ == attr->rnr_retry)
            result = IBV_WC_RNR_RETRY_EXC_ERR;
    }
    if (result < 0) {
        next_turn = least(next_turn, self->resend_at);
        return;
    }
    self->issued = self->arrived; /* The responder would drop what follows a failed request. */
    pair_fail(self);
    if (result >= IBV_WC_REM_INV_REQ_ERR && result <= IBV_WC_REM_OP_ERR)
        fail_responder(responder, request, result);
    complete(self, false, (struct ibv_wc){.status = (enum ibv_wc_status)result}, false);
}

static bool may_go_on(const pair *self, const work *request)
{
    budget -= least(budget, REQUEST_COST);
    if (!budget)
        next_turn = now;
    return budget && self->page->state == IBV_QPS_RTS && is_due(request->due);
}

/* A request that cannot go on is tried again once it is the oldest, so errors come in order. */
static void deliver(pair *self)
{
    work_ring *ring = &self->page->sends;
    while (self->arrived < self->issued && may_go_on(self, work_at(ring, self->arrived))) {
        work *request = work_at(ring, self->arrived);
        pair *responder = NULL;
        int result = arrive(self, request, &responder);
        if (result != DONE && result != UNFINISHED && self->arrived == ring->finished)
            set_back(self, responder, request, result);
        if (result != DONE)
            return;
        request->due = now + card_of(self)->set.latency / 2;
        self->arrived++;
    }
}

static void collect(pair *self)
{
    work_ring *ring = &self->page->sends;
    while (ring->finished < self->arrived && may_go_on(self, work_at(ring, ring->finished))) {
        work *request = work_at(ring, ring->finished);
        pair *responder = NULL;
        int result = answer(self, request, &responder);
        if (result != DONE && result != UNFINISHED)
            set_back(self, responder, request, result);
        if (result != DONE)
            return;
        self->reads_issued -= fetches(request);
        self->reads_arrived -= fetches(request);
        self->retries = self->rnr_retries = 0;
        complete_send(self, request);
        next_turn = now;
    }
}

static void take_turn(pair *self)
{
    if (self->page->state != IBV_QPS_RTS || card_of(self)->set.hold)
        return;
    issue(self);
    if (!is_due(self->resend_at))
        return;
    if (self->retries > self->attr.retry_cnt) {
        set_back(self, NULL, NULL, IBV_WC_RETRY_EXC_ERR);
        return;
    }
    budget = TURN_BYTES;
    deliver(self);
    budget = TURN_BYTES;
    collect(self);
}

/* ---- Stopping ------------------------------------------------------------------------------ */

/* Neither destroying a queue pair nor failing it recalls the packets that have left the card. */
static void leave_stragglers(pair *self)
{
    uint32_t psn = self->attr.sq_psn;
    uint64_t room = WIRE_BYTES;
    if (self->page->state != IBV_QPS_RTS || !card_of(self)->set.latency || model->null)
        return;
    for (uint64_t position = self->arrived; position < self->issued && room; position++) {
        const work *request = work_at(&self->page->sends, position);
        pair *responder = NULL;
        if (request->opcode != IBV_WR_RDMA_WRITE || check(self, request, &responder) != DONE)
            return;
        uint64_t length = least(request->length - request->moved, room);
        straggler *left = allocate(sizeof *left + length);
        *left = (straggler){.responder = responder->object.handle,
                            .psn = psn,
                            .next_psn = psn_after(self, psn, request),
                            .rkey = request->rkey,
                            .due = request->due,
                            .remote = request->remote + request->moved,
                            .length = length};
        if (!copy_pieces(self, request, request->moved, left->bytes, length, false)) {
            free(left);
            return;
        }
        STAILQ_INSERT_TAIL(&stragglers, left, link);
        psn = left->next_psn;
        room -= length;
    }
}

static void land_stragglers(void)
{
    for (straggler *first; (first = STAILQ_FIRST(&stragglers)) && is_due(first->due); free(first)) {
        STAILQ_REMOVE_HEAD(&stragglers, link);
        pair *responder = object_find(NULL, QP, first->responder);
        if (!is_receiving(responder) || responder->attr.rq_psn != first->psn)
            continue;
        responder->attr.rq_psn = first->next_psn;
        region *remote = region_find(responder, first->rkey, first->remote, first->length,
                                     IBV_ACCESS_REMOTE_WRITE);
        if (remote)
            region_copy(remote, first->remote, first->bytes, first->length, true);
    }
}

void pair_wake(pair *self)
{
    if (!self->active)
        TAILQ_INSERT_TAIL(&active, self, turn);
    self->active = true;
}

static void rest(pair *self)
{
    if (self->active)
        TAILQ_REMOVE(&active, self, turn);
    self->active = false;
}

void pair_fail(pair *self)
{
    leave_stragglers(self);
    self->page->state = IBV_QPS_ERR;
    pair_wake(self);
    next_turn = 0;
}

void pair_halt(pair *self)
{
    qp_page *page = self->page;
    leave_stragglers(self);
    gpu_writes_flush(card_of(self), -1);
    rest(self);
    page->state = IBV_QPS_RESET;
    page->sends.finished = self->issued = self->arrived = page->sends.posted;
    page->receives.finished = page->receives.posted;
    self->reads_issued = self->reads_arrived = self->retries = self->rnr_retries = 0;
    self->resend_at = 0;
    self->established = false;
}

uint64_t transport_run(void)
{
    next_turn = NEVER;
    for (pair *each = TAILQ_FIRST(&active), *next; each; each = next) {
        now = clock_now();
        take_turn(each);
        if (each->page->state == IBV_QPS_ERR)
            flush(each);
        next = TAILQ_NEXT(each, turn);
        if (each->page->sends.finished == each->page->sends.posted)
            rest(each);
    }
    now = clock_now();
    land_stragglers();
    return least(next_turn, gpu_writes_land(now));
}
