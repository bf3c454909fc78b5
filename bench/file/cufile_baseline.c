#include "file/cufile_baseline.h"

#include "backends/storage/gds/driver.h"
#include "file/plain.h"

static far_status check(int code, const char *what)
{
    if (!code)
        return FAR_OK;
    return FAR_FAIL(FAR_ERR_DEVICE, "cuFile cannot %s: %s (%d)", what, far_gds->explain(code),
                    code);
}

static far_gds_entry entry_for(const struct mover *mover, struct io_location location)
{
    const struct cufile_baseline *self = FAR_CONTAINER(mover, struct cufile_baseline, mover);
    uint64_t within = self->buffer ? location.memory_offset : 0;
    return (far_gds_entry){.file = self->files[location.file],
                           .base = mover->pool->memory + location.memory_offset - within,
                           .base_offset = within,
                           .file_offset = location.offset,
                           .length = mover->work->shape.block_size,
                           .write = mover->write};
}

static int64_t blocking_call(const struct mover *mover, struct io_location location)
{
    far_gds_entry entry = entry_for(mover, location);
    if (mover->pool->kind == POOL_GPU && far_gds_bind(0) != FAR_OK)
        return -1;
    return far_gds->move(&entry);
}

static far_status move_blocking(struct mover *mover, struct bench_round *round)
{
    const struct cufile_baseline *self = FAR_CONTAINER(mover, struct cufile_baseline, mover);
    return plain_threads(mover, self->threads, blocking_call, round);
}

static far_status refill(struct cufile_baseline *self, struct cufile_batch *batch, size_t *sent)
{
    far_gds_entry entries[FAR_GDS_BATCH_ENTRIES];
    const struct workload *work = self->mover.work;
    while (batch->pending < self->entries && *sent < work->count)
        entries[batch->pending++] = entry_for(&self->mover, workload_locate(work, (*sent)++));
    return check(far_gds->submit(batch->handle, entries, batch->pending), "submit a batch");
}

static far_status reap(struct cufile_baseline *self, struct cufile_batch *batch, size_t *done)
{
    far_gds_event events[FAR_GDS_BATCH_ENTRIES];
    unsigned count;
    FAR_TRY(check(far_gds->poll(batch->handle, events, &count), "poll a batch"));
    batch->pending -= count;
    *done += count;
    for (unsigned i = 0; i < count; i++)
        FAR_TRY(plain_check(&self->mover, events[i].result));
    return FAR_OK;
}

static far_status move_batches(struct mover *mover, struct bench_round *round)
{
    struct cufile_baseline *self = FAR_CONTAINER(mover, struct cufile_baseline, mover);
    bench_start(round);
    for (size_t sent = 0, done = 0; done < mover->work->count;)
        for (size_t i = 0; i < self->batch_count; i++) {
            struct cufile_batch *batch = &self->batches[i];
            FAR_TRY(far_gds_bind(0));
            if (batch->pending)
                FAR_TRY(reap(self, batch, &done));
            else if (sent < mover->work->count)
                FAR_TRY(refill(self, batch, &sent));
        }
    bench_stop(round);
    return FAR_OK;
}

static far_status open_batches(struct cufile_baseline *self, const far_gds_caps *caps,
                               size_t batches)
{
    uint64_t depth = self->mover.work->depth;
    if (caps->gpu_limit)
        depth = far_min(depth, caps->gpu_limit);
    self->entries = (unsigned)far_min(far_max(depth / batches, 1),
                                      far_min(caps->batch_limit, FAR_GDS_BATCH_ENTRIES));
    for (; self->batch_count < far_min(depth / self->entries, CUFILE_BASELINE_MAX_BATCHES);
         self->batch_count++)
        FAR_TRY(
            check(far_gds->create_batch(self->entries, &self->batches[self->batch_count].handle),
                  "set up a batch"));
    return FAR_OK;
}

far_status cufile_baseline_open(struct cufile_baseline *self, const struct file_poster *poster,
                                size_t batches)
{
    const struct workload *work = self->mover.work;
    far_gds_caps caps;
    FAR_TRY(far_gds_open(&caps));
    self->mover.move = batches ? move_batches : move_blocking;
    self->threads = far_agent_settings(poster->agent)->gds_threads;
    FAR_TRY(far_region_enter(poster->memory));
    self->buffer = far_gds_buffer(poster->memory, (uintptr_t)self->mover.pool->memory);
    far_region_leave(poster->memory);
    for (size_t i = 0; i < work->file_count; i++) {
        far_file *file = far_file_of(poster->files[i]);
        int error = far_file_enter(file);
        if (error)
            return far_fail_errno(error, "cannot use a file");
        self->entered[i] = file;
        self->files[i] = far_gds_handle(file);
        if (!self->files[i])
            return FAR_FAIL(FAR_ERR_UNSUPPORTED, "%s",
                            far_gds_refusal(&(far_side){.count = 1, .regions = &poster->files[i]}));
    }
    return batches ? open_batches(self, &caps, batches) : FAR_OK;
}

void cufile_baseline_close(struct cufile_baseline *self)
{
    for (size_t i = 0; i < self->batch_count; i++) {
        if (self->batches[i].pending)
            (void)far_gds->cancel(self->batches[i].handle);
        far_gds->destroy_batch(self->batches[i].handle);
    }
    far_cache_release(self->buffer);
    for (size_t i = 0; i < FAR_COUNT(self->entered) && self->entered[i]; i++)
        far_file_leave(self->entered[i]);
}
