#include "backends/local/share.h"

#include "core/region.h"
#include "memory/allocation.h"
#include "memory/shared.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>

struct far_mapping {
    /* One for the endpoint, and one for each mapped window. */
    far_refs refs;
    void *address;
    uint64_t length;
    far_task dropping;
};

/* A value in `exported` is twice the serial of the export, plus this flag once the peer has
 * imported the allocation. */
enum { TAKEN = 1 };

/* ---- The exporter ---- */

far_status far_share_count_region(far_local *local, uint64_t allocation)
{
    far_lock(&local->lock);
    uintptr_t regions = (uintptr_t)far_table_get(&local->allocations, allocation);
    far_status status = far_table_put(&local->allocations, allocation, far_pointer(regions + 1));
    far_unlock(&local->lock);
    return status;
}

/* If the message cannot be sent, the peer's mapping lasts as long as the connection, but holds no
 * pages once the allocation is freed. */
static void call_in(far_end *end, uint64_t allocation)
{
    far_parcel parcel = {.message = {.type = FAR_MESSAGE_FORGET, .loan.allocation = allocation}};
    far_lock(&end->lock);
    if (far_share_is_taken(end, allocation))
        atomic_store(&end->taken[allocation % FAR_COUNT(end->taken)], 0);
    if (far_table_remove(&end->lent, allocation))
        (void)far_end_send(end, &parcel);
    far_unlock(&end->lock);
}

void far_share_discount_region(far_local *local, uint64_t allocation)
{
    far_lock(&local->lock);
    uintptr_t regions = (uintptr_t)far_table_get(&local->allocations, allocation) - 1;
    if (regions) {
        (void)far_table_put(&local->allocations, allocation, far_pointer(regions)); /* replaces */
    } else {
        far_table_remove(&local->allocations, allocation);
        FAR_CHAIN_EACH (node, &local->ends)
            call_in(FAR_CONTAINER(node, far_end, node), allocation);
    }
    far_unlock(&local->lock);
}

static far_status offer(far_end *end, far_region *region)
{
    const far_allocation *allocation = far_region_owned(region);
    far_parcel parcel = {.message.type = FAR_MESSAGE_OFFER,
                         .descriptor_count = 1,
                         .descriptors = {allocation->descriptor}};
    parcel.message.loan = (far_loan){
        .allocation = allocation->id, .length = allocation->length, .serial = ++end->last_serial};
    FAR_TRY(far_table_reserve(&end->lent, 1));
    FAR_TRY(far_end_send(end, &parcel));
    return far_table_put(&end->lent, allocation->id, far_pointer(2 * end->last_serial));
}

far_status far_share_lend(far_end *end, far_region *region)
{
    uint64_t allocation = far_region_view_of(region)->allocation;
    uintptr_t entry = (uintptr_t)far_table_get(&end->lent, allocation);
    if (!entry)
        FAR_TRY(offer(end, region));
    if (!(entry & TAKEN))
        return FAR_PENDING;
    atomic_store(&end->taken[allocation % FAR_COUNT(end->taken)], allocation);
    return FAR_OK;
}

void far_share_note_taken(far_end *end, const far_message *message)
{
    const far_loan *loan = &message->loan;
    uintptr_t entry = (uintptr_t)far_table_get(&end->lent, loan->allocation);
    if (!entry || entry != 2 * loan->serial)
        return;
    if (message->status == FAR_OK)
        (void)far_table_put(&end->lent, loan->allocation,
                            far_pointer(entry + TAKEN)); /* replaces */
    else
        far_table_remove(&end->lent, loan->allocation);
}

far_status far_share_grant(far_end *end, const far_loan *wanted)
{
    far_region *region = NULL;
    far_status status = far_region_admit(end->local->agent, wanted->key, FAR_READ, &region);
    far_lock(&end->lock);
    if (status == FAR_OK) {
        uint64_t allocation = far_region_view_of(region)->allocation;
        status =
            allocation && allocation == wanted->allocation ? offer(end, region) : FAR_ERR_MISMATCH;
        far_region_leave(region);
    }
    if (status != FAR_OK) {
        far_parcel refusal = {.message = {FAR_MESSAGE_OFFER, status, .loan = *wanted}};
        status = far_end_send(end, &refusal);
    }
    far_unlock(&end->lock);
    return status;
}

/* ---- The importer ---- */

void far_share_drop(far_mapping *mapping)
{
    if (!mapping || !far_refs_drop(&mapping->refs))
        return;
    far_shared_unmap(mapping->address, mapping->length);
    free(mapping);
}

static void run_drop(far_task *task)
{
    far_share_drop(FAR_CONTAINER(task, far_mapping, dropping));
}

/* Unmapping takes time for each page, and removing the last mapping of a dead peer's memory frees
 * all of that memory. So the loop leaves unmapping to a copy thread. */
static void drop_off_loop(const far_end *end, far_mapping *mapping)
{
    if (!mapping)
        return;
    mapping->dropping.run = run_drop;
    far_task_schedule(end->local->agent, &mapping->dropping);
}

far_status far_share_borrow(far_end *end, const far_parcel *offer)
{
    const far_loan *loan = &offer->message.loan;
    if (far_table_get(&end->borrowed, loan->allocation))
        return FAR_OK;
    if (offer->descriptor_count != 1)
        return FAR_FAIL(FAR_ERR_LIMIT, "no descriptor is free for an allocation of '%s'",
                        end->name);
    far_mapping *mapping = calloc(1, sizeof *mapping);
    if (!mapping)
        return FAR_FAIL_MEMORY("a mapping");
    mapping->refs = 1;
    mapping->length = loan->length;
    far_status status =
        far_shared_map(offer->descriptors[0], loan->length, false, &mapping->address);
    if (status == FAR_OK) {
        far_write_lock(&end->use);
        status = far_table_put(&end->borrowed, loan->allocation, mapping);
        far_write_unlock(&end->use);
    }
    if (status != FAR_OK)
        far_share_drop(mapping);
    return status;
}

void far_share_forget(far_end *end, uint64_t allocation)
{
    far_write_lock(&end->use);
    far_mapping *mapping = far_table_remove(&end->borrowed, allocation);
    far_write_unlock(&end->use);
    far_cuda_forget_alias(end, allocation);
    drop_off_loop(end, mapping);
}

far_status far_share_find(const far_end *end, uint64_t allocation, void **address, uint64_t *length)
{
    const far_mapping *mapping = far_table_get(&end->borrowed, allocation);
    if (!mapping)
        return FAR_PENDING;
    *address = mapping->address;
    *length = mapping->length;
    return FAR_OK;
}

far_status far_share_locate(const far_end *end, const far_region_view *region, uint64_t *address)
{
    const far_mapping *mapping = far_table_get(&end->borrowed, region->allocation);
    if (!mapping)
        return FAR_PENDING;
    if (!far_within(region->allocation_offset, region->length, mapping->length))
        return FAR_FAIL(FAR_ERR_PROTOCOL, "a region of '%s' reaches beyond its allocation",
                        end->name);
    *address = (uintptr_t)mapping->address + region->allocation_offset;
    return FAR_OK;
}

far_status far_share_hold_writable(const far_end *end, uint64_t allocation, far_mapping **held)
{
    far_mapping *mapping = far_table_get(&end->borrowed, allocation);
    if (mprotect(mapping->address, mapping->length, PROT_READ | PROT_WRITE) != 0)
        return far_fail_errno(errno, "cannot open an allocation of '%s' to stores", end->name);
    far_refs_hold(&mapping->refs);
    *held = mapping;
    return FAR_OK;
}

void far_share_end_all(far_end *end)
{
    far_mapping *mapping;
    for (size_t position = 0; (mapping = far_table_next(&end->borrowed, &position));)
        drop_off_loop(end, mapping);
    far_table_clear(&end->borrowed);
    far_table_clear(&end->lent);
    for (size_t i = 0; i < FAR_COUNT(end->taken); i++)
        atomic_store_explicit(&end->taken[i], 0, memory_order_relaxed);
}
