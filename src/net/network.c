#include "core/agent.h"
#include "net/acceptor.h"
#include "net/link/link.h"
#include "net/server/client.h"
#include "net/server/server.h"
#include "util/options.h"

#include <farcopy/backend/loop.h>

#include <stdio.h>
#include <stdlib.h>

/* One stream fills about 25 Gbit/s, and costs a thread at each end. */
enum { DEFAULT_MAX_STREAMS = 8 };

far_loop *far_net_bulk_loop(far_network *network)
{
    unsigned turn = network->next_bulk_loop++ % network->bulk_loop_count;
    for (unsigned i = 0; network->next_bulk_loop == 1 && i < network->bulk_loop_count; i++)
        if (!network->bulk_loops[i] && far_loop_create("far-tcp", far_agent_cpus(network->agent),
                                                       &network->bulk_loops[i]) != FAR_OK)
            far_log(FAR_LOG_WARN, "tcp: bulk data has to share the agent's loop: %s",
                    far_last_error());
    far_loop *loop = network->bulk_loops[turn];
    return loop ? loop : network->loop;
}

static void close_network(void *state)
{
    far_network *network = state;
    /* A backend gets its last replies out before the peers see their connections end. */
    atomic_store(&network->closing, true);
    far_net_services_detach(network);
    far_net_servers_close(network);
    network->agent->network = NULL;
    for (unsigned i = 0; i < network->bulk_loop_count; i++)
        if (network->bulk_loops[i])
            far_loop_destroy(network->bulk_loops[i]);
    far_net_listener_close(&network->listener);
    free(network);
}

static far_status open_network(far_agent *agent, unsigned index, uint32_t allowed, void **state)
{
    const far_agent_options *settings = far_agent_settings(agent);
    far_network *network = calloc(1, sizeof *network);
    if (!network)
        return FAR_FAIL_MEMORY("the tcp backend");
    network->agent = agent;
    network->index = index;
    network->listener.offers_blocks = allowed != 0;
    network->loop = far_agent_loop(agent);
    network->staging = far_agent_staging(agent);
    network->spin = far_or_zero(settings->spin);
    network->tls = settings->tls == FAR_ON;
    network->streams = (unsigned)settings->tcp_streams;
    if (!network->streams)
        network->streams =
            settings->threads <= 2 ? 1 : (unsigned)far_min(settings->threads, DEFAULT_MAX_STREAMS);
    network->bulk_loop_count = (unsigned)far_min(settings->threads, FAR_NET_MAX_LOOPS);
    far_dlist_init(&network->servers);
    far_dlist_init(&network->links);
    far_dlist_init(&network->services);
    network->client_task.run = far_net_clients_sweep;
    network->idle_task.run = far_net_idle_close;

    far_status status =
        far_net_listener_open(&network->listener, settings, far_agent_identity(agent)->name);
    if (status == FAR_OK)
        status = far_net_servers_open(network);
    if (status != FAR_OK) {
        close_network(network);
        return status;
    }
    *state = agent->network = network;
    return FAR_OK;
}

static bool probe(void *state, unsigned path, char *detail, size_t size)
{
    (void)path;
    far_network *network = state;
    far_net_listener *listener = &network->listener;
    size_t used = (size_t)snprintf(
        detail, size, "port %u%s%s on", listener->ports.port,
        listener->offers_blocks
            ? ""
            : ", for control and messages alone as it is not among paths (FARCOPY_PATHS),",
        network->tls ? " with TLS" : "");
    far_lock(&listener->lock);
    for (size_t i = 0, cards = 0; i < listener->interfaces.count && used < size; i++)
        if (listener->interfaces.list[i].number == cards)
            used += (size_t)snprintf(detail + used, size - used, "%s %s", cards++ ? "," : "",
                                     listener->interfaces.list[i].name);
    far_unlock(&listener->lock);
    return true;
}

static const void *address(void *state, size_t *length)
{
    far_network *network = state;
    const far_interned *blob = far_net_listener_publish(&network->listener, network->acceptor);
    *length = blob->length;
    return blob->bytes;
}

static const char *const paths[] = {"tcp", NULL};

const far_backend far_tcp_backend = {
    .version = FAR_BACKEND_VERSION,
    .flags = FAR_BACKEND_NOTIFIES | FAR_BACKEND_CALLS | FAR_BACKEND_NETWORK,
    .name = "tcp",
    .paths = paths,
    .priority = 30,
    .open = open_network,
    .close = close_network,
    .probe = probe,
    .address = address,
    .revoke = far_net_clients_revoke,
    .link_open = far_net_link_open,
    .link_close = far_net_link_close,
    .route = far_net_link_route,
    .submit = far_net_link_submit,
    .cancel_pending = far_net_link_cancel_pending,
    .poll = far_net_link_poll,
    .set_polling = far_net_link_set_polling,
    .serve = far_net_serve_as_waiter,
    .stop_serving = far_net_stop_serving,
};
