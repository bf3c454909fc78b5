/* A thread that waits for a peer takes turns on that peer's express connection itself. It answers
 * calls, which may run on any thread, and leaves every other request and the connection's end to
 * the loop. While the waiter has the connection, the loop does not watch it for input. */
#include "net/server/server.h"

#include <farcopy/backend/clock.h>
#include <farcopy/backend/table.h>

#include <stdlib.h>

void far_net_server_drop(far_net_server *server)
{
    if (far_refs_drop(&server->refs))
        free(server);
}

/* If the table has no room, the loop goes on serving the connection alone. */
void far_net_server_note_call(far_net_server *server)
{
    far_network *network = server->network;
    if (server->hello.bulk)
        return;
    atomic_store_explicit(&network->latest_caller, server->hello.incarnation, memory_order_relaxed);
    if (atomic_load_explicit(&server->listed, memory_order_relaxed))
        return;
    far_lock(&network->callers_lock);
    far_net_server *earlier = far_table_get(&network->callers, server->hello.incarnation);
    if (far_table_put(&network->callers, server->hello.incarnation, server) == FAR_OK) {
        if (earlier)
            atomic_store(&earlier->listed, false);
        atomic_store(&server->listed, true);
    }
    far_unlock(&network->callers_lock);
}

void far_net_server_unlist(far_net_server *server)
{
    far_network *network = server->network;
    far_lock(&network->callers_lock);
    if (atomic_exchange(&server->listed, false))
        far_table_remove(&network->callers, server->hello.incarnation);
    far_unlock(&network->callers_lock);
}

static far_net_server *hold_caller(far_network *network, uint64_t incarnation)
{
    far_lock(&network->callers_lock);
    far_net_server *server = far_table_get(&network->callers, incarnation);
    if (server)
        far_refs_hold(&server->refs);
    far_unlock(&network->callers_lock);
    return server;
}

static bool is_open_to_waiters(const far_net_server *server)
{
    return !server->fenced && !server->ending && !server->needs_loop &&
           !atomic_load(&server->network->draining) &&
           (server->phase == FAR_NET_READING_REQUEST || server->request.kind == FAR_NET_CALL);
}

static bool take_turn(far_net_server *server)
{
    uint64_t served = server->record.history.served;
    server->in_waiter = true;
    far_status status = far_net_server_serve(server);
    server->in_waiter = false;
    if (status != FAR_OK)
        far_net_server_begin_ending(server, status);
    if (status != FAR_OK || server->needs_loop)
        far_loop_defer(server->socket.loop, &server->socket.again, 0);
    if (server->record.history.served == served)
        return false;
    atomic_store_explicit(&server->last_turn_at, far_now(), memory_order_relaxed);
    return true;
}

bool far_net_serve_as_waiter(void *state, uint64_t incarnation, void **held)
{
    far_network *network = state;
    uint64_t latest = atomic_load_explicit(&network->latest_caller, memory_order_relaxed);
    if (!latest || !incarnation)
        return false;
    if (incarnation == FAR_LATEST_CALLER)
        incarnation = latest;
    far_net_server *server = *held;
    if (server && (server->hello.incarnation != incarnation || !atomic_load(&server->listed))) {
        far_net_stop_serving(network, server);
        server = NULL;
    }
    if (!server)
        *held = server = hold_caller(network, incarnation);
    if (!server || !far_try_lock(&server->lock))
        return false;
    bool served = is_open_to_waiters(server) && take_turn(server);
    far_unlock(&server->lock);
    return served;
}

/* Each turn of the loop watches for input again, so only a waiter's turn has to be undone. */
void far_net_stop_serving(void *state, void *held)
{
    far_net_server *server = held;
    (void)state;
    far_lock(&server->lock);
    if (server->muted && !server->ending && far_net_turn_end(&server->socket, EPOLLIN) != FAR_OK) {
        far_net_server_begin_ending(server, FAR_ERR_SYSTEM);
        far_loop_defer(server->socket.loop, &server->socket.again, 0);
    }
    server->muted = false;
    far_unlock(&server->lock);
    far_net_server_drop(server);
}
