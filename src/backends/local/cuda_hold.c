#include "backends/local/cuda_fabric.h"
#include "backends/local/share.h"
#include "core/agent.h"
#include "core/region.h"
#include "memory/shared.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

/* ---- Agents in one process. The driver does not let them import each other's memory ---- */

static far_mutex agents_lock = FAR_MUTEX_INIT;
static far_chain agents = {&agents, &agents};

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

static far_agent *find_other(const far_end *end)
{
    FAR_CHAIN_EACH (node, &agents) {
        far_agent *agent = FAR_CONTAINER(node, far_local, cuda.node)->agent;
        if (far_agent_identity(agent)->incarnation == end->control->incarnation)
            return agent;
    }
    return NULL;
}

/* A forked child finds its parent's agents in the list, so the peer's process id is checked too. */
void far_cuda_end_meet(far_end *end)
{
    struct ucred other;
    socklen_t size = sizeof other;
    bool here = getsockopt(end->watch.descriptor, SOL_SOCKET, SO_PEERCRED, &other, &size) == 0 &&
                other.pid == getpid();
    lock_agents();
    end->cuda.sibling = here && find_other(end);
    unlock_agents();
}

far_status far_cuda_enter_sibling(const far_end *end, uint64_t key, far_region **region)
{
    lock_agents();
    far_agent *agent = find_other(end);
    far_status status =
        agent ? far_region_enter_key(agent, key, 0, region) : far_end_explain_loss(end, false);
    unlock_agents();
    return status;
}

/* ---- Spans ---- */

static far_gpu_span *find_span(far_cuda_agent *cuda, const far_region_view *wide)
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

static void remove_span(far_cuda_agent *cuda, const far_gpu_span *span)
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

far_status far_cuda_open_region(far_local *local, far_region *region)
{
    far_region_view wide = region->view;
    FAR_TRY(far_gpu_widen(&wide));
    far_lock(&local->cuda.lock);
    far_gpu_span *span = find_span(&local->cuda, &wide);
    if (span)
        span->regions++;
    far_unlock(&local->cuda.lock);
    if (!span)
        return FAR_FAIL_MEMORY("a GPU region");
    region->view.span = span->view.span; /* no other thread sees the region yet */
    *far_region_context(region, local->index) = span;
    return FAR_OK;
}

void far_cuda_close_region(far_local *local, far_region *region)
{
    far_gpu_span *span = *far_region_context(region, local->index);
    far_lock(&local->cuda.lock);
    bool last = --span->regions == 0;
    if (last)
        remove_span(&local->cuda, span);
    far_unlock(&local->cuda.lock);
    if (!last)
        return;
    far_cuda_call_in(local, span->view.span);
    free(span);
}

/* ---- Resources ---- */

far_pool *far_cuda_janitor(far_local *local)
{
    far_cuda_agent *cuda = &local->cuda;
    far_lock(&cuda->lock);
    if (!cuda->janitor)
        (void)far_pool_create("far-gpu-map", 1, far_agent_cpus(local->agent), &cuda->janitor);
    far_pool *janitor = cuda->janitor;
    far_unlock(&cuda->lock);
    return janitor;
}

far_status far_holding_begin(far_holding *holding, far_local *local, void (*close)(far_task *task))
{
    far_cuda_agent *cuda = &local->cuda;
    if (!far_cuda_janitor(local))
        return FAR_FAIL(FAR_ERR_LIMIT, "GPU memory needs a thread: %s", far_last_error());
    /* The gate closes only after the last endpoint has stopped. */
    (void)far_gate_enter(&cuda->holdings);
    *holding = (far_holding){.refs = 1, .task.run = close, .local = local};
    return FAR_OK;
}

void far_holding_drop(far_holding *holding)
{
    if (far_refs_drop(&holding->refs))
        far_pool_schedule(holding->local->cuda.janitor, &holding->task);
}

void far_holding_free(far_holding *holding)
{
    far_gate *holdings = &holding->local->cuda.holdings;
    free(holding);
    far_gate_leave(holdings);
}

/* ---- Aliases ---- */

struct alias {
    far_holding holding;
    void *address;
    uint64_t length;
    far_cache_owner pins;
};

static void close_alias(far_task *task)
{
    struct alias *alias = FAR_CONTAINER(task, struct alias, holding.task);
    far_cache_disown(&alias->pins);
    far_shared_unmap(alias->address, alias->length);
    far_holding_free(&alias->holding);
}

static far_status make_alias(far_end *end, uint64_t allocation, struct alias **made)
{
    void *first = end->lane;
    uint64_t length = far_lane_bytes(end->lane_units);
    if (allocation)
        FAR_TRY(far_share_find(end, allocation, &first, &length));
    FAR_TRY(far_table_reserve(&end->cuda.aliases, 1));
    struct alias *alias = calloc(1, sizeof *alias);
    if (!alias)
        return FAR_FAIL_MEMORY("a mapping");

    /* With an old size of 0, mremap maps the same shared pages a second time. */
    alias->address = mremap(first, 0, length, MREMAP_MAYMOVE);
    alias->length = length;
    if (alias->address == MAP_FAILED) {
        free(alias);
        return far_fail_errno(errno, "cannot map %" PRIu64 " bytes for the GPU", length);
    }
    far_status status = far_holding_begin(&alias->holding, end->local, close_alias);
    if (status != FAR_OK) {
        far_shared_unmap(alias->address, length);
        free(alias);
        return status;
    }
    *made = alias;
    return far_table_put(&end->cuda.aliases, allocation, alias);
}

far_status far_cuda_alias(far_end *end, uint64_t allocation, far_gpu_host_range *range,
                          far_holding **holding)
{
    far_lock(&end->lock);
    struct alias *alias = far_table_get(&end->cuda.aliases, allocation);
    far_status status = alias ? FAR_OK : make_alias(end, allocation, &alias);
    if (alias) {
        far_refs_hold(&alias->holding.refs);
        *holding = &alias->holding;
        *range = (far_gpu_host_range){(uintptr_t)alias->address, alias->length, &alias->pins,
                                      .written = !allocation};
    }
    far_unlock(&end->lock);
    return status;
}

void far_cuda_forget_alias(far_end *end, uint64_t allocation)
{
    far_lock(&end->lock);
    struct alias *alias = allocation ? far_table_remove(&end->cuda.aliases, allocation) : NULL;
    far_unlock(&end->lock);
    if (alias)
        far_holding_drop(&alias->holding);
}

/* ---- Endpoints and agents ---- */

void far_cuda_end_init(far_cuda_end *cuda)
{
    far_mutex_init(&cuda->lock);
    far_chain_init(&cuda->imports);
    far_chain_init(&cuda->exports);
    far_chain_init(&cuda->pulls);
}

void far_cuda_end_stop(far_end *end)
{
    struct alias *alias;
    far_lock(&end->lock);
    for (size_t position = 0; (alias = far_table_next(&end->cuda.aliases, &position));)
        far_holding_drop(&alias->holding);
    far_table_clear(&end->cuda.aliases);
    far_cuda_end_loans(end);
    far_bounce *bounce = atomic_exchange(&end->cuda.bounce, NULL);
    if (bounce)
        far_holding_drop(&bounce->holding);
    end->cuda.bounce_taken = 0;
    atomic_store(&end->cuda.bounce_denied, false);
    far_unlock(&end->lock);
    atomic_store(&end->cuda.closing, false);
}

far_status far_cuda_open(far_local *local)
{
    far_cuda_agent *cuda = &local->cuda;
    far_mutex_init(&cuda->lock);
    far_chain_init(&cuda->idle_pulls);
    lock_agents();
    far_chain_append(&agents, &cuda->node);
    unlock_agents();
    far_fabric_serve(local);
    return FAR_OK;
}

void far_cuda_close(far_local *local)
{
    far_cuda_agent *cuda = &local->cuda;
    lock_agents();
    far_chain_remove(&cuda->node);
    unlock_agents();
    (void)far_gate_close(&cuda->holdings);
    far_gate_drain(&cuda->holdings);
    if (cuda->janitor)
        far_pool_destroy(cuda->janitor);
    far_fabric_stop_serving(local);
    far_table_clear(&cuda->spans);
    for (far_chain *pull; (pull = far_chain_pop(&cuda->idle_pulls));)
        free(pull);
}
