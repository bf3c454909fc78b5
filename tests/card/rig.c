#include "card/rig.h"

#include <poll.h>
#include <stdlib.h>
#include <sys/mman.h>

end here, there;

const char *real_cards(void)
{
    return getenv("FARCOPY_TEST_CARDS");
}

static struct ibv_context *open_device(int index)
{
    int count = 0;
    struct ibv_device **list = ibv_get_device_list(&count);
    struct ibv_context *context = NULL;
    for (int i = 0; i < count && !context; i++) {
        const char *pattern = test_text(index ? ",%s;" : ";%s,", list[i]->name);
        if (real_cards() ? strstr(test_text(";%s;", real_cards()), pattern) != NULL : i == index)
            context = ibv_open_device(list[i]);
    }
    check_that(context, "device %d did not open", index);
    ibv_free_device_list(list);
    return context;
}

/* It takes the port's last GID, which on RoCE is the IPv4 address under version 2. */
void end_open(end *self, int index)
{
    struct ibv_port_attr port;
    struct ibv_gid_entry gids[32];
    *self = (end){.context = open_device(index)};
    ssize_t count = ibv_query_gid_table(self->context, gids, FAR_COUNT(gids), 0);
    check(count > 0 && ibv_query_port(self->context, 1, &port) == 0);
    self->bytes = mmap(NULL, END_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    test_random_bytes(self->bytes, END_BYTES);
    check(self->pd = ibv_alloc_pd(self->context));
    check(self->channel = ibv_create_comp_channel(self->context));
    check(self->cq = ibv_create_cq(self->context, 2 * DEPTH, self, self->channel, 0));
    check(self->mr = ibv_reg_mr(self->pd, self->bytes, END_BYTES, EVERY_ACCESS));
    struct ibv_qp_init_attr shape = {.send_cq = self->cq,
                                     .recv_cq = self->cq,
                                     .cap = {DEPTH, DEPTH, 2, 2, INLINE_BYTES},
                                     .qp_type = IBV_QPT_RC};
    check(self->qp = ibv_create_qp(self->pd, &shape));
    self->gid = gids[count - 1].gid;
    self->lid = port.lid;
    self->number = self->qp->qp_num;
    self->rkey = self->mr->rkey;
    self->attr = (struct ibv_qp_attr){
        .port_num = 1,
        .qp_access_flags = EVERY_ACCESS,
        .path_mtu = port.active_mtu,
        .rq_psn = 0xfffffe,
        .sq_psn = 0xfffffe,
        .max_rd_atomic = 4,
        .max_dest_rd_atomic = 4,
        .min_rnr_timer = 12,
        .rnr_retry = 7,
        .timeout = real_cards() ? 17 : 10,
        .retry_cnt = 3,
        .ah_attr = {.is_global = port.link_layer == IBV_LINK_LAYER_ETHERNET,
                    .grh = {.sgid_index = (uint8_t)gids[count - 1].gid_index, .hop_limit = 64},
                    .port_num = 1}};
}

void end_close(void *self)
{
    end *closed = self;
    check(!closed->qp || ibv_destroy_qp(closed->qp) == 0);
    check(!closed->mr || ibv_dereg_mr(closed->mr) == 0);
    check(ibv_destroy_cq(closed->cq) == 0 && ibv_destroy_comp_channel(closed->channel) == 0);
    check(ibv_dealloc_pd(closed->pd) == 0 && ibv_close_device(closed->context) == 0);
    check(!closed->bytes || munmap(closed->bytes, END_BYTES) == 0);
}

void end_aim(end *self, const end *other)
{
    self->attr.dest_qp_num = other->number;
    self->attr.ah_attr.dlid = other->lid;
    self->attr.ah_attr.grh.dgid = other->gid;
}

int end_move(end *self, enum ibv_qp_state state, int mask)
{
    self->attr.qp_state = state;
    return ibv_modify_qp(self->qp, &self->attr, mask);
}

void end_connect(end *self, const end *other)
{
    end_aim(self, other);
    check_equal(end_move(self, IBV_QPS_INIT, TO_INIT), 0);
    check_equal(end_move(self, IBV_QPS_RTR, TO_RTR), 0);
    check_equal(end_move(self, IBV_QPS_RTS, TO_RTS), 0);
}

void rig_open(const char *settings)
{
    if (real_cards() && settings)
        skip_because("it needs the stand-in's settings");
    if (!real_cards())
        card_start(settings);
    end_open(&here, 0);
    test_defer(end_close, &here);
    end_open(&there, 1);
    test_defer(end_close, &there);
}

void rig_connect(void)
{
    check(end_move(&here, IBV_QPS_RESET, IBV_QP_STATE) == 0);
    check(end_move(&there, IBV_QPS_RESET, IBV_QP_STATE) == 0);
    end_connect(&here, &there);
    end_connect(&there, &here);
}

void rig_start(const char *settings)
{
    rig_open(settings);
    rig_connect();
}

static void deregister(void *region)
{
    check(ibv_dereg_mr(region) == 0);
}

struct ibv_mr *keep_registered(struct ibv_mr *region)
{
    check_that(region, "registering gave '%s'", strerror(errno));
    test_defer(deregister, region);
    return region;
}

struct ibv_send_wr *request(enum ibv_wr_opcode opcode, uint32_t length)
{
    struct ibv_send_wr *made = test_memory(1, sizeof *made);
    *made = (struct ibv_send_wr){.wr_id = (uintptr_t)made,
                                 .sg_list = test_memory(3, sizeof *made->sg_list),
                                 .num_sge = length > 0,
                                 .opcode = opcode,
                                 .send_flags = IBV_SEND_SIGNALED,
                                 .wr.rdma = {(uintptr_t)there.bytes, there.rkey}};
    made->sg_list[0] = (struct ibv_sge){(uintptr_t)here.bytes, length, here.mr->lkey};
    if (opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
        made->wr.atomic.rkey = there.rkey;
    return made;
}

int post(struct ibv_send_wr *first)
{
    struct ibv_send_wr *refused = NULL;
    int error = ibv_post_send(here.qp, first, &refused);
    check(!error || refused);
    return error;
}

int post_receive(end *self, uint32_t length)
{
    struct ibv_sge piece = {(uintptr_t)self->bytes, length, self->mr->lkey};
    struct ibv_recv_wr receive = {.wr_id = length, .sg_list = &piece, .num_sge = 1};
    struct ibv_recv_wr *refused;
    return ibv_post_recv(self->qp, &receive, &refused);
}

struct ibv_wc completion_of(const end *self)
{
    struct ibv_wc wc;
    check_soon(ibv_poll_cq(self->cq, 1, &wc) == 1);
    return wc;
}

enum ibv_wc_status status_of(struct ibv_send_wr *first)
{
    check_equal(post(first), 0);
    return completion_of(&here).status;
}

enum ibv_qp_state state_of(const end *self)
{
    struct ibv_qp_attr attr;
    struct ibv_qp_init_attr shape;
    check(ibv_query_qp(self->qp, &attr, IBV_QP_STATE, &shape) == 0);
    return attr.qp_state;
}

bool is_readable(int descriptor)
{
    return poll(&(struct pollfd){descriptor, POLLIN, 0}, 1, 0) == 1;
}

enum ibv_event_type event_of(const end *self)
{
    struct ibv_async_event event;
    check_soon(is_readable(self->context->async_fd));
    check(ibv_get_async_event(self->context, &event) == 0);
    ibv_ack_async_event(&event);
    return event.event_type;
}
