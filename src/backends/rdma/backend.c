/* The backend's table, and its opening and closing. */
#include "backends/rdma/grant.h"
#include "backends/rdma/link.h"
#include "core/agent.h"
#include "net/acceptor.h"

#include <farcopy/backend/loop.h>

#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>

static void close_backend(void *state)
{
    far_rdma *rdma = state;
    if (rdma->serving_loop) {
        far_loop_call(rdma->serving_loop, far_rdma_serving_stop, rdma);
        far_loop_destroy(rdma->serving_loop);
    }
    if (rdma->loop)
        far_loop_destroy(rdma->loop);
    far_net_listener_close(&rdma->listener);
    far_intern_clear(&rdma->blobs);
    while (rdma->port_count > 0)
        far_rdma_port_close(&rdma->ports[--rdma->port_count]);
    free(rdma);
}

/* Without memory for a new address, this returns an earlier address if there is one. */
static const far_interned *make_address(far_rdma *rdma, const far_interned *listener_blob)
{
    size_t most = 4 + listener_blob->length + rdma->port_count * FAR_RDMA_ADDRESS_BYTES;
    far_writer writer = {.buffer = malloc(most), .capacity = most};
    far_write_number(&writer, listener_blob->length, 2);
    far_write_bytes(&writer, listener_blob->bytes, listener_blob->length);
    far_write_number(&writer, rdma->port_count, 2);
    for (size_t i = 0; i < rdma->port_count; i++)
        far_rdma_address_write(&writer, &rdma->ports[i].address);
    const far_interned *blob =
        writer.buffer ? far_intern(&rdma->blobs, writer.buffer, writer.used) : NULL;
    free(writer.buffer);
    return blob ? blob : atomic_load(&rdma->blobs);
}

static far_status start(far_rdma *rdma)
{
    const far_agent_options *settings = far_agent_settings(rdma->agent);
    FAR_TRY(far_rdma_ports_open(settings, rdma->ports, &rdma->port_count));
    FAR_TRY(far_net_listener_open(&rdma->listener, settings, far_agent_identity(rdma->agent)->name,
                                  FAR_RDMA_SERVICE));
    rdma->staging = far_agent_staging(rdma->agent);
    if (!make_address(rdma, rdma->listener.blob))
        return FAR_FAIL_MEMORY("the agent's addresses");
    FAR_TRY(far_loop_create("far-rdma", far_agent_cpus(rdma->agent), &rdma->loop));
    for (size_t i = 0; i < rdma->port_count; i++) {
        far_rdma_port *port = &rdma->ports[i];
        rdma->locations[i] = port->location;
        rdma->locations_differ |= strcmp(port->location.path, rdma->locations[0].path) != 0;
        port->watch = (far_watch){far_rdma_on_completions, port->channel->fd};
        FAR_TRY(far_loop_watch(rdma->loop, &port->watch, EPOLLIN));
    }
    FAR_TRY(far_loop_create("far-rdma-serve", far_agent_cpus(rdma->agent), &rdma->serving_loop));
    return far_rdma_serving_start(rdma);
}

static far_status open_backend(far_agent *agent, unsigned index, uint32_t allowed, void **state)
{
    (void)allowed;
    far_rdma *rdma = calloc(1, sizeof *rdma);
    if (!rdma)
        return FAR_FAIL_MEMORY("the rdma backend");
    rdma->agent = agent;
    rdma->index = index;
    rdma->tls = far_agent_settings(agent)->tls == FAR_ON;
    far_mutex_init(&rdma->serving);
    far_dlist_init(&rdma->servers);
    far_dlist_init(&rdma->remappable);
    rdma->remap_check.run = far_rdma_check_remaps;
    far_status status;
    /* Whoever asks for encryption must not get a path that sends in the clear. */
    if (rdma->tls && !far_agent_settings(agent)->paths)
        status = FAR_FAIL(FAR_ERR_UNSUPPORTED, "tls is on, and RDMA data is not encrypted");
    else
        status = start(rdma);
    if (status == FAR_OK)
        *state = rdma;
    else
        close_backend(rdma);
    return status;
}

static bool probe(void *state, unsigned path, char *detail, size_t size)
{
    (void)path;
    const far_rdma *rdma = state;
    for (size_t i = 0, used = 0; i < rdma->port_count && used < size; i++) {
        const far_rdma_port *port = &rdma->ports[i];
        used += (size_t)snprintf(detail + used, size - used, "%s%s (%s, GID %u%s)", i ? ", " : "",
                                 port->address.name, port->address.ethernet ? "RoCE" : "InfiniBand",
                                 port->gid_index, port->use_memory_windows ? ", windows" : "");
    }
    return true;
}

static const void *address(void *state, size_t *length)
{
    far_rdma *rdma = state;
    const far_interned *blob =
        make_address(rdma, far_net_listener_publish(&rdma->listener, rdma->acceptor));
    *length = blob->length;
    return blob->bytes;
}

far_rdma_region *far_rdma_region_of(const far_rdma *rdma, far_region *region)
{
    void **context = far_region_context(region, rdma->index);
    void *known = __atomic_load_n(context, __ATOMIC_ACQUIRE);
    far_rdma_region *made = known ? NULL : calloc(1, sizeof *made);
    if (!made)
        return known;
    far_dlist_init(&made->grants);
    if (__atomic_compare_exchange_n(context, &known, made, false, __ATOMIC_ACQ_REL,
                                    __ATOMIC_ACQUIRE))
        return made;
    free(made);
    return known;
}

static void close_region(void *state, far_region *region)
{
    far_rdma *rdma = state;
    far_rdma_region *known = *far_region_context(region, rdma->index);
    if (!known)
        return;
    far_rdma_grants_withdraw(rdma, known);
    free(known);
}

static void revoke_sessions(void *state)
{
    far_rdma *rdma = state;
    far_loop_call(rdma->serving_loop, far_rdma_serving_revoke, rdma);
}

const far_backend far_rdma_backend = {
    .version = FAR_BACKEND_VERSION,
    .flags = FAR_BACKEND_NOTIFIES | FAR_BACKEND_CALLS | FAR_BACKEND_NETWORK,
    .name = "rdma",
    .paths = (const char *const[]){"rdma", NULL},
    .priority = 20,
    .open = open_backend,
    .close = close_backend,
    .probe = probe,
    .address = address,
    .region_close = close_region,
    .revoke = revoke_sessions,
    .link_open = far_rdma_link_open,
    .link_close = far_rdma_link_close,
    .route = far_rdma_link_route,
    .submit = far_rdma_link_submit,
    .cancel_pending = far_rdma_link_cancel_pending,
    .poll = far_rdma_link_poll,
    .set_polling = far_rdma_link_set_polling,
};
