/* Registers host and GPU memory, and sees to it that a withdrawn key opens nothing. */
#include "backends/rdma/ofi/ofi.h"

#include <farcopy/backend/fork.h>
#include <farcopy/backend/gpu.h>

#include <stdlib.h>
#include <unistd.h>

#define REMOTE_ACCESS (FAR_RDMA_REMOTE_READ | FAR_RDMA_REMOTE_WRITE)

struct registration {
    far_ofi_port *port;
    far_rdma_range range;
    struct fid_mr *handle;
    int result;
    far_dlist node; /* in the port's `registering` while libfabric picks its key */
};

/* ---- Old keys ---- */

/* EFA issues a withdrawn key again at will, and a registration cannot pick its addresses. So before
 * memory is registered where a peer may still have an old key, that peer's endpoint is closed.
 * Slingshot guards against old keys itself, as port.c sets it up. */
static bool keys_recur(const far_ofi_port *port)
{
    return far_ofi_has_mode(port, FI_MR_PROV_KEY) && port->kind != FAR_OFI_CXI;
}

static far_ofi_span span_of(const struct registration *registration)
{
    const far_rdma_range *range = &registration->range;
    uint64_t start = far_ofi_has_mode(registration->port, FI_MR_VIRT_ADDR) ? range->address : 0;
    return (far_ofi_span){start, start + range->length};
}

static bool overlap(far_ofi_span one, far_ofi_span other)
{
    return one.start < other.end && other.start < one.end;
}

/* Once the array is full, its last span grows to cover the new ones. */
static void note_withdrawn(far_ofi_endpoint *endpoint, far_ofi_span span)
{
    if (endpoint->withdrawn_count < FAR_OFI_WITHDRAWN_SPANS) {
        endpoint->withdrawn[endpoint->withdrawn_count++] = span;
        return;
    }
    far_ofi_span *last = &endpoint->withdrawn[FAR_OFI_WITHDRAWN_SPANS - 1];
    *last = (far_ofi_span){far_min(last->start, span.start), far_max(last->end, span.end)};
}

static void close_holders_of_old_keys(far_ofi_port *port, far_ofi_span span)
{
    FAR_DLIST_EACH (node, &port->endpoints) {
        far_ofi_endpoint *endpoint = FAR_CONTAINER(node, far_ofi_endpoint, node);
        for (size_t i = 0; i < endpoint->withdrawn_count; i++)
            if (overlap(endpoint->withdrawn[i], span))
                far_ofi_endpoint_close(endpoint);
    }
}

/* The processor checks a key when an access begins, and closing the registration does not stop an
 * access that it is serving. Only closing the endpoint does. */
static void withdraw(const struct registration *registration)
{
    far_ofi_port *port = registration->port;
    FAR_DLIST_EACH (node, &port->endpoints) {
        far_ofi_endpoint *endpoint = FAR_CONTAINER(node, far_ofi_endpoint, node);
        if (endpoint->serves && endpoint->emulated & registration->range.access)
            far_ofi_endpoint_close(endpoint);
        else if (endpoint->serves && keys_recur(port))
            note_withdrawn(endpoint, span_of(registration));
    }
    FAR_DLIST_EACH (node, &port->registering)
        close_holders_of_old_keys(port, span_of(FAR_CONTAINER(node, struct registration, node)));
}

static void close_serving_endpoints(far_ofi_port *port)
{
    FAR_DLIST_EACH (node, &port->endpoints) {
        far_ofi_endpoint *endpoint = FAR_CONTAINER(node, far_ofi_endpoint, node);
        if (endpoint->serves)
            far_ofi_endpoint_close(endpoint);
    }
}

/* ---- Registering ---- */

/* Before release 1.20 or so, EFA gives a card write access for FI_RECV alone. */
static uint64_t access_for(const far_rdma_range *range)
{
    bool writable = range->access & FAR_RDMA_LOCAL_WRITE || range->device >= 0;
    return FI_WRITE | (writable ? FI_READ | FI_RECV : 0) |
           (range->access & FAR_RDMA_REMOTE_READ ? FI_REMOTE_READ : 0) |
           (range->access & FAR_RDMA_REMOTE_WRITE ? FI_REMOTE_WRITE : 0);
}

/* `memory` is a struct iovec, or under FAR_OFI_MR_DMABUF a far_ofi_dmabuf. */
static void call_library(struct registration *registration, const void *memory, uint64_t flags)
{
    const far_rdma_range *range = &registration->range;
    union {
        uint8_t room[sizeof(struct fi_mr_attr) + FAR_OFI_GROWTH];
        struct fi_mr_attr attributes;
    } wanted = {{0}};
    wanted.attributes.mr_iov = memory;
    wanted.attributes.iov_count = 1;
    wanted.attributes.access = access_for(range);
    wanted.attributes.requested_key = atomic_fetch_add(&registration->port->last_key, 1) + 1;
    if (range->device >= 0) {
        wanted.attributes.iface = FI_HMEM_CUDA;
        wanted.attributes.device.cuda = range->device;
    }
    registration->result =
        fi_mr_regattr(registration->port->domain, &wanted.attributes, flags, &registration->handle);
}

static void register_by_address(struct registration *registration)
{
    const far_rdma_range *range = &registration->range;
    call_library(registration, &(struct iovec){far_pointer(range->address), range->length}, 0);
}

static void register_dmabuf(struct registration *registration)
{
    const far_rdma_range *range = &registration->range;
    uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
    uint64_t offset = range->address % page;
    far_ofi_dmabuf buffer = {-1, offset, range->length, far_pointer(range->address - offset)};
    if (far_gpu_dmabuf(range->device, range->address - offset,
                       far_round_up(offset + range->length, page), &buffer.descriptor) != FAR_OK)
        return;
    call_library(registration, &buffer, FAR_OFI_MR_DMABUF);
    far_descriptor_close(buffer.descriptor);
}

/* Given an address, libfabric picks the way that suits the card. Some releases know only peer
 * memory for that, and take a dma-buf from the caller. */
static void register_on_gpu(void *argument)
{
    struct registration *registration = argument;
    register_by_address(registration);
    if (registration->result != 0 && far_ofi.api >= FI_VERSION(1, 20))
        register_dmabuf(registration);
}

static far_status register_gpu(struct registration *registration)
{
    far_ofi_port *port = registration->port;
    int device = registration->range.device;
    if (port->reaches_gpus)
        far_gpu_call(device, register_on_gpu, registration);
    if (port->reaches_gpus && registration->result == 0)
        return FAR_OK;
    (void)far_fail(FAR_ERR_UNSUPPORTED, "%s does not reach GPU %d: %s", port->base.address.name,
                   device,
                   port->reaches_gpus ? far_ofi.strerror(-registration->result)
                                      : "libfabric was built without CUDA, or finds no GPUDirect");
    if (port->kind != FAR_OFI_OTHER && !atomic_exchange(&port->has_warned_of_gpu, true))
        far_log(FAR_LOG_WARN, "ofi: %s", far_last_error());
    return registration->result == -FI_ENOMEM ? FAR_ERR_NO_MEMORY : FAR_ERR_UNSUPPORTED;
}

static far_status register_host(struct registration *registration)
{
    register_by_address(registration);
    int error = -registration->result;
    far_status status =
        far_ofi_check(-error, "fi_mr_regattr", registration->port->base.address.name);
    return error == EFAULT || error == FI_EOPNOTSUPP ? FAR_ERR_UNSUPPORTED : status;
}

static bool close_handle(const struct registration *registration)
{
    return far_ofi_close_handle(&registration->handle->fid, registration->port->base.address.name);
}

static far_status make(struct registration *registration)
{
    far_ofi_port *port = registration->port;
    FAR_TRY(registration->range.device >= 0 ? register_gpu(registration)
                                            : register_host(registration));
    if (!port->bound)
        return FAR_OK;
    int result = fi_mr_bind(registration->handle, &port->bound->handle->fid, 0);
    if (result == 0)
        result = fi_mr_enable(registration->handle);
    if (result != 0)
        (void)close_handle(registration);
    return far_ofi_check(result, "fi_mr_enable", port->base.address.name);
}

far_status far_ofi_register(far_rdma_port *base, const far_rdma_range *range,
                            far_rdma_memory *memory)
{
    far_ofi_port *port = far_ofi_port_of(base);
    struct registration *registration = malloc(sizeof *registration);
    if (!registration)
        return FAR_FAIL_MEMORY("a registration");
    *registration = (struct registration){.port = port, .range = *range};
    far_lock(&port->lock);
    close_holders_of_old_keys(port, span_of(registration));
    far_dlist_append(&port->registering, &registration->node);
    far_unlock(&port->lock);

    far_status status = make(registration);

    far_lock(&port->lock);
    far_dlist_remove(&registration->node);
    far_unlock(&port->lock);
    if (status != FAR_OK) {
        free(registration);
        return status;
    }
    *memory =
        (far_rdma_memory){.local = {range->address, (uintptr_t)fi_mr_desc(registration->handle)},
                          .remote = {span_of(registration).start, fi_mr_key(registration->handle)},
                          .handle = registration};
    return FAR_OK;
}

/* The lock keeps new connections and registrations away until the key is closed. */
void far_ofi_deregister(far_rdma_port *base, const far_rdma_memory *memory)
{
    far_ofi_port *port = far_ofi_port_of(base);
    struct registration *registration = memory->handle;
    bool exposed = registration->range.access & REMOTE_ACCESS && !memory->unclaimed;
    if (exposed) {
        far_lock(&port->lock);
        withdraw(registration);
        if (!close_handle(registration))
            close_serving_endpoints(port);
        far_unlock(&port->lock);
    } else {
        (void)close_handle(registration);
    }
    free(registration);
}

/* A cache answers two requests for the same memory with one key. */
far_status far_ofi_check_cache(far_ofi_port *port)
{
    uint64_t word = 0;
    far_rdma_range range = {(uintptr_t)&word, sizeof word, -1,
                            FAR_RDMA_LOCAL_WRITE | REMOTE_ACCESS};
    far_rdma_memory first;
    far_rdma_memory second;
    FAR_TRY(far_ofi_register(&port->base, &range, &first));
    far_status status = far_ofi_register(&port->base, &range, &second);
    if (status == FAR_OK)
        far_ofi_deregister(&port->base, &second);
    far_ofi_deregister(&port->base, &first);
    if (status != FAR_OK || first.remote.key != second.remote.key)
        return status;
    return FAR_FAIL(FAR_ERR_UNSUPPORTED,
                    "libfabric caches the keys of %s, so that a peer could not be shut out; set "
                    "FI_MR_CACHE_MAX_COUNT=0",
                    port->base.address.name);
}
