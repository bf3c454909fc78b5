#include "base/station.h"

#include "base/bytes.h"
#include "base/handshake.h"
#include "base/parse.h"
#include "base/thread.h"

#include <stdio.h>
#include <sys/stat.h>

enum {
    BLOB_VERSION = 1,
    FLAG_ADVERTISED = 1,
    /* Above the ports that Linux hands out, and that services are assigned. */
    FIRST_NAMED_PORT = 61000,
    NAMED_PORTS = 4536,
};

/* The running kernel, and this thread's network namespace in it. */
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

static far_status reserve_in_range(far_ports *ports, const far_address *addresses, size_t count,
                                   const char *range)
{
    uint16_t first;
    uint16_t last;
    size_t dash = strcspn(range, "-");
    const char *second = range[dash] ? range + dash + 1 : range;
    if (!far_parse_port(range, dash, &first) || !far_parse_port(second, strlen(second), &last) ||
        first == 0 || first > last)
        return FAR_FAIL(FAR_ERR_INVALID,
                        "ports (FARCOPY_PORTS): '%s' is not a port or a range such as 7000-7099",
                        range);
    for (unsigned port = first; port <= last; port++) {
        far_status status = far_ports_reserve(ports, addresses, count, (uint16_t)port);
        if (status != FAR_ERR_BUSY)
            return status;
    }
    return FAR_FAIL(FAR_ERR_BUSY, "ports (FARCOPY_PORTS): every port of %s is taken", range);
}

/* An agent that restarts comes back on its old port if it can. Peers with the old metadata then
 * learn that it is stale, and not merely that it is gone. */
static far_status reserve_by_name(far_ports *ports, const far_address *addresses, size_t count,
                                  const far_agent_options *settings, const char *name, char service)
{
    uint64_t of_name;
    uint64_t of_folder;
    FAR_TRY(far_name_digest(name, &of_name));
    FAR_TRY(far_name_digest(settings->runtime_dir ? settings->runtime_dir : "", &of_folder));
    uint16_t port =
        (uint16_t)(FIRST_NAMED_PORT + (of_name ^ of_folder ^ (uint8_t)service) % NAMED_PORTS);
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
        if (endpoints->count + count > FAR_MAX_ADDRESSES)
            return FAR_FAIL(FAR_ERR_LIMIT, "advertise (FARCOPY_ADVERTISE): more than %d addresses",
                            FAR_MAX_ADDRESSES);
        for (size_t i = 0; i < count; i++)
            endpoints->list[endpoints->count++] = (far_endpoint){found[i], number, true};
    }
    return FAR_OK;
}

static far_status write_blob(far_station *station, const char *advertise)
{
    far_endpoints endpoints = {.count = 0};
    if (advertise)
        FAR_TRY(list_advertised(advertise, station->ports.port, &endpoints));
    for (size_t i = 0; !advertise && i < station->interface_count; i++) {
        far_endpoint *endpoint = &endpoints.list[endpoints.count++];
        endpoint->address = station->interfaces[i].address;
        endpoint->interface = station->interfaces[i].number;
        far_address_set_port(&endpoint->address, station->ports.port);
    }
    far_writer writer = {.buffer = station->blob, .capacity = sizeof station->blob};
    far_write_number(&writer, BLOB_VERSION, 1);
    far_write_number(&writer, endpoints.count, 1);
    far_write_number(&writer, station->id, 8);
    for (size_t i = 0; i < endpoints.count; i++) {
        const far_endpoint *endpoint = &endpoints.list[i];
        size_t length;
        const uint8_t *bytes = far_address_bytes(&endpoint->address, &length);
        far_write_number(&writer, endpoint->interface, 1);
        far_write_number(&writer, endpoint->advertised ? FLAG_ADVERTISED : 0, 1);
        far_write_number(&writer, far_address_port(&endpoint->address), 2);
        far_write_number(&writer, length, 1);
        far_write_bytes(&writer, bytes, length);
    }
    station->blob_length = writer.used;
    return FAR_OK;
}

far_status far_station_open(far_station *station, const far_agent_options *settings,
                            const char *name, char service)
{
    far_status status =
        far_interfaces_list(settings->interfaces, station->interfaces, &station->interface_count);
    if (status != FAR_OK)
        return status == FAR_ERR_INVALID ? status : FAR_ERR_UNSUPPORTED;
    if (station->interface_count == 0)
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "no allowed interface is up and has an address");
    station->id = identify_host();
    station->restricted = settings->interfaces != NULL;

    far_address addresses[FAR_MAX_ADDRESSES];
    size_t count = station->restricted ? station->interface_count : 0;
    for (size_t i = 0; i < count; i++)
        addresses[i] = station->interfaces[i].address;
    FAR_TRY(settings->ports
                ? reserve_in_range(&station->ports, addresses, count, settings->ports)
                : reserve_by_name(&station->ports, addresses, count, settings, name, service));
    status = write_blob(station, settings->advertise);
    if (status != FAR_OK)
        far_ports_close(&station->ports);
    return status;
}

far_status far_endpoints_parse(const void *blob, size_t length, far_endpoints *endpoints)
{
    far_reader reader = {.at = blob, .left = length};
    uint64_t version = far_read_number(&reader, 1);
    size_t count = far_read_number(&reader, 1);
    endpoints->host = far_read_number(&reader, 8);
    endpoints->count = 0;
    if (!reader.failed && version != BLOB_VERSION)
        return FAR_FAIL(FAR_ERR_VERSION, "the peer's TCP addresses are of version %" PRIu64,
                        version);
    for (size_t i = 0; i < count && endpoints->count < FAR_MAX_ADDRESSES; i++) {
        unsigned interface = (unsigned)far_read_number(&reader, 1);
        bool advertised = far_read_number(&reader, 1) & FLAG_ADVERTISED;
        uint16_t port = (uint16_t)far_read_number(&reader, 2);
        size_t size = far_read_number(&reader, 1);
        const uint8_t *bytes = far_read_bytes(&reader, size);
        if (bytes && (size == 4 || size == 16)) /* other sizes are for later families */
            endpoints->list[endpoints->count++] =
                (far_endpoint){far_address_make(bytes, size, port), interface, advertised};
    }
    return reader.failed ? FAR_FAIL(FAR_ERR_METADATA, "the peer's TCP addresses are cut short")
                         : FAR_OK;
}
