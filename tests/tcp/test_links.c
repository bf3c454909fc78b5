/* Several links between two hosts: finding them, sharing the work, and losing them. */
#include <farcopy/window.h>

#include "tcp/traffic.h"

#include <string.h>
#include <unistd.h>

/* Slow enough for the links, and not a busy machine, to set the pace. */
static const unsigned even[] = {200, 200, 0};
static const unsigned uneven[] = {200, 50, 0};
#define BULK (16 * FAR_MIB)

/* ---- Finding rails ------------------------------------------------------------------------- */

static void check_rails(const duo *two, size_t count, const char *name)
{
    far_rail_info rails[MOST_RAILS];
    plan_verify(duo_bulk(two, FAR_WRITE), NULL);
    check_soon(plan_run(duo_small(two, FAR_WRITE, 0), NULL).status == FAR_OK &&
               duo_rails(two, rails) == count);
    far_rail_info rail = duo_rail(two, name);
    check_that(rail.up && strcmp(rail.name, name) == 0, "there is no rail %s, but %s", name,
               rails[0].name);
}

static void each_pair_of_cards_is_one_rail(void)
{
    lab *hosts = lab_open();
    lab_link(hosts, 0);
    lab_link(hosts, 0);
    lab_run(NULL, "ip addr add 10.78.0.1/24 dev near0");
    lab_run(hosts->far, "ip addr add 10.78.0.2/24 dev far0");
    check_rails(duo_open(hosts->far, FAR_MIB, "", ""), 2, "near1>10.77.1.2");
}

static void either_end_can_limit_the_interfaces(void)
{
    lab *hosts = lab_open();
    lab_link(hosts, 0);
    lab_link(hosts, 0);
    check_rails(duo_open(hosts->far, FAR_MIB, "", "interfaces=far0"), 1, "near0>10.77.0.2");
    duo *two = duo_open(hosts->far, FAR_MIB, "interfaces=near1", "");
    plan_verify(duo_bulk(two, FAR_READ), NULL);
    far_rail_info rails[MOST_RAILS];
    for (size_t i = duo_rails(two, rails); i-- > 0;)
        check(strncmp(rails[i].name, "near1>", 6) == 0);

    two = duo_open(hosts->far, FAR_MIB, "interfaces=lo", "");
    outcome ended = plan_run(duo_small(two, FAR_READ, 8), NULL);
    check_error(far_fail(ended.status, "%s", ended.message), FAR_ERR_NO_PATH,
                "no allowed interface");
}

static void ipv6_alone_is_enough(void)
{
    lab *hosts = lab_open();
    lab_link(hosts, 0);
    if (access("/proc/net/if_inet6", F_OK) != 0)
        skip_because("this kernel has no IPv6");
    lab_run(NULL, "ip addr flush near0 && ip addr add fd77::1/64 dev near0 nodad");
    lab_run(hosts->far, "ip addr flush far0 && ip addr add fd77::2/64 dev far0 nodad");
    check_rails(duo_open(hosts->far, FAR_MIB, "", ""), 1, "near0>fd77::2");
}

static void cards_in_one_subnet_each_carry_a_rail(void)
{
    lab *hosts = lab_open();
    lab_link(hosts, 200);
    lab_link(hosts, 200);
    lab_run(NULL, "ip addr flush near1 && ip addr add 10.77.0.3/24 dev near1");
    lab_run(hosts->far,
            "ip addr flush far1 && ip addr add 10.77.0.4/24 dev far1 && "
            "ip rule add from 10.77.0.4 table 7 && ip route add default dev far1 table 7");
    duo *two = duo_open(hosts->far, BULK, "", "");
    check_rails(two, 2, "near1>10.77.0.4");
    plan_verify(duo_bulk(two, FAR_WRITE), NULL);
    /* The second rail's bytes went through the second card. */
    lab_run(NULL, "test $(tc -s qdisc show dev near1 | awk '/Sent/ { print $2 }') -ge %" PRIu64,
            far_max(duo_rail(two, "near1").bytes, FAR_MIB));
}

/* Its first try lasts 3 s, so a transfer that waited for it would pass its deadline. */
static void a_silent_address_delays_nothing(void)
{
    lab *hosts = lab_open();
    lab_link(hosts, 0);
    lab_link(hosts, 0);
    lab_blackhole(hosts, 0, true);
    duo *two = duo_open(hosts->far, FAR_MIB, "", "");
    plan_verify(duo_bulk(two, FAR_READ), &(far_transfer_options){.deadline = 5 * FAR_SECOND / 2});
    check(!duo_rail(two, "near0").size && duo_rail(two, "near1").up);
}

static void a_peer_behind_a_router_is_reached_at_its_advertised_address(void)
{
    lab *hosts = lab_open();
    lab_link(hosts, 0);
    lab_run(hosts->far, "ip addr add 10.99.0.9/32 dev lo");
    lab_run(NULL, "ip route add 10.99.0.0/16 via 10.77.0.2");
    check_rails(duo_open(hosts->far, FAR_MIB, "", "advertise=10.99.0.9 ports=7000-7009"), 1,
                "near0>10.99.0.9");
    lab_run(hosts->far, "grep -q ':1B58 .* 0A ' /proc/net/tcp*"); /* port 7000, listening */
}

/* ---- Sharing the work ---------------------------------------------------------------------- */

/* Goes on until the median sample of each rail has been within 10% of its rate. */
static void check_samples(const plan *moves, const unsigned *megabits)
{
    job *moving = job_create(moves, NULL);
    uint64_t until = far_now() + PATIENCE;
    for (unsigned link = 0; megabits[link];) {
        traffic_collect();
        check_ok(job_post(moving));
        check_ok(job_wait(moving, PATIENCE));
        for (; megabits[link]; link++) {
            double ratio = traffic_sample(link, 0.5, 5) * 8e-6 / megabits[link];
            check_that(far_now() < until, "link %u is sampled at %.2f of its rate", link, ratio);
            if (ratio < 0.9 || ratio > 1.1)
                break;
        }
    }
    plan_apply(moves);
}

/* Whether it takes over two thirds of one more transfer. */
static bool first_rail_carries_most(const duo *two, const plan *moves)
{
    uint64_t before = duo_rail(two, "near0").bytes;
    check_ok(plan_run(moves, NULL).status);
    return duo_rail(two, "near0").bytes - before > moves->bytes * 2 / 3;
}

static void rails_are_sampled_at_their_rates_before_and_after_a_failover(void)
{
    lab *hosts = lab_open();
    traffic_collect();
    duo *two = traffic_open(hosts, uneven, BULK, "log=trace");
    plan *moves = duo_bulk(two, case_operation());
    check_samples(moves, uneven);
    /* While a busy machine sets the pace, the rails are equally fast and rightly share evenly. */
    check_soon(first_rail_carries_most(two, moves));

    (void)traffic_survive(hosts, two, duo_bulk(two, case_operation()), BLACKHOLE);
    check(duo_rail(two, "near0").failures > 0);
    check_samples(moves, uneven);
    node_destroy(two->caller);
    node_destroy(node_start(NULL, "quiet", "log=warn"));
}

static void without_sampling_the_split_is_even(void)
{
    duo *two = traffic_open(lab_open(), uneven, BULK / 4, "rail_sampling=off");
    plan *moves = duo_bulk(two, FAR_WRITE);
    plan_verify(moves, NULL);
    far_rail_info fast = duo_rail(two, "near0");
    far_rail_info slow = duo_rail(two, "near1");
    check(fast.samples == 0 && slow.samples == 0 && fast.speed == 0);
    check(far_min(fast.bytes, slow.bytes) > moves->bytes * 4 / 10);
}

/* ---- Losing rails -------------------------------------------------------------------------- */

static void survive(link_fault what)
{
    lab *hosts = lab_open();
    test_log_capture();
    duo *two = traffic_open(hosts, even, what == FLAP ? 3 * BULK : BULK, "tcp_streams=2");
    plan *moves = duo_bulk(two, case_operation());
    /* scripts/bench-links times the pause; here it must only not be a timeout's or the kernel's. */
    check(traffic_survive(hosts, two, moves, what) < 5 * FAR_SECOND);
    check(what == FLAP || (duo_rail(two, "near0").failures > 0 &&
                           test_log_count("rail near0>10.77.0.2 to 'owner' is down") > 0));

    uint64_t before = duo_rail(two, "near0").bytes;
    check_soon(plan_run(moves, NULL).status == FAR_OK && duo_rail(two, "near0").bytes > before);
    buffer_check(plan_destination(moves));
}

static void a_cut_link_is_survived_and_taken_back(void)
{
    survive(CUT);
}

static void a_blackholed_link_is_survived_and_taken_back(void)
{
    survive(BLACKHOLE);
}

static void a_flapping_link_is_survived(void)
{
    survive(FLAP);
}

static void small_transfers_and_notifications_fail_over(void)
{
    lab *hosts = lab_open();
    test_log_capture();
    duo *two = traffic_open(hosts, even, FAR_MIB, "");
    far_transfer_options options = {.notification = "x", .notification_length = 1};
    /* Whichever rail they prefer is lost in one of the rounds. */
    for (unsigned link = 0; link < 2; link++) {
        check_soon(node_notify(two->caller, two->peer, "", 0) == FAR_OK &&
                   node_receive(two->owner, 0, &(note){0}) == FAR_OK && duo_rail(two, "near0").up &&
                   duo_rail(two, "near1").up);
        lab_blackhole(hosts, link, true);
        plan_verify(duo_small(two, case_operation(), 100), &options);
        duo_check_notified_once(two);
        lab_blackhole(hosts, link, false);
    }
    check(duo_rail(two, "near0").failures + duo_rail(two, "near1").failures > 0);
}

static void with_every_link_cut_it_fails_by_its_timeout(void)
{
    lab *hosts = lab_open();
    test_log_capture();
    duo *two = traffic_open(hosts, uneven, BULK, "");
    lab_shape(hosts, 0, 10);
    lab_shape(hosts, 1, 10);
    plan *moves = duo_bulk(two, case_operation());
    job *moving = job_start(moves, &(far_transfer_options){.timeout = FAR_SECOND});
    check_soon(job_outcome(moving).bytes_done > 0);
    lab_cut(hosts, 0, true);
    lab_cut(hosts, 1, true);
    check_status(job_wait(moving, PATIENCE),
                 moves->operation == FAR_READ ? FAR_ERR_TIMEOUT : FAR_ERR_UNKNOWN_OUTCOME);
    check(job_outcome(moving).cause == FAR_ERR_TIMEOUT);

    for (unsigned link = 0; link < 2; link++) {
        lab_shape(hosts, link, 2000);
        lab_cut(hosts, link, false);
    }
    buffer_fill(plan_source(moves));
    plan_verify(moves, NULL);
}

static void a_link_with_delay_is_not_taken_for_dead(void)
{
    lab *hosts = lab_open();
    lab_delayed_link(hosts, 50 * FAR_MILLISECOND);
    duo *two = traffic_open(hosts, (const unsigned[]){20, 0}, BULK / 2, "");
    plan_verify(duo_bulk(two, case_operation()), NULL);
    far_rail_info delayed = duo_rail(two, "near0");
    check(delayed.up && delayed.failures == 0 && delayed.bytes > 100 * FAR_KIB);
}

static void a_stopped_peer_costs_no_rail(void)
{
    lab *hosts = lab_open();
    duo *two = traffic_open(hosts, even, BULK / 2, "");
    plan *moves = duo_bulk(two, case_operation());
    plan_verify(moves, NULL);
    buffer_fill(plan_source(moves));
    process_stop(hosts->far);
    job *moving = job_start(moves, NULL);
    check_status(job_wait(moving, 600 * FAR_MILLISECOND), FAR_PENDING);
    check(duo_rail(two, "near0").failures + duo_rail(two, "near1").failures == 0);
    process_resume(hosts->far);
    check_ok(job_wait(moving, PATIENCE));
    plan_apply(moves);
    buffer_check(plan_destination(moves));
}

/* ---- Atomics ------------------------------------------------------------------------------- */

struct rank {
    far_agent *agent;
    far_window *window;
    _Atomic uint64_t *counter;
    uint64_t counted;
};

static far_status join_ranks(void *argument)
{
    struct rank *rank = argument;
    far_group *group;
    far_group_options options = {.size = sizeof options,
                                 .timeout = PATIENCE,
                                 .rendezvous = "10.77.1.1:7200",
                                 .token = "lab"};
    FAR_TRY(far_group_join(rank->agent, &options, &group));
    far_status status = far_window_allocate(group, 8, (void **)&rank->counter, &rank->window);
    check_ok(far_group_release(group));
    return status;
}

static far_status leave_ranks(void *argument)
{
    struct rank *rank = argument;
    rank->counted = atomic_load(rank->counter);
    return far_window_release(rank->window);
}

struct count {
    lab *hosts;
    struct rank ranks[2];
    atomic_bool over;
    uint64_t done;
    uint64_t unknown;
};

static void join_both(unsigned number, void *shared)
{
    struct count *count = shared;
    check_ok(process_call(number ? count->hosts->far : NULL, join_ranks, &count->ranks[number],
                          sizeof count->ranks[number]));
}

static void add_or_disturb(unsigned number, void *shared)
{
    struct count *count = shared;
    for (uint64_t least = 0; number == 0 && !atomic_load(&count->over);) {
        uint64_t before;
        far_status status = far_window_fetch_and_op(count->ranks[0].window, &(uint64_t){1}, &before,
                                                    FAR_UINT64, FAR_SUM, 1, 0);
        count->unknown += status == FAR_ERR_UNKNOWN_OUTCOME;
        if (status == FAR_ERR_UNKNOWN_OUTCOME)
            continue;
        check_ok(status);
        check(before >= least && before <= count->done + count->unknown);
        least = before + 1;
        count->done++;
    }
    for (unsigned round = 0; number == 1 && round < 6; round++) {
        void (*set_broken)(lab *, unsigned, bool) = round % 3 ? lab_blackhole : lab_cut;
        set_broken(count->hosts, round % 2, true);
        test_sleep(350 * FAR_MILLISECOND);
        set_broken(count->hosts, round % 2, false);
        test_sleep(100 * FAR_MILLISECOND);
    }
    atomic_store(&count->over, true);
}

static void an_atomic_happens_at_most_once_while_links_come_and_go(void)
{
    test_log_capture();
    test_setenv("FARCOPY_SIZE", "2");
    test_setenv("FARCOPY_RANK", "1");
    struct count count = {.hosts = lab_open()};
    test_setenv("FARCOPY_RANK", "0");
    duo *two = traffic_open(count.hosts, even, FAR_MIB, "");
    count.ranks[0].agent = two->caller->agent;
    count.ranks[1].agent = two->owner->agent;
    test_threads(2, join_both, &count);
    test_threads(2, add_or_disturb, &count);
    check_ok(leave_ranks(&count.ranks[0]));
    check_ok(process_call(count.hosts->far, leave_ranks, &count.ranks[1], sizeof count.ranks[1]));
    uint64_t counted = count.ranks[1].counted;
    check(count.done > 0 && counted >= count.done && counted <= count.done + count.unknown);
    check(duo_rail(two, "near0").failures + duo_rail(two, "near1").failures > 0);
}

/* ---- The command --------------------------------------------------------------------------- */

static void the_benchmark_runs_across_two_hosts(void)
{
    lab *hosts = lab_open();
    lab_link(hosts, 0);
    lab_link(hosts, 0);
    const char *command =
        test_text("timeout 60 %s/../farcopy bench transfer", test_program_directory());
    lab_run(hosts->far, "%s --listen 10.77.0.2:7100 >/dev/null 2>&1 &", command);
    lab_run(NULL,
            "%s --connect 10.77.0.2:7100 --paths tcp --memory host --operation read --rounds 1 "
            "--block-size 32k --blocks 256 --pool-size 16M --json | "
            "grep 'near0>10.77.0.2' | grep 'near1>10.77.1.2' | grep -q '\"verified\": *true'",
            command);
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(each_pair_of_cards_is_one_rail),
        TEST(either_end_can_limit_the_interfaces),
        TEST(ipv6_alone_is_enough),
        TEST(cards_in_one_subnet_each_carry_a_rail),
        TEST(a_silent_address_delays_nothing),
        TEST(a_peer_behind_a_router_is_reached_at_its_advertised_address),
        EACH_DIRECTION(rails_are_sampled_at_their_rates_before_and_after_a_failover),
        TEST(without_sampling_the_split_is_even),
        EACH_DIRECTION(a_cut_link_is_survived_and_taken_back),
        EACH_DIRECTION(a_blackholed_link_is_survived_and_taken_back),
        EACH_DIRECTION(a_flapping_link_is_survived),
        EACH_DIRECTION(small_transfers_and_notifications_fail_over),
        EACH_DIRECTION(with_every_link_cut_it_fails_by_its_timeout),
        EACH_DIRECTION(a_link_with_delay_is_not_taken_for_dead),
        EACH_DIRECTION(a_stopped_peer_costs_no_rail),
        TEST(an_atomic_happens_at_most_once_while_links_come_and_go),
        TEST(the_benchmark_runs_across_two_hosts),
    };
    return lab_main(argc, argv, cases, FAR_COUNT(cases));
}
