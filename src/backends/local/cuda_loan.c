#include "backends/local/cuda_loan.h"

#include <string.h>

/* ---- Records ---- */

far_gpu_record *far_gpu_record_find(const far_table *table, uint64_t id, const uint8_t *uuid)
{
    far_gpu_record *found = far_table_get(table, id);
    while (found && memcmp(found->uuid, uuid, FAR_UUID_BYTES) != 0)
        found = found->next;
    return found;
}

void far_gpu_record_insert(far_table *table, far_gpu_record *added, uint64_t id,
                           const uint8_t *uuid)
{
    added->next = far_table_get(table, id);
    added->id = id;
    memcpy(added->uuid, uuid, FAR_UUID_BYTES);
    (void)far_table_put(table, id, added);
}

void far_gpu_record_withdraw(far_table *table, far_gpu_record *gone)
{
    far_gpu_record *before = far_table_get(table, gone->id);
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

far_parcel far_gpu_record_parcel(const far_gpu_record *about, far_message_type type,
                                 far_status status)
{
    far_parcel parcel = {.message = {type, status, .gpu_loan.span = about->id}};
    parcel.message.gpu_loan.serial = about->serial;
    memcpy(parcel.message.gpu_loan.uuid, about->uuid, FAR_UUID_BYTES);
    return parcel;
}

far_status far_gpu_record_tell(far_end *end, const far_gpu_record *about, far_message_type type,
                               far_status status)
{
    far_parcel parcel = far_gpu_record_parcel(about, type, status);
    return far_end_send(end, &parcel);
}

void far_gpu_record_settle(far_end *end, far_gpu_record *settled, far_status status)
{
    settled->standing = status == FAR_OK ? FAR_LOAN_WHOLE : FAR_LOAN_REFUSED;
    if (status != FAR_OK)
        atomic_store(&end->cuda.refusals, true);
}

void far_gpu_record_note_sent(far_end *end, far_gpu_record *about, far_status status)
{
    if (status != FAR_OK && status != FAR_ERR_PEER_LOST && status != FAR_ERR_REVOKED)
        far_gpu_record_settle(end, about, status);
}

/* ---- Both sides ---- */

/* Shares each source for each destination's GPU. For a destination in host memory, the source's own
 * GPU does the copy. An importer passes the time of its post, and an exporter passes null. */
static far_status arrange(far_end *end, const far_region_table *sources,
                          const far_region_table *destinations, const uint64_t *posted_at)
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
            const uint8_t *uuid = (to->kind == FAR_KIND_GPU ? to : from)->uuid;
            far_gpu_record *found = NULL;
            if (posted_at)
                FAR_TRY(far_cuda_borrow_span(end, from, uuid, *posted_at, &found));
            else
                FAR_TRY(far_cuda_lend_span(
                    end, *far_region_context(sources->regions[s], end->local->index), uuid,
                    &found));
            if (found->standing == FAR_LOAN_REFUSED)
                return FAR_REQUEST_DENIED;
            if (found->standing == FAR_LOAN_UNMAPPED)
                return far_gpu_explain_unmapped(from->address);
            if (found->standing == FAR_LOAN_UNDER_WAY)
                status = FAR_PENDING;
        }
    }
    return status;
}

far_status far_cuda_lend(far_end *end, const far_region_table *entered,
                         const far_region_table *destinations)
{
    return arrange(end, entered, destinations, NULL);
}

far_status far_cuda_borrow(far_end *end, const far_region_table *sources,
                           const far_region_table *destinations, uint64_t posted_at)
{
    return arrange(end, sources, destinations, &posted_at);
}

bool far_cuda_is_refused(far_end *end, far_chunk_kind kind, const far_side *sources)
{
    const far_table *loans = kind == FAR_CHUNK_READ ? &end->cuda.imported : &end->cuda.lent;
    bool refused = false;
    if (!atomic_load(&end->cuda.refusals))
        return false;
    far_lock(&end->lock);
    for (size_t i = 0; i < sources->count && !refused; i++)
        for (const far_gpu_record *each =
                 far_table_get(loans, far_region_view_of(sources->regions[i])->span);
             each; each = each->next)
            refused |= each->standing == FAR_LOAN_REFUSED;
    far_unlock(&end->lock);
    return refused;
}

static far_status handle_locked(far_end *end, const far_parcel *parcel)
{
    const far_message *message = &parcel->message;
    switch (message->type) {
    case FAR_MESSAGE_GPU_OFFER:
        return far_cuda_take_offer(end, parcel);
    case FAR_MESSAGE_GPU_TAKEN:
        return far_cuda_take_taken(end, message);
    case FAR_MESSAGE_GPU_FORGET:
        return far_cuda_take_forget(end, &message->gpu_loan);
    case FAR_MESSAGE_GPU_RETURN:
        far_cuda_take_return(end, &message->gpu_loan);
        return FAR_OK;
    case FAR_MESSAGE_GPU_CHECK:
        return far_cuda_take_check(end);
    case FAR_MESSAGE_GPU_CHECKED:
        return far_cuda_take_checked(end);
    default:
        return FAR_FAIL(FAR_ERR_PROTOCOL, "'%s' sent a message of type %" PRIu32, end->name,
                        message->type);
    }
}

far_status far_cuda_handle(far_end *end, const far_parcel *parcel)
{
    bool initiator = end->cuda.settled;
    if (parcel->message.type == FAR_MESSAGE_GPU_WANT && !initiator)
        return far_cuda_take_want(end, &parcel->message.gpu_loan);
    far_lock(&end->lock);
    far_status status = handle_locked(end, parcel);
    far_unlock(&end->lock);
    return status;
}

void far_cuda_end_loans(far_end *end)
{
    far_cuda_stop_borrowing(end);
    far_cuda_stop_lending(end);
    atomic_store(&end->cuda.refusals, false);
}
