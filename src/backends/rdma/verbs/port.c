/* Opens the host's ports, and follows their events. */
#include "backends/rdma/verbs/verbs.h"

#include <farcopy/backend/fork.h>
#include <farcopy/backend/hash_table.h>
#include <farcopy/backend/parse.h>

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

/* ---- Events ---- */

/* The event is acknowledged last, because destroying its queue waits for that. */
static void on_completion(far_watch *watch, uint32_t events)
{
    (void)events;
    far_verbs_port *port = FAR_CONTAINER(watch, far_verbs_port, completions);
    struct ibv_cq *queue;
    void *wake;
    if (far_verbs.get_cq_event(port->channel, &queue, &wake) != 0)
        return;
    far_loop_defer(port->loop, wake, 0);
    far_verbs.ack_cq_events(queue, 1);
}

/* Connections survive changes to other entries of the port's tables. */
static void follow_path(far_verbs_port *port)
{
    far_verbs_path path;
    bool down = far_verbs_path_find(port, &path) != FAR_OK;
    bool moved = false;
    if (!down) {
        far_lock(&port->lock);
        const far_verbs_path *old = &port->path;
        moved = memcmp(old->gid.raw, path.gid.raw, sizeof path.gid.raw) != 0 ||
                old->gid_index != path.gid_index || old->lid != path.lid ||
                old->pkey_index != path.pkey_index;
        port->path = path;
        far_unlock(&port->lock);
    }
    if (atomic_exchange(&port->base.down, down) == down && !moved)
        return;
    far_log(down ? FAR_LOG_WARN : FAR_LOG_INFO, "rdma: %s %s", port->base.address.name,
            down    ? "is down"
            : moved ? "has a new address"
                    : "is up");
    atomic_fetch_add(&port->base.moves, moved);
    far_loop_defer(port->loop, port->base.changed, 0);
}

static void unwatch(void *argument)
{
    far_verbs_port *port = argument;
    far_loop_unwatch(port->loop, &port->events);
    far_loop_unwatch(port->loop, &port->completions);
}

/* The events of a queue pair need nothing, since its initiator gets an error too. */
static void on_event(far_watch *watch, uint32_t events)
{
    far_verbs_port *port = FAR_CONTAINER(watch, far_verbs_port, events);
    bool changed = false;
    bool dead = events & (EPOLLERR | EPOLLHUP);
    for (struct ibv_async_event event; far_verbs.get_async_event(port->context, &event) == 0;
         far_verbs.ack_async_event(&event)) {
        enum ibv_event_type type = event.event_type;
        dead |= type == IBV_EVENT_DEVICE_FATAL;
        changed |= type == IBV_EVENT_PORT_ACTIVE || type == IBV_EVENT_PORT_ERR ||
                   type == IBV_EVENT_LID_CHANGE || type == IBV_EVENT_GID_CHANGE ||
                   type == IBV_EVENT_PKEY_CHANGE || type == IBV_EVENT_CLIENT_REREGISTER;
    }
    if (dead) {
        far_log(FAR_LOG_ERROR, "rdma: the card of %s has failed", port->base.address.name);
        unwatch(port);
        atomic_store(&port->base.down, true);
        far_loop_defer(port->loop, port->base.changed, 0);
    } else if (changed) {
        follow_path(port);
    }
}

far_status far_verbs_watch(far_rdma_port *base)
{
    far_verbs_port *port = far_verbs_port_of(base);
    port->completions = (far_watch){on_completion, port->channel->fd};
    port->events = (far_watch){on_event, port->context->async_fd};
    FAR_TRY(far_loop_watch(port->loop, &port->completions, EPOLLIN));
    return far_loop_watch(port->loop, &port->events, EPOLLIN);
}

/* ---- One port ---- */

void far_verbs_close(far_rdma_port *base)
{
    far_verbs_port *port = far_verbs_port_of(base);
    far_loop_call(port->loop, unwatch, port);
    /* Closing the device frees whatever these calls cannot. */
    if (port->idle_cq)
        (void)far_verbs.destroy_cq(port->idle_cq);
    if (port->channel) {
        far_descriptor_abandon(port->channel->fd);
        (void)far_verbs.destroy_comp_channel(port->channel);
    }
    if (port->domain)
        (void)far_verbs.dealloc_pd(port->domain);
    if (port->context) {
        far_descriptor_abandon(port->context->async_fd);
        far_descriptor_abandon(port->context->cmd_fd);
        (void)far_verbs.close_device(port->context);
    }
    free(port);
}

/* InfiniBand ports must share a subnet, and RoCE ports a version of IP. */
static void describe(far_verbs_port *port)
{
    const far_verbs_path *path = &port->path;
    far_rdma_address *address = &port->base.address;
    address->fabric = path->ethernet ? far_verbs_gid_is_ipv4(&path->gid)
                                     : far_hash_number(be64toh(path->gid.global.subnet_prefix)) | 2;
    if (path->ethernet)
        memcpy(address->network, path->gid.raw, sizeof address->network);
    address->piece_bits = (uint8_t)far_min(63 - (uint64_t)__builtin_clzll(port->card.max_mr_size),
                                           FAR_RDMA_MOST_PIECE_BITS);
    (void)snprintf(port->base.device, sizeof port->base.device, "%.240s/device",
                   port->context->device->ibdev_path);
    (void)snprintf(port->base.detail, sizeof port->base.detail, "%s, GID %u, MTU %u",
                   path->ethernet ? "RoCE" : "InfiniBand", path->gid_index, 128U << path->mtu);
    port->base.timeout = port->options[FAR_VERBS_TIMEOUT].number;
}

static bool own_without_blocking(int descriptor)
{
    return FAR_OWN(descriptor) >= 0 && fcntl(descriptor, F_SETFL, O_NONBLOCK) == 0;
}

static far_status start_port(far_verbs_port *port, struct ibv_device *device)
{
    const char *name = port->base.address.name;
    const struct ibv_device_attr *card = &port->card;
    if (!(port->context = far_verbs.open_device(device)))
        return far_verbs_fail(errno, "ibv_open_device", name);
    /* A child that kept the device open would keep our queue pairs serving after our death. */
    if (FAR_OWN(port->context->cmd_fd) < 0 || !own_without_blocking(port->context->async_fd))
        return far_verbs_fail(errno, "ibv_open_device", name);
    int error = far_verbs.query_device(port->context, &port->card);
    if (error)
        return far_verbs_fail(error, "ibv_query_device", name);
    if (device->transport_type != IBV_TRANSPORT_IB || card->max_qp_rd_atom < 1 ||
        card->max_qp_init_rd_atom < 1 || card->max_qp_wr < FAR_RDMA_MOST_REQUESTS ||
        !(card->max_mr_size >> FAR_RDMA_LEAST_PIECE_BITS))
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "%s is no InfiniBand or RoCE port that can read",
                        name);
    FAR_TRY(far_verbs_path_find(port, &port->path));
    describe(port);

    if (!(port->domain = far_verbs.alloc_pd(port->context)))
        return far_verbs_fail(errno, "ibv_alloc_pd", name);
    port->channel = far_verbs.create_comp_channel(port->context);
    if (!port->channel || !own_without_blocking(port->channel->fd))
        return far_verbs_fail(errno, "ibv_create_comp_channel", name);
    port->idle_cq = far_verbs.create_cq(port->context, 1, NULL, NULL, 0);
    return port->idle_cq ? FAR_OK : far_verbs_fail(errno, "ibv_create_cq", name);
}

/* ---- All ports ---- */

struct search {
    far_verbs_port model; /* what all ports have in common */
    far_rdma_port **ports;
    size_t count;
    unsigned seen;
    uint64_t items; /* those of rdma_devices as bits; `matched` has those that name a port */
    uint64_t matched;
    far_error failure; /* of the last port that was left out */
};

static bool is_chosen(struct search *search, const char *device, unsigned number)
{
    const char *list = search->model.settings->rdma_devices;
    if (!list)
        return true;
    uint64_t naming = 0;
    const char *item;
    size_t length;
    for (uint64_t bit = 1; bit && far_parse_item(&list, &item, &length); bit <<= 1) {
        search->items |= bit;
        naming |= far_verbs_names_port(item, length, device, number) ? bit : 0;
    }
    search->matched |= naming;
    return naming;
}

static far_status open_port(struct search *search, struct ibv_device *device, uint8_t number)
{
    far_verbs_port *port = malloc(sizeof *port);
    if (!port)
        return FAR_FAIL_MEMORY("a port");
    *port = search->model;
    port->number = number;
    port->completions.descriptor = port->events.descriptor = -1;
    port->base.address.ordinal = (uint8_t)search->seen++;
    (void)snprintf(port->base.address.name, sizeof port->base.address.name, "%.27s:%u",
                   device->name, number);
    far_status status = start_port(port, device);
    if (status == FAR_OK)
        search->ports[search->count++] = &port->base;
    else
        far_verbs_close(&port->base);
    return status;
}

static void open_device(struct search *search, struct ibv_device *device)
{
    for (uint8_t number = 1; number && search->count < FAR_RDMA_PORTS; number++) {
        char path[IBV_SYSFS_PATH_MAX + 16];
        (void)snprintf(path, sizeof path, "%s/ports/%u", device->ibdev_path, number);
        if (number > 1 && access(path, F_OK) != 0)
            return;
        far_status status =
            is_chosen(search, device->name, number) ? open_port(search, device, number) : FAR_OK;
        if (status == FAR_OK || search->failure.status == FAR_ERR_INVALID)
            continue;
        far_error_keep(&search->failure, status == FAR_ERR_INVALID ? status : FAR_ERR_UNSUPPORTED);
        far_log(search->items ? FAR_LOG_WARN : FAR_LOG_INFO, "rdma: %s", far_last_error());
    }
}

/* The library lists devices in no set order, and cards are mostly cabled in that of their names. */
static int by_name(const void *left, const void *right)
{
    return strverscmp((*(struct ibv_device *const *)left)->name,
                      (*(struct ibv_device *const *)right)->name);
}

static far_status open_all(struct search *search)
{
    int count = 0;
    struct ibv_device **devices = far_verbs.get_device_list(&count);
    if (!devices || !count)
        far_error_keep(&search->failure,
                       FAR_FAIL(FAR_ERR_UNSUPPORTED, "libibverbs finds no device: it needs "
                                                     "/dev/infiniband and the card's provider"));
    if (!devices)
        return far_error_raise(&search->failure);
    qsort(devices, (size_t)count, sizeof(void *), by_name);
    for (int i = 0; i < count; i++)
        open_device(search, devices[i]);
    far_verbs.free_device_list(devices);
    uint64_t unmatched = search->items & ~search->matched;
    if (unmatched)
        return FAR_FAIL(
            FAR_ERR_INVALID, "rdma_devices (FARCOPY_RDMA_DEVICES): item %d of '%s' names no port",
            __builtin_ffsll((long long)unmatched), search->model.settings->rdma_devices);
    if (search->count && search->failure.status != FAR_ERR_INVALID)
        return FAR_OK;
    return search->failure.status ? far_error_raise(&search->failure)
                                  : far_fail(FAR_ERR_UNSUPPORTED, "rdma_devices names no port");
}

far_status far_verbs_open(far_agent *agent, unsigned index, far_rdma_port **ports, size_t *count)
{
    struct search search = {.model = {.loop = far_agent_loop(agent),
                                      .settings = far_agent_settings(agent),
                                      .options = far_backend_options(agent, index)},
                            .ports = ports};
    FAR_TRY(far_verbs_check_gid_option(search.model.settings->rdma_gid_index));
    FAR_TRY(far_verbs_warn_if_unused(far_verbs_load()));
    far_status status = open_all(&search);
    *count = search.count;
    return far_verbs_warn_if_unused(status);
}
