#include "harness/plan.h"

#include <farcopy/backend/region.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

plan *plan_create(far_operation operation, buffer *local, far_peer *peer, buffer *remote,
                  size_t capacity)
{
    plan *self = test_memory(1, sizeof *self);
    *self = (plan){operation, peer, local, remote, .capacity = capacity};
    self->local_blocks = test_memory(capacity, sizeof(far_block));
    self->remote_blocks = test_memory(capacity, sizeof(far_block));
    return self;
}

void plan_add(plan *self, uint64_t local_offset, uint64_t remote_offset, uint64_t length)
{
    check(self->count < self->capacity);
    self->local_blocks[self->count] = buffer_block(self->local, local_offset, length);
    self->remote_blocks[self->count++] = buffer_block(self->remote, remote_offset, length);
    self->bytes += length;
}

/* Lays the blocks out in a random order, with up to `spare` bytes of gaps between them. */
static void lay_out(far_block *blocks, size_t count, uint64_t spare)
{
    const uint32_t *order = test_permutation(count);
    uint64_t offset = 0;
    for (size_t i = 0; i < count; i++) {
        if (i == 0 || test_between(0, 3) > 0)
            offset += test_between(0, spare / count);
        blocks[order[i]].address += offset;
        offset += blocks[order[i]].length;
    }
}

void plan_scatter(plan *self, uint64_t least, uint64_t most)
{
    check(self->count == 0);
    uint64_t room = far_min(self->local->place.length, self->remote->place.length);
    while (self->count < self->capacity) {
        uint64_t length = test_magnitude(least, most);
        if (self->bytes + length > room - room / 8)
            break;
        plan_add(self, 0, 0, length);
    }
    check(self->count > 0);
    if (self->operation == FAR_WRITE && self->remote->medium->kind == FAR_KIND_OBJECT) {
        self->local_blocks[0].length += room - self->bytes;
        self->remote_blocks[0].length += room - self->bytes;
        self->bytes = room;
    }
    lay_out(self->local_blocks, self->count, self->local->place.length - self->bytes);
    lay_out(self->remote_blocks, self->count, self->remote->place.length - self->bytes);
}

buffer *plan_source(const plan *self)
{
    return self->operation == FAR_READ ? self->remote : self->local;
}

buffer *plan_destination(const plan *self)
{
    return self->operation == FAR_READ ? self->local : self->remote;
}

struct move {
    uint64_t from;
    uint64_t to;
    uint64_t length;
};

static struct move move_of(const plan *self, size_t index)
{
    uint64_t local = self->local_blocks[index].address - self->local->place.address;
    uint64_t remote = self->remote_blocks[index].address - self->remote->place.address;
    uint64_t length = self->local_blocks[index].length;
    return self->operation == FAR_READ ? (struct move){remote, local, length}
                                       : (struct move){local, remote, length};
}

void plan_apply(const plan *self)
{
    for (size_t i = 0; i < self->count; i++) {
        struct move move = move_of(self, i);
        bytes_copy(plan_destination(self)->model + move.to, plan_source(self)->model + move.from,
                   move.length);
    }
}

/* Steps over the stretches that equal one or the other. */
static size_t differs_from_both(const uint8_t *bytes, const uint8_t *one, const uint8_t *other,
                                size_t length)
{
    size_t at = 0;
    for (size_t step = 1; step > 0 && at < length; at += step)
        step = far_max(bytes_differ_at(bytes + at, one + at, length - at),
                       bytes_differ_at(bytes + at, other + at, length - at));
    return at;
}

static void check_landed(const plan *self, const far_status *results, bool source_known)
{
    buffer *destination = plan_destination(self);
    uint64_t length = destination->place.length;
    static uint8_t *found; /* kept, since fresh pages cost more than the check */
    static uint64_t room;
    if (length > room) {
        free(found);
        found = malloc(room = length);
    }
    check(found);
    buffer_read(destination, 0, found, length);

    for (size_t i = 0; i < self->count; i++) {
        struct move move = move_of(self, i);
        const uint8_t *planned = plan_source(self)->model + move.from;
        uint8_t *model = destination->model + move.to;
        size_t at = move.length;
        if (results && results[i] == FAR_OK)
            at = bytes_differ_at(found + move.to, planned, move.length);
        else if (source_known)
            at = differs_from_both(found + move.to, planned, model, move.length);
        check_that(at == move.length, "byte %zu of block %zu, whose result is '%s', is wrong", at,
                   i, results ? far_status_name(results[i]) : "unknown");
        bytes_copy(model, found + move.to, move.length);
    }
    size_t at = bytes_differ_at(found, destination->model, length);
    check_that(at == length, "byte %zu changed, which lies in no block", at);
}

void plan_check_partial(const plan *self, const far_status *results)
{
    check_landed(self, results, true);
}

void plan_check_results(const plan *self, const far_status *results)
{
    check_landed(self, results, false);
}

/* ---- Jobs ---------------------------------------------------------------------------------- */

struct call {
    far_agent *agent;
    far_peer *peer;
    far_operation operation;
    size_t count;
    far_transfer_options options;
    far_transfer *transfer;
    uint64_t timeout;
    outcome outcome;
};

static process *home_of(const job *self)
{
    return self->plan->local->owner->home;
}

static far_status run(job *self, far_status (*function)(void *), struct call *call)
{
    call->transfer = self->transfer;
    call->count = self->plan->count;
    return process_call(home_of(self), function, call, sizeof *call);
}

static far_status create_here(void *argument)
{
    struct call *call = argument;
    const far_block *blocks = process_scratch(NULL);
    if (call->options.notification)
        call->options.notification = blocks + 2 * call->count;
    return far_transfer_create(call->agent, call->operation, blocks, call->peer,
                               blocks + call->count, call->count, &call->options, &call->transfer);
}

static void finish(void *argument)
{
    job *self = argument;
    process *home = home_of(self);
    if (!self->transfer || !process_alive(home) || (home && test_abandoned()))
        return;
    if (home)
        process_resume(home);
    job_release(self);
}

far_status job_try_create(const plan *moves, const far_transfer_options *options, job **made)
{
    job *self = *made = test_memory(1, sizeof *self);
    self->plan = moves;
    struct call call = {moves->local->owner->agent, moves->peer, moves->operation, .count = 0};
    if (options)
        call.options = *options;
    call.options.size = sizeof call.options;
    call.options.paths = process_static(home_of(self), call.options.paths);
    if (far_kind_is_storage(moves->remote->medium->kind))
        call.options.remote_kind = moves->remote->medium->kind;

    size_t side = moves->count * sizeof(far_block);
    char *scratch = process_scratch(home_of(self));
    check(2 * side + call.options.notification_length <= PROCESS_SCRATCH_BYTES);
    memcpy(scratch, moves->local_blocks, side);
    memcpy(scratch + side, moves->remote_blocks, side);
    if (call.options.notification)
        memcpy(scratch + 2 * side, call.options.notification, call.options.notification_length);
    FAR_TRY(run(self, create_here, &call));
    self->transfer = call.transfer;
    test_defer(finish, self);
    return FAR_OK;
}

job *job_create(const plan *moves, const far_transfer_options *options)
{
    job *self;
    check_ok(job_try_create(moves, options, &self));
    return self;
}

job *job_start(const plan *moves, const far_transfer_options *options)
{
    job *self = job_create(moves, options);
    check_ok(job_post(self));
    return self;
}

static far_status post_here(void *argument)
{
    return far_transfer_post(((struct call *)argument)->transfer);
}

far_status job_post(job *self)
{
    return run(self, post_here, &(struct call){0});
}

static far_status wait_here(void *argument)
{
    struct call *call = argument;
    return far_transfer_wait(call->transfer, call->timeout);
}

far_status job_wait(job *self, uint64_t timeout)
{
    return run(self, wait_here, &(struct call){.timeout = timeout});
}

static far_status cancel_here(void *argument)
{
    return far_transfer_cancel(((struct call *)argument)->transfer);
}

far_status job_cancel(job *self)
{
    return run(self, cancel_here, &(struct call){0});
}

static far_status release_here(void *argument)
{
    return far_transfer_release(((struct call *)argument)->transfer);
}

void job_release(job *self)
{
    far_status status = run(self, release_here, &(struct call){0});
    self->transfer = NULL;
    check_ok(status);
}

static far_status describe_here(void *argument)
{
    struct call *call = argument;
    far_transfer_info info = FAR_INIT(info);
    FAR_TRY(far_transfer_describe(call->transfer, &info));
    outcome *told = &call->outcome;
    *told =
        (outcome){info.state, info.status, info.cause, info.fallback, info.bytes_done, .path = ""};
    snprintf(told->path, sizeof told->path, "%s", info.path);
    snprintf(told->reason, sizeof told->reason, "%s", info.reason);
    snprintf(told->message, sizeof told->message, "%s", info.message);
    return FAR_OK;
}

outcome job_outcome(job *self)
{
    struct call call = {0};
    check_ok(run(self, describe_here, &call));
    return call.outcome;
}

static far_status results_here(void *argument)
{
    struct call *call = argument;
    return far_transfer_results(call->transfer, 0, call->count, process_scratch(NULL));
}

far_status *job_results(job *self)
{
    size_t count = self->plan->count;
    check_ok(run(self, results_here, &(struct call){0}));
    return memcpy(test_memory(count, sizeof(far_status)), process_scratch(home_of(self)),
                  count * sizeof(far_status));
}

outcome plan_run(const plan *self, const far_transfer_options *options)
{
    job *moving;
    far_status status = job_try_create(self, options, &moving);
    outcome ended = {.status = status, .cause = status};
    if (status != FAR_OK) {
        snprintf(ended.message, sizeof ended.message, "%s", far_last_error());
        return ended;
    }
    check_ok(job_post(moving));
    uint64_t before;
    do {
        before = ended.bytes_done;
        status = job_wait(moving, PATIENCE);
        ended = job_outcome(moving);
    } while (status == FAR_PENDING && ended.bytes_done > before);
    check_that(status != FAR_PENDING, "a transfer on '%s' hangs after %" PRIu64 " bytes",
               ended.path, ended.bytes_done);
    check(ended.status == status && ended.state == FAR_STATE_ENDED);
    job_release(moving);
    return ended;
}

outcome plan_verify(const plan *self, const far_transfer_options *options)
{
    outcome ended = plan_run(self, options);
    check_that(ended.status == FAR_OK, "a transfer gave '%s': %s", far_status_name(ended.status),
               ended.message);
    check(ended.bytes_done == self->bytes);
    plan_apply(self);
    buffer_check(self->local);
    buffer_check(self->remote);
    return ended;
}
