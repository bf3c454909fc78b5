#include "backends/shm/share.h"

#include <farcopy/backend/shared_memory.h>

/* A value in `exported` is twice the serial of the export, plus this flag once the peer has
 * imported the allocation. */
enum { ACKNOWLEDGED = 1 };

/* ---- The exporter ---- */

far_status far_shm_count_region(far_shm *shm, uint64_t allocation)
{
    far_lock(&shm->lock);
    uintptr_t regions = (uintptr_t)far_table_get(&shm->allocations, allocation);
    far_status status = far_table_put(&shm->allocations, allocation, far_pointer(regions + 1));
    far_unlock(&shm->lock);
    return status;
}

/* If the message cannot be sent, the peer's mapping lasts as long as the connection, but holds no
 * pages once the allocation is freed. */
static void revoke_export(far_shm_endpoint *endpoint, uint64_t allocation)
{
    far_shm_packet packet = {
        .message = {.type = FAR_MESSAGE_REVOKE_EXPORT, .export_info.allocation = allocation}};
    far_lock(&endpoint->lock);
    if (far_shm_export_is_acknowledged(endpoint, allocation))
        atomic_store(&endpoint->acknowledged[allocation % FAR_COUNT(endpoint->acknowledged)], 0);
    if (far_table_remove(&endpoint->exported, allocation))
        (void)far_shm_endpoint_send(endpoint, &packet);
    far_unlock(&endpoint->lock);
}

void far_shm_uncount_region(far_shm *shm, uint64_t allocation)
{
    far_lock(&shm->lock);
    uintptr_t regions = (uintptr_t)far_table_get(&shm->allocations, allocation) - 1;
    if (regions) {
        (void)far_table_put(&shm->allocations, allocation, far_pointer(regions)); /* replaces */
    } else {
        far_table_remove(&shm->allocations, allocation);
        FAR_DLIST_EACH (node, &shm->endpoints)
            revoke_export(FAR_CONTAINER(node, far_shm_endpoint, node), allocation);
    }
    far_unlock(&shm->lock);
}

static far_status send_export(far_shm_endpoint *endpoint, far_region *region)
{
    const far_allocation_view *allocation = far_region_allocation(region);
    far_shm_packet packet = {.message.type = FAR_MESSAGE_EXPORT,
                             .descriptor_count = 1,
                             .descriptors = {allocation->descriptor}};
    packet.message.export_info = (far_shm_export_info){.allocation = allocation->id,
                                                       .length = allocation->length,
                                                       .serial = ++endpoint->last_serial};
    FAR_TRY(far_table_reserve(&endpoint->exported, 1));
    FAR_TRY(far_shm_endpoint_send(endpoint, &packet));
    return far_table_put(&endpoint->exported, allocation->id,
                         far_pointer(2 * endpoint->last_serial));
}

far_status far_shm_export(far_shm_endpoint *endpoint, far_region *region)
{
    uint64_t allocation = far_region_view_of(region)->allocation;
    uintptr_t entry = (uintptr_t)far_table_get(&endpoint->exported, allocation);
    if (!entry)
        FAR_TRY(send_export(endpoint, region));
    if (!(entry & ACKNOWLEDGED))
        return FAR_PENDING;
    atomic_store(&endpoint->acknowledged[allocation % FAR_COUNT(endpoint->acknowledged)],
                 allocation);
    return FAR_OK;
}

void far_shm_handle_imported(far_shm_endpoint *endpoint, const far_shm_message *message)
{
    const far_shm_export_info *export_info = &message->export_info;
    uintptr_t entry = (uintptr_t)far_table_get(&endpoint->exported, export_info->allocation);
    if (!entry || entry != 2 * export_info->serial)
        return;
    if (message->status == FAR_OK)
        (void)far_table_put(&endpoint->exported, export_info->allocation,
                            far_pointer(entry + ACKNOWLEDGED)); /* replaces */
    else
        far_table_remove(&endpoint->exported, export_info->allocation);
}

far_status far_shm_handle_export_request(far_shm_endpoint *endpoint,
                                         const far_shm_export_info *wanted)
{
    far_region *region = NULL;
    far_status status = far_region_authorize(endpoint->shm->agent, wanted->key, FAR_READ, &region);
    far_lock(&endpoint->lock);
    if (status == FAR_OK) {
        uint64_t allocation = far_region_view_of(region)->allocation;
        status = allocation && allocation == wanted->allocation ? send_export(endpoint, region)
                                                                : FAR_ERR_MISMATCH;
        far_region_leave(region);
    }
    if (status != FAR_OK) {
        far_shm_packet refusal = {.message = {FAR_MESSAGE_EXPORT, status, .export_info = *wanted}};
        status = far_shm_endpoint_send(endpoint, &refusal);
    }
    far_unlock(&endpoint->lock);
    return status;
}

/* ---- The importer ---- */

static void run_drop(far_task *task)
{
    far_shm_mapping_drop(FAR_CONTAINER(task, far_shm_mapping, dropping));
}

/* Unmapping takes time for each page, and removing the last mapping of a dead peer's memory frees
 * all of that memory. So the loop leaves unmapping to a copy thread. */
static void drop_off_loop(const far_shm_endpoint *endpoint, far_shm_mapping *mapping)
{
    if (!mapping)
        return;
    mapping->dropping.run = run_drop;
    far_task_schedule(endpoint->shm->agent, &mapping->dropping);
}

far_status far_shm_handle_export(far_shm_endpoint *endpoint, const far_shm_packet *packet)
{
    const far_shm_export_info *export_info = &packet->message.export_info;
    if (far_table_get(&endpoint->imported, export_info->allocation))
        return FAR_OK;
    if (packet->descriptor_count != 1)
        return FAR_FAIL(FAR_ERR_LIMIT, "no descriptor is free for an allocation of '%s'",
                        endpoint->name);
    void *address = NULL;
    far_shm_mapping *mapping = NULL;
    FAR_TRY(far_shared_map(packet->descriptors[0], export_info->length, false, &address));
    FAR_TRY(far_shm_mapping_adopt(address, export_info->length, &mapping));
    far_write_lock(&endpoint->use);
    far_status status = far_table_put(&endpoint->imported, export_info->allocation, mapping);
    far_write_unlock(&endpoint->use);
    if (status != FAR_OK)
        far_shm_mapping_drop(mapping);
    return status;
}

void far_shm_handle_revoke_export(far_shm_endpoint *endpoint, uint64_t allocation)
{
    far_write_lock(&endpoint->use);
    far_shm_mapping *mapping = far_table_remove(&endpoint->imported, allocation);
    far_write_unlock(&endpoint->use);
    far_gpu_ipc_remove_alias(endpoint, allocation);
    drop_off_loop(endpoint, mapping);
}

far_status far_shm_import_locate(const far_shm_endpoint *endpoint, const far_region_view *region,
                                 uint64_t *address)
{
    const far_shm_mapping *mapping = far_table_get(&endpoint->imported, region->allocation);
    if (!mapping)
        return FAR_PENDING;
    if (!far_within(region->allocation_offset, region->length, mapping->length))
        return FAR_FAIL(FAR_ERR_PROTOCOL, "a region of '%s' reaches beyond its allocation",
                        endpoint->name);
    *address = (uintptr_t)mapping->address + region->allocation_offset;
    return FAR_OK;
}

void far_shm_stop_sharing(far_shm_endpoint *endpoint)
{
    far_shm_mapping *mapping;
    for (size_t position = 0; (mapping = far_table_next(&endpoint->imported, &position));)
        drop_off_loop(endpoint, mapping);
    far_table_clear(&endpoint->imported);
    far_table_clear(&endpoint->exported);
    for (size_t i = 0; i < FAR_COUNT(endpoint->acknowledged); i++)
        atomic_store_explicit(&endpoint->acknowledged[i], 0, memory_order_relaxed);
}
