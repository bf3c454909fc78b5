#include "file/poster.h"

#include "transfer/plan.h"

#include <farcopy/file.h>

#include <stdio.h>
#include <stdlib.h>

enum { EVENTS = 64 };

static far_status make(struct file_poster *self, size_t first, size_t tag)
{
    const struct workload *work = self->mover.work;
    far_operation operation = work->write ? FAR_WRITE : FAR_READ;
    size_t count = work->shape.blocks;
    far_transfer_options options = {
        .size = sizeof options, .remote_kind = FAR_KIND_FILE, .queue = self->queue, .tag = tag};
    if (work->shape.request != REQUEST_CREATE)
        return far_transfer_make(operation, self->local, work->memory_slots + first, self->remote,
                                 work->file_slots + first, count, &options, &self->transfers[tag]);

    uint64_t size = work->shape.block_size;
    for (size_t i = 0; i < count; i++) {
        struct io_location location = workload_locate(work, first + i);
        self->blocks[i] =
            (far_block){(uintptr_t)self->mover.pool->memory + location.memory_offset, size, 0};
        self->blocks[count + i] = (far_block){location.offset, size, location.file};
    }
    return far_transfer_create(self->agent, operation, self->blocks, NULL, self->blocks + count,
                               count, &options, &self->transfers[tag]);
}

static void release(struct file_poster *self, size_t tag)
{
    if (self->transfers[tag])
        (void)far_transfer_release(self->transfers[tag]);
    self->transfers[tag] = NULL;
}

static far_status post(struct file_poster *self, size_t number, size_t tag)
{
    const struct file_case *shape = &self->mover.work->shape;
    if (shape->request != REQUEST_REPOST) {
        release(self, tag);
        FAR_TRY(make(self, number * shape->blocks, tag));
    }
    return far_transfer_post(self->transfers[tag]);
}

static far_status post_all(struct file_poster *self)
{
    const struct workload *work = self->mover.work;
    size_t total = work->count / work->shape.blocks;
    size_t sent = 0;
    for (; sent < work->shape.in_flight; sent++)
        FAR_TRY(post(self, sent, sent));
    for (size_t done = 0, count = 0; done < total; done += count) {
        far_event events[EVENTS];
        FAR_TRY(far_queue_wait(self->queue, events, EVENTS, FAR_FOREVER, &count));
        for (size_t i = 0; i < count; i++) {
            if (events[i].status != FAR_OK)
                return far_transfer_test(events[i].transfer);
            if (sent < total)
                FAR_TRY(post(self, sent++, events[i].tag));
        }
    }
    return FAR_OK;
}

static far_status move(struct mover *mover, struct bench_round *round)
{
    struct file_poster *self = FAR_CONTAINER(mover, struct file_poster, mover);
    const struct file_case *shape = &mover->work->shape;
    for (size_t tag = 0; shape->request == REQUEST_REPOST && tag < shape->in_flight; tag++) {
        release(self, tag);
        FAR_TRY(make(self, tag * shape->blocks, tag));
    }
    bench_start(round);
    FAR_TRY(post_all(self));
    bench_stop(round);

    far_transfer_info info = FAR_INIT(info);
    FAR_TRY(far_transfer_describe(self->transfers[0], &info));
    (void)snprintf(self->path, sizeof self->path, "%s", info.path);
    (void)snprintf(self->reason, sizeof self->reason, "%s", info.reason);
    return FAR_OK;
}

static far_status make_lists(struct file_poster *self)
{
    const struct workload *work = self->mover.work;
    const struct pool *pool = self->mover.pool;
    uint64_t size = work->shape.block_size;
    far_run runs[WORKLOAD_MAX_FILES];
    for (size_t i = 0; i < work->file_count; i++) {
        far_file_options options = {.size = sizeof options, .flags = FAR_FILE_USE_ID, .id = i};
        FAR_TRY(far_file_register(self->agent, work->descriptors[i], &options, &self->files[i]));
        runs[i] = (far_run){0, size, i, size, workload_file_slots(work)};
    }
    FAR_TRY(far_list_create_runs(self->agent, NULL, FAR_KIND_FILE, runs, work->file_count,
                                 &self->remote));
    FAR_TRY(far_region_register(self->agent, pool->memory, pool->size, NULL, &self->memory));
    far_run slots = {(uintptr_t)pool->memory, size, 0, size, work->distinct};
    return far_list_create_runs(self->agent, NULL, FAR_KIND_MEMORY, &slots, 1, &self->local);
}

far_status file_poster_open(struct file_poster *self, const far_agent_options *options)
{
    const struct file_case *shape = &self->mover.work->shape;
    self->mover.move = move;
    self->transfers = calloc(shape->in_flight, sizeof(far_transfer *));
    self->blocks = calloc(2 * shape->blocks, sizeof *self->blocks);
    if (!self->transfers || !self->blocks)
        return FAR_FAIL_MEMORY("the transfers");
    FAR_TRY(far_agent_create("bench", options, &self->agent));
    FAR_TRY(far_queue_create(self->agent, &self->queue));
    return make_lists(self);
}

void file_poster_close(struct file_poster *self)
{
    for (size_t tag = 0; self->transfers && tag < self->mover.work->shape.in_flight; tag++)
        release(self, tag);
    if (self->local)
        (void)far_list_release(self->local);
    if (self->remote)
        (void)far_list_release(self->remote);
    if (self->queue)
        (void)far_queue_release(self->queue);
    if (self->agent)
        (void)far_agent_destroy(self->agent);
    free((void *)self->transfers);
    free(self->blocks);
}
