/* The listener: hands out metadata by host and port, and keeps what is sent to it. */
#include "core/agent.h"
#include "net/acceptor.h"
#include "net/exchange/exchange.h"
#include "net/exchange/token.h"

#include <farcopy/backend/clock.h>
#include <farcopy/backend/loop.h>
#include <farcopy/backend/sized.h>

#include <openssl/crypto.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_UNREAD = 4096 };

struct far_listener {
    far_agent *agent; /* held */
    uint32_t fork_epoch;
    bool receives;
    uint8_t key[FAR_SECRET_BYTES];
    far_ports ports;
    far_loop *loop;
    far_acceptor *acceptor;

    far_mutex lock;
    void *published;
    size_t published_length;
    far_dlist received_blobs;
    size_t held_count; /* blobs that are unread or still arriving */
    size_t held_bytes;
    _Atomic uint32_t arrivals; /* the word that receivers sleep on */
};

/* A blob that was sent here. */
struct received_blob {
    far_dlist node;
    void *bytes;
    size_t length;
};

enum step { SECURING, READING_HEAD, READING_BLOB, SENDING_HEAD, SENDING_BODY };

struct connection {
    far_incoming base;
    enum step step;
    size_t done; /* in this step */
    uint8_t head[FAR_EXCHANGE_HEAD_BYTES];
    far_exchange_head request;
    struct received_blob *received_blob;
    far_status reply_status;
    void *body; /* of the reply */
    size_t body_length;
};

/* ---- Received blobs ------------------------------------------------------------------------ */

static void release_blob(far_listener *listener, struct received_blob *received_blob)
{
    far_lock(&listener->lock);
    listener->held_count--;
    listener->held_bytes -= received_blob->length;
    far_unlock(&listener->lock);
    free(received_blob->bytes);
    free(received_blob);
}

static far_status reserve_blob(far_listener *listener, size_t length,
                               struct received_blob **received_blob)
{
    if (!listener->receives)
        return FAR_FAIL(FAR_ERR_PERMISSION, "it hands out metadata, and receives none");
    struct received_blob *made = calloc(1, sizeof *made);
    if (!made)
        return FAR_FAIL_MEMORY("a blob");
    made->length = length;
    far_lock(&listener->lock);
    listener->held_count++;
    listener->held_bytes += length;
    bool fits =
        listener->held_count <= MOST_UNREAD && listener->held_bytes <= FAR_MAX_LISTENER_BLOB;
    far_unlock(&listener->lock);
    if (fits && (made->bytes = malloc(length + 1))) {
        *received_blob = made;
        return FAR_OK;
    }
    release_blob(listener, made);
    return fits ? FAR_FAIL_MEMORY("a blob") : FAR_FAIL(FAR_ERR_LIMIT, "it holds too much unread");
}

static void deliver(far_listener *listener, struct received_blob *received_blob)
{
    far_lock(&listener->lock);
    far_dlist_append(&listener->received_blobs, &received_blob->node);
    atomic_fetch_add(&listener->arrivals, 1);
    far_unlock(&listener->lock);
    far_futex_wake(&listener->arrivals, INT32_MAX);
}

/* ---- One connection ------------------------------------------------------------------------ */

static far_status copy_blob(const void *blob, size_t length, void **copy)
{
    *copy = malloc(length + 1);
    if (!*copy)
        return FAR_FAIL_MEMORY("a blob");
    memcpy(*copy, blob, length);
    return FAR_OK;
}

static far_status make_metadata(far_listener *listener, void **blob, size_t *length)
{
    if (!far_gate_enter(&listener->agent->open))
        return FAR_FAIL(FAR_ERR_CLOSED, "its agent was destroyed");
    far_status status = FAR_PENDING;
    far_lock(&listener->lock);
    if (listener->published) {
        *length = listener->published_length;
        status = copy_blob(listener->published, *length, blob);
    }
    far_unlock(&listener->lock);
    if (status == FAR_PENDING)
        status = far_agent_metadata(listener->agent, NULL, 0, blob, length);
    far_gate_leave(&listener->agent->open);
    return status;
}

static far_status handle_request(struct connection *connection)
{
    far_listener *listener = connection->base.context;
    FAR_TRY(far_exchange_parse(connection->head, &connection->request));
    if (connection->request.code == FAR_EXCHANGE_FETCH)
        return make_metadata(listener, &connection->body, &connection->body_length);
    if (connection->request.code == FAR_EXCHANGE_SEND)
        return reserve_blob(listener, connection->request.length, &connection->received_blob);
    return FAR_FAIL(FAR_ERR_UNSUPPORTED, "it knows no request of kind %u",
                    connection->request.code);
}

/* A blob that is refused is read all the same, so that its sender gets to read the reply. */
static far_status read_blob(struct connection *connection)
{
    far_channel *channel = &connection->base.channel;
    size_t length = connection->request.length;
    if (connection->received_blob) {
        FAR_TRY(far_channel_receive_all(channel, connection->received_blob->bytes, length,
                                        &connection->done));
        deliver(connection->base.context, connection->received_blob);
        connection->received_blob = NULL;
    }
    while (connection->done < length) {
        uint8_t ignored[4096];
        size_t moved;
        struct iovec room = {ignored, far_min(sizeof ignored, length - connection->done)};
        FAR_TRY(far_channel_receive(channel, &room, 1, &moved));
        connection->done += moved;
    }
    return FAR_OK;
}

static far_status take_step(struct connection *connection)
{
    far_listener *listener = connection->base.context;
    far_channel *channel = &connection->base.channel;
    switch (connection->step) {
    case SECURING:
        if (!channel->tls)
            FAR_TRY(far_channel_start_tls(channel, listener->key, true));
        return far_channel_negotiate(channel);
    case READING_HEAD:
        FAR_TRY(far_channel_receive_all(channel, connection->head, sizeof connection->head,
                                        &connection->done));
        connection->reply_status = handle_request(connection);
        if (connection->reply_status != FAR_OK) {
            connection->body_length = strlen(far_last_error());
            FAR_TRY(copy_blob(far_last_error(), connection->body_length, &connection->body));
        }
        far_exchange_write(connection->head,
                           (far_exchange_head){connection->reply_status, connection->body_length});
        return FAR_OK;
    case READING_BLOB:
        return read_blob(connection);
    case SENDING_HEAD:
        return far_channel_send_all(channel, connection->head, sizeof connection->head,
                                    &connection->done);
    default:
        return far_channel_send_all(channel, connection->body, connection->body_length,
                                    &connection->done);
    }
}

static far_status advance_connection(far_incoming *caller)
{
    struct connection *connection = FAR_CONTAINER(caller, struct connection, base);
    size_t before = connection->done;
    far_status status;
    while ((status = take_step(connection)) == FAR_OK && connection->step != SENDING_BODY) {
        connection->step++;
        connection->done = before = 0;
    }
    /* A large blob may take as long as it needs, while it keeps moving. */
    if (connection->done / FAR_MIB != before / FAR_MIB)
        far_incoming_reset_timeout(caller);
    caller->sending = connection->step >= SENDING_HEAD || far_channel_has_backlog(&caller->channel);
    return status;
}

static void release_connection(far_incoming *caller)
{
    struct connection *connection = FAR_CONTAINER(caller, struct connection, base);
    if (connection->received_blob)
        release_blob(caller->context, connection->received_blob);
    free(connection->body);
}

/* ---- The handle ---------------------------------------------------------------------------- */

static far_status open_ports(far_listener *listener, const far_listener_options *options)
{
    far_address addresses[FAR_MAX_ADDRESSES];
    size_t count = 0;
    const char *names = listener->agent->options.interfaces;
    if (options->host) {
        FAR_TRY(far_address_resolve(options->host, 0, addresses, FAR_MAX_ADDRESSES, &count));
    } else if (names) {
        far_interfaces interfaces;
        FAR_TRY(far_interfaces_list(names, NULL, &interfaces));
        count = far_ports_addresses(&interfaces, addresses);
        free(interfaces.list);
        if (count == 0)
            return FAR_FAIL(FAR_ERR_NOT_FOUND, "none of %s is up and has an address", names);
    }
    return far_ports_open(&listener->ports, addresses, count, (uint16_t)options->port);
}

static void stop_accepting(void *argument)
{
    far_acceptor_destroy(((far_listener *)argument)->acceptor);
}

static far_status start(far_listener *listener, const far_listener_options *options)
{
    static const far_incoming_ops kind = {.size = sizeof(struct connection),
                                          .advance = advance_connection,
                                          .release = release_connection};
    FAR_TRY(far_token_key(options->token, listener->key));
    FAR_TRY(open_ports(listener, options));
    FAR_TRY(far_loop_create("far-listener", far_agent_cpus(listener->agent), &listener->loop));
    FAR_TRY(far_acceptor_create(listener->loop, &listener->ports, &kind, listener,
                                &listener->acceptor));
    far_log(FAR_LOG_INFO, "listening on port %u", listener->ports.port);
    return FAR_OK;
}

static void stop(far_listener *listener)
{
    if (listener->acceptor)
        far_loop_call(listener->loop, stop_accepting, listener);
    if (listener->loop)
        far_loop_destroy(listener->loop);
    far_ports_close(&listener->ports);
    FAR_DLIST_EACH (node, &listener->received_blobs)
        release_blob(listener, FAR_CONTAINER(node, struct received_blob, node));
    free(listener->published);
    OPENSSL_cleanse(listener->key, sizeof listener->key);
    far_agent_drop(listener->agent);
    free(listener);
}

far_status far_listener_create_publishing(far_agent *agent, const far_listener_options *options,
                                          const void *blob, size_t length, far_listener **listener)
{
    far_listener_options ours;
    FAR_TRY(far_sized_read(&ours, sizeof ours, options, "far_listener_options"));
    if (ours.port > UINT16_MAX)
        return FAR_FAIL(FAR_ERR_INVALID, "%" PRIu32 " is not a port", ours.port);
    if (ours.flags & ~(uint32_t)FAR_LISTENER_RECEIVES)
        return FAR_FAIL(FAR_ERR_INVALID, "far_listener_options.flags has unknown bits");
    far_listener *made = calloc(1, sizeof *made);
    if (!made)
        return FAR_FAIL_MEMORY("a listener");
    far_refs_hold(&agent->refs);
    made->agent = agent;
    made->fork_epoch = agent->fork_epoch;
    made->receives = ours.flags & FAR_LISTENER_RECEIVES;
    far_dlist_init(&made->received_blobs);
    far_status status = far_listener_publish(made, blob, length);
    if (status == FAR_OK)
        status = start(made, &ours);
    if (status != FAR_OK) {
        stop(made);
        return status;
    }
    *listener = made;
    return FAR_OK;
}

far_status far_listener_create(far_agent *agent, const far_listener_options *options,
                               far_listener **listener)
{
    FAR_CHECK_HANDLE(agent);
    FAR_REQUIRE(listener);
    return far_listener_create_publishing(agent, options, NULL, 0, listener);
}

far_status far_listener_release(far_listener *listener)
{
    FAR_CHECK_HANDLE(listener);
    stop(listener);
    return FAR_OK;
}

far_status far_listener_port(const far_listener *listener, uint32_t *port)
{
    FAR_CHECK_HANDLE(listener);
    FAR_REQUIRE(port);
    *port = listener->ports.port;
    return FAR_OK;
}

far_status far_listener_publish(far_listener *listener, const void *blob, size_t length)
{
    FAR_CHECK_HANDLE(listener);
    if (length)
        FAR_REQUIRE(blob);
    if (length > FAR_MAX_LISTENER_BLOB)
        return FAR_FAIL(FAR_ERR_LIMIT, "%zu bytes are more than a listener serves", length);
    void *copy = NULL;
    if (blob)
        FAR_TRY(copy_blob(blob, length, &copy));
    far_lock(&listener->lock);
    void *old = listener->published;
    listener->published = copy;
    listener->published_length = length;
    far_unlock(&listener->lock);
    free(old);
    return FAR_OK;
}

far_status far_listener_receive(far_listener *listener, uint64_t timeout, void **blob,
                                size_t *length)
{
    FAR_CHECK_HANDLE(listener);
    FAR_REQUIRE(blob);
    FAR_REQUIRE(length);
    uint64_t until = far_after(far_now(), timeout);
    for (;;) {
        far_lock(&listener->lock);
        uint32_t arrivals = atomic_load(&listener->arrivals);
        far_dlist *node = far_dlist_pop(&listener->received_blobs);
        far_unlock(&listener->lock);
        if (node) {
            struct received_blob *received_blob = FAR_CONTAINER(node, struct received_blob, node);
            *blob = received_blob->bytes;
            *length = received_blob->length;
            received_blob->bytes = NULL;
            release_blob(listener, received_blob);
            return FAR_OK;
        }
        if (far_now() >= until)
            return FAR_PENDING;
        far_futex_wait(&listener->arrivals, arrivals, until);
    }
}
