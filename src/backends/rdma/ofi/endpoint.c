/* Opens and closes endpoints, and polls them when no caller does. */
#include "backends/rdma/ofi/ofi.h"

#include <stdlib.h>
#include <sys/epoll.h>

#define SHORTEST_PAUSE (20 * FAR_MICROSECOND)
#define BUSY_PAUSE (160 * FAR_MICROSECOND) /* the longest while only a poll can notice progress */
#define IDLE_PAUSE (100 * FAR_MILLISECOND)

/* ---- Polling ---- */

static bool is_awaited(const far_rdma_connection *connection)
{
    return connection->armed && !connection->stopped &&
           !(far_dlist_empty(&connection->issuing) && far_dlist_empty(&connection->issued));
}

/* An EFA card that serves by itself needs only a few polls after an accept, for the handshake. A
 * Slingshot card reports each access, and those reports must be taken. */
static bool serves_unattended(const far_ofi_endpoint *endpoint)
{
    return endpoint->port->kind == FAR_OFI_EFA && !endpoint->emulated;
}

/* Returns 0 if the endpoint needs no polling. A request that libfabric has not taken, mostly while
 * it connects, wakes no descriptor. */
static uint64_t longest_pause(far_ofi_endpoint *endpoint)
{
    bool can_sleep = endpoint->watch.descriptor >= 0;
    uint64_t longest = 0;
    FAR_DLIST_EACH (node, &endpoint->connections) {
        const far_rdma_connection *connection = FAR_CONTAINER(node, far_rdma_connection, node);
        if (endpoint->serves)
            return can_sleep || serves_unattended(endpoint) ? IDLE_PAUSE : BUSY_PAUSE;
        if (!is_awaited(connection))
            continue;
        if (connection->in_flight && !can_sleep)
            return BUSY_PAUSE;
        longest = IDLE_PAUSE;
    }
    return longest;
}

static bool begin_sleep(far_ofi_endpoint *endpoint)
{
    far_ofi_port *port = endpoint->port;
    struct fid *queue = &endpoint->queue->fid;
    if (endpoint->watch.descriptor < 0)
        return true;
    int result = fi_trywait(port->fabric, &queue, 1);
    if (result == 0) /* without the watch, the next poll comes after the pause */
        (void)far_loop_watch(port->poller, &endpoint->watch, EPOLLIN | EPOLLONESHOT);
    return result != -FI_EAGAIN;
}

static void run_poll(far_task *task)
{
    far_ofi_endpoint *endpoint = FAR_CONTAINER(task, far_ofi_endpoint, poll);
    far_lock(&endpoint->lock);
    bool moved = far_ofi_progress(endpoint);
    far_ofi_take_endpoint_errors(endpoint);
    uint64_t longest = endpoint->closed ? 0 : longest_pause(endpoint);
    endpoint->pause = moved ? SHORTEST_PAUSE : far_min(2 * endpoint->pause, longest);
    if (longest)
        far_loop_defer(endpoint->port->poller, task,
                       !moved && begin_sleep(endpoint) ? far_max(endpoint->pause, SHORTEST_PAUSE)
                                                       : 0);
    far_unlock(&endpoint->lock);
}

static void on_ready(far_watch *watch, uint32_t events)
{
    (void)events;
    run_poll(&FAR_CONTAINER(watch, far_ofi_endpoint, watch)->poll);
}

void far_ofi_endpoint_wake(far_ofi_endpoint *endpoint)
{
    endpoint->pause = SHORTEST_PAUSE;
    if (!endpoint->closed)
        far_loop_defer(endpoint->port->poller, &endpoint->poll, 0);
}

/* ---- Closing ---- */

static void stop_polling(void *argument)
{
    far_ofi_endpoint *endpoint = argument;
    if (endpoint->watch.descriptor >= 0)
        far_loop_unwatch(endpoint->port->poller, &endpoint->watch);
    far_loop_cancel(endpoint->port->poller, &endpoint->poll);
}

/* EFA's endpoints share their domain's lists, which closing one changes without a lock. Some
 * releases also wait there for a silent peer, under a lock that each post and poll would wait for.
 * So the port's other endpoints are left alone meanwhile, and their work stays queued. */
static void close_handles(far_ofi_endpoint *endpoint)
{
    far_ofi_port *port = endpoint->port;
    const char *name = port->base.address.name;
    bool alone = port->kind == FAR_OFI_EFA && far_gate_close(&port->traffic);
    if (alone)
        far_gate_drain(&port->traffic);
    if (endpoint->handle)
        endpoint->still_open = !far_ofi_close_handle(&endpoint->handle->fid, name);
    if (endpoint->errors)
        (void)far_ofi_close_handle(&endpoint->errors->fid, name);
    if (endpoint->peers)
        (void)far_ofi_close_handle(&endpoint->peers->fid, name);
    if (endpoint->queue)
        (void)far_ofi_close_handle(&endpoint->queue->fid, name);
    if (alone)
        atomic_store(&port->traffic, 0);
}

void far_ofi_endpoint_close(far_ofi_endpoint *endpoint)
{
    if (endpoint->closed)
        return;
    far_dlist_remove(&endpoint->node);
    far_lock(&endpoint->lock);
    endpoint->closed = true;
    FAR_DLIST_EACH (node, &endpoint->connections)
        far_ofi_connection_fail(FAR_CONTAINER(node, far_rdma_connection, node), FAR_RDMA_REFUSED,
                                "its endpoint was closed for another rail", NULL);
    far_unlock(&endpoint->lock);

    far_loop_call(endpoint->port->poller, stop_polling, endpoint);
    close_handles(endpoint);
}

void far_ofi_endpoint_free(far_ofi_endpoint *endpoint)
{
    if (endpoint)
        far_ofi_endpoint_close(endpoint);
    free(endpoint);
}

/* ---- Opening ---- */

/* Most releases of EFA's provider have no wait objects. */
static far_status open_queue(far_ofi_endpoint *endpoint)
{
    far_ofi_port *port = endpoint->port;
    struct fi_cq_attr wanted = {
        .size = (size_t)4 * FAR_OFI_QUEUE, .format = FI_CQ_FORMAT_CONTEXT, .wait_obj = FI_WAIT_FD};
    if (port->kind != FAR_OFI_EFA &&
        fi_cq_open(port->domain, &wanted, &endpoint->queue, NULL) == 0) {
        if (fi_control(&endpoint->queue->fid, FI_GETWAIT, &endpoint->watch.descriptor) != 0)
            endpoint->watch.descriptor = -1;
        return FAR_OK;
    }
    wanted.wait_obj = FI_WAIT_NONE;
    endpoint->queue = NULL;
    return far_ofi_check(fi_cq_open(port->domain, &wanted, &endpoint->queue, NULL), "fi_cq_open",
                         port->base.address.name);
}

/* Without this queue, EFA ends the process on an error that belongs to no request. */
static far_status bind_error_queue(far_ofi_endpoint *endpoint)
{
    const char *name = endpoint->port->base.address.name;
    struct fi_eq_attr wanted = {.size = FAR_OFI_QUEUE, .wait_obj = FI_WAIT_NONE};
    FAR_TRY(far_ofi_check(fi_eq_open(endpoint->port->fabric, &wanted, &endpoint->errors, NULL),
                          "fi_eq_open", name));
    return far_ofi_check(fi_ep_bind(endpoint->handle, &endpoint->errors->fid, 0), "fi_ep_bind",
                         name);
}

static int forbid(far_ofi_endpoint *endpoint, int option)
{
    return fi_setopt(&endpoint->handle->fid, FI_OPT_ENDPOINT, option, &(bool){false}, sizeof(bool));
}

/* EFA would pass a host's own traffic to the shm provider, where closing stops no copy that a peer
 * has begun. And without GPUDirect it would copy with CUDA on the polling thread. Returns whether
 * the card reaches GPUs, which a release that lacks the option has checked in fi_getinfo. */
static bool restrict_efa(far_ofi_endpoint *endpoint)
{
    (void)forbid(endpoint, FAR_OFI_OPT_SHARED_MEMORY_PERMITTED); /* or FI_REMOTE_COMM does this */
    if (!endpoint->port->reaches_gpus)
        return false;
    int result = forbid(endpoint, FAR_OFI_OPT_CUDA_API_PERMITTED);
    return result == 0 || result == -FI_ENOPROTOOPT;
}

far_status far_ofi_endpoint_open(far_ofi_port *port, bool serves, far_ofi_endpoint **made)
{
    const char *name = port->base.address.name;
    far_ofi_endpoint *endpoint = *made = malloc(sizeof *endpoint);
    if (!endpoint)
        return FAR_FAIL_MEMORY("an endpoint");
    *endpoint = (far_ofi_endpoint){.port = port,
                                   .serves = serves,
                                   .name_length = sizeof endpoint->name,
                                   .watch = {on_ready, -1},
                                   .poll.run = run_poll,
                                   .emulated = port->emulated};
    far_dlist_init(&endpoint->node);
    far_dlist_init(&endpoint->connections);

    struct fi_av_attr peers = {.type = port->info->domain_attr->av_type};
    FAR_TRY(open_queue(endpoint));
    FAR_TRY(far_ofi_check(fi_av_open(port->domain, &peers, &endpoint->peers, NULL), "fi_av_open",
                          name));
    FAR_TRY(far_ofi_check(fi_endpoint(port->domain, port->info, &endpoint->handle, NULL),
                          "fi_endpoint", name));
    struct fid_ep *handle = endpoint->handle;
    endpoint->reaches_gpus =
        port->kind == FAR_OFI_EFA ? restrict_efa(endpoint) : port->reaches_gpus;
    FAR_TRY(far_ofi_check(fi_ep_bind(handle, &endpoint->peers->fid, 0), "fi_ep_bind", name));
    FAR_TRY(far_ofi_check(fi_ep_bind(handle, &endpoint->queue->fid, FI_TRANSMIT | FI_RECV),
                          "fi_ep_bind", name));
    if (port->kind == FAR_OFI_EFA)
        FAR_TRY(bind_error_queue(endpoint));
    FAR_TRY(far_ofi_check(fi_enable(handle), "fi_enable", name));
    return far_ofi_check(fi_getname(&handle->fid, endpoint->name, &endpoint->name_length),
                         "fi_getname", name);
}

/* Where it cannot be known, an access counts as emulated, which is the safe side. */
static bool is_emulated(far_ofi_endpoint *endpoint, int efa_option)
{
    bool emulated = true;
    size_t size = sizeof emulated;
    if (endpoint->port->kind != FAR_OFI_EFA)
        return endpoint->port->kind != FAR_OFI_CXI;
    return fi_getopt(&endpoint->handle->fid, FI_OPT_ENDPOINT, efa_option, &emulated, &size) != 0 ||
           emulated;
}

far_status far_ofi_endpoint_try(far_ofi_port *port)
{
    FAR_TRY(far_ofi_endpoint_open(port, true, &port->bound));
    port->reaches_gpus = port->bound->reaches_gpus;
    if (is_emulated(port->bound, FAR_OFI_OPT_EFA_EMULATED_READ))
        port->emulated |= FAR_RDMA_REMOTE_READ;
    if (is_emulated(port->bound, FAR_OFI_OPT_EFA_EMULATED_WRITE))
        port->emulated |= FAR_RDMA_REMOTE_WRITE;
    if (far_ofi_has_mode(port, FI_MR_ENDPOINT))
        return FAR_OK;
    far_ofi_endpoint_free(port->bound);
    port->bound = NULL;
    return FAR_OK;
}
