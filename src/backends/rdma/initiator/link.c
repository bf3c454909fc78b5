/* A link as the core and the control channel see it. */
#include "backends/rdma/initiator/rail.h"

#include <stdlib.h>

/* ---- Chunks ---- */

void far_rdma_link_submit(void *context, far_chunk *chunk)
{
    (void)context;
    far_rdma_rail *rail = chunk->rail_context;
    (void)far_inbox_put(&rail->inbox, chunk);
    if (far_lock_or_mark_pending(&rail->lock))
        far_rdma_rail_unlock(rail);
}

/* Posted work is left to drain, which disturbs no other transfer. Only a rail that does not drain
 * in time is reset, and its other chunks are then retried. */
static void stop_ordered(far_rdma_rail *rail)
{
    (void)far_rdma_rail_reap(rail);
    FAR_DLIST_EACH (node, &rail->posted)
        if (far_chunk_order(far_rdma_op_at(node)->chunk) == FAR_ORDER_ABANDON)
            far_rdma_rail_reset(rail);
    far_dlist *lists[] = {&rail->waiting, &rail->ready, &rail->asking};
    for (size_t i = 0; i < FAR_COUNT(lists); i++)
        FAR_DLIST_EACH (node, lists[i]) {
            far_rdma_op *op = far_rdma_op_at(node);
            far_order order = far_chunk_order(op->chunk);
            if (order != FAR_ORDER_GO && !op->scattering)
                far_rdma_op_end(op, FAR_FAIL(FAR_ERR_CANCELLED, "the transfer was stopped"));
            else if (order == FAR_ORDER_ABANDON)
                far_rdma_scatter_abandon(op);
        }
}

void far_rdma_link_cancel_pending(void *context)
{
    const far_rdma_link *link = context;
    for (far_rdma_rail *rail = link->rails; rail; rail = rail->next) {
        far_lock(&rail->lock);
        stop_ordered(rail);
        far_rdma_rail_unlock(rail);
    }
}

far_poll far_rdma_link_poll(void *context)
{
    const far_rdma_link *link = context;
    bool worked = false;
    for (far_rdma_rail *rail = link->rails; rail; rail = rail->next)
        if (atomic_load_explicit(&rail->expects, memory_order_relaxed) && far_try_lock(&rail->lock))
            worked |= far_rdma_rail_unlock(rail);
    return worked ? FAR_POLL_WORKED : FAR_POLL_SOON;
}

void far_rdma_link_set_polling(void *context, bool polling)
{
    far_rdma_link *link = context;
    if (atomic_fetch_add(&link->pollers, polling ? 1 : -1U) != 1 || polling)
        return;
    for (far_rdma_rail *rail = link->rails; rail; rail = rail->next)
        if (atomic_load(&rail->expects) && far_lock_or_mark_pending(&rail->lock))
            far_rdma_rail_unlock(rail);
}

/* ---- Events, on the loop ---- */

void far_rdma_link_opened(void *context)
{
    far_rdma_link *link = context;
    if (link->closing) /* the control is closed last, and an answer may come before that */
        return;
    link->has_client = true;
    if (far_dlist_empty(&link->node))
        far_dlist_append(&link->rdma->links, &link->node);
    far_rdma_link_announce(link);
}

/* Replies that came before the client ended are still taken. */
static void reset_rails(far_rdma_link *link)
{
    link->has_client = false;
    for (far_rdma_rail *rail = link->rails; rail; rail = rail->next) {
        far_lock(&rail->lock);
        (void)far_rdma_rail_reap(rail);
        far_rdma_rail_reset(rail);
        rail->health = FAR_RDMA_UNTRIED;
        rail->pause = rail->retry_at = 0;
        far_rdma_rail_unlock(rail);
    }
}

void far_rdma_link_reset(void *context, far_status status)
{
    far_rdma_link *link = context;
    far_error error;
    far_error_keep(&error, status);
    reset_rails(link);
    far_rdma_routes_update(&link->update);
    if (status != FAR_ERR_CLOSED)
        far_rdma_routes_fail(link, &error);
}

void far_rdma_links_check_port(far_rdma_domain *domain)
{
    FAR_DLIST_EACH (node, &domain->rdma->links) {
        far_rdma_link *link = FAR_CONTAINER(node, far_rdma_link, node);
        for (far_rdma_rail *rail = link->rails; rail; rail = rail->next) {
            if (rail->domain != domain)
                continue;
            far_lock(&rail->lock);
            bool connected =
                rail->state != FAR_RDMA_RAIL_CLOSED && rail->state != FAR_RDMA_RAIL_CLOSING;
            if (connected && far_rdma_port_check(domain->port, rail->moves) != FAR_OK)
                far_rdma_rail_fail(rail);
            if (!atomic_load(&domain->port->down))
                rail->retry_at = 0;
            far_rdma_rail_unlock(rail);
        }
        far_rdma_link_announce(link);
    }
}

/* ---- Opening and closing ---- */

static far_status read_address(far_rdma_link *link, far_reader reader)
{
    const far_rdma *rdma = link->rdma;
    link->remote_count = far_read_number(&reader, 1);
    bool locations_differ = far_read_number(&reader, 1);
    for (size_t i = 0; i < link->remote_count && i < FAR_RDMA_PORTS; i++)
        far_rdma_address_read(&reader, &link->remote_ports[i]);
    if (reader.failed || link->remote_count > FAR_RDMA_PORTS)
        return FAR_FAIL(FAR_ERR_METADATA, "the peer's RDMA address is damaged");

    bool shares_fabric = false;
    for (size_t i = 0; i < rdma->port_count; i++)
        for (size_t j = 0; j < link->remote_count; j++)
            shares_fabric |= rdma->addresses[i].fabric == link->remote_ports[j].fabric;
    if (!shares_fabric) {
        link->no_path_reason = "the peer's RDMA ports are on another kind of fabric";
        return FAR_OK;
    }
    if (locations_differ && !(link->nearness = calloc(1, sizeof *link->nearness)))
        return FAR_FAIL_MEMORY("a link");
    return far_control_open(rdma->service, link->core, link, &link->control);
}

far_status far_rdma_link_open(void *state, far_link *core, void **context)
{
    far_rdma_link *link = calloc(1, sizeof *link);
    if (!link)
        return FAR_FAIL_MEMORY("a link");
    link->rdma = state;
    link->core = core;
    link->verified_epoch = far_link_metadata_epoch(core);
    link->update.run = far_rdma_routes_update;
    link->retry.run = far_rdma_routes_retry;
    link->no_path_reason = "the peer has no RDMA port";
    far_dlist_init(&link->node);
    far_dlist_init(&link->inquiries);

    far_reader reader = {0};
    reader.at = far_link_latest_address(core, &reader.left);
    far_status status = reader.at ? read_address(link, reader) : FAR_OK;
    if (status != FAR_OK) {
        far_rdma_link_close(link);
        return status;
    }
    if (link->control)
        far_rdma_pin_ahead(link->rdma);
    *context = link;
    return FAR_OK;
}

static void begin_closing(void *context)
{
    far_rdma_link *link = context;
    link->closing = true;
    far_dlist_remove(&link->node);
    reset_rails(link);
}

static void free_on_loop(void *context)
{
    far_rdma_link *link = context;
    far_loop_cancel(link->rdma->loop, &link->update);
    far_loop_cancel(link->rdma->loop, &link->retry);
    for (far_rdma_rail *rail; (rail = link->rails); far_rdma_rail_free(rail))
        link->rails = rail->next;
    far_rdma_routes_free(link);
}

void far_rdma_link_close(void *context)
{
    far_rdma_link *link = context;
    if (link->control) {
        far_loop_call(link->rdma->loop, begin_closing, link);
        (void)far_gate_close(&link->helpers);
        far_gate_drain(&link->helpers);
        far_control_close(link->control);
        far_loop_call(link->rdma->loop, free_on_loop, link);
    }
    free(link->nearness);
    free(link);
}
