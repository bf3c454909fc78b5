/* Opens and closes a backend, and says what ports it has. */
#include "backends/rdma/pins.h"

#include <stdio.h>
#include <stdlib.h>

enum { CONNECTING_THREADS = 8, BUFFERING_THREADS = 8, DISCONNECTING_THREADS = 4 };

/* ---- Ports ---- */

far_status far_rdma_port_check(const far_rdma_port *port, uint32_t moves)
{
    if (atomic_load(&port->down))
        return FAR_FAIL(FAR_ERR_DEVICE, "the port %s is down", port->address.name);
    if (atomic_load(&port->moves) != moves)
        return FAR_FAIL(FAR_ERR_DEVICE, "the port %s has a new address", port->address.name);
    return FAR_OK;
}

uint32_t far_rdma_ports_near(far_rdma *rdma, const far_region_view *region)
{
    if (!rdma->locations_differ)
        return far_rdma_all_ports(rdma->port_count);
    uint64_t id = far_rdma_nearness_id(region);
    uint32_t ports = far_rdma_nearness_find(&rdma->nearness, id);
    if (!ports) {
        far_rdma_location memory;
        far_rdma_location_of_memory(region, &memory);
        ports = far_rdma_nearest(rdma->locations, rdma->port_count, &memory);
        far_rdma_nearness_store(&rdma->nearness, id, ports);
    }
    return ports;
}

static void on_port_changed(far_task *task)
{
    far_rdma_links_check_port(FAR_CONTAINER(task, far_rdma_domain, changed));
}

static far_status open_domain(far_rdma *rdma, far_rdma_domain *domain)
{
    far_rdma_port *port = domain->port;
    rdma->addresses[domain->index] = port->address;
    far_rdma_location *location = &rdma->locations[domain->index];
    far_rdma_location_of_device(port->device, location);
    rdma->locations_differ |= strcmp(location->path, rdma->locations[0].path) != 0;

    /* A port that cannot pin a few pages is of no use, and the agent has its other paths. */
    if (far_rdma_registrations_open(domain) != FAR_OK) {
        far_log(FAR_LOG_WARN, "%s: %s", rdma->provider->name, far_last_error());
        return FAR_ERR_UNSUPPORTED;
    }
    return rdma->provider->watch ? rdma->provider->watch(port) : FAR_OK;
}

/* ---- The backend ---- */

static void cancel_tasks(void *state)
{
    far_rdma *rdma = state;
    for (size_t i = 0; i < rdma->port_count; i++)
        far_loop_cancel(rdma->loop, &rdma->domains[i].changed);
}

void far_rdma_close(void *state)
{
    far_rdma *rdma = state;
    if (rdma->service)
        far_net_service_close(rdma->service);
    for (size_t i = 0; i < rdma->port_count; i++)
        far_work_queue_finish(&rdma->domains[i].connecting);
    far_work_queue_finish(&rdma->buffering);
    far_work_queue_finish(&rdma->disconnecting);
    far_rdma_pins_close(rdma);
    for (size_t i = rdma->port_count; i-- > 0;) {
        far_rdma_registrations_close(&rdma->domains[i]);
        rdma->provider->close(rdma->domains[i].port);
    }
    if (rdma->port_count)
        far_loop_call(rdma->loop, cancel_tasks, rdma);
    far_intern_clear(&rdma->reasons);
    free(rdma);
}

static void write_addresses(far_rdma *rdma)
{
    far_writer writer = {.buffer = rdma->published, .capacity = sizeof rdma->published};
    far_write_number(&writer, rdma->port_count, 1);
    far_write_number(&writer, rdma->locations_differ, 1);
    for (size_t i = 0; i < rdma->port_count; i++)
        far_rdma_address_write(&writer, &rdma->addresses[i]);
    rdma->published_length = writer.used;
}

static far_status start(far_rdma *rdma)
{
    static const far_net_service_ops ops = {.size = sizeof ops,
                                            .serve = far_rdma_serve,
                                            .client_close = far_rdma_client_close,
                                            .opened = far_rdma_link_opened,
                                            .reset = far_rdma_link_reset,
                                            .fenced = far_rdma_link_fenced};
    far_rdma_port *ports[FAR_RDMA_PORTS];
    far_status status = rdma->provider->open(rdma->agent, rdma->index, ports, &rdma->port_count);
    for (unsigned i = 0; i < rdma->port_count; i++) {
        rdma->domains[i] =
            (far_rdma_domain){.rdma = rdma,
                              .port = ports[i],
                              .index = i,
                              .changed.run = on_port_changed,
                              .connecting = {.agent = rdma->agent, .width = CONNECTING_THREADS}};
        ports[i]->changed = &rdma->domains[i].changed;
    }
    FAR_TRY(status);
    FAR_TRY(far_rdma_pins_open(rdma));
    for (size_t i = 0; i < rdma->port_count; i++)
        FAR_TRY(open_domain(rdma, &rdma->domains[i]));
    write_addresses(rdma);
    return far_net_service_open(rdma->agent, rdma->provider->name, &ops, rdma, &rdma->service);
}

far_status far_rdma_open(const far_rdma_provider *provider, far_agent *agent, unsigned index,
                         void **state)
{
    /* Whoever asks for encryption must not get a path that sends in the clear. */
    if (far_agent_settings(agent)->tls == FAR_ON && !far_agent_settings(agent)->paths)
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "tls is on, and RDMA data is not encrypted");
    far_rdma *rdma = calloc(1, sizeof *rdma);
    if (!rdma)
        return FAR_FAIL_MEMORY("a backend");
    rdma->provider = provider;
    rdma->agent = agent;
    rdma->loop = far_agent_loop(agent);
    rdma->index = index;
    rdma->buffering = (far_work_queue){.agent = agent, .width = BUFFERING_THREADS};
    rdma->disconnecting = (far_work_queue){.agent = agent, .width = DISCONNECTING_THREADS};
    far_dlist_init(&rdma->links);

    far_error outcome;
    far_error_keep(&outcome, start(rdma));
    if (outcome.status == FAR_OK)
        *state = rdma;
    else
        far_rdma_close(rdma);
    return far_error_raise(&outcome);
}

bool far_rdma_probe(void *state, unsigned path, char *detail, size_t size)
{
    (void)path;
    const far_rdma *rdma = state;
    for (size_t i = 0, used = 0; i < rdma->port_count && used < size; i++) {
        const far_rdma_port *port = rdma->domains[i].port;
        used += (size_t)snprintf(detail + used, size - used, "%s%s (%s)", i ? ", " : "",
                                 port->address.name, port->detail);
    }
    return true;
}

/* Metadata is made for peers, so this is when pinning ahead begins. */
const void *far_rdma_publish(void *state, size_t *length)
{
    far_rdma *rdma = state;
    far_rdma_pin_ahead(rdma);
    *length = rdma->published_length;
    return rdma->published;
}
