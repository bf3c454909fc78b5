/* The importer's side of sharing GPU memory. */
#include "backends/shm/gpu_ipc/share.h"

#include <farcopy/backend/clock.h>

#include <stdlib.h>

#define RETRY_PAUSE FAR_MILLISECOND

typedef struct import {
    far_gpu_resource resource;
    far_gpu_record record;
    /* As in far_gpu_region. It is known from the import's first use on. */
    int home;
    bool placed;
    /* Only `task` may touch the mapping until the import is ready. */
    far_gpu_import mapping;

    /* Cleared on the loop when the endpoint stops. */
    far_shm_endpoint *endpoint;
    atomic_bool revoked;
    uint64_t asked_at;

    /* These fields describe the export that is being opened. `task` holds a reference meanwhile. */
    far_task task;
    bool opening;
    far_shm_packet offer;
    far_status outcome;
} import;

/* ---- Opening and closing ---- */

static import *import_of(far_gpu_record *record)
{
    return record ? FAR_CONTAINER(record, import, record) : NULL;
}

static void go_on_loop(import *self, far_task *task, void (*run)(far_task *task), uint64_t delay)
{
    task->run = run;
    far_loop_defer(self->resource.shm->loop, task, delay);
}

static void report_closed(far_task *task)
{
    import *self = FAR_CONTAINER(task, import, resource.task);
    far_shm_endpoint *endpoint = self->endpoint;
    if (endpoint) {
        far_lock(&endpoint->lock);
        (void)far_gpu_record_send(endpoint, &self->record, FAR_MESSAGE_GPU_RELEASED,
                                  FAR_OK); /* the exporter's wait is bounded */
        far_dlist_remove(&self->record.node);
        far_unlock(&endpoint->lock);
    }
    far_gpu_resource_free(&self->resource);
}

static void close_import(far_task *task)
{
    import *self = FAR_CONTAINER(task, import, resource.task);
    far_gpu_import_close(&self->mapping);
    if (self->record.state == FAR_SHARE_READY)
        atomic_fetch_sub(&self->resource.shm->cuda.pending_unmaps, 1);
    go_on_loop(self, task, report_closed, 0);
}

/* The caller holds the endpoint's lock. */
static void revoke_import(import *self)
{
    self->revoked = true;
    if (self->record.state == FAR_SHARE_READY)
        atomic_fetch_add(&self->resource.shm->cuda.pending_unmaps, 1);
    far_gpu_resource_drop(&self->resource);
}

static void report_opened(far_task *task)
{
    import *self = FAR_CONTAINER(task, import, task);
    far_shm_endpoint *endpoint = self->revoked ? NULL : self->endpoint;
    far_shm_packet_close(&self->offer);
    self->opening = false;
    if (endpoint) {
        far_shm_packet packet =
            far_gpu_record_packet(&self->record, FAR_MESSAGE_GPU_IMPORTED, self->outcome);
        packet.message.gpu_export.handle.offset = self->mapping.mapped;
        far_lock(&endpoint->lock);
        far_status sent = far_shm_endpoint_send(endpoint, &packet);
        if (self->outcome != FAR_PENDING || sent != FAR_OK)
            far_gpu_record_finish(endpoint, &self->record, self->outcome);
        far_unlock(&endpoint->lock);
        if (endpoint->cuda.on_share_change)
            endpoint->cuda.on_share_change(endpoint);
    }
    far_gpu_resource_drop(&self->resource);
}

static void start_opening(far_task *task);

static void open_import(far_task *task)
{
    import *self = FAR_CONTAINER(task, import, task);
    bool unmaps_pending = atomic_load(&self->resource.shm->cuda.pending_unmaps) > 0;
    far_status status = far_gpu_find(self->record.uuid, &self->mapping.device);
    if (status == FAR_OK)
        status = far_gpu_import_extend(&self->mapping, &self->offer.message.gpu_export.handle,
                                       self->offer.descriptors);
    if (status == FAR_ERR_BUSY && unmaps_pending) {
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
    far_task_schedule(FAR_CONTAINER(task, import, task)->resource.shm->agent, task);
}

/* ---- Under the endpoint's lock ---- */

static far_status add_import(far_shm_endpoint *endpoint, uint64_t id, const uint8_t *uuid,
                             import **added)
{
    FAR_TRY(far_table_reserve(&endpoint->cuda.imported, 1));
    import *self = calloc(1, sizeof *self);
    if (!self)
        return FAR_FAIL_MEMORY("an import");
    far_gpu_resource_init(&self->resource, endpoint->shm, close_import);
    self->endpoint = endpoint;
    far_dlist_append(&endpoint->cuda.imports, &self->record.node);
    far_gpu_record_insert(&endpoint->cuda.imported, &self->record, id, uuid);
    *added = self;
    return FAR_OK;
}

far_status far_gpu_ipc_import_span(far_shm_endpoint *endpoint, const far_region_view *source,
                                   const uint8_t *uuid, uint64_t posted_at, far_gpu_record **found)
{
    import *self =
        import_of(*found = far_gpu_record_find(&endpoint->cuda.imported, source->span, uuid));
    if (self && (self->record.state != FAR_SHARE_UNMAPPED || self->asked_at >= posted_at))
        return FAR_OK;
    if (!self)
        FAR_TRY(add_import(endpoint, source->span, uuid, &self));
    *found = &self->record;
    self->record.state = FAR_SHARE_PENDING;
    self->asked_at = far_now();
    far_shm_packet packet = far_gpu_record_packet(*found, FAR_MESSAGE_GPU_EXPORT_REQUEST, FAR_OK);
    packet.message.gpu_export.key = source->key;
    far_status status = far_shm_endpoint_send(endpoint, &packet);
    far_gpu_record_note_sent(endpoint, *found, status);
    return status;
}

far_status far_gpu_ipc_handle_export(far_shm_endpoint *endpoint, far_shm_packet *packet)
{
    const far_gpu_export_info *info = &packet->message.gpu_export;
    import *self = import_of(far_gpu_record_find(&endpoint->cuda.imported, info->span, info->uuid));
    if (!self)
        FAR_TRY(add_import(endpoint, info->span, info->uuid, &self));
    if (self->opening || self->record.state == FAR_SHARE_READY)
        return FAR_FAIL(FAR_ERR_PROTOCOL, "'%s' has offered GPU memory twice", endpoint->name);
    self->record.serial = info->serial;
    if (packet->message.status == FAR_EXPORT_UNMAPPED) {
        self->record.state = FAR_SHARE_UNMAPPED;
        return FAR_OK;
    }
    if (packet->message.status == FAR_ERR_STALE) {
        far_gpu_record_remove(&endpoint->cuda.imported, &self->record);
        revoke_import(self);
        return FAR_OK;
    }
    if (packet->message.status != FAR_OK) {
        far_gpu_record_finish(endpoint, &self->record, FAR_ERR_UNSUPPORTED);
        return FAR_OK;
    }
    self->opening = true;
    self->offer = *packet;
    packet->descriptor_count = 0;
    far_refs_hold(&self->resource.refs);
    if (self->offer.descriptor_count == far_gpu_handle_descriptors(&info->handle)) {
        start_opening(&self->task);
        return FAR_OK;
    }
    far_log(FAR_LOG_INFO, "no descriptor is free for the GPU memory of '%s'", endpoint->name);
    self->outcome = FAR_ERR_LIMIT;
    go_on_loop(self, &self->task, report_opened, 0);
    return FAR_OK;
}

far_status far_gpu_ipc_handle_revoke_export(far_shm_endpoint *endpoint,
                                            const far_gpu_export_info *info)
{
    far_gpu_record *record = far_gpu_record_find(&endpoint->cuda.imported, info->span, info->uuid);
    if (!record) {
        far_shm_packet answer = {.message = {FAR_MESSAGE_GPU_RELEASED, .gpu_export = *info}};
        return far_shm_endpoint_send(endpoint, &answer);
    }
    record->serial = info->serial;
    far_gpu_record_remove(&endpoint->cuda.imported, record);
    revoke_import(import_of(record));
    return FAR_OK;
}

far_gpu_resource *far_gpu_ipc_hold_import(far_shm_endpoint *endpoint, const far_region_view *region,
                                          const uint8_t *uuid, far_gpu_region *place)
{
    import *self = import_of(far_gpu_record_find(&endpoint->cuda.imported, region->span, uuid));
    if (!self || self->record.state != FAR_SHARE_READY)
        return NULL;
    if (!self->placed && far_gpu_find(region->uuid, &self->home) != FAR_OK)
        self->home = FAR_GPU_UNSEEN;
    self->placed = true;
    *place = far_gpu_end_of_import(&self->mapping, region, self->home);
    far_refs_hold(&self->resource.refs);
    return &self->resource;
}

bool far_gpu_ipc_import_is_revoked(const far_gpu_resource *resource)
{
    return FAR_CONTAINER(resource, import, resource)->revoked;
}

/* Sends a check if one is wanted and none is in flight. A check that was sent earlier does not
 * count, since the owner may have made it before the caller's post. */
static far_status send_check(far_shm_endpoint *endpoint)
{
    far_gpu_ipc_endpoint *cuda = &endpoint->cuda;
    if (cuda->checks_sent == cuda->checks_wanted || cuda->checks_sent > cuda->checks_answered)
        return FAR_OK;
    FAR_TRY(
        far_shm_endpoint_send(endpoint, &(far_shm_packet){.message.type = FAR_MESSAGE_GPU_CHECK}));
    cuda->checks_sent++;
    return FAR_OK;
}

far_status far_gpu_ipc_request_check(far_shm_endpoint *endpoint, uint64_t *check)
{
    *check = endpoint->cuda.checks_wanted = endpoint->cuda.checks_sent + 1;
    return send_check(endpoint);
}

far_status far_gpu_ipc_handle_checked(far_shm_endpoint *endpoint)
{
    atomic_store(&endpoint->cuda.checks_answered, endpoint->cuda.checks_sent);
    return send_check(endpoint);
}

void far_gpu_ipc_stop_importing(far_shm_endpoint *endpoint)
{
    far_gpu_ipc_endpoint *cuda = &endpoint->cuda;
    for (far_dlist *node; (node = far_dlist_pop(&cuda->imports));) {
        import *self = FAR_CONTAINER(node, import, record.node);
        self->endpoint = NULL;
        if (!self->revoked)
            revoke_import(self);
    }
    far_table_clear(&cuda->imported);
    cuda->checks_answered = cuda->checks_wanted = cuda->checks_sent;
}
