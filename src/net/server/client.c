#include "net/server/client.h"

#include "core/agent.h"
#include "net/server/server.h"

#include <farcopy/backend/clock.h>
#include <farcopy/backend/sized.h>

#include <stdlib.h>

#define CLOSE_PAUSE (200 * FAR_MICROSECOND)

struct client {
    far_net_service *service;
    far_dlist node;
    uint64_t ticket;
    uint64_t incarnation;
    uint64_t link;
    far_session *session;
    void *context;
    bool closing;
    uint64_t disconnected_at; /* when one of its initiator's connections last ended, or 0 */
};

static struct client *client_at(far_dlist *node)
{
    return FAR_CONTAINER(node, struct client, node);
}

static far_net_service *service_at(far_dlist *node)
{
    return FAR_CONTAINER(node, far_net_service, node);
}

/* ---- Ending clients ------------------------------------------------------------------------ */

/* Returns whether the client has ended. If not, the sweep goes on with it. */
static bool try_to_close(struct client *client)
{
    far_net_service *service = client->service;
    far_network *network = service->network;
    client->closing = true;
    if (client->context &&
        service->ops.client_close(service->state, client->context) == FAR_PENDING) {
        far_loop_defer(network->loop, &network->client_task, CLOSE_PAUSE);
        return false;
    }
    far_session_close(client->session);
    far_table_remove(&network->clients, client->ticket);
    far_dlist_remove(&client->node);
    atomic_fetch_sub(&network->client_count, 1);
    free(client);
    return true;
}

void far_net_clients_note_disconnect(far_network *network, const far_hello *hello)
{
    FAR_DLIST_EACH (service, &network->services)
        FAR_DLIST_EACH (node, &service_at(service)->clients) {
            if (client_at(node)->incarnation != hello->incarnation)
                continue;
            client_at(node)->disconnected_at = far_now();
            far_loop_defer(network->loop, &network->client_task, FAR_NET_CLIENT_LINGER);
        }
}

static bool is_abandoned(far_network *network, struct client *client, uint64_t now)
{
    if (!client->disconnected_at)
        return false;
    if (now < client->disconnected_at + FAR_NET_CLIENT_LINGER) {
        far_loop_defer(network->loop, &network->client_task,
                       client->disconnected_at + FAR_NET_CLIENT_LINGER - now);
        return false;
    }
    client->disconnected_at = 0;
    return !far_net_servers_have_link(network, client->incarnation, client->link);
}

void far_net_clients_sweep(far_task *task)
{
    far_network *network = FAR_CONTAINER(task, far_network, client_task);
    uint64_t now = far_now();
    FAR_DLIST_EACH (service, &network->services)
        FAR_DLIST_EACH (node, &service_at(service)->clients)
            if (client_at(node)->closing || is_abandoned(network, client_at(node), now))
                (void)try_to_close(client_at(node));
}

struct close_request {
    far_network *network;
    const far_net_service *service; /* whose clients end; null for the revoked ones of all */
    bool pending;
};

static void close_on_loop(void *argument)
{
    struct close_request *request = argument;
    request->pending = false;
    FAR_DLIST_EACH (service, &request->network->services)
        FAR_DLIST_EACH (node, &service_at(service)->clients)
            if (request->service ? request->service == service_at(service)
                                 : far_session_revoked(client_at(node)->session))
                request->pending |= !try_to_close(client_at(node));
    if (request->service && !request->pending)
        far_dlist_remove(&((far_net_service *)request->service)->node);
    if (far_dlist_empty(&request->network->services))
        far_loop_cancel(request->network->loop, &request->network->client_task);
}

static void close_clients(far_network *network, const far_net_service *service)
{
    for (struct close_request request = {network, service, false};; far_nap(CLOSE_PAUSE)) {
        far_loop_call(network->loop, close_on_loop, &request);
        if (!request.pending)
            return;
    }
}

/* A client that is being opened meanwhile cannot enter its session, and so is never served. */
void far_net_clients_revoke(void *state)
{
    far_network *network = state;
    if (atomic_load(&network->client_count))
        close_clients(network, NULL);
}

/* ---- Requests ------------------------------------------------------------------------------ */

static far_status open_client(far_net_service *service, const far_hello *hello,
                              uint64_t metadata_epoch, far_writer *reply)
{
    far_network *network = service->network;
    FAR_DLIST_EACH (node, &service->clients)
        if (client_at(node)->incarnation == hello->incarnation && !try_to_close(client_at(node)))
            return FAR_PENDING;
    FAR_TRY(far_table_reserve(&network->clients, 1));
    struct client *client = calloc(1, sizeof *client);
    if (!client)
        return FAR_FAIL_MEMORY("a client");
    /* The backend numbers its notifications by itself, so it needs a session of its own. */
    far_status status =
        far_session_open(network->agent, hello->name, hello->incarnation, hello->link ^ service->id,
                         metadata_epoch, &client->session);
    if (status != FAR_OK) {
        free(client);
        return status;
    }
    client->service = service;
    client->ticket = ++network->tickets;
    client->incarnation = hello->incarnation;
    client->link = hello->link;
    far_dlist_append(&service->clients, &client->node);
    atomic_fetch_add(&network->client_count, 1);
    uint64_t least_epoch = far_sessions_least_epoch(&network->agent->sessions, hello->name);
    far_write_number(reply, client->ticket, 8);
    far_write_number(reply, far_min(least_epoch, metadata_epoch), 8);
    return far_table_put(&network->clients, client->ticket, client); /* has room */
}

static far_status serve_client(struct client *client, far_reader *request, far_writer *reply)
{
    const far_net_service *service = client->service;
    FAR_TRY(far_session_enter(client->session));
    far_status status = request->left ? service->ops.serve(service->state, client->session,
                                                           &client->context, request, reply)
                                      : FAR_OK;
    far_session_leave(client->session);
    if (status == FAR_OK && reply->failed)
        return FAR_FAIL(FAR_ERR_LIMIT, "a reply has at most %d bytes", FAR_MAX_CONTROL);
    return status;
}

far_status far_net_clients_serve(far_network *network, const far_hello *hello,
                                 uint64_t metadata_epoch, far_reader *request, far_writer *reply)
{
    uint64_t id = far_read_number(request, 8);
    uint64_t ticket = far_read_number(request, 8);
    if (atomic_load(&network->closing))
        return FAR_PENDING;
    if (ticket) {
        struct client *client = far_table_get(&network->clients, ticket);
        bool own = client && client->incarnation == hello->incarnation;
        if (own && id == FAR_NET_GOODBYE)
            return try_to_close(client) ? FAR_OK : FAR_PENDING;
        if (!own || client->closing || client->service->id != id)
            return FAR_FAIL(FAR_ERR_CLOSED, "the client has ended");
        return serve_client(client, request, reply);
    }
    FAR_DLIST_EACH (node, &network->services)
        if (service_at(node)->id == id)
            return open_client(service_at(node), hello, metadata_epoch, reply);
    return FAR_FAIL(FAR_ERR_UNSUPPORTED, "'%s' does not offer that path",
                    far_agent_identity(network->agent)->name);
}

/* ---- Services ------------------------------------------------------------------------------ */

/* No connection exists while the agent's backends are being opened, so the loop is not asked. */
far_status far_net_service_open(far_agent *agent, const char *name, const far_net_service_ops *ops,
                                void *state, far_net_service **service)
{
    far_net_service ours = {.state = state};
    FAR_TRY(far_sized_read(&ours.ops, sizeof ours.ops, ops, "far_net_service_ops"));
    if (!ours.ops.serve || !ours.ops.client_close || !ours.ops.reset)
        return FAR_FAIL(FAR_ERR_INVALID, "the service %s lacks a required entry", name);
    FAR_TRY(far_name_digest(name, &ours.id));
    FAR_TRY(far_backends_require(agent, "tcp"));
    if (!(ours.network = agent->network))
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "it has no control channel: %s", far_last_error());
    far_net_service *made = malloc(sizeof *made);
    if (!made)
        return FAR_FAIL_MEMORY("a service");
    *made = ours;
    far_dlist_init(&made->clients);
    far_dlist_append(&ours.network->services, &made->node);
    *service = made;
    return FAR_OK;
}

static void detach(far_net_service *service)
{
    if (service->network)
        close_clients(service->network, service);
    service->network = NULL;
}

void far_net_service_close(far_net_service *service)
{
    detach(service);
    free(service);
}

void far_net_services_detach(far_network *network)
{
    while (!far_dlist_empty(&network->services))
        detach(service_at(network->services.next));
    far_table_clear(&network->clients);
}
