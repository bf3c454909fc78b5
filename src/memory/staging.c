#include "memory/staging.h"

#include "base/sync.h"
#include "memory/gpu_copy.h"
#include "memory/gpu_mapping.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define LEAST_STAGES 4

struct far_staging {
    size_t stage_bytes;
    size_t stages;
    uint64_t multiprocessors;

    far_mutex lock;
    size_t held;
    far_stage *idle;
};

typedef struct piece {
    uint64_t address;
    size_t position;
    size_t length;
    int device;
} piece;

/* The pieces of one GPU run at a time; those of the next start when they have ended. */
typedef struct slot {
    far_stage stage;
    far_staging *pool;
    piece *pieces; /* not yet started */
    size_t count;
    size_t capacity;
    bool gathers;
    far_gpu_copy *copy;
    far_cache_owner owner;
    far_gpu_pin *pin;
    far_status outcome;
} slot;

static slot *slot_of(far_stage *stage)
{
    return FAR_CONTAINER(stage, slot, stage);
}

far_status far_staging_create(const far_agent_options *settings, size_t stage_bytes,
                              far_staging **pool)
{
    uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
    uint64_t most = settings->staging_memory / LEAST_STAGES / page * page;
    if (stage_bytes == 0 || most == 0)
        return FAR_FAIL(FAR_ERR_INVALID, "a staging buffer cannot be empty");
    far_staging *made = calloc(1, sizeof(*made));
    if (!made)
        return FAR_FAIL_MEMORY("a staging pool");
    made->stage_bytes = far_round_up(far_min(stage_bytes, most), page);
    made->stages = settings->staging_memory / made->stage_bytes;
    made->multiprocessors = settings->gpu_multiprocessors ? settings->gpu_multiprocessors : FAR_OFF;
    far_mutex_init(&made->lock);
    *pool = made;
    return FAR_OK;
}

void far_staging_destroy(far_staging *pool)
{
    if (!pool)
        return;
    while (pool->idle) {
        slot *self = slot_of(pool->idle);
        pool->idle = self->stage.next;
        far_cache_disown(&self->owner);
        (void)munmap(self->stage.bytes, self->stage.capacity);
        free(self->pieces);
        free(self);
    }
    free(pool);
}

size_t far_staging_stage_bytes(const far_staging *pool)
{
    return pool->stage_bytes;
}

size_t far_staging_stages(const far_staging *pool)
{
    return pool->stages;
}

static far_status make_stage(far_staging *pool, far_stage **stage)
{
    slot *self = calloc(1, sizeof(*self));
    if (!self)
        return FAR_FAIL_MEMORY("a staging buffer");
    void *bytes =
        mmap(NULL, pool->stage_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (bytes == MAP_FAILED) {
        free(self);
        return FAR_FAIL_MEMORY("a staging buffer");
    }
    /* Both only save work: a fork would copy pinned pages at once. */
    (void)madvise(bytes, pool->stage_bytes, MADV_DONTFORK);
    (void)madvise(bytes, pool->stage_bytes, MADV_HUGEPAGE);
    self->stage.bytes = bytes;
    self->stage.capacity = pool->stage_bytes;
    self->pool = pool;
    *stage = &self->stage;
    return FAR_OK;
}

far_status far_stage_acquire(far_staging *pool, far_stage **stage)
{
    far_lock(&pool->lock);
    bool room = pool->held < pool->stages;
    far_stage *idle = pool->idle;
    if (room)
        pool->held++;
    if (idle)
        pool->idle = idle->next;
    far_unlock(&pool->lock);
    if (!room)
        return FAR_PENDING;
    if (idle) {
        idle->next = NULL;
        idle->context = NULL;
        *stage = idle;
        return FAR_OK;
    }
    far_status status = make_stage(pool, stage);
    if (status != FAR_OK) {
        far_lock(&pool->lock);
        pool->held--;
        far_unlock(&pool->lock);
    }
    return status;
}

void far_stage_release(far_stage *stage)
{
    slot *self = slot_of(stage);
    far_staging *pool = self->pool;
    self->count = 0;
    (void)far_stage_wait(stage); /* the holder no longer cares how it went */
    self->outcome = FAR_OK;
    far_lock(&pool->lock);
    stage->next = pool->idle;
    pool->idle = stage;
    pool->held--;
    far_unlock(&pool->lock);
}

void far_stage_forget(far_stage *stage)
{
    slot_of(stage)->count = 0;
}

far_status far_stage_add(far_stage *stage, const far_region_view *region, uint64_t offset,
                         size_t position, size_t length)
{
    slot *self = slot_of(stage);
    if (self->copy)
        return FAR_FAIL(FAR_ERR_BUSY, "a copy still runs on this staging buffer");
    if (region->kind != FAR_KIND_GPU)
        return FAR_FAIL(FAR_ERR_MISMATCH, "only GPU memory is staged");
    if (!far_within(offset, length, region->length) ||
        !far_within(position, length, stage->capacity))
        return FAR_FAIL(FAR_ERR_RANGE, "%zu staged bytes lie outside their region or buffer",
                        length);
    if (length == 0)
        return FAR_OK;
    if (self->count == self->capacity) {
        size_t capacity = 2 * self->capacity + 64;
        piece *grown = realloc(self->pieces, capacity * sizeof(*grown));
        if (!grown)
            return FAR_FAIL_MEMORY("the pieces of a staged copy");
        self->pieces = grown;
        self->capacity = capacity;
    }
    self->pieces[self->count++] =
        (piece){region->address + offset, position, length, region->device};
    return FAR_OK;
}

/* Starts the pieces on the first one's GPU, and keeps the others. */
static far_status start_device(slot *self)
{
    far_gpu_plan plan = {self->pieces[0].device, self->pool->multiprocessors, true};
    far_gpu_host_range range = {(uintptr_t)self->stage.bytes, self->stage.capacity, &self->owner,
                                true};
    uint64_t buffer = 0;
    FAR_TRY(far_gpu_pin_enter(plan.device, &range, &self->pin, &buffer));
    far_status status = far_gpu_copy_begin(&plan, &self->copy);
    if (status != FAR_OK) {
        far_gpu_pin_leave(self->pin);
        return status;
    }
    size_t kept = 0;
    for (size_t i = 0; i < self->count; i++) {
        piece each = self->pieces[i];
        if (each.device != plan.device)
            self->pieces[kept++] = each;
        else if (self->gathers)
            far_gpu_copy_add(self->copy, buffer + each.position, each.address, each.length);
        else
            far_gpu_copy_add(self->copy, each.address, buffer + each.position, each.length);
    }
    self->count = kept;
    far_gpu_copy_start(self->copy);
    return FAR_OK;
}

static void go_on(slot *self, far_status status)
{
    if (status == FAR_OK && self->count > 0)
        status = start_device(self);
    if (status != FAR_OK)
        self->count = 0;
    self->outcome = status;
}

static far_status start(slot *self, bool gathers)
{
    if (self->copy)
        return FAR_FAIL(FAR_ERR_BUSY, "a copy still runs on this staging buffer");
    self->gathers = gathers;
    go_on(self, FAR_OK);
    return self->outcome;
}

far_status far_stage_gather(far_stage *stage)
{
    return start(slot_of(stage), true);
}

far_status far_stage_scatter(far_stage *stage)
{
    return start(slot_of(stage), false);
}

static far_status finish(slot *self, far_status (*look)(far_gpu_copy *copy))
{
    while (self->copy) {
        far_status status = look(self->copy);
        if (status == FAR_PENDING)
            return status;
        self->copy = NULL;
        far_gpu_pin_leave(self->pin);
        go_on(self, status);
    }
    return self->outcome;
}

far_status far_stage_test(far_stage *stage)
{
    return finish(slot_of(stage), far_gpu_copy_test);
}

far_status far_stage_wait(far_stage *stage)
{
    return finish(slot_of(stage), far_gpu_copy_wait);
}
