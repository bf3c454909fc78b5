/* A thread of the owner's program that waits for a peer answers calls itself.
 *
 * Its waits are short and frequent, and a call that came between two of them would wake the loop
 * for nothing. So the owner takes a *lease* on the queue, which outlasts the wait. An initiator
 * then rings no doorbell for a call at first, but only if it waits and gets no prompt answer. For
 * calls that nobody waits for, the loop looks at the queues periodically until the lease has run
 * out. */
#include "backends/shm/server.h"

#define LEASE_PERIOD FAR_MILLISECOND

#define CONNECTION_AT(link) FAR_CONTAINER(link, far_shm_server_connection, served_node)

/* An initiator puts a request and then loads `leased`, so one side sees the other's store. */
void far_shm_leases_check(far_task *task)
{
    far_shm *shm = FAR_CONTAINER(task, far_shm, lease_check);
    far_lock(&shm->served_lock);
    bool continues = shm->leasing = shm->lease_renewed;
    shm->lease_renewed = false;
    FAR_DLIST_EACH (node, &shm->served)
        if (!continues)
            atomic_store(&CONNECTION_AT(node)->endpoint.queue->owner.leased, 0);
    far_unlock(&shm->served_lock);
    FAR_DLIST_EACH (node, &shm->served)
        if (!CONNECTION_AT(node)->closing && far_shm_has_urgent(CONNECTION_AT(node)))
            far_shm_server_wake(CONNECTION_AT(node));
    if (continues)
        far_loop_defer(shm->loop, task, LEASE_PERIOD);
}

/* Renews the leases, and returns a connection that has an urgent request, with a reference, or
 * null. The next search begins after that connection. */
static far_shm_server_connection *find_request(far_shm *shm)
{
    far_shm_server_connection *found = NULL;
    if (!far_try_lock(&shm->served_lock))
        return NULL;
    bool begins = !shm->leasing && !far_dlist_empty(&shm->served);
    shm->leasing |= begins;
    shm->lease_renewed = true;
    unsigned position = 0;
    unsigned found_at = 0;
    FAR_DLIST_EACH (node, &shm->served) {
        far_shm_doorbell *doorbell = &CONNECTION_AT(node)->endpoint.queue->owner;
        if (!atomic_load_explicit(&doorbell->leased, memory_order_relaxed))
            atomic_store(&doorbell->leased, 1);
        position++;
        if (found_at <= shm->last_served && (!found || position > shm->last_served) &&
            far_shm_has_urgent(CONNECTION_AT(node))) {
            found = CONNECTION_AT(node);
            found_at = position;
        }
    }
    if (found) {
        far_refs_hold(&found->refs);
        shm->last_served = found_at;
    }
    far_unlock(&shm->served_lock);
    if (begins)
        far_loop_defer(shm->loop, &shm->lease_check, LEASE_PERIOD);
    return found;
}

bool far_shm_serve_as_waiter(void *state, uint64_t incarnation, void **held)
{
    (void)incarnation, (void)held;
    far_shm_server_connection *connection = find_request(state);
    if (!connection)
        return false;
    far_read_lock(&connection->endpoint.use);
    bool served = connection->endpoint.up && far_shm_serve_call(connection);
    far_read_unlock(&connection->endpoint.use);
    far_shm_server_connection_drop(connection);
    return served;
}
