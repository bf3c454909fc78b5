#include "window/batch.h"

#include "core/transfer.h"
#include "window/access.h"

#include <farcopy/backend/array.h>
#include <farcopy/backend/clock.h>
#include <farcopy/backend/loop.h>

#include <stdlib.h>

/* A window of many ranks would hold much memory if each batch kept a full buffer. */
#define MAX_IDLE_BYTES (4 * FAR_KIB)

/* Beyond this, the extra copy into a batch costs about as much as a call on one host. */
#define MAX_COLLECTED_BYTES (4 * FAR_KIB)

#define TIMER_PERIOD FAR_MILLISECOND

struct far_window_batch {
    far_window *window;
    uint32_t rank;
    far_window_batch *next; /* in the window's list, which only grows */

    far_mutex lock;
    far_request **request; /* of the operation that has locked the batch */

    /* The entries that are not sent yet. They are all of one worker, whose flush must learn of
     * their failure. */
    uint8_t *body;
    size_t length;
    size_t capacity;
    size_t entries;
    far_replies *replies; /* null if no entry fetches */
    unsigned worker;
    bool writes;
    bool has_atomics;
    far_region_view first_region;
    uint64_t first_offset;

    far_request *atomics; /* the latest call with atomics, until it is known to have ended */
    bool awaits_flush;    /* counts in the window's `unsent` */

    /* Entries that could not be sent are reported by the first flush, and by their worker's. */
    far_status dropped;
    uint64_t dropped_workers; /* a bit for each that has yet to flush */
    bool dropped_reported;
};

static far_target *target_of(const far_window_batch *batch)
{
    return &batch->window->targets[batch->rank];
}

static far_status find_batch(far_window *window, uint32_t rank, far_window_batch **batch)
{
    far_target *target = &window->targets[rank];
    if ((*batch = atomic_load(&target->batch)))
        return FAR_OK;
    far_lock(&window->rma->lock);
    if (!(*batch = atomic_load(&target->batch)) && (*batch = malloc(sizeof **batch))) {
        **batch = (far_window_batch){window, rank, .next = atomic_load(&window->batches)};
        atomic_store(&window->batches, *batch);
        atomic_store(&target->batch, *batch);
    }
    far_unlock(&window->rma->lock);
    return *batch ? FAR_OK : FAR_FAIL_MEMORY("an operation");
}

/* Publishes the batch's state for the threads that look at it without the lock. */
static void unlock_batch(far_window_batch *batch)
{
    bool awaits_flush = batch->entries || batch->dropped_workers;
    if (awaits_flush != batch->awaits_flush)
        atomic_fetch_add(&batch->window->unsent, awaits_flush ? 1 : SIZE_MAX);
    batch->awaits_flush = awaits_flush;
    batch->request = NULL;
    atomic_store_explicit(&target_of(batch)->ordering, batch->has_atomics || batch->atomics,
                          memory_order_release);
    far_unlock(&batch->lock);
}

/* ---- Sending ---- */

/* A failure of the atomics is left for a flush to report. */
static bool atomics_have_ended(far_window_batch *batch, bool wait)
{
    if (batch->atomics && far_request_settle(batch->atomics, wait)) {
        (void)far_request_release(batch->atomics); /* fails only for a bad handle */
        batch->atomics = NULL;
    }
    return !batch->atomics;
}

/* Empties the batch once its entries have been sent, or have failed with `status`. */
static far_status clear(far_window_batch *batch, far_status status)
{
    if (status != FAR_OK && batch->entries) {
        batch->dropped = status;
        batch->dropped_workers |= UINT64_C(1) << batch->worker;
        batch->dropped_reported = false;
        if (batch->writes)
            far_loss_note(batch->window, batch->rank, status);
    }
    far_replies_free(batch->replies);
    batch->replies = NULL;
    batch->length = batch->entries = 0;
    batch->writes = batch->has_atomics = false;
    return status;
}

static far_status take_deferred_lock(far_window_batch *batch)
{
    far_lock_mode mode = atomic_load(&target_of(batch)->deferred_lock);
    if (!mode)
        return FAR_OK;
    FAR_TRY(far_lock_acquire(batch->window, batch->rank, mode));
    atomic_store(&target_of(batch)->deferred_lock, 0);
    return FAR_OK;
}

/* A batch of one aligned block goes as the plain call, which a backend may carry natively. */
static bool is_plain(const far_window_batch *batch, const far_batch_entry *first)
{
    if (batch->entries != 1 || first->count != 1)
        return false;
    return first->action.opcode != FAR_RMA_REDUCE ||
           (batch->writes && far_atomic_is_word(batch->first_region.address + batch->first_offset,
                                                first->action.type));
}

/* With a `mode`, the call takes and gives up the lock too. */
static far_status make_call(far_window_batch *batch, far_lock_mode mode, far_transfer **transfer)
{
    far_window *window = batch->window;
    far_replies *replies = batch->replies;
    far_rma_call call = {.body = batch->body, .body_length = batch->length};
    if (replies) {
        if (!replies->bytes && !(replies->bytes = malloc(replies->length)))
            return FAR_FAIL_MEMORY("an operation");
        call.reply = replies->bytes;
        call.reply_length = replies->length;
    }
    far_batch_entry first;
    memcpy(&first, batch->body, sizeof first);
    if (!mode && is_plain(batch, &first)) {
        call.header = (far_rma_header){first.action.opcode, first.action.type,
                                       .reduction = first.action.reduction};
        call.body = batch->body + sizeof first;
        call.body_length -= sizeof first;
        far_location location = {&batch->first_region, .offset = batch->first_offset};
        return far_access_make_call(window, batch->rank, &location, call, transfer);
    }
    call.header = (far_rma_header){
        FAR_RMA_BATCH, (uint8_t)mode, .rank = window->group->rank,
        .words = {window->collective.id, mode ? atomic_fetch_add(&window->last_ticket, 1) + 1 : 0}};
    FAR_TRY(far_rma_call_make(window->group->members[batch->rank].peer, &call, transfer));
    (*transfer)->repeatable = !mode && !batch->has_atomics;
    return FAR_OK;
}

static far_status post(far_window_batch *batch, bool on_loop)
{
    far_pending pending = {.rank = batch->rank,
                           .worker = batch->worker,
                           .on_loop = on_loop,
                           .effect = !batch->writes   ? FAR_READS
                                     : batch->replies ? FAR_WRITES
                                                      : FAR_WRITES_A_COPY};
    FAR_TRY(make_call(batch, 0, &pending.transfer));
    pending.replies = batch->replies;
    batch->replies = NULL;
    far_request *sent = NULL;
    FAR_TRY(far_pending_start(batch->window, &pending, &sent));
    if (batch->request)
        far_request_join(batch->request, far_request_hold(sent));
    if (batch->has_atomics)
        batch->atomics = far_request_hold(sent);
    return far_request_release(sent);
}

static far_status send(far_window_batch *batch)
{
    far_status status = take_deferred_lock(batch);
    if (status == FAR_OK && batch->has_atomics)
        (void)atomics_have_ended(batch, true);
    return clear(batch, status == FAR_OK && batch->entries ? post(batch, false) : status);
}

/* ---- The timer ---- */

/* Returns false if entries are left for the next time. A failure is for a flush to report. */
static bool send_without_waiting(far_window_batch *batch)
{
    if (!far_try_lock(&batch->lock))
        return false;
    bool wanted = batch->entries && !atomic_load(&target_of(batch)->deferred_lock);
    bool ready = wanted && (!batch->has_atomics || atomics_have_ended(batch, false));
    if (ready)
        (void)clear(batch, post(batch, true));
    unlock_batch(batch);
    return ready == wanted;
}

static void arm_timer(far_window *window);

static void on_timer(far_task *task)
{
    far_window *window = FAR_CONTAINER(task, far_window, batch_timer.task);
    far_agent *agent = window->rma->agent;
    far_lock(&window->batch_timer.lock);
    atomic_store(&window->batch_timer.armed, false);
    for (far_window_batch *batch = atomic_load(&window->batches); batch; batch = batch->next)
        if (!send_without_waiting(batch))
            arm_timer(window);
    far_unlock(&window->batch_timer.lock);
    far_gate_leave(&agent->open);
}

static void arm_timer(far_window *window)
{
    far_batch_timer *timer = &window->batch_timer;
    far_agent *agent = window->rma->agent;
    if (atomic_load(&timer->armed) || !far_gate_enter(&agent->open))
        return;
    if (atomic_exchange(&timer->armed, true)) {
        far_gate_leave(&agent->open);
        return;
    }
    timer->task.run = on_timer;
    far_loop_defer(agent->loop, &timer->task, TIMER_PERIOD);
}

/* A timer that is armed and not queued is just about to run. */
void far_batches_stop_timer(far_window *window)
{
    far_batch_timer *timer = &window->batch_timer;
    far_agent *agent = window->rma->agent;
    for (;; far_nap(10 * FAR_MICROSECOND)) {
        far_lock(&timer->lock);
        bool armed = atomic_load(&timer->armed);
        bool cancelled = armed && far_loop_cancel(agent->loop, &timer->task);
        far_unlock(&timer->lock);
        if (cancelled)
            far_gate_leave(&agent->open);
        if (cancelled || !armed)
            return;
    }
}

/* ---- Collecting ---- */

far_status far_batch_begin(far_window *window, uint32_t rank, far_request **request,
                           far_window_batch **batch)
{
    far_window_batch *locked = NULL;
    FAR_TRY(find_batch(window, rank, &locked));
    far_lock(&locked->lock);
    unsigned worker = far_worker_number();
    /* A failure that a request has reported reaches no flush, so a request shares no call. */
    far_status status =
        locked->entries && (locked->worker != worker || request) ? send(locked) : FAR_OK;
    if (status != FAR_OK) {
        unlock_batch(locked);
        return status;
    }
    locked->worker = worker;
    locked->request = request;
    *batch = locked;
    return FAR_OK;
}

/* Returns the most bytes that one more entry can have. */
static size_t room_for(const far_window_batch *batch, far_action action)
{
    if (batch->length + sizeof(far_batch_entry) > FAR_RMA_MAX_BODY)
        return 0;
    size_t room = FAR_RMA_MAX_BODY;
    if (far_action_writes(action))
        room -= batch->length + sizeof(far_batch_entry);
    if (action.fetches && batch->replies)
        room = far_min(room, FAR_RMA_MAX_BODY - batch->replies->length);
    return room;
}

static far_status append(far_window_batch *batch, const far_region_view *region,
                         const far_piece *piece, far_action action)
{
    far_batch_entry entry = {region->key, piece->sides[FAR_TARGET], (uint16_t)piece->length,
                             (uint16_t)piece->count, action};
    entry.target.address += region->key ? 0 : region->address;
    size_t bytes = far_action_writes(action) ? piece->length * piece->count : 0;
    FAR_TRY(FAR_RESERVE(batch->body, batch->capacity, batch->length + sizeof entry + bytes));
    if (action.fetches)
        FAR_TRY(far_replies_add(&batch->replies, piece, action.type));
    uint8_t *end = batch->body + batch->length;
    memcpy(end, &entry, sizeof entry);
    if (bytes)
        far_copy_strided((far_piece_side){(uintptr_t)(end + sizeof entry), piece->length},
                         piece->sides[FAR_SOURCE], piece->length, piece->count);
    if (!batch->entries++) {
        batch->first_region = *region;
        batch->first_offset = piece->sides[FAR_TARGET].address;
    }
    batch->length += sizeof entry + bytes;
    batch->writes |= bytes != 0;
    batch->has_atomics |= action.opcode == FAR_RMA_REDUCE;
    return FAR_OK;
}

/* Each block fits into an empty batch. */
static far_status add_blocks(far_window_batch *batch, const far_region_view *region,
                             far_piece piece, far_action action)
{
    while (piece.count) {
        if (room_for(batch, action) < piece.length)
            FAR_TRY(send(batch));
        far_piece fitting = piece;
        if (piece.count > 1 && piece.length)
            fitting.count = far_min(piece.count, room_for(batch, action) / piece.length);
        FAR_TRY(append(batch, region, &fitting, action));
        far_piece_skip(&piece, fitting.count);
    }
    return FAR_OK;
}

far_status far_batch_add(far_window_batch *batch, const far_region_view *region, far_piece piece,
                         far_action action)
{
    enum { MAX_BLOCK = FAR_RMA_MAX_BODY - sizeof(far_batch_entry) };
    _Static_assert(MAX_BLOCK % FAR_MAX_TYPE_BYTES == 0, "no element is divided");
    if (piece.length <= MAX_BLOCK)
        return add_blocks(batch, region, piece, action);
    for (; piece.count; far_piece_skip(&piece, 1))
        for (uint64_t done = 0; done < piece.length; done += MAX_BLOCK) {
            far_piece part = {.length = far_min(piece.length - done, MAX_BLOCK), .count = 1};
            for (int side = 0; side < FAR_SIDES; side++)
                part.sides[side].address = piece.sides[side].address + done;
            FAR_TRY(add_blocks(batch, region, part, action));
        }
    return FAR_OK;
}

/* An operation that has failed must not go on later, so what it has added is dropped. */
far_status far_batch_end(far_window_batch *batch, far_status status, bool collects)
{
    bool deferred = atomic_load(&target_of(batch)->deferred_lock);
    if (status != FAR_OK)
        (void)clear(batch, status);
    else if (batch->request ||
             (!deferred && !collects && (!batch->has_atomics || atomics_have_ended(batch, false))))
        status = send(batch);
    else if (!deferred)
        arm_timer(batch->window);
    unlock_batch(batch);
    return status;
}

bool far_batch_should_collect(far_window *window, uint32_t rank, uint64_t bytes)
{
    _Atomic uint32_t *last_call = &window->targets[rank].last_call;
    uint32_t flushes = atomic_load_explicit(&window->flushes, memory_order_relaxed);
    uint32_t stamp = (flushes + 1) * FAR_WORKERS + far_worker_number();
    if (atomic_load_explicit(last_call, memory_order_relaxed) == stamp)
        return bytes <= MAX_COLLECTED_BYTES;
    atomic_store_explicit(last_call, stamp, memory_order_relaxed);
    return false;
}

/* ---- Other operations, flushes and unlocks ---- */

bool far_batch_is_idle(far_window *window, uint32_t rank)
{
    far_target *target = &window->targets[rank];
    if (!atomic_load_explicit(&target->ordering, memory_order_acquire))
        return true;
    far_window_batch *batch = atomic_load(&target->batch);
    if (!far_try_lock(&batch->lock))
        return false;
    bool idle = !batch->has_atomics && atomics_have_ended(batch, false);
    unlock_batch(batch);
    return idle;
}

far_status far_batch_bypass(far_window *window, uint32_t rank, bool ordered)
{
    far_window_batch *batch = NULL;
    FAR_TRY(find_batch(window, rank, &batch));
    far_lock(&batch->lock);
    far_status status = send(batch);
    if (ordered && status == FAR_OK)
        (void)atomics_have_ended(batch, true);
    unlock_batch(batch);
    return status;
}

static far_status report_dropped(far_window_batch *batch, far_status status)
{
    uint64_t own = UINT64_C(1) << far_worker_number();
    bool news = batch->dropped_workers & (batch->dropped_reported ? own : UINT64_MAX);
    batch->dropped_workers &= ~own;
    batch->dropped_reported = true;
    if (status != FAR_OK)
        return far_fail(status, "rank %" PRIu32 ": %s", batch->rank, far_last_error());
    if (news)
        return far_fail(batch->dropped, "rank %" PRIu32 ": operations could not be sent",
                        batch->rank);
    return FAR_OK;
}

static far_status flush_batch(far_window_batch *batch, bool takes_lock)
{
    far_lock(&batch->lock);
    far_status status = batch->entries || takes_lock ? send(batch) : FAR_OK;
    if (batch->capacity > MAX_IDLE_BYTES) {
        free(batch->body);
        batch->body = NULL;
        batch->capacity = 0;
    }
    status = report_dropped(batch, status);
    unlock_batch(batch);
    return status;
}

far_status far_batches_send(far_window *window, uint32_t rank, bool local)
{
    uint32_t flushes = atomic_load_explicit(&window->flushes, memory_order_relaxed);
    atomic_store_explicit(&window->flushes, flushes + 1, memory_order_relaxed);
    if (rank != FAR_ALL_RANKS) {
        bool takes_lock = !local && far_lock_is_deferred(window, rank);
        if (!takes_lock && !atomic_load(&window->unsent))
            return FAR_OK;
        far_window_batch *batch = atomic_load(&window->targets[rank].batch);
        if (takes_lock)
            FAR_TRY(find_batch(window, rank, &batch));
        return batch ? flush_batch(batch, takes_lock) : FAR_OK;
    }
    if (!atomic_load(&window->unsent))
        return FAR_OK;
    far_error first;
    first.status = FAR_OK;
    for (far_window_batch *batch = atomic_load(&window->batches); batch; batch = batch->next) {
        far_status status = flush_batch(batch, false);
        if (first.status == FAR_OK)
            far_error_keep(&first, status);
    }
    return far_error_raise(&first);
}

/* Gives FAR_ERR_BUSY, having done nothing, if the lock is not free. */
static far_status run_under_lock(far_window_batch *batch, far_lock_mode mode)
{
    far_transfer *transfer = NULL;
    (void)atomics_have_ended(batch, true);
    FAR_TRY(make_call(batch, mode, &transfer));
    FAR_TRY(far_rma_transfer_run(transfer));
    far_replies_deliver(batch->replies);
    return FAR_OK;
}

far_status far_batch_unlock(far_window *window, uint32_t rank, bool *held)
{
    far_target *target = &window->targets[rank];
    far_window_batch *batch = atomic_load(&target->batch);
    if (!batch) {
        *held = !atomic_exchange(&target->deferred_lock, 0);
        return FAR_OK;
    }
    far_lock(&batch->lock);
    far_lock_mode mode = atomic_load(&target->deferred_lock);
    far_status status = mode && batch->entries ? run_under_lock(batch, mode) : FAR_OK;
    if (status == FAR_ERR_BUSY)
        status = send(batch);
    else if (mode)
        (void)clear(batch, status);
    *held = !atomic_exchange(&target->deferred_lock, 0);
    status = report_dropped(batch, status);
    unlock_batch(batch);
    return status;
}

void far_batches_free(far_window *window)
{
    for (far_window_batch *batch = window->batches, *next; batch; batch = next) {
        next = batch->next;
        if (batch->atomics)
            (void)far_request_release(batch->atomics); /* fails only for a bad handle */
        far_replies_free(batch->replies);
        free(batch->body);
        free(batch);
    }
}
