/* Rails, failures and pinning on the two wires that scripts/with-softroce makes:
 *
 *     initiator   rxe0 veth0 --- veth1 rxe1   owner
 *                 rxe2 veth2 --- veth3 rxe3
 */
#include "harness/plan.h"
#include "window/ranks.h"

#include <farcopy/cache.h>
#include <farcopy/network.h>

#include <linux/capability.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

typedef struct wires {
    node *initiator;
    node *owner;
    far_peer *peer;
    buffer *local;
    buffer *remote;
} wires;

static void run(void *command)
{
    int status = system(command); /* NOLINT(cert-env33-c,concurrency-mt-unsafe) */
    check_that(status == 0, "'%s' failed", (char *)command);
}

static void unshape_all(void *unused)
{
    (void)unused;
    run("for d in lo veth0 veth2 veth3; do tc qdisc del dev $d root 2>/dev/null; done; true");
}

/* Runs a command of tc, whose effect lasts until the case ends at the latest. */
static void shape(char *command)
{
    test_defer(unshape_all, NULL);
    run(command);
}

static void need_guest(void)
{
    if (access("/sys/class/infiniband/rxe3", F_OK) != 0 || !test_emulated())
        skip_because("it changes network devices, so it runs under tests/rdma/on-softroce alone");
}

static wires open_wires(uint64_t bytes, const char *options)
{
    need_guest();
    test_setenv("FARCOPY_RDMA_TIMEOUT", "1s");
    const char *common = test_text("paths=rdma spin=off log=error %s", options);
    wires two = {.initiator =
                     node_start(NULL, "initiator", test_text("rdma_devices=rxe0,rxe2 %s", common)),
                 .owner = node_start(process_start(NULL), "owner",
                                     test_text("%s rdma_devices=rxe1:1,rxe3", common))};
    two.local = buffer_create(two.initiator, &host_medium, bytes);
    two.remote = buffer_create(two.owner, &host_medium, bytes);
    buffer_open(two.local, 0);
    buffer_open(two.remote, 0);
    two.peer = node_meet(two.initiator, two.owner);
    return two;
}

static plan *whole(const wires *two, far_operation operation)
{
    plan *moves = plan_create(operation, two->local, two->peer, two->remote, 4096);
    plan_scatter(moves, 16 * FAR_KIB, 256 * FAR_KIB);
    buffer_fill(plan_source(moves));
    return moves;
}

static plan *tiny(const wires *two, far_operation operation)
{
    plan *moves = plan_create(operation, two->local, two->peer, two->remote, 1);
    plan_add(moves, 100, 200, 300);
    return moves;
}

/* Zero until it has first connected. */
static far_rail_info rail(const wires *two, int wire)
{
    far_rail_info rails[4] = {{.size = sizeof *rails}};
    size_t count;
    check_ok(far_agent_rails(two->initiator->agent, two->peer, rails, FAR_COUNT(rails), &count));
    check(count <= 3); /* TCP has one too */
    for (size_t i = 0; i < count; i++)
        if (strcmp(rails[i].name, wire ? "rxe2:1>rxe3:1" : "rxe0:1>rxe1:1") == 0)
            return rails[i];
    return (far_rail_info){0};
}

static void connect_both(const wires *two)
{
    check_soon(plan_verify(tiny(two, FAR_READ), NULL).status == FAR_OK && rail(two, 0).up &&
               rail(two, 1).up);
}

static void await_and_check(job *moving)
{
    check_ok(job_wait(moving, PATIENCE));
    plan_apply(moving->plan);
    buffer_check(moving->plan->local);
    buffer_check(moving->plan->remote);
}

static far_cache_info registrations(void)
{
    far_cache_info info = FAR_INIT(info);
    check_ok(far_cache_describe(FAR_CACHE_VERBS, &info));
    return info;
}

/* ---- Rails --------------------------------------------------------------------------------- */

static void both_rails_carry_data_and_yield_samples(void)
{
    wires two =
        open_wires(2 * FAR_MIB, "rdma_gid_index=1 rdma_traffic_class=96 rdma_service_level=3");
    connect_both(&two);
    plan_verify(whole(&two, FAR_WRITE), NULL);
    check_soon(plan_verify(whole(&two, FAR_READ), NULL).status == FAR_OK &&
               far_min(rail(&two, 0).bytes, rail(&two, 1).bytes) >= 64 * FAR_KIB);
    for (int wire = 0; wire < 2; wire++) {
        far_rail_info info = rail(&two, wire);
        check(strcmp(info.path, "rdma") == 0 && info.samples > 0 && info.speed > 0);
        check(info.bytes_in_flight == 0);
    }
}

static void a_shaped_rail_is_measured_and_given_less(void)
{
    const uint64_t rate = 1000000;
    wires two = open_wires(2 * FAR_MIB, "");
    shape("tc qdisc replace dev veth2 root tbf rate 8mbit burst 16kb limit 4mb");
    connect_both(&two);
    for (int round = 0; round < 3; round++)
        plan_verify(whole(&two, FAR_WRITE), NULL);
    far_rail_info plain = rail(&two, 0);
    far_rail_info shaped = rail(&two, 1);
    check_that(shaped.samples > 0 && shaped.speed < 2 * rate && shaped.speed < plain.speed &&
                   shaped.bytes > 0 && 2 * shaped.bytes < plain.bytes,
               "%" PRIu64 " bytes at %" PRIu64 " a second, and shaped %" PRIu64 " at %" PRIu64,
               plain.bytes, plain.speed, shaped.bytes, shaped.speed);
}

/* The wire is first slowed so far that a chunk on it has begun, and cannot end, when it is cut. */
static void cut_in_mid_transfer(far_operation operation)
{
    wires two = open_wires(2 * FAR_MIB, "");
    connect_both(&two);
    plan *moves = whole(&two, operation);
    const char *sender = operation == FAR_READ ? "veth3" : "veth2";
    shape(test_text("tc qdisc replace dev %s root tbf rate 8kbit burst 8kb limit 4mb", sender));
    job *moving = job_start(moves, &(far_transfer_options){.notification = ""});
    check_soon(rail(&two, 1).bytes_in_flight > 0 || rail(&two, 1).failures > 0);
    run(test_text("tc qdisc replace dev %s root netem loss 100%%", sender));
    await_and_check(moving);
    check(rail(&two, 1).failures > 0 && !rail(&two, 1).up);
    check(node_describe(two.owner).notifications_received == 1);

    run(test_text("tc qdisc del dev %s root", sender));
    connect_both(&two);
    uint64_t before = rail(&two, 1).bytes;
    check_soon(plan_verify(whole(&two, operation), NULL).status == FAR_OK &&
               rail(&two, 1).bytes > before);
}

static void a_rail_that_is_cut_in_mid_read_fails_over_and_returns(void)
{
    cut_in_mid_transfer(FAR_READ);
}

static void a_rail_that_is_cut_in_mid_write_fails_over_and_returns(void)
{
    cut_in_mid_transfer(FAR_WRITE);
}

static void a_rail_whose_link_goes_down_fails_over(void)
{
    wires two = open_wires(2 * FAR_MIB, "");
    connect_both(&two);
    run("ip link set veth1 down");
    test_defer(run, "ip link set veth1 up");
    plan_verify(whole(&two, FAR_WRITE), NULL);
    check(!rail(&two, 0).up && rail(&two, 0).failures > 0);
}

/* The first write is held up on the wire until after the second has been posted. */
static void a_cancelled_write_in_a_queue_never_lands_after_a_later_one(void)
{
    wires two = open_wires(FAR_MIB, "");
    connect_both(&two);
    plan *first = whole(&two, FAR_WRITE);
    plan_verify(first, NULL);
    buffer_fill(two.local);
    shape("for d in 0 2; do tc qdisc replace dev veth$d root netem delay 700ms; done");
    job *doomed = job_start(first, NULL);
    check_soon(rail(&two, 0).bytes_in_flight + rail(&two, 1).bytes_in_flight > 0);
    check_ok(job_cancel(doomed));
    check(job_outcome(doomed).cause == FAR_ERR_CANCELLED);
    buffer_fill(two.local);
    run("for d in 0 2; do tc qdisc change dev veth$d root netem delay 0ms; done");
    plan_verify(first, NULL);
    test_sleep(700 * FAR_MILLISECOND);
    buffer_check(two.remote);
}

static void tcp_takes_over_where_no_packet_passes(void)
{
    wires two = open_wires(FAR_MIB, "paths=rdma,tcp");
    shape("for d in 0 2; do tc qdisc replace dev veth$d root netem loss 100%; done");
    outcome ended = plan_verify(tiny(&two, FAR_WRITE), NULL);
    check(strcmp(ended.path, "tcp") == 0 && ended.fallback && strstr(ended.reason, "RDMA ports"));
}

/* ---- The control connection ---------------------------------------------------------------- */

static void break_connections(void)
{
    for (int descriptor = 3; descriptor < 256; descriptor++) {
        struct sockaddr_in peer = {0};
        socklen_t length = sizeof peer;
        if (getpeername(descriptor, (struct sockaddr *)&peer, &length) == 0 &&
            peer.sin_family != AF_UNIX)
            (void)shutdown(descriptor, SHUT_RDWR);
    }
}

static void a_transfer_outlives_its_control_connection(void)
{
    wires two = open_wires(2 * FAR_MIB, "paths=rdma tls=on");
    for (far_operation operation = FAR_READ; operation <= FAR_WRITE; operation++) {
        connect_both(&two);
        job *moving = job_start(whole(&two, operation), NULL);
        check_soon(job_outcome(moving).bytes_done > 0);
        break_connections();
        await_and_check(moving);
    }
    check_soon(node_describe(two.owner).sessions == 1);
}

enum { ADDITIONS = 20, PUT_BYTES = 200000 };

/* Atomics are calls, and the large put has an unregistered origin. */
static void use_a_window(rank *self)
{
    uint64_t *memory = calloc(1, 8 + PUT_BYTES);
    uint8_t *origin = malloc(PUT_BYTES);
    far_window *window;
    check(memory && origin);
    check_ok(far_window_create(self->world, memory, 8 + PUT_BYTES, &window));
    for (uint64_t i = 0, one = 1, before; i < ADDITIONS; i++) {
        check_ok(
            far_window_fetch_and_op(window, &one, &before, FAR_UINT64, FAR_SUM, !self->number, 0));
        check(before == i);
    }
    memset(origin, 7, PUT_BYTES);
    check_ok(far_window_put(window, origin, PUT_BYTES, !self->number, 8, NULL));
    check_ok(far_window_fence(window));
    check(memory[0] == ADDITIONS && memcmp(memory + 1, origin, PUT_BYTES) == 0);
    check_ok(far_window_release(window));
    free(origin);
    free(memory);
}

static void windows_work_over_rdma(void)
{
    need_guest();
    uint64_t before = registrations().misses;
    ranks_run(2, (const char *const[]){"paths=rdma rdma_devices=rxe0 spin=off", NULL},
              use_a_window);
    check(registrations().misses > before);
}

/* ---- Pinning ------------------------------------------------------------------------------- */

/* The card would go on reading the old pages if the registration were used again. */
static void memory_is_pinned_again_only_once_it_has_changed(void)
{
    const uint64_t bytes = 512 * FAR_KIB; /* too few to be pinned ahead */
    wires two = open_wires(bytes, "rdma_devices=rxe0");
    uint64_t before = registrations().misses;
    for (int round = 0; round < 6; round++) {
        if (round >= 3)
            check(mmap(far_pointer(two.local->place.address), bytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED);
        if (round)
            buffer_open(two.local, 0);
        buffer_fill(two.local);
        plan_verify(tiny(&two, FAR_WRITE), NULL);
        check(registrations().misses - before == (round < 3 ? 1 : (uint64_t)round - 1));
        buffer_close(two.local);
    }
}

static far_status accept_limit(void *bytes)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct none[2] = {0};
    struct rlimit limit = {*(uint64_t *)bytes, *(uint64_t *)bytes};
    check(setrlimit(RLIMIT_MEMLOCK, &limit) == 0 && syscall(SYS_capset, &header, none) == 0);
    return FAR_OK;
}

static void the_locked_memory_limit_evicts_and_then_is_named(void)
{
    const uint64_t part = 256 * FAR_KIB;
    wires two = open_wires(4 * FAR_MIB, "rdma_devices=rxe0");
    process *home = process_start(NULL);
    uint64_t limit = 3 * part;
    check_ok(process_call(home, accept_limit, &limit, sizeof limit));
    node *limited = node_start(home, "limited", "paths=rdma rdma_devices=rxe0");
    buffer *its = buffer_create(limited, &host_medium, 4 * FAR_MIB);
    buffer_register_many(its, part, part, 8);
    buffer_register(its, 8 * part, 8 * part, 0);
    far_peer *peer = node_meet(limited, two.owner);
    for (uint64_t i = 0; i <= 8; i++) {
        plan *moves = plan_create(FAR_READ, its, peer, two.remote, 1);
        plan_add(moves, i * part, i * part, 1000);
        outcome ended = i < 8 ? plan_verify(moves, NULL) : plan_run(moves, NULL);
        check_error(far_fail(ended.status, "%s", ended.message), i < 8 ? FAR_OK : FAR_ERR_LIMIT,
                    i < 8 ? "" : "(RLIMIT_MEMLOCK, ulimit -l) is 768KiB");
    }

    /* The same where that agent is the owner. */
    plan *moves = plan_create(FAR_READ, two.local, node_meet(two.initiator, limited), its, 1);
    plan_add(moves, 0, 8 * part, 1000);
    outcome ended = plan_run(moves, NULL);
    check_error(far_fail(ended.status, "%s", ended.message), FAR_ERR_LIMIT, "RLIMIT_MEMLOCK");
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(both_rails_carry_data_and_yield_samples),
        TEST(a_shaped_rail_is_measured_and_given_less),
        TEST(a_rail_that_is_cut_in_mid_read_fails_over_and_returns),
        TEST(a_rail_that_is_cut_in_mid_write_fails_over_and_returns),
        TEST(a_cancelled_write_in_a_queue_never_lands_after_a_later_one),
        TEST(tcp_takes_over_where_no_packet_passes),
        TEST(a_transfer_outlives_its_control_connection),
        TEST(windows_work_over_rdma),
        TEST(memory_is_pinned_again_only_once_it_has_changed),
        TEST(the_locked_memory_limit_evicts_and_then_is_named),
        TEST(a_rail_whose_link_goes_down_fails_over),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
