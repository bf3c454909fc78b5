/* The initiator's mapped windows onto the owner's allocations. */
#include "backends/shm/link.h"

#include "backends/shm/share.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>

/* A window points into its allocation, the shared queue and the control page. */
enum { MAPPINGS = 3 };

struct shm_window {
    far_mapped_window mapped_window;
    far_shm_mapping *held[MAPPINGS];
};

static void close_window(far_mapped_window *mapped_window)
{
    struct shm_window *shm_window = FAR_CONTAINER(mapped_window, struct shm_window, mapped_window);
    for (size_t i = 0; i < MAPPINGS; i++)
        far_shm_mapping_drop(shm_window->held[i]);
    free(shm_window);
}

static far_status request_export(far_shm_link *link, const far_region_view *region)
{
    far_lock(&link->endpoint.lock);
    far_status status = far_shm_request_export(link, region);
    far_unlock(&link->endpoint.lock);
    return status == FAR_OK ? FAR_PENDING : status;
}

/* The caller holds `use`, and the endpoint is up. A mapped window needs the owner's liveness word,
 * since without it a store could not tell that the owner has died. */
static far_status open_on_connection(far_shm_link *link, const far_region_view *region,
                                     far_mapped_window **mapped_window)
{
    far_shm_endpoint *endpoint = &link->endpoint;
    uint64_t address = 0;
    if (!endpoint->life)
        return FAR_ERR_NO_PATH;
    if (atomic_load(&endpoint->queue->closed) || atomic_load(&link->mapped_denied))
        return FAR_PENDING; /* until the next connection */
    FAR_TRY(far_shm_endpoint_check_key(endpoint, region));
    far_status status = far_shm_import_locate(endpoint, region, &address);
    if (status != FAR_OK)
        return status == FAR_PENDING ? request_export(link, region) : status;

    far_shm_mapping *import = far_table_get(&endpoint->imported, region->allocation);
    if (mprotect(import->address, import->length, PROT_READ | PROT_WRITE) != 0)
        return far_fail_errno(errno, "cannot open an allocation of '%s' to stores", endpoint->name);
    struct shm_window *shm_window = malloc(sizeof *shm_window);
    if (!shm_window)
        return FAR_FAIL_MEMORY("a window");
    *shm_window =
        (struct shm_window){.held = {import, endpoint->queue_mapping, endpoint->control_mapping}};
    for (size_t i = 0; i < MAPPINGS; i++)
        far_refs_hold(&shm_window->held[i]->refs);
    shm_window->mapped_window =
        (far_mapped_window){.address = far_pointer(address),
                            .accesses = endpoint->queue->accesses,
                            .closed = &endpoint->queue->closed,
                            .owner_mutex = endpoint->life,
                            .published_key = &endpoint->control->keys[FAR_KEY_SLOT(region->key)],
                            .key = region->key,
                            .close = close_window};
    *mapped_window = &shm_window->mapped_window;
    return FAR_OK;
}

far_status far_shm_map(void *context, const far_region_view *region,
                       far_mapped_window **mapped_window)
{
    far_shm_link *link = context;
    far_shm_endpoint *endpoint = &link->endpoint;
    if (!link->same_host || !region->allocation || region->flags ||
        !(endpoint->shm->allowed & FAR_PATH_BIT(FAR_PATH_MAPPED)))
        return FAR_ERR_NO_PATH;
    far_read_lock(&endpoint->use);
    far_status status =
        endpoint->up ? open_on_connection(link, region, mapped_window) : FAR_PENDING;
    far_read_unlock(&endpoint->use);
    return status;
}
