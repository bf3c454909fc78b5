#include "backends/rdma/grant.h"

#include <farcopy/backend/clock.h>
#include <farcopy/backend/gpu_mapping.h>
#include <farcopy/backend/pinning.h>

#include <errno.h>
#include <stdlib.h>

#define BIND_TIMEOUT (5 * FAR_SECOND)

/* These addresses lie above every process's memory. A range keeps its offset within the largest
 * page. */
#define DEDICATED_IOVA_BASE (UINT64_C(1) << 62)
#define LARGEST_PAGE FAR_GIB

enum { KEY_TRIES = 8 };

/* A remote key, and the memory window or dedicated registration behind it. With neither of those,
 * the memory has to be staged. */
struct remote_key {
    far_registration *cached;
    struct ibv_mw *mw;
    struct ibv_mr *dedicated;
    uint64_t address;
    uint32_t value;
};

struct grant {
    far_dlist node; /* in its region's list, until the grant is withdrawn */
    far_rdma_grants *holder;
    unsigned port;
    uint64_t key;
    struct remote_key remote_key;
    bool retired;
    far_dlist remappable; /* in the backend's list, if the GPU memory may be remapped */
    far_region_view view;
    uint64_t stamp;
};

static void invalidate(struct remote_key *remote_key)
{
    int error = remote_key->mw ? ibv_dealloc_mw(remote_key->mw) : 0;
    if (remote_key->dedicated)
        error = far_verbs.dereg_mr(remote_key->dedicated);
    if (error) /* this fails only once the device itself is gone */
        far_log(FAR_LOG_ERROR, "rdma: invalidating a key gave errno %d", error);
    far_cache_release(remote_key->cached);
    *remote_key = (struct remote_key){.value = remote_key->value};
}

/* ---- Opening ---- */

static far_status await_bind(far_rdma_port *port)
{
    struct ibv_wc completion;
    int count = 0;
    for (uint64_t until = far_now() + BIND_TIMEOUT; count == 0 && far_now() < until; far_relax())
        count = ibv_poll_cq(port->bind_cq, 1, &completion);
    if (count == 1 && completion.status == IBV_WC_SUCCESS)
        return FAR_OK;
    return FAR_FAIL(FAR_ERR_DEVICE, "binding a window on %s: %s", port->address.name,
                    count == 1 ? far_verbs.wc_status_str(completion.status) : "no completion");
}

/* Memory windows that would get a retired key stay allocated meanwhile, so that the card picks
 * another key. */
static far_status allocate_mw(far_rdma *rdma, far_rdma_port *port, struct ibv_mw **mw)
{
    struct ibv_mw *rejected[KEY_TRIES];
    size_t count = 0;
    int error = EAGAIN;
    while (count < KEY_TRIES) {
        *mw = ibv_alloc_mw(port->domain, IBV_MW_TYPE_1);
        if (!*mw) {
            error = errno;
            break;
        }
        far_lock(&rdma->serving);
        bool retired = far_table_get(&port->retired_keys, ibv_inc_rkey((*mw)->rkey));
        far_unlock(&rdma->serving);
        if (!retired)
            break;
        rejected[count++] = *mw;
        *mw = NULL;
    }
    while (count > 0)
        (void)ibv_dealloc_mw(rejected[--count]); /* an unbound memory window exposes nothing */
    return *mw ? FAR_OK : far_verbs_fail(error, "ibv_alloc_mw", port->address.name);
}

/* A bind is a work request. A memory window of type 1 then serves every queue pair of the
 * domain. */
static far_status bind_mw(far_rdma *rdma, far_rdma_port *port, const far_region_view *view,
                          unsigned access, struct remote_key *remote_key)
{
    if (!port->bind_qp) {
        far_rdma_qp_info info;
        FAR_TRY(far_rdma_qp_create(port, port->bind_cq, 2, &port->bind_qp, &info));
        FAR_TRY(far_rdma_qp_connect(port, port->bind_qp, info, &port->address, info, 0));
    }
    FAR_TRY(allocate_mw(rdma, port, &remote_key->mw));
    struct ibv_mw_bind bind = {
        .send_flags = IBV_SEND_SIGNALED,
        .bind_info = {remote_key->cached->handle, view->address, view->length, access}};
    int error = ibv_bind_mw(port->bind_qp, remote_key->mw, &bind);
    if (error)
        return far_verbs_fail(error, "ibv_bind_mw", port->address.name);
    remote_key->address = view->address;
    remote_key->value = remote_key->mw->rkey;
    return await_bind(port);
}

/* A failed bind leaves its queue pair in error, so the next bind creates a new queue pair. */
static void destroy_bind_qp(far_rdma_port *port)
{
    struct ibv_wc completion;
    far_rdma_qp_destroy(&port->bind_qp);
    while (ibv_poll_cq(port->bind_cq, 1, &completion) > 0)
        continue;
}

static far_status register_dedicated(far_rdma_port *port, const far_region_view *view,
                                     unsigned access, struct remote_key *remote_key)
{
    far_registration dedicated = {view->address, view->length,
                                  view->device,  !(view->flags & FAR_REGION_READ_ONLY),
                                  NULL,          false};
    remote_key->address = DEDICATED_IOVA_BASE + port->addresses_used % DEDICATED_IOVA_BASE +
                          view->address % LARGEST_PAGE;
    port->addresses_used += far_round_up(view->address % LARGEST_PAGE + view->length, LARGEST_PAGE);
    far_status status;
    do
        status = far_rdma_register(port, &dedicated, remote_key->address, (int)access);
    while (status == FAR_ERR_LIMIT && far_cache_make_room(view->length, false));
    if (status == FAR_ERR_LIMIT)
        return far_cache_explain_limit(view->length);
    FAR_TRY(status);
    remote_key->dedicated = dedicated.handle;
    remote_key->value = remote_key->dedicated->rkey;
    return FAR_OK;
}

static far_status create_remote_key(far_rdma *rdma, far_rdma_port *port, far_region *region,
                                    const far_stage *stage, struct remote_key *remote_key)
{
    far_region_view view = {.device = -1};
    far_cache_request around = {0};
    if (region) {
        view = *far_region_view_of(region);
    } else {
        view.address = (uintptr_t)stage->bytes;
        view.length = stage->capacity;
        around = far_stage_slab_range(stage);
    }
    /* Atomics would add IBV_ACCESS_REMOTE_ATOMIC here, and to the owner's queue pairs. */
    unsigned access = (view.flags & FAR_REGION_NO_REMOTE_READ ? 0 : IBV_ACCESS_REMOTE_READ) |
                      (view.flags & (FAR_REGION_NO_REMOTE_WRITE | FAR_REGION_READ_ONLY)
                           ? 0
                           : IBV_ACCESS_REMOTE_WRITE);
    /* The kernel pins memory as writable if memory windows may be bound to it. */
    if (port->use_memory_windows && !(view.flags & FAR_REGION_READ_ONLY)) {
        FAR_TRY(region ? far_region_pin(region, &port->registrar, &remote_key->cached)
                       : far_cache_acquire(&port->registrar, &around, &remote_key->cached));
        if (bind_mw(rdma, port, &view, access, remote_key) == FAR_OK)
            return FAR_OK;
        far_log(FAR_LOG_INFO, "rdma: registering the region itself: %s", far_last_error());
        destroy_bind_qp(port);
        invalidate(remote_key);
    }
    return register_dedicated(port, &view, access, remote_key);
}

static void send_answer(const struct grant *grant, far_rdma_message *answer)
{
    answer->status =
        grant->remote_key.mw || grant->remote_key.dedicated ? FAR_OK : FAR_ERR_UNSUPPORTED;
    answer->words[2] = grant->remote_key.address;
    answer->words[3] = grant->remote_key.value;
    far_rdma_control_send(grant->holder->control, answer);
}

far_status far_rdma_grant(far_rdma *rdma, far_rdma_grants *grants, far_region *region,
                          const far_stage *stage, far_rdma_message *answer)
{
    unsigned index = (unsigned)answer->words[0];
    far_rdma_port *port = &rdma->ports[index];
    far_table *table = &grants->by_port[index];
    if (far_table_get(table, answer->words[1]))
        return FAR_FAIL(FAR_ERR_PROTOCOL, "a region was asked for twice");
    FAR_TRY(far_table_reserve(table, 1));
    far_rdma_region *known = region ? far_rdma_region_of(rdma, region) : NULL;
    struct grant *grant = region && !known ? NULL : malloc(sizeof *grant);
    if (!grant)
        return FAR_FAIL_MEMORY("a grant");
    *grant = (struct grant){.holder = grants, .port = index, .key = answer->words[1]};
    far_dlist_init(&grant->node);
    far_dlist_init(&grant->remappable);
    if (region)
        grant->view = *far_region_view_of(region);
    bool remappable = grant->view.span & FAR_GPU_SPAN_REMAPPABLE;
    if (remappable)
        grant->stamp = far_gpu_stamp(grant->view.address, grant->view.length);
    far_status status = remappable && !grant->stamp
                            ? far_gpu_explain_unmapped(grant->view.address)
                            : create_remote_key(rdma, port, region, stage, &grant->remote_key);
    if (status == FAR_ERR_UNSUPPORTED)
        status = FAR_OK;

    far_lock(&rdma->serving);
    if (status == FAR_OK) /* so that withdrawing cannot fail */
        status = far_table_reserve(&port->retired_keys, port->grants + 1);
    if (status == FAR_OK) {
        port->grants++;
        (void)far_table_put(table, grant->key, grant); /* room was reserved */
        if (known)
            far_dlist_append(&known->grants, &grant->node);
        send_answer(grant, answer);
        if (remappable && answer->status == FAR_OK) {
            far_dlist_append(&rdma->remappable, &grant->remappable);
            far_rdma_schedule_remap_check(rdma);
        }
    }
    far_unlock(&rdma->serving);
    if (status != FAR_OK) {
        invalidate(&grant->remote_key);
        free(grant);
    }
    return status;
}

/* ---- Closing ---- */

/* Called with the `serving` lock. */
static void withdraw(far_rdma *rdma, struct grant *grant)
{
    far_dlist_remove(&grant->node);
    far_dlist_remove(&grant->remappable);
    grant->retired = grant->remote_key.mw;
    if (grant->retired)
        (void)far_table_put(&rdma->ports[grant->port].retired_keys, grant->remote_key.value, grant);
    invalidate(&grant->remote_key);
    far_rdma_message message = {.kind = FAR_RDMA_WITHDRAWN, .words = {grant->port, grant->key}};
    far_rdma_control_send(grant->holder->control, &message);
    far_rdma_control_flush(grant->holder->control);
}

void far_rdma_grants_withdraw(far_rdma *rdma, far_rdma_region *region)
{
    far_lock(&rdma->serving);
    while (!far_dlist_empty(&region->grants))
        withdraw(rdma, FAR_CONTAINER(region->grants.next, struct grant, node));
    far_unlock(&rdma->serving);
}

/* A card keeps the pages that it was given, and nothing announces that a program has unmapped them.
 * So this task withdraws such grants, and the initiator's next transfer asks for a new key. */
void far_rdma_check_remaps(far_task *task)
{
    far_rdma *rdma = FAR_CONTAINER(task, far_rdma, remap_check);
    far_lock(&rdma->serving);
    FAR_DLIST_EACH (node, &rdma->remappable) {
        struct grant *grant = FAR_CONTAINER(node, struct grant, remappable);
        if (far_gpu_stamp(grant->view.address, grant->view.length) != grant->stamp)
            withdraw(rdma, grant);
    }
    bool needed = !far_dlist_empty(&rdma->remappable);
    far_unlock(&rdma->serving);
    atomic_store(&rdma->remap_check_scheduled, false);
    if (far_cache_drop_remapped() || needed)
        far_rdma_schedule_remap_check(rdma);
}

/* The key is invalidated under the lock, since deregistering waits for nothing else. */
static void free_grant(far_rdma *rdma, struct grant *grant)
{
    far_rdma_port *port = &rdma->ports[grant->port];
    far_lock(&rdma->serving);
    far_dlist_remove(&grant->node);
    far_dlist_remove(&grant->remappable);
    invalidate(&grant->remote_key);
    if (grant->retired)
        far_table_remove(&port->retired_keys, grant->remote_key.value);
    port->grants--;
    far_unlock(&rdma->serving);
    free(grant);
}

void far_rdma_grant_forget(far_rdma *rdma, far_rdma_grants *grants, unsigned port, uint64_t key)
{
    struct grant *grant = far_table_remove(&grants->by_port[port], key);
    if (grant)
        free_grant(rdma, grant);
}

void far_rdma_grants_clear(far_rdma *rdma, far_rdma_grants *grants)
{
    for (size_t port = 0; port < rdma->port_count; port++) {
        struct grant *grant;
        for (size_t position = 0; (grant = far_table_next(&grants->by_port[port], &position));)
            free_grant(rdma, grant);
        far_table_clear(&grants->by_port[port]);
    }
}
