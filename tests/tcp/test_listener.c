/* The listener, and those who call it. */
#include "tcp/duo.h"
#include "tcp/raw.h"

#include "net/exchange/exchange.h"
#include "net/exchange/token.h"

#include <sys/socket.h>

#define HOST "127.0.0.1"

static void release(void *listener)
{
    check_ok(far_listener_release(listener));
}

static uint32_t listen_for(const node *owner, const char *token, uint32_t flags,
                           far_listener **made)
{
    far_listener_options options = {.size = sizeof options, .token = token, .flags = flags};
    far_listener *listener;
    uint32_t port;
    check_ok(far_listener_create(owner->agent, &options, &listener));
    test_defer(release, listener);
    check_ok(far_listener_port(listener, &port));
    if (made)
        *made = listener;
    return port;
}

static far_status fetch(uint32_t port, const char *token, blob *fetched)
{
    void *bytes;
    far_fetch_options options = {.size = sizeof options, .token = token};
    FAR_TRY(far_metadata_fetch(HOST, port, &options, &bytes, &fetched->length));
    test_defer(far_free, bytes);
    fetched->bytes = bytes;
    return FAR_OK;
}

static void fetched_metadata_is_fresh_and_opens_the_regions(void)
{
    duo *two = duo_open(NULL, FAR_MIB, "", "");
    uint32_t port = listen_for(two->owner, NULL, 0, NULL);
    two->remote = buffer_create(two->owner, &host_medium, FAR_MIB);
    buffer_open(two->remote, 0);
    blob fetched;
    check_ok(fetch(port, NULL, &fetched));
    two->peer = node_load(two->caller, fetched);
    plan_verify(duo_bulk(two, FAR_READ), NULL);

    node_destroy(two->owner);
    check_error(fetch(port, NULL, &fetched), FAR_ERR_CLOSED, "destroyed");
}

static void tokens_must_agree(void)
{
    node *owner = node_start(NULL, "owner", NULL);
    uint32_t guarded = listen_for(owner, "sesame", 0, NULL);
    uint32_t other = listen_for(owner, "", 0, NULL); /* with the harness's FARCOPY_TOKEN */
    blob fetched;
    check_error(fetch(guarded, "Sesame", &fetched), FAR_ERR_AUTH, "token");
    check_error(fetch(guarded, NULL, &fetched), FAR_ERR_AUTH, "FARCOPY_TOKEN");
    check_status(fetch(other, "sesame", &fetched), FAR_ERR_AUTH);
    check_ok(fetch(guarded, "sesame", &fetched));

    test_setenv("FARCOPY_TOKEN", "sesame");
    check_ok(fetch(guarded, NULL, &fetched));
    check_ok(fetch(guarded, "", &fetched));
    check_status(fetch(other, "", &fetched), FAR_ERR_AUTH);
}

static void published_bytes_replace_the_metadata(void)
{
    far_listener *listener;
    node *owner = node_start(NULL, "owner", NULL);
    uint32_t port = listen_for(owner, "t", 0, &listener);
    blob large = {test_memory(1, 5 * FAR_MIB), 5 * FAR_MIB};
    blob fetched;
    test_random_bytes(large.bytes, large.length);
    check_ok(far_listener_publish(listener, large.bytes, large.length));
    check_ok(fetch(port, "t", &fetched));
    check(fetched.length == large.length && memcmp(fetched.bytes, large.bytes, large.length) == 0);
    check_ok(far_listener_publish(listener, NULL, 0));
    check_ok(fetch(port, "t", &fetched));
    check(fetched.length == node_metadata(owner, NULL, 0).length);
}

static void sent_blobs_are_kept_in_order_only_if_asked(void)
{
    far_listener *listener;
    node *owner = node_start(NULL, "owner", NULL);
    uint32_t port = listen_for(owner, NULL, FAR_LISTENER_RECEIVES, &listener);
    const size_t lengths[] = {3 * FAR_MIB, 0, 100};
    uint8_t *bytes = test_memory(1, lengths[0]);
    test_random_bytes(bytes, lengths[0]);
    void *got;
    size_t length;
    check_status(far_listener_receive(listener, FAR_MILLISECOND, &got, &length), FAR_PENDING);
    for (size_t i = 0; i < FAR_COUNT(lengths); i++)
        check_ok(far_metadata_send(HOST, port, NULL, bytes, lengths[i]));
    for (size_t i = 0; i < 2; i++) { /* the last is left for the release to free */
        check_ok(far_listener_receive(listener, 0, &got, &length));
        test_defer(far_free, got);
        check(length == lengths[i] && memcmp(got, bytes, length) == 0);
    }
    check_status(far_metadata_send(HOST, listen_for(owner, NULL, 0, NULL), NULL, bytes, lengths[0]),
                 FAR_ERR_PERMISSION);
    check_status(far_metadata_send(HOST, port, NULL, bytes, FAR_MAX_LISTENER_BLOB + 1),
                 FAR_ERR_LIMIT);
}

struct rendezvous {
    node *owner;
    far_listener_options options;
    far_listener *listener;
};

static void listen_late_or_wait(unsigned number, void *shared)
{
    struct rendezvous *meeting = shared;
    if (number == 0) {
        test_sleep(50 * FAR_MILLISECOND);
        check_ok(far_listener_create(meeting->owner->agent, &meeting->options, &meeting->listener));
        return;
    }
    void *bytes;
    size_t length;
    far_fetch_options options = {.size = sizeof options, .flags = FAR_FETCH_WAIT};
    check_ok(far_metadata_fetch(HOST, meeting->options.port, &options, &bytes, &length));
    far_free(bytes);
}

static void a_caller_can_wait_for_the_listener(void)
{
    struct rendezvous meeting = {.owner = node_start(NULL, "owner", NULL),
                                 .options = {.size = sizeof meeting.options, .host = HOST}};
    far_listener *second;
    check_ok(far_listener_create(meeting.owner->agent, &meeting.options, &meeting.listener));
    check_ok(far_listener_port(meeting.listener, &meeting.options.port));
    check_status(far_listener_create(meeting.owner->agent, &meeting.options, &second),
                 FAR_ERR_BUSY);
    release(meeting.listener);

    void *bytes;
    size_t length;
    far_fetch_options brief = {sizeof brief, NULL, 30 * FAR_MILLISECOND, FAR_FETCH_WAIT};
    check_status(far_metadata_fetch(HOST, meeting.options.port, NULL, &bytes, &length),
                 FAR_ERR_PEER_LOST);
    check_status(far_metadata_fetch(HOST, meeting.options.port, &brief, &bytes, &length),
                 FAR_ERR_TIMEOUT);
    check_status(far_metadata_fetch(HOST, 65536, NULL, &bytes, &length), FAR_ERR_INVALID);
    test_threads(2, listen_late_or_wait, &meeting);
    release(meeting.listener);
}

static void an_older_caller_is_told_of_the_version(void)
{
    uint8_t key[FAR_SECRET_BYTES];
    uint8_t head[FAR_EXCHANGE_HEAD_BYTES];
    far_exchange_head reply;
    far_status status;
    uint32_t port = listen_for(node_start(NULL, "owner", NULL), "t", FAR_LISTENER_RECEIVES, NULL);
    far_channel channel = raw_connect((uint16_t)port);
    check_ok(far_token_key("t", key));
    check_ok(far_channel_start_tls(&channel, key, false));
    check_soon((status = far_channel_negotiate(&channel)) != FAR_PENDING);
    check_ok(status);
    far_exchange_write(head, (far_exchange_head){FAR_EXCHANGE_SEND, FAR_MIB});
    head[4] = 1;
    check_ok(raw_send(&channel, head, sizeof head));
    check_ok(raw_send(&channel, test_memory(1, FAR_MIB), FAR_MIB));
    check_ok(raw_receive(&channel, head, sizeof head));
    far_channel_close(&channel);
    check_ok(far_exchange_parse(head, &reply));
    check(reply.code == FAR_ERR_VERSION);
}

static void noise_gets_nothing_and_stops_nothing(void)
{
    node *owner = node_start(NULL, "owner", NULL);
    uint32_t port = listen_for(owner, "t", 0, NULL);
    far_channel idle = raw_connect((uint16_t)port);
    for (unsigned round = 0; round < 20; round++) {
        uint8_t noise[1000];
        test_random_bytes(noise, sizeof noise);
        far_channel channel = raw_connect((uint16_t)port);
        (void)raw_send(&channel, noise, sizeof noise); /* it may hang up at any point */
        (void)shutdown(channel.descriptor, SHUT_WR);
        ssize_t answer = raw_drain(&channel);
        far_channel_close(&channel);
        check(answer >= 0 && answer <= 7); /* a TLS alert */
    }
    blob fetched;
    check_ok(fetch(port, "t", &fetched));
    far_channel_close(&idle);
    /* The agent's own port hands out no metadata. */
    check(fetch(node_port(owner), NULL, &fetched) > FAR_PENDING);
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(fetched_metadata_is_fresh_and_opens_the_regions),
        TEST(tokens_must_agree),
        TEST(published_bytes_replace_the_metadata),
        TEST(sent_blobs_are_kept_in_order_only_if_asked),
        TEST(a_caller_can_wait_for_the_listener),
        TEST(an_older_caller_is_told_of_the_version),
        TEST(noise_gets_nothing_and_stops_nothing),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
