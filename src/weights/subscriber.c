#include "weights/subscriber.h"

#include <farcopy/backend/sized.h>

#include <stdlib.h>
#include <unistd.h>

static far_status start(far_subscriber *self, const char *address, const far_shard *shards,
                        size_t count, const far_weights_options *options)
{
    far_member *member = &self->member;
    FAR_TRY(far_member_open(member, &far_subscription_ops, address, options));
    if ((unsigned)member->options.relay > FAR_RELAY_NEVER)
        return FAR_FAIL(FAR_ERR_INVALID, "%d is not a far_relay", (int)member->options.relay);
    if (address && !member->port)
        return FAR_FAIL(FAR_ERR_INVALID, "the directory's port cannot be 0");
    FAR_TRY(far_shards_open(&self->shards, member->agent, shards, count, true));
    FAR_TRY(far_slicing_open(&self->slicing, &self->shards));
    size_t pieces = self->slicing.piece_count;
    self->expected = calloc(pieces + 1, sizeof *self->expected);
    self->checksums = calloc(pieces + 1, sizeof *self->checksums);
    if (!self->expected || !self->checksums)
        return FAR_FAIL_MEMORY("a subscriber");

    char host[256] = "";
    (void)gethostname(host, sizeof host - 1); /* it only guides the choice of relays */
    self->host = far_hash_text(host);
    self->info.bytes = self->shards.bytes;
    self->pull.member = member;
    self->pull.slicing = &self->slicing;
    self->relay =
        (far_relay_state){.member = member, .shards = &self->shards, .piece_count = pieces};
    return far_member_start(member);
}

static void destroy(far_subscriber *self)
{
    far_member_stop(&self->member);
    if (self->relay.member)
        far_relay_withdraw(&self->relay);
    far_pull_stop(&self->pull);
    far_origin_close(&self->origin);
    far_member_close(&self->member);
    far_slicing_close(&self->slicing);
    far_shards_close(&self->shards);
    free(self->relay.readers);
    free(self->expected);
    free(self->checksums);
    free(self);
}

far_status far_subscriber_create(const char *address, const far_shard *shards, size_t count,
                                 const far_weights_options *options, far_subscriber **subscriber)
{
    FAR_REQUIRE(subscriber);
    far_subscriber *made = calloc(1, sizeof *made);
    if (!made)
        return FAR_FAIL_MEMORY("a subscriber");
    far_error error;
    far_error_keep(&error, start(made, address, shards, count, options));
    if (error.status == FAR_OK)
        *subscriber = made;
    else
        destroy(made);
    return far_error_raise(&error);
}

far_status far_subscriber_destroy(far_subscriber *subscriber)
{
    FAR_CHECK_MEMBER(subscriber);
    destroy(subscriber);
    return FAR_OK;
}

/* ---- Pulling and loading ---- */

/* On success it returns with the lock. */
static far_status lock_idle(far_subscriber *self)
{
    far_lock(&self->member.lock);
    if (!self->busy)
        return FAR_OK;
    far_unlock(&self->member.lock);
    return FAR_FAIL(FAR_ERR_BUSY, "another thread is in a pull or a load of this subscriber");
}

static far_status enter(far_subscriber *self)
{
    FAR_TRY(lock_idle(self));
    self->busy = true;
    self->info.changed = false;
    self->info.bytes_from_origin = self->info.bytes_from_relays = 0;
    return FAR_OK;
}

/* Releases the lock, and adds to an error what has become of the shards. */
static far_status leave(far_subscriber *self, far_status status)
{
    far_error error;
    far_error_keep(&error, status);
    /* The promise to change nothing has ended with this call, however early it failed. */
    if (status != FAR_OK && self->member.options.relay == FAR_RELAY_ALWAYS)
        far_subscription_withdraw(self);
    bool changed = self->info.changed;
    self->busy = false;
    far_unlock(&self->member.lock);
    if (status == FAR_OK)
        return FAR_OK;
    return far_fail(status, "%.440s; %s", error.message,
                    changed ? "the tensors may be partly overwritten" : "no tensor was changed");
}

static far_status explain_timeout(const far_subscriber *self)
{
    const far_member *member = &self->member;
    if (self->step != FAR_SUBSCRIPTION_WANTING)
        return FAR_FAIL(FAR_ERR_TIMEOUT, "the time ran out after %zu of %zu pieces",
                        self->pull.landed, self->slicing.piece_count);
    if (self->least == self->most)
        return FAR_FAIL(FAR_ERR_TIMEOUT, "version %" PRIu64 " did not come in time: %s",
                        self->least, member->news);
    if (self->least)
        return FAR_FAIL(FAR_ERR_TIMEOUT, "no version above %" PRIu64 " came in time: %s",
                        self->least - 1, member->news);
    return FAR_FAIL(FAR_ERR_TIMEOUT, "no version came in time: %s", member->news);
}

static far_status await_end(far_subscriber *self, uint64_t until)
{
    while (self->step != FAR_SUBSCRIPTION_IDLE) {
        far_status status = far_member_wait(&self->member, until);
        if (status != FAR_OK && self->step != FAR_SUBSCRIPTION_IDLE)
            far_subscription_end(self, status == FAR_ERR_TIMEOUT ? explain_timeout(self) : status);
    }
    return far_error_raise(&self->outcome);
}

static far_status pull(far_subscriber *subscriber, uint64_t least, uint64_t most, uint64_t timeout,
                       uint64_t *version)
{
    FAR_CHECK_MEMBER(subscriber);
    FAR_REQUIRE(version);
    if (!subscriber->member.port)
        return FAR_FAIL(FAR_ERR_INVALID, "this subscriber was made without a directory");
    uint64_t until = far_after(far_now(), timeout);
    FAR_TRY(enter(subscriber));
    far_subscription_pull(subscriber, least, most);
    far_status status = await_end(subscriber, until);
    if (status == FAR_OK)
        *version = subscriber->version;
    return leave(subscriber, status);
}

far_status far_subscriber_pull(far_subscriber *subscriber, uint64_t least, uint64_t timeout,
                               uint64_t *version)
{
    return pull(subscriber, least, UINT64_MAX, timeout, version);
}

far_status far_subscriber_pull_exactly(far_subscriber *subscriber, uint64_t version,
                                       uint64_t timeout)
{
    return pull(subscriber, version, version, timeout, &version);
}

/* Reading the headers can take long, so the lock is released for that. */
static far_status load(far_subscriber *self, far_checkpoint *checkpoint, const char *path,
                       uint64_t until)
{
    far_unlock(&self->member.lock);
    far_status status = far_checkpoint_open(checkpoint, &self->member, path, until);
    far_lock(&self->member.lock);
    FAR_TRY(status);
    FAR_TRY(far_origin_adopt(&self->origin, checkpoint));
    far_subscription_load(self);
    status = await_end(self, until);
    if (status == FAR_ERR_IO)
        return FAR_FAIL(status, "%s: %s", checkpoint->files[self->pull.failed_source].path,
                        far_last_error());
    return status == FAR_OK ? far_checkpoint_check_unchanged(checkpoint) : status;
}

far_status far_subscriber_load(far_subscriber *subscriber, const char *path, uint64_t timeout)
{
    FAR_CHECK_MEMBER(subscriber);
    FAR_REQUIRE(path);
    uint64_t until = far_after(far_now(), timeout);
    FAR_TRY(enter(subscriber));
    far_checkpoint checkpoint = {0};
    far_error error;
    far_error_keep(&error, load(subscriber, &checkpoint, path, until));
    far_checkpoint_close(&checkpoint);
    return leave(subscriber, far_error_raise(&error));
}

far_status far_subscriber_retract(far_subscriber *subscriber)
{
    FAR_CHECK_MEMBER(subscriber);
    FAR_TRY(lock_idle(subscriber));
    far_subscription_withdraw(subscriber);
    far_unlock(&subscriber->member.lock);
    return FAR_OK;
}

/* ---- Descriptions ---- */

far_status far_subscriber_describe(far_subscriber *subscriber, far_subscriber_info *info)
{
    FAR_CHECK_MEMBER(subscriber);
    FAR_REQUIRE(info);
    far_lock(&subscriber->member.lock);
    far_subscriber_info ours = subscriber->info;
    if (subscriber->step != FAR_SUBSCRIPTION_IDLE && subscriber->pull.changed) {
        ours.changed = true;
        ours.has_version = false;
        ours.version = 0;
    }
    ours.plans = subscriber->origin.plans;
    ours.plan_time = subscriber->origin.plan_time;
    far_unlock(&subscriber->member.lock);
    return far_sized_write(info, &ours, sizeof ours, "far_subscriber_info");
}

far_status far_subscriber_tensor(far_subscriber *subscriber, size_t index, far_tensor_info *info)
{
    FAR_CHECK_MEMBER(subscriber);
    FAR_REQUIRE(info);
    far_tensor_info ours = {0};
    const far_catalog *catalog = &subscriber->origin.catalog;
    far_lock(&subscriber->member.lock);
    bool found = index < catalog->tensor_count;
    if (found) {
        const far_box *box = catalog->entries[catalog->tensors[index]].box;
        memcpy(ours.name, far_box_name(box), box->name_length);
        memcpy(ours.type, far_box_type(box), box->type_length);
        memcpy(ours.shape, far_box_global_shape(box), box->dimensions * sizeof *ours.shape);
        ours.dimensions = box->dimensions;
    }
    far_unlock(&subscriber->member.lock);
    if (!found)
        return FAR_FAIL(FAR_ERR_NOT_FOUND, "there is no tensor numbered %zu", index);
    return far_sized_write(info, &ours, sizeof ours, "far_tensor_info");
}
