#include "weights/directory.h"
#include "weights/shards.h"

#include <stdlib.h>

struct far_publisher {
    far_member member;
    far_shards shards;
    far_directory *directory; /* on rank 0 */
    far_error refusal;        /* the directory's */
    unsigned directories;     /* that it has been with */

    bool has_published;
    uint64_t version; /* the last */
    bool offered;     /* that version is neither retracted nor being so */
    bool noted;       /* a directory has said that it knows of that version */
    bool drained;     /* the directory has said that nobody pulls it */
};

static far_publisher *publisher_of(far_member *member)
{
    return FAR_CONTAINER(member, far_publisher, member);
}

/* Tells the directory whether the last version is offered. */
static far_status announce(far_publisher *self)
{
    far_member *member = &self->member;
    if (!member->directory || !self->has_published)
        return FAR_OK;
    far_message message =
        far_message_begin(self->offered ? FAR_WEIGHTS_PUBLISH : FAR_WEIGHTS_RETRACT);
    far_message_number(&message, self->version);
    if (self->offered)
        far_shards_write_export(&self->shards, &message);
    far_error error = message.error;
    far_member_send(member, member->directory, &message);
    return far_error_raise(&error);
}

static bool needs_directory(far_member *member)
{
    return member->options.rank > 0;
}

/* A rank that was replaced, or that counts differently, stays out of later directories too. */
static void take_refusal(far_publisher *self, far_status status)
{
    if (self->refusal.status == FAR_ERR_MISMATCH)
        return;
    bool is_first = self->refusal.status == FAR_OK;
    far_error_keep(&self->refusal, status);
    if (is_first && self->member.started)
        far_log(FAR_LOG_ERROR, "weights: rank %" PRIu32 " is refused: %s",
                self->member.options.rank, self->refusal.message);
    far_member_signal(&self->member);
}

static void found_directory(far_member *member, far_status status, bool is_new)
{
    far_publisher *self = publisher_of(member);
    if (status != FAR_OK) {
        take_refusal(self, status);
        return;
    }
    if (is_new && self->refusal.status != FAR_ERR_MISMATCH)
        self->refusal.status = FAR_OK;
    if (self->refusal.status != FAR_OK)
        return;
    self->directories += is_new;
    /* The new rank 0 may be of another run, in which this number means other weights. */
    if (is_new && self->offered && self->noted) {
        far_log(FAR_LOG_WARN,
                "weights: rank 0 has restarted, so rank %" PRIu32 " ends version %" PRIu64,
                member->options.rank, self->version);
        self->offered = false;
    }
    far_message message = far_message_begin(FAR_WEIGHTS_LAYOUT);
    far_message_number(&message, member->options.rank);
    far_message_number(&message, member->options.ranks);
    far_message_number(&message, self->directories > 1);
    far_message_field(&message, self->shards.layout.bytes, self->shards.layout.length);
    far_member_send(member, member->directory, &message);
    (void)announce(self); /* a message that fails has the directory found again */
}

static void receive(far_member *member, uint64_t sender, far_message_type type, far_reader *fields)
{
    far_publisher *self = publisher_of(member);
    if (type < FAR_WEIGHTS_PONG && self->directory) {
        far_directory_receive(self->directory, sender, type, fields);
    } else if (type == FAR_WEIGHTS_NOTED && far_read_word(fields) == self->version) {
        self->noted = true;
    } else if (type == FAR_WEIGHTS_DRAINED && far_read_word(fields) == self->version) {
        self->drained = true;
        far_member_signal(member);
    } else if (type == FAR_WEIGHTS_REFUSAL) {
        (void)far_read_word(fields); /* a publisher has no serial */
        take_refusal(self, far_read_error(fields));
    }
}

static void tick(far_member *member)
{
    far_publisher *self = publisher_of(member);
    if (!self->directory)
        return;
    far_directory_tick(self->directory);
    /* Rank 0 has no search that would repeat a message that it failed to send to itself. */
    if (!member->heard_at) {
        member->heard_at = far_now();
        found_directory(member, FAR_OK, false);
    }
}

static const far_member_ops publisher_ops = {.needs_directory = needs_directory,
                                             .found_directory = found_directory,
                                             .receive = receive,
                                             .tick = tick};

static far_status start(far_publisher *self, const char *address, const far_shard *shards,
                        size_t count, const far_weights_options *given)
{
    far_member *member = &self->member;
    far_weights_options *options = &member->options;
    FAR_TRY(far_member_open(member, &publisher_ops, address, given));
    options->ranks += !options->ranks;
    if (options->ranks > FAR_MAX_PUBLISHERS)
        return FAR_FAIL(FAR_ERR_LIMIT, "at most %d ranks publish together", FAR_MAX_PUBLISHERS);
    if (options->rank >= options->ranks)
        return FAR_FAIL(FAR_ERR_INVALID, "%" PRIu32 " is not one of %" PRIu32 " ranks",
                        options->rank, options->ranks);
    FAR_TRY(far_shards_open(&self->shards, member->agent, shards, count, false));

    /* A first try here lets a wrong token fail the call. */
    far_lock(&member->lock);
    far_status status = FAR_OK;
    if (options->rank)
        far_member_search(member);
    else
        status = far_directory_create(member, options->ranks, &self->directory);
    if (status == FAR_OK)
        status = far_error_raise(&self->refusal);
    if (status == FAR_OK)
        status = far_member_start(member);
    far_unlock(&member->lock);
    return status;
}

static void destroy(far_publisher *self)
{
    far_member_stop(&self->member);
    if (self->directory)
        far_directory_destroy(self->directory);
    far_shards_revoke(&self->shards);
    far_member_close(&self->member);
    far_shards_close(&self->shards);
    free(self);
}

far_status far_publisher_create(const char *address, const far_shard *shards, size_t count,
                                const far_weights_options *options, far_publisher **publisher)
{
    FAR_REQUIRE(address);
    FAR_REQUIRE(publisher);
    far_publisher *made = calloc(1, sizeof *made);
    if (!made)
        return FAR_FAIL_MEMORY("a publisher");
    far_error error;
    far_error_keep(&error, start(made, address, shards, count, options));
    if (error.status == FAR_OK)
        *publisher = made;
    else
        destroy(made);
    return far_error_raise(&error);
}

far_status far_publisher_destroy(far_publisher *publisher)
{
    FAR_CHECK_MEMBER(publisher);
    destroy(publisher);
    return FAR_OK;
}

static far_status publish(far_publisher *self, uint64_t version)
{
    FAR_TRY(far_error_raise(&self->refusal));
    if (self->has_published && version <= self->version)
        return FAR_FAIL(FAR_ERR_INVALID,
                        "version %" PRIu64 " is not above %" PRIu64
                        ", and a number that is used twice could mix two ranks' weights",
                        version, self->version);
    self->has_published = true;
    self->version = version;
    self->noted = self->drained = false;
    far_error error;
    far_error_keep(&error, far_shards_export(&self->shards));
    self->offered = error.status == FAR_OK;
    far_status announced = announce(self);
    far_member_signal(&self->member);
    return error.status == FAR_OK ? announced : far_error_raise(&error);
}

far_status far_publisher_publish(far_publisher *publisher, uint64_t version)
{
    FAR_CHECK_MEMBER(publisher);
    far_lock(&publisher->member.lock);
    far_status status = publish(publisher, version);
    far_unlock(&publisher->member.lock);
    return status;
}

far_status far_publisher_retract(far_publisher *publisher, uint64_t timeout)
{
    FAR_CHECK_MEMBER(publisher);
    far_member *member = &publisher->member;
    uint64_t until = far_after(far_now(), timeout);
    far_status status = FAR_OK;
    far_lock(&member->lock);
    uint64_t version = publisher->version;
    if (publisher->offered) {
        publisher->offered = false;
        (void)announce(publisher); /* without the directory the wait ends by its silence */
    }
    /* Another thread may publish meanwhile, which revokes this version's export itself. */
    while (status == FAR_OK && publisher->version == version && publisher->shards.is_exported &&
           !publisher->drained && publisher->refusal.status == FAR_OK &&
           far_member_hears_directory(member))
        status = far_member_wait(member, until);
    if (publisher->version == version)
        far_shards_revoke(&publisher->shards);
    far_unlock(&member->lock);
    return status == FAR_ERR_TIMEOUT ? FAR_OK : status;
}

far_status far_publisher_port(const far_publisher *publisher, uint32_t *port)
{
    FAR_CHECK_MEMBER(publisher);
    FAR_REQUIRE(port);
    *port = publisher->member.port;
    return FAR_OK;
}
