/* Connections on loopback: what is late, what is hidden, how many there are, and their options. */
#include "harness/allocator.h"
#include "harness/census.h"
#include "net/wire.h"
#include "tcp/relay.h"

#include <farcopy/backend/handshake.h>
#include <farcopy/backend/link.h>

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { EXPRESS, ONE_WAY, WRITES };

/* A sampled rail cuts a write by its speed, and a chunk that has not left when its connection
 * breaks needs no fence. Without sampling, a write of up to 512 KiB leaves as one chunk. */
#define IN_ONE_CHUNK "rail_sampling=off"

/* After this the relay has all three connections. */
static duo *open_relayed(relay **between, const char *options)
{
    test_log_capture();
    duo *two = relay_open(between, FAR_MIB, test_text("tcp_streams=1 %s", options), "");
    plan_verify(duo_bulk(two, FAR_WRITE), NULL);
    check(relay_connections(*between) == 3);
    buffer_fill(two->local);
    return two;
}

static void deliver_late(relay *between, const duo *two)
{
    relay_hold(between, WRITES, TO_OWNER, false);
    check_soon(relay_ended(between, WRITES));
    buffer_check(two->remote);
}

/* ---- Late bytes ---------------------------------------------------------------------------- */

static void a_late_copy_of_a_retried_chunk_does_not_land(void)
{
    relay *between;
    duo *two = open_relayed(&between, "");
    relay_hold(between, WRITES, TO_OWNER, true);
    plan *moves = duo_bulk(two, FAR_WRITE);
    job *moving = job_start(moves, NULL);
    check_soon(relay_held_bytes(between, WRITES, TO_OWNER) > 4 * FAR_KIB);
    relay_sever(between, WRITES);
    check_ok(job_wait(moving, PATIENCE));
    plan_apply(moves);
    buffer_check(two->remote);

    buffer_fill(two->remote);
    deliver_late(between, two);
}

/* A fence is held up as well. */
static job *start_held_write(relay *between, const duo *two)
{
    relay_hold(between, WRITES, TO_OWNER, true);
    relay_hold(between, EXPRESS, TO_OWNER, true);
    job *moving = job_start(duo_small(two, FAR_WRITE, 100000), NULL);
    check_soon(relay_held_bytes(between, WRITES, TO_OWNER) > 4 * FAR_KIB);
    return moving;
}

static void a_write_is_not_retried_before_the_fence(void)
{
    relay *between;
    duo *two = open_relayed(&between, IN_ONE_CHUNK);
    job *moving = start_held_write(between, two);
    relay_sever(between, WRITES);
    check_status(job_wait(moving, 100 * FAR_MILLISECOND), FAR_PENDING);
    buffer_check(two->remote);
    relay_hold(between, EXPRESS, TO_OWNER, false);
    check_ok(job_wait(moving, PATIENCE));
}

static void check_lands_and_is_fenced(relay *between, const duo *two, job *moving)
{
    check_ok(job_wait(moving, PATIENCE));
    plan_apply(moving->plan);
    buffer_check(two->remote);
    buffer_fill(two->local);
    plan_verify(duo_small(two, FAR_WRITE, 1000), NULL);
    deliver_late(between, two);
}

static void a_connection_that_breaks_while_memory_is_out_is_fenced(void)
{
    relay *between;
    duo *two = open_relayed(&between, IN_ONE_CHUNK);
    job *moving = start_held_write(between, two);
    allocator_fail(0, UINT32_MAX);
    relay_sever(between, WRITES);
    far_status status = job_wait(moving, 100 * FAR_MILLISECOND);
    allocator_relent();
    check_status(status, FAR_PENDING);
    relay_hold(between, EXPRESS, TO_OWNER, false);
    check_lands_and_is_fenced(between, two, moving);
}

static void a_failed_handshake_does_not_pass_for_a_fence(void)
{
    relay *between;
    duo *two = open_relayed(&between, IN_ONE_CHUNK);
    job *moving = start_held_write(between, two);
    relay_spoil_handshake(between, relay_connections(between));
    relay_sever(between, EXPRESS);
    check_lands_and_is_fenced(between, two, moving);
}

static void an_abandoned_write_stays_behind_though_its_peer_is_added_anew(void)
{
    relay *between;
    duo *two = open_relayed(&between, IN_ONE_CHUNK);
    job *moving = start_held_write(between, two);
    check_ok(node_remove(two->caller, two->peer));
    check_status(job_wait(moving, 0), FAR_ERR_UNKNOWN_OUTCOME);

    two->peer = node_meet(two->caller, two->owner);
    buffer_fill(two->local);
    plan_verify(duo_small(two, FAR_WRITE, 1000), NULL);
    deliver_late(between, two);
}

/* The same between agents that have `ring` too. */
static duo *open_with_held_write(relay **between, job **moving)
{
    const far_transfer_options over_tcp = {.paths = "tcp"};
    duo *two = relay_open(between, FAR_MIB, "paths=tcp,ring tcp_streams=1", "paths=tcp,ring");
    plan_verify(duo_bulk(two, FAR_WRITE), &over_tcp);
    buffer_fill(two->local);
    relay_hold(*between, WRITES, TO_OWNER, true);
    relay_hold(*between, EXPRESS, TO_OWNER, true);
    *moving = job_start(duo_small(two, FAR_WRITE, 100000), &over_tcp);
    check_soon(relay_held_bytes(*between, WRITES, TO_OWNER) > 4 * FAR_KIB);
    return two;
}

static void an_abandoned_write_stays_behind_one_on_another_path(void)
{
    relay *between;
    job *moving;
    duo *two = open_with_held_write(&between, &moving);
    check_ok(node_remove(two->caller, two->peer));
    check_status(job_wait(moving, 0), FAR_ERR_UNKNOWN_OUTCOME);

    /* A peer that is added and never used still passes the pending fence on. */
    check_ok(node_remove(two->caller, node_meet(two->caller, two->owner)));
    two->peer = node_meet(two->caller, two->owner);
    buffer_fill(two->local);
    check(strcmp(plan_verify(duo_small(two, FAR_WRITE, 1000), NULL).path, "ring") == 0);
    deliver_late(between, two);
}

struct turnover {
    const duo *two;
    blob metadata;
    far_peer *added;
};

/* The removal lasts until the write is abandoned. */
static void remove_or_add(unsigned number, void *shared)
{
    struct turnover *turnover = shared;
    const duo *two = turnover->two;
    far_agent *agent = two->caller->agent;
    far_peer *found;
    if (number == 0) {
        check_ok(far_peer_remove(two->peer));
        return;
    }
    check_soon(far_peer_find(agent, two->owner->name, &found) == FAR_ERR_NOT_FOUND);
    check_ok(
        far_peer_add(agent, turnover->metadata.bytes, turnover->metadata.length, &turnover->added));
}

static void an_abandoned_write_stays_behind_though_its_peer_is_added_during_the_removal(void)
{
    relay *between;
    job *moving;
    duo *two = open_with_held_write(&between, &moving);
    struct turnover turnover = {two, node_metadata(two->owner, NULL, 0), NULL};
    test_threads(2, remove_or_add, &turnover);
    check_status(job_wait(moving, 0), FAR_ERR_UNKNOWN_OUTCOME);

    two->peer = turnover.added;
    buffer_fill(two->local);
    plan_verify(duo_small(two, FAR_WRITE, 1000), NULL);
    deliver_late(between, two);
}

/* The session, which remembers notifications, ends with its only connection. */
static void a_notification_whose_reply_is_lost_arrives_once(void)
{
    relay *between;
    duo *two = relay_open(&between, FAR_MIB, "", "");
    plan_verify(duo_small(two, FAR_READ, 8), NULL);
    for (relay_direction lost = TO_OWNER; lost <= TO_CALLER; lost++) {
        unsigned express = relay_express(between);
        relay_hold(between, express, lost, true);
        job *moving =
            job_start(duo_small(two, FAR_WRITE, 0),
                      &(far_transfer_options){.notification = "x", .notification_length = 1});
        check_soon(relay_held_bytes(between, express, lost) > 0);
        relay_sever(between, express);
        check_ok(job_wait(moving, PATIENCE));
        relay_hold(between, express, lost, false);
        duo_check_notified_once(two);
    }
}

static void posted_notifications_cross_broken_connections_once_and_in_order(void)
{
    relay *between;
    duo *two = relay_open(&between, FAR_MIB, "", "");
    plan_verify(duo_small(two, FAR_READ, 8), NULL);
    /* First the notifications are lost, then the request for their receipt, and then its reply. */
    for (unsigned round = 0; round < 3; round++) {
        unsigned broken = relay_express(between) + (round == 0 ? ONE_WAY : EXPRESS);
        relay_direction lost = round < 2 ? TO_OWNER : TO_CALLER;
        relay_hold(between, broken, lost, true);
        for (unsigned number = 0; number < 100; number++) {
            check_ok(far_notify_post(two->caller->agent, two->peer, &number, sizeof number));
            if (number != 50)
                continue;
            check_soon(relay_held_bytes(between, broken, lost) > 0);
            relay_sever(between, broken);
        }
        check_ok(far_notify_flush(two->caller->agent, two->peer, PATIENCE));
        relay_hold(between, broken, lost, false);
        note got;
        for (unsigned number = 0; number < 100; number++) {
            check_ok(node_receive(two->owner, 0, &got));
            check(got.length == sizeof number && memcmp(got.message, &number, sizeof number) == 0);
        }
        check_status(node_receive(two->owner, 20 * FAR_MILLISECOND, &got), FAR_PENDING);
    }
}

/* Data that arrives for a process that has died makes its kernel drop what it has yet to send. */
static void nothing_comes_back_on_the_connection_of_posted_notifications(void)
{
    static const char words[] = "a posted notification";
    relay *between;
    duo *two = relay_open(&between, FAR_MIB, "", "");
    check_ok(far_notify_post(two->caller->agent, two->peer, words, sizeof words));
    plan_verify(duo_small(two, FAR_READ, 8), NULL);
    check_ok(far_notify_flush(two->caller->agent, two->peer, PATIENCE));
    unsigned carriers = 0;
    for (unsigned i = 0; i < relay_connections(between); i++) {
        blob sent = relay_record(between, i, TO_OWNER);
        if (!memmem(sent.bytes, sent.length, words, sizeof words))
            continue;
        check(relay_record(between, i, TO_CALLER).length == FAR_GREETING_BYTES + FAR_WELCOME_BYTES);
        carriers++;
    }
    check(carriers == 1);
}

static void a_receipt_waits_for_the_notifications_before_it(void)
{
    relay *between;
    duo *two = relay_open(&between, FAR_MIB, "", "");
    plan_verify(duo_small(two, FAR_READ, 8), NULL);
    size_t replies = relay_record(between, EXPRESS, TO_CALLER).length;
    relay_hold(between, ONE_WAY, TO_OWNER, true);
    check_ok(far_notify_post(two->caller->agent, two->peer, "x", 1));
    check_status(far_notify_flush(two->caller->agent, two->peer, 20 * FAR_MILLISECOND),
                 FAR_PENDING);
    check(relay_record(between, EXPRESS, TO_CALLER).length == replies);
    relay_hold(between, ONE_WAY, TO_OWNER, false);
    check_ok(far_notify_flush(two->caller->agent, two->peer, PATIENCE));
    duo_check_notified_once(two);
}

/* No receipt comes here, as none would for a sender that is killed next. */
static void a_notification_on_a_new_connection_brings_the_unconfirmed_ones(void)
{
    enum { NEXT_EXPRESS = 2 };
    relay *between;
    duo *two = relay_open(&between, FAR_MIB, "", "");
    plan_verify(duo_small(two, FAR_READ, 8), NULL);
    relay_hold(between, ONE_WAY, TO_OWNER, true);
    relay_hold_after(between, NEXT_EXPRESS, TO_OWNER, FAR_CHOICE_BYTES + FAR_HELLO_BYTES);
    check_ok(far_notify_post(two->caller->agent, two->peer, "0", 1));
    relay_sever(between, EXPRESS);
    check_soon(relay_connections(between) > NEXT_EXPRESS &&
               relay_held_bytes(between, NEXT_EXPRESS, TO_OWNER) > 0);
    check_ok(far_notify_post(two->caller->agent, two->peer, "1", 1));
    for (int number = '0'; number <= '1'; number++) {
        note got;
        check_ok(node_receive(two->owner, PATIENCE, &got));
        check(got.message[0] == number);
    }
}

/* Returns once the owner has answered it, on a connection whose replies are held. */
static job *notify_unheard(relay *between, const duo *two)
{
    size_t before = relay_held_bytes(between, EXPRESS, TO_CALLER);
    job *moving = job_start(duo_small(two, FAR_WRITE, 0),
                            &(far_transfer_options){.notification = "x", .notification_length = 1});
    check_soon(relay_held_bytes(between, EXPRESS, TO_CALLER) > before);
    return moving;
}

static void lost_replies_do_not_hide_which_notifications_a_revocation_met(void)
{
    relay *between;
    duo *two = relay_open(&between, FAR_MIB, "", "");
    /* The three then lie across the end of the owner's ring of refusals. */
    for (unsigned i = 0; i < FAR_NET_MAX_REQUESTS - 2; i++)
        check_ok(plan_run(duo_small(two, FAR_READ, 8), NULL).status);
    relay_hold(between, EXPRESS, TO_CALLER, true);
    job *early = notify_unheard(between, two);
    check_ok(node_revoke(two->owner, two->caller->name));
    job *late[] = {notify_unheard(between, two), notify_unheard(between, two)};
    relay_sever(between, EXPRESS);
    check_ok(job_wait(early, PATIENCE));
    for (size_t i = 0; i < FAR_COUNT(late); i++)
        check_status(job_wait(late[i], PATIENCE), FAR_ERR_REVOKED);
    duo_check_notified_once(two);
}

static void a_tally_knows_the_fate_of_every_request_that_can_be_unanswered(void)
{
    far_net_history kept = {0};
    for (uint64_t served = 1; served < 4 * FAR_NET_MAX_REQUESTS; served++) {
        far_net_history_add(&kept, (served - 1) % 3 == 0);
        uint8_t fields[FAR_NET_HISTORY_BYTES];
        far_net_write_history(&(far_writer){fields, sizeof fields, 0, false}, &kept);
        far_net_history told = far_net_read_history(fields);
        check(far_net_history_result(&told, served) == FAR_NET_UNSERVED);
        for (uint64_t request = 0; request < served; request++) {
            far_net_request_result result = request % 3 == 0 ? FAR_NET_REFUSED : FAR_NET_EXECUTED;
            bool old = request + FAR_NET_MAX_REQUESTS < served;
            check(far_net_history_result(&told, request) == (old ? FAR_NET_FORGOTTEN : result));
        }
    }
    check(far_net_history_result(&(far_net_history){.served = UINT64_MAX}, 0) == FAR_NET_FORGOTTEN);
}

static void small_transfers_pass_bulk_data_that_is_stuck(void)
{
    relay *between;
    duo *two = open_relayed(&between, "");
    relay_hold(between, WRITES, TO_OWNER, true);
    plan *moves = duo_bulk(two, FAR_WRITE);
    job *moving = job_start(moves, NULL);
    check_soon(relay_held_bytes(between, WRITES, TO_OWNER) > 0);
    check_ok(plan_run(duo_small(two, FAR_WRITE, 64 * FAR_KIB), NULL).status);
    check_ok(node_notify(two->caller, two->peer, "x", 1));
    check(job_outcome(moving).bytes_done == 0);
    relay_hold(between, WRITES, TO_OWNER, false);
    check_ok(job_wait(moving, PATIENCE));
}

/* ---- TLS ----------------------------------------------------------------------------------- */

static bool shows(const char *caller_options, const char *owner_options)
{
    static const char words[] = "a notification to keep secret";
    relay *between;
    duo *two = relay_open(&between, FAR_MIB, caller_options, owner_options);
    plan_verify(
        duo_small(two, FAR_WRITE, 200000),
        &(far_transfer_options){.notification = words, .notification_length = sizeof words});
    plan_verify(duo_small(two, FAR_READ, 200000), NULL);
    unsigned found = 0;
    for (unsigned i = 0; i < 2 * relay_connections(between); i++) {
        blob record = relay_record(between, i / 2, (relay_direction)(i % 2));
        const uint8_t *secret = far_agent_identity(two->owner->agent)->secret;
        check(!memmem(record.bytes, record.length, secret, FAR_SECRET_BYTES));
        found |= memmem(record.bytes, record.length, two->local->model + 100, 32) ? 1U : 0;
        found |= memmem(record.bytes, record.length, words, sizeof words) ? 2U : 0;
        found |= memmem(record.bytes, record.length, "caller", 6) ? 4U : 0;
    }
    check(found == 0 || found == 7);
    return found;
}

static void either_end_can_demand_tls_which_hides_everything(void)
{
    check(shows("", ""));
    check(!shows("tls=on", ""));
    check(!shows("", "tls=on"));
}

/* ---- Sockets ------------------------------------------------------------------------------- */

static void transfers_use_a_constant_number_of_sockets(void)
{
    enum { TOGETHER = 50 };
    unsigned total = test_rounds(*(const unsigned *)test_data());
    duo *two = duo_open(process_start(NULL), FAR_MIB, "tcp_streams=1", "");
    plan_verify(duo_bulk(two, FAR_READ), NULL);
    plan_verify(duo_bulk(two, FAR_WRITE), NULL);
    unsigned here = census_descriptors(getpid());
    unsigned there = census_descriptors(process_id(two->owner->home));
    for (unsigned done = 0; done < total; done += TOGETHER) {
        far_transfer *transfers[TOGETHER];
        for (unsigned i = 0; i < TOGETHER; i++) {
            uint64_t length = i == 0 ? 100000 : 64;
            uint64_t offset = i == 0 ? 8192 : 64 * i;
            far_block local = buffer_block(two->local, offset, length);
            far_block remote = buffer_block(two->remote, offset, length);
            check_ok(far_transfer_create(two->caller->agent,
                                         (i + done / TOGETHER) % 2 ? FAR_READ : FAR_WRITE, &local,
                                         two->peer, &remote, 1, NULL, &transfers[i]));
            check_ok(far_transfer_post(transfers[i]));
        }
        for (unsigned i = 0; i < TOGETHER; i++) {
            check_ok(far_transfer_wait(transfers[i], PATIENCE));
            check_ok(far_transfer_release(transfers[i]));
        }
    }
    check(census_descriptors(getpid()) == here);
    check(census_descriptors(process_id(two->owner->home)) == there);
    check(duo_rail(two, "lo").failures == 0);
}

/* An agent of another test may have the port that a name gives, so several names are tried. */
static void a_restarted_agent_comes_back_on_its_port(void)
{
    bool kept = false;
    for (unsigned i = 0; i < 8 && !kept; i++) {
        const char *name = test_text("returning%u", i);
        node *first = node_start(NULL, name, "paths=tcp");
        uint16_t port = node_port(first);
        node_destroy(first);
        kept = port >= 61000 && node_port(node_start(NULL, name, "paths=tcp")) == port;
    }
    check(kept);
}

static void metadata_of_an_agent_that_came_back_elsewhere_opens_nothing(void)
{
    duo *two = duo_open(NULL, FAR_MIB, "", "");
    plan *moves = duo_bulk(two, FAR_READ);
    plan_verify(moves, NULL);
    node_start(NULL, "owner", "paths=tcp"); /* while its port is taken */
    node_destroy(two->owner);
    buffer_fill(two->local);
    check_status(plan_run(moves, NULL).cause, FAR_ERR_PEER_LOST);
    buffer_check(two->local);
}

static void check_refused(const char *name, const char *value, far_status status)
{
    far_agent *agent;
    far_agent_options options = FAR_INIT(options);
    check_ok(far_option_parse(&options, name, value));
    check_error(far_agent_create(NULL, &options, &agent), status, name);
}

static void options_that_make_no_sense_are_named(void)
{
    static const char *const ports[] = {"0", "65536", "7-", "-7", "9-8", "a", "1-2-3"};
    for (size_t i = 0; i < FAR_COUNT(ports); i++)
        check_refused("ports", ports[i], FAR_ERR_INVALID);
    static const char *const hosts[] = {"127.0.0.1:0", "127.0.0.1:x", "[::1", ":7", "0.0.0.0"};
    for (size_t i = 0; i < FAR_COUNT(hosts); i++)
        check_refused("advertise", hosts[i], FAR_ERR_INVALID);
    check_refused("interfaces", "missing7", FAR_ERR_INVALID);
    check_refused("ports", test_text("%u", node_port(node_start(NULL, "first", NULL))),
                  FAR_ERR_BUSY);
}

/* ---- Metrics ------------------------------------------------------------------------------- */

static void metrics_give_each_rail_and_escape_names(void)
{
    duo *two = duo_open(NULL, FAR_MIB, "", "");
    node *odd = node_start(NULL, "a\"b\\c\nd", "paths=tcp");
    check_ok(node_notify(two->caller, node_meet(two->caller, odd), "12345", 5));
    plan *moves = duo_bulk(two, FAR_READ);
    plan_verify(moves, NULL);

    far_rail_info rail = duo_rail(two, "lo>127.0.0.1");
    check(rail.up && rail.bytes == moves->bytes && rail.bytes_in_flight == 0);
    check(strcmp(rail.peer, "owner") == 0 && strcmp(rail.path, "tcp") == 0);
    size_t count;
    check_ok(far_agent_rails(two->caller->agent, NULL, NULL, 0, &count));
    check(count == 2);
    check_status(far_agent_rails(two->caller->agent, NULL, &(far_rail_info){0}, 1, &count),
                 FAR_ERR_INVALID);
    check_status(far_agent_rails(two->owner->agent, two->peer, NULL, 0, &count), FAR_ERR_INVALID);

    char *text;
    check_ok(far_agent_metrics(two->caller->agent, &text));
    test_defer(far_free, text);
    const char *labels = test_text("{agent=\"caller\",peer=\"owner\",incarnation=\"%016" PRIx64
                                   "\",path=\"tcp\",rail=\"lo>127.0.0.1\"}",
                                   rail.incarnation);
    check(strstr(text, test_text("\nfarcopy_rail_up%s 1\n", labels)));
    check(
        strstr(text, test_text("\nfarcopy_rail_bytes_total%s %" PRIu64 "\n", labels, rail.bytes)));
    check(strstr(text, "# TYPE farcopy_rail_bytes_total counter\n"));
    check(strstr(text, "# TYPE farcopy_rail_speed_bytes_per_second gauge\n"));
    check(strstr(text, "\nfarcopy_transfers_done_total{agent=\"caller\"} 2\n"));
    check(strstr(text, "peer=\"a\\\"b\\\\c\\nd\""));
}

int main(int argc, char **argv)
{
    static const unsigned counts[] = {20000, 1000000};
    static const test_case cases[] = {
        TEST(a_late_copy_of_a_retried_chunk_does_not_land),
        TEST(a_write_is_not_retried_before_the_fence),
        TEST(a_connection_that_breaks_while_memory_is_out_is_fenced),
        TEST(a_failed_handshake_does_not_pass_for_a_fence),
        TEST(an_abandoned_write_stays_behind_though_its_peer_is_added_anew),
        TEST(an_abandoned_write_stays_behind_one_on_another_path),
        TEST(an_abandoned_write_stays_behind_though_its_peer_is_added_during_the_removal),
        TEST(a_notification_whose_reply_is_lost_arrives_once),
        TEST(posted_notifications_cross_broken_connections_once_and_in_order),
        TEST(nothing_comes_back_on_the_connection_of_posted_notifications),
        TEST(a_receipt_waits_for_the_notifications_before_it),
        TEST(a_notification_on_a_new_connection_brings_the_unconfirmed_ones),
        TEST(lost_replies_do_not_hide_which_notifications_a_revocation_met),
        TEST(a_tally_knows_the_fate_of_every_request_that_can_be_unanswered),
        TEST(small_transfers_pass_bulk_data_that_is_stuck),
        TEST(either_end_can_demand_tls_which_hides_everything),
        {"transfers_use_a_constant_number_of_sockets", transfers_use_a_constant_number_of_sockets,
         &counts[0]},
        {"a_million_transfers_do_too", transfers_use_a_constant_number_of_sockets, &counts[1]},
        TEST(a_restarted_agent_comes_back_on_its_port),
        TEST(metadata_of_an_agent_that_came_back_elsewhere_opens_nothing),
        TEST(options_that_make_no_sense_are_named),
        TEST(metrics_give_each_rail_and_escape_names),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
