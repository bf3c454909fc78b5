/* A connection is a peer's address on an endpoint. Each end tells the other which accesses its port
 * emulates (1 byte), and its endpoint's name. */
#include "backends/rdma/ofi/ofi.h"

#include <stdlib.h>

/* For this long a connection may drain. After that its endpoint is closed, and so is the owner's.
 */
#define DRAIN_TIME (20 * FAR_MILLISECOND)
#define CXI_DRAIN_TIME (200 * FAR_MILLISECOND) /* there the owner would have to pin all again */

/* Addresses are never removed, since EFA gives one entry to all who insert the same one. An
 * endpoint that has had this many connections takes no more, and goes with the last of them. */
enum { MOST_ADMITTED = 256 };

/* Returns the endpoint with the fewest connections, or null if there is room for a new one. */
static far_ofi_endpoint *endpoint_to_share(far_ofi_port *port, bool serves)
{
    if (serves && port->bound)
        return port->bound;
    far_ofi_endpoint *best = NULL;
    size_t count = 0;
    FAR_DLIST_EACH (node, &port->endpoints) {
        far_ofi_endpoint *endpoint = FAR_CONTAINER(node, far_ofi_endpoint, node);
        if (endpoint->serves != serves || endpoint->failed || endpoint->admitted >= MOST_ADMITTED)
            continue;
        count++;
        if (!best || endpoint->users < best->users)
            best = endpoint;
    }
    return count < port->most_endpoints ? NULL : best;
}

static far_status join_endpoint(far_ofi_port *port, bool serves, far_rdma_connection *connection)
{
    far_ofi_endpoint *endpoint = endpoint_to_share(port, serves);
    if (!endpoint) {
        far_status status = far_ofi_endpoint_open(port, serves, &endpoint);
        if (status != FAR_OK) {
            far_ofi_endpoint_free(endpoint);
            return status;
        }
        far_dlist_append(&port->endpoints, &endpoint->node);
    }
    endpoint->users++;
    endpoint->admitted++;
    connection->endpoint = endpoint;
    far_lock(&endpoint->lock);
    far_dlist_append(&endpoint->connections, &connection->node);
    far_unlock(&endpoint->lock);
    return FAR_OK;
}

far_status far_ofi_create(far_rdma_port *base, const far_rdma_shape *shape,
                          const far_reader *theirs, far_writer *ours,
                          far_rdma_connection **connection)
{
    far_ofi_port *port = far_ofi_port_of(base);
    far_rdma_connection *made = calloc(1, sizeof *made);
    if (!made)
        return FAR_FAIL_MEMORY("a connection");
    made->wake = shape->wake;
    far_dlist_init(&made->issuing);
    far_dlist_init(&made->issued);
    far_dlist_init(&made->ended);
    far_lock(&port->lock);
    far_status status = join_endpoint(port, theirs != NULL, made);
    far_unlock(&port->lock);
    if (status != FAR_OK) {
        free(made);
        return status;
    }
    *connection = made;
    far_write_number(ours, port->emulated, 1);
    far_write_bytes(ours, made->endpoint->name, made->endpoint->name_length);
    return theirs ? far_ofi_connect(made, *theirs) : FAR_OK;
}

/* EFA answers only an initiator whose address it has. Slingshot needs none. */
static far_status insert_peer(far_rdma_connection *connection, const void *name)
{
    far_ofi_endpoint *endpoint = connection->endpoint;
    const far_ofi_port *port = endpoint->port;
    if (endpoint->closed || (endpoint->serves && port->kind == FAR_OFI_CXI))
        return FAR_OK; /* the connection's first use finds out that it is closed */
    int inserted = fi_av_insert(endpoint->peers, name, 1, &connection->peer, 0, NULL);
    if (inserted == 1)
        return FAR_OK;
    return far_ofi_check(inserted < 0 ? inserted : -FI_EADDRNOTAVAIL, "fi_av_insert",
                         port->base.address.name);
}

/* libfabric takes a name without its length, so it gets a copy with zeros after it. */
far_status far_ofi_connect(far_rdma_connection *connection, far_reader theirs)
{
    far_ofi_endpoint *endpoint = connection->endpoint;
    uint64_t name[FAR_OFI_NAME_BYTES / 8 + 1] = {0};
    unsigned emulated = (unsigned)far_read_number(&theirs, 1);
    if (theirs.failed || theirs.left == 0 || theirs.left > FAR_OFI_NAME_BYTES)
        return FAR_FAIL(FAR_ERR_PROTOCOL, "the peer's endpoint has a malformed name");
    memcpy(name, theirs.at, theirs.left);
    far_lock(&endpoint->port->lock);
    far_lock(&endpoint->lock);
    endpoint->emulated |= emulated | endpoint->port->emulated;
    far_status status = insert_peer(connection, name);
    far_ofi_endpoint_wake(endpoint);
    far_unlock(&endpoint->lock);
    far_unlock(&endpoint->port->lock);
    return status;
}

bool far_ofi_was_closed(far_rdma_connection *connection)
{
    return connection->endpoint->closed || connection->endpoint->failed;
}

/* Before release 2.3, closing an endpoint of EFA waits for the card's requests, and stops the
 * port's other endpoints meanwhile. So that wait is spent here, where it delays nobody else. */
static uint64_t drain_time(const far_ofi_endpoint *endpoint)
{
    const far_ofi_port *port = endpoint->port;
    if (port->kind == FAR_OFI_EFA && !endpoint->emulated && far_ofi.version() < FI_VERSION(2, 3))
        return port->base.timeout;
    return port->kind == FAR_OFI_CXI ? CXI_DRAIN_TIME : DRAIN_TIME;
}

bool far_ofi_drain(far_rdma_connection *connection)
{
    far_ofi_endpoint *endpoint = connection->endpoint;
    uint64_t until = far_now() + drain_time(endpoint);
    far_lock(&endpoint->lock);
    connection->stopped = true;
    connection->armed = false;
    while (connection->in_flight && !endpoint->closed && far_now() < until) {
        far_unlock(&endpoint->lock);
        far_nap(50 * FAR_MICROSECOND);
        far_lock(&endpoint->lock);
        (void)far_ofi_progress(endpoint);
    }
    bool drained = connection->in_flight == 0 && !connection->in_doubt;
    far_unlock(&endpoint->lock);
    return drained;
}

bool far_ofi_destroy(far_rdma_connection *connection, bool drained)
{
    far_ofi_endpoint *endpoint = connection->endpoint;
    far_ofi_port *port = endpoint->port;
    bool bound = endpoint == port->bound;
    far_lock(&port->lock);
    far_lock(&endpoint->lock);
    far_dlist_remove(&connection->node);
    bool under_way = endpoint->serves ? !drained : connection->in_flight > 0;
    far_unlock(&endpoint->lock);
    if (under_way && !bound)
        far_ofi_endpoint_close(endpoint);
    bool shut = drained || !(bound || endpoint->still_open);
    if (--endpoint->users == 0 && !bound)
        far_ofi_endpoint_free(endpoint);
    far_unlock(&port->lock);
    free(connection);
    return shut;
}
