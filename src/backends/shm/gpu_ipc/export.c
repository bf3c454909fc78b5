/* The exporter's side of sharing GPU memory. */
#include "backends/shm/gpu_ipc/share.h"

#include <farcopy/backend/clock.h>

#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

/* How long deregistering waits for importers to unmap. Freeing memory that is still imported works,
 * but the GPU gets the memory back only once the importer has unmapped it. */
#define RELEASE_TIMEOUT (200 * FAR_MILLISECOND)

/* Exports are scanned periodically, because nothing announces that a program has unmapped memory,
 * and an import would keep that memory from being freed. */
#define REMAP_SCAN_PERIOD (100 * FAR_MILLISECOND)

/* An EXPORT message that a copy thread prepares. */
typedef struct export_job {
    far_task task;
    far_shm *shm;
    /* Cleared on the loop when the endpoint stops. */
    far_shm_endpoint *endpoint;
    far_dlist node;
    far_region_view span;
    uint64_t offset;
    far_shm_packet packet;
} export_job;

/* The caller holds the endpoint's lock. */
static void forget(far_shm_endpoint *endpoint, far_gpu_record *exported)
{
    far_gpu_record_remove(&endpoint->cuda.exported, exported);
    far_dlist_remove(&exported->node);
    free(exported);
}

/* ---- Memory that was unmapped, under the endpoint's lock ---- */

static bool is_remappable(const far_gpu_record *exported)
{
    return exported->span && exported->id & FAR_GPU_SPAN_REMAPPABLE;
}

static uint64_t stamp_of(const far_gpu_span *span)
{
    return far_gpu_stamp(span->view.address, span->view.length);
}

/* Revokes an export whose memory has been unmapped or replaced, and returns whether it did. If the
 * message cannot be sent, the socket is shut down, so that no later message gets through. */
static bool revoke_if_remapped(far_shm_endpoint *endpoint, far_gpu_record *exported)
{
    if (!is_remappable(exported) || stamp_of(exported->span) == exported->stamp)
        return false;
    if (far_gpu_record_send(endpoint, exported, FAR_MESSAGE_GPU_REVOKE_EXPORT, FAR_OK) != FAR_OK)
        (void)shutdown(endpoint->watch.descriptor,
                       SHUT_RDWR); /* the loop then ends the connection */
    forget(endpoint, exported);
    return true;
}

/* Revokes all remapped exports, and returns whether any export is left that could be remapped. */
static bool revoke_remapped(far_shm_endpoint *endpoint)
{
    bool left = false;
    FAR_DLIST_EACH (node, &endpoint->cuda.exports) {
        far_gpu_record *exported = FAR_CONTAINER(node, far_gpu_record, node);
        left |= !revoke_if_remapped(endpoint, exported) && is_remappable(exported);
    }
    return left;
}

static void run_remap_scan(far_task *task)
{
    far_shm_endpoint *endpoint = FAR_CONTAINER(task, far_shm_endpoint, cuda.remap_scan);
    far_lock(&endpoint->lock);
    if (revoke_remapped(endpoint))
        far_loop_defer(endpoint->shm->loop, task, REMAP_SCAN_PERIOD);
    far_unlock(&endpoint->lock);
    if (endpoint->cuda.on_share_change)
        endpoint->cuda.on_share_change(endpoint);
}

far_status far_gpu_ipc_handle_check(far_shm_endpoint *endpoint)
{
    (void)revoke_remapped(endpoint);
    return far_shm_endpoint_send(endpoint,
                                 &(far_shm_packet){.message.type = FAR_MESSAGE_GPU_CHECKED});
}

/* ---- Exports ---- */

/* Returns the record that a message is about, if that record is still pending. The caller holds the
 * endpoint's lock. */
static far_gpu_record *find_pending(far_shm_endpoint *endpoint, const far_gpu_export_info *info)
{
    far_gpu_record *exported =
        far_gpu_record_find(&endpoint->cuda.exported, info->span, info->uuid);
    bool waits = exported && exported->span && exported->serial == info->serial &&
                 exported->state == FAR_SHARE_PENDING;
    return waits ? exported : NULL;
}

static void send_export(far_task *task)
{
    export_job *self = FAR_CONTAINER(task, export_job, task);
    far_gate *resources = &self->shm->cuda.resources;
    far_shm_endpoint *endpoint = self->endpoint;
    if (endpoint) {
        far_lock(&endpoint->lock);
        far_dlist_remove(&self->node);
        far_gpu_record *exported = find_pending(endpoint, &self->packet.message.gpu_export);
        if (exported && !revoke_if_remapped(endpoint, exported)) {
            if (self->packet.message.status != FAR_OK)
                far_gpu_record_finish(endpoint, exported, FAR_ERR_UNSUPPORTED);
            far_gpu_record_note_sent(endpoint, exported,
                                     far_shm_endpoint_send(endpoint, &self->packet));
        }
        far_unlock(&endpoint->lock);
        if (endpoint->cuda.on_share_change)
            endpoint->cuda.on_share_change(endpoint);
    }
    far_shm_packet_close(&self->packet);
    free(self);
    far_gate_leave(resources);
}

/* If the memory has gone meanwhile, so has the record, and the handle that this task gets is
 * dropped. */
static void run_export(far_task *task)
{
    export_job *self = FAR_CONTAINER(task, export_job, task);
    far_shm_message *message = &self->packet.message;
    message->status = far_gpu_export(&self->span, self->offset, &message->gpu_export.handle,
                                     self->packet.descriptors);
    self->packet.descriptor_count = far_gpu_handle_descriptors(&message->gpu_export.handle);
    if (message->status != FAR_OK)
        far_log(FAR_LOG_INFO, "%s", far_last_error());
    task->run = send_export;
    far_loop_defer(self->shm->loop, task, 0);
}

/* The caller holds the endpoint's lock, here and in the functions below, unless they take it. */
static far_status start_export(far_shm_endpoint *endpoint, const far_gpu_record *exported,
                               uint64_t offset)
{
    export_job *self = malloc(sizeof *self);
    if (!self)
        return FAR_FAIL_MEMORY("an export");
    *self = (export_job){.task.run = run_export,
                         .shm = endpoint->shm,
                         .endpoint = endpoint,
                         .span = exported->span->view,
                         .offset = offset,
                         .packet = far_gpu_record_packet(exported, FAR_MESSAGE_GPU_EXPORT, FAR_OK)};
    far_dlist_append(&endpoint->cuda.export_jobs, &self->node);
    /* The gate closes only after the last endpoint has stopped. */
    (void)far_gate_enter(&endpoint->shm->cuda.resources);
    far_task_schedule(endpoint->shm->agent, &self->task);
    return FAR_OK;
}

far_status far_gpu_ipc_export_span(far_shm_endpoint *endpoint, const far_gpu_span *span,
                                   const uint8_t *uuid, far_gpu_record **found)
{
    far_gpu_ipc_endpoint *cuda = &endpoint->cuda;
    if ((*found = far_gpu_record_find(&cuda->exported, span->view.span, uuid)) &&
        !revoke_if_remapped(endpoint, *found))
        return FAR_OK;
    FAR_TRY(far_table_reserve(&cuda->exported, 1));
    far_gpu_record *exported = malloc(sizeof *exported);
    if (!exported)
        return FAR_FAIL_MEMORY("an export");
    *exported = (far_gpu_record){.serial = ++cuda->last_serial, .span = span};
    far_gpu_record_insert(&cuda->exported, exported, span->view.span, uuid);
    far_dlist_append(&cuda->exports, &exported->node);
    if (is_remappable(exported)) {
        exported->stamp = stamp_of(span);
        exported->state = exported->stamp ? FAR_SHARE_PENDING : FAR_SHARE_UNMAPPED;
        if (!cuda->remap_scan.run)
            cuda->remap_scan.run = run_remap_scan;
        far_loop_defer(endpoint->shm->loop, &cuda->remap_scan, REMAP_SCAN_PERIOD);
    }
    far_status status =
        exported->state == FAR_SHARE_PENDING ? start_export(endpoint, exported, 0) : FAR_OK;
    if (status == FAR_OK)
        *found = exported;
    else
        forget(endpoint, exported);
    return status;
}

/* If the old export has to be revoked here, the importer asks again afterwards. */
static far_status answer_export_request(far_shm_endpoint *endpoint, far_region *region,
                                        const far_gpu_export_info *wanted)
{
    far_gpu_record *exported =
        far_gpu_record_find(&endpoint->cuda.exported, wanted->span, wanted->uuid);
    if (exported && revoke_if_remapped(endpoint, exported))
        return FAR_OK;
    FAR_TRY(far_gpu_ipc_export_span(endpoint, *far_region_context(region, endpoint->shm->index),
                                    wanted->uuid, &exported));
    return exported->state == FAR_SHARE_UNMAPPED
               ? far_gpu_record_send(endpoint, exported, FAR_MESSAGE_GPU_EXPORT,
                                     FAR_EXPORT_UNMAPPED)
               : FAR_OK;
}

far_status far_gpu_ipc_handle_export_request(far_shm_endpoint *endpoint,
                                             const far_gpu_export_info *wanted)
{
    far_region *region = NULL;
    far_gpu_record refused = {.id = wanted->span};
    memcpy(refused.uuid, wanted->uuid, FAR_UUID_BYTES);
    far_status status = far_region_authorize(endpoint->shm->agent, wanted->key, FAR_READ, &region);
    far_lock(&endpoint->lock);
    if (status != FAR_OK)
        status = far_gpu_record_send(endpoint, &refused, FAR_MESSAGE_GPU_EXPORT, status);
    else if (!wanted->span || far_region_view_of(region)->span != wanted->span)
        status = far_gpu_record_send(endpoint, &refused, FAR_MESSAGE_GPU_EXPORT, FAR_ERR_MISMATCH);
    else
        status = answer_export_request(endpoint, region, wanted);
    far_unlock(&endpoint->lock);
    if (region)
        far_region_leave(region);
    return status;
}

far_status far_gpu_ipc_handle_imported(far_shm_endpoint *endpoint, const far_shm_message *message)
{
    far_gpu_record *exported = find_pending(endpoint, &message->gpu_export);
    if (!exported || revoke_if_remapped(endpoint, exported))
        return FAR_OK;
    if (message->status == FAR_PENDING)
        return start_export(endpoint, exported, message->gpu_export.handle.offset);
    far_gpu_record_finish(endpoint, exported,
                          message->status == FAR_OK ? FAR_OK : FAR_ERR_UNSUPPORTED);
    return FAR_OK;
}

/* ---- Releases ---- */

static void announce_release(far_shm *shm)
{
    atomic_fetch_add(&shm->cuda.releases, 1);
    far_futex_wake(&shm->cuda.releases, INT32_MAX);
}

void far_gpu_ipc_handle_released(far_shm_endpoint *endpoint, const far_gpu_export_info *info)
{
    far_gpu_record *exported =
        far_gpu_record_find(&endpoint->cuda.exported, info->span, info->uuid);
    if (!exported || exported->span || exported->serial != info->serial)
        return;
    forget(endpoint, exported);
    endpoint->cuda.slow_to_release = false;
    announce_release(endpoint->shm);
}

/* Revokes the exports of a span to one peer, and returns whether their release is worth waiting
 * for. If a message cannot be sent, the import stays until the connection ends. */
static bool revoke_span(far_shm_endpoint *endpoint, uint64_t id, bool late)
{
    far_gpu_record *first = far_table_get(&endpoint->cuda.exported, id);
    for (far_gpu_record *exported = first; exported; exported = exported->next) {
        if (exported->span)
            (void)far_gpu_record_send(endpoint, exported, FAR_MESSAGE_GPU_REVOKE_EXPORT, FAR_OK);
        exported->span = NULL;
    }
    endpoint->cuda.slow_to_release |= first && late;
    return first && !endpoint->cuda.slow_to_release;
}

void far_gpu_ipc_revoke_exports(far_shm *shm, uint64_t span)
{
    uint64_t until = far_now() + RELEASE_TIMEOUT;
    for (bool awaited = true; awaited;) {
        uint32_t releases = atomic_load(&shm->cuda.releases);
        bool late = far_now() >= until;
        awaited = false;
        far_lock(&shm->lock);
        FAR_DLIST_EACH (node, &shm->endpoints) {
            far_shm_endpoint *endpoint = FAR_CONTAINER(node, far_shm_endpoint, node);
            far_lock(&endpoint->lock);
            awaited |= revoke_span(endpoint, span, late);
            far_unlock(&endpoint->lock);
        }
        far_unlock(&shm->lock);
        if (awaited)
            far_futex_wait(&shm->cuda.releases, releases, until);
    }
}

void far_gpu_ipc_stop_exporting(far_shm_endpoint *endpoint)
{
    far_gpu_ipc_endpoint *cuda = &endpoint->cuda;
    if (cuda->remap_scan.run)
        far_loop_cancel(endpoint->shm->loop, &cuda->remap_scan);
    for (far_dlist *node; (node = far_dlist_pop(&cuda->export_jobs));)
        FAR_CONTAINER(node, export_job, node)->endpoint = NULL;
    for (far_dlist *node; (node = far_dlist_pop(&cuda->exports));)
        free(FAR_CONTAINER(node, far_gpu_record, node));
    if (cuda->exported.count)
        announce_release(endpoint->shm);
    far_table_clear(&cuda->exported);
    cuda->slow_to_release = false;
}
