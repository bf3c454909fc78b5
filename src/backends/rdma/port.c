#include "backends/rdma/port.h"

#include "util/options.h"

#include <farcopy/backend/crypto.h>
#include <farcopy/backend/fork.h>
#include <farcopy/backend/gpu.h>
#include <farcopy/backend/parse.h>
#include <farcopy/backend/thread.h>

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    MAX_READS = 16,
    MAX_GIDS = 256,
    SINK_BYTES = 2 * FAR_CACHE_LINE,

    /* A dead link shows after (RETRIES + 1) * 4.096 us * 2^ACK_TIMEOUT, or about a second. Some
     * providers treat 7 retries as unlimited. */
    ACK_TIMEOUT = 15,
    RETRIES = 6,
    HOP_LIMIT = 64,
};

/* ---- Memory ---- */

static struct ibv_mr *register_dmabuf(far_rdma_port *port, const far_registration *range,
                                      uint64_t card_address, int access)
{
    uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
    uint64_t offset = range->address % page;
    int descriptor = -1;
    if (!far_verbs.reg_dmabuf_mr ||
        far_gpu_dmabuf(range->device, range->address - offset,
                       far_round_up(offset + range->length, page), &descriptor) != FAR_OK)
        return NULL;
    struct ibv_mr *region = far_verbs.reg_dmabuf_mr(port->domain, offset, range->length,
                                                    card_address, descriptor, access);
    far_descriptor_close(descriptor);
    return region;
}

/* Peer memory is tried before dma-buf, since the CUDA driver takes peer memory back when the
 * allocation is freed. */
far_status far_rdma_register(far_rdma_port *port, far_registration *range, uint64_t card_address,
                             int remote_access)
{
    /* To the processor, GPU memory is a mapping without access. Asked to pin it read-only, some
     * kernels force access and pin pages of zeros; asked to pin it writable, they refuse. */
    int access =
        remote_access | (range->writable || range->device >= 0 ? IBV_ACCESS_LOCAL_WRITE : 0);
    if (range->device >= 0)
        far_gpu_expose(range->device, range->address);
    range->handle = far_verbs.reg_mr_iova(port->domain, far_pointer(range->address), range->length,
                                          card_address, access);
    int error = errno;
    if (!range->handle && range->device >= 0) {
        range->holds_memory = true;
        range->handle = register_dmabuf(port, range, card_address, access);
    }
    if (range->handle)
        return FAR_OK;
    if (range->device >= 0)
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "%s reaches GPU %d by neither peer memory nor dma-buf",
                        port->address.name, range->device);
    (void)far_verbs_fail(error, "ibv_reg_mr", port->address.name);
    return error == ENOMEM || error == EPERM ? FAR_ERR_LIMIT : FAR_ERR_DEVICE;
}

static far_status pin(far_registrar *registrar, far_registration *registration)
{
    far_rdma_port *port = FAR_CONTAINER(registrar, far_rdma_port, registrar);
    bool bindable = port->use_memory_windows && registration->writable;
    return far_rdma_register(port, registration, registration->address,
                             bindable ? IBV_ACCESS_MW_BIND : 0);
}

static void unpin(far_registrar *registrar, const far_registration *registration)
{
    (void)registrar;
    int error = far_verbs.dereg_mr(registration->handle);
    if (error)
        far_log(FAR_LOG_WARN, "rdma: ibv_dereg_mr gave errno %d, so memory stays pinned", error);
}

/* ---- Queue pairs ---- */

far_status far_rdma_qp_create(far_rdma_port *port, struct ibv_cq *completions, uint32_t depth,
                              struct ibv_qp **qp, far_rdma_qp_info *qp_info)
{
    struct ibv_qp_init_attr shape = {
        .send_cq = completions,
        .recv_cq = completions,
        .cap = {.max_send_wr = depth, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1},
        .qp_type = IBV_QPT_RC};
    FAR_TRY(far_random(&qp_info->sequence, sizeof qp_info->sequence));
    *qp = far_verbs.create_qp(port->domain, &shape);
    if (!*qp)
        return far_verbs_fail(errno, "ibv_create_qp", port->address.name);
    qp_info->number = (*qp)->qp_num;
    qp_info->sequence &= 0xffffff;
    return FAR_OK;
}

far_status far_rdma_qp_connect(const far_rdma_port *port, struct ibv_qp *qp, far_rdma_qp_info ours,
                               const far_rdma_address *remote, far_rdma_qp_info theirs,
                               unsigned access)
{
    static const struct {
        enum ibv_qp_state state;
        int fields;
    } steps[] = {
        {IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS},
        {IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                          IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER},
        {IBV_QPS_RTS, IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                          IBV_QP_MAX_QP_RD_ATOMIC},
    };
    struct ibv_qp_attr settings = {.port_num = port->number,
                                   .qp_access_flags = access,
                                   .path_mtu =
                                       (enum ibv_mtu)far_min(port->address.mtu, remote->mtu),
                                   .dest_qp_num = theirs.number,
                                   .rq_psn = theirs.sequence,
                                   .sq_psn = ours.sequence,
                                   .max_dest_rd_atomic = port->address.reads,
                                   .max_rd_atomic = (uint8_t)far_min(port->reads, remote->reads),
                                   .min_rnr_timer = 1,
                                   .timeout = ACK_TIMEOUT,
                                   .retry_cnt = RETRIES,
                                   .ah_attr = {.dlid = remote->lid,
                                               .sl = port->service_level,
                                               .port_num = port->number,
                                               .is_global = port->global,
                                               .grh = {.sgid_index = port->gid_index,
                                                       .hop_limit = HOP_LIMIT,
                                                       .traffic_class = port->traffic_class}}};
    memcpy(settings.ah_attr.grh.dgid.raw, remote->gid, sizeof remote->gid);
    for (size_t i = 0; i < FAR_COUNT(steps); i++) {
        settings.qp_state = steps[i].state;
        int error = far_verbs.modify_qp(qp, &settings, IBV_QP_STATE | steps[i].fields);
        if (error)
            return far_verbs_fail(error, "ibv_modify_qp", port->address.name);
    }
    return FAR_OK;
}

void far_rdma_qp_destroy(struct ibv_qp **qp)
{
    int error = *qp ? far_verbs.destroy_qp(*qp) : 0;
    if (error) /* this fails only once the device itself is gone */
        far_log(FAR_LOG_ERROR, "rdma: ibv_destroy_qp gave errno %d", error);
    *qp = NULL;
}

/* ---- Opening ---- */

/* Scores a GID, with 0 for an empty entry. RoCE v2 can be routed, and a configured address is more
 * likely to be meant than a link-local one. */
static int score_gid(const far_rdma_port *port, int index, union ibv_gid *gid)
{
    char path[IBV_SYSFS_PATH_MAX + 64];
    char type[32] = "";
    if (far_verbs.query_gid(port->context, port->number, index, gid) != 0 ||
        !gid->global.interface_id)
        return 0;
    (void)snprintf(path, sizeof path, "%s/ports/%u/gid_attrs/types/%d",
                   port->context->device->ibdev_path, port->number, index);
    int version = far_read_text(path, type, sizeof type) && strstr(type, "v2") ? 3 : 0;
    return version + (far_rdma_gid_is_ipv4(gid->raw) ? 3 : gid->raw[0] == 0xfe ? 1 : 2);
}

/* `wanted` is an index, or -1. */
static far_status choose_gid(far_rdma_port *port, int table_length, int wanted)
{
    const int perfect = 6;
    int first = wanted < 0 ? 0 : wanted;
    int limit = wanted < 0 && port->address.ethernet ? MAX_GIDS : first + 1;
    int best = 0;
    for (int index = first; index < limit && index < table_length && best < perfect; index++) {
        union ibv_gid gid;
        int score = score_gid(port, index, &gid);
        if (score <= best)
            continue;
        best = score;
        port->gid_index = (uint8_t)index;
        memcpy(port->address.gid, gid.raw, sizeof gid.raw);
    }
    if (!best)
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "%s has no GID%s", port->address.name,
                        wanted < 0 ? "" : " at rdma_gid_index");
    return FAR_OK;
}

static far_status describe(far_rdma_port *port, const far_agent_options *settings, int gid_index)
{
    struct ibv_device_attr card;
    struct ibv_port_attr link = {0};
    char path[IBV_SYSFS_PATH_MAX + 16];
    int error = far_verbs.query_device(port->context, &card);
    if (!error)
        error = far_verbs.query_port(port->context, port->number, (void *)&link);
    if (error)
        return far_verbs_fail(error, "ibv_query_port", port->address.name);
    if (link.state != IBV_PORT_ACTIVE)
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "%s is not active", port->address.name);
    if (port->context->device->transport_type != IBV_TRANSPORT_IB || card.max_qp_rd_atom < 1 ||
        card.max_qp_init_rd_atom < 1 || card.max_qp_wr < 1024)
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "%s is no InfiniBand or RoCE port that can read",
                        port->address.name);
    port->address.lid = link.lid;
    port->address.mtu = (uint8_t)link.active_mtu;
    port->address.reads = (uint8_t)far_min((uint64_t)card.max_qp_rd_atom, MAX_READS);
    port->address.ethernet = link.link_layer == IBV_LINK_LAYER_ETHERNET;
    port->reads = (uint8_t)far_min((uint64_t)card.max_qp_init_rd_atom, MAX_READS);
    port->depth = (uint32_t)card.max_qp_wr;
    port->global = port->address.ethernet || link.flags & IBV_QPF_GRH_REQUIRED;
    port->use_memory_windows =
        card.device_cap_flags & IBV_DEVICE_MEM_WINDOW && settings->rdma_windows == FAR_ON;
    port->traffic_class = (uint8_t)far_or_zero(settings->rdma_traffic_class);
    port->service_level = (uint8_t)far_or_zero(settings->rdma_service_level);
    (void)snprintf(path, sizeof path, "%s/device", port->context->device->ibdev_path);
    far_rdma_location_of_device(path, &port->location);
    return choose_gid(port, link.gid_tbl_len, gid_index);
}

static far_status init_port(far_rdma_port *port)
{
    const char *name = port->address.name;
    port->domain = far_verbs.alloc_pd(port->context);
    if (!port->domain)
        return far_verbs_fail(errno, "ibv_alloc_pd", name);
    port->channel = far_verbs.create_comp_channel(port->context);
    if (!port->channel || FAR_OWN(port->channel->fd) < 0 ||
        fcntl(port->channel->fd, F_SETFL, O_NONBLOCK) != 0)
        return far_verbs_fail(errno, "ibv_create_comp_channel", name);
    port->bind_cq = far_verbs.create_cq(port->context, 2, NULL, NULL, 0);
    if (!port->bind_cq)
        return far_verbs_fail(errno, "ibv_create_cq", name);

    void *bytes = calloc(1, SINK_BYTES);
    far_registration sink = {(uintptr_t)bytes, SINK_BYTES, -1, true, NULL, false};
    if (!bytes)
        return FAR_FAIL_MEMORY("a port");
    far_status status = far_rdma_register(port, &sink, sink.address, IBV_ACCESS_REMOTE_READ);
    port->sink = sink.handle;
    if (status != FAR_OK)
        free(bytes);
    return status == FAR_ERR_LIMIT ? far_cache_explain_limit(SINK_BYTES) : status;
}

void far_rdma_port_close(far_rdma_port *port)
{
    far_cache_close(&port->registrar);
    far_table_clear(&port->retired_keys);
    far_rdma_qp_destroy(&port->bind_qp);
    /* Closing the device frees whatever these calls cannot. */
    if (port->sink) {
        void *bytes = port->sink->addr;
        (void)far_verbs.dereg_mr(port->sink);
        free(bytes);
    }
    if (port->bind_cq)
        (void)far_verbs.destroy_cq(port->bind_cq);
    if (port->channel) {
        far_descriptor_abandon(port->channel->fd);
        (void)far_verbs.destroy_comp_channel(port->channel);
    }
    if (port->domain)
        (void)far_verbs.dealloc_pd(port->domain);
    far_descriptor_abandon(port->context->cmd_fd);
    (void)far_verbs.close_device(port->context);
}

struct search {
    const far_agent_options *settings;
    int gid_index;
    far_rdma_port *ports;
    size_t count;
    uint64_t items; /* the items of rdma_devices as bits; `matched` has those that name a port */
    uint64_t matched;
};

static far_status open_port(struct search *search, struct ibv_device *device, uint8_t number)
{
    far_rdma_port *port = &search->ports[search->count];
    *port = (far_rdma_port){.number = number,
                            .registrar = {.kind = FAR_CACHE_VERBS, .pin = pin, .unpin = unpin}};
    (void)snprintf(port->address.name, sizeof port->address.name, "%.27s:%u", device->name, number);
    port->context = far_verbs.open_device(device);
    if (!port->context)
        return far_verbs_fail(errno, "ibv_open_device", port->address.name);
    /* A child that kept the device open would keep our queue pairs serving after our death. */
    far_status status = FAR_OWN(port->context->cmd_fd) < 0 ? FAR_ERR_NO_MEMORY : FAR_OK;
    if (status == FAR_OK)
        status = describe(port, search->settings, search->gid_index);
    if (status == FAR_OK)
        status = init_port(port);
    if (status == FAR_OK)
        search->count++;
    else
        far_rdma_port_close(port);
    return status;
}

static void open_device(struct search *search, struct ibv_device *device)
{
    const char *names = search->settings->rdma_devices;
    for (uint8_t number = 1; number && search->count < FAR_RDMA_PORTS; number++) {
        char path[IBV_SYSFS_PATH_MAX + 16];
        (void)snprintf(path, sizeof path, "%s/ports/%u", device->ibdev_path, number);
        if (number > 1 && access(path, F_OK) != 0)
            return;
        uint64_t naming =
            names ? far_rdma_items_naming(names, device->name, number, &search->items) : 1;
        search->matched |= naming;
        if (naming && open_port(search, device, number) != FAR_OK)
            far_log(names ? FAR_LOG_WARN : FAR_LOG_INFO, "rdma: %s", far_last_error());
    }
}

far_status far_rdma_ports_open(const far_agent_options *settings, far_rdma_port *ports,
                               size_t *count)
{
    struct search search = {.settings = settings, .gid_index = -1, .ports = ports};
    uint64_t index;
    if (far_parse_count(settings->rdma_gid_index, &index) && index < MAX_GIDS)
        search.gid_index = (int)index;
    else if (strcmp(settings->rdma_gid_index, "auto") != 0)
        return FAR_FAIL(FAR_ERR_INVALID,
                        "rdma_gid_index (FARCOPY_RDMA_GID_INDEX): '%s' is not auto or 0 to %d",
                        settings->rdma_gid_index, MAX_GIDS - 1);
    FAR_TRY(far_verbs_load());
    struct ibv_device **devices = far_verbs.get_device_list(NULL);
    (void)far_fail(FAR_ERR_UNSUPPORTED, "libibverbs finds no device");
    for (size_t i = 0; devices && devices[i]; i++)
        open_device(&search, devices[i]);
    if (devices)
        far_verbs.free_device_list(devices);
    *count = search.count;
    if (search.items & ~search.matched)
        return FAR_FAIL(
            FAR_ERR_INVALID, "rdma_devices (FARCOPY_RDMA_DEVICES): item %d of '%s' names no port",
            __builtin_ffsll((long long)(search.items & ~search.matched)), settings->rdma_devices);
    return search.count ? FAR_OK : FAR_ERR_UNSUPPORTED;
}
