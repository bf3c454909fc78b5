/* Fetches the fabric handles of one span, a reply at a time, and has the copy threads map them. */
#include "backends/shm/gpu_ipc/fabric.h"

#include <farcopy/backend/bytes.h>

#include <stdlib.h>
#include <string.h>

static void close_import(far_task *task)
{
    far_fabric_import *self = FAR_CONTAINER(task, far_fabric_import, resource.task);
    far_gpu_import_close(&self->mapping);
    far_gpu_resource_free(&self->resource);
}

/* Gives FAR_PENDING if the span has further allocations. */
static far_status map_reply(far_fabric_import *self)
{
    far_reader reader = {self->reply + 8, FAR_FABRIC_REPLY_BYTES - 8, false};
    far_gpu_handle handle = {.fabric = 1, .allocation_count = 1};
    handle.address = far_read_number(&reader, 8);
    handle.span = far_read_number(&reader, 8);
    handle.offset = far_read_number(&reader, 8);
    far_status status = FAR_PENDING;
    while (status == FAR_PENDING && reader.left) {
        struct far_gpu_fabric_allocation *link = handle.fabrics;
        link->size = far_read_number(&reader, 8);
        memcpy(link->handle, far_read_bytes(&reader, sizeof link->handle), sizeof link->handle);
        status = far_gpu_import_extend(&self->mapping, &handle, NULL);
        handle.offset += link->size;
    }
    if (status <= FAR_PENDING)
        return status;
    far_log(FAR_LOG_INFO, "another host's GPU memory cannot be imported: %s", far_last_error());
    return FAR_ERR_NO_PATH;
}

static void open_import(far_task *task)
{
    far_fabric_import *self = FAR_CONTAINER(task, far_fabric_import, opener);
    self->opened = map_reply(self);
    atomic_store(&self->opening, false);
    far_gpu_resource_drop(&self->resource);
}

far_status far_fabric_import_create(far_shm *shm, int device, uint64_t key,
                                    far_fabric_import **made)
{
    far_fabric_import *self = calloc(1, sizeof *self);
    if (!self)
        return FAR_FAIL_MEMORY("an import");
    far_gpu_resource_init(&self->resource, shm, close_import);
    self->key = key;
    self->mapping.device = device;
    self->status = self->opened = FAR_PENDING;
    self->opener.run = open_import;
    *made = self;
    return FAR_OK;
}

far_status far_fabric_import_advance(far_fabric_import *self, far_link *link)
{
    if (atomic_load(&self->opening))
        return FAR_PENDING;
    if (self->opened != FAR_PENDING)
        return self->opened;
    uint64_t request[] = {far_little_endian(FAR_FABRIC_HANDLES), far_little_endian(self->key),
                          far_little_endian(self->mapping.mapped)};
    if (!self->call)
        FAR_TRY(far_link_call(link, request, sizeof request, self->reply, sizeof self->reply,
                              &self->call));
    far_status status = far_transfer_test(self->call);
    if (status == FAR_PENDING)
        return status;
    (void)far_transfer_release(self->call); /* it has ended */
    self->call = NULL;
    FAR_TRY(status);
    uint64_t stamp = far_read_number(&(far_reader){self->reply, 8, false}, 8);
    if (!stamp)
        return FAR_PENDING;
    if (self->stamp && stamp != self->stamp)
        return FAR_ERR_STALE;
    self->stamp = stamp;
    atomic_store(&self->opening, true);
    far_refs_hold(&self->resource.refs);
    far_task_schedule(self->resource.shm->agent, &self->opener);
    return FAR_PENDING;
}

void far_fabric_import_drop(far_fabric_import *import)
{
    if (import->call)
        (void)far_transfer_release(import->call); /* cannot fail */
    far_gpu_resource_drop(&import->resource);
}
