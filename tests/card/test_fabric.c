/* What needs the stand-in itself: its profiles, faults, GPUs and processes, and the rules on which
 * it is stricter than some devices. */
#include "card/rig.h"
#include "gpu/device.h"
#include "harness/census.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/capability.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

static enum ibv_wc_status write_of(uint32_t length)
{
    return status_of(request(IBV_WR_RDMA_WRITE, length));
}

static struct ibv_send_wr *chain(enum ibv_wr_opcode opcode, int count, unsigned flags)
{
    struct ibv_send_wr *first = request(opcode, 64);
    first->send_flags = flags;
    first->next = count > 1 ? chain(opcode, count - 1, flags) : NULL;
    return first;
}

static bool has_completion(const end *self)
{
    return ibv_poll_cq(self->cq, 1, &(struct ibv_wc){0}) != 0;
}

/* ---- Queues -------------------------------------------------------------------------------- */

static void a_slot_is_free_only_once_a_completion_is_polled(void)
{
    rig_open("");
    check_equal(post(request(IBV_WR_RDMA_WRITE, 8)), EINVAL);
    check_equal(post_receive(&here, 8), EINVAL);
    rig_connect();
    check_equal(post(chain(IBV_WR_RDMA_WRITE, DEPTH - 1, 0)), 0);
    check_equal(post(request(IBV_WR_RDMA_WRITE, 64)), 0);
    check_soon(card_count(0).bytes == 64 * DEPTH);
    check_equal(post(request(IBV_WR_RDMA_WRITE, 8)), ENOMEM);
    check(completion_of(&here).status == IBV_WC_SUCCESS && !has_completion(&here));
    card_counts counts = card_count(0);
    check(counts.requests[IBV_WR_RDMA_WRITE] == DEPTH && counts.signalled == 1);
    check(counts.bytes_with[1] == 64 * DEPTH && card_count(CARD_ALL).queue_pairs == 2);
    check_equal(post(chain(IBV_WR_RDMA_WRITE, DEPTH, 0)), 0);
    for (int i = 0; i <= DEPTH; i++)
        check_equal(post_receive(&here, 8), i < DEPTH ? 0 : ENOMEM);
}

static void an_overrun_breaks_the_queue_and_its_queue_pairs(void)
{
    rig_open("");
    struct ibv_cq *small = ibv_create_cq(here.context, 2, NULL, NULL, 0);
    struct ibv_qp_init_attr shape = {
        .send_cq = small, .recv_cq = small, .cap = {DEPTH, 0, 1, 0, 0}, .qp_type = IBV_QPT_RC};
    check(ibv_destroy_qp(here.qp) == 0 && (here.qp = ibv_create_qp(here.pd, &shape)));
    check(ibv_destroy_cq(here.cq) == 0);
    here.cq = small;
    here.number = here.qp->qp_num;
    rig_connect();
    check_equal(post(chain(IBV_WR_RDMA_WRITE, 3, IBV_SEND_SIGNALED)), 0);
    check_equal(event_of(&here), IBV_EVENT_CQ_ERR);
    check_equal(event_of(&here), IBV_EVENT_QP_FATAL);
    check(ibv_poll_cq(small, 1, &(struct ibv_wc){0}) < 0 && state_of(&here) == IBV_QPS_ERR);
}

static void a_reset_drops_the_completions_that_were_not_polled(void)
{
    rig_start("");
    check(post_receive(&here, 8) == 0 && ibv_req_notify_cq(here.cq, 0) == 0);
    check_equal(end_move(&here, IBV_QPS_ERR, IBV_QP_STATE), 0);
    check_soon(is_readable(here.channel->fd));
    rig_connect();
    check(!has_completion(&here) && write_of(8) == IBV_WC_SUCCESS);
}

static void a_write_without_a_fence_overtakes_a_read(void)
{
    rig_start("");
    struct ibv_send_wr *read = request(IBV_WR_RDMA_READ, 64);
    read->next = request(IBV_WR_RDMA_WRITE, 64);
    memset(here.bytes, 7, 64);
    check(status_of(read) == IBV_WC_SUCCESS && here.bytes[0] == 7 && here.bytes[63] == 7);
}

static void reads_in_flight_are_bounded_at_both_ends(void)
{
    rig_open("latency=20ms");
    here.attr.max_rd_atomic = 2;
    there.attr.max_dest_rd_atomic = 2;
    rig_connect();
    uint64_t began = far_now();
    check_equal(post(chain(IBV_WR_RDMA_READ, 6, IBV_SEND_SIGNALED)), 0);
    for (int i = 0; i < 6; i++)
        check_equal(completion_of(&here).status, IBV_WC_SUCCESS);
    check(far_now() - began >= 3 * 20 * FAR_MILLISECOND);

    here.attr.max_rd_atomic = 3;
    rig_connect();
    card_set(0, "hold=1");
    check_equal(post(chain(IBV_WR_RDMA_READ, 3, 0)), 0);
    card_set(0, "hold=0");
    check_equal(completion_of(&here).status, IBV_WC_REM_INV_REQ_ERR);
}

static void a_rate_limits_the_bytes_moved(void)
{
    rig_start("rate=20M");
    uint64_t began = far_now();
    check(write_of(END_BYTES) == IBV_WC_SUCCESS && far_now() - began >= 45 * FAR_MILLISECOND);
    check(memcmp(here.bytes, there.bytes, END_BYTES) == 0);
}

/* ---- The network --------------------------------------------------------------------------- */

static void a_port_goes_down_and_comes_back(void)
{
    struct ibv_port_attr port;
    rig_start("hurry=20");
    card_set(1, "up=0");
    check(event_of(&there) == IBV_EVENT_PORT_ERR && !is_readable(here.context->async_fd));
    check(ibv_query_port(there.context, 1, &port) == 0 && port.state == IBV_PORT_DOWN);
    check_equal(write_of(8), IBV_WC_RETRY_EXC_ERR);

    check(!end_move(&here, IBV_QPS_RESET, IBV_QP_STATE) && !end_move(&here, IBV_QPS_INIT, TO_INIT));
    uint64_t began = far_now();
    check_equal(end_move(&here, IBV_QPS_RTR, TO_RTR), ETIMEDOUT);
    check(far_now() - began >= FAR_SECOND / 20 && state_of(&here) == IBV_QPS_INIT);
    card_set(1, "up=1");
    check_equal(event_of(&there), IBV_EVENT_PORT_ACTIVE);
    rig_connect();
    check_equal(write_of(8), IBV_WC_SUCCESS);
}

static void a_lost_answer_leaves_an_atomic_done_once(void)
{
    rig_start("lose_acks=1");
    struct ibv_send_wr *add = request(IBV_WR_ATOMIC_FETCH_AND_ADD, 8);
    add->wr.atomic.compare_add = 1;
    *(uint64_t *)there.bytes = 0;
    check(status_of(add) == IBV_WC_RETRY_EXC_ERR && *(uint64_t *)there.bytes == 1);
}

static void a_write_on_the_wire_outlives_its_sender(void)
{
    rig_start("latency=200ms");
    memset(there.bytes, 0, 64);
    memset(here.bytes, 7, 64);
    check_equal(post(request(IBV_WR_RDMA_WRITE, 64)), 0);
    check_soon(card_count(0).requests[IBV_WR_RDMA_WRITE] == 1);
    check(ibv_destroy_qp(here.qp) == 0);
    here.qp = NULL;
    check_soon(((volatile uint8_t *)there.bytes)[63] == 7);
}

static void a_narrow_switch_drops_only_long_packets(void)
{
    rig_start("switch_mtu=1024");
    check(write_of(1024) == IBV_WC_SUCCESS && write_of(1025) == IBV_WC_RETRY_EXC_ERR);
    here.attr.path_mtu = there.attr.path_mtu = IBV_MTU_1024;
    rig_connect();
    check_equal(write_of(100000), IBV_WC_SUCCESS);
    there.attr.path_mtu = IBV_MTU_512;
    rig_connect();
    check_equal(write_of(1024), IBV_WC_REM_INV_REQ_ERR);
}

static void a_new_address_is_an_event_and_ends_connections(void)
{
    static const char *const profiles[] = {"profile=mlx5", "profile=mlx5_ib"};
    for (int i = 0; i < 2; i++, test_clean_up()) {
        rig_start(profiles[i]);
        check_equal(write_of(8), IBV_WC_SUCCESS);
        card_set(0, "address=1");
        check_equal(event_of(&here), i ? IBV_EVENT_LID_CHANGE : IBV_EVENT_GID_CHANGE);
        check_equal(write_of(8), IBV_WC_RETRY_EXC_ERR);
    }
}

static void a_router_passes_only_roce_v2(void)
{
    rig_start("rails=routed hurry=100");
    check_equal(write_of(8), IBV_WC_SUCCESS);
    here.attr.ah_attr.grh.sgid_index--;
    check(!end_move(&here, IBV_QPS_RESET, IBV_QP_STATE) && !end_move(&here, IBV_QPS_INIT, TO_INIT));
    check_equal(end_move(&here, IBV_QPS_RTR, TO_RTR), ETIMEDOUT);
}

static void isolated_rails_do_not_meet(void)
{
    rig_start("profile=mlx5_ib rails=isolated");
    check_equal(write_of(8), IBV_WC_RETRY_EXC_ERR);
}

static void two_limited_members_cannot_talk(void)
{
    rig_start("profile=mlx5_ib limited_pkey=1");
    check_equal(write_of(8), IBV_WC_RETRY_EXC_ERR);
    here.attr.pkey_index = there.attr.pkey_index = 1;
    rig_connect();
    check_equal(write_of(8), IBV_WC_SUCCESS);
}

/* ---- Profiles and limits ------------------------------------------------------------------- */

static void windows_depend_on_the_profile(void)
{
    struct ibv_device_attr limits;
    rig_start("profile=bnxt_re");
    check(!ibv_query_device(here.context, &limits) &&
          limits.device_cap_flags & IBV_DEVICE_MEM_WINDOW);
    check_refused(ibv_alloc_mw(here.pd, IBV_MW_TYPE_1), EOPNOTSUPP);
    test_clean_up();

    rig_start("profile=mlx5");
    struct ibv_mw *window = ibv_alloc_mw(here.pd, IBV_MW_TYPE_1);
    struct ibv_mw_bind bind = {.bind_info = {here.mr, 0, (UINT64_C(2) << 30) + 1, 0}};
    check(ibv_bind_mw(here.qp, window, &bind) == EOPNOTSUPP && ibv_dealloc_mw(window) == 0);
}

static void a_send_invalidates_a_window_of_type_2(void)
{
    rig_start("");
    struct ibv_mw *window = ibv_alloc_mw(there.pd, IBV_MW_TYPE_2);
    struct ibv_mr *memory =
        keep_registered(ibv_reg_mr(there.pd, there.bytes, 64, IBV_ACCESS_MW_BIND));
    there.rkey = ibv_inc_rkey(window->rkey);
    struct ibv_send_wr *bind = request(IBV_WR_BIND_MW, 0);
    bind->bind_mw.mw = window;
    bind->bind_mw.rkey = there.rkey;
    bind->bind_mw.bind_info =
        (struct ibv_mw_bind_info){memory, (uintptr_t)there.bytes, 64, IBV_ACCESS_REMOTE_READ};
    check(!ibv_post_send(there.qp, bind, &bind) && !completion_of(&there).status);
    check_equal(status_of(request(IBV_WR_RDMA_READ, 64)), IBV_WC_SUCCESS);
    struct ibv_send_wr *send = request(IBV_WR_SEND_WITH_INV, 0);
    send->invalidate_rkey = there.rkey;
    check(!post_receive(&there, 8) && !status_of(send));
    check(completion_of(&there).wc_flags & IBV_WC_WITH_INV);
    check_equal(status_of(request(IBV_WR_RDMA_READ, 64)), IBV_WC_REM_ACCESS_ERR);
    check_equal(ibv_dealloc_mw(window), 0);
}

static void registrations_have_a_size_a_budget_and_a_delay(void)
{
    uint64_t pages = END_BYTES / (uint64_t)getpagesize();
    rig_start("profile=ionic atomics=0");
    check_equal(post(request(IBV_WR_ATOMIC_FETCH_AND_ADD, 8)), EOPNOTSUPP);
    card_set(0, "max_mr_size=512K");
    check_refused(ibv_reg_mr(here.pd, here.bytes, END_BYTES, 0), ENOMEM);
    card_set(0, test_text("max_mr_size=1M pin_delay=50s max_pages=%" PRIu64, 2 * pages));
    uint64_t began = far_now();
    keep_registered(ibv_reg_mr(here.pd, here.bytes, END_BYTES, 0));
    check(far_now() - began >= 50 * FAR_SECOND / 1024 && card_count(0).pinned_pages == 2 * pages);
    check_refused(ibv_reg_mr(here.pd, here.bytes, 1, 0), ENOMEM);
}

static far_status register_past_the_limit(void *unused)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct none[_LINUX_CAPABILITY_U32S_3] = {0};
    (void)unused;
    end_open(&here, 0);
    card_set(0, "memlock=1");
    check(syscall(SYS_capset, &header, none) == 0);
    check(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){4096, 4096}) == 0);
    check_refused(ibv_reg_mr(here.pd, here.bytes, 1, 0), ENOMEM);
    check(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){0, 0}) == 0);
    check_refused(ibv_reg_mr(here.pd, here.bytes, 1, 0), EPERM);
    end_close(&here);
    return FAR_OK;
}

static void the_limit_on_locked_memory_applies(void)
{
    card_start(NULL);
    check_ok(process_call(process_start(NULL), register_past_the_limit, NULL, 0));
}

static void the_null_card_completes_in_the_post_and_moves_nothing(void)
{
    rig_start("profile=null");
    check(ibv_req_notify_cq(here.cq, 0) == 0);
    for (int i = 0; i < 3 * DEPTH; i++)
        check(post(request(IBV_WR_RDMA_READ, 64)) == 0 && has_completion(&here));
    check(memcmp(here.bytes, there.bytes, 64) != 0);
    check_soon(is_readable(here.channel->fd));
    check(!post_receive(&there, 64) && !status_of(request(IBV_WR_SEND, 64)));
    check(memcmp(here.bytes, there.bytes, 64) == 0);
}

/* ---- Processes ----------------------------------------------------------------------------- */

static far_status open_and_connect(void *initiator)
{
    end_open(&there, 0);
    end_connect(&there, initiator);
    memset(there.bytes, 7, END_BYTES);
    *(end *)initiator = there;
    return FAR_OK;
}

static void a_stopped_owner_is_served_and_a_dead_one_is_not(void)
{
    card_start("hosts=2");
    end_open(&here, 0);
    test_defer(end_close, &here);
    card_use_host(1);
    process *owner = process_start(NULL);
    there = here;
    check_ok(process_call(owner, open_and_connect, &there, sizeof there));
    end_connect(&here, &there);
    process_stop(owner);
    check(!status_of(request(IBV_WR_RDMA_READ, END_BYTES)) && here.bytes[END_BYTES - 1] == 7);
    check(card_count(0).bytes_with[CARD(1, 0)] == END_BYTES);
    process_kill(owner);
    check_equal(status_of(request(IBV_WR_RDMA_READ, 8)), IBV_WC_RETRY_EXC_ERR);
    card_counts left = card_count(CARD(1, 0));
    check(!left.contexts && !left.queue_pairs && !left.registrations && !left.pinned_pages);
}

static void unmapping_registered_memory_is_counted(void)
{
    rig_start("");
    check(munmap(there.bytes, END_BYTES) == 0);
    check(write_of(8) == IBV_WC_SUCCESS && card_count(1).strays == 1);
    there.bytes = NULL;
}

static void the_fabric_sleeps_and_leaves_nothing(void)
{
    char folder[PATH_MAX];
    struct ucred fabric;
    rig_start("");
    check(write_of(8) == IBV_WC_SUCCESS && post_receive(&there, 8) == 0);
    check(!getsockopt(here.context->cmd_fd, SOL_SOCKET, SO_PEERCRED, &fabric,
                      &(socklen_t){sizeof fabric}));
    uint64_t before;
    check_soon((before = census_cpu_time(fabric.pid), test_sleep(30 * FAR_MILLISECOND),
                census_cpu_time(fabric.pid) == before));
    snprintf(folder, sizeof folder, "%s", getenv("STANDIN_CARD_FABRIC"));
    test_clean_up();
    check(access(folder, F_OK) != 0);
}

/* ---- GPUs ---------------------------------------------------------------------------------- */

static void need_gpus(void)
{
    if (gpu_lacking() || !gpu_is_standin())
        skip_because("it needs the stand-in CUDA driver");
}

static void *driver_call(const char *name)
{
    return dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
}

static void close_descriptor(void *descriptor)
{
    close(*(int *)descriptor);
}

/* The descriptor lasts until the case ends. */
static int export(void *memory, size_t length)
{
    enum { DMA_BUF_FD = 1 };
    int (*call)(void *handle, uint64_t address, size_t size, int type, unsigned long long flags);
    int *descriptor = test_memory(1, sizeof *descriptor);
    *(void **)&call = driver_call("cuMemGetHandleForAddressRange");
    check(call(descriptor, (uintptr_t)memory, length, DMA_BUF_FD, 0) == 0);
    test_defer(close_descriptor, descriptor);
    return *descriptor;
}

static uint8_t *allocate_chain(void)
{
    need_gpus();
    uint8_t *memory = gpu_allocate(1, GPU_CHAIN, 4 * FAR_MIB);
    test_defer(gpu_free, memory);
    return memory;
}

static bool gpu_holds(const uint8_t *memory, const uint8_t *expected)
{
    uint8_t found[8192];
    gpu_copy(found, memory, sizeof found);
    return memcmp(found, expected, sizeof found) == 0;
}

static struct ibv_send_wr *request_at(enum ibv_wr_opcode opcode, const uint8_t *address)
{
    struct ibv_send_wr *made = request(opcode, 8192);
    made->wr.rdma.remote_addr = (uintptr_t)address;
    return made;
}

static void a_dmabuf_takes_five_flags_and_its_own_range(void)
{
    uint8_t *memory = allocate_chain();
    rig_open("");
    int dmabuf = export(memory, FAR_MIB);
    check_refused(ibv_reg_mr(there.pd, memory, FAR_MIB, EVERY_ACCESS), EFAULT);
    check_refused(ibv_reg_dmabuf_mr(there.pd, 0, FAR_MIB, 0, dmabuf, IBV_ACCESS_MW_BIND), EINVAL);
    check_refused(ibv_reg_dmabuf_mr(there.pd, 1, FAR_MIB, 1, dmabuf, 0), EINVAL);
    check_refused(ibv_reg_dmabuf_mr(there.pd, 1, 64, 0, dmabuf, 0), EINVAL);
    check_refused(ibv_reg_dmabuf_mr(there.pd, 0, 64, 0, there.channel->fd, 0), EINVAL);
    check_refused(ibv_reg_dmabuf_mr(there.pd, 0, 64, 0, -1, 0), EBADF);
    keep_registered(ibv_reg_dmabuf_mr(there.pd, 0, FAR_MIB, 0, dmabuf,
                                      EVERY_ACCESS | IBV_ACCESS_RELAXED_ORDERING));
    check(card_count(1).dmabuf_made == 1 && card_count(1).relaxed_made == 1);
    card_set(1, "dmabuf=0");
    check_refused(ibv_reg_dmabuf_mr(there.pd, 0, 64, 0, dmabuf, 0), EOPNOTSUPP);
}

static void a_registration_keeps_the_pages_of_a_gpu(void)
{
    for (int peer = 0; peer < 2; peer++, test_clean_up()) {
        uint8_t *memory = allocate_chain();
        uint8_t *seam = memory + 2 * FAR_MIB - 100;
        rig_start(test_text("peer_memory=%d", peer));
        struct ibv_mr *region =
            peer ? ibv_reg_mr(there.pd, seam, 8192, EVERY_ACCESS)
                 : ibv_reg_dmabuf_mr(there.pd, (uint64_t)(seam - memory), 8192, (uintptr_t)seam,
                                     export(memory, 4 * FAR_MIB), EVERY_ACCESS);
        there.rkey = keep_registered(region)->rkey;
        check(!status_of(request_at(IBV_WR_RDMA_WRITE, seam)) && gpu_holds(seam, here.bytes));
        check(card_count(1).gpu_bytes[1] == 8192 &&
              card_count(1).peer_memory_made == (uint64_t)peer);

        memcpy(there.bytes, here.bytes, 8192);
        memset(here.bytes, 0, 8192);
        gpu_sleep(memory);
        gpu_wake(memory);
        check(!status_of(request_at(IBV_WR_RDMA_READ, seam)));
        check(memcmp(here.bytes, there.bytes, 8192) == 0);
        check(!status_of(request_at(IBV_WR_RDMA_WRITE, seam)) && !gpu_holds(seam, here.bytes));
    }
}

static void a_completion_overtakes_gpu_data_until_the_card_reads(void)
{
    uint8_t *memory = allocate_chain();
    rig_start("peer_memory=1 gpu_lag=1000s");
    there.rkey = keep_registered(ibv_reg_mr(there.pd, memory, FAR_MIB, EVERY_ACCESS))->rkey;
    check(!status_of(request_at(IBV_WR_RDMA_WRITE, memory)) && !gpu_holds(memory, here.bytes));
    check(!status_of(request(IBV_WR_RDMA_READ, 0)) && !gpu_holds(memory, here.bytes));
    struct ibv_send_wr *flush = request_at(IBV_WR_RDMA_READ, memory + 65536);
    flush->sg_list->addr += 65536;
    check(!status_of(flush) && gpu_holds(memory, here.bytes));

    card_set(1, "gpu_lag=5ms");
    check(!status_of(request_at(IBV_WR_RDMA_WRITE, memory + 8192)));
    check_soon(gpu_holds(memory + 8192, here.bytes));
}

/* The folder of the PCIe switch above a device. */
static char *switch_of(const char *device)
{
    char *path = test_memory(1, PATH_MAX);
    check_that(realpath(test_text("%s/../..", device), path), "there is no %s", device);
    return path;
}

static void each_gpu_shares_a_switch_with_one_card(void)
{
    enum { PCI_BUS_ID = 33 };
    int (*attribute)(int *value, int name, int device);
    need_gpus();
    card_start("cards=8 skew=3 traffic_class=106");
    const char *sysfs = getenv("SYSFS_PATH");
    *(void **)&attribute = driver_call("cuDeviceGetAttribute");
    for (int gpu = 0, bus; gpu < CARD_GPUS; gpu++) {
        check(attribute(&bus, PCI_BUS_ID, gpu) == 0);
        char *wanted = switch_of(test_text("%s/bus/pci/devices/0000:%02x:00.0", sysfs, bus));
        for (int card = 0; card < CARD_PER_HOST; card++) {
            char *found = switch_of(test_text("%s/class/infiniband/mlx5_%d/device", sysfs, card));
            check((strcmp(found, wanted) == 0) == (card_describe(card).gpu == gpu));
        }
    }
    check(card_describe(0).gpu == 3);
    check(!access(test_text("%s/class/infiniband/mlx5_7/tc/1/traffic_class", sysfs), R_OK));
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(a_slot_is_free_only_once_a_completion_is_polled),
        TEST(an_overrun_breaks_the_queue_and_its_queue_pairs),
        TEST(a_reset_drops_the_completions_that_were_not_polled),
        TEST(a_write_without_a_fence_overtakes_a_read),
        TEST(reads_in_flight_are_bounded_at_both_ends),
        TEST(a_rate_limits_the_bytes_moved),
        TEST(a_port_goes_down_and_comes_back),
        TEST(a_lost_answer_leaves_an_atomic_done_once),
        TEST(a_write_on_the_wire_outlives_its_sender),
        TEST(a_narrow_switch_drops_only_long_packets),
        TEST(a_new_address_is_an_event_and_ends_connections),
        TEST(a_router_passes_only_roce_v2),
        TEST(isolated_rails_do_not_meet),
        TEST(two_limited_members_cannot_talk),
        TEST(windows_depend_on_the_profile),
        TEST(a_send_invalidates_a_window_of_type_2),
        TEST(registrations_have_a_size_a_budget_and_a_delay),
        TEST(the_limit_on_locked_memory_applies),
        TEST(the_null_card_completes_in_the_post_and_moves_nothing),
        TEST(a_stopped_owner_is_served_and_a_dead_one_is_not),
        TEST(unmapping_registered_memory_is_counted),
        TEST(the_fabric_sleeps_and_leaves_nothing),
        TEST(a_dmabuf_takes_five_flags_and_its_own_range),
        TEST(a_registration_keeps_the_pages_of_a_gpu),
        TEST(a_completion_overtakes_gpu_data_until_the_card_reads),
        TEST(each_gpu_shares_a_switch_with_one_card),
    };
    check(setenv("STANDIN_CUDA_GPUS", "8", 1) == 0);
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
