/* The listener: hands out metadata by host and port, and keeps what is sent to it. */
#include "core/listener.h"

#include "base/acceptor.h"
#include "base/clock.h"
#include "base/loop.h"
#include "base/sized.h"
#include "core/agent.h"
#include "core/exchange.h"
#include "core/token.h"

#include <openssl/crypto.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_UNREAD = 4096 };

struct far_listener {
    far_agent *agent; /* held */
    uint32_t epoch;
    bool receives;
    uint8_t key[FAR_SECRET_BYTES];
    far_ports ports;
    far_loop *loop;
    far_acceptor *acceptor;

    far_mutex lock;
    void *published;
    size_t published_length;
    far_chain parcels;
    size_t held_count; /* blobs that are unread or still arriving */
    size_t held_bytes;
    _Atomic uint32_t arrivals; /* the word that receivers sleep on */
};

/* A blob that was sent here. */
struct parcel {
    far_chain node;
    void *bytes;
    size_t length;
};

enum step { SECURING, READING_HEAD, READING_BLOB, SENDING_HEAD, SENDING_BODY };

struct visitor {
    far_caller base;
    enum step step;
    size_t done; /* in this step */
    uint8_t head[FAR_EXCHANGE_HEAD_BYTES];
    far_exchange_head request;
    struct parcel *parcel;
    far_status verdict;
    void *body; /* of the reply */
    size_t body_length;
};

/* ---- Received blobs ------------------------------------------------------------------------ */

static void release_parcel(far_listener *listener, struct parcel *parcel)
{
    far_lock(&listener->lock);
    listener->held_count--;
    listener->held_bytes -= parcel->length;
    far_unlock(&listener->lock);
    free(parcel->bytes);
    free(parcel);
}

static far_status make_parcel(far_listener *listener, size_t length, struct parcel **parcel)
{
    if (!listener->receives)
        return FAR_FAIL(FAR_ERR_PERMISSION, "it hands out metadata, and receives none");
    struct parcel *made = calloc(1, sizeof *made);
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
        *parcel = made;
        return FAR_OK;
    }
    release_parcel(listener, made);
    return fits ? FAR_FAIL_MEMORY("a blob") : FAR_FAIL(FAR_ERR_LIMIT, "it holds too much unread");
}

static void deliver(far_listener *listener, struct parcel *parcel)
{
    far_lock(&listener->lock);
    far_chain_append(&listener->parcels, &parcel->node);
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

static far_status consider(struct visitor *visitor)
{
    far_listener *listener = visitor->base.context;
    FAR_TRY(far_exchange_parse(visitor->head, &visitor->request));
    if (visitor->request.code == FAR_EXCHANGE_FETCH)
        return make_metadata(listener, &visitor->body, &visitor->body_length);
    if (visitor->request.code == FAR_EXCHANGE_SEND)
        return make_parcel(listener, visitor->request.length, &visitor->parcel);
    return FAR_FAIL(FAR_ERR_UNSUPPORTED, "it knows no request of kind %u", visitor->request.code);
}

/* A blob that is refused is read all the same, so that its sender gets to read the reply. */
static far_status read_blob(struct visitor *visitor)
{
    far_channel *channel = &visitor->base.channel;
    size_t length = visitor->request.length;
    if (visitor->parcel) {
        FAR_TRY(far_channel_receive_all(channel, visitor->parcel->bytes, length, &visitor->done));
        deliver(visitor->base.context, visitor->parcel);
        visitor->parcel = NULL;
    }
    while (visitor->done < length) {
        uint8_t ignored[4096];
        size_t moved;
        struct iovec room = {ignored, far_min(sizeof ignored, length - visitor->done)};
        FAR_TRY(far_channel_receive(channel, &room, 1, &moved));
        visitor->done += moved;
    }
    return FAR_OK;
}

static far_status take_step(struct visitor *visitor)
{
    far_listener *listener = visitor->base.context;
    far_channel *channel = &visitor->base.channel;
    switch (visitor->step) {
    case SECURING:
        if (!channel->tls)
            FAR_TRY(far_channel_secure(channel, listener->key, true));
        return far_channel_negotiate(channel);
    case READING_HEAD:
        FAR_TRY(
            far_channel_receive_all(channel, visitor->head, sizeof visitor->head, &visitor->done));
        visitor->verdict = consider(visitor);
        if (visitor->verdict != FAR_OK) {
            visitor->body_length = strlen(far_last_error());
            FAR_TRY(copy_blob(far_last_error(), visitor->body_length, &visitor->body));
        }
        far_exchange_write(visitor->head,
                           (far_exchange_head){visitor->verdict, visitor->body_length});
        return FAR_OK;
    case READING_BLOB:
        return read_blob(visitor);
    case SENDING_HEAD:
        return far_channel_send_all(channel, visitor->head, sizeof visitor->head, &visitor->done);
    default:
        return far_channel_send_all(channel, visitor->body, visitor->body_length, &visitor->done);
    }
}

static far_status advance_visitor(far_caller *caller)
{
    struct visitor *visitor = FAR_CONTAINER(caller, struct visitor, base);
    size_t before = visitor->done;
    far_status status;
    while ((status = take_step(visitor)) == FAR_OK && visitor->step != SENDING_BODY) {
        visitor->step++;
        visitor->done = before = 0;
    }
    /* A large blob may take as long as it needs, while it keeps moving. */
    if (visitor->done / FAR_MIB != before / FAR_MIB)
        far_caller_renew(caller);
    caller->sending = visitor->step >= SENDING_HEAD || far_channel_backlog(&caller->channel);
    return status;
}

static void release_visitor(far_caller *caller)
{
    struct visitor *visitor = FAR_CONTAINER(caller, struct visitor, base);
    if (visitor->parcel)
        release_parcel(caller->context, visitor->parcel);
    free(visitor->body);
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
    static const far_caller_kind kind = {
        .size = sizeof(struct visitor), .advance = advance_visitor, .release = release_visitor};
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
    FAR_CHAIN_EACH (node, &listener->parcels)
        release_parcel(listener, FAR_CONTAINER(node, struct parcel, node));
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
    made->epoch = agent->epoch;
    made->receives = ours.flags & FAR_LISTENER_RECEIVES;
    far_mutex_init(&made->lock);
    far_chain_init(&made->parcels);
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
        far_chain *node = far_chain_pop(&listener->parcels);
        far_unlock(&listener->lock);
        if (node) {
            struct parcel *parcel = FAR_CONTAINER(node, struct parcel, node);
            *blob = parcel->bytes;
            *length = parcel->length;
            parcel->bytes = NULL;
            release_parcel(listener, parcel);
            return FAR_OK;
        }
        if (far_now() >= until)
            return FAR_PENDING;
        far_futex_wait(&listener->arrivals, arrivals, until);
    }
}
