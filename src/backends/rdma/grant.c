#include "backends/rdma/grant.h"

#include "base/clock.h"
#include "core/pin.h"
#include "memory/gpu_mapping.h"

#include <errno.h>
#include <stdlib.h>

#define BIND_PATIENCE (5 * FAR_SECOND)

/* These addresses lie above every process's memory. A range keeps its offset within the largest
 * page. */
#define OWN_ADDRESSES (UINT64_C(1) << 62)
#define LARGEST_PAGE FAR_GIB

enum { KEY_TRIES = 8 };

/* A remote key, and the memory window or dedicated registration behind it. With neither of those,
 * the memory has to be staged. */
struct door {
    far_registration *cached;
    struct ibv_mw *window;
    struct ibv_mr *own;
    uint64_t address;
    uint32_t remote_key;
};

struct grant {
    far_chain node; /* in its region's list, until the grant is withdrawn */
    far_rdma_grants *holder;
    unsigned port;
    uint64_t key;
    struct door door;
    bool retired;
    far_chain remappable; /* in the backend's list, if the GPU memory may be remapped */
    far_region_view view;
    uint64_t stamp;
};

static void shut(struct door *door)
{
    int error = door->window ? ibv_dealloc_mw(door->window) : 0;
    if (door->own)
        error = far_verbs.dereg_mr(door->own);
    if (error) /* this fails only once the device itself is gone */
        far_log(FAR_LOG_ERROR, "rdma: invalidating a key gave errno %d", error);
    far_cache_release(door->cached);
    *door = (struct door){.remote_key = door->remote_key};
}

/* ---- Opening ---- */

static far_status await_bind(far_rdma_port *port)
{
    struct ibv_wc completion;
    int count = 0;
    for (uint64_t until = far_now() + BIND_PATIENCE; count == 0 && far_now() < until; far_relax())
        count = ibv_poll_cq(port->binds, 1, &completion);
    if (count == 1 && completion.status == IBV_WC_SUCCESS)
        return FAR_OK;
    return FAR_FAIL(FAR_ERR_DEVICE, "binding a window on %s: %s", port->address.name,
                    count == 1 ? far_verbs.wc_status_str(completion.status) : "no completion");
}

/* Memory windows that would get a retired key stay allocated meanwhile, so that the card picks
 * another key. */
static far_status allocate_window(far_rdma *rdma, far_rdma_port *port, struct ibv_mw **window)
{
    struct ibv_mw *unfit[KEY_TRIES];
    size_t count = 0;
    int error = EAGAIN;
    while (count < KEY_TRIES) {
        *window = ibv_alloc_mw(port->domain, IBV_MW_TYPE_1);
        if (!*window) {
            error = errno;
            break;
        }
        far_lock(&rdma->serving);
        bool retired = far_table_get(&port->retired_keys, ibv_inc_rkey((*window)->rkey));
        far_unlock(&rdma->serving);
        if (!retired)
            break;
        unfit[count++] = *window;
        *window = NULL;
    }
    while (count > 0)
        (void)ibv_dealloc_mw(unfit[--count]); /* an unbound memory window exposes nothing */
    return *window ? FAR_OK : far_verbs_fail(error, "ibv_alloc_mw", port->address.name);
}

/* A bind is a work request. A memory window of type 1 then serves every queue pair of the
 * domain. */
static far_status bind_window(far_rdma *rdma, far_rdma_port *port, const far_region_view *view,
                              unsigned access, struct door *door)
{
    if (!port->binder) {
        far_rdma_end end;
        FAR_TRY(far_rdma_pair_create(port, port->binds, 2, &port->binder, &end));
        FAR_TRY(far_rdma_pair_connect(port, port->binder, end, &port->address, end, 0));
    }
    FAR_TRY(allocate_window(rdma, port, &door->window));
    struct ibv_mw_bind bind = {
        .send_flags = IBV_SEND_SIGNALED,
        .bind_info = {door->cached->handle, view->address, view->length, access}};
    int error = ibv_bind_mw(port->binder, door->window, &bind);
    if (error)
        return far_verbs_fail(error, "ibv_bind_mw", port->address.name);
    door->address = view->address;
    door->remote_key = door->window->rkey;
    return await_bind(port);
}

/* A failed bind leaves its queue pair in error, so the next bind creates a new queue pair. */
static void drop_binder(far_rdma_port *port)
{
    struct ibv_wc completion;
    far_rdma_pair_destroy(&port->binder);
    while (ibv_poll_cq(port->binds, 1, &completion) > 0)
        continue;
}

static far_status register_own(far_rdma_port *port, const far_region_view *view, unsigned access,
                               struct door *door)
{
    far_registration own = {view->address, view->length,
                            view->device,  !(view->flags & FAR_REGION_READ_ONLY),
                            NULL,          false};
    door->address =
        OWN_ADDRESSES + port->addresses_used % OWN_ADDRESSES + view->address % LARGEST_PAGE;
    port->addresses_used += far_round_up(view->address % LARGEST_PAGE + view->length, LARGEST_PAGE);
    far_status status;
    do
        status = far_rdma_register(port, &own, door->address, (int)access);
    while (status == FAR_ERR_LIMIT && far_cache_make_room(view->length, false));
    if (status == FAR_ERR_LIMIT)
        return far_cache_explain_limit(view->length);
    FAR_TRY(status);
    door->own = own.handle;
    door->remote_key = door->own->rkey;
    return FAR_OK;
}

static far_status open_door(far_rdma *rdma, far_rdma_port *port, far_region *region,
                            const far_stage *stage, struct door *door)
{
    far_region_view view = {.device = -1};
    far_cache_request around = {0};
    if (region) {
        view = *far_region_view_of(region);
    } else {
        view.address = (uintptr_t)stage->bytes;
        view.length = stage->capacity;
        around = far_stage_surroundings(stage);
    }
    /* Atomics would add IBV_ACCESS_REMOTE_ATOMIC here, and to the owner's queue pairs. */
    unsigned access = (view.flags & FAR_REGION_NO_REMOTE_READ ? 0 : IBV_ACCESS_REMOTE_READ) |
                      (view.flags & (FAR_REGION_NO_REMOTE_WRITE | FAR_REGION_READ_ONLY)
                           ? 0
                           : IBV_ACCESS_REMOTE_WRITE);
    /* The kernel pins memory as writable if memory windows may be bound to it. */
    if (port->may_bind && !(view.flags & FAR_REGION_READ_ONLY)) {
        FAR_TRY(region ? far_region_pin(region, &port->registrar, &door->cached)
                       : far_cache_acquire(&port->registrar, &around, &door->cached));
        if (bind_window(rdma, port, &view, access, door) == FAR_OK)
            return FAR_OK;
        far_log(FAR_LOG_INFO, "rdma: registering the region itself: %s", far_last_error());
        drop_binder(port);
        shut(door);
    }
    return register_own(port, &view, access, door);
}

static void send_answer(const struct grant *grant, far_rdma_message *answer)
{
    answer->status = grant->door.window || grant->door.own ? FAR_OK : FAR_ERR_UNSUPPORTED;
    answer->words[2] = grant->door.address;
    answer->words[3] = grant->door.remote_key;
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
    far_chain_init(&grant->node);
    far_chain_init(&grant->remappable);
    if (region)
        grant->view = *far_region_view_of(region);
    bool remappable = grant->view.span & FAR_GPU_SPAN_REMAPPABLE;
    if (remappable)
        grant->stamp = far_gpu_stamp(grant->view.address, grant->view.length);
    far_status status = remappable && !grant->stamp
                            ? far_gpu_explain_unmapped(grant->view.address)
                            : open_door(rdma, port, region, stage, &grant->door);
    if (status == FAR_ERR_UNSUPPORTED)
        status = FAR_OK;

    far_lock(&rdma->serving);
    if (status == FAR_OK) /* so that withdrawing cannot fail */
        status = far_table_reserve(&port->retired_keys, port->grants + 1);
    if (status == FAR_OK) {
        port->grants++;
        (void)far_table_put(table, grant->key, grant); /* room was reserved */
        if (known)
            far_chain_append(&known->grants, &grant->node);
        send_answer(grant, answer);
        if (remappable && answer->status == FAR_OK) {
            far_chain_append(&rdma->remappable, &grant->remappable);
            far_rdma_begin_patrol(rdma);
        }
    }
    far_unlock(&rdma->serving);
    if (status != FAR_OK) {
        shut(&grant->door);
        free(grant);
    }
    return status;
}

/* ---- Closing ---- */

/* Called with the `serving` lock. */
static void withdraw(far_rdma *rdma, struct grant *grant)
{
    far_chain_remove(&grant->node);
    far_chain_remove(&grant->remappable);
    grant->retired = grant->door.window;
    if (grant->retired)
        (void)far_table_put(&rdma->ports[grant->port].retired_keys, grant->door.remote_key, grant);
    shut(&grant->door);
    far_rdma_message word = {.kind = FAR_RDMA_WITHDRAWN, .words = {grant->port, grant->key}};
    far_rdma_control_send(grant->holder->control, &word);
    far_rdma_control_flush(grant->holder->control);
}

void far_rdma_grants_withdraw(far_rdma *rdma, far_rdma_region *region)
{
    far_lock(&rdma->serving);
    while (!far_chain_empty(&region->grants))
        withdraw(rdma, FAR_CONTAINER(region->grants.next, struct grant, node));
    far_unlock(&rdma->serving);
}

/* A card keeps the pages that it was given, and nothing announces that a program has unmapped them.
 * So this task withdraws such grants, and the initiator's next transfer asks for a new key. */
void far_rdma_patrol(far_task *task)
{
    far_rdma *rdma = FAR_CONTAINER(task, far_rdma, patrol);
    far_lock(&rdma->serving);
    FAR_CHAIN_EACH (node, &rdma->remappable) {
        struct grant *grant = FAR_CONTAINER(node, struct grant, remappable);
        if (far_gpu_stamp(grant->view.address, grant->view.length) != grant->stamp)
            withdraw(rdma, grant);
    }
    bool needed = !far_chain_empty(&rdma->remappable);
    far_unlock(&rdma->serving);
    atomic_store(&rdma->patrolling, false);
    if (far_cache_drop_remapped() || needed)
        far_rdma_begin_patrol(rdma);
}

/* The key is invalidated under the lock, since deregistering waits for nothing else. */
static void end(far_rdma *rdma, struct grant *grant)
{
    far_rdma_port *port = &rdma->ports[grant->port];
    far_lock(&rdma->serving);
    far_chain_remove(&grant->node);
    far_chain_remove(&grant->remappable);
    shut(&grant->door);
    if (grant->retired)
        far_table_remove(&port->retired_keys, grant->door.remote_key);
    port->grants--;
    far_unlock(&rdma->serving);
    free(grant);
}

void far_rdma_grant_forget(far_rdma *rdma, far_rdma_grants *grants, unsigned port, uint64_t key)
{
    struct grant *grant = far_table_remove(&grants->by_port[port], key);
    if (grant)
        end(rdma, grant);
}

void far_rdma_grants_clear(far_rdma *rdma, far_rdma_grants *grants)
{
    for (size_t port = 0; port < rdma->port_count; port++) {
        struct grant *grant;
        for (size_t position = 0; (grant = far_table_next(&grants->by_port[port], &position));)
            end(rdma, grant);
        far_table_clear(&grants->by_port[port]);
    }
}
