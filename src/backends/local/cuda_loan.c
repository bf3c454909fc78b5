/* A span of GPU memory is lent for one GPU of the borrower at a time.
 *
 *     WANT     initiator   for a read; for a write it is the lender, and just offers
 *     OFFER    lender      a handle, or why there is none
 *     TAKEN    borrower    it is whole, or refused, or FAR_PENDING asks for the next links
 *     FORGET   lender      its last region is closed
 *     RETURN   borrower    it is unmapped
 *
 * One offer is under way at a time, because a long chain has more links than a process may have
 * descriptors. Imports are opened by the copy threads, and report back on the loop. */
#include "backends/local/end.h"
#include "base/clock.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

/* Freeing memory that is still imported works, but gives it back only once the importer lets go. */
#define RETURN_PATIENCE (200 * FAR_MILLISECOND)
#define RETRY_PAUSE FAR_MILLISECOND

typedef enum standing { UNDER_WAY, WHOLE, REFUSED } standing;

/* Either end's record. Those of one span are a list. */
typedef struct loan {
    struct loan *next;
    uint64_t id; /* of the span */
    uint8_t uuid[FAR_UUID_BYTES];
    standing standing;
    const far_gpu_span *span; /* at the lender, until it is called in */
} loan;

typedef struct import {
    far_holding holding;
    loan loan;
    far_gpu_import mapping; /* the task's until it is whole */

    far_end *end; /* cleared on the loop when that stops */
    far_chain node;
    bool forgotten;

    /* The offer that is being opened. Its task has a reference. */
    far_task task;
    bool opening;
    far_gpu_handle handle;
    size_t descriptor_count;
    int descriptors[FAR_GPU_LINKS];
    far_status outcome;
} import;

/* ---- Records and messages, under the end's lock ---- */

static loan *find(const far_table *table, uint64_t id, const uint8_t *uuid)
{
    loan *found = far_table_get(table, id);
    while (found && memcmp(found->uuid, uuid, FAR_UUID_BYTES) != 0)
        found = found->next;
    return found;
}

/* Room has been reserved. */
static void insert(far_table *table, loan *added, uint64_t id, const uint8_t *uuid)
{
    added->next = far_table_get(table, id);
    added->id = id;
    memcpy(added->uuid, uuid, FAR_UUID_BYTES);
    (void)far_table_put(table, id, added);
}

static void withdraw(far_table *table, loan *gone)
{
    loan *before = far_table_get(table, gone->id);
    if (before != gone) {
        while (before->next != gone)
            before = before->next;
        before->next = gone->next;
    } else if (gone->next) {
        (void)far_table_put(table, gone->id, gone->next); /* replaces */
    } else {
        far_table_remove(table, gone->id);
    }
}

static far_parcel parcel_about(const loan *about, far_message_type type, far_status status)
{
    far_parcel parcel = {.message = {type, status, .gpu_loan.span = about->id}};
    memcpy(parcel.message.gpu_loan.uuid, about->uuid, FAR_UUID_BYTES);
    return parcel;
}

static far_status tell(far_end *end, const loan *about, far_message_type type, far_status status)
{
    far_parcel parcel = parcel_about(about, type, status);
    return far_end_send(end, &parcel);
}

static void settle(far_end *end, loan *settled, far_status status)
{
    settled->standing = status == FAR_OK ? WHOLE : REFUSED;
    if (status != FAR_OK)
        atomic_store(&end->cuda.refusals, true);
}

/* No answer will come to a message that was not sent. A connection that is over needs no relay. */
static void note_sent(far_end *end, loan *about, far_status status)
{
    if (status != FAR_OK && status != FAR_ERR_PEER_LOST && status != FAR_ERR_REVOKED)
        settle(end, about, status);
}

/* ---- The lender, under the end's lock ---- */

static far_status offer(far_end *end, loan *lent, uint64_t offset)
{
    far_parcel parcel = parcel_about(lent, FAR_MESSAGE_GPU_OFFER, FAR_OK);
    far_gpu_loan *terms = &parcel.message.gpu_loan;
    parcel.message.status =
        far_gpu_export(&lent->span->view, offset, &terms->handle, parcel.descriptors);
    parcel.descriptor_count = terms->handle.links;
    if (parcel.message.status != FAR_OK) {
        far_log(FAR_LOG_INFO, "%s", far_last_error());
        settle(end, lent, FAR_ERR_UNSUPPORTED);
    }
    far_status status = far_end_send(end, &parcel);
    far_parcel_close(&parcel);
    note_sent(end, lent, status);
    return status;
}

static far_status lend(far_end *end, far_region *entered, const uint8_t *uuid, loan **found)
{
    uint64_t id = far_region_view_of(entered)->span;
    if ((*found = find(&end->cuda.lent, id, uuid)))
        return FAR_OK;
    FAR_TRY(far_table_reserve(&end->cuda.lent, 1));
    if (!(*found = calloc(1, sizeof **found)))
        return FAR_FAIL_MEMORY("a loan");
    (*found)->span = *far_region_context(entered, end->local->index);
    insert(&end->cuda.lent, *found, id, uuid);
    return offer(end, *found, 0);
}

static far_status grant(far_end *end, const far_gpu_loan *wanted)
{
    far_region *region = NULL;
    loan *lent = NULL;
    loan refused = {.id = wanted->span};
    memcpy(refused.uuid, wanted->uuid, FAR_UUID_BYTES);
    far_status status = far_region_admit(end->local->agent, wanted->key, FAR_READ, &region);
    far_lock(&end->lock);
    if (status != FAR_OK)
        status = tell(end, &refused, FAR_MESSAGE_GPU_OFFER, status);
    else if (!wanted->span || far_region_view_of(region)->span != wanted->span)
        status = tell(end, &refused, FAR_MESSAGE_GPU_OFFER, FAR_ERR_MISMATCH);
    else
        status = lend(end, region, wanted->uuid, &lent);
    far_unlock(&end->lock);
    if (region)
        far_region_leave(region);
    return status;
}

static far_status note_taken(far_end *end, const far_message *message)
{
    const far_gpu_loan *terms = &message->gpu_loan;
    loan *lent = find(&end->cuda.lent, terms->span, terms->uuid);
    if (!lent || !lent->span || lent->standing != UNDER_WAY)
        return FAR_OK;
    if (message->status != FAR_PENDING) {
        settle(end, lent, message->status == FAR_OK ? FAR_OK : FAR_ERR_UNSUPPORTED);
        return FAR_OK;
    }
    return offer(end, lent, terms->handle.offset);
}

static void announce_return(far_local *local)
{
    atomic_fetch_add(&local->cuda.returns, 1);
    far_futex_wake(&local->cuda.returns, INT32_MAX);
}

static void note_return(far_end *end, const far_gpu_loan *terms)
{
    loan *lent = find(&end->cuda.lent, terms->span, terms->uuid);
    if (!lent || lent->span)
        return;
    withdraw(&end->cuda.lent, lent);
    free(lent);
    end->cuda.sluggish = false;
    announce_return(end->local);
}

/* Returns whether the span is worth waiting for. A message that cannot be sent leaves the import
 * until the connection ends. */
static bool recall(far_end *end, uint64_t id, bool late)
{
    loan *first = far_table_get(&end->cuda.lent, id);
    for (loan *lent = first; lent; lent = lent->next) {
        if (lent->span)
            (void)tell(end, lent, FAR_MESSAGE_GPU_FORGET, FAR_OK);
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

/* ---- The borrower: opening and closing ---- */

static import *import_of(loan *record)
{
    return record ? FAR_CONTAINER(record, import, loan) : NULL;
}

static void go_on_loop(import *self, far_task *task, void (*run)(far_task *task), uint64_t delay)
{
    task->run = run;
    far_loop_defer(self->holding.local->loop, task, delay);
}

static void report_closed(far_task *task)
{
    import *self = FAR_CONTAINER(task, import, holding.task);
    far_end *end = self->end;
    if (end) {
        far_lock(&end->lock);
        (void)tell(end, &self->loan, FAR_MESSAGE_GPU_RETURN, FAR_OK); /* its wait is bounded */
        far_chain_remove(&self->node);
        far_unlock(&end->lock);
    }
    far_holding_free(&self->holding);
}

static void close_import(far_task *task)
{
    import *self = FAR_CONTAINER(task, import, holding.task);
    far_gpu_import_close(&self->mapping);
    if (self->loan.standing == WHOLE)
        atomic_fetch_sub(&self->holding.local->cuda.unclosed, 1);
    go_on_loop(self, task, report_closed, 0);
}

/* Under the end's lock. */
static void forget(import *self)
{
    self->forgotten = true;
    if (self->loan.standing == WHOLE)
        atomic_fetch_add(&self->holding.local->cuda.unclosed, 1);
    far_holding_drop(&self->holding);
}

static void close_descriptors(import *self)
{
    while (self->descriptor_count > 0)
        far_descriptor_close(self->descriptors[--self->descriptor_count]);
}

static void report_opened(far_task *task)
{
    import *self = FAR_CONTAINER(task, import, task);
    far_end *end = self->forgotten ? NULL : self->end;
    close_descriptors(self);
    self->opening = false;
    if (end) {
        far_parcel parcel = parcel_about(&self->loan, FAR_MESSAGE_GPU_TAKEN, self->outcome);
        parcel.message.gpu_loan.handle.offset = self->mapping.mapped;
        far_lock(&end->lock);
        far_status sent = far_end_send(end, &parcel);
        if (self->outcome != FAR_PENDING || sent != FAR_OK)
            settle(end, &self->loan, self->outcome);
        far_unlock(&end->lock);
        if (end->cuda.settled)
            end->cuda.settled(end);
    }
    far_holding_drop(&self->holding);
}

static void start_opening(far_task *task);

static void open_import(far_task *task)
{
    import *self = FAR_CONTAINER(task, import, task);
    bool crowded = atomic_load(&self->holding.local->cuda.unclosed) > 0;
    far_status status = far_gpu_find(self->loan.uuid, &self->mapping.device);
    if (status == FAR_OK)
        status = far_gpu_import_extend(&self->mapping, &self->handle, self->descriptors);
    if (status == FAR_ERR_BUSY && crowded) {
        go_on_loop(self, task, start_opening, RETRY_PAUSE);
        return;
    }
    if (status > FAR_PENDING)
        far_log(FAR_LOG_INFO, "a peer's GPU memory cannot be imported: %s", far_last_error());
    self->outcome = status;
    go_on_loop(self, task, report_opened, 0);
}

static void start_opening(far_task *task)
{
    task->run = open_import;
    far_task_schedule(FAR_CONTAINER(task, import, task)->holding.local->agent, task);
}

/* ---- The borrower, under the end's lock ---- */

static far_status add_import(far_end *end, uint64_t id, const uint8_t *uuid, import **added)
{
    FAR_TRY(far_table_reserve(&end->cuda.imported, 1));
    import *self = calloc(1, sizeof *self);
    if (!self)
        return FAR_FAIL_MEMORY("an import");
    far_status status = far_holding_begin(&self->holding, end->local, close_import);
    if (status != FAR_OK) {
        free(self);
        return status;
    }
    self->end = end;
    far_chain_append(&end->cuda.imports, &self->node);
    insert(&end->cuda.imported, &self->loan, id, uuid);
    *added = self;
    return FAR_OK;
}

static far_status borrow(far_end *end, far_region *source, const uint8_t *uuid, loan **found)
{
    uint64_t id = far_region_view_of(source)->span;
    import *self = NULL;
    if ((*found = find(&end->cuda.imported, id, uuid)))
        return FAR_OK;
    FAR_TRY(add_import(end, id, uuid, &self));
    *found = &self->loan;
    far_parcel want = parcel_about(*found, FAR_MESSAGE_GPU_WANT, FAR_OK);
    want.message.gpu_loan.key = far_region_view_of(source)->key;
    far_status status = far_end_send(end, &want);
    note_sent(end, *found, status);
    return status;
}

static bool keep_descriptors(import *self, const far_parcel *parcel)
{
    while (self->descriptor_count < parcel->descriptor_count) {
        int copy = FAR_OWN(fcntl(parcel->descriptors[self->descriptor_count], F_DUPFD_CLOEXEC, 0));
        if (copy < 0)
            break;
        self->descriptors[self->descriptor_count++] = copy;
    }
    return self->descriptor_count == self->handle.links;
}

static far_status take_offer(far_end *end, const far_parcel *parcel)
{
    const far_gpu_loan *terms = &parcel->message.gpu_loan;
    import *self = import_of(find(&end->cuda.imported, terms->span, terms->uuid));
    if (!self)
        FAR_TRY(add_import(end, terms->span, terms->uuid, &self));
    if (self->opening || self->loan.standing == WHOLE)
        return FAR_FAIL(FAR_ERR_PROTOCOL, "'%s' has offered GPU memory twice", end->name);
    if (parcel->message.status == FAR_ERR_STALE) {
        withdraw(&end->cuda.imported, &self->loan);
        forget(self);
        return FAR_OK;
    }
    if (parcel->message.status != FAR_OK) {
        settle(end, &self->loan, FAR_ERR_UNSUPPORTED);
        return FAR_OK;
    }
    self->opening = true;
    self->handle = terms->handle;
    far_refs_hold(&self->holding.refs);
    if (keep_descriptors(self, parcel)) {
        start_opening(&self->task);
        return FAR_OK;
    }
    far_log(FAR_LOG_INFO, "no descriptor is free for the GPU memory of '%s'", end->name);
    self->outcome = FAR_ERR_LIMIT;
    go_on_loop(self, &self->task, report_opened, 0);
    return FAR_OK;
}

static far_status take_forget(far_end *end, const far_gpu_loan *terms)
{
    loan *record = find(&end->cuda.imported, terms->span, terms->uuid);
    if (!record) {
        far_parcel answer = {.message = {FAR_MESSAGE_GPU_RETURN, .gpu_loan = *terms}};
        return far_end_send(end, &answer);
    }
    withdraw(&end->cuda.imported, record);
    forget(import_of(record));
    return FAR_OK;
}

far_holding *far_cuda_import(far_end *end, const far_region_view *region, const uint8_t *uuid,
                             far_gpu_end *place)
{
    import *self = import_of(find(&end->cuda.imported, region->span, uuid));
    if (!self || self->loan.standing != WHOLE)
        return NULL;
    /* A region that is not where it says has no bytes. */
    uint64_t offset = region->address - self->mapping.origin;
    bool inside = far_within(offset, region->length, self->mapping.span);
    *place = (far_gpu_end){.kind = FAR_GPU_END_IMPORT,
                           .device = self->mapping.device,
                           .address = self->mapping.base + offset,
                           .length = inside ? region->length : 0};
    far_refs_hold(&self->holding.refs);
    return &self->holding;
}

/* ---- Both ---- */

/* Host memory is filled by the source's own GPU. */
static far_status arrange(far_end *end, const far_region_table *sources,
                          const far_region_table *destinations,
                          far_status (*ask)(far_end *, far_region *, const uint8_t *, loan **))
{
    far_status status = FAR_OK;
    const far_region_view *last = NULL;
    for (uint32_t d = 0; d < destinations->count; d++) {
        const far_region_view *to = far_region_view_of(destinations->regions[d]);
        if (last && last->device == to->device)
            continue;
        last = to;
        for (uint32_t s = 0; s < sources->count; s++) {
            const far_region_view *from = far_region_view_of(sources->regions[s]);
            loan *found = NULL;
            FAR_TRY(ask(end, sources->regions[s], (to->kind == FAR_KIND_GPU ? to : from)->uuid,
                        &found));
            if (found->standing == REFUSED)
                return FAR_REQUEST_DENIED;
            if (found->standing == UNDER_WAY)
                status = FAR_PENDING;
        }
    }
    return status;
}

far_status far_cuda_lend(far_end *end, const far_region_table *entered,
                         const far_region_table *destinations)
{
    return arrange(end, entered, destinations, lend);
}

far_status far_cuda_borrow(far_end *end, const far_region_table *sources,
                           const far_region_table *destinations)
{
    return arrange(end, sources, destinations, borrow);
}

bool far_cuda_is_refused(far_end *end, far_chunk_kind kind, const far_side *sources)
{
    const far_table *loans = kind == FAR_CHUNK_READ ? &end->cuda.imported : &end->cuda.lent;
    bool refused = false;
    if (!atomic_load(&end->cuda.refusals))
        return false;
    far_lock(&end->lock);
    for (size_t i = 0; i < sources->count && !refused; i++)
        for (const loan *each = far_table_get(loans, far_region_view_of(sources->regions[i])->span);
             each; each = each->next)
            refused |= each->standing == REFUSED;
    far_unlock(&end->lock);
    return refused;
}

far_status far_cuda_handle(far_end *end, const far_parcel *parcel)
{
    const far_message *message = &parcel->message;
    bool initiator = end->cuda.settled;
    if (message->type == FAR_MESSAGE_GPU_WANT && !initiator)
        return grant(end, &message->gpu_loan);
    far_status status = FAR_OK;
    far_lock(&end->lock);
    if (message->type == FAR_MESSAGE_GPU_OFFER)
        status = take_offer(end, parcel);
    else if (message->type == FAR_MESSAGE_GPU_TAKEN)
        status = note_taken(end, message);
    else if (message->type == FAR_MESSAGE_GPU_FORGET)
        status = take_forget(end, &message->gpu_loan);
    else if (message->type == FAR_MESSAGE_GPU_RETURN)
        note_return(end, &message->gpu_loan);
    else
        status = FAR_FAIL(FAR_ERR_PROTOCOL, "'%s' sent a message of type %" PRIu32, end->name,
                          message->type);
    far_unlock(&end->lock);
    return status;
}

void far_cuda_end_loans(far_end *end)
{
    far_cuda_end *cuda = &end->cuda;
    for (far_chain *node; (node = far_chain_pop(&cuda->imports));) {
        import *self = FAR_CONTAINER(node, import, node);
        self->end = NULL;
        if (!self->forgotten)
            forget(self);
    }
    loan *lent;
    for (size_t position = 0; (lent = far_table_next(&cuda->lent, &position));)
        for (loan *next; lent; lent = next) {
            next = lent->next;
            free(lent);
        }
    if (cuda->lent.count)
        announce_return(end->local);
    far_table_clear(&cuda->imported);
    far_table_clear(&cuda->lent);
    cuda->sluggish = false;
    atomic_store(&cuda->refusals, false);
}
