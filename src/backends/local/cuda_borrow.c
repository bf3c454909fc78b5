/* The importer's side of sharing GPU memory. */
#include "backends/local/cuda_loan.h"
#include "base/clock.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#define RETRY_PAUSE FAR_MILLISECOND

typedef struct import {
    far_holding holding;
    far_gpu_record loan;
    /* As in far_gpu_end. It is known from the import's first use on. */
    int home;
    bool placed;
    /* Only `task` may touch the mapping until the import is ready. */
    far_gpu_import mapping;

    /* Cleared on the loop when the endpoint stops. */
    far_end *end;
    far_chain node;
    atomic_bool forgotten;
    uint64_t asked_at;

    /* These fields describe the export that is being opened. `task` holds a reference meanwhile. */
    far_task task;
    bool opening;
    far_gpu_handle handle;
    size_t descriptor_count;
    int descriptors[FAR_GPU_LINKS];
    far_status outcome;
} import;

/* ---- Opening and closing ---- */

static import *import_of(far_gpu_record *record)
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
        (void)far_gpu_record_tell(end, &self->loan, FAR_MESSAGE_GPU_RETURN,
                                  FAR_OK); /* the exporter's wait is bounded */
        far_chain_remove(&self->node);
        far_unlock(&end->lock);
    }
    far_holding_free(&self->holding);
}

static void close_import(far_task *task)
{
    import *self = FAR_CONTAINER(task, import, holding.task);
    far_gpu_import_close(&self->mapping);
    if (self->loan.standing == FAR_LOAN_WHOLE)
        atomic_fetch_sub(&self->holding.local->cuda.unclosed, 1);
    go_on_loop(self, task, report_closed, 0);
}

/* The caller holds the endpoint's lock. */
static void forget(import *self)
{
    self->forgotten = true;
    if (self->loan.standing == FAR_LOAN_WHOLE)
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
        far_parcel parcel =
            far_gpu_record_parcel(&self->loan, FAR_MESSAGE_GPU_TAKEN, self->outcome);
        parcel.message.gpu_loan.handle.offset = self->mapping.mapped;
        far_lock(&end->lock);
        far_status sent = far_end_send(end, &parcel);
        if (self->outcome != FAR_PENDING || sent != FAR_OK)
            far_gpu_record_settle(end, &self->loan, self->outcome);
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

/* ---- Under the endpoint's lock ---- */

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
    far_gpu_record_insert(&end->cuda.imported, &self->loan, id, uuid);
    *added = self;
    return FAR_OK;
}

far_status far_cuda_borrow_span(far_end *end, const far_region_view *source, const uint8_t *uuid,
                                uint64_t posted_at, far_gpu_record **found)
{
    import *self = import_of(*found = far_gpu_record_find(&end->cuda.imported, source->span, uuid));
    if (self && (self->loan.standing != FAR_LOAN_UNMAPPED || self->asked_at >= posted_at))
        return FAR_OK;
    if (!self)
        FAR_TRY(add_import(end, source->span, uuid, &self));
    *found = &self->loan;
    self->loan.standing = FAR_LOAN_UNDER_WAY;
    self->asked_at = far_now();
    far_parcel want = far_gpu_record_parcel(*found, FAR_MESSAGE_GPU_WANT, FAR_OK);
    want.message.gpu_loan.key = source->key;
    far_status status = far_end_send(end, &want);
    far_gpu_record_note_sent(end, *found, status);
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
    return self->descriptor_count == far_gpu_handle_descriptors(&self->handle);
}

far_status far_cuda_take_offer(far_end *end, const far_parcel *parcel)
{
    const far_gpu_loan *terms = &parcel->message.gpu_loan;
    import *self = import_of(far_gpu_record_find(&end->cuda.imported, terms->span, terms->uuid));
    if (!self)
        FAR_TRY(add_import(end, terms->span, terms->uuid, &self));
    if (self->opening || self->loan.standing == FAR_LOAN_WHOLE)
        return FAR_FAIL(FAR_ERR_PROTOCOL, "'%s' has offered GPU memory twice", end->name);
    self->loan.serial = terms->serial;
    if (parcel->message.status == FAR_OFFER_UNMAPPED) {
        self->loan.standing = FAR_LOAN_UNMAPPED;
        return FAR_OK;
    }
    if (parcel->message.status == FAR_ERR_STALE) {
        far_gpu_record_withdraw(&end->cuda.imported, &self->loan);
        forget(self);
        return FAR_OK;
    }
    if (parcel->message.status != FAR_OK) {
        far_gpu_record_settle(end, &self->loan, FAR_ERR_UNSUPPORTED);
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

far_status far_cuda_take_forget(far_end *end, const far_gpu_loan *terms)
{
    far_gpu_record *record = far_gpu_record_find(&end->cuda.imported, terms->span, terms->uuid);
    if (!record) {
        far_parcel answer = {.message = {FAR_MESSAGE_GPU_RETURN, .gpu_loan = *terms}};
        return far_end_send(end, &answer);
    }
    record->serial = terms->serial;
    far_gpu_record_withdraw(&end->cuda.imported, record);
    forget(import_of(record));
    return FAR_OK;
}

far_holding *far_cuda_import(far_end *end, const far_region_view *region, const uint8_t *uuid,
                             far_gpu_end *place)
{
    import *self = import_of(far_gpu_record_find(&end->cuda.imported, region->span, uuid));
    if (!self || self->loan.standing != FAR_LOAN_WHOLE)
        return NULL;
    if (!self->placed && far_gpu_find(region->uuid, &self->home) != FAR_OK)
        self->home = FAR_GPU_UNSEEN;
    self->placed = true;
    *place = far_gpu_end_of_import(&self->mapping, region, self->home);
    far_refs_hold(&self->holding.refs);
    return &self->holding;
}

bool far_cuda_import_is_forgotten(const far_holding *holding)
{
    return FAR_CONTAINER(holding, import, holding)->forgotten;
}

/* Sends a check if one is wanted and none is in flight. A check that was sent earlier does not
 * count, since the owner may have made it before the caller's post. */
static far_status send_check(far_end *end)
{
    far_cuda_end *cuda = &end->cuda;
    if (cuda->checks_sent == cuda->checks_wanted || cuda->checks_sent > cuda->checks_answered)
        return FAR_OK;
    FAR_TRY(far_end_send(end, &(far_parcel){.message.type = FAR_MESSAGE_GPU_CHECK}));
    cuda->checks_sent++;
    return FAR_OK;
}

far_status far_cuda_ask_check(far_end *end, uint64_t *check)
{
    *check = end->cuda.checks_wanted = end->cuda.checks_sent + 1;
    return send_check(end);
}

far_status far_cuda_take_checked(far_end *end)
{
    atomic_store(&end->cuda.checks_answered, end->cuda.checks_sent);
    return send_check(end);
}

void far_cuda_stop_borrowing(far_end *end)
{
    far_cuda_end *cuda = &end->cuda;
    for (far_chain *node; (node = far_chain_pop(&cuda->imports));) {
        import *self = FAR_CONTAINER(node, import, node);
        self->end = NULL;
        if (!self->forgotten)
            forget(self);
    }
    far_table_clear(&cuda->imported);
    cuda->checks_answered = cuda->checks_wanted = cuda->checks_sent;
}
