/* What an owner does with callers that lack its secret, or send what farcopy never would. After
 * each refusal its memory is as it was, and it still serves its real peer. */
#include "harness/census.h"
#include "net/handshake.h"
#include "tcp/raw.h"
#include "tcp/relay.h"

#include <farcopy/backend/session.h>

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

static duo *open_duo(void)
{
    test_log_capture();
    return duo_open(NULL, FAR_MIB, "", "");
}

static void check_still_serves(const duo *two)
{
    buffer_check(two->remote);
    plan_verify(duo_bulk(two, FAR_WRITE), NULL);
}

static void close_channel(void *channel)
{
    far_channel_close(channel);
}

static far_channel *call(const duo *two)
{
    far_channel *channel = test_memory(1, sizeof *channel);
    *channel = raw_connect(node_port(two->owner));
    test_defer(close_channel, channel);
    return channel;
}

static far_channel *call_and_prove(const duo *two, bool bulk)
{
    far_channel *channel = call(two);
    check_ok(raw_prove(channel, far_agent_identity(two->owner->agent), bulk, NULL));
    return channel;
}

static uint64_t key_of(const far_region *region)
{
    return far_region_view_of(region)->key;
}

static far_writer fresh_writer(size_t bytes)
{
    return (far_writer){.buffer = test_memory(1, bytes), .capacity = bytes};
}

/* Sends what was written and `payload` zeros, and gives the status of the reply. */
static far_status ask(far_channel *channel, far_writer *writer, size_t payload)
{
    far_net_header reply;
    check_ok(raw_send(channel, writer->buffer, writer->used));
    check_ok(raw_send(channel, test_memory(1, payload + 1), payload));
    check_ok(raw_receive(channel, writer->buffer, FAR_NET_HEADER_BYTES));
    check_ok(far_net_parse_reply(writer->buffer, &reply));
    size_t rest = reply.fields + reply.payload;
    check_ok(raw_receive(channel, test_memory(1, rest + 1), rest));
    return (far_status)reply.status;
}

static far_status move(far_channel *channel, far_net_kind kind, uint64_t key, uint64_t offset,
                       uint32_t length)
{
    far_writer writer = fresh_writer(64);
    raw_write_move(&writer, kind, key, offset, length);
    return ask(channel, &writer, kind == FAR_NET_WRITE ? length : 0);
}

/* ---- Unauthenticated callers --------------------------------------------------------------- */

static void a_wrong_secret_is_refused(void)
{
    for (int tls = 0; tls <= 1; tls++) {
        duo *two = duo_open(NULL, FAR_MIB, "", tls ? "tls=on" : "");
        far_identity wrong = *far_agent_identity(two->owner->agent);
        uint8_t secret[FAR_SECRET_BYTES];
        memcpy(secret, wrong.secret, sizeof secret);
        secret[17] ^= 1;
        wrong.secret = secret;
        far_channel *channel = call(two);
        check_status(raw_prove(channel, &wrong, false, NULL), FAR_ERR_AUTH);
        check(node_describe(two->owner).sessions == 0);
        check_still_serves(two);
    }
}

static void a_replayed_conversation_is_refused(void)
{
    relay *between;
    duo *two = relay_open(&between, FAR_MIB, "", "");
    plan_verify(duo_small(two, FAR_WRITE, 1000), NULL);
    blob heard = relay_record(between, 0, TO_OWNER);
    check(heard.length > FAR_HELLO_BYTES + 1000);
    buffer_fill(two->remote);

    far_channel *channel = call(two);
    check_ok(raw_send(channel, heard.bytes, heard.length));
    ssize_t answer = raw_drain(channel);
    check(answer >= 0 && answer <= FAR_GREETING_BYTES + FAR_WELCOME_BYTES);
    check_still_serves(two);
}

static void random_bytes_are_refused(void)
{
    duo *two = open_duo();
    for (unsigned round = test_rounds(90); round > 0; round--) {
        uint8_t noise[4096];
        test_random_bytes(noise, sizeof noise);
        bool proven = round % 3 == 0;
        if (round % 3 == 1) /* get past the first check */
            memcpy(noise, (const uint8_t[]){'f', 'a', 'r', 'C', FAR_WIRE_VERSION, 0, round % 2, 0},
                   8);
        far_channel *channel = proven ? call_and_prove(two, round % 2) : call(two);
        (void)raw_send(channel, noise, sizeof noise); /* it may hang up at any point */
        (void)shutdown(channel->descriptor, SHUT_WR);
        check(raw_drain(channel) >= 0);
        far_channel_close(channel);
    }
    check_still_serves(two);
}

static void a_version_that_was_not_offered_is_refused(void)
{
    duo *two = open_duo();
    far_channel *channel = call(two);
    uint8_t greeting[FAR_GREETING_BYTES];
    check_ok(raw_receive(channel, greeting, sizeof greeting));
    check(memcmp(greeting, "farcopyT\2\0\2\0", 12) == 0);
    check_ok(raw_send(channel, "farC\1\0\0\0", FAR_CHOICE_BYTES));
    check(raw_drain(channel) == 0);
    check_still_serves(two);
}

/* The caller's part of the handshake, against a greeting that offers these versions. */
static far_status greet(const duo *two, uint8_t oldest, uint8_t newest, uint8_t *chosen)
{
    uint8_t greeting[FAR_GREETING_BYTES];
    check_ok(raw_receive(call(two), greeting, sizeof greeting));
    greeting[8] = oldest;
    greeting[10] = newest;
    int ends[2];
    check(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
    check(write(ends[1], greeting, sizeof greeting) == sizeof greeting);
    far_handshake handshake = {.service = 'T', .owner = far_agent_identity(two->owner->agent)};
    far_status status = far_handshake_initiate(&handshake, &(far_channel){.descriptor = ends[0]});
    *chosen = read(ends[1], greeting, FAR_CHOICE_BYTES) == FAR_CHOICE_BYTES ? greeting[4] : 0;
    close(ends[0]);
    close(ends[1]);
    return status;
}

static void a_later_release_is_met_at_a_common_version(void)
{
    duo *two = open_duo();
    uint8_t chosen;
    check_status(greet(two, 1, 9, &chosen), FAR_PENDING);
    check(chosen == 2);
    check_error(greet(two, 3, 9, &chosen), FAR_ERR_VERSION, "versions 3 to 9");
    check(chosen == 0);
    check_error(greet(two, 1, 1, &chosen), FAR_ERR_VERSION, "versions 1 to 1");
}

static unsigned count_open(far_channel *const *channels, unsigned count)
{
    unsigned open = 0;
    for (unsigned i = 0; i < count; i++) {
        struct pollfd socket = {channels[i]->descriptor, POLLRDHUP | POLLIN, 0};
        open += poll(&socket, 1, 0) == 1 && socket.revents == POLLIN; /* greeted, and not dropped */
    }
    return open;
}

static void unproven_connections_are_limited_in_number_and_time(void)
{
    enum { IDLERS = 200 };
    duo *two = open_duo();
    far_channel *idlers[IDLERS];
    for (unsigned i = 0; i < IDLERS; i++)
        idlers[i] = call(two);
    check_still_serves(two);
    unsigned open = count_open(idlers, IDLERS);
    check_that(open <= 128, "%u are open", open);
    check(raw_drain(idlers[IDLERS - 1]) == FAR_GREETING_BYTES);
    check(count_open(idlers, IDLERS) == 0);
}

/* ---- Callers that have the secret ---------------------------------------------------------- */

static void ranges_outside_a_region_are_refused(void)
{
    duo *two = open_duo();
    uint64_t key = key_of(buffer_register(two->remote, 4096, 8192, 0));
    uint64_t shut = key_of(buffer_register(two->remote, 0, 8192,
                                           FAR_REGION_NO_REMOTE_READ | FAR_REGION_NO_REMOTE_WRITE));
    for (int bulk = 0; bulk <= 1; bulk++) {
        far_channel *channel = call_and_prove(two, bulk);
        for (far_net_kind kind = FAR_NET_READ; kind <= FAR_NET_WRITE; kind++) {
            check_status(move(channel, kind, key, 8192, 1), FAR_ERR_RANGE);
            check_status(move(channel, kind, key, 1, 8192), FAR_ERR_RANGE);
            check_status(move(channel, kind, key, 0, FAR_NET_MAX_MOVE), FAR_ERR_RANGE);
            check_status(move(channel, kind, key, UINT64_MAX - 7, 16), FAR_ERR_RANGE);
            check_status(move(channel, kind, key + 100, 0, 8), FAR_ERR_STALE);
            check_status(move(channel, kind, UINT64_MAX, 0, 8), FAR_ERR_STALE);
            check_status(move(channel, kind, shut, 0, 8), FAR_ERR_PERMISSION);
        }
        check_ok(move(channel, FAR_NET_READ, key, 0, 8192));
    }
    check_still_serves(two);
}

static void oversized_and_inconsistent_lengths_end_the_connection(void)
{
    /* Each changes a sound write of 8 bytes. */
    static const struct {
        size_t at;
        size_t width;
        uint64_t value;
    } flaws[] = {
        {0, 1, 0},          /* kind */
        {1, 1, 1},          /* status */
        {2, 2, UINT16_MAX}, /* fields */
        {2, 2, 23},
        {4, 4, UINT32_MAX}, /* payload */
        {4, 4, 9},
        {0, 8, FAR_NET_NOTIFY | 16 << 16 | (FAR_MAX_NOTIFICATION + UINT64_C(1)) << 32},
        {0, 8, FAR_NET_CALL | 8 << 16 | (FAR_MAX_CALL + UINT64_C(1)) << 32},
        {16, 2, 0}, /* keys */
        {16, 2, 257},
        {18, 2, UINT16_MAX}, /* ranges */
        {36, 4, 0},          /* its length */
        {36, 4, FAR_NET_MAX_MOVE + 1},
        {39, 1, 1}, /* its key */
    };
    duo *two = open_duo();
    for (size_t i = 0; i < FAR_COUNT(flaws); i++) {
        far_writer writer = fresh_writer(64);
        raw_write_move(&writer, FAR_NET_WRITE, key_of(two->remote->region), 0, 8);
        writer.used = flaws[i].at;
        far_write_number(&writer, flaws[i].value, flaws[i].width);
        far_channel *channel = call_and_prove(two, i % 2);
        check_ok(raw_send(channel, writer.buffer, 64));
        check_that(raw_drain(channel) == 0, "flaw %zu was answered, or not noticed", i);
    }
    check(test_log_count("malformed") == FAR_COUNT(flaws));
    check_still_serves(two);
}

static void two_connections_cannot_wait_at_barriers_for_each_other(void)
{
    duo *two = open_duo();
    far_channel *channels[2] = {call(two), call(two)};
    uint64_t tickets[2];
    for (size_t i = 0; i < 2; i++)
        check_ok(raw_prove(channels[i], far_agent_identity(two->owner->agent), false, &tickets[i]));
    for (size_t i = 0; i < 2; i++) {
        far_writer writer = fresh_writer(FAR_NET_HEADER_BYTES + 16);
        far_net_write_header(&writer, &(far_net_header){.kind = FAR_NET_BARRIER, .fields = 16});
        far_write_number(&writer, tickets[1 - i], 8);
        far_write_number(&writer, 1, 8);
        check_ok(raw_send(channels[i], writer.buffer, writer.used));
    }
    check_soon(test_log_count("names no one-way connection") == 1);
    check_still_serves(two);
}

static void a_request_of_a_later_release_is_refused_alone(void)
{
    duo *two = open_duo();
    far_channel *channel = call_and_prove(two, false);
    far_writer writer = fresh_writer(64);
    far_net_write_header(&writer, &(far_net_header){.kind = 99, .fields = 40, .payload = 70000});
    check_status(ask(channel, &writer, 70040), FAR_ERR_UNSUPPORTED);
    check_ok(move(channel, FAR_NET_READ, key_of(two->remote->region), 0, 8));
}

/* It asks for half a terabyte, or as much of that as the owner will listen to. */
static void a_caller_that_stops_reading_holds_little_and_delays_nobody(void)
{
    test_log_capture();
    duo *two = duo_open(NULL, FAR_MIB, "", "threads=1");
    check_still_serves(two);
    far_writer writer = fresh_writer(FAR_MIB);
    while (writer.capacity - writer.used >= 64)
        raw_write_move(&writer, FAR_NET_READ, key_of(two->remote->region), 0, FAR_MIB / 2);
    size_t before = census_heap();
    for (int bulk = 0; bulk <= 1; bulk++) {
        far_channel *channel = call_and_prove(two, bulk);
        far_status status = FAR_OK;
        for (int i = 0; i < 40 && status == FAR_OK; i++)
            status = far_channel_send_all(channel, writer.buffer, writer.used, &(size_t){0});
        check_status(status, FAR_PENDING);
    }
    test_sleep(50 * FAR_MILLISECOND);
    check(census_heap() < before + FAR_MIB);
    check_still_serves(two);
    plan_verify(duo_small(two, FAR_READ, 8), NULL);
    buffer_close(two->remote); /* its unfinished reads do not hold the region */
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(a_wrong_secret_is_refused),
        TEST(a_replayed_conversation_is_refused),
        TEST(random_bytes_are_refused),
        TEST(a_version_that_was_not_offered_is_refused),
        TEST(a_later_release_is_met_at_a_common_version),
        TEST(unproven_connections_are_limited_in_number_and_time),
        TEST(ranges_outside_a_region_are_refused),
        TEST(oversized_and_inconsistent_lengths_end_the_connection),
        TEST(two_connections_cannot_wait_at_barriers_for_each_other),
        TEST(a_request_of_a_later_release_is_refused_alone),
        TEST(a_caller_that_stops_reading_holds_little_and_delays_nobody),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
