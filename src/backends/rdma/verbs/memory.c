/* Registers host and GPU memory with a card. */
#include "backends/rdma/verbs/verbs.h"

#include <farcopy/backend/fork.h>
#include <farcopy/backend/gpu.h>

#include <errno.h>
#include <unistd.h>

/* Cards issue a withdrawn key again, soon and at will. So a registration that peers may reach gets
 * addresses on the card that no other has had. It keeps its offset within the largest page, on
 * which the card's choice of page size depends. */
#define FIRST_ADDRESS (UINT64_C(1) << 57)
#define LARGEST_PAGE FAR_GIB

static uint64_t card_address_for(far_verbs_port *port, const far_rdma_range *range)
{
    if (!(range->access & (FAR_RDMA_REMOTE_READ | FAR_RDMA_REMOTE_WRITE)))
        return range->address;
    uint64_t offset = range->address % LARGEST_PAGE;
    uint64_t used =
        atomic_fetch_add(&port->addresses_used, far_round_up(offset + range->length, LARGEST_PAGE));
    return FIRST_ADDRESS + used % (UINT64_C(1) << 62) + offset;
}

/* Relaxed ordering lets the card's writes pass each other, but neither a flush nor a completion
 * passes them. A kernel or card that lacks it ignores the flag. */
static unsigned flags_for(const far_verbs_port *port, const far_rdma_range *range)
{
    enum { RELAXED_ORDERING = 1 << 20 }; /* Headers before rdma-core 28 lack it. */
    /* To the processor, GPU memory is a mapping without access. Asked to pin it read-only, some
     * kernels force access and pin pages of zeros; asked to pin it writable, they refuse. */
    bool writable = range->access & FAR_RDMA_LOCAL_WRITE || range->device >= 0;
    bool relaxed =
        far_verbs.reg_mr_iova2 && port->options[FAR_VERBS_RELAXED_ORDERING].number == FAR_ON;
    return (writable ? IBV_ACCESS_LOCAL_WRITE : 0U) | (relaxed ? RELAXED_ORDERING : 0U) |
           (range->access & FAR_RDMA_REMOTE_READ ? IBV_ACCESS_REMOTE_READ : 0U) |
           (range->access & FAR_RDMA_REMOTE_WRITE ? IBV_ACCESS_REMOTE_WRITE : 0U);
}

static struct ibv_mr *register_by_address(far_verbs_port *port, const far_rdma_range *range,
                                          uint64_t card_address)
{
    void *start = far_pointer(range->address);
    unsigned flags = flags_for(port, range);
    return far_verbs.reg_mr_iova2
               ? far_verbs.reg_mr_iova2(port->domain, start, range->length, card_address, flags)
               : far_verbs.reg_mr_iova(port->domain, start, range->length, card_address,
                                       (int)flags);
}

/* ---- GPU memory ---- */

static far_status register_dmabuf(far_verbs_port *port, const far_rdma_range *range,
                                  uint64_t card_address, struct ibv_mr **region)
{
    uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
    uint64_t offset = range->address % page;
    int descriptor = -1;
    if (!far_verbs.reg_dmabuf_mr)
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "libibverbs is older than release 34");
    FAR_TRY(far_gpu_dmabuf(range->device, range->address - offset,
                           far_round_up(offset + range->length, page), &descriptor));
    *region = far_verbs.reg_dmabuf_mr(port->domain, offset, range->length, card_address, descriptor,
                                      (int)flags_for(port, range));
    int error = errno;
    far_descriptor_close(descriptor);
    if (*region)
        return FAR_OK;
    (void)far_verbs_fail(error, "ibv_reg_dmabuf_mr", port->base.address.name);
    if (error == EOPNOTSUPP || error == EPROTONOSUPPORT || error == EINVAL)
        return FAR_ERR_UNSUPPORTED;
    return error == ENOMEM ? FAR_ERR_NO_MEMORY : FAR_ERR_DEVICE;
}

/* Peer memory is the older way, and needs the module nvidia-peermem. Without that the kernel gives
 * EFAULT, but it first checks the limit on locked memory. So one byte tells the two apart. */
static bool may_have_peer_memory(far_verbs_port *port, const far_rdma_range *range)
{
    far_rdma_range byte = {range->address, 1, range->device, 0};
    struct ibv_mr *region = register_by_address(port, &byte, byte.address);
    if (!region)
        return errno == ENOMEM;
    (void)far_verbs.dereg_mr(region); /* this fails only once the device itself is gone */
    return true;
}

static far_status register_gpu(far_verbs_port *port, const far_rdma_range *range,
                               uint64_t card_address, struct ibv_mr **region)
{
    far_status status = register_dmabuf(port, range, card_address, region);
    if (status == FAR_OK || (*region = register_by_address(port, range, card_address)))
        return FAR_OK;
    int error = errno;
    if (status == FAR_ERR_UNSUPPORTED && may_have_peer_memory(port, range))
        status = error == ENOMEM ? FAR_ERR_NO_MEMORY : FAR_ERR_DEVICE;
    (void)far_fail(status, "%s reaches GPU %d neither by peer memory (errno %d) nor by dma-buf: %s",
                   port->base.address.name, range->device, error, far_last_error());
    if (status != FAR_ERR_NO_MEMORY && !atomic_exchange(&port->has_warned_of_gpu, true))
        far_log(FAR_LOG_WARN, "rdma: %s", far_last_error());
    return status;
}

/* ---- Host memory ---- */

far_status far_verbs_fail_to_lock(int error, const char *call, const far_verbs_port *port)
{
    (void)far_verbs_fail(error, call, port->base.address.name);
    if (error == ENOMEM)
        return far_rdma_status_of_enomem();
    return error == EPERM ? FAR_ERR_LIMIT : FAR_ERR_DEVICE;
}

/* The kernel gives EFAULT for memory that it will not pin for long, such as a writable mapping of a
 * file. */
static far_status register_host(far_verbs_port *port, const far_rdma_range *range,
                                uint64_t card_address, struct ibv_mr **region)
{
    if ((*region = register_by_address(port, range, card_address)))
        return FAR_OK;
    int error = errno;
    far_status status = far_verbs_fail_to_lock(error, "ibv_reg_mr", port);
    if (error == EFAULT || error == EOPNOTSUPP)
        return FAR_ERR_UNSUPPORTED;
    if (status != FAR_ERR_NO_MEMORY)
        return status;
    return FAR_FAIL(FAR_ERR_NO_MEMORY,
                    "the card has no room to register %" PRIu64 " more bytes; huge pages take less "
                    "of its tables: %s",
                    range->length, far_last_error());
}

far_status far_verbs_register(far_rdma_port *base, const far_rdma_range *range,
                              far_rdma_memory *memory)
{
    far_verbs_port *port = far_verbs_port_of(base);
    uint64_t address = card_address_for(port, range);
    struct ibv_mr *region = NULL;
    FAR_TRY((range->device >= 0 ? register_gpu : register_host)(port, range, address, &region));
    *memory = (far_rdma_memory){{address, region->lkey}, {address, region->rkey}, region, false};
    return FAR_OK;
}

void far_verbs_deregister(far_rdma_port *base, const far_rdma_memory *memory)
{
    int error = far_verbs.dereg_mr(memory->handle);
    if (error) /* this fails only once the device itself is gone */
        far_log(FAR_LOG_ERROR, "rdma: ibv_dereg_mr on %s gave errno %d", base->address.name, error);
}
