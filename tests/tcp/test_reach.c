/* Networks as clusters have them: crowded hosts, addresses that change, and poor links. */
#include "tcp/traffic.h"

#include <string.h>

static const far_transfer_options bounded = {.timeout = 10 * FAR_SECOND};

static void check_reached(const duo *two)
{
    buffer_fill(two->local);
    plan_verify(duo_bulk(two, FAR_WRITE), &bounded);
    plan_verify(duo_small(two, FAR_READ, 8), &bounded);
}

static void check_says(const outcome *ended, const char *words)
{
    check_that(strstr(ended->message, words), "'%s' is not in: %s", words, ended->message);
}

/* ---- Whatever plain TCP reaches ------------------------------------------------------------ */

static void remove_bridges(void *unused)
{
    (void)unused;
    lab_run(NULL, "ip link del group 7");
}

/* They are listed before every link that is made later. */
static void add_bridges(process *host, unsigned network, unsigned count)
{
    lab_run(host,
            "for n in $(seq %u); do echo link add b$n group 7 up type veth peer p$n; "
            "echo addr add 10.$((%u + n / 250)).$((n %% 250)).1/24 dev b$n; done | ip -batch -",
            count, network);
    if (!host)
        test_defer(remove_bridges, NULL);
}

static void hundreds_of_interfaces_before_the_real_card_hide_nothing(void)
{
    lab *hosts = lab_open();
    add_bridges(hosts->far, 96, 300);
    add_bridges(NULL, 98, 70);
    lab_link(hosts, 0);
    duo *two = duo_open(hosts->far, FAR_MIB, "", "");
    check_reached(two);
    check(duo_rail(two, "near0>10.77.0.2").up);
}

/* The router swallows what is sent to the others, so each of them has to be waited for. */
static void the_last_of_many_addresses_beyond_a_router_is_tried(void)
{
    lab *hosts = lab_open();
    lab_link(hosts, 0);
    lab_link(hosts, 0);
    lab_blackhole(hosts, 0, true);
    lab_run(NULL, "ip route add 10.96.0.0/16 via 10.77.0.2 && "
                  "ip addr flush near1 && ip addr add 10.78.0.1/32 dev near1 && "
                  "ip route add 10.99.0.9 dev near1");
    lab_run(hosts->far, "for n in $(seq 200); do echo addr add 10.96.$n.1/24 dev far0; done | "
                        "ip -batch - && ip addr add 10.99.0.9/32 dev far1 && "
                        "ip route add 10.78.0.1 dev far1");
    check_reached(duo_open(hosts->far, FAR_MIB, "", ""));
}

static void a_bridge_whose_subnet_covers_the_peer_does_not_hide_the_route(void)
{
    lab *hosts = lab_open();
    add_bridges(NULL, 98, 1);
    lab_link(hosts, 0);
    lab_run(hosts->far, "ip addr add 10.98.1.9/32 dev far0");
    lab_run(NULL, "ip route add 10.98.1.9 via 10.77.0.2");
    duo *two = duo_open(hosts->far, FAR_MIB, "", "advertise=10.98.1.9");
    check_reached(two);
    check(duo_rail(two, "near0>10.98.1.9").up);
}

static void a_rail_beyond_the_limit_is_warned_of(void)
{
    lab *hosts = lab_open();
    test_log_capture();
    for (int i = 0; i < 33; i++)
        lab_link(hosts, 0);
    duo *two = duo_open(hosts->far, FAR_MIB, "", "");
    check_soon(plan_run(duo_small(two, FAR_READ, 8), NULL).status == FAR_OK &&
               test_log_count("at most 32 rails") == 1);
    check_reached(two);
}

static void renumber(process *host, unsigned last)
{
    const char *card = host ? "far0" : "near0";
    lab_run(host, "ip -4 addr flush %s && ip addr add 10.77.0.%u/24 dev %s", card, last, card);
}

static void follow_the_owner(const char *options)
{
    lab *hosts = lab_open();
    test_log_capture();
    lab_link(hosts, 0);
    duo *two = duo_open(hosts->far, FAR_MIB, "", options);
    for (unsigned last = 3; last <= 4; last++) { /* before the first connection, and after it */
        renumber(hosts->far, last);
        check(node_meet(two->caller, two->owner) == two->peer);
        check_reached(two);
    }
}

static void new_metadata_leads_to_the_owners_new_address(void)
{
    follow_the_owner("");
}

static void an_owner_with_named_interfaces_listens_at_their_new_addresses(void)
{
    follow_the_owner("interfaces=far0");
}

static void the_callers_address_may_change(void)
{
    lab *hosts = lab_open();
    test_log_capture();
    lab_link(hosts, 0);
    duo *two = duo_open(hosts->far, FAR_MIB, "", "");
    for (unsigned last = 3; last <= 4; last++) {
        renumber(NULL, last);
        check_reached(two);
    }
}

static void a_card_that_comes_after_the_start_is_used(void)
{
    lab *hosts = lab_open();
    duo *two = duo_open(hosts->far, FAR_MIB, "", "");
    check(plan_run(duo_small(two, FAR_READ, 8), NULL).status == FAR_ERR_NO_PATH);
    lab_link(hosts, 0);
    check(node_meet(two->caller, two->owner) == two->peer);
    check_reached(two);
}

static void a_round_trip_may_grow_to_300_ms(void)
{
    lab *hosts = lab_open();
    test_log_capture();
    lab_delayed_link(hosts, 0);
    duo *two = duo_open(hosts->far, FAR_MIB / 4, "", "");
    plan_verify(duo_small(two, FAR_READ, 8), NULL);
    lab_set_delay(hosts, 0, 150 * FAR_MILLISECOND);
    check_reached(two);
    check(duo_rail(two, "near0").failures == 0);
}

/* With the window of the old round trip, 64 KiB would be in flight for good. */
static void the_window_follows_a_round_trip_that_has_grown(void)
{
    lab *hosts = lab_open();
    lab_delayed_link(hosts, 0);
    duo *two = duo_open(hosts->far, 16 * FAR_MIB, "", "");
    plan_verify(duo_small(two, case_operation(), FAR_MIB), NULL);
    lab_set_delay(hosts, 0, 100 * FAR_MILLISECOND);
    for (int i = 0; i < 3; i++) /* until the sampler has seen it */
        plan_verify(duo_small(two, case_operation(), 128 * FAR_KIB), NULL);
    (void)job_start(duo_bulk(two, case_operation()), NULL);
    check_soon(duo_rail(two, "near0").bytes_in_flight > FAR_MIB / 2);
}

/* ---- Failures name their causes ------------------------------------------------------------ */

static void a_timeout_names_each_address_and_what_it_gave(void)
{
    lab *hosts = lab_open();
    lab_link(hosts, 0);
    lab_link(hosts, 0);
    lab_blackhole(hosts, 0, true);
    lab_run(NULL, "ip route add unreachable 10.99.0.9");
    duo *two = duo_open(hosts->far, FAR_MIB, "", "advertise=10.77.0.2,10.99.0.9 ports=7000");
    outcome ended =
        plan_run(duo_small(two, FAR_READ, 8), &(far_transfer_options){.timeout = FAR_SECOND});
    check(ended.status == FAR_ERR_TIMEOUT);
    check_says(&ended, "10.77.0.2:7000 from near0: no answer yet");
    check_says(&ended, "10.99.0.9:7000 from near0: cannot connect: No route to host");
}

/* ---- Poor links ---------------------------------------------------------------------------- */

/* The slow link has the shorter round trip, so it is preferred at first. */
static duo *open_slow_beside_fast(void)
{
    lab *hosts = lab_open();
    lab_link(hosts, 5);
    lab_delayed_link(hosts, 2 * FAR_MILLISECOND);
    return traffic_open(hosts, (const unsigned[]){0}, FAR_MIB, "");
}

static void small_transfers_leave_a_slow_link(void)
{
    duo *two = open_slow_beside_fast();
    plan *moves = duo_small(two, case_operation(), 64 * FAR_KIB);
    for (int i = 0; i < 60; i++)
        check_ok(plan_run(moves, NULL).status);
    check(duo_rail(two, "near1").bytes > 3 * duo_rail(two, "near0").bytes);
}

static void large_notifications_leave_a_slow_link(void)
{
    static const char message[32 * FAR_KIB];
    duo *two = open_slow_beside_fast();
    for (int i = 0; i < 60; i++)
        check_ok(far_notify(two->caller->agent, two->peer, message, sizeof message));
    check(duo_rail(two, "near1").bytes > 3 * duo_rail(two, "near0").bytes);
}

static void posted_notifications_leave_a_slow_link_and_keep_their_order(void)
{
    enum { BURSTS = 40, EACH = 16 };
    duo *two = open_slow_beside_fast();
    uint32_t message[1024] = {0};
    for (uint32_t first = 0; first < BURSTS * EACH; first += EACH) {
        for (message[0] = first; message[0] < first + EACH; message[0]++)
            check_ok(far_notify_post(two->caller->agent, two->peer, message, sizeof message));
        check_ok(far_notify_flush(two->caller->agent, two->peer, PATIENCE));
        for (uint32_t number = first; number < first + EACH; number++) {
            note received;
            check_ok(node_receive(two->owner, PATIENCE, &received));
            check(memcmp(received.message, &number, sizeof number) == 0);
        }
    }
    check(duo_rail(two, "near1").bytes > 2 * duo_rail(two, "near0").bytes);
}

static void a_link_that_drops_large_packets_stays_out_beside_a_good_one(void)
{
    lab *hosts = lab_open();
    test_log_capture();
    lab_delayed_link(hosts, 0);
    lab_set_largest_packet(hosts, 0, 1500);
    duo *two = traffic_open(hosts, (const unsigned[]){200, 0}, 4 * FAR_MIB, "");
    plan *moves = duo_bulk(two, case_operation());
    plan_verify(moves, NULL);
    for (uint64_t until = far_now() + 5 * FAR_SECOND; far_now() < until;)
        check_ok(plan_run(moves, NULL).status);
    check(duo_rail(two, "near0").failures <= 2 && !duo_rail(two, "near0").up);
    check(test_log_count("MTU") == 1);
}

static void a_link_that_drops_large_packets_is_named_in_the_error(void)
{
    lab *hosts = lab_open();
    test_log_capture();
    lab_delayed_link(hosts, 0);
    lab_set_largest_packet(hosts, 0, 1500);
    for (uint64_t bytes = 32 * FAR_KIB; bytes <= FAR_MIB; bytes *= 32) {
        duo *two = duo_open(hosts->far, FAR_MIB, "", "");
        outcome ended = plan_run(
            duo_small(two, case_operation(), bytes),
            &(far_transfer_options){.timeout = bytes < FAR_MIB ? FAR_SECOND : 3 * FAR_SECOND});
        check(ended.cause == FAR_ERR_TIMEOUT);
        check_says(&ended, "near0>10.77.0.2");
        check_says(&ended, "MTU");
    }
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(hundreds_of_interfaces_before_the_real_card_hide_nothing),
        TEST(the_last_of_many_addresses_beyond_a_router_is_tried),
        TEST(a_bridge_whose_subnet_covers_the_peer_does_not_hide_the_route),
        TEST(a_rail_beyond_the_limit_is_warned_of),
        TEST(new_metadata_leads_to_the_owners_new_address),
        TEST(an_owner_with_named_interfaces_listens_at_their_new_addresses),
        TEST(the_callers_address_may_change),
        TEST(a_card_that_comes_after_the_start_is_used),
        TEST(a_round_trip_may_grow_to_300_ms),
        EACH_DIRECTION(the_window_follows_a_round_trip_that_has_grown),
        TEST(a_timeout_names_each_address_and_what_it_gave),
        EACH_DIRECTION(small_transfers_leave_a_slow_link),
        TEST(large_notifications_leave_a_slow_link),
        TEST(posted_notifications_leave_a_slow_link_and_keep_their_order),
        EACH_DIRECTION(a_link_that_drops_large_packets_stays_out_beside_a_good_one),
        EACH_DIRECTION(a_link_that_drops_large_packets_is_named_in_the_error),
    };
    return lab_main(argc, argv, cases, FAR_COUNT(cases));
}
