/* A write from pinned memory to another process's GPU. Only the initiator's process can address
 * that memory, and only the owner's process may write the destination. So the initiator's GPU
 * copies the bytes into a bounce buffer, which the owner imports and reads like any other
 * source. */
#include "backends/shm/gpu_ipc/share.h"
#include "backends/shm/link.h"

#include <farcopy/backend/loop.h>

#include <stdlib.h>
#include <string.h>

#define BYTES (FAR_BOUNCE_PARTS * FAR_BOUNCE_PART_BYTES)

/* The id of the bounce buffer's span, which is above every region's generation. */
#define SPAN (UINT64_C(1) << 62)

static bool find_gpu(const far_region *destination, int *device)
{
    /* A further context would take half a GB of the GPU's memory. */
    return far_gpu_find(far_region_view_of(destination)->uuid, device) == FAR_OK &&
           far_gpu_is_in_use(*device);
}

bool far_gpu_ipc_may_bounce(far_shm_link *link, const far_side *to)
{
    int device = -1;
    return !atomic_load(&link->endpoint.cuda.bounce_denied) && find_gpu(to->regions[0], &device);
}

static void close_bounce(far_task *task)
{
    far_bounce *bounce = FAR_CONTAINER(task, far_bounce, resource.task);
    far_gpu_buffer_destroy(bounce->span.view.device, bounce->span.view.address, BYTES);
    far_gpu_resource_free(&bounce->resource);
}

static far_status make(far_shm_endpoint *endpoint, const far_region *destination, far_bounce **made)
{
    far_region_view view = {.length = BYTES, .span = SPAN, .kind = FAR_KIND_GPU};
    if (!find_gpu(destination, &view.device))
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "this process does not use the destination's GPU");
    memcpy(view.uuid, far_region_view_of(destination)->uuid, sizeof view.uuid);
    far_bounce *bounce = malloc(sizeof *bounce);
    if (!bounce)
        return FAR_FAIL_MEMORY("a GPU buffer");
    far_gpu_resource_init(&bounce->resource, endpoint->shm, close_bounce);
    far_status status = far_gpu_buffer_create(view.device, BYTES, &view.address);
    bounce->span = (far_gpu_span){.view = view};
    if (status == FAR_OK)
        *made = bounce;
    else
        far_gpu_resource_drop(&bounce->resource);
    return status;
}

/* A loop does not create the buffer. A chunk that a loop has issued is parked, and issued again
 * later. */
void far_gpu_ipc_make_bounce(far_shm_link *link, const far_batch *batch)
{
    far_gpu_ipc_endpoint *cuda = &link->endpoint.cuda;
    far_bounce *made = NULL;
    far_bounce *none = NULL;
    if (atomic_load(&cuda->bounce) || far_loop_current())
        return;
    if (make(&link->endpoint, batch->remote.regions[0], &made) != FAR_OK) {
        far_log(FAR_LOG_INFO, "pinned memory is relayed to '%s': %s", link->endpoint.name,
                far_last_error());
        atomic_store(&cuda->bounce_denied, true);
    } else if (!atomic_compare_exchange_strong(&cuda->bounce, &none, made)) {
        far_gpu_resource_drop(&made->resource);
    }
}

far_status far_gpu_ipc_reserve_bounce(far_shm_link *link, far_shm_slot *slot,
                                      const far_batch *batch)
{
    far_gpu_ipc_endpoint *cuda = &link->endpoint.cuda;
    far_bounce *bounce = atomic_load(&cuda->bounce);
    far_status status = bounce ? FAR_OK : FAR_PENDING;
    for (uint32_t i = 0; bounce && i < batch->remote.count; i++) {
        far_gpu_record *exported = NULL;
        FAR_TRY(far_gpu_ipc_export_span(&link->endpoint, &bounce->span,
                                        far_region_view_of(batch->remote.regions[i])->uuid,
                                        &exported));
        if (exported->state == FAR_SHARE_REFUSED)
            atomic_store(&cuda->bounce_denied, true);
        status = exported->state == FAR_SHARE_READY ? status : FAR_PENDING;
    }
    if (atomic_load(&cuda->bounce_denied))
        return FAR_REQUEST_DENIED;
    FAR_TRY(status);
    for (unsigned part = 0; !slot->bounce && part < FAR_BOUNCE_PARTS; part++)
        slot->bounce = (uint8_t)(~cuda->bounce_taken & 1U << part);
    cuda->bounce_taken |= slot->bounce;
    return slot->bounce ? FAR_OK : FAR_PENDING;
}

/* After its copy, the owner checks that the view's key is still open, so the view gets the key of a
 * real source region. */
void far_gpu_ipc_redirect_to_bounce(far_shm_link *link, const far_shm_slot *slot,
                                    const far_batch *batch, far_region_view *source)
{
    uint64_t position = far_bounce_offset(slot);
    for (far_segment *each = batch->segments; each < batch->segments + batch->count; each++) {
        each->local = position;
        each->local_region = 0;
        position += each->length;
    }
    *source = atomic_load(&link->endpoint.cuda.bounce)->span.view;
    source->key = far_region_view_of(batch->local.regions[0])->key;
}
