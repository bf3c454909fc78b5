/* The owner's answers to readers on other hosts. A call is answered without waiting, so a copy
 * thread exports, and the reader asks until that has ended. */
#include "backends/shm/gpu_ipc/fabric.h"

#include <farcopy/backend/bytes.h>
#include <farcopy/backend/clock.h>

#include <stdlib.h>
#include <string.h>

/* After this time, the reader of an export is taken to have gone. */
#define KEPT_FOR FAR_SECOND

typedef struct far_fabric_export {
    far_task task;
    far_gate *resources;
    far_region_view span;
    uint64_t offset;
    uint64_t stamp;
    _Atomic uint64_t ended_at;
    far_error outcome;
    uint8_t reply[FAR_FABRIC_REPLY_BYTES];
} export;

static far_status write_reply(export *self)
{
    far_writer writer = {.buffer = self->reply, .capacity = sizeof self->reply};
    far_write_number(&writer, self->stamp, 8);
    far_write_number(&writer, self->span.address, 8);
    far_write_number(&writer, self->span.length, 8);
    far_write_number(&writer, self->offset, 8);
    uint64_t offset = self->offset;
    for (size_t links = 0; links < FAR_FABRIC_REPLY_ALLOCATIONS && offset < self->span.length;
         links += FAR_GPU_FABRIC_ALLOCATIONS) {
        far_gpu_handle handle;
        FAR_TRY(far_gpu_export_fabric(&self->span, offset, &handle));
        for (uint32_t i = 0; i < handle.allocation_count; i++) {
            far_write_number(&writer, handle.fabrics[i].size, 8);
            far_write_bytes(&writer, handle.fabrics[i].handle, sizeof handle.fabrics[i].handle);
            offset += handle.fabrics[i].size;
        }
    }
    return FAR_OK;
}

static void run_export(far_task *task)
{
    export *self = FAR_CONTAINER(task, export, task);
    far_gate *resources = self->resources;
    far_error_keep(&self->outcome, write_reply(self));
    atomic_store(&self->ended_at, far_now());
    far_gate_leave(resources);
}

/* Under the lock. A reply of zeros has the reader ask again. */
static far_status fetch(far_shm *shm, const far_region_view *span, uint64_t offset, uint64_t stamp,
                        void *reply)
{
    export **exports = shm->cuda.fabric_exports;
    export **vacant = NULL;
    for (export **each = exports; each < exports + FAR_FABRIC_EXPORTS; each++) {
        export *it = *each;
        uint64_t ended_at = it ? atomic_load(&it->ended_at) : 0;
        if (!it || (ended_at && far_now() >= ended_at + KEPT_FOR))
            vacant = each;
        if (!it || it->span.span != span->span || it->offset != offset || it->stamp != stamp)
            continue;
        if (!ended_at)
            return FAR_OK;
        memcpy(reply, it->reply, sizeof it->reply);
        far_status status = far_error_raise(&it->outcome);
        *each = NULL;
        free(it);
        return status;
    }
    if (!vacant)
        return FAR_OK;
    free(*vacant);
    if (!(*vacant = calloc(1, sizeof **vacant)))
        return FAR_FAIL_MEMORY("an export");
    (*vacant)->task.run = run_export;
    (*vacant)->resources = &shm->cuda.resources;
    (*vacant)->span = *span;
    (*vacant)->offset = offset;
    (*vacant)->stamp = stamp;
    (void)far_gate_enter(&shm->cuda.resources); /* it closes after the last region has */
    far_task_schedule(shm->agent, &(*vacant)->task);
    return FAR_OK;
}

/* Gives 0 for an entered region that is not mapped, or is of another kind of memory. */
static uint64_t stamp_of(const far_region *region)
{
    const far_region_view *view = far_region_view_of(region);
    return view->span & FAR_GPU_SPAN_REMAPPABLE ? far_gpu_stamp(view->address, view->length) : 0;
}

static far_status give_handles(far_shm *shm, far_reader *reader, void *reply)
{
    uint64_t key = far_read_number(reader, 8);
    uint64_t offset = far_read_number(reader, 8);
    far_region *region = NULL;
    FAR_TRY(far_region_authorize(shm->agent, key, FAR_READ, &region));
    uint64_t stamp = stamp_of(region);
    far_status status;
    if (stamp) {
        const far_gpu_span *span = *far_region_context(region, shm->index);
        far_lock(&shm->cuda.lock);
        status = fetch(shm, &span->view, offset, stamp, reply);
        far_unlock(&shm->cuda.lock);
    } else {
        status = far_gpu_explain_unmapped(far_region_view_of(region)->address);
    }
    far_region_leave(region);
    return status;
}

static void give_stamps(far_agent *agent, far_reader *keys, void *reply)
{
    far_writer writer = {.buffer = reply, .capacity = keys->left};
    while (keys->left) {
        far_region *region = NULL;
        bool open =
            far_region_authorize(agent, far_read_number(keys, 8), FAR_READ, &region) == FAR_OK;
        far_write_number(&writer, open ? stamp_of(region) : 0, 8);
        if (open)
            far_region_leave(region);
    }
}

far_status far_fabric_answer(void *state, const void *message, size_t length, void *reply,
                             size_t reply_length)
{
    far_shm *shm = state;
    far_reader reader = {message, length, false};
    uint64_t kind = far_read_number(&reader, 8);
    if (!(shm->allowed & FAR_PATH_BIT(FAR_PATH_CUDA)))
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "'%s' exports no GPU memory",
                        far_agent_identity(shm->agent)->name);
    if (kind == FAR_FABRIC_HANDLES && reader.left == 16 && reply_length == FAR_FABRIC_REPLY_BYTES)
        return give_handles(shm, &reader, memset(reply, 0, reply_length));
    if (kind != FAR_FABRIC_STAMPS || reader.left % 8 || reply_length != reader.left)
        return FAR_FAIL(FAR_ERR_INVALID, "a call about GPU memory is malformed");
    give_stamps(shm->agent, &reader, reply);
    return FAR_OK;
}
