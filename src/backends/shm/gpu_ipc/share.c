#include "backends/shm/gpu_ipc/share.h"

#include <string.h>

/* ---- Records ---- */

far_gpu_record *far_gpu_record_find(const far_table *table, uint64_t id, const uint8_t *uuid)
{
    far_gpu_record *found = far_table_get(table, id);
    while (found && memcmp(found->uuid, uuid, FAR_UUID_BYTES) != 0)
        found = found->next;
    return found;
}

void far_gpu_record_insert(far_table *table, far_gpu_record *record, uint64_t id,
                           const uint8_t *uuid)
{
    record->next = far_table_get(table, id);
    record->id = id;
    memcpy(record->uuid, uuid, FAR_UUID_BYTES);
    (void)far_table_put(table, id, record);
}

void far_gpu_record_remove(far_table *table, far_gpu_record *record)
{
    far_gpu_record *before = far_table_get(table, record->id);
    if (before != record) {
        while (before->next != record)
            before = before->next;
        before->next = record->next;
    } else if (record->next) {
        (void)far_table_put(table, record->id, record->next); /* replaces */
    } else {
        far_table_remove(table, record->id);
    }
}

far_shm_packet far_gpu_record_packet(const far_gpu_record *record, far_shm_message_type type,
                                     far_status status)
{
    far_shm_packet packet = {.message = {type, status, .gpu_export.span = record->id}};
    packet.message.gpu_export.serial = record->serial;
    memcpy(packet.message.gpu_export.uuid, record->uuid, FAR_UUID_BYTES);
    return packet;
}

far_status far_gpu_record_send(far_shm_endpoint *endpoint, const far_gpu_record *record,
                               far_shm_message_type type, far_status status)
{
    far_shm_packet packet = far_gpu_record_packet(record, type, status);
    return far_shm_endpoint_send(endpoint, &packet);
}

void far_gpu_record_finish(far_shm_endpoint *endpoint, far_gpu_record *record, far_status status)
{
    record->state = status == FAR_OK ? FAR_SHARE_READY : FAR_SHARE_REFUSED;
    if (status != FAR_OK)
        atomic_store(&endpoint->cuda.refusals, true);
}

void far_gpu_record_note_sent(far_shm_endpoint *endpoint, far_gpu_record *record, far_status status)
{
    if (status != FAR_OK && status != FAR_ERR_PEER_LOST && status != FAR_ERR_REVOKED)
        far_gpu_record_finish(endpoint, record, status);
}

/* ---- Both sides ---- */

/* For a destination in host memory, the source's own GPU does the copy. */
far_status far_gpu_ipc_share_sources(far_shm_endpoint *endpoint, const far_chunk *chunk,
                                     const far_batch *batch)
{
    bool read = chunk->kind == FAR_CHUNK_READ;
    const far_region_table *sources = read ? &batch->remote : &batch->local;
    const far_region_table *destinations = read ? &batch->local : &batch->remote;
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
            if (read)
                FAR_TRY(far_gpu_ipc_import_span(endpoint, from, uuid, far_chunk_posted_at(chunk),
                                                &found));
            else
                FAR_TRY(far_gpu_ipc_export_span(
                    endpoint, *far_region_context(sources->regions[s], endpoint->shm->index), uuid,
                    &found));
            if (found->state == FAR_SHARE_REFUSED)
                return FAR_REQUEST_DENIED;
            if (found->state == FAR_SHARE_UNMAPPED)
                return far_gpu_explain_unmapped(from->address);
            if (found->state == FAR_SHARE_PENDING)
                status = FAR_PENDING;
        }
    }
    return status;
}

bool far_gpu_ipc_is_refused(far_shm_endpoint *endpoint, far_chunk_kind kind,
                            const far_side *sources)
{
    const far_table *records =
        kind == FAR_CHUNK_READ ? &endpoint->cuda.imported : &endpoint->cuda.exported;
    bool refused = false;
    if (!atomic_load(&endpoint->cuda.refusals))
        return false;
    far_lock(&endpoint->lock);
    for (size_t i = 0; i < sources->count && !refused; i++)
        for (const far_gpu_record *each =
                 far_table_get(records, far_region_view_of(sources->regions[i])->span);
             each; each = each->next)
            refused |= each->state == FAR_SHARE_REFUSED;
    far_unlock(&endpoint->lock);
    return refused;
}

static far_status handle_locked(far_shm_endpoint *endpoint, far_shm_packet *packet)
{
    const far_shm_message *message = &packet->message;
    switch (message->type) {
    case FAR_MESSAGE_GPU_EXPORT:
        return far_gpu_ipc_handle_export(endpoint, packet);
    case FAR_MESSAGE_GPU_IMPORTED:
        return far_gpu_ipc_handle_imported(endpoint, message);
    case FAR_MESSAGE_GPU_REVOKE_EXPORT:
        return far_gpu_ipc_handle_revoke_export(endpoint, &message->gpu_export);
    case FAR_MESSAGE_GPU_RELEASED:
        far_gpu_ipc_handle_released(endpoint, &message->gpu_export);
        return FAR_OK;
    case FAR_MESSAGE_GPU_CHECK:
        return far_gpu_ipc_handle_check(endpoint);
    case FAR_MESSAGE_GPU_CHECKED:
        return far_gpu_ipc_handle_checked(endpoint);
    default:
        return FAR_FAIL(FAR_ERR_PROTOCOL, "'%s' sent a message of type %" PRIu32, endpoint->name,
                        message->type);
    }
}

far_status far_gpu_ipc_handle(far_shm_endpoint *endpoint, far_shm_packet *packet)
{
    bool initiator = endpoint->cuda.on_share_change;
    if (packet->message.type == FAR_MESSAGE_GPU_EXPORT_REQUEST && !initiator)
        return far_gpu_ipc_handle_export_request(endpoint, &packet->message.gpu_export);
    far_lock(&endpoint->lock);
    far_status status = handle_locked(endpoint, packet);
    far_unlock(&endpoint->lock);
    return status;
}
