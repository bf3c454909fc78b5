/* Calling a listener, on the caller's own thread. */
#include <farcopy/backend/clock.h>
#include <farcopy/backend/link.h>
#include <farcopy/backend/sized.h>
#include <farcopy/network.h>

#include "net/channel.h"
#include "net/exchange/exchange.h"
#include "net/exchange/token.h"
#include "net/socket.h"
#include "util/fork.h"

#include <errno.h>
#include <openssl/crypto.h>
#include <poll.h>
#include <stdlib.h>

#define DEFAULT_TIMEOUT (30 * FAR_SECOND)
enum { MOST_ADDRESSES = 8, PAUSE_MILLISECONDS = 20 };

struct fetch {
    far_channel channel;
    uint64_t until;
    far_exchange_head request;
    const void *sent;
    uint8_t *received;
    size_t received_length;
};

static far_status await_any(const struct fetch *fetch, struct pollfd *sockets, size_t count)
{
    for (uint64_t now; (now = far_now()) < fetch->until;) {
        struct timespec rest = far_timespec(far_min(fetch->until - now, 3600 * FAR_SECOND));
        int ready = ppoll(sockets, count, &rest, NULL);
        if (ready > 0)
            return FAR_OK;
        if (ready < 0 && errno != EINTR)
            return far_fail_errno(errno, "poll");
    }
    return FAR_FAIL(FAR_ERR_TIMEOUT, "it did not answer in time");
}

static far_status await(const struct fetch *fetch, bool sending)
{
    short events = sending || far_channel_has_backlog(&fetch->channel) ? POLLOUT : POLLIN;
    return await_any(fetch, &(struct pollfd){fetch->channel.descriptor, events, 0}, 1);
}

/* Tries all addresses at once, so that a silent one delays nothing. */
static far_status connect_any(struct fetch *fetch, const far_address *addresses, size_t count)
{
    struct pollfd sockets[MOST_ADDRESSES];
    size_t left = 0;
    int cause = 0;
    for (size_t i = 0; i < count; i++) {
        sockets[i] = (struct pollfd){far_socket_connect(&addresses[i], NULL, NULL), POLLOUT, 0};
        cause = sockets[i].fd < 0 ? errno : cause;
        left += sockets[i].fd >= 0;
    }
    far_status status = FAR_OK;
    while (left > 0 && fetch->channel.descriptor < 0 &&
           (status = await_any(fetch, sockets, count)) == FAR_OK) {
        for (size_t i = 0; i < count && fetch->channel.descriptor < 0; i++) {
            if (!sockets[i].revents)
                continue;
            cause = far_socket_error(sockets[i].fd);
            if (cause)
                far_descriptor_close(sockets[i].fd);
            else
                fetch->channel.descriptor = sockets[i].fd;
            sockets[i].fd = -1;
            left--;
        }
    }
    for (size_t i = 0; i < count; i++)
        far_descriptor_close(sockets[i].fd);
    if (status != FAR_OK || fetch->channel.descriptor >= 0)
        return status;
    (void)far_fail_errno(cause, "cannot connect");
    return FAR_ERR_PEER_LOST;
}

static far_status connect_with_retry(struct fetch *fetch, const char *host, uint16_t port,
                                     bool wait)
{
    far_address addresses[MOST_ADDRESSES];
    size_t count;
    for (;;) {
        far_status status = far_address_resolve(host, port, addresses, MOST_ADDRESSES, &count);
        if (status == FAR_OK)
            status = connect_any(fetch, addresses, count);
        /* A service's name may appear only once it has started. */
        if (!wait || (status != FAR_ERR_PEER_LOST && status != FAR_ERR_NOT_FOUND))
            return status;
        if (far_now() >= fetch->until)
            return FAR_FAIL(FAR_ERR_TIMEOUT, "nothing came to listen in time: %s",
                            far_last_error());
        (void)poll(NULL, 0, PAUSE_MILLISECONDS); /* an early return is as good */
    }
}

static far_status send_all(struct fetch *fetch, const void *bytes, size_t length)
{
    far_status status;
    size_t done = 0;
    while ((status = far_channel_send_all(&fetch->channel, bytes, length, &done)) == FAR_PENDING)
        FAR_TRY(await(fetch, true));
    return status;
}

static far_status receive_all(struct fetch *fetch, void *bytes, size_t length)
{
    far_status status;
    size_t done = 0;
    while ((status = far_channel_receive_all(&fetch->channel, bytes, length, &done)) == FAR_PENDING)
        FAR_TRY(await(fetch, false));
    return status;
}

static far_status secure(struct fetch *fetch, const uint8_t *key)
{
    FAR_TRY(far_channel_start_tls(&fetch->channel, key, false));
    far_status status;
    while ((status = far_channel_negotiate(&fetch->channel)) == FAR_PENDING)
        FAR_TRY(await(fetch, false));
    if (status == FAR_ERR_AUTH)
        return FAR_FAIL(status,
                        "it has another token: set FARCOPY_TOKEN to the same secret at both ends, "
                        "if it is a farcopy listener (%s)",
                        far_last_error());
    return status;
}

static far_status exchange(struct fetch *fetch)
{
    uint8_t head[FAR_EXCHANGE_HEAD_BYTES];
    far_exchange_head reply;
    far_exchange_write(head, fetch->request);
    FAR_TRY(send_all(fetch, head, sizeof head));
    FAR_TRY(send_all(fetch, fetch->sent, fetch->request.length));
    FAR_TRY(receive_all(fetch, head, sizeof head));
    FAR_TRY(far_exchange_parse(head, &reply));
    fetch->received = calloc(1, reply.length + 1);
    if (!fetch->received)
        return FAR_FAIL_MEMORY("a listener's blob");
    fetch->received_length = reply.length;
    FAR_TRY(receive_all(fetch, fetch->received, reply.length));
    if (reply.code == FAR_OK)
        return FAR_OK;
    return far_fail(far_status_of_peer(reply.code), "%s", (const char *)fetch->received);
}

static far_status call_listener(struct fetch *fetch, const char *host, uint32_t port,
                                const far_fetch_options *given)
{
    far_fetch_options options;
    FAR_TRY(far_sized_read(&options, sizeof options, given, "far_fetch_options"));
    if (port == 0 || port > UINT16_MAX)
        return FAR_FAIL(FAR_ERR_INVALID, "%" PRIu32 " is not a port", port);
    if (options.flags & ~(uint32_t)FAR_FETCH_WAIT)
        return FAR_FAIL(FAR_ERR_INVALID, "far_fetch_options.flags has unknown bits");
    FAR_TRY(far_fork_prepare());
    uint8_t key[FAR_SECRET_BYTES];
    FAR_TRY(far_token_key(options.token, key));
    fetch->channel.descriptor = -1;
    fetch->until = far_after(far_now(), options.timeout ? options.timeout : DEFAULT_TIMEOUT);

    far_status status =
        connect_with_retry(fetch, host, (uint16_t)port, options.flags & FAR_FETCH_WAIT);
    if (status == FAR_OK)
        status = secure(fetch, key);
    if (status == FAR_OK)
        status = exchange(fetch);
    far_channel_close(&fetch->channel);
    OPENSSL_cleanse(key, sizeof key);
    if (status == FAR_OK)
        return FAR_OK;
    free(fetch->received);
    return FAR_FAIL(status, "the listener at %s port %" PRIu32 ": %s", host, port,
                    far_last_error());
}

far_status far_metadata_fetch(const char *host, uint32_t port, const far_fetch_options *options,
                              void **blob, size_t *length)
{
    FAR_REQUIRE(host);
    FAR_REQUIRE(blob);
    FAR_REQUIRE(length);
    struct fetch fetch = {.request.code = FAR_EXCHANGE_FETCH};
    FAR_TRY(call_listener(&fetch, host, port, options));
    *blob = fetch.received;
    *length = fetch.received_length;
    return FAR_OK;
}

far_status far_metadata_send(const char *host, uint32_t port, const far_fetch_options *options,
                             const void *blob, size_t length)
{
    FAR_REQUIRE(host);
    FAR_REQUIRE(blob);
    if (length > FAR_MAX_LISTENER_BLOB)
        return FAR_FAIL(FAR_ERR_LIMIT, "a listener's blob has at most %u bytes, and this one %zu",
                        FAR_MAX_LISTENER_BLOB, length);
    struct fetch fetch = {.request = {FAR_EXCHANGE_SEND, length}, .sent = blob};
    FAR_TRY(call_listener(&fetch, host, port, options));
    free(fetch.received);
    return FAR_OK;
}
