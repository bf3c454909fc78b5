#include "backends/shm/gpu_ipc/pull.h"

#include "backends/shm/job.h"

#include <farcopy/backend/clock.h>
#include <farcopy/backend/loop.h>
#include <farcopy/backend/pinning.h>
#include <farcopy/backend/shared_memory.h>

#include <stdlib.h>

#define MAX_IDLE_PULLS 36
#define DRAIN_NAP (20 * FAR_MICROSECOND)

static far_gpu_side *side_of(far_gpu_pull *pull, far_gpu_pull_side side)
{
    return side == FAR_GPU_PULL_TO ? &pull->move.to : &pull->move.from;
}

static far_status explain_closing(const far_shm_endpoint *endpoint)
{
    return far_shm_endpoint_explain_loss(endpoint, far_shm_endpoint_is_revoked(endpoint));
}

/* ---- Creating and freeing ---- */

static far_gpu_pull *take_idle(far_gpu_ipc_agent *cuda)
{
    far_lock(&cuda->lock);
    /* The most recent pull is the likeliest to be in a cache. */
    far_dlist *node = cuda->idle_pulls.previous;
    bool any = far_dlist_remove(node);
    cuda->idle_count -= any;
    far_unlock(&cuda->lock);
    return any ? FAR_CONTAINER(node, far_gpu_pull, node) : malloc(sizeof(far_gpu_pull));
}

far_status far_gpu_pull_create(far_shm_endpoint *endpoint, far_chunk_kind kind, uint32_t flags,
                               far_gpu_pull **made)
{
    /* Draining stores `closing` and then loads `pulling`, so at least one of the two threads sees
     * the other's store. */
    atomic_fetch_add(&endpoint->cuda.pulling, 1);
    bool closing = atomic_load(&endpoint->cuda.closing);
    far_gpu_pull *pull = closing ? NULL : take_idle(&endpoint->shm->cuda);
    if (!pull) {
        atomic_fetch_sub(&endpoint->cuda.pulling, 1);
        if (closing)
            return explain_closing(endpoint);
        return FAR_FAIL_MEMORY("a GPU copy");
    }
    pull->endpoint = endpoint;
    pull->chunk = NULL;
    pull->source_count = pull->held_count = 0;
    pull->entered[FAR_GPU_PULL_TO].count = pull->entered[FAR_GPU_PULL_FROM].count = 0;
    pull->check = 0;
    pull->imports = pull->stages = pull->begun = pull->outside = false;
    pull->move =
        (far_gpu_move){.multiprocessors = endpoint->shm->settings->gpu_multiprocessors,
                       .staging = far_agent_staging(endpoint->shm->agent),
                       .slow_calls = &endpoint->shm->cuda.slow_calls,
                       .style = flags & FAR_CHUNK_LARGE ? FAR_COPY_STREAMED : FAR_COPY_CACHED,
                       .urgent = flags & FAR_CHUNK_URGENT,
                       .segments = pull->segments,
                       .gdrcopy_bytes = far_or_zero(endpoint->shm->settings->gdrcopy_threshold),
                       .into_remote = kind == FAR_CHUNK_WRITE,
                       .to.regions = pull->ends[FAR_GPU_PULL_TO],
                       .from.regions = pull->ends[FAR_GPU_PULL_FROM]};
    *made = pull;
    return FAR_OK;
}

static void drop_resources(far_gpu_pull *pull)
{
    while (pull->held_count > 0)
        far_gpu_resource_drop(pull->held[--pull->held_count]);
}

static void leave_regions(far_gpu_pull *pull)
{
    if (pull->outside)
        return;
    pull->outside = true;
    far_regions_leave(&pull->entered[FAR_GPU_PULL_TO]);
    far_regions_leave(&pull->entered[FAR_GPU_PULL_FROM]);
}

static void release_memory(far_gpu_pull *pull)
{
    drop_resources(pull);
    leave_regions(pull);
    if (pull->stages)
        atomic_fetch_sub(&pull->endpoint->cuda.staging, 1);
}

/* The endpoint may stop as soon as `pulling` has dropped, so the decrement comes last. */
static void retire(far_gpu_pull *pull)
{
    far_shm_endpoint *endpoint = pull->endpoint;
    far_gpu_ipc_agent *cuda = &endpoint->shm->cuda;
    far_lock(&cuda->lock);
    bool kept = cuda->idle_count < MAX_IDLE_PULLS;
    if (kept)
        far_dlist_append(&cuda->idle_pulls, &pull->node);
    cuda->idle_count += kept;
    far_unlock(&cuda->lock);
    if (!kept)
        free(pull);
    atomic_fetch_sub(&endpoint->cuda.pulling, 1);
}

void far_gpu_pull_discard(far_gpu_pull *pull)
{
    release_memory(pull);
    retire(pull);
}

/* ---- The two sides ---- */

static far_gpu_region host_end(far_gpu_host_range around, uint64_t offset, uint64_t length)
{
    return (far_gpu_region){FAR_GPU_REGION_HOST, -1, around.address + offset, length,
                            .around = around};
}

/* An allocation is pinned whole. A pin that ended inside one of the program's buffers would make
 * the program's own copies across that boundary fail, so other memory is pinned only on request. */
static far_gpu_region own_end(far_region *region)
{
    const far_region_view *view = far_region_view_of(region);
    if (view->kind == FAR_KIND_GPU)
        return (far_gpu_region){FAR_GPU_REGION_DEVICE,
                                view->device,
                                view->address,
                                view->length,
                                .around = {.owner = far_region_owner(region),
                                           .written = !(view->flags & FAR_REGION_READ_ONLY)},
                                .remappable = view->span & FAR_GPU_SPAN_REMAPPABLE};
    if (view->allocation) {
        far_allocation_view *allocation = far_region_allocation(region);
        far_gpu_host_range whole = {allocation->address, allocation->length, &allocation->pins,
                                    true};
        return host_end(whole, view->allocation_offset, view->length);
    }
    bool pinning = far_agent_settings(far_region_agent(region))->gpu_pinning == FAR_ON;
    far_gpu_host_range range = {view->address, view->length,
                                pinning ? far_region_owner(region) : NULL,
                                !(view->flags & FAR_REGION_READ_ONLY)};
    return host_end(range, 0, view->length);
}

static void add_entered(far_gpu_pull *pull, far_gpu_pull_side side, far_region *region)
{
    far_region_table *entered = &pull->entered[side];
    pull->ends[side][entered->count] = own_end(region);
    entered->regions[entered->count++] = region;
    side_of(pull, side)->count = entered->count;
}

far_status far_gpu_pull_regions(far_gpu_pull *pull, far_gpu_pull_side side,
                                const far_region_table *own)
{
    for (uint32_t i = 0; i < own->count; i++) {
        FAR_TRY(far_region_enter(own->regions[i]));
        add_entered(pull, side, own->regions[i]);
    }
    return FAR_OK;
}

static far_status add_alias(far_gpu_pull *pull, far_gpu_pull_side side, uint64_t allocation,
                            uint64_t offset, uint64_t length)
{
    far_gpu_host_range around;
    far_gpu_side *ends = side_of(pull, side);
    FAR_TRY(far_gpu_ipc_alias(pull->endpoint, allocation, &around, &pull->held[pull->held_count]));
    pull->held_count++;
    if (!far_within(offset, length, around.length))
        return FAR_FAIL(FAR_ERR_PROTOCOL, "a region of '%s' reaches beyond its allocation",
                        pull->endpoint->name);
    ends->regions[ends->count++] = host_end(around, offset, length);
    return FAR_OK;
}

static void pack_segments(far_gpu_pull *pull, far_gpu_pull_side side)
{
    bool remote = (side == FAR_GPU_PULL_TO) == pull->move.into_remote;
    uint64_t position = 0;
    for (far_segment *each = pull->segments; each < pull->segments + pull->move.count; each++) {
        *(remote ? &each->remote : &each->local) = position;
        *(remote ? &each->remote_region : &each->local_region) = 0;
        position += each->length;
    }
}

far_status far_gpu_pull_payload(far_gpu_pull *pull, far_gpu_pull_side side, const uint8_t *payload,
                                uint64_t length)
{
    pack_segments(pull, side);
    return add_alias(pull, side, 0, (uint64_t)(payload - (uint8_t *)pull->endpoint->queue), length);
}

/* The endpoint keeps the bounce buffer until all of its pulls have ended. */
void far_gpu_pull_bounce(far_gpu_pull *pull, uint64_t offset, uint64_t length)
{
    const far_region_view *bounce = &atomic_load(&pull->endpoint->cuda.bounce)->span.view;
    pack_segments(pull, FAR_GPU_PULL_TO);
    pull->move.to.regions[pull->move.to.count++] = (far_gpu_region){
        FAR_GPU_REGION_DEVICE, bounce->device, bounce->address + offset, .length = length};
    pull->move.foreign = true;
    pull->move.gdrcopy_bytes = 0;
}

static far_status check_sources(const far_gpu_pull *pull)
{
    return pull->source_count ? far_sources_check(pull->endpoint, pull->sources, pull->source_count)
                              : FAR_OK;
}

/* Takes references to the sources' imports for the destination on `device`. If no destination is on
 * that device, each source's import for its own GPU is used. */
static far_status hold_imports(far_gpu_pull *pull, int device)
{
    const far_region_table *destinations = &pull->entered[FAR_GPU_PULL_TO];
    const uint8_t *uuid = NULL;
    for (uint32_t i = 0; i < destinations->count && !uuid && device >= 0; i++)
        if (far_region_view_of(destinations->regions[i])->device == device)
            uuid = far_region_view_of(destinations->regions[i])->uuid;
    drop_resources(pull);
    far_status status = FAR_OK;
    bool remappable = false;
    far_lock(&pull->endpoint->lock);
    for (uint32_t i = 0; i < pull->source_count && status == FAR_OK; i++) {
        const far_region_view *source = pull->sources[i];
        pull->held[i] = far_gpu_ipc_hold_import(pull->endpoint, source, uuid ? uuid : source->uuid,
                                                &pull->move.from.regions[i]);
        status = pull->held[i] ? FAR_OK : FAR_PENDING;
        pull->held_count += status == FAR_OK;
        remappable |= (source->span & FAR_GPU_SPAN_REMAPPABLE) != 0;
    }
    /* Only a read needs a remap check: the initiator of a write has checked its own memory. */
    if (status == FAR_OK && remappable && pull->chunk)
        status = far_gpu_ipc_request_check(pull->endpoint, &pull->check);
    far_unlock(&pull->endpoint->lock);
    pull->move.from.count = pull->held_count;
    return status;
}

/* The bytes that were read are valid once the owner has confirmed that it still has those pages at
 * their address. Otherwise the transfer starts afresh, with new imports. */
static far_status await_check(far_gpu_pull *pull)
{
    if (!pull->check)
        return FAR_OK;
    if (atomic_load(&pull->endpoint->cuda.checks_answered) < pull->check) {
        leave_regions(pull); /* Deregistering must not wait for a stopped owner. */
        return FAR_PENDING;
    }
    pull->check = 0;
    for (uint32_t i = 0; i < pull->held_count; i++)
        if (far_gpu_ipc_import_is_revoked(pull->held[i]))
            return FAR_REQUEST_DENIED;
    return FAR_OK;
}

static far_status resolve_sources(far_gpu_pull *pull)
{
    if (!pull->endpoint->cuda.sibling && pull->source_count &&
        pull->sources[0]->kind == FAR_KIND_GPU) {
        pull->imports = true;
        pull->move.foreign = pull->move.to.count && pull->move.to.regions[0].device < 0;
        return hold_imports(pull, pull->move.to.count ? pull->move.to.regions[0].device : -1);
    }
    for (uint32_t i = 0; i < pull->source_count; i++) {
        const far_region_view *source = pull->sources[i];
        far_region *region = NULL;
        if (pull->endpoint->cuda.sibling) {
            FAR_TRY(far_gpu_ipc_enter_sibling(pull->endpoint, source->key, &region));
            add_entered(pull, FAR_GPU_PULL_FROM, region);
        } else if (source->allocation) {
            FAR_TRY(add_alias(pull, FAR_GPU_PULL_FROM, source->allocation,
                              source->allocation_offset, source->length));
        } else {
            return FAR_PENDING;
        }
    }
    return FAR_OK;
}

/* If a source has gone, that error takes precedence, since it explains a missing import. */
far_status far_gpu_pull_sources(far_gpu_pull *pull)
{
    far_status status = resolve_sources(pull);
    FAR_TRY(check_sources(pull));
    return status;
}

/* ---- Moving ---- */

/* Returns false for a side that is empty, or that mixes host and GPU memory. */
static bool find_devices(const far_gpu_side *side, uint64_t *devices)
{
    uint32_t on_gpus = 0;
    *devices = 0;
    for (uint32_t i = 0; i < side->count; i++) {
        on_gpus += side->regions[i].device >= 0;
        *devices |= side->regions[i].device >= 0 ? UINT64_C(1) << side->regions[i].device : 0;
    }
    return side->count && (!on_gpus || on_gpus == side->count);
}

static far_status choose_devices(far_gpu_pull *pull)
{
    uint64_t to = 0;
    uint64_t from = 0;
    if (!find_devices(&pull->move.to, &to) || !find_devices(&pull->move.from, &from) ||
        !(to | from))
        return FAR_FAIL(FAR_ERR_MISMATCH, "the regions are not of the kinds that a GPU can join");
    pull->devices = to ? to : from;
    return FAR_OK;
}

static far_status start_device(far_gpu_pull *pull)
{
    far_gpu_move *move = &pull->move;
    /* Only a pull of imports leaves its regions early, and those are all destinations. */
    if (pull->outside)
        FAR_TRY(far_regions_enter(&pull->entered[FAR_GPU_PULL_TO]));
    pull->outside = false;
    pull->begun = true;
    move->device = __builtin_ctzll(pull->devices);
    pull->devices &= pull->devices - 1;
    if (pull->imports && move->from.regions[0].device != move->device &&
        move->to.regions[0].device >= 0 && hold_imports(pull, move->device) != FAR_OK)
        return pull->chunk ? FAR_REQUEST_DENIED : far_gpu_pull_explain_no_import(pull);
    far_status status = far_gpu_move_start(move);
    if (move->staged && !pull->stages) {
        pull->stages = true;
        atomic_fetch_add(&pull->endpoint->cuda.staging, 1);
    }
    return status;
}

static void enqueue(far_gpu_pull *pull)
{
    far_gpu_ipc_endpoint *cuda = &pull->endpoint->cuda;
    far_lock(&cuda->lock);
    far_dlist_append(&cuda->pulls, &pull->node);
    far_unlock(&cuda->lock);
}

far_status far_gpu_pull_start(far_gpu_pull *pull, far_status prepared)
{
    far_status status = prepared == FAR_OK ? choose_devices(pull) : prepared;
    if (status == FAR_OK && !far_loop_current())
        status = start_device(pull);
    if (status > FAR_PENDING) {
        far_gpu_pull_discard(pull);
        return status;
    }
    enqueue(pull);
    return FAR_PENDING;
}

static bool is_ordered_to_stop(const far_gpu_pull *pull)
{
    return pull->chunk && far_chunk_order(pull->chunk) != FAR_ORDER_GO;
}

/* Returns whether the pull has ended. */
static bool advance(far_gpu_pull *pull)
{
    bool closing = atomic_load(&pull->endpoint->cuda.closing);
    bool stop = closing || is_ordered_to_stop(pull);
    far_status status = pull->move.step ? far_gpu_move_advance(&pull->move, stop) : FAR_OK;
    while (status == FAR_OK && (pull->devices || pull->check)) {
        if (stop)
            status = FAR_FAIL(FAR_ERR_CANCELLED, "the transfer was stopped");
        else
            status = pull->check && pull->begun ? await_check(pull) : start_device(pull);
    }
    if (status == FAR_PENDING) {
        enqueue(pull);
        return false;
    }
    if (status == FAR_ERR_CANCELLED && closing)
        status = explain_closing(pull->endpoint);
    far_status sources = check_sources(pull);
    release_memory(pull);
    pull->finish(pull, sources == FAR_OK ? status : sources);
    retire(pull);
    return true;
}

static far_gpu_pull *claim(far_gpu_ipc_endpoint *cuda, bool stopping)
{
    far_gpu_pull *found = NULL;
    far_lock(&cuda->lock);
    for (far_dlist *node = cuda->pulls.next; node != &cuda->pulls && !found; node = node->next)
        if (!stopping || is_ordered_to_stop(FAR_CONTAINER(node, far_gpu_pull, node)))
            found = FAR_CONTAINER(node, far_gpu_pull, node);
    if (found)
        far_dlist_remove(&found->node);
    far_unlock(&cuda->lock);
    return found;
}

static void advance_each(far_shm_endpoint *endpoint, bool stopping)
{
    far_gpu_pull *pull;
    for (uint32_t most = atomic_load(&endpoint->cuda.pulling);
         most && (pull = claim(&endpoint->cuda, stopping)); most--)
        advance(pull);
}

static void help(far_task *task)
{
    far_shm_endpoint *endpoint = FAR_CONTAINER(task, far_shm_endpoint, cuda.helper);
    advance_each(endpoint, false);
    atomic_fetch_sub(&endpoint->cuda.pulling, 1);
}

/* A pull on the list keeps the endpoint from stopping until the helper task is itself counted in
 * `pulling`. */
static void schedule_helper(far_shm_endpoint *endpoint)
{
    far_gpu_ipc_endpoint *cuda = &endpoint->cuda;
    far_lock(&cuda->lock);
    if (!far_dlist_empty(&cuda->pulls)) {
        if (!cuda->helper.run)
            cuda->helper.run = help;
        atomic_fetch_add(&cuda->pulling, 1);
        if (!far_task_schedule(endpoint->shm->agent, &cuda->helper))
            atomic_fetch_sub(&cuda->pulling, 1);
    }
    far_unlock(&cuda->lock);
}

far_poll far_gpu_ipc_poll(far_shm_endpoint *endpoint)
{
    if (!atomic_load(&endpoint->cuda.pulling))
        return FAR_POLL_LATER;
    if (far_loop_current()) {
        schedule_helper(endpoint);
        return FAR_POLL_NEEDED;
    }
    far_gpu_pull *pull = claim(&endpoint->cuda, false);
    return pull && advance(pull) ? FAR_POLL_WORKED : FAR_POLL_NEEDED;
}

void far_gpu_ipc_cancel_pending(far_shm_endpoint *endpoint)
{
    if (far_loop_current())
        schedule_helper(endpoint);
    else
        advance_each(endpoint, true);
}

void far_gpu_ipc_drain(far_shm_endpoint *endpoint)
{
    atomic_store(&endpoint->cuda.closing, true);
    while (atomic_load(&endpoint->cuda.pulling)) {
        far_gpu_pull *pull = claim(&endpoint->cuda, false);
        if (!pull || !advance(pull))
            far_nap(DRAIN_NAP);
    }
}
