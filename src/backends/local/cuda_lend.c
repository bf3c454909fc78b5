/* The exporter's side of sharing GPU memory. */
#include "backends/local/cuda_loan.h"
#include "base/clock.h"

#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

/* How long deregistering waits for importers to unmap. Freeing memory that is still imported works,
 * but the GPU gets the memory back only once the importer has unmapped it. */
#define RETURN_PATIENCE (200 * FAR_MILLISECOND)

/* Exports are scanned periodically, because nothing announces that a program has unmapped memory,
 * and an import would keep that memory from being freed. */
#define PATROL_PERIOD (100 * FAR_MILLISECOND)

/* An EXPORT message that a copy thread prepares. */
typedef struct export
{
    far_task task;
    far_local *local;
    /* Cleared on the loop when the endpoint stops. */
    far_end *end;
    far_chain node;
    far_region_view span;
    uint64_t offset;
    far_parcel offer;
}
export;

/* ---- Memory that was unmapped, under the endpoint's lock ---- */

static bool is_remappable(const far_gpu_record *lent)
{
    return lent->span && lent->id & FAR_GPU_SPAN_REMAPPABLE;
}

static uint64_t stamp_of(const far_gpu_span *span)
{
    return far_gpu_stamp(span->view.address, span->view.length);
}

/* Revokes an export whose memory has been unmapped or replaced, and returns whether it did. If the
 * message cannot be sent, the socket is shut down, so that no later message gets through. */
static bool end_if_remapped(far_end *end, far_gpu_record *lent)
{
    if (!is_remappable(lent) || stamp_of(lent->span) == lent->stamp)
        return false;
    if (far_gpu_record_tell(end, lent, FAR_MESSAGE_GPU_FORGET, FAR_OK) != FAR_OK)
        (void)shutdown(end->watch.descriptor, SHUT_RDWR); /* the loop then ends the connection */
    far_gpu_record_withdraw(&end->cuda.lent, lent);
    free(lent);
    return true;
}

/* Revokes all remapped exports, and returns whether any export is left that could be remapped.
 * Removing one may move others in the table, so the search repeats until a whole pass removes
 * none. */
static bool end_remapped(far_end *end)
{
    bool left = false;
    for (bool ended = true; ended;) {
        ended = left = false;
        far_gpu_record *lent;
        for (size_t position = 0; (lent = far_table_next(&end->cuda.lent, &position));)
            for (far_gpu_record *next; lent; lent = next) {
                next = lent->next;
                left |= is_remappable(lent);
                ended |= end_if_remapped(end, lent);
            }
    }
    return left;
}

static void run_patrol(far_task *task)
{
    far_end *end = FAR_CONTAINER(task, far_end, cuda.patrol);
    far_lock(&end->lock);
    if (end_remapped(end))
        far_loop_defer(end->local->loop, task, PATROL_PERIOD);
    far_unlock(&end->lock);
    if (end->cuda.settled)
        end->cuda.settled(end);
}

far_status far_cuda_take_check(far_end *end)
{
    (void)end_remapped(end);
    return far_end_send(end, &(far_parcel){.message.type = FAR_MESSAGE_GPU_CHECKED});
}

/* ---- Exports ---- */

/* Returns the record that a message is about, if that record is still pending. The caller holds the
 * endpoint's lock. */
static far_gpu_record *find_under_way(far_end *end, const far_gpu_loan *terms)
{
    far_gpu_record *lent = far_gpu_record_find(&end->cuda.lent, terms->span, terms->uuid);
    bool waits =
        lent && lent->span && lent->serial == terms->serial && lent->standing == FAR_LOAN_UNDER_WAY;
    return waits ? lent : NULL;
}

static void send_offer(far_task *task)
{
    export *self = FAR_CONTAINER(task, export, task);
    far_gate *holdings = &self->local->cuda.holdings;
    far_end *end = self->end;
    if (end) {
        far_lock(&end->lock);
        far_chain_remove(&self->node);
        far_gpu_record *lent = find_under_way(end, &self->offer.message.gpu_loan);
        if (lent && !end_if_remapped(end, lent)) {
            if (self->offer.message.status != FAR_OK)
                far_gpu_record_settle(end, lent, FAR_ERR_UNSUPPORTED);
            far_gpu_record_note_sent(end, lent, far_end_send(end, &self->offer));
        }
        far_unlock(&end->lock);
        if (end->cuda.settled)
            end->cuda.settled(end);
    }
    far_parcel_close(&self->offer);
    free(self);
    far_gate_leave(holdings);
}

/* If the memory has gone meanwhile, so has the record, and the handle that this task gets is
 * dropped. */
static void run_export(far_task *task)
{
    export *self = FAR_CONTAINER(task, export, task);
    far_message *message = &self->offer.message;
    message->status = far_gpu_export(&self->span, self->offset, &message->gpu_loan.handle,
                                     self->offer.descriptors);
    self->offer.descriptor_count = far_gpu_handle_descriptors(&message->gpu_loan.handle);
    if (message->status != FAR_OK)
        far_log(FAR_LOG_INFO, "%s", far_last_error());
    task->run = send_offer;
    far_loop_defer(self->local->loop, task, 0);
}

/* The caller holds the endpoint's lock, here and in the functions below, unless they take it. */
static far_status offer(far_end *end, const far_gpu_record *lent, uint64_t offset)
{
    export *self = malloc(sizeof *self);
    if (!self)
        return FAR_FAIL_MEMORY("a loan");
    *self = (export){.task.run = run_export,
                     .local = end->local,
                     .end = end,
                     .span = lent->span->view,
                     .offset = offset,
                     .offer = far_gpu_record_parcel(lent, FAR_MESSAGE_GPU_OFFER, FAR_OK)};
    far_chain_append(&end->cuda.exports, &self->node);
    /* The gate closes only after the last endpoint has stopped. */
    (void)far_gate_enter(&end->local->cuda.holdings);
    far_task_schedule(end->local->agent, &self->task);
    return FAR_OK;
}

far_status far_cuda_lend_span(far_end *end, const far_gpu_span *span, const uint8_t *uuid,
                              far_gpu_record **found)
{
    far_cuda_end *cuda = &end->cuda;
    if ((*found = far_gpu_record_find(&cuda->lent, span->view.span, uuid)) &&
        !end_if_remapped(end, *found))
        return FAR_OK;
    FAR_TRY(far_table_reserve(&cuda->lent, 1));
    far_gpu_record *lent = malloc(sizeof *lent);
    if (!lent)
        return FAR_FAIL_MEMORY("a loan");
    *lent = (far_gpu_record){.serial = ++cuda->last_serial, .span = span};
    far_gpu_record_insert(&cuda->lent, lent, span->view.span, uuid);
    if (is_remappable(lent)) {
        lent->stamp = stamp_of(span);
        lent->standing = lent->stamp ? FAR_LOAN_UNDER_WAY : FAR_LOAN_UNMAPPED;
        if (!cuda->patrol.run)
            cuda->patrol.run = run_patrol;
        far_loop_defer(end->local->loop, &cuda->patrol, PATROL_PERIOD);
    }
    far_status status = lent->standing == FAR_LOAN_UNDER_WAY ? offer(end, lent, 0) : FAR_OK;
    if (status != FAR_OK) {
        far_gpu_record_withdraw(&cuda->lent, lent);
        free(lent);
        return status;
    }
    *found = lent;
    return FAR_OK;
}

/* If the old export has to be revoked here, the importer asks again afterwards. */
static far_status grant(far_end *end, far_region *region, const far_gpu_loan *wanted)
{
    far_gpu_record *lent = far_gpu_record_find(&end->cuda.lent, wanted->span, wanted->uuid);
    if (lent && end_if_remapped(end, lent))
        return FAR_OK;
    FAR_TRY(far_cuda_lend_span(end, *far_region_context(region, end->local->index), wanted->uuid,
                               &lent));
    return lent->standing == FAR_LOAN_UNMAPPED
               ? far_gpu_record_tell(end, lent, FAR_MESSAGE_GPU_OFFER, FAR_OFFER_UNMAPPED)
               : FAR_OK;
}

far_status far_cuda_take_want(far_end *end, const far_gpu_loan *wanted)
{
    far_region *region = NULL;
    far_gpu_record refused = {.id = wanted->span};
    memcpy(refused.uuid, wanted->uuid, FAR_UUID_BYTES);
    far_status status = far_region_admit(end->local->agent, wanted->key, FAR_READ, &region);
    far_lock(&end->lock);
    if (status != FAR_OK)
        status = far_gpu_record_tell(end, &refused, FAR_MESSAGE_GPU_OFFER, status);
    else if (!wanted->span || far_region_view_of(region)->span != wanted->span)
        status = far_gpu_record_tell(end, &refused, FAR_MESSAGE_GPU_OFFER, FAR_ERR_MISMATCH);
    else
        status = grant(end, region, wanted);
    far_unlock(&end->lock);
    if (region)
        far_region_leave(region);
    return status;
}

far_status far_cuda_take_taken(far_end *end, const far_message *message)
{
    far_gpu_record *lent = find_under_way(end, &message->gpu_loan);
    if (!lent || end_if_remapped(end, lent))
        return FAR_OK;
    if (message->status == FAR_PENDING)
        return offer(end, lent, message->gpu_loan.handle.offset);
    far_gpu_record_settle(end, lent, message->status == FAR_OK ? FAR_OK : FAR_ERR_UNSUPPORTED);
    return FAR_OK;
}

/* ---- Releases ---- */

static void announce_return(far_local *local)
{
    atomic_fetch_add(&local->cuda.returns, 1);
    far_futex_wake(&local->cuda.returns, INT32_MAX);
}

void far_cuda_take_return(far_end *end, const far_gpu_loan *terms)
{
    far_gpu_record *lent = far_gpu_record_find(&end->cuda.lent, terms->span, terms->uuid);
    if (!lent || lent->span || lent->serial != terms->serial)
        return;
    far_gpu_record_withdraw(&end->cuda.lent, lent);
    free(lent);
    end->cuda.sluggish = false;
    announce_return(end->local);
}

/* Revokes the exports of a span to one peer, and returns whether their release is worth waiting
 * for. If a message cannot be sent, the import stays until the connection ends. */
static bool recall(far_end *end, uint64_t id, bool late)
{
    far_gpu_record *first = far_table_get(&end->cuda.lent, id);
    for (far_gpu_record *lent = first; lent; lent = lent->next) {
        if (lent->span)
            (void)far_gpu_record_tell(end, lent, FAR_MESSAGE_GPU_FORGET, FAR_OK);
        lent->span = NULL;
    }
    end->cuda.sluggish |= first && late;
    return first && !end->cuda.sluggish;
}

void far_cuda_call_in(far_local *local, uint64_t span)
{
    uint64_t until = far_now() + RETURN_PATIENCE;
    for (bool awaited = true; awaited;) {
        uint32_t returns = atomic_load(&local->cuda.returns);
        bool late = far_now() >= until;
        awaited = false;
        far_lock(&local->lock);
        FAR_CHAIN_EACH (node, &local->ends) {
            far_end *end = FAR_CONTAINER(node, far_end, node);
            far_lock(&end->lock);
            awaited |= recall(end, span, late);
            far_unlock(&end->lock);
        }
        far_unlock(&local->lock);
        if (awaited)
            far_futex_wait(&local->cuda.returns, returns, until);
    }
}

void far_cuda_stop_lending(far_end *end)
{
    far_cuda_end *cuda = &end->cuda;
    if (cuda->patrol.run)
        far_loop_recall(end->local->loop, &cuda->patrol);
    for (far_chain *node; (node = far_chain_pop(&cuda->exports));)
        FAR_CONTAINER(node, export, node)->end = NULL;
    far_gpu_record *lent;
    for (size_t position = 0; (lent = far_table_next(&cuda->lent, &position));)
        for (far_gpu_record *next; lent; lent = next) {
            next = lent->next;
            free(lent);
        }
    if (cuda->lent.count)
        announce_return(end->local);
    far_table_clear(&cuda->lent);
    cuda->sluggish = false;
}
