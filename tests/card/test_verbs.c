/* The rules of verbs that hold on any device. With FARCOPY_TEST_CARDS=NAME,NAME and the real
 * libibverbs first on LD_LIBRARY_PATH, the same cases run on those two devices. */
#include "card/rig.h"

#include <sys/mman.h>

static bool ends_agree(size_t length)
{
    return memcmp(here.bytes, there.bytes, length) == 0;
}

/* Soft-RoCE departs from the specification in a few places. */
static bool is_softroce(void)
{
    return strncmp(here.context->device->name, "rxe", 3) == 0;
}

static void reads_and_writes_move_exactly_their_bytes(void)
{
    enum { LENGTH = 300001 };
    rig_start(NULL);
    uint8_t after = there.bytes[LENGTH] = (uint8_t)~here.bytes[LENGTH];
    check_equal(status_of(request(IBV_WR_RDMA_WRITE, LENGTH)), IBV_WC_SUCCESS);
    check(ends_agree(LENGTH) && there.bytes[LENGTH] == after);

    test_random_bytes(there.bytes, END_BYTES);
    struct ibv_send_wr *read = request(IBV_WR_RDMA_READ, LENGTH);
    read->sg_list[1] = (struct ibv_sge){(uintptr_t)here.bytes + LENGTH + 9, 100, here.mr->lkey};
    read->num_sge = 2;
    check_equal(post(read), 0);
    struct ibv_wc wc = completion_of(&here);
    check(wc.status == IBV_WC_SUCCESS && wc.opcode == IBV_WC_RDMA_READ);
    check(wc.wr_id == read->wr_id && wc.byte_len == LENGTH + 100 && wc.qp_num == here.number);
    check(ends_agree(LENGTH) && !memcmp(here.bytes + LENGTH + 9, there.bytes + LENGTH, 100));
}

static void a_send_and_a_write_with_immediate_each_take_a_receive(void)
{
    rig_start(NULL);
    check(post_receive(&there, 100) == 0 && post_receive(&there, 1) == 0);
    check_equal(status_of(request(IBV_WR_SEND, 70)), IBV_WC_SUCCESS);
    struct ibv_wc wc = completion_of(&there);
    check(wc.opcode == IBV_WC_RECV && wc.wr_id == 100 && wc.byte_len == 70 && ends_agree(70));
    check(!(wc.wc_flags & IBV_WC_WITH_IMM));

    struct ibv_send_wr *write = request(IBV_WR_RDMA_WRITE_WITH_IMM, 5000);
    write->imm_data = 0x01020304;
    check_equal(status_of(write), IBV_WC_SUCCESS);
    wc = completion_of(&there);
    check(wc.opcode == IBV_WC_RECV_RDMA_WITH_IMM && wc.byte_len == 5000 && ends_agree(5000));
    check(wc.wc_flags & IBV_WC_WITH_IMM && wc.imm_data == 0x01020304);
}

static void a_send_waits_for_a_receive_as_long_as_rnr_retry_says(void)
{
    rig_start(NULL);
    check_equal(post(request(IBV_WR_SEND, 8)), 0);
    if (!real_cards())
        check_soon(card_count(0).not_ready > 8);
    check_equal(post_receive(&there, 8), 0);
    check_equal(completion_of(&here).status, IBV_WC_SUCCESS);
    check_equal(completion_of(&there).status, IBV_WC_SUCCESS);

    here.attr.rnr_retry = 2;
    rig_connect();
    check_equal(status_of(request(IBV_WR_SEND, 8)), IBV_WC_RNR_RETRY_EXC_ERR);
    check(state_of(&there) == IBV_QPS_RTS && state_of(&here) == IBV_QPS_ERR);
}

static void a_send_that_is_too_long_fails_both_ends(void)
{
    rig_start(NULL);
    check_equal(post_receive(&there, 8), 0);
    check_equal(status_of(request(IBV_WR_SEND, 9)),
                is_softroce() ? IBV_WC_REM_OP_ERR : IBV_WC_REM_INV_REQ_ERR);
    check_equal(completion_of(&there).status,
                is_softroce() ? IBV_WC_LOC_QP_OP_ERR : IBV_WC_LOC_LEN_ERR);
}

static void inline_bytes_are_taken_at_the_post_and_need_no_key(void)
{
    char text[] = "on the stack";
    rig_start(NULL);
    struct ibv_send_wr *write = request(IBV_WR_RDMA_WRITE, 1);
    write->sg_list[0] = (struct ibv_sge){(uintptr_t)text, sizeof text, 0};
    write->send_flags |= IBV_SEND_INLINE;
    check_equal(post(write), 0);
    text[0] = 'x';
    check_equal(completion_of(&here).status, IBV_WC_SUCCESS);
    check(strcmp((char *)there.bytes, "on the stack") == 0);
    write->sg_list[0] = (struct ibv_sge){(uintptr_t)here.bytes, 4096, 0};
    check(post(write) != 0);
}

static void atomics_give_the_old_value_and_need_alignment(void)
{
    rig_start(NULL);
    uint64_t *word = (uint64_t *)there.bytes;
    uint64_t *old = (uint64_t *)here.bytes;
    struct ibv_send_wr *add = request(IBV_WR_ATOMIC_FETCH_AND_ADD, 8);
    struct ibv_send_wr *swap = request(IBV_WR_ATOMIC_CMP_AND_SWP, 8);
    *word = 40;
    add->wr.atomic.compare_add = 2;
    swap->wr.atomic.compare_add = 40;
    swap->wr.atomic.swap = 7;
    check(status_of(add) == IBV_WC_SUCCESS && *old == 40 && *word == 42);
    check(status_of(swap) == IBV_WC_SUCCESS && *old == 42 && *word == 42);
    swap->wr.atomic.compare_add = 42;
    check(status_of(swap) == IBV_WC_SUCCESS && *word == 7);
    add->wr.atomic.remote_addr += 4;
    check(is_softroce() ? post(add) == EINVAL : status_of(add) == IBV_WC_REM_INV_REQ_ERR);
}

static void a_fenced_write_waits_for_the_read_before_it(void)
{
    rig_start(NULL);
    struct ibv_send_wr *read = request(IBV_WR_RDMA_READ, 4096);
    read->send_flags = 0;
    read->next = request(IBV_WR_RDMA_WRITE, 4096);
    read->next->wr.rdma.remote_addr += 4096;
    read->next->send_flags |= IBV_SEND_FENCE;
    check_equal(status_of(read), IBV_WC_SUCCESS);
    check(memcmp(there.bytes, there.bytes + 4096, 4096) == 0);
}

static void check_access_error(struct ibv_send_wr *faulty)
{
    rig_connect();
    check_equal(status_of(faulty), IBV_WC_REM_ACCESS_ERR);
    check_soon(state_of(&there) == IBV_QPS_ERR);
    check(!ends_agree(64));
}

static void a_remote_key_opens_only_its_range_rights_and_domain(void)
{
    rig_open(NULL);
    struct ibv_send_wr *write = request(IBV_WR_RDMA_WRITE, 64);
    write->wr.rdma.remote_addr += END_BYTES - 63;
    check_access_error(write);

    write = request(IBV_WR_RDMA_WRITE, 64);
    int reading = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ;
    write->wr.rdma.rkey =
        keep_registered(ibv_reg_mr(there.pd, there.bytes, 64, (unsigned)reading))->rkey;
    check_access_error(write);

    struct ibv_pd *other = ibv_alloc_pd(there.context);
    struct ibv_mr *foreign = ibv_reg_mr(other, there.bytes, 64, EVERY_ACCESS);
    write->wr.rdma.rkey = foreign->rkey;
    check_access_error(write);
    check(ibv_dereg_mr(foreign) == 0 && ibv_dealloc_pd(other) == 0);

    check(ibv_dereg_mr(there.mr) == 0);
    there.mr = NULL;
    check_access_error(request(IBV_WR_RDMA_READ, 64));
}

static void an_access_error_is_an_event_for_the_responder(void)
{
    rig_start(NULL);
    if (is_softroce())
        skip_because("Soft-RoCE raises no such event");
    there.rkey ^= 1;
    check_equal(status_of(request(IBV_WR_RDMA_WRITE, 8)), IBV_WC_REM_ACCESS_ERR);
    check_equal(event_of(&there), IBV_EVENT_QP_ACCESS_ERR);
}

static void a_queue_pair_serves_only_what_its_flags_allow(void)
{
    rig_open(NULL);
    there.attr.qp_access_flags = IBV_ACCESS_REMOTE_READ;
    rig_connect();
    check_equal(status_of(request(IBV_WR_RDMA_READ, 8)), IBV_WC_SUCCESS);
    check_equal(status_of(request(IBV_WR_RDMA_WRITE, 8)), IBV_WC_REM_INV_REQ_ERR);
}

static void a_write_of_no_bytes_needs_no_key(void)
{
    rig_start(NULL);
    there.rkey = 0;
    check_equal(status_of(request(IBV_WR_RDMA_WRITE, 0)), IBV_WC_SUCCESS);
}

static void local_keys_are_checked(void)
{
    rig_start(NULL);
    struct ibv_send_wr *write = request(IBV_WR_RDMA_WRITE, 8);
    write->sg_list->addr += END_BYTES - 7;
    check_equal(status_of(write), IBV_WC_LOC_PROT_ERR);
    rig_connect();
    struct ibv_send_wr *read = request(IBV_WR_RDMA_READ, 8);
    read->sg_list->lkey = keep_registered(ibv_reg_mr(here.pd, here.bytes, 8, 0))->lkey;
    check_equal(status_of(read), IBV_WC_LOC_PROT_ERR);
    check(!ends_agree(8));
}

static void an_error_flushes_all_that_follows_in_order(void)
{
    rig_start(NULL);
    struct ibv_send_wr *faulty = request(IBV_WR_RDMA_READ, 8);
    struct ibv_send_wr *next = faulty->next = request(IBV_WR_RDMA_WRITE, 64);
    faulty->wr.rdma.rkey ^= 1;
    faulty->send_flags = next->send_flags = 0;
    check_equal(status_of(faulty), IBV_WC_REM_ACCESS_ERR);
    struct ibv_wc wc = completion_of(&here);
    check(wc.status == IBV_WC_WR_FLUSH_ERR && wc.wr_id == next->wr_id && !ends_agree(64));
    check_equal(status_of(request(IBV_WR_SEND, 8)), IBV_WC_WR_FLUSH_ERR);
    check_equal(post_receive(&here, 8), 0);
    check(is_softroce() || completion_of(&here).status == IBV_WC_WR_FLUSH_ERR);
}

static void a_destroyed_responder_exhausts_the_retries(void)
{
    rig_start(NULL);
    check(ibv_destroy_qp(there.qp) == 0);
    there.qp = NULL;
    uint64_t began = far_now();
    check_equal(status_of(request(IBV_WR_RDMA_WRITE, 64)), IBV_WC_RETRY_EXC_ERR);
    check(far_now() - began >= here.attr.retry_cnt * (UINT64_C(4096) << here.attr.timeout));
    check(!ends_agree(64));
}

static void a_sequence_number_from_the_future_is_never_served(void)
{
    rig_open(NULL);
    here.attr.sq_psn = 1000;
    rig_connect();
    check_equal(status_of(request(IBV_WR_RDMA_WRITE, 64)), IBV_WC_RETRY_EXC_ERR);
    check(!ends_agree(64));
}

static void each_move_takes_exactly_its_attributes(void)
{
    rig_open(NULL);
    end_aim(&here, &there);
    check_equal(end_move(&here, IBV_QPS_RTR, TO_RTR), EINVAL);
    const int masks[] = {[IBV_QPS_INIT] = TO_INIT, [IBV_QPS_RTR] = TO_RTR, [IBV_QPS_RTS] = TO_RTS};
    for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
        for (int bit = 2 * IBV_QP_STATE; bit <= IBV_QP_DEST_QPN; bit <<= 1)
            check(!(masks[state] & bit) || end_move(&here, state, masks[state] & ~bit) == EINVAL);
        check_equal(end_move(&here, state, masks[state] | IBV_QP_QKEY), EINVAL);
        check_equal(state_of(&here), state - 1);
        check_equal(end_move(&here, state, masks[state]), 0);
    }
    check_equal(end_move(&here, IBV_QPS_RTS, IBV_QP_STATE | IBV_QP_TIMEOUT), EINVAL);
    check_equal(end_move(&here, IBV_QPS_ERR, IBV_QP_STATE), 0);
    check_equal(end_move(&here, IBV_QPS_INIT, TO_INIT), EINVAL);
}

static void roce_needs_a_route_from_a_gid_that_exists(void)
{
    rig_open(NULL);
    if (!here.attr.ah_attr.is_global)
        skip_because("the port is not on Ethernet");
    end_aim(&here, &there);
    check_equal(end_move(&here, IBV_QPS_INIT, TO_INIT), 0);
    here.attr.ah_attr.is_global = 0;
    check_equal(end_move(&here, IBV_QPS_RTR, TO_RTR), EINVAL);
    here.attr.ah_attr.is_global = 1;
    uint8_t empty = ++here.attr.ah_attr.grh.sgid_index;
    check_equal(end_move(&here, IBV_QPS_RTR, TO_RTR), ENODATA);
    here.attr.ah_attr.grh.sgid_index = 0;
    check_equal(end_move(&here, IBV_QPS_RTR, TO_RTR), EINVAL);

    struct ibv_gid_entry entry;
    check_equal(ibv_query_gid_ex(here.context, 1, empty, &entry, 0), ENODATA);
    check(ibv_query_gid(here.context, 1, empty, &entry.gid) == 0 && !entry.gid.global.interface_id);
}

static void queues_beyond_the_limits_are_refused(void)
{
    struct ibv_device_attr limits;
    rig_open(NULL);
    check(ibv_query_device(here.context, &limits) == 0);
    check_refused(ibv_create_cq(here.context, limits.max_cqe + 1, NULL, NULL, 0), EINVAL);
    check_refused(ibv_create_cq(here.context, 1, NULL, NULL, here.context->num_comp_vectors),
                  EINVAL);
    struct ibv_qp_init_attr shape = {.send_cq = here.cq,
                                     .recv_cq = here.cq,
                                     .cap = {(uint32_t)limits.max_qp_wr + 1, 1, 1, 1, 0},
                                     .qp_type = IBV_QPT_RC};
    check_refused(ibv_create_qp(here.pd, &shape), EINVAL);
    shape.cap = (struct ibv_qp_cap){1, 1, (uint32_t)limits.max_sge + 1, 1, 0};
    check_refused(ibv_create_qp(here.pd, &shape), EINVAL);
}

static void what_is_in_use_cannot_be_destroyed(void)
{
    rig_open(NULL);
    check_equal(ibv_dealloc_pd(here.pd), EBUSY);
    check_equal(ibv_destroy_cq(here.cq), EBUSY);
    check_equal(ibv_destroy_comp_channel(here.channel), EBUSY);
}

static void registering_checks_flags_offsets_and_pages(void)
{
    rig_open(NULL);
    size_t half = END_BYTES / 2;
    check_refused(ibv_reg_mr(here.pd, here.bytes, half, IBV_ACCESS_REMOTE_WRITE), EINVAL);
    check_refused(ibv_reg_mr(here.pd, here.bytes, half, 1 << 19), EINVAL);
    check_refused(ibv_reg_mr(here.pd, here.bytes, 0, 0), EINVAL);
    check_refused(ibv_reg_mr_iova2(here.pd, here.bytes + 1, half, 0, 0), EINVAL);
    keep_registered(ibv_reg_mr(here.pd, here.bytes, half, IBV_ACCESS_RELAXED_ORDERING));

    uint8_t *fixed = mmap(NULL, END_BYTES, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    check_refused(ibv_reg_mr(here.pd, fixed, half, IBV_ACCESS_LOCAL_WRITE), EFAULT);
    check_refused(ibv_reg_mr(here.pd, fixed, half, IBV_ACCESS_MW_BIND), EFAULT);
    struct ibv_mr *readable = ibv_reg_mr(here.pd, fixed, half, IBV_ACCESS_REMOTE_READ);
    check(readable && ibv_dereg_mr(readable) == 0);
    check(munmap(fixed, END_BYTES) == 0);
    check_refused(ibv_reg_mr(here.pd, fixed, half, 0), EFAULT);
}

static void a_registration_is_addressed_by_its_iova(void)
{
    rig_start(NULL);
    struct ibv_mr *moved = ibv_reg_mr_iova2(there.pd, there.bytes, 8192, 0x10000, EVERY_ACCESS);
    struct ibv_send_wr *read = request(IBV_WR_RDMA_READ, 64);
    read->wr.rdma.rkey = keep_registered(moved)->rkey;
    read->wr.rdma.remote_addr = 0x10000 + 5000;
    check(status_of(read) == IBV_WC_SUCCESS && !memcmp(here.bytes, there.bytes + 5000, 64));
}

static void a_window_opens_a_part_until_it_is_freed(void)
{
    rig_start(NULL);
    int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND;
    struct ibv_mr *memory =
        keep_registered(ibv_reg_mr(there.pd, there.bytes, 4096, (unsigned)access));
    struct ibv_mw *window = ibv_alloc_mw(there.pd, IBV_MW_TYPE_1);
    struct ibv_mw_bind bind = {
        .send_flags = IBV_SEND_SIGNALED,
        .bind_info = {memory, (uintptr_t)there.bytes, 64, IBV_ACCESS_REMOTE_READ}};
    check(window && ibv_bind_mw(there.qp, window, &bind) == 0);
    check_equal(completion_of(&there).opcode, IBV_WC_BIND_MW);
    check(ibv_dereg_mr(memory) != 0);
    there.rkey = window->rkey;
    if (!is_softroce()) /* It checks only the bounds of the registration. */
        check_access_error(request(IBV_WR_RDMA_READ, 65));
    check_access_error(request(IBV_WR_RDMA_WRITE, 64));
    rig_connect();
    check(status_of(request(IBV_WR_RDMA_READ, 32)) == IBV_WC_SUCCESS && ends_agree(32));

    bind.bind_info.mr = there.mr; /* which was not registered for windows */
    check_equal(ibv_bind_mw(there.qp, window, &bind), 0);
    check_equal(completion_of(&there).status, IBV_WC_MW_BIND_ERR);
    check_equal(ibv_dealloc_mw(window), 0);
    check_access_error(request(IBV_WR_RDMA_READ, 64));
}

static void take_cq_event(const end *self)
{
    struct ibv_cq *cq;
    void *context;
    check_soon(is_readable(self->channel->fd));
    check(ibv_get_cq_event(self->channel, &cq, &context) == 0 && context == self);
    ibv_ack_cq_events(cq, 1);
}

static void an_armed_queue_raises_one_event(void)
{
    rig_start(NULL);
    check(ibv_req_notify_cq(here.cq, 0) == 0 && ibv_req_notify_cq(there.cq, 1) == 0);
    for (int i = 0; i < 3; i++) {
        struct ibv_send_wr *send = request(IBV_WR_SEND, 8);
        send->send_flags |= i == 2 ? IBV_SEND_SOLICITED : 0;
        check(!is_readable(there.channel->fd) && post_receive(&there, 8) == 0);
        check(status_of(send) == IBV_WC_SUCCESS && completion_of(&there).status == IBV_WC_SUCCESS);
    }
    take_cq_event(&here);
    take_cq_event(&there);
    check(!is_readable(here.channel->fd));
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(reads_and_writes_move_exactly_their_bytes),
        TEST(a_send_and_a_write_with_immediate_each_take_a_receive),
        TEST(a_send_waits_for_a_receive_as_long_as_rnr_retry_says),
        TEST(a_send_that_is_too_long_fails_both_ends),
        TEST(inline_bytes_are_taken_at_the_post_and_need_no_key),
        TEST(atomics_give_the_old_value_and_need_alignment),
        TEST(a_fenced_write_waits_for_the_read_before_it),
        TEST(a_remote_key_opens_only_its_range_rights_and_domain),
        TEST(an_access_error_is_an_event_for_the_responder),
        TEST(a_queue_pair_serves_only_what_its_flags_allow),
        TEST(a_write_of_no_bytes_needs_no_key),
        TEST(local_keys_are_checked),
        TEST(an_error_flushes_all_that_follows_in_order),
        TEST(a_destroyed_responder_exhausts_the_retries),
        TEST(a_sequence_number_from_the_future_is_never_served),
        TEST(each_move_takes_exactly_its_attributes),
        TEST(roce_needs_a_route_from_a_gid_that_exists),
        TEST(queues_beyond_the_limits_are_refused),
        TEST(what_is_in_use_cannot_be_destroyed),
        TEST(registering_checks_flags_offsets_and_pages),
        TEST(a_registration_is_addressed_by_its_iova),
        TEST(a_window_opens_a_part_until_it_is_freed),
        TEST(an_armed_queue_raises_one_event),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
