#include "net/listener.h"

#include "net/handshake.h"
#include "util/thread.h"

#include <farcopy/backend/bytes.h>
#include <farcopy/backend/fork.h>
#include <farcopy/backend/parse.h>

#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

enum {
    FLAG_OFFERS_BLOCKS = 1,
    FLAG_ADVERTISED = 1, /* of an endpoint */
    LEAST_ENDPOINT_BYTES = 5,
    /* These lie above Linux's ephemeral ports, and above those assigned to services. */
    FIRST_NAMED_PORT = 61000,
    NAMED_PORTS = 4536,
};

/* Returns a hash of the running kernel's boot id and this thread's network namespace, or 0. */
static uint64_t identify_host(void)
{
    char boot[64];
    char text[96];
    struct stat space;
    uint64_t digest;
    if (!far_read_text("/proc/sys/kernel/random/boot_id", boot, sizeof boot) ||
        stat("/proc/thread-self/ns/net", &space) != 0)
        return 0;
    (void)snprintf(text, sizeof text, "%s%ju", boot, (uintmax_t)space.st_ino);
    return far_name_digest(text, &digest) == FAR_OK ? digest : 0;
}

static far_status parse_range(const char *item, size_t length, uint16_t *first, uint16_t *last)
{
    size_t dash = far_min(strcspn(item, "-"), length);
    size_t second = dash < length ? dash + 1 : 0;
    if (far_parse_port(item, dash, first) && far_parse_port(item + second, length - second, last) &&
        *first > 0 && *first <= *last)
        return FAR_OK;
    return FAR_FAIL(FAR_ERR_INVALID,
                    "ports (FARCOPY_PORTS): '%.*s' is neither a port from 1 to 65535 nor a range "
                    "such as 7000-7099",
                    (int)length, item);
}

/* Takes the first port that is free. The rest of the list is checked all the same. */
static far_status reserve_listed(far_ports *ports, const far_address *addresses, size_t count,
                                 const char *list)
{
    const char *item;
    size_t length;
    far_status status = FAR_ERR_BUSY;
    for (const char *rest = list; far_parse_item(&rest, &item, &length);) {
        uint16_t first = 0;
        uint16_t last = 0;
        FAR_TRY(parse_range(item, length, &first, &last));
        for (unsigned port = first; status == FAR_ERR_BUSY && port <= last; port++)
            status = far_ports_reserve(ports, addresses, count, (uint16_t)port);
    }
    if (status != FAR_ERR_BUSY)
        return status;
    return FAR_FAIL(status, "ports (FARCOPY_PORTS): every port of %s is taken", list);
}

/* An agent that restarts comes back on its old port if it can. Peers with the old metadata then
 * learn that their metadata is stale, and not merely that the agent is gone. */
static far_status reserve_by_name(far_ports *ports, const far_address *addresses, size_t count,
                                  const far_agent_options *settings, const char *name)
{
    uint64_t of_name;
    uint64_t of_folder;
    FAR_TRY(far_name_digest(name, &of_name));
    FAR_TRY(far_name_digest(settings->runtime_dir ? settings->runtime_dir : "", &of_folder));
    uint16_t port = (uint16_t)(FIRST_NAMED_PORT + (of_name ^ of_folder) % NAMED_PORTS);
    if (far_ports_reserve(ports, addresses, count, port) == FAR_OK ||
        far_ports_reserve(ports, addresses, count, 0) == FAR_OK)
        return FAR_OK;
    return FAR_ERR_UNSUPPORTED;
}

static far_status list_advertised(const char *text, uint16_t own_port, far_endpoints *endpoints)
{
    const char *item;
    size_t length;
    for (unsigned number = 0; far_parse_item(&text, &item, &length); number++) {
        char name[256];
        int port = own_port;
        far_address found[4];
        size_t count;
        if (!far_parse_host(item, length, name, sizeof name, &port) || port == 0)
            return FAR_FAIL(FAR_ERR_INVALID,
                            "advertise (FARCOPY_ADVERTISE): '%.*s' is not host or host:port",
                            (int)length, item);
        if (far_address_resolve(name, (uint16_t)port, found, FAR_COUNT(found), &count) != FAR_OK)
            return FAR_FAIL(FAR_ERR_INVALID, "advertise (FARCOPY_ADVERTISE): %s", far_last_error());
        if (endpoints->count + count > FAR_MAX_ENDPOINTS)
            return FAR_FAIL(FAR_ERR_LIMIT, "advertise (FARCOPY_ADVERTISE): more than %d addresses",
                            FAR_MAX_ENDPOINTS);
        size_t before = endpoints->count;
        for (size_t i = 0; i < count; i++)
            if (far_address_is_unicast(&found[i]))
                endpoints->list[endpoints->count++] = (far_endpoint){found[i], number, true};
        if (endpoints->count == before)
            return FAR_FAIL(FAR_ERR_INVALID,
                            "advertise (FARCOPY_ADVERTISE): no peer could connect to '%s'; give an "
                            "address at which peers reach this host, or leave it unset",
                            name);
    }
    return FAR_OK;
}

static void list_own(const far_interfaces *interfaces, uint16_t port, far_endpoints *endpoints)
{
    endpoints->count = far_min(interfaces->count, FAR_MAX_ENDPOINTS);
    if (endpoints->count < interfaces->count)
        far_log(FAR_LOG_WARN,
                "this host has %zu addresses, and peers are told only the first %zu: name those "
                "that matter in interfaces (FARCOPY_INTERFACES)",
                interfaces->count, endpoints->count);
    for (size_t i = 0; i < endpoints->count; i++) {
        const far_interface *interface = &interfaces->list[i];
        endpoints->list[i] = (far_endpoint){interface->address, interface->number, false};
        far_address_set_port(&endpoints->list[i].address, port);
    }
}

static void write_endpoints(far_writer *writer, const far_endpoints *endpoints)
{
    far_write_number(writer, endpoints->offers_blocks ? FLAG_OFFERS_BLOCKS : 0, 1);
    far_write_number(writer, endpoints->host, 8);
    for (size_t i = 0; i < endpoints->count; i++) {
        const far_endpoint *endpoint = &endpoints->list[i];
        size_t length;
        const uint8_t *bytes = far_address_bytes(&endpoint->address, &length);
        far_write_number(writer, (uint8_t)endpoint->interface, 1);
        far_write_number(writer, endpoint->advertised ? FLAG_ADVERTISED : 0, 1);
        far_write_number(writer, far_address_port(&endpoint->address), 2);
        far_write_number(writer, length, 1);
        far_write_bytes(writer, bytes, length);
    }
}

static far_status keep_blob(far_net_listener *listener, const far_endpoints *endpoints)
{
    far_writer counter = {0};
    write_endpoints(&counter, endpoints);
    far_writer writer = {.buffer = malloc(counter.used), .capacity = counter.used};
    write_endpoints(&writer, endpoints);
    const far_interned *blob =
        writer.buffer ? far_intern(&listener->blobs, writer.buffer, writer.used) : NULL;
    free(writer.buffer);
    if (!blob)
        return FAR_FAIL_MEMORY("the agent's addresses");
    listener->blob = blob;
    return FAR_OK;
}

static far_status make_blob(far_net_listener *listener, const far_interfaces *interfaces,
                            const char *advertise)
{
    far_endpoints endpoints = {listener->id, listener->offers_blocks, 0,
                               malloc(FAR_MAX_ENDPOINTS * sizeof(far_endpoint))};
    if (!endpoints.list)
        return FAR_FAIL_MEMORY("the agent's addresses");
    far_status status = FAR_OK;
    if (advertise)
        status = list_advertised(advertise, listener->ports.port, &endpoints);
    else
        list_own(interfaces, listener->ports.port, &endpoints);
    if (status == FAR_OK)
        status = keep_blob(listener, &endpoints);
    free(endpoints.list);
    return status;
}

far_status far_net_listener_open(far_net_listener *listener, const far_agent_options *settings,
                                 const char *name)
{
    far_mutex_init(&listener->lock);
    listener->monitor = far_interfaces_monitor();
    listener->version = 1;
    atomic_store(&listener->bound_version, listener->version);
    far_status status = far_interfaces_list(settings->interfaces, NULL, &listener->interfaces);
    if (status != FAR_OK)
        return status == FAR_ERR_INVALID ? status : FAR_ERR_UNSUPPORTED;
    if (listener->interfaces.count == 0)
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "no allowed interface is up and has an address");
    listener->id = identify_host();
    listener->names = settings->interfaces;
    listener->advertises = settings->advertise != NULL;

    far_address addresses[FAR_MAX_ADDRESSES];
    size_t count = listener->names ? far_ports_addresses(&listener->interfaces, addresses) : 0;
    FAR_TRY(settings->ports ? reserve_listed(&listener->ports, addresses, count, settings->ports)
                            : reserve_by_name(&listener->ports, addresses, count, settings, name));
    return make_blob(listener, &listener->interfaces, settings->advertise);
}

void far_net_listener_close(far_net_listener *listener)
{
    if (!listener->version)
        return;
    far_ports_close(&listener->ports);
    far_descriptor_close(listener->monitor);
    free(listener->interfaces.list);
    far_intern_clear(&listener->blobs);
}

static bool is_same(const far_interfaces *a, const far_interfaces *b)
{
    bool same = a->count == b->count;
    for (size_t i = 0; same && i < a->count; i++)
        same = far_address_match(&a->list[i].address, &b->list[i].address, 128) &&
               a->list[i].prefix == b->list[i].prefix &&
               strcmp(a->list[i].name, b->list[i].name) == 0;
    return same;
}

/* Reads the interfaces again, with the lock held. On failure the listener stays as it was. */
static far_status reread(far_net_listener *listener)
{
    far_interfaces found;
    FAR_TRY(far_interfaces_list(listener->names, &listener->interfaces, &found));
    bool same = is_same(&found, &listener->interfaces);
    far_status status = same || listener->advertises ? FAR_OK : make_blob(listener, &found, NULL);
    if (same || status != FAR_OK) {
        free(found.list);
        return status;
    }
    free(listener->interfaces.list);
    listener->interfaces = found;
    listener->version++;
    return FAR_OK;
}

uint64_t far_net_listener_refresh(far_net_listener *listener)
{
    far_lock(&listener->lock);
    if (far_interfaces_poll(listener->monitor) || listener->outdated)
        listener->outdated = reread(listener) != FAR_OK;
    uint64_t version = listener->version;
    far_unlock(&listener->lock);
    return version;
}

const far_interned *far_net_listener_publish(far_net_listener *listener, far_acceptor *acceptor)
{
    (void)far_net_listener_refresh(listener);
    far_address addresses[FAR_MAX_ADDRESSES];
    size_t count = 0;
    far_lock(&listener->lock);
    const far_interned *blob = listener->blob;
    uint64_t version = listener->version;
    if (listener->names && version != atomic_load(&listener->bound_version))
        count = far_ports_addresses(&listener->interfaces, addresses);
    far_unlock(&listener->lock);

    far_acceptor_start(acceptor);
    if (count > 0) {
        far_acceptor_extend(acceptor, addresses, count);
        atomic_store(&listener->bound_version, version);
    }
    return blob;
}

far_status far_endpoints_parse(const void *blob, size_t length, far_endpoints *endpoints)
{
    far_reader reader = {.at = blob, .left = length};
    bool offers_blocks = far_read_number(&reader, 1) & FLAG_OFFERS_BLOCKS;
    *endpoints = (far_endpoints){far_read_number(&reader, 8), offers_blocks, 0, NULL};
    if (!(endpoints->list = calloc(length / LEAST_ENDPOINT_BYTES + 1, sizeof *endpoints->list)))
        return FAR_FAIL_MEMORY("a peer's addresses");
    while (!reader.failed && reader.left) {
        unsigned interface = (unsigned)far_read_number(&reader, 1);
        bool advertised = far_read_number(&reader, 1) & FLAG_ADVERTISED;
        uint16_t port = (uint16_t)far_read_number(&reader, 2);
        size_t size = far_read_number(&reader, 1);
        const uint8_t *bytes = far_read_bytes(&reader, size);
        if (bytes && (size == 4 || size == 16)) /* other sizes are for later families */
            endpoints->list[endpoints->count++] =
                (far_endpoint){far_address_make(bytes, size, port), interface, advertised};
    }
    if (!reader.failed && endpoints->count <= FAR_MAX_ENDPOINTS)
        return FAR_OK;
    free(endpoints->list);
    return FAR_FAIL(FAR_ERR_METADATA, "the peer's TCP addresses are %s",
                    reader.failed ? "cut short" : "too many");
}
