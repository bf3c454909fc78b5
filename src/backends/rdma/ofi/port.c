/* Picks libfabric's provider, and opens a port for each of its domains. */
#include "backends/rdma/ofi/ofi.h"
#include "backends/rdma/wire.h"

#include <farcopy/backend/hash_table.h>
#include <farcopy/backend/parse.h>

#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>

enum { PIECE_BITS = 36, MOST_DOMAINS = 4 * FAR_RDMA_PORTS };

static bool lists(const char *list, const char *name)
{
    const char *item;
    size_t length;
    while (list && far_parse_item(&list, &item, &length))
        if (length == strlen(name) && memcmp(item, name, length) == 0)
            return true;
    return false;
}

/* ---- One port ---- */

void far_ofi_close(far_rdma_port *base)
{
    far_ofi_port *port = far_ofi_port_of(base);
    far_ofi_endpoint_free(port->bound);
    /* These fail only after a failure that has been logged. */
    if (port->domain)
        (void)fi_close(&port->domain->fid);
    if (port->fabric)
        (void)fi_close(&port->fabric->fid);
    if (port->info)
        far_ofi.freeinfo(port->info);
    if (port->owns_poller)
        far_loop_destroy(port->poller);
    free(port);
}

static far_ofi_kind kind_of(const char *provider)
{
    if (strcmp(provider, "efa") == 0)
        return FAR_OFI_EFA;
    return strcmp(provider, "cxi") == 0 ? FAR_OFI_CXI : FAR_OFI_OTHER;
}

/* EFA adds "-rdm" to the name of the card. */
static void name_port(const struct fi_info *info, char *name, size_t size)
{
    const char *domain = info->domain_attr->name;
    const char *suffix = strstr(domain, "-rdm");
    (void)snprintf(name, size, "%.*s", (int)(suffix ? (size_t)(suffix - domain) : size), domain);
}

/* Returns the address's family, which is 0 unless it is one of IP. */
static unsigned read_network(const struct fi_info *info, uint8_t network[16])
{
    const struct sockaddr *address = info->src_addr;
    if (!address || (info->addr_format != FI_SOCKADDR && info->addr_format != FI_SOCKADDR_IN &&
                     info->addr_format != FI_SOCKADDR_IN6))
        return 0;
    if (address->sa_family == AF_INET6) {
        memcpy(network, &((const struct sockaddr_in6 *)info->src_addr)->sin6_addr, 16);
    } else if (address->sa_family == AF_INET) {
        network[10] = network[11] = 0xff;
        memcpy(network + 12, &((const struct sockaddr_in *)info->src_addr)->sin_addr, 4);
    }
    return address->sa_family;
}

static void describe(far_ofi_port *port)
{
    const struct fi_info *info = port->info;
    far_rdma_port *base = &port->base;
    uint64_t family = read_network(info, base->address.network);
    base->address.fabric = far_hash_number(family << 32 | info->ep_attr->protocol);
    base->address.piece_bits = PIECE_BITS;
    static const char *const classes[] = {
        [FAR_OFI_OTHER] = "net", [FAR_OFI_EFA] = "infiniband", [FAR_OFI_CXI] = "cxi"};
    (void)snprintf(base->device, sizeof base->device, "%.190s/class/%s/%s/device", far_rdma_sysfs(),
                   classes[port->kind], base->address.name);
    bool helped = port->emulated && port->kind == FAR_OFI_EFA;
    (void)snprintf(base->detail, sizeof base->detail, "%.24s%s%s", info->fabric_attr->prov_name,
                   port->reaches_gpus ? ", GPUDirect" : "",
                   !helped                                 ? ""
                   : port->emulated & FAR_RDMA_REMOTE_READ ? ", RDMA emulated"
                                                           : ", writes emulated");
}

static far_status set_cxi_option(far_ofi_port *port, int option, bool value)
{
    return far_ofi_check(fi_control(&port->domain->fid, option, &value),
                         "asking for keys that can be withdrawn", port->base.address.name);
}

/* fi_cxi(7) asks for these settings where a closed key must open nothing, and they hold for this
 * domain alone. Without hybrid descriptors, each request would register its local memory again. */
static far_status set_up_cxi(far_ofi_port *port)
{
    FAR_TRY(set_cxi_option(port, FAR_OFI_OPT_CXI_SET_MR_MATCH_EVENTS, true));
    FAR_TRY(set_cxi_option(port, FAR_OFI_OPT_CXI_SET_OPTIMIZED_MRS, false));
    FAR_TRY(set_cxi_option(port, FAR_OFI_OPT_CXI_SET_PROV_KEY_CACHE, false));
    void *found = NULL;
    int result = fi_open_ops(&port->domain->fid, FAR_OFI_CXI_DOMAIN_OPS, 0, &found, NULL);
    if (result == 0)
        result = ((far_ofi_cxi_domain_ops *)found)->enable_hybrid_mr_desc(&port->domain->fid, true);
    return far_ofi_check(result, "asking for hybrid descriptors", port->base.address.name);
}

/* These releases leave an emulated access in the domain's lists when its endpoint is closed, and
 * the next poll of another endpoint then follows freed memory. */
static far_status check_release(const far_ofi_port *port)
{
    uint32_t release = far_ofi.version();
    if (port->kind != FAR_OFI_EFA || !port->emulated || release < FI_VERSION(1, 22) ||
        release >= FI_VERSION(2, 2))
        return FAR_OK;
    return FAR_FAIL(FAR_ERR_UNSUPPORTED,
                    "libfabric %u.%u emulates RDMA on %s, and can crash when a peer goes; install "
                    "release 2.2 or later",
                    FI_MAJOR(release), FI_MINOR(release), port->base.address.name);
}

static far_status start_port(far_ofi_port *port, const struct fi_info *offer)
{
    const char *name = port->base.address.name;
    struct fi_info *info = port->info = far_ofi.dupinfo(offer);
    if (!info)
        return FAR_FAIL_MEMORY("a port");
    port->kind = kind_of(info->fabric_attr->prov_name);
    port->reaches_gpus = info->caps & FI_HMEM;
    if (info->ep_attr->max_msg_size < FAR_RDMA_CHUNK_BYTES || info->domain_attr->mr_key_size > 8 ||
        (far_ofi_has_mode(port, FI_MR_ENDPOINT) && port->kind != FAR_OFI_CXI))
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "the provider %s has limits that rule out %s",
                        info->fabric_attr->prov_name, name);
    /* An endpoint of EFA pins a packet's worth of memory for each entry of its queues. */
    info->tx_attr->size = far_min(info->tx_attr->size, FAR_OFI_QUEUE);
    info->rx_attr->size = far_min(info->rx_attr->size, FAR_OFI_QUEUE);

    FAR_TRY(
        far_ofi_check(far_ofi.fabric(info->fabric_attr, &port->fabric, NULL), "fi_fabric", name));
    FAR_TRY(far_ofi_check(fi_domain(port->fabric, info, &port->domain, NULL), "fi_domain", name));
    if (port->kind == FAR_OFI_CXI)
        FAR_TRY(set_up_cxi(port));
    FAR_TRY(far_ofi_endpoint_try(port));
    FAR_TRY(check_release(port));
    describe(port);
    return far_ofi_check_cache(port);
}

/* ---- What libfabric offers ---- */

/* No mode is offered, and so EFA answers with its fabric `efa`, which every card and release has.
 * FI_REMOTE_COMM alone keeps its older releases from using shared memory. */
static int ask(const char *provider, uint64_t more_caps, struct fi_info **offers)
{
    struct fi_info *hints = far_ofi.dupinfo(NULL);
    if (!hints)
        return -FI_ENOMEM;
    hints->caps = FI_RMA | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE | more_caps |
                  (provider && kind_of(provider) == FAR_OFI_EFA ? FI_REMOTE_COMM : 0);
    hints->ep_attr->type = FI_EP_RDM;
    hints->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
    hints->domain_attr->threading = FI_THREAD_SAFE;
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY |
                                  FI_MR_ENDPOINT | FI_MR_HMEM;
    hints->fabric_attr->prov_name = provider ? strdup(provider) : NULL;
    int result = provider && !hints->fabric_attr->prov_name
                     ? -FI_ENOMEM
                     : far_ofi.getinfo(far_ofi.api, NULL, NULL, 0, hints, offers);
    far_ofi.freeinfo(hints);
    return result;
}

/* Other providers that take GPU memory copy it with CUDA, which staging does better. */
static far_status list_offers(const far_agent_options *settings, struct fi_info **offers)
{
    const char *provider = far_ofi_card_provider();
    const char *picked = secure_getenv("FI_PROVIDER");
    if (picked && *picked && lists(settings->paths, "ofi") &&
        !(provider && lists(picked, provider)))
        provider = NULL;
    else if (!provider)
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "this host shows no EFA or Slingshot card; another "
                                             "provider needs FARCOPY_PATHS=ofi and FI_PROVIDER");
    FAR_TRY(far_ofi_load(provider != NULL));
    int result = provider ? ask(provider, FI_HMEM, offers) : -FI_ENODATA;
    if (result != 0 && (result = ask(provider, 0, offers)) != 0)
        return FAR_FAIL(FAR_ERR_UNSUPPORTED,
                        "libfabric %u.%u offers no RMA from the provider '%.32s' (%s)%s; "
                        "FI_LOG_LEVEL=info says why",
                        FI_MAJOR(far_ofi.version()), FI_MINOR(far_ofi.version()),
                        provider ? provider : picked, far_ofi.strerror(-result),
                        provider && picked ? ", and FI_PROVIDER is set" : "");
    return FAR_OK;
}

static int by_name(const void *left, const void *right)
{
    return strverscmp((*(const struct fi_info *const *)left)->domain_attr->name,
                      (*(const struct fi_info *const *)right)->domain_attr->name);
}

/* Lists the first offer for each domain of the provider that answered first, ordered by name. */
static size_t list_domains(const struct fi_info *offers, const struct fi_info **domains)
{
    size_t count = 0;
    for (const struct fi_info *each = offers; each && count < MOST_DOMAINS; each = each->next) {
        bool skip = strcmp(each->fabric_attr->prov_name, offers->fabric_attr->prov_name) != 0;
        for (size_t i = 0; i < count; i++)
            skip |= strcmp(each->domain_attr->name, domains[i]->domain_attr->name) == 0;
        if (!skip)
            domains[count++] = each;
    }
    qsort((void *)domains, count, sizeof(void *), by_name);
    return count;
}

/* The domains of the providers over sockets are network interfaces. */
static bool is_chosen(const far_agent_options *settings, const struct fi_info *info,
                      const char *name, bool alone)
{
    uint8_t network[16];
    bool is_interface =
        read_network(info, network) && !strstr(info->fabric_attr->prov_name, "verbs");
    if (!is_interface)
        return !settings->rdma_devices || lists(settings->rdma_devices, name);
    return settings->interfaces ? lists(settings->interfaces, name)
                                : alone || strcmp(name, "lo") != 0;
}

/* ---- All ports ---- */

static far_status add_port(far_agent *agent, const far_ofi_port *model, const struct fi_info *offer,
                           far_rdma_port **ports, size_t *count)
{
    far_ofi_port *port = malloc(sizeof *port);
    if (!port)
        return FAR_FAIL_MEMORY("a port");
    *port = *model;
    far_dlist_init(&port->endpoints);
    far_dlist_init(&port->registering);
    far_status status = FAR_OK;
    if (*count) {
        port->poller = far_ofi_port_of(ports[0])->poller;
    } else {
        status = far_loop_create("far-ofi", far_agent_cpus(agent), &port->poller);
        port->owns_poller = status == FAR_OK;
    }
    if (status == FAR_OK && (status = start_port(port, offer)) == FAR_OK)
        ports[(*count)++] = &port->base;
    else
        far_ofi_close(&port->base);
    return status;
}

far_status far_ofi_open(far_agent *agent, unsigned index, far_rdma_port **ports, size_t *count)
{
    const far_agent_options *settings = far_agent_settings(agent);
    const far_option_value *options = far_backend_options(agent, index);
    struct fi_info *offers = NULL;
    FAR_TRY(far_ofi_warn_if_unused(list_offers(settings, &offers)));
    const struct fi_info *domains[MOST_DOMAINS];
    size_t domain_count = list_domains(offers, domains);

    far_ofi_port model = {.base.timeout = options[FAR_OFI_TIMEOUT].number,
                          .agent_loop = far_agent_loop(agent),
                          .most_endpoints = options[FAR_OFI_ENDPOINTS].number};
    far_rdma_address *address = &model.base.address;
    far_error failure = {0};
    for (size_t i = 0; i < domain_count && *count < FAR_RDMA_PORTS; i++) {
        name_port(domains[i], address->name, sizeof address->name);
        if (!is_chosen(settings, domains[i], address->name, domain_count == 1))
            continue;
        if (add_port(agent, &model, domains[i], ports, count) != FAR_OK)
            far_error_keep(&failure, FAR_ERR_UNSUPPORTED);
        address->ordinal++;
    }
    far_ofi.freeinfo(offers);
    if (*count && failure.status != FAR_OK)
        far_log(FAR_LOG_WARN, "ofi: %zu of %u cards can be used: %s", *count, address->ordinal,
                failure.message);
    if (*count)
        return FAR_OK;
    if (failure.status != FAR_OK)
        return far_ofi_warn_if_unused(far_error_raise(&failure));
    return FAR_FAIL(FAR_ERR_UNSUPPORTED,
                    "rdma_devices or interfaces leaves none of libfabric's ports");
}
