/* Posts and reaps. Each request is one operation of libfabric with a completion of its own, since
 * EFA has no order, no fence and no selective completion. */
#include "backends/rdma/ofi/ofi.h"

#include <stdio.h>
#include <stdlib.h>

enum { COMPLETIONS_AT_A_TIME = 64, MOST_READS = 8 };

/* What is kept in the scratch words of a far_rdma_work. It is the context of the work's requests.
 */
struct __attribute__((may_alias)) tally {
    far_dlist node;
    far_rdma_connection *connection;
    uint32_t issued;
    uint32_t completed;
};

_Static_assert(sizeof(struct tally) <= sizeof((far_rdma_work){0}.scratch), "a tally must fit");

static far_rdma_work *work_of(void *tally)
{
    return FAR_CONTAINER(tally, far_rdma_work, scratch);
}

static void wake_if_armed(far_rdma_connection *connection)
{
    if (connection->armed)
        far_loop_defer(connection->endpoint->port->agent_loop, connection->wake, 0);
    connection->armed = false;
}

void far_ofi_connection_fail(far_rdma_connection *connection, far_rdma_result result,
                             const char *cause, const char *detail)
{
    if (connection->stopped)
        return;
    connection->stopped = true;
    connection->failure = result;
    (void)snprintf(connection->cause, sizeof connection->cause, "%s%s%s", cause, detail ? ": " : "",
                   detail ? detail : "");
    wake_if_armed(connection);
}

/* Providers disagree on the error for a withdrawn key, and for an endpoint that its owner has
 * closed. A new connection mends both, so every error but a network's counts as a refusal. */
static void fail_with(far_rdma_connection *connection, int error, const char *detail)
{
    bool unreachable = error == FI_ETIMEDOUT || error == FI_EHOSTUNREACH || error == FI_ENETUNREACH;
    far_ofi_connection_fail(connection, unreachable ? FAR_RDMA_BROKEN : FAR_RDMA_REFUSED,
                            far_ofi.strerror(error), detail);
}

/* ---- Issuing ---- */

/* An EFA card completes a write once it has accepted the bytes, which may still be on its bus.
 * Other providers flush by themselves for FI_DELIVERY_COMPLETE, but none does so for a read. */
static uint32_t total_of(const far_ofi_port *port, const far_rdma_work *work)
{
    bool flushed = work->verb == FAR_RDMA_WRITE && port->kind != FAR_OFI_EFA;
    return work->count + (flushed ? 0 : work->flushes);
}

static ssize_t issue_request(far_rdma_connection *connection, struct tally *tally)
{
    const far_rdma_work *work = work_of(tally);
    const far_rdma_request *request = &work->requests[tally->issued];
    void *descriptor = far_pointer(request->local.key);
    struct iovec local = {far_pointer(request->local.address), request->length};
    struct fi_rma_iov remote = {request->remote.address, request->length, request->remote.key};
    struct fi_msg_rma message = {.msg_iov = &local,
                                 .desc = &descriptor,
                                 .iov_count = 1,
                                 .addr = connection->peer,
                                 .rma_iov = &remote,
                                 .rma_iov_count = 1,
                                 .context = tally};
    struct fid_ep *handle = connection->endpoint->handle;
    bool writes = (work->verb == FAR_RDMA_WRITE) == (tally->issued < work->count);
    return writes ? fi_writemsg(handle, &message, FI_COMPLETION | FI_DELIVERY_COMPLETE)
                  : fi_readmsg(handle, &message, FI_COMPLETION);
}

/* A work's flushes are issued once its other requests have completed. */
static void issue(far_rdma_connection *connection)
{
    while (!connection->stopped && connection->in_flight < FAR_OFI_WINDOW &&
           !far_dlist_empty(&connection->issuing)) {
        struct tally *tally = FAR_CONTAINER(connection->issuing.next, struct tally, node);
        ssize_t result = issue_request(connection, tally);
        if (result != 0) {
            if (result != -FI_EAGAIN)
                fail_with(connection, (int)-result, NULL);
            return;
        }
        connection->in_flight++;
        const far_rdma_work *work = work_of(tally);
        if (++tally->issued == work->count || tally->issued == work->count + work->flushes) {
            far_dlist_remove(&tally->node);
            far_dlist_append(&connection->issued, &tally->node);
        }
    }
}

static void enqueue(far_rdma_connection *connection, struct tally *tally, bool first)
{
    far_dlist_append(first ? connection->issuing.next : &connection->issuing, &tally->node);
}

/* ---- Completions ---- */

static void complete(struct tally *tally)
{
    far_rdma_connection *connection = tally->connection;
    const far_rdma_work *work = work_of(tally);
    connection->in_flight--;
    if (connection->stopped)
        return;
    if (++tally->completed == total_of(connection->endpoint->port, work)) {
        far_dlist_remove(&tally->node);
        far_dlist_append(&connection->ended, &tally->node);
        wake_if_armed(connection);
    } else if (tally->completed == work->count) {
        far_dlist_remove(&tally->node);
        enqueue(connection, tally, true);
    }
}

/* Returns whether the owner's card has answered that it has no such key. It matters on Slingshot,
 * where shutting out a request that is in doubt takes every key of the port. */
static bool was_turned_down(const far_ofi_port *port, const char *detail)
{
    return port->kind == FAR_OFI_CXI && detail && strstr(detail, "ENTRY_NOT_FOUND");
}

/* A provider's own messages, such as EFA's handshake, fail without a context. */
static bool take_error(far_ofi_endpoint *endpoint)
{
    union {
        uint8_t room[sizeof(struct fi_cq_err_entry) + FAR_OFI_GROWTH];
        struct fi_cq_err_entry entry;
    } error = {{0}};
    if (fi_cq_readerr(endpoint->queue, &error.entry, 0) != 1)
        return false;
    struct tally *tally = endpoint->serves ? NULL : error.entry.op_context;
    if (!tally)
        return true;
    char text[128] = "";
    const char *detail = fi_cq_strerror(endpoint->queue, error.entry.prov_errno,
                                        error.entry.err_data, text, sizeof text);
    tally->connection->in_flight--;
    tally->connection->in_doubt |= !was_turned_down(endpoint->port, detail);
    fail_with(tally->connection, abs(error.entry.err), detail);
    return true;
}

/* EFA reports here what belongs to no request of ours, such as a failed handshake, or an emulated
 * access with a bad key, whose sender gets no answer. */
void far_ofi_take_endpoint_errors(far_ofi_endpoint *endpoint)
{
    if (!endpoint->errors || endpoint->closed)
        return;
    union {
        uint8_t room[sizeof(struct fi_eq_err_entry) + FAR_OFI_GROWTH];
        struct fi_eq_err_entry entry;
    } error = {{0}};
    while (fi_eq_readerr(endpoint->errors, &error.entry, 0) > 0) {
        endpoint->failed = true;
        FAR_DLIST_EACH (node, &endpoint->connections)
            fail_with(FAR_CONTAINER(node, far_rdma_connection, node), abs(error.entry.err), NULL);
        memset(&error, 0, sizeof error);
    }
}

static bool take_completions(far_ofi_endpoint *endpoint)
{
    bool moved = false;
    for (unsigned reads = 0; reads < MOST_READS; reads++) {
        struct fi_cq_entry entries[COMPLETIONS_AT_A_TIME];
        ssize_t count = fi_cq_read(endpoint->queue, entries, FAR_COUNT(entries));
        for (ssize_t i = 0; i < count && !endpoint->serves; i++)
            complete(entries[i].op_context);
        bool failed = count == -FI_EAVAIL && take_error(endpoint);
        moved |= failed || count > 0;
        if (!failed && count < COMPLETIONS_AT_A_TIME)
            break;
    }
    return moved;
}

/* The connections take turns at being first for the room that libfabric has. */
static void issue_all(far_ofi_endpoint *endpoint)
{
    FAR_DLIST_EACH (node, &endpoint->connections)
        issue(FAR_CONTAINER(node, far_rdma_connection, node));
    far_dlist *first = far_dlist_pop(&endpoint->connections);
    if (first)
        far_dlist_append(&endpoint->connections, first);
}

bool far_ofi_progress(far_ofi_endpoint *endpoint)
{
    if (endpoint->closed || !far_gate_enter(&endpoint->port->traffic))
        return false;
    bool moved = take_completions(endpoint);
    if (!endpoint->serves)
        issue_all(endpoint);
    far_gate_leave(&endpoint->port->traffic);
    return moved;
}

/* ---- The entries ---- */

far_status far_ofi_post(far_rdma_connection *connection, far_rdma_work *work)
{
    far_ofi_endpoint *endpoint = connection->endpoint;
    struct tally *tally = (struct tally *)work->scratch;
    far_lock(&endpoint->lock);
    *tally = (struct tally){.connection = connection};
    enqueue(connection, tally, work->urgent);
    if (far_gate_enter(&endpoint->port->traffic)) {
        issue(connection);
        far_gate_leave(&endpoint->port->traffic);
    }
    if (connection->armed)
        far_ofi_endpoint_wake(endpoint);
    far_unlock(&endpoint->lock);
    return FAR_OK;
}

static far_rdma_work *take_work(far_dlist *list, far_rdma_result result)
{
    far_dlist *node = far_dlist_pop(list);
    if (!node)
        return NULL;
    far_rdma_work *work = work_of(FAR_CONTAINER(node, struct tally, node));
    work->result = result;
    return work;
}

static far_rdma_work *take_failed(far_rdma_connection *connection)
{
    (void)far_fail(FAR_ERR_DEVICE, "%s", connection->cause);
    return take_work(far_dlist_empty(&connection->issued) ? &connection->issuing
                                                          : &connection->issued,
                     connection->failure);
}

far_rdma_work *far_ofi_reap(far_rdma_connection *connection)
{
    far_ofi_endpoint *endpoint = connection->endpoint;
    far_lock(&endpoint->lock);
    if (far_dlist_empty(&connection->ended))
        (void)far_ofi_progress(endpoint);
    far_rdma_work *work = take_work(&connection->ended, FAR_RDMA_DONE);
    if (!work && connection->stopped)
        work = take_failed(connection);
    far_unlock(&endpoint->lock);
    return work;
}

void far_ofi_arm(far_rdma_connection *connection)
{
    far_lock(&connection->endpoint->lock);
    connection->armed = true;
    far_ofi_endpoint_wake(connection->endpoint);
    far_unlock(&connection->endpoint->lock);
}
