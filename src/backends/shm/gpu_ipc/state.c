#include "backends/shm/gpu_ipc/fabric.h"
#include "backends/shm/gpu_ipc/share.h"

#include <farcopy/backend/fork.h>
#include <farcopy/backend/shared_memory.h>

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

/* ---- Agents in one process. The driver does not let them import each other's memory ---- */

static far_mutex agents_lock = FAR_MUTEX_INIT;
static far_dlist agents = {&agents, &agents};

static void lock_agents(void)
{
    far_fork_block();
    far_lock(&agents_lock);
}

static void unlock_agents(void)
{
    far_unlock(&agents_lock);
    far_fork_unblock();
}

static far_agent *find_sibling(const far_shm_endpoint *endpoint)
{
    FAR_DLIST_EACH (node, &agents) {
        far_agent *agent = FAR_CONTAINER(node, far_shm, cuda.node)->agent;
        if (far_agent_identity(agent)->incarnation == endpoint->control->incarnation)
            return agent;
    }
    return NULL;
}

/* A forked child finds its parent's agents in the list, so the peer's process id is checked too. */
void far_gpu_ipc_endpoint_attach(far_shm_endpoint *endpoint)
{
    lock_agents();
    endpoint->cuda.sibling = endpoint->pid == getpid() && find_sibling(endpoint);
    unlock_agents();
}

far_status far_gpu_ipc_enter_sibling(const far_shm_endpoint *endpoint, uint64_t key,
                                     far_region **region)
{
    lock_agents();
    far_agent *agent = find_sibling(endpoint);
    far_status status = agent ? far_region_enter_key(agent, key, region)
                              : far_shm_endpoint_explain_loss(endpoint, false);
    unlock_agents();
    return status;
}

/* ---- Spans ---- */

static far_gpu_span *find_span(far_gpu_ipc_agent *cuda, const far_region_view *wide)
{
    far_gpu_span *first = far_table_get(&cuda->spans, wide->address);
    for (far_gpu_span *span = first; span; span = span->next)
        if (span->view.length == wide->length)
            return span;
    far_gpu_span *span = malloc(sizeof *span);
    if (!span || far_table_put(&cuda->spans, wide->address, span) != FAR_OK) {
        free(span);
        return NULL;
    }
    *span = (far_gpu_span){first, *wide, 0};
    span->view.span |= FAR_KEY_GENERATION(wide->key);
    return span;
}

static void remove_span(far_gpu_ipc_agent *cuda, const far_gpu_span *span)
{
    far_gpu_span *first = far_table_get(&cuda->spans, span->view.address);
    far_gpu_span **link = &first;
    while (*link != span)
        link = &(*link)->next;
    *link = span->next;
    if (first)
        (void)far_table_put(&cuda->spans, span->view.address, first); /* replaces */
    else
        far_table_remove(&cuda->spans, span->view.address);
}

far_status far_gpu_ipc_open_region(far_shm *shm, far_region *region)
{
    far_region_view wide = *far_region_view_of(region);
    FAR_TRY(far_gpu_widen(&wide));
    far_lock(&shm->cuda.lock);
    far_gpu_span *span = find_span(&shm->cuda, &wide);
    if (span)
        span->regions++;
    far_unlock(&shm->cuda.lock);
    if (!span)
        return FAR_FAIL_MEMORY("a GPU region");
    far_region_set_span(region, span->view.span);
    *far_region_context(region, shm->index) = span;
    return FAR_OK;
}

void far_gpu_ipc_close_region(far_shm *shm, far_region *region)
{
    far_gpu_span *span = *far_region_context(region, shm->index);
    far_lock(&shm->cuda.lock);
    bool last = --span->regions == 0;
    if (last)
        remove_span(&shm->cuda, span);
    far_unlock(&shm->cuda.lock);
    if (!last)
        return;
    far_gpu_ipc_revoke_exports(shm, span->view.span);
    free(span);
}

/* ---- Resources ---- */

void far_gpu_resource_init(far_gpu_resource *resource, far_shm *shm, void (*close)(far_task *task))
{
    /* The gate closes only after the last endpoint has stopped. */
    (void)far_gate_enter(&shm->cuda.resources);
    *resource = (far_gpu_resource){.refs = 1, .task.run = close, .shm = shm};
}

void far_gpu_resource_drop(far_gpu_resource *resource)
{
    if (far_refs_drop(&resource->refs))
        far_work_queue_add(&resource->shm->cuda.slow_calls, &resource->task);
}

void far_gpu_resource_free(far_gpu_resource *resource)
{
    far_gate *resources = &resource->shm->cuda.resources;
    free(resource);
    far_gate_leave(resources);
}

/* ---- Aliases ---- */

struct alias {
    far_gpu_resource resource;
    void *address;
    uint64_t length;
    far_cache_owner pins;
};

static void close_alias(far_task *task)
{
    struct alias *alias = FAR_CONTAINER(task, struct alias, resource.task);
    far_cache_disown(&alias->pins);
    far_shared_unmap(alias->address, alias->length);
    far_gpu_resource_free(&alias->resource);
}

static far_status make_alias(far_shm_endpoint *endpoint, uint64_t allocation, struct alias **made)
{
    const far_shm_mapping *first =
        allocation ? far_table_get(&endpoint->imported, allocation) : endpoint->queue_mapping;
    if (!first)
        return FAR_PENDING;
    FAR_TRY(far_table_reserve(&endpoint->cuda.aliases, 1));
    struct alias *alias = calloc(1, sizeof *alias);
    if (!alias)
        return FAR_FAIL_MEMORY("a mapping");

    /* With an old size of 0, mremap maps the same shared pages a second time. */
    alias->address = mremap(first->address, 0, first->length, MREMAP_MAYMOVE);
    alias->length = first->length;
    if (alias->address == MAP_FAILED) {
        free(alias);
        return far_fail_errno(errno, "cannot map %" PRIu64 " bytes for the GPU", first->length);
    }
    far_gpu_resource_init(&alias->resource, endpoint->shm, close_alias);
    *made = alias;
    return far_table_put(&endpoint->cuda.aliases, allocation, alias);
}

far_status far_gpu_ipc_alias(far_shm_endpoint *endpoint, uint64_t allocation,
                             far_gpu_host_range *range, far_gpu_resource **resource)
{
    far_lock(&endpoint->lock);
    struct alias *alias = far_table_get(&endpoint->cuda.aliases, allocation);
    far_status status = alias ? FAR_OK : make_alias(endpoint, allocation, &alias);
    if (alias) {
        far_refs_hold(&alias->resource.refs);
        *resource = &alias->resource;
        *range = (far_gpu_host_range){(uintptr_t)alias->address, alias->length, &alias->pins,
                                      .written = !allocation};
    }
    far_unlock(&endpoint->lock);
    return status;
}

void far_gpu_ipc_remove_alias(far_shm_endpoint *endpoint, uint64_t allocation)
{
    far_lock(&endpoint->lock);
    struct alias *alias = allocation ? far_table_remove(&endpoint->cuda.aliases, allocation) : NULL;
    far_unlock(&endpoint->lock);
    if (alias)
        far_gpu_resource_drop(&alias->resource);
}

/* ---- Endpoints and agents ---- */

void far_gpu_ipc_endpoint_init(far_gpu_ipc_endpoint *cuda)
{
    far_dlist_init(&cuda->imports);
    far_dlist_init(&cuda->exports);
    far_dlist_init(&cuda->export_jobs);
    far_dlist_init(&cuda->pulls);
}

void far_gpu_ipc_endpoint_stop(far_shm_endpoint *endpoint)
{
    struct alias *alias;
    far_lock(&endpoint->lock);
    for (size_t position = 0; (alias = far_table_next(&endpoint->cuda.aliases, &position));)
        far_gpu_resource_drop(&alias->resource);
    far_table_clear(&endpoint->cuda.aliases);
    far_gpu_ipc_stop_importing(endpoint);
    far_gpu_ipc_stop_exporting(endpoint);
    atomic_store(&endpoint->cuda.refusals, false);
    far_bounce *bounce = atomic_exchange(&endpoint->cuda.bounce, NULL);
    if (bounce)
        far_gpu_resource_drop(&bounce->resource);
    endpoint->cuda.bounce_taken = 0;
    atomic_store(&endpoint->cuda.bounce_denied, false);
    far_unlock(&endpoint->lock);
    atomic_store(&endpoint->cuda.closing, false);
}

void far_gpu_ipc_open(far_shm *shm)
{
    far_gpu_ipc_agent *cuda = &shm->cuda;
    far_dlist_init(&cuda->idle_pulls);
    cuda->slow_calls = (far_work_queue){.agent = shm->agent, .width = 1};
    lock_agents();
    far_dlist_append(&agents, &cuda->node);
    unlock_agents();
}

void far_gpu_ipc_close(far_shm *shm)
{
    far_gpu_ipc_agent *cuda = &shm->cuda;
    lock_agents();
    far_dlist_remove(&cuda->node);
    unlock_agents();
    (void)far_gate_close(&cuda->resources);
    far_gate_drain(&cuda->resources);
    far_work_queue_finish(&cuda->slow_calls);
    for (size_t i = 0; i < FAR_FABRIC_EXPORTS; i++)
        free(cuda->fabric_exports[i]);
    far_table_clear(&cuda->spans);
    for (far_dlist *pull; (pull = far_dlist_pop(&cuda->idle_pulls));)
        free(pull);
}
