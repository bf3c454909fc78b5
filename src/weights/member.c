#include "weights/member.h"

#include <farcopy/backend/crypto.h>
#include <farcopy/backend/parse.h>
#include <farcopy/backend/sized.h>
#include <farcopy/backend/thread.h>

#include <openssl/crypto.h>
#include <stdlib.h>

/* An invitation is this number, the protocol's version, the key and the directory's metadata. */
#define INVITATION_MAGIC UINT64_C(0x7468676965577266)
#define PROTOCOL_VERSION 1U

#define SEARCH_PAUSE (50 * FAR_MILLISECOND)
#define WAIT_SLICE (100 * FAR_MILLISECOND)

/* Ten minutes. Until then a peer keeps its connections and mappings for the next version. */
#define IDLE_PEER_TICKS 1200U

/* ---- Peers ---- */

typedef struct known_peer {
    far_peer *peer;
    uint64_t id;
    uint64_t used_at; /* a tick */
} known_peer;

far_status far_member_add_peer(far_member *member, far_bytes metadata, uint64_t *id)
{
    far_peer *peer;
    far_peer_info info = FAR_INIT(info);
    if (!metadata.length)
        return FAR_FAIL(FAR_ERR_PROTOCOL, "a message lacks its metadata");
    FAR_TRY(far_table_reserve(&member->peers, 1));
    FAR_TRY(far_peer_add(member->agent, metadata.at, metadata.length, &peer));
    FAR_TRY(far_peer_describe(peer, &info));
    known_peer *known = far_table_get(&member->peers, info.incarnation);
    if (!known && !(known = malloc(sizeof *known)))
        return FAR_FAIL_MEMORY("a peer");
    *known = (known_peer){peer, info.incarnation, member->ticks};
    *id = info.incarnation;
    return far_table_put(&member->peers, info.incarnation, known); /* has room */
}

far_status far_member_peer(far_member *member, uint64_t id, far_peer **peer)
{
    known_peer *known = far_table_get(&member->peers, id);
    if (!known)
        return FAR_FAIL(FAR_ERR_PEER_LOST, "a peer has been out of use for too long");
    known->used_at = member->ticks;
    *peer = known->peer;
    return FAR_OK;
}

/* Removes one at each tick, since that can take a while. */
static void remove_idle_peer(far_member *member)
{
    known_peer *known;
    for (size_t position = 0; (known = far_table_next(&member->peers, &position));) {
        if (member->ticks - known->used_at > IDLE_PEER_TICKS) {
            (void)far_peer_remove(known->peer); /* the handle is good */
            free(far_table_remove(&member->peers, known->id));
            return;
        }
    }
}

bool far_member_send(far_member *member, uint64_t id, far_message *message)
{
    far_peer *peer = NULL;
    far_status status = far_member_peer(member, id, &peer);
    if (status == FAR_OK)
        status = far_message_seal(message, member->key);
    if (status == FAR_OK)
        status = far_notify_post(member->agent, peer, message->bytes, message->length);
    free(message->bytes);
    if (status == FAR_OK)
        return true;
    far_log(FAR_LOG_DEBUG, "weights: a message was not sent: %s", far_last_error());
    /* Finding the directory again has the role repeat all that it had to say. */
    if (id == member->directory)
        member->heard_at = 0;
    return false;
}

bool far_member_send_number(far_member *member, uint64_t id, far_message_type type, uint64_t number)
{
    far_message message = far_message_begin(type);
    far_message_number(&message, number);
    return far_member_send(member, id, &message);
}

/* ---- The directory ---- */

/* Joins the directory that an invitation is from. */
static far_status join_directory(far_member *member, const void *invitation, size_t length)
{
    far_reader reader = {invitation, length, false};
    if (far_read_word(&reader) != INVITATION_MAGIC)
        return FAR_FAIL(FAR_ERR_PROTOCOL, "the listener there is no directory of weights");
    if (far_read_word(&reader) != PROTOCOL_VERSION)
        return FAR_FAIL(FAR_ERR_VERSION, "the directory speaks another version of the protocol");
    const uint8_t *key = far_read_bytes(&reader, FAR_WEIGHTS_KEY_BYTES);
    uint64_t id = 0;
    FAR_TRY(far_member_add_peer(member, far_read_field(&reader), &id));
    bool is_new = id != member->directory;
    memcpy(member->key, key, sizeof member->key);
    member->directory = id;
    member->heard_at = far_now();
    (void)snprintf(member->news, sizeof member->news, "the directory has not answered");

    far_message hello = far_message_begin(FAR_WEIGHTS_HELLO);
    far_message_metadata(&hello, member->agent, NULL, 0);
    far_member_send(member, id, &hello);
    member->ops->found_directory(member, FAR_OK, is_new);
    return FAR_OK;
}

static far_status invite(far_member *member, const far_message *invitation, far_listener **listener)
{
    far_listener_options options = {sizeof options, member->host, member->options.token,
                                    member->port, 0};
    FAR_TRY(far_error_raise(&invitation->error));
    FAR_TRY(far_listener_create(member->agent, &options, listener));
    FAR_TRY(far_listener_port(*listener, &member->port));
    FAR_TRY(join_directory(member, invitation->bytes, invitation->length));
    return far_listener_publish(*listener, invitation->bytes, invitation->length);
}

far_status far_member_listen(far_member *member, far_listener **listener)
{
    uint8_t key[FAR_WEIGHTS_KEY_BYTES];
    FAR_TRY(far_random(key, sizeof key));
    far_message invitation = {0};
    far_message_number(&invitation, INVITATION_MAGIC);
    far_message_number(&invitation, PROTOCOL_VERSION);
    far_message_raw(&invitation, key, sizeof key);
    far_message_metadata(&invitation, member->agent, NULL, 0);
    far_status status = invite(member, &invitation, listener);
    OPENSSL_cleanse(key, sizeof key);
    if (invitation.bytes)
        OPENSSL_cleanse(invitation.bytes, invitation.length);
    free(invitation.bytes);
    return status;
}

void far_member_search(far_member *member)
{
    far_fetch_options options = {sizeof options, member->options.token, FAR_WEIGHTS_SILENCE, 0};
    void *invitation = NULL;
    size_t length = 0;
    far_unlock(&member->lock);
    far_status status =
        far_metadata_fetch(member->host, member->port, &options, &invitation, &length);
    far_lock(&member->lock);
    if (status == FAR_OK)
        status = join_directory(member, invitation, length);
    if (invitation)
        OPENSSL_cleanse(invitation, length);
    far_free(invitation);
    bool refused = status == FAR_ERR_AUTH || status == FAR_ERR_VERSION ||
                   status == FAR_ERR_INVALID || status == FAR_ERR_PERMISSION;
    member->search_at = far_now() + (refused ? FAR_WEIGHTS_TICK : SEARCH_PAUSE);
    if (status != FAR_OK)
        (void)snprintf(member->news, sizeof member->news, "%s", far_last_error());
    if (refused)
        member->ops->found_directory(member, status, false);
}

bool far_member_hears_directory(const far_member *member)
{
    return member->heard_at && far_now() - member->heard_at < FAR_WEIGHTS_SILENCE;
}

/* ---- The thread ---- */

static void receive(far_member *member, far_notification *notification)
{
    far_reader fields;
    /* The notification is this thread's own. One that does not open only wakes the thread, or is
     * from the time of an earlier directory. */
    if (!member->directory ||
        far_message_open((uint8_t *)notification->message, notification->length, member->key,
                         &fields) != FAR_OK)
        return;
    far_message_type type = (far_message_type)far_read_word(&fields);
    bool from_directory = notification->incarnation == member->directory;
    if (from_directory && type == FAR_WEIGHTS_CLOSING) {
        member->heard_at = 0;
        (void)snprintf(member->news, sizeof member->news, "the directory has closed");
        far_member_signal(member);
    } else if (from_directory && type == FAR_WEIGHTS_PONG) {
        (void)far_read_error(&fields); /* only its text means anything */
        (void)snprintf(member->news, sizeof member->news, "%s", far_last_error());
        member->heard_at = member->heard_at ? far_now() : 0;
    }
    member->ops->receive(member, notification->incarnation, type, &fields);
}

static void tick(far_member *member)
{
    member->ticks++;
    if (member->heard_at)
        far_member_send_number(member, member->directory, FAR_WEIGHTS_PING, 0);
    member->ops->tick(member);
    remove_idle_peer(member);
}

static void *serve(void *argument)
{
    far_member *member = argument;
    uint64_t tick_at = far_now() + FAR_WEIGHTS_TICK;
    far_lock(&member->lock);
    while (!member->stopping) {
        bool lost = member->ops->needs_directory(member) && !far_member_hears_directory(member);
        if (lost && far_now() >= member->search_at)
            far_member_search(member);
        uint64_t until = lost ? far_min(tick_at, member->search_at) : tick_at;
        far_unlock(&member->lock);

        far_event events[64];
        size_t count = 0;
        (void)far_queue_wait(member->queue, events, FAR_COUNT(events),
                             until - far_min(until, far_now()), &count); /* or none came */
        far_lock(&member->lock);
        bool tests_due = false;
        for (size_t i = 0; i < count; i++) {
            if (events[i].notification)
                receive(member, events[i].notification);
            tests_due |= !events[i].notification || !events[i].notification->length;
            far_free(events[i].notification);
        }
        if (tests_due && member->ops->transfers_ended)
            member->ops->transfers_ended(member);
        if (far_now() >= tick_at) {
            tick(member);
            tick_at = far_now() + FAR_WEIGHTS_TICK;
        }
    }
    far_unlock(&member->lock);
    return NULL;
}

void far_member_wake(far_member *member)
{
    (void)far_notify_post(member->agent, NULL, "", 0); /* or else the next tick wakes it */
}

far_status far_member_wait(far_member *member, uint64_t until)
{
    uint64_t now = far_now();
    if (now >= until)
        return FAR_ERR_TIMEOUT;
    uint32_t seen = atomic_load(&member->changes);
    far_unlock(&member->lock);
    far_futex_wait(&member->changes, seen, far_min(until, now + WAIT_SLICE));
    bool interrupted = atomic_load(&member->changes) == seen && member->options.interrupted &&
                       member->options.interrupted(member->options.context);
    far_lock(&member->lock);
    return interrupted ? FAR_FAIL(FAR_ERR_CANCELLED, "the wait was interrupted") : FAR_OK;
}

void far_member_signal(far_member *member)
{
    atomic_fetch_add(&member->changes, 1);
    far_futex_wake(&member->changes, INT32_MAX);
}

/* ---- Life ---- */

static far_status set_address(far_member *member, const char *address)
{
    int port = -1;
    if (!far_parse_host(address, strlen(address), member->host, sizeof member->host, &port) ||
        port < 0)
        return FAR_FAIL(FAR_ERR_INVALID, "the directory's address is '%s', and not HOST:PORT",
                        address);
    member->port = (uint32_t)port;
    return FAR_OK;
}

far_status far_member_open(far_member *member, const far_member_ops *ops, const char *address,
                           const far_weights_options *options)
{
    far_weights_options given;
    FAR_TRY(far_sized_read(&given, sizeof given, options, "far_weights_options"));
    member->ops = ops;
    member->options = given;
    member->options.agent = NULL;
    member->options.token = given.token ? strdup(given.token) : NULL;
    if (given.token && !member->options.token)
        return FAR_FAIL_MEMORY("the token");
    if (address)
        FAR_TRY(set_address(member, address));
    (void)snprintf(member->news, sizeof member->news, "the directory has not been reached");

    far_agent_info info = FAR_INIT(info);
    FAR_TRY(far_agent_create(NULL, given.agent, &member->agent));
    FAR_TRY(far_agent_describe(member->agent, &info));
    member->id = info.incarnation;
    member->fork_epoch = far_fork_epoch;
    return far_agent_queue(member->agent, &member->queue);
}

far_status far_member_start(far_member *member)
{
    FAR_TRY(far_thread_start(&member->thread, "far-weights", far_agent_cpus(member->agent), serve,
                             member));
    member->started = true;
    return FAR_OK;
}

void far_member_stop(far_member *member)
{
    if (!member->started)
        return;
    far_lock(&member->lock);
    member->stopping = true;
    far_member_wake(member);
    far_unlock(&member->lock);
    (void)pthread_join(member->thread, NULL); /* the thread is joinable */
    member->started = false;
}

void far_member_close(far_member *member)
{
    if (member->heard_at && member->directory != member->id)
        far_member_send_number(member, member->directory, FAR_WEIGHTS_BYE, 0);
    /* These fail only in a forked child. */
    if (member->agent)
        (void)far_agent_destroy(member->agent);
    if (member->queue)
        (void)far_queue_release(member->queue);
    known_peer *known;
    for (size_t position = 0; (known = far_table_next(&member->peers, &position));)
        free(known);
    far_table_clear(&member->peers);
    free((void *)member->options.token);
    OPENSSL_cleanse(member->key, sizeof member->key);
}
