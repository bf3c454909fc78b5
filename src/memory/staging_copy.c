/* The copies of the staging pipeline. Stages that are copied in the same direction on the same GPU
 * form a batch, which is one launch. While the GPU has enough batches of a kind, further stages
 * wait, and so join the next batch. */
#include "memory/staging_internal.h"

#include "memory/gpu_copy.h"

#include <farcopy/backend/backoff.h>
#include <farcopy/backend/clock.h>

#include <stdlib.h>

#define BATCHES_PER_KIND 2U /* One batch runs, and the next is queued behind it. */

/* A kernel packs short pieces into a pack buffer on the GPU, which takes microseconds, and the copy
 * engine moves the packed bytes over the bus. For a few bytes the second step costs more than it
 * saves. */
#define PACK_FROM (128 * FAR_KIB)
#define TWIN_FROM (32 * FAR_KIB)
#define PACK_PIECES_BELOW (64 * FAR_KIB)
#define MOST_PACK_BYTES (64 * FAR_MIB)

/* A copy that has run for this long is queued behind other work on the GPU, so a waiting thread
 * sleeps between polls. */
#define SLOW_COPY (2 * FAR_MILLISECOND)
#define POLL_INTERVAL (50 * FAR_MICROSECOND)

typedef far_stage_slot slot;

/* What the stages of a batch have in common. */
typedef struct kind {
    int device;
    bool gathers;
    bool foreign;
    bool packed;
} kind;

typedef struct batch {
    far_dlist node;
    kind kind;
    far_dlist slots;
    far_gpu_copy *copy;
} batch;

static slot *slot_at(far_dlist *node)
{
    return FAR_CONTAINER(node, slot, node);
}

static void wake_thread(far_staging *pool)
{
    atomic_fetch_add(&pool->events, 1);
    if (atomic_load(&pool->sleeping) && atomic_exchange(&pool->sleeping, false))
        far_futex_wake(&pool->events, 1);
}

/* ---- Making progress, under `progress_lock` ---- */

/* Ends the copy of a slot that is on no list, and gives the slot back to its holder. */
static void finish(slot *self, far_status status)
{
    far_staging *pool = self->pool;
    far_stage_forget(&self->stage);
    far_error_keep(&self->outcome, status);
    far_lock(&pool->lock);
    bool has_callback = self->ended;
    if (has_callback)
        far_dlist_append(&pool->finished, &self->node);
    if (!self->stage.self_driven)
        atomic_fetch_sub(&pool->awaited, 1);
    far_loop *loop = self->stage.loop;
    far_task *task = self->stage.task;
    atomic_store_explicit(&self->running, false, memory_order_release);
    if (loop && !has_callback) /* releasing takes the lock, so the task is still there */
        far_loop_defer(loop, task, 0);
    far_unlock(&pool->lock);
    if (has_callback)
        wake_thread(pool);
}

static void end_batch(far_staging *pool, far_dlist *slots, far_status status)
{
    for (far_dlist *node; (node = far_dlist_pop(slots));) {
        slot *self = slot_at(node);
        far_cache_release(self->pin);
        if (status == FAR_OK && self->count)
            far_dlist_append(&pool->waiting, node);
        else
            finish(self, status);
    }
}

static bool reap(far_staging *pool)
{
    bool worked = false;
    FAR_DLIST_EACH (node, &pool->batches) {
        batch *each = FAR_CONTAINER(node, batch, node);
        far_status status = far_gpu_copy_test(each->copy);
        if (status == FAR_PENDING)
            continue;
        far_dlist_remove(node);
        end_batch(pool, &each->slots, status);
        free(each);
        worked = true;
    }
    return worked;
}

/* Returns whether the slab has a place in the pack buffer, and allocates that buffer on first use.
 * Only the first GPU that asks gets a pack buffer, and only if it has room. Without one, a kernel
 * moves the pieces over the bus. */
static bool has_pack_buffer(far_staging *pool, const far_slab *slab, int device)
{
    if (!pool->twin_bytes) {
        pool->twin_bytes = far_min(pool->memory, MOST_PACK_BYTES);
        pool->pack_device = device;
        (void)far_gpu_buffer_create(device, pool->twin_bytes, &pool->pack_buffer);
    }
    return pool->pack_buffer && pool->pack_device == device && slab->offset < pool->twin_bytes;
}

static bool suits_packing(const slot *self)
{
    uint64_t bytes = self->pieces[0].length;
    size_t gaps = 0;
    for (const far_stage_piece *each = self->pieces + 1; each < self->pieces + self->count;
         each++) {
        if (each->device != self->pieces[0].device)
            return false;
        gaps += each->position != each[-1].position + each[-1].length;
        bytes += each->length;
    }
    /* The pack buffer comes with the first scattered stage, though that may be too small for it: a
     * new connection's are, and its steady state should allocate nothing. */
    bool scattered =
        self->count > 1 && bytes >= TWIN_FROM && bytes < self->count * PACK_PIECES_BELOW;
    return scattered && !self->stage.foreign &&
           has_pack_buffer(self->pool, self->slab, self->pieces[0].device) &&
           bytes >= (gaps + 1) * PACK_FROM;
}

static kind kind_of(const slot *self)
{
    return (kind){self->pieces[0].device, self->gathers, self->stage.foreign, self->packed};
}

static bool is_same(kind one, kind other)
{
    return one.device == other.device && one.gathers == other.gathers &&
           one.foreign == other.foreign && one.packed == other.packed;
}

static bool has_room(far_staging *pool, kind wanted)
{
    unsigned running = 0;
    FAR_DLIST_EACH (node, &pool->batches)
        running += is_same(FAR_CONTAINER(node, batch, node)->kind, wanted);
    return running < BATCHES_PER_KIND;
}

/* Checks that the slot's GPU memory is mapped, and finds the pin of its slab. Only the pipeline's
 * own thread pins a slab. On other threads this function returns FAR_PENDING until that has
 * happened. */
static far_status prepare(slot *self, bool may_pin)
{
    for (const far_stage_range *each = self->ranges; each < self->ranges + self->range_count;
         each++)
        FAR_TRY(far_gpu_check_mapped(each->device, each->address, each->length));
    far_cache_request slab = far_stage_slab_range(&self->stage);
    far_gpu_host_range range = {slab.address, slab.length, slab.owner, true};
    int device = self->pieces[0].device;
    far_status status =
        may_pin ? far_gpu_pin_acquire(device, &range, &self->pin, &self->gpu_address)
                : far_gpu_pin_find(device, &range, true, &self->pin, &self->gpu_address);
    self->gpu_address += (uintptr_t)self->stage.bytes - slab.address;
    if (status == FAR_OK || may_pin)
        return status;
    atomic_store(&self->pool->pin_wanted, true);
    wake_thread(self->pool);
    return FAR_PENDING;
}

static uint64_t packed_at(const slot *self)
{
    return self->pool->pack_buffer + self->slab->offset +
           (uint64_t)(self->stage.bytes - self->slab->bytes);
}

/* Copies each contiguous stretch of pieces between the stage and the pack buffer. The bytes in the
 * gaps belong to other users of the stage, and must not be touched. */
static void add_stretches(const batch *into, const slot *self)
{
    const far_stage_piece *end = self->pieces + self->count;
    for (const far_stage_piece *each = self->pieces; each < end;) {
        uint64_t first = each->position;
        uint64_t length = 0;
        for (; each < end && each->position == first + length; each++)
            length += each->length;
        uint64_t host = self->gpu_address + first;
        uint64_t gpu = packed_at(self) + first;
        far_gpu_copy_add_in_order(into->copy, self->gathers ? host : gpu,
                                  self->gathers ? gpu : host, length);
    }
}

static void add_pieces(const batch *into, const slot *self)
{
    uint64_t buffer = into->kind.packed ? packed_at(self) : self->gpu_address;
    for (const far_stage_piece *each = self->pieces; each < self->pieces + self->count; each++) {
        uint64_t staged = buffer + each->position;
        if (each->device == into->kind.device)
            far_gpu_copy_add(into->copy, self->gathers ? staged : each->address,
                             self->gathers ? each->address : staged, each->length);
    }
}

static void drop_started(slot *self, int device)
{
    size_t kept = 0;
    for (size_t i = 0; i < self->count; i++)
        if (self->pieces[i].device != device)
            self->pieces[kept++] = self->pieces[i];
    self->count = kept;
}

static far_status launch(far_staging *pool, batch *made, bool own_thread)
{
    kind what = made->kind;
    far_gpu_plan plan = {.device = what.device,
                         .multiprocessors = pool->multiprocessors,
                         .link = what.packed ? FAR_GPU_LINK_NONE
                                             : far_gpu_link_between(what.device, FAR_GPU_HOST),
                         .outward = what.gathers,
                         .foreign = what.foreign};
    uint64_t bytes = 0;
    FAR_DLIST_EACH (node, &made->slots) {
        plan.pieces += slot_at(node)->count;
        bytes += slot_at(node)->stage.capacity;
    }
    plan.urgent = bytes <= 2 * pool->unit_bytes;
    FAR_TRY(far_gpu_copy_begin(&plan, &made->copy));
    FAR_DLIST_EACH (node, &made->slots)
        if (what.packed && !what.gathers)
            add_stretches(made, slot_at(node));
    FAR_DLIST_EACH (node, &made->slots)
        add_pieces(made, slot_at(node));
    FAR_DLIST_EACH (node, &made->slots) {
        if (what.packed && what.gathers)
            add_stretches(made, slot_at(node));
        drop_started(slot_at(node), what.device);
    }
    far_gpu_copy_start(made->copy);
    far_task *loader = own_thread ? far_gpu_take_loader(what.device) : NULL;
    if (loader)
        loader->run(loader);
    return FAR_OK;
}

/* Returns whether any stage has left the waiting list. */
static bool start_batch(far_staging *pool, kind wanted, bool own_thread)
{
    batch *made = malloc(sizeof(*made));
    if (!made) /* The stages wait for the next attempt. */
        return false;
    made->kind = wanted;
    far_dlist_init(&made->slots);
    bool worked = false;
    FAR_DLIST_EACH (node, &pool->waiting) {
        slot *self = slot_at(node);
        far_status status =
            is_same(kind_of(self), wanted) ? prepare(self, own_thread) : FAR_PENDING;
        if (status == FAR_PENDING)
            continue;
        far_dlist_remove(node);
        worked = true;
        if (status == FAR_OK)
            far_dlist_append(&made->slots, node);
        else
            finish(self, status);
    }
    if (!far_dlist_empty(&made->slots)) {
        far_status status = launch(pool, made, own_thread);
        if (status == FAR_OK) {
            far_dlist_append(&pool->batches, &made->node);
            return true;
        }
        end_batch(pool, &made->slots, status);
    }
    free(made);
    return worked;
}

static void take_queued(far_staging *pool)
{
    for (;;) {
        far_lock(&pool->lock);
        far_dlist *node = far_dlist_pop(&pool->queued);
        far_unlock(&pool->lock);
        if (!node)
            return;
        slot *self = slot_at(node);
        self->packed = suits_packing(self);
        far_dlist_append(&pool->waiting, node);
    }
}

/* Returns whether a copy began or ended. */
static bool progress(far_staging *pool, bool own_thread)
{
    if (!far_try_lock(&pool->progress_lock))
        return false;
    if (own_thread)
        atomic_store(&pool->pin_wanted, false);
    bool worked = reap(pool);
    take_queued(pool);
    for (far_dlist *node = pool->waiting.next; node != &pool->waiting;) {
        kind wanted = kind_of(slot_at(node));
        bool started = has_room(pool, wanted) && start_batch(pool, wanted, own_thread);
        node = started ? pool->waiting.next : node->next;
        worked |= started;
    }
    far_unlock(&pool->progress_lock);
    return worked;
}

/* ---- The thread ---- */

static bool call_back(far_staging *pool)
{
    far_lock(&pool->lock);
    far_dlist *node = far_dlist_pop(&pool->finished);
    far_unlock(&pool->lock);
    if (!node)
        return false;
    slot *self = slot_at(node);
    void (*ended)(far_stage *, far_status) = self->ended;
    self->ended = NULL;
    ended(&self->stage, far_error_raise(&self->outcome));
    return true;
}

static void *serve(void *argument)
{
    far_staging *pool = argument;
    for (far_backoff backoff = {.yields = true};;) {
        uint32_t events = atomic_load(&pool->events);
        bool stopping = atomic_load(&pool->stopping);
        bool needed = atomic_load(&pool->awaited) || atomic_load(&pool->pin_wanted);
        bool worked = needed && progress(pool, true);
        worked |= call_back(pool);
        uint64_t now = far_now();
        backoff.spin = needed && pool->spin ? SLOW_COPY : pool->spin;
        if (worked) {
            far_backoff_reset(&backoff);
        } else if (stopping && !needed) {
            return NULL;
        } else if (!far_backoff_spin(&backoff, now)) {
            atomic_store(&pool->sleeping, true);
            far_futex_wait(&pool->events, events, needed ? now + POLL_INTERVAL : FAR_FOREVER);
            atomic_store(&pool->sleeping, false);
        }
    }
}

far_status far_staging_start_thread(far_staging *pool)
{
    if (!pool->has_thread)
        FAR_TRY(far_thread_start(&pool->thread, "far-gpu-stage", pool->cpus, serve, pool));
    pool->has_thread = true;
    return FAR_OK;
}

void far_staging_stop_thread(far_staging *pool)
{
    if (!pool->has_thread)
        return;
    atomic_store(&pool->stopping, true);
    wake_thread(pool);
    (void)pthread_join(pool->thread, NULL);
}

/* ---- For holders ---- */

static void start(far_stage *stage, bool gathers)
{
    slot *self = far_stage_slot_of(stage);
    far_staging *pool = self->pool;
    bool self_driven = stage->self_driven;
    self->outcome.status = FAR_OK;
    if (!self->count)
        return;
    self->gathers = gathers;
    far_lock(&pool->lock);
    atomic_store_explicit(&self->running, true, memory_order_relaxed);
    atomic_fetch_add(&pool->awaited, !self_driven);
    far_dlist_append(&pool->queued, &self->node);
    far_unlock(&pool->lock);
    if (self_driven)
        (void)progress(pool, false);
    else
        wake_thread(pool);
}

void far_stage_gather(far_stage *stage)
{
    start(stage, true);
}

void far_stage_scatter(far_stage *stage)
{
    start(stage, false);
}

bool far_stage_is_running(const far_stage *stage)
{
    return atomic_load_explicit(&far_stage_slot_of(stage)->running, memory_order_acquire);
}

far_status far_stage_test(far_stage *stage)
{
    slot *self = far_stage_slot_of(stage);
    if (stage->self_driven && far_stage_is_running(stage))
        (void)progress(self->pool, false);
    return far_stage_is_running(stage) ? FAR_PENDING : far_error_raise(&self->outcome);
}

far_status far_stage_wait(far_stage *stage)
{
    far_status status;
    far_backoff backoff = {.spin = SLOW_COPY, .longest_nap = POLL_INTERVAL, .yields = true};
    while ((status = far_stage_test(stage)) == FAR_PENDING)
        far_backoff_pause(&backoff, far_now());
    return status;
}

void far_stage_on_completion(far_stage *stage, void (*ended)(far_stage *stage, far_status status))
{
    slot *self = far_stage_slot_of(stage);
    far_staging *pool = self->pool;
    far_lock(&pool->lock);
    self->ended = ended;
    if (!atomic_load_explicit(&self->running, memory_order_relaxed))
        far_dlist_append(&pool->finished, &self->node);
    wake_thread(pool); /* This needs the lock, because after the unlock the pool may be freed. */
    far_unlock(&pool->lock);
}
