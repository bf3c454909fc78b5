/* Answers the requests of wire.h, on the agent's loop. Whatever is slow is begun on another thread,
 * and reported when the request is repeated. */
#include "backends/rdma/owner/server.h"

#include "backends/rdma/pins.h"
#include "backends/rdma/room.h"

#include <stdio.h>
#include <stdlib.h>

/* A failure to pin is reported for this long, which outlasts the pause between a request's repeats.
 * A later request has the region pinned again. */
#define FAILURE_LIFE (250 * FAR_MILLISECOND)

/* ---- Connections ---- */

static far_status accept_connection(far_rdma_server *server)
{
    far_reader theirs = {server->theirs, server->their_length, false};
    far_writer ours = {.buffer = server->ours, .capacity = sizeof server->ours};
    FAR_TRY(far_rdma_connection_make(server->domain, &server->shape, &theirs, &ours,
                                     &server->connection));
    server->our_length = ours.used;
    return server->shape.messages
               ? far_rdma_mailbox_open(server->domain, server->connection, &server->mailbox)
               : FAR_OK;
}

static void run_opening(far_task *task)
{
    far_rdma_server *server = FAR_CONTAINER(task, far_rdma_server, task);
    far_error_keep(&server->outcome, accept_connection(server));
    atomic_store(&server->working, false);
}

static void run_closing(far_task *task)
{
    far_rdma_server *server = FAR_CONTAINER(task, far_rdma_server, task);
    if (server->connection && !server->rdma->provider->destroy(server->connection, server->drained))
        far_rdma_pins_withdraw(server->domain);
    server->connection = NULL;
    far_rdma_mailbox_close(server->mailbox);
    server->mailbox = NULL;
    far_rdma_leases_free(server);
    atomic_store(&server->working, false);
}

static void begin_task(far_rdma_server *server, far_work_queue *queue, void (*run)(far_task *))
{
    atomic_store(&server->working, true);
    server->task.run = run;
    far_work_queue_add(queue, &server->task);
}

/* Gives FAR_OK once nothing that came through the connection can take effect any more. */
static far_status close_server(far_rdma_server *server)
{
    if (server->state == FAR_RDMA_SERVER_OPEN)
        server->state = FAR_RDMA_SERVER_DRAINING;
    if (atomic_load(&server->working))
        return FAR_PENDING;
    if (server->state == FAR_RDMA_SERVER_DRAINING) {
        FAR_TRY(far_rdma_server_drain_messages(server));
        FAR_TRY(far_rdma_leases_stop(server));
        server->state = FAR_RDMA_SERVER_CLOSING;
        begin_task(server, &server->rdma->disconnecting, run_closing);
        return FAR_PENDING;
    }
    far_loop_cancel(server->rdma->loop, &server->wake);
    server->state = FAR_RDMA_SERVER_CLOSED;
    return FAR_OK;
}

static far_status begin_opening(far_rdma_server *server, uint64_t attempt, far_reader *request)
{
    far_rdma *rdma = server->rdma;
    uint64_t port = far_read_number(request, 1);
    uint64_t flags = far_read_number(request, 1);
    if (request->failed || port >= rdma->port_count || request->left > sizeof server->theirs ||
        (flags & FAR_RDMA_FOR_MESSAGES && !rdma->provider->carries_messages))
        return far_rdma_malformed();
    FAR_TRY(close_server(server));
    server->domain = &rdma->domains[port];
    server->moves = atomic_load(&server->domain->port->moves);
    FAR_TRY(far_rdma_port_check(server->domain->port, server->moves));
    server->attempt = attempt;
    server->state = FAR_RDMA_SERVER_OPEN;
    server->drained = false;
    server->shape = (far_rdma_shape){flags & FAR_RDMA_FOR_MESSAGES, flags & FAR_RDMA_SMALL_PACKETS,
                                     &server->wake};
    server->their_length = request->left;
    memcpy(server->theirs, request->at, request->left);
    begin_task(server, &server->domain->connecting, run_opening);
    return FAR_PENDING;
}

/* Gives FAR_ERR_BUSY for an attempt that is over. Its initiator no longer waits for the answer. */
static far_status check_open(far_rdma_server *server, uint64_t attempt)
{
    if (!server || server->attempt != attempt || server->state != FAR_RDMA_SERVER_OPEN)
        return FAR_FAIL(FAR_ERR_BUSY, "the owner has closed the rail");
    return atomic_load(&server->working) ? FAR_PENDING : far_error_raise(&server->outcome);
}

static far_status serve_connect(far_rdma_server *server, uint64_t attempt, far_reader *request,
                                far_writer *reply)
{
    if (attempt > server->attempt)
        return begin_opening(server, attempt, request);
    FAR_TRY(check_open(server, attempt));
    if (server->mailbox && !server->serving) {
        server->serving = true;
        far_loop_defer(server->rdma->loop, &server->wake, 0);
    }
    far_rdma_place_write(reply, server->domain->sink.remote);
    far_write_bytes(reply, server->ours, server->our_length);
    return FAR_OK;
}

static far_status serve_disconnect(far_rdma_server *server, uint64_t attempt, far_reader *request,
                                   far_writer *reply)
{
    if (!server)
        return FAR_OK;
    if (attempt >= server->attempt) {
        if (server->state == FAR_RDMA_SERVER_OPEN && attempt == server->attempt)
            server->drained = far_read_number(request, 1);
        FAR_TRY(close_server(server));
        server->attempt = attempt; /* a connect that is still being repeated comes too late */
    }
    if (server->kept_attempt == attempt)
        far_write_bytes(reply, server->kept_replies, server->kept_length);
    return FAR_OK;
}

static far_status add_server(far_rdma *rdma, far_session *session, far_table *servers,
                             uint64_t rail, far_rdma_server **added)
{
    FAR_TRY(far_table_reserve(servers, 1));
    far_rdma_server *server = *added = calloc(1, sizeof *server);
    if (!server)
        return FAR_FAIL_MEMORY("a rail");
    server->rdma = rdma;
    server->session = session;
    server->wake.run = far_rdma_server_on_messages;
    return far_table_put(servers, rail, server); /* has room */
}

far_status far_rdma_client_close(void *state, void *context)
{
    (void)state;
    far_table *servers = context;
    far_rdma_server *server;
    bool pending = false;
    for (size_t position = 0; (server = far_table_next(servers, &position));)
        pending |= close_server(server) != FAR_OK;
    if (pending)
        return FAR_PENDING;
    for (size_t position = 0; (server = far_table_next(servers, &position));) {
        free(server->kept_replies);
        free(server);
    }
    far_table_clear(servers);
    free(servers);
    return FAR_OK;
}

/* ---- Regions ---- */

/* Enters a region to which peers have any access. The card checks each access by itself. */
static far_status enter_region(far_rdma *rdma, uint64_t key, far_region **region)
{
    far_status status = far_region_authorize(rdma->agent, key, FAR_READ, region);
    return status == FAR_ERR_PERMISSION ? far_region_authorize(rdma->agent, key, FAR_WRITE, region)
                                        : status;
}

static far_status serve_locate(far_rdma *rdma, far_reader *request, far_writer *reply)
{
    uint64_t key = far_read_number(request, 8);
    uint32_t ports = 0;
    far_region *region;
    if (enter_region(rdma, key, &region) == FAR_OK) {
        ports = far_rdma_ports_near(rdma, far_region_view_of(region));
        far_region_leave(region);
    }
    far_write_number(reply, ports, 4);
    return FAR_OK;
}

/* Every region is asked for before the answer is put off, so that they are pinned together. A
 * failure is reported at once, since it would be forgotten while another region is being pinned. */
static far_status serve_keys(far_rdma_server *server, far_reader *request, far_writer *reply)
{
    uint64_t now = far_now();
    uint64_t since = now - far_min(now - 1, FAILURE_LIFE);
    bool pending = false;
    bool failed = false;
    char cause[FAR_MESSAGE_BYTES] = "";
    while (request->left >= 8) {
        far_region *region;
        far_status status = enter_region(server->rdma, far_read_number(request, 8), &region);
        bool entered = status == FAR_OK;
        if (entered) {
            status = far_rdma_pin_grant(server->domain, region, since, reply);
            far_region_leave(region);
        }
        pending |= status == FAR_PENDING;
        failed |= status > FAR_PENDING;
        if (status != FAR_OK)
            far_write_number(reply, status, 1);
        if (status > FAR_PENDING && entered && !cause[0])
            (void)snprintf(cause, sizeof cause, "%s", far_last_error());
    }
    far_write_bytes(reply, cause, strlen(cause));
    return pending && !failed ? FAR_PENDING : FAR_OK;
}

static far_status serve_prefetch(far_rdma_server *server, far_reader *request, far_writer *reply)
{
    while (request->left >= 8) {
        far_region *region;
        bool offered = false;
        if (enter_region(server->rdma, far_read_number(request, 8), &region) == FAR_OK) {
            offered = far_rdma_pin_offer(server->domain, region, reply);
            far_region_leave(region);
        }
        if (!offered)
            far_write_number(reply, FAR_PENDING, 1);
    }
    return FAR_OK;
}

static far_status serve_check(far_rdma_server *server, far_reader *request)
{
    while (request->left >= 16) {
        far_region *region;
        FAR_TRY(enter_region(server->rdma, far_read_number(request, 8), &region));
        bool same = far_rdma_pin_has_export(server->domain, region, far_read_number(request, 8));
        far_region_leave(region);
        if (!same)
            return FAR_FAIL(FAR_ERR_STALE, "the owner's GPU memory has been unmapped");
    }
    return FAR_OK;
}

/* ---- Requests ---- */

static far_status serve_on_rail(far_rdma_server *server, far_rdma_kind kind, far_reader *request,
                                far_writer *reply)
{
    switch (kind) {
    case FAR_RDMA_PING:
        if (server->rdma->provider->was_closed &&
            server->rdma->provider->was_closed(server->connection))
            return FAR_FAIL(FAR_ERR_BUSY, "the owner has closed the rail");
        return far_rdma_port_check(server->domain->port, server->moves);
    case FAR_RDMA_KEYS:
        return serve_keys(server, request, reply);
    case FAR_RDMA_PREFETCH:
        return serve_prefetch(server, request, reply);
    case FAR_RDMA_CHECK:
        return serve_check(server, request);
    default:
        return far_rdma_leases_serve(server, kind, request, reply);
    }
}

far_status far_rdma_serve(void *state, far_session *session, void **context, far_reader *request,
                          far_writer *reply)
{
    uint64_t kind = far_read_number(request, 1);
    uint64_t rail = far_read_number(request, 2);
    uint64_t attempt = far_read_number(request, 8);
    if (request->failed || kind < FAR_RDMA_LOCATE || kind > FAR_RDMA_PREFETCH ||
        rail >= FAR_RDMA_MOST_RAILS)
        return far_rdma_malformed();
    if (kind == FAR_RDMA_LOCATE)
        return serve_locate(state, request, reply);
    if (!*context && !(*context = calloc(1, sizeof(far_table))))
        return FAR_FAIL_MEMORY("a client");

    far_table *servers = *context; /* by the initiator's number for the rail */
    far_rdma_server *server = far_table_get(servers, rail);
    if (kind == FAR_RDMA_DISCONNECT)
        return serve_disconnect(server, attempt, request, reply);
    if (kind == FAR_RDMA_CONNECT) {
        if (!server)
            FAR_TRY(add_server(state, session, servers, rail, &server));
        return serve_connect(server, attempt, request, reply);
    }
    /* As a fence, a release must also wait for the copies of a rail that is being closed. */
    if (kind == FAR_RDMA_RELEASE && server &&
        (server->state != FAR_RDMA_SERVER_OPEN || server->attempt != attempt))
        return server->attempt == attempt ? close_server(server) : FAR_OK;
    FAR_TRY(check_open(server, attempt));
    return serve_on_rail(server, (far_rdma_kind)kind, request, reply);
}
