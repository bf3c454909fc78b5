#include "backends/tcp/link.h"
#include "backends/tcp/server.h"
#include "core/agent.h"
#include "net/acceptor.h"
#include "util/options.h"

#include <farcopy/backend/loop.h>

#include <stdio.h>
#include <stdlib.h>

/* One stream fills about 25 Gbit/s, and costs a thread at each end. */
enum { DEFAULT_MAX_STREAMS = 8 };

far_loop *far_tcp_bulk_loop(far_tcp *tcp)
{
    unsigned turn = tcp->next_bulk_loop++ % tcp->bulk_loop_count;
    for (unsigned i = 0; tcp->next_bulk_loop == 1 && i < tcp->bulk_loop_count; i++)
        if (!tcp->bulk_loops[i] &&
            far_loop_create("far-tcp", far_agent_cpus(tcp->agent), &tcp->bulk_loops[i]) != FAR_OK)
            far_log(FAR_LOG_WARN, "tcp: bulk data has to share the agent's loop: %s",
                    far_last_error());
    far_loop *loop = tcp->bulk_loops[turn];
    return loop ? loop : tcp->loop;
}

static void close_tcp(void *state)
{
    far_tcp *tcp = state;
    far_tcp_servers_close(tcp);
    for (unsigned i = 0; i < tcp->bulk_loop_count; i++)
        if (tcp->bulk_loops[i])
            far_loop_destroy(tcp->bulk_loops[i]);
    far_net_listener_close(&tcp->listener);
    free(tcp);
}

static far_status open_tcp(far_agent *agent, unsigned index, uint32_t allowed, void **state)
{
    (void)index;
    (void)allowed;
    const far_agent_options *settings = far_agent_settings(agent);
    far_tcp *tcp = calloc(1, sizeof *tcp);
    if (!tcp)
        return FAR_FAIL_MEMORY("the tcp backend");
    tcp->agent = agent;
    tcp->loop = far_agent_loop(agent);
    tcp->staging = far_agent_staging(agent);
    tcp->spin = far_or_zero(settings->spin);
    tcp->tls = settings->tls == FAR_ON;
    tcp->streams = (unsigned)settings->tcp_streams;
    if (!tcp->streams)
        tcp->streams =
            settings->threads <= 2 ? 1 : (unsigned)far_min(settings->threads, DEFAULT_MAX_STREAMS);
    tcp->bulk_loop_count = (unsigned)far_min(settings->threads, FAR_TCP_MAX_LOOPS);
    far_dlist_init(&tcp->servers);
    far_dlist_init(&tcp->links);
    tcp->idle_task.run = far_tcp_idle_close;

    far_status status = far_net_listener_open(&tcp->listener, settings,
                                              far_agent_identity(agent)->name, FAR_TCP_SERVICE);
    if (status == FAR_OK)
        status = far_tcp_servers_open(tcp);
    if (status != FAR_OK) {
        close_tcp(tcp);
        return status;
    }
    *state = tcp;
    return FAR_OK;
}

static bool probe(void *state, unsigned path, char *detail, size_t size)
{
    (void)path;
    far_tcp *tcp = state;
    far_net_listener *listener = &tcp->listener;
    size_t used = (size_t)snprintf(detail, size, "port %u%s on", listener->ports.port,
                                   tcp->tls ? " with TLS" : "");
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
    far_tcp *tcp = state;
    const far_interned *blob = far_net_listener_publish(&tcp->listener, tcp->acceptor);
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
    .open = open_tcp,
    .close = close_tcp,
    .probe = probe,
    .address = address,
    .link_open = far_tcp_link_open,
    .link_close = far_tcp_link_close,
    .route = far_tcp_link_route,
    .submit = far_tcp_link_submit,
    .cancel_pending = far_tcp_link_cancel_pending,
    .poll = far_tcp_link_poll,
    .set_polling = far_tcp_link_set_polling,
};
